//! This module keeps a `run` and a cluster, or two clusters, from both committing for one shard. They share no state
//! but the checkpoint topic, so its order decides.
//!
//! Each checkpoint names its writer. And each writer announces itself in the topic after it has started its producer,
//! and before it reads its checkpoints. So whoever may still commit for a shard wrote either its last checkpoint or a
//! later announcement. A task fences all of those that are of another cluster, announces itself again, and starts only
//! once it finds nobody new. Of two that start together, the later announcement sees the earlier.
//!
//! That is safe whoever wins. [`Ownership`] says who is meant to.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tailrace_change::Result;
use tailrace_connector::{FencingToken, Ownership, PipelineOwner, WriterIdentity};

pub const WRITER_HEADER: &str = "__tailrace.writer";

/// The header names one node of a cluster, or a `run`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WriterHeader {
    #[serde(flatten)]
    pub owner: PipelineOwner,
    /// The writer's transactional id ends in this.
    writer: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Announcement {
    #[serde(flatten)]
    pub writer_header: WriterHeader,
    pub takes_over: bool,
}

impl Announcement {
    /// The key stands where a shard's name would, and no shard's name has a slash.
    pub fn key(&self) -> String {
        format!(
            "/{}/{}",
            if self.takes_over { "took-over" } else { "started" },
            self.writer_header.writer
        )
    }
}

/// The history holds what the topic says of one shard, with offsets.
#[derive(Clone, Copy)]
pub struct History<'a> {
    /// A checkpoint of release 0.2.0 does not name its writer.
    pub checkpoint: Option<(i64, Option<&'a WriterHeader>)>,
    pub announcements: &'a [(i64, Announcement)],
}

impl<'a> History<'a> {
    fn last_writer(self) -> Option<(i64, &'a WriterHeader)> {
        self.checkpoint
            .and_then(|(offset, writer_header)| Some((offset, writer_header?)))
    }

    fn later_announcements(self) -> impl Iterator<Item = &'a (i64, Announcement)> {
        let since = self.checkpoint.map_or(-1, |(offset, _)| offset);
        self.announcements.iter().filter(move |(offset, _)| *offset > since)
    }

    pub fn owner(self) -> Option<&'a PipelineOwner> {
        let takeover = self
            .later_announcements()
            .filter(|(_, it)| it.takes_over)
            .max_by_key(|(offset, _)| *offset);
        let writer_header = takeover
            .map(|(_, it)| &it.writer_header)
            .or(self.last_writer().map(|(_, writer_header)| writer_header));
        writer_header.map(|writer_header| &writer_header.owner)
    }

    fn possible_writers(self) -> impl Iterator<Item = (i64, &'a WriterHeader)> {
        self.later_announcements()
            .map(|(offset, it)| (*offset, &it.writer_header))
            .chain(self.last_writer())
    }
}

pub struct Takeover {
    pub ownership: Ownership,
    writer: String,
}

impl Takeover {
    pub fn new(identity: WriterIdentity, writer: &str) -> Self {
        Self {
            ownership: Ownership::new(identity),
            writer: writer.to_owned(),
        }
    }

    pub fn first_announcement(&self) -> Announcement {
        let writer_header = WriterHeader {
            owner: self.ownership.as_first_holder(),
            writer: self.writer.clone(),
        };
        Announcement {
            writer_header,
            takes_over: false,
        }
    }

    /// This method returns the header for the task's checkpoints, and says whether that is a takeover.
    pub fn decide(&self, token: &FencingToken, history: History) -> Result<Announcement> {
        let present = history.owner();
        Ok(Announcement {
            writer_header: WriterHeader {
                owner: self.ownership.succeed(token, present)?,
                writer: self.writer.clone(),
            },
            takes_over: present.is_some_and(|owner| self.ownership.is_foreign(owner)),
        })
    }

    /// This method returns the writers that must yet be fenced. For each writer, `fenced` gives the offset that had
    /// been reached when it was last fenced. Every `run` has the same transactional id, so this one's own start has
    /// fenced the others.
    pub fn foreign_writers(&self, history: History, fenced: &HashMap<String, i64>) -> HashSet<String> {
        let needs_fencing = |(offset, WriterHeader { owner, writer }): &(i64, &WriterHeader)| {
            self.ownership.is_foreign(owner)
                && *writer != self.writer
                && fenced.get(writer).is_none_or(|reached| offset > reached)
        };
        history
            .possible_writers()
            .filter(needs_fencing)
            .map(|(_, writer_header)| writer_header.writer.clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(cluster: &str, writer: &str) -> Takeover {
        Takeover::new(
            WriterIdentity {
                cluster: cluster.into(),
                ..Default::default()
            },
            writer,
        )
    }

    fn after(last: &Announcement) -> History<'_> {
        History {
            checkpoint: Some((10, Some(&last.writer_header))),
            announcements: &[],
        }
    }

    #[test]
    fn a_takeover_counts_before_its_first_checkpoint() {
        let old = node("old", "o1");
        let token = FencingToken::new("s", 1);
        let last = old.first_announcement();
        let takeover = node("new", "n1").decide(&token, after(&last)).unwrap();
        let takeover: Announcement = serde_json::from_str(&serde_json::json!(takeover).to_string()).unwrap();
        let is_admitted = |offset| {
            let announcements = &[(offset, takeover.clone())];
            old.decide(
                &token,
                History {
                    announcements,
                    ..after(&last)
                },
            )
            .is_ok()
        };
        assert_eq!([9, 11].map(is_admitted), [true, false]);
    }

    #[test]
    fn a_writer_is_fenced_again_if_it_shows_itself_after_it_was() {
        let started = |cluster, writer| node(cluster, writer).first_announcement();
        let last = started("old", "o1");
        let announcements = &[
            (5, started("old", "o0")),
            (11, started("old", "o2")),
            (12, started("new", "n2")),
        ];
        let foreign_writers = |fenced: &[(&str, i64)]| {
            let fenced = fenced
                .iter()
                .map(|(writer, reached)| (writer.to_string(), *reached))
                .collect();
            let history = History {
                announcements,
                ..after(&last)
            };
            let mut foreign_writers = Vec::from_iter(node("new", "n1").foreign_writers(history, &fenced));
            foreign_writers.sort();
            foreign_writers
        };
        assert_eq!(foreign_writers(&[]), ["o1", "o2"]);
        assert_eq!(foreign_writers(&[("o1", 13), ("o2", 9)]), ["o2"]);
        assert!(foreign_writers(&[("o1", 13), ("o2", 13)]).is_empty());
    }
}
