//! These tests drive a task's masker, with a restart between any two steps.

use std::sync::Arc;

use serde_json::{Value, json};
use tailrace_change::{
    Batch, BeforeImage, Cell, Change, Column, ColumnEdit, ControlEvent, DataType, Lineage, Op, SourceInfo,
    TableColumns, TableName, TableSchema,
};

use super::*;

fn name(table: &str) -> TableName {
    TableName::new("d", table)
}

/// The table's first column is its key, and each column holds text.
fn table(table: &str, columns: &str) -> Arc<TableSchema> {
    let column = |name: &str| Column {
        name: name.into(),
        kind: DataType::Text,
        nullable: true,
    };
    TableSchema::new(name(table), columns.split(' ').map(column).collect(), vec![0])
}

fn listed(table: &str, columns: &str) -> TableColumns {
    let columns = columns.split(' ').map(String::from).collect();
    TableColumns {
        name: name(table),
        columns,
        computed: Vec::new(),
        is_partial: false,
    }
}

/// Each value is its column's name in capitals.
fn updates(table: &Arc<TableSchema>, count: usize) -> Batch {
    let mut batch = Batch::default();
    let (index, origin) = (batch.add_table(table), batch.add_origin(SourceInfo::default()));
    for _ in 0..count {
        let first_cell = batch.cells.len() as u32;
        batch.changes.push(Change::new(Op::Update, index, origin, first_cell));
        for column in table.columns.iter().chain(&table.columns) {
            let text = batch.add_text(&column.name.to_uppercase());
            batch.cells.push(Cell::Text(text));
        }
    }
    batch
}

fn policy(settings: Value, is_only_shard: bool) -> Arc<Policy> {
    let rules = Arc::new(Rules::new(serde_json::from_value(settings).unwrap(), Vec::new()));
    let output = Output::Stored(SinkKeys::of_source());
    Arc::new(Policy {
        rules,
        output,
        is_only_shard,
        aliases: Arc::default(),
    })
}

struct Task {
    masker: ColumnMasker,
    stored: Option<Value>,
}

impl Task {
    fn start(settings: Value, tables: &[TableColumns]) -> Self {
        let mut task = Self {
            masker: ColumnMasker::new(policy(json!({}), true)),
            stored: None,
        };
        task.restart(settings, tables);
        task
    }

    fn restart(&mut self, settings: Value, tables: &[TableColumns]) {
        self.masker = ColumnMasker::resume(policy(settings, true), self.stored.as_ref()).unwrap();
        self.masker.require_coverage(tables).unwrap();
        self.masker.survey(tables);
        self.stored = self.masker.take_memory().or(self.stored.take());
    }

    fn follow(&mut self, lineage: Lineage) {
        self.masker.apply(&mut Batch::of_event(ControlEvent::Lineage(lineage)));
        self.stored = self.masker.take_memory().or(self.stored.take());
    }

    fn rename(&mut self, table: &str, pairs: &[(&str, &str)]) {
        let edits = pairs.iter().map(|(from, to)| ColumnEdit::Renamed {
            from: from.to_string(),
            to: to.to_string(),
        });
        self.follow(Lineage::Columns {
            table: name(table),
            edits: edits.collect(),
        });
    }

    fn rename_table(&mut self, from: &str, to: &str) {
        self.follow(Lineage::Rows {
            from: name(from),
            to: name(to),
        });
        self.follow(Lineage::Vacated(name(from)));
    }

    /// This method returns the values that the sink gets of a row, or why it gets none.
    fn row(&mut self, table_name: &str, columns: &str) -> String {
        let mut batch = updates(&table(table_name, columns), 1);
        self.masker.apply(&mut batch);
        self.stored = self.masker.take_memory().or(self.stored.take());
        let Some(change) = batch.changes.first() else {
            let [(_, ControlEvent::Refused { why, .. })] = &batch.events[..] else {
                panic!("{:?}", batch.events)
            };
            return why.cause.clone();
        };
        let (before, after) = (batch.before(change).unwrap(), batch.after(change).unwrap());
        let value = |column| match (before.get(column), after.get(column)) {
            (tailrace_change::Value::Text(old), tailrace_change::Value::Text(new)) if old == new => new,
            other => panic!("{other:?}"),
        };
        Vec::from_iter((0..batch.table(change).columns.len()).map(value)).join(" ")
    }
}

fn every_kind() -> Value {
    json!({
        "exclude_columns": ["d.t.ssn"],
        "mask": [{ "columns": ["d.t.card"], "length": 3 }],
        "hash": [{ "columns": ["d.t.bc"], "salt": "", "length": 4 }],
        "truncate": [{ "columns": ["d.t.note"], "length": 2 }],
    })
}

#[test]
fn rows_are_rewritten_with_no_allocation_for_each() {
    const COLUMNS: &str = "id ssn card bc note name";
    let mut task = Task::start(every_kind(), &[listed("t", COLUMNS)]);
    // The SHA-256 of "BC" starts with these digits.
    assert_eq!(task.row("t", COLUMNS), "ID *** 7689 NO NAME");
    let table = table("t", COLUMNS);
    task.masker.apply(&mut updates(&table, 1));
    let mut batch = updates(&table, 10_000);
    let counted = allocation_counter::measure(|| task.masker.apply(&mut batch));
    assert!(counted.count_total < 10, "{} allocations", counted.count_total);
}

/// This function passes two such updates through every kind of rule. In an image, `~` stands for an unchanged value.
fn rewritten(before: BeforeImage, images: &[&str]) -> Vec<String> {
    const COLUMNS: &str = "id ssn card bc note";
    let mut batch = Batch::default();
    let (index, origin) = (
        batch.add_table(&table("t", COLUMNS)),
        batch.add_origin(SourceInfo::default()),
    );
    for _ in 0..2 {
        let is_partial = images[images.len() - 1].contains('~');
        let update = Change::new(Op::Update, index, origin, batch.cells.len() as u32);
        batch.changes.push(Change {
            before,
            is_partial,
            ..update
        });
        for word in images.iter().flat_map(|image| image.split(' ')) {
            let cell = if word == "~" {
                Cell::Unchanged
            } else {
                Cell::Text(batch.add_text(word))
            };
            batch.cells.push(cell);
        }
    }
    Task::start(every_kind(), &[listed("t", COLUMNS)])
        .masker
        .apply(&mut batch);
    let describe = |change: &Change| {
        let mut words = Vec::new();
        for row in [batch.before(change), batch.after(change)].into_iter().flatten() {
            words.extend((0..4).map(|column| match row.get(column) {
                tailrace_change::Value::Text(text) => text,
                tailrace_change::Value::Unchanged => "~",
                other => panic!("{other:?}"),
            }));
        }
        words.push(if change.is_partial { "partial" } else { "whole" });
        words.join(" ")
    };
    batch.changes.iter().map(describe).collect()
}

#[test]
fn no_rule_replaces_an_unchanged_value() {
    let changes = rewritten(BeforeImage::KeyOnly, &["1 ~ ~ ~ ~", "2 ~ ~ ~ ~"]);
    assert_eq!(changes, ["1 ~ ~ ~ 2 ~ ~ ~ partial"; 2]);
}

#[test]
fn an_update_without_a_before_image_has_one_image_rewritten() {
    assert_eq!(
        rewritten(BeforeImage::Absent, &["1 SSN CARD BC NOTE"]),
        ["1 *** 7689 NO whole"; 2]
    );
}

#[test]
fn an_update_is_whole_once_its_unchanged_columns_are_left_out() {
    assert_eq!(
        rewritten(BeforeImage::Absent, &["1 ~ CARD BC NOTE"]),
        ["1 *** 7689 NO whole"; 2]
    );
}

#[test]
fn a_rule_follows_its_column_through_renames_swaps_and_restarts() {
    let settings = || json!({ "mask": [{ "columns": ["d.t.ssn"], "length": 1 }] });
    let mut task = Task::start(settings(), &[listed("t", "id ssn name")]);
    task.rename("t", &[("SSN", "tax_id")]);
    assert_eq!(task.row("t", "id tax_id name"), "ID * NAME");
    task.rename("t", &[("tax_id", "name"), ("name", "tax_id")]);
    task.rename_table("t", "elsewhere");
    task.restart(settings(), &[listed("u", "id name other")]);
    task.rename_table("elsewhere", "u");
    assert_eq!(task.row("u", "id name other"), "ID * OTHER");

    let mut revealing = settings();
    revealing["revealed_columns"] = json!(["d.u.name"]);
    task.restart(revealing, &[listed("u", "id name other")]);
    assert_eq!(task.row("u", "id name other"), "ID NAME OTHER");
}

#[test]
fn a_list_of_included_columns_is_not_got_round_by_a_swap() {
    let mut task = Task::start(
        json!({ "columns": ["d.t.id", "d.t.name"] }),
        &[listed("t", "id ssn name")],
    );
    task.rename("t", &[("ssn", "name"), ("name", "ssn")]);
    assert_eq!(task.row("t", "id name ssn"), "ID");
}

#[test]
fn a_hidden_column_that_goes_unexplained_stops_its_table_unless_nothing_new_has_come() {
    let settings = || json!({ "exclude_columns": ["*.*.ssn"] });
    let mut task = Task::start(settings(), &[listed("t", "id ssn name"), listed("u", "id ssn name")]);
    assert_eq!(task.row("u", "id name"), "ID NAME");
    task.restart(settings(), &[listed("t", "id tax_id name")]);
    assert!(
        task.row("t", "id tax_id name")
            .contains("hides column ssn, which these rows lack")
    );

    let told = json!({ "exclude_columns": ["*.*.ssn", "d.t.tax_id"], "optional_columns": ["d.t.ssn"] });
    task.restart(told, &[listed("t", "id tax_id name")]);
    assert_eq!(task.row("t", "id tax_id name"), "ID NAME");
}

#[test]
fn an_optional_column_is_guarded_once_a_row_has_had_it() {
    let settings = || json!({ "exclude_columns": ["d.t.passport"], "optional_columns": ["d.t.passport"] });
    let mut task = Task::start(settings(), &[listed("t", "id passport")]);
    assert_eq!(
        [task.row("t", "id legacy"), task.row("t", "id passport")],
        ["ID LEGACY", "ID"]
    );
    task.restart(settings(), &[listed("t", "id")]);
    assert_eq!(
        [task.row("t", "id"), task.row("t", "id passport")],
        ["ID", "ID"],
        "one shard has yet to get it"
    );
    task.restart(settings(), &[listed("t", "id document")]);
    assert!(
        task.row("t", "id document")
            .contains("hides column passport, which these rows lack")
    );
}

#[test]
fn a_new_shard_takes_over_the_former_names_of_the_columns_that_it_has() {
    let settings = || json!({ "exclude_columns": ["*.t.ssn"] });
    let mut old = Task::start(settings(), &[listed("t", "id ssn")]);
    old.rename("t", &[("ssn", "tax_id")]);
    old.follow(Lineage::Rows {
        from: name("t"),
        to: name("u"),
    });
    let new_shard = |tables: &[TableColumns]| {
        let policy = policy(settings(), true);
        policy.aliases.mark_recorded(&old.masker.policy.aliases.unrecorded());
        let mut masker = ColumnMasker::new(policy);
        masker.inherit(tables);
        masker.require_coverage(tables).map(|()| Task { masker, stored: None })
    };
    let mut task = new_shard(&[listed("t", "id tax_id"), listed("u", "id tax_id")]).unwrap();
    assert_eq!([task.row("t", "id tax_id"), task.row("u", "id tax_id")], ["ID", "ID"]);
    assert!(new_shard(&[listed("t", "id another_name")]).is_err());
}

#[test]
fn a_rule_that_spells_its_table_guards_it_with_nothing_stored_for_each_database() {
    let settings = || json!({ "exclude_columns": ["*.t.ssn"] });
    let of_tenant = |number| TableColumns {
        name: TableName::new(format!("d{number}"), "t"),
        ..listed("t", "id ssn")
    };
    let tables = Vec::from_iter((0..1000).map(of_tenant).chain([listed("t", "id ssn")]));
    let mut task = Task::start(settings(), &tables);
    assert!(json!({ "columns": task.stored }).to_string().len() < 100);
    task.restart(settings(), &[listed("t", "id tax_id")]);
    assert!(
        task.row("t", "id tax_id")
            .contains("*.t.ssn, which matches no column of table d.t")
    );
    task.follow(Lineage::Columns {
        table: name("t"),
        edits: vec![ColumnEdit::Dropped("ssn".into())],
    });
    assert_eq!(task.row("t", "id new"), "ID NEW");
}

#[test]
fn a_name_that_has_gone_and_come_back_may_be_the_hidden_column() {
    let mut task = Task::start(json!({ "exclude_columns": ["*.*.ssn"] }), &[listed("t", "id note ssn")]);
    assert_eq!(
        [task.row("t", "id note ssn"), task.row("t", "id ssn")],
        ["ID NOTE", "ID"]
    );
    assert!(
        task.row("t", "id note")
            .contains("hides column ssn, which these rows lack")
    );
}

#[test]
fn rows_that_wait_in_the_log_are_not_held_to_columns_that_came_later() {
    let settings = || json!({ "exclude_columns": ["d.t.ssn*", "*.*.email"] });
    let mut task = Task::start(settings(), &[listed("t", "id ssn legacy"), listed("u", "id email")]);
    task.restart(settings(), &[listed("t", "id ssn_old email"), listed("u", "id email")]);
    assert_eq!(task.row("t", "id ssn legacy"), "ID LEGACY");
}

#[test]
fn a_computed_column_is_hidden_once_its_table_takes_the_place_of_another() {
    let mut task = Task::start(json!({ "exclude_columns": ["d.t.ssn"] }), &[listed("t", "id ssn")]);
    task.follow(Lineage::Computed {
        table: name("tmp"),
        column: "last4".into(),
        inputs: vec!["ssn".into()],
    });
    task.rename_table("t", "old");
    task.rename_table("tmp", "t");
    assert_eq!(task.row("t", "id ssn last4"), "ID");
}

#[test]
fn a_dropped_column_stops_nothing_and_stays_hidden_when_it_returns() {
    let settings = || json!({ "exclude_columns": ["d.t.ssn"] });
    let mut task = Task::start(settings(), &[listed("t", "id ssn")]);
    task.follow(Lineage::Columns {
        table: name("t"),
        edits: vec![ColumnEdit::Dropped("ssn".into())],
    });
    task.restart(settings(), &[listed("t", "id new")]);
    assert_eq!(
        [task.row("t", "id new"), task.row("t", "id new ssn")],
        ["ID NEW", "ID NEW"]
    );
}

#[test]
fn rows_from_before_a_rule_fitted_pass_only_if_the_hidden_column_is_not_among_them() {
    let mut task = Task::start(
        json!({ "exclude_columns": ["d.t.tax_id"] }),
        &[listed("t", "id name tax_id")],
    );
    assert_eq!(task.row("t", "id name"), "ID NAME");
    assert!(
        task.row("t", "id name ssn")
            .contains("hides column tax_id, which these rows lack")
    );
}

#[test]
fn a_column_that_is_computed_from_a_hidden_one_is_hidden_too() {
    let computed = [("twice", "once"), ("once", "ssn"), ("plain", "id")];
    let computed = computed
        .map(|(column, input)| (column.to_owned(), vec![input.to_owned()]))
        .into();
    let tables = [TableColumns {
        computed,
        ..listed("t", "id ssn twice once plain")
    }];
    let mut task = Task::start(json!({ "exclude_columns": ["d.t.ssn"] }), &tables);
    assert_eq!(task.row("t", "id ssn twice once plain"), "ID PLAIN");

    task.restart(
        json!({ "exclude_columns": ["d.t.ssn"] }),
        &[listed("t", "id tax_id twice once plain")],
    );
    assert!(
        task.row("t", "id tax_id twice once plain")
            .contains("hides column ssn, which these rows lack")
    );
}

#[test]
fn a_key_is_hashed_whole_or_stops_its_table() {
    let row = |settings| Task::start(settings, &[listed("t", "id v")]).row("t", "id v");
    assert_eq!(
        row(json!({ "hash": [{ "columns": ["d.t.id"], "salt": "", "length": 4 }] })).len(),
        64 + " V".len()
    );
    assert_eq!(
        row(json!({ "truncate": [{ "columns": ["*.*.*"], "length": 0 }] })),
        "ID "
    );
    for settings in [
        json!({ "exclude_columns": ["d.t.id"] }),
        json!({ "mask": [{ "columns": ["*.*.id"], "length": 1 }] }),
    ] {
        assert!(row(settings).ends_with("column id, which is part of the key"));
    }
}

#[test]
fn a_pattern_must_match_unless_it_is_optional_or_another_shard_may_have_its_table() {
    let tables = [listed("t", "id card"), listed("u", "id name")];
    let faults = |pattern: &str, optional: &[&str], is_only_shard| {
        let settings = json!({ "exclude_columns": [pattern], "optional_columns": optional });
        ColumnMasker::new(policy(settings, is_only_shard))
            .coverage(&tables)
            .faults
            .len()
    };
    for (pattern, alone, among_others) in [
        ("d.t.CARD", 0, 0),
        ("*.*.card", 0, 0),
        ("d.t.crad", 1, 1),
        ("*.*.crad", 1, 1),
        ("d.tt.card", 1, 1),
        ("d.later.secret", 1, 0),
    ] {
        assert_eq!(
            [faults(pattern, &[], true), faults(pattern, &[], false)],
            [alone, among_others],
            "{pattern}"
        );
        assert_eq!(faults(pattern, &[pattern], true), 0, "{pattern}");
    }
    let coverage = || ColumnMasker::new(policy(json!({ "exclude_columns": ["d.later.x"] }), false)).coverage(&tables);
    assert_eq!(Coverage::on_no_shard(&[coverage(), coverage()]).len(), 1);
    assert_eq!(Coverage::on_no_shard(&[coverage(), Coverage::default()]).len(), 0);
}
