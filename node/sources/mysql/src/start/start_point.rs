//! A start point names a point in a binlog in a way that only the binlog can turn into a position.

use chrono::{DateTime, NaiveDate};
use serde::{Deserialize, Serialize};

use super::ConnectOffset;
use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::position::Position;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartPoint {
    /// The task starts with the transaction that this lies in, or else with the next.
    #[serde(rename = "place")]
    At(BinlogPosition),
    /// This means the same, in the binlog of one of a shard's several hosts.
    OnHost {
        host: String,
        #[serde(rename = "place")]
        log_position: BinlogPosition,
    },
    /// The task starts with the first transaction that was committed at or after this many microseconds since 1970.
    Time(i64),
    Debezium(ConnectOffset),
}

impl StartPoint {
    /// This function returns `None` if the text is of another kind.
    pub fn parse(text: &str) -> Result<Option<Self>, String> {
        if let Some(checkpoint) = text.strip_prefix("checkpoint:") {
            let log_position =
                earliest_position(checkpoint).ok_or(format!("{text:?} is no DMS checkpoint of a MySQL source"))?;
            return Ok(Some(Self::At(log_position)));
        }
        if let Ok(time) = DateTime::parse_from_rfc3339(text) {
            return Ok(Some(Self::Time(time.timestamp_micros())));
        }
        let is_day = |day: &str| NaiveDate::parse_from_str(day, "%Y-%m-%d").is_ok() && day.as_bytes()[7] == b'-';
        if text.get(..10).is_some_and(is_day) {
            return Err(format!(
                "{text:?} needs seconds and a zone, as in 2026-01-31T09:30:00Z or ...+01:00"
            ));
        }
        if serde_json::from_str(text).is_ok_and(|json: serde_json::Value| json.get("file").is_some()) {
            return ConnectOffset::parse(text).map(|offset| Some(Self::Debezium(offset)));
        }
        if text.starts_with('{') {
            return Ok(None);
        }
        Ok(match text.split_once('/') {
            Some((host, rest)) => log_position(rest).map(|log_position| Self::OnHost {
                host: host.to_owned(),
                log_position,
            }),
            None => log_position(text).map(Self::At),
        })
    }

    /// A binlog position is stored as a position that names no server, which every release reads.
    pub fn to_json(&self) -> String {
        match (self, self.needs()) {
            (Self::At(_), Some(executed_set)) => Position::new(executed_set).to_json(),
            _ => serde_json::json!(self).to_string(),
        }
    }

    pub fn from_json(json: &str) -> Option<Self> {
        match serde_json::from_str(json) {
            Ok(Position {
                executed_set: ExecutedSet::Binlog { log_position, .. },
                ..
            }) => Some(Self::At(log_position)).filter(|start_point| start_point.to_json() == json),
            _ => serde_json::from_str(json).ok(),
        }
    }

    /// This method returns the transactions that a host must have executed. Its binlog must still hold all that follows
    /// them.
    pub fn needs(&self) -> Option<ExecutedSet> {
        let by_file = |log_position: BinlogPosition| ExecutedSet::Binlog {
            server: String::new(),
            log_position,
        };
        match self {
            Self::At(log_position) | Self::OnHost { log_position, .. } => Some(by_file(log_position.clone())),
            Self::Time(_) => None,
            Self::Debezium(offset) => offset.executed_set().or_else(|| Some(by_file(offset.log_position()))),
        }
    }
}

fn log_position(text: &str) -> Option<BinlogPosition> {
    match ExecutedSet::parse(text)? {
        ExecutedSet::Binlog { log_position, .. } => Some(log_position),
        _ => None,
    }
}

/// A checkpoint names several positions, and AWS does not say what each means. The earliest leaves no gap.
fn earliest_position(checkpoint: &str) -> Option<BinlogPosition> {
    let parts: Vec<&str> = checkpoint.split(['#', ':']).collect();
    let positions = parts.windows(2).filter_map(|pair| log_position(&pair.join(":")));
    positions.reduce(|earliest, next| if earliest.has_reached(&next) { next } else { earliest })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binlog_position_is_stored_in_its_released_form_and_a_checkpoint_is_no_start_point() {
        let released = r#"{"binlog":{"server":"","file":"log.000012","offset":157},"copy":{}}"#;
        assert_eq!(crate::position::parse_reset("log.000012:157").unwrap(), released);
        assert_eq!(Ok(StartPoint::from_json(released)), StartPoint::parse("log.000012:157"));
        assert_eq!(StartPoint::from_json(&released.replace(r#""""#, r#""u""#)), None);
    }

    #[test]
    fn each_kind_is_told_from_the_others() {
        let log_position = |offset| {
            Ok(Some(StartPoint::At(BinlogPosition {
                file: "log.000012".into(),
                offset,
            })))
        };
        assert_eq!(StartPoint::parse("log.000012:157"), log_position(157));
        assert_eq!(
            StartPoint::parse("checkpoint:V1#4#log.000012:900:-1:931:51539608:log.000012:700#0#0#*#0#8"),
            log_position(700)
        );
        assert_eq!(
            StartPoint::parse("1970-01-01T01:00:01.5+01:00"),
            Ok(Some(StartPoint::Time(1_500_000)))
        );
        for other in [
            "0-1-7",
            "2026-1-\u{a0}1",
            "1-10-123456",
            "3e11fa47-71ca-11e1-9e33-c80aa9429562:1-5",
            r#"{"gtids":""}"#,
        ] {
            assert_eq!(StartPoint::parse(other), Ok(None), "{other}");
        }
        for wrong in [
            "2026-01-31",
            "2026-01-31 09:30:00",
            "checkpoint:V1#1#000004AF/B00000D0#0",
            r#"{"file":"a.1"}"#,
        ] {
            assert!(StartPoint::parse(wrong).is_err(), "{wrong}");
        }
    }
}
