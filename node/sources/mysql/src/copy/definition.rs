//! A table as the server describes it now, and its rows as a query returns them. Both must come out just as they would
//! from the binlog.

use std::sync::Arc;

use mysql_async::{Row, Value};
use tailrace_change::{Batch, Cell, Column, DataType, Error, LocalDateTime, Result, TableName, TableSchema};

use super::key::{KeyColumn, Order, sort_text_by_bytes};
use crate::decode::{Charset, CharsetRegistry, Reader, compact_json, normalize_decimal};
use crate::server::{Session, is_denied, sees_all_columns};
use crate::sql::{quote, quote_table, text_literal};

pub struct Definition {
    pub table: Arc<TableSchema>,
    pub key: Vec<KeyColumn>,
    /// Changes whenever the key's order might.
    pub key_signature: String,
    /// The columns, then the key's expressions where those differ, and the table.
    pub select: String,
    pub from: String,
    /// Where each key column's value is in a selected row.
    pub key_places: Vec<usize>,
    charsets: Vec<Charset>,
}

/// Name, data type, column type, nullable, key role, precision, scale, fraction digits, character set, collation.
type Described =
    (String, String, String, String, String, Option<u64>, Option<u64>, Option<u8>, Option<String>, Option<String>);

impl Definition {
    /// `None` if there is no such table.
    pub async fn read(session: &mut Session, registry: &CharsetRegistry, name: &TableName) -> Result<Option<Self>> {
        let doing = "read its definition";
        let this_table =
            format!("TABLE_SCHEMA = {} AND TABLE_NAME = {}", text_literal(&name.database), text_literal(&name.table));
        let sql = format!("SELECT TABLE_TYPE FROM information_schema.TABLES WHERE {this_table}");
        let is_versioned = match session.query_patiently::<String>(doing, &sql).await?.first().map(String::as_str) {
            Some("BASE TABLE") => false,
            Some("SYSTEM VERSIONED") => true,
            Some(_) => return Ok(None),
            // The server also hides a table that may not be read, and that must not pass for an empty one.
            None if is_denied(session, name).await? => return Err(lacks_grant(session, name, "it")),
            None => return Ok(None),
        };
        let config = session.host.login.config.clone();
        let unreadable = unreadable_columns(session, name, &this_table).await?;
        let sql = format!(
            "SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, IS_NULLABLE, COLUMN_KEY, NUMERIC_PRECISION, NUMERIC_SCALE, \
             DATETIME_PRECISION, CHARACTER_SET_NAME, COLLATION_NAME FROM information_schema.COLUMNS WHERE {this_table} \
             ORDER BY ORDINAL_POSITION"
        );
        let mut described: Vec<Described> = session.query_patiently(doing, &sql).await?;
        let period = format!(
            "SELECT COLUMN_NAME FROM information_schema.COLUMNS WHERE {this_table} AND GENERATION_EXPRESSION = 'ROW END'"
        );
        let hides_period = is_versioned && session.query_patiently::<String>(doing, &period).await?.is_empty();
        if hides_period {
            described.extend(["row_start", "row_end"].map(period_column));
        }
        let indexes: Vec<Row> =
            session.query_patiently(doing, &format!("SHOW INDEX FROM {}", quote_table(name))).await?;

        let (mut columns, mut charsets, mut selected) = (Vec::new(), Vec::new(), Vec::new());
        for column in &described {
            let is_needed = column.4 == "PRI" || !config.omits(name, &column.0);
            let (kind, is_unreadable) = (kind(column), unreadable.contains(&column.0));
            if is_needed && is_unreadable {
                return Err(lacks_grant(session, name, &format!("its column {}", column.0)));
            } else if column.2.contains("mariadb-5.3") {
                return Err(Error::lasting(
                    format!("column {} has an old storage format, which the binlog does not describe", column.0),
                    "Rebuild the table with ALTER TABLE ... FORCE, or add it to source.exclude_tables.",
                ));
            } else if is_needed && kind.is_none() {
                return Err(Error::lasting(
                    format!("column {} has the type {}, which cannot be copied", column.0, column.2),
                    "Change the column's type, or add the table to source.exclude_tables.",
                ));
            }
            let is_null = is_unreadable || kind.is_none();
            selected.push(if is_null { "NULL".into() } else { quote(&column.0) });
            let nullable = is_null || column.3 == "YES";
            columns.push(Column { name: column.0.clone(), kind: kind.unwrap_or(DataType::Bytes), nullable });
            charsets.push(registry.by_name(&session.host, column.8.as_deref().unwrap_or("binary")).await?);
        }

        // The server lists the primary key first, or the unique index that stands in for it.
        let text = |row: &Row, name: &str| row.get_opt::<String, _>(name).and_then(Result::ok).unwrap_or_default();
        let first_index = indexes.iter().take_while(|row| text(row, "Key_name") == text(&indexes[0], "Key_name"));
        let parts: Option<Vec<(usize, bool)>> = first_index
            .map(|row| {
                described
                    .iter()
                    .position(|column| column.0 == text(row, "Column_name") && column.4 == "PRI")
                    .zip(Some(text(row, "Collation") == "D"))
            })
            .collect();
        let has_key = described.iter().any(|column| column.4 == "PRI");
        let has_primary = indexes.first().is_some_and(|first| text(first, "Key_name") == "PRIMARY");
        let mut parts = parts.unwrap_or_default();
        if parts.is_empty() && (has_key || has_primary) && is_denied(session, name).await? {
            return Err(lacks_grant(session, name, "all columns of its key"));
        }
        if hides_period && !parts.is_empty() {
            parts.push((described.len() - 1, false));
        }
        let prefix = |nth: usize| {
            let part = indexes.get(nth).filter(|part| text(part, "Key_name") == text(&indexes[0], "Key_name"))?;
            text(part, "Sub_part").parse().ok().map(|length| Order::Prefix { length })
        };
        let mut key: Vec<_> = (parts.iter())
            .enumerate()
            .map(|(nth, &(index, descending))| KeyColumn {
                name: columns[index].name.clone(),
                order: prefix(nth).unwrap_or_else(|| order(&columns[index].kind, &described[index])),
                descending,
            })
            .collect();
        sort_text_by_bytes(&mut key);
        let signature = parts.iter().zip(&key).map(|(&(index, descending), column)| {
            let (name, _, column_type, .., collation) = &described[index];
            let name = if matches!(column.order, Order::Prefix { .. }) { &column.expression() } else { name };
            format!(
                "{name} {column_type} {}{}",
                collation.as_deref().unwrap_or_default(),
                if descending { " desc" } else { "" }
            )
        });

        let mut key_places = Vec::new();
        for (column, (index, _)) in key.iter().zip(&parts) {
            key_places.push(if column.order.is_derived() { selected.len() } else { *index });
            selected.extend(column.order.is_derived().then(|| column.expression()));
        }
        // The binlog holds a versioned table's history as rows like any other.
        let mut from = format!("{}{}", quote_table(name), if is_versioned { " FOR SYSTEM_TIME ALL" } else { "" });
        // Left to choose, the server may sort instead, and in some collations that is another order than the index's.
        if !key.is_empty() {
            from += &format!(" FORCE INDEX ({})", quote(&text(&indexes[0], "Key_name")));
        }
        let is_large =
            |index: &usize| ["mediumtext", "longtext", "mediumblob", "longblob"].contains(&&*described[*index].1);
        let table = TableSchema::unshared(name.clone(), columns, parts.iter().map(|(index, _)| *index).collect());
        Ok(Some(Self {
            key_signature: signature.collect::<Vec<_>>().join(", "),
            select: format!("SELECT {} FROM {from}", selected.join(", ")),
            from,
            table: Arc::new(TableSchema { large: (0..described.len()).filter(is_large).collect(), ..table }),
            key,
            key_places,
            charsets,
        }))
    }

    /// Appends a row's cells. `None` if a value is not of its column's type, as after a change of the table.
    pub fn add_cells(&self, row: &Row, batch: &mut Batch) -> Option<()> {
        for (index, (column, charset)) in self.table.columns.iter().zip(&self.charsets).enumerate() {
            let cell = cell(&column.kind, charset, row.as_ref(index)?, batch)?;
            batch.cells.push(cell);
        }
        Some(())
    }
}

/// Grants on single columns pass only where the pipeline leaves columns out, and the account can see which it lacks.
async fn unreadable_columns(session: &mut Session, name: &TableName, this_table: &str) -> Result<Vec<String>> {
    if !is_denied(session, name).await? {
        return Ok(Vec::new());
    } else if !session.host.login.config.omits_any(name) {
        return Err(lacks_grant(session, name, "all of its columns"));
    }
    let sql = format!("SELECT COLUMN_NAME, PRIVILEGES FROM information_schema.COLUMNS WHERE {this_table}");
    let seen: Vec<(String, String)> = session.query_patiently("check its grants", &sql).await?;
    if !sees_all_columns(session, name, &Vec::from_iter(seen.iter().map(|(column, _)| column.clone()))).await? {
        let fix = format!("GRANT REFERENCES ON {} TO {};", quote_table(name), session.host.login.account());
        let cause = "the account cannot see the names of all of its columns, so a copy might lack one that is needed";
        return Err(Error::lasting(cause, fix));
    }
    Ok(seen.into_iter().filter(|(_, privileges)| !privileges.contains("select")).map(|(column, _)| column).collect())
}

fn lacks_grant(session: &Session, name: &TableName, what: &str) -> Error {
    let fix = format!("GRANT SELECT ON {} TO {};", quote_table(name), session.host.login.account());
    Error::lasting(format!("the account may not read {what}"), fix)
}

/// One that MariaDB adds to a versioned table, and leaves out of its description.
fn period_column(name: &str) -> Described {
    let [data_type, column_type, nullable, key_role] = ["timestamp", "timestamp(6)", "NO", ""].map(String::from);
    (name.into(), data_type, column_type, nullable, key_role, None, None, Some(6), None, None)
}

fn kind((_, data_type, column_type, _, _, precision, scale, fraction, ..): &Described) -> Option<DataType> {
    let int = |bytes| DataType::Int { bytes, unsigned: column_type.contains("unsigned") };
    Some(match data_type.as_str() {
        "tinyint" => int(1),
        "smallint" => int(2),
        "mediumint" => int(3),
        "int" => int(4),
        "bigint" => int(8),
        "float" => DataType::Float,
        "double" => DataType::Double,
        "decimal" => DataType::Decimal { precision: (*precision)? as u8, scale: (*scale)? as u8 },
        "bit" => DataType::Bit { bits: (*precision)? as u8 },
        // A query gives only two digits of it, and the binlog four.
        "year" if column_type != "year(2)" => DataType::Year,
        "date" => DataType::Date,
        "datetime" => DataType::DateTime { precision: (*fraction)? },
        "timestamp" => DataType::Timestamp { precision: (*fraction)? },
        "time" => DataType::Time { precision: (*fraction)? },
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "uuid" | "inet4" | "inet6" => {
            DataType::Text
        }
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => DataType::Bytes,
        "enum" => DataType::Enum { labels: labels(column_type) },
        "set" => DataType::Set { labels: labels(column_type) },
        "json" => DataType::Json,
        "point" => DataType::Geometry { point: true },
        "geometry" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon"
        | "geomcollection" | "geometrycollection" => DataType::Geometry { point: false },
        "vector" => DataType::Vector,
        _ => return None,
    })
}

/// From `enum('x,y','o''k')`.
fn labels(column_type: &str) -> Arc<[String]> {
    let mut labels = Vec::new();
    let mut letters = column_type.chars().peekable();
    while letters.any(|letter| letter == '\'') {
        let mut label = String::new();
        while let Some(letter) = letters.next() {
            label.push(match letter {
                '\'' if letters.next_if_eq(&'\'').is_none() => break,
                '\\' => match letters.next() {
                    Some('0') => '\0',
                    Some('n') => '\n',
                    Some('r') => '\r',
                    other => other.unwrap_or(letter),
                },
                _ => letter,
            });
        }
        labels.push(label);
    }
    labels.into()
}

fn order(kind: &DataType, (_, data_type, column_type, .., charset, collation): &Described) -> Order {
    match (kind, charset.clone().zip(collation.clone())) {
        (DataType::Int { .. }, _) => Order::Integer,
        (DataType::Enum { labels }, _) => Order::Enum { labels: labels.len() },
        (DataType::Set { .. } | DataType::Bit { .. } | DataType::Year, _) => Order::Ordinal,
        (DataType::Float | DataType::Double, _) if column_type.contains(',') => Order::Rounded,
        // MariaDB's index pads such a column, and its comparisons do not.
        (DataType::Text, Some((_, collation))) if data_type == "char" && collation.contains("nopad") => {
            Order::Prefix { length: u8::MAX.into() }
        }
        (DataType::Float | DataType::Double | DataType::Decimal { .. }, _) => Order::Number,
        (DataType::Text, Some((charset, collation))) => Order::Collated { charset, collation },
        (DataType::Bytes | DataType::Geometry { .. }, _) => Order::Binary,
        _ => Order::Plain,
    }
}

#[inline]
fn cell(kind: &DataType, charset: &Charset, value: &Value, batch: &mut Batch) -> Option<Cell> {
    Some(match (value, kind) {
        (Value::NULL, _) => Cell::Null,
        (Value::Int(int), DataType::Int { unsigned: true, .. }) => Cell::UInt(*int as u64),
        (Value::UInt(int), DataType::Int { .. }) => Cell::UInt(*int),
        (Value::Int(int), DataType::Int { .. } | DataType::Year) => Cell::Int(*int),
        (Value::Float(float), DataType::Float) => Cell::Float(*float),
        (Value::Double(float), DataType::Double) => Cell::Double(*float),
        (Value::Bytes(bytes), DataType::Text | DataType::Enum { .. } | DataType::Set { .. }) => {
            Cell::Text(batch.write_text(|out| charset.decode(bytes, out)).0)
        }
        (Value::Bytes(bytes), DataType::Bytes | DataType::Geometry { .. } | DataType::Vector) => {
            Cell::Bytes(batch.add_bytes(bytes, 0))
        }
        (Value::Bytes(text), DataType::Decimal { .. }) => {
            Cell::Decimal(batch.write_text(|out| normalize_decimal(text, out)).0)
        }
        (Value::Bytes(text), DataType::Json) => {
            Cell::Text(batch.write_text(|out| compact_json(&String::from_utf8_lossy(text), out)).0)
        }
        (Value::Bytes(bytes), DataType::Bit { .. }) => Cell::UInt(Reader(bytes).big(bytes.len()).ok()?),
        (&Value::Date(year, month, day, hour, minute, second, micros), _) => {
            let date_time = LocalDateTime { year, month, day, hour, minute, second, micros };
            match kind {
                DataType::Timestamp { .. } => Cell::Micros(date_time.epoch_micros().unwrap_or(0)),
                DataType::Date | DataType::DateTime { .. } => Cell::LocalDateTime(date_time),
                _ => return None,
            }
        }
        (&Value::Time(negative, days, hours, minutes, seconds, micros), DataType::Time { .. }) => {
            let seconds =
                ((i64::from(days) * 24 + i64::from(hours)) * 60 + i64::from(minutes)) * 60 + i64::from(seconds);
            Cell::Micros(seconds.checked_mul(1_000_000)?.checked_add(micros.into())? * if negative { -1 } else { 1 })
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn labels_keep_their_quotes_and_commas() {
        assert_eq!(*super::labels(r"enum('x,y','o''k','','a\\b')"), ["x,y", "o'k", "", r"a\b"]);
    }
}
