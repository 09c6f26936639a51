//! This module finds the secrets of a file by walking it together with its JSON Schema, in which a
//! [`Secret`](crate::Secret) is marked.

use regex::Regex;
use serde_json::Value as Schema;
use toml::Value;

use crate::Template;

/// This function replaces each secret that is written out. `replace` gets the setting's name, which starts with `path`,
/// and its text.
pub fn replace_secrets(
    path: &str,
    value: &mut Value,
    schema: &Schema,
    replace: &mut dyn FnMut(&str, Template) -> String,
) {
    walk(path, value, vec![schema], replace);
}

/// A value counts as a secret if any of the schemas that may describe it says so.
fn walk(path: &str, value: &mut Value, schemas: Vec<&Schema>, replace: &mut dyn FnMut(&str, Template) -> String) {
    let schemas = with_alternatives(schemas);
    if schemas.iter().any(|schema| schema["writeOnly"] == true) {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let template = Template::new(text);
        if !template.is_reference() {
            *value = replace(path, template).into();
        }
        return;
    }
    match value {
        Value::Table(table) => {
            for (key, value) in table {
                let of_key = schemas.iter().flat_map(|schema| schemas_of_key(schema, key));
                walk(&join(path, key), value, of_key.collect(), replace);
            }
        }
        Value::Array(items) => {
            for item in items {
                let of_item = schemas.iter().filter_map(|schema| schema.get("items"));
                walk(path, item, of_item.collect(), replace);
            }
        }
        _ => {}
    }
}

fn with_alternatives(mut pending: Vec<&Schema>) -> Vec<&Schema> {
    let mut all = Vec::new();
    while let Some(schema) = pending.pop() {
        for keyword in ["anyOf", "oneOf", "allOf"] {
            pending.extend(schema[keyword].as_array().into_iter().flatten());
        }
        all.push(schema);
    }
    all
}

fn schemas_of_key<'a>(schema: &'a Schema, key: &str) -> Vec<&'a Schema> {
    let mut found = Vec::from_iter(schema["properties"].get(key));
    for (pattern, of_pattern) in schema["patternProperties"].as_object().into_iter().flatten() {
        // A pattern that cannot be read hides too much, and not too little.
        if Regex::new(pattern).map_or(true, |pattern| pattern.is_match(key)) {
            found.push(of_pattern);
        }
    }
    if found.is_empty() {
        found.extend(schema.get("additionalProperties"));
    }
    found
}

fn join(path: &str, key: &str) -> String {
    if key.contains('.') {
        format!("{path}.\"{key}\"")
    } else {
        format!("{path}.{key}")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use schemars::JsonSchema;

    use super::*;
    use crate::{Secret, schema_of};

    #[derive(JsonSchema)]
    #[expect(dead_code, reason = "Only the schema is used.")]
    struct Settings {
        password: Template,
        pin: Secret,
        by_reference: Secret,
        backups: Vec<Backup>,
        headers: BTreeMap<String, Secret>,
    }

    #[derive(JsonSchema)]
    #[expect(dead_code, reason = "Only the schema is used.")]
    struct Backup {
        key: Option<Secret>,
    }

    #[test]
    fn a_secret_is_found_by_its_type_and_not_by_its_name_or_place() {
        let mut file = Value::Table(toml::toml! {
            password = "shown"
            pin = 1234
            by_reference = "${KEY}"
            backups = [{ key = "k" }]
            headers = { "x.auth" = "t" }
        });
        let mut found = Vec::new();
        replace_secrets("sink", &mut file, &schema_of::<Settings>(), &mut |setting, secret| {
            found.push(format!("{setting} = {}", secret.reveal(setting).unwrap()));
            "(hidden)".into()
        });
        assert_eq!(
            found,
            ["sink.pin = 1234", "sink.backups.key = k", "sink.headers.\"x.auth\" = t"]
        );
        assert_eq!(file["backups"][0]["key"].as_str(), Some("(hidden)"));
        assert_eq!(file["password"].as_str(), Some("shown"));
    }
}
