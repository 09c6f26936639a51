//! These fields say where in the binlog a change stands. They are those of Debezium's MySQL connector, in its order.

use tailrace_change::SourceFieldKind::{Int, Row, Text, Transaction};
use tailrace_change::{Batch, Cell, SourceField, Span};

pub const FIELDS: &[SourceField] = &[
    SourceField::new("server_id", Int),
    SourceField::new("gtid", Transaction).optional(),
    SourceField::new("file", Text).position(),
    SourceField::new("pos", Int).position(),
    SourceField::new("row", Row),
    SourceField::new("thread", Int).optional(),
    SourceField::new("query", Text).optional(),
];

/// This function stores the values for `SourceInfo::values`. The query gets none, since its text may hold a row's
/// values.
#[inline]
pub(crate) fn add_source_values(
    batch: &mut Batch,
    server_id: u32,
    file: Span,
    offset: u64,
    thread: Option<u32>,
) -> Span {
    let thread = thread.map_or(Cell::Null, |thread| Cell::Int(thread.into()));
    batch.add_source_values(&[
        Cell::Int(server_id.into()),
        Cell::Text(file),
        Cell::Int(offset as i64),
        thread,
    ])
}

#[cfg(test)]
mod tests {
    use tailrace_change::{SourceInfo, Value};

    use super::*;

    #[test]
    fn each_value_is_stored_under_its_field() {
        let mut batch = Batch::default();
        let file = batch.add_text("binlog.000002");
        let values = add_source_values(&mut batch, 7, file, 157, Some(9));
        let origin = SourceInfo {
            values,
            ..SourceInfo::default()
        };

        let mut stored = Vec::new();
        for (field, index) in SourceField::with_indexes(FIELDS) {
            if let Some(index) = index {
                stored.push((field.name, batch.source_value(&origin, index)));
            }
        }
        let expected = [
            ("server_id", Value::Int(7)),
            ("file", Value::Text("binlog.000002")),
            ("pos", Value::Int(157)),
            ("thread", Value::Int(9)),
            ("query", Value::Null),
        ];
        assert_eq!(stored, expected);
    }
}
