//! This module fills columns' values into text and JSON that have `${column}` in them.

use serde_json::Value;
use tailrace_change::{Result, Row};
use tailrace_format_json::{self as json, put};

use crate::value::ColumnWriter;

pub type FindColumn<'a> = &'a dyn Fn(&str) -> Result<ColumnWriter>;

/// A template consists of runs of text, each followed by a column.
#[derive(Clone, Default)]
pub struct Template(pub Vec<(String, Option<ColumnWriter>)>);

impl Template {
    pub fn new(mut text: &str, find: FindColumn) -> Result<Self> {
        let mut pieces = Vec::new();
        while let Some((before, rest)) = text.split_once("${")
            && let Some((name, after)) = rest.split_once('}')
        {
            pieces.push((before.to_owned(), Some(find(name)?)));
            text = after;
        }
        pieces.push((text.to_owned(), None));
        Ok(Self(pieces))
    }

    pub fn columns(&self) -> Vec<usize> {
        self.0
            .iter()
            .filter_map(|(_, writer)| Some(writer.as_ref()?.column))
            .collect()
    }

    pub fn fill(&self, out: &mut Vec<u8>, row: Row) {
        for (text, writer) in &self.0 {
            put(out, text);
            if let Some(writer) = writer {
                writer.write_text(out, writer.get(row));
            }
        }
    }
}

/// A document is a JSON value whose strings are templates.
pub enum Document {
    Fixed(String),
    Text(Template),
    Array(Vec<Document>),
    Object(Vec<(String, Document)>),
}

impl Document {
    pub fn new(value: &Value, find: FindColumn) -> Result<Self> {
        let field = |(name, value): (&String, &Value)| Ok((name.clone(), Self::new(value, find)?));
        Ok(match value {
            Value::String(text) => Self::Text(Template::new(text, find)?),
            Value::Array(items) => Self::Array(items.iter().map(|item| Self::new(item, find)).collect::<Result<_>>()?),
            Value::Object(fields) => Self::Object(fields.iter().map(field).collect::<Result<_>>()?),
            fixed => Self::Fixed(fixed.to_string()),
        })
    }

    pub fn write(&self, out: &mut Vec<u8>, row: Row, scratch: &mut Vec<u8>) {
        match self {
            Self::Fixed(text) => put(out, text),
            Self::Text(template) => {
                scratch.clear();
                template.fill(scratch, row);
                json::string(out, &String::from_utf8_lossy(scratch));
            }
            Self::Array(items) => {
                out.push(b'[');
                for item in items {
                    json::separate(out);
                    item.write(out, row, scratch);
                }
                out.push(b']');
            }
            Self::Object(fields) => {
                out.push(b'{');
                for (name, value) in fields {
                    json::name(out, name);
                    value.write(out, row, scratch);
                }
                out.push(b'}');
            }
        }
    }
}
