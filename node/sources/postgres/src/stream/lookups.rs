//! An update leaves out the large values that it does not change. For a sink that cannot merge such a row, its key waits
//! here until a round of the copy has read the row whole.

use std::collections::{BTreeMap, HashSet};

use tailrace_change::TableName;

use crate::lsn::Lsn;

/// Beyond this, a repair of the table with the most keys is cheaper than their look-ups.
const MOST_BYTES: usize = 8 << 20;
const FIRST_AT_ONCE: usize = 16;
const MOST_AT_ONCE: usize = 2048;

/// A key is the server's text of each of its columns.
pub type KeyText = Vec<String>;

#[derive(Default)]
pub struct Lookups {
    tables: BTreeMap<TableName, Pending>,
    bytes: usize,
}

/// Keys are read a generation at a time, so that the oldest transaction which is still needed moves on.
struct Pending {
    reading: Vec<KeyText>,
    reading_since: Lsn,
    waiting: HashSet<KeyText>,
    waiting_since: Lsn,
    at_once: usize,
}

fn size_of_key(key: &KeyText) -> usize {
    key.iter().map(|part| part.len() + 48).sum()
}

impl Lookups {
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn tables(&self) -> Vec<TableName> {
        self.tables.keys().cloned().collect()
    }

    /// A stream that starts here brings all of the keys again.
    pub fn since(&self) -> Option<Lsn> {
        let since = |pending: &Pending| {
            if pending.reading.is_empty() {
                pending.waiting_since
            } else {
                pending.reading_since
            }
        };
        self.tables.values().map(since).min()
    }

    /// This method returns a table that must be given up, if there are too many keys now.
    pub fn add(&mut self, table: &TableName, key: KeyText, since: Lsn) -> Option<TableName> {
        let pending = self.tables.entry(table.clone()).or_insert_with(|| Pending {
            reading: Vec::new(),
            reading_since: since,
            waiting: HashSet::new(),
            waiting_since: since,
            at_once: FIRST_AT_ONCE,
        });
        if pending.waiting.is_empty() {
            pending.waiting_since = since;
        }
        let size = size_of_key(&key);
        self.bytes += if pending.waiting.insert(key) { size } else { 0 };
        let tables = self.tables.iter().filter(|_| self.bytes > MOST_BYTES);
        tables
            .max_by_key(|(_, pending)| pending.reading.len() + pending.waiting.len())
            .map(|(name, _)| name.clone())
    }

    pub fn remove(&mut self, table: &TableName) -> bool {
        let Some(pending) = self.tables.remove(table) else {
            return false;
        };
        self.bytes -= pending
            .reading
            .iter()
            .chain(&pending.waiting)
            .map(size_of_key)
            .sum::<usize>();
        true
    }

    /// This method returns the keys to read next. They stay until they are [done](Self::finish).
    pub fn next(&mut self, table: &TableName) -> &[KeyText] {
        let Some(pending) = self.tables.get_mut(table) else {
            return &[];
        };
        if pending.reading.is_empty() {
            pending.reading.extend(pending.waiting.drain());
            pending.reading_since = pending.waiting_since;
        }
        &pending.reading[..pending.reading.len().min(pending.at_once)]
    }

    /// The first `count` keys of [`Self::next`] have been read. Fewer than were asked for means that the rows are large.
    pub fn finish(&mut self, table: &TableName, count: usize) {
        let Some(pending) = self.tables.get_mut(table) else {
            return;
        };
        // The table may have been given up since, and have gained other keys.
        let count = count.min(pending.reading.len());
        pending.at_once = (count * 2).clamp(1, MOST_AT_ONCE);
        self.bytes -= pending
            .reading
            .drain(..count)
            .map(|key| size_of_key(&key))
            .sum::<usize>();
        if pending.reading.is_empty() && pending.waiting.is_empty() {
            self.tables.remove(table);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_changes_while_it_is_read_is_read_again_from_a_later_point() {
        let (mut lookups, table, key) = (Lookups::default(), TableName::new("s", "t"), vec!["1".to_owned()]);
        lookups.add(&table, key.clone(), Lsn(10));
        lookups.add(&table, key.clone(), Lsn(20));
        assert_eq!(lookups.next(&table).len(), 1);
        lookups.add(&table, key, Lsn(30));
        assert_eq!(lookups.since(), Some(Lsn(10)));
        lookups.finish(&table, 1);
        assert_eq!((lookups.since(), lookups.next(&table).len()), (Some(Lsn(30)), 1));
        lookups.finish(&table, 1);
        assert!(lookups.is_empty() && lookups.bytes == 0);
    }
}
