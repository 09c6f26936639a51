//! This module fits the rules to each version of a table.
//!
//! Not every rename shows: a topic has no DDL, a reset passes over some, and a table can be rebuilt by hand. So a
//! version that lacks a hidden column is let through only if it shows no column that might be that one.

use std::collections::BTreeSet;
use std::sync::Arc;

use tailrace_change::{Aliases, Error, ErrorKind, Result, TableName, TableSchema};

use super::ColumnMasker;
use crate::coverage::{is_implied, matches, must_match, unmatched};
use crate::history::TableHistory;
use crate::rewrite::Rewrite;
use crate::{Rule, Rules};

/// The cache of versions is cleared at this size, since it gathers those of dropped and altered tables.
const MAX_VERSIONS: usize = 20_000;

pub struct Version {
    pub table: Arc<TableSchema>,
    pub rewrite: Option<Rewrite>,
    /// The table has to stop for this reason.
    pub refusal: Option<Error>,
}

impl Version {
    /// A refused table has no columns, so that none of its values can reach the sink.
    fn refused(source: &TableSchema, why: Error) -> Self {
        let table = TableSchema {
            shard: source.shard.clone(),
            is_scattered: source.is_scattered,
            refusal: Some(why.clone()),
            ..TableSchema::unshared(source.name.clone(), Vec::new(), Vec::new())
        };
        Self {
            table: Arc::new(table),
            rewrite: None,
            refusal: Some(why),
        }
    }
}

/// The rules divide a table's columns into these sets. All names are in lower case.
#[derive(Clone)]
pub struct Columns {
    shown: BTreeSet<String>,
    /// A rule names these columns. The others that are left out need no watching, since a new name is left out too.
    hidden: BTreeSet<String>,
    /// The table should have these too.
    missing: BTreeSet<String>,
}

impl Columns {
    /// This method says whether all of these columns have stood beside the hidden one here, so that none of them is
    /// that one.
    fn rules_out(&self, hidden: &str, shown: &BTreeSet<String>) -> bool {
        self.hidden.contains(hidden) && shown.is_subset(&self.shown)
    }

    fn classify(rules: &Rules, table: &TableName, known: &TableHistory, names: &[String]) -> Self {
        let mut shown = BTreeSet::new();
        let mut hidden = BTreeSet::new();
        let mut missing = known.hidden.clone();
        for name in names {
            let applying = rules.applying(table, &known.aliases, name);
            if applying.is_empty() {
                shown.insert(name.to_lowercase());
            } else if applying.iter().any(|rule| rule.names_hidden()) {
                hidden.insert(name.to_lowercase());
            }
            missing.remove(&name.to_lowercase());
        }
        missing.retain(|name| rules.naming(table, &known.aliases, name).is_some());
        Self { shown, hidden, missing }
    }
}

impl ColumnMasker {
    pub(super) fn version(&mut self, table: &Arc<TableSchema>) -> Arc<Version> {
        if let Some(version) = self.versions.get(&table.version) {
            return version.clone();
        }
        if self.versions.len() > MAX_VERSIONS {
            self.versions.clear();
        }
        let version = Arc::new(self.fit(table).unwrap_or_else(|why| Version::refused(table, why)));
        self.versions.insert(table.version, version.clone());
        version
    }

    /// The table's versions are fitted anew.
    pub(super) fn forget_versions(&mut self, table: &TableName) {
        self.versions.retain(|_, version| version.table.name != *table);
    }

    fn fit(&mut self, source: &Arc<TableSchema>) -> Result<Version> {
        let mut table = source.clone();
        // A truncate comes with a table's name alone.
        if source.columns.is_empty() {
            return Ok(Version {
                table,
                rewrite: None,
                refusal: None,
            });
        }
        let names = source.columns.iter().map(|column| &column.name).chain(&source.untyped);
        self.require_hidden_columns(&source.name, &Vec::from_iter(names.cloned()))?;
        let aliases = self.history.of(&source.name).aliases;
        if !aliases.is_empty() {
            table = Arc::new(TableSchema {
                aliases,
                ..source.new_version()
            });
            self.warn_of_inherited(&table);
        }
        let rewrite = Rewrite::plan(&self.policy.rules, &self.policy.output, &table)?;
        if let Some(rewrite) = &rewrite {
            table = rewrite.table(&table, &self.policy.output);
        }
        Ok(Version {
            table,
            rewrite,
            refusal: None,
        })
    }

    /// This method fails if one of the columns may be a hidden one under another name.
    fn require_hidden_columns(&mut self, table: &TableName, names: &[String]) -> Result<()> {
        let rules = self.policy.rules.clone();
        let known = self.history.of(table);
        let is_unmatched = |rule: &&Rule| must_match(rule, table) && !matches(rule, table, &known, names);
        if let Some(rule) = rules.required().find(is_unmatched) {
            return Err(unmatched(&rule.setting, &rule.pattern.text(), Some(table)));
        }
        let columns = Columns::classify(&rules, table, &known, names);
        let snapshots = [self.latest.get(table), self.surveyed.get(table)];
        let is_harmless = |gone: &&String| {
            snapshots.iter().flatten().any(|it| it.rules_out(gone, &columns.shown))
                || rules.is_optional(table, gone) && columns.shown.is_subset(&known.beside_optional)
        };
        if let Some(gone) = columns.missing.iter().find(|gone| !is_harmless(gone)) {
            return Err(hidden_column_missing(
                rules.naming(table, &known.aliases, gone),
                table,
                gone,
            ));
        }
        self.record_columns(table, columns);
        Ok(())
    }

    /// This method records the columns of a version that is let through, so that later versions can be compared with
    /// it.
    fn record_columns(&mut self, table: &TableName, columns: Columns) {
        let rules = &self.policy.rules;
        let has_optional = columns.hidden.iter().any(|name| rules.is_optional(table, name));
        let beside_optional = if has_optional {
            columns.shown.clone()
        } else {
            BTreeSet::new()
        };
        let mut hidden = columns.hidden.clone();
        if let Some(surveyed) = self.surveyed.get_mut(table) {
            // The survey speaks only for the columns that the log has yet to reach.
            surveyed.hidden.retain(|name| !hidden.contains(name));
            hidden.extend(columns.missing.intersection(&surveyed.hidden).cloned());
        }
        if !hidden.is_empty() {
            self.latest.insert(table.clone(), columns);
        } else {
            self.latest.remove(table);
        }
        self.is_changed |= self.history.edit(table, |known| {
            let gone = std::mem::replace(&mut known.hidden, hidden);
            known.beside_optional = beside_optional;
            known.dropped.extend(gone);
            known.dropped.retain(|name| !known.hidden.contains(name));
        });
    }

    pub(super) fn survey_columns(&mut self, table: &TableName, names: &[String]) {
        if !self.policy.rules.concern(table, &self.history.of(table).aliases) {
            return;
        }
        let rules = &self.policy.rules;
        let columns = Columns::classify(rules, table, &self.history.of(table), names);
        if columns.hidden.is_empty() {
            return;
        }
        // Under the same rules, the log shows each column that has come since the checkpoint.
        let is_expected =
            |name: &&String| !rules.is_optional(table, name) && (self.has_new_rules || is_implied(rules, table, name));
        let expected = Vec::from_iter(columns.hidden.iter().filter(is_expected).cloned());
        self.is_changed |= self.history.edit(table, |known| known.hidden.extend(expected));
        self.surveyed.insert(table.clone(), columns);
    }

    fn warn_of_inherited(&mut self, table: &TableSchema) {
        let rules = &self.policy.rules;
        let name = &table.name;
        for column in table.columns.iter().map(|column| &column.name) {
            let applying = rules.applying(name, &table.aliases, column);
            if let Some(rule) = applying.first()
                && !rules.hides(name, &Aliases::default(), column)
            {
                let setting = &rule.setting;
                self.warnings.push(Error::new(
                    ErrorKind::Config,
                    format!("{setting} also applies to {name}.{column}, whose values come from a column that it hides"),
                    format!("Name the column in {setting}, or in format.revealed_columns to show it."),
                ));
            }
        }
    }
}

fn hidden_column_missing(rule: Option<&Rule>, table: &TableName, column: &str) -> Error {
    let setting = rule.map_or("a rule", |rule| &rule.setting);
    let whole_name = format!("{table}.{column}");
    Error::new(
        ErrorKind::Config,
        format!("{setting} hides column {column}, which these rows lack, so another of their columns may be that one"),
        format!(
            "If it has another name, add that to {setting}. Then add {whole_name:?} to format.optional_columns. If it is \
             there already, take it out of both once no shard has the column."
        ),
    )
}
