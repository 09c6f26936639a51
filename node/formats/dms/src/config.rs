//! This module reads `[format]` with `type = "dms"`. Each setting may also be spelled as in DMS.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_change::{DataType, TableSchema};
use tailrace_columns::config_with_rules;
use tailrace_mappings::ColumnFilter;
use tailrace_settings::TypeKey;

config_with_rules! {
    #[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
    #[schemars(extend("patternProperties" = {"^[A-Z]": {}}))]
    #[serde(deny_unknown_fields, default)]
    pub struct DmsConfig {
        #[serde(rename = "type")]
        _type: TypeKey,
        /// On Kafka, all records go to this topic. By default each table has its own.
        #[serde(alias = "Topic")]
        pub(crate) topic: Option<String>,
        /// Both forms are one line, and `"json-unformatted"` adds a line break.
        #[serde(alias = "MessageFormat")]
        pub(crate) message_format: MessageFormat,
        /// Records give their commit time, log position and place in the transaction.
        #[serde(alias = "IncludeTransactionDetails")]
        pub(crate) include_transaction_details: bool,
        /// Records include `partition-key-value`.
        #[serde(alias = "IncludePartitionValue")]
        pub(crate) include_partition_value: bool,
        /// A primary key becomes the partition key `schema.table.key`.
        #[serde(alias = "PartitionIncludeSchemaTable")]
        pub(crate) partition_include_schema_table: bool,
        /// Changes to a table's definition send control records.
        #[serde(alias = "IncludeTableAlterOperations")]
        pub(crate) include_table_alter_operations: bool,
        /// Control records include the table's definition.
        #[serde(alias = "IncludeControlDetails")]
        pub(crate) include_control_details: bool,
        /// NULL and empty columns are sent. Otherwise they are left out.
        #[serde(alias = "IncludeNullAndEmpty")]
        pub(crate) include_null_and_empty: bool,
        /// Binary values lose their `0x`.
        #[serde(alias = "NoHexPrefix")]
        pub(crate) no_hex_prefix: bool,
        /// PostgreSQL's booleans are JSON booleans, not strings.
        #[serde(alias = "MapBooleanAsBoolean")]
        pub(crate) map_boolean_as_boolean: bool,
        /// This has no effect, since integers are always exact.
        #[serde(rename = "use_large_integer_value", alias = "UseLargeIntegerValue")]
        _use_large_integer_value: bool,
        /// With this table, updates include their old values.
        pub(crate) before_image: Option<BeforeImageConfig>,
    } + RulesConfig + {
        /// Records' keys show hidden columns as they are.
        pub(crate) unmasked_keys: bool,
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MessageFormat {
    #[default]
    #[serde(alias = "JSON")]
    Json,
    #[serde(alias = "JSON_UNFORMATTED")]
    JsonUnformatted,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[schemars(extend("patternProperties" = {"^(FieldName|ColumnFilter)$": {}}, "required" = []))]
#[serde(deny_unknown_fields)]
pub struct BeforeImageConfig {
    /// This field holds the old values. It is required.
    #[serde(alias = "FieldName")]
    pub field_name: String,
    /// These columns are included. Even `"all"` leaves out JSON, geometry, and medium and long text and blobs.
    #[serde(default, alias = "ColumnFilter")]
    pub column_filter: ColumnFilter,
}

/// This function says whether a before image holds the column. From MySQL, DMS gives no LOB's before image even with
/// `all`.
pub fn is_in_before_image(filter: ColumnFilter, table: &TableSchema, column: usize) -> bool {
    match filter {
        ColumnFilter::PkOnly => table.key.contains(&column),
        ColumnFilter::NonLob | ColumnFilter::All => !is_lob(table, column),
    }
}

pub fn is_lob(table: &TableSchema, column: usize) -> bool {
    table.large.contains(&column)
        || matches!(
            table.columns[column].kind,
            DataType::Json | DataType::Geometry { .. } | DataType::Array(_)
        )
}

impl DmsConfig {
    pub(crate) fn validate(&self) -> Result<(), String> {
        self.rules().validate()?;
        match self.before_image.as_ref().map(|image| image.field_name.as_str()) {
            Some("" | "data" | "metadata") => {
                Err("format.before_image.field_name must be a new field's name, such as \"before-image\"".into())
            }
            _ => Ok(()),
        }
    }
}
