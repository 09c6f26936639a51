//! This module words the queries that read one table. Only the server ever compares keys, so its collations decide the
//! order.

use tailrace_change::{DataType, Error, ErrorKind, Result};
use tailrace_copy::{Key, KeyPart, KeyRange, Table};

use crate::catalog::{self, Catalog, signature_query};
use crate::decode::ColumnType;
use crate::stream::KeyText;
use crate::wire::{Host, fields, literal, quote, quote_table};

pub struct Definition {
    pub types: Vec<ColumnType>,
    /// The first row of each query must hold this.
    pub signature: String,
    /// These statements lock the table, and then give its signature.
    preamble: String,
    from: String,
    selected: String,
    key: Vec<KeyColumn>,
}

struct KeyColumn {
    index: usize,
    name: String,
    type_name: String,
    is_integer: bool,
}

impl KeyColumn {
    /// A stored position is input like any other, so each part of it stays a value.
    fn value(&self, text: &str) -> String {
        format!("{}::{}", literal(text), self.type_name)
    }

    fn part(&self, text: Option<&[u8]>) -> KeyPart {
        let text = String::from_utf8_lossy(text.unwrap_or_default()).into_owned();
        if self.is_integer {
            KeyPart::Number(text)
        } else {
            KeyPart::Plain(text)
        }
    }
}

/// This function fails unless a copy would see all of the table that the sink needs.
pub fn require_readable(table: &catalog::Table, host: &Host) -> Result<()> {
    let (name, user) = (table.name(), quote(&host.login.user()));
    let is_needed = |index: usize| {
        table.key.contains(&index) || !host.config().unused_columns.covers(&name, &table.columns[index].name)
    };
    let (cause, fix) = if table.hides_rows {
        (
            "row security may hide some of its rows from a copy".into(),
            format!("ALTER ROLE {user} BYPASSRLS;"),
        )
    } else if !table.has_schema_usage {
        (
            "the role may not use its schema".into(),
            format!("GRANT USAGE ON SCHEMA {} TO {user};", quote(&name.database)),
        )
    } else if let Some(index) =
        (0..table.columns.len()).find(|index| !table.columns[*index].is_readable && is_needed(*index))
    {
        let cause = format!("the role may not read its column {}", table.columns[index].name);
        (cause, format!("GRANT SELECT ON {} TO {user};", quote_table(&name)))
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::PermissionDenied, cause, fix))
}

impl Definition {
    pub fn of(catalog: &Catalog, table: &catalog::Table, host: &Host) -> Result<Table<Self>> {
        if let Some(problem) = &table.problem {
            return Err(problem.clone());
        }
        require_readable(table, host)?;
        let name = quote_table(&table.name());
        // The rows of a table's heirs come under their own names.
        let from = format!(
            "{}{name} AS t",
            if table.relation.is_partitioned { "" } else { "ONLY " }
        );
        let types = Vec::from_iter(
            table
                .columns
                .iter()
                .map(|column| catalog.types.of(column.type_oid, column.modifier)),
        );
        let selected = |column: &catalog::Column| {
            if column.is_readable {
                format!("t.{}", quote(&column.name))
            } else {
                "NULL".into()
            }
        };
        let key_column = |index: &usize| KeyColumn {
            index: *index,
            name: selected(&table.columns[*index]),
            type_name: table.columns[*index].type_name.clone(),
            is_integer: matches!(types[*index].kind, DataType::Int { .. }),
        };
        let key = Vec::from_iter(table.key.iter().map(key_column));
        // Without its own operators, a key of an extension's type would be compared in another order than it is sorted in.
        let path: String = table
            .operator_schemas
            .iter()
            .map(|schema| format!(", {}", quote(schema)))
            .collect();
        let signature = signature_query(&format!("{}::regclass", literal(&name)));
        let terms = table.key.iter().map(|index| &table.columns[*index]);
        let terms =
            Vec::from_iter(terms.map(|column| format!("{} {} {}", column.number, column.type_name, column.collation)));
        Ok(Table {
            schema: catalog.schema_of(table).into(),
            key_signature: format!("{}: {}", table.relation.oid, terms.join(", ")),
            details: Self {
                preamble: format!(
                    "SELECT FROM {from} LIMIT 0; SELECT {signature}; SET LOCAL search_path = pg_catalog{path};"
                ),
                signature: table.signature.clone(),
                selected: Vec::from_iter(table.columns.iter().map(selected)).join(", "),
                from,
                types,
                key,
            },
        })
    }

    pub fn select(&self, more_columns: &str, clauses: &str) -> String {
        format!(
            "{} SELECT {}{more_columns} FROM {} {clauses}",
            self.preamble, self.selected, self.from
        )
    }

    pub fn select_key(&self, clauses: &str) -> String {
        format!(
            "{} SELECT {} FROM {} {clauses}",
            self.preamble,
            self.order(""),
            self.from
        )
    }

    /// Each row ends with its key's number in the list, from 1. The method returns `None` for keys of another width.
    pub fn select_keys(&self, keys: &[KeyText]) -> Option<String> {
        if self.key.is_empty() || keys.is_empty() || keys.iter().any(|key| key.len() != self.key.len()) {
            return None;
        }
        let row = |(key, number): (&KeyText, usize)| {
            let values: String = self
                .key
                .iter()
                .zip(key)
                .map(|(column, text)| format!(", {}", column.value(text)))
                .collect();
            format!("({number}{values})")
        };
        let rows = Vec::from_iter(keys.iter().zip(1..).map(row)).join(", ");
        let equal = Vec::from_iter(
            self.key
                .iter()
                .zip(2..)
                .map(|(column, nth)| format!("{} = k.column{nth}", column.name)),
        );
        Some(self.select(
            ", k.column1",
            &format!(
                "JOIN (VALUES {rows}) AS k ON {} ORDER BY k.column1",
                equal.join(" AND ")
            ),
        ))
    }

    pub fn key_number_of(row: &[u8]) -> Option<usize> {
        str::from_utf8(fields(row).last()??).ok()?.parse().ok()
    }

    pub fn order(&self, direction: &str) -> String {
        Vec::from_iter(self.key.iter().map(|column| format!("{}{direction}", column.name))).join(", ")
    }

    pub fn in_order(&self, range: &KeyRange) -> String {
        let compare = |operator: &str, bound: &Key| {
            let terms = self.key.iter().zip(bound).map(|(column, part)| {
                let (KeyPart::Number(text) | KeyPart::Plain(text) | KeyPart::Hex(text)) = part;
                (column.name.as_str(), column.value(text))
            });
            let (names, values): (Vec<_>, Vec<_>) = terms.unzip();
            if names.is_empty() {
                "true".into()
            } else {
                format!("({}) {operator} ({})", names.join(", "), values.join(", "))
            }
        };
        format!(
            "WHERE {} AND {} ORDER BY {}",
            compare(">", &range.after),
            compare("<=", &range.upto),
            self.order("")
        )
    }

    /// The row is one of [`Self::select`].
    pub fn cursor_at(&self, row: &[u8]) -> Key {
        self.key
            .iter()
            .map(|column| column.part(fields(row).nth(column.index).flatten()))
            .collect()
    }

    /// The row is one of [`Self::select_key`].
    pub fn key_in(&self, row: &[u8]) -> Key {
        self.key
            .iter()
            .zip(fields(row))
            .map(|(column, text)| column.part(text))
            .collect()
    }
}
