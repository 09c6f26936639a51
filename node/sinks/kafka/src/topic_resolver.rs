//! This module gives each table that is not routed a topic of its own.
//!
//! Kafka's names have few characters, so two tables' names may give one topic; and Kafka refuses a name that differs
//! from another only in `.` and `_`. Such a table gets its topic's *distinct* name, which ends in a hash. Which topics
//! exist is all that is remembered, so every shard and node comes to the same answer.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, TableName};
use tailrace_connector::Format;
use tailrace_connector::format::{OwnTopic, Route};

use crate::client::Clients;
use crate::creation::Content;
use crate::reader::{End, Purpose, Reader, stored};
use crate::shared_reader::SharedReader;
use crate::topic::Topic;
use crate::topic_error::TopicError;
use crate::topics::Topics;

/// This many records at each end of a partition are sampled, to see whose they are.
const SAMPLE: i64 = 1000;

pub enum Located {
    Found(Arc<Topic>),
    /// The topic would be created under this name.
    Missing(String),
}

impl Located {
    pub fn name(&self) -> &str {
        match self {
            Self::Found(topic) => &topic.name,
            Self::Missing(name) => name,
        }
    }
}

enum TopicOwner {
    ThisTable,
    AnotherTable,
    Unknown,
}

pub struct TopicResolver {
    topics: Arc<Topics>,
    format: Arc<dyn Format>,
    reader: SharedReader,
    /// This map says which table has each topic whose name has no hash.
    owners: Mutex<HashMap<String, TableName>>,
}

impl TopicResolver {
    pub fn new(clients: Arc<Clients>, topics: Arc<Topics>, format: Arc<dyn Format>) -> Self {
        Self {
            topics,
            format,
            reader: SharedReader::new(clients, Purpose::Lookup),
            owners: Mutex::default(),
        }
    }

    /// This method creates the route's topic if it is missing.
    pub async fn ensure(&self, route: &Route) -> Result<Arc<Topic>, TopicError> {
        let name = match self.locate(route).await? {
            Located::Found(topic) => return Ok(topic),
            Located::Missing(name) => name,
        };
        let content = Content::Records {
            is_keyless: route.is_keyless,
        };
        match (self.topics.create(&name, content).await, &route.own) {
            (Err(TopicError::Collides(_)), Some(own)) => self.topics.create(&own.distinct, content).await,
            (created, _) => created,
        }
    }

    pub async fn locate(&self, route: &Route) -> Result<Located, TopicError> {
        if let Some(own) = route.own.as_ref().filter(|own| own.is_ambiguous) {
            return self.locate_ambiguous(&route.topic, own).await;
        }
        let mut found = self.topics.find(&route.topic).await?;
        if let Some(own) = &route.own {
            self.reserve(&route.topic, own)?;
            if found.is_none() {
                found = self.find_distinct(own).await?;
            }
        }
        Ok(found.map_or_else(|| Located::Missing(route.topic.clone()), Located::Found))
    }

    /// The table keeps a topic that Debezium or an earlier release gave it, and takes one that the user made for it.
    async fn locate_ambiguous(&self, plain: &str, own: &OwnTopic) -> Result<Located, TopicError> {
        if let Some(topic) = self.find_distinct(own).await? {
            return Ok(Located::Found(topic));
        }
        let Some(topic) = self.topics.find(plain).await? else {
            return Ok(Located::Missing(own.distinct.clone()));
        };
        let is_reserved = self.owners.lock().get(plain) == Some(&own.table);
        if is_reserved {
            return Ok(Located::Found(topic));
        }
        let is_kept = match self.topic_owner(plain, &own.table).await? {
            TopicOwner::ThisTable => {
                self.reserve(plain, own)?;
                true
            }
            TopicOwner::AnotherTable => false,
            TopicOwner::Unknown => self.reserve(plain, own).is_ok(),
        };
        Ok(if is_kept {
            Located::Found(topic)
        } else {
            Located::Missing(own.distinct.clone())
        })
    }

    /// Rights that name each topic do not cover the distinct name. In that case it was never used.
    async fn find_distinct(&self, own: &OwnTopic) -> Result<Option<Arc<Topic>>, Error> {
        Ok(TopicError::split(self.topics.find(&own.distinct).await)?.ok().flatten())
    }

    fn reserve(&self, topic: &str, own: &OwnTopic) -> Result<(), TopicError> {
        let mut owners = self.owners.lock();
        let owner = owners.entry(topic.to_owned()).or_insert_with(|| own.table.clone());
        if *owner == own.table {
            return Ok(());
        }
        Err(TopicError::Refused(Error::new(
            ErrorKind::Config,
            format!("table {owner} writes to topic {topic} too, so their keys would be mixed"),
            "Give one of them a topic of its own in format.routes.",
        )))
    }

    async fn topic_owner(&self, topic: &str, table: &TableName) -> Result<TopicOwner, Error> {
        let topic = topic.to_owned();
        let table = table.clone();
        let format = self.format.clone();
        let sampled = self
            .reader
            .with(move |reader| sample_owner(reader, &*format, &topic, &table));
        Ok(TopicError::split(sampled.await)?.unwrap_or(TopicOwner::Unknown))
    }
}

/// One record of the table makes the topic its own, whatever other records it holds.
fn sample_owner(
    reader: &Reader,
    format: &dyn Format,
    topic: &str,
    table: &TableName,
) -> Result<TopicOwner, TopicError> {
    let mut topic_owner = TopicOwner::Unknown;
    for (partition, offsets) in reader.partitions(topic)? {
        let middle = offsets.end.min(offsets.start + SAMPLE);
        let samples = [offsets.start..middle, middle.max(offsets.end - SAMPLE)..offsets.end];
        for sample in samples.into_iter().filter(|sample| !sample.is_empty()) {
            reader.read(topic, partition, sample, End::Reported, |message| {
                match format.table_of(stored(message)) {
                    Some(named) if named == *table => {
                        topic_owner = TopicOwner::ThisTable;
                        return ControlFlow::Break(());
                    }
                    Some(_) => topic_owner = TopicOwner::AnotherTable,
                    None => {}
                }
                ControlFlow::Continue(())
            })?;
            if matches!(topic_owner, TopicOwner::ThisTable) {
                return Ok(topic_owner);
            }
        }
    }
    Ok(topic_owner)
}
