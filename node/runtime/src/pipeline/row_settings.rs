//! The settings that decide what a sink's rows look like. Rows that were written under others must be repaired.
//!
//! A key of `[format]` counts as changing values unless it is listed here, so a new one is safe by default.
//!
//! A rule that names its table counts only for that table's scope. Scopes are few, so that checkpoints stay small, and
//! two tables may share one.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};
use tailrace_change::{Cause, Result, TableName};
use tailrace_connector::SettingChecksums;
use tailrace_settings::Secret;

use super::Document;

/// The names are in lower case and have no `_`, since DMS's spelling is allowed too.
const OF_KEYS: [&str; 7] =
    ["shardkeyfield", "keyschemas", "unmaskedkeys", "partitionincludeschematable", "topicprefix", "topic", "routes"];
/// These add records or metadata, and leave the rows as they are.
const HARMLESS: [&str; 13] = [
    "optionalcolumns",
    "heartbeatinterval",
    "transactions",
    "schemachanges",
    "tombstones",
    "connector",
    "messageformat",
    "beforeimage",
    "includetransactiondetails",
    "includepartitionvalue",
    "includetablealteroperations",
    "includecontroldetails",
    "uselargeintegervalue",
];

const EVERY_TABLE: &str = "*";
const NAMED_SCOPES: u32 = 256;

type Group = BTreeMap<String, Value>;
pub type Checksums = BTreeMap<String, SettingChecksums>;

#[derive(Default)]
struct Groups {
    rows: Group,
    keys: Group,
    values: Group,
}

/// They are kept by scope.
#[derive(Default)]
pub struct RowSettings(BTreeMap<String, Groups>);

impl RowSettings {
    pub fn of(document: &Document) -> Result<Self, String> {
        let file = json!(document.whole::<toml::Table>()?);
        let mut settings = Self::default();
        for (key, value) in file["format"].as_object().into_iter().flatten() {
            settings.add_format_key(key.to_lowercase().replace('_', ""), value);
        }
        let mappings = file["table_mappings"]["json"].as_str().unwrap_or_default().trim_start_matches('\u{feff}');
        let mappings: Value = serde_json::from_str(mappings).unwrap_or_default();
        for rule in items(&mappings["rules"]) {
            settings.add_mapping_rule(rule);
        }
        let general = settings.scope(None);
        for key in ["table", "routes"] {
            general.rows.extend(file["sink"].get(key).map(|value| (format!("sink.{key}"), value.clone())));
        }
        for table in items(&file["sink"]["tables"]) {
            general.keys.extend(table.get("key").map(|key| (format!("sink.tables.{}", table["name"]), key.clone())));
        }
        Ok(settings)
    }

    fn scope(&mut self, scope: Option<String>) -> &mut Groups {
        self.0.entry(scope.unwrap_or_else(|| EVERY_TABLE.to_owned())).or_default()
    }

    fn add_format_key(&mut self, key: String, value: &Value) {
        match &*key {
            "skip" => {
                // A truncate that is not sent is repaired.
                let skipped = items(value).filter(|operation| *operation != "truncate");
                self.scope(None).rows.extend(skipped.map(|operation| (format!("skip.{operation}"), Value::Null)));
            }
            "excludecolumns" => {
                for pattern in items(value) {
                    self.scope(scope_of_pattern(pattern, 3)).values.insert(format!("{key}.{pattern}"), Value::Null);
                }
            }
            "mask" | "truncate" | "hash" => {
                for (pattern, rule) in items(value).flat_map(|rule| split_rule(rule, "columns")) {
                    push(&mut self.scope(scope_of_pattern(pattern, 3)).values, &key, rule);
                }
            }
            "keys" => {
                for (pattern, rule) in items(value).flat_map(|rule| split_rule(rule, "tables")) {
                    push(&mut self.scope(scope_of_pattern(pattern, 2)).keys, &key, rule);
                }
            }
            name if OF_KEYS.contains(&name) => push(&mut self.scope(None).keys, name, value.clone()),
            name if HARMLESS.contains(&name) => {}
            name => push(&mut self.scope(None).values, name, value.clone()),
        }
    }

    fn add_mapping_rule(&mut self, rule: &Value) {
        let mut meaning = rule.as_object().cloned().unwrap_or_default();
        meaning.retain(|key, _| !["rule-id", "rule-name", "load-order"].contains(&key.as_str()));
        let table = rule["object-locator"]["table-name"].as_str().filter(|table| is_plain(table));
        // In DMS's patterns `_` stands for any one character.
        let scope = table.map(|table| if table.contains('_') { scope_by_length(table) } else { scope_by_name(table) });
        let groups = self.scope(scope);
        let group = match rule["rule-type"].as_str() {
            // The source follows the choice of tables by itself.
            Some("selection") if items(&rule["filters"]).next().is_none() => return,
            Some("table-settings") => return,
            Some("selection") => &mut groups.rows,
            _ => &mut groups.values,
        };
        push(group, "table_mappings", meaning.into());
    }

    /// It reads the salts, which may change behind a reference.
    pub fn checksums(&self) -> Result<Checksums> {
        let of = |group: &Group| {
            canonical(&json!(group)).map(|canonical| (!group.is_empty()).then(|| checksum(&canonical.to_string())))
        };
        let mut all = Checksums::new();
        for (scope, Groups { rows, keys, values }) in &self.0 {
            all.insert(scope.clone(), SettingChecksums { rows: of(rows)?, keys: of(keys)?, values: of(values)? });
        }
        all.retain(|_, checksums| *checksums != SettingChecksums::default());
        Ok(all)
    }
}

/// What an edit has changed, each with its scope.
pub struct Edits(Vec<(String, Cause)>);

impl Edits {
    pub fn between(before: &Checksums, now: &Checksums) -> Self {
        let mut edits = Vec::new();
        for scope in before.keys().chain(now.keys()).collect::<BTreeSet<_>>() {
            let [before, now] = [before, now].map(|all| all.get(scope).copied().unwrap_or_default());
            let causes = [
                (before.rows != now.rows, Cause::Replaced),
                (before.keys != now.keys, Cause::NewKeys),
                (before.values != now.values, Cause::NewValues),
            ];
            edits.extend(causes.into_iter().filter(|(differs, _)| *differs).map(|(_, cause)| (scope.clone(), cause)));
        }
        Self(edits)
    }

    pub fn add_for_every_table(&mut self, cause: Cause) {
        self.0.push((EVERY_TABLE.to_owned(), cause));
    }

    pub fn ignore(&mut self, ignored: Cause) {
        self.0.retain(|(_, cause)| *cause != ignored);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, wanted: Cause) -> bool {
        self.0.iter().any(|(_, cause)| *cause == wanted)
    }

    /// A rule follows its table through a rename, so one that names no present table may concern any.
    pub fn repairs<'a>(&self, tables: &'a [TableName]) -> Vec<(&'a TableName, Cause)> {
        let scopes: Vec<_> = tables.iter().map(|it| [scope_by_name(&it.table), scope_by_length(&it.table)]).collect();
        let mut repairs = Vec::new();
        for (scope, cause) in &self.0 {
            let is_for_all = !scopes.iter().any(|own| own.contains(scope));
            let concerned = tables.iter().zip(&scopes).filter(|(_, own)| is_for_all || own.contains(scope));
            repairs.extend(concerned.map(|(table, _)| (table, *cause)));
        }
        repairs
    }
}

fn is_plain(name: &str) -> bool {
    name.bytes().all(|letter| letter.is_ascii_alphanumeric() || letter == b'_')
}

fn scope_by_name(table: &str) -> String {
    format!("n{}", checksum(&table.to_lowercase()) % NAMED_SCOPES)
}

fn scope_by_length(table: &str) -> String {
    format!("l{}", table.chars().count())
}

/// The scope of a pattern with so many parts, if its second is one table's name.
fn scope_of_pattern(pattern: &Value, count: usize) -> Option<String> {
    let parts: Vec<_> = pattern.as_str()?.split('.').collect();
    (parts.len() == count && is_plain(parts[1])).then(|| scope_by_name(parts[1]))
}

/// Gives the rule once for each of the patterns under `list`, with only that one.
fn split_rule<'a>(rule: &'a Value, list: &'a str) -> impl Iterator<Item = (&'a Value, Value)> {
    items(&rule[list]).map(move |pattern| {
        let mut single = rule.clone();
        single[list] = pattern.clone();
        (pattern, single)
    })
}

fn push(group: &mut Group, key: &str, value: Value) {
    if let Value::Array(list) = group.entry(key.to_owned()).or_insert_with(|| json!([])) {
        list.push(value);
    }
}

pub fn checksum(text: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(text.as_bytes()) as u32
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Sorts the keys, and puts each salt in place of its reference.
fn canonical(value: &Value) -> Result<Value> {
    let entry = |(key, value): (&String, &Value)| -> Result<(String, Value)> {
        let text = || value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let value =
            if key == "salt" { Secret::new(text()).reveal("format.hash.salt")?.into() } else { canonical(value)? };
        Ok((key.clone(), value))
    };
    Ok(match value {
        Value::Object(entries) => Map::from_iter(entries.iter().map(entry).collect::<Result<Group>>()?).into(),
        Value::Array(list) => list.iter().map(canonical).collect::<Result<Value>>()?,
        other => other.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The repairs of the tables `a` and `b_c`.
    fn repairs(before: &str, after: &str) -> String {
        let [before, after] =
            [before, after].map(|text| RowSettings::of(&Document(text)).unwrap().checksums().unwrap());
        let tables = ["a", "b_c"].map(|table| TableName::new("d", table));
        let repairs = Edits::between(&before, &after).repairs(&tables);
        repairs.iter().map(|(table, cause)| format!("{} {cause:?}", table.table)).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn an_edit_counts_by_what_it_changes_and_for_the_tables_that_it_names() {
        assert_eq!(repairs("", "[format]\nskip = []\ntransactions = true\nIncludeControlDetails = true"), "");
        assert_eq!(repairs("[format]\nskip = ['delete']", ""), "a Replaced, b_c Replaced");
        assert_eq!(repairs("", "[format]\ntopic_prefix = 'x'"), "a NewKeys, b_c NewKeys");
        assert_eq!(repairs("", "[format]\nexclude_columns = ['d.A.x']"), "a NewValues");
        for any in ["d.*.x", "d.renamed.x"] {
            assert_eq!(repairs(&format!("[format]\nexclude_columns = ['{any}']"), ""), "a NewValues, b_c NewValues");
        }

        let hash = |entries: &str| format!("[format]\nhash = [{{ columns = ['d.b_c.x'], {entries} }}]");
        let kept = Secret::new("a").keep();
        assert_eq!(repairs(&hash("salt = 'a', length = 9"), &hash(&format!("length = 9, salt = '{kept}'"))), "");
        assert_eq!(repairs(&hash("salt = 'a'"), &hash("salt = 'b'")), "b_c NewValues");

        let selection = |filters: &str| {
            let rule =
                format!(r#""rule-type": "selection", "object-locator": {{"table-name": "__c"}}, "filters": {filters}"#);
            format!(r#"table_mappings.json = '{{"rules": [{{{rule}}}]}}'"#)
        };
        assert_eq!(repairs("", &selection("[]")), "");
        assert_eq!(repairs(&selection("[]"), &selection("[1]")), "b_c Replaced");
    }
}
