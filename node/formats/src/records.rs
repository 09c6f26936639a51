use std::ops::Range;
use std::sync::Arc;

use tailrace_change::TableName;

/// Where a table's records go.
#[derive(Debug)]
pub struct Route {
    pub topic: String,
    pub table: TableName,
}

/// A record's parts, as ranges of [`Records::buffer`].
#[derive(Debug, Clone)]
pub struct Record {
    /// Index into [`Records::routes`].
    pub route: u32,
    pub key: Option<Range<usize>>,
    /// A tombstone has none.
    pub value: Option<Range<usize>>,
    pub headers: Vec<(Arc<str>, Option<Range<usize>>)>,
}

impl Record {
    pub fn size(&self) -> usize {
        let len = |range: &Option<Range<usize>>| range.as_ref().map_or(0, Range::len);
        let headers: usize = self.headers.iter().map(|(name, value)| name.len() + len(value)).sum();
        len(&self.key) + len(&self.value) + headers
    }
}

#[derive(Debug, Default)]
pub struct Records {
    pub routes: Vec<Arc<Route>>,
    pub records: Vec<Record>,
    pub buffer: Vec<u8>,
}

impl Records {
    pub fn part(&self, range: &Option<Range<usize>>) -> Option<&[u8]> {
        range.clone().map(|range| &self.buffer[range])
    }

    /// Adds what `write` appends to the buffer as a part.
    #[inline]
    pub(crate) fn append(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Range<usize> {
        let start = self.buffer.len();
        write(&mut self.buffer);
        start..self.buffer.len()
    }
}
