//! This module finds out which tables' topics Kafka has lost.
//!
//! A broker that is behind does not know a topic that exists. So a topic counts as lost if one with another id has its
//! name, or if the controller would create it. Where that may not be asked, the topic is only missing: its table is
//! shown as diverged, and the topic's id decides once it is seen again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tailrace_change::{Result, State, TableName, TableStatus};
use tailrace_connector::Format;
use tailrace_kafka::Polling;
use tailrace_producer::ResponseError;

use crate::creation::Existence;
use crate::topic_monitor::{WatchedTopics, is_replaced};
use crate::topics::Topics;
use crate::used_topics::UsedTopic;

pub struct LossDetector {
    topics: Arc<Topics>,
    format: Arc<dyn Format>,
}

#[derive(Default)]
pub struct Verified {
    pub kept: Vec<UsedTopic>,
    /// These topics are among the kept ones, but the brokers do not show them.
    pub missing: Vec<UsedTopic>,
    pub lost: Vec<UsedTopic>,
}

/// The status says what has become of a topic's name.
enum TopicStatus {
    /// The variant holds the topic's present id, if that is known.
    Exists(Option<String>),
    Missing,
    Gone,
}

impl LossDetector {
    pub fn new(topics: Arc<Topics>, format: Arc<dyn Format>) -> Self {
        Self { topics, format }
    }

    /// This method returns the topics of these tables that exist, without their ids.
    pub async fn topics_of(&self, tables: &[TableName]) -> Result<Vec<UsedTopic>> {
        let names = self.topics.all_names().await?;
        let names: HashSet<_> = names.iter().map(String::as_str).collect();
        let find = |table: &TableName| {
            let route = self.format.route(table);
            let topic = [route.id(), route.topic.as_str()]
                .into_iter()
                .find(|name| names.contains(name))?
                .to_owned();
            Some(UsedTopic {
                table: table.clone(),
                topic,
                id: None,
            })
        };
        Ok(tables.iter().filter_map(find).collect())
    }

    /// This method divides a task's topics into the lost ones and those that still hold its records. The latter are
    /// watched from now on.
    pub async fn verify(&self, mut used: Vec<UsedTopic>, watched: &WatchedTopics) -> Result<Verified> {
        // An edit that gives a table another topic has a repair of its own.
        used.retain(|used| {
            let route = self.format.route(&used.table);
            used.topic == route.topic || used.topic == route.id()
        });
        let is_watched = |used: &&UsedTopic| watched.id_of(&used.topic).is_some_and(|id| !is_replaced(&used.id, &id));
        let unknown = used
            .iter()
            .filter(|used| !is_watched(used))
            .map(|used| used.topic.clone())
            .collect();
        let statuses = self.statuses(unknown).await?;

        let mut verified = Verified::default();
        for mut used in used {
            let id = match statuses.get(&used.topic) {
                Some(TopicStatus::Exists(id)) if !is_replaced(&used.id, id) => id.clone(),
                None => watched.id_of(&used.topic).flatten(),
                // Without an id, a topic that is made again could not be told from this one.
                Some(TopicStatus::Missing) if used.id.is_some() => {
                    watched.await_return(&used.topic);
                    verified.missing.push(used.clone());
                    verified.kept.push(used);
                    continue;
                }
                Some(_) => {
                    self.topics.forget_one(&used.topic);
                    verified.lost.push(used);
                    continue;
                }
            };
            used.id = used.id.or(id);
            watched.add(&used.topic, &used.id);
            verified.kept.push(used);
        }
        Ok(verified)
    }

    async fn statuses(&self, mut undecided: HashSet<String>) -> Result<HashMap<String, TopicStatus>> {
        let mut statuses = HashMap::new();
        let polling = Polling::start();
        while !undecided.is_empty() {
            let mut missing = Vec::new();
            let asked = std::mem::take(&mut undecided);
            let asked = Vec::from_iter(asked.iter().map(String::as_str));
            for (name, described) in self.topics.clients.describe_topics(&asked).await? {
                match described {
                    Err(ResponseError::UnknownTopicOrPartition) => missing.push(name),
                    other => {
                        let id = other.ok().and_then(|topic| topic.id);
                        statuses.insert(name, TopicStatus::Exists(id));
                    }
                }
            }
            for (name, existence) in self.topics.ask_controller(&missing).await? {
                let status = match existence {
                    Existence::Unknown if polling.has_time() => {
                        undecided.insert(name);
                        continue;
                    }
                    Existence::Unknown => TopicStatus::Missing,
                    Existence::Exists => TopicStatus::Exists(None),
                    Existence::Absent => TopicStatus::Gone,
                };
                statuses.insert(name, status);
            }
            if !undecided.is_empty() {
                tokio::time::sleep(polling.step()).await;
            }
        }
        Ok(statuses)
    }
}

/// This function returns the state of a table while its topic is missing.
pub fn missing_status(UsedTopic { table, topic, .. }: &UsedTopic) -> TableStatus {
    let fix = "If it was deleted, create it again or allow Create on it, and restart the task; the table is then \
               repaired. If a broker is behind, the table goes on by itself.";
    TableStatus {
        table: table.clone(),
        state: State::Diverged,
        cause: format!("the brokers do not show topic {topic}, and the controller does not say whether it exists"),
        fix: Some(fix.into()),
        since_micros: None,
        parked_because: None,
        blocker: None,
        skipped: Vec::new(),
    }
}
