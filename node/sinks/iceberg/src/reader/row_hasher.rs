//! This module turns columns of Arrow into keys and hashes. Both sides of a comparison pass through here.

use std::borrow::Cow;
use std::fmt::Write;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, StringArray};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::DataType as ArrowType;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::NULL_HASH;
use xxhash_rust::xxh3::xxh3_64;

use super::target::StoredSchema;
use crate::error::cannot;
use crate::schema::{SHARD, SOURCE};

const FORMAT: &FormatOptions = &FormatOptions::new();

struct Column<'a> {
    array: &'a dyn Array,
    hashes: Vec<u64>,
    texts: Option<&'a StringArray>,
    formatter: ArrayFormatter<'a>,
}

/// The hasher reads the rows of some columns. The buffers hold one row's image at a time.
pub struct RowHasher<'a> {
    columns: Vec<Column<'a>>,
    pub key: String,
    pub values: Vec<u64>,
}

impl<'a> RowHasher<'a> {
    pub fn of(arrays: &'a [ArrayRef]) -> Result<Self> {
        let column = |array: &'a ArrayRef| {
            let formatter = ArrayFormatter::try_new(array, FORMAT).map_err(cannot("compare values"))?;
            Ok(Column {
                array,
                hashes: hashes(array)?,
                texts: array.as_string_opt(),
                formatter,
            })
        };
        Ok(Self {
            columns: arrays.iter().map(column).collect::<Result<_>>()?,
            key: String::new(),
            values: Vec::new(),
        })
    }

    /// This method returns a value of the array at this position as text, unless it is NULL.
    pub fn text(&self, row: usize, position: usize) -> Option<Cow<'a, str>> {
        let column = Some(&self.columns[position]).filter(|it| it.array.is_valid(row))?;
        match column.texts {
            Some(texts) => Some(texts.value(row).into()),
            None => column.formatter.value(row).try_to_string().ok().map(Into::into),
        }
    }

    /// `positions` says which of the arrays has each of the shape's columns. Returns whether a key column that may not
    /// be NULL is.
    pub fn load(
        &mut self,
        row: usize,
        stored_schema: &StoredSchema,
        positions: &[Option<usize>],
        shard: &str,
        source: Option<&str>,
    ) -> bool {
        let Self { columns, key, values } = self;
        values.clear();
        values.extend(
            positions
                .iter()
                .map(|position| position.map_or(NULL_HASH, |it| columns[it].hashes[row])),
        );
        key.clear();
        let mut is_incomplete = false;
        for index in &stored_schema.key {
            let definition = &stored_schema.source.columns[*index];
            key.extend([&*definition.name, "="]);
            // Writing to a string fails only for a time beyond the calendar, which its hash then stands for.
            let is_written = match positions[*index]
                .map(|it| &columns[it])
                .filter(|it| it.array.is_valid(row))
            {
                Some(Column { texts: Some(texts), .. }) => write!(key, "{:?}", texts.value(row)).is_ok(),
                Some(column) => column.formatter.value(row).write(key).is_ok(),
                None => {
                    is_incomplete |= !definition.nullable;
                    write!(key, "NULL").is_ok()
                }
            };
            if !is_written {
                let _ = write!(key, "#{:x}", values[*index]);
            }
            key.push_str(", ");
        }
        if !stored_schema.key.is_empty() {
            key.extend([SHARD, "=", shard]);
            if let Some(source) = source {
                key.extend([", ", SOURCE, "=", source]);
            }
        }
        is_incomplete
    }
}

fn hash(bytes: &[u8]) -> u64 {
    xxh3_64(bytes).max(NULL_HASH + 1)
}

fn each<T>(values: impl Iterator<Item = Option<T>>, hash: impl Fn(T) -> u64) -> Vec<u64> {
    values.map(|value| value.map_or(NULL_HASH, &hash)).collect()
}

fn whole<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &dyn Array) -> Vec<u64> {
    each(array.as_primitive::<T>().iter(), |number| {
        hash(&Into::<i128>::into(number).to_le_bytes())
    })
}

fn real<T: ArrowPrimitiveType<Native: Into<f64>>>(array: &dyn Array) -> Vec<u64> {
    each(array.as_primitive::<T>().iter(), |number| {
        hash(&Into::<f64>::into(number).to_le_bytes())
    })
}

/// A value keeps its hash when its field is widened.
fn hashes(array: &dyn Array) -> Result<Vec<u64>> {
    Ok(match array.data_type() {
        ArrowType::Boolean => each(array.as_boolean().iter(), |bit| hash(&[bit.into()])),
        ArrowType::Int32 => whole::<Int32Type>(array),
        ArrowType::Int64 => whole::<Int64Type>(array),
        ArrowType::Date32 => whole::<Date32Type>(array),
        ArrowType::Timestamp(arrow_schema::TimeUnit::Microsecond, _) => whole::<TimestampMicrosecondType>(array),
        ArrowType::Decimal128(..) => whole::<Decimal128Type>(array),
        ArrowType::Float32 => real::<Float32Type>(array),
        ArrowType::Float64 => real::<Float64Type>(array),
        ArrowType::Utf8 => each(array.as_string::<i32>().iter(), |text| hash(text.as_bytes())),
        ArrowType::LargeBinary => each(array.as_binary::<i64>().iter(), hash),
        ArrowType::Struct(_) => {
            let mut sums = vec![NULL_HASH; array.len()];
            for part in ["wkb", "srid"]
                .into_iter()
                .filter_map(|name| array.as_struct().column_by_name(name))
            {
                for (sum, part) in sums.iter_mut().zip(hashes(part)?) {
                    *sum = sum.wrapping_add(part);
                }
            }
            let present = sums
                .into_iter()
                .enumerate()
                .map(|(row, sum)| array.is_valid(row).then_some(sum));
            each(present, |sum| hash(&sum.to_le_bytes()))
        }
        other => {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("values of type {other} cannot be compared"),
                "Drop that column.",
            ));
        }
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Int32Array, Int64Array};
    use tailrace_change::{DataType, TableName, TableSchema};

    use super::*;

    #[test]
    fn a_widened_value_keeps_its_image_and_no_row_allocates() {
        const ROWS: usize = 10_000;
        let column = |name: &str, kind| tailrace_change::Column {
            name: name.into(),
            kind,
            nullable: false,
        };
        let columns = vec![
            column(
                "id",
                DataType::Int {
                    bytes: 4,
                    unsigned: false,
                },
            ),
            column("name", DataType::Text),
        ];
        let source = TableSchema::new(TableName::new("d", "t"), columns, vec![0, 1]);
        let stored_schema = StoredSchema {
            source,
            columns: Vec::new(),
            key: vec![0, 1],
        };
        let names: ArrayRef = Arc::new(StringArray::new_repeated("a, \"b", ROWS));
        let narrow = [
            Arc::new(Int32Array::from_iter_values(0..ROWS as i32)) as ArrayRef,
            names.clone(),
        ];
        let wide = [
            Arc::new(Int64Array::from_iter_values(0..ROWS as i64)) as ArrayRef,
            names,
        ];
        let counted = allocation_counter::measure(|| {
            let mut sides = [&narrow, &wide].map(|arrays| RowHasher::of(arrays).unwrap());
            for row in 0..ROWS {
                sides
                    .iter_mut()
                    .for_each(|side| _ = side.load(row, &stored_schema, &[Some(0), Some(1)], "s1", None));
                assert_eq!((&sides[0].key, &sides[0].values), (&sides[1].key, &sides[1].values));
            }
            assert_eq!(sides[0].key, r#"id=9999, name="a, \"b", _shard=s1"#);
        });
        assert!(counted.count_total < 50, "{} allocations", counted.count_total);
    }
}
