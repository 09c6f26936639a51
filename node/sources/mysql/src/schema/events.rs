//! What a statement did to each table, for a format that tells its readers.

use tailrace_change::{ColumnEdit, TableEvent, TableName};

use super::Ddl;
use crate::sql::{Clause, Effect, read_alteration};
use crate::table_filter::{TableFilter, named_after};

pub fn table_events(ddl: &Ddl, table_filter: &TableFilter) -> Vec<(TableName, Vec<TableEvent>)> {
    let is_working = |name: &TableName| !named_after(name).is_empty() && !table_filter.contains(name);
    let events = ddl.effects.iter().filter_map(|effect| {
        Some(match effect {
            Effect::Created(table) => (table.clone(), vec![TableEvent::Created]),
            Effect::Dropped(table) => (table.clone(), vec![TableEvent::Dropped]),
            Effect::DroppedDatabase(database) => (TableName::new(database, ""), vec![TableEvent::Dropped]),
            // After a swap the table goes on with other columns.
            Effect::Renamed { from, to } if is_working(from) => {
                (to.clone(), vec![TableEvent::Column(ColumnEdit::Replaced)])
            }
            Effect::Renamed { to, .. } if is_working(to) => return None,
            Effect::Renamed { from, to } if table_filter.contains(from) => {
                (from.clone(), vec![TableEvent::RenamedTo(to.clone())])
            }
            Effect::Renamed { to, .. } => (to.clone(), vec![TableEvent::Created]),
            Effect::Altered(table) => (table.clone(), column_events(read_alteration(ddl.text, ddl.dialect))),
            Effect::Truncated(_) | Effect::RowsSwapped(_) => return None,
        })
    });
    let is_told = |table: &TableName| {
        if table.table.is_empty() { table_filter.touches(&table.database) } else { table_filter.contains(table) }
    };
    events.filter(|(table, _)| is_told(table)).collect()
}

fn column_events(clauses: Vec<Clause>) -> Vec<TableEvent> {
    let (mut edits, mut redeclared) = (Vec::new(), Vec::new());
    for clause in clauses {
        match clause {
            Clause::Add { column, .. } => edits.push(ColumnEdit::Added(column.name)),
            Clause::Drop(name) => edits.push(ColumnEdit::Dropped(name)),
            Clause::Redeclare { from, column } if from == column.name => redeclared.push(TableEvent::Redeclared(from)),
            Clause::Redeclare { from, column } => edits.push(ColumnEdit::Renamed { from, to: column.name }),
            Clause::Rename { from, to } if from != to => edits.push(ColumnEdit::Renamed { from, to }),
            _ => {}
        }
    }
    edits.into_iter().map(TableEvent::Column).chain(redeclared).collect()
}
