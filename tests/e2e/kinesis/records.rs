//! These tests cover DMS's records and their options.

use serde_json::{Value, json};
use testbed::machine::unique;
use testbed::{Kafka, MySql, Pipeline, Tailrace};

use super::{Scene, operation};
use crate::scene::small_table;

/// This function makes a database, and returns it with what the pipeline prints of the changes that `sql` makes.
fn printed(sql: &str, settings: &str) -> (Vec<Value>, String) {
    let database = unique("dms");
    MySql::shared().create_database(&database).run(sql);
    let pipeline = Pipeline::new("p", &database).from(&[MySql::shared()]);
    (
        Tailrace::catch_up(
            &pipeline
                .start("earliest")
                .with(&format!("[format]\ntype = 'dms'\n{settings}")),
        )
        .records(),
        database,
    )
}

fn fields(object: &Value) -> String {
    object
        .as_object()
        .unwrap()
        .keys()
        .cloned()
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_stream_gets_dms_records_by_default_with_the_primary_key_as_partition_key() {
    let mut scene = Scene::new(1, 1);
    let mut tailrace = scene.run(1);
    scene
        .session
        .run("UPDATE t SET v = NULL; TRUNCATE t; INSERT INTO t VALUES (2, 5); DELETE FROM t");
    tailrace.wait_for_rows(5);
    let records = scene.stream.read();
    let control = format!(
        "{}.{}.t",
        scene.pipeline.name(),
        records[0].value["metadata"]["schema-name"].as_str().unwrap()
    );
    let seen: Vec<_> = records
        .iter()
        .map(|it| json!([it.key, operation(&it.value), it.value["data"]]))
        .collect();
    let expected = json!([
        [control, "create-table", null],
        ["1", "load", {"id": 1, "v": 0}],
        ["1", "update", {"id": 1}],
        [control, "truncate-table", null],
        ["2", "insert", {"id": 2, "v": 5}],
        ["2", "delete", {"id": 2, "v": 5}],
    ]);
    assert_eq!(json!(seen), expected);
    let usual = "timestamp record-type operation partition-key-type schema-name table-name";
    let [control, load, update] = [0, 1, 2].map(|index| &records[index].value["metadata"]);
    assert_eq!(
        [fields(control), fields(load)],
        [(); 2].map(|()| format!("{usual} source-shard source-position"))
    );
    assert_eq!(
        fields(update),
        format!("{usual} transaction-id source-shard source-position")
    );
    assert_eq!(
        [&control["record-type"], &control["partition-key-type"]],
        ["control", "task-id"]
    );
    assert_eq!(
        [&load["record-type"], &load["partition-key-type"], &load["source-shard"]],
        ["data", "primary-key", "s1"]
    );
    assert!(
        load["timestamp"]
            .as_str()
            .is_some_and(|time| time.len() == 27 && humantime::parse_rfc3339(time).is_ok())
    );
}

#[test]
fn values_are_exact_and_the_same_copied_and_streamed() {
    let sql = "SET sql_mode = '', time_zone = '+02:00';
        CREATE TABLE t (id BIGINT UNSIGNED PRIMARY KEY, tiny TINYINT(1), d DECIMAL(40,2), f FLOAT, g DOUBLE, flag BIT(1),
            bits BIT(10), y YEAR, day DATE, zero DATE, dt DATETIME, dt6 DATETIME(6), ts TIMESTAMP, tm TIME(2), text TEXT,
            blank VARCHAR(5), b BLOB, e ENUM('a'), s SET('a', 'b'), j JSON, big MEDIUMTEXT);
        INSERT INTO t VALUES (18446744073709551615, 1, '-12345678901234567890123456789012345678.90', 1.1, 1e300, 1, 513,
            2024, '2024-02-29', '0000-00-00', '2022-03-14 14:17:40', '2022-03-14 14:17:40.00012', '2022-03-14 14:17:40',
            '-838:59:58.5', 'é\"\n😀', '', X'00FF', 'a', 'a,b', '{\"k\": [1]}', 'long')";
    let expected = concat!(
        r#"{"id":18446744073709551615,"tiny":1,"d":-12345678901234567890123456789012345678.90,"f":1.1,"g":1e+300,"flag":true,"#,
        r#""bits":"0x0201","y":2024,"day":"2024-02-29","zero":null,"dt":"2022-03-14T14:17:40Z","#,
        r#""dt6":"2022-03-14T14:17:40.000120Z","ts":"2022-03-14T12:17:40Z","tm":"-838:59:58.50","text":"é\"\n\uD83D\uDE00","#,
        r#""blank":"","b":"0x00FF","e":"a","s":"a,b","j":"{\"k\":[1]}","big":"long"}"#,
    );
    let database = unique("dms");
    MySql::shared().create_database(&database).run(sql);
    let definitions = ["copy", "earliest"].map(|start| {
        let pipeline = Pipeline::new("p", &database)
            .from(&[MySql::shared()])
            .start(start)
            .set("format", "type", "dms");
        let pipeline =
            pipeline
                .set("format", "IncludeNullAndEmpty", true)
                .set("format", "include_control_details", true);
        let outcome = Tailrace::catch_up(&pipeline.set("format", "message_format", "json-unformatted"));
        assert!(
            outcome
                .stdout
                .lines()
                .nth(1)
                .unwrap()
                .starts_with(&format!(r#"{{"data":{expected},"#)),
            "{outcome}"
        );
        outcome.records()[0]["control"]["table-def"].clone()
    });
    assert_eq!(definitions[0], definitions[1]);
    let (columns, key) = (&definitions[0]["columns"], &definitions[0]["primary-key"]);
    assert_eq!(
        (&columns["id"], key),
        (&json!({"type": "UINT64", "nullable": false}), &json!(["id"]))
    );
    assert_eq!(
        ["text", "big", "j", "b"].map(|name| &columns[name]["type"]),
        ["STRING", "NCLOB", "CLOB", "BYTES"]
    );
}

#[test]
fn options_add_transactions_partition_values_and_before_images() {
    let sql = "CREATE TABLE t (a INT, b VARBINARY(4), v INT, big LONGTEXT, PRIMARY KEY (a, b));
        BEGIN; INSERT INTO t VALUES (1, X'AB', 0, 'x'), (2, X'CD', 0, 'x'); COMMIT; UPDATE t SET a = 3, v = 1 WHERE a = 1";
    let settings = "include_transaction_details = true\ninclude_partition_value = true\npartition_include_schema_table = true\n\
        no_hex_prefix = true\nuse_large_integer_value = true\n[format.before_image]\nfield_name = 'before-image'\ncolumn_filter = 'all'";
    let (records, database) = printed(sql, settings);
    let [first, second, update] = [1, 2, 3].map(|index| &records[index]["metadata"]);
    assert_eq!(records[3]["before-image"], json!({"a": 1, "b": "AB", "v": 0}));
    assert_eq!(
        (fields(&records[1]), fields(&records[3])),
        ("data metadata".into(), "data before-image metadata".into())
    );
    assert_eq!(update["partition-key-value"], format!("{database}.t.3.AB"));
    assert_eq!(
        [first, second, update].map(|it| &it["transaction-record-id"]),
        [1, 2, 1]
    );
    assert_eq!(
        (first.get("prev-transaction-id"), &update["prev-transaction-record-id"]),
        (None, &json!(2))
    );
    assert!(
        first["transaction-id"] == second["transaction-id"] && first["transaction-id"] == update["prev-transaction-id"]
    );
    assert!(update["transaction-id"].as_u64() > first["transaction-id"].as_u64());
    assert!(humantime::parse_rfc3339(update["commit-timestamp"].as_str().unwrap()).is_ok());
    assert!(
        update["stream-position"]
            .as_str()
            .unwrap()
            .split(':')
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .is_ok()
    );
}

#[test]
fn ddl_makes_control_records_only_where_they_are_asked_for() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT); INSERT INTO t VALUES (1, 1, 1);
        ALTER TABLE t ADD c INT, DROP a, RENAME COLUMN b TO d, MODIFY id BIGINT, ADD INDEX (c);
        CREATE TABLE _t_gho LIKE t; RENAME TABLE t TO _t_del, _t_gho TO t; DROP TABLE _t_del;
        RENAME TABLE t TO u; DROP TABLE u";
    assert_eq!(
        printed(sql, "").0.iter().map(operation).collect::<Vec<_>>(),
        ["create-table", "insert"]
    );

    let (records, database) = printed(
        sql,
        "include_table_alter_operations = true\ninclude_control_details = true",
    );
    let seen: Vec<_> = records[2..]
        .iter()
        .map(|it| json!([operation(it), it["metadata"]["table-name"], it["control"]]))
        .collect();
    let expected = json!([
        ["add-column", "t", {"column-name": "c"}],
        ["drop-column", "t", {"column-name": "a"}],
        ["rename-column", "t", {"column-name": "b", "new-column-name": "d"}],
        ["column-type-change", "t", {"column-name": "id"}],
        ["change-columns", "t", {}],
        ["rename-table", "t", {"new-schema-name": database, "new-table-name": "u"}],
        ["drop-table", "u", {}],
    ]);
    assert_eq!(json!(seen), expected);
}

#[test]
fn kafka_takes_dms_records_and_verify_says_that_it_cannot_read_them() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let (kafka, topic) = (Kafka::shared(), unique("dms-topic"));
    let pipeline = pipeline
        .to(kafka)
        .set("sink.topics", "partitions", 1)
        .set("format", "type", "dms")
        .set("format", "topic", &*topic);
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.wait_for_rows(1);
    session.run("DELETE FROM t");
    tailrace.wait_for_rows(2);
    let seen: Vec<_> = kafka.read(&topic)[1..]
        .iter()
        .map(|it| json!([it.key, operation(&it.value)]))
        .collect();
    assert_eq!(json!(seen), json!([["0", "load"], ["0", "delete"]]));
    tailrace
        .admin(&["verify", pipeline.name()])
        .failed()
        .said(&["cannot be read back"]);
}

#[test]
fn flattened_debezium_records_need_their_position_and_their_deletes_on_a_stream() {
    let scene = Scene::new(1, 1);
    let flat = scene
        .pipeline
        .clone()
        .set("format", "type", "debezium")
        .set("format.flatten", "deletes", "tombstone");
    Tailrace::check(&flat).failed().said(&["no tombstones", "rewrite"]);
    let flat = flat.set("format.flatten", "deletes", "rewrite");
    Tailrace::check(&flat).failed().said(&["source.sequence"]);
    Tailrace::catch_up(&flat.set("format.flatten", "fields", ["source.shard", "source.sequence"]));
    let record = &scene.stream.read()[0];
    assert_eq!(
        (&*record.key, fields(&record.value)),
        (r#"{"id":1}"#, "id v __deleted __source_shard __source_sequence".into())
    );
    assert!(record.value["__source_sequence"].as_str().unwrap().ends_with("/0/"));
}
