//! Debezium's envelope, keys and tombstones, as its JSON converter gives them with schemas off.

mod config;
mod plan;
mod value;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub use config::DebeziumConfig;
use plan::Plan;
use tailrace_change::{Batch, Change, Op, Result, Row, now_micros};

use crate::json::{self, put};
use crate::{Encoder, Format, Record, Records};

/// Plans of dropped tables and old versions are let go when this many have gathered.
const MOST_PLANS: usize = 20_000;

pub struct Debezium {
    /// The pipeline's name, which is Debezium's `topic.prefix`.
    pub name: String,
    pub connector: &'static str,
}

impl Debezium {
    pub fn new(name: &str, connector: &'static str, _config: DebeziumConfig) -> Self {
        Self { name: name.to_owned(), connector }
    }
}

impl Format for Debezium {
    fn wants(&self) -> tailrace_change::Wants {
        tailrace_change::Wants::default()
    }

    fn topic(&self, table: &tailrace_change::TableName) -> String {
        Plan::new(&self.name, &tailrace_change::Table::new(table.clone(), Vec::new(), Vec::new())).route.topic.clone()
    }

    fn read_back(&self, _: &crate::Stored) -> Option<crate::Meaning> {
        None
    }

    fn encoder(&self, shard: &str) -> Box<dyn Encoder> {
        let version = env!("CARGO_PKG_VERSION");
        let opening = format!(r#","source":{{"version":"{version}","connector":"{}","name":"#, self.connector);
        Box::new(TaskEncoder {
            name: self.name.clone(),
            plans: HashMap::new(),
            envelope: Envelope {
                opening: [opening.as_bytes(), &json::quoted(&self.name)].concat(),
                shard: json::quoted(shard),
                ..Envelope::default()
            },
        })
    }
}

struct TaskEncoder {
    name: String,
    plans: HashMap<u64, Arc<Plan>>,
    envelope: Envelope,
}

impl Encoder for TaskEncoder {
    fn encode_vanished(&mut self, _: &tailrace_change::TableName, _: &[crate::Stored]) -> Result<Records> {
        Ok(Records::default())
    }

    fn encode(&mut self, batch: &Batch) -> Result<Records> {
        if self.plans.len() > MOST_PLANS {
            self.plans.clear();
        }
        let plans: Vec<Arc<Plan>> = (batch.tables.iter())
            .map(|table| self.plans.entry(table.version).or_insert_with(|| Plan::new(&self.name, table).into()).clone())
            .collect();
        let mut out = Records {
            routes: plans.iter().map(|plan| plan.route.clone()).collect(),
            records: Vec::with_capacity(batch.changes.len() * 5 / 4),
            buffer: Vec::with_capacity(batch.size() + batch.changes.len() * 560),
        };
        self.envelope.start_batch();
        let mut origin = None;
        for change in &batch.changes {
            let plan = &plans[change.table as usize];
            if origin.replace((change.origin, change.table)) != Some((change.origin, change.table)) {
                self.envelope.start_origin(batch, change, plan);
            }
            Emitter { out: &mut out, envelope: &self.envelope, plan, change }.emit(batch);
        }
        Ok(out)
    }
}

/// The text around the row images, in the pieces that stay the same for a task, a batch and an origin.
#[derive(Default)]
struct Envelope {
    opening: Vec<u8>,
    shard: Vec<u8>,
    up_to_row: Vec<u8>,
    up_to_op: Vec<u8>,
    closing: Vec<u8>,
}

impl Envelope {
    fn start_batch(&mut self) {
        let now = now_micros();
        self.closing = format!(r#"","ts_ms":{},"ts_us":{now},"ts_ns":{now}000}}"#, now / 1000).into_bytes();
    }

    fn start_origin(&mut self, batch: &Batch, change: &Change, plan: &Plan) {
        let origin = &batch.origins[change.origin as usize];
        let out = &mut self.up_to_row;
        out.clone_from(&self.opening);
        put(out, ",\"ts_ms\":");
        json::integer(out, origin.micros / 1000);
        put(out, if change.op == Op::Read { r#","snapshot":"true","db":"# } else { r#","snapshot":"false","db":"# });
        out.extend_from_slice(&plan.database);
        put(out, ",\"sequence\":null,\"ts_us\":");
        json::integer(out, origin.micros);
        put(out, ",\"ts_ns\":");
        json::integer(out, origin.micros.saturating_mul(1000));
        put(out, ",\"table\":");
        out.extend_from_slice(&plan.table);
        put(out, ",\"server_id\":");
        json::integer(out, origin.server_id);
        put(out, ",\"gtid\":");
        match origin.transaction {
            Some(gtid) => json::string(out, batch.text(gtid)),
            None => put(out, "null"),
        }
        put(out, ",\"file\":");
        json::string(out, batch.text(origin.file));
        put(out, ",\"pos\":");
        json::integer(out, origin.offset);
        put(out, ",\"row\":");

        let out = &mut self.up_to_op;
        out.clear();
        put(out, ",\"thread\":");
        match origin.thread {
            Some(thread) => json::integer(out, thread),
            None => put(out, "null"),
        }
        put(out, ",\"query\":null,\"shard\":");
        out.extend_from_slice(&self.shard);
        put(out, "},\"transaction\":null,\"op\":\"");
    }
}

/// Writes the records of one change.
struct Emitter<'a> {
    out: &'a mut Records,
    envelope: &'a Envelope,
    plan: &'a Plan,
    change: &'a Change,
}

impl Emitter<'_> {
    fn emit(&mut self, batch: &Batch) {
        let (before, after) = (batch.before(self.change), batch.after(self.change));
        match (self.change.op, before.zip(after), &self.plan.key) {
            (Op::Truncate, ..) => {}
            (Op::Read, ..) => self.record(b'r', None, after, None),
            (Op::Insert, ..) => self.record(b'c', None, after, None),
            (Op::Delete, ..) => self.record(b'd', before, None, None),
            (Op::Update, Some((old, new)), Some(key)) if key.differs(old, new) => {
                self.record(b'd', before, None, Some(("__debezium.newkey", new)));
                self.record(b'c', None, after, Some(("__debezium.oldkey", old)));
            }
            (Op::Update, ..) => self.record(b'u', before, after, None),
        }
    }

    fn record(&mut self, op: u8, before: Option<Row>, after: Option<Row>, other_key: Option<(&str, Row)>) {
        let (plan, envelope, row) = (self.plan, self.envelope, self.change.row);
        let key = plan.key.as_ref().map(|key| self.part(|out| key.write(out, after.or(before))));
        let value = self.part(|out| {
            put(out, "{\"before\":");
            plan.row.write(out, before);
            put(out, ",\"after\":");
            plan.row.write(out, after);
            out.extend_from_slice(&envelope.up_to_row);
            json::integer(out, row);
            out.extend_from_slice(&envelope.up_to_op);
            out.push(op);
            out.extend_from_slice(&envelope.closing);
        });
        let mut record = Record { route: self.change.table, key, value: Some(value), headers: Vec::new() };
        if let Some(((name, other), key)) = other_key.zip(plan.key.as_ref()) {
            record.headers.push((name.into(), Some(self.part(|out| key.write_in_header(out, other)))));
        }
        let tombstone = (op == b'd').then(|| Record { value: None, ..record.clone() });
        self.out.records.push(record);
        self.out.records.extend(tombstone);
    }

    fn part(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Range<usize> {
        let start = self.out.buffer.len();
        write(&mut self.out.buffer);
        start..self.out.buffer.len()
    }
}
