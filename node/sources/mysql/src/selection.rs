//! Which tables a pipeline captures.

use serde::{Deserialize, Serialize};
use tailrace_change::{Pattern, TableName};

const SYSTEM_DATABASES: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];
/// Of the working tables of gh-ost and pt-online-schema-change, whose names also start with `_`.
const SHADOW_SUFFIXES: [&str; 5] = ["_gho", "_ghc", "_del", "_new", "_old"];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub include: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<Pattern>,
}

impl Selection {
    pub fn contains(&self, name: &TableName) -> bool {
        let wanted =
            |pattern: &Pattern| pattern.matches(name) && (!is_shadow(name) || pattern.parts.table.starts_with('_'));
        self.touches(&name.database)
            && self.include.iter().any(wanted)
            && !self.exclude.iter().any(|pattern| pattern.matches(name))
    }

    /// Whether a table of this database could be captured.
    pub fn touches(&self, database: &str) -> bool {
        !SYSTEM_DATABASES.contains(&database) && self.include.iter().any(|pattern| pattern.touches(database))
    }

    /// Tables with a higher one are copied first.
    pub fn load_order(&self, name: &TableName) -> u32 {
        self.include.iter().filter(|pattern| pattern.matches(name)).map(Pattern::load_order).max().unwrap_or(0)
    }
}

pub fn is_shadow(name: &TableName) -> bool {
    name.table.starts_with('_') && SHADOW_SUFFIXES.iter().any(|suffix| name.table.ends_with(suffix))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn selection(include: &[&str], exclude: &[&str]) -> Selection {
        let parse = |texts: &[&str]| texts.iter().map(|text| text.to_string().try_into().unwrap()).collect();
        Selection { include: parse(include), exclude: parse(exclude) }
    }

    #[test]
    fn patterns_choose_tables() {
        let chosen = selection(&["shop_*.*", "`a.b`.`c,d`", "*.audit", "shop_1._kept_old"], &["*.tmp_*"]);
        let contains = |database, table| chosen.contains(&TableName::new(database, table));
        assert!(contains("shop_1", "orders") && contains("a.b", "c,d") && contains("x", "audit"));
        assert!(!contains("shop_1", "tmp_1") && !contains("shop", "orders") && !contains("mysql", "audit"));
        assert!(!contains("shop_1", "_orders_gho") && contains("shop_1", "_kept_old"));
    }
}
