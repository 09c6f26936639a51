//! Which tables a pipeline captures.

use serde::{Deserialize, Serialize};
use tailrace_change::{LikeTables, TableName};
use wildmatch::WildMatchPattern;

const SYSTEM_DATABASES: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];
/// Of the working tables of gh-ost and pt-online-schema-change, whose names also start with `_`.
const SHADOW_SUFFIXES: [&str; 5] = ["_gho", "_ghc", "_del", "_new", "_old"];

/// `*` is the only wildcard; no name holds a NUL.
type Glob = WildMatchPattern<'*', '\0'>;

/// `database.table`, where `*` is any run of characters and backticks may enclose either part; or a rule of DMS's.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct Pattern {
    text: String,
    /// With `*` for what may vary.
    pub(crate) parts: TableName,
    matcher: Matcher,
}

#[derive(Debug, Clone, PartialEq)]
enum Matcher {
    Globs([Glob; 2]),
    Like(LikeTables),
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a pattern is a string such as \"shop.*\"")]
enum Stored {
    Globs(String),
    Like(LikeTables),
}

impl TryFrom<Stored> for Pattern {
    type Error = String;

    fn try_from(stored: Stored) -> Result<Self, String> {
        match stored {
            Stored::Globs(text) => text.try_into(),
            Stored::Like(tables) => Ok(tables.into()),
        }
    }
}

impl From<LikeTables> for Pattern {
    fn from(tables: LikeTables) -> Self {
        let LikeTables { database, table, .. } = &tables;
        let (text, parts) = (format!("{database}.{table}"), TableName::new(database.outline(), table.outline()));
        Self { text, parts, matcher: Matcher::Like(tables) }
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let trimmed = text.trim();
        let split = trimmed.strip_prefix('`').map_or_else(|| trimmed.split_once('.'), |quoted| quoted.split_once("`."));
        let Some((database, table)) = split.filter(|(database, table)| !database.is_empty() && !table.is_empty())
        else {
            return Err(format!(
                "{text:?} is not of the form \"database.table\"; for a whole database write \"name.*\""
            ));
        };
        let quoted = table.strip_prefix('`').and_then(|rest| rest.strip_suffix('`'));
        if quoted.is_none() && table.contains(['.', ',', '%', '\\']) || database.ends_with('\\') {
            return Err(format!(
                "{text:?} looks like a list, a regular expression or a LIKE pattern; give each pattern as its own string, \
                 with * as the only wildcard, and put a name with such characters in backticks"
            ));
        }
        let parts = TableName::new(database, quoted.unwrap_or(table));
        Ok(Self { matcher: Matcher::Globs([Glob::new(&parts.database), Glob::new(&parts.table)]), parts, text })
    }
}

impl From<Pattern> for Stored {
    fn from(pattern: Pattern) -> Self {
        match pattern.matcher {
            Matcher::Globs(_) => Self::Globs(pattern.text),
            Matcher::Like(tables) => Self::Like(tables),
        }
    }
}

impl Pattern {
    pub fn matches(&self, name: &TableName) -> bool {
        self.touches(&name.database)
            && match &self.matcher {
                Matcher::Globs([_, table]) => table.matches(&name.table),
                Matcher::Like(tables) => tables.table.matches(&name.table),
            }
    }

    fn touches(&self, database: &str) -> bool {
        match &self.matcher {
            Matcher::Globs([glob, _]) => glob.matches(database),
            Matcher::Like(tables) => tables.database.matches(database),
        }
    }

    pub(crate) fn is_exact(&self) -> bool {
        match &self.matcher {
            Matcher::Globs(_) => !self.text.contains('*'),
            Matcher::Like(tables) => !tables.database.has_wildcard() && !tables.table.has_wildcard(),
        }
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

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
        let order = |pattern: &Pattern| match &pattern.matcher {
            Matcher::Like(tables) if pattern.matches(name) => tables.load_order,
            _ => 0,
        };
        self.include.iter().map(order).max().unwrap_or(0)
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

    #[test]
    fn other_tools_patterns_are_refused() {
        for text in ["shop", "shop.", "shop..*", "shop\\.orders", "shop.a,shop.b", "shop.%"] {
            assert!(Pattern::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
