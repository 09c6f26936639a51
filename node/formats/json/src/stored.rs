//! Records as a sink gives them back.

use serde_json::Value;
use tailrace_change::TableName;

/// Names the shard in records that have no `source`.
pub const SOURCE_HEADER: &str = "__tailrace.source";

#[derive(Debug, Clone, Copy, Default)]
pub struct Stored<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The value of the header [`SOURCE_HEADER`].
    pub source: Option<&'a [u8]>,
}

impl Stored<'_> {
    /// The table that a record of any format names. It is too slow for more than a sample of a topic.
    pub fn table(&self) -> Option<TableName> {
        let value: Value = serde_json::from_slice(self.source.or(self.value)?).ok()?;
        let envelope = value.get("schema").and(value.get("payload")).unwrap_or(&value);
        let source = if self.source.is_some() { &value } else { &envelope["source"] };
        let named = |block: &Value, database: &str, table: &str| {
            Some(TableName::new(block[database].as_str()?, block[table].as_str()?))
        };
        named(source, "db", "table").or_else(|| named(&value["metadata"], "schema-name", "table-name"))
    }
}

// From Records, to become a function of this crate:
/// The fields that tell which change a record is of, for the pointer that stands in for it.
pub fn origin_of(&self, record: &Record) -> Map<String, Value> {
    let value: Value = self.part(&record.value).and_then(|it| serde_json::from_slice(it).ok()).unwrap_or_default();
    let envelope = value.get("schema").and(value.get("payload")).unwrap_or(&value);
    let is_envelope = envelope.get("before").is_some() && envelope["source"].is_object();
    let names: &[&str] = if value["metadata"]["record-type"].is_string() { &["metadata"] } else { &["op", "source"] };
    let part = |name: &str| if is_envelope || name == "metadata" { envelope[name].clone() } else { Value::Null };
    let is_position = |name: &str| name.ends_with("source_shard") || name.ends_with("source_sequence");
    let flattened = envelope.as_object().into_iter().flatten().filter(|(name, _)| is_position(name));
    let flattened = flattened.map(|(name, value)| (name.clone(), value.clone()));
    names.iter().map(|name| (name.to_string(), part(name))).chain(flattened).collect()
}
