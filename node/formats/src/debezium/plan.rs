//! All of a table's records that does not change from row to row, worked out once for each version of the table.

use std::sync::Arc;

use tailrace_change::{Row, Table};

use super::value::Style;
use crate::Route;
use crate::json::{self, put};

pub struct Plan {
    pub route: Arc<Route>,
    pub row: Object,
    pub key: Option<Object>,
    pub database: Vec<u8>,
    pub table: Vec<u8>,
}

impl Plan {
    pub fn new(prefix: &str, table: &Table) -> Self {
        let topic = format!("{prefix}.{}", table.name);
        let legal = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        let topic = topic.chars().map(|letter| if legal(letter) { letter } else { '_' }).collect();
        Self {
            route: Arc::new(Route { topic, table: table.name.clone() }),
            row: Object::new(table, 0..table.columns.len()),
            key: (!table.key.is_empty()).then(|| Object::new(table, table.key.iter().copied())),
            database: json::quoted(&table.name.database),
            table: json::quoted(&table.name.table),
        }
    }
}

/// Some of a row's columns as a JSON object.
pub struct Object(Vec<Field>);

struct Field {
    /// `{"name":` or `,"name":`
    lead: Vec<u8>,
    column: usize,
    style: Style,
}

impl Object {
    fn new(table: &Table, columns: impl Iterator<Item = usize>) -> Self {
        let fields = columns.enumerate().map(|(nth, index)| {
            let column = &table.columns[index];
            let lead = [if nth == 0 { b"{" } else { b"," }, &json::quoted(&column.name)[..], b":"].concat();
            Field { lead, column: index, style: Style { kind: column.kind.clone(), nullable: column.nullable } }
        });
        Self(fields.collect())
    }

    pub fn write(&self, out: &mut Vec<u8>, row: Option<Row>) {
        let Some(row) = row else { return put(out, "null") };
        for field in &self.0 {
            out.extend_from_slice(&field.lead);
            field.style.write(out, row.get(field.column));
        }
        out.push(b'}');
    }

    pub fn write_in_header(&self, out: &mut Vec<u8>, row: Row) {
        for field in &self.0 {
            out.extend_from_slice(&field.lead);
            field.style.write_in_header(out, row.get(field.column));
        }
        out.push(b'}');
    }

    pub fn differs(&self, before: Row, after: Row) -> bool {
        self.0.iter().any(|field| before.get(field.column) != after.get(field.column))
    }
}
