//! The edges that the comparison with real Debezium does not reach.

use std::sync::Arc;

use serde_json::{Value, json};
use tailrace_change::{Batch, Cell, Change, Civil, Column, Kind, Note, Op, Origin, Table, TableName};

use super::{Debezium, DebeziumConfig};
use crate::{Fact, Format, Records, Stored};

fn config(settings: Value) -> Result<DebeziumConfig, String> {
    let config: DebeziumConfig = serde_json::from_value(settings).map_err(|error| error.to_string())?;
    config.validate().map(|()| config)
}

fn format(settings: Value) -> Debezium {
    Debezium::new("p", "mysql", config(settings).unwrap())
}

/// `shop.<name> (id INT, word TEXT)`, with the given column as its key.
fn table(name: &str, key: usize) -> Arc<Table> {
    let column = |name: &str, kind| Column { name: name.into(), kind, nullable: false };
    let columns = vec![column("id", Kind::Int { bytes: 4, unsigned: false }), column("word", Kind::Text)];
    Table::new(TableName::new("shop", name), columns, vec![key])
}

fn push(batch: &mut Batch, table: &Arc<Table>, op: Op, images: &[(i64, &str)]) {
    let file = batch.add_text("binlog.1");
    let origin = batch.add_origin(Origin { micros: 7_000, file, offset: 4, ..Origin::default() });
    let (table, first_cell) = (batch.add_table(table), batch.cells.len() as u32);
    batch.changes.push(Change { op, is_repeat: false, table, origin, row: 0, first_cell });
    for (id, word) in images {
        let word = batch.add_text(word);
        batch.cells.extend([Cell::Int(*id), Cell::Text(word)]);
    }
}

fn one(table: &Arc<Table>, op: Op, images: &[(i64, &str)]) -> Batch {
    let mut batch = Batch::default();
    push(&mut batch, table, op, images);
    batch
}

fn stored(records: &Records) -> Vec<Stored> {
    let part = |range| records.part(range).map(<[u8]>::to_vec);
    let stored = records.records.iter().map(|record| Stored {
        key: part(&record.key),
        value: part(&record.value),
        headers: record.headers.iter().map(|(name, value)| (name.to_string(), part(value))).collect(),
    });
    stored.collect()
}

fn encode(format: &Debezium, batch: &Batch) -> Vec<Stored> {
    stored(&format.encoder("s1").encode(batch).unwrap())
}

fn parsed(part: &Option<Vec<u8>>) -> Value {
    part.as_ref().map_or(Value::Null, |text| serde_json::from_slice(text).unwrap())
}

fn stop(settings: Value, batch: &Batch) -> String {
    let error = format(settings).encoder("s1").encode(batch).unwrap_err();
    assert!(error.lasting);
    error.cause
}

#[test]
fn the_default_record_keeps_its_bytes() {
    let records = encode(&format(json!({})), &one(&table("t", 0), Op::Update, &[(1, "a"), (1, "b")]));
    let expected = concat!(
        r#"{"before":{"id":1,"word":"a"},"after":{"id":1,"word":"b"},"source":{"version":""#,
        env!("CARGO_PKG_VERSION"),
        r#"","connector":"mysql","name":"p","ts_ms":7,"snapshot":"false","db":"shop","sequence":null,"ts_us":7000,"#,
        r#""ts_ns":7000000,"table":"t","server_id":0,"gtid":null,"file":"binlog.1","pos":4,"row":0,"thread":null,"#,
        r#""query":null,"shard":"s1"},"transaction":null,"op":"u","ts_ms":"#
    );
    assert_eq!(String::from_utf8_lossy(&records[0].value.as_ref().unwrap()[..expected.len()]), expected);
    assert_eq!((records[0].key.as_deref(), records[0].headers.len()), (Some(&br#"{"id":1}"#[..]), 0));
}

/// Every shape of record, with and without schemas, routes and added key fields.
fn shapes() -> Vec<Value> {
    let flat = |deletes| json!({ "deletes": deletes, "fields": ["op", "shard"], "headers": ["op"] });
    let mut shapes = Vec::new();
    for flatten in [Value::Null, flat("tombstone"), flat("drop"), flat("rewrite"), flat("rewrite_with_tombstone")] {
        shapes.push(json!({ "flatten": flatten }));
        shapes.push(json!({
            "flatten": flatten, "key_schemas": true, "value_schemas": true, "shard_key_field": "shard",
            "topic_prefix": "q", "routes": [{ "regex": r"q\.(.*)\.t", "topic": "$1_all" }],
        }));
    }
    shapes
}

#[test]
fn every_shape_is_read_back_as_its_row() {
    for settings in shapes() {
        let (format, table) = (format(settings.clone()), table("t", 0));
        let records = format.encoder("s1").encode(&one(&table, Op::Insert, &[(1, "😀")])).unwrap();
        assert_eq!(records.routes[0].topic, format.topic(&table.name));
        let meaning = format.read_back(&stored(&records)[0]).unwrap();
        let row = vec![("id".into(), "1".into()), ("word".into(), r#""\uD83D\uDE00""#.into())];
        assert_eq!((&*meaning.shard, &meaning.table, meaning.micros), ("s1", &table.name, 7_000), "{settings}");
        assert_eq!(meaning.fact, Fact::Row(row), "{settings}");
    }
}

#[test]
fn a_vanished_row_gets_the_records_of_a_delete() {
    for settings in shapes().into_iter().chain([json!({ "tombstones": false }), json!({ "skip": ["delete"] })]) {
        let (format, table) = (format(settings.clone()), table("t", 0));
        let last = encode(&format, &one(&table, Op::Read, &[(1, "a")]));
        let vanished = format.encoder("s1").encode_vanished(&table.name, &last).unwrap();
        assert_eq!(vanished.routes[0].topic, format.topic(&table.name));
        let timeless = |record: &Stored| {
            let mut value = parsed(&record.value);
            let payload = if value["payload"].is_null() { &mut value } else { &mut value["payload"] };
            payload.as_object_mut().into_iter().for_each(|fields| {
                fields.retain(|name, _| name != "source" && !name.starts_with("ts_"));
            });
            (record.key.clone(), value, record.headers.len(), format.read_back(record).map(|meaning| meaning.fact))
        };
        let deleted = Vec::from_iter(encode(&format, &one(&table, Op::Delete, &[(1, "a")])).iter().map(timeless));
        assert_eq!(Vec::from_iter(stored(&vanished).iter().map(timeless)), deleted, "{settings}");
        let is_dropped = settings["flatten"]["deletes"] == "drop" || settings["skip"].is_array();
        assert_eq!(deleted.first().map(|first| first.3.clone()), (!is_dropped).then_some(Some(Fact::Deleted)));
    }
}

#[test]
fn what_is_not_this_pipelines_row_is_not_read_back() {
    let format = format(json!({ "heartbeat_interval": "1s" }));
    let other = Debezium::new("other", "mysql", DebeziumConfig::default());
    let mut records = encode(&other, &one(&table("t", 0), Op::Delete, &[(1, "a")]));
    records.extend(encode(&format, &Batch::of_note(Note::Heartbeat)));
    for junk in [&b"\xff"[..], b"null", b"[]", br#"{"source":1}"#, br#"{"schema":{"type":1}}"#] {
        records.push(Stored { value: Some(junk.to_vec()), ..Stored::default() });
    }
    assert_eq!(Vec::from_iter(records.iter().map(|record| format.read_back(record))), vec![None; 8]);
    assert!(format.encoder("s1").encode_vanished(&TableName::new("shop", "t"), &records[..1]).is_err());
}

#[test]
fn a_truncate_needs_none_of_the_columns_that_the_settings_name() {
    let format = format(json!({ "skip": [], "keys": [{ "tables": ["*.*"], "columns": ["word"] }] }));
    let records = encode(&format, &one(&Table::new(TableName::new("shop", "t"), vec![], vec![]), Op::Truncate, &[]));
    assert_eq!((records.len(), &records[0].key), (1, &None));
    assert_eq!(format.read_back(&records[0]).unwrap().fact, Fact::Truncated);
}

#[test]
fn a_transaction_resumed_in_the_middle_gets_the_same_counts() {
    let transaction = |sent: usize| {
        let (mut batch, a, b) = (Batch::default(), table("a", 0), table("b", 0));
        batch.add_note(Note::Begin { origin: 0, is_repeat: sent > 0 });
        push(&mut batch, &a, Op::Update, &[(1, "moves"), (2, "moves")]);
        push(&mut batch, &b, Op::Insert, &[(1, "")]);
        push(&mut batch, &a, Op::Insert, &[(3, "")]);
        batch.add_note(Note::Commit { origin: 2 });
        batch.changes[..sent].iter_mut().for_each(|change| change.is_repeat = true);
        let values = encode(&format(json!({ "transactions": true })), &batch);
        let values = values.iter().map(|record| parsed(&record.value));
        Vec::from_iter(values.map(|value| value.get("transaction").unwrap_or(&value).clone()))
    };
    let whole = transaction(0);
    assert_eq!(whole[5], json!({ "id": "file=binlog.1,pos=4", "total_order": 4, "data_collection_order": 3 }));
    assert_eq!((&whole[6]["event_count"], &whole[6]["data_collections"][0]["event_count"]), (&json!(4), &json!(3)));
    assert_eq!(transaction(1), whole[4..]);
    assert_eq!(transaction(3), whole[6..]);
}

#[test]
fn tables_whose_names_make_one_topic_stop_the_task_until_a_route_parts_them() {
    let mut batch = one(&table("顧客", 0), Op::Insert, &[(1, "")]);
    push(&mut batch, &table("注文", 0), Op::Insert, &[(1, "")]);
    assert!(stop(json!({}), &batch).starts_with("tables shop.顧客 and shop.注文 both get the name p.shop.__"));
    assert!(stop(json!({ "routes": [{ "regex": ".*", "topic": "all" }] }), &batch).contains("both get the name"));
    let parted = format(json!({ "routes": [{ "regex": ".*注文", "topic": "orders" }] }));
    let routes = parted.encoder("s1").encode(&batch).unwrap().routes;
    assert_eq!([&routes[0].topic, &routes[1].topic], ["p.shop.__", "orders"]);
}

#[test]
fn settings_that_do_not_fit_a_table_stop_the_task_and_name_it() {
    let batch = one(&table("t", 1), Op::Insert, &[(1, "private")]);
    let cases = [
        (json!({ "keys": [{ "tables": ["shop.*"], "columns": ["code"] }] }), "format.keys names the column code"),
        (json!({ "mask": [{ "columns": ["*.*.WORD"], "length": 1 }] }), "format.mask lists column word, which is part"),
        (json!({ "hash": [{ "columns": ["*.*.id"], "salt": "" }] }), "format.hash lists column id, which does not"),
        (json!({ "hash": [{ "columns": ["*.*.word"], "salt": "${TAILRACE_UNSET}" }] }), "format.hash.salt: the env"),
        (json!({ "shard_key_field": "word" }), "its key would have two fields named word"),
        (json!({ "flatten": { "fields": ["id"], "field_prefix": "" } }), "format.flatten adds the field id"),
    ];
    for (settings, cause) in cases {
        let said = stop(settings, &batch);
        assert!(said.starts_with(&format!("table shop.t: {cause}")) && !said.contains("private"), "{said}");
    }
}

#[test]
fn a_hashed_key_is_hashed_in_full_in_keys_and_headers() {
    const OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    let format = format(json!({ "hash": [{ "columns": ["*.*.word"], "salt": "a", "length": 4 }] }));
    let records = encode(&format, &one(&table("t", 1), Op::Update, &[(1, "bc"), (1, "other")]));
    assert_eq!(parsed(&records[0].key), json!({ "word": OF_ABC }));
    assert_eq!(parsed(&records[0].value)["before"]["word"], OF_ABC[..4]);
    assert_eq!(records[2].headers, [("__debezium.oldkey".into(), records[0].key.clone())]);
}

#[test]
fn truncating_splits_no_character_and_leaves_keys_whole() {
    let format = format(json!({ "truncate": [{ "columns": ["*.*.*"], "length": 2 }] }));
    let records = encode(&format, &one(&table("t", 1), Op::Insert, &[(100, "é😀")]));
    assert_eq!(parsed(&records[0].value)["after"], json!({ "id": 100, "word": "é" }));
    assert_eq!(parsed(&records[0].key), json!({ "word": "é😀" }));
}

#[test]
fn values_beyond_debeziums_range_keep_their_meaning() {
    let text = |settings, kind, cell| {
        let table =
            Table::new(TableName::new("a", "b"), vec![Column { name: "v".into(), kind, nullable: false }], vec![]);
        let (mut batch, format) = (one(&table, Op::Insert, &[]), format(settings));
        batch.cells.push(cell);
        let Fact::Row(mut row) = format.read_back(&encode(&format, &batch)[0]).unwrap().fact else { panic!() };
        row.remove(0).1
    };
    let (iso, nanos) = (|| json!({ "times": "isostring" }), json!({ "times": "nanoseconds" }));
    let last_day = Cell::Civil(Civil { year: 9999, month: 12, day: 31, ..Civil::default() });
    assert_eq!(text(nanos, Kind::DateTime { precision: 0 }, last_day), "253402214400000000000");
    assert_eq!(text(iso(), Kind::Time { precision: 1 }, Cell::Micros(-3_020_398_500_000)), r#""-838:59:58.5Z""#);
    assert_eq!(text(iso(), Kind::Date, Cell::Civil(Civil::default())), r#""1970-01-01Z""#);
    let (precise, bigint) = (json!({ "unsigned_bigints": "precise" }), Kind::Int { bytes: 8, unsigned: true });
    assert_eq!(text(precise, bigint, Cell::UInt(u64::MAX)), r#""AP//////////""#);
}

#[test]
fn faulty_settings_are_refused_with_their_cause() {
    let cases = [
        (json!({ "type": "avro" }), "unknown variant `avro`"),
        (json!({ "flatten": { "delete": "drop" } }), "unknown field `delete`"),
        (json!({ "topic_prefix": "a b" }), "format.topic_prefix"),
        (json!({ "heartbeat_interval": "0s" }), "format.heartbeat_interval"),
        (json!({ "columns": [] }), "format.columns is empty"),
        (json!({ "exclude_columns": ["users.email"] }), "database.table.column"),
        (json!({ "exclude_columns": ["shop..*.email"] }), "database.table.column"),
        (json!({ "exclude_columns": ["shop.users_.*.email"] }), "regular expression"),
        (json!({ "mask": [{ "columns": ["a.b.c"], "length": u32::MAX }] }), "format.mask.length"),
        (json!({ "keys": [{ "tables": ["a.b"], "columns": ["x", "X"] }] }), "lists x twice"),
        (json!({ "routes": [{ "regex": "a)(b", "topic": "t" }] }), "not a regular expression"),
        (json!({ "routes": [{ "regex": "(a)", "topic": "$2" }] }), "no such group"),
        (json!({ "routes": [{ "regex": "a", "topic": "$é" }] }), "a group's number"),
        (json!({ "routes": [{ "regex": "a", "topic": "{shard}" }] }), "format.routes.topic"),
        (json!({ "routes": [{ "regex": "a", "topic": "t", "key_regex": "a" }] }), "needs a key_value"),
        (json!({ "flatten": {}, "skip": [] }), "truncate"),
        (json!({ "flatten": { "deletes": "rewrite_with_tombstone" }, "tombstones": false }), "format.tombstones"),
        (json!({ "flatten": { "fields": ["source.op"] } }), "not a field of the envelope"),
        (json!({ "flatten": { "fields": ["op", "table:op"] } }), "adds __op twice"),
    ];
    for (settings, cause) in cases {
        let refusal = config(settings).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
