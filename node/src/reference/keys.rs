//! This module reads a JSON Schema as tables of TOML and their keys.

use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
pub struct Key<'a> {
    pub name: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

/// A key holds one table, a list of tables, or tables under names that the user chooses.
#[derive(Clone, Copy)]
pub enum Nesting {
    One,
    List,
    Named,
}

impl Nesting {
    pub fn header(self, path: &str) -> String {
        match self {
            Self::One => format!("`[{path}]`"),
            Self::List => format!("`[[{path}]]`"),
            Self::Named => format!("`[{path}.NAME]`"),
        }
    }
}

/// This function returns a schema and all its alternatives.
pub fn forms(schema: &Value) -> Vec<&Value> {
    let lists = ["anyOf", "oneOf", "allOf"].map(|keyword| schema[keyword].as_array());
    let alternatives = lists.into_iter().flatten().flatten();
    [schema].into_iter().chain(alternatives.flat_map(forms)).collect()
}

pub fn description(schema: &Value) -> &str {
    schema["description"].as_str().unwrap_or_default()
}

pub fn join(path: &str, name: &str) -> String {
    format!("{path}.{name}").trim_start_matches('.').to_owned()
}

fn type_of(form: &Value) -> Option<&str> {
    form["properties"]["type"]["const"].as_str()
}

/// This function returns the forms of a table that its key `type` chooses from.
pub fn types_of(table: &Value) -> Vec<(&str, &Value)> {
    let forms = forms(table).into_iter();
    forms.filter_map(|form| Some((type_of(form)?, form))).collect()
}

/// This function returns the keys of one form, without the `type` that chooses it.
pub fn keys_of(form: &Value) -> Vec<Key<'_>> {
    let required = form["required"].as_array();
    let properties = form["properties"].as_object().into_iter().flatten();
    properties
        // A form has `true` for a key that the table around it describes.
        .filter(|(name, schema)| schema.is_object() && (*name != "type" || type_of(form).is_none()))
        .map(|(name, schema)| Key {
            name,
            schema,
            is_required: required.is_some_and(|names| names.iter().any(|it| it == name)),
        })
        .collect()
}

/// This function returns the keys that a table takes whatever its `type`.
pub fn untyped_keys(table: &Value) -> Vec<Key<'_>> {
    let untyped = forms(table).into_iter().filter(|form| type_of(form).is_none());
    untyped.flat_map(keys_of).collect()
}

impl<'a> Key<'a> {
    /// This method returns the schema of the key's tables, if they have keys of fixed names.
    pub fn table(&self) -> Option<(Nesting, &'a Value)> {
        let mut candidates = vec![(Nesting::One, self.schema)];
        for form in forms(self.schema) {
            candidates.push((Nesting::List, &form["items"]));
            candidates.push((Nesting::Named, &form["additionalProperties"]));
        }
        let has_keys = |schema| forms(schema).iter().any(|form| form["properties"].is_object());
        candidates.into_iter().find(|(_, schema)| has_keys(schema))
    }

    pub fn default(&self) -> Option<&'a Value> {
        self.schema.get("default")
    }

    /// This method returns the JSON types that the key takes.
    pub fn types(&self) -> Vec<&'a str> {
        let mut types = Vec::new();
        for named in forms(self.schema).into_iter().map(|form| &form["type"]) {
            let names = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
            for name in names.iter().filter_map(Value::as_str) {
                if !types.contains(&name) {
                    types.push(name);
                }
            }
        }
        types
    }

    /// This method returns the values that the key or its items are chosen from. A value's description may be empty.
    pub fn values(&self) -> Vec<(&'a Value, &'a str)> {
        let mut values = Vec::new();
        for form in forms(self.schema.get("items").unwrap_or(self.schema)) {
            values.extend(form.get("const").map(|value| (value, description(form))));
            let listed = form["enum"].as_array().into_iter().flatten();
            values.extend(listed.filter(|value| !value.is_null()).map(|value| (value, "")));
        }
        values
    }
}
