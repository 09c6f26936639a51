//! A value is stored in a batch as a [`Cell`], and read from it as a [`Value`].

use std::ops::Range;

use crate::LocalDateTime;

/// This text stands for a value that the source has left out of a change. It is Debezium's, which consumers know.
pub const UNAVAILABLE: &str = "__debezium_unavailable_value";

/// A span is a range of one of a batch's buffers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Span {
    start: u32,
    end: u32,
}

impl Span {
    #[inline]
    pub(crate) fn new(start: usize, end: usize) -> Self {
        Self {
            start: start as u32,
            end: end as u32,
        }
    }

    #[inline]
    pub(crate) fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub(crate) fn shifted(self, by: usize) -> Self {
        Self::new(self.start as usize + by, self.end as usize + by)
    }

    /// This method returns its start, of at most this many bytes.
    #[inline]
    pub fn first(self, bytes: usize) -> Self {
        let length = self.range().len().min(bytes);
        Self {
            start: self.start,
            end: self.start + length as u32,
        }
    }
}

/// Each variant stands for the [`Value`] of the same name.
#[derive(Debug, Clone, Copy)]
pub enum Cell {
    Null,
    Unchanged,
    Int(i64),
    UInt(u64),
    Float(f32),
    Double(f64),
    Decimal(Span),
    Text(Span),
    Bytes(Span),
    LocalDateTime(LocalDateTime),
    Micros(i64),
    ZeroTimestamp,
}

/// A value loses nothing of its source's, and is the same whether it was copied or streamed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value<'a> {
    Null,
    /// The source did not send the value, so it is what it was before the change. It is not NULL.
    Unchanged,
    Int(i64),
    UInt(u64),
    Float(f32),
    Double(f64),
    /// The text has plain digits, no leading zeros and exactly the column's scale if it has one, as in `-0.50`.
    Decimal(&'a str),
    Text(&'a str),
    Bytes(&'a [u8]),
    LocalDateTime(LocalDateTime),
    Micros(i64),
    /// A timestamp column holds `0000-00-00`, which is no point in time.
    ZeroTimestamp,
}
