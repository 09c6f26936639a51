//! What the log changed while a round's rows were held back.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tailrace_change::{Batch, Row, Table, TableName, Value};
use xxhash_rust::xxh3::xxh3_128;

use crate::sql::Effect;

#[derive(Default)]
pub struct Window {
    held: Vec<Held>,
    /// Tables that DDL has named since the copy last looked.
    altered: HashSet<TableName>,
    pub is_open: bool,
}

/// A chunk's rows. Only their own keys are looked for, so a busy log takes no memory here.
struct Held {
    batch: Batch,
    /// Each key's digest and its row, made when the log first touches the table.
    untouched: Option<HashMap<u128, usize>>,
}

impl Window {
    pub fn hold(&mut self, batches: impl Iterator<Item = Batch>) {
        self.held = batches.map(|batch| Held { batch, untouched: None }).collect();
    }

    /// The batches in the order given, less the rows whose keys the log touched.
    pub fn release(&mut self) -> Vec<Batch> {
        let release = |Held { mut batch, untouched }| {
            if let Some(untouched) = untouched {
                let (kept, mut index): (HashSet<usize>, _) = (untouched.into_values().collect(), 0..);
                batch.changes.retain(|_| index.next().is_some_and(|index| kept.contains(&index)));
            }
            batch
        };
        self.held.drain(..).map(release).collect()
    }

    pub fn take_altered(&mut self) -> HashSet<TableName> {
        std::mem::take(&mut self.altered)
    }

    pub fn note_ddl(&mut self, effects: &[Effect]) {
        for effect in effects.iter().filter(|_| self.is_open) {
            match effect {
                Effect::Renamed { from, to } => self.altered.extend([from.clone(), to.clone()]),
                Effect::Created(name)
                | Effect::Altered(name)
                | Effect::Truncated(name)
                | Effect::Dropped(name)
                | Effect::RowsSwapped(name) => {
                    self.altered.insert(name.clone());
                }
                Effect::DroppedDatabase(database) => drop(self.altered.insert(TableName::new(database, ""))),
                Effect::Cascades(_) => {}
            }
        }
    }

    /// Takes note of a batch's changes from `first` on.
    pub fn note_changes(&mut self, log: &Batch, first: usize) {
        let mut scratch = Vec::new();
        for Held { batch, untouched } in &mut self.held {
            let Some(copied) = batch.tables.first() else { continue };
            for change in log.changes[first..].iter().filter(|change| log.table(change).name == copied.name) {
                let untouched = untouched.get_or_insert_with(|| {
                    let rows = batch.changes.iter().filter_map(|change| batch.after(change));
                    rows.enumerate().map(|(index, row)| (digest(row, copied, &mut scratch), index)).collect()
                });
                for row in [log.before(change), log.after(change)].into_iter().flatten() {
                    untouched.remove(&digest(row, log.table(change), &mut scratch));
                }
            }
        }
    }
}

/// Of the exact values: a change from `k` to `K` has both as images, so collations do not matter.
fn digest(row: Row, table: &Arc<Table>, scratch: &mut Vec<u8>) -> u128 {
    scratch.clear();
    for column in &table.key {
        let (number, bytes): (u64, &[u8]) = match row.get(*column) {
            Value::Null => (0, &[]),
            Value::Int(int) | Value::Micros(int) => (int as u64, &[]),
            Value::UInt(int) => (int, &[]),
            Value::Float(float) => (float.to_bits().into(), &[]),
            Value::Double(float) => (float.to_bits(), &[]),
            Value::Decimal(text) | Value::Text(text) => (text.len() as u64, text.as_bytes()),
            Value::Bytes(bytes) => (bytes.len() as u64, bytes),
            Value::Civil(at) => {
                (u64::from(at.year) << 32 | u64::from(at.micros), &[at.month, at.day, at.hour, at.minute, at.second])
            }
        };
        scratch.extend(number.to_le_bytes());
        scratch.extend(bytes);
    }
    xxh3_128(scratch)
}
