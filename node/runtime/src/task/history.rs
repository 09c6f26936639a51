//! A task has a history outside its checkpoint: where it has written, and which requests it has yet to use.
//!
//! The history starts as the cluster's record, and follows the `Ack`s that the sink completes. The cluster is told only
//! of what is durable, so a request is never dropped unused. Until the cluster has heard, the checkpoint says that it
//! is used.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_change::now_micros;
use tailrace_connector::TaskStats;
use tailrace_coordinator::{Assignment, CheckpointRecord, Reset, SinkHistory};

use super::Task;
use crate::services::ProgressRecorder;

const LOOK_AGAIN: Duration = Duration::from_millis(250);

pub struct TaskHistory {
    pub(super) recorder: Arc<dyn ProgressRecorder>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    known: KnownHistory,
    /// The present attempt writes to this sink, and this many `Ack`s were complete before it.
    opened: Option<(String, u64)>,
    /// The task was started with the reset of this id, and the cluster has not yet heard that it is used.
    unrecorded_reset: Option<String>,
    /// The cluster knows the task to have a checkpoint in this sink.
    recorded_sink: Option<String>,
    recorded_copies: BTreeMap<String, String>,
    /// The task is trying to keep its log through a copy that the operator has asked for.
    may_leave_log: bool,
}

/// A start must take this into account.
#[derive(Clone, Default)]
pub struct KnownHistory {
    pub past: SinkHistory,
    pub reset: Option<Reset>,
    /// The task came to this node at this time, in microseconds since 1970.
    pub placed_at: i64,
    /// The task has had a checkpoint since it was last placed or restarted by an operator.
    pub has_checkpoint: bool,
    /// The task has written one since then.
    pub has_written: bool,
    /// The log could not be kept, so the copy starts at its end.
    pub leaves_log: bool,
}

impl State {
    fn follow(&mut self, completed_acks: u64) {
        if let Some((sink, _)) = self.opened.take_if(|(_, before)| completed_acks > *before) {
            self.holds_checkpoint(sink);
            self.known.has_written = true;
            self.known.leaves_log = false;
        }
    }

    fn holds_checkpoint(&mut self, sink: String) {
        let known = &mut self.known;
        known.past.sink = Some(sink);
        known.past.is_restored = false;
        known.reset = None;
        known.has_checkpoint = true;
    }
}

impl TaskHistory {
    pub fn new(recorder: Arc<dyn ProgressRecorder>, assignment: &Assignment) -> Self {
        let Assignment { past, reset, .. } = assignment.clone();
        let state = State {
            unrecorded_reset: reset.as_ref().map(|reset| reset.id.clone()),
            recorded_sink: if past.is_restored { None } else { past.sink.clone() },
            known: KnownHistory {
                past,
                reset,
                placed_at: now_micros(),
                ..KnownHistory::default()
            },
            ..State::default()
        };
        Self {
            recorder,
            state: Mutex::new(state),
        }
    }

    pub(super) fn known(&self, completed_acks: u64) -> KnownHistory {
        let mut state = self.state.lock();
        state.follow(completed_acks);
        state.known.clone()
    }

    /// An attempt begins. `is_stored` says that the sink's checkpoint already shows all that the attempt's first will.
    pub(super) fn open(&self, sink: String, completed_acks: u64, is_stored: bool) {
        let mut state = self.state.lock();
        if is_stored {
            state.holds_checkpoint(sink.clone());
        }
        state.opened = Some((sink, completed_acks));
    }

    pub(super) fn try_to_keep_log(&self) {
        self.state.lock().may_leave_log = true;
    }

    /// The log cannot be read. Returns whether the next attempt goes on without it. A copy sends its first rows once
    /// the log has been read to its end, so a later gap is not the one that the operator knew of.
    pub(super) fn leave_log(&self, stats: &TaskStats) -> bool {
        let mut state = self.state.lock();
        state.follow(stats.completed_acks);
        let has_copied = stats.caught_up || stats.copy.is_some_and(|copy| copy.rows_done > 0);
        let leaves = std::mem::take(&mut state.may_leave_log) && !has_copied;
        if leaves {
            state.known.leaves_log = true;
            state.opened = None;
        }
        leaves
    }
}

/// This function keeps the cluster's record up to date while an attempt lasts.
pub(super) async fn keep_recorded(task: &Task) -> Infallible {
    let mut task_settings = task.context.task_settings.clone();
    loop {
        task_settings.mark_unchanged();
        let is_done = task.history.recorder.records_progress() && record_news(task).await;
        tokio::select! {
            () = tokio::time::sleep(LOOK_AGAIN), if !is_done => {}
            Ok(()) = task_settings.changed() => {}
            () = task.repair.columns.aliases.news() => {}
        }
    }
}

/// This function tells the cluster what is news to it. Returns whether nothing more is to come.
pub(super) async fn record_news(task: &Task) -> bool {
    let history = &task.history;
    let stats = task.context.progress.read();
    let mut pending = task.context.task_settings.borrow().copies.clone();
    let aliases = &task.repair.columns.aliases;
    let former_names = aliases.unrecorded();
    let (requests, has_used_all) = super::blockers::used_requests(task, &stats);
    let (news, is_all) = {
        let mut state = history.state.lock();
        state.follow(stats.completed_acks);
        let sink = match &state.known.past.sink {
            Some(sink) if state.known.has_checkpoint => sink.clone(),
            _ => return false,
        };
        pending.retain(|table, id| state.recorded_copies.get(table) != Some(id));
        let mut copies = match &stats.position {
            Some(position) if !pending.is_empty() => task.source.copies_taken(position),
            _ => BTreeMap::new(),
        };
        copies.retain(|table, id| pending.get(table) == Some(id));
        let is_all = copies.len() == pending.len() && has_used_all;
        let is_recorded = state.unrecorded_reset.is_none() && state.recorded_sink.as_ref() == Some(&sink);
        if is_recorded && copies.is_empty() && requests.is_empty() && former_names.is_empty() {
            return is_all;
        }
        (
            CheckpointRecord {
                sink,
                reset: state.unrecorded_reset.clone(),
                copies,
                requests,
                former_names,
                handover: None,
            },
            is_all,
        )
    };
    if let Err(error) = history.recorder.record_progress(&task.token(), news.clone()).await {
        tracing::debug!("{error}");
        return false;
    }
    aliases.mark_recorded(&news.former_names);
    let mut state = history.state.lock();
    state.recorded_sink = Some(news.sink);
    state.unrecorded_reset = None;
    state.recorded_copies.extend(news.copies);
    is_all
}
