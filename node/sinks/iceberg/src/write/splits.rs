//! This module tells the operator while a mirror's column is split over two fields, because its shards disagree on its
//! type.
//!
//! A query of that column then finds NULL in some shards' rows. Those shards may be quiet and know nothing of it, so
//! the task that made the split keeps it in its checkpoint and watches the table until the other field has gone.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_change::{State, TableName, TableStatus};
use tailrace_connector::Progress;

use crate::catalog::LoadedTable;
use crate::schema::Mappings;
use crate::schema::names::{is_secondary, secondary_name};
use crate::warehouse::Warehouse;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Split {
    pub source: TableName,
    pub target: TableName,
    pub column: String,
    /// This field holds the values which are not under the column's name.
    pub field: i32,
    /// The source table is dropped or no longer captured, so the split is not shown unless that returns.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dormant: bool,
}

impl Split {
    pub fn cause(column: &str, field: i32, target: &TableName) -> String {
        format!(
            "column {column} does not have one type in all that feeds {target}, so some rows have its values in the \
             field {} and NULL under its name",
            secondary_name(column, field)
        )
    }

    fn status(&self) -> TableStatus {
        let fix = format!(
            "Give the column one type on every shard, and in every table that is routed there. The table then goes \
             on by itself. To keep both fields, run `tailrace accept PIPELINE {}`.",
            self.source
        );
        TableStatus {
            table: self.source.clone(),
            state: State::Diverged,
            cause: Self::cause(&self.column, self.field, &self.target),
            fix: Some(fix),
            since_micros: None,
            parked_because: None,
            blocker: None,
            skipped: Vec::new(),
        }
    }

    fn holds_in(&self, table: &LoadedTable) -> bool {
        let field = table.metadata.current_schema().field_by_id(self.field);
        // The committer never drops a field that sorts the table, even when no shard uses it.
        let is_left_over = || {
            let uses = |it: Mappings| {
                it.groups
                    .iter()
                    .flat_map(|it| &it.mapping.columns)
                    .any(|it| it.field == self.field)
            };
            table.pinned_fields().any(|id| id == self.field) && !Mappings::of(table).is_ok_and(uses)
        };
        field.is_some_and(|field| is_secondary(field, &self.column)) && !is_left_over()
    }
}

/// Each task keeps its own splits.
pub struct Splits {
    list: Mutex<BTreeSet<Split>>,
    progress: Arc<Progress>,
}

impl Splits {
    pub fn list(&self) -> BTreeSet<Split> {
        self.list.lock().clone()
    }

    pub fn edit(&self, edit: impl FnOnce(&mut BTreeSet<Split>)) {
        let mut list = self.list.lock();
        edit(&mut list);
        self.progress.diverge_in_sink(
            list.iter()
                .filter(|split| !split.is_dormant)
                .map(Split::status)
                .collect(),
        );
    }

    /// This method hides or shows the splits of the source tables that are `meant`.
    pub fn set_dormant(&self, is_dormant: bool, meant: impl Fn(&TableName) -> bool) {
        let changes = |split: &Split| split.is_dormant != is_dormant && meant(&split.source);
        if self.list.lock().iter().any(changes) {
            self.edit(|list| {
                let changed = Vec::from_iter(list.extract_if(.., changes));
                list.extend(changed.into_iter().map(|split| Split { is_dormant, ..split }));
            });
        }
    }
}

/// A node watches the splits of all its tasks together, so that it loads each table once.
#[derive(Default)]
pub struct SplitWatch(Mutex<Vec<Weak<Splits>>>);

impl SplitWatch {
    pub fn add_task(&self, stored: BTreeSet<Split>, progress: Arc<Progress>) -> Arc<Splits> {
        let splits = Arc::new(Splits {
            list: Mutex::default(),
            progress,
        });
        splits.edit(|list| *list = stored);
        let mut tasks = self.0.lock();
        tasks.retain(|task| task.strong_count() > 0);
        tasks.push(Arc::downgrade(&splits));
        splits
    }

    /// This method ends the splits whose tables no longer have them.
    pub async fn refresh(&self, warehouse: &Warehouse) {
        // The splits are listed before any table is loaded, so that no table is older than a split that it ends.
        let tasks: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        let listed: Vec<_> = tasks
            .iter()
            .flat_map(|task| task.list().into_iter().map(move |it| (task, it)))
            .collect();
        let targets: BTreeSet<_> = listed.iter().map(|(_, split)| split.target.clone()).collect();
        for target in targets {
            // A table that cannot be loaded proves nothing, and is asked for again at the next turn.
            let Ok(Some(table)) = warehouse.catalog.load(&target).await else {
                continue;
            };
            for (task, split) in listed
                .iter()
                .filter(|(_, split)| split.target == target && !split.holds_in(&table))
            {
                task.edit(|list| list.retain(|other| other != split));
            }
        }
    }
}
