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
    // The types' names and comments are for developers, and their defaults are not all in the form that is typed.
    let for_users = RecursiveTransform(|schema: &mut Schema| {
        for key in ["title", "description", "default"] {
            schema.remove(key);
        }
    });
    let generator = settings.with_transform(for_users).into_generator();
    generator.into_root_schema_for::<T>().to_value()
}
