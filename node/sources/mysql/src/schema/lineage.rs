//! Lineage says where DDL puts values under other names, so that the rules that hide them can follow. It looks at every
//! table, since rows may pass through one that is not captured.

use tailrace_change::{ColumnEdit, Lineage, TableName};

use super::Ddl;
use super::migration::TRIGGER_PREFIX;
use crate::sql::{Clause, Creation, Effect, Trigger, read_alteration};
use crate::table_filter::named_after;

pub fn of_statement(ddl: &Ddl) -> Vec<Lineage> {
    let rows = |from: &TableName, to: &TableName| Lineage::Rows {
        from: from.clone(),
        to: to.clone(),
    };
    let mut lineages = Vec::new();
    for effect in ddl.effects {
        match effect {
            Effect::Created(table) => {
                lineages.extend(ddl.model.iter().map(|model| rows(model, table)));
                // gh-ost's changelog is named after its table, but holds none of its rows.
                if !table.table.ends_with("_ghc") {
                    lineages.extend(named_after(table).iter().map(|owner| rows(owner, table)));
                }
                lineages.extend(computed(
                    table,
                    &Creation::read(ddl.text, ddl.dialect).clauses.unwrap_or_default(),
                ));
            }
            Effect::Altered(table) => {
                let clauses = read_alteration(ddl.text, ddl.dialect);
                let edits = Vec::from_iter(clauses.iter().filter_map(edit));
                if !edits.is_empty() {
                    lineages.push(Lineage::Columns {
                        table: table.clone(),
                        edits,
                    });
                }
                lineages.extend(computed(table, &clauses));
            }
            Effect::Renamed { from, to } => lineages.extend([rows(from, to), Lineage::Vacated(from.clone())]),
            Effect::Dropped(table) => lineages.push(Lineage::Vacated(table.clone())),
            Effect::DroppedDatabase(database) => lineages.push(Lineage::Vacated(TableName::whole_database(database))),
            Effect::RowsSwapped(_) | Effect::Truncated(_) => {}
        }
    }
    // A partition's rows have come from another table, or gone to one.
    if let [
        Effect::Altered(table),
        Effect::RowsSwapped(other) | Effect::Dropped(other),
    ] = ddl.effects
    {
        lineages.splice(..0, [rows(table, other), rows(other, table)]);
    }
    lineages
}

fn edit(clause: &Clause) -> Option<ColumnEdit> {
    let renamed = |from: &String, to: &String| {
        (from != to).then(|| ColumnEdit::Renamed {
            from: from.clone(),
            to: to.clone(),
        })
    };
    match clause {
        Clause::Rename { from, to } => renamed(from, to),
        Clause::Redeclare { from, column } => renamed(from, &column.name),
        Clause::Drop(name) => Some(ColumnEdit::Dropped(name.clone())),
        _ => None,
    }
}

fn computed(table: &TableName, clauses: &[Clause]) -> Vec<Lineage> {
    let declared = clauses.iter().filter_map(|clause| match clause {
        Clause::Add { column, .. } | Clause::Redeclare { column, .. } if !column.inputs.is_empty() => {
            Some(Lineage::Computed {
                table: table.clone(),
                column: column.name.clone(),
                inputs: column.inputs.clone(),
            })
        }
        Clause::ComputeDefault { column, inputs } => Some(Lineage::Computed {
            table: table.clone(),
            column: column.clone(),
            inputs: inputs.clone(),
        }),
        _ => None,
    });
    declared.collect()
}

/// Whatever pt-online-schema-change was told to call its shadow, its triggers name that before any row is put there:
/// `REPLACE INTO shadow (columns) VALUES (NEW.column, ...)`.
pub fn of_trigger(trigger: &Trigger) -> Vec<Lineage> {
    let Trigger::Created {
        name,
        table,
        body_names,
    } = trigger
    else {
        return Vec::new();
    };
    if !name.table.starts_with(TRIGGER_PREFIX) {
        return Vec::new();
    }
    let is_word = |name: &TableName, word: &str| name.table.eq_ignore_ascii_case(word);
    let into = body_names
        .windows(2)
        .position(|pair| is_word(&pair[0], "REPLACE") && is_word(&pair[1], "INTO"));
    let Some([shadow, rest @ ..]) = into.map(|at| &body_names[at + 2..]) else {
        return Vec::new();
    };
    let values = rest.iter().filter(|name| name.database.eq_ignore_ascii_case("NEW"));
    let renamed = values.zip(rest).filter(|(value, column)| value.table != column.table);
    let edits = renamed.map(|(value, column)| ColumnEdit::Renamed {
        from: value.table.clone(),
        to: column.table.clone(),
    });
    vec![
        Lineage::Rows {
            from: table.clone(),
            to: shadow.clone(),
        },
        Lineage::Columns {
            table: shadow.clone(),
            edits: edits.collect(),
        },
    ]
}
