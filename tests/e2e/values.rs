//! Every column type has the right value, and the same one whether it is copied or streamed.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Value, json};
use testbed::machine::{self, unique};
use testbed::{MySql, Pipeline, Tailrace, mysql};

use crate::scene::{TYPES_TABLES, types_rows};

/// Rows by table and id. Those below 100 were copied, and the same values from 100 on were streamed.
type Rows = BTreeMap<(String, u64), Value>;

static ROWS: LazyLock<Rows> = LazyLock::new(|| capture(TYPES_TABLES, types_rows));

fn capture(tables: &str, rows: impl Fn(u32) -> String) -> Rows {
    let (mysql, database, folder) = (MySql::shared(), unique("values"), machine::scratch("data"));
    let mut session = mysql.create_database(&database);
    session.run(tables);
    let file = Pipeline::new("values", &database).from(&[mysql]).file();
    let mut captured = Rows::new();
    for (base, op) in [(0, "r"), (100, "c")] {
        session.run(&rows(base));
        let run = Tailrace::command(&[
            "run",
            &file,
            "--until-caught-up",
            "--data-dir",
            folder.to_str().unwrap(),
        ]);
        for record in run.succeeded().records() {
            assert_eq!(record["op"], op);
            if let Some(id) = record["after"]["id"].as_u64() {
                captured.insert(
                    (record["source"]["table"].as_str().unwrap().into(), id),
                    record["after"].clone(),
                );
            }
        }
    }
    captured
}

/// This function requires the given columns of a row, on both paths.
#[track_caller]
fn assert_row(rows: &Rows, table: &str, id: u64, expected: Value) {
    let mut wrong = Vec::new();
    for (path, id) in [("copied", id), ("streamed", id + 100)] {
        for (column, expected) in expected.as_object().unwrap() {
            let actual = rows[&(table.to_string(), id)].get(column).expect("the column is there");
            if actual != expected {
                wrong.push(format!("{path} {column}: {actual}, not {expected}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{table} {id}:\n{}", wrong.join("\n"));
}

#[track_caller]
fn assert_values(id: u64, expected: Value) {
    assert_row(&ROWS, "all_types", id, expected);
}

#[test]
fn every_value_is_the_same_copied_and_streamed() {
    for (table, count) in [("all_types", 6), ("zero_dates", 2)] {
        for id in 1..=count {
            let mut copied = ROWS[&(table.to_string(), id)].clone();
            assert!(
                copied
                    .as_object()
                    .unwrap()
                    .keys()
                    .eq(ROWS[&(table.into(), id + 100)].as_object().unwrap().keys())
            );
            copied.as_object_mut().unwrap().remove("id");
            assert_row(&ROWS, table, id, copied);
        }
    }
}

#[test]
fn integers_keep_their_sign_and_range() {
    assert_values(
        1,
        json!({"u24": 9000000, "i24": -7, "u8": 200, "zerofilled": 42, "flag": 1, "tiny1": 6}),
    );
    assert_values(
        2,
        json!({"i8": -128, "i16": -32768, "i24": -8388608, "i32": i32::MIN, "i64": i64::MIN}),
    );
    assert_values(
        3,
        json!({"u16": 65535, "u24": 16777215, "u32": u32::MAX, "u64": u64::MAX - 1, "flag": 2}),
    );
}

#[test]
fn decimals_are_exact_big_endian_twos_complement() {
    // -4 is FC, 128 is 00 80, -128 is 80, and -129 is FF 7F.
    assert_values(
        1,
        json!({"dec18_9": "/A==", "dec10_0": "AIA=", "dec30_4": "GiSbHxCgbJarIQ=="}),
    );
    assert_values(1, json!({"dec65_5": "HgK8HpeFi9xsuVBY80JUf/dgXMwCvHTx4t95"}));
    assert_values(2, json!({"dec18_9": "AIA=", "dec65_30": "/w==", "udec": "AA=="}));
    assert_values(5, json!({"dec18_9": "gA==", "dec30_4": "/38="}));
}

#[test]
fn floats_keep_all_their_digits() {
    assert_values(1, json!({"f32": 1.1, "f64": 0.1}));
    assert_values(3, json!({"f32": 1.2345678, "f64": f64::MAX}));
    assert_values(6, json!({"f32": 16777216.0, "f64": 5e-324}));
}

#[test]
fn times_are_signed_microseconds() {
    assert_values(
        2,
        json!({"t0": -3020399000000i64, "t1": -500000, "t4": -360000000700i64, "t6": -1}),
    );
    assert_values(3, json!({"t1": 86400000000i64, "t6": 3020399000000i64}));
}

#[test]
fn timestamps_are_instants_and_datetimes_are_never_shifted() {
    // In the server's zone both timestamps read 02:30, either side of the clocks going back.
    assert_values(
        1,
        json!({"ts0": "2024-10-27T00:30:00Z", "ts1": "2024-10-27T01:30:00.1Z"}),
    );
    assert_values(
        1,
        json!({"dt0": 1729996200000i64, "dt6": 1729996200123456i64, "day": 19782}),
    );
    assert_values(
        2,
        json!({"dt3": -1, "dt6": -1, "dt2": -12219724799990i64, "day": -354285}),
    );
    assert_values(5, json!({"day": -719162, "dt6": -62135596800000000i64}));
    assert_values(6, json!({"day": -141432}));
}

#[test]
fn zero_dates_are_null_or_where_null_is_not_allowed_the_epoch() {
    let zero =
        json!({"day": null, "dt0": null, "dt6": null, "ts0": null, "day_required": 0, "dt6_required": 0, "n": 9});
    assert_row(&ROWS, "zero_dates", 1, zero.clone());
    assert_row(&ROWS, "zero_dates", 2, zero);
    assert_row(
        &ROWS,
        "zero_dates",
        1,
        json!({"yr": 0, "yr_required": 0, "ts0_required": "1970-01-01T00:00:00Z"}),
    );
}

#[test]
fn text_is_as_the_server_converts_it() {
    assert_values(
        1,
        json!({"latin": "€\u{81}é", "chinese": "中", "wide": "a😀é", "wide_ch": "é", "latin_en": "é"}),
    );
    assert_values(
        1,
        json!({"ch": "pad", "vc": "héllo 😀 ", "vc_bin": "Bïn", "vc_wide": "é".repeat(300)}),
    );
    assert_values(3, json!({"vc": "q\"b\\s/\0\u{1}\u{8}\t\n\u{c}\r\u{1f}\u{7f}\u{2028}"}));
}

#[test]
fn bytes_and_bits_keep_their_width() {
    assert_values(
        1,
        json!({"bin": "AQIAAAAA", "vbin": "AP8A", "bit1": true, "bit12": "AQo=", "bit64": "AwAAAAIAAIA="}),
    );
    assert_values(
        2,
        json!({"bin": "AAAAAAAA", "vbin": "", "bit1": false, "bit12": "AAA="}),
    );
}

#[test]
fn enums_and_sets_are_their_labels() {
    assert_values(1, json!({"en": "o'k", "st": "a,c", "st64": "m64"}));
    assert_values(2, json!({"en": "", "st": ""}));
    assert_values(3, json!({"en": "x,y", "st": "a,b,c,ü", "st64": "m1,m33,m64"}));
}

#[test]
fn json_keeps_its_decimal_digits_and_temporal_values() {
    let text = |id, column: &str| {
        ROWS[&("all_types".to_string(), id)][column]
            .as_str()
            .unwrap()
            .to_string()
    };
    let parsed = |id, column| serde_json::from_str::<Value>(&text(id, column)).unwrap();
    let nested = json!({"a": 70000, "b": [1, -2, 3.5, true, false, null, "é\n\"😀"], "aa": {"x": {}, "y": []}});
    assert_eq!(parsed(101, "doc"), nested);
    assert_eq!(
        parsed(101, "opaque"),
        json!({"d": 2.5, "f": 3e21, "t": "2020-02-02 02:02:02.000000"})
    );
    assert!(text(101, "opaque").contains("2.50"));
    assert_eq!(
        (&parsed(103, "doc")[0], &parsed(103, "opaque")[1]),
        (&json!(u64::MAX), &json!("-12:00:01.500000"))
    );
    assert_values(2, json!({"doc": "null", "opaque": "[]"}));
}

#[test]
fn geometry_has_its_srid_apart_from_its_wkb() {
    assert_values(
        1,
        json!({"pt4326": {"x": 20.0, "y": 10.0, "wkb": "AQEAAAAAAAAAAAA0QAAAAAAAACRA", "srid": 4326}}),
    );
    assert_values(
        2,
        json!({"geos": {"wkb": "AQcAAAAAAAAA", "srid": null, "extensions": null}}),
    );
}

#[test]
fn null_stays_null_where_a_column_has_a_default_and_hidden_columns_are_there() {
    assert_values(
        4,
        json!({"default_int": null, "default_text": null, "default_day": null, "doc": null}),
    );
    assert_values(
        1,
        json!({"default_int": 7, "hidden": 5, "stored_sum": 2, "virtual_sum": 3}),
    );
}

#[test]
fn a_generated_invisible_key_is_there_and_a_vector_does_not_disturb_its_neighbours() {
    // Only MySQL 9 has vectors.
    let has_vectors = mysql::version() == "9";
    let (kind, value) = if has_vectors {
        ("VECTOR(2)", "STRING_TO_VECTOR('[1.5, -2]')")
    } else {
        ("BLOB", "x'01'")
    };
    let tables = format!(
        "SET sql_generate_invisible_primary_key = ON;
         CREATE TABLE t (id INT, v {kind}, latin VARCHAR(4) CHARSET latin1, utf VARCHAR(4))"
    );
    let rows = capture(&tables, |base| {
        format!("INSERT INTO t VALUES ({base} + 1, {value}, 'é', 'é')")
    });
    let (copied, streamed) = (&rows[&("t".into(), 1)], &rows[&("t".into(), 101)]);
    assert_eq!((&copied["my_row_id"], &streamed["my_row_id"]), (&json!(1), &json!(2)));
    assert_row(
        &rows,
        "t",
        1,
        json!({"v": if has_vectors { json!([1.5, -2.0]) } else { json!("AQ==") }}),
    );
    assert_row(&rows, "t", 1, json!({"latin": "é", "utf": "é"}));
}
