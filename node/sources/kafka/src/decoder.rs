//! This module turns one topic's records into changes. What it learns of a table is kept until a record does not match
//! it.

use std::sync::Arc;

use foldhash::HashMap;
use serde_json::Value;
use serde_json::value::RawValue;
use tailrace_change::{
    Batch, BeforeImage, Change, Column, DataType, Error, ErrorKind, Op, SourceInfo, Span, TableName, TableSchema,
    UpstreamOffset,
};
use tailrace_connector::SchemaProvider;
use tokio::runtime::Handle;

use crate::KafkaSourceConfig;
use crate::envelope::{Envelope, Members, Source, Text};
use crate::types::{ColumnType, Unit};
use crate::values;

/// By default, Tailrace gives the shard this name in a key.
const SHARD_KEY_FIELD: &str = "__shard";

pub const TYPES_FIX: &str = "Write the topics with format.value_schemas = true, or in Connect with schemas.enable; or for \
                             the records that exist, declare the decimal, binary, date and time columns in \
                             [source.types] and set source.guess_types = true";

pub enum DecodeError {
    /// Only this record is at fault. The text holds none of its values.
    Unreadable(String),
    Other(Error),
}

impl<T: Into<String>> From<T> for DecodeError {
    fn from(cause: T) -> Self {
        Self::Unreadable(cause.into())
    }
}

pub struct Decoder {
    config: Arc<KafkaSourceConfig>,
    schema_provider: Option<Arc<dyn SchemaProvider>>,
    runtime: Handle,
    /// The topic has several partitions, so other tasks carry some of its tables' changes.
    pub is_scattered: bool,
    /// A topic may carry many shards' tables, so the keys name both the shard and the table.
    known: HashMap<String, RecordSchema>,
    /// Each record's key into `known` is built here, so that it needs no allocation.
    lookup_key: String,
}

struct RecordSchema {
    table: Arc<TableSchema>,
    schema: Option<String>,
    /// These are the members of a row. One that has only ever been null has no type, and so no column.
    members: Vec<(String, Option<ColumnType>)>,
    key: Vec<String>,
}

/// The record and the settings together describe each member of a row.
struct Member {
    name: String,
    kind: Option<ColumnType>,
    is_nullable: bool,
    /// Only the member's JSON has suggested its type.
    is_guessed: bool,
}

pub struct Record<'a> {
    pub key: Option<&'a [u8]>,
    pub value: &'a [u8],
    pub topic: Span,
    pub offset: i64,
}

impl Decoder {
    pub fn new(
        config: Arc<KafkaSourceConfig>,
        schema_provider: Option<Arc<dyn SchemaProvider>>,
        is_scattered: bool,
    ) -> Self {
        Self {
            config,
            schema_provider,
            runtime: Handle::current(),
            is_scattered,
            known: HashMap::default(),
            lookup_key: String::new(),
        }
    }

    /// This method adds the record's change, if it has one and its table `is_wanted`.
    pub fn decode(
        &mut self,
        record: Record,
        batch: &mut Batch,
        is_wanted: impl Fn(&TableName, bool) -> bool,
    ) -> Result<(), DecodeError> {
        let envelope = Envelope::parse(record.value)?;
        if envelope.is_metadata() {
            return Ok(());
        }
        let before = envelope.before.as_ref();
        let after = envelope.after.as_ref();
        let (op, images) = match (envelope.op.as_ref().map(|op| &*op.0), before, after) {
            (Some("r"), _, Some(_)) => (Op::Read, [None, after]),
            (Some("c"), _, Some(_)) => (Op::Insert, [None, after]),
            (Some("u"), _, Some(_)) => (Op::Update, [before, after]),
            (Some("d"), Some(_), _) => (Op::Delete, [before, None]),
            (Some("t"), ..) => (Op::Truncate, [None, None]),
            _ => return Err("it has no `op` with the rows for it; flattened records are not read".into()),
        };
        let source = envelope.source.as_ref().ok_or("it has no `source`")?;
        let table = &source.table.as_ref().ok_or("it names no table")?.0;
        self.refuse_placeholder(source, table, after)?;
        let shard = source.shard_or_name();
        let named = |columns, key, refusal| {
            let plain = TableSchema::unshared(TableName::new(source.namespace(), &**table), columns, key);
            Arc::new(TableSchema {
                shard: Some(source.shard()),
                is_scattered: self.is_scattered,
                refusal,
                ..plain
            })
        };

        let first_cell = batch.cells.len() as u32;
        let table = match images.iter().flatten().last() {
            None => named(Vec::new(), Vec::new(), None),
            Some(row) => {
                let key = record
                    .key
                    .map(|key| Members::of_key(key).ok_or("its key is no JSON object"))
                    .transpose()?;
                let schema = envelope.schema.map(|schema| schema.get());
                self.lookup_key.clear();
                self.lookup_key
                    .extend([shard, "\0", &source.db.0, "\0", source.namespace(), "\0", table]);
                let known = self.known.get(&self.lookup_key);
                if !known.is_some_and(|record_schema| record_schema.matches(schema, key.as_ref(), &images)) {
                    let bare = named(Vec::new(), Vec::new(), None);
                    self.refuse_second_table(source, &bare.name)
                        .map_err(DecodeError::Other)?;
                    let members = self.infer_members(&bare.name, schema, row, &images, known)?;
                    let refusal = if self.config.guess_types {
                        None
                    } else {
                        refuse_guesses(&members)
                    };
                    let named = |columns, key| named(columns, key, refusal);
                    let record_schema = RecordSchema::new(members, schema, key.as_ref(), shard, named);
                    self.known.insert(self.lookup_key.clone(), record_schema);
                }
                let record_schema = &self.known[&self.lookup_key];
                if is_wanted(&record_schema.table.name, false) {
                    for image in images.iter().flatten() {
                        record_schema.fill(image, &self.config, schema.is_some(), batch)?;
                    }
                }
                record_schema.table.clone()
            }
        };
        if is_wanted(&table.name, op == Op::Truncate && self.is_scattered) {
            let to_micros = |millis: i64| millis.saturating_mul(1000);
            let upstream = UpstreamOffset {
                topic: record.topic,
                offset: record.offset,
                micros: envelope.ts_ms.map_or(0, to_micros),
            };
            let origin = SourceInfo {
                commit_micros: source.ts_ms.map(to_micros),
                upstream: Some(upstream),
                ..SourceInfo::default()
            };
            let before = if images[0].is_some() {
                BeforeImage::Full
            } else {
                BeforeImage::Absent
            };
            let table = batch.add_table(&table);
            let origin = batch.add_origin(origin);
            batch.changes.push(Change {
                before,
                ..Change::new(op, table, origin, first_cell)
            });
        }
        Ok(())
    }

    fn refuse_placeholder(&self, source: &Source, table: &str, after: Option<&Members>) -> Result<(), DecodeError> {
        // MySQL's connectors name no schema, and their rows are always whole.
        if source.schema.is_none() {
            return Ok(());
        }
        let Some(column) = after.and_then(|row| self.config.placeholder.find_in(row)) else {
            return Ok(());
        };
        Err(DecodeError::Unreadable(format!(
            "table {}.{table}: Debezium left out the unchanged value of column {column}. On PostgreSQL, give the \
             table REPLICA IDENTITY FULL, and have the connector send those rows again",
            source.namespace()
        )))
    }

    /// Release 0.2.0 named a table after its database even where it has a schema. A second table beside that one would
    /// lack the earlier rows, and leave the first to go stale.
    fn refuse_second_table(&self, source: &Source, name: &TableName) -> Result<(), Error> {
        let former = TableName::new(&*source.db.0, &name.table);
        let Some(schema_provider) = self.schema_provider.as_ref().filter(|_| former != *name) else {
            return Ok(());
        };
        let exists = |table: &TableName| {
            self.runtime
                .block_on(schema_provider.columns(table))
                .map(|columns| !columns.is_empty())
        };
        if !exists(&former)? || exists(name)? {
            return Ok(());
        }
        let cause = format!("its table is named {name}, after its schema, but the sink has only {former}");
        let mut fix = format!(
            "For new tables, add a route whose `source` matches only {}.*.",
            name.database
        );
        // Rows whose shard has a new name would be doubled in the old table.
        if source.shard() == source.shard_or_name() {
            fix += &format!(
                " To go on in the old ones, set sink.table = \"{}.{{table}}\".",
                former.database
            );
        }
        Err(Error::new(ErrorKind::Config, cause, fix))
    }

    /// This function returns the table that an unreadable record was meant for, if it says so.
    pub fn table_named_in(value: &[u8]) -> Option<TableName> {
        let source = Envelope::parse(value).ok()?.source?;
        Some(TableName::new(source.namespace(), &*source.table.as_ref()?.0))
    }

    /// This method returns the tables that the decoder has met.
    pub fn tables(&self) -> impl Iterator<Item = &TableName> {
        self.known.values().map(|record_schema| &record_schema.table.name)
    }

    fn infer_members(
        &self,
        table: &TableName,
        schema: Option<&str>,
        row: &Members,
        images: &[Option<&Members>; 2],
        earlier: Option<&RecordSchema>,
    ) -> Result<Vec<Member>, DecodeError> {
        if let Some(schema) = schema {
            return members_of_schema(schema, row);
        }
        let hinted = match &self.schema_provider {
            Some(provider) => self
                .runtime
                .block_on(provider.columns(table))
                .map_err(DecodeError::Other)?,
            None => Vec::new(),
        };
        let member = |name: &str| {
            let hint = hinted.iter().find(|column| column.name.eq_ignore_ascii_case(name));
            let values = images
                .iter()
                .flatten()
                .flat_map(|image| &image.0)
                .filter(|(it, _)| it.0 == name);
            let is_outgrown = |hint: &ColumnType| values.clone().any(|(_, json)| hint.is_outgrown_by(json.get()));
            let seen = || {
                values
                    .clone()
                    .filter_map(|(_, json)| ColumnType::of_value(&serde_json::from_str(json.get()).ok()?))
                    .next_back()
            };
            let known = || earlier?.members.iter().find(|(it, _)| it == name)?.1.clone();
            let kind = match (
                self.config.declared(table, name),
                hint.map(|hint| hint.kind.clone()),
                seen().or_else(known),
            ) {
                (Some(declared), ..) => Some(declared.clone()),
                // A field that is a string also holds what has no type of its own.
                (_, Some(DataType::Text), Some(seen)) if seen.kind == DataType::Json => Some(seen),
                (_, hint, seen) => hint.map(ColumnType::hinted).filter(|hint| !is_outgrown(hint)).or(seen),
            };
            let is_guessed = hint.is_none()
                && self.config.declared(table, name).is_none()
                && !self.config.unused_columns.covers(table, name);
            Member {
                name: name.to_owned(),
                kind,
                is_nullable: hint.is_none_or(|hint| hint.nullable),
                is_guessed,
            }
        };
        Ok(row.names().map(member).collect())
    }
}

/// Types the members of a row by the Connect schema in its record.
fn members_of_schema(schema: &str, row: &Members) -> Result<Vec<Member>, DecodeError> {
    let schema: Value = serde_json::from_str(schema).unwrap_or_default();
    let mut parts = schema["fields"].as_array().into_iter().flatten();
    let fields = parts
        .find(|part| part["field"] == "after")
        .and_then(|after| after["fields"].as_array());
    let member = |name: &str| {
        let field = fields?.iter().find(|field| field["field"] == name)?;
        let kind = Some(ColumnType::of_schema(field));
        Some(Member {
            name: name.to_owned(),
            kind,
            is_nullable: field["optional"] != false,
            is_guessed: false,
        })
    };
    let members: Option<Vec<_>> = row.names().map(member).collect();
    members.ok_or_else(|| "its schema lacks one of its columns".into())
}

/// A whole number may be a date or a time, and a string a decimal or bytes in Base64.
fn refuse_guesses(members: &[Member]) -> Option<Error> {
    let is_ambiguous = |kind: &ColumnType| !matches!(kind.kind, DataType::Bit { .. } | DataType::Double);
    let guessed = members
        .iter()
        .filter(|member| member.is_guessed && member.kind.as_ref().is_some_and(is_ambiguous));
    let names: Vec<_> = guessed.map(|member| &*member.name).collect();
    if names.is_empty() {
        return None;
    }
    let cause = format!(
        "its records have no schemas, so nothing tells the types of {}: a decimal would land as Base64 text, and a \
         date as a number",
        names.join(", ")
    );
    Some(Error::new(ErrorKind::Unsupported, cause, TYPES_FIX))
}

impl RecordSchema {
    fn new(
        members: Vec<Member>,
        schema: Option<&str>,
        key: Option<&Members>,
        shard: &str,
        named: impl FnOnce(Vec<Column>, Vec<usize>) -> Arc<TableSchema>,
    ) -> Self {
        // A router adds the shard to the key, and that is no column.
        let is_added = |(name, json): &(Text, &RawValue)| {
            name.0 == SHARD_KEY_FIELD || name.0.starts_with("__dbz__") || json.get().trim_matches('"') == shard
        };
        let added: Vec<_> = key
            .iter()
            .flat_map(|key| &key.0)
            .filter(|it| is_added(it))
            .map(|(name, _)| &*name.0)
            .collect();
        let key: Vec<String> = key.iter().flat_map(|key| key.names()).map(Into::into).collect();
        let column = |Member {
                          name,
                          kind,
                          is_nullable,
                          ..
                      }: &Member| {
            let nullable = *is_nullable && (schema.is_some() || !key.contains(name));
            Some(Column {
                name: name.clone(),
                kind: kind.as_ref()?.kind.clone(),
                nullable,
            })
        };
        let columns: Vec<_> = members.iter().filter_map(column).collect();
        let index = |name: &String| columns.iter().position(|column| column.name == *name);
        // Part of a key would take different rows for one.
        let indexes = key
            .iter()
            .filter(|name| index(name).is_some() || !added.contains(&name.as_str()))
            .map(index);
        let indexes = indexes.collect::<Option<_>>().unwrap_or_default();
        let untyped = members
            .iter()
            .filter(|member| member.kind.is_none())
            .map(|it| it.name.clone())
            .collect();
        let table = Arc::new(TableSchema {
            untyped,
            ..named(columns, indexes).new_version()
        });
        let members = members.into_iter().map(|member| (member.name, member.kind)).collect();
        Self {
            table,
            schema: schema.map(Into::into),
            members,
            key,
        }
    }

    fn matches(&self, schema: Option<&str>, key: Option<&Members>, images: &[Option<&Members>; 2]) -> bool {
        let fits = |image: &&Members| {
            let mut pairs = image.0.iter().zip(&self.members);
            image.0.len() == self.members.len()
                && pairs.all(|((name, json), (known, kind))| {
                    name.0 == *known
                        && (json.get() == "null" || kind.as_ref().is_some_and(|kind| !kind.is_outgrown_by(json.get())))
                })
        };
        self.schema.as_deref() == schema
            && key
                .iter()
                .flat_map(|key| key.names())
                .eq(self.key.iter().map(String::as_str))
            && images.iter().flatten().all(fits)
    }

    fn fill(
        &self,
        image: &Members,
        config: &KafkaSourceConfig,
        has_schema: bool,
        batch: &mut Batch,
    ) -> Result<(), DecodeError> {
        if !image.names().eq(self.members.iter().map(|(name, _)| name.as_str())) {
            return Err("its rows before and after have different columns".into());
        }
        let decimals = if has_schema {
            Default::default()
        } else {
            config.decimals
        };
        for ((_, json), (name, kind)) in image.0.iter().zip(&self.members) {
            let Some(kind) = kind else { continue };
            let table = &self.table.name;
            match values::cell(json.get(), kind, decimals, batch) {
                Some(cell) => batch.cells.push(cell),
                None if matches!(kind.kind, DataType::DateTime { .. }) && kind.unit == Unit::Unknown => {
                    let cause = format!("table {table}: nothing says in which unit column {name} counts time");
                    let fix = "Declare it as timestamp_ms or timestamp_us in [source.types].";
                    return Err(DecodeError::Other(Error::new(ErrorKind::Config, cause, fix)));
                }
                None => return Err(format!("table {table}: the value of column {name} is no {:?}", kind.kind).into()),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tailrace_change::Value as CellValue;

    use super::*;

    fn decode(value: Value) -> (Batch, Change) {
        let types = json!({"d.t": {"id": "long", "at": "timestamptz"}});
        let config = json!({"type": "kafka", "brokers": "b:1", "topics": ["p.*"], "types": types});
        let mut decoder = Decoder::new(Arc::new(serde_json::from_value(config).unwrap()), None, false);
        let mut batch = Batch::default();
        let value = value.to_string();
        let record = Record {
            key: Some(br#"{"id":1}"#),
            value: value.as_bytes(),
            topic: batch.add_text("p.d.t"),
            offset: 7,
        };
        assert!(decoder.decode(record, &mut batch, |_, _| true).is_ok());
        let change = batch.changes[0];
        (batch, change)
    }

    #[tokio::test]
    async fn an_update_has_a_before_image_only_if_its_record_has_one() {
        let update = |before: Value| {
            decode(json!({"op": "u", "before": before, "after": {"id": 1}, "source": {"db": "d", "table": "t"}}))
        };
        let (batch, change) = update(Value::Null);
        assert_eq!(change.before, BeforeImage::Absent);
        assert_eq!(batch.cells.len(), 1);
        assert_eq!(batch.after(&change).unwrap().get(0), CellValue::Int(1));

        let (batch, change) = update(json!({"id": 2}));
        assert_eq!(batch.before(&change).unwrap().get(0), CellValue::Int(2));
        assert_eq!(batch.after(&change).unwrap().get(0), CellValue::Int(1));
    }

    #[tokio::test]
    async fn a_change_names_its_record_and_has_a_commit_time_only_if_that_gives_one() {
        for (millis, expected) in [(None, None), (Some(0), Some(0)), (Some(5), Some(5000))] {
            let source = json!({"db": "d", "table": "t", "ts_ms": millis});
            let (batch, _) = decode(json!({"op": "c", "after": {"id": 1}, "source": source}));
            assert_eq!(batch.origins[0].commit_micros, expected);
            let upstream = batch.origins[0].upstream.unwrap();
            assert_eq!((batch.text(upstream.topic), upstream.offset), ("p.d.t", 7));
        }
    }

    #[tokio::test]
    async fn the_first_instant_of_1970_is_a_real_time() {
        let after = json!({"at": "1970-01-01T00:00:00Z", "id": 1});
        let (batch, change) = decode(json!({"op": "c", "after": after, "source": {"db": "d", "table": "t"}}));
        let CellValue::LocalDateTime(time) = batch.after(&change).unwrap().get(0) else {
            panic!("it is no time")
        };
        assert_eq!(time.epoch_micros(), Some(0));
    }
}
