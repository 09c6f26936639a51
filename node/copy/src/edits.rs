//! These methods do to a position's [`CopyState`] what [`TableSource`](tailrace_connector::TableSource) asks for.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_change::{Error, ErrorKind, Result, TableName, TableSchema};
use tailrace_settings::Pattern;

use crate::{CopyState, Filter, TablePatterns};

/// More former patterns than this are merged into one set, which may match more tables than they did.
const MOST_FORMER_PATTERNS: usize = 8;

/// This function returns the error with which `verify` refuses a task that has yet to copy its tables.
pub fn copy_is_unfinished() -> Error {
    Error::new(ErrorKind::Rejected, "its copy is not finished", "Verify once it is.")
}

impl<F: Filter> CopyState<F> {
    /// This method queues every table for `verify`, or those of one pattern. `folds_names` says that the source keeps
    /// all names in lower case.
    pub fn begin_verifying(&mut self, mut filter: F, tables: Option<&str>, folds_names: bool) -> Result<()> {
        if self.is_active() {
            return Err(copy_is_unfinished());
        }
        self.select(filter.clone(), false);
        if let Some(tables) = tables {
            let pattern = Pattern::try_from(tables.to_owned()).map_err(|cause| Error::of(ErrorKind::Config, cause))?;
            let pattern = if folds_names { pattern.in_lower_case() } else { pattern };
            filter.patterns_mut().include = vec![pattern];
        }
        self.copy_all(filter, true);
        Ok(())
    }

    /// This method gives up the copies that are under way, and queues every table to replace the sink's rows.
    pub fn begin_copying_again(&mut self, filter: F) {
        self.select(filter.clone(), false);
        self.queues.clear();
        self.abandon(|_| true);
        self.copy_all(filter, true);
    }

    /// This method says whether the pipeline's patterns differ from those that this state was reached with.
    pub fn has_new_selection(&self, present: &TablePatterns) -> bool {
        self.patterns_before_edit(present).is_some()
    }

    /// This method returns the tables that an edit brings back. `captured` lists the tables that the source would
    /// capture now, and is awaited only if that is needed.
    pub async fn returning_tables(
        &self,
        present: &TablePatterns,
        memory: &mut Value,
        captured: impl Future<Output = Result<Vec<Arc<TableSchema>>>>,
    ) -> Result<Vec<TableName>> {
        let Some(last) = self.patterns_before_edit(present) else {
            return Ok(Vec::new());
        };
        let mut former: FormerPatterns = serde_json::from_value(memory.clone()).unwrap_or_default();
        let tables = if former.0.is_empty() {
            Vec::new()
        } else {
            captured.await?
        };
        let names = tables.iter().map(|table| &table.name);
        let returning = names
            .filter(|name| !last.matches(name) && former.matches(name))
            .cloned()
            .collect();
        former.add(last);
        *memory = serde_json::json!(former);
        Ok(returning)
    }

    fn patterns_before_edit(&self, present: &TablePatterns) -> Option<&TablePatterns> {
        let earlier = self.filter()?.patterns();
        (earlier != present).then_some(earlier)
    }
}

/// A task captured these before edits. The sink keeps those tables' rows, which go stale.
#[derive(Default, Serialize, Deserialize)]
struct FormerPatterns(Vec<TablePatterns>);

impl FormerPatterns {
    fn matches(&self, name: &TableName) -> bool {
        self.0.iter().any(|patterns| patterns.matches(name))
    }

    fn add(&mut self, patterns: &TablePatterns) {
        if !self.0.contains(patterns) {
            self.0.push(patterns.clone());
        }
        if self.0.len() > MOST_FORMER_PATTERNS {
            let mut merged = TablePatterns::default();
            for pattern in self.0.drain(..).flat_map(|patterns| patterns.include) {
                if !merged.include.contains(&pattern) {
                    merged.include.push(pattern);
                }
            }
            self.0.push(merged);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filter::including;

    #[tokio::test]
    async fn a_table_returns_only_if_an_earlier_edit_left_it_out() {
        let name = |table: &str| TableName::new("d", table);
        let listed = || async {
            Ok(["a", "b", "c"]
                .map(|it| TableSchema::new(name(it), vec![], vec![]))
                .to_vec())
        };
        let mut state = CopyState::default();
        let mut memory = Value::Null;

        state.select(including(&["d.a", "d.b"]), false);
        assert!(
            state
                .returning_tables(&including(&["d.a"]), &mut memory, listed())
                .await
                .unwrap()
                .is_empty()
        );
        assert_eq!(memory.to_string(), r#"[{"include":["d.a","d.b"]}]"#);

        state.select(including(&["d.a"]), false);
        assert_eq!(
            state
                .returning_tables(&including(&["d.*"]), &mut memory, listed())
                .await
                .unwrap(),
            [name("b")]
        );
    }
}
