//! Tailrace's records equal those of Debezium's real connector, and it can take that connector's place.

use std::collections::BTreeSet;

use serde_json::Value;
use testbed::machine::{self, Jvm, unique};
use testbed::postgres::PASSWORD;
use testbed::{Connect, Kafka, Postgres, Reader, Record, Tailrace, wait};

use super::values::{COMMON, CUSTOM_TYPES, insert, table};
use super::{SMALL_TABLE, published};

/// This function lists where two values differ, with the fields of a schema by their names.
fn differences(path: &str, ours: &Value, theirs: &Value, found: &mut BTreeSet<String>) {
    match (ours, theirs) {
        (Value::Object(left), Value::Object(right)) if left.keys().eq(right.keys()) => {
            left.iter()
                .for_each(|(name, value)| differences(&format!("{path}.{name}"), value, &right[name], found));
        }
        (Value::Array(left), Value::Array(right)) if left.len() == right.len() => {
            for (left, right) in left.iter().zip(right) {
                differences(
                    &format!("{path}.{}", left["field"].as_str().unwrap_or("item")),
                    left,
                    right,
                    found,
                );
            }
        }
        _ if ours == theirs => {}
        _ => drop(found.insert(format!(
            "{path}: {:.700} is not {:.700}",
            ours.to_string(),
            theirs.to_string()
        ))),
    }
}

/// This function removes what says who wrote a record, and when.
fn comparable(mut value: Value) -> Value {
    if value.is_null() {
        return value;
    }
    let payload = &mut value["payload"];
    let of_copy: &[&str] = if payload["op"] == "r" {
        &["snapshot", "sequence", "txId", "lsn", "ts_ms", "ts_us", "ts_ns"]
    } else {
        &[]
    };
    payload["source"].as_object_mut().unwrap().shift_remove("shard");
    for name in of_copy.iter().chain(&["version", "name"]) {
        payload["source"][name] = Value::Null;
    }
    ["ts_ms", "ts_us", "ts_ns"]
        .iter()
        .for_each(|name| payload[name] = Value::Null);
    let source = value["schema"]["fields"][2]["fields"].as_array_mut().unwrap();
    source.retain(|field| field["field"] != "shard");
    value
}

#[test]
fn records_equal_debeziums_and_a_takeover_goes_on_from_its_offset() {
    let (server, kafka) = (Postgres::start(&[]), Kafka::shared());
    let row = |name, id: usize| insert(name, id, COMMON.map(|case| case.1[id % 2]).into_iter());
    let names = ["plain", "required", "whole"];
    let created = names.map(|name| {
        table(
            name,
            COMMON.map(|case| case.0).into_iter(),
            if name == "required" { "NOT NULL" } else { "" },
        ) + &row(name, 0)
            + &row(name, 1)
    });
    let large = "CREATE TABLE large (id int PRIMARY KEY, v int, t text, b bytea, n int[], a text[], j jsonb);";
    let (mut session, _) = published(
        &server,
        &format!(
            "{CUSTOM_TYPES}; {}{large} ALTER TABLE whole REPLICA IDENTITY FULL; {SMALL_TABLE}",
            created.concat()
        ),
    );
    let (ours, theirs) = (unique("ours"), unique("theirs"));
    let connect = Connect::start_with(kafka, Jvm::QuickStart, &["debezium-postgres"]);
    let schemas = [
        ("key.converter", "org.apache.kafka.connect.json.JsonConverter"),
        ("value.converter", "org.apache.kafka.connect.json.JsonConverter"),
        ("extended.headers.enabled", "false"),
    ];
    connect.add_postgres(&theirs, &server, &session.database, &schemas);
    let with_schemas = |name: &str| {
        server
            .pipeline(name, &session.database)
            .to(kafka)
            .set("format", "key_schemas", true)
            .set("format", "value_schemas", true)
    };
    let pipeline = with_schemas(&ours);
    Tailrace::catch_up(&pipeline);
    for name in names {
        session.run(&(row(name, 2) + &row(name, 3)));
        session.run(&format!("UPDATE {name} SET c2 = 5 WHERE id = 2; UPDATE {name} SET id = 4 WHERE id = 3; DELETE FROM {name} WHERE id = 0"));
    }
    session.run(
        "INSERT INTO large SELECT 1, 0, string_agg(md5(n::text), ''), string_agg(sha256(n::text::bytea), ''), array_agg(hashint4(n)),
           array_agg(md5(n::text)), jsonb_agg(md5(n::text)) FROM generate_series(1, 1000) n; UPDATE large SET v = 1",
    );
    Tailrace::catch_up(&pipeline);

    let mut found = BTreeSet::new();
    for (name, count) in [("plain", 10), ("required", 10), ("whole", 10), ("large", 2)] {
        let read = |prefix: &str| {
            let records = Reader::new(kafka, &[format!("{prefix}.public.{name}")]).take(count);
            let renamed = |value: &dyn ToString| value.to_string().replace(prefix, "prefix");
            Vec::from_iter(records.iter().map(|record| {
                (
                    renamed(&format!("{:?}", record.key)),
                    comparable(serde_json::from_str(&renamed(&record.value)).unwrap()),
                )
            }))
        };
        for ((our_key, ours), (their_key, theirs)) in read(&ours).iter().zip(read(&theirs)) {
            assert_eq!(*our_key, their_key);
            differences(name, ours, &theirs, &mut found);
        }
    }
    // A required hstore that a delete does not hold has the zero of any other JSON column.
    assert_eq!(
        Vec::from_iter(found),
        [r#"required.payload.before.c40: "" is not "{}""#]
    );

    let topic = format!("{theirs}.public.t");
    session.run("INSERT INTO t VALUES (1, 1), (2, 2)");
    wait::until("Debezium has sent the rows", || kafka.read(&topic).len() == 3);
    connect.stop(&theirs);
    session.run("INSERT INTO t VALUES (3, 3)");
    let url = format!("{}/connectors/{theirs}", connect.url());
    let imported = Tailrace::command(&["import", &url, connect.worker_file()]).succeeded();
    let file = machine::scratch("imported").join("pipeline.toml");
    machine::write(&file, &imported.stdout);
    let arguments = ["run", file.to_str().unwrap(), "--until-caught-up"];
    Tailrace::spawn_with(&arguments, &[("PGPASSWORD", PASSWORD)])
        .finish()
        .succeeded();
    let id = |record: &Record| record.value["payload"]["after"]["id"].clone();
    assert_eq!(Vec::from_iter(kafka.read(&topic).iter().map(id)), [0, 1, 2, 3]);
}
