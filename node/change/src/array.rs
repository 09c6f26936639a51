//! An array is stored as one `Bytes` cell. It holds the source's own text, which loses nothing, and then the elements as
//! values, for formats that write each by its type.

use crate::{LocalDateTime, Value};

const OPEN: u8 = 0;
const CLOSE: u8 = 1;
const NULL: u8 = 2;
const INT: u8 = 3;
const UINT: u8 = 4;
const FLOAT: u8 = 5;
const DOUBLE: u8 = 6;
const DECIMAL: u8 = 7;
const TEXT: u8 = 8;
const BYTES: u8 = 9;
const LOCAL: u8 = 10;
const MICROS: u8 = 11;

/// An array's items start with `Open` and end with `Close`. Each further dimension nests another such pair.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ArrayItem<'a> {
    Open,
    Close,
    Element(Value<'a>),
}

pub struct ArrayBuilder(Vec<u8>);

impl ArrayBuilder {
    pub fn new(text: &str) -> Self {
        let mut builder = Self(Vec::with_capacity(text.len() * 3));
        builder.put_bytes(TEXT, text.as_bytes());
        builder
    }

    pub fn push(&mut self, item: ArrayItem) {
        let value = match item {
            ArrayItem::Open => return self.0.push(OPEN),
            ArrayItem::Close => return self.0.push(CLOSE),
            ArrayItem::Element(value) => value,
        };
        match value {
            Value::Null | Value::Unchanged | Value::ZeroTimestamp => self.0.push(NULL),
            Value::Int(int) => self.put(INT, int as u64),
            Value::UInt(int) => self.put(UINT, int),
            Value::Float(float) => self.put(FLOAT, float.to_bits().into()),
            Value::Double(float) => self.put(DOUBLE, float.to_bits()),
            Value::Decimal(digits) => self.put_bytes(DECIMAL, digits.as_bytes()),
            Value::Text(text) => self.put_bytes(TEXT, text.as_bytes()),
            Value::Bytes(bytes) => self.put_bytes(BYTES, bytes),
            Value::Micros(micros) => self.put(MICROS, micros as u64),
            Value::LocalDateTime(time) => match time.epoch_micros() {
                Some(micros) => self.put(LOCAL, micros as u64),
                None => self.0.push(NULL),
            },
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    fn put(&mut self, tag: u8, word: u64) {
        self.0.push(tag);
        self.0.extend(word.to_le_bytes());
    }

    fn put_bytes(&mut self, tag: u8, bytes: &[u8]) {
        self.put(tag, bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }
}

/// This type reads what an [`ArrayBuilder`] has made, and iterates over its items.
#[derive(Clone)]
pub struct Array<'a> {
    pub text: &'a str,
    rest: &'a [u8],
}

impl<'a> Array<'a> {
    pub fn of(bytes: &'a [u8]) -> Self {
        let mut array = Self { text: "", rest: bytes };
        if let Some(ArrayItem::Element(Value::Text(text))) = array.next() {
            array.text = text;
        }
        array
    }

    fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.rest.split_off(..length as usize)
    }
}

impl<'a> Iterator for Array<'a> {
    type Item = ArrayItem<'a>;

    fn next(&mut self) -> Option<ArrayItem<'a>> {
        let tag = match *self.rest.split_off_first()? {
            OPEN => return Some(ArrayItem::Open),
            CLOSE => return Some(ArrayItem::Close),
            NULL => return Some(ArrayItem::Element(Value::Null)),
            tag => tag,
        };
        let word = u64::from_le_bytes(self.take(8)?.try_into().ok()?);
        Some(ArrayItem::Element(match tag {
            INT => Value::Int(word as i64),
            UINT => Value::UInt(word),
            FLOAT => Value::Float(f32::from_bits(word as u32)),
            DOUBLE => Value::Double(f64::from_bits(word)),
            DECIMAL => Value::Decimal(str::from_utf8(self.take(word)?).ok()?),
            TEXT => Value::Text(str::from_utf8(self.take(word)?).ok()?),
            BYTES => Value::Bytes(self.take(word)?),
            LOCAL => Value::LocalDateTime(LocalDateTime::from_epoch_micros(word as i64)),
            _ => Value::Micros(word as i64),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_gives_back_its_text_and_each_kind_of_element() {
        let values = [
            Value::Null,
            Value::Int(-1),
            Value::UInt(u64::MAX),
            Value::Float(0.1),
            Value::Double(-0.1),
            Value::Decimal("1.50"),
            Value::Text("é"),
            Value::Bytes(&[0, 255]),
            Value::LocalDateTime(LocalDateTime::from_epoch_micros(-5)),
            Value::Micros(i64::MIN),
        ];
        let items = [
            &[ArrayItem::Open],
            &values.map(ArrayItem::Element)[..],
            &[ArrayItem::Close],
        ]
        .concat();
        let mut builder = ArrayBuilder::new("{…}");
        items.iter().for_each(|item| builder.push(*item));
        let array = Array::of(builder.as_bytes());
        assert_eq!(array.text, "{…}");
        assert_eq!(Vec::from_iter(array), items);
    }
}
