//! This module reads the values that hold others: arrays and hstore.

use std::borrow::Cow;

use serde_json::{Map, Value as Json};
use tailrace_change::{ArrayBuilder, ArrayItem, Batch, DataType, Value};

pub fn array(text: &str, element: &DataType) -> Option<ArrayBuilder> {
    let (mut array, mut scratch) = (ArrayBuilder::new(text), Batch::default());
    // Bounds that do not start at 1 come first, and stay only in the text.
    let mut rest = &text[text.find('{')?..];
    while let Some(first) = rest.bytes().next() {
        match first {
            b'{' => array.push(ArrayItem::Open),
            b'}' => array.push(ArrayItem::Close),
            b',' => {}
            _ => {
                let value = match take_element(&mut rest)? {
                    Some(text) => super::cell(element, &text, &mut scratch).map(|cell| scratch.value(cell))?,
                    None => Value::Null,
                };
                array.push(ArrayItem::Element(value));
                continue;
            }
        }
        rest = &rest[1..];
    }
    Some(array)
}

pub fn hstore_as_json(mut rest: &str) -> Option<String> {
    let mut pairs = Map::new();
    while !rest.is_empty() {
        let key = take_element(&mut rest)??;
        rest = rest.strip_prefix("=>")?;
        pairs.insert(key.into(), take_element(&mut rest)?.into());
        rest = rest.strip_prefix(", ").unwrap_or(rest);
    }
    Some(Json::Object(pairs).to_string())
}

/// This function passes one element, which is `None` if it is NULL.
fn take_element<'a>(rest: &mut &'a str) -> Option<Option<Cow<'a, str>>> {
    let Some(quoted) = rest.strip_prefix('"') else {
        let plain;
        (plain, *rest) = rest.split_at(rest.find([',', '}']).unwrap_or(rest.len()));
        return Some((plain != "NULL").then_some(plain.into()));
    };
    let (mut text, mut letters) = (String::new(), quoted.chars());
    loop {
        match letters.next()? {
            '"' => break,
            '\\' => text.push(letters.next()?),
            letter => text.push(letter),
        }
    }
    *rest = letters.as_str();
    Some(Some(text.into()))
}

#[cfg(test)]
mod tests {
    use tailrace_change::Array;

    use super::*;

    #[test]
    fn quotes_keep_text_apart_from_null_and_from_braces() {
        let built = array(r#"[0:0][1:3]={{NULL,"NULL","a\"},\\"}}"#, &DataType::Text).unwrap();
        let values = [Value::Null, Value::Text("NULL"), Value::Text("a\"},\\")].map(ArrayItem::Element);
        let expected = [&[ArrayItem::Open; 2], &values[..], &[ArrayItem::Close; 2]].concat();
        assert_eq!(Vec::from_iter(Array::of(built.as_bytes())), expected);
        assert_eq!(
            hstore_as_json(r#""a"=>NULL, "b=>"=>"\"""#).unwrap(),
            r#"{"a":null,"b=>":"\""}"#
        );
    }
}
