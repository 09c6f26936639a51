//! The audit list says who changed what. It is part of the replicated state, so it survives a failover and is in backups.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use tailrace_proto::{AuditEntry, ListAuditResponse};

use super::{ClusterState, Command, Outcome};

/// Changes and looks have a limit each, so that no number of looks can push a change out.
const CHANGES_KEPT: usize = 2000;
const LOOKS_KEPT: usize = 500;
const LONGEST_TEXT_BYTES: usize = 400;
const END_OF_9999: u64 = 253_402_300_799;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct AuditList {
    /// The oldest entry comes first.
    entries: VecDeque<Arc<AuditEntry>>,
    last_number: u64,
}

impl AuditList {
    pub fn is_unused(&self) -> bool {
        self.last_number == 0
    }

    fn add(&mut self, mut entry: AuditEntry, unix_seconds: u64) {
        self.last_number += 1;
        entry.number = self.last_number;
        entry.time = rfc3339(unix_seconds);
        for text in [&mut entry.who, &mut entry.details] {
            if text.len() > LONGEST_TEXT_BYTES {
                *text = format!("{}…", &text[..text.floor_char_boundary(LONGEST_TEXT_BYTES)]);
            }
        }
        let is_read_only = entry.is_read_only;
        self.entries.push_back(Arc::new(entry));

        let is_alike = |other: &Arc<AuditEntry>| other.is_read_only == is_read_only;
        let kept = if is_read_only { LOOKS_KEPT } else { CHANGES_KEPT };
        if self.entries.iter().filter(|other| is_alike(other)).count() > kept
            && let Some(oldest) = self.entries.iter().position(is_alike)
        {
            self.entries.remove(oldest);
        }
    }
}

fn rfc3339(unix_seconds: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(unix_seconds.min(END_OF_9999));
    humantime::format_rfc3339_seconds(time).to_string()
}

impl ClusterState {
    /// The entry is kept only if the command changes something. A barrier carries an entry that has no command of its own.
    pub fn apply_audited(&mut self, command: Command, entry: Option<Box<AuditEntry>>, unix_seconds: u64) -> Outcome {
        let stands_alone = matches!(command, Command::Barrier);
        let changed = self.apply(command, unix_seconds)?;
        let Some(entry) = entry.filter(|_| changed || stands_alone) else {
            return Ok(changed);
        };
        self.audit.add(*entry, unix_seconds);
        Ok(true)
    }

    /// This method says whether the same caller has taken the same look since that time.
    pub fn lists_look(&self, look: &AuditEntry, since_unix_seconds: u64) -> bool {
        let since = rfc3339(since_unix_seconds);
        let mut recent = self.audit.entries.iter().rev().take_while(|entry| entry.time >= since);
        let unstamped = |entry: &AuditEntry| AuditEntry {
            number: 0,
            time: String::new(),
            ..entry.clone()
        };
        look.is_read_only && recent.any(|entry| unstamped(entry) == *look)
    }

    pub fn audit(&self, pipeline: Option<&str>) -> ListAuditResponse {
        let AuditList { entries, last_number } = &self.audit;
        let chosen = entries
            .iter()
            .filter(|entry| pipeline.is_none() || entry.pipeline.as_deref() == pipeline);
        ListAuditResponse {
            entries: chosen.map(|entry| AuditEntry::clone(entry)).collect(),
            forgotten: last_number.saturating_sub(entries.len() as u64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::tests::cluster;

    fn entry(action: &str, is_read_only: bool) -> Option<Box<AuditEntry>> {
        Some(Box::new(AuditEntry {
            action: action.into(),
            details: "é".repeat(1000),
            is_read_only,
            ..AuditEntry::default()
        }))
    }

    #[test]
    fn a_command_that_is_refused_or_changes_nothing_leaves_no_entry() {
        let mut state = cluster(1, 1);
        let outcomes = [("p", "first"), ("p", "again"), ("gone", "refused")].map(|(pipeline, action)| {
            let pipeline = pipeline.to_owned();
            let pause = Command::SetPaused { pipeline, paused: true };
            state.apply_audited(pause, entry(action, false), 60).ok()
        });
        assert_eq!(outcomes, [Some(true), Some(false), None]);
        let entries = state.audit(None).entries;
        let listed = Vec::from_iter(entries.iter().map(|it| (it.number, &*it.action, &*it.time)));
        assert_eq!(listed, [(1, "first", "1970-01-01T00:01:00Z")]);
    }

    #[test]
    fn only_a_recent_look_of_the_same_caller_counts_as_listed() {
        let mut state = ClusterState::default();
        let [look, change] = [true, false].map(|is_read_only| AuditEntry {
            is_read_only,
            ..AuditEntry::default()
        });
        for entry in [&look, &change] {
            let added = state.apply_audited(Command::Barrier, Some(entry.clone().into()), 100);
            assert_eq!(added, Ok(true));
        }
        let of_another = AuditEntry {
            who: "admin token".into(),
            ..look.clone()
        };
        let cases = [(&look, 100), (&look, 101), (&of_another, 100), (&change, 100)];
        let listed = cases.map(|(entry, since)| state.lists_look(entry, since));
        assert_eq!(listed, [true, false, false, false]);
    }

    #[test]
    fn the_list_is_bounded_and_looks_push_out_no_change() {
        let mut state = ClusterState::default();
        for (count, is_read_only) in [(CHANGES_KEPT + 3, false), (LOOKS_KEPT + 4, true)] {
            for _ in 0..count {
                let added = state.apply_audited(Command::Barrier, entry("a", is_read_only), 0);
                assert_eq!(added, Ok(true));
            }
        }
        let ListAuditResponse { entries, forgotten } = state.audit(None);
        assert_eq!((entries.len(), forgotten), (CHANGES_KEPT + LOOKS_KEPT, 7));
        assert_eq!(entries[0].number, 4);
        assert_eq!(entries[0].details.len(), LONGEST_TEXT_BYTES + "…".len());
    }
}
