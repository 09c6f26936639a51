//! Object mappings lay a record out and choose its partition key.

use serde::Deserialize;
use serde_json::Value;

use super::Locator;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct ObjectMapping {
    rule_action: Layout,
    pub(super) object_locator: Locator,
    pub target_table_name: Option<String>,
    pub kafka_target_topic: Option<String>,
    #[serde(default, rename = "mapping-parameters")]
    pub parameters: Parameters,
}

impl ObjectMapping {
    pub fn is_document(&self) -> bool {
        matches!(self.rule_action, Layout::MapRecordToDocument)
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Layout {
    MapRecordToRecord,
    MapRecordToDocument,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "RawParameters")]
pub struct Parameters {
    pub key: KeyType,
    pub exclude_columns: Vec<String>,
    pub attributes: Vec<Attribute>,
}

#[derive(Debug, Clone, Default)]
pub enum KeyType {
    #[default]
    PrimaryKey,
    SchemaTable,
    TransactionId,
    Constant(String),
    Attribute(String),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", default)]
struct RawParameters {
    partition_key_type: Option<RawKeyType>,
    partition_key_name: Option<String>,
    partition_key: Option<Constant>,
    exclude_columns: Vec<String>,
    attribute_mappings: Vec<Attribute>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum RawKeyType {
    PrimaryKey,
    SchemaTable,
    TransactionId,
    Constant,
    AttributeName,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Constant {
    value: String,
}

impl TryFrom<RawParameters> for Parameters {
    type Error = &'static str;

    fn try_from(raw: RawParameters) -> Result<Self, Self::Error> {
        use RawKeyType as Raw;
        let key = match (raw.partition_key_type, raw.partition_key_name, raw.partition_key) {
            (None | Some(Raw::PrimaryKey), None, None) => KeyType::PrimaryKey,
            (Some(Raw::SchemaTable), None, None) => KeyType::SchemaTable,
            (Some(Raw::TransactionId), None, None) => KeyType::TransactionId,
            (None | Some(Raw::Constant), None, Some(Constant { value })) if !value.is_empty() => {
                KeyType::Constant(value)
            }
            (None | Some(Raw::AttributeName), Some(name), None) => KeyType::Attribute(name),
            _ => {
                return Err(
                    "partition-key-type `constant` needs partition-key.value, `attribute-name` needs \
                            partition-key-name, and the other types take neither",
                );
            }
        };
        Ok(Self {
            key,
            exclude_columns: raw.exclude_columns,
            attributes: raw.attribute_mappings,
        })
    }
}

/// The shape of an attribute's value says all that its two types do, so they are only checked.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attribute {
    #[serde(rename = "target-attribute-name", alias = "attribute-name")]
    pub name: String,
    #[serde(rename = "attribute-type")]
    _type: Option<AttributeType>,
    #[serde(rename = "attribute-sub-type")]
    _sub_type: Option<SubType>,
    pub value: Value,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
enum AttributeType {
    Scalar,
    Document,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SubType {
    String,
    Json,
}
