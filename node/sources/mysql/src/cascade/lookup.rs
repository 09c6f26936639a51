//! This module reads pending keys again, and turns what it finds into reads and deletes.

use std::collections::HashSet;
use std::sync::Arc;

use tailrace_change::{Batch, Change, Column, ControlEvent, Op, Result, TableSchema, Value};

use super::Cascades;
use super::entry::{Entry, literal};
use super::graph::ColumnId;
use crate::server::Host;
use crate::sql::quote;

const KEYS_AT_ONCE: usize = 1000;

/// A look-up reads some pending keys of one table.
pub struct KeyLookup {
    pub table: Arc<TableSchema>,
    entries: Vec<Entry>,
    /// This clause selects their rows.
    pub condition: String,
}

/// This function returns the values of an entry's key, in the key's order.
fn key_values<'a>(table: &TableSchema, entry: &'a Entry) -> Option<Vec<Value<'a>>> {
    let value = |index: &usize| {
        let column = &table.columns[*index];
        entry
            .get(ColumnId::of(&column.name))
            .filter(|field| field.is_key)?
            .decode(&column.kind)
    };
    table.key.iter().map(value).collect()
}

impl Cascades {
    /// This method returns `None` if the keys cannot be looked up, and the table is then repaired. With `is_unicode`
    /// false, a key's text may not survive the way back to its character set.
    pub fn begin_lookup(
        &mut self,
        table: &Arc<TableSchema>,
        is_unicode: bool,
        most: usize,
    ) -> Result<Option<KeyLookup>> {
        let entries = self.edit(|index| index.take_pending(&table.name, most.min(KEYS_AT_ONCE)))?;
        let is_safe = |value: &Value| is_unicode || !matches!(value, Value::Text(text) if !text.is_ascii());
        let keys = entries
            .iter()
            .map(|entry| key_values(table, entry).filter(|key| key.iter().all(is_safe)));
        let Some(keys) = keys
            .collect::<Option<Vec<_>>>()
            .filter(|keys| !keys.is_empty() && !table.key.is_empty())
        else {
            self.give_up(&table.name);
            return Ok(None);
        };
        let names: Vec<_> = table
            .key
            .iter()
            .map(|index| quote(&table.columns[*index].name))
            .collect();
        let condition = match &names[..] {
            [name] => format!(
                "{name} IN ({})",
                Vec::from_iter(keys.iter().map(|key| literal(key[0]))).join(", ")
            ),
            _ => {
                let term = |(name, value): (&String, &Value)| format!("{name} = {}", literal(*value));
                let matches = |key: &Vec<Value>| Vec::from_iter(names.iter().zip(key).map(term)).join(" AND ");
                Vec::from_iter(keys.iter().map(matches)).join(" OR ")
            }
        };
        Ok(Some(KeyLookup {
            table: table.clone(),
            condition: format!("WHERE {condition}"),
            entries,
        }))
    }

    /// `found` holds the rows that the query gave and that the log has not touched since. With `is_whole` false the
    /// query was cut short, so a key that it did not give stays pending. Returns the changes to send.
    pub async fn end_lookup(
        &mut self,
        host: &Host,
        lookup: KeyLookup,
        mut found: Batch,
        is_whole: bool,
    ) -> Result<Batch> {
        let name = &lookup.table.name;
        let Some(entries) = self.entries(host, &found).await? else {
            self.give_up(name);
            return Ok(Batch::default());
        };
        let (is_sent, gone) = self.edit(|index| {
            let mut is_sent = Vec::new();
            let mut seen = HashSet::new();
            for entry in &entries {
                let hash = entry.key_hash();
                // A row that a cascade has reached since it was read is stale already, and will be read again.
                let is_current = index.is_taken(name, hash)? != Some(false);
                if is_current {
                    index.clear_pending(name, hash)?;
                    index.put(name, entry)?;
                }
                is_sent.push(is_current);
                seen.insert(hash);
            }
            let mut gone = Vec::new();
            for entry in lookup
                .entries
                .iter()
                .filter(|entry| is_whole && !seen.contains(&entry.key_hash()))
            {
                if index.is_taken(name, entry.key_hash())? == Some(true) {
                    index.clear_pending(name, entry.key_hash())?;
                    index.remove(name, entry.key_hash())?;
                    gone.push(entry);
                }
            }
            Ok((is_sent, gone))
        })?;
        let mut is_sent = is_sent.into_iter();
        found.changes.retain(|_| is_sent.next() == Some(true));
        let reads = std::mem::take(&mut found.changes);
        self.add_deletes(&mut found, &lookup.table, &gone);
        found.changes.extend(reads);
        if !found.changes.is_empty() {
            found.events.push((0, ControlEvent::Cascaded));
        }
        Ok(found)
    }

    fn add_deletes(&mut self, batch: &mut Batch, table: &TableSchema, gone: &[&Entry]) {
        if gone.is_empty() {
            return;
        }
        let keys_only = batch.add_table(&self.keys_only(table));
        for key in gone.iter().filter_map(|entry| key_values(table, entry)) {
            batch
                .changes
                .push(Change::new(Op::Delete, keys_only, 0, batch.cells.len() as u32));
            for column in 0..table.columns.len() {
                let nth = table.key.iter().position(|key_column| *key_column == column);
                batch.add_value(nth.map_or(Value::Null, |nth| key[nth]));
            }
        }
    }

    /// This method returns the version of a table in which all but the key may be NULL. It is kept, since sinks compile
    /// a plan for each version.
    fn keys_only(&mut self, table: &TableSchema) -> Arc<TableSchema> {
        let loosen = |(index, column): (usize, &Column)| Column {
            nullable: column.nullable || !table.key.contains(&index),
            ..column.clone()
        };
        let columns: Vec<_> = table.columns.iter().enumerate().map(loosen).collect();
        let known = self
            .keys_only
            .get(&table.name)
            .filter(|known| known.columns == columns && known.key == table.key);
        let version = known
            .cloned()
            .unwrap_or_else(|| TableSchema::new(table.name.clone(), columns, table.key.clone()));
        self.keys_only.insert(table.name.clone(), version.clone());
        version
    }
}
