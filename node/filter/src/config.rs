//! This module reads `[[filters]]`.

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_change::{Error, ErrorKind, Result, TableName, TableSchema};
use tailrace_columns::TablePattern;

use crate::Expression;
use crate::condition::Condition;
use crate::sql::{self, Dialect};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FilterRule {
    /// The entry applies to tables that match these patterns.
    tables: Vec<TablePattern>,
    /// The sink holds only rows for which this CEL expression is true, such as `region == 'eu'`.
    #[serde(rename = "where")]
    condition: Option<Expression>,
    /// A copy reads only rows that meet this SQL condition. All changes are still sent.
    copy_where: Option<String>,
    /// The entry applies to all tables except those in `tables`.
    #[serde(default)]
    others: bool,
}

/// A row must pass all the rules for its table.
#[derive(Debug, Default)]
pub struct RowFilters {
    rules: Vec<FilterRule>,
    /// Each insert is an event, so an update must not become one.
    pub(crate) are_events: bool,
}

impl FilterRule {
    fn validate(&self) -> Result<(), String> {
        if self.tables.is_empty() || self.condition.is_none() && self.copy_where.is_none() {
            return Err("each of [[filters]] needs `tables`, and `where` or `copy_where`".into());
        }
        self.copy_where.as_deref().map_or(Ok(()), sql::require_one_condition)
    }
}

impl RowFilters {
    pub fn new(rules: Vec<FilterRule>, are_events: bool) -> Result<Self, String> {
        rules.iter().try_for_each(FilterRule::validate)?;
        Ok(Self { rules, are_events })
    }

    /// This method says whether some changes are left out.
    pub fn filters_changes(&self) -> bool {
        self.rules.iter().any(|rule| rule.condition.is_some())
    }

    fn rules(&self, table: &TableName) -> impl Iterator<Item = &FilterRule> {
        let applies = move |rule: &&FilterRule| rule.tables.iter().any(|it| it.matches(table)) != rule.others;
        self.rules.iter().filter(applies)
    }

    pub(crate) fn conditions(&self, table: &TableName) -> impl Iterator<Item = &Expression> {
        self.rules(table).filter_map(|rule| rule.condition.as_ref())
    }

    pub fn reads(&self, table: &TableName, column: &str) -> bool {
        let mut names = self.conditions(table).flat_map(Expression::variables);
        names.any(|name| name.eq_ignore_ascii_case(column))
    }

    /// This method fails if one of the table's conditions does not fit it.
    pub(crate) fn fitted(&self, table: &TableSchema) -> Result<Vec<Condition>> {
        let fit = |it: &Expression| Condition::new(it, table).map_err(|cause| unfit(&it.text, &cause));
        self.conditions(&table.name).map(fit).collect()
    }

    /// This method returns the names that the table's conditions read, each with its column, if they fit the table.
    pub fn columns(&self, table: &TableSchema) -> Result<Vec<(String, usize)>> {
        self.fitted(table)?;
        let names = self.conditions(&table.name).flat_map(Expression::variables);
        Ok(Vec::from_iter(names.filter_map(|name| {
            table.column_named(&name).map(|column| (name, column))
        })))
    }

    /// This method returns conditions in SQL, each of which is true at least for the rows that pass.
    pub fn pushed(&self, table: &TableSchema, dialect: Dialect) -> impl Iterator<Item = String> {
        let conditions = self.fitted(table).unwrap_or_default().into_iter();
        conditions.filter_map(move |it| sql::superset(&it.tree, table, dialect))
    }

    /// This method returns the conditions in SQL that the user has given for a copy.
    pub fn for_copy(&self, table: &TableName) -> impl Iterator<Item = String> {
        self.rules(table).filter_map(|rule| rule.copy_where.clone())
    }

    /// This method returns the patterns that match none of these tables.
    pub fn unmatched(&self, tables: &[&TableName]) -> Vec<String> {
        let patterns = self
            .rules
            .iter()
            .filter(|rule| !rule.others)
            .flat_map(|rule| &rule.tables);
        let unmatched = patterns.filter(|pattern| !tables.iter().any(|table| pattern.matches(table)));
        unmatched.map(TablePattern::text).collect()
    }
}

pub(crate) fn unfit(text: &str, cause: &str) -> Error {
    let cause = format!("the filter {text:?} {cause}");
    Error::new(ErrorKind::Config, cause, "Correct it in [[filters]].")
}
