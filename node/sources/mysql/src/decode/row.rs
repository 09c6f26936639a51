//! Row images are read straight into a batch by a plan that is compiled once for each version of a table.

use std::sync::Arc;

use tailrace_change::{Batch, Cell, TableSchema};

use super::mariadb::{Address, inflate};
use super::{Charset, Malformed, Parsed, Reader, decimal, json_diff, jsonb, temporal};

/// A batch addresses its buffers with 32 bits.
const LARGEST_BATCH: usize = u32::MAX as usize;
const NO_LABEL: Malformed = Malformed("an ENUM or SET value has no label");

/// A field says how one column is stored. `prefix` is the width of a value's length.
pub enum Field {
    Int {
        bytes: usize,
        unsigned: bool,
    },
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Bit {
        bytes: usize,
    },
    Year,
    Date,
    DateTime {
        precision: u8,
    },
    Timestamp {
        precision: u8,
    },
    Time {
        precision: u8,
    },
    Text {
        prefix: usize,
        charset: Charset,
        compressed: bool,
    },
    Bytes {
        prefix: usize,
        pad_to: usize,
        compressed: bool,
    },
    Enum {
        bytes: usize,
        labels: Arc<[String]>,
    },
    Set {
        bytes: usize,
        labels: Arc<[String]>,
    },
    Json {
        prefix: usize,
    },
    Address(Address),
}

pub struct RowPlan {
    pub table: Arc<TableSchema>,
    /// The table's columns come first, and then any that are internal to the server.
    fields: Vec<Field>,
    json_columns: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Image {
    Whole,
    /// JSON columns may be edits of the image before it.
    Edited,
}

impl RowPlan {
    pub fn new(table: Arc<TableSchema>, fields: Vec<Field>) -> Self {
        Self {
            table,
            json_columns: fields
                .iter()
                .filter(|field| matches!(field, Field::Json { .. }))
                .count(),
            fields,
        }
    }

    pub fn stored_columns(&self) -> usize {
        self.fields.len()
    }

    /// This method appends one image's cells.
    pub fn read(&self, input: &mut Reader, batch: &mut Batch) -> Parsed<()> {
        self.read_whole(input, batch, |_| {})
    }

    /// This method appends the cells of an update's two images. Most values stay as they were, and are decoded only
    /// once. `widths` is scratch.
    pub fn read_update(
        &self,
        input: &mut Reader,
        after: Image,
        widths: &mut Vec<u32>,
        batch: &mut Batch,
    ) -> Parsed<()> {
        let first_before = batch.cells.len();
        let mut before = input.clone();
        widths.clear();
        self.read_whole(input, batch, |width| widths.push(width as u32))?;
        before.take(self.fields.len().div_ceil(8))?;

        let start = batch.cells.len();
        let shown = self.table.columns.len();
        let has_edits = after == Image::Edited && input.packed()? & 1 == 1;
        let edited = if has_edits {
            input.take(self.json_columns.div_ceil(8))?
        } else {
            &[]
        };
        let nulls = input.take(self.fields.len().div_ceil(8))?;
        let mut json_columns = 0..;
        for (index, (field, width)) in self.fields.iter().zip(&*widths).enumerate() {
            let stored_before = before.take(*width as usize)?;
            let is_edit = has_edits
                && matches!(field, Field::Json { .. })
                && json_columns.next().is_some_and(|nth| bit(edited, nth));
            let cell = if bit(nulls, index) {
                Cell::Null
            } else if is_edit {
                let Some(Cell::Text(before)) = batch.cells[first_before..start].get(index) else {
                    return Err(Malformed("a partial JSON update has no old value"));
                };
                let after = json_diff::apply(batch.text(*before).to_owned(), input.prefixed(4)?)?;
                Cell::Text(batch.add_text(&after))
            } else if field.has_span() && *width > 0 && index < shown && input.0.starts_with(stored_before) {
                // A value's length is fixed or comes first, so no other value starts with its bytes.
                input.take(stored_before.len())?;
                batch.share(first_before + index)
            } else {
                field.read(input, batch)?
            };
            batch.cells.push(cell);
        }
        self.end_image(start, batch)
    }

    /// `on_width` gets the count of bytes that each value took.
    #[inline]
    fn read_whole(&self, input: &mut Reader, batch: &mut Batch, mut on_width: impl FnMut(usize)) -> Parsed<()> {
        let start = batch.cells.len();
        let nulls = input.take(self.fields.len().div_ceil(8))?;
        for (index, field) in self.fields.iter().enumerate() {
            let left = input.0.len();
            let cell = if bit(nulls, index) {
                Cell::Null
            } else {
                field.read(input, batch)?
            };
            batch.cells.push(cell);
            on_width(left - input.0.len());
        }
        self.end_image(start, batch)
    }

    #[inline]
    fn end_image(&self, start: usize, batch: &mut Batch) -> Parsed<()> {
        batch.cells.truncate(start + self.table.columns.len());
        if batch.size() > LARGEST_BATCH {
            Err(Malformed("a row takes more than 4 GiB"))
        } else {
            Ok(())
        }
    }
}

#[inline]
fn bit(bitmap: &[u8], index: usize) -> bool {
    bitmap[index / 8] >> (index % 8) & 1 == 1
}

#[inline]
fn text(batch: &mut Batch, write: impl FnOnce(&mut String) -> Parsed<()>) -> Parsed<tailrace_change::Span> {
    let (span, written) = batch.write_text(write);
    written.map(|()| span)
}

impl Field {
    /// This method says whether its values are kept in a batch's text or bytes.
    #[inline]
    fn has_span(&self) -> bool {
        use Field::*;
        matches!(
            self,
            Decimal { .. } | Text { .. } | Bytes { .. } | Enum { .. } | Set { .. } | Json { .. } | Address(_)
        )
    }

    #[inline(always)]
    fn read(&self, input: &mut Reader, batch: &mut Batch) -> Parsed<Cell> {
        Ok(match self {
            Self::Int { bytes, unsigned: true } => Cell::UInt(input.little(*bytes)?),
            Self::Int { bytes, unsigned: false } => {
                let unused = 64 - 8 * bytes;
                Cell::Int((input.little(*bytes)? as i64) << unused >> unused)
            }
            Self::Float => Cell::Float(f32::from_le_bytes(input.array()?)),
            Self::Double => Cell::Double(f64::from_le_bytes(input.array()?)),
            Self::Decimal { precision, scale } => Cell::Decimal(text(batch, |out| {
                decimal::read(input, *precision, *scale, |digits| out.push_str(digits))
            })?),
            Self::Bit { bytes } => Cell::UInt(input.big(*bytes)?),
            Self::Year => match input.byte()? {
                0 => Cell::Int(0),
                year => Cell::Int(1900 + i64::from(year)),
            },
            Self::Date => Cell::LocalDateTime(temporal::date(input)?),
            Self::DateTime { precision } => Cell::LocalDateTime(temporal::datetime(input, *precision)?),
            Self::Timestamp { precision } => temporal::timestamp(input, *precision)?,
            Self::Time { precision } => Cell::Micros(temporal::time(input, *precision)?),
            Self::Text {
                prefix,
                charset,
                compressed,
            } => {
                let stored = input.prefixed(*prefix)?;
                let inflated = compressed.then(|| inflate(stored)).transpose()?;
                Cell::Text(
                    batch
                        .write_text(|out| charset.decode(inflated.as_deref().unwrap_or(stored), out))
                        .0,
                )
            }
            Self::Bytes {
                prefix,
                pad_to,
                compressed,
            } => {
                let stored = input.prefixed(*prefix)?;
                let inflated = compressed.then(|| inflate(stored)).transpose()?;
                Cell::Bytes(batch.add_bytes(inflated.as_deref().unwrap_or(stored), *pad_to))
            }
            Self::Enum { bytes, labels } => {
                // 0 is what an invalid value becomes outside strict mode.
                let label = match (input.little(*bytes)? as usize).checked_sub(1) {
                    Some(index) => labels.get(index).ok_or(NO_LABEL)?,
                    None => "",
                };
                Cell::Text(batch.add_text(label))
            }
            Self::Set { bytes, labels } => {
                let members = input.little(*bytes)?;
                Cell::Text(text(batch, |out| {
                    let start = out.len();
                    for index in (0..64).filter(|index| members >> index & 1 == 1) {
                        out.push_str(if out.len() > start { "," } else { "" });
                        out.push_str(labels.get(index).ok_or(NO_LABEL)?);
                    }
                    Ok(())
                })?)
            }
            Self::Json { prefix } => Cell::Text(text(batch, |out| jsonb::write(input.prefixed(*prefix)?, out))?),
            Self::Address(address) => {
                let bytes = input.prefixed(1)?;
                Cell::Text(batch.write_text(|out| address.write(bytes, out)).0)
            }
        })
    }
}
