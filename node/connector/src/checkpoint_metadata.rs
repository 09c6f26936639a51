//! A checkpoint names these beside its position, so that each start can tell whether it still holds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_change::{Batch, now_micros};

use crate::WriterIdentity;

/// No source can have sent this many ranks beyond its last checkpoint.
const UNCHECKPOINTED_RANKS: u64 = 1 << 32;

/// A checkpoint of release 0.2.0 names nothing, and so adopts what it finds.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckpointMetadata {
    /// The name comes from [`Sink::identity`](crate::Sink::identity).
    pub sink: Option<String>,
    pub writer: Option<WriterIdentity>,
    /// The checksums are kept by scope, which stands for the tables that the settings may concern.
    pub settings: Option<BTreeMap<String, SettingChecksums>>,
    /// The source keeps this for [`TableSource::returning_tables`](crate::TableSource::returning_tables).
    #[serde(skip_serializing_if = "Value::is_null")]
    pub former_tables: Value,
    /// The shard's `start_at` had this checksum when the task began or was last reset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_at: Option<u32>,
    #[serde(skip_serializing_if = "Numbering::is_first")]
    pub numbering: Numbering,
    #[serde(skip_serializing_if = "StreamMarks::is_empty")]
    pub stream: StreamMarks,
    /// The rows are stored under this name, and not the shard's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_space: Option<String>,
    /// The task has kept to this `where` of its shard.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub filter: BTreeMap<String, String>,
    /// Other shards have gone on from here, so this one must not.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_replaced: bool,
}

/// A stream forgets its records in time. These marks say from which record on it must be whole to give a table's rows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StreamMarks {
    /// Only a shard that has begun with a copy, in a stream that had none of its records, has this mark.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_record: Option<FirstRecord>,
    /// Each of these tables last got a truncate record at this time, in microseconds since 1970.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub truncated_at: BTreeMap<String, i64>,
}

impl StreamMarks {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FirstRecord {
    Unsent,
    /// The record was sent after this time, in microseconds since 1970, and its bytes have this hash.
    Sent {
        at: i64,
        hash: u64,
    },
}

/// The sink's rows were written under settings with these checksums, grouped by what an edit of them changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SettingChecksums {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<u32>,
}

/// This type keeps the positions in records rising when a source's own numbers may go back, since readers drop repeats
/// by them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Numbering {
    /// The base is added to each rank.
    base: u64,
    /// The task last left its log at this time, in microseconds since 1970. Another log may reuse the ids of
    /// transactions.
    jumped_at: i64,
}

impl Numbering {
    fn is_first(&self) -> bool {
        *self == Self::default()
    }

    /// This method puts all later ranks above those given so far. `rank` is the source's at the checkpoint, and the
    /// clock stands in for a checkpoint that is lost or old.
    pub fn rise_above(&mut self, rank: u64) {
        let known = self.base.saturating_add(rank).saturating_add(UNCHECKPOINTED_RANKS);
        self.base = known.max(now_micros().unsigned_abs());
    }

    /// This method says whether the ranks are above those that anyone had given at this time, in microseconds since
    /// 1970.
    pub fn has_risen_since(&self, time: i64) -> bool {
        self.base >= time.unsigned_abs()
    }

    /// This method does what [`Self::rise_above`] does, and makes every later transaction a new one to readers.
    pub fn jump_from(&mut self, rank: u64) {
        self.rise_above(rank);
        self.jumped_at = now_micros().max(self.jumped_at.saturating_add(1));
    }

    /// This method keeps the ranks above those that another shard has given.
    pub(crate) fn join(&mut self, other: Self) {
        self.base = self.base.max(other.base);
        self.jumped_at = self.jumped_at.max(other.jumped_at);
    }

    pub fn apply_to(self, batch: &mut Batch) {
        if !self.is_first() {
            batch.jumped_at = self.jumped_at;
            for origin in &mut batch.origins {
                origin.rank = origin.rank.saturating_add(self.base);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tailrace_change::SourceInfo;

    fn numbered(numbering: Numbering, rank: u64) -> u64 {
        let mut batch = Batch::default();
        batch.add_origin(SourceInfo {
            rank,
            ..SourceInfo::default()
        });
        numbering.apply_to(&mut batch);
        batch.origins[0].rank
    }

    #[test]
    fn a_rank_never_goes_back_however_far_the_source_has_counted() {
        let mut numbering = Numbering::default();
        assert_eq!(numbered(numbering, 7), 7);
        for reached in [7, 1 << 60, 7] {
            let before = numbered(numbering, reached + 1000);
            numbering.jump_from(reached);
            assert!(numbered(numbering, 0) > before);
        }
    }
}
