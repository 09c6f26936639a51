//! A format and a sink refuse a whole batch or table. This module finds the row that is at fault, by encoding each row alone.
//!
//! That is slow, but happens once before a table is parked or a task stops, and costs the usual path nothing.

use std::sync::Arc;

use tailrace_change::{Batch, Blocker, Error, ErrorKind, Extent, TableName};

use super::{Format, Record, Records};
use crate::blocking_row;

/// A sink says with this whether a record is too large for it.
pub type SizeTest<'a> = &'a (dyn Fn(&Records, &Record) -> bool + Sync);

pub struct RowSearch {
    pub format: Arc<dyn Format>,
    pub shard: String,
}

impl RowSearch {
    /// This method names the row in each refusal that one row has caused. A repair sends what the table misses while it is
    /// parked, so the row must have a key, and the pipeline must be one that is repaired.
    pub async fn explain_refusals(&self, batch: &Batch, records: &mut Records, is_too_large: SizeTest<'_>) {
        if self.format.requirements().events_only {
            return;
        }
        let mut searched = Vec::new();
        for (table, why) in &mut records.refused {
            // Only a table's first refusal is kept.
            if !searched.contains(table) {
                searched.push(table.clone());
                let found = self.find(batch, Some(table), why, is_too_large).await;
                why.blocker = found
                    .filter(|it| it.extent == Extent::Row && it.key.is_some())
                    .map(Box::new);
            }
        }
    }

    /// This method names the row in an error that stops the task, if one row has caused it.
    pub async fn explain_failure(&self, batch: &Batch, error: Error, is_too_large: SizeTest<'_>) -> Error {
        if error.is_fatal()
            && let Some(blocker) = self.find(batch, None, &error, is_too_large).await
        {
            return error.stopped_by(blocker);
        }
        error
    }

    async fn find(
        &self,
        batch: &Batch,
        table: Option<&TableName>,
        why: &Error,
        is_too_large: SizeTest<'_>,
    ) -> Option<Blocker> {
        // The task's own encoder counts what it writes, so another is used.
        let mut encoder = self.format.encoder(&self.shard);
        let mut single = Batch::default();
        single.append(batch);
        single.jumped_at = batch.jumped_at;
        let is_searched = |name: &TableName| table.is_none_or(|table| table == name);
        for schema in single
            .tables
            .iter()
            .filter(|it| is_searched(&it.name) && !it.columns.is_empty())
        {
            // These refuse every row alike.
            self.format.key_strategy(schema).ok()?;
            if !encoder.is_prepared(schema) {
                encoder.prepare(schema).await.ok()?;
            }
        }
        for change in std::mem::take(&mut single.changes) {
            if change.is_repeat || !is_searched(&single.table(&change).name) {
                continue;
            }
            single.changes = vec![change];
            let mut records = encoder.encode(&single).ok()?;
            let converted = encoder.convert(&mut records).await;
            let is_at_fault = match why.kind {
                // Anything else of this kind is a registry's refusal of the table's schema.
                ErrorKind::Rejected => records.records.iter().any(|record| is_too_large(&records, record)),
                _ => {
                    let mut refusals = records
                        .refused
                        .iter()
                        .map(|(_, why)| why)
                        .chain(converted.as_ref().err());
                    refusals.any(|refusal| why.cause.ends_with(&refusal.cause))
                }
            };
            if is_at_fault {
                return blocking_row(&single, &change, Some(&*self.format));
            }
        }
        None
    }
}
