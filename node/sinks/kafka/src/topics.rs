//! Finds or creates topics, and learns how large a record each takes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, ConfigResource, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::metadata::MetadataTopic;
use tailrace_change::{Error, Result};
use tailrace_formats::require_topic_name;
use tailrace_kafka::Polling;

use crate::client::{Clients, Listener, REQUEST_TIMEOUT, blocking};
use crate::lingering::Lingering;

/// Kafka's default, assumed where a topic's settings may not be read.
const DEFAULT_MAX_BYTES: usize = 1_048_588;

/// Small segments that roll often keep the part of the topic that is not yet compacted short.
const CHECKPOINT_SETTINGS: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("min.cleanable.dirty.ratio", "0.1"),
    ("segment.bytes", "16777216"),
    ("segment.ms", "600000"),
];

type Admin = Arc<AdminClient<Listener>>;

pub struct Topic {
    pub name: String,
    pub partitions: usize,
    pub max_bytes: usize,
    /// `None` where its settings may not be read.
    pub cleanup_policy: Option<String>,
}

pub struct Topics {
    clients: Arc<Clients>,
    admin: Lingering<AdminClient<Listener>>,
    smallest_limit: AtomicUsize,
    known: Mutex<HashMap<String, Arc<Topic>>>,
}

impl Topics {
    pub fn new(clients: Arc<Clients>) -> Arc<Self> {
        let smallest_limit = AtomicUsize::new(DEFAULT_MAX_BYTES);
        Arc::new(Self { clients, admin: Lingering::default(), smallest_limit, known: Mutex::default() })
    }

    /// Whenever a task ends or cannot start, so that its next attempt sees a raised limit or a deleted topic. Tasks that
    /// only join, as a thousand may after a failover, need ask nothing.
    pub fn forget(&self) {
        self.known.lock().clear();
    }

    /// The least `max.message.bytes` met so far, which a batch of records must fit too.
    pub fn smallest_limit(&self) -> usize {
        self.smallest_limit.load(Relaxed)
    }

    pub async fn for_records(&self, names: &[&str]) -> Result<Vec<Arc<Topic>>> {
        let settings = self.record_settings();
        let names: BTreeSet<&str> = names.iter().copied().collect();
        self.ensure(names.into_iter().map(|name| self.record_topic(name, &settings)).collect()).await
    }

    pub async fn for_checkpoints(&self) -> Result<()> {
        let mut topic = NewTopic::new(&self.clients.checkpoint_topic, 1, self.replication());
        topic.config.extend(CHECKPOINT_SETTINGS);
        self.ensure(vec![topic]).await.map(drop)
    }

    /// Asks whether a topic for records could be created, and creates none.
    pub async fn try_creating(&self, name: &str) -> Result<()> {
        let settings = self.record_settings();
        self.create(&self.admin()?, &[self.record_topic(name, &settings)], true).await
    }

    /// The topic, if it exists.
    pub async fn find(&self, name: &str) -> Result<Option<Arc<Topic>>> {
        let admin = self.admin()?;
        let Some(partitions) = self.partitions(&admin, name).await? else { return Ok(None) };
        Ok(self.describe(&admin, &[(name, partitions)]).await?.pop())
    }

    fn admin(&self) -> Result<Admin> {
        let admin = self.admin.get(|| self.clients.create(&[]))?;
        self.clients.authorize(admin.inner()).map(|()| admin)
    }

    fn replication(&self) -> TopicReplication<'static> {
        TopicReplication::Fixed(self.clients.config.topics.replication.map_or(-1, |count| count.get().into()))
    }

    fn record_settings(&self) -> Vec<(&str, String)> {
        self.clients.config.topics.settings.iter().map(|(key, value)| (key.as_str(), value.to_string())).collect()
    }

    fn record_topic<'a>(&self, name: &'a str, settings: &'a [(&str, String)]) -> NewTopic<'a> {
        let partitions = self.clients.config.topics.partitions.map_or(-1, |count| count.get().into());
        let mut topic = NewTopic::new(name, partitions, self.replication());
        topic.config.extend(settings.iter().map(|(key, value)| (*key, value.as_str())));
        topic
    }

    async fn ensure(&self, wanted: Vec<NewTopic<'_>>) -> Result<Vec<Arc<Topic>>> {
        if let Some(known) = wanted.iter().map(|topic| self.known.lock().get(topic.name).cloned()).collect() {
            return Ok(known);
        }
        let admin = self.admin()?;
        let (mut ready, mut missing) = (Vec::new(), Vec::new());
        for topic in wanted {
            require_topic_name("topic", topic.name)
                .map_err(|cause| Error::lasting(cause, "Shorten the pipeline's name."))?;
            match self.partitions(&admin, topic.name).await? {
                Some(partitions) => ready.push((topic.name, partitions)),
                None => missing.push(topic),
            }
        }
        if !missing.is_empty() {
            self.create(&admin, &missing, false).await?;
        }
        let polling = Polling::start();
        for topic in &missing {
            loop {
                if let Some(partitions) = self.partitions(&admin, topic.name).await? {
                    ready.push((topic.name, partitions));
                    break;
                }
                if !polling.has_time() {
                    let error = KafkaError::MetadataFetch(Code::LeaderNotAvailable);
                    return Err(self.explain(&admin, &format!("use the new topic {}", topic.name), &error));
                }
                tokio::time::sleep(polling.step()).await;
            }
        }
        let topics = self.describe(&admin, &ready).await?;
        self.known.lock().extend(topics.iter().map(|topic| (topic.name.clone(), topic.clone())));
        Ok(topics)
    }

    /// `None` until the topic is ready.
    async fn partitions(&self, admin: &Admin, name: &str) -> Result<Option<usize>> {
        let (client, topic) = (admin.clone(), name.to_owned());
        let answer = blocking(move || {
            let metadata = client.inner().fetch_metadata(Some(&topic), REQUEST_TIMEOUT);
            let summary = |topic: &MetadataTopic| (topic.error().map(Code::from), topic.partitions().len());
            Ok(metadata.map(|metadata| metadata.topics().first().map_or((None, 1), summary)))
        });
        let error = match answer.await? {
            Ok((None, partitions)) => return Ok(Some(partitions)),
            Ok((Some(Code::UnknownTopicOrPartition | Code::LeaderNotAvailable), _)) => return Ok(None),
            Ok((Some(code), _)) => KafkaError::MetadataFetch(code),
            Err(error) => error,
        };
        Err(self.explain(admin, &format!("look up topic {name}"), &error))
    }

    async fn create(&self, admin: &Admin, topics: &[NewTopic<'_>], only_ask: bool) -> Result<()> {
        let options = options().operation_timeout(Some(REQUEST_TIMEOUT)).validate_only(only_ask);
        let results = admin.create_topics(topics, &options).await;
        for result in results.map_err(|error| self.explain(admin, "create topics", &error))? {
            match result {
                Ok(_) | Err((_, Code::TopicAlreadyExists)) => {}
                Err((name, code @ (Code::InvalidConfig | Code::InvalidPartitions | Code::PolicyViolation))) => {
                    return Err(Error::lasting(
                        format!("cannot create topic {name}: {code}"),
                        "Correct [sink.topics].",
                    ));
                }
                Err((name, code @ Code::InvalidReplicationFactor)) => {
                    let fix = "Start more brokers, or lower sink.topics.replication.";
                    return Err(Error::passing(format!("cannot create topic {name}: {code}"), fix));
                }
                Err((name, code @ Code::InvalidTopic)) => {
                    let fix =
                        "Kafka refuses a name that differs from another topic's only in `.` and `_`: remove that one.";
                    return Err(Error::lasting(format!("cannot create topic {name}: {code}"), fix));
                }
                Err((name, code)) => {
                    return Err(self.explain(admin, &format!("create topic {name}"), &KafkaError::AdminOp(code)));
                }
            }
        }
        Ok(())
    }

    async fn describe(&self, admin: &Admin, found: &[(&str, usize)]) -> Result<Vec<Arc<Topic>>> {
        let resources: Vec<_> = found.iter().map(|(name, _)| ResourceSpecifier::Topic(name)).collect();
        let described = admin.describe_configs(&resources, &options()).await;
        let described = described.map_err(|error| self.explain(admin, "read topics' settings", &error))?;
        let configured = self.clients.config.topics.settings.get("max.message.bytes").map(ToString::to_string);
        let topics = found.iter().zip(described).map(|(&(name, partitions), resource)| {
            let setting = |key| resource.as_ref().ok().and_then(|found: &ConfigResource| found.get(key)?.value.clone());
            let max_bytes = setting("max.message.bytes").or(configured.clone()).and_then(|text| text.parse().ok());
            let max_bytes = max_bytes.unwrap_or(DEFAULT_MAX_BYTES);
            self.smallest_limit.fetch_min(max_bytes, Relaxed);
            Arc::new(Topic { name: name.to_string(), partitions, max_bytes, cleanup_policy: setting("cleanup.policy") })
        });
        Ok(topics.collect())
    }

    fn explain(&self, admin: &Admin, doing: &str, error: &KafkaError) -> Error {
        self.admin.discard();
        self.clients.explain(doing, error, admin.inner().context())
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT))
}
