//! This module reads the fields that a source declares, for the formats that show them.

use tailrace_change::{Batch, SourceField, SourceFieldKind, SourceInfo, Value};

/// A declared field is a [`SourceField`] that knows where a batch keeps its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeclaredField {
    pub field: SourceField,
    index: Option<usize>,
}

impl DeclaredField {
    pub fn all(fields: &[SourceField]) -> impl Iterator<Item = Self> {
        SourceField::with_indexes(fields).map(|(field, index)| Self { field, index })
    }

    /// This function returns the fields that together name a place in the source's log.
    pub fn of_position(fields: &[SourceField]) -> impl Iterator<Item = Self> {
        Self::all(fields).filter(|declared| declared.field.is_position)
    }

    /// This method returns the field's `Int`, `Text` or `Null` for the change with the number `row` in its origin.
    #[inline]
    pub fn value<'a>(&self, batch: &'a Batch, origin: &SourceInfo, row: u32) -> Value<'a> {
        let given = match (self.index, self.field.kind, origin.transaction) {
            (Some(index), ..) => batch.source_value(origin, index),
            (None, SourceFieldKind::Row, _) => Value::Int(row.into()),
            (None, _, Some(transaction)) => Value::Text(batch.text(transaction)),
            (None, _, None) => Value::Null,
        };
        match (given, self.field.kind) {
            (Value::Int(_) | Value::Text(_), _) => given,
            _ if self.field.is_optional => Value::Null,
            (_, SourceFieldKind::Int | SourceFieldKind::Row) => Value::Int(0),
            (_, SourceFieldKind::Text | SourceFieldKind::Transaction) => Value::Text(""),
        }
    }
}
