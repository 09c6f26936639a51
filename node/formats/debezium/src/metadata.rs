//! The fields of an envelope besides its rows: their names, schemas and values.

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_change::{Batch, SourceInfo};

use super::Settings;
use super::schema::Schema;
use crate::json::{self, put};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Meta {
    Version,
    Connector,
    Name,
    CommitMillis,
    Snapshot,
    Database,
    Sequence,
    CommitMicros,
    CommitNanos,
    Table,
    ServerId,
    Gtid,
    File,
    Position,
    Row,
    Thread,
    Query,
    Shard,
    TransactionId,
    TotalOrder,
    TableOrder,
    Op,
    Millis,
    Micros,
    Nanos,
}

/// Each block's fields, in the order in which they are written.
const SOURCE: [(&str, Meta); 18] = [
    ("version", Meta::Version),
    ("connector", Meta::Connector),
    ("name", Meta::Name),
    ("ts_ms", Meta::CommitMillis),
    ("snapshot", Meta::Snapshot),
    ("db", Meta::Database),
    ("sequence", Meta::Sequence),
    ("ts_us", Meta::CommitMicros),
    ("ts_ns", Meta::CommitNanos),
    ("table", Meta::Table),
    ("server_id", Meta::ServerId),
    ("gtid", Meta::Gtid),
    ("file", Meta::File),
    ("pos", Meta::Position),
    ("row", Meta::Row),
    ("thread", Meta::Thread),
    ("query", Meta::Query),
    ("shard", Meta::Shard),
];
const TRANSACTION: [(&str, Meta); 3] =
    [("id", Meta::TransactionId), ("total_order", Meta::TotalOrder), ("data_collection_order", Meta::TableOrder)];
const TOP: [(&str, Meta); 4] =
    [("op", Meta::Op), ("ts_ms", Meta::Millis), ("ts_us", Meta::Micros), ("ts_ns", Meta::Nanos)];

impl Meta {
    pub fn schema(self) -> Schema {
        use Meta::*;
        match self {
            Version | Connector | Name | Database | File | TransactionId | Op => Schema::of("string"),
            Sequence | Table | Gtid | Query | Shard => Schema::of("string").optional(),
            CommitMillis | ServerId | Position | TotalOrder | TableOrder => Schema::of("int64"),
            CommitMicros | CommitNanos | Thread | Millis | Micros | Nanos => Schema::of("int64").optional(),
            Row => Schema::of("int32"),
            Snapshot => Schema::logical("string", "data.Enum")
                .parameter(
                    "allowed",
                    "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental",
                )
                .with_default(Some("false"))
                .optional(),
        }
    }
}

fn schemas<const N: usize>(block: [(&str, Meta); N]) -> [(&str, Schema); N] {
    block.map(|(name, meta)| (name, meta.schema()))
}

pub fn source_schema(connector: &str) -> Schema {
    Schema::structure(schemas(SOURCE)).named(format!("io.debezium.connector.{connector}.Source")).version(1)
}

pub fn envelope_schema(connector: &str, row: Schema) -> Schema {
    let transaction = Schema::structure(schemas(TRANSACTION)).optional().named("event.block").version(1);
    let blocks =
        [("before", row.clone()), ("after", row), ("source", source_schema(connector)), ("transaction", transaction)];
    Schema::structure(blocks.into_iter().chain(schemas(TOP))).version(2)
}

/// A field of the envelope that a flattened record keeps: `table`, `source.ts_ms` or `source.ts_ms:new_name`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct AddedField {
    pub meta: Meta,
    name: String,
}

impl AddedField {
    pub fn name(&self, prefix: &str) -> String {
        format!("{prefix}{}", self.name)
    }
}

impl TryFrom<String> for AddedField {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (path, name) = text.split_once(':').unwrap_or((&text, ""));
        let find = |block: &[(&str, Meta)], name| block.iter().find(|field| field.0 == name).map(|field| field.1);
        let meta = match path.split_once('.') {
            Some(("source", field)) => find(&SOURCE, field),
            Some(("transaction", field)) => find(&TRANSACTION, field),
            _ => find(&TOP, path).or(find(&TRANSACTION, path)).or(find(&SOURCE, path)),
        };
        let meta = meta.ok_or_else(|| {
            format!("{path:?} is not a field of the envelope, such as op, ts_ms, source.table or transaction.id")
        })?;
        Ok(Self { meta, name: if name.is_empty() { path.replace('.', "_") } else { name.to_owned() } })
    }
}

#[derive(Clone, Copy)]
pub enum Scalar<'a> {
    Null,
    Int(i64),
    Text(&'a str),
}

impl Scalar<'_> {
    pub fn write(self, out: &mut Vec<u8>) {
        match self {
            Self::Null => put(out, "null"),
            Self::Int(int) => json::integer(out, int),
            Self::Text(text) => json::string(out, text),
        }
    }
}

/// Where a run of records comes from.
#[derive(Clone, Copy)]
pub struct Provenance<'a> {
    pub settings: &'a Settings,
    pub shard: &'a str,
    pub database: &'a str,
    pub table: Option<&'a str>,
    pub is_copy: bool,
    pub place: Place<'a>,
}

/// An [`SourceInfo`] with its text at hand.
#[derive(Clone, Copy, Default)]
pub struct Place<'a> {
    pub micros: i64,
    pub server_id: u32,
    pub gtid: Option<&'a str>,
    pub file: &'a str,
    pub offset: u64,
    pub thread: Option<u32>,
}

impl<'a> Place<'a> {
    pub fn of(batch: &'a Batch, origin: u32) -> Self {
        let SourceInfo { micros, server_id, transaction, file, offset, thread, .. } = batch.origins[origin as usize];
        Self {
            micros,
            server_id,
            gtid: transaction.map(|span| batch.text(span)),
            file: batch.text(file),
            offset,
            thread,
        }
    }
}

/// A change's place in its transaction, counted from 1.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    pub id: &'a str,
    pub total: i64,
    pub in_table: i64,
}

/// What differs among the records of a run.
#[derive(Clone, Copy)]
pub struct Particulars<'a> {
    pub op: &'static str,
    pub row: u32,
    pub order: Option<Order<'a>>,
    /// Only for a sink that may repeat records.
    pub position: Option<&'a str>,
}

impl<'a> Provenance<'a> {
    /// The value that a flattened record gets. `now` is the time of encoding.
    pub fn get(&self, meta: Meta, record: &Particulars<'a>, now: i64) -> Scalar<'a> {
        use Scalar::{Int, Null, Text};
        let place = &self.place;
        match meta {
            Meta::Version => Text(env!("CARGO_PKG_VERSION")),
            Meta::Connector => Text(self.settings.connector),
            Meta::Name => Text(&self.settings.prefix),
            Meta::CommitMillis => Int(place.micros / 1000),
            Meta::CommitMicros => Int(place.micros),
            Meta::CommitNanos => Int(place.micros.saturating_mul(1000)),
            Meta::Snapshot if self.is_copy => Text("true"),
            Meta::Database => Text(self.database),
            Meta::Table => self.table.map_or(Null, Text),
            // In Debezium "false" is only the default of `snapshot`, and flattening loses it.
            Meta::Snapshot | Meta::Query => Null,
            Meta::Sequence => record.position.map_or(Null, Text),
            Meta::ServerId => Int(place.server_id.into()),
            Meta::Gtid => place.gtid.map_or(Null, Text),
            Meta::File => Text(place.file),
            Meta::Position => Int(place.offset as i64),
            Meta::Row => Int(record.row.into()),
            Meta::Thread => place.thread.map_or(Null, |thread| Int(thread.into())),
            Meta::Shard => Text(self.shard),
            Meta::TransactionId => record.order.map_or(Null, |order| Text(order.id)),
            Meta::TotalOrder => record.order.map_or(Null, |order| Int(order.total)),
            Meta::TableOrder => record.order.map_or(Null, |order| Int(order.in_table)),
            Meta::Op => Text(record.op),
            Meta::Millis => Int(now / 1000),
            Meta::Micros => Int(now),
            Meta::Nanos => Int(now.saturating_mul(1000)),
        }
    }
}

/// The text of [`SOURCE`], before and after the number in `row`. It is made anew for each transaction and table, so it
/// is written out by hand.
#[derive(Default)]
pub struct SourceText {
    opening: Vec<u8>,
    shard: Vec<u8>,
    up_to_row: Vec<u8>,
    /// Where in that the `null` of `sequence` starts.
    sequence_at: usize,
    after_row: Vec<u8>,
}

impl SourceText {
    pub fn new(settings: &Settings, shard: &str) -> Self {
        let (version, Settings { connector, prefix, .. }) = (env!("CARGO_PKG_VERSION"), settings);
        let mut opening = format!(r#"{{"version":"{version}","connector":"{connector}","name":"#).into_bytes();
        json::string(&mut opening, prefix);
        Self { opening, shard: json::quoted(shard), ..Self::default() }
    }

    pub fn set(&mut self, provenance: &Provenance) {
        let Provenance { database, table, is_copy, place, .. } = *provenance;
        let out = &mut self.up_to_row;
        out.clone_from(&self.opening);
        put(out, ",\"ts_ms\":");
        json::integer(out, place.micros / 1000);
        put(out, if is_copy { r#","snapshot":"true","db":"# } else { r#","snapshot":"false","db":"# });
        json::string(out, database);
        put(out, ",\"sequence\":");
        self.sequence_at = out.len();
        put(out, "null,\"ts_us\":");
        json::integer(out, place.micros);
        put(out, ",\"ts_ns\":");
        json::integer(out, place.micros.saturating_mul(1000));
        put(out, ",\"table\":");
        table.map_or(Scalar::Null, Scalar::Text).write(out);
        put(out, ",\"server_id\":");
        json::integer(out, place.server_id);
        put(out, ",\"gtid\":");
        place.gtid.map_or(Scalar::Null, Scalar::Text).write(out);
        put(out, ",\"file\":");
        json::string(out, place.file);
        put(out, ",\"pos\":");
        json::integer(out, place.offset);
        put(out, ",\"row\":");

        let out = &mut self.after_row;
        out.clear();
        put(out, ",\"thread\":");
        place.thread.map_or(Scalar::Null, |thread| Scalar::Int(thread.into())).write(out);
        put(out, ",\"query\":null,\"shard\":");
        out.extend_from_slice(&self.shard);
        out.push(b'}');
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, row: u32, position: Option<&str>) {
        match position {
            None => out.extend_from_slice(&self.up_to_row),
            Some(position) => {
                out.extend_from_slice(&self.up_to_row[..self.sequence_at]);
                json::string(out, position);
                out.extend_from_slice(&self.up_to_row[self.sequence_at + "null".len()..]);
            }
        }
        json::integer(out, row);
        out.extend_from_slice(&self.after_row);
    }
}
