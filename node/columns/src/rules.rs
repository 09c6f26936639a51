//! The rules decide what becomes of each column.

use std::sync::Arc;

use tailrace_change::{Aliases, DataType, Error, ErrorKind, Result, TableName, TableSchema};
use tailrace_settings::Secret;

use crate::working_tables::with_originals;
use crate::{ColumnPattern, HashRule, Hasher, Matcher, RulesConfig};

/// A rule is one pattern of one setting.
#[derive(Clone)]
pub struct Rule {
    /// Messages name the setting so, as in `format.mask` or `rule 3 (cards)`.
    pub setting: String,
    pub action: Action,
    pub pattern: Arc<dyn Matcher>,
}

#[derive(Clone)]
pub enum Action {
    /// The columns that no such rule names are left out: in all tables, or only in those that one of them names.
    Include {
        in_all_tables: bool,
    },
    Exclude,
    Mask(usize),
    Hash(HashRule),
    Truncate(usize),
}

pub enum Treatment {
    Exclude,
    /// Every value, NULL too, becomes this many asterisks.
    Mask(usize),
    Hash(Hasher),
    Truncate(usize),
}

impl Rule {
    /// This method says whether the rule names what it hides, and not what it shows.
    pub(crate) fn names_hidden(&self) -> bool {
        !matches!(self.action, Action::Include { .. })
    }

    pub fn is_of_format(&self) -> bool {
        self.setting.starts_with("format.")
    }

    pub fn leaves_out(&self) -> bool {
        matches!(self.action, Action::Include { .. } | Action::Exclude)
    }

    pub(crate) fn names(&self, table: &TableName, column: &str) -> bool {
        self.pattern.names_table(table) && self.pattern.names_column(table, column)
    }

    /// Where rules overlap, the one that shows the least wins.
    fn rank(&self) -> u8 {
        match self.action {
            Action::Include { .. } | Action::Exclude => 0,
            Action::Mask(_) => 1,
            Action::Hash(_) => 2,
            Action::Truncate(_) => 3,
        }
    }

    /// This method returns the start of a message about the column.
    pub fn about(&self, column: &str) -> String {
        let verb = if self.names_hidden() { "lists" } else { "leaves out" };
        format!("{} {verb} column {column}", self.setting)
    }
}

#[derive(Clone, Default)]
pub struct Rules {
    /// The rules are in the order of their ranks.
    rules: Vec<Rule>,
    /// These patterns may match no column, and are in lower case.
    optional: Vec<String>,
    revealed: Vec<ColumnPattern>,
}

impl Rules {
    /// `others` are the rules that the pipeline has beside `[format]`.
    pub fn new(config: RulesConfig, others: Vec<Rule>) -> Self {
        let mut rules = Vec::new();
        let mut add = |setting: &str, patterns: &[ColumnPattern], action: Action| {
            for pattern in patterns {
                let pattern = Arc::new(pattern.clone());
                rules.push(Rule {
                    setting: format!("format.{setting}"),
                    action: action.clone(),
                    pattern,
                });
            }
        };
        add("exclude_columns", &config.exclude_columns, Action::Exclude);
        add(
            "columns",
            config.columns.as_deref().unwrap_or_default(),
            Action::Include { in_all_tables: true },
        );
        for rule in &config.mask {
            add("mask", &rule.columns, Action::Mask(rule.length));
        }
        for rule in &config.hash {
            add("hash", &rule.columns, Action::Hash(rule.clone()));
        }
        for rule in &config.truncate {
            add("truncate", &rule.columns, Action::Truncate(rule.length));
        }
        rules.extend(others);
        rules.sort_by_key(Rule::rank);
        let optional = config.optional_columns.iter().map(|text| text.to_lowercase()).collect();
        Self {
            rules,
            optional,
            revealed: config.revealed_columns,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub fn salts(&self) -> impl Iterator<Item = &Secret> {
        self.rules.iter().filter_map(|rule| {
            if let Action::Hash(hash) = &rule.action {
                Some(&hash.salt)
            } else {
                None
            }
        })
    }

    pub(crate) fn all(&self) -> &[Rule] {
        &self.rules
    }

    /// This method returns the rules that must match a column.
    pub(crate) fn required(&self) -> impl Iterator<Item = &Rule> {
        self.rules
            .iter()
            .filter(|rule| !self.optional.contains(&rule.pattern.text().to_lowercase()))
    }

    /// This method says whether the operator has named this very column as one that may be missing.
    pub(crate) fn is_optional(&self, table: &TableName, column: &str) -> bool {
        self.optional.contains(&format!("{table}.{column}").to_lowercase())
    }

    /// This method returns a text that differs whenever the patterns or the optional columns do.
    pub(crate) fn fingerprint_text(&self) -> String {
        let patterns = self.rules.iter().map(|rule| rule.pattern.text());
        Vec::from_iter(patterns.chain([String::new()]).chain(self.optional.iter().cloned())).join("\0")
    }

    /// This method returns the rules that hide a column, with the one that wins first.
    pub fn applying(&self, table: &TableName, aliases: &Aliases, column: &str) -> Vec<&Rule> {
        if self.rules.is_empty() {
            return Vec::new();
        }
        let is_revealed = self
            .revealed
            .iter()
            .any(|it| it.names_table(table) && it.names_column(table, column));
        let none = Aliases::default();
        let aliases = if is_revealed { &none } else { aliases };
        let tables = table_names(table, aliases);
        let names = Vec::from_iter([column].into_iter().chain(aliases.of_column(column)));
        let hides = |rule: &&Rule| {
            tables
                .iter()
                .any(|table| names.iter().any(|name| rule.names(table, name)))
        };
        let mut applying = Vec::from_iter(self.rules.iter().filter(|rule| rule.names_hidden()).filter(hides));
        for is_global in [true, false] {
            applying.extend(self.leaving_out(is_global, &tables, &names));
        }
        applying.sort_by_key(|rule| rule.rank());
        applying
    }

    /// This method returns a rule of the list of included columns, if that list lacks one of the names. The table's own
    /// name comes first.
    fn leaving_out(&self, is_global: bool, tables: &[TableName], names: &[&str]) -> Option<&Rule> {
        let is_listing =
            |rule: &&Rule| matches!(rule.action, Action::Include { in_all_tables } if in_all_tables == is_global);
        let list = Vec::from_iter(self.rules.iter().filter(is_listing));
        for (nth, table) in tables.iter().enumerate() {
            let of_table = list.iter().find(|rule| rule.pattern.names_table(table));
            let of_all_tables = if is_global && nth == 0 { list.first() } else { None };
            let Some(rule) = of_table.or(of_all_tables) else {
                continue;
            };
            let is_listed = |name: &&str| list.iter().any(|rule| rule.names(table, name));
            if !names.iter().all(is_listed) {
                return Some(*rule);
            }
        }
        None
    }

    /// This method returns the first rule that hides the column by naming it.
    pub(crate) fn naming(&self, table: &TableName, aliases: &Aliases, column: &str) -> Option<&Rule> {
        self.applying(table, aliases, column)
            .into_iter()
            .find(|rule| rule.names_hidden())
    }

    pub fn hides(&self, table: &TableName, aliases: &Aliases, column: &str) -> bool {
        !self.applying(table, aliases, column).is_empty()
    }

    pub fn excludes(&self, table: &TableName, aliases: &Aliases, column: &str) -> bool {
        self.applying(table, aliases, column)
            .first()
            .is_some_and(|rule| rule.leaves_out())
    }

    /// This method says whether any rule may hide a column of the table.
    pub fn concern(&self, table: &TableName, aliases: &Aliases) -> bool {
        self.concerning(table, aliases).next().is_some()
    }

    pub fn may_leave_out_columns(&self, table: &TableName) -> bool {
        self.concerning(table, &Aliases::default()).any(Rule::leaves_out)
    }

    fn concerning(&self, table: &TableName, aliases: &Aliases) -> impl Iterator<Item = &Rule> + use<'_> {
        let tables = table_names(table, aliases);
        self.rules.iter().filter(move |rule| {
            matches!(rule.action, Action::Include { in_all_tables: true })
                || tables.iter().any(|table| rule.pattern.names_table(table))
        })
    }

    /// This method fails if the rule does not fit the column's type.
    pub fn in_row(&self, table: &TableSchema, column: usize) -> Result<Option<Treatment>> {
        let applying = self.applying(&table.name, &table.aliases, &table.columns[column].name);
        applying
            .first()
            .map_or(Ok(None), |rule| self.treatment(rule, table, column))
    }

    /// A key must still tell rows apart, and must not give away what the row hides. Only a whole hash does both.
    /// `other_way` ends the list of what the operator can do about any other rule.
    pub fn in_key(&self, table: &TableSchema, column: usize, other_way: &str) -> Result<Option<Hasher>> {
        let name = &table.columns[column].name;
        let applying = self.applying(&table.name, &table.aliases, name);
        let hashing = applying.iter().find(|rule| matches!(rule.action, Action::Hash(_)));
        let Some(rule) = hashing.or(applying.first()) else {
            return Ok(None);
        };
        match self.treatment(rule, table, column)? {
            None => Ok(None),
            // A bound on the size of all columns singles none out as secret.
            Some(Treatment::Truncate(_)) if applying.iter().all(|rule| rule.pattern.text().ends_with(".*")) => Ok(None),
            Some(Treatment::Hash(hasher)) => Ok(Some(hasher.whole())),
            Some(_) => Err(Error::new(
                ErrorKind::Config,
                format!("{}, which is part of the key", rule.about(name)),
                format!(
                    "Change {} to show it, use format.hash for it if it holds text, or {other_way}.",
                    rule.setting
                ),
            )),
        }
    }

    fn treatment(&self, rule: &Rule, table: &TableSchema, column: usize) -> Result<Option<Treatment>> {
        let column = &table.columns[column];
        let is_text = column.kind.is_text();
        let is_own = self
            .applying(&table.name, &Aliases::default(), &column.name)
            .iter()
            .any(|own| std::ptr::eq(*own, rule));
        Ok(Some(match &rule.action {
            Action::Include { .. } | Action::Exclude => Treatment::Exclude,
            Action::Mask(length) if is_text => Treatment::Mask(*length),
            Action::Hash(hash) if is_text => Treatment::Hash(Hasher::new(hash)?),
            Action::Truncate(length) if is_text || column.kind == DataType::Bytes => Treatment::Truncate(*length),
            // Such a pattern bounds the size of whatever has a length.
            Action::Truncate(_) if !rule.pattern.has_literal_column() => return Ok(None),
            // The operator has not chosen this rule for this column, so there is no setting to correct.
            _ if !is_own => Treatment::Exclude,
            _ => {
                return Err(Error::new(
                    ErrorKind::Config,
                    format!("{}, which does not hold text", rule.about(&column.name)),
                    format!(
                        "Put it in format.exclude_columns, or narrow the pattern in {}.",
                        rule.setting
                    ),
                ));
            }
        }))
    }

    /// This method says whether the values of the table's own key must stay on the node.
    pub fn hides_key(&self, table: &TableSchema) -> bool {
        table
            .key
            .iter()
            .any(|column| !matches!(self.in_key(table, *column, ""), Ok(None)))
    }
}

/// This function returns each name under which rules apply to a table, with its own first.
pub(crate) fn table_names(table: &TableName, aliases: &Aliases) -> Vec<TableName> {
    [table]
        .into_iter()
        .chain(&aliases.tables)
        .flat_map(with_originals)
        .collect()
}
