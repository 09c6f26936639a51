//! This module finds the rules that match no column. Such a rule is most likely misspelt, and leaves in the clear what
//! it was to hide.

use std::collections::BTreeSet;

use tailrace_change::{Error, ErrorKind, TableColumns, TableName};

use crate::history::{ColumnHistory, TableHistory};
use crate::rules::table_names;
use crate::{Rule, Rules};

/// Coverage says how the rules fit one shard's tables.
#[derive(Default)]
pub struct Coverage {
    pub faults: Vec<Error>,
    /// These patterns match nothing here, and may be meant for another shard's tables.
    pub elsewhere: BTreeSet<(String, String)>,
}

impl Coverage {
    pub(crate) fn of(rules: &Rules, history: &ColumnHistory, tables: &[TableColumns], is_only_shard: bool) -> Self {
        let mut coverage = Self::default();
        let tables = Vec::from_iter(tables.iter().map(|table| (table, history.of(&table.name))));
        for rule in rules.required() {
            let fits = |(table, known): &(&TableColumns, TableHistory)| {
                let is_named = rule.pattern.names_table(&table.name);
                is_named && table.is_partial || matches(rule, &table.name, known, &table.columns)
            };
            if let Some((table, _)) = tables.iter().find(|it| must_match(rule, &it.0.name) && !fits(it)) {
                coverage
                    .faults
                    .push(unmatched(&rule.setting, &rule.pattern.text(), Some(&table.name)));
                continue;
            }
            if tables.iter().any(fits) || history.tables().any(|(name, known)| matches(rule, name, known, &[])) {
                continue;
            }
            // A table that shows a column of this name may be the one that was meant.
            let may_be_meant = |(table, known): &(&TableColumns, TableHistory)| {
                let is_shown = |column: &&String| !rules.hides(&table.name, &known.aliases, column);
                let mut same_named = table
                    .columns
                    .iter()
                    .filter(|it| rule.pattern.names_column(&table.name, it));
                rule.pattern.names_table(&table.name) || rule.names_hidden() && same_named.any(|it| is_shown(&it))
            };
            if is_only_shard || tables.iter().any(may_be_meant) {
                coverage
                    .faults
                    .push(unmatched(&rule.setting, &rule.pattern.text(), None));
            } else {
                coverage.elsewhere.insert((rule.setting.clone(), rule.pattern.text()));
            }
        }
        coverage
    }

    /// This function returns the faults of the patterns that every shard has left to another.
    pub fn on_no_shard(shards: &[Self]) -> Vec<Error> {
        let Some((first, others)) = shards.split_first() else {
            return Vec::new();
        };
        let unused = first
            .elsewhere
            .iter()
            .filter(|it| others.iter().all(|other| other.elsewhere.contains(it)));
        unused
            .map(|(setting, pattern)| unmatched(setting, pattern, None))
            .collect()
    }
}

/// A rule that spells a table's name out must find its column in each table of that name.
pub(crate) fn must_match(rule: &Rule, table: &TableName) -> bool {
    rule.names_hidden() && rule.pattern.has_literal_table() && rule.pattern.names_table(table)
}

/// This function says whether a rule alone implies that the table has this column.
pub(crate) fn is_implied(rules: &Rules, table: &TableName, column: &str) -> bool {
    rules
        .required()
        .any(|rule| rule.pattern.has_literal_column() && must_match(rule, table) && rule.names(table, column))
}

/// This function says whether the rule names one of these columns, or one that the table is known to have had.
pub(crate) fn matches(rule: &Rule, table: &TableName, known: &TableHistory, columns: &[String]) -> bool {
    let aliases = known.aliases.columns.values().flatten();
    let names = columns.iter().chain(&known.hidden).chain(&known.dropped).chain(aliases);
    let has_column = |table: &TableName| names.clone().any(|name| rule.pattern.names_column(table, name));
    table_names(table, &known.aliases)
        .iter()
        .any(|table| rule.pattern.names_table(table) && has_column(table))
}

pub(crate) fn unmatched(setting: &str, pattern: &str, table: Option<&TableName>) -> Error {
    let place = table.map_or("any captured table".into(), |table| format!("table {table}"));
    Error::new(
        ErrorKind::Config,
        format!("{setting} names {pattern}, which matches no column of {place}"),
        format!(
            "Correct the pattern. If the column is yet to come, is on other shards only, or has gone and may still be in \
             the log, add {pattern:?} to format.optional_columns."
        ),
    )
}
