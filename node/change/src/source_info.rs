//! This module says where changes come from, in terms that every source has and in fields that each declares.

use crate::Span;

/// A source gives this information for each run of changes that stand together in the source's log, or in one chunk of
/// a copy.
#[derive(Debug, Clone, Copy, Default)]
pub struct SourceInfo {
    /// The changes were committed, or read by the copy, at this time in microseconds since 1970. A source may not know.
    pub commit_micros: Option<i64>,
    /// The id of the transaction is text that is the same on all hosts of a shard.
    pub transaction: Option<Span>,
    /// The rank rises with each transaction, alike on all hosts. A copied row has that of the last one that it shows.
    pub rank: u64,
    /// With [`Change::row`](crate::Change::row) added, wrapping, this is the change's number in its transaction, from 1.
    /// A copy has 0.
    pub first_number: u32,
    /// The span comes from [`Batch::add_source_values`](crate::Batch::add_source_values), and may be empty.
    pub values: Span,
    /// A change has one if it was read from another tool's records.
    pub upstream: Option<UpstreamOffset>,
}

/// An upstream offset names the record from which a relayed change was read.
#[derive(Debug, Clone, Copy)]
pub struct UpstreamOffset {
    pub topic: Span,
    pub offset: i64,
    /// The record was made at this time.
    pub micros: i64,
}

/// A type of source declares such fields to describe its changes. Debezium's format writes them, in their order, after
/// the common fields of `source`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SourceField {
    pub name: &'static str,
    pub kind: SourceFieldKind,
    /// Where the value is missing, an optional field is NULL. Another is 0 or empty text.
    pub is_optional: bool,
    /// The fields with this mark together name a place in the source's log.
    pub is_position: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceFieldKind {
    /// The source gives a [`Cell::Int`](crate::Cell::Int).
    Int,
    /// The source gives a [`Cell::Text`](crate::Cell::Text).
    Text,
    /// The field shows [`SourceInfo::transaction`], and the source gives no value for it.
    Transaction,
    /// The field shows [`Change::row`](crate::Change::row), and the source gives no value for it.
    Row,
}

impl SourceField {
    pub const fn new(name: &'static str, kind: SourceFieldKind) -> Self {
        Self {
            name,
            kind,
            is_optional: false,
            is_position: false,
        }
    }

    pub const fn optional(self) -> Self {
        Self {
            is_optional: true,
            ..self
        }
    }

    pub const fn position(self) -> Self {
        Self {
            is_position: true,
            ..self
        }
    }

    /// This function pairs each field with the index of its value among a [`SourceInfo`]'s, if the source gives one.
    pub fn with_indexes(fields: &[Self]) -> impl Iterator<Item = (Self, Option<usize>)> {
        let mut indexes = 0..;
        fields.iter().map(move |field| match field.kind {
            SourceFieldKind::Int | SourceFieldKind::Text => (*field, indexes.next()),
            SourceFieldKind::Transaction | SourceFieldKind::Row => (*field, None),
        })
    }
}
