//! These transforms pick, add, rename and move the fields of a key or a value.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::Part;
use crate::data::{ConnectRecord, Data, Header, Schema};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExtractField {
    /// The transform works on this part of the record.
    #[serde(default)]
    part: Part,
    /// This field is kept.
    field: String,
}

impl ExtractField {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<(), String> {
        self.part.edit(record, |data| data.require(&self.field))
    }
}

/// A field's name may end in `!` to make it required, or in `?`.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct InsertField {
    /// The transform works on this part of the record.
    part: Part,
    /// This field gets the topic.
    topic_field: Option<String>,
    /// This field gets the partition.
    partition_field: Option<String>,
    /// This field gets the record's time.
    timestamp_field: Option<String>,
    /// This field gets `static_value`.
    static_field: Option<String>,
    /// This text goes into `static_field`.
    static_value: String,
}

impl InsertField {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<(), String> {
        let timestamp = Schema {
            name: Some("org.apache.kafka.connect.data.Timestamp".into()),
            version: Some(1),
            ..Schema::of("int64", true)
        };
        let candidates: [(_, _, Value); 4] = [
            (
                &self.topic_field,
                Schema::of("string", true),
                record.topic.as_str().into(),
            ),
            (
                &self.partition_field,
                Schema::of("int32", true),
                record.partition.into(),
            ),
            (&self.timestamp_field, timestamp, record.unix_millis.into()),
            (
                &self.static_field,
                Schema::of("string", true),
                self.static_value.as_str().into(),
            ),
        ];
        let added = candidates.into_iter().filter_map(|(name, schema, value)| {
            let name = name.as_ref()?;
            let optional = !name.ends_with('!');
            let name = name.trim_end_matches(['!', '?']).to_owned();
            Some((name, Data::new(Schema { optional, ..schema }, value)))
        });
        self.part.edit(record, |data| {
            let like = required(&data.schema);
            Ok(Data::structure(&like, data.members()?.into_iter().chain(added)))
        })
    }
}

/// Connect builds a changed struct anew, and does not copy whether it is optional.
fn required(schema: &Schema) -> Schema {
    Schema {
        name: schema.name.clone(),
        version: schema.version,
        doc: schema.doc.clone(),
        ..Schema::of("struct", false)
    }
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ReplaceField {
    /// The transform works on this part of the record.
    part: Part,
    /// Only these fields are kept.
    include: Vec<String>,
    /// These fields are removed.
    exclude: Vec<String>,
    /// Fields are renamed, as in `{ old = "new" }`.
    rename: BTreeMap<String, String>,
}

impl ReplaceField {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<(), String> {
        let is_kept =
            |name: &String| !self.exclude.contains(name) && (self.include.is_empty() || self.include.contains(name));
        self.part.edit(record, |data| {
            let like = required(&data.schema);
            let kept = data.members()?.into_iter().filter(|(name, _)| is_kept(name));
            let renamed = kept.map(|(name, member)| (self.rename.get(&name).cloned().unwrap_or(name), member));
            Ok(Data::structure(&like, renamed))
        })
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ValueToKey {
    /// These fields form the key.
    fields: Vec<String>,
}

impl ValueToKey {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<(), String> {
        let value = record
            .value
            .as_ref()
            .ok_or("a tombstone has no value to take a key from")?;
        let members = self.fields.iter().map(|name| Ok((name.clone(), value.require(name)?)));
        let members: Vec<_> = members.collect::<Result<_, String>>()?;
        record.key = Some(Data::structure(&Schema::default(), members));
        Ok(())
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HeaderFrom {
    /// The transform works on this part of the record.
    #[serde(default)]
    part: Part,
    /// Fields become headers, as in `{ field = "header" }`.
    headers: Map,
    /// The fields are then removed.
    #[serde(default, rename = "move")]
    moves: bool,
}

type Map = serde_json::Map<String, Value>;

impl HeaderFrom {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<(), String> {
        let mut added = Vec::new();
        self.part.edit(record, |data| {
            for (field, header) in &self.headers {
                let header = header.as_str().ok_or("a header's name must be a string")?;
                added.push((header.into(), Header::Added(data.require(field)?)));
            }
            if !self.moves {
                return Ok(data);
            }
            let like = required(&data.schema);
            let kept = data
                .members()?
                .into_iter()
                .filter(|(name, _)| !self.headers.contains_key(name));
            Ok(Data::structure(&like, kept))
        })?;
        record.headers.extend(added);
        Ok(())
    }
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SetSchema {
    /// The transform works on this part of the record.
    part: Part,
    /// The schema gets this name.
    name: Option<String>,
    /// The schema gets this version.
    version: Option<i64>,
}

impl SetSchema {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<(), String> {
        self.part.edit(record, |mut data| {
            let schema = Arc::make_mut(&mut data.schema);
            schema.name = self.name.clone().or(schema.name.take());
            schema.version = self.version.or(schema.version);
            Ok(data)
        })
    }
}
