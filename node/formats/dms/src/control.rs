//! What control records say.

use serde_json::{Map, Value, json};
use tailrace_change::{Aliases, ColumnEdit, DataType, TableEvent, TableName, TableSchema};

use super::Settings;
use super::config::is_lob;
use super::plan::Plan;

pub const CREATE_TABLE: &str = "create-table";
pub const TRUNCATE_TABLE: &str = "truncate-table";

/// The operation and its details. `None` if it concerns only a column that is removed.
pub(super) fn describe(settings: &Settings, table: &TableName, event: &TableEvent) -> Option<(&'static str, Value)> {
    let Settings { mappings, rules, .. } = settings;
    let is_removed = |name: &str| rules.excludes(table, &Aliases::default(), name);
    let column = |name: &str| (!is_removed(name)).then(|| mappings.target_column(table, name));
    let about = |operation, name: &str| Some((operation, json!({"column-name": column(name)?})));
    match event {
        TableEvent::Created => Some((CREATE_TABLE, json!({}))),
        TableEvent::Dropped => Some(("drop-table", json!({}))),
        TableEvent::RenamedTo(name) => {
            let TableName { database, table } = mappings.target_name(name);
            Some(("rename-table", json!({"new-schema-name": database, "new-table-name": table})))
        }
        TableEvent::Column(ColumnEdit::Added(name)) => about("add-column", name),
        TableEvent::Column(ColumnEdit::Dropped(name)) => about("drop-column", name),
        TableEvent::Column(ColumnEdit::Renamed { from, to }) => match (column(from), column(to)) {
            (Some(from), Some(to)) => Some(("rename-column", json!({"column-name": from, "new-column-name": to}))),
            // A removed column stays removed under its new name.
            _ => about("drop-column", from),
        },
        TableEvent::Column(ColumnEdit::Replaced) => Some(("change-columns", json!({}))),
        TableEvent::Redeclared(name) => about("column-type-change", name),
    }
}

pub fn definition(plan: &Plan, table: &TableSchema) -> Value {
    let mut columns = Map::new();
    for field in &plan.columns {
        let column = &table.columns[field.source.column];
        let mut described = json!({"type": type_name(&column.kind, is_lob(table, field.source.column))});
        if let DataType::Decimal { precision, scale } = column.kind {
            (described["precision"], described["scale"]) = (precision.into(), scale.into());
        }
        described["nullable"] = column.nullable.into();
        columns.insert(field.name.clone(), described);
    }
    let name = |index: &usize| plan.columns.iter().find(|field| field.source.column == *index).map(|field| &field.name);
    json!({"table-def": {"columns": columns, "primary-key": table.key.iter().filter_map(name).collect::<Vec<_>>()}})
}

fn type_name(kind: &DataType, is_lob: bool) -> String {
    let name = match kind {
        DataType::Int { bytes, unsigned } => {
            return format!("{}INT{}", if *unsigned { "U" } else { "" }, u32::from(*bytes).next_power_of_two() * 8);
        }
        DataType::Year => "INT16",
        DataType::Float => "REAL4",
        DataType::Double => "REAL8",
        DataType::Decimal { .. } => "NUMERIC",
        DataType::Bit { bits: 1 } => "BOOLEAN",
        DataType::Date => "DATE",
        DataType::DateTime { .. } | DataType::Timestamp { .. } => "TIMESTAMP",
        DataType::Json => "CLOB",
        DataType::Text if is_lob => "NCLOB",
        DataType::Text | DataType::Time { .. } | DataType::Enum { .. } | DataType::Set { .. } => "STRING",
        _ if is_lob => "BLOB",
        DataType::Bit { .. } | DataType::Bytes | DataType::Geometry { .. } | DataType::Vector => "BYTES",
    };
    name.into()
}
