//! The comments of fields and of enum variants are written for users, and become the schema's descriptions. The
//! comments of types are for developers, and are left out.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

/// This function returns the JSON Schema of the settings that a type reads. It has no references, unless the type is
/// recursive.
pub fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let for_developers = comments_of_types::<T>();
    let for_users = RecursiveTransform(move |schema: &mut Schema| {
        schema.remove("title");
        if let Some(comment) = schema.remove("description")
            && !for_developers.contains(&comment)
            && let Some(text) = comment.as_str()
        {
            schema.insert("description".into(), text.replace('\n', " ").into());
        }
        if schema.get("default").is_some_and(means_unset) {
            schema.remove("default");
        }
    });
    let generator = settings.with_transform(for_users).into_generator();
    generator.into_root_schema_for::<T>().to_value()
}

/// Once types are inlined, a type's comment looks like that of a field. So these come from a schema with references.
fn comments_of_types<T: JsonSchema>() -> Vec<Value> {
    let mut generator = SchemaSettings::draft07().into_generator();
    let root = T::json_schema(&mut generator).to_value();
    let types = generator.definitions().values().chain([&root]);
    types.filter_map(|schema| schema.get("description").cloned()).collect()
}

/// TOML has no null, and a table's keys have their own defaults.
fn means_unset(default: &Value) -> bool {
    default.is_null() || default.is_object() || default == ""
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;
    use crate::Template;

    /// This comment is for developers.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default)]
    struct Settings {
        /// This comment has
        /// two lines.
        retries: u8,
        user: Template,
        inner: Option<Inner>,
    }

    /// So is this one.
    #[derive(Deserialize, JsonSchema)]
    struct Inner {}

    #[test]
    fn a_schema_has_the_comments_and_defaults_of_fields_and_no_comment_of_a_type() {
        let schema = schema_of::<Settings>();
        let retries = &schema["properties"]["retries"];
        assert_eq!(retries["description"], "This comment has two lines.");
        assert_eq!(retries["default"], json!(0));
        let text = schema.to_string();
        assert_eq!(text.matches("description").count(), 1, "{text}");
        assert_eq!(text.matches("default").count(), 1, "{text}");
    }
}
