//! Some formats show DDL to their consumers, so they need to know what a statement did to each captured table.

use tailrace_change::{ColumnEdit, StatementEffect, TableName};

use super::Ddl;
use crate::sql::{Clause, Effect, read_alteration};
use crate::table_filter::{TableFilter, named_after};

/// This function returns the effects on captured tables and databases, in the statement's order.
pub fn statement_effects(ddl: &Ddl, table_filter: &TableFilter) -> Vec<(TableName, StatementEffect)> {
    let mut effects = Vec::new();
    for effect in ddl.effects {
        let (table, effect) = match effect {
            Effect::Created(table) => (table.clone(), StatementEffect::Created),
            Effect::Altered(table) => (table.clone(), of_alteration(read_alteration(ddl.text, ddl.dialect))),
            Effect::Dropped(table) => (table.clone(), StatementEffect::Dropped),
            Effect::DroppedDatabase(database) => (TableName::whole_database(database), StatementEffect::Dropped),
            Effect::Truncated(table) => (table.clone(), StatementEffect::Truncated),
            Effect::Renamed { from, to } => of_rename(from, to, table_filter),
            Effect::RowsSwapped(_) => continue,
        };
        let is_captured = if table.is_whole_database() {
            table_filter.touches(&table.database)
        } else {
            table_filter.contains(&table)
        };
        if is_captured {
            effects.push((table, effect));
        }
    }
    effects
}

fn of_rename(from: &TableName, to: &TableName, table_filter: &TableFilter) -> (TableName, StatementEffect) {
    let is_working_table = |name: &TableName| !named_after(name).is_empty() && !table_filter.contains(name);
    if is_working_table(from) {
        (to.clone(), StatementEffect::SwappedIn)
    } else if is_working_table(to) {
        (from.clone(), StatementEffect::SwappedOut)
    } else if table_filter.contains(from) {
        (
            from.clone(),
            StatementEffect::RenamedTo {
                name: to.clone(),
                is_captured: table_filter.contains(to),
            },
        )
    } else {
        (to.clone(), StatementEffect::RenamedIn)
    }
}

fn of_alteration(clauses: Vec<Clause>) -> StatementEffect {
    let mut edits = Vec::new();
    let mut redeclared = Vec::new();
    for clause in clauses {
        match clause {
            Clause::Add { column, .. } => edits.push(ColumnEdit::Added(column.name)),
            Clause::Drop(name) => edits.push(ColumnEdit::Dropped(name)),
            Clause::Redeclare { from, column } if from == column.name => redeclared.push(from),
            Clause::Redeclare { from, column } => edits.push(ColumnEdit::Renamed { from, to: column.name }),
            Clause::Rename { from, to } if from != to => edits.push(ColumnEdit::Renamed { from, to }),
            _ => {}
        }
    }
    StatementEffect::Altered { edits, redeclared }
}

#[cfg(test)]
mod tests {
    use StatementEffect::{Altered, Dropped, RenamedIn, RenamedTo, SwappedIn, SwappedOut, Truncated};

    use super::*;
    use crate::sql::{Dialect, Statement};
    use crate::table_filter::tests::table_filter;

    fn effects_of(text: &str) -> Vec<(TableName, StatementEffect)> {
        let dialect = Dialect::default();
        let Statement::Ddl(effects) = Statement::read(text, "d", dialect, false) else {
            panic!("{text}")
        };
        statement_effects(
            &Ddl {
                effects: &effects,
                text,
                dialect,
                model: None,
            },
            &table_filter(&["d.*"], &[]),
        )
    }

    fn name(table: &str) -> TableName {
        TableName::new("d", table)
    }

    #[test]
    fn a_rename_is_told_from_a_swap_and_from_a_move_into_or_out_of_the_pipeline() {
        let renamed_to = |name, is_captured| RenamedTo { name, is_captured };
        assert_eq!(
            effects_of("RENAME TABLE t TO u"),
            [(name("t"), renamed_to(name("u"), true))]
        );
        assert_eq!(
            effects_of("RENAME TABLE t TO e.t"),
            [(name("t"), renamed_to(TableName::new("e", "t"), false))]
        );
        assert_eq!(effects_of("RENAME TABLE e.t TO t"), [(name("t"), RenamedIn)]);
        let swap = effects_of("RENAME TABLE t TO _t_del, _t_gho TO t");
        assert_eq!(swap, [(name("t"), SwappedOut), (name("t"), SwappedIn)]);
    }

    #[test]
    fn only_captured_tables_and_databases_have_effects() {
        let altered = Altered {
            edits: vec![ColumnEdit::Added("b".into())],
            redeclared: vec!["a".into()],
        };
        assert_eq!(
            effects_of("ALTER TABLE t MODIFY a BIGINT, ADD b INT"),
            [(name("t"), altered)]
        );
        assert_eq!(effects_of("TRUNCATE t"), [(name("t"), Truncated)]);
        assert_eq!(effects_of("DROP TABLE e.t, t"), [(name("t"), Dropped)]);
        assert_eq!(
            effects_of("DROP DATABASE d"),
            [(TableName::whole_database("d"), Dropped)]
        );
        assert!(effects_of("DROP DATABASE e").is_empty());
    }
}
