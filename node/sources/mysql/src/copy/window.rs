//! What the log changed while a round's rows were held back.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tailrace_change::{Batch, Change, DataType, Op, Row, TableName, TableSchema, Value};
use xxhash_rust::xxh3::xxh3_128;

use crate::sql::Effect;

#[derive(Default)]
pub struct Window {
    held: Vec<HeldChunk>,
    /// Tables that DDL has named since the copy last looked.
    altered: HashSet<TableName>,
    pub is_open: bool,
    /// A touched row is copied as the log left it, instead of being left to the log.
    pub keeps_touched: bool,
}

/// A chunk's rows. Only their own keys are looked for, so a busy log takes no memory here.
struct HeldChunk {
    batch: Batch,
    /// Two keys may read the same, so rows are told apart by all of their values.
    is_ambiguous: bool,
    /// Each key's digest and its row, made when the log first touches the table.
    untouched: Option<HashMap<u128, usize>>,
    /// Where touched rows are kept: each one's newest image as a batch of one, or `None` if it is gone.
    newest: HashMap<u128, Option<Batch>>,
}

impl Window {
    pub fn hold(&mut self, batches: impl Iterator<Item = Batch>) {
        let hold = |batch: Batch| {
            let is_ambiguous = batch.tables.first().is_some_and(|table| has_ambiguous_key(table));
            HeldChunk { batch, is_ambiguous, untouched: None, newest: HashMap::new() }
        };
        self.held = batches.map(hold).collect();
    }

    /// The batches in the order given, less the rows whose keys the log touched.
    pub fn release(&mut self) -> Vec<Batch> {
        let release = |HeldChunk { mut batch, untouched, newest, .. }| {
            if let Some(untouched) = untouched {
                let (kept, mut index): (HashSet<usize>, _) = (untouched.into_values().collect(), 0..);
                batch.changes.retain(|_| index.next().is_some_and(|index| kept.contains(&index)));
            }
            for single in newest.into_values().flatten() {
                single
                    .changes
                    .iter()
                    .filter_map(|change| single.after(change))
                    .for_each(|row| add_read(&mut batch, row));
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
                Effect::DroppedDatabase(database) => drop(self.altered.insert(TableName::new(database, ""))),
                other => self.altered.extend(other.tables().into_iter().cloned()),
            }
        }
    }

    /// Takes note of a batch's changes from `first` on.
    pub fn note_changes(&mut self, log: &Batch, first: usize) {
        let mut scratch = Vec::new();
        for HeldChunk { batch, is_ambiguous, untouched, newest } in &mut self.held {
            let Some(copied) = batch.tables.first() else { continue };
            for change in log.changes[first..].iter().filter(|change| log.table(change).name == copied.name) {
                let untouched = untouched.get_or_insert_with(|| {
                    let rows = batch.changes.iter().filter_map(|change| batch.after(change));
                    rows.enumerate()
                        .map(|(index, row)| (digest(row, copied, *is_ambiguous, &mut scratch), index))
                        .collect()
                });
                let mut is_held = false;
                for (row, remains) in [(log.before(change), false), (log.after(change), true)] {
                    let Some(row) = row else { continue };
                    let key = digest(row, log.table(change), *is_ambiguous, &mut scratch);
                    is_held = untouched.remove(&key).is_some() || newest.contains_key(&key) || is_held && *is_ambiguous;
                    if is_held && self.keeps_touched {
                        // The copy may lack columns that the account cannot read. After DDL the whole chunk is void.
                        newest.insert(key, remains.then(|| log.narrowed_to(copied, &[*change])).flatten());
                    }
                }
            }
        }
    }
}

/// A chunk's batch has one table and one origin.
fn add_read(batch: &mut Batch, row: Row) {
    let first_cell = batch.add_row(row);
    batch.changes.push(Change { op: Op::Read, is_repeat: false, table: 0, origin: 0, row: 0, first_cell });
}

/// An empty label reads like the invalid ENUM value or the empty SET, and a lax server lets labels repeat.
pub fn has_ambiguous_key(table: &TableSchema) -> bool {
    table.key.iter().any(|column| match &table.columns[*column].kind {
        DataType::Enum { labels } | DataType::Set { labels } => {
            let mut seen = HashSet::from([""]);
            !labels.iter().all(|label| seen.insert(label))
        }
        _ => false,
    })
}

/// Of the exact values: a change from `k` to `K` has both as images, so collations do not matter.
pub fn digest(row: Row, table: &Arc<TableSchema>, of_whole_row: bool, scratch: &mut Vec<u8>) -> u128 {
    scratch.clear();
    for column in table.key.iter().copied().chain(0..if of_whole_row { table.columns.len() } else { 0 }) {
        let (number, bytes): (u64, &[u8]) = match row.get(column) {
            Value::Null => (0, &[]),
            Value::Int(int) | Value::Micros(int) => (int as u64, &[]),
            Value::UInt(int) => (int, &[]),
            Value::Float(float) => (float.to_bits().into(), &[]),
            Value::Double(float) => (float.to_bits(), &[]),
            Value::Decimal(text) | Value::Text(text) => (text.len() as u64, text.as_bytes()),
            Value::Bytes(bytes) => (bytes.len() as u64, bytes),
            Value::LocalDateTime(at) => {
                (u64::from(at.year) << 32 | u64::from(at.micros), &[at.month, at.day, at.hour, at.minute, at.second])
            }
        };
        scratch.extend(number.to_le_bytes());
        scratch.extend(bytes);
    }
    xxh3_128(scratch)
}

#[cfg(test)]
mod tests {
    use tailrace_change::{Cell, Column, DataType};

    use super::*;

    /// Rows of `(id, v)`; an update lists both images.
    fn batch(changes: &[(Op, &[i64])]) -> Batch {
        let column = |name: &str| Column { name: name.into(), kind: DataType::Year, nullable: false };
        let mut batch = Batch::default();
        batch.add_table(&TableSchema::new(TableName::new("d", "t"), vec![column("id"), column("v")], vec![0]));
        for &(op, cells) in changes {
            let first_cell = batch.cells.len() as u32;
            batch.changes.push(Change { op, is_repeat: false, table: 0, origin: 0, row: 0, first_cell });
            batch.cells.extend(cells.iter().copied().map(Cell::Int));
        }
        batch
    }

    #[test]
    fn a_touched_row_is_left_to_the_log_or_else_copied_as_the_log_left_it() {
        for (keeps_touched, expected) in [(false, &[[1, 10]][..]), (true, &[[1, 10], [2, 22]])] {
            let mut window = Window { keeps_touched, ..Window::default() };
            window.hold([batch(&[(Op::Read, &[1, 10]), (Op::Read, &[2, 20]), (Op::Read, &[3, 30])])].into_iter());
            window.note_changes(&batch(&[(Op::Update, &[2, 20, 2, 21]), (Op::Update, &[3, 30, 3, 31])]), 0);
            window.note_changes(
                &batch(&[(Op::Update, &[2, 21, 2, 22]), (Op::Delete, &[3, 31]), (Op::Insert, &[4, 40])]),
                0,
            );
            let released = window.release().remove(0);
            let rows =
                released.changes.iter().map(|change| [0, 1].map(|column| released.after(change).unwrap().get(column)));
            assert_eq!(rows.collect::<Vec<_>>(), expected.iter().map(|row| row.map(Value::Int)).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_row_is_not_left_out_for_another_whose_key_reads_the_same() {
        let twins = |changes| {
            let (mut batch, kind) = (batch(changes), DataType::Enum { labels: ["".into(), "a".into()].into() });
            let columns = batch.tables[0].columns.iter().map(|column| Column { kind: kind.clone(), ..column.clone() });
            batch.tables[0] = TableSchema::new(TableName::new("d", "t"), columns.collect(), vec![0]);
            batch
        };
        for (keeps_touched, expected) in [(false, &[10][..]), (true, &[10, 22])] {
            let mut window = Window { keeps_touched, ..Window::default() };
            window.hold([twins(&[(Op::Read, &[0, 10]), (Op::Read, &[0, 20])])].into_iter());
            window.note_changes(&twins(&[(Op::Update, &[0, 20, 0, 21]), (Op::Update, &[0, 21, 0, 22])]), 0);
            let released = window.release().remove(0);
            let values: Vec<_> = released.changes.iter().map(|change| released.after(change).unwrap().get(1)).collect();
            assert_eq!(values, expected.iter().copied().map(Value::Int).collect::<Vec<_>>());
        }
    }
}
