//! This module writes a data record's partition key.

use tailrace_change::{Row, TableSchema};
use tailrace_connector::format::KeyStrategy;
use tailrace_format_json::{self as json, put};

use crate::template::Template;

pub struct Partition {
    pub rule: Rule,
    /// The table's name, as `schema.table`, also stands in for a key that would be empty.
    pub table: String,
    /// This template joins the primary key's values, if the table has a key.
    pub primary_key: Option<Template>,
}

pub enum Rule {
    PrimaryKey,
    SchemaTable,
    TransactionId,
    Constant(String),
    Attribute(Template),
}

pub const SCHEMA_TABLE: &str = "schema-table";

impl Partition {
    /// This method returns the key's type. A copied row has no transaction.
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, row: Row, transaction: Option<u64>) -> &'static str {
        let start = out.len();
        let kind = match (&self.rule, transaction, &self.primary_key) {
            (Rule::TransactionId, Some(id), _) => {
                json::integer(out, id);
                "transaction-id"
            }
            (Rule::PrimaryKey | Rule::TransactionId, _, Some(template)) => {
                template.fill(out, row);
                "primary-key"
            }
            (Rule::Attribute(template), ..) => {
                template.fill(out, row);
                "attribute-name"
            }
            (Rule::Constant(text), ..) => {
                put(out, text);
                "constant"
            }
            _ => SCHEMA_TABLE,
        };
        if out.len() > start {
            return kind;
        }
        put(out, &self.table);
        SCHEMA_TABLE
    }

    /// This method returns the columns that an attribute puts into the key.
    pub fn attribute_columns(&self) -> Vec<usize> {
        match &self.rule {
            Rule::Attribute(template) => template.columns(),
            Rule::PrimaryKey | Rule::SchemaTable | Rule::TransactionId | Rule::Constant(_) => Vec::new(),
        }
    }

    pub fn key_strategy(&self, table: &TableSchema) -> KeyStrategy {
        match &self.rule {
            Rule::PrimaryKey if table.key.is_empty() => KeyStrategy::shared("the table's name, as it has no key"),
            Rule::PrimaryKey => KeyStrategy::of_columns(table, &table.key),
            Rule::SchemaTable => KeyStrategy::shared("the table's name"),
            Rule::TransactionId => KeyStrategy {
                is_unsteady: true,
                ..KeyStrategy::shared("the transaction")
            },
            Rule::Attribute(template) if !template.columns().is_empty() => {
                KeyStrategy::of_columns(table, &template.columns())
            }
            Rule::Constant(_) | Rule::Attribute(_) => KeyStrategy::shared("a constant"),
        }
    }
}
