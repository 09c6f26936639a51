//! Fits the rules to each version of a table.
//!
//! Not every rename shows: a topic has no DDL, a reset passes over some, and a table can be rebuilt by hand. So a
//! version that lacks a hidden column is let through only if it shows no column that might be that one.

use std::collections::BTreeSet;
use std::sync::Arc;

use tailrace_change::{Aliases, Error, ErrorKind, Result, TableName, TableSchema};

use super::Screen;
use crate::coverage::{is_demanded, matches, must_match, unmatched};
use crate::memory::Known;
use crate::rewrite::Rewrite;
use crate::{Rule, Rules};

/// The cache of versions is cleared at this size, since it gathers those of dropped and altered tables.
const MOST_VERSIONS: usize = 20_000;

pub struct Version {
    pub table: Arc<TableSchema>,
    pub rewrite: Option<Rewrite>,
    /// The table has to stop for this reason.
    pub refusal: Option<Error>,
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
    /// Says whether all of these columns have stood beside the hidden one here, so that none of them is that one.
    fn sets_apart(&self, hidden: &str, shown: &BTreeSet<String>) -> bool {
        self.hidden.contains(hidden) && shown.is_subset(&self.shown)
    }

    fn sort(rules: &Rules, table: &TableName, known: &Known, names: &[String]) -> Self {
        let (mut shown, mut hidden, mut missing) = (BTreeSet::new(), BTreeSet::new(), known.hidden.clone());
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

impl Screen {
    pub(super) fn version(&mut self, table: &Arc<TableSchema>) -> Arc<Version> {
        if let Some(version) = self.versions.get(&table.version) {
            return version.clone();
        }
        if self.versions.len() > MOST_VERSIONS {
            self.versions.clear();
        }
        let version = Arc::new(self.fit(table).unwrap_or_else(|why| {
            let bare = TableSchema::unshared(table.name.clone(), Vec::new(), Vec::new());
            let (shard, is_scattered, refusal) = (table.shard.clone(), table.is_scattered, Some(why));
            let table = Arc::new(TableSchema { shard, is_scattered, refusal: refusal.clone(), ..bare });
            Version { table, rewrite: None, refusal }
        }));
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
            return Ok(Version { table, rewrite: None, refusal: None });
        }
        let names = source.columns.iter().map(|column| &column.name).chain(&source.untyped);
        self.account_for(&source.name, &Vec::from_iter(names.cloned()))?;
        let aliases = self.memory.of(&source.name).aliases;
        if !aliases.is_empty() {
            table = Arc::new(TableSchema { aliases, ..source.new_version() });
            self.warn_of_inherited(&table);
        }
        let rewrite = Rewrite::plan(&self.policy.rules, &self.policy.output, &table)?;
        if let Some(rewrite) = &rewrite {
            table = rewrite.table(&table, &self.policy.output);
        }
        Ok(Version { table, rewrite, refusal: None })
    }

    /// Fails if one of the columns may be a hidden one under another name.
    fn account_for(&mut self, table: &TableName, names: &[String]) -> Result<()> {
        let (rules, known) = (self.policy.rules.clone(), self.memory.of(table));
        let is_unmatched = |rule: &&Rule| must_match(rule, table) && !matches(rule, table, &known, names);
        if let Some(rule) = rules.required().find(is_unmatched) {
            return Err(unmatched(&rule.setting, &rule.pattern.text(), Some(table)));
        }
        let columns = Columns::sort(&rules, table, &known, names);
        let witnesses = [self.latest.get(table), self.surveyed.get(table)];
        let is_harmless = |gone: &&String| {
            witnesses.iter().flatten().any(|it| it.sets_apart(gone, &columns.shown))
                || rules.is_optional(table, gone) && columns.shown.is_subset(&known.beside_optional)
        };
        if let Some(gone) = columns.missing.iter().find(|gone| !is_harmless(gone)) {
            return Err(vanished(rules.naming(table, &known.aliases, gone), table, gone));
        }
        let has_optional = columns.hidden.iter().any(|name| rules.is_optional(table, name));
        let beside_optional = if has_optional { columns.shown.clone() } else { BTreeSet::new() };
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
        self.is_changed |= self.memory.edit(table, |known| {
            let gone = std::mem::replace(&mut known.hidden, hidden);
            known.beside_optional = beside_optional;
            known.dropped.extend(gone);
            known.dropped.retain(|name| !known.hidden.contains(name));
        });
        Ok(())
    }

    pub(super) fn survey_columns(&mut self, table: &TableName, names: &[String]) {
        if !self.policy.rules.concern(table, &self.memory.of(table).aliases) {
            return;
        }
        let rules = &self.policy.rules;
        let columns = Columns::sort(rules, table, &self.memory.of(table), names);
        if columns.hidden.is_empty() {
            return;
        }
        // Under the same rules, the log shows each column that has come since the checkpoint.
        let is_expected =
            |name: &&String| !rules.is_optional(table, name) && (self.has_new_rules || is_demanded(rules, table, name));
        let expected = Vec::from_iter(columns.hidden.iter().filter(is_expected).cloned());
        self.is_changed |= self.memory.edit(table, |known| known.hidden.extend(expected));
        self.surveyed.insert(table.clone(), columns);
    }

    fn warn_of_inherited(&mut self, table: &TableSchema) {
        let (rules, name) = (&self.policy.rules, &table.name);
        for column in table.columns.iter().map(|column| &column.name) {
            let applying = rules.applying(name, &table.aliases, column);
            if let Some(rule) = applying.first().filter(|_| !rules.hides(name, &Aliases::default(), column)) {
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

fn vanished(rule: Option<&Rule>, table: &TableName, column: &str) -> Error {
    let (setting, whole_name) = (rule.map_or("a rule", |rule| &rule.setting), format!("{table}.{column}"));
    Error::new(
        ErrorKind::Config,
        format!("{setting} hides column {column}, which these rows lack, so another of their columns may be that one"),
        format!(
            "If it has another name, add that to {setting}. Then add {whole_name:?} to format.optional_columns. If it is \
             there already, take it out of both once no shard has the column."
        ),
    )
}
