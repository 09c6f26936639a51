//! This module keeps the foreign keys in step with the log's DDL.

use tailrace_change::{Result, TableName};
use tailrace_connector::TaskContext;

use super::graph::{ColumnId, ForeignKeyGraph};
use super::index::{Coverage, IndexedTable};
use super::{Cascades, LogEvent};
use crate::executed_set::BinlogPosition;
use crate::server::{Flavor, Session, binlog_end};
use crate::sql::Effect;
use crate::table_filter::{TableFilter, named_after};

impl Cascades {
    /// This method reads the foreign keys anew. The queue must have been applied.
    pub async fn read_foreign_keys(
        &mut self,
        session: &mut Session,
        flavor: Flavor,
        table_filter: &TableFilter,
        task: &TaskContext,
    ) -> Result<()> {
        if task.requirements.events_only {
            self.read_at = Some(BinlogPosition::default());
            return Ok(());
        }
        // The graph is sure to show DDL before this position, and DDL after it makes the graph be read again.
        let end = binlog_end(session, flavor).await?;
        let graph = ForeignKeyGraph::read(session, table_filter).await?;
        let earlier = std::mem::replace(&mut self.graph, graph);
        for name in self.tables.keys().cloned().collect::<Vec<_>>() {
            if !self.keeps_entries(&name, &earlier) {
                self.forget(&name);
            }
        }
        for name in std::mem::take(&mut self.created) {
            self.empty(&name);
        }
        self.unfilled.retain(|name| {
            self.graph
                .members
                .get(name)
                .is_some_and(|member| !member.keys_to_parents.is_empty())
        });
        // DDL may have put a table between a parent and a captured child, and no copy would ever read it.
        if std::mem::replace(&mut self.has_read_graph, true) && self.graph.keys != earlier.keys {
            self.fill_uncaptured();
        }
        self.layouts.clear();
        self.read_at = Some(end);
        Ok(())
    }

    /// This method says whether entries that were made under the earlier graph have all that the present one needs.
    fn keeps_entries(&self, name: &TableName, earlier: &ForeignKeyGraph) -> bool {
        let (Some(old), Some(new)) = (earlier.members.get(name), self.graph.members.get(name)) else {
            return false;
        };
        let is_empty =
            |indexed: &IndexedTable| indexed.coverage == Coverage::Full && indexed.rows + indexed.pending == 0;
        if self.tables.get(name).is_some_and(is_empty) {
            return !new.keys_to_parents.is_empty();
        }
        let key = self
            .tables
            .get(name)
            .and_then(|indexed| indexed.key.as_deref())
            .unwrap_or_default();
        let is_kept = |(column, collation): (&ColumnId, &Option<_>)| match old.columns.get(column) {
            Some(known) => known == collation,
            None => collation.is_none() && key.contains(column),
        };
        let has_same_keys = old
            .keys_to_parents
            .iter()
            .map(|it| &earlier.keys[*it])
            .eq(new.keys_to_parents.iter().map(|it| &self.graph.keys[*it]));
        has_same_keys && new.columns.iter().all(is_kept)
    }

    /// This method follows a statement that ends at `log_position`.
    pub fn record_ddl(
        &mut self,
        effects: &[Effect],
        statement: &str,
        log_position: &BinlogPosition,
        table_filter: &TableFilter,
    ) {
        let words = statement.to_ascii_uppercase();
        let says = |phrase: [&str; 2]| {
            let words = || {
                words
                    .split(|letter: char| !letter.is_ascii_alphabetic())
                    .filter(|word| !word.is_empty())
            };
            words()
                .zip(words().skip(1))
                .any(|pair| <[&str; 2]>::from(pair) == phrase)
        };
        let drops_key = says(["DROP", "FOREIGN"]) || says(["DROP", "CONSTRAINT"]);
        // The graph already shows what this statement did, so it was wrong for the log before it.
        let is_ahead = self.read_at.as_ref().is_some_and(|end| end.has_reached(log_position));
        let mut is_concerned = false;
        for effect in effects {
            let names = match effect {
                Effect::DroppedDatabase(database) => self
                    .graph
                    .members
                    .keys()
                    .filter(|name| name.database == *database)
                    .collect(),
                other => other.tables(),
            };
            for name in names.into_iter().cloned().collect::<Vec<_>>() {
                let is_member = self.watches(&name);
                let is_near = is_member || table_filter.touches(&name.database);
                is_concerned |=
                    is_member || is_near && (words.contains("REFERENCES") || matches!(effect, Effect::Renamed { .. }));
                self.created.remove(&name);
                match effect {
                    // The server logs this statement even if the table is there, with all of its rows.
                    Effect::Created(_) if says(["NOT", "EXISTS"]) => {}
                    Effect::Created(_) | Effect::Truncated(_) if is_near => {
                        if !is_ahead && is_concerned {
                            self.created.insert(name.clone());
                        }
                        if is_member {
                            self.queue.push(LogEvent::Emptied(name));
                        }
                    }
                    Effect::Altered(_) if is_ahead && drops_key && is_near => {
                        // A tool may drop the key on its working table, which then takes the table's place.
                        self.queue
                            .extend(named_after(&name).into_iter().chain([name]).map(LogEvent::Invalidate));
                    }
                    Effect::Renamed { to, .. } if is_ahead && is_member && *to == name => {
                        self.queue.push(LogEvent::Invalidate(name));
                    }
                    _ if is_member => self.queue.push(LogEvent::Forget(name)),
                    _ => {}
                }
            }
        }
        if is_concerned && !is_ahead {
            self.read_at = None;
        }
        if !self.queue.is_empty() {
            self.sent_at = None;
        }
    }
}
