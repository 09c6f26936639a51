use std::sync::Arc;

use tailrace_change::{Batch, BeforeImage, Change, Column, ControlEvent, Op, SourceInfo};

use super::*;

fn table() -> Arc<TableSchema> {
    let column = |name: &str| Column {
        name: name.into(),
        kind: DataType::Int {
            bytes: 4,
            unsigned: false,
        },
        nullable: true,
    };
    TableSchema::new(TableName::new("d", "t"), vec![column("id"), column("tenant")], vec![0])
}

fn filter(conditions: &[(&str, &str)]) -> ShardFilter {
    let conditions = conditions.iter().map(|&(tables, it)| (tables.into(), it.into()));
    ShardFilter::new(&conditions.collect()).unwrap().unwrap()
}

/// A 0 stands for NULL.
fn batch_of(op: Op, before: BeforeImage, cells: &[i64]) -> Batch {
    let mut batch = Batch::default();
    let (table, origin) = (batch.add_table(&table()), batch.add_origin(SourceInfo::default()));
    for &cell in cells {
        batch.add_value(if cell == 0 { Value::Null } else { Value::Int(cell) });
    }
    batch.changes.push(Change {
        before,
        ..Change::new(op, table, origin, 0)
    });
    batch
}

/// This function returns what is sent for one change, and what is said of its table.
fn outcome(condition: &str, op: Op, before: BeforeImage, cells: &[i64]) -> (Option<Op>, &'static str) {
    let mut batch = batch_of(op, before, cells);
    let mut changes = ShardChanges::new(filter(&[("*.*", condition)]).into());
    changes.apply(&mut batch).unwrap();
    let said = match batch.events.first() {
        Some((_, ControlEvent::Unlogged { .. })) => "repair",
        Some((_, ControlEvent::Diverged { .. })) => "diverged",
        _ => "",
    };
    (batch.changes.first().map(|change| change.op), said)
}

#[test]
fn no_delete_is_sent_of_a_row_that_another_shard_may_own() {
    use BeforeImage::{Absent, Full, KeyOnly};
    use Op::{Delete, Insert, Truncate, Update};
    let (by_tenant, by_key) = ("tenant == 1", "id < 10");
    for (condition, op, before, cells, expected) in [
        (by_tenant, Delete, Full, &[5, 1][..], (Some(Delete), "")),
        (by_tenant, Delete, Full, &[5, 2], (None, "")),
        (by_tenant, Delete, KeyOnly, &[5, 0], (None, "repair")),
        (by_key, Delete, KeyOnly, &[5, 0], (Some(Delete), "")),
        (by_key, Delete, KeyOnly, &[15, 0], (None, "")),
        (by_key, Truncate, Absent, &[], (None, "repair")),
        (by_tenant, Update, Full, &[5, 1, 5, 2], (None, "diverged")),
        (by_tenant, Update, Full, &[5, 2, 5, 1], (Some(Update), "diverged")),
        (by_key, Update, Full, &[5, 1, 15, 1], (Some(Delete), "")),
        (by_key, Update, Full, &[15, 1, 5, 1], (Some(Insert), "")),
        (by_tenant, Insert, Absent, &[5, 0], (None, "diverged")),
    ] {
        assert_eq!(outcome(condition, op, before, cells), expected, "{op:?} {cells:?}");
    }
}

#[test]
fn the_longest_pattern_counts_and_a_table_without_a_fitting_condition_is_refused() {
    assert!(
        filter(&[("*.*", "other == 1"), ("d.t*", "true")])
            .owned_rows(&table())
            .is_ok()
    );
    for (tables, why) in [("*.*", "no such column"), ("d.u", "has no condition")] {
        let refusal = filter(&[(tables, "other == 1")]).owned_rows(&table()).unwrap_err();
        assert!(refusal.cause.contains(why), "{refusal}");
    }
}

#[test]
fn a_stored_row_that_cannot_be_judged_is_not_owned_and_raises_a_doubt() {
    let rows = filter(&[("*.*", "tenant == 1")]).owned_rows(&table()).unwrap();
    assert!(rows.owns_json(|_| Some(b"1")) && !rows.owns_json(|_| Some(b"2")));
    assert!(rows.require_no_doubts().is_ok());
    assert!(!rows.owns_json(|_| Some(b"\"AQ==\"")));
    assert!(rows.require_no_doubts().is_err());
}

#[test]
fn a_write_of_a_row_that_no_shard_owns_or_two_own_makes_its_table_diverged() {
    let said = |other: &str, has_other_key_spaces, op, cells: &[i64]| {
        let others = OtherShards {
            filters: vec![filter(&[("*.*", other)])],
            has_other_key_spaces,
        };
        let before = if op == Op::Insert {
            BeforeImage::Absent
        } else {
            BeforeImage::Full
        };
        let mut batch = batch_of(op, before, cells);
        let changes = ShardChanges::new(filter(&[("*.*", "tenant <= 2")]).into());
        changes.among(Some(others.into())).apply(&mut batch).unwrap();
        match batch.events.first() {
            Some((_, ControlEvent::Diverged { why, .. })) => why.cause.clone(),
            _ => String::new(),
        }
    };
    let other = "tenant == 2 || tenant == 3";
    assert!(said(other, false, Op::Insert, &[5, 4]).contains("of no shard"));
    assert!(said(other, false, Op::Update, &[5, 4, 5, 4]).contains("of no shard"));
    assert!(said(other, true, Op::Insert, &[5, 2]).contains("of two shards"));
    assert_eq!(said(other, false, Op::Insert, &[5, 1]), "");
    assert_eq!(said(other, false, Op::Insert, &[5, 3]), "");
    assert_eq!(said(other, false, Op::Delete, &[5, 4]), "");
    assert_eq!(said(other, true, Op::Insert, &[5, 4]), "");
    assert_eq!(said("unknown == 1", false, Op::Insert, &[5, 4]), "");
}
