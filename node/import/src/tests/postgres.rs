use serde_json::json;

use super::*;

const CONNECTOR: &str = "name=shop
    connector.class=io.debezium.connector.postgresql.PostgresConnector
    topic.prefix=shop
    database.hostname=db1
    database.user=cdc
    database.password=hush-1
    database.dbname=store
    database.sslmode=require
    plugin.name=pgoutput
    schema.include.list=sales
    table.exclude.list=sales.audit
    time.precision.mode=adaptive_time_microseconds
    interval.handling.mode=string
    publication.autocreate.mode=filtered";
const OFFSETS: &str =
    r#"{"offsets": [{"partition": {"server": "shop"}, "offset": {"lsn":9,"lsn_commit":5,"txId":7}}]}"#;
const TASKS: &str = include_str!("samples/tasks.json");

#[test]
fn a_connector_hands_over_its_slot_and_its_offset() {
    let file = pipeline(&[CONNECTOR, WORKER, OFFSETS], &Options::default());
    assert_toml(
        &file["source"],
        r#"type = "postgres"
        user = "cdc"
        password = "${PGPASSWORD}"
        database = "store"
        publication = "dbz_publication"
        slot = "debezium"
        tables = ["sales.*"]
        exclude_tables = ["sales.audit"]
        ignore_case = true
        tls = { mode = "required" }
        shards = { shop = ["db1:5432"] }
        start_at = { shop = '{"lsn":9,"lsn_commit":5,"txId":7}' }"#,
    );
    let format =
        ["times", "intervals", "schema_changes"].map(|key| file["format"].get(key).and_then(toml::Value::as_str));
    assert_eq!(format, [Some("adaptive_time_microseconds"), Some("string"), None]);
}

#[test]
fn only_a_takeover_touches_the_connectors_slot() {
    for options in [afresh(), beside()] {
        let source = &pipeline(&[CONNECTOR, WORKER], &options)["source"];
        assert_eq!((source.get("slot"), source.get("start_at")), (None, None));
    }
}

#[test]
fn what_would_change_a_connectors_records_or_lose_its_place_is_refused() {
    for (key, value) in [
        ("plugin.name", "decoderbufs"),
        ("slot.drop.on.stop", "true"),
        ("hstore.handling.mode", "map"),
        ("unavailable.value.placeholder", "?"),
        ("database.sslkey", "/key.pk8"),
        ("database.dbname", ""),
    ] {
        assert_eq!(refused(&[CONNECTOR, WORKER, OFFSETS], &with(&[(key, value)])), key);
    }
}

#[test]
fn a_dms_task_goes_on_only_from_a_slot_that_was_made_for_it() {
    let mut endpoints: serde_json::Value = serde_json::from_str(include_str!("samples/endpoints.json")).unwrap();
    let source = endpoints["Endpoints"][0].as_object_mut().unwrap();
    source.retain(|key, _| !["MySQLSettings", "Port"].contains(&key.as_str()));
    source.extend([
        ("EngineName".into(), json!("aurora-postgresql")),
        ("DatabaseName".into(), json!("store")),
        ("ExtraConnectionAttributes".into(), json!("heartbeatEnable=true;")),
        (
            "PostgreSQLSettings".into(),
            json!({"DatabaseName": "store", "PluginName": "pglogical", "MapBooleanAsBoolean": true}),
        ),
    ]);
    let texts = [TASKS, &endpoints.to_string()];
    assert_eq!(refused(&texts, &Options::default()), "slot");
    assert_eq!(refused(&texts, &afresh()), "");
    let file = pipeline(&texts, &with(&[("slot", "next")]));
    assert_toml(
        &file["source"],
        r#"type = "postgres"
        user = "cdc"
        password = "${PGPASSWORD}"
        database = "store"
        slot = "next"
        start = "copy"
        tls = { mode = "required" }
        shards = { orders = ["db1:5432"] }
        start_at = { orders = "0/0" }"#,
    );
    assert_eq!(file["format"]["map_boolean_as_boolean"].as_bool(), Some(true));
}
