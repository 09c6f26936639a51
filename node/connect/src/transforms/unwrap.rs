//! This transform flattens an envelope as `[format.flatten]` does, for a chain in which another must see it first.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{ConnectRecord, Data, Header, Schema};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Unwrap {
    /// A delete becomes a tombstone, is dropped, or is rewritten as the old row with the field `__deleted`.
    deletes: Deletes,
    /// These fields of the envelope are added, such as `"op"`, `"source.ts_ms"` or `"table:new_name"`.
    fields: Vec<String>,
    /// Added fields start with this.
    field_prefix: String,
    /// These fields of the envelope become headers.
    headers: Vec<String>,
    /// Added headers start with this.
    header_prefix: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Deletes {
    #[default]
    Tombstone,
    Drop,
    Rewrite,
    RewriteWithTombstone,
}

impl Deletes {
    pub fn rewrites(self) -> bool {
        matches!(self, Self::Rewrite | Self::RewriteWithTombstone)
    }
}

impl Default for Unwrap {
    fn default() -> Self {
        Self {
            deletes: Deletes::default(),
            fields: Vec::new(),
            field_prefix: "__".into(),
            headers: Vec::new(),
            header_prefix: "__".into(),
        }
    }
}

/// This function returns the name and the value of an entry such as `op`, `source.table` or `ts_ms:read_at`.
fn added(envelope: &Data, entry: &str, prefix: &str) -> Result<(String, Data), String> {
    let (path, name) = entry.split_once(':').unwrap_or((entry, entry));
    let within = |block: &str, field: &str| envelope.get(block)?.get(field);
    let found = match path.split_once('.') {
        Some((block, field)) => within(block, field),
        None => envelope
            .get(path)
            .or_else(|| within("transaction", path))
            .or_else(|| within("source", path)),
    };
    let mut data = found.ok_or_else(|| format!("the envelope has no field {path}"))?;
    let schema = Arc::make_mut(&mut data.schema);
    (schema.optional, schema.default) = (true, None);
    Ok((format!("{prefix}{}", name.replace('.', "_")), data))
}

impl Unwrap {
    pub fn drops_deletes(&self) -> bool {
        self.deletes == Deletes::Drop
    }

    pub fn apply(&self, record: &mut ConnectRecord) -> Result<bool, String> {
        if record.value.is_none() {
            return Ok(self.deletes == Deletes::RewriteWithTombstone);
        }
        let Some(envelope) = record.value.take_if(|value| value.is_envelope()) else {
            return Ok(true);
        };
        let is_delete = envelope.value["op"] == "d";
        if envelope.value["op"] == "t" || is_delete && self.drops_deletes() {
            return Ok(false);
        }
        for entry in &self.headers {
            let (name, data) = added(&envelope, entry, &self.header_prefix)?;
            record.headers.push((name.into(), Header::Added(data)));
        }
        let rewrites = self.deletes.rewrites();
        if is_delete && !rewrites {
            return Ok(true);
        }
        let row = envelope.require(if is_delete { "before" } else { "after" })?;
        let like = Schema {
            name: row.schema.name.clone(),
            ..Schema::default()
        };
        let mut members = row.members()?;
        if rewrites {
            members.push((
                "__deleted".into(),
                Data::new(Schema::of("string", true), is_delete.to_string()),
            ));
        }
        for entry in &self.fields {
            members.push(added(&envelope, entry, &self.field_prefix)?);
        }
        record.value = Some(Data::structure(&like, members));
        Ok(true)
    }
}
