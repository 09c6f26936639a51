//! Real Debezium and Tailrace read the same tables, and their records are compared field by field.

use std::collections::BTreeSet;

use serde_json::Value;
use testbed::machine::{Jvm, unique};
use testbed::{Connect, Kafka, MySql, Pipeline, Reader, Record, Tailrace, connect};

use crate::scene::{TYPES_CHANGES, TYPES_TABLES, types_rows};

/// These are each table, and how many records it yields.
const TABLES: [(&str, usize); 8] = [
    ("all_types", 23),
    ("zero_dates", 6),
    ("composite_key", 8),
    ("typed_key", 8),
    ("unique_key", 8),
    ("nullable_unique_key", 6),
    ("no_key", 5),
    ("many_keys", 160),
];

/// This is a value on which the two disagree, because Debezium is wrong or gives another on its other path. The
/// `values` tests hold Tailrace to the right one. A difference that is not listed fails the test, and so does one that
/// is gone.
struct Difference {
    table: &'static str,
    /// Rows are counted from `@base`.
    row: u64,
    columns: &'static [&'static str],
    paths: &'static [Path],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Path {
    Copied,
    Streamed,
}

const COPIED: &[Path] = &[Path::Copied];
const STREAMED: &[Path] = &[Path::Streamed];
const BOTH: &[Path] = &[Path::Copied, Path::Streamed];

const fn differs(table: &'static str, row: u64, columns: &'static [&str], paths: &'static [Path]) -> Difference {
    Difference {
        table,
        row,
        columns,
        paths,
    }
}

const DIFFERENCES: &[Difference] = &[
    // Debezium wraps a BIGINT UNSIGNED of 2^63 or more to a negative number.
    differs("all_types", 3, &["u64"], BOTH),
    // It gives a column's default in place of NULL.
    differs("all_types", 4, &["default_int", "default_text", "default_day"], BOTH),
    // It moves the years 1 to 99 into 1970 to 2069.
    differs("all_types", 5, &["day", "dt0", "dt6"], BOTH),
    // It gives YEAR 0 as 2000 when copied and 1900 when streamed.
    differs("zero_dates", 1, &["yr", "yr_required"], BOTH),
    // It copies a FLOAT with six digits.
    differs("all_types", 2, &["f32"], COPIED),
    differs("all_types", 3, &["f32"], COPIED),
    differs("all_types", 6, &["f32"], COPIED),
    // It copies a DATETIME in the days that the Gregorian reform skipped as ten days later.
    differs("all_types", 2, &["dt2"], COPIED),
    // It streams five of latin1's characters as U+FFFD.
    differs("all_types", 1, &["latin"], STREAMED),
    // It pads a TIMESTAMP's fraction when streamed, but not when copied.
    differs("all_types", 2, &["ts1", "ts2", "ts3", "ts4", "ts5", "ts6"], COPIED),
    differs("zero_dates", 2, &["ts6_required"], COPIED),
    // It copies JSON with spaces and streams it without, in a spelling of its own, which garbles some values.
    differs("all_types", 1, &["doc"], COPIED),
    differs("all_types", 1, &["opaque"], BOTH),
    differs("all_types", 3, &["doc", "opaque"], BOTH),
    // It widens a FLOAT(M,D) to a double, which adds digits that were never stored.
    differs("all_types", 1, &["f32_fixed"], BOTH),
    differs("all_types", 2, &["f32_fixed"], BOTH),
    differs("all_types", 3, &["f32_fixed"], BOTH),
];

/// Fields that tell of the reader and not of the change.
const OWN_FIELDS: [&str; 5] = ["ts_ms", "ts_us", "ts_ns", "source.version", "source.name"];
/// Fields that tell when and how far into the copy a row was read.
const OWN_FIELDS_OF_A_COPY: [&str; 6] = [
    "source.ts_ms",
    "source.ts_us",
    "source.ts_ns",
    "source.snapshot",
    "source.file",
    "source.pos",
];

#[test]
fn records_agree_with_debeziums_but_for_the_listed_differences() {
    let (mysql, kafka) = (MySql::start_with(&[connect::MYSQL_OPTION]), Kafka::shared());
    let mut session = mysql.create_database("shop");
    session.run(TYPES_TABLES);
    session.run(&types_rows(0));
    let (connect, debezium) = (Connect::start(kafka, Jvm::QuickStart), unique("debezium"));
    connect.add_debezium(
        &debezium,
        &mysql,
        "shop",
        &[("topic.creation.default.partitions", "24")],
    );
    let pipeline = Pipeline::new(&unique("p"), "shop")
        .from(&[&mysql])
        .to(kafka)
        .set("sink.topics", "partitions", 24);
    Tailrace::catch_up(&pipeline);
    session.run(&types_rows(100));
    session.run(TYPES_CHANGES);
    Tailrace::catch_up(&pipeline);

    let mut comparison = Comparison::default();
    for (table, count) in TABLES {
        let theirs = in_order(Reader::new(kafka, &[format!("{debezium}.shop.{table}")]).take(count));
        let ours = in_order(kafka.read(&pipeline.topic(table)));
        let outline = |records: &[Record]| -> Vec<String> {
            records
                .iter()
                .map(|record| format!("{:?} {}", record.key, record.value["op"]))
                .collect()
        };
        assert_eq!(outline(&ours), outline(&theirs), "the keys and operations of {table}");
        for (ours, theirs) in ours.iter().zip(&theirs) {
            comparison.compare(table, ours, theirs);
        }
    }
    comparison.conclude();
}

/// Groups records by key, each key's in their order. Those without a key may be in any partition, so they are sorted.
fn in_order(mut records: Vec<Record>) -> Vec<Record> {
    records.sort_by_key(|Record { key, value, .. }| {
        key.clone()
            .unwrap_or_else(|| format!("{} {} {}", value["op"], value["before"], value["after"]))
    });
    records
}

#[derive(Default)]
struct Comparison {
    /// Each entry names a table, a row, a column and a path.
    differences_seen: BTreeSet<(String, u64, String, Path)>,
    surprises: BTreeSet<String>,
}

impl Comparison {
    fn compare(&mut self, table: &str, ours: &Record, theirs: &Record) {
        let place = format!(
            "{table} {} {}",
            ours.key.as_deref().unwrap_or("without a key"),
            ours.value["op"]
        );
        if ours.key.is_some() && ours.partition != theirs.partition {
            self.surprises.insert(format!(
                "{place}: partition {}, not {}",
                ours.partition, theirs.partition
            ));
        }
        // Debezium's context headers name its connector, task and run.
        let mut headers = theirs.headers.clone();
        headers.retain(|name, _| !name.starts_with("__debezium.context."));
        if ours.headers != headers {
            self.surprises
                .insert(format!("{place}: headers {:?}, not {headers:?}", ours.headers));
        }

        let (mut our_fields, their_fields) = (fields(&ours.value), fields(&theirs.value));
        our_fields.retain(|(name, value)| !(name == "source.shard" && *value == "s1"));
        let names = |fields: &[(String, &Value)]| fields.iter().map(|field| field.0.clone()).collect::<Vec<_>>();
        assert_eq!(names(&our_fields), names(&their_fields), "the fields of {place}");
        let path = if ours.value["op"] == "r" {
            Path::Copied
        } else {
            Path::Streamed
        };
        for ((name, our_value), (_, their_value)) in our_fields.into_iter().zip(their_fields) {
            let is_own = OWN_FIELDS.contains(&&*name) || path == Path::Copied && OWN_FIELDS_OF_A_COPY.contains(&&*name);
            let agrees = our_value == their_value || is_own && our_value.is_number() == their_value.is_number();
            if !agrees && !self.is_listed(table, &ours.value, &name, path) {
                self.surprises
                    .insert(format!("{place}: {name} is {our_value}, not {their_value}"));
            }
        }
    }

    fn is_listed(&mut self, table: &str, value: &Value, field: &str, path: Path) -> bool {
        let Some((image, column)) = field.split_once('.') else {
            return false;
        };
        // The change of key makes row 1 row 50.
        let Some(row) = value[image]["id"]
            .as_u64()
            .map(|id| if id == 50 { 1 } else { id % 100 })
        else {
            return false;
        };
        let is_listed = DIFFERENCES.iter().any(|known| {
            known.table == table && known.row == row && known.columns.contains(&column) && known.paths.contains(&path)
        });
        if is_listed {
            self.differences_seen.insert((table.into(), row, column.into(), path));
        }
        is_listed
    }

    fn conclude(mut self) {
        for Difference {
            table,
            row,
            columns,
            paths,
        } in DIFFERENCES
        {
            for (column, path) in columns
                .iter()
                .flat_map(|column| paths.iter().map(move |path| (column, path)))
            {
                if !self
                    .differences_seen
                    .contains(&(table.to_string(), *row, column.to_string(), *path))
                {
                    self.surprises
                        .insert(format!("{table} {row} {column} {path:?}: listed, but the two agree"));
                }
            }
        }
        assert!(
            self.surprises.is_empty(),
            "\n{}",
            Vec::from_iter(self.surprises).join("\n")
        );
    }
}

/// An envelope's fields in order, with those of its objects as `after.id` and so on.
fn fields(envelope: &Value) -> Vec<(String, &Value)> {
    let mut fields = Vec::new();
    for (name, value) in envelope.as_object().into_iter().flatten() {
        match value.as_object() {
            Some(object) => fields.extend(object.iter().map(|(inner, value)| (format!("{name}.{inner}"), value))),
            None => fields.push((name.clone(), value)),
        }
    }
    fields
}
