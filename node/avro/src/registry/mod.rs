//! A registry gives each schema an id, which records carry. A pipeline's tasks on one node share what it has said.

mod apicurio;
mod config;
mod confluent;
mod frame;
mod glue;
mod http;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use config::{Api, Subjects};
pub use config::{Framing, RegistryConfig};
use http::{Http, refusal};
use parking_lot::Mutex;
use serde_json::Value;
use tailrace_change::{Error, ErrorKind, Result};
use tokio::sync::OnceCell;
use xxhash_rust::xxh3::xxh3_128;

use crate::{Type, connect};

/// Each cache is cleared at this size, since it gathers the schemas of dropped tables.
const MOST_CACHED: usize = 20_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SchemaId(pub u128);

impl From<u64> for SchemaId {
    fn from(number: u64) -> Self {
        Self(number.into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Key,
    Value,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Key => "key",
            Self::Value => "value",
        }
    }

    /// With [`Framing::Headers`], the header of this name holds the id in eight bytes.
    pub fn id_header(self) -> &'static str {
        match self {
            Self::Key => "apicurio.key.globalId",
            Self::Value => "apicurio.value.globalId",
        }
    }
}

#[derive(Debug)]
pub struct Registered {
    pub id: SchemaId,
    pub kind: Arc<Type>,
    /// Each message starts with these bytes.
    pub prefix: Vec<u8>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    group: Option<String>,
    name: String,
}

/// Each method gives `None` if the registry does not have what it names.
#[async_trait]
trait Store: Send + Sync {
    fn http(&self) -> &Http;

    async fn latest(&self, subject: &Subject) -> Result<Option<(SchemaId, Value)>>;

    async fn find(&self, subject: &Subject, schema: &Value) -> Result<Option<SchemaId>>;

    async fn register(&self, subject: &Subject, schema: &Value) -> Result<Option<SchemaId>>;

    async fn fetch(&self, id: SchemaId) -> Result<Option<Value>>;

    async fn ping(&self) -> Result<bool>;
}

type Slot = Arc<OnceCell<Arc<Registered>>>;

pub struct Registry {
    store: Arc<dyn Store>,
    /// See [`Self::offline`].
    is_offline: bool,
    pub framing: Framing,
    /// The key is a subject and the digest of a schema.
    resolved: Mutex<HashMap<(Subject, u128), Slot>>,
    fetched: Mutex<HashMap<SchemaId, Arc<Registered>>>,
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Registry")
    }
}

fn translate(connect_schema: &Value) -> Result<(Value, Arc<Type>)> {
    let unfit = |cause| Error::new(ErrorKind::Unsupported, cause, "Rename such a column, or leave it out.");
    let schema = connect::to_avro(connect_schema).map_err(unfit)?;
    let parsed = Type::parse(&schema).map_err(unfit)?;
    Ok((schema, parsed))
}

impl Registry {
    /// This function does no I/O. Errors name the `section` of the pipeline file.
    pub fn new(config: RegistryConfig, section: &'static str) -> Result<Self, String> {
        config.validate(section)?;
        let (api, framing) = (config.api, config.framing());
        let http = Http::new(config, section);
        Ok(Self {
            store: match api {
                Api::Confluent => Arc::new(confluent::Confluent(http)),
                Api::Apicurio => Arc::new(apicurio::Apicurio(http)),
                Api::Glue => Arc::new(glue::Glue::new(http)),
            },
            is_offline: false,
            framing,
            resolved: Mutex::default(),
            fetched: Mutex::default(),
        })
    }

    /// The result numbers schemas by itself and never asks the server, so only it can read what is written by it.
    pub fn offline(&self) -> Self {
        Self {
            store: self.store.clone(),
            is_offline: true,
            framing: self.framing,
            resolved: Mutex::default(),
            fetched: Mutex::default(),
        }
    }

    pub async fn check(&self) -> Result<()> {
        self.store.ping().await?.then_some(()).ok_or_else(|| self.not_found())
    }

    fn not_found(&self) -> Error {
        let section = self.store.http().section;
        let fix = format!("Correct `url`, `type` or `name` in [{section}].");
        Error::new(
            ErrorKind::Blocked,
            "there is no such schema registry at that address",
            fix,
        )
    }

    /// This method returns the schema by which to write values of one of Connect's schemas, given as its JSON.
    ///
    /// A key's bytes include its schema's id, and decide its partition. So a key keeps the schema that its subject has,
    /// whoever has registered it, for as long as that holds the same values.
    pub async fn resolve(&self, topic: &str, part: Part, connect_schema: &Value) -> Result<Arc<Registered>> {
        let (schema, own) = translate(connect_schema)?;
        let subject = self.subject(topic, part, &own);
        let slot = {
            let mut resolved = self.resolved.lock();
            if resolved.len() > MOST_CACHED {
                resolved.clear();
            }
            let digest = xxh3_128(schema.to_string().as_bytes());
            resolved.entry((subject.clone(), digest)).or_default().clone()
        };
        let resolved = slot.get_or_try_init(|| self.ask(&subject, part, &schema, own)).await;
        resolved
            .cloned()
            .map_err(|error| error.context(format_args!("subject {}", subject.name)))
    }

    async fn ask(&self, subject: &Subject, part: Part, schema: &Value, own: Arc<Type>) -> Result<Arc<Registered>> {
        if self.is_offline {
            let mut known = self.fetched.lock();
            let registered = self.registered((known.len() as u64 + 1).into(), own);
            known.insert(registered.id, registered.clone());
            return Ok(registered);
        }
        let may_register = self.store.http().config.auto_register != Some(false);
        if part == Part::Key
            && let Some(kept) = self.latest_like(subject, &own).await?
        {
            return Ok(kept);
        }
        if may_register {
            let id = self
                .store
                .register(subject, schema)
                .await?
                .ok_or_else(|| self.not_found())?;
            return Ok(self.registered(id, own));
        } else if let Some(id) = self.store.find(subject, schema).await? {
            return Ok(self.registered(id, own));
        }
        let latest = self.latest_like(subject, &own).await?;
        latest.ok_or_else(|| refusal("its latest schema lacks the table's present columns, and auto_register is off"))
    }

    async fn latest_like(&self, subject: &Subject, own: &Arc<Type>) -> Result<Option<Arc<Registered>>> {
        Ok(self
            .latest_of(subject)
            .await?
            .filter(|latest| latest.kind.has_shape_of(own)))
    }

    async fn latest_of(&self, subject: &Subject) -> Result<Option<Arc<Registered>>> {
        if self.is_offline {
            return Ok(None);
        }
        let latest = self.store.latest(subject).await?;
        Ok(latest.and_then(|(id, schema)| Some(self.registered(id, Type::parse(&schema).ok()?))))
    }

    fn registered(&self, id: SchemaId, kind: Arc<Type>) -> Arc<Registered> {
        let prefix = self.framing.prefix(id);
        Arc::new(Registered { id, kind, prefix })
    }

    fn subject(&self, topic: &str, part: Part, schema: &Arc<Type>) -> Subject {
        let config = &self.store.http().config;
        let record = schema.unwrapped().1.name.as_deref();
        let mut group = config
            .key_name
            .clone()
            .filter(|_| part == Part::Key)
            .or(config.name.clone());
        // Apicurio's converter makes a record's namespace its group.
        let record = match record.and_then(|name| name.rsplit_once('.')) {
            Some((namespace, name)) if config.api == Api::Apicurio && config.subjects != Subjects::Topic => {
                group.get_or_insert_with(|| namespace.to_owned());
                Some(name)
            }
            _ => record,
        };
        let name = match (config.subjects, record) {
            (Subjects::Record, Some(record)) => record.to_owned(),
            (Subjects::TopicRecord, Some(record)) => format!("{topic}-{record}"),
            _ if config.api == Api::Glue => topic.to_owned(),
            _ => format!("{topic}-{}", part.name()),
        };
        Subject { group, name }
    }

    /// This method returns the latest version under the subject that this schema would have.
    pub async fn latest(&self, topic: &str, part: Part, connect_schema: &Value) -> Result<Option<Arc<Registered>>> {
        let (_, own) = translate(connect_schema)?;
        self.latest_of(&self.subject(topic, part, &own)).await
    }

    fn cached(&self, id: SchemaId) -> Option<Arc<Registered>> {
        self.fetched.lock().get(&id).cloned()
    }

    /// This method is [`Self::fetch`] for one of the runtime's blocking threads.
    pub fn fetch_blocking(&self, id: SchemaId) -> Result<Option<Arc<Registered>>> {
        match self.cached(id) {
            Some(known) => Ok(Some(known)),
            None => tokio::runtime::Handle::current().block_on(self.fetch(id)),
        }
    }

    /// This method returns `None` if the registry has no Avro schema with that id.
    async fn fetch(&self, id: SchemaId) -> Result<Option<Arc<Registered>>> {
        if let Some(known) = self.cached(id) {
            return Ok(Some(known));
        } else if self.is_offline {
            return Ok(None);
        }
        let schema = match self.store.fetch(id).await {
            Err(error) if error.kind == ErrorKind::Rejected => None,
            // A wrong address also answers 404, and must not make every record unreadable.
            Ok(None) => self.check().await.map(|()| None)?,
            other => other?,
        };
        let Some(kind) = schema.and_then(|schema| Type::parse(&schema).ok()) else {
            return Ok(None);
        };
        let mut fetched = self.fetched.lock();
        if fetched.len() > MOST_CACHED {
            fetched.clear();
        }
        Ok(Some(fetched.entry(id).or_insert(self.registered(id, kind)).clone()))
    }
}
