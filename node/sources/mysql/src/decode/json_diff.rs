//! This module applies the edits that `binlog_row_value_options=PARTIAL_JSON` logs in place of a new value. What an
//! edit does not touch keeps its text, digit for digit.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::{Malformed, Parsed, Reader, jsonb};

const MISFIT: Malformed = Malformed("a partial JSON update does not fit the old value");
const REPLACE: u8 = 0;
const INSERT: u8 = 1;
const REMOVE: u8 = 2;
/// This is deeper than the server lets a document be.
const LONGEST_PATH: u32 = 150;

pub fn apply(mut document: String, edits: &[u8]) -> Parsed<String> {
    let mut edits = Reader(edits);
    while !edits.is_empty() {
        let operation = edits.byte()?;
        let path = str::from_utf8(edits.packed_bytes()?)
            .ok()
            .and_then(|path| path.strip_prefix('$'))
            .ok_or(MISFIT)?;
        let mut value = String::new();
        if operation != REMOVE {
            jsonb::write(edits.packed_bytes()?, &mut value)?;
        }
        document = Edit {
            operation,
            value: &value,
        }
        .at(&document, path, 0)
        .ok_or(MISFIT)?;
    }
    Ok(document)
}

struct Edit<'a> {
    operation: u8,
    value: &'a str,
}

impl Edit<'_> {
    fn at(&self, document: &str, path: &str, depth: u32) -> Option<String> {
        if path.is_empty() {
            return (self.operation == REPLACE).then(|| self.value.to_owned());
        }
        if depth >= LONGEST_PATH {
            return None;
        }
        match path.strip_prefix('[') {
            Some(path) => {
                let (index, rest) = path.split_once(']')?;
                self.in_array(document, index, rest, depth + 1)
            }
            None => self.in_object(document, path.strip_prefix('.')?, depth + 1),
        }
    }

    fn in_array(&self, document: &str, index: &str, rest: &str, depth: u32) -> Option<String> {
        // To a path, anything else is an array of one.
        if !document.starts_with('[') {
            return if matches!(index, "0" | "last") {
                self.at(document, rest, depth)
            } else {
                None
            };
        }
        let items: Vec<&RawValue> = serde_json::from_str(document).ok()?;
        let mut items: Vec<&str> = items.into_iter().map(RawValue::get).collect();
        let index = match index.strip_prefix("last") {
            Some("") => items.len().saturating_sub(1),
            Some(back) => items
                .len()
                .saturating_sub(back.strip_prefix('-')?.parse::<usize>().ok()?.saturating_add(1)),
            None => index.parse().ok()?,
        };
        let edited;
        match (rest, self.operation) {
            ("", INSERT) => items.insert(index.min(items.len()), self.value),
            ("", REMOVE) if index < items.len() => drop(items.remove(index)),
            ("", REMOVE) => return None,
            _ => {
                edited = self.at(items.get(index)?, rest, depth)?;
                items[index] = &edited;
            }
        }
        Some(format!("[{}]", items.join(",")))
    }

    fn in_object(&self, document: &str, path: &str, depth: u32) -> Option<String> {
        let (key, rest) = if path.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(path).into_iter::<String>();
            (strings.next()?.ok()?, &path[strings.byte_offset()..])
        } else {
            let (key, rest) = path.split_at(path.find(['.', '[']).unwrap_or(path.len()));
            (key.to_owned(), rest)
        };
        let members: HashMap<String, &RawValue> = serde_json::from_str(document).ok()?;
        let mut members: HashMap<String, &str> = members.into_iter().map(|(key, value)| (key, value.get())).collect();
        let edited;
        match (rest, self.operation) {
            ("", INSERT) => drop(members.insert(key, self.value)),
            ("", REMOVE) => drop(members.remove(&key)?),
            _ => {
                edited = self.at(members.get(&key)?, rest, depth)?;
                members.insert(key, &edited);
            }
        }
        // The server orders keys by length, and then by their bytes.
        let mut members: Vec<_> = members.into_iter().collect();
        members.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        let mut out = String::from("{");
        for (index, (key, value)) in members.iter().enumerate() {
            out.push_str(if index > 0 { "," } else { "" });
            out += &serde_json::Value::from(&**key).to_string();
            out.push(':');
            out.push_str(value);
        }
        Some(out + "}")
    }
}
