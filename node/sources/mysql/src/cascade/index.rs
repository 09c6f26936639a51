//! This module keeps the index on disk, and applies a parent's change to it.

use std::collections::{BTreeSet, HashMap};

use bytes::BufMut;
use tailrace_change::TableName;
use tailrace_spill::{SpillEntries, SpillResult};

use super::backfill::Unindexed;
use super::entry::Entry;
use super::graph::{Action, ColumnId, ForeignKey, ForeignKeyGraph};

/// The server refuses a statement whose cascades go deeper.
const MAX_DEPTH: usize = 15;
const CHILDREN_AT_ONCE: usize = 256;
/// A table that awaits more refills than this is read anew instead.
const MOST_UNINDEXED: usize = 2000;

/// Each key on disk starts with one of these bytes. The table's id follows it.
const ROW: u8 = 0;
const REFERENCE: u8 = 1;
const PENDING: u8 = 2;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Coverage {
    #[default]
    None,
    /// A read of the whole table is under way, and its logged changes are indexed too.
    Filling,
    Full,
}

/// The index knows this of one child table's entries.
#[derive(Debug, Default)]
pub struct IndexedTable {
    /// A table gets a new id when its entries are given up, since removing them would take long.
    pub id: u32,
    pub coverage: Coverage,
    /// The key is known once a row has shown it. It is empty if the table has none.
    pub key: Option<Vec<ColumnId>>,
    pub rows: u64,
    /// This many of its keys are to be read again.
    pub pending: u64,
    /// A cascade may have carried these rows past the fill. The oldest come first.
    pub unindexed: Vec<Unindexed>,
}

impl IndexedTable {
    pub fn awaits_lookup(&self) -> bool {
        self.pending > 0 || !self.unindexed.is_empty()
    }
}

/// The index could not follow the cascades into these tables.
#[derive(Default)]
pub struct CoverageGaps {
    /// A cascade may have changed rows of these tables that the index does not have.
    pub uncovered: BTreeSet<TableName>,
    /// These tables' entries may have missed a new value, so they must be read anew.
    pub incomplete: BTreeSet<TableName>,
    /// A cascade has reached rows of these tables, which have no key.
    pub keyless: BTreeSet<TableName>,
}

pub struct Index<'a, 'm> {
    pub map: &'a mut SpillEntries<'m>,
    pub graph: &'a ForeignKeyGraph,
    pub tables: &'a mut HashMap<TableName, IndexedTable>,
    pub gaps: &'a mut CoverageGaps,
}

fn prefix(kind: u8, id: u32) -> Vec<u8> {
    let mut key = Vec::with_capacity(40);
    key.put_u8(kind);
    key.put_u32(id);
    key
}

fn disk_key(kind: u8, id: u32, hash: u128) -> Vec<u8> {
    let mut key = prefix(kind, id);
    key.put_u128(hash);
    key
}

fn reference_prefix(id: u32, key: &ForeignKey, weight: u64) -> Vec<u8> {
    let mut prefix = prefix(REFERENCE, id);
    prefix.put_u32(
        key.columns
            .iter()
            .fold(0u32, |all, column| all.rotate_left(7) ^ column.0),
    );
    prefix.put_u64(weight);
    prefix
}

/// This function returns the child's entry with the parent's new values in the key's columns, or without a parent with
/// NULL in them.
fn with_new_reference(child: &Entry, key: &ForeignKey, parent: Option<&Entry>) -> Entry {
    let mut changed = child.clone();
    for field in &mut changed.0 {
        let Some(nth) = key.columns.iter().position(|column| *column == field.column) else {
            continue;
        };
        match parent.and_then(|parent| parent.get(key.referenced[nth])) {
            Some(source) => {
                field.value = source.value.clone();
                field.weight = source.weight;
            }
            None => field.set_null(),
        }
    }
    changed
}

impl Index<'_, '_> {
    /// This method returns the id under which the table's rows are indexed, if they are.
    fn id(&self, table: &TableName) -> Option<u32> {
        self.tables
            .get(table)
            .filter(|indexed| indexed.coverage != Coverage::None)
            .map(|indexed| indexed.id)
    }

    fn references(&self, table: &TableName, id: u32, entry: &Entry) -> Vec<Vec<u8>> {
        let keys_to_parents = self.graph.keys_to_parents(table);
        let reference = |index: &usize| {
            let key = &self.graph.keys[*index];
            let mut reference = reference_prefix(id, key, entry.weight(&key.columns)?);
            reference.put_u128(entry.key_hash());
            Some(reference)
        };
        keys_to_parents.iter().filter_map(reference).collect()
    }

    fn count(&mut self, table: &TableName, change: impl FnOnce(&mut IndexedTable)) {
        if let Some(indexed) = self.tables.get_mut(table) {
            change(indexed);
        }
    }

    pub fn put(&mut self, table: &TableName, entry: &Entry) -> SpillResult<()> {
        let Some(id) = self.id(table) else { return Ok(()) };
        let hash = entry.key_hash();
        self.remove(table, hash)?;
        self.map.insert(&disk_key(ROW, id, hash), &entry.to_bytes())?;
        for reference in self.references(table, id, entry) {
            self.map.insert(&reference, &[])?;
        }
        self.count(table, |indexed| indexed.rows += 1);
        Ok(())
    }

    pub fn remove(&mut self, table: &TableName, hash: u128) -> SpillResult<Option<Entry>> {
        let Some(id) = self.id(table) else { return Ok(None) };
        let Some(entry) = self
            .map
            .remove(&disk_key(ROW, id, hash))?
            .map(|bytes| Entry::from_bytes(&bytes))
        else {
            return Ok(None);
        };
        for reference in self.references(table, id, &entry) {
            self.map.remove(&reference)?;
        }
        self.count(table, |indexed| indexed.rows -= 1);
        Ok(Some(entry))
    }

    /// This method follows one logged change of a row. `cascades` is false if its session had turned foreign keys off.
    pub fn follow(
        &mut self,
        table: &TableName,
        before: Option<&Entry>,
        after: Option<&Entry>,
        cascades: bool,
    ) -> SpillResult<()> {
        // The log sends the whole row, so it need not be read again.
        for entry in before.into_iter().chain(after) {
            self.clear_pending(table, entry.key_hash())?;
        }
        // Other rows without a key may have the same entry.
        if let Some(before) = before
            && self.has_key(table)
        {
            self.remove(table, before.key_hash())?;
        }
        if let Some(after) = after {
            self.put(table, after)?;
        }
        match before {
            Some(before) if cascades => self.cascade_from(table, before, after, 0),
            _ => Ok(()),
        }
    }

    fn has_key(&self, table: &TableName) -> bool {
        self.tables
            .get(table)
            .and_then(|indexed| indexed.key.as_ref())
            .is_none_or(|key| !key.is_empty())
    }

    fn cascade_from(&mut self, table: &TableName, old: &Entry, new: Option<&Entry>, depth: usize) -> SpillResult<()> {
        let graph = self.graph;
        for &index in graph.keys_from_children(table) {
            let key = &graph.keys[index];
            let is_hit = new.is_none_or(|new| old.differs_in(new, &key.referenced));
            if is_hit && key.action(new.is_none()) != Action::None && old.weight(&key.referenced).is_some() {
                self.record_gaps(index, old, new);
                self.cascade(index, old, new, depth)?;
            }
        }
        Ok(())
    }

    fn record_gaps(&mut self, index: usize, old: &Entry, new: Option<&Entry>) {
        let key = &self.graph.keys[index];
        let has_all_children = |indexed: &IndexedTable| {
            indexed.coverage == Coverage::Full && !indexed.unindexed.iter().any(|rows| rows.may_refer_to(key, old))
        };
        if self.tables.get(&key.child).is_some_and(has_all_children) {
            return;
        }
        for (reached, _) in self.graph.reach(index, new.is_none()) {
            self.gaps.uncovered.insert(self.graph.keys[reached].child.clone());
        }
        // An entry of a row that is gone costs only a needless look. One that lacks a new value would hide its row
        // from the next cascade.
        let Some(new) = new else { return };
        for (table, rows) in Unindexed::below(self.graph, index, new) {
            match self.tables.get_mut(table) {
                Some(indexed) if indexed.unindexed.len() < MOST_UNINDEXED => indexed.unindexed.push(rows),
                Some(_) => drop(self.gaps.incomplete.insert(table.clone())),
                None => {}
            }
        }
    }

    /// This method does to the entries what the server did to the rows, and marks their keys as pending.
    fn cascade(&mut self, index: usize, old: &Entry, new: Option<&Entry>, depth: usize) -> SpillResult<()> {
        let key = &self.graph.keys[index];
        let (Some(id), Some(weight)) = (self.id(&key.child), old.weight(&key.referenced)) else {
            return Ok(());
        };
        let prefix = reference_prefix(id, key, weight);
        let mut last = None;
        loop {
            // A new value may have the old one's weight, so the search goes on after the last entry seen.
            let references = self.map.starting_with(&prefix, last.as_deref(), CHILDREN_AT_ONCE)?;
            for (reference, _) in &references {
                let hash = reference.last_chunk().map_or(0, |hash| u128::from_be_bytes(*hash));
                if let Some(child) = self.remove(&key.child, hash)? {
                    self.change_child(key, child, new, depth)?;
                }
            }
            if references.len() < CHILDREN_AT_ONCE {
                return Ok(());
            }
            last = references.into_iter().next_back().map(|(reference, _)| reference);
        }
    }

    fn change_child(
        &mut self,
        key: &ForeignKey,
        child: Entry,
        parent: Option<&Entry>,
        depth: usize,
    ) -> SpillResult<()> {
        let action = key.action(parent.is_none());
        let remains = parent.is_some() || action == Action::SetNull;
        let inherits_from = if action == Action::Cascade { parent } else { None };
        let changed = remains.then(|| with_new_reference(&child, key, inherits_from));
        self.mark_pending(&key.child, &child)?;
        if let Some(changed) = &changed {
            self.put(&key.child, changed)?;
            self.mark_pending(&key.child, changed)?;
        }
        if depth < MAX_DEPTH {
            self.cascade_from(&key.child, &child, changed.as_ref(), depth + 1)
        } else {
            Ok(())
        }
    }

    /// A pending key's value is whether a look-up has taken it, and then its entry.
    fn mark_pending(&mut self, table: &TableName, entry: &Entry) -> SpillResult<()> {
        let is_captured = self.graph.members.get(table).is_some_and(|member| member.is_captured);
        let (Some(id), true) = (self.id(table), is_captured) else {
            return Ok(());
        };
        if !self.has_key(table) {
            self.gaps.keyless.insert(table.clone());
            return Ok(());
        }
        let key = disk_key(PENDING, id, entry.key_hash());
        if self.map.get(&key)?.is_none() {
            self.count(table, |indexed| indexed.pending += 1);
        }
        self.map.insert(&key, &[&[0][..], &entry.to_bytes()].concat())
    }

    /// The key need not be read again.
    pub fn clear_pending(&mut self, table: &TableName, hash: u128) -> SpillResult<()> {
        let Some(indexed) = self.tables.get_mut(table).filter(|indexed| indexed.pending > 0) else {
            return Ok(());
        };
        indexed.pending -= u64::from(self.map.remove(&disk_key(PENDING, indexed.id, hash))?.is_some());
        Ok(())
    }

    /// This method returns some pending entries, and marks them as taken by a look-up.
    pub fn take_pending(&mut self, table: &TableName, most: usize) -> SpillResult<Vec<Entry>> {
        let Some(id) = self.id(table) else {
            return Ok(Vec::new());
        };
        let mut entries = Vec::new();
        for (key, mut value) in self.map.starting_with(&prefix(PENDING, id), None, most)? {
            value[0] = 1;
            self.map.insert(&key, &value)?;
            entries.push(Entry::from_bytes(&value[1..]));
        }
        Ok(entries)
    }

    /// This method returns `None` if the key is not pending, and false if a cascade has reached it again since it was
    /// taken.
    pub fn is_taken(&self, table: &TableName, hash: u128) -> SpillResult<Option<bool>> {
        let Some(id) = self.id(table) else { return Ok(None) };
        Ok(self.map.get(&disk_key(PENDING, id, hash))?.map(|value| value[0] == 1))
    }
}
