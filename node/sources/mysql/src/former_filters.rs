//! What a task captured before edits. The sink keeps those tables' rows, which go stale.

use serde::{Deserialize, Serialize};
use tailrace_change::TableName;

use crate::table_filter::TableFilter;

/// Past this many, they are merged into one that may hold more tables than they did.
const MOST: usize = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct FormerFilters(Vec<TableFilter>);

impl FormerFilters {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, name: &TableName) -> bool {
        self.0.iter().any(|table_filter| table_filter.matches(name))
    }

    pub fn add(&mut self, table_filter: TableFilter) {
        if !self.0.contains(&table_filter) {
            self.0.push(table_filter);
        }
        if self.0.len() > MOST {
            let mut merged = TableFilter::default();
            for pattern in self.0.drain(..).flat_map(|table_filter| table_filter.include) {
                if !merged.include.contains(&pattern) {
                    merged.include.push(pattern);
                }
            }
            self.0.push(merged);
        }
    }
}
