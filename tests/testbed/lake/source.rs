//! This module says what a mirror should hold, in MySQL's own words.

use serde_json::{Value, json};

use super::Row;
use crate::mysql::MySql;
use crate::pipeline::shard_name;

const NULL: &str = "\u{1}null";

pub fn source_rows(shards: &[&MySql], database: &str, table: &str) -> Vec<Row> {
    let mut rows = Vec::new();
    for (index, shard) in shards.iter().enumerate() {
        let mut session = shard.session();
        session.run("SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = ''");
        let columns = session.rows(&format!(
            "SELECT COLUMN_NAME, DATA_TYPE FROM information_schema.COLUMNS
             WHERE TABLE_SCHEMA = '{database}' AND TABLE_NAME = '{table}' ORDER BY ORDINAL_POSITION"
        ));
        let select = |it: &Vec<String>| {
            format!(
                "IFNULL(CONVERT({} USING utf8mb4), '{NULL}')",
                expression(&it[0], &it[1])
            )
        };
        let selected = columns.iter().map(select).collect::<Vec<_>>().join(", ");
        for values in session.rows(&format!("SELECT {selected} FROM `{database}`.`{table}`")) {
            let members = columns
                .iter()
                .zip(values)
                .map(|(column, text)| (column[0].clone(), value(&column[1], text)));
            rows.push(members.chain([("_shard".into(), shard_name(index).into())]).collect());
        }
    }
    rows
}

fn is_geometry(kind: &str) -> bool {
    ["geom", "point", "line", "polygon"]
        .iter()
        .any(|part| kind.contains(part))
}

fn expression(name: &str, kind: &str) -> String {
    let name = format!("`{name}`");
    match kind {
        "date" => format!("IF(TO_DAYS({name}) IS NULL, NULL, {name})"),
        "datetime" | "timestamp" => format!("IF(TO_DAYS({name}) IS NULL, NULL, DATE_FORMAT({name}, '%Y-%m-%d %T.%f'))"),
        "time" => format!(
            "IF({name} LIKE '-%', -1, 1) * ((HOUR({name}) * 3600 + MINUTE({name}) * 60 + SECOND({name})) * 1000000 + MICROSECOND({name}))"
        ),
        "float" | "double" => format!("CAST(CAST({name} AS DOUBLE) AS JSON)"),
        "bit" | "year" | "int" => format!("{name} + 0"),
        _ if kind.ends_with("binary") || kind.ends_with("blob") || is_geometry(kind) => format!("HEX({name})"),
        _ => name,
    }
}

fn value(kind: &str, text: String) -> Value {
    match kind {
        _ if text == NULL => Value::Null,
        "float" | "double" => json!({"number": text}),
        "json" => json!({"json": text}),
        _ if is_geometry(kind) => {
            json!({"wkb": text[8..], "srid": u32::from_str_radix(&text[..8], 16).unwrap().swap_bytes().to_string()})
        }
        _ => text.into(),
    }
}

/// Numbers and JSON can be spelt in several ways.
fn is_same(expected: &Value, found: &Value) -> bool {
    match (expected["number"].as_str(), expected["json"].as_str(), found.as_str()) {
        (Some(number), _, Some(found)) => number.parse::<f64>() == found.parse(),
        (_, Some(json), Some(found)) => serde_json::from_str::<Value>(json).ok() == serde_json::from_str(found).ok(),
        _ => expected == found,
    }
}

/// Columns that only the lake has are not looked at.
pub fn compare(expected: &[Row], mut found: Vec<Row>) -> Result<(), String> {
    let total = found.len();
    for row in expected {
        let differing = |other: &Row| -> Vec<String> {
            let wrong = row
                .iter()
                .filter(|(name, value)| !is_same(value, other.get(*name).unwrap_or(&Value::Null)));
            wrong
                .map(|(name, value)| format!("{name} is {:?}, not {value}", other.get(name)))
                .collect()
        };
        let is_equal = |other: &Row| {
            row.iter()
                .all(|(name, value)| is_same(value, other.get(name).unwrap_or(&Value::Null)))
        };
        let Some(index) = found.iter().position(is_equal) else {
            let nearest = found.iter().map(differing).min_by_key(Vec::len);
            return Err(format!(
                "of {total} rows none is {:.200}; in the nearest: {nearest:?}",
                json!(row).to_string()
            ));
        };
        found.swap_remove(index);
    }
    found.first().map_or(Ok(()), |extra| {
        Err(format!("{} rows too many, such as {}", found.len(), json!(extra)))
    })
}
