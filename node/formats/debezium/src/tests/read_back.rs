//! Records read back as what their rows project to.

use super::*;
use futures_util::FutureExt;

/// A parser finds a record's author, effect, key and fields' hashes.
type Parsed = (RecordSource, Effect, String, Vec<u64>);

impl OwnedRecord {
    fn borrowed(&self) -> StoredRecord<'_> {
        let source = self
            .headers
            .iter()
            .find(|(name, _)| name == SOURCE_HEADER)
            .and_then(|(_, it)| it.as_deref());
        StoredRecord {
            key: self.key.as_deref(),
            value: self.value.as_deref(),
            source,
        }
    }

    fn of(key: &str, value: &[u8]) -> Self {
        Self {
            key: Some(key.into()),
            value: Some(value.to_vec()),
            headers: Vec::new(),
        }
    }
}

fn part(table: &Arc<TableSchema>) -> ShardTable {
    ShardTable::new("s1", table.clone())
}

fn parser(format: &Debezium, table: &Arc<TableSchema>, only_shard: Option<&str>) -> Box<dyn RecordParser> {
    let (read_back, part) = (format.read_back().unwrap(), part(table));
    read_back.parser(
        &[(7, &part, &*read_back.projector(&part).now_or_never().unwrap().unwrap())],
        only_shard,
    )
}

fn parse_all(parser: &mut Box<dyn RecordParser>, records: &[OwnedRecord]) -> Vec<Parsed> {
    let mut found = Vec::new();
    for record in records {
        parser.parse(record.borrowed(), &mut |row| {
            found.push((
                row.author.clone(),
                row.effect,
                String::from_utf8_lossy(row.key).into(),
                row.values.into(),
            ));
        });
    }
    found
}

/// This function returns what the part's records would say of the batch's images.
fn project(format: &Debezium, batch: &Batch) -> Vec<Parsed> {
    let mut images = Vec::new();
    let projector = format
        .read_back()
        .unwrap()
        .projector(&part(&batch.tables[0]))
        .now_or_never()
        .unwrap()
        .unwrap();
    projector.project(batch, &batch.changes, &mut |_, key, values| {
        images.push((
            RecordSource::Part(7),
            Effect::Put,
            String::from_utf8_lossy(key).into(),
            values.into(),
        ));
    });
    images
}

/// This function returns settings for every shape of record, with and without schemas, routes and added key fields.
fn shapes() -> Vec<Value> {
    let flat = |deletes| json!({ "deletes": deletes, "fields": ["op", "shard"], "headers": ["op"] });
    let mut shapes = Vec::new();
    for flatten in [
        Value::Null,
        flat("tombstone"),
        flat("drop"),
        flat("rewrite"),
        flat("rewrite_with_tombstone"),
    ] {
        shapes.push(json!({ "flatten": flatten }));
        shapes.push(json!({
            "flatten": flatten, "key_schemas": true, "value_schemas": true, "shard_key_field": "shard",
            "topic_prefix": "q", "routes": [{ "regex": r"q\.(.*)\.t", "topic": "$1_all" }],
            "hash": [{ "columns": ["*.*.word"], "salt": "a" }],
        }));
    }
    shapes
}

#[test]
fn every_shape_is_read_back_as_its_row() {
    for settings in shapes() {
        let (format, table) = (format(settings.clone()), table("t", 0));
        let mut batch = one(&table, Op::Insert, &[(1, "😀\"}")]);
        push(&mut batch, &table, Op::Read, &[(2, "b")]);
        let found = parse_all(&mut parser(&format, &table, None), &encode(&format, &batch));
        assert_eq!(found, project(&format, &batch), "{settings}");
        assert!(
            found[0].2.starts_with(r#"{"id":1"#) && found[0].3[1] != found[1].3[1],
            "{found:?}"
        );
    }
}

#[test]
fn reading_and_projecting_allocate_nothing_for_a_row() {
    for settings in shapes() {
        let (format, table, mut batch) = (format(settings.clone()), table("t", 0), Batch::default());
        (0..1000).for_each(|id| push(&mut batch, &table, Op::Update, &[(id, "a"), (id, "b")]));
        let (ours, theirs) = (
            encode(&format, &batch),
            stored(&format.encoder("s2").encode(&batch).unwrap()),
        );
        let (mut parser, mut visits) = (parser(&format, &table, None), 0);
        let projector = format
            .read_back()
            .unwrap()
            .projector(&part(&table))
            .now_or_never()
            .unwrap()
            .unwrap();
        let counted = allocation_counter::measure(|| {
            for record in ours.iter().zip(&theirs).flat_map(|(ours, theirs)| [ours, theirs]) {
                parser.parse(record.borrowed(), &mut |_| visits += 1);
            }
            projector.project(&batch, &batch.changes, &mut |_, _, _| visits += 1);
        });
        assert!(
            visits == 4000 && counted.count_total < 100,
            "{} allocations with {settings}",
            counted.count_total
        );
    }
}

#[test]
fn a_stale_row_gets_the_records_of_a_delete() {
    for settings in shapes()
        .into_iter()
        .chain([json!({ "tombstones": false }), json!({ "skip": ["delete"] })])
    {
        let (format, table) = (format(settings.clone()), table("t", 0));
        let mut parser = parser(&format, &table, None);
        let last = encode(&format, &one(&table, Op::Read, &[(1, "a")]));
        let rows = vec![parser.deletion(last[0].borrowed()).unwrap()];
        let stale = format
            .encoder("s1")
            .encode(&Batch::of_event(ControlEvent::Stale {
                table: table.clone(),
                rows,
            }))
            .unwrap();
        assert!(stale.routes.iter().all(|route| **route == format.route(&table.name)));
        let timeless = |record: &OwnedRecord| {
            let mut value = parsed(&record.value);
            let payload = if value["payload"].is_null() {
                &mut value
            } else {
                &mut value["payload"]
            };
            payload.as_object_mut().into_iter().for_each(|fields| {
                fields.retain(|name, _| name != "source" && !name.starts_with("ts_"));
            });
            (record.key.clone(), value, record.headers.len())
        };
        // Nothing says whether a stored value has been hashed, so the delete leaves that column out.
        let mut narrowed = settings.clone();
        narrowed["exclude_columns"] = settings["hash"][0].get("columns").cloned().unwrap_or(json!([]));
        let (stale, deleted) = (
            stored(&stale),
            encode(&super::format(narrowed), &one(&table, Op::Delete, &[(1, "a")])),
        );
        assert_eq!(
            Vec::from_iter(stale.iter().map(timeless)),
            Vec::from_iter(deleted.iter().map(timeless))
        );
        let is_dropped = settings["flatten"]["deletes"] == "drop" || settings["skip"].is_array();
        let found = parse_all(&mut parser, &stale);
        assert!(
            found.is_empty() == is_dropped && found.iter().all(|it| it.1 == Effect::Remove),
            "{settings}"
        );
        assert!(stale.iter().all(|record| parser.deletion(record.borrowed()).is_none()));
    }
}

#[test]
fn a_table_without_a_key_is_read_back_as_rows_that_come_and_go() {
    let format = format(json!({ "skip": [] }));
    let table = TableSchema::new(TableName::new("shop", "t"), table("t", 0).columns.clone(), Vec::new());
    let mut batch = one(&table, Op::Insert, &[(1, "a")]);
    push(&mut batch, &table, Op::Update, &[(1, "a"), (1, "b")]);
    push(&mut batch, &table, Op::Delete, &[(1, "b")]);
    let mut expected = project(&format, &batch);
    (expected[1].1, expected[3].1) = (Effect::Remove, Effect::Remove);
    expected.push((RecordSource::Part(7), Effect::Clear, String::new(), Vec::new()));
    push(
        &mut batch,
        &TableSchema::new(table.name.clone(), Vec::new(), Vec::new()),
        Op::Truncate,
        &[],
    );
    let (records, mut keyless) = (encode(&format, &batch), parser(&format, &table, None));
    assert_eq!(parse_all(&mut keyless, &records), expected);

    let rows = vec![keyless.deletion(records[0].borrowed()).unwrap()];
    let stale = encode(&format, &Batch::of_event(ControlEvent::Stale { table, rows }));
    assert_eq!(parse_all(&mut keyless, &stale), [expected[1].clone()]);
    let truncate = &records[records.len() - 1..];
    assert_eq!(
        parse_all(&mut parser(&format, &super::table("t", 0), None), truncate),
        []
    );
}

#[test]
fn a_field_that_a_record_lacks_is_null_and_one_that_the_table_lacks_is_ignored() {
    let (format, table) = (format(json!({})), table("t", 0));
    let of_debezium =
        br#"{"before":null,"after":{"gone":[{}],"id":1},"source":{"name":"p","db":"shop","table":"t"},"op":"c"}"#;
    let records = [OwnedRecord::of(r#"{"id":1}"#, of_debezium)];
    let mut expected = project(&format, &one(&table, Op::Read, &[(1, "a")]));
    expected[0].3[1] = NULL_HASH;
    assert_eq!(parse_all(&mut parser(&format, &table, Some("s1")), &records), expected);
    assert_eq!(
        parse_all(&mut parser(&format, &table, None), &records)[0].0,
        RecordSource::Unknown
    );
}

#[test]
fn what_is_not_the_parts_row_is_still_reported_under_its_key() {
    let (format, ours) = (format(json!({})), table("t", 0));
    let insert = |table: &Arc<TableSchema>| one(table, Op::Insert, &[(1, "a")]);
    let mut records = stored(&format.encoder("s2").encode(&insert(&ours)).unwrap());
    records.extend(encode(&format, &insert(&table("u", 0))));
    records.extend(encode(
        &build(
            json!({}),
            FormatContext {
                pipeline: "other",
                ..CONTEXT
            },
        )
        .unwrap(),
        &one(&ours, Op::Delete, &[(1, "a")]),
    ));
    let junk = [
        &b"\xff"[..],
        b"",
        b"[]",
        br#"{"source":1}"#,
        br#"{"schema":{"type":1}}"#,
        br#"{"after":{"id":"\"#,
    ];
    records.extend(junk.map(|value| OwnedRecord::of(r#"{"id":1}"#, value)));

    let other = |shard: &str, table| {
        (
            RecordSource::Other((shard.to_owned(), TableName::new("shop", table)).into()),
            Effect::Put,
        )
    };
    let mut expected = vec![other("s2", "t"), other("s1", "u")];
    expected.extend(vec![(RecordSource::Unknown, Effect::Remove); 2]);
    expected.extend(vec![(RecordSource::Unknown, Effect::Put); junk.len()]);
    let found = parse_all(&mut parser(&format, &ours, Some("s1")), &records);
    assert!(found.iter().all(|it| it.2 == r#"{"id":1}"#));
    assert_eq!(Vec::from_iter(found.into_iter().map(|it| (it.0, it.1))), expected);
}

#[test]
fn only_a_key_within_the_sources_key_lets_that_key_delete_a_row() {
    let deletes = |column| {
        let format = format(json!({ "keys": [{ "tables": ["*.*"], "columns": [column] }] }));
        format.read_back().unwrap().deletes_by_source_key(&table("t", 0))
    };
    assert_eq!(["id", "word", "none"].map(deletes), [true, false, false]);
}
