//! These tests cover the edges that the comparison with real Debezium does not reach.

use std::sync::Arc;

use serde_json::{Value, json};
use tailrace_change::{
    Batch, Cell, Change, Column, ControlEvent, DataType, LocalDateTime, Op, SourceField, SourceFieldKind, SourceInfo,
    TableName, TableSchema,
};
use tailrace_connector::format::{Encoder, RecordParser, RecordSource, Records, SOURCE_HEADER, StoredRecord};
use tailrace_connector::{Effect, Format, FormatContext, FormatEntry, NULL_HASH, ShardTable, SourceDescription};
use tailrace_settings::Document;

use super::{Debezium, DebeziumConfig};

mod change_model;
mod read_back;

/// These are the fields that the MySQL source declares.
const FIELDS: &[SourceField] = &[
    SourceField::new("server_id", SourceFieldKind::Int),
    SourceField::new("gtid", SourceFieldKind::Transaction).optional(),
    SourceField::new("file", SourceFieldKind::Text).position(),
    SourceField::new("pos", SourceFieldKind::Int).position(),
    SourceField::new("row", SourceFieldKind::Row),
    SourceField::new("thread", SourceFieldKind::Int).optional(),
    SourceField::new("query", SourceFieldKind::Text).optional(),
];

const CONTEXT: FormatContext = FormatContext {
    pipeline: "p",
    source: SourceDescription {
        name: "mysql",
        connector: "mysql",
        fields: FIELDS,
    },
    database: None,
    mappings: None,
    needs_sequences: false,
};

fn build(settings: Value, context: FormatContext) -> Result<Debezium, String> {
    let config: DebeziumConfig = serde_json::from_value(settings).map_err(|error| error.to_string())?;
    Debezium::new(config, context)
}

fn format(settings: Value) -> Debezium {
    build(settings, CONTEXT).unwrap()
}

/// This function makes `shop.<name> (id INT, word TEXT)`, with the given column as its key.
fn table(name: &str, key: usize) -> Arc<TableSchema> {
    let column = |name: &str, kind| Column {
        name: name.into(),
        kind,
        nullable: false,
    };
    let columns = vec![
        column(
            "id",
            DataType::Int {
                bytes: 4,
                unsigned: false,
            },
        ),
        column("word", DataType::Text),
    ];
    TableSchema::new(TableName::new("shop", name), columns, vec![key])
}

fn push(batch: &mut Batch, table: &Arc<TableSchema>, op: Op, images: &[(i64, &str)]) {
    let file = batch.add_text("binlog.1");
    let values = batch.add_source_values(&[Cell::Int(0), Cell::Text(file), Cell::Int(4)]);
    let origin = batch.add_origin(SourceInfo {
        commit_micros: Some(7_000),
        values,
        ..SourceInfo::default()
    });
    let (table, first_cell) = (batch.add_table(table), batch.cells.len() as u32);
    batch.changes.push(Change::new(op, table, origin, first_cell));
    for (id, word) in images {
        let word = batch.add_text(word);
        batch.cells.extend([Cell::Int(*id), Cell::Text(word)]);
    }
}

fn one(table: &Arc<TableSchema>, op: Op, images: &[(i64, &str)]) -> Batch {
    let mut batch = Batch::default();
    push(&mut batch, table, op, images);
    batch
}

#[derive(Debug, Clone, Default, PartialEq)]
struct OwnedRecord {
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
}

fn stored(records: &Records) -> Vec<OwnedRecord> {
    let part = |range| records.part(range).map(<[u8]>::to_vec);
    let stored = records.records.iter().map(|record| OwnedRecord {
        key: part(&record.key),
        value: part(&record.value),
        headers: record
            .headers
            .iter()
            .map(|(name, value)| (name.to_string(), part(value)))
            .collect(),
    });
    stored.collect()
}

fn encode(format: &Debezium, batch: &Batch) -> Vec<OwnedRecord> {
    stored(&format.encoder("s1").encode(batch).unwrap())
}

fn parsed(part: &Option<Vec<u8>>) -> Value {
    part.as_ref()
        .map_or(Value::Null, |text| serde_json::from_slice(text).unwrap())
}

/// This function returns the one table that is refused, and the cause.
fn refusal(settings: Value, batch: &Batch) -> (String, String) {
    let records = format(settings).encoder("s1").encode(batch).unwrap();
    let [(table, why)] = &records.refused[..] else {
        panic!("{:?}", records.refused)
    };
    assert!(
        records
            .records
            .iter()
            .all(|record| records.routes[record.route as usize].table != *table)
    );
    (table.to_string(), why.cause.clone())
}

#[test]
fn the_default_record_keeps_its_bytes() {
    let records = encode(
        &format(json!({})),
        &one(&table("t", 0), Op::Update, &[(1, "a"), (1, "b")]),
    );
    let expected = concat!(
        r#"{"before":{"id":1,"word":"a"},"after":{"id":1,"word":"b"},"source":{"version":""#,
        env!("CARGO_PKG_VERSION"),
        r#"","connector":"mysql","name":"p","ts_ms":7,"snapshot":"false","db":"shop","sequence":null,"ts_us":7000,"#,
        r#""ts_ns":7000000,"table":"t","server_id":0,"gtid":null,"file":"binlog.1","pos":4,"row":0,"thread":null,"#,
        r#""query":null,"shard":"s1"},"transaction":null,"op":"u","ts_ms":"#
    );
    assert_eq!(
        String::from_utf8_lossy(&records[0].value.as_ref().unwrap()[..expected.len()]),
        expected
    );
    assert_eq!(
        (records[0].key.as_deref(), records[0].headers.len()),
        (Some(&br#"{"id":1}"#[..]), 0)
    );
}

#[test]
fn a_truncate_needs_none_of_the_columns_that_the_settings_name() {
    let format = format(json!({ "skip": [], "keys": [{ "tables": ["*.*"], "columns": ["word"] }] }));
    let records = encode(
        &format,
        &one(
            &TableSchema::new(TableName::new("shop", "t"), vec![], vec![]),
            Op::Truncate,
            &[],
        ),
    );
    assert_eq!((records.len(), &records[0].key), (1, &None));
    assert_eq!(parsed(&records[0].value)["op"], "t");
}

#[test]
fn a_transaction_resumed_in_the_middle_gets_the_same_counts() {
    let transaction = |sent: usize| {
        let (mut batch, a, b) = (Batch::default(), table("a", 0), table("b", 0));
        batch.add_event(ControlEvent::Begin {
            origin: 0,
            is_repeat: sent > 0,
        });
        push(&mut batch, &a, Op::Update, &[(1, "moves"), (2, "moves")]);
        push(&mut batch, &b, Op::Insert, &[(1, "")]);
        push(&mut batch, &a, Op::Insert, &[(3, "")]);
        batch.add_event(ControlEvent::Commit { origin: 2 });
        batch.changes[..sent]
            .iter_mut()
            .for_each(|change| change.is_repeat = true);
        let values = encode(&format(json!({ "transactions": true })), &batch);
        let values = values.iter().map(|record| parsed(&record.value));
        Vec::from_iter(values.map(|value| value.get("transaction").unwrap_or(&value).clone()))
    };
    let whole = transaction(0);
    assert_eq!(
        whole[5],
        json!({ "id": "file=binlog.1,pos=4", "total_order": 4, "data_collection_order": 3 })
    );
    assert_eq!(
        (
            &whole[6]["event_count"],
            &whole[6]["data_collections"][0]["event_count"]
        ),
        (&json!(4), &json!(3))
    );
    assert_eq!(transaction(1), whole[4..]);
    assert_eq!(transaction(3), whole[6..]);
}

#[test]
fn tables_whose_names_make_one_topic_have_distinct_names_in_reserve() {
    let mut batch = one(&table("顧客", 0), Op::Insert, &[(1, "")]);
    push(&mut batch, &table("注文", 0), Op::Insert, &[(1, "")]);
    let routes = format(json!({})).encoder("s1").encode(&batch).unwrap().routes;
    assert_eq!([&routes[0].topic, &routes[1].topic], ["p.shop.__", "p.shop.__"]);
    assert_eq!(
        [routes[0].id(), routes[1].id()],
        ["p.shop.__-6215157036ae", "p.shop.__-03e9f7225182"]
    );
    let (second, cause) = refusal(json!({ "routes": [{ "regex": ".*", "topic": "all" }] }), &batch);
    assert!(second == "shop.注文" && cause.contains("both get the name"), "{cause}");
    let parted = format(json!({ "routes": [{ "regex": ".*注文", "topic": "orders" }] }));
    let routes = parted.encoder("s1").encode(&batch).unwrap().routes;
    assert_eq!([&routes[0].topic, &routes[1].topic], ["p.shop.__", "orders"]);
}

#[test]
fn a_table_that_the_settings_do_not_fit_is_refused() {
    let batch = one(&table("t", 1), Op::Insert, &[(1, "private")]);
    let cases = [
        (
            json!({ "keys": [{ "tables": ["shop.*"], "columns": ["code"] }] }),
            "format.keys names the column code",
        ),
        (
            json!({ "mask": [{ "columns": ["*.*.WORD"], "length": 1 }] }),
            "format.mask lists column word, which is part",
        ),
        (
            json!({ "hash": [{ "columns": ["*.*.id"], "salt": "" }] }),
            "format.hash lists column id, which does not",
        ),
        (
            json!({ "exclude_columns": ["*.*.word"] }),
            "format.exclude_columns lists column word, which is part",
        ),
        (
            json!({ "columns": ["*.*.id"] }),
            "format.columns leaves out column word, which is part",
        ),
        (
            json!({ "truncate": [{ "columns": ["*.*.wo*"], "length": 1 }] }),
            "format.truncate lists column word, which is",
        ),
        (
            json!({ "truncate": [{ "columns": ["*.*.id"], "length": 1 }] }),
            "format.truncate lists column id, which does",
        ),
        (
            json!({ "shard_key_field": "word" }),
            "its key would have two fields named word",
        ),
        (
            json!({ "flatten": { "fields": ["id"], "field_prefix": "" } }),
            "format.flatten adds the field id",
        ),
    ];
    for (settings, cause) in cases {
        let (table, actual) = refusal(settings, &batch);
        assert!(
            table == "shop.t" && actual.starts_with(cause) && !actual.contains("private"),
            "{actual}"
        );
    }
    let unsalted = format(json!({ "hash": [{ "columns": ["*.*.word"], "salt": "${TAILRACE_UNSET}" }] }));
    let stop = unsalted.encoder("s1").encode(&batch).unwrap_err();
    assert!(
        stop.is_fatal() && stop.cause.starts_with("format.hash.salt: the env"),
        "{stop}"
    );
}

#[test]
fn the_rules_that_hide_a_tables_columns_apply_to_its_working_tables() {
    let rules = [
        json!({ "exclude_columns": ["shop.t.word"] }),
        json!({ "columns": ["shop.t.id", "shop._*.*"] }),
        json!({ "mask": [{ "columns": ["shop.t.word"], "length": 1 }] }),
        json!({ "hash": [{ "columns": ["shop.t.word"], "salt": "" }] }),
        json!({ "truncate": [{ "columns": ["shop.t.word"], "length": 1 }] }),
    ];
    for settings in rules {
        let shows = |name: &str| {
            let records = encode(
                &format(settings.clone()),
                &one(&table(name, 0), Op::Insert, &[(1, "private")]),
            );
            parsed(&records[0].value)["after"]["word"] == "private"
        };
        let working = ["_t_gho", "__t_new", "_t_old", "_t_20260131093000_del", "_t_rev_del"];
        assert_eq!(
            (working.map(shows), ["_t_other", "_u_old"].map(shows)),
            ([false; 5], [true; 2]),
            "{settings}"
        );
    }
}

#[test]
fn a_column_is_omitted_unless_values_or_a_custom_key_use_it() {
    let keys = json!([{ "tables": ["shop.t"], "columns": ["Code"] }]);
    let omitted = |format: &Debezium, table: &str| {
        ["id", "word", "code", ""].map(|column| format.omits(&TableName::new("shop", table), column))
    };
    let excluding = format(json!({ "exclude_columns": ["shop.t.word", "shop.t.code"], "keys": keys }));
    assert_eq!(
        (omitted(&excluding, "t"), omitted(&excluding, "u")),
        ([false, true, false, true], [false; 4])
    );
    assert_eq!(
        omitted(&format(json!({ "columns": ["shop.t.id"], "keys": keys })), "t"),
        [false, true, false, true]
    );
}

#[test]
fn a_layout_keeps_its_name_until_a_setting_changes_keys_or_topics() {
    let name = |settings| format(settings).key_layout().unwrap();
    // Checkpoints hold this name, and another would repair every table at an upgrade.
    assert_eq!(name(json!({})), "b8c9804cd4ba0ab0");
    for same in [
        json!({ "shard_key_field": false }),
        json!({ "value_schemas": true, "tombstones": false }),
    ] {
        assert_eq!(name(same), name(json!({})));
    }
    let hash = |salt| json!({ "hash": [{ "columns": ["a.b.c"], "salt": salt }] });
    let different = [
        json!({}),
        json!({ "shard_key_field": true }),
        json!({ "shard_key_field": "s" }),
        json!({ "topic_prefix": "q" }),
        json!({ "key_schemas": true }),
        json!({ "decimals": "string" }),
        json!({ "times": "connect" }),
        json!({ "keys": [{ "tables": ["a.b"], "columns": ["c"] }] }),
        json!({ "routes": [{ "regex": ".*", "topic": "all" }] }),
        json!({ "routes": [{ "regex": ".*", "topic": "all", "unique_keys": false }] }),
        hash("a"),
        hash("b"),
    ];
    assert_eq!(
        std::collections::BTreeSet::from(different.clone().map(name)).len(),
        different.len()
    );
}

#[test]
fn a_row_that_is_sent_again_gets_a_sequence_that_no_reader_has_seen() {
    let table = table("t", 0);
    let format = build(
        json!({}),
        FormatContext {
            needs_sequences: true,
            ..CONTEXT
        },
    )
    .unwrap();
    let mut encoder = format.encoder("s1");
    let sequence = |encoder: &mut Box<dyn Encoder>| {
        let records = stored(&encoder.encode(&one(&table, Op::Read, &[(1, "a")])).unwrap());
        parsed(&records[0].value)["source"]["sequence"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert_eq!(sequence(&mut encoder), "0/0/");
    encoder.mark_resent(&table.name);
    let (second, third) = (sequence(&mut encoder), sequence(&mut encoder));
    assert!(second.starts_with("0/1/repair-") && second != third, "{second} {third}");
}

#[test]
fn a_hashed_key_is_hashed_in_full_in_keys_and_headers() {
    const OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    let format = format(json!({ "hash": [{ "columns": ["*.*.word"], "salt": "a", "length": 4 }] }));
    let records = encode(&format, &one(&table("t", 1), Op::Update, &[(1, "bc"), (1, "other")]));
    assert_eq!(parsed(&records[0].key), json!({ "word": OF_ABC }));
    assert_eq!(parsed(&records[0].value)["before"]["word"], OF_ABC[..4]);
    assert_eq!(
        records[2].headers,
        [("__debezium.oldkey".into(), records[0].key.clone())]
    );
}

#[test]
fn truncating_splits_no_character_and_a_bound_on_all_columns_leaves_keys_whole() {
    let format = format(json!({ "truncate": [{ "columns": ["*.*.*"], "length": 2 }] }));
    let records = encode(&format, &one(&table("t", 1), Op::Insert, &[(100, "é😀")]));
    assert_eq!(parsed(&records[0].value)["after"], json!({ "id": 100, "word": "é" }));
    assert_eq!(parsed(&records[0].key), json!({ "word": "é😀" }));
}

#[test]
fn a_repairs_delete_holds_no_column_that_has_been_hidden_since() {
    let table = table("t", 0);
    for shape in [
        json!({}),
        json!({ "value_schemas": true }),
        json!({ "value_schemas": true, "flatten": { "deletes": "rewrite" } }),
    ] {
        let earlier = format(shape.clone());
        let old = encode(&earlier, &one(&table, Op::Insert, &[(1, "private")])).remove(0);
        let record = StoredRecord {
            key: old.key.as_deref(),
            value: old.value.as_deref(),
            source: None,
        };
        let row = earlier.read_back().unwrap().parser(&[], None).deletion(record).unwrap();
        let mut settings = shape;
        settings["hash"] = json!([{ "columns": ["*.*.word"], "salt": "" }]);
        let delete = encode(
            &format(settings),
            &Batch::of_event(ControlEvent::Stale {
                table: table.clone(),
                rows: vec![row],
            }),
        );
        let text = parsed(&delete[0].value).to_string();
        assert!(
            text.contains(r#""id":1"#) && !text.contains("private") && !text.contains("word"),
            "{text}"
        );
    }
}

#[test]
fn values_beyond_debeziums_range_keep_their_meaning() {
    let text = |settings, kind, cell| {
        let table = TableSchema::new(
            TableName::new("a", "b"),
            vec![Column {
                name: "v".into(),
                kind,
                nullable: false,
            }],
            vec![],
        );
        let (mut batch, format) = (one(&table, Op::Insert, &[]), format(settings));
        batch.cells.push(cell);
        let value = String::from_utf8(encode(&format, &batch).remove(0).value.unwrap()).unwrap();
        value
            .split_once(r#""after":{"v":"#)
            .unwrap()
            .1
            .split_once('}')
            .unwrap()
            .0
            .to_owned()
    };
    let (iso, nanos) = (|| json!({ "times": "isostring" }), json!({ "times": "nanoseconds" }));
    let last_day = Cell::LocalDateTime(LocalDateTime {
        year: 9999,
        month: 12,
        day: 31,
        ..LocalDateTime::default()
    });
    assert_eq!(
        text(nanos, DataType::DateTime { precision: 0 }, last_day),
        "253402214400000000000"
    );
    assert_eq!(
        text(iso(), DataType::Time { precision: 1 }, Cell::Micros(-3_020_398_500_000)),
        r#""-838:59:58.5Z""#
    );
    assert_eq!(
        text(iso(), DataType::Date, Cell::LocalDateTime(LocalDateTime::default())),
        r#""1970-01-01Z""#
    );
    let (precise, bigint) = (
        json!({ "unsigned_bigints": "precise" }),
        DataType::Int {
            bytes: 8,
            unsigned: true,
        },
    );
    assert_eq!(text(precise, bigint, Cell::UInt(u64::MAX)), r#""AP//////////""#);
}

#[test]
fn faulty_settings_are_refused_with_their_cause() {
    let cases = [
        (json!({ "flatten": { "delete": "drop" } }), "unknown field `delete`"),
        (json!({ "topic_prefix": "a b" }), "format.topic_prefix"),
        (json!({ "heartbeat_interval": "0s" }), "format.heartbeat_interval"),
        (json!({ "columns": [] }), "format.columns is empty"),
        (json!({ "exclude_columns": ["users.email"] }), "database.table.column"),
        (json!({ "exclude_columns": ["shop..*.email"] }), "database.table.column"),
        (
            json!({ "exclude_columns": ["shop.users_.*.email"] }),
            "regular expression",
        ),
        (
            json!({ "mask": [{ "columns": ["a.b.c"], "length": u32::MAX }] }),
            "format.mask.length",
        ),
        (
            json!({ "keys": [{ "tables": ["a.b"], "columns": ["x", "X"] }] }),
            "lists x twice",
        ),
        (
            json!({ "routes": [{ "regex": "a)(b", "topic": "t" }] }),
            "not a regular expression",
        ),
        (
            json!({ "routes": [{ "regex": "(a)", "topic": "$2" }] }),
            "no such group",
        ),
        (
            json!({ "routes": [{ "regex": "a", "topic": "$é" }] }),
            "a group's number",
        ),
        (
            json!({ "routes": [{ "regex": "a", "topic": "{shard}" }] }),
            "format.routes.topic",
        ),
        (
            json!({ "routes": [{ "regex": "a", "topic": "t", "key_regex": "a" }] }),
            "needs a key_value",
        ),
        (json!({ "flatten": {}, "skip": [] }), "truncate"),
        (
            json!({ "flatten": { "deletes": "rewrite_with_tombstone" }, "tombstones": false }),
            "format.tombstones",
        ),
        (
            json!({ "flatten": { "fields": ["source.op"] } }),
            "not a field of the envelope",
        ),
        (
            json!({ "flatten": { "fields": ["op", "table:op"] } }),
            "adds __op twice",
        ),
    ];
    for (settings, cause) in cases {
        let refusal = build(settings, CONTEXT).err().unwrap();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_file_may_leave_the_type_out_and_an_unknown_type_or_key_is_refused_with_its_line() {
    let entry = FormatEntry::of::<DebeziumConfig>();
    let schema = (entry.schema)();
    assert_eq!(
        (schema.get("required"), &schema["properties"]["type"]["const"]),
        (None, &json!("debezium"))
    );
    let unknown_type = Document("[format]\ntype = 'avro'")
        .format_type(&[entry.name])
        .unwrap_err();
    assert!(
        unknown_type.starts_with("line 2: unknown value `avro`"),
        "{unknown_type}"
    );
    let unknown_key = (entry.parse)(&Document("[format]\nmask = []\nexclude_column = []"), CONTEXT)
        .err()
        .unwrap();
    assert_eq!(
        unknown_key,
        "line 3: unknown key `exclude_column`; did you mean `exclude_columns`?"
    );
}

#[test]
fn table_mappings_may_only_choose_tables_and_columns() {
    let locator = json!({ "schema-name": "%", "table-name": "%" });
    let rules = json!({ "rules": [
        { "rule-type": "selection", "rule-action": "include", "object-locator": locator },
        { "rule-type": "object-mapping", "rule-id": 2, "rule-action": "map-record-to-record", "object-locator": locator },
    ] });
    let mappings: tailrace_mappings::TableMappings = rules.to_string().parse().unwrap();
    let refusal = build(
        json!({}),
        FormatContext {
            mappings: Some(&mappings),
            ..CONTEXT
        },
    )
    .err()
    .unwrap();
    assert!(
        refusal.starts_with("table_mappings: rule 2 does more than choose tables and columns"),
        "{refusal}"
    );
}
