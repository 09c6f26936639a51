//! These fields say where in the WAL a change stands. They are those of Debezium's PostgreSQL connector, in its order.

use tailrace_change::SourceFieldKind::{Int, Text};
use tailrace_change::{Batch, Cell, SourceField, Span};

use crate::lsn::Lsn;

pub const FIELDS: &[SourceField] = &[
    SourceField::new("sequence", Text).optional(),
    SourceField::new("txId", Int).optional(),
    SourceField::new("lsn", Int).optional().position(),
    SourceField::new("xmin", Int).optional(),
    SourceField::new("origin", Text).optional(),
    SourceField::new("origin_lsn", Int).optional(),
];

#[derive(Default)]
pub struct RowSource<'a> {
    pub previous_end: Option<Lsn>,
    pub xid: Option<u32>,
    pub lsn: Lsn,
    /// A subscription has applied the transaction, which stood here on its own publisher.
    pub origin: Option<&'a (String, Lsn)>,
}

/// This function stores the values for `SourceInfo::values`.
#[inline]
pub fn add_source_values(
    batch: &mut Batch,
    RowSource {
        previous_end,
        xid,
        lsn,
        origin,
    }: RowSource,
) -> Span {
    let mut digits = itoa::Buffer::new();
    let (sequence, ()) = batch.write_text(|out| {
        match previous_end {
            Some(end) => out.extend(["[\"", digits.format(end.0), "\",\""]),
            None => out.push_str("[null,\""),
        }
        out.extend([digits.format(lsn.0), "\"]"]);
    });
    let own = [
        Cell::Text(sequence),
        xid.map_or(Cell::Null, |xid| Cell::Int(xid.into())),
        Cell::Int(lsn.0 as i64),
    ];
    let Some((name, lsn)) = origin else {
        return batch.add_source_values(&own);
    };
    let origin = [Cell::Null, Cell::Text(batch.add_text(name)), Cell::Int(lsn.0 as i64)];
    batch.add_source_values(&[own, origin].concat())
}
