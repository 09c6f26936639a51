//! `[format]` with `type = "dms"`. Each setting may also be spelled as in DMS.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tailrace_change::{DataType, TableSchema};
use tailrace_columns::{ColumnPattern, HashRule, LengthRule, RulesConfig};

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[schemars(extend("patternProperties" = {"^[A-Z]": {}}))]
#[serde(deny_unknown_fields, default)]
pub struct DmsConfig {
    #[serde(rename = "type")]
    #[schemars(with = "String", extend("const" = "dms"))]
    _type: IgnoredAny,
    #[serde(alias = "Topic")]
    pub(super) topic: Option<String>,
    #[serde(alias = "MessageFormat")]
    pub(super) message_format: MessageFormat,
    #[serde(alias = "IncludeTransactionDetails")]
    pub(super) include_transaction_details: bool,
    #[serde(alias = "IncludePartitionValue")]
    pub(super) include_partition_value: bool,
    #[serde(alias = "PartitionIncludeSchemaTable")]
    pub(super) partition_include_schema_table: bool,
    #[serde(alias = "IncludeTableAlterOperations")]
    pub(super) include_table_alter_operations: bool,
    #[serde(alias = "IncludeControlDetails")]
    pub(super) include_control_details: bool,
    #[serde(alias = "IncludeNullAndEmpty")]
    pub(super) include_null_and_empty: bool,
    #[serde(alias = "NoHexPrefix")]
    pub(super) no_hex_prefix: bool,
    /// Without it DMS rounds long integers. Here they are always exact.
    #[serde(rename = "use_large_integer_value", alias = "UseLargeIntegerValue")]
    _use_large_integer_value: bool,
    pub(super) before_image: Option<BeforeImage>,
    columns: Option<Vec<ColumnPattern>>,
    exclude_columns: Vec<ColumnPattern>,
    mask: Vec<LengthRule>,
    truncate: Vec<LengthRule>,
    pub(super) hash: Vec<HashRule>,
    optional_columns: Vec<String>,
    revealed_columns: Vec<ColumnPattern>,
    pub(super) unmasked_keys: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MessageFormat {
    #[default]
    #[serde(alias = "JSON")]
    Json,
    /// Each record ends with a line break.
    #[serde(alias = "JSON_UNFORMATTED")]
    JsonUnformatted,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[schemars(extend("patternProperties" = {"^(FieldName|ColumnFilter)$": {}}, "required" = []))]
#[serde(deny_unknown_fields)]
pub struct BeforeImage {
    #[serde(alias = "FieldName")]
    pub field_name: String,
    #[serde(default, alias = "ColumnFilter")]
    pub column_filter: ColumnFilter,
}

impl ColumnFilter {
    /// From MySQL, DMS gives no LOB's before image even with `all`.
    pub fn takes(self, table: &TableSchema, column: usize) -> bool {
        match self {
            Self::PkOnly => table.key.contains(&column),
            Self::NonLob | Self::All => !is_lob(table, column),
        }
    }
}

pub fn is_lob(table: &TableSchema, column: usize) -> bool {
    table.large.contains(&column) || matches!(table.columns[column].kind, DataType::Json | DataType::Geometry { .. })
}

impl DmsConfig {
    pub(super) fn rules(&self) -> RulesConfig {
        let Self { columns, exclude_columns, mask, truncate, hash, optional_columns, revealed_columns, .. } =
            self.clone();
        RulesConfig { columns, exclude_columns, mask, truncate, hash, optional_columns, revealed_columns }
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        self.rules().validate()?;
        match self.before_image.as_ref().map(|image| image.field_name.as_str()) {
            Some("" | "data" | "metadata") => {
                Err("format.before_image.field_name must be a new field's name, such as \"before-image\"".into())
            }
            _ => Ok(()),
        }
    }
}
