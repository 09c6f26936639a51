//! This module notices a topic that goes, or a missing one that returns, while its producer runs.
//!
//! The monitor only raises a suspicion, by ending the producer. Its tasks then start again, and find out in
//! [`crate::losses`].

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_producer::{ByTopic, Client, ResponseError, TopicDescription};

const INTERVAL: Duration = Duration::from_secs(5);
/// This time is added to the interval for each topic, so that a pipeline of thousands costs the brokers no more.
const TIME_FOR_EACH: Duration = Duration::from_millis(5);
const RECHECK_DELAY: Duration = Duration::from_secs(1);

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

    /// This method returns the topics that the answer does not know. One that was missing before too counts as lost.
    fn check(&self, answer: ByTopic<TopicDescription>, was_missing: &HashSet<String>) -> Result<HashSet<String>> {
        let mut missing = HashSet::new();
        for (name, found) in answer {
            match found.map(|topic| topic.id) {
                Ok(_) if self.is_awaited(&name) => {
                    return Err(Error::new(
                        ErrorKind::Interrupted,
                        format!("topic {name} is there again"),
                        "The task starts again, and finds out whether it is the same.",
                    ));
                }
                Err(_) if self.is_awaited(&name) => {}
                Ok(id) if is_replaced(&self.id_of(&name).flatten(), &id) => return Err(lost_topic(&name)),
                Err(ResponseError::UnknownTopicOrPartition) if was_missing.contains(&name) => {
                    return Err(lost_topic(&name));
                }
                Err(ResponseError::UnknownTopicOrPartition) => drop(missing.insert(name)),
                _ => {}
            }
        }
        Ok(missing)
    }
}

/// This function returns once a topic that the tasks rely on seems to be lost.
pub async fn watch_topics(watched: &WatchedTopics, client: &Client) -> Error {
    let mut missing = HashSet::new();
    let mut pause = INTERVAL;
    loop {
        tokio::time::sleep(pause).await;
        let names = watched.names();
        // If the brokers are away, the next commit shows it.
        let answer = client.describe(&Vec::from_iter(names.iter().map(String::as_str))).await;
        missing = match watched.check(answer.unwrap_or_default(), &missing) {
            Ok(missing) => missing,
            Err(error) => return error,
        };
        pause = if missing.is_empty() {
            INTERVAL + TIME_FOR_EACH * names.len() as u32
        } else {
            RECHECK_DELAY
        };
    }
}
