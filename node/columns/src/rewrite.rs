//! This module applies the rules to rows, in place and with no allocation for a row.

use std::sync::Arc;

use tailrace_change::{Batch, BeforeImage, Cell, Column, DataType, Op, Result, Span, TableSchema};

use crate::hash::MAX_DIGITS;
use crate::{Rules, Treatment};

/// This type returns the columns by which a sink keys or routes a table's rows.
type KeyColumns = Box<dyn Fn(&TableSchema) -> Vec<usize> + Send + Sync>;

/// A sink that takes rows describes its keys with this.
pub struct SinkKeys {
    pub columns: KeyColumns,
    /// An error gives this advice on how the sink can be given another key.
    pub other_way: &'static str,
}

impl SinkKeys {
    /// The sink keys each row as its source does.
    pub fn of_source() -> Self {
        Self {
            columns: Box::new(|table| table.key.clone()),
            other_way: "give the table another key",
        }
    }
}

/// The output decides how much of the rules is left to what follows the masker.
pub enum Output {
    /// The format applies them all as it encodes.
    Encoded,
    /// The format leaves columns out, since it may filter rows by them first.
    Filtered,
    /// The sink gets only what may be shown.
    Stored(SinkKeys),
}

/// A rewrite lists the columns that stay, each with its place in the source's row.
pub struct Rewrite {
    columns: Vec<(usize, Option<Treatment>)>,
    width: usize,
    longest_mask: usize,
}

impl Rewrite {
    /// This function returns `None` if the rows stay as they are.
    pub fn plan(rules: &Rules, output: &Output, table: &TableSchema) -> Result<Option<Self>> {
        let (sink_key, other_way) = match output {
            Output::Encoded => return Ok(None),
            Output::Filtered => (Vec::new(), ""),
            Output::Stored(keys) => ((keys.columns)(table), keys.other_way),
        };
        let mut rewrite = Self {
            columns: Vec::new(),
            width: table.columns.len(),
            longest_mask: 0,
        };
        for column in 0..table.columns.len() {
            let treatment = if sink_key.contains(&column) {
                rules.in_key(table, column, other_way)?.map(Treatment::Hash)
            } else if table.key.contains(&column) {
                in_source_key(rules, output, table, column)?
            } else {
                rules.in_row(table, column)?
            };
            match treatment {
                Some(Treatment::Exclude) if matches!(output, Output::Filtered) => rewrite.columns.push((column, None)),
                Some(Treatment::Exclude) => {}
                treatment => {
                    if let Some(Treatment::Mask(length)) = treatment {
                        rewrite.longest_mask = rewrite.longest_mask.max(length);
                    }
                    rewrite.columns.push((column, treatment));
                }
            }
        }
        let is_plain = rewrite.columns.len() == rewrite.width && rewrite.columns.iter().all(|(_, it)| it.is_none());
        Ok((!is_plain).then_some(rewrite))
    }

    /// This method returns the table that the rewritten rows belong to.
    pub fn table(&self, source: &TableSchema, output: &Output) -> Arc<TableSchema> {
        let column = |(index, treatment): &(usize, Option<Treatment>)| {
            let Column { name, kind, nullable } = source.columns[*index].clone();
            // The labels of an ENUM are among its values, and what is left of JSON is no JSON.
            Column {
                name,
                kind: if treatment.is_some() && kind.is_text() {
                    DataType::Text
                } else {
                    kind
                },
                nullable,
            }
        };
        let place = |index: &usize| self.columns.iter().position(|(own, _)| own == index);
        let tells_rows_apart = |place: &usize| {
            matches!(output, Output::Filtered) || matches!(self.columns[*place].1, None | Some(Treatment::Hash(_)))
        };
        let key: Option<Vec<_>> = source
            .key
            .iter()
            .map(|index| place(index).filter(tells_rows_apart))
            .collect();
        let masked = Vec::from_iter((0..self.columns.len()).filter(|place| self.columns[*place].1.is_some()));
        Arc::new(TableSchema {
            columns: self.columns.iter().map(column).collect(),
            key: key.unwrap_or_default(),
            large: source
                .large
                .iter()
                .filter_map(place)
                .filter(|place| !masked.contains(place))
                .collect(),
            masked,
            ..source.new_version()
        })
    }

    /// This method stores the text that this table's masks share.
    pub fn add_asterisks(&self, batch: &mut Batch) -> Span {
        batch
            .write_text(|out| out.extend(std::iter::repeat_n('*', self.longest_mask)))
            .0
    }

    /// This method rewrites the images of the change with this index. A row only gets narrower, so no cell is
    /// overwritten before it has been read.
    #[inline]
    pub fn apply(&self, batch: &mut Batch, index: usize, asterisks: Span) {
        let change = batch.changes[index];
        let images = match change.op {
            Op::Update if change.before != BeforeImage::Absent => 2,
            Op::Read | Op::Insert | Op::Update | Op::Delete => 1,
            Op::Truncate => 0,
        };
        let first = change.first_cell as usize;
        let mut next = first;
        for image in 0..images {
            for (column, treatment) in &self.columns {
                let cell = batch.cells[first + image * self.width + column];
                let cell = treatment
                    .as_ref()
                    .map_or(cell, |it| mask_cell(it, cell, batch, asterisks));
                batch.cells[next] = cell;
                next += 1;
            }
        }
        if change.is_partial {
            // The rules may have left out every column whose value the source did not send.
            let mut after = batch.cells[first..next].iter().rev().take(self.columns.len());
            batch.changes[index].is_partial = after.any(|cell| matches!(cell, Cell::Unchanged));
        }
    }
}

/// The format may still make partition keys of such a column, and a repair may still find rows by it.
fn in_source_key(rules: &Rules, output: &Output, table: &TableSchema, column: usize) -> Result<Option<Treatment>> {
    let is_filtered = matches!(output, Output::Filtered);
    Ok(match (rules.in_row(table, column)?, rules.in_key(table, column, "")) {
        (Some(Treatment::Hash(_)), Ok(Some(whole))) => Some(Treatment::Hash(whole)),
        (Some(Treatment::Exclude), Ok(Some(whole))) if is_filtered => Some(Treatment::Hash(whole)),
        (Some(Treatment::Truncate(_)), Ok(None)) if is_filtered => None,
        (in_row, _) => in_row,
    })
}

#[inline]
fn mask_cell(treatment: &Treatment, cell: Cell, batch: &mut Batch, asterisks: Span) -> Cell {
    match (treatment, cell) {
        // The sink keeps the value that it has, which the rule has hidden already.
        (_, Cell::Unchanged) => Cell::Unchanged,
        (Treatment::Mask(length), _) => Cell::Text(asterisks.first(*length)),
        (Treatment::Hash(hasher), Cell::Text(span)) => {
            let mut digits = [0; MAX_DIGITS];
            let digest = hasher.hash(batch.text(span), &mut digits);
            Cell::Text(batch.add_text(digest))
        }
        (Treatment::Truncate(length), Cell::Text(span)) => {
            Cell::Text(span.first(first_units(batch.text(span), *length).len()))
        }
        (Treatment::Truncate(length), Cell::Bytes(span)) => Cell::Bytes(span.first(*length)),
        _ => Cell::Null,
    }
}

/// This function counts as Java does, in UTF-16 units, but never splits a character.
pub fn first_units(text: &str, max_units: usize) -> &str {
    let mut units = 0;
    for (at, character) in text.char_indices() {
        units += character.len_utf16();
        if units > max_units {
            return &text[..at];
        }
    }
    text
}
