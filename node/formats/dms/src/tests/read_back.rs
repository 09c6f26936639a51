use tailrace_connector::ShardTable;
use tailrace_connector::format::RecordParser;

use super::*;
use crate::parser::{Deletion, RowLayout, StreamParser};

fn parser(key: &[usize]) -> StreamParser {
    let config: DmsConfig = serde_json::from_value(json!({"before_image": {"field_name": "old"}})).unwrap();
    let settings = Settings {
        pipeline: "p".into(),
        position_fields: Vec::new(),
        rules: Arc::new(Rules::new(config.rules(), Vec::new())),
        config,
        mappings: TableMappings::default(),
        is_for_stream: true,
    };
    let layout = RowLayout::new(&Plan::new(&settings, &table()).unwrap(), key);
    let mut parser = StreamParser::default();
    parser.add_part(0, &ShardTable::new("s1", table()), &table().name, layout.into());
    parser
}

fn record(operation: &str, shard: Option<&str>, mut fields: Value) -> String {
    fields["metadata"] = json!({
        "operation": operation, "partition-key-type": "constant", "schema-name": "shop", "table-name": "old_items",
    });
    if let Some(shard) = shard {
        fields["metadata"]["source-shard"] = shard.into();
        fields["metadata"]["source-position"] = "1/1/t".into();
    }
    fields.to_string()
}

fn stored(text: &str) -> StoredRecord<'_> {
    StoredRecord {
        key: Some(b"one\nkey"),
        value: Some(text.as_bytes()),
        source: None,
    }
}

fn said(key: &[usize], text: &str) -> String {
    let mut said = Vec::new();
    parser(key).parse(stored(text), &mut |row| match row.sequence {
        [] => said.push("unclear".to_owned()),
        _ => said.push(format!("{:?}{}", row.effect, String::from_utf8_lossy(row.key))),
    });
    said.join(" ")
}

#[test]
fn an_update_whose_before_image_has_another_key_removes_that_one() {
    let update = |old| record("update", Some("s1"), json!({"data": {"id": 2}, "old": {"id": old}}));
    assert_eq!(said(&[0], &update(1)), r#"Remove{"id":1} Put{"id":2}"#);
    assert_eq!(said(&[0], &update(2)), r#"Put{"id":2}"#);
}

#[test]
fn a_record_that_does_not_say_which_rows_it_changes_is_unclear_and_another_s_says_nothing() {
    let row = || json!({"data": {"id": 1}});
    for (key, text) in [
        (&[0][..], record("insert", None, row())),
        (&[0], record("insert", Some("s1"), json!({"data": {"name": "a"}}))),
        (&[0], record("rename-table", Some("s1"), json!({}))),
        (&[], record("update", Some("s1"), row())),
    ] {
        assert_eq!(said(key, &text), "unclear", "{text}");
    }
    assert_eq!(said(&[0], &record("truncate-table", Some("s1"), json!({}))), "Clear{}");
    for text in [&*record("insert", Some("s2"), row()), "{\"data\":", "\u{0}"] {
        assert_eq!(said(&[0], text), "");
    }
}

#[test]
fn a_deletion_holds_the_partition_key_and_no_value_but_the_primary_key_s() {
    let text = record("load", Some("s1"), json!({"data": {"id": 7, "name": "since hidden"}}));
    let bytes = parser(&[0]).deletion(stored(&text)).unwrap();
    let found = Deletion::from_bytes(&bytes).unwrap();
    assert_eq!(
        (found.key_type, found.data, found.partition_key),
        ("constant", &b"{\"id\":7}"[..], &b"one\nkey"[..])
    );
}
