//! This module finds topics, and learns what each takes and keeps.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, ConfigResource, ResourceSpecifier};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::format::require_topic_name;
use tailrace_kafka::{Descriptions, Polling, TopicDescription, describe_topics};
use tokio::sync::OnceCell;

use crate::client::{Clients, KafkaContext, REQUEST_TIMEOUT, blocking};
use crate::client_cache::ClientCache;
use crate::creation::Content;
use crate::topic_error::TopicError;

/// This is Kafka's default. It is assumed where a topic's settings may not be read.
const DEFAULT_MAX_BYTES: usize = 1_048_588;
const LEAST_MAX_BYTES: usize = 1024;

/// A refused write aborts the work of all tasks, so the topic is not tried again for this long unless a table is
/// resumed.
const REFUSAL_LASTS: Duration = Duration::from_secs(300);
/// Tasks that start together share one list of the cluster's topics.
const LISTING_LASTS: Duration = Duration::from_secs(5);

pub const POLICY: &str = "cleanup.policy";
pub const MIN_IN_SYNC: &str = "min.insync.replicas";
pub const UNCLEAN_ELECTION: &str = "unclean.leader.election.enable";

pub type Admin = Arc<AdminClient<KafkaContext>>;

#[derive(Default)]
pub struct Topic {
    pub name: String,
    pub id: Option<String>,
    pub partitions: usize,
    pub may_write: bool,
    pub max_bytes: usize,
    /// The policy is `None` where the topic's settings may not be read.
    pub cleanup_policy: Option<String>,
    /// The topic may lose records otherwise than by compaction.
    pub may_expire: bool,
    /// The topic lacks these settings. Without them a failed broker can take committed records with it.
    pub missing_settings: Vec<String>,
}

impl Topic {
    pub fn is_compacted(&self) -> bool {
        self.cleanup_policy
            .as_ref()
            .is_some_and(|policy| policy.contains("compact"))
    }

    pub fn keyless_refusal(&self) -> Error {
        Error::new(
            ErrorKind::Config,
            format!("it has no key, and topic {} is compacted", self.name),
            "Give the table a key, in the source or in [[format.keys]], or set the topic's cleanup.policy to delete.",
        )
    }

    /// The cause names no topic, so that a thousand make one warning.
    pub fn durability_warning(&self) -> Option<Error> {
        if self.missing_settings.is_empty() {
            return None;
        }
        let name = &self.name;
        let settings = self.missing_settings.join(",");
        let cause = format!("topics lack {settings}, so a failed broker can take committed records with it");
        let fix = format!("For each, as for this one: kafka-configs.sh --alter --topic {name} --add-config {settings}");
        Some(Error::new(ErrorKind::Blocked, cause, fix))
    }

    /// This method fails if the topic cannot keep checkpoints, and otherwise returns the doubts about it.
    pub fn checkpoint_warnings(&self) -> Result<Vec<Error>> {
        let unknown_policy = self.require_fit_for_checkpoints()?;
        Ok(unknown_policy.into_iter().chain(self.durability_warning()).collect())
    }

    /// This method refuses a topic that would let checkpoints expire. It gives a warning if that cannot be told.
    fn require_fit_for_checkpoints(&self) -> Result<Option<Error>> {
        let name = &self.name;
        match self.cleanup_policy.as_deref() {
            Some("compact") => Ok(None),
            Some(policy) => Err(Error::new(
                ErrorKind::Config,
                format!("topic {name} has cleanup.policy={policy}, so a stopped pipeline's checkpoints would expire"),
                format!(
                    "kafka-configs.sh --alter --topic {name} --add-config cleanup.policy=compact; where the policy is \
                     fixed, copy its records to a compacted topic and name that in sink.checkpoint_topic."
                ),
            )),
            None => Ok(Some(Error::new(
                ErrorKind::Blocked,
                format!("the settings of topic {name} may not be read, so it is not known to keep its checkpoints"),
                "Allow DescribeConfigs on it. Its cleanup.policy must be compact.",
            ))),
        }
    }
}

/// Kafka has refused a write for a reason that lies in its topic.
pub struct WriteRefusal {
    pub topic: String,
    pub code: Code,
    pub why: Error,
}

pub struct Topics {
    pub clients: Arc<Clients>,
    /// New topics ask for this many replicas in sync, if for any.
    pub min_in_sync: OnceCell<Option<u32>>,
    admin: ClientCache<AdminClient<KafkaContext>>,
    smallest_limit: AtomicUsize,
    known: Mutex<HashMap<String, Arc<Topic>>>,
    write_refusals: Mutex<HashMap<String, (Instant, Error)>>,
    /// The limits of these topics may not be read, and have proved lower than was assumed.
    lowered_limits: Mutex<HashMap<String, usize>>,
    listing: tokio::sync::Mutex<Option<(Instant, Arc<[String]>)>>,
}

impl Topics {
    pub fn new(clients: Arc<Clients>) -> Arc<Self> {
        Arc::new(Self {
            clients,
            min_in_sync: OnceCell::new(),
            admin: ClientCache::default(),
            smallest_limit: AtomicUsize::new(DEFAULT_MAX_BYTES),
            known: Mutex::default(),
            write_refusals: Mutex::default(),
            lowered_limits: Mutex::default(),
            listing: Default::default(),
        })
    }

    /// The cache is cleared whenever a task ends or cannot start, so that its next attempt sees a raised limit or a
    /// deleted topic. Tasks that only join, as a thousand may after a failover, need ask nothing.
    pub fn forget(&self) {
        self.known.lock().clear();
    }

    /// This method returns whether a write to the topic had been refused.
    pub fn forget_one(&self, name: &str) -> bool {
        self.known.lock().remove(name);
        let was_lowered = self.lowered_limits.lock().remove(name).is_some();
        self.write_refusals.lock().remove(name).is_some() || was_lowered
    }

    /// Only a write shows some refusals. The tasks that start again after it park the topic's tables.
    pub fn record_write_refusals(&self, refusals: Vec<WriteRefusal>) {
        for WriteRefusal { topic, code, why } in refusals {
            if code != Code::MessageSizeTooLarge {
                self.write_refusals.lock().insert(topic, (Instant::now(), why));
                continue;
            }
            // A limit that can be read is read again. Any other is halved until batches fit or a record does not.
            let known = self.known.lock().remove(&topic);
            if let Some(known) = known.filter(|known| known.cleanup_policy.is_none()) {
                let limit = (known.max_bytes / 2).max(LEAST_MAX_BYTES);
                self.smallest_limit.fetch_min(limit, Relaxed);
                self.lowered_limits.lock().insert(topic, limit);
            }
        }
    }

    pub fn write_refusal(&self, topic: &Topic) -> Option<Error> {
        if !topic.may_write {
            let refusal = KafkaError::MessageProduction(Code::TopicAuthorizationFailed);
            return Some(self.clients.explain(
                &format!("write to topic {}", topic.name),
                &refusal,
                &KafkaContext::default(),
            ));
        }
        let refusals = self.write_refusals.lock();
        refusals
            .get(&topic.name)
            .filter(|(since, _)| since.elapsed() < REFUSAL_LASTS)
            .map(|(_, why)| why.clone())
    }

    /// This method returns the least `max.message.bytes` met so far, which a batch of records must fit too.
    pub fn smallest_limit(&self) -> usize {
        self.smallest_limit.load(Relaxed)
    }

    pub async fn for_checkpoints(&self) -> Result<Arc<Topic>> {
        let name = &self.clients.checkpoint_topic;
        match self.find(name).await? {
            Some(topic) => Ok(topic),
            None => Ok(self.create(name, Content::Checkpoints).await?),
        }
    }

    /// This method creates a topic, unless someone else just has.
    pub async fn create(&self, name: &str, content: Content) -> Result<Arc<Topic>, TopicError> {
        self.ask_to_create(name, content, false).await?;
        let polling = Polling::start();
        loop {
            if let Some(found) = self.find(name).await? {
                return Ok(found);
            }
            if !polling.has_time() {
                let error = KafkaError::MetadataFetch(Code::LeaderNotAvailable);
                return Err(self
                    .explain(&self.admin()?, &format!("use the new topic {name}"), &error)
                    .into());
            }
            tokio::time::sleep(polling.step()).await;
        }
    }

    /// This method returns the topic, if it exists and is ready.
    pub async fn find(&self, name: &str) -> Result<Option<Arc<Topic>>, TopicError> {
        if let Some(known) = self.known.lock().get(name) {
            return Ok(Some(known.clone()));
        }
        require_topic_name("topic", name).map_err(|cause| {
            TopicError::Refused(Error::new(
                ErrorKind::Config,
                cause,
                "Give the table another topic in format.routes.",
            ))
        })?;
        let described = match self.describe_all(vec![name.to_owned()]).await?.remove(name) {
            Some(Ok(described)) => described,
            None | Some(Err(Code::UnknownTopicOrPartition | Code::LeaderNotAvailable)) => return Ok(None),
            Some(Err(code)) => {
                let error = KafkaError::MetadataFetch(code);
                let explained = self.explain(&self.admin()?, &format!("look up topic {name}"), &error);
                let is_its_own = matches!(code, Code::TopicAuthorizationFailed | Code::InvalidTopic);
                return Err(if is_its_own {
                    TopicError::Refused(explained)
                } else {
                    TopicError::Other(explained)
                });
            }
        };
        let topic = self.read_settings(name, described).await?;
        self.known.lock().insert(name.to_owned(), topic.clone());
        Ok(Some(topic))
    }

    pub async fn describe_all(&self, names: Vec<String>) -> Result<Descriptions> {
        let admin = self.admin()?;
        let client = admin.clone();
        let doing = if let [name] = &names[..] {
            format!("look up topic {name}")
        } else {
            "look up topics".into()
        };
        let answer = blocking(move || Ok(describe_topics(client.inner(), names.iter().map(String::as_str)))).await?;
        answer.map_err(|error| self.explain(&admin, &doing, &error))
    }

    /// This method lists all of the cluster's topics that may be described.
    pub async fn all_names(&self) -> Result<Arc<[String]>> {
        let mut listing = self.listing.lock().await;
        if let Some((_, names)) = listing.as_ref().filter(|(since, _)| since.elapsed() < LISTING_LASTS) {
            return Ok(names.clone());
        }
        let admin = self.admin()?;
        let client = admin.clone();
        let names = blocking(move || {
            let metadata = client.inner().fetch_metadata(None, REQUEST_TIMEOUT);
            Ok(metadata.map(|metadata| metadata.topics().iter().map(|topic| topic.name().to_owned()).collect()))
        });
        let names: Arc<[String]> = names
            .await?
            .map_err(|error| self.explain(&admin, "list topics", &error))?;
        *listing = Some((Instant::now(), names.clone()));
        Ok(names)
    }

    /// This method says whether `[sink.topics]` asks for compaction.
    pub fn are_compacted(&self) -> bool {
        self.configured(POLICY).is_some_and(|policy| policy.contains("compact"))
    }

    pub fn configured(&self, setting: &str) -> Option<String> {
        self.clients
            .config
            .topics
            .settings
            .get(setting)
            .map(ToString::to_string)
    }

    pub fn admin(&self) -> Result<Admin> {
        let admin = self.admin.get(|| self.clients.create(&[]))?;
        self.clients.authorize(admin.inner())?;
        Ok(admin)
    }

    async fn read_settings(&self, name: &str, described: TopicDescription) -> Result<Arc<Topic>> {
        let TopicDescription {
            id,
            partitions,
            replicas,
            may_write,
        } = described;
        let admin = self.admin()?;
        let resources = [ResourceSpecifier::Topic(name)];
        let settings = admin.describe_configs(&resources, &options()).await;
        let settings = settings.map_err(|error| self.explain(&admin, "read topics' settings", &error))?;
        let resource: Option<&ConfigResource> = settings.iter().flatten().next();
        let setting = |key| resource?.get(key)?.value.clone();
        let assumed = |key| setting(key).or_else(|| self.configured(key));

        let lowered = self
            .lowered_limits
            .lock()
            .get(name)
            .copied()
            .filter(|_| setting(POLICY).is_none());
        let max_bytes = lowered
            .or_else(|| assumed("max.message.bytes")?.parse().ok())
            .unwrap_or(DEFAULT_MAX_BYTES);
        self.smallest_limit.fetch_min(max_bytes, Relaxed);
        // A lone replica has no stand-in that could lack its records.
        let mut missing_settings = Vec::new();
        for (key, weak, safe) in [(MIN_IN_SYNC, "1", "2"), (UNCLEAN_ELECTION, "true", "false")] {
            if replicas > 1 && setting(key).as_deref() == Some(weak) {
                missing_settings.push(format!("{key}={safe}"));
            }
        }
        Ok(Arc::new(Topic {
            name: name.to_owned(),
            id,
            partitions,
            may_write,
            max_bytes,
            cleanup_policy: setting(POLICY),
            may_expire: assumed(POLICY).is_none_or(|policy| policy.contains("delete")),
            missing_settings,
        }))
    }

    pub fn explain(&self, admin: &Admin, doing: &str, error: &KafkaError) -> Error {
        self.admin.discard();
        self.clients.explain(doing, error, admin.inner().context())
    }
}

pub fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT))
}
