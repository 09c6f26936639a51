//! Each update raises a row's version by one, so a topic shows every change that is lost, repeated or out of order.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::{Kafka, wait};

use super::site::{DATABASE, Site};

const COLUMNS: &str = "id, version, body";

/// This function stops the writer, and returns how many changes it has made.
pub fn require_each_change_once(site: &mut Site) -> u64 {
    site.writer.lock().take();
    let sql = format!("SELECT to_json(row) FROM (SELECT {COLUMNS} FROM accounts ORDER BY id) row");
    let rows = site.primary.session(DATABASE).rows(&sql);
    let rows = Vec::from_iter(rows.iter().map(|row| serde_json::from_str::<Value>(&row[0]).unwrap()));
    let compare = |held: Vec<Value>| match rows.iter().zip(&held).find(|(row, held)| row != held) {
        Some((row, held)) => Err(format!("{:.80} is not {:.80}", held.to_string(), row.to_string())),
        None if held.len() != rows.len() => Err(format!("it has {} rows", held.len())),
        None => Ok(()),
    };
    wait::eventually("the topic equals the table", || {
        let records = Kafka::shared().read(&site.pipeline.topic("accounts"));
        compare(fold(records.into_iter().map(|record| record.value)).unwrap_or_else(|fault| panic!("{fault}")))
    });
    wait::eventually("the mirror equals the table", || {
        let held = site
            .lake
            .table("public", "accounts")
            .query(&format!("SELECT {COLUMNS} FROM t ORDER BY id"))?;
        // The reader gives each value as text.
        let number = |text: &Value| text.as_str().and_then(|text| text.parse::<u64>().ok());
        let row = |row: &testbed::lake::Row| json!({"id": number(&row["id"]), "version": number(&row["version"]), "body": row["body"]});
        compare(held.iter().map(row).collect())
    });
    site.cluster.settled(2);
    rows.iter().filter_map(|row| row["version"].as_u64()).sum()
}

/// This function returns each key's last row. A read repeats its key's version, and an update has the next.
fn fold(values: impl Iterator<Item = Value>) -> Result<Vec<Value>, String> {
    let mut rows = BTreeMap::<_, Value>::new();
    for mut value in values {
        let row = value["after"].take();
        let id = row["id"].as_u64().ok_or("a record has no row")?;
        let last = rows.get(&id).and_then(|last| last["version"].as_u64()).unwrap_or(0);
        if row["version"] != last + u64::from(value["op"] != "r") {
            return Err(format!(
                "row {id}: {} has version {}, after {last}",
                value["op"], row["version"]
            ));
        }
        rows.insert(id, row);
    }
    Ok(rows.into_values().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_or_repeated_update_and_a_stale_read_are_found() {
        let is_sound = |records: &[(&str, u64)]| {
            fold(
                records
                    .iter()
                    .map(|(op, version)| json!({"op": op, "after": {"id": 1, "version": version}})),
            )
            .is_ok()
        };
        assert!(is_sound(&[("r", 0), ("u", 1), ("r", 1), ("u", 2)]));
        for third in [("u", 3), ("u", 1), ("r", 0)] {
            assert!(!is_sound(&[("r", 0), ("u", 1), third]), "{third:?}");
        }
    }
}
