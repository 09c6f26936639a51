//! A batch keeps its values in a few flat buffers, so filling and reading it allocates nothing for each row.

use std::sync::Arc;

use crate::{Cell, ControlEvent, SourceInfo, Span, TableName, TableSchema, UpstreamOffset, Value};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// The copy or a repair has found this row.
    Read,
    Insert,
    Update,
    Delete,
    /// Every row is gone. The change has no image.
    Truncate,
}

/// A source says with this how much of the old row an update or a delete brings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BeforeImage {
    Full,
    /// The image has a cell for each column, and those outside the table's key are [`Cell::Unchanged`].
    KeyOnly,
    /// The change has no such image, so an update has kept its key. A delete always has one.
    Absent,
}

#[derive(Debug, Clone, Copy)]
pub struct Change {
    pub op: Op,
    pub before: BeforeImage,
    /// The after image holds a [`Cell::Unchanged`]. Its key is always whole.
    pub is_partial: bool,
    /// The change was sent before, and comes again only so that its transaction's changes can be counted.
    pub is_repeat: bool,
    /// Foreign keys may have carried the change to other rows, which the log does not show.
    pub may_cascade: bool,
    /// The change's table has this index in [`Batch::tables`].
    pub table: u32,
    /// The change's origin has this index in [`Batch::origins`].
    pub origin: u32,
    /// The changes of one origin are numbered from 0.
    pub row: u32,
    /// The images follow each other from this index into [`Batch::cells`]: before, then after.
    pub first_cell: u32,
}

impl Change {
    /// This function makes the first change of its origin, with whole images.
    #[inline]
    pub fn new(op: Op, table: u32, origin: u32, first_cell: u32) -> Self {
        let before = match op {
            Op::Update | Op::Delete => BeforeImage::Full,
            Op::Read | Op::Insert | Op::Truncate => BeforeImage::Absent,
        };
        Self {
            op,
            before,
            is_partial: false,
            is_repeat: false,
            may_cascade: false,
            table,
            origin,
            row: 0,
            first_cell,
        }
    }
}

#[derive(Debug, Default)]
pub struct Batch {
    pub tables: Vec<Arc<TableSchema>>,
    pub origins: Vec<SourceInfo>,
    pub changes: Vec<Change>,
    /// The events are in order, and each comes with the index of the change before which it stands.
    pub events: Vec<(usize, ControlEvent)>,
    pub cells: Vec<Cell>,
    /// The task last left its log at this time, so transaction ids may repeat earlier ones. It is 0 if it never has.
    pub jumped_at: i64,
    /// Cascades have changed rows of these tables, and those rows are still to be sent.
    pub awaited_cascades: Vec<TableName>,
    source_values: Vec<Cell>,
    text: String,
    bytes: Vec<u8>,
    /// Values that share an earlier one's span have this many bytes. They count, since they are written out again.
    shared: usize,
}

/// A mark records how full a batch was at one point.
#[derive(Debug, Clone, Copy, Default)]
pub struct BatchMark {
    pub changes: usize,
    pub events: usize,
    pub size: usize,
}

impl Batch {
    pub fn of_event(event: impl Into<ControlEvent>) -> Self {
        Self {
            events: vec![(0, event.into())],
            ..Self::default()
        }
    }

    /// This method returns an empty batch with room for as much as this one holds.
    pub fn empty_like(&self) -> Self {
        const MAX_CAPACITY: usize = 1 << 19;
        let room = |used: usize| (used + used / 8).min(MAX_CAPACITY);
        Self {
            tables: Vec::new(),
            events: Vec::new(),
            jumped_at: 0,
            awaited_cascades: Vec::new(),
            origins: Vec::with_capacity(room(self.origins.len())),
            changes: Vec::with_capacity(room(self.changes.len())),
            cells: Vec::with_capacity(room(self.cells.len())),
            source_values: Vec::with_capacity(room(self.source_values.len())),
            text: String::with_capacity(room(self.text.len())),
            bytes: Vec::with_capacity(room(self.bytes.len())),
            shared: 0,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        size_of_val(&*self.origins)
            + size_of_val(&*self.changes)
            + size_of_val(&*self.cells)
            + size_of_val(&*self.source_values)
            + self.text.len()
            + self.bytes.len()
            + self.shared
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.events.is_empty()
    }

    pub fn add_event(&mut self, event: impl Into<ControlEvent>) {
        self.events.push((self.changes.len(), event.into()));
    }

    #[inline]
    pub fn mark(&self) -> BatchMark {
        BatchMark {
            changes: self.changes.len(),
            events: self.events.len(),
            size: self.size(),
        }
    }

    /// This method removes changes, and keeps each event at its place among the others.
    pub fn retain_changes(&mut self, mut keep: impl FnMut(&Change) -> bool) {
        let mut events = self.events.iter_mut().peekable();
        let mut index = 0;
        let mut kept = 0;
        self.changes.retain(|change| {
            while let Some((at, _)) = events.next_if(|(at, _)| *at <= index) {
                *at = kept;
            }
            let is_kept = keep(change);
            index += 1;
            kept += usize::from(is_kept);
            is_kept
        });
        for (at, _) in events {
            *at = kept;
        }
    }

    pub fn add_table(&mut self, table: &Arc<TableSchema>) -> u32 {
        if let Some(known) = self.tables.iter().rposition(|known| Arc::ptr_eq(known, table)) {
            return known as u32;
        }
        self.tables.push(table.clone());
        self.tables.len() as u32 - 1
    }

    /// This method stores the values of a source's [declared fields](crate::SourceField), for [`SourceInfo::values`].
    /// They are in the order of the fields that take one, and those at the end may be missing.
    #[inline]
    pub fn add_source_values(&mut self, values: &[Cell]) -> Span {
        let start = self.source_values.len();
        self.source_values.extend_from_slice(values);
        Span::new(start, self.source_values.len())
    }

    /// A value that the source did not give is NULL.
    #[inline]
    pub fn source_value(&self, origin: &SourceInfo, index: usize) -> Value<'_> {
        match self.source_values[origin.values.range()].get(index) {
            Some(cell) => self.value(*cell),
            None => Value::Null,
        }
    }

    /// This method appends a cell that holds this value.
    pub fn add_value(&mut self, value: Value) {
        let cell = match value {
            Value::Null => Cell::Null,
            Value::Unchanged => Cell::Unchanged,
            Value::Int(int) => Cell::Int(int),
            Value::UInt(int) => Cell::UInt(int),
            Value::Float(float) => Cell::Float(float),
            Value::Double(float) => Cell::Double(float),
            Value::Decimal(digits) => Cell::Decimal(self.add_text(digits)),
            Value::Text(text) => Cell::Text(self.add_text(text)),
            Value::Bytes(bytes) => Cell::Bytes(self.add_bytes(bytes, 0)),
            Value::LocalDateTime(date_time) => Cell::LocalDateTime(date_time),
            Value::Micros(micros) => Cell::Micros(micros),
            Value::ZeroTimestamp => Cell::ZeroTimestamp,
        };
        self.cells.push(cell);
    }

    #[inline]
    pub fn add_origin(&mut self, origin: SourceInfo) -> u32 {
        self.origins.push(origin);
        self.origins.len() as u32 - 1
    }

    #[inline]
    pub fn add_text(&mut self, text: &str) -> Span {
        self.write_text(|out| out.push_str(text)).0
    }

    /// This method stores what `write` appends.
    #[inline]
    pub fn write_text<T>(&mut self, write: impl FnOnce(&mut String) -> T) -> (Span, T) {
        let start = self.text.len();
        let outcome = write(&mut self.text);
        (Span::new(start, self.text.len()), outcome)
    }

    /// This method stores `bytes`, padded with zeros to at least `width`.
    #[inline]
    pub fn add_bytes(&mut self, bytes: &[u8], width: usize) -> Span {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        self.bytes.resize(start + bytes.len().max(width), 0);
        Span::new(start, self.bytes.len())
    }

    /// This method returns the cell at this index, to be stored once more without its text or bytes.
    #[inline]
    pub fn share(&mut self, index: usize) -> Cell {
        let cell = self.cells[index];
        if let Cell::Decimal(span) | Cell::Text(span) | Cell::Bytes(span) = cell {
            self.shared += span.range().len();
        }
        cell
    }

    /// This method appends the cells of another batch's row, and returns the index of the first.
    pub fn add_row(&mut self, row: Row) -> u32 {
        let first = self.cells.len() as u32;
        for cell in row.cells {
            self.add_value(row.batch.value(*cell));
        }
        first
    }

    /// This method appends the changes of a batch that has no events.
    pub fn append(&mut self, other: &Self) {
        let (text, bytes) = (self.text.len(), self.bytes.len());
        let shifted = |cell: &Cell| match *cell {
            Cell::Decimal(span) => Cell::Decimal(span.shifted(text)),
            Cell::Text(span) => Cell::Text(span.shifted(text)),
            Cell::Bytes(span) => Cell::Bytes(span.shifted(bytes)),
            cell => cell,
        };
        let tables = Vec::from_iter(other.tables.iter().map(|table| self.add_table(table)));
        self.changes.extend(other.changes.iter().map(|change| Change {
            table: tables[change.table as usize],
            origin: change.origin + self.origins.len() as u32,
            first_cell: change.first_cell + self.cells.len() as u32,
            ..*change
        }));
        self.origins.extend(other.origins.iter().map(|origin| SourceInfo {
            transaction: origin.transaction.map(|span| span.shifted(text)),
            values: origin.values.shifted(self.source_values.len()),
            upstream: origin.upstream.map(|upstream| UpstreamOffset {
                topic: upstream.topic.shifted(text),
                ..upstream
            }),
            ..*origin
        }));
        self.cells.extend(other.cells.iter().map(shifted));
        self.source_values.extend(other.source_values.iter().map(shifted));
        self.text.push_str(&other.text);
        self.bytes.extend_from_slice(&other.bytes);
        self.shared += other.shared;
    }

    /// This method copies one change into a batch of its own, with its table and its origin.
    pub fn excerpt(&self, change: &Change) -> Self {
        let mut excerpt = Self {
            tables: vec![self.table(change).clone()],
            changes: vec![Change {
                table: 0,
                origin: 0,
                first_cell: 0,
                ..*change
            }],
            jumped_at: self.jumped_at,
            ..Self::default()
        };
        let origin = self.origins.get(change.origin as usize).copied().unwrap_or_default();
        for cell in &self.source_values[origin.values.range()] {
            excerpt.add_value(self.value(*cell));
        }
        excerpt.source_values = std::mem::take(&mut excerpt.cells);
        let origin = SourceInfo {
            transaction: origin.transaction.map(|span| excerpt.add_text(self.text(span))),
            values: Span::new(0, excerpt.source_values.len()),
            upstream: origin.upstream.map(|upstream| UpstreamOffset {
                topic: excerpt.add_text(self.text(upstream.topic)),
                ..upstream
            }),
            ..origin
        };
        excerpt.origins.push(origin);
        for row in [self.before(change), self.after(change)].into_iter().flatten() {
            excerpt.add_row(row);
        }
        excerpt
    }

    /// This method returns how many bytes the images of a change take.
    pub fn size_of(&self, change: &Change) -> usize {
        let size = |cell: &Cell| match cell {
            Cell::Decimal(span) | Cell::Text(span) | Cell::Bytes(span) => size_of::<Cell>() + span.range().len(),
            _ => size_of::<Cell>(),
        };
        let images = [self.before(change), self.after(change)];
        images.iter().flatten().flat_map(|row| row.cells).map(size).sum()
    }

    /// This method copies changes of one table with only the columns that `table` has. It returns `None` if they lack one.
    pub fn narrowed_to(&self, table: &Arc<TableSchema>, changes: &[Change]) -> Option<Self> {
        let wide = self.table(changes.first()?);
        let find = |column: &crate::Column| wide.columns.iter().position(|known| known.name == column.name);
        let columns: Vec<usize> = table.columns.iter().map(find).collect::<Option<_>>()?;
        let mut narrow = Self {
            tables: vec![table.clone()],
            origins: vec![SourceInfo::default()],
            ..Self::default()
        };
        for change in changes {
            let first_cell = narrow.cells.len() as u32;
            for row in [self.before(change), self.after(change)].into_iter().flatten() {
                let cells: Vec<_> = columns.iter().map(|column| row.cells[*column]).collect();
                narrow.add_row(Row {
                    batch: self,
                    cells: &cells,
                });
            }
            narrow.changes.push(Change {
                table: 0,
                origin: 0,
                first_cell,
                ..*change
            });
        }
        Some(narrow)
    }

    #[inline]
    pub fn text(&self, span: Span) -> &str {
        &self.text[span.range()]
    }

    #[inline]
    pub fn table(&self, change: &Change) -> &Arc<TableSchema> {
        &self.tables[change.table as usize]
    }

    #[inline]
    pub fn before(&self, change: &Change) -> Option<Row<'_>> {
        (change.before != BeforeImage::Absent).then(|| self.image(change, 0))
    }

    /// This method returns an image that holds the key which the row had before an update or a delete.
    #[inline]
    pub fn old_key(&self, change: &Change) -> Option<Row<'_>> {
        // An update without a before image has kept its key, and its after image comes first.
        matches!(change.op, Op::Update | Op::Delete).then(|| self.image(change, 0))
    }

    #[inline]
    pub fn after(&self, change: &Change) -> Option<Row<'_>> {
        match change.op {
            Op::Read | Op::Insert => Some(self.image(change, 0)),
            Op::Update => Some(self.image(change, usize::from(change.before != BeforeImage::Absent))),
            Op::Delete | Op::Truncate => None,
        }
    }

    #[inline]
    fn image(&self, change: &Change, nth: usize) -> Row<'_> {
        let width = self.table(change).columns.len();
        let start = change.first_cell as usize + nth * width;
        Row {
            batch: self,
            cells: &self.cells[start..start + width],
        }
    }

    #[inline(always)]
    pub fn value(&self, cell: Cell) -> Value<'_> {
        match cell {
            Cell::Null => Value::Null,
            Cell::Unchanged => Value::Unchanged,
            Cell::Int(int) => Value::Int(int),
            Cell::UInt(int) => Value::UInt(int),
            Cell::Float(float) => Value::Float(float),
            Cell::Double(float) => Value::Double(float),
            Cell::Decimal(span) => Value::Decimal(self.text(span)),
            Cell::Text(span) => Value::Text(self.text(span)),
            Cell::Bytes(span) => Value::Bytes(&self.bytes[span.range()]),
            Cell::LocalDateTime(date_time) => Value::LocalDateTime(date_time),
            Cell::Micros(micros) => Value::Micros(micros),
            Cell::ZeroTimestamp => Value::ZeroTimestamp,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    batch: &'a Batch,
    cells: &'a [Cell],
}

impl<'a> Row<'a> {
    /// This method says whether a value is known at a glance to be that of another image of the same change, bit for
    /// bit.
    #[inline]
    pub fn repeats(&self, other: &Self, column: usize) -> bool {
        match (&self.cells[column], &other.cells[column]) {
            (Cell::Null, Cell::Null) | (Cell::ZeroTimestamp, Cell::ZeroTimestamp) => true,
            (Cell::Int(ours), Cell::Int(theirs)) | (Cell::Micros(ours), Cell::Micros(theirs)) => ours == theirs,
            (Cell::UInt(ours), Cell::UInt(theirs)) => ours == theirs,
            (Cell::Float(ours), Cell::Float(theirs)) => ours.to_bits() == theirs.to_bits(),
            (Cell::Double(ours), Cell::Double(theirs)) => ours.to_bits() == theirs.to_bits(),
            (Cell::LocalDateTime(ours), Cell::LocalDateTime(theirs)) => ours == theirs,
            (Cell::Decimal(ours), Cell::Decimal(theirs))
            | (Cell::Text(ours), Cell::Text(theirs))
            | (Cell::Bytes(ours), Cell::Bytes(theirs)) => ours == theirs,
            _ => false,
        }
    }

    #[inline(always)]
    pub fn get(&self, column: usize) -> Value<'a> {
        self.batch.value(self.cells[column])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Column, DataType};

    fn update(before: BeforeImage, values: &[Value]) -> (Batch, Change) {
        let column = |name: &str| Column {
            name: name.into(),
            kind: DataType::Text,
            nullable: true,
        };
        let schema = TableSchema::new(
            TableName::new("shop", "notes"),
            vec![column("id"), column("body")],
            vec![0],
        );
        let mut batch = Batch::default();
        let table = batch.add_table(&schema);
        values.iter().for_each(|value| batch.add_value(*value));
        (
            batch,
            Change {
                before,
                ..Change::new(Op::Update, table, 0, 0)
            },
        )
    }

    #[test]
    fn an_update_without_a_before_image_has_its_old_key_in_the_after_image() {
        let (batch, change) = update(BeforeImage::Absent, &[Value::Text("a"), Value::Unchanged]);
        assert!(batch.before(&change).is_none());
        assert_eq!(batch.old_key(&change).unwrap().get(0), Value::Text("a"));
        assert_eq!(batch.after(&change).unwrap().get(1), Value::Unchanged);
    }

    #[test]
    fn an_appended_change_keeps_its_table_values_and_origin() {
        let mut joined = Batch::default();
        for (id, file) in [("a", "first"), ("bc", "second")] {
            let (mut batch, change) = update(BeforeImage::Absent, &[Value::Text(id), Value::Bytes(id.as_bytes())]);
            let file = Cell::Text(batch.add_text(file));
            let values = batch.add_source_values(&[file]);
            batch.add_origin(SourceInfo {
                values,
                ..SourceInfo::default()
            });
            batch.changes.push(change);
            joined.append(&batch);
        }
        let change = &joined.changes[1];
        let row = joined.after(change).unwrap();
        assert_eq!((row.get(0), row.get(1)), (Value::Text("bc"), Value::Bytes(b"bc")));
        assert_eq!((change.table, change.origin), (1, 1));
        assert_eq!(joined.source_value(&joined.origins[1], 0), Value::Text("second"));
    }

    #[test]
    fn a_before_image_of_only_the_key_shows_a_change_of_key() {
        let values = [Value::Text("a"), Value::Unchanged, Value::Text("b"), Value::Null];
        let (batch, change) = update(BeforeImage::KeyOnly, &values);
        assert_eq!(batch.old_key(&change).unwrap().get(0), Value::Text("a"));
        assert_eq!(batch.after(&change).unwrap().get(0), Value::Text("b"));
        assert_eq!(batch.after(&change).unwrap().get(1), Value::Null);
    }
}
