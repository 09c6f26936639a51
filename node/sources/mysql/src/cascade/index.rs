//! The index on disk, and what a parent's change does to it.

use std::collections::{BTreeSet, HashMap};

use bytes::BufMut;
use tailrace_change::TableName;
use tailrace_spill::{SpillEntries, SpillResult};

use super::entry::Entry;
use super::family::{Action, ColumnId, Family, ForeignKey};
use super::refill::Unindexed;

/// The server refuses a statement whose cascades go deeper.
const DEEPEST: usize = 15;
const CHILDREN_AT_ONCE: usize = 256;
/// A table that awaits more refills than this is read anew instead.
const MOST_UNINDEXED: usize = 2000;

/// The first byte of each key on disk. The table's id follows it.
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

/// What is known of one child table's entries.
#[derive(Debug, Default)]
pub struct Indexed {
    /// A table gets a new id when its entries are given up, since removing them would take long.
    pub id: u32,
    pub coverage: Coverage,
    /// The table's key, once a row has shown it. It is empty if the table has none.
    pub key: Option<Vec<ColumnId>>,
    pub rows: u64,
    /// How many of its keys are to be read again.
    pub pending: u64,
    /// The rows that a cascade may have carried past its fill, oldest first.
    pub unindexed: Vec<Unindexed>,
}

impl Indexed {
    pub fn awaits_lookup(&self) -> bool {
        self.pending > 0 || !self.unindexed.is_empty()
    }
}

/// What the index could not follow.
#[derive(Default)]
pub struct Doubts {
    /// A cascade may have changed rows of these tables that the index does not have.
    pub uncovered: BTreeSet<TableName>,
    /// These tables' entries may have missed a new value, so they must be read anew.
    pub spoilt: BTreeSet<TableName>,
    /// A cascade has reached rows without a key.
    pub keyless: BTreeSet<TableName>,
}

pub struct Index<'a, 'm> {
    pub map: &'a mut SpillEntries<'m>,
    pub family: &'a Family,
    pub tables: &'a mut HashMap<TableName, Indexed>,
    pub doubts: &'a mut Doubts,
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
    prefix.put_u32(key.columns.iter().fold(0u32, |all, column| all.rotate_left(7) ^ column.0));
    prefix.put_u64(weight);
    prefix
}

impl Index<'_, '_> {
    /// The id under which the table's rows are indexed, if they are.
    fn id(&self, table: &TableName) -> Option<u32> {
        self.tables.get(table).filter(|indexed| indexed.coverage != Coverage::None).map(|indexed| indexed.id)
    }

    fn references(&self, table: &TableName, id: u32, entry: &Entry) -> Vec<Vec<u8>> {
        let upward = self.family.members.get(table).map_or(&[][..], |member| &member.upward);
        let reference = |index: &usize| {
            let key = &self.family.keys[*index];
            let mut reference = reference_prefix(id, key, entry.weight(&key.columns)?);
            reference.put_u128(entry.key_hash());
            Some(reference)
        };
        upward.iter().filter_map(reference).collect()
    }

    fn count(&mut self, table: &TableName, change: impl FnOnce(&mut Indexed)) {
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
        let Some(entry) = self.map.remove(&disk_key(ROW, id, hash))?.map(|bytes| Entry::from_bytes(&bytes)) else {
            return Ok(None);
        };
        for reference in self.references(table, id, &entry) {
            self.map.remove(&reference)?;
        }
        self.count(table, |indexed| indexed.rows -= 1);
        Ok(Some(entry))
    }

    /// Follows one logged change of a row. `cascades` is false if its session had turned foreign keys off.
    pub fn follow(
        &mut self,
        table: &TableName,
        before: Option<&Entry>,
        after: Option<&Entry>,
        cascades: bool,
    ) -> SpillResult<()> {
        // The log sends the whole row, so it need not be read again.
        for entry in before.into_iter().chain(after) {
            self.settle(table, entry.key_hash())?;
        }
        // Other rows without a key may have the same entry.
        if let Some(before) = before.filter(|_| self.has_key(table)) {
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
        self.tables.get(table).and_then(|indexed| indexed.key.as_ref()).is_none_or(|key| !key.is_empty())
    }

    fn cascade_from(&mut self, table: &TableName, old: &Entry, new: Option<&Entry>, depth: usize) -> SpillResult<()> {
        let family = self.family;
        for &index in family.members.get(table).map_or(&[][..], |member| &member.downward) {
            let key = &family.keys[index];
            let is_hit = new.is_none_or(|new| old.differs_in(new, &key.referenced));
            if is_hit && key.action(new.is_none()) != Action::None && old.weight(&key.referenced).is_some() {
                self.note_doubts(index, old, new);
                self.cascade(index, old, new, depth)?;
            }
        }
        Ok(())
    }

    fn note_doubts(&mut self, index: usize, old: &Entry, new: Option<&Entry>) {
        let key = &self.family.keys[index];
        let has_all_children = |indexed: &Indexed| {
            indexed.coverage == Coverage::Full && !indexed.unindexed.iter().any(|rows| rows.may_refer_to(key, old))
        };
        if self.tables.get(&key.child).is_some_and(has_all_children) {
            return;
        }
        for (reached, _) in self.family.reach(index, new.is_none()) {
            self.doubts.uncovered.insert(self.family.keys[reached].child.clone());
        }
        // An entry of a row that is gone costs only a needless look. One that lacks a new value would hide its row
        // from the next cascade.
        let Some(new) = new else { return };
        for (table, rows) in Unindexed::below(self.family, index, new) {
            match self.tables.get_mut(table) {
                Some(indexed) if indexed.unindexed.len() < MOST_UNINDEXED => indexed.unindexed.push(rows),
                Some(_) => drop(self.doubts.spoilt.insert(table.clone())),
                None => {}
            }
        }
    }

    /// Does to the entries what the server did to the rows, and notes their keys as pending.
    fn cascade(&mut self, index: usize, old: &Entry, new: Option<&Entry>, depth: usize) -> SpillResult<()> {
        let key = &self.family.keys[index];
        let (Some(id), Some(weight)) = (self.id(&key.child), old.weight(&key.referenced)) else { return Ok(()) };
        let (prefix, mut last) = (reference_prefix(id, key, weight), None);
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
        let changed = (parent.is_some() || action == Action::SetNull).then(|| {
            let mut changed = child.clone();
            for field in &mut changed.0 {
                let Some(nth) = key.columns.iter().position(|column| *column == field.column) else { continue };
                match parent.and_then(|parent| parent.get(key.referenced[nth])).filter(|_| action == Action::Cascade) {
                    Some(source) => (field.value, field.weight) = (source.value.clone(), source.weight),
                    None => field.set_null(),
                }
            }
            changed
        });
        self.mark_pending(&key.child, &child)?;
        if let Some(changed) = &changed {
            self.put(&key.child, changed)?;
            self.mark_pending(&key.child, changed)?;
        }
        if depth < DEEPEST { self.cascade_from(&key.child, &child, changed.as_ref(), depth + 1) } else { Ok(()) }
    }

    /// A pending key's value is whether a look-up has taken it, and then its entry.
    fn mark_pending(&mut self, table: &TableName, entry: &Entry) -> SpillResult<()> {
        let is_captured = self.family.members.get(table).is_some_and(|member| member.is_captured);
        let Some(id) = self.id(table).filter(|_| is_captured) else { return Ok(()) };
        if !self.has_key(table) {
            self.doubts.keyless.insert(table.clone());
            return Ok(());
        }
        let key = disk_key(PENDING, id, entry.key_hash());
        if self.map.get(&key)?.is_none() {
            self.count(table, |indexed| indexed.pending += 1);
        }
        self.map.insert(&key, &[&[0][..], &entry.to_bytes()].concat())
    }

    /// The key need not be read again.
    pub fn settle(&mut self, table: &TableName, hash: u128) -> SpillResult<()> {
        let Some(indexed) = self.tables.get_mut(table).filter(|indexed| indexed.pending > 0) else { return Ok(()) };
        indexed.pending -= u64::from(self.map.remove(&disk_key(PENDING, indexed.id, hash))?.is_some());
        Ok(())
    }

    /// Returns some pending entries, and notes that a look-up has taken them.
    pub fn take_pending(&mut self, table: &TableName, most: usize) -> SpillResult<Vec<Entry>> {
        let Some(id) = self.id(table) else { return Ok(Vec::new()) };
        let mut entries = Vec::new();
        for (key, mut value) in self.map.starting_with(&prefix(PENDING, id), None, most)? {
            value[0] = 1;
            self.map.insert(&key, &value)?;
            entries.push(Entry::from_bytes(&value[1..]));
        }
        Ok(entries)
    }

    /// It is `None` if the key is not pending, and false if a cascade has reached it again since it was taken.
    pub fn is_taken(&self, table: &TableName, hash: u128) -> SpillResult<Option<bool>> {
        let Some(id) = self.id(table) else { return Ok(None) };
        Ok(self.map.get(&disk_key(PENDING, id, hash))?.map(|value| value[0] == 1))
    }
}
