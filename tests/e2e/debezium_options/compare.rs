//! This module finds the paths at which two records differ.

use serde_json::{Map, Value, json};
use testbed::Record;

const SOURCE_HEADER: &str = "__tailrace.source";
/// Fields that tell of the reader and not of the change.
const OWN_FIELDS: [&str; 4] = ["ts_ms", "ts_us", "ts_ns", "source.version"];
/// Fields that tell when and how far into the copy a row was read.
const OWN_FIELDS_OF_A_COPY: [&str; 6] = [
    "source.ts_ms",
    "source.ts_us",
    "source.ts_ns",
    "source.snapshot",
    "source.file",
    "source.pos",
];

pub struct Difference {
    pub path: String,
    pub ours: Value,
    pub theirs: Value,
}

pub fn payload(record: &Record) -> &Value {
    record.value.get("payload").unwrap_or(&record.value)
}

/// This function returns the shard that one of Tailrace's records names.
pub fn shard(record: &Record) -> Value {
    match record.headers.get(SOURCE_HEADER) {
        Some(header) => serde_json::from_str::<Value>(header).unwrap()["shard"].clone(),
        None => payload(record)["source"]["shard"].clone(),
    }
}

pub fn differences(ours: &Record, theirs: &Record) -> Vec<Difference> {
    let headers = |record: &Record, own: &str| -> Value {
        let shared = record.headers.iter().filter(|(name, _)| !name.starts_with(own));
        shared
            .map(|(name, value)| (name.clone(), json!(value)))
            .collect::<Map<_, _>>()
            .into()
    };
    let mut found = Vec::new();
    walk("key", &json!(ours.key), &json!(theirs.key), &mut found);
    walk(
        "headers",
        &headers(ours, SOURCE_HEADER),
        &headers(theirs, "__debezium.context."),
        &mut found,
    );
    walk("", &ours.value, &theirs.value, &mut found);

    let is_copy = payload(ours)["op"] == "r";
    // A transaction's ts_ms is the source's.
    let has_own_time = payload(ours)["status"].is_null();
    found.retain(|Difference { path, ours, theirs }| {
        let field = path.strip_prefix("payload.").unwrap_or(path);
        let is_own = has_own_time && OWN_FIELDS.contains(&field) || is_copy && OWN_FIELDS_OF_A_COPY.contains(&field);
        let is_alike =
            std::mem::discriminant(ours) == std::mem::discriminant(theirs) && *ours != ABSENT && *theirs != ABSENT;
        !(is_own && is_alike || field == "source.shard" || field == "schema.fields.source.fields.shard")
    });
    found
}

const ABSENT: &str = "(absent)";

fn walk(path: &str, ours: &Value, theirs: &Value, found: &mut Vec<Difference>) {
    let (Some(our_parts), Some(their_parts)) = (parts(ours), parts(theirs)) else {
        if ours != theirs {
            found.push(Difference {
                path: path.into(),
                ours: ours.clone(),
                theirs: theirs.clone(),
            });
        }
        return;
    };
    let shared = |parts: &Map<String, Value>, others: &Map<String, Value>| -> Value {
        parts
            .keys()
            .filter(|name| others.contains_key(*name))
            .cloned()
            .collect()
    };
    let (our_order, their_order) = (shared(&our_parts, &their_parts), shared(&their_parts, &our_parts));
    if our_order != their_order {
        found.push(Difference {
            path: format!("{path} (order)"),
            ours: our_order,
            theirs: their_order,
        });
    }
    let absent = json!(ABSENT);
    for name in our_parts
        .keys()
        .chain(their_parts.keys().filter(|name| !our_parts.contains_key(*name)))
    {
        let inner = if path.is_empty() {
            name.clone()
        } else {
            format!("{path}.{name}")
        };
        walk(
            &inner,
            our_parts.get(name).unwrap_or(&absent),
            their_parts.get(name).unwrap_or(&absent),
            found,
        );
    }
}

/// An object's fields; or an array's items, which in a schema go by their names.
fn parts(value: &Value) -> Option<Map<String, Value>> {
    let Some(items) = value.as_array() else {
        return value.as_object().cloned();
    };
    let mut items = items.clone();
    // Debezium lists a transaction's tables in the order of a hash map.
    items.sort_by_key(|item| item["data_collection"].as_str().map(str::to_owned));
    let name = |index: usize, item: &Value| item["field"].as_str().map_or(index.to_string(), str::to_owned);
    Some(
        items
            .into_iter()
            .enumerate()
            .map(|(index, item)| (name(index, &item), item))
            .collect(),
    )
}
