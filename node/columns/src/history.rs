//! A task stores the history of its hidden columns in its checkpoint, where the history outlasts a reset of the
//! position.
//!
//! A name that has stood for a hidden column or its table stays an alias for good, since a migration may well put the
//! same values under it again. An alias is only a name: it hides nothing once no rule matches it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tailrace_change::{Aliases, ColumnEdit, TableName};

use crate::Rules;
use crate::coverage::is_implied;
use crate::working_tables::with_originals;

/// The history keeps at most this many tables that are gone.
const MAX_GONE_TABLES: usize = 200;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "StoredHistory")]
pub struct ColumnHistory {
    /// The patterns with this checksum have been found to match.
    pub checked: String,
    tables: BTreeMap<TableName, TableHistory>,
}

/// Every checkpoint holds the history, so tables of which the same is known share an entry.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredHistory {
    checked: String,
    /// Each entry comes with the names of its tables, by database.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    groups: Vec<(TableHistory, BTreeMap<String, Vec<String>>)>,
}

impl From<StoredHistory> for ColumnHistory {
    fn from(StoredHistory { checked, groups }: StoredHistory) -> Self {
        let mut tables = BTreeMap::new();
        for (known, databases) in groups {
            for (database, names) in databases {
                tables.extend(
                    names
                        .into_iter()
                        .map(|table| (TableName::new(&database, table), known.clone())),
                );
            }
        }
        Self { checked, tables }
    }
}

/// Names of columns are in lower case.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct TableHistory {
    #[serde(skip_serializing_if = "Aliases::is_empty")]
    pub aliases: Aliases,
    /// The table should have these columns, which a rule names.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub hidden: BTreeSet<String>,
    /// These columns were hidden, and have gone with their values.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub dropped: BTreeSet<String>,
    /// These columns were shown beside an optional column, which the next row may lack since it comes from another
    /// shard.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub beside_optional: BTreeSet<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_gone: bool,
}

impl ColumnHistory {
    /// The stored form leaves out what the rules say by themselves, and the columns that they no longer name.
    pub fn stored(&self, rules: &Rules) -> StoredHistory {
        let mut groups = BTreeMap::<TableHistory, BTreeMap<String, Vec<String>>>::new();
        for (table, known) in &self.tables {
            let mut known = known.clone();
            let is_named = |column: &String| rules.naming(table, &known.aliases, column).is_some();
            // A former name would satisfy the rule's demand, so a table that has any keeps its whole list.
            let is_plain = known.aliases.is_empty() && known.dropped.is_empty();
            known
                .hidden
                .retain(|column| is_named(column) && !(is_plain && is_implied(rules, table, column)));
            known.dropped.retain(is_named);
            if !(known.aliases.is_empty() && known.hidden.is_empty() && known.dropped.is_empty()) {
                let names = groups
                    .entry(known)
                    .or_default()
                    .entry(table.database.clone())
                    .or_default();
                names.push(table.table.clone());
            }
        }
        StoredHistory {
            checked: self.checked.clone(),
            groups: groups.into_iter().collect(),
        }
    }

    pub fn of(&self, table: &TableName) -> TableHistory {
        self.tables.get(table).cloned().unwrap_or_default()
    }

    pub fn tables(&self) -> impl Iterator<Item = (&TableName, &TableHistory)> {
        self.tables.iter()
    }

    /// This method returns whether the edit has changed anything. The table is taken to exist.
    pub fn edit(&mut self, table: &TableName, edit: impl FnOnce(&mut TableHistory)) -> bool {
        let before = self.of(table);
        let mut known = TableHistory {
            is_gone: false,
            ..before.clone()
        };
        edit(&mut known);
        let is_changed = known != before;
        if known == TableHistory::default() {
            self.tables.remove(table);
        } else {
            self.tables.insert(table.clone(), known);
        }
        is_changed
    }

    /// The rules are new, so the operator has just agreed that the optional columns may be missing. A column is
    /// expected again once a row has had it.
    pub fn stop_expecting_optional(&mut self, rules: &Rules) {
        for (table, known) in &mut self.tables {
            let optional = known.hidden.extract_if(.., |column| rules.is_optional(table, column));
            known.dropped.extend(optional);
        }
    }

    /// The table `to` holds, or may come to hold, the rows of `from`.
    pub fn inherit(&mut self, rules: &Rules, from: &TableName, to: &TableName) -> bool {
        let source = self.of(from);
        let has_other_rules = |former: &&TableName| {
            rules.all().iter().any(|rule| {
                let names = |table| with_originals(table).iter().any(|it| rule.pattern.names_table(it));
                names(former) && !names(to)
            })
        };
        let formers = [from].into_iter().chain(&source.aliases.tables).filter(has_other_rules);
        let formers = formers.cloned().collect();
        let renamed = source.hidden.iter().flat_map(|column| source.aliases.of_column(column));
        let renamed = BTreeSet::from_iter(renamed.map(str::to_lowercase));
        self.edit(to, |known| {
            known.hidden.retain(|column| !renamed.contains(column));
            known.aliases.extend(Aliases {
                tables: formers,
                columns: source.aliases.columns,
            });
            known.hidden.extend(source.hidden);
            known.dropped.extend(source.dropped);
        })
    }

    /// One statement's edits all refer to the names from before it.
    pub fn alter(&mut self, rules: &Rules, table: &TableName, edits: &[ColumnEdit]) -> bool {
        self.edit(table, |known| {
            let before = known.aliases.clone();
            let mut arrived = Vec::new();
            for edit in edits {
                match edit {
                    ColumnEdit::Renamed { from, to } => {
                        if has_more_rules(rules, table, &before, [from, to], true) {
                            add_alias(&mut known.aliases, &before, from, to);
                        }
                        known.hidden.remove(&from.to_lowercase());
                        if rules.naming(table, &before, from).is_some() {
                            arrived.push(to.to_lowercase());
                        }
                    }
                    ColumnEdit::Dropped(name) if rules.naming(table, &before, name).is_some() => {
                        known.hidden.remove(&name.to_lowercase());
                        known.dropped.insert(name.to_lowercase());
                    }
                    ColumnEdit::Dropped(_) | ColumnEdit::Added(_) | ColumnEdit::Replaced => {}
                }
            }
            known.hidden.extend(arrived);
        })
    }

    /// The server computes a column from these others.
    pub fn compute(&mut self, rules: &Rules, table: &TableName, column: &str, inputs: &[String]) -> bool {
        self.edit(table, |known| {
            let before = known.aliases.clone();
            // A list of included columns that names the computed one has said that it may be shown.
            let is_hidden = |input: &str| has_more_rules(rules, table, &before, [input, column], false);
            // The table may yet take the place of one that a rule names.
            let may_be_hidden = |input: &str| {
                let mut patterns = rules
                    .all()
                    .iter()
                    .filter(|rule| rule.names_hidden())
                    .map(|rule| &rule.pattern);
                patterns.any(|it| it.names_column(table, input) && !it.names_column(table, column))
            };
            for input in inputs.iter().filter(|input| is_hidden(input) || may_be_hidden(input)) {
                add_alias(&mut known.aliases, &before, input, column);
            }
        })
    }

    /// This method marks a table, or all of a database, as gone. What is known of it is kept, since it may be made
    /// again.
    pub fn vacate(&mut self, table: &TableName) -> bool {
        let gone = self
            .tables
            .iter()
            .filter(|(name, known)| known.is_gone && !table.covers(name));
        let forgotten = Vec::from_iter(gone.rev().skip(MAX_GONE_TABLES).map(|(name, _)| name.clone()));
        self.tables.retain(|name, _| !forgotten.contains(name));
        let mut is_changed = false;
        for (name, known) in &mut self.tables {
            if table.covers(name) {
                known.is_gone = true;
                is_changed = true;
            }
        }
        is_changed
    }
}

/// This function says whether a rule hides `from` that the name `to` would not bring along by itself.
fn has_more_rules(
    rules: &Rules,
    table: &TableName,
    aliases: &Aliases,
    [from, to]: [&str; 2],
    counts_inclusions: bool,
) -> bool {
    let by_name = rules.applying(
        table,
        &Aliases {
            tables: aliases.tables.clone(),
            ..Aliases::default()
        },
        to,
    );
    let mut before = rules.applying(table, aliases, from);
    before.retain(|rule| counts_inclusions || rule.names_hidden());
    before
        .iter()
        .any(|rule| !by_name.iter().any(|own| std::ptr::eq(*own, *rule)))
}

fn add_alias(aliases: &mut Aliases, before: &Aliases, from: &str, to: &str) {
    let names = [from].into_iter().chain(before.of_column(from)).map(String::from);
    aliases.columns.entry(to.to_lowercase()).or_default().extend(names);
}
