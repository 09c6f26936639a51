use std::sync::Arc;

use tailrace_change::{TableName, TableSchema};

use super::Route;
use crate::Finding;

/// A format says with this how a table's records are keyed, and so which of them keep their order.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeyStrategy {
    /// If several rows may share a key, this text says what the key is.
    pub shared: Option<String>,
    pub nullable: Vec<String>,
    /// One row's changes may get different keys.
    pub is_unsteady: bool,
    pub route: Option<Arc<Route>>,
}

impl KeyStrategy {
    pub fn shared(what: &str) -> Self {
        Self {
            shared: Some(what.to_owned()),
            ..Self::default()
        }
    }

    pub fn of_columns(table: &TableSchema, columns: &[usize]) -> Self {
        let each = || columns.iter().map(|index| &table.columns[*index]);
        let is_unique = !table.key.is_empty() && table.key.iter().all(|index| columns.contains(index));
        let names: Vec<&str> = each().map(|column| column.name.as_str()).collect();
        Self {
            shared: if is_unique { None } else { Some(names.join(", ")) },
            nullable: each()
                .filter(|column| column.nullable)
                .map(|column| column.name.clone())
                .collect(),
            is_unsteady: columns.iter().any(|index| !table.key.contains(index)),
            route: None,
        }
    }

    pub fn finding(&self, table: &TableName) -> Option<Finding> {
        let message = if !self.nullable.is_empty() {
            format!(
                "its partition key is nullable in {}, and all rows with NULL there share a key",
                self.nullable.join(", ")
            )
        } else if self.is_unsteady {
            "its partition key can differ between two changes of a row, which then keep no order".into()
        } else {
            return None;
        };
        Some(Finding::warn(
            format!("table {table}"),
            message,
            "Use the primary key, or NOT NULL columns that never change.",
        ))
    }
}
