//! An entry is what the index keeps of a row: its key, and the columns of its foreign keys.

use std::collections::HashMap;

use bytes::{Buf, BufMut};
use mysql_async::Row as QueryRow;
use tailrace_change::{DataType, LocalDateTime, Result, Row, TableSchema, Value};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::graph::{Collation, ColumnId, GraphTable};
use crate::server::Session;
use crate::sql::{hex, quote, text_literal};

const WEIGHTS_AT_ONCE: usize = 500;

const NULL: u8 = 0;
const INTEGER: u8 = 1;
const DECIMAL: u8 = 2;
const TEXT: u8 = 3;
const BYTES: u8 = 4;
const DATE_TIME: u8 = 5;
const MICROS: u8 = 6;
const FLOAT: u8 = 7;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Field {
    pub column: ColumnId,
    pub is_key: bool,
    /// The bytes are a tag and then the exact value.
    pub value: Vec<u8>,
    /// Values that the server takes for equal have the same weight.
    pub weight: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Entry(pub Vec<Field>);

/// A layout says where a version of a table has the columns that its entries keep.
pub struct Layout(Vec<(usize, ColumnId, bool)>);

impl Layout {
    /// This function returns `None` if a column is missing, as when the graph was read after a rename that the log has
    /// yet to reach.
    pub fn of(table: &TableSchema, member: &GraphTable) -> Option<Self> {
        let ids: Vec<_> = table.columns.iter().map(|column| ColumnId::of(&column.name)).collect();
        // Rows without a key are told apart only by these columns, which is enough to know that a parent has children.
        let mut kept: Vec<_> = table.key.iter().map(|index| (*index, ids[*index], true)).collect();
        for id in member.columns.keys() {
            let index = ids.iter().position(|known| known == id)?;
            if !table.key.contains(&index) {
                kept.push((index, *id, table.key.is_empty()));
            }
        }
        Some(Self(kept))
    }

    pub fn differs(&self, before: Row, after: Row) -> bool {
        self.0.iter().any(|(index, ..)| before.get(*index) != after.get(*index))
    }

    /// Text has the weight of its bytes until [`weigh`] has asked the server.
    pub fn entry(&self, row: Row) -> Entry {
        let field = |&(index, column, is_key): &(usize, ColumnId, bool)| {
            let value = encode(row.get(index));
            let padding = if value[0] == TEXT { b' ' } else { 0 };
            let unpadded = value
                .iter()
                .rposition(|byte| *byte != padding)
                .map_or(1, |last| last + 1);
            Field {
                column,
                is_key,
                weight: xxh3_64(&value[..unpadded]),
                value,
            }
        };
        Entry(self.0.iter().map(field).collect())
    }
}

fn encode(value: Value) -> Vec<u8> {
    let tagged = |tag: u8, bytes: &[u8]| [&[tag], bytes].concat();
    match value {
        // The binlog's rows are whole, so no value is unchanged.
        Value::Null | Value::Unchanged => vec![NULL],
        Value::Int(int) => tagged(INTEGER, &i128::from(int).to_le_bytes()[..9]),
        Value::UInt(int) => tagged(INTEGER, &i128::from(int).to_le_bytes()[..9]),
        Value::Float(float) => tagged(FLOAT, &f64::from(float).to_le_bytes()),
        Value::Double(float) => tagged(FLOAT, &float.to_le_bytes()),
        Value::Decimal(text) => tagged(DECIMAL, text.as_bytes()),
        Value::Text(text) => tagged(TEXT, text.as_bytes()),
        Value::Bytes(bytes) => tagged(BYTES, bytes),
        Value::Micros(micros) => tagged(MICROS, &micros.to_le_bytes()),
        Value::ZeroTimestamp => tagged(MICROS, &0i64.to_le_bytes()),
        Value::LocalDateTime(at) => {
            let time = [at.month, at.day, at.hour, at.minute, at.second];
            tagged(
                DATE_TIME,
                &[&at.year.to_le_bytes()[..], &time, &at.micros.to_le_bytes()].concat(),
            )
        }
    }
}

impl Field {
    pub fn is_null(&self) -> bool {
        self.value[0] == NULL
    }

    pub fn set_null(&mut self) {
        self.value = vec![NULL];
    }

    pub fn text(&self) -> Option<&str> {
        if self.value[0] == TEXT {
            str::from_utf8(&self.value[1..]).ok()
        } else {
            None
        }
    }

    /// This method returns `None` for a value that a query cannot be trusted to find again.
    pub fn decode(&self, kind: &DataType) -> Option<Value<'_>> {
        let mut rest = &self.value[1..];
        Some(match (self.value[0], kind) {
            (INTEGER, DataType::Int { unsigned: true, .. } | DataType::Bit { .. }) => Value::UInt(rest.get_u64_le()),
            (INTEGER, DataType::Int { .. } | DataType::Year) => Value::Int(rest.get_i64_le()),
            (DECIMAL, DataType::Decimal { .. }) => Value::Decimal(str::from_utf8(rest).ok()?),
            (TEXT, DataType::Text) => Value::Text(self.text().filter(|text| !text.contains('\u{FFFD}'))?),
            (TEXT, DataType::Enum { .. }) => Value::Text(self.text().filter(|text| !text.is_empty())?),
            (BYTES, DataType::Bytes) => Value::Bytes(rest),
            (MICROS, DataType::Timestamp { .. }) => {
                Value::Micros(Some(rest.get_i64_le()).filter(|micros| *micros != 0)?)
            }
            (DATE_TIME, DataType::Date | DataType::DateTime { .. }) => {
                let year = rest.get_u16_le();
                let [month, day, hour, minute, second] = [(); 5].map(|()| rest.get_u8());
                let date_time = LocalDateTime {
                    year,
                    month,
                    day,
                    hour,
                    minute,
                    second,
                    micros: rest.get_u32_le(),
                };
                date_time.epoch_days().map(|_| Value::LocalDateTime(date_time))?
            }
            _ => return None,
        })
    }
}

/// The value must come from [`Field::decode`].
pub fn literal(value: Value) -> String {
    match value {
        Value::Int(int) => int.to_string(),
        Value::UInt(int) => int.to_string(),
        Value::Decimal(digits) => digits.to_owned(),
        Value::Text(text) => text_literal(text),
        Value::Bytes(bytes) => format!("x'{}'", hex(bytes)),
        Value::LocalDateTime(date_time) => format!("'{date_time}'"),
        Value::Micros(micros) => format!("'{}'", LocalDateTime::from_epoch_micros(micros)),
        Value::Null | Value::Unchanged | Value::ZeroTimestamp | Value::Float(_) | Value::Double(_) => "NULL".into(),
    }
}

impl Entry {
    pub fn get(&self, column: ColumnId) -> Option<&Field> {
        self.0.iter().find(|field| field.column == column)
    }

    pub fn key_hash(&self) -> u128 {
        let mut hash = Xxh3::new();
        for field in self.0.iter().filter(|field| field.is_key) {
            hash.update(&(field.value.len() as u32).to_le_bytes());
            hash.update(&field.value);
        }
        hash.digest128()
    }

    /// This method returns `None` if a column is NULL, since such a row refers to nothing.
    pub fn weight(&self, columns: &[ColumnId]) -> Option<u64> {
        columns.iter().try_fold(0u64, |weight, column| {
            let field = self.get(*column).filter(|field| !field.is_null())?;
            Some(weight.rotate_left(17).wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ field.weight)
        })
    }

    pub fn differs_in(&self, other: &Self, columns: &[ColumnId]) -> bool {
        columns
            .iter()
            .any(|column| self.get(*column).map(|it| &it.value) != other.get(*column).map(|it| &it.value))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for field in &self.0 {
            out.put_u32(field.column.0);
            out.put_u8(field.is_key.into());
            out.put_u64(field.weight);
            out.put_u32(field.value.len() as u32);
            out.put_slice(&field.value);
        }
        out
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Self {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let column = ColumnId(bytes.get_u32());
            let is_key = bytes.get_u8() == 1;
            let weight = bytes.get_u64();
            let length = bytes.get_u32() as usize;
            fields.push(Field {
                column,
                is_key,
                weight,
                value: bytes[..length].to_vec(),
            });
            bytes.advance(length);
        }
        Self(fields)
    }
}

/// This type collects the fields whose weight only the server can tell.
#[derive(Default)]
pub struct PendingWeights<'a>(HashMap<(&'a Collation, String), Vec<&'a mut u64>>);

impl<'a> PendingWeights<'a> {
    pub fn add(&mut self, entry: &'a mut Entry, member: &'a GraphTable) {
        for field in &mut entry.0 {
            if let (Some(Some(collation)), Some(text)) = (member.columns.get(&field.column), field.text()) {
                let text = text.trim_end_matches(' ').to_owned();
                self.0.entry((collation, text)).or_default().push(&mut field.weight);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// This function gives each field the weight by which its collation compares it.
pub async fn weigh(session: &mut Session, unweighed: PendingWeights<'_>) -> Result<()> {
    let doing = "compare the values of foreign keys";
    let mut texts: Vec<_> = unweighed.0.into_iter().collect();
    for some in texts.chunks_mut(WEIGHTS_AT_ONCE) {
        let mut sql = "SELECT ".to_owned();
        for ((Collation { charset, name }, text), _) in &*some {
            let (text, charset, name) = (text_literal(text), quote(charset), quote(name));
            sql += &format!("WEIGHT_STRING(CONVERT({text} USING {charset}) COLLATE {name}) w,");
        }
        let weights: QueryRow = session.first(doing, sql.trim_end_matches(',')).await?;
        for (index, (_, fields)) in some.iter_mut().enumerate() {
            let weight = weights.get_opt::<Option<Vec<u8>>, _>(index).and_then(Result::ok);
            let weight = xxh3_64(&weight.ok_or_else(|| session.unexpected(doing))?.unwrap_or_default());
            for field in fields {
                **field = weight;
            }
        }
    }
    Ok(())
}
