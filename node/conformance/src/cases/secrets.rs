//! Sources and sinks are held to the same rules for their secrets.

use serde_json::Value;
use tailrace_connector::Registry;
use tailrace_runtime::{shown, without_secrets};
use tailrace_settings::Document;

pub const SECRET: &str = "hush-3b91c4";

/// `file` holds [`SECRET`] in each secret setting. Only settings that have none may come without such a file.
pub fn assert_hidden(registry: &Registry, schema: &Value, file: Option<&str>) {
    assert_passwords_are_secrets(schema);
    let Some(file) = file else {
        return assert!(
            !has_secret(schema),
            "the settings hold a secret, so the fixture needs `section_with_secret`"
        );
    };
    assert!(
        file.contains(SECRET),
        "the fixture's section lacks the secret that it was given"
    );
    let (for_readers, _) = shown(registry, &Document(file)).expect("the file can be shown");
    let for_disk = without_secrets(registry, &Document(file)).expect("the file can be kept");
    for text in [for_readers, for_disk] {
        assert!(
            !text.contains(SECRET),
            "a secret is shown; give its setting the type `Secret`:\n{text}"
        );
    }
}

/// A fixture would not notice a password that it has forgotten too, so the names of the settings are checked.
fn assert_passwords_are_secrets(schema: &Value) {
    for (name, setting) in schema["properties"].as_object().into_iter().flatten() {
        let sounds_secret = ["password", "secret", "token"]
            .iter()
            .any(|ending| name.ends_with(ending));
        assert!(
            !sounds_secret || has_secret(setting),
            "the setting `{name}` must have the type `Secret`"
        );
        assert_passwords_are_secrets(setting);
    }
}

fn has_secret(schema: &Value) -> bool {
    match schema {
        Value::Object(members) => schema["writeOnly"] == true || members.values().any(has_secret),
        Value::Array(items) => items.iter().any(has_secret),
        _ => false,
    }
}
