//! What is known of a task outside its checkpoint: where it has written, and which requests it has yet to use.
//!
//! It starts as the cluster's record, and follows what the sink signs. The cluster is told only of what is durable, so
//! a request is never dropped unused. Until the cluster has heard, the checkpoint says that it is used.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_change::now_micros;
use tailrace_connector::TaskStats;
use tailrace_coordinator::{Assignment, Checkpointed, Past, Reset, Worker};

use super::Task;

const LOOK_AGAIN: Duration = Duration::from_millis(250);

pub struct Record {
    worker: Worker,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    known: Known,
    /// The sink of the present attempt, and how many receipts had been signed before it.
    opened: Option<(String, u64)>,
    /// The id of the reset that the task was started with, until the cluster has heard that it is used.
    unrecorded_reset: Option<String>,
    /// The sink in which the cluster knows the task to have a checkpoint.
    recorded_sink: Option<String>,
    recorded_copies: BTreeMap<String, String>,
    /// The task is trying to keep its log through a copy that the operator has asked for.
    may_leave_log: bool,
}

/// What a start must take into account.
#[derive(Clone, Default)]
pub struct Known {
    pub past: Past,
    pub reset: Option<Reset>,
    /// When the task came to this node, in microseconds since 1970.
    pub placed_at: i64,
    /// The task has had a checkpoint since it was last placed or restarted by an operator.
    pub has_checkpoint: bool,
    /// The task has written one since then.
    pub has_written: bool,
    /// The log could not be kept, so the copy starts at its end.
    pub leaves_log: bool,
}

impl State {
    fn follow(&mut self, signed: u64) {
        if let Some((sink, _)) = self.opened.take_if(|(_, before)| signed > *before) {
            self.holds_checkpoint(sink);
            (self.known.has_written, self.known.leaves_log) = (true, false);
        }
    }

    fn holds_checkpoint(&mut self, sink: String) {
        let known = &mut self.known;
        (known.past.sink, known.past.is_restored, known.reset, known.has_checkpoint) = (Some(sink), false, None, true);
    }
}

impl Record {
    pub fn new(worker: Worker, assignment: &Assignment) -> Self {
        let Assignment { past, reset, .. } = assignment.clone();
        let state = State {
            unrecorded_reset: reset.as_ref().map(|reset| reset.id.clone()),
            recorded_sink: past.sink.clone().filter(|_| !past.is_restored),
            known: Known { past, reset, placed_at: now_micros(), ..Known::default() },
            ..State::default()
        };
        Self { worker, state: Mutex::new(state) }
    }

    /// `signed` counts the receipts that the sink has signed.
    pub(super) fn known(&self, signed: u64) -> Known {
        let mut state = self.state.lock();
        state.follow(signed);
        state.known.clone()
    }

    /// An attempt begins. `is_stored` says that the sink's checkpoint already shows all that the attempt's first will.
    pub(super) fn open(&self, sink: String, signed: u64, is_stored: bool) {
        let mut state = self.state.lock();
        if is_stored {
            state.holds_checkpoint(sink.clone());
        }
        state.opened = Some((sink, signed));
    }

    pub(super) fn try_to_keep_log(&self) {
        self.state.lock().may_leave_log = true;
    }

    /// The log cannot be read. Returns whether the next attempt goes on without it. A copy sends its first rows once the
    /// log has been read to its end, so a later gap is not the one that the operator knew of.
    pub(super) fn leave_log(&self, reading: &TaskStats) -> bool {
        let mut state = self.state.lock();
        state.follow(reading.signed);
        let has_copied = reading.caught_up || reading.copy.is_some_and(|copy| copy.rows_done > 0);
        let leaves = std::mem::take(&mut state.may_leave_log) && !has_copied;
        if leaves {
            (state.known.leaves_log, state.opened) = (true, None);
        }
        leaves
    }
}

/// Keeps the cluster's record up to date while an attempt lasts.
pub(super) async fn keep(task: &Task) -> Infallible {
    let mut task_settings = task.context.task_settings.clone();
    loop {
        task_settings.mark_unchanged();
        let is_done = task.record.worker.records_progress() && update(task).await;
        tokio::select! {
            () = tokio::time::sleep(LOOK_AGAIN), if !is_done => {}
            Ok(()) = task_settings.changed() => {}
            () = task.repair.columns.aliases.news() => {}
        }
    }
}

/// Tells the cluster what is news to it. Returns whether nothing more is to come.
pub(super) async fn update(task: &Task) -> bool {
    let (record, reading) = (&task.record, task.context.progress.read());
    let mut pending = task.context.task_settings.borrow().copies.clone();
    let aliases = &task.repair.columns.aliases;
    let former_names = aliases.unrecorded();
    let (news, is_all) = {
        let mut state = record.state.lock();
        state.follow(reading.signed);
        let Some(sink) = state.known.past.sink.clone().filter(|_| state.known.has_checkpoint) else { return false };
        pending.retain(|table, id| state.recorded_copies.get(table) != Some(id));
        let position = reading.position.as_deref().filter(|_| !pending.is_empty());
        let mut copies = position.map(|position| task.source.copies_taken(position)).unwrap_or_default();
        copies.retain(|table, id| pending.get(table) == Some(id));
        let is_all = copies.len() == pending.len();
        let is_recorded = state.unrecorded_reset.is_none() && state.recorded_sink.as_ref() == Some(&sink);
        if is_recorded && copies.is_empty() && former_names.is_empty() {
            return is_all;
        }
        (Checkpointed { sink, reset: state.unrecorded_reset.clone(), copies, former_names }, is_all)
    };
    if let Err(error) = record.worker.record_progress(&task.key, task.epoch, news.clone()).await {
        tracing::debug!("{error:#}");
        return false;
    }
    aliases.note_recorded(&news.former_names);
    let mut state = record.state.lock();
    (state.recorded_sink, state.unrecorded_reset) = (Some(news.sink), None);
    state.recorded_copies.extend(news.copies);
    is_all
}
