//! This module follows what the source says of its tables and their copies.

use std::sync::Arc;

use tailrace_change::{Cause, ColumnEdit, Result, TableName, TableSchema, TableStates};

use super::ddl::Ddl;
use super::fitting::Occasion;
use super::{Catalog, Depth, Fit, Record};
use crate::config::ShardColumn;

impl Catalog {
    fn record_of(&self, table: &TableName) -> Option<Record> {
        match self.records.get(&self.place(table, None)) {
            Some(record) if record.source == *table => Some(record.clone()),
            Some(other) if !other.is_dropped => None,
            _ => Some(Record::new(table.clone())),
        }
    }

    fn edit(&mut self, table: &TableName, edit: impl FnOnce(&mut Record)) {
        if let Some(mut record) = self.record_of(table) {
            edit(&mut record);
            self.records.put(&self.place(table, None), record);
        }
    }

    pub async fn defined(&mut self, schema: &Arc<TableSchema>, states: &TableStates) -> Fit {
        self.records.edit(
            |it| it.source == schema.name && !it.loosened.is_empty(),
            |it| it.loosened.clear(),
        );
        self.fit(schema, Depth::Full, Occasion::Change, states).await
    }

    pub async fn created(&mut self, table: &TableName) -> Result<()> {
        self.drop_earlier_table(table).await?;
        self.layouts.remove(&self.place(table, None));
        self.edit(table, |record| record.is_whole |= !record.is_known());
        Ok(())
    }

    pub fn dropped(&mut self, gone: &TableName) {
        self.records.edit(
            |it| gone.covers(&it.source),
            |it| (it.is_dropped, it.is_whole) = (true, false),
        );
        self.layouts.retain(|_, layout| !gone.covers(&layout.schema.name));
    }

    /// A table that others share or have made stays, and the repair of the new one deletes its rows.
    pub(super) async fn drop_earlier_table(&mut self, table: &TableName) -> Result<()> {
        let place = self.place(table, None);
        let is_ours = self
            .records
            .get(&place)
            .is_some_and(|it| it.is_dropped && it.is_managed);
        if is_ours && self.shard_column == ShardColumn::None {
            self.session.make_way_for_ddl(true).await?;
            let dialect = self.session.dialect;
            if self
                .session
                .alter(&[format!("DROP TABLE IF EXISTS {}", dialect.table(&place.table))])
                .await?
                .is_ok()
            {
                let record = Record {
                    is_managed: true,
                    ..Record::new(table.clone())
                };
                self.records.store_now(&self.session, &place, &record).await?;
                self.records.put(&place, record);
            }
        }
        Ok(())
    }

    /// `is_done` says that the target has these edits already.
    pub async fn edit_columns(&mut self, table: &TableName, edits: &[ColumnEdit], is_done: bool) -> Result<()> {
        let (place, dialect) = (self.place(table, None), self.session.dialect);
        let Some(mut record) = self.record_of(table) else {
            return Ok(());
        };
        self.layouts.remove(&place);
        let (mut dropped, mut renamed) = (Vec::new(), Vec::new());
        for edit in edits {
            match edit {
                ColumnEdit::Dropped(name) => dropped.push(name.as_str()),
                ColumnEdit::Renamed { from, to } => renamed.push((from.as_str(), to.as_str())),
                ColumnEdit::Added(_) | ColumnEdit::Replaced => {}
            }
        }
        let is_shared = self.shard_column != ShardColumn::None;
        if !is_done
            && !is_shared
            && dropped.len() + renamed.len() > 0
            && self.intend(&format!("{table} {edits:?}"), &[table]).await?
        {
            let present = self.session.server.describe(&place.table).await?;
            let is_there = |name: &str| dialect.column(&present, name).is_some();
            let drops = Vec::from_iter(dropped.iter().copied().filter(|name| is_there(name)));
            let renames = Vec::from_iter(renamed.iter().copied().filter(|(from, _)| is_there(from)));
            let way = Ddl {
                dialect,
                table: &place.table,
            }
            .edit_columns(&drops, &renames);
            if drops.len() + renames.len() > 0 && self.session.alter(&way).await?.is_err() {
                // The next fitting adds the new names and drops the old ones.
                self.repairs.push((table.clone(), Cause::Replaced));
                return Ok(());
            }
        }
        if is_shared {
            // Other shards still write to the old name, so the values move by a repair.
            self.repairs
                .extend((!renamed.is_empty()).then(|| (table.clone(), Cause::Replaced)));
            return Ok(());
        }
        let new_name = |name: String| match renamed.iter().find(|(from, _)| dialect.is_same(from, &name)) {
            Some((_, to)) => Some((*to).to_owned()),
            None => (!dropped.iter().any(|gone| dialect.is_same(gone, &name))).then_some(name),
        };
        record.columns = record
            .columns
            .into_iter()
            .filter_map(|(name, kind)| Some((new_name(name)?, kind)))
            .collect();
        record.key = record.key.into_iter().filter_map(new_name).collect();
        self.records.put(&place, record);
        Ok(())
    }

    /// This method returns whether the table must be emptied, since it has no key by which a copied row replaces another.
    pub fn copy_started(&mut self, table: &TableName, has_caught_up: bool) -> bool {
        let mut is_keyless = false;
        let owns_all = !self.key_space.is_shared();
        self.edit(table, |record| {
            is_keyless = record.is_known() && record.key.is_empty() && owns_all;
            record.may_hold_stale = !is_keyless
                && (record.may_hold_stale || record.is_known() && (has_caught_up || record.has_been_copied));
            (record.has_been_copied, record.is_whole) = (true, false);
        });
        is_keyless
    }

    pub fn copy_finished(&mut self, table: &TableName) {
        let mut may_hold_stale = false;
        self.edit(table, |record| {
            may_hold_stale = std::mem::take(&mut record.may_hold_stale);
            record.is_whole = true;
        });
        self.repairs
            .extend(may_hold_stale.then(|| (table.clone(), Cause::Copied)));
    }

    pub fn repaired(&mut self, table: &TableName) {
        let copies = self.copies();
        self.records.edit(
            |it| it.source == *table && it.has_been_copied && copies,
            |it| it.is_whole = true,
        );
    }

    /// The table may differ from its source, and is fitted again.
    pub fn resumed(&mut self, table: &TableName) {
        self.records.edit(|it| it.source == *table, |it| it.is_whole = false);
        self.layouts.retain(|_, layout| layout.schema.name != *table);
    }

    pub fn written_tables(&self) -> Vec<TableName> {
        let written = self
            .records
            .iter()
            .filter(|(_, record)| record.is_known() && !record.is_dropped);
        written.map(|(_, record)| record.source.clone()).collect()
    }
}
