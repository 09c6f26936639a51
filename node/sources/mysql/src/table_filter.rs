//! The filter says which tables a pipeline captures. Besides what the user's patterns leave out, it leaves out the
//! server's own databases and the working tables of migration tools.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tailrace_change::TableName;
use tailrace_copy::{Filter, TablePatterns};
use tailrace_settings::Pattern;

const SYSTEM_DATABASES: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];
/// The working tables of gh-ost and pt-online-schema-change start with `_` and end with one of these.
const WORKING_SUFFIXES: [&str; 6] = ["_gho", "_ghc", "_ghk", "_del", "_new", "_old"];
/// pt-online-schema-change leaves this much of its suffixes when it cuts a name short.
const CUT_SUFFIXES: [&str; 6] = ["_ne", "_ol", "_n", "_o", "_", ""];
const LONGEST_NAME: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableFilter {
    #[serde(flatten)]
    pub patterns: TablePatterns,
    /// These are real tables that only have a working table's name: the table that they would be named after does not
    /// exist.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub lookalikes: BTreeSet<TableName>,
}

impl TableFilter {
    pub fn new(include: Vec<Pattern>, exclude: Vec<Pattern>) -> Self {
        Self {
            patterns: TablePatterns { include, exclude },
            lookalikes: BTreeSet::new(),
        }
    }

    pub fn contains(&self, name: &TableName) -> bool {
        let is_asked_for = |pattern: &Pattern| pattern.parts.table.starts_with('_') && pattern.matches(name);
        if !self.matches(name) {
            return false;
        }
        working_stem(name).is_none() || self.lookalikes.contains(name) || self.patterns.include.iter().any(is_asked_for)
    }

    /// This method says whether the patterns match a table, even if it has a working table's name.
    pub fn matches(&self, name: &TableName) -> bool {
        self.touches(&name.database) && self.patterns.matches(name)
    }

    /// This method says whether the patterns match a table, or one that it may be a working table of.
    pub fn concerns(&self, name: &TableName) -> bool {
        self.matches(name) || named_after(name).iter().any(|table| self.matches(table))
    }

    /// This method says whether only its name keeps a table from being captured. One that is named after a table that
    /// the patterns leave out may hold that table's rows, so it stays out too.
    pub fn is_lookalike(&self, name: &TableName, may_exist: impl Fn(&TableName) -> bool) -> bool {
        if !self.matches(name) || self.contains(name) {
            return false;
        }
        let stem = working_stem(name).unwrap_or_default();
        let changelog = TableName::new(&name.database, format!("_{stem}_ghc"));
        // gh-ost cuts a long name short to make room for its suffix, so its table cannot be told.
        let is_ghosts = WORKING_SUFFIXES[..4].iter().any(|suffix| name.table.ends_with(suffix));
        let may_be_cut = is_ghosts && name.table.len() >= LONGEST_NAME;
        let is_in_use = changelog != *name && may_exist(&changelog);
        !may_be_cut
            && !is_in_use
            && named_after(name)
                .iter()
                .all(|table| self.matches(table) && !may_exist(table))
    }

    /// This method says whether a table of this database could be captured.
    pub fn touches(&self, database: &str) -> bool {
        !SYSTEM_DATABASES.contains(&database) && self.patterns.touches(database)
    }
}

impl Filter for TableFilter {
    fn patterns(&self) -> &TablePatterns {
        &self.patterns
    }

    fn patterns_mut(&mut self) -> &mut TablePatterns {
        &mut self.patterns
    }

    fn matches(&self, name: &TableName) -> bool {
        TableFilter::matches(self, name)
    }

    fn contains(&self, name: &TableName) -> bool {
        TableFilter::contains(self, name)
    }
}

fn working_stem(name: &TableName) -> Option<&str> {
    let rest = name.table.strip_prefix('_')?;
    let cut = if name.table.len() == LONGEST_NAME {
        &CUT_SUFFIXES[..]
    } else {
        &[]
    };
    WORKING_SUFFIXES
        .iter()
        .chain(cut)
        .find_map(|suffix| rest.strip_suffix(suffix))
        .filter(|stem| !stem.is_empty())
}

/// This function returns the tables whose working table may have this name. pt-online-schema-change adds underscores
/// until a name is free, and gh-ost may add a time or `_rev` before `_del`.
pub fn named_after(name: &TableName) -> Vec<TableName> {
    let Some(stem) = working_stem(name) else {
        return Vec::new();
    };
    let mut stems = vec![stem];
    if name.table.ends_with("_del") {
        let unreverted = stem.strip_suffix("_rev");
        let is_time = |digits: &str| digits.len() == 14 && digits.bytes().all(|digit| digit.is_ascii_digit());
        let untimed = unreverted
            .unwrap_or(stem)
            .rsplit_once('_')
            .filter(|(_, digits)| is_time(digits));
        stems.extend(unreverted.into_iter().chain(untimed.map(|(table, _)| table)));
    } else if name.table.ends_with("_new") || name.table.ends_with("_old") {
        stems.extend(std::iter::successors(stem.strip_prefix('_'), |rest| {
            rest.strip_prefix('_')
        }));
    }
    stems
        .into_iter()
        .filter(|stem| !stem.is_empty())
        .map(|stem| TableName::new(&name.database, stem))
        .collect()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn table_filter(include: &[&str], exclude: &[&str]) -> TableFilter {
        let parse = |texts: &[&str]| texts.iter().map(|text| text.to_string().try_into().unwrap()).collect();
        TableFilter::new(parse(include), parse(exclude))
    }

    #[test]
    fn patterns_choose_tables() {
        let chosen = table_filter(
            &["shop_*.*", "`a.b`.`c,d`", "*.audit", "shop_1._kept_old"],
            &["*.tmp_*"],
        );
        let contains = |database, table| chosen.contains(&TableName::new(database, table));
        assert!(contains("shop_1", "orders") && contains("a.b", "c,d") && contains("x", "audit"));
        assert!(!contains("shop_1", "tmp_1") && !contains("shop", "orders") && !contains("mysql", "audit"));
        assert!(!contains("shop_1", "_orders_gho") && contains("shop_1", "_kept_old"));
    }

    #[test]
    fn a_stored_filter_keeps_its_form() {
        let stored = r#"{"include":["d.*",{"database":"d","table":"%","load_order":2}],"exclude":["d.x"],"lookalikes":[{"database":"d","table":"_t_old"}]}"#;
        let opened: TableFilter = serde_json::from_str(stored).unwrap();
        assert_eq!(serde_json::json!(opened).to_string(), stored);
    }

    #[test]
    fn a_working_name_is_a_lookalike_only_without_its_table() {
        let chosen = table_filter(&["d.*"], &["d.secret"]);
        let long = "l".repeat(61);
        let is_lookalike = |table: &str| {
            chosen.is_lookalike(&TableName::new("d", table), |it| {
                ["t", "_x_ghc", &long].contains(&&*it.table)
            })
        };
        let cut = format!("_{long}_n");
        for working in [
            "_t_new",
            "___t_old",
            "_t_ghk",
            "_t_20260131093000_del",
            "_t_rev_del",
            "_secret_old",
            "_x_gho",
            &cut,
        ] {
            assert!(
                !chosen.contains(&TableName::new("d", working)) && !is_lookalike(working),
                "{working}"
            );
        }
        assert!(is_lookalike("_prices_new") && is_lookalike("_t_2026_del"));
    }
}
