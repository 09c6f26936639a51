//! Decides where an attempt starts, from its checkpoint and from what is known outside it.
//!
//! A checkpoint counts only in the sink that it names. With none, the start is a first one only if nothing says that
//! the shard has written there. Whatever makes the sink's rows doubtful starts a repair, whose states are stored with
//! the checkpoint that no longer shows the doubt.

use tailrace_change::{COPY_AGAIN, Cause, Error, Result, State, TableName};

use tailrace_connector::{CheckpointMetadata, Checkpointer, ExistingRecords, Reset, Resumed, Source};

use super::Task;
use super::record::Known;
use crate::pipeline::{Checksums, Edits, StartAt};

/// Release 0.2.0 would number records from the start again, so they are renumbered only once it cannot return.
const NUMBERING_FORMAT: u32 = 2;
/// A sink does not say which shards its former writer had. One that comes this long after a takeover is a new one.
const TAKEOVER_MICROS: i64 = 24 * 3_600_000_000;

/// One attempt's view of its task.
struct Start<'a> {
    task: &'a Task,
    sink: String,
    hosts: Vec<String>,
    known: Known,
    /// What the checkpoint names and its position, if there is one that can be read.
    earlier: Option<(CheckpointMetadata, String)>,
}

/// `sink_tracks_keys` says that the writer names the layout of its keys, which is more exact than the settings are.
pub async fn resume(task: &Task, mut stored: Option<String>, sink_tracks_keys: bool) -> Result<Resumed> {
    let (sink, signed) = (task.sink.identity().await?, task.context.progress.read().signed);
    let mut read = Checkpointer::resume(stored.as_deref(), None).ok();
    let is_elsewhere = |read: &mut Resumed| read.checkpointer.provenance().sink.as_ref().is_some_and(|it| *it != sink);
    let of_other_sink = read.take_if(is_elsewhere);
    let has_changed_sink = of_other_sink.is_some();
    if has_changed_sink {
        tracing::warn!("its checkpoint is for another sink, so the task starts afresh");
        stored = None;
    }
    let mut known = task.record.known(signed);
    if let Some(reset) = &mut known.reset {
        // A checkpoint that came with the same backup cannot be ahead of it.
        reset.is_restored &= task.sink.checkpoint_store().is_some();
    }
    known.reset.take_if(|reset| read.as_ref().is_some_and(|read| read.checkpointer.has_used(&order(reset))));
    let earlier = read.and_then(|read| Some((read.checkpointer.provenance().clone(), read.position?)));
    let hosts = task.context.task_settings.borrow().hosts.clone();
    let start = Start { task, sink, hosts, known, earlier };

    start.require_own_checkpoint()?;
    let mut resumed = Checkpointer::resume(stored.as_deref(), start.known.reset.as_ref().map(order))?;
    if let Some(other) = of_other_sink {
        // A column that was renamed is to stay hidden in the new sink too.
        resumed.checkpointer.memory_mut().columns.clone_from(&other.checkpointer.memory().columns);
    }
    if start.known.leaves_log {
        (resumed.position, resumed.has_jumped) = (task.source.copying_again(None), true);
    } else if let Some(reset) = &start.known.reset {
        start.take_reset(reset, &mut resumed).await?;
    } else if stored.is_none() {
        start.begin(has_changed_sink, &mut resumed).await?;
    }
    let settings = task.row_settings.checksums()?;
    start.trigger_repairs(&settings, sink_tracks_keys, &mut resumed.checkpointer).await?;
    start.report_gap(&mut resumed).await?;
    resumed.checkpointer.restore_warnings(&task.context.progress);
    start.stamp(settings, &mut resumed);

    let is_stored = stored.is_some() && start.known.reset.is_none() && !start.known.past.is_restored;
    task.record.open(start.sink, signed, is_stored);
    Ok(resumed)
}

fn order(reset: &tailrace_coordinator::Reset) -> Reset<'_> {
    Reset { id: &reset.id, position: &reset.position, number: reset.number, is_restored: reset.is_restored }
}

/// One state stands for all tables of a source that can neither name nor read them.
fn diverge_all(checkpointer: &mut Checkpointer, cause: Cause, why: String, advice: &str) {
    let fix = format!("{advice}. Then run `tailrace accept PIPELINE '*.*' --shard SHARD`.");
    let state = checkpointer.tables.enter(&TableName::new("*", ""), State::Diverged);
    state.causes.insert(cause);
    state.obstacle = Some(Error::lasting(why, fix).into());
}

impl Start<'_> {
    fn source(&self) -> &dyn Source {
        &*self.task.source
    }

    fn position(&self) -> Option<&str> {
        self.earlier.as_ref().map(|(_, position)| position.as_str())
    }

    fn named(&self) -> Option<&CheckpointMetadata> {
        self.earlier.as_ref().map(|(provenance, _)| provenance)
    }

    async fn has_written(&self) -> Result<ExistingRecords> {
        self.task.sink.has_written(self.source(), &self.hosts).await
    }

    /// Whether another cluster or `run` may have written the shard, and has taken its checkpoint with it.
    fn is_inherited(&self) -> bool {
        self.task.sink.taken_over_at().is_some_and(|at| self.known.placed_at < at.saturating_add(TAKEOVER_MICROS))
    }

    /// A task that is placed anew takes over from another writer, but one that was displaced does not fight back.
    fn require_own_checkpoint(&self) -> Result<()> {
        match self.named().and_then(|named| named.writer.as_ref()) {
            Some(other) if self.known.has_written && other.cluster != self.task.writer.cluster => Err(Error::lasting(
                format!("{other} has taken over this shard, and a pipeline has only one writer"),
                "Stop one of the two. To take the shard back here, run `tailrace restart PIPELINE`.",
            )),
            _ => Ok(()),
        }
    }

    async fn take_reset(&self, reset: &tailrace_coordinator::Reset, resumed: &mut Resumed) -> Result<()> {
        let kept = self.position().filter(|_| reset.keeps_log).and_then(|it| self.source().copying_again(Some(it)));
        if kept.is_some() {
            (resumed.position, resumed.has_jumped) = (kept, false);
            self.task.record.try_to_keep_log();
        } else if !resumed.has_jumped {
            // A reset before a shard's very first start stands for `start_at`, and leaves no gap.
            resumed.has_jumped = self.known.past != Default::default()
                || self.is_inherited()
                || match self.has_written().await? {
                    ExistingRecords::Unknown(_) => reset.keeps_log,
                    written => written == ExistingRecords::Yes,
                };
        }
        Ok(())
    }

    /// Starts a task that has no checkpoint and no reset.
    async fn begin(&self, has_changed_sink: bool, resumed: &mut Resumed) -> Result<()> {
        let (past, store) = (&self.known.past, self.task.sink.checkpoint_store());
        let was_here_last = past.sink.as_ref() == Some(&self.sink);
        let was_here = was_here_last || past.earlier_sinks.contains(&self.sink);
        let written = if has_changed_sink || was_here { ExistingRecords::No } else { self.has_written().await? };
        if let ExistingRecords::Unknown(why) = &written
            && self.source().starts_at_end()
            && self.source().start_at(&self.hosts).is_none()
        {
            return Err(why.clone());
        }
        if !has_changed_sink && was_here_last || written == ExistingRecords::Yes {
            let store = store.as_deref().unwrap_or("the cluster's state");
            return Err(Error::lasting(
                format!("the shard has run before, but its checkpoint is gone from {store}"),
                format!(
                    "Bring it back and restart the task, give its position with `tailrace position PIPELINE --shard \
                     SHARD --reset`, or {COPY_AGAIN}."
                ),
            ));
        }
        // A sink that holds another sink's checkpoint has been filled from that one.
        let is_replica = has_changed_sink && store.is_some();
        resumed.has_jumped = was_here || past.is_restored || is_replica || self.is_inherited();
        if resumed.has_jumped && self.source().copies_at_start() && self.source().start_at(&self.hosts).is_none() {
            resumed.position = self.source().copying_again(None);
        }
        Ok(())
    }

    /// Whether the checkpoint came with a backup, so that the sink may be ahead of it.
    fn is_rewound(&self) -> bool {
        let is_ours =
            |named: &CheckpointMetadata| named.writer.as_ref().is_some_and(|it| it.cluster == self.task.writer.cluster);
        self.known.past.is_restored
            && self.task.sink.checkpoint_store().is_none()
            && self.named().is_some_and(|named| !is_ours(named))
    }

    async fn trigger_repairs(
        &self,
        now: &Checksums,
        sink_tracks_keys: bool,
        checkpointer: &mut Checkpointer,
    ) -> Result<()> {
        let Some(position) = self.position() else { return Ok(()) };
        let memory = &mut checkpointer.provenance_mut().former_tables;
        let returning = self.source().returning_tables(position, memory, &self.hosts).await?;
        if self.task.context.requirements.events_only {
            return Ok(());
        }
        for table in returning {
            checkpointer.tables.repair(&table, Cause::Gap);
        }
        let mut edits = Edits::between(self.named().and_then(|named| named.settings.as_ref()).unwrap_or(now), now);
        if sink_tracks_keys {
            edits.ignore(Cause::NewKeys);
        }
        if self.is_rewound() {
            edits.add_for_every_table(Cause::Restored);
        }
        if self.source().lists_tables() && !edits.is_empty() {
            let tables = self.source().tables(&self.hosts).await?;
            let names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
            for (table, cause) in edits.repairs(&names) {
                checkpointer.tables.repair(table, cause);
            }
        } else {
            let effects = [
                (Cause::NewValues, "the rules for columns, and earlier rows keep their old values"),
                (Cause::Replaced, "which rows go where, and earlier rows stay where they are"),
                (Cause::NewKeys, "keys, and earlier rows keep their old ones"),
            ];
            for (cause, effect) in effects.into_iter().filter(|(cause, _)| edits.has(*cause)) {
                let advice = "If you need them changed, read the source again with `tailrace position PIPELINE \
                              --shard SHARD --reset earliest`";
                diverge_all(checkpointer, cause, format!("an edit has changed {effect}"), advice);
            }
        }
        Ok(())
    }

    /// The repair stage does this table by table for a source that lists them.
    async fn report_gap(&self, resumed: &mut Resumed) -> Result<()> {
        let is_unrepaired = !self.source().lists_tables() && !self.task.context.requirements.events_only;
        if resumed.has_jumped
            && is_unrepaired
            && self.source().skips_changes(self.position(), resumed.position.as_deref()).await?
        {
            let cause = "the task has gone on past records that it may never have read".to_owned();
            let advice = "Reset the task to those records if the source still has them, or else have their writer \
                          copy the tables again";
            diverge_all(&mut resumed.checkpointer, Cause::Gap, cause, advice);
        }
        Ok(())
    }

    /// Makes the next checkpoint name what this attempt has found.
    fn stamp(&self, settings: Checksums, resumed: &mut Resumed) {
        let provenance = resumed.checkpointer.provenance_mut();
        let rank = || self.position().map_or(0, |position| self.source().rank(position));
        let may_renumber = self.task.context.task_settings.borrow().format >= NUMBERING_FORMAT;
        // Changes that are sent again would get other numbers in their transactions, and pass for repeats of others.
        let is_counted_anew = self.task.context.requirements.stored_start
            && self.position().is_some_and(|position| self.source().has_new_selection(position));
        let is_outranked = self.task.sink.taken_over_at().is_some_and(|at| !provenance.numbering.has_risen_since(at));
        if may_renumber && (resumed.has_jumped || is_counted_anew) {
            provenance.numbering.jump_from(rank());
        } else if may_renumber && (self.is_rewound() || is_outranked) {
            provenance.numbering.rise_above(rank());
        }
        let start_at = StartAt::of(self.source(), &self.hosts);
        if provenance.sink.is_none() || resumed.has_jumped {
            provenance.start_at = start_at.checksum();
        }
        let progress = &self.task.context.progress;
        match start_at.ignored_by(provenance) {
            Some(unused) => progress.warn(Error::passing(unused.cause, super::spell_out(&unused.fix, &self.task.key))),
            None => progress.end_warning(StartAt::UNUSED),
        }
        provenance.sink = Some(self.sink.clone());
        provenance.writer = Some(self.task.writer.clone());
        provenance.settings = Some(settings);
    }
}
