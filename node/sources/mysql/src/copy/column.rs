//! This module reads what `information_schema` says of a table's columns, and maps their types.

use std::sync::Arc;

use tailrace_change::{DataType, Result};

use super::key::Order;
use crate::server::Session;

#[derive(Default)]
pub struct ColumnInfo {
    pub name: String,
    pub data_type: String,
    pub column_type: String,
    pub is_nullable: bool,
    /// The column is in the primary key, or in the unique index that stands in for it.
    pub is_primary: bool,
    precision: Option<u64>,
    scale: Option<u64>,
    /// A time has this many digits after the point.
    fraction: Option<u8>,
    pub charset: Option<String>,
    pub collation: Option<String>,
}

type InfoRow = (
    String,
    String,
    String,
    String,
    String,
    Option<u64>,
    Option<u64>,
    Option<u8>,
    Option<String>,
    Option<String>,
);

impl ColumnInfo {
    /// This function reads the columns of the table that the condition `this_table` selects, in their order.
    pub async fn read_all(session: &mut Session, doing: &str, this_table: &str) -> Result<Vec<Self>> {
        let rows: Vec<InfoRow> = session.query_slow(doing, &Self::query(this_table)).await?;
        Ok(rows.into_iter().map(Self::of_row).collect())
    }

    pub fn query(this_table: &str) -> String {
        format!(
            "SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, IS_NULLABLE, COLUMN_KEY, NUMERIC_PRECISION, NUMERIC_SCALE, \
             DATETIME_PRECISION, CHARACTER_SET_NAME, COLLATION_NAME FROM information_schema.COLUMNS WHERE {this_table} \
             ORDER BY ORDINAL_POSITION"
        )
    }

    fn of_row(row: InfoRow) -> Self {
        let (name, data_type, column_type, nullable, key_role, precision, scale, fraction, charset, collation) = row;
        let is_nullable = nullable == "YES";
        let is_primary = key_role == "PRI";
        Self {
            name,
            data_type,
            column_type,
            is_nullable,
            is_primary,
            precision,
            scale,
            fraction,
            charset,
            collation,
        }
    }

    /// This function describes a column that MariaDB adds to a versioned table, and leaves out of its description.
    pub fn period(name: &str) -> Self {
        Self {
            name: name.into(),
            data_type: "timestamp".into(),
            column_type: "timestamp(6)".into(),
            fraction: Some(6),
            ..Self::default()
        }
    }

    /// This method says whether a value may have more than 64 KiB.
    pub fn is_large(&self) -> bool {
        ["mediumtext", "longtext", "mediumblob", "longblob"].contains(&self.data_type.as_str())
    }
}

/// This function returns `None` for a type that cannot be copied.
pub fn data_type(column: &ColumnInfo) -> Option<DataType> {
    let ColumnInfo {
        data_type,
        column_type,
        precision,
        scale,
        fraction,
        ..
    } = column;
    let int = |bytes| DataType::Int {
        bytes,
        unsigned: column_type.contains("unsigned"),
    };
    Some(match data_type.as_str() {
        "tinyint" => int(1),
        "smallint" => int(2),
        "mediumint" => int(3),
        "int" => int(4),
        "bigint" => int(8),
        "float" => DataType::Float,
        "double" => DataType::Double,
        "decimal" => DataType::Decimal {
            precision: (*precision)? as u8,
            scale: (*scale)? as u8,
        },
        "bit" => DataType::Bit {
            bits: (*precision)? as u8,
        },
        // A query gives only two digits of it, and the binlog four.
        "year" if column_type != "year(2)" => DataType::Year,
        "date" => DataType::Date,
        "datetime" => DataType::DateTime {
            precision: (*fraction)?,
        },
        "timestamp" => DataType::Timestamp {
            precision: (*fraction)?,
        },
        "time" => DataType::Time {
            precision: (*fraction)?,
        },
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "uuid" | "inet4" | "inet6" => {
            DataType::Text
        }
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => DataType::Bytes,
        "enum" => DataType::Enum {
            labels: labels(column_type),
        },
        "set" => DataType::Set {
            labels: labels(column_type),
        },
        "json" => DataType::Json,
        "point" => DataType::Geometry { point: true },
        "geometry" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon"
        | "geomcollection" | "geometrycollection" => DataType::Geometry { point: false },
        "vector" => DataType::Vector,
        _ => return None,
    })
}

/// This function returns the labels of a type such as `enum('x,y','o''k')`.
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

pub fn order(kind: &DataType, column: &ColumnInfo) -> Order {
    let ColumnInfo {
        data_type,
        column_type,
        charset,
        collation,
        ..
    } = column;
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

#[cfg(test)]
mod tests {
    #[test]
    fn labels_keep_their_quotes_and_commas() {
        assert_eq!(
            *super::labels(r"enum('x,y','o''k','','a\\b')"),
            ["x,y", "o'k", "", r"a\b"]
        );
    }
}
