//! One task's encoder: keeps its tables' plans, and writes each record's metadata.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use serde_json::{Value, json};
use tailrace_change::{
    Batch, Cell, Change, ControlEvent, LocalDateTime, Op, Result, Row, TableEvent, TableName, TableSchema, now_micros,
};

use super::config::MessageFormat;
use super::control::{self, CREATE_TABLE, TRUNCATE_TABLE};
use super::partition::SCHEMA_TABLE;
use super::plan::{self, Plan};
use super::{Settings, value};
use crate::json::{self, put};
use crate::position::Position;
use crate::{Encoder, Record, Records, Route};

/// Plans of dropped tables and old versions are let go when this many have gathered.
const MOST_PLANS: usize = 20_000;
const METADATA_BYTES: usize = 340;

pub struct TaskEncoder {
    settings: Arc<Settings>,
    /// The shard's field, and the name of the position's.
    source_fields: Vec<u8>,
    plans: HashMap<u64, Arc<Plan>>,
    /// The tables that have had a `create-table`.
    announced: HashSet<TableName>,
    /// The last change's transaction, and its number in that.
    previous: Option<(u64, u32)>,
    /// The start of `metadata`, the same for a whole batch.
    opening: Vec<u8>,
    position: Position,
    scratch: Vec<u8>,
}

impl Encoder for TaskEncoder {
    fn encode(&mut self, batch: &Batch) -> Result<Records> {
        if self.plans.len() > MOST_PLANS {
            self.plans.clear();
        }
        self.position.start_batch();
        self.opening.clear();
        put(&mut self.opening, "\"metadata\":{\"timestamp\":\"");
        value::instant(&mut self.opening, LocalDateTime::from_epoch_micros(now_micros()), true);
        let mut out = Records {
            records: Vec::with_capacity(batch.changes.len()),
            buffer: Vec::with_capacity(batch.size() + batch.changes.len() * METADATA_BYTES),
            ..Records::default()
        };
        // A batch's tables come first, so that their indexes are those of their routes.
        let plans: Vec<_> = batch.tables.iter().map(|table| self.plan(table)).collect();
        for (table, plan) in batch.tables.iter().zip(&plans) {
            let planned = plan.iter().flatten().next().map(|plan| plan.route.clone());
            out.routes.push(planned.unwrap_or_else(|| self.route(&table.name)));
        }
        let mut done = 0;
        let stops = batch.events.iter().map(|(index, note)| (*index, Some(note)));
        for (stop, note) in stops.chain([(batch.changes.len(), None)]) {
            for run in batch.changes[done..stop].chunk_by(|a, b| a.table == b.table) {
                match &plans[run[0].table as usize] {
                    Ok(plan) => self.run(&mut out, batch, plan.as_deref(), run),
                    Err(why) => out.refuse(&batch.table(&run[0]).name, why),
                }
            }
            done = stop;
            note.into_iter().for_each(|note| self.note(&mut out, batch, note));
        }
        Ok(out)
    }

    fn note_resent(&mut self, table: &TableName) {
        self.position.note_resent(table);
    }
}

impl TaskEncoder {
    pub fn new(settings: Arc<Settings>, shard: &str) -> Self {
        Self {
            settings,
            source_fields: [&b",\"source-shard\":"[..], &json::quoted(shard), b",\"source-position\":"].concat(),
            plans: HashMap::new(),
            announced: HashSet::new(),
            previous: None,
            opening: Vec::new(),
            position: Position::default(),
            scratch: Vec::new(),
        }
    }

    /// A truncate comes with a table's name alone, and has none.
    fn plan(&mut self, table: &TableSchema) -> Result<Option<Arc<Plan>>> {
        if !table.columns.is_empty() && !self.plans.contains_key(&table.version) {
            self.plans.insert(table.version, Plan::new(&self.settings, table)?.into());
        }
        Ok(self.plans.get(&table.version).cloned())
    }

    fn route(&self, table: &TableName) -> Arc<Route> {
        Arc::new(self.settings.route(table))
    }

    fn run(&mut self, out: &mut Records, batch: &Batch, plan: Option<&Plan>, changes: &[Change]) {
        let (first, table) = (&changes[0], batch.table(&changes[0]));
        let Some(plan) = plan else {
            for change in changes {
                self.position.set(batch, change.origin, change.row);
                self.control(out, &table.name, TRUNCATE_TABLE, json!({}));
            }
            return;
        };
        // A definition is known only from rows, so where it is wanted, every table's first row brings it.
        if first.op == Op::Read || self.settings.config.include_control_details {
            self.announce(out, plan, table, batch.origins[first.origin as usize].rank);
        }
        changes.iter().for_each(|change| self.change(out, batch, plan, change));
    }

    fn announce(&mut self, out: &mut Records, plan: &Plan, table: &TableSchema, rank: u64) {
        if !self.announced.contains(&table.name) {
            self.announced.insert(table.name.clone());
            self.position.text = format!("{rank}/0/");
            self.control(out, &table.name, CREATE_TABLE, control::definition(plan, table));
        }
    }

    fn note(&mut self, out: &mut Records, batch: &Batch, note: &ControlEvent) {
        match note {
            ControlEvent::Defined(table) => match self.plan(table) {
                Ok(plan) => plan.iter().for_each(|plan| self.announce(out, plan, table, 0)),
                Err(why) => out.refuse(&table.name, &why),
            },
            ControlEvent::Cascaded => self.position.is_cascading = true,
            ControlEvent::Table { origin, table, events } => {
                for (nth, event) in (0..).zip(events) {
                    let config = &self.settings.config;
                    let is_sent = match event {
                        TableEvent::Created => !config.include_control_details,
                        _ => config.include_table_alter_operations,
                    };
                    if *event == TableEvent::Created {
                        self.announced.remove(table);
                    }
                    let described = control::describe(&self.settings, table, event).filter(|_| is_sent);
                    if let Some((operation, details)) = described {
                        self.position.set(batch, *origin, nth);
                        self.control(out, table, operation, details);
                    }
                }
            }
            _ => {}
        }
    }

    fn control(&mut self, out: &mut Records, table: &TableName, operation: &str, details: Value) {
        let Settings { pipeline, config, mappings, .. } = &*self.settings;
        let target = mappings.target_name(table);
        let key = out.append(|out| put(out, &format!("{pipeline}.{target}")));
        let start = out.buffer.len();
        out.buffer.push(b'{');
        if config.include_control_details {
            put(&mut out.buffer, &format!("\"control\":{details},"));
        }
        self.open_metadata(&mut out.buffer, "control", operation, "task-id", key.clone());
        out.buffer.extend(plan::names(&target));
        out.routes.push(self.route(table));
        out.barriers.push(out.records.len());
        self.close(out, out.routes.len() as u32 - 1, key, start);
    }

    /// A row that comes to pass the filters is inserted, and one that ceases to is deleted. A row that gets a new key is
    /// deleted under the old one, unless a before image shows that.
    fn change(&mut self, out: &mut Records, batch: &Batch, plan: &Plan, change: &Change) {
        let (key, is_cascading) = (&batch.table(change).key, self.position.is_cascading);
        // A cascade's delete holds only the row's key.
        let passes = |row: &Row| match is_cascading && change.op == Op::Delete {
            true => plan.filter.may_pass(*row, key),
            false => plan.filter.passes(*row),
        };
        let mut write = |operation, row: Row<'_>, old: Option<Row<'_>>| {
            self.data(out, batch, plan, change, operation, (row, old));
        };
        let has_moved = |old: Row, new: Row| key.iter().any(|column| old.get(*column) != new.get(*column));
        match [batch.before(change), batch.after(change)].map(|row| row.filter(passes)) {
            [None, Some(row)] if change.op == Op::Read => write("load", row, None),
            [None, Some(row)] => write("insert", row, None),
            [Some(old), Some(row)] if has_moved(old, row) && !plan.shows_old(key) => {
                write("delete", old, None);
                write("insert", row, None);
            }
            [Some(old), Some(row)] => write("update", row, Some(old)),
            [Some(row), None] => write("delete", row, None),
            // A cascade's read comes with no earlier image, and that may have passed.
            [None, None] if is_cascading && change.op == Op::Read => {
                let Some(row) = batch.after(change).filter(|row| plan.filter.may_pass(*row, key)) else { return };
                let (keys, delete) = key_alone(batch, change, row);
                keys.before(&delete).into_iter().for_each(|row| write("delete", row, None));
            }
            [None, None] => {}
        }
    }

    #[inline]
    fn data(
        &mut self,
        out: &mut Records,
        batch: &Batch,
        plan: &Plan,
        change: &Change,
        operation: &str,
        (row, old): (Row, Option<Row>),
    ) {
        let transaction = (change.op != Op::Read).then_some(batch.origins[change.origin as usize].rank);
        let mut key_type = SCHEMA_TABLE;
        let key = out.append(|out| key_type = plan.partition.write(out, row, transaction));
        let (start, buffer) = (out.buffer.len(), &mut out.buffer);
        buffer.push(b'{');
        plan.write_data(buffer, row, old, &mut self.scratch);
        buffer.push(b',');
        self.open_metadata(buffer, "data", operation, key_type, key.clone());
        buffer.extend_from_slice(&plan.names);
        if let Some(id) = transaction {
            put(buffer, ",\"transaction-id\":");
            json::integer(buffer, id);
            if self.settings.config.include_transaction_details {
                self.transaction_details(buffer, batch, change);
            }
        }
        self.position.set_for(batch, change);
        self.close(out, change.table, key, start);
    }

    fn open_metadata(
        &mut self,
        out: &mut Vec<u8>,
        record_type: &str,
        operation: &str,
        key_type: &str,
        key: Range<usize>,
    ) {
        out.extend_from_slice(&self.opening);
        let fields = [
            r#"","record-type":""#,
            record_type,
            r#"","operation":""#,
            operation,
            r#"","partition-key-type":""#,
            key_type,
            "\"",
        ];
        fields.into_iter().for_each(|text| put(out, text));
        if self.settings.config.include_partition_value && key_type != SCHEMA_TABLE {
            self.scratch.clear();
            self.scratch.extend_from_slice(&out[key]);
            put(out, ",\"partition-key-value\":");
            json::string(out, &String::from_utf8_lossy(&self.scratch));
        }
    }

    fn transaction_details(&mut self, out: &mut Vec<u8>, batch: &Batch, change: &Change) {
        let origin = &batch.origins[change.origin as usize];
        let number = origin.first_number.wrapping_add(change.row);
        // Writing to a vector cannot fail.
        let _ = write!(out, ",\"transaction-record-id\":{number}");
        if let Some((id, number)) = self.previous.replace((origin.rank, number)) {
            let _ = write!(out, ",\"prev-transaction-id\":{id},\"prev-transaction-record-id\":{number}");
        }
        put(out, ",\"commit-timestamp\":\"");
        value::instant(out, LocalDateTime::from_epoch_micros(origin.micros), true);
        put(out, "\",\"stream-position\":");
        self.scratch.clear();
        let _ = write!(self.scratch, "{}:{}:{}:{}", batch.text(origin.file), origin.offset, change.row, origin.rank);
        json::string(out, &String::from_utf8_lossy(&self.scratch));
    }

    fn close(&self, out: &mut Records, route: u32, key: Range<usize>, start: usize) {
        out.buffer.extend_from_slice(&self.source_fields);
        json::string(&mut out.buffer, &self.position.text);
        let has_line_break = self.settings.config.message_format == MessageFormat::JsonUnformatted;
        put(&mut out.buffer, if has_line_break { "}}\n" } else { "}}" });
        out.records.push(Record { route, key: Some(key), value: Some(start..out.buffer.len()), headers: Vec::new() });
    }
}

/// A delete of the row that shows none of its other values, since the filters keep those out.
fn key_alone(batch: &Batch, change: &Change, row: Row) -> (Batch, Change) {
    let (mut keys, table) = (Batch::default(), batch.table(change));
    let delete = Change { op: Op::Delete, table: keys.add_table(table), first_cell: keys.add_row(row), ..*change };
    for (_, cell) in keys.cells.iter_mut().enumerate().filter(|(column, _)| !table.key.contains(column)) {
        *cell = Cell::Null;
    }
    (keys, delete)
}
