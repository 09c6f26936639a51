//! Settings may refer to the environment and to files, so that a cluster need not store their values.

use std::fmt;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use tailrace_change::{Error, ErrorKind, Result};

static KEPT: Mutex<Vec<Template>> = Mutex::new(Vec::new());

/// A template's text may refer to `${NAME}` in the environment or to `${file:/path}`, which are read at each use.
/// Readers of the pipeline see the text. Use a [`Secret`](crate::Secret) for what they must not see.
#[derive(Clone, Default, PartialEq, Eq, Hash, JsonSchema)]
#[schemars(with = "crate::SettingValue")]
pub struct Template(String);

impl Template {
    pub fn new(template: impl Into<String>) -> Self {
        Self(template.into())
    }

    /// This function returns the template that stands for exactly this text.
    pub fn escape(text: &str) -> String {
        text.replace("${", "$${")
    }

    /// This method keeps the template in this process's memory, and returns a reference to it that is safe to store.
    pub fn keep(self) -> String {
        let mut kept = KEPT.lock();
        kept.push(self);
        format!("${{memory:{}}}", kept.len() - 1)
    }

    /// This method says whether showing the template gives nothing away.
    pub fn is_reference(&self) -> bool {
        let name = self.0.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
        self.0.is_empty() || name.is_some_and(|name| !name.contains('}'))
    }

    /// This method replaces the references by their values. Errors name the `setting`.
    pub fn reveal(&self, setting: &str) -> Result<String> {
        let mut revealed = String::new();
        let mut rest = self.0.as_str();
        while let Some((before, after)) = rest.split_once("${") {
            revealed.push_str(before);
            if before.ends_with('$') {
                revealed.push('{');
                rest = after;
                continue;
            }
            let Some((name, after)) = after.split_once('}') else {
                let cause = format!("{setting} has a `${{` with no `}}`");
                return Err(Error::new(
                    ErrorKind::Config,
                    cause,
                    "Close it, or write `$${` for a literal `${`.",
                ));
            };
            revealed.push_str(&look_up(name).map_err(|error| error.context(setting))?);
            rest = after;
        }
        Ok(revealed + rest)
    }
}

fn look_up(name: &str) -> Result<String> {
    if let Some(index) = name.strip_prefix("memory:") {
        return read_kept(index);
    }
    if let Some(path) = name.strip_prefix("file:") {
        return read_file(path);
    }
    std::env::var(name).map_err(|_| {
        let cause = format!("the environment variable {name} is not set");
        Error::new(
            ErrorKind::Config,
            cause,
            format!("Set {name} in the environment of every node."),
        )
    })
}

fn read_kept(index: &str) -> Result<String> {
    let kept = index
        .parse()
        .ok()
        .and_then(|index: usize| KEPT.lock().get(index).cloned());
    match kept {
        Some(template) if !template.0.contains("${memory:") => template.reveal("its text"),
        _ => Err(Error::new(
            ErrorKind::Config,
            "it was known only to `tailrace run`",
            "Apply the pipeline file again.",
        )),
    }
}

fn read_file(path: &str) -> Result<String> {
    let text = crate::read_text(path.as_ref(), 1).map_err(|error| {
        Error::new(
            ErrorKind::Blocked,
            format!("cannot read {path}: {error}"),
            "Put the file on every node, readable.",
        )
    })?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

/// A client's settings mix secrets with other text, so no template is printed.
impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Template")
    }
}

/// Numbers and booleans are taken as their text: that is how people type them, and a type error would quote the value.
impl<'de> Deserialize<'de> for Template {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self(text)),
            Value::Bool(flag) => Ok(Self(flag.to_string())),
            Value::Number(number) if !number.is_f64() => Ok(Self(number.to_string())),
            _ => Err(serde::de::Error::custom(
                "expected text in quotes; a key with dots needs quotes too",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_replaced_and_escaped_text_is_not() {
        assert_eq!(
            Template::new("a-${CARGO_PKG_NAME}-b").reveal("x").unwrap(),
            "a-tailrace-settings-b"
        );
        for text in ["p$ss", "${HOME}", "$${x}$", "a${"] {
            assert_eq!(Template::new(Template::escape(text)).reveal("x").unwrap(), text);
        }
    }

    #[test]
    fn a_missing_variable_is_named_with_its_setting() {
        let error = Template::new("${TAILRACE_UNSET}")
            .reveal("source.password")
            .unwrap_err();
        assert_eq!(
            error.cause,
            "source.password: the environment variable TAILRACE_UNSET is not set"
        );
    }

    #[test]
    fn only_a_lone_reference_may_be_shown() {
        assert!(Template::new("${A}").is_reference());
        for template in ["hunter2", "${A}x", "${A}x}", "$${A}", "${"] {
            assert!(!Template::new(template).is_reference(), "{template}");
        }
    }
}
