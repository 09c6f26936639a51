//! A sink names the row that it refuses with this module, and the repair stage finds that row again with it.

use tailrace_change::{Batch, Blocker, Change, DataType, Extent, Op, Value, distant_instant, rfc3339};
use xxhash_rust::xxh3::xxh3_64;

use crate::Format;

/// The batch has passed the task's masker, and `format` is the sink's if it has one. A copied row is known only by its
/// key, so it has no blocker if that cannot be shown.
pub fn blocking_row(batch: &Batch, change: &Change, format: Option<&dyn Format>) -> Option<Blocker> {
    let table = &batch.table(change).name;
    let origin = batch.origins.get(change.origin as usize)?;
    let key = shown_key(batch, change, format);
    if let Some(upstream) = origin.upstream {
        let record = Blocker::of_record(batch.text(upstream.topic), upstream.offset, Some(table.clone()));
        return Some(Blocker { key, ..record });
    }
    let (position, within) = match change.op {
        Op::Truncate => return None,
        Op::Read => ("the copy".to_owned(), key.clone()?),
        Op::Insert | Op::Update | Op::Delete => {
            let transaction = origin.transaction.map(|id| batch.text(id).to_owned());
            let number = origin.first_number.wrapping_add(change.row);
            let position = transaction.map_or_else(|| "the log".to_owned(), |id| format!("transaction {id}"));
            // A server without transaction ids has only the time, since a task may renumber its ranks.
            let micros = origin.commit_micros.filter(|_| origin.transaction.is_none());
            (position, format!("{number} {micros:?} {key:?}"))
        }
    };
    let digest = xxh3_64(format!("{table}\0{position}\0{within}").as_bytes());
    Some(Blocker {
        id: format!("row-{digest:016x}"),
        extent: Extent::Row,
        tables: vec![table.clone()],
        position,
        key,
    })
}

/// This function returns the row's key as in `id = 7`, with the digest in place of a hashed value. A table has none if it
/// has no key, or if a rule hides a part of that in another way.
pub fn shown_key(batch: &Batch, change: &Change, format: Option<&dyn Format>) -> Option<String> {
    let table = batch.table(change);
    let row = batch.after(change).or(batch.before(change))?;
    let mut parts = Vec::new();
    for index in table.key.iter().copied() {
        let column = &table.columns[index];
        let hasher = match format {
            Some(format) if format.applies_masks() => format.rules().in_key(table, index, "").ok()?,
            Some(format) if format.rules().excludes(&table.name, &table.aliases, &column.name) => return None,
            _ => None,
        };
        let text = match (hasher, row.get(index)) {
            (Some(hasher), Value::Text(text)) => format!("{:?}", hasher.hash(text, &mut std::array::from_fn(|_| 0))),
            (Some(_), _) => return None,
            (None, value) => show(value, &column.kind),
        };
        parts.push(format!("{} = {text}", column.name));
    }
    (!parts.is_empty()).then(|| parts.join(", "))
}

fn show(value: Value, kind: &DataType) -> String {
    match value {
        Value::Null | Value::Unchanged => "NULL".into(),
        Value::Micros(micros) if matches!(kind, DataType::Timestamp { .. }) && distant_instant(micros).is_none() => {
            rfc3339(micros)
        }
        Value::Int(int) | Value::Micros(int) => int.to_string(),
        Value::UInt(int) => int.to_string(),
        Value::Float(float) => float.to_string(),
        Value::Double(float) => float.to_string(),
        Value::Decimal(digits) => digits.into(),
        Value::Text(text) => format!("{text:?}"),
        Value::Bytes(bytes) => bytes
            .iter()
            .fold("0x".into(), |text, byte| text + &format!("{byte:02x}")),
        Value::LocalDateTime(time) => time.to_string(),
        Value::ZeroTimestamp => "0000-00-00".into(),
    }
}
