//! The page of settings has a heading for each table that a user types, and states what several share only once.

use serde_json::Value;

use super::keys::{Key, Nesting, description, forms, join, keys_of, types_of, untyped_keys};
use super::markdown::{NOTICE, link, list, table};

/// Each type of these has a main heading.
pub const SECTIONS: [&str; 3] = ["source", "sink", "format"];

/// A table whose path ends so is stated once, under this heading.
const SHARED: [(&str, &str); 7] = [
    ("format.transforms", "Transforms"),
    ("source.shards", "Shards"),
    ("source.topology", "Topology"),
    ("source.copy", "Copying"),
    (".tls", "TLS"),
    (".msk_iam", "MSK IAM"),
    (".registry", "Schema registry"),
];

const HIDING: &str = "Hiding columns";

const INTRODUCTION: &str = "This page lists every key of [the pipeline file](../pipeline-file.md). \
`tailrace schema` prints the same as a JSON Schema, and [the concepts](../concepts.md) explain its terms.
Write durations as `\"10s\"` and sizes as `\"10 MiB\"`. Write a secret as `\"${VARIABLE}\"` or `\"${file:/path}\"`.";

type Row = [String; 4];

struct SharedTable<'a> {
    heading: &'static str,
    /// The table may be typed under each of these.
    headers: Vec<String>,
    path: String,
    schema: &'a Value,
}

/// The page has stated these rows under this heading.
struct Stated {
    heading: String,
    path: String,
    rows: Vec<Row>,
}

#[derive(Default)]
struct Page<'a> {
    text: String,
    shared: Vec<SharedTable<'a>>,
    stated: Vec<Stated>,
}

pub fn page(schema: &Value) -> String {
    let mut page = Page::default();
    page.heading(1, "Settings", &format!("{NOTICE}\n\n{INTRODUCTION}"));
    page.heading(2, "Top-level keys", "Write these before the first section.");
    page.keys("Top-level keys", "", &keys_of(schema));
    let hiding = common_keys(&schema["properties"]["format"]);
    for section in SECTIONS {
        for (name, form) in types_of(&schema["properties"][section]) {
            let (heading, mut keys) = (heading_of(section, name), keys_of(form));
            let mut introduction = format!("This is `[{section}]` with `type = \"{name}\"`.");
            if section == "format" {
                keys.retain(|key| !hiding.contains(key));
                introduction += &format!(" It also takes the keys for {}.", link("hiding columns", HIDING));
            } else if keys.is_empty() {
                introduction += " It has no other keys.";
            }
            page.heading(2, &heading, &introduction);
            page.keys(&heading, section, &keys);
        }
    }
    page.heading(2, HIDING, "These keys go in `[format]`, whatever the format.");
    page.keys(HIDING, "format", &hiding);
    for shared in std::mem::take(&mut page.shared) {
        page.heading(2, shared.heading, &format!("This is {}.", list(&shared.headers, "or")));
        page.table(shared.heading, &shared.path, shared.schema);
    }
    page.text.trim_start().to_owned()
}

/// This function returns the keys that every type of a section has.
fn common_keys(section: &Value) -> Vec<Key<'_>> {
    let each = types_of(section).into_iter().map(|(_, form)| keys_of(form));
    let common = each.reduce(|common, keys| common.into_iter().filter(|key| keys.contains(key)).collect());
    common.unwrap_or_default()
}

fn heading_of(section: &str, type_name: &str) -> String {
    let product = match type_name {
        "mysql" => "MySQL".to_owned(),
        "postgres" => "PostgreSQL".to_owned(),
        "dms" => "DMS".to_owned(),
        other => other[..1].to_uppercase() + &other[1..],
    };
    format!("{product} {section}")
}

impl<'a> Page<'a> {
    fn heading(&mut self, level: usize, heading: &str, introduction: &str) {
        self.text += &format!("\n{} {heading}\n\n{introduction}\n", "#".repeat(level));
    }

    fn table(&mut self, heading: &str, path: &str, schema: &'a Value) {
        let types = types_of(schema);
        if !types.is_empty() {
            let links: Vec<_> = types.iter().map(|(name, _)| link(&format!("`{name}`"), name)).collect();
            self.text += &format!("Its `type` is {}.\n", list(&links, "or"));
        }
        self.keys(heading, path, &untyped_keys(schema));
        for (name, form) in types {
            let heading = format!("`{name}`");
            self.heading(3, &heading, description(form));
            self.keys(&heading, path, &keys_of(form));
        }
    }

    /// This method writes a row for each key, and then a heading for each table that belongs here alone.
    fn keys(&mut self, heading: &str, path: &str, keys: &[Key<'a>]) {
        let (mut rows, mut inner) = (Vec::new(), Vec::new());
        for key in keys {
            let path = join(path, key.name);
            let Some((nesting, schema)) = key.table() else {
                rows.push(row(key, description(key.schema)));
                continue;
            };
            if SECTIONS.contains(&&*path) {
                let types = types_of(schema).into_iter();
                let links = types.map(|(name, _)| link(&format!("`{name}`"), &heading_of(&path, name)));
                let choice = list(&links.collect::<Vec<_>>(), "or");
                rows.push(row(key, &format!("{} See {choice}.", description(key.schema))));
            } else if let Some(heading) = self.share(&path, nesting, schema) {
                let place = link(heading, heading);
                rows.push(row(key, &format!("{} See {place}.", description(key.schema))));
            } else {
                inner.push((nesting, path, key, schema));
            }
        }
        self.rows(heading, path, rows);
        for (nesting, path, key, schema) in inner {
            let heading = nesting.header(&path);
            self.heading(3, &heading, description(key.schema));
            self.table(&heading, &path, schema);
        }
    }

    /// This method sets a shared table aside for the end of the page, and returns its heading.
    fn share(&mut self, path: &str, nesting: Nesting, schema: &'a Value) -> Option<&'static str> {
        let (_, heading) = SHARED.into_iter().find(|(end, _)| path.ends_with(end))?;
        let header = nesting.header(path);
        match self.shared.iter_mut().find(|it| it.heading == heading) {
            Some(shared) => {
                let is_same = untyped_keys(shared.schema) == untyped_keys(schema);
                assert!(is_same, "{path} has other keys than {}", shared.path);
                if !shared.headers.contains(&header) {
                    shared.headers.push(header);
                }
            }
            None => self.shared.push(SharedTable {
                heading,
                headers: vec![header],
                path: path.to_owned(),
                schema,
            }),
        }
        Some(heading)
    }

    /// Rows are not repeated from another type of the same table, nor is a whole table.
    fn rows(&mut self, heading: &str, path: &str, mut rows: Vec<Row>) {
        let mut references = Vec::new();
        for stated in &self.stated {
            if stated.path == path || stated.rows == rows {
                let repeated = rows.extract_if(.., |row| stated.rows.contains(row));
                let names: Vec<_> = repeated.map(|[name, ..]| name).collect();
                if !names.is_empty() {
                    let place = link(&stated.heading, &stated.heading);
                    references.push(format!("For {}, see {place}.", list(&names, "and")));
                }
            }
        }
        if !references.is_empty() {
            self.text += &format!("{}\n", references.join("\n"));
        }
        self.text += &table(["key", "value", "default", "meaning"], &rows);
        self.stated.push(Stated {
            heading: heading.to_owned(),
            path: path.to_owned(),
            rows,
        });
    }
}

fn row(key: &Key, meaning: &str) -> Row {
    let default = match key.default() {
        _ if key.is_required => "required".to_owned(),
        Some(default) if *default != Value::Array(Vec::new()) => format!("`{default}`"),
        _ => String::new(),
    };
    let mut meaning = meaning.to_owned();
    for (value, description) in key.values().into_iter().filter(|(_, it)| !it.is_empty()) {
        meaning += &format!("<br>`{value}`: {description}");
    }
    [format!("`{}`", key.name), kind_of_value(key), default, meaning]
}

fn kind_of_value(key: &Key) -> String {
    let mut types = key.types();
    types.retain(|name| *name != "null");
    let values: Vec<_> = key.values().iter().map(|(value, _)| format!("`{value}`")).collect();
    if !values.is_empty() {
        let prefix = if types == ["array"] { "list of " } else { "" };
        return format!("{prefix}{}", values.join(", "));
    }
    if forms(key.schema).iter().any(|form| form["writeOnly"] == true) {
        return "secret".into();
    }
    // Such a setting is read as text, however it was typed.
    if types == ["string", "number", "boolean"] {
        return "text".into();
    }
    let names = types.into_iter().map(|name| match name {
        "string" => "text",
        "integer" => "number",
        "array" => "list",
        "object" => "table",
        other => other,
    });
    names.collect::<Vec<_>>().join(" or ")
}
