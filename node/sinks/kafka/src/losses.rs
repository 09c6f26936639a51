//! Finds out which tables' topics Kafka has lost.
//!
//! A broker that is behind does not know a topic that exists. So a topic counts as lost if one with another id has its
//! name, or if the controller would create it. Where that may not be asked, the topic is only missing: its table is shown
//! as diverged, and the topic's id decides once it is seen again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rdkafka::error::RDKafkaErrorCode as Code;
use tailrace_change::{Result, State, TableName, TableStatus};
use tailrace_connector::Format;
use tailrace_kafka::Polling;

use crate::creation::Existence;
use crate::topics::Topics;
use crate::used_topics::UsedTopic;
use crate::watch::{Watched, is_replaced};

pub struct Losses {
    topics: Arc<Topics>,
    format: Arc<dyn Format>,
}

#[derive(Default)]
pub struct Verified {
    pub kept: Vec<UsedTopic>,
    /// These are among the kept, but the brokers do not show them.
    pub missing: Vec<UsedTopic>,
    pub lost: Vec<UsedTopic>,
}

/// What has become of a topic's name.
enum Fate {
    /// With the id that it has now, if that is known.
    Exists(Option<String>),
    Missing,
    Gone,
}

impl Losses {
    pub fn new(topics: Arc<Topics>, format: Arc<dyn Format>) -> Self {
        Self { topics, format }
    }

    /// The topics of these tables that exist, without their ids.
    pub async fn topics_of(&self, tables: &[TableName]) -> Result<Vec<UsedTopic>> {
        let names = self.topics.all_names().await?;
        let names: HashSet<_> = names.iter().map(String::as_str).collect();
        let find = |table: &TableName| {
            let route = self.format.route(table);
            let topic = [route.id(), route.topic.as_str()].into_iter().find(|name| names.contains(name))?.to_owned();
            Some(UsedTopic { table: table.clone(), topic, id: None })
        };
        Ok(tables.iter().filter_map(find).collect())
    }

    /// Parts a task's topics into those that still hold its records, which are watched from now on, and the lost.
    pub async fn verify(&self, mut used: Vec<UsedTopic>, watched: &Watched) -> Result<Verified> {
        // An edit that gives a table another topic has a repair of its own.
        used.retain(|used| {
            let route = self.format.route(&used.table);
            used.topic == route.topic || used.topic == route.id()
        });
        let is_vouched_for =
            |used: &&UsedTopic| watched.id_of(&used.topic).is_some_and(|id| !is_replaced(&used.id, &id));
        let unknown = used.iter().filter(|used| !is_vouched_for(used)).map(|used| used.topic.clone()).collect();
        let fates = self.fates(unknown).await?;

        let mut verified = Verified::default();
        for mut used in used {
            let id = match fates.get(&used.topic) {
                Some(Fate::Exists(id)) if !is_replaced(&used.id, id) => id.clone(),
                None => watched.id_of(&used.topic).flatten(),
                // Without an id, a topic that is made again could not be told from this one.
                Some(Fate::Missing) if used.id.is_some() => {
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

    async fn fates(&self, mut unsettled: HashSet<String>) -> Result<HashMap<String, Fate>> {
        let (mut fates, polling) = (HashMap::new(), Polling::start());
        while !unsettled.is_empty() {
            let mut missing = Vec::new();
            for (name, described) in self.topics.describe_all(unsettled.drain().collect()).await? {
                match described {
                    Err(Code::UnknownTopicOrPartition) => missing.push(name),
                    other => fates.extend([(name, Fate::Exists(other.ok().and_then(|topic| topic.id)))]),
                }
            }
            for (name, existence) in self.topics.ask_controller(&missing).await? {
                match existence {
                    Existence::Exists => fates.extend([(name, Fate::Exists(None))]),
                    Existence::Untold if polling.has_time() => unsettled.extend([name]),
                    Existence::Untold => fates.extend([(name, Fate::Missing)]),
                    Existence::Absent => fates.extend([(name, Fate::Gone)]),
                }
            }
            if !unsettled.is_empty() {
                tokio::time::sleep(polling.step()).await;
            }
        }
        Ok(fates)
    }
}

/// The state of a table while its topic is missing.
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
    }
}
