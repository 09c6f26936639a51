//! The names of some fields differ from those of their columns.

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, StringArray};
use iceberg::spec::{NestedField, Schema};

use super::{CDC, SEQUENCE, SHARD, SOURCE};
use crate::config::Mode;
use crate::warehouse::Warehouse;

/// This description marks a source's column that is named [`SOURCE`], in a table that has no such field of Tailrace's.
pub const COLUMN_DOC: &str = "A column of the source table.";

pub fn is_named(field: &NestedField, name: &str) -> bool {
    field.name == name || field.name.to_lowercase() == name.to_lowercase()
}

pub fn named<'a>(fields: &'a [NestedField], name: &str) -> Option<&'a NestedField> {
    fields
        .iter()
        .find(|field| field.name == name)
        .or_else(|| fields.iter().find(|field| is_named(field, name)))
}

/// This function says whether Tailrace has a field of this name in the pipeline's tables.
pub fn is_reserved(warehouse: &Warehouse, name: &str) -> bool {
    let third = match warehouse.config.mode {
        Mode::Append => Some(CDC),
        Mode::Upsert => warehouse.router.merges().then_some(SOURCE),
    };
    [SHARD, SEQUENCE]
        .into_iter()
        .chain(third)
        .any(|own| own.eq_ignore_ascii_case(name))
}

pub fn field_name(warehouse: &Warehouse, column: &str) -> String {
    if is_reserved(warehouse, column) {
        format!("{column}_")
    } else {
        column.to_owned()
    }
}

/// A field gets this name when another field has its column's name.
pub fn secondary_name(name: &str, id: i32) -> String {
    format!("{name}__{id}")
}

pub fn is_secondary(field: &NestedField, name: &str) -> bool {
    is_named(field, &secondary_name(name, field.id))
}

/// This function returns the field in which a mirror names each row's source table.
pub fn source_field(schema: &Schema) -> Option<i32> {
    schema
        .field_by_name(SOURCE)
        .filter(|field| field.doc.as_deref() != Some(COLUMN_DOC))
        .map(|field| field.id)
}

/// This function returns the field that names each row's source table, or in a log the struct that does. Without it the
/// source has the table's own name.
pub fn source_holder(warehouse: &Warehouse, schema: &Schema) -> Option<i32> {
    match warehouse.config.mode {
        Mode::Append => schema.field_id_by_name(CDC),
        Mode::Upsert if warehouse.router.merges() => source_field(schema),
        Mode::Upsert => None,
    }
}

/// `holder` is the column of [`source_holder`].
pub fn source_names(holder: &ArrayRef) -> Option<&StringArray> {
    holder
        .as_struct_opt()
        .map_or(Some(holder), |cdc| cdc.column_by_name("source"))?
        .as_string_opt()
}
