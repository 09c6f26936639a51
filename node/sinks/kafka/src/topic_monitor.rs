//! This module notices a topic that goes, or a missing one that returns, while its producer runs.
//!
//! The monitor only raises a suspicion, by ending the producer. Its tasks then start again, and find out in
//! [`crate::losses`].
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Code;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_kafka::{DescribeRequest, Descriptions, KafkaContext};

const INTERVAL: Duration = Duration::from_secs(5);
/// This time is added to the interval for each topic, so that a pipeline of thousands costs the brokers no more.
const TIME_FOR_EACH: Duration = Duration::from_millis(5);
const RECHECK_DELAY: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(100);

/// Where either id is not known, nothing can be said.
pub fn is_replaced(known: &Option<String>, found: &Option<String>) -> bool {
    known.is_some() && found.is_some() && known != found
}

pub fn lost_topic(name: &str) -> Error {
    Error::new(
        ErrorKind::Interrupted,
        format!("topic {name} seems to have been deleted"),
        "The task starts again, and finds out.",
    )
}

/// One producer's tasks rely on these topics.
#[derive(Default)]
pub struct WatchedTopics {
    ids: Mutex<HashMap<String, Option<String>>>,
    /// These topics were missing when their tasks started.
    awaited: Mutex<HashSet<String>>,
}

impl WatchedTopics {
    pub fn add(&self, name: &str, id: &Option<String>) {
        self.ids.lock().entry(name.to_owned()).or_insert_with(|| id.clone());
    }

    pub fn await_return(&self, name: &str) {
        self.awaited.lock().insert(name.to_owned());
    }

    /// The outer `None` stands for a topic that is not watched.
    pub fn id_of(&self, name: &str) -> Option<Option<String>> {
        self.ids.lock().get(name).cloned()
    }

    fn is_awaited(&self, name: &str) -> bool {
        self.awaited.lock().contains(name)
    }

    fn names(&self) -> HashSet<String> {
        let mut names = self.awaited.lock().clone();
        names.extend(self.ids.lock().keys().cloned());
        names
    }
}

pub struct TopicMonitor {
    pub watched: Arc<WatchedTopics>,
    request: Option<DescribeRequest>,
    due: Instant,
    /// The last answer did not know these topics.
    missing: HashSet<String>,
}

impl TopicMonitor {
    pub fn new() -> Self {
        Self {
            watched: Arc::default(),
            request: None,
            due: Instant::now() + INTERVAL,
            missing: HashSet::new(),
        }
    }

    pub fn time_to_next_step(&self) -> Duration {
        self.due.saturating_duration_since(Instant::now())
    }

    /// This method sends the next request, or reads the answer to the last one. It never waits.
    ///
    /// # Safety
    ///
    /// The monitor must be dropped before the client.
    pub unsafe fn step(&mut self, client: &Client<KafkaContext>) -> Result<()> {
        let now = Instant::now();
        if now < self.due {
            return Ok(());
        }
        self.due = now + POLL;
        let Some(request) = &self.request else {
            let watched = self.watched.names();
            // SAFETY: the caller drops the monitor, and so the request, before the client.
            self.request = unsafe { DescribeRequest::start(client, watched.iter().map(String::as_str)) }.ok();
            return Ok(());
        };
        let Some(answer) = request.answer(Duration::ZERO) else {
            return Ok(());
        };
        self.request = None;
        // If the brokers are away, the next commit shows it.
        let answer = answer.unwrap_or_default();
        self.check_answer(&answer)?;
        let pause = if self.missing.is_empty() {
            INTERVAL + TIME_FOR_EACH * answer.len() as u32
        } else {
            RECHECK_DELAY
        };
        self.due = now + pause;
        Ok(())
    }

    fn check_answer(&mut self, answer: &Descriptions) -> Result<()> {
        let was_missing = std::mem::take(&mut self.missing);
        for (name, described) in answer {
            match described {
                Ok(_) if self.watched.is_awaited(name) => {
                    let cause = format!("topic {name} is there again");
                    return Err(Error::new(
                        ErrorKind::Interrupted,
                        cause,
                        "The task starts again, and finds out whether it is the same.",
                    ));
                }
                Err(_) if self.watched.is_awaited(name) => {}
                Ok(topic) if is_replaced(&self.watched.id_of(name).flatten(), &topic.id) => {
                    return Err(lost_topic(name));
                }
                Err(Code::UnknownTopicOrPartition) if was_missing.contains(name) => return Err(lost_topic(name)),
                Err(Code::UnknownTopicOrPartition) => {
                    self.missing.insert(name.clone());
                }
                _ => {}
            }
        }
        Ok(())
    }
}
