//! Debezium's MySQL connector stores its position in Kafka Connect in this form.

use serde::{Deserialize, Serialize};

use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::position::{Skip, Stored};

/// Inside a transaction, `pos` is that of its BEGIN and `gtids` leaves it out.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ConnectOffset {
    /// Debezium needs the field even where it goes by `gtids`, so it may be empty.
    pub file: String,
    pub pos: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gtids: Option<String>,
    #[serde(flatten)]
    pub skip: Skip,
}

impl ConnectOffset {
    pub fn parse(json: &str) -> Result<Self, String> {
        let wrong = |cause: String| format!("cannot read Debezium's offset: {cause}");
        let offset: Self = serde_json::from_str(json).map_err(|error| wrong(error.to_string()))?;
        match (offset.executed_set(), &offset.gtids) {
            (None, Some(gtids)) if !gtids.trim().is_empty() => Err(wrong(format!("{gtids:?} is not a GTID set"))),
            (None, _) if offset.file.is_empty() => Err(wrong("it has neither gtids nor a file".into())),
            _ => Ok(offset),
        }
    }

    pub fn executed_set(&self) -> Option<ExecutedSet> {
        ExecutedSet::parse(self.gtids.as_deref()?.trim())
            .filter(|executed_set| !matches!(executed_set, ExecutedSet::Binlog { .. }))
    }

    pub fn log_position(&self) -> BinlogPosition {
        BinlogPosition {
            file: self.file.as_str().into(),
            offset: self.pos,
        }
    }
}

/// This function returns the offset from which Debezium sends exactly what follows this checkpointed position.
pub fn connect_offset(position: &str) -> Result<serde_json::Value, String> {
    let Ok(Stored::At(position)) = Stored::parse(position) else {
        return Err("it has not yet started from the position that it was reset to".into());
    };
    if position.copy.is_active() {
        return Err("it is copying tables, which Debezium cannot finish".into());
    }
    if !position.prepared.is_empty() {
        return Err("it awaits the outcome of an XA transaction, whose rows Debezium would never send".into());
    }
    let skips: Vec<_> = position.partial.values().map(|partial| partial.skip).collect();
    let skip = match skips[..] {
        [] => Skip::default(),
        [Some(skip)] => skip,
        _ => return Err("it is inside a transaction, at a point that Debezium cannot name".into()),
    };
    let offset = ConnectOffset {
        skip,
        ..ConnectOffset::default()
    };
    Ok(serde_json::json!(match position.executed_set {
        ExecutedSet::Gtids(set) => ConnectOffset {
            gtids: Some(set.to_string()),
            ..offset
        },
        ExecutedSet::MariadbGtids(domains) => ConnectOffset {
            gtids: Some(domains.to_string()),
            ..offset
        },
        ExecutedSet::Binlog { log_position, .. } => ConnectOffset {
            file: log_position.file.to_string(),
            pos: log_position.offset,
            ..offset
        },
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_position_that_debezium_cannot_go_on_from_is_refused() {
        let export = |more: &str| {
            connect_offset(&format!(
                r#"{{"binlog":{{"server":"u","file":"b.2","offset":9}}{more}}}"#
            ))
        };
        assert_eq!(export(""), Ok(json!({"file": "b.2", "pos": 9, "event": 0, "row": 0})));
        for (more, cause) in [
            (r#","partial":{"b.2:9":{"bytes":1,"crc32":2}}"#, "inside a transaction"),
            (r#","prepared":{"x":{"gtids":""}}"#, "XA"),
            (r#","copy":{"sweeps":[{"tables":{"include":["a.*"]}}]}"#, "copying"),
        ] {
            assert!(export(more).unwrap_err().contains(cause), "{more}");
        }
    }
}
