//! One task's encoder: keeps its tables' plans, and decides which events each change makes.

use std::collections::HashMap;
use std::sync::Arc;

use tailrace_change::{Batch, Change, Error, Note, Op, Result, Row, Table, TableName, now_micros};

use super::Settings;
use super::config::Operation;
use super::metadata::{Particulars, Place, Provenance};
use super::notes::Notes;
use super::parse::parse;
use super::plan::Plan;
use super::schema::Wrapper;
use super::shape::{Event, Image, Shape};
use crate::json::put;
use crate::{Encoder, Fact, Meaning, Records, Route, Stored, position};

/// Plans of dropped tables and old versions are let go when this many have gathered.
const MOST_PLANS: usize = 20_000;
const ENVELOPE_BYTES: usize = 560;

pub struct TaskEncoder {
    settings: Arc<Settings>,
    shard: String,
    plans: HashMap<u64, Arc<Plan>>,
    /// The table that each [`exclusive_name`](super::routing::Destination::exclusive_name) belongs to.
    owners: HashMap<String, TableName>,
    shape: Shape,
    notes: Notes,
    /// That of the change being written, if records carry one.
    position: Option<String>,
}

impl TaskEncoder {
    pub fn new(settings: Arc<Settings>, shard: &str) -> Self {
        let (shape, notes) = (Shape::new(&settings, shard), Notes::new(&settings, shard));
        let position = settings.has_positions.then(String::new);
        Self {
            settings,
            shard: shard.to_owned(),
            plans: HashMap::new(),
            owners: HashMap::new(),
            shape,
            notes,
            position,
        }
    }

    fn plan(&mut self, table: &Table) -> Result<Arc<Plan>> {
        if let Some(plan) = self.plans.get(&table.version).or_else(|| self.plan_for_truncate(table)) {
            return Ok(plan.clone());
        }
        let destination = self.settings.destination(&table.name, &self.shard);
        if let Some(name) = &destination.exclusive_name {
            let owner = self.owners.entry(name.clone()).or_insert_with(|| table.name.clone());
            if *owner != table.name {
                return Err(Error::lasting(
                    format!("tables {owner} and {} both get the name {name}, so their keys would be mixed", table.name),
                    "Give one of them a topic of its own in format.routes, or exclude it.",
                ));
            }
        }
        let plan = Plan::new(&self.settings, &self.shard, table, destination);
        let plan = Arc::new(plan.map_err(|error| error.about(format!("table {}", table.name)))?);
        self.plans.insert(table.version, plan.clone());
        Ok(plan)
    }

    /// A truncate comes with a table's name alone, so its schema is that of the table's last rows.
    fn plan_for_truncate(&self, table: &Table) -> Option<&Arc<Plan>> {
        if !table.columns.is_empty() || !self.settings.config.value_schemas {
            return None;
        }
        let versions = self.plans.iter().filter(|(_, plan)| plan.route.table == table.name);
        versions.max_by_key(|(version, _)| **version).map(|(_, plan)| plan)
    }
}

impl Encoder for TaskEncoder {
    fn encode(&mut self, batch: &Batch) -> Result<Records> {
        if self.plans.len() > MOST_PLANS {
            self.plans.clear();
            self.owners.clear();
        }
        let plans = batch.tables.iter().map(|table| self.plan(table)).collect::<Result<Vec<_>>>()?;
        let schema_bytes =
            |plan: &Arc<Plan>| plan.wrapper.size() + plan.key.as_ref().map_or(0, |key| key.wrapper.size());
        let record_bytes = ENVELOPE_BYTES + plans.iter().map(schema_bytes).min().unwrap_or(0);
        let mut out = Records {
            routes: plans.iter().map(|plan| plan.route.clone()).collect(),
            records: Vec::with_capacity(batch.changes.len() * 5 / 4),
            buffer: Vec::with_capacity(batch.size() + batch.changes.len() * record_bytes),
            barriers: Vec::new(),
        };
        let Self { settings, shard, shape, notes, position, .. } = self;
        shape.start_batch();
        let mut done = 0;
        let stops = batch.notes.iter().map(|(index, note)| (*index, Some(note)));
        for (stop, note) in stops.chain([(batch.changes.len(), None)]) {
            for run in batch.changes[done..stop].chunk_by(|a, b| (a.origin, a.table) == (b.origin, b.table)) {
                let plan = &plans[run[0].table as usize];
                let TableName { database, table } = &plan.route.table;
                let (is_copy, place) = (run[0].op == Op::Read, Place::of(batch, run[0].origin));
                let provenance = Provenance { settings, shard, database, table: Some(table), is_copy, place };
                shape.start_run(&mut out, &provenance);
                let mut emitter = Emitter { out: &mut out, shape, notes, plan, provenance, position };
                run.iter().for_each(|change| emitter.change(batch, change));
            }
            done = stop;
            if let Some(note) = note
                && !(settings.skips(Operation::Truncate) && is_of_truncate(batch, stop, note))
            {
                notes.write(&mut out, settings, shard, batch, note);
            }
        }
        Ok(out)
    }

    fn encode_vanished(&mut self, name: &TableName, last_records: &[Stored]) -> Result<Records> {
        let Self { settings, shard, shape, .. } = self;
        let route = Route { topic: settings.destination(name, shard).topic, table: name.clone() };
        let mut out = Records { routes: vec![Arc::new(route)], ..Records::default() };
        if settings.skips(Operation::Delete) {
            return Ok(out);
        }
        // No event of the log stands behind these deletes.
        let place = Place { micros: now_micros(), ..Place::default() };
        let TableName { database, table } = name;
        let provenance = Provenance { settings, shard, database, table: Some(table), is_copy: false, place };
        shape.start_batch();
        shape.start_run(&mut out, &provenance);
        for record in last_records {
            let Some((Meaning { fact: Fact::Row(columns), .. }, schema)) = parse(settings, record) else {
                return Err(Error::lasting(
                    format!("table {name}: the last record of a vanished row holds no row of this pipeline"),
                    "Make sure that nothing else writes to the table's topic, and copy the table again.",
                ));
            };
            let event = Event {
                route: 0,
                key: record.key.as_ref().map(|key| out.append(|out| out.extend_from_slice(key))),
                before: Some(Image::Stored(&columns)),
                after: None,
                wrapper: &schema.map_or_else(Wrapper::default, |schema| Wrapper::around(|out| put(out, schema))),
                particulars: Particulars { op: "d", row: 0, order: None, position: None },
                other_key: None,
            };
            shape.write(&mut out, &provenance, event);
        }
        Ok(out)
    }
}

/// Whether a note is the statement of the truncate that stands at `index`.
fn is_of_truncate(batch: &Batch, index: usize, note: &Note) -> bool {
    let (Note::Schema { origin, tables, .. }, Some(next)) = (note, batch.changes.get(index)) else { return false };
    let offset = |origin: u32| batch.origins[origin as usize].offset;
    tables.is_empty() && next.op == Op::Truncate && offset(next.origin) == offset(*origin)
}

/// Writes the changes of one table and origin.
struct Emitter<'a> {
    out: &'a mut Records,
    shape: &'a mut Shape,
    notes: &'a mut Notes,
    plan: &'a Plan,
    provenance: Provenance<'a>,
    position: &'a mut Option<String>,
}

impl Emitter<'_> {
    fn change(&mut self, batch: &Batch, change: &Change) {
        let settings = self.provenance.settings;
        let (before, after) = (batch.before(change), batch.after(change));
        if let Some(position) = self.position {
            position::set(position, batch, change.origin, change.row);
        }
        match (change.op, before.zip(after), &self.plan.key) {
            (Op::Read, ..) => self.event(change, "r", None, after, None),
            (Op::Insert, ..) if !settings.skips(Operation::Insert) => self.event(change, "c", None, after, None),
            (Op::Delete, ..) if !settings.skips(Operation::Delete) => self.event(change, "d", before, None, None),
            (Op::Truncate, ..) if !settings.skips(Operation::Truncate) => {
                self.out.barriers.push(self.out.records.len());
                self.event(change, "t", None, None, None);
            }
            (Op::Insert | Op::Delete | Op::Truncate, ..) => {}
            (Op::Update, ..) if settings.skips(Operation::Update) => {}
            (Op::Update, Some((old, new)), Some(key)) if key.differs(old, new) => {
                self.event(change, "d", before, None, Some(("__debezium.newkey", new)));
                self.event(change, "c", None, after, Some(("__debezium.oldkey", old)));
            }
            (Op::Update, ..) => self.event(change, "u", before, after, None),
        }
    }

    fn event(
        &mut self,
        change: &Change,
        op: &'static str,
        before: Option<Row>,
        after: Option<Row>,
        other_key: Option<(&str, Row)>,
    ) {
        let Self { out, plan, .. } = self;
        let order = if change.op == Op::Read { None } else { self.notes.count(&plan.route.table) };
        if change.is_repeat {
            return;
        }
        let key = plan.key.as_ref();
        let event = Event {
            route: change.table,
            key: key.zip(after.or(before)).map(|(key, row)| out.append(|out| key.write(out, row))),
            before: before.map(|row| Image::Row(&plan.row, row)),
            after: after.map(|row| Image::Row(&plan.row, row)),
            wrapper: &plan.wrapper,
            particulars: Particulars { op, row: change.row, order, position: self.position.as_deref() },
            other_key: (key.zip(other_key))
                .map(|(key, (name, row))| (name.into(), Some(out.append(|out| key.write_in_header(out, row))))),
        };
        self.shape.write(out, &self.provenance, event);
    }
}
