//! This module asks what a writer must know of its topics. One request covers any number of them.

use std::collections::HashMap;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{DescribeConfigsRequest, MetadataRequest, MetadataResponse};
use kafka_protocol::protocol::StrBytes;

use crate::api::Api;
use crate::batch::topic_name;
use crate::error::require_no_failure;
use crate::retry::Retries;
use crate::{Client, ResponseError, Result, TopicFailure};

const TOPIC_RESOURCE: i8 = 2;
const WRITE_OPERATION: i32 = 1 << 4;
const DESCRIBE_OPERATION: i32 = 1 << 8;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicDescription {
    /// The id has 32 hexadecimal digits. A topic that is made again has a new one. Brokers before Kafka 2.8 give none.
    pub id: Option<String>,
    pub partitions: usize,
    pub replicas: usize,
    /// This is false only if the broker says that a write would be refused.
    pub may_write: bool,
}

/// The keys are the topics' names. A broker that is behind may answer `UnknownTopicOrPartition` for a topic that
/// exists.
pub type ByTopic<T> = HashMap<String, Result<T, ResponseError>>;

impl Client {
    /// The id is empty if the brokers have none.
    pub async fn cluster_id(&self) -> Result<String> {
        self.describe(&[]).await?;
        Ok(self.metadata.lock().cluster_id.clone().unwrap_or_default())
    }

    pub async fn describe(&self, topics: &[&str]) -> Result<ByTopic<TopicDescription>> {
        let request = metadata_request(topics).with_include_topic_authorized_operations(true);
        self.learn(&self.ask_until_answered(request).await?)
    }

    fn learn(&self, answer: &MetadataResponse) -> Result<ByTopic<TopicDescription>> {
        self.metadata.lock().update(answer)?;
        Ok(answer.topics.iter().filter_map(describe).collect())
    }

    /// This method returns the values that each topic has for these keys.
    pub async fn settings(&self, topics: &[&str], keys: &[&'static str]) -> Result<ByTopic<HashMap<String, String>>> {
        let resource = |name: &&str| {
            DescribeConfigsResource::default()
                .with_resource_type(TOPIC_RESOURCE)
                .with_resource_name(topic_name(name).0)
                .with_configuration_keys(Some(keys.iter().copied().map(StrBytes::from_static_str).collect()))
        };
        let request = DescribeConfigsRequest::default().with_resources(topics.iter().map(resource).collect());
        let mut found = ByTopic::new();
        for result in self.ask_until_answered(request).await?.results {
            let values = result.configs.into_iter();
            let values = values.filter_map(|setting| Some((setting.name.to_string(), setting.value?.to_string())));
            let refusal = ResponseError::try_from_code(result.error_code);
            found.insert(
                result.resource_name.to_string(),
                refusal.map_or(Ok(values.collect()), Err),
            );
        }
        Ok(found)
    }

    /// This method returns how many partitions each topic has. It waits for a topic that is only just being created.
    pub async fn partition_counts(&self, topics: &[&str]) -> Result<Vec<usize>> {
        let retries = Retries::within(self.config.request_timeout, self);
        loop {
            let (mut counts, mut unknown) = (Vec::new(), Vec::new());
            for topic in topics {
                match self.metadata.lock().partition_count(topic) {
                    Some(count) => counts.push(count),
                    None => unknown.push(*topic),
                }
            }
            if unknown.is_empty() {
                return Ok(counts);
            }
            if let Err(error) = self.refresh(&unknown).await {
                self.forget_preferred_broker();
                retries.pause_after(error).await?;
            }
        }
    }

    /// This method asks once, and fails unless the broker describes each of the topics.
    pub(crate) async fn refresh(&self, topics: &[&str]) -> Result<()> {
        let described = self.learn(&self.ask_any(&metadata_request(topics)).await?)?;
        let failure = |topic: &&str| {
            let code = match described.get(*topic) {
                Some(outcome) => *outcome.as_ref().err()?,
                None => ResponseError::UnknownTopicOrPartition,
            };
            let topic = (*topic).to_owned();
            Some(TopicFailure { topic, code })
        };
        require_no_failure(topics.iter().filter_map(failure).collect())
    }

    async fn ask_until_answered<R: Api>(&self, request: R) -> Result<R::Response> {
        let retries = Retries::within(self.config.request_timeout, self);
        loop {
            match self.ask_any(&request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => retries.pause_after(error).await?,
            }
        }
    }
}

fn metadata_request(topics: &[&str]) -> MetadataRequest {
    let named = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
    MetadataRequest::default()
        .with_topics(Some(topics.iter().map(named).collect()))
        .with_allow_auto_topic_creation(false)
}

fn describe(topic: &MetadataResponseTopic) -> Option<(String, Result<TopicDescription, ResponseError>)> {
    let may = |operation| topic.topic_authorized_operations & operation != 0;
    let outcome = match (ResponseError::try_from_code(topic.error_code), topic.partitions.first()) {
        (Some(code), _) => Err(code),
        (None, None) => Err(ResponseError::LeaderNotAvailable),
        (None, Some(first)) => Ok(TopicDescription {
            id: (!topic.topic_id.is_nil()).then(|| topic.topic_id.simple().to_string()),
            partitions: topic.partitions.len(),
            replicas: first.replica_nodes.len(),
            // The topic has just been described, so a list that lacks even that operation says nothing.
            may_write: may(WRITE_OPERATION) || !may(DESCRIBE_OPERATION),
        }),
    };
    Some((topic.name.as_ref()?.to_string(), outcome))
}
