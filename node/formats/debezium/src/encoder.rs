//! One task's encoder: keeps its tables' plans, and decides which events each change makes.

use std::collections::HashMap;
use std::sync::Arc;

use tailrace_change::{Batch, Change, ControlEvent, Error, Op, Result, Row, TableName, TableSchema, now_micros};

use super::Settings;
use super::config::Operation;
use super::deletion::{Deletion, Scrubber};
use super::metadata::{Particulars, Place, Provenance};
use super::notes::Notes;
use super::plan::Plan;
use super::schema::Wrapper;
use super::shape::{Event, Image, Shape};
use crate::position::Position;
use crate::{Encoder, Records};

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
    /// It is set if records carry one.
    position: Option<Position>,
}

impl TaskEncoder {
    pub fn new(settings: Arc<Settings>, shard: &str) -> Self {
        let (shape, notes) = (Shape::new(&settings, shard), Notes::new(&settings, shard));
        let position = settings.has_positions.then(Position::default);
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

    /// Fails if the settings do not fit the table.
    fn plan(&mut self, table: &TableSchema) -> Result<Arc<Plan>> {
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
        let plan = Arc::new(Plan::new(&self.settings, &self.shard, table, destination)?);
        self.plans.insert(table.version, plan.clone());
        Ok(plan)
    }

    /// A truncate comes with a table's name alone, so its schema is that of the table's last rows.
    fn plan_for_truncate(&self, table: &TableSchema) -> Option<&Arc<Plan>> {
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
        let plans: Vec<_> = batch.tables.iter().map(|table| self.plan(table)).collect();
        if plans.iter().any(Result::is_err) {
            // A salt that this node cannot read is no fault of a table.
            self.settings.config.hash.iter().try_for_each(|rule| rule.salt.reveal("format.hash.salt").map(drop))?;
        }
        let schema_bytes =
            |plan: &Arc<Plan>| plan.wrapper.size() + plan.key.as_ref().map_or(0, |key| key.wrapper.size());
        let record_bytes = ENVELOPE_BYTES + plans.iter().flatten().map(schema_bytes).min().unwrap_or(0);
        let route = |(plan, table): (&Result<Arc<Plan>>, &Arc<TableSchema>)| match plan {
            Ok(plan) => plan.route.clone(),
            Err(_) => Arc::new(self.settings.route(&table.name)),
        };
        let mut out = Records {
            routes: plans.iter().zip(&batch.tables).map(route).collect(),
            records: Vec::with_capacity(batch.changes.len() * 5 / 4),
            buffer: Vec::with_capacity(batch.size() + batch.changes.len() * record_bytes),
            ..Records::default()
        };
        let Self { settings, shard, shape, notes, position, .. } = self;
        shape.start_batch();
        position.iter_mut().for_each(Position::start_batch);
        let mut done = 0;
        let stops = batch.events.iter().map(|(index, note)| (*index, Some(note)));
        for (stop, note) in stops.chain([(batch.changes.len(), None)]) {
            for run in batch.changes[done..stop].chunk_by(|a, b| (a.origin, a.table) == (b.origin, b.table)) {
                let plan = match &plans[run[0].table as usize] {
                    Ok(plan) => plan,
                    Err(why) => {
                        out.refuse(&batch.table(&run[0]).name, why);
                        continue;
                    }
                };
                let TableName { database, table } = &plan.route.table;
                let (is_copy, place) = (run[0].op == Op::Read, Place::of(batch, run[0].origin));
                let provenance = Provenance { settings, shard, database, table: Some(table), is_copy, place };
                shape.start_run(&mut out, &provenance);
                let mut emitter = Emitter { out: &mut out, shape, notes, plan, provenance, position };
                run.iter().for_each(|change| emitter.change(batch, change));
            }
            done = stop;
            match note {
                Some(ControlEvent::Cascaded) => position.iter_mut().for_each(|position| position.is_cascading = true),
                Some(ControlEvent::Stale { table, rows }) => {
                    delete_stale(&mut out, settings, shard, shape, table, rows)?
                }
                Some(note) if !(settings.skips(Operation::Truncate) && is_of_truncate(batch, stop, note)) => {
                    notes.write(&mut out, settings, shard, batch, note);
                }
                _ => {}
            }
        }
        Ok(out)
    }

    fn note_resent(&mut self, table: &TableName) {
        self.position.iter_mut().for_each(|position| position.note_resent(table));
    }
}

/// Each row is deleted under the key that it is stored with, whatever key the settings would give it now.
fn delete_stale(
    out: &mut Records,
    settings: &Settings,
    shard: &str,
    shape: &mut Shape,
    source: &TableSchema,
    rows: &[Vec<u8>],
) -> Result<()> {
    if settings.skips(Operation::Delete) {
        return Ok(());
    }
    let (name, route) = (&source.name, out.routes.len() as u32);
    let mut scrubber = Scrubber::new(&settings.rules, source);
    out.routes.push(Arc::new(settings.route(name)));
    // No event of the log stands behind these deletes.
    let place = Place { micros: now_micros(), ..Place::default() };
    let TableName { database, table } = name;
    let provenance = Provenance { settings, shard, database, table: Some(table), is_copy: false, place };
    shape.start_run(out, &provenance);
    for row in rows {
        let damaged = || Error::passing(format!("table {name}: a repair's scratch file is damaged"), "Check the disk.");
        let Deletion { key, schema, row } = Deletion::from_bytes(row).ok_or_else(damaged)?;
        let (schema, row) = match &mut scrubber {
            Some(scrubber) => scrubber.scrub(schema, row).ok_or_else(damaged)?,
            None => (schema, row),
        };
        let event = Event {
            route,
            key: key.map(|key| out.append(|out| out.extend_from_slice(key))),
            before: Some(Image::Stored(row)),
            after: None,
            wrapper: &schema.map_or_else(Wrapper::default, |it| Wrapper::around(|out| out.extend_from_slice(it))),
            particulars: Particulars { op: "d", row: 0, order: None, position: None },
            other_key: None,
        };
        shape.write(out, &provenance, event);
    }
    Ok(())
}

/// Whether a note is the statement of the truncate that stands at `index`.
fn is_of_truncate(batch: &Batch, index: usize, note: &ControlEvent) -> bool {
    let (ControlEvent::Schema { origin, tables, .. }, Some(next)) = (note, batch.changes.get(index)) else {
        return false;
    };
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
    position: &'a mut Option<Position>,
}

impl Emitter<'_> {
    fn change(&mut self, batch: &Batch, change: &Change) {
        let settings = self.provenance.settings;
        let (before, after) = (batch.before(change), batch.after(change));
        if let Some(position) = self.position {
            position.set_for(batch, change);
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
            particulars: Particulars {
                op,
                row: change.row,
                order,
                position: self.position.as_ref().map(|it| it.text.as_str()),
            },
            other_key: (key.zip(other_key))
                .map(|(key, (name, row))| (name.into(), Some(out.append(|out| key.write_in_header(out, row))))),
        };
        self.shape.write(out, &self.provenance, event);
    }
}
