//! This module finds lost, repeated and reordered changes in the records of a [`Load`](crate::Load).
//!
//! A key's changes are numbered 1, 2, 3 and so on; a delete takes the number after that of the row it removes. Its
//! records are right when:
//! - the streamed ones have consecutive numbers, start no later than just after the mark, and end at the last;
//! - at most one is a copied row, which is either the first or the same version as the record before it;
//! - each delete, and nothing else, is followed by a tombstone;
//! - replaying them gives the row that the table holds.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::reader::Record;

/// Each key has an entry.
pub type Truth = BTreeMap<u64, Expected>;

#[derive(Clone, Debug)]
pub struct Expected {
    pub shard: String,
    /// Changes up to this version may be folded into the copy.
    pub marked: u64,
    pub version: u64,
    /// The note is `None` if the table has no such row.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Lost { key: u64, version: u64 },
    Repeated { key: u64, version: u64 },
    Reordered { key: u64, version: u64, after: u64 },
    NeverCommitted { key: u64, version: u64 },
    WrongRow { key: u64 },
    WrongTombstone { key: u64 },
}

#[derive(Default)]
pub struct Checker {
    keys: BTreeMap<u64, History>,
    faults: Vec<Fault>,
}

#[derive(Default)]
struct History {
    shard: String,
    streamed: Vec<u64>,
    copied: Option<u64>,
    /// This is the highest version so far, or 0.
    version: u64,
    note: Option<String>,
    awaits_tombstone: bool,
}

impl Checker {
    /// This method takes the next record. Those of one key must come in the order of their partition.
    pub fn observe(&mut self, record: &Record) {
        let key: Value = serde_json::from_str(record.key.as_deref().expect("a key")).expect("a JSON key");
        let is_of_other_shard = key
            .get("__shard")
            .zip(record.value["source"].get("shard"))
            .is_some_and(|(named, real)| named != real);
        let key = key["id"].as_u64().expect("an id in the key");
        if is_of_other_shard {
            self.faults.push(Fault::WrongRow { key });
        }
        let history = self.keys.entry(key).or_default();
        let value = &record.value;
        if std::mem::take(&mut history.awaits_tombstone) != value.is_null() {
            self.faults.push(Fault::WrongTombstone { key });
        }
        if value.is_null() {
            return;
        }

        let (before, after) = (value["before"]["version"].as_u64(), value["after"]["version"].as_u64());
        let op = value["op"].as_str().unwrap_or_default();
        let version = match (op, before, after) {
            ("r" | "c", None, Some(after)) => after,
            ("u", Some(before), Some(after)) if before + 1 == after => after,
            ("d", Some(before), None) => before + 1,
            _ => return self.faults.push(Fault::WrongRow { key }),
        };
        let is_copied = op == "r";
        let is_known = history.version > 0;
        let repeats = match is_copied {
            true => history.copied.is_some(),
            false => version <= history.version && (history.streamed.contains(&version) || version == history.version),
        };
        if repeats {
            self.faults.push(Fault::Repeated { key, version });
        } else if version < history.version {
            self.faults.push(Fault::Reordered {
                key,
                version,
                after: history.version,
            });
        } else if is_known && version > history.version + u64::from(!is_copied) {
            self.faults.push(Fault::Lost {
                key,
                version: history.version + 1,
            });
        } else if is_known && (op == "c") != history.note.is_none() {
            self.faults.push(Fault::WrongRow { key });
        }

        if is_copied {
            history.copied = Some(version);
        } else {
            history.streamed.push(version);
        }
        history.version = history.version.max(version);
        history.note = value["after"]["note"].as_str().map(String::from);
        history.shard = value["source"]["shard"].as_str().unwrap_or_default().into();
        history.awaits_tombstone = op == "d";
    }

    /// The faults so far that no later record can mend.
    pub fn faults(&self) -> &[Fault] {
        &self.faults
    }

    /// This function returns all the faults, if no more records are to come.
    pub fn verdict(&self, truth: &Truth) -> Vec<Fault> {
        let mut faults = self.faults.clone();
        let nothing = History::default();
        for (&key, expected) in truth {
            let history = self.keys.get(&key).unwrap_or(&nothing);
            let first_streamed = history.streamed.iter().min().copied().unwrap_or(u64::MAX);
            if history.version > expected.version {
                faults.push(Fault::NeverCommitted {
                    key,
                    version: history.version,
                });
            } else if expected.version > expected.marked && first_streamed > expected.marked + 1 {
                faults.push(Fault::Lost {
                    key,
                    version: expected.marked + 1,
                });
            } else if history.version == 0 && expected.note.is_none() {
                // The row never was, or was gone before the task started.
            } else if history.version < expected.version {
                faults.push(Fault::Lost {
                    key,
                    version: expected.version,
                });
            } else if history.note != expected.note || history.shard != expected.shard {
                faults.push(Fault::WrongRow { key });
            } else if history.awaits_tombstone {
                faults.push(Fault::WrongTombstone { key });
            }
        }
        let strangers = self.keys.iter().filter(|(key, _)| !truth.contains_key(key));
        faults.extend(strangers.map(|(&key, history)| Fault::NeverCommitted {
            key,
            version: history.version,
        }));
        faults
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Fault::*;
    use super::*;

    /// This function judges records of key 1, written as in "r1 u2 d3 t", where `t` is a tombstone.
    fn judge(records: &str, marked: u64, version: u64, exists: bool) -> Vec<Fault> {
        let mut checker = Checker::default();
        for word in records.split_whitespace() {
            let (op, number) = (&word[..1], word[1..].parse::<u64>().unwrap_or(1));
            let row = |version: u64| json!({"id": 1, "version": version, "note": format!("note {version}")});
            let before = matches!(op, "u" | "d").then(|| row(number - 1));
            let after = (op != "d").then(|| row(number));
            let value = json!({"op": op, "before": before, "after": after, "source": {"shard": "s1"}});
            let value = if op == "t" { Value::Null } else { value };
            checker.observe(&Record {
                partition: 0,
                key: Some(r#"{"id":1}"#.into()),
                value,
                headers: BTreeMap::new(),
            });
        }
        let note = exists.then(|| format!("note {version}"));
        checker.verdict(&Truth::from([(
            1,
            Expected {
                shard: "s1".into(),
                marked,
                version,
                note,
            },
        )]))
    }

    #[test]
    fn every_interleaving_of_copy_and_stream_passes() {
        assert_eq!(judge("r1 u2 d3 t c4", 1, 4, true), []);
        assert_eq!(judge("u2 r2 u3", 1, 3, true), []);
        assert_eq!(judge("u2 u3", 1, 3, true), []);
        assert_eq!(judge("d2 t", 1, 2, false), []);
        assert_eq!(judge("c1", 0, 1, true), []);
        assert_eq!(judge("r3 u4", 3, 4, true), []);
        assert_eq!(judge("", 2, 2, false), []);
    }

    #[test]
    fn a_loss_is_found_at_the_start_in_the_middle_and_at_the_end() {
        assert_eq!(judge("", 1, 1, true), [Lost { key: 1, version: 1 }]);
        assert_eq!(judge("u3", 1, 3, true), [Lost { key: 1, version: 2 }]);
        assert_eq!(judge("r2 u3", 1, 3, true), [Lost { key: 1, version: 2 }]);
        assert_eq!(judge("r1 u2 u4", 1, 4, true), [Lost { key: 1, version: 3 }]);
        assert_eq!(judge("u2 r3", 1, 3, true), [Lost { key: 1, version: 3 }]);
        assert_eq!(judge("r1 u2", 1, 3, true), [Lost { key: 1, version: 3 }]);
        assert_eq!(judge("", 0, 2, false), [Lost { key: 1, version: 1 }]);
        assert_eq!(judge("r1", 2, 2, false), [Lost { key: 1, version: 2 }]);
    }

    #[test]
    fn a_repeat_is_found() {
        assert_eq!(judge("r1 u2 u2", 1, 2, true), [Repeated { key: 1, version: 2 }]);
        assert_eq!(
            judge("u2 u3 u2 u3", 1, 3, true),
            [Repeated { key: 1, version: 2 }, Repeated { key: 1, version: 3 }]
        );
        assert_eq!(judge("r1 r1", 1, 1, true), [Repeated { key: 1, version: 1 }]);
        assert_eq!(judge("r2 u2", 1, 2, true), [Repeated { key: 1, version: 2 }]);
    }

    #[test]
    fn a_wrong_order_is_found() {
        assert!(judge("r1 u3 u2 u4", 1, 4, true).contains(&Reordered {
            key: 1,
            version: 2,
            after: 3
        }));
        assert_eq!(
            judge("u2 r1 u3", 1, 3, true),
            [Reordered {
                key: 1,
                version: 1,
                after: 2
            }]
        );
        assert!(judge("d2 t r1", 1, 2, false).contains(&Reordered {
            key: 1,
            version: 1,
            after: 2
        }));
    }

    #[test]
    fn a_change_that_was_rolled_back_is_found() {
        assert_eq!(judge("r1 u2", 1, 1, true), [NeverCommitted { key: 1, version: 2 }]);
    }

    #[test]
    fn a_replay_that_differs_from_the_table_is_found() {
        assert_eq!(judge("r1 u2", 1, 2, false), [WrongRow { key: 1 }]);
        assert_eq!(judge("r1 c2", 1, 2, true), [WrongRow { key: 1 }]);
    }

    #[test]
    fn a_missing_or_stray_tombstone_is_found() {
        assert_eq!(judge("r1 d2", 1, 2, false), [WrongTombstone { key: 1 }]);
        assert_eq!(judge("r1 d2 c3", 1, 3, true), [WrongTombstone { key: 1 }]);
        assert_eq!(judge("r1 t", 1, 1, true), [WrongTombstone { key: 1 }]);
    }
}
