//! This module asks a broker for topics' ids, and for what the client may do with them. The wrapper has no call for
//! this.
#![allow(unsafe_code)]

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{self, NonNull};
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::bindings::rd_kafka_AclOperation_t as Operation;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};

use crate::{KafkaContext, REQUEST_TIMEOUT};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicDescription {
    /// A topic that is made again has a new one. Brokers before Kafka 2.8 give none.
    pub id: Option<String>,
    pub partitions: usize,
    pub replicas: usize,
    /// This is false only if the broker says that a write would be refused.
    pub may_write: bool,
}

/// The keys are the topics' names. A broker that is behind may answer `UnknownTopicOrPartition` for a topic that
/// exists.
pub type Descriptions = HashMap<String, Result<TopicDescription, Code>>;

/// This function blocks until the answer comes. Any kind of client will do.
pub fn describe_topics<'a>(
    client: &Client<KafkaContext>,
    names: impl IntoIterator<Item = &'a str>,
) -> KafkaResult<Descriptions> {
    // SAFETY: the request ends in this function, while the client is borrowed.
    let request = unsafe { DescribeRequest::start(client, names) }?;
    request
        .answer(REQUEST_TIMEOUT * 2)
        .unwrap_or(Err(KafkaError::MetadataFetch(Code::OperationTimedOut)))
}

/// The request has been sent, and its answer is still to come.
pub struct DescribeRequest(NonNull<sys::rd_kafka_queue_t>);

// SAFETY: librdkafka's queues may be used and destroyed from any thread.
unsafe impl Send for DescribeRequest {}

impl Drop for DescribeRequest {
    fn drop(&mut self) {
        // SAFETY: the queue came from `rd_kafka_queue_new`, is dropped once, and its client is still alive.
        unsafe { sys::rd_kafka_queue_destroy(self.0.as_ptr()) }
    }
}

impl DescribeRequest {
    /// # Safety
    ///
    /// The request must be dropped before the client.
    pub unsafe fn start<'a>(
        client: &Client<KafkaContext>,
        names: impl IntoIterator<Item = &'a str>,
    ) -> KafkaResult<Self> {
        let names = names
            .into_iter()
            .map(CString::new)
            .collect::<Result<BTreeSet<_>, _>>()?;
        let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
        let client = client.native_ptr();
        let mut message = [0; 256];
        // SAFETY: the client is alive, and the request copies the names and the options, which are then destroyed once.
        // `message` has the length given. Neither option can be refused for this kind of request.
        unsafe {
            let queue = NonNull::new(sys::rd_kafka_queue_new(client)).ok_or(KafkaError::MetadataFetch(Code::Fail))?;
            let topics = sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            let options =
                sys::rd_kafka_AdminOptions_new(client, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
            let timeout = REQUEST_TIMEOUT.as_millis() as c_int;
            sys::rd_kafka_AdminOptions_set_request_timeout(options, timeout, message.as_mut_ptr(), message.len());
            sys::rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
            sys::rd_kafka_DescribeTopics(client, topics, options, queue.as_ptr());
            sys::rd_kafka_AdminOptions_destroy(options);
            sys::rd_kafka_TopicCollection_destroy(topics);
            Ok(Self(queue))
        }
    }

    /// This method returns the answer once, or `None` if it has not come within `wait`.
    pub fn answer(&self, wait: Duration) -> Option<KafkaResult<Descriptions>> {
        // SAFETY: the queue is alive. All that the event holds is copied before it is destroyed, once.
        unsafe {
            let event = NonNull::new(sys::rd_kafka_queue_poll(self.0.as_ptr(), wait.as_millis() as c_int))?.as_ptr();
            let result = sys::rd_kafka_event_DescribeTopics_result(event);
            let answer = match Code::from(sys::rd_kafka_event_error(event)) {
                Code::NoError if !result.is_null() => {
                    let topics = listed(|count| sys::rd_kafka_DescribeTopics_result_topics(result, count).cast_const());
                    Ok(topics
                        .into_iter()
                        .filter(|topic| !topic.is_null())
                        .map(|topic| read(topic))
                        .collect())
                }
                code => Err(KafkaError::MetadataFetch(code)),
            };
            sys::rd_kafka_event_destroy(event);
            Some(answer)
        }
    }
}

/// # Safety
///
/// `list` must return null, or an array whose length it has stored.
unsafe fn listed<T: Copy>(list: impl FnOnce(*mut usize) -> *const T) -> Vec<T> {
    let mut count = 0;
    let first = list(ptr::from_mut(&mut count));
    if first.is_null() || count == 0 {
        return Vec::new();
    }
    // SAFETY: the caller vouches for the array.
    unsafe { std::slice::from_raw_parts(first, count).to_vec() }
}

/// # Safety
///
/// The description's event must be alive.
unsafe fn read(topic: *const sys::rd_kafka_TopicDescription_t) -> (String, Result<TopicDescription, Code>) {
    // SAFETY: every pointer here lives as long as the event, and only the error may be null.
    unsafe {
        let name = CStr::from_ptr(sys::rd_kafka_TopicDescription_name(topic))
            .to_string_lossy()
            .into_owned();
        let error = sys::rd_kafka_TopicDescription_error(topic);
        if !error.is_null() {
            return (name, Err(sys::rd_kafka_error_code(error).into()));
        }
        let id = sys::rd_kafka_TopicDescription_topic_id(topic);
        let high = sys::rd_kafka_Uuid_most_significant_bits(id);
        let low = sys::rd_kafka_Uuid_least_significant_bits(id);
        let partitions = listed(|count| sys::rd_kafka_TopicDescription_partitions(topic, count).cast_const());
        let mut replicas = 0;
        if let Some(first) = partitions.first() {
            sys::rd_kafka_TopicPartitionInfo_replicas(*first, &raw mut replicas);
        }
        let allowed = listed(|count| sys::rd_kafka_TopicDescription_authorized_operations(topic, count));
        // The topic has just been described, so a list that lacks even that operation says nothing.
        let may_write = allowed.contains(&Operation::RD_KAFKA_ACL_OPERATION_WRITE)
            || !allowed.contains(&Operation::RD_KAFKA_ACL_OPERATION_DESCRIBE);
        let id = ((high, low) != (0, 0)).then(|| format!("{high:016x}{low:016x}"));
        (
            name,
            Ok(TopicDescription {
                id,
                partitions: partitions.len(),
                replicas,
                may_write,
            }),
        )
    }
}
