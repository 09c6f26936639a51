//! A deletion carries what is needed to delete a stored row from the sink's reader to its writer.

use std::collections::HashSet;

use serde_json::Value;
use tailrace_change::TableSchema;
use tailrace_columns::Rules;
use tailrace_format_json::{self as json, Scanner};

#[derive(Debug, PartialEq, Eq)]
pub struct Deletion<'a> {
    pub key: Option<&'a [u8]>,
    /// The row was stored with this schema.
    pub schema: Option<&'a [u8]>,
    /// The row's JSON text lacks its closing brace.
    pub row: &'a [u8],
}

/// A part that is absent has this in place of its length.
const ABSENT: u32 = u32::MAX;

impl<'a> Deletion<'a> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let length = |part: Option<&[u8]>| part.map_or(ABSENT, |part| part.len() as u32).to_le_bytes();
        let (key, schema) = (self.key.unwrap_or_default(), self.schema.unwrap_or_default());
        [&length(self.key)[..], key, &length(self.schema), schema, self.row].concat()
    }

    pub fn from_bytes(bytes: &'a [u8]) -> Option<Self> {
        let (key, rest) = split_part(bytes)?;
        let (schema, row) = split_part(rest)?;
        Some(Self { key, schema, row })
    }
}

fn split_part(bytes: &[u8]) -> Option<(Option<&[u8]>, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    match u32::from_le_bytes(*length) {
        ABSENT => Some((None, rest)),
        length => rest
            .split_at_checked(length as usize)
            .map(|(part, rest)| (Some(part), rest)),
    }
}

/// A stored row may be older than a rule, and nothing says whether a value in it has been masked. So its delete keeps
/// only the columns that the table has now and that no rule hides.
pub struct Redactor {
    /// A delete keeps the columns with these quoted names.
    shown: HashSet<Vec<u8>>,
    /// The last stored schema is cached here, with what is left of it.
    schema: (Vec<u8>, Vec<u8>),
    row: Vec<u8>,
}

impl Redactor {
    /// This function returns `None` if no rule concerns the table.
    pub fn new(rules: &Rules, table: &TableSchema) -> Option<Self> {
        if !rules.concern(&table.name, &table.aliases) {
            return None;
        }
        let names = table.columns.iter().map(|column| &column.name);
        let shown = names
            .filter(|name| !rules.hides(&table.name, &table.aliases, name))
            .map(|name| json::quoted(name));
        Some(Self {
            shown: shown.collect(),
            schema: Default::default(),
            row: Vec::new(),
        })
    }

    /// This method takes and returns the parts of a [`Deletion`].
    pub fn redact(&mut self, schema: Option<&[u8]>, row: &[u8]) -> Option<(Option<&[u8]>, &[u8])> {
        let closed = [row, b"}"].concat();
        let mut removed = Vec::new();
        self.row = vec![b'{'];
        Scanner::new(&closed).object(|name, scanner| {
            let value = scanner.value()?;
            if self.shown.contains(name) {
                json::separate(&mut self.row);
                self.row.extend([name, b":", value].concat());
            } else {
                removed.push(name);
            }
            Some(())
        })?;
        if let Some(stored) = schema.filter(|stored| **stored != self.schema.0) {
            self.schema = (stored.to_vec(), without_fields(stored, &removed)?);
        }
        Some((schema.map(|_| &self.schema.1[..]), &self.row))
    }
}

/// The schema is an envelope's, or that of a flattened row.
fn without_fields(schema: &[u8], removed: &[&[u8]]) -> Option<Vec<u8>> {
    let is_kept = |field: &Value| {
        !field["field"]
            .as_str()
            .is_some_and(|name| removed.contains(&&json::quoted(name)[..]))
    };
    let mut schema: Value = serde_json::from_slice(schema).ok()?;
    let is_envelope = schema["name"].as_str().is_some_and(|name| name.ends_with(".Envelope"));
    let fields = schema.get_mut("fields")?.as_array_mut()?;
    if is_envelope {
        for image in fields
            .iter_mut()
            .filter(|part| part["field"] == "before" || part["field"] == "after")
        {
            image.get_mut("fields")?.as_array_mut()?.retain(is_kept);
        }
    } else {
        fields.retain(is_kept);
    }
    serde_json::to_vec(&schema).ok()
}
