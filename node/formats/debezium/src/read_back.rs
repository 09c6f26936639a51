//! This module puts rows and stored records in the same terms: a key's text, and a hash of each field's JSON text.

use std::io::Write;
use std::sync::Arc;

use async_trait::async_trait;
use tailrace_avro::connect::legal_name;
use tailrace_change::{Batch, Change, Error, ErrorKind, Result, Row, TableSchema};
use tailrace_connector::format::{Projector, ReadBack, RecordParser, Route, VisitImage};
use tailrace_connector::{NULL_HASH, Projection, ShardTable};
use xxhash_rust::xxh3::xxh3_64;

use crate::Settings;
use crate::avro::AvroKey;
use crate::avro_read_back::{self, AvroParser};
use crate::metadata::Meta;
use crate::parser::TopicParser;
use crate::plan::{Plan, key_columns};
use crate::record_parts::SchemaSplitter;

pub struct DebeziumReadBack(pub Arc<Settings>);

#[async_trait]
impl ReadBack for DebeziumReadBack {
    async fn projector(&self, part: &ShardTable) -> Result<Box<dyn Projector>> {
        let plan = self.0.plan(&part.key_space, &part.table)?;
        let avro_key = match self.0.plain_avro() {
            Some(registry) => AvroKey::new(registry, &self.0, &part.key_space, &plan).await?,
            None => None,
        };
        Ok(Box::new(TableProjector {
            plan,
            avro_key,
            settings: self.0.clone(),
        }))
    }

    fn parser(
        &self,
        parts: &[(usize, &ShardTable, &dyn Projector)],
        only_shard: Option<&str>,
    ) -> Box<dyn RecordParser> {
        let parser = TopicParser::new(&self.0, parts, only_shard);
        match self.0.plain_avro() {
            Some(registry) => Box::new(AvroParser::new(parser, registry.clone())),
            None => Box::new(parser),
        }
    }

    fn deletes_by_source_key(&self, table: &TableSchema) -> bool {
        let is_within = |key: Vec<usize>| !key.is_empty() && key.iter().all(|column| table.key.contains(column));
        key_columns(&self.0.config, table).is_ok_and(is_within)
    }
}

struct TableProjector {
    plan: Plan,
    avro_key: Option<AvroKey>,
    settings: Arc<Settings>,
}

impl TableProjector {
    fn gap(&self) -> Option<Error> {
        let settings = &self.settings;
        settings.config.flatten.as_ref()?;
        let (namespace, field) = match settings.database {
            Some(_) => (Meta::Schema, "source.schema"),
            None => (Meta::Database, "source.db"),
        };
        let has = |wanted: Meta| settings.added.fields.iter().any(|(_, meta)| *meta == wanted);
        let names_table = has(namespace) && has(Meta::Table);
        if settings.has_sequences && !names_table {
            let fix = format!("Add \"{field}\" and \"source.table\" to format.flatten.fields.");
            return Some(Error::new(
                ErrorKind::Config,
                "flattened records do not name their table",
                fix,
            ));
        }
        let cause = "it has no key, and a flattened update does not say which row it replaces";
        let fix = "Give it a key, in the source or in [[format.keys]].";
        self.plan
            .key
            .is_none()
            .then(|| Error::new(ErrorKind::Config, cause, fix))
    }

    fn write_key(&self, out: &mut Vec<u8>, row: Row, scratch: &mut Vec<u8>) {
        let Some(key) = &self.plan.key else { return };
        scratch.clear();
        match &self.avro_key {
            Some(avro) if avro.write(scratch, &key.columns, row).is_ok() => {
                avro_read_back::write_key(out, &avro.registered, &scratch[avro.registered.prefix.len()..]);
            }
            _ => key.write(out, row),
        }
    }
}

impl Projector for TableProjector {
    fn route(&self) -> &Route {
        &self.plan.route
    }

    fn projection(&self) -> Projection {
        let stored_name = |name: &str| {
            if self.settings.plain_avro().is_some() {
                legal_name(name, false)
            } else {
                name.to_owned()
            }
        };
        Projection {
            fields: self.plan.row.names().map(stored_name).collect(),
            key: self
                .plan
                .key
                .iter()
                .flat_map(|key| key.names())
                .map(String::from)
                .collect(),
            gap: self.gap(),
            caveat: None,
        }
    }

    fn project(&self, batch: &Batch, changes: &[Change], visit: &mut VisitImage) {
        let (mut key, mut scratch, mut hashes) = (Vec::new(), Vec::new(), Vec::new());
        let mut key_text = KeyText::new(&self.settings);
        for (index, change) in changes.iter().enumerate() {
            for row in [batch.before(change), batch.after(change)].into_iter().flatten() {
                key.clear();
                self.write_key(&mut key, row, &mut scratch);
                hashes.clear();
                self.plan
                    .row
                    .visit_values(row, &mut scratch, |text| hashes.push(hash(text)));
                visit(index, key_text.of(&key), &hashes);
            }
        }
    }
}

#[inline]
pub(crate) fn hash(json: &[u8]) -> u64 {
    if json == b"null" { NULL_HASH } else { xxh3_64(json) }
}

/// Keys that differ only in their schemas are different keys to Kafka, so a schema's hash stands in for it.
pub(crate) struct KeyText {
    /// A stream has none, since it keeps only a hash of a long key.
    schemas: Option<SchemaSplitter>,
    text: Vec<u8>,
}

impl KeyText {
    pub fn new(settings: &Settings) -> Self {
        Self {
            schemas: (!settings.has_sequences).then(SchemaSplitter::default),
            text: Vec::new(),
        }
    }

    #[inline]
    pub fn of<'a>(&'a mut self, key: &'a [u8]) -> &'a [u8] {
        let Some((Some(schema), payload)) = self.schemas.as_mut().map(|it| it.split(key)) else {
            return key;
        };
        self.text.clear();
        self.text
            .extend_from_slice(payload.strip_suffix(b"}").unwrap_or(payload));
        // Writing to a vector cannot fail.
        let _ = write!(self.text, " (schema {:012x})", xxh3_64(schema) >> 16);
        &self.text
    }
}
