//! gh-ost and pt-online-schema-change build a table's new version in working tables. They hold another table's rows, so
//! the rules that hide that table's columns apply to them too.

use tailrace_change::TableName;

const SUFFIXES: [&str; 6] = ["_gho", "_ghc", "_ghk", "_new", "_old", "_del"];
const TIME_DIGITS: usize = 14;

/// This function returns the table itself, and then each that its name may have been made from.
pub fn with_originals(table: &TableName) -> Vec<TableName> {
    let mut tables = vec![table.clone()];
    let Some(stem) = SUFFIXES.iter().find_map(|suffix| table.table.strip_suffix(suffix)) else {
        return tables;
    };
    let is_tag = |tag: &str| tag == "rev" || tag.len() == TIME_DIGITS && tag.bytes().all(|byte| byte.is_ascii_digit());
    let untagged = stem
        .rsplit_once('_')
        .filter(|(_, tag)| is_tag(tag))
        .map(|(name, _)| name);
    for stem in [Some(stem), untagged].into_iter().flatten() {
        let names = std::iter::successors(stem.strip_prefix('_'), |name| name.strip_prefix('_'));
        tables.extend(
            names
                .filter(|name| !name.is_empty())
                .map(|name| TableName::new(&table.database, name)),
        );
    }
    tables
}
