//! A pipeline file as TOML: reading its parts with helpful errors, and its canonical forms.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tailrace_change::Secret;
use toml::{Table, Value};

pub struct Document<'a>(pub &'a str);

/// Where `type` is missing, the commonest type's reader says so, or finds it misspelt.
#[derive(Deserialize)]
pub struct Typed<T> {
    #[serde(rename = "type")]
    pub kind: Option<T>,
}

#[derive(Deserialize)]
struct SourcePart<T> {
    source: T,
}

#[derive(Deserialize)]
struct SinkPart<T> {
    sink: T,
}

impl Document<'_> {
    pub fn whole<T: DeserializeOwned>(&self) -> Result<T, String> {
        toml::from_str(self.0).map_err(|error| self.explain(&error))
    }

    pub fn source<T: DeserializeOwned>(&self) -> Result<T, String> {
        self.whole().map(|SourcePart { source }| source)
    }

    pub fn sink<T: DeserializeOwned>(&self) -> Result<T, String> {
        self.whole().map(|SinkPart { sink }| sink)
    }

    /// The parser's own text quotes the line, which may hold a password.
    fn explain(&self, error: &toml::de::Error) -> String {
        let message = error.message().trim();
        let unknown = [("unknown field", "key"), ("unknown variant", "value")]
            .into_iter()
            .find(|(start, _)| message.starts_with(start));
        let mut quoted = message.split('`').skip(1).step_by(2);
        let message = match unknown.zip(quoted.next()) {
            Some(((_, kind), wrong)) => {
                let known: Vec<&str> = quoted.collect();
                let likeness = |name: &str| strsim::jaro_winkler(&wrong.to_lowercase(), name);
                match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
                    Some(nearest) if likeness(nearest) > 0.8 => {
                        format!("unknown {kind} `{wrong}`; did you mean `{nearest}`?")
                    }
                    Some(nearest) => {
                        format!("unknown {kind} `{wrong}`; the nearest is `{nearest}`, of: {}", known.join(", "))
                    }
                    None => format!("unknown {kind} `{wrong}`"),
                }
            }
            None => message.replace("missing field", "missing key"),
        };
        match error.span().and_then(|span| self.0.get(..span.start)) {
            Some(before) => format!("line {}: {message}", before.matches('\n').count() + 1),
            None => message,
        }
    }

    /// Changes exactly when a running task would have to be built anew.
    pub fn fingerprint(&self) -> Result<String, String> {
        let mut table: Table = self.whole()?;
        table.remove("limits");
        if let Some(Value::Table(source)) = table.get_mut("source") {
            source.retain(|key, _| key != "shards" && key != "topology");
        }
        sort(&mut table);
        Ok(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(table.to_string().as_bytes())))
    }

    /// The text that may be shown, and the settings whose secrets are written out in the file.
    pub fn shown(&self) -> Result<(String, Vec<String>), String> {
        let mut exposed = Vec::new();
        let mut table = self.replace_secrets(|setting, _| {
            exposed.push(setting);
            "(hidden)".into()
        })?;
        sort(&mut table);
        Ok((table.to_string(), exposed))
    }

    /// The same pipeline, with written-out secrets left in this process's memory.
    pub fn without_secrets(&self) -> Result<String, String> {
        self.replace_secrets(|_, secret| secret.keep()).map(|table| table.to_string())
    }

    fn replace_secrets(&self, mut replace: impl FnMut(String, Secret) -> String) -> Result<Table, String> {
        let mut table: Table = self.whole()?;
        let mut visit = |setting: String, value: &mut Value| {
            let secret = Secret::new(value.as_str().map_or_else(|| value.to_string(), str::to_owned));
            if !secret.is_reference() {
                *value = replace(setting, secret).into();
            }
        };
        let source = table.get_mut("source").and_then(Value::as_table_mut).into_iter().flatten();
        for (key, value) in source.filter(|(key, _)| tailrace_kafka::is_credential(key)) {
            visit(format!("source.{key}"), value);
        }
        for (section, part) in [("source", "tls"), ("source", "client"), ("sink", "client"), ("sink", "catalog")] {
            let settings = table.get_mut(section).and_then(|section| section.get_mut(part)?.as_table_mut());
            let is_secret = |key: &str| key == "token" || tailrace_kafka::is_credential(key);
            for (key, value) in settings.into_iter().flatten().filter(|(key, _)| is_secret(key)) {
                visit(format!("{section}.{part}.\"{key}\""), value);
            }
        }
        if let Some(format) = table.get_mut("format") {
            for_each_salt(format, &mut |salt| visit("a salt in [format]".into(), salt));
        }
        Ok(table)
    }
}

fn sort(table: &mut Table) {
    let mut entries: Vec<_> = std::mem::take(table).into_iter().collect();
    // A section reads best with its type first, and the file in the order of the flow.
    entries.sort_by_cached_key(|(key, _)| (!["name", "type", "source"].contains(&key.as_str()), key.clone()));
    entries.iter_mut().filter_map(|(_, value)| value.as_table_mut()).for_each(sort);
    table.extend(entries);
}

fn for_each_salt(value: &mut Value, visit: &mut dyn FnMut(&mut Value)) {
    match value {
        Value::Table(table) => {
            table
                .iter_mut()
                .for_each(|(key, value)| if key == "salt" { visit(value) } else { for_each_salt(value, visit) });
        }
        Value::Array(items) => items.iter_mut().for_each(|item| for_each_salt(item, visit)),
        _ => {}
    }
}
