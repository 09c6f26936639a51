//! This module judges a sink's records by what the workload has written. Each error names the row that is wrong.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{Action, Record, Row};

/// Checks that replaying the records gives these rows.
pub fn equals(records: &[Record], expected: &BTreeMap<i64, Row>) -> Result<(), String> {
    let found = replay(records)?;
    let mut differing = expected
        .keys()
        .chain(found.keys())
        .filter(|id| expected.get(id) != found.get(id));
    match differing.next() {
        Some(id) => Err(format!(
            "row {id} differs: the source has {:?}, the sink {:?}",
            expected.get(id),
            found.get(id)
        )),
        None => Ok(()),
    }
}

fn replay(records: &[Record]) -> Result<BTreeMap<i64, Row>, String> {
    let mut rows = BTreeMap::new();
    for record in records {
        match record.action {
            Action::Write | Action::Read => {
                let row = row_of(record)?;
                rows.insert(row.id, row);
            }
            Action::Delete => {
                rows.remove(&key_of(record)?);
            }
            Action::Truncate => rows.clear(),
        }
    }
    Ok(rows)
}

/// Checks that a sink that keeps rows shows each key once, which a replay would not notice.
pub fn has_unique_keys(records: &[Record]) -> Result<(), String> {
    if keeps_changes(records) {
        return Ok(());
    }
    let mut seen = HashSet::new();
    for record in records {
        let id = key_of(record)?;
        if !seen.insert(id) {
            return Err(format!("row {id} is in the sink twice"));
        }
    }
    Ok(())
}

/// Checks that each row in the sink is one that the source has held, value for value.
pub fn is_ungarbled(records: &[Record], versions: &BTreeMap<i64, Row>) -> Result<(), String> {
    for record in records
        .iter()
        .filter(|record| matches!(record.action, Action::Write | Action::Read))
    {
        let row = row_of(record)?;
        let written = versions.get(&row.version);
        if written != Some(&row) {
            return Err(format!(
                "row {} is garbled: the source wrote {written:?}, the sink has {row:?}",
                row.id
            ));
        }
    }
    Ok(())
}

/// Checks that no key goes back to an older version, other than by a repeat where those are allowed.
pub fn is_in_order(records: &[Record], allows_repeats: bool) -> Result<(), String> {
    let mut seen = HashSet::new();
    let mut latest = HashMap::new();
    for record in records {
        // A truncate has no row, and a delete may have only a key.
        let (Some(id), Some(version)) = (record.id(), record.version()) else {
            continue;
        };
        let step = (version, record.action);
        if !seen.insert((id, step)) {
            if allows_repeats {
                continue;
            }
            return Err(format!(
                "row {id} is repeated: the {:?} of version {version} came twice",
                record.action
            ));
        }
        if let Some(earlier) = latest.insert(id, step).filter(|earlier| *earlier > step) {
            return Err(format!("row {id} is out of order: {step:?} came after {earlier:?}"));
        }
    }
    Ok(())
}

/// Checks that a sink that keeps changes has each of these writes, even those that a later one has replaced.
pub fn has_writes<'a>(records: &[Record], mut writes: impl Iterator<Item = &'a Row>) -> Result<(), String> {
    if !keeps_changes(records) {
        return Ok(());
    }
    let written = records.iter().filter(|record| record.action == Action::Write);
    let versions: HashSet<i64> = written.filter_map(Record::version).collect();
    match writes.find(|row| !versions.contains(&row.version)) {
        Some(row) => Err(format!("row {} has lost a change: the sink lacks {row:?}", row.id)),
        None => Ok(()),
    }
}

fn keeps_changes(records: &[Record]) -> bool {
    records.iter().any(|record| record.action != Action::Read)
}

fn row_of(record: &Record) -> Result<Row, String> {
    Row::from_json(&record.row).ok_or_else(|| format!("a row lacks its key or its version: {}", record.stored))
}

fn key_of(record: &Record) -> Result<i64, String> {
    record
        .id()
        .ok_or_else(|| format!("a record lacks its key: {}", record.stored))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn record(action: Action, id: i64, version: i64) -> Record {
        Record {
            action,
            ..Record::of_row(json!({ "id": id, "version": version }))
        }
    }

    fn row(id: i64, version: i64) -> Row {
        Row {
            id,
            version,
            body: None,
            note: None,
        }
    }

    #[test]
    fn a_repeat_is_told_from_a_change_that_comes_late() {
        let repeated = [1, 2, 1].map(|version| record(Action::Write, 7, version));
        assert_eq!(is_in_order(&repeated, true), Ok(()));
        assert!(
            is_in_order(&repeated, false)
                .unwrap_err()
                .starts_with("row 7 is repeated")
        );
        let late = [2, 1].map(|version| record(Action::Write, 7, version));
        assert!(
            is_in_order(&late, true)
                .unwrap_err()
                .starts_with("row 7 is out of order")
        );
    }

    #[test]
    fn a_lost_change_is_found_though_the_table_is_equal() {
        let records = [record(Action::Write, 7, 2)];
        assert_eq!(equals(&records, &[(7, row(7, 2))].into()), Ok(()));
        let writes = [row(7, 1), row(7, 2)];
        assert!(
            has_writes(&records, writes.iter())
                .unwrap_err()
                .starts_with("row 7 has lost a change")
        );
    }

    #[test]
    fn a_row_that_the_source_never_held_is_named() {
        let records = [record(Action::Read, 7, 1), record(Action::Read, 7, 2)];
        assert!(
            equals(&records, &BTreeMap::new())
                .unwrap_err()
                .starts_with("row 7 differs")
        );
        assert!(
            is_ungarbled(&records, &[(1, row(8, 1))].into())
                .unwrap_err()
                .starts_with("row 7 is garbled")
        );
        assert_eq!(has_unique_keys(&records).unwrap_err(), "row 7 is in the sink twice");
    }
}
