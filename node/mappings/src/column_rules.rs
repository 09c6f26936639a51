//! This module puts the rules that leave columns out in the terms that every format and sink shares.

use std::sync::Arc;

use tailrace_change::TableName;
use tailrace_columns::{Action, Matcher, Rule};
use tailrace_settings::Like;

use super::transformation::Action as Transforming;
use super::{Locator, TableMappings};

impl TableMappings {
    pub fn column_rules(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        for named in &self.transformations {
            let locator = named.rule.locator.clone();
            let (action, in_lower_case) = match named.rule.action {
                Transforming::RemoveColumn => (Action::Exclude, locator.column_name.as_ref().and_then(in_lower_case)),
                Transforming::IncludeColumn => (Action::Include { in_all_tables: false }, None),
                _ => continue,
            };
            rules.push(Rule {
                setting: named.label.clone(),
                action,
                pattern: Arc::new(LocatorMatcher { locator, in_lower_case }),
            });
        }
        let mappings = Arc::new(self.clone());
        for (object, named) in self.objects.iter().enumerate() {
            for name in named.rule.parameters.exclude_columns.iter().cloned() {
                let pattern = Arc::new(ExcludedColumn {
                    mappings: mappings.clone(),
                    object,
                    name,
                });
                rules.push(Rule {
                    setting: named.label.clone(),
                    action: Action::Exclude,
                    pattern,
                });
            }
        }
        rules
    }
}

/// A set such as `[A-Z]` tells cases apart on purpose, so a pattern with one has no such form.
fn in_lower_case(like: &Like) -> Option<Like> {
    let text = like.to_string();
    if text.replace("[_]", "").contains('[') {
        return None;
    }
    text.to_lowercase().try_into().ok()
}

impl Locator {
    fn text(&self, column: &str) -> String {
        let table = self.table_name.as_ref().map_or("%".into(), Like::to_string);
        format!("{}.{table}.{column}", self.schema_name)
    }

    fn has_literal_table(&self) -> bool {
        self.table_name.as_ref().is_some_and(is_literal)
    }
}

fn is_literal(like: &Like) -> bool {
    !like.outline().contains('*')
}

/// This matcher names the columns of a transformation.
struct LocatorMatcher {
    locator: Locator,
    /// MySQL takes `SSN` and `ssn` for one column, so a removal does too.
    in_lower_case: Option<Like>,
}

impl Matcher for LocatorMatcher {
    fn text(&self) -> String {
        self.locator
            .text(&self.locator.column_name.as_ref().map_or("%".into(), Like::to_string))
    }

    fn names_table(&self, table: &TableName) -> bool {
        self.locator.matches(table)
    }

    fn names_column(&self, _: &TableName, column: &str) -> bool {
        self.locator.matches_column(column)
            || self
                .in_lower_case
                .as_ref()
                .is_some_and(|like| like.matches(&column.to_lowercase()))
    }

    fn has_literal_table(&self) -> bool {
        self.locator.has_literal_table()
    }

    fn has_literal_column(&self) -> bool {
        self.locator.column_name.as_ref().is_some_and(is_literal)
    }
}

/// This matcher names one of an object mapping's `exclude-columns`.
struct ExcludedColumn {
    mappings: Arc<TableMappings>,
    /// That mapping has this index.
    object: usize,
    name: String,
}

impl ExcludedColumn {
    fn locator(&self) -> &Locator {
        &self.mappings.objects[self.object].rule.object_locator
    }
}

impl Matcher for ExcludedColumn {
    fn text(&self) -> String {
        self.locator().text(&self.name)
    }

    /// Only a table's first mapping applies.
    fn names_table(&self, table: &TableName) -> bool {
        self.mappings
            .objects
            .iter()
            .position(|named| named.rule.object_locator.matches(table))
            == Some(self.object)
    }

    fn names_column(&self, table: &TableName, column: &str) -> bool {
        self.mappings.is_name_of(&self.name, table, column)
    }

    fn has_literal_table(&self) -> bool {
        self.locator().has_literal_table()
    }

    fn has_literal_column(&self) -> bool {
        true
    }
}
