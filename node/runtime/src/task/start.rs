//! This module decides where an attempt starts, from its checkpoint and from what is known outside it.
//!
//! A checkpoint counts only in the sink that it names. With none, the start is a first one only if nothing says that
//! the shard has written there. Whatever makes the sink's rows doubtful starts a repair, whose states are stored with
//! the checkpoint that no longer shows the doubt.

use tailrace_change::{Cause, Error, ErrorKind, Result, State, TableName};
use tailrace_connector::{
    CheckpointMetadata, Checkpointer, ExistingRecords, FirstRecord, Reset, Resumed, Source, StartMode,
};

use super::history::KnownHistory;
use super::{Task, succession};
use crate::pipeline::{Checksums, Edits, StartAt};

/// Release 0.2.0 would number records from the start again, so they are renumbered only once it cannot return.
const NUMBERING_FORMAT: u32 = 2;
/// A sink does not say which shards its former writer had. One that comes this long after a takeover is a new one.
const TAKEOVER_MICROS: i64 = 24 * 3_600_000_000;

/// An attempt decides its start from these.
struct Start<'a> {
    task: &'a Task,
    sink: String,
    hosts: Vec<String>,
    known: KnownHistory,
    /// A checkpoint that can be read has this metadata and this position.
    earlier: Option<(CheckpointMetadata, String)>,
}

/// `is_own` says that the checkpoint is not an inherited one. `sink_tracks_keys` says that the writer names the layout of
/// its keys, which is more exact than the settings are.
pub async fn resume(task: &Task, mut stored: Option<String>, is_own: bool, sink_tracks_keys: bool) -> Result<Resumed> {
    let sink = task.sink.identity(&task.key.shard).await?;
    let completed_acks = task.context.progress.read().completed_acks;
    let mut read = Checkpointer::resume(stored.as_deref(), None).ok();
    let is_elsewhere = |read: &mut Resumed| read.checkpointer.metadata().sink.as_ref().is_some_and(|it| *it != sink);
    let of_other_sink = read.take_if(is_elsewhere);
    let has_changed_sink = of_other_sink.is_some();
    if has_changed_sink {
        tracing::warn!("its checkpoint is for another sink, so the task starts afresh");
        stored = None;
    }
    let mut known = task.history.known(completed_acks);
    if let Some(reset) = &mut known.reset {
        // A checkpoint that came with the same backup cannot be ahead of it.
        reset.is_restored &= task.sink.checkpoint_store().is_some();
    }
    known.reset.take_if(|reset| {
        read.as_ref()
            .is_some_and(|read| read.checkpointer.has_used(&to_reset(reset)))
    });
    let earlier = read.and_then(|read| Some((read.checkpointer.metadata().clone(), read.position?)));
    let hosts = task.context.task_settings.borrow().hosts.clone();
    let start = Start {
        task,
        sink,
        hosts,
        known,
        earlier,
    };

    start.require_own_checkpoint()?;
    let mut resumed = Checkpointer::resume(stored.as_deref(), start.known.reset.as_ref().map(to_reset))?;
    if let Some(other) = of_other_sink {
        // A column that was renamed is to stay hidden in the new sink too.
        resumed
            .checkpointer
            .memory_mut()
            .columns
            .clone_from(&other.checkpointer.memory().columns);
    }
    if start.known.leaves_log {
        resumed.position = start.copying_again(None);
        resumed.has_jumped = true;
    } else if let Some(reset) = &start.known.reset {
        start.take_reset(reset, &mut resumed).await?;
    } else if stored.is_none() {
        start.begin(has_changed_sink, &mut resumed).await?;
    }
    Box::pin(succession::check_rows(
        task,
        start.earlier.is_some(),
        &mut resumed.checkpointer,
    ))
    .await?;
    let settings = task.row_settings.checksums()?;
    start
        .trigger_repairs(&settings, sink_tracks_keys, &mut resumed.checkpointer)
        .await?;
    start.report_gap(&mut resumed).await?;
    resumed.checkpointer.restore_warnings(&task.context.progress);
    start.write_metadata(settings, &mut resumed);

    start.acknowledge(&resumed);

    let is_stored = stored.is_some() && is_own && start.known.reset.is_none() && !start.known.past.is_restored;
    task.history.open(start.sink, completed_acks, is_stored);
    Ok(resumed)
}

fn to_reset(reset: &tailrace_coordinator::Reset) -> Reset<'_> {
    Reset {
        id: &reset.id,
        position: &reset.position,
        number: reset.number,
        is_restored: reset.is_restored,
    }
}

/// One state stands for all tables of a source that can neither name nor read them.
fn diverge_all(checkpointer: &mut Checkpointer, cause: Cause, why: String, advice: &str) {
    let fix = format!("{advice}. Then run `tailrace accept PIPELINE '*.*' --shard SHARD`.");
    let state = checkpointer
        .tables
        .enter(&TableName::whole_database("*"), State::Diverged);
    state.causes.insert(cause);
    state.obstacle = Some(Error::new(ErrorKind::Unsupported, why, fix).into());
}

impl Start<'_> {
    fn source(&self) -> &dyn Source {
        &*self.task.source
    }

    fn position(&self) -> Option<&str> {
        self.earlier.as_ref().map(|(_, position)| position.as_str())
    }

    fn metadata(&self) -> Option<&CheckpointMetadata> {
        self.earlier.as_ref().map(|(metadata, _)| metadata)
    }

    /// A source that cannot read its tables has no position that copies them.
    fn copying_again(&self, position: Option<&str>) -> Option<String> {
        self.source().table_source()?.copying_again(position)
    }

    /// This method tells the source of the stored position, if the attempt goes on from there. A reset may need the log
    /// before it.
    fn acknowledge(&self, resumed: &Resumed) {
        if self.known.reset.is_none()
            && !self.known.leaves_log
            && let Some(stored) = self.position()
            && resumed.position.as_deref() == Some(stored)
        {
            self.source().acknowledge(stored);
        }
    }

    async fn has_written(&self) -> Result<ExistingRecords> {
        self.task.sink.has_written(self.source(), &self.hosts).await
    }

    /// This method says whether another cluster or `run` may have written the shard, and has taken its checkpoint with
    /// it.
    fn is_inherited(&self) -> bool {
        self.task
            .sink
            .taken_over_at()
            .is_some_and(|at| self.known.placed_at < at.saturating_add(TAKEOVER_MICROS))
    }

    /// A task that is placed anew takes over from another writer, but one that was displaced does not fight back.
    fn require_own_checkpoint(&self) -> Result<()> {
        match self.metadata().and_then(|metadata| metadata.writer.as_ref()) {
            Some(other) if self.known.has_written && other.cluster != self.task.writer.cluster => Err(Error::new(
                ErrorKind::Displaced,
                format!("{other} has taken over this shard, and a pipeline has only one writer"),
                "Stop one of the two. To take the shard back here, run `tailrace restart PIPELINE`.",
            )),
            _ => Ok(()),
        }
    }

    async fn take_reset(&self, reset: &tailrace_coordinator::Reset, resumed: &mut Resumed) -> Result<()> {
        let kept = match self.position() {
            Some(position) if reset.keeps_log => self.copying_again(Some(position)),
            _ => None,
        };
        if kept.is_some() {
            resumed.position = kept;
            resumed.has_jumped = false;
            resumed.is_copied_again = true;
            self.task.history.try_to_keep_log();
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

    /// This method starts a task that has no checkpoint and no reset.
    async fn begin(&self, has_changed_sink: bool, resumed: &mut Resumed) -> Result<()> {
        let past = &self.known.past;
        let store = self.task.sink.checkpoint_store();
        let start_mode = self.source().start_mode();
        let was_here_last = past.sink.as_ref() == Some(&self.sink);
        let was_here = was_here_last || past.earlier_sinks.contains(&self.sink);
        let written = if has_changed_sink || was_here {
            ExistingRecords::No
        } else {
            self.has_written().await?
        };
        if let ExistingRecords::Unknown(why) = &written
            && start_mode == StartMode::Latest
            && self.source().start_at(&self.hosts).is_none()
        {
            return Err(why.clone());
        }
        if !has_changed_sink && was_here_last || written == ExistingRecords::Yes {
            let store = store.as_deref().unwrap_or("the cluster's state");
            return Err(Error::with_opening(
                ErrorKind::CheckpointLost,
                format!("the shard has run before, but its checkpoint is gone from {store}"),
                "Bring it back and restart the task, give its position with `tailrace position PIPELINE --shard SHARD \
                 --reset`, or",
            ));
        }
        // A sink that holds another sink's checkpoint has been filled from that one.
        let is_replica = has_changed_sink && store.is_some();
        resumed.has_jumped = was_here || past.is_restored || is_replica || self.is_inherited();
        if resumed.has_jumped && start_mode == StartMode::Copy && self.source().start_at(&self.hosts).is_none() {
            resumed.position = self.copying_again(None);
        }
        Ok(())
    }

    /// This method says whether the checkpoint came with a backup, so that the sink may be ahead of it.
    fn is_rewound(&self) -> bool {
        let is_ours = |metadata: &CheckpointMetadata| {
            metadata
                .writer
                .as_ref()
                .is_some_and(|it| it.cluster == self.task.writer.cluster)
        };
        self.known.past.is_restored
            && self.task.sink.checkpoint_store().is_none()
            && self.metadata().is_some_and(|metadata| !is_ours(metadata))
    }

    async fn trigger_repairs(
        &self,
        now: &Checksums,
        sink_tracks_keys: bool,
        checkpointer: &mut Checkpointer,
    ) -> Result<()> {
        let Some(position) = self.position() else { return Ok(()) };
        let table_source = self.source().table_source();
        let memory = &mut checkpointer.metadata_mut().former_tables;
        let returning = match table_source {
            Some(source) => source.returning_tables(position, memory, &self.hosts).await?,
            None => Vec::new(),
        };
        if self.task.context.requirements.events_only {
            return Ok(());
        }
        for table in returning {
            checkpointer.tables.repair(&table, Cause::Gap);
        }
        let mut edits = Edits::between(
            self.metadata()
                .and_then(|metadata| metadata.settings.as_ref())
                .unwrap_or(now),
            now,
        );
        if sink_tracks_keys {
            edits.ignore(Cause::NewKeys);
        }
        if self.is_rewound() {
            edits.add_for_every_table(Cause::Restored);
        }
        if let Some(source) = table_source
            && !edits.is_empty()
        {
            let tables = source.tables(&self.hosts).await?;
            let names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
            for (table, cause) in edits.repairs(&names) {
                checkpointer.tables.repair(table, cause);
            }
        } else {
            let effects = [
                (
                    Cause::NewValues,
                    "the rules for columns, and earlier rows keep their old values",
                ),
                (
                    Cause::Replaced,
                    "which rows go where, and earlier rows stay where they are",
                ),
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
        let is_unrepaired = self.source().table_source().is_none() && !self.task.context.requirements.events_only;
        if resumed.has_jumped
            && is_unrepaired
            && self
                .source()
                .skips_changes(self.position(), resumed.position.as_deref())
                .await?
        {
            let cause = "the task has gone on past records that it may never have read".to_owned();
            let advice = "Reset the task to those records if the source still has them, or else have their writer \
                          copy the tables again";
            diverge_all(&mut resumed.checkpointer, Cause::Gap, cause, advice);
        }
        Ok(())
    }

    fn has_new_selection(&self) -> bool {
        match (self.source().table_source(), self.position()) {
            (Some(source), Some(position)) => source.has_new_selection(position),
            _ => false,
        }
    }

    fn begins_stream_with_copy(&self) -> bool {
        self.task.context.requirements.stored_start
            && self.source().start_mode() == StartMode::Copy
            && self.source().start_at(&self.hosts).is_none()
    }

    /// This method makes the next checkpoint name what this attempt has found.
    fn write_metadata(&self, settings: Checksums, resumed: &mut Resumed) {
        let metadata = resumed.checkpointer.metadata_mut();
        let rank = || self.position().map_or(0, |position| self.source().rank(position));
        let may_renumber = self.task.context.task_settings.borrow().format >= NUMBERING_FORMAT;
        // Changes that are sent again would get other numbers in their transactions, and pass for repeats of others.
        let is_counted_anew = self.task.context.requirements.stored_start && self.has_new_selection();
        let is_outranked = self
            .task
            .sink
            .taken_over_at()
            .is_some_and(|at| !metadata.numbering.has_risen_since(at));
        if may_renumber && (resumed.has_jumped || is_counted_anew) {
            metadata.numbering.jump_from(rank());
        } else if may_renumber && (self.is_rewound() || is_outranked) {
            metadata.numbering.rise_above(rank());
        }
        let first_record = &mut metadata.stream.first_record;
        if resumed.has_jumped || self.is_rewound() || is_outranked {
            // The sink may have records that this checkpoint knows nothing of.
            first_record.take_if(|first| *first == FirstRecord::Unsent);
        } else if resumed.position.is_none() && self.begins_stream_with_copy() {
            *first_record = Some(FirstRecord::Unsent);
        }
        let start_at = StartAt::of(self.source(), &self.hosts);
        if metadata.sink.is_none() || resumed.has_jumped {
            metadata.start_at = start_at.checksum();
        }
        let progress = &self.task.context.progress;
        match start_at.ignored_by(metadata) {
            Some(unused) => progress.warn(Error {
                fix: self.task.fill_in(&unused.fix),
                ..unused
            }),
            None => progress.end_warning(StartAt::UNUSED),
        }
        metadata.sink = Some(self.sink.clone());
        metadata.writer = Some(self.task.writer.clone());
        metadata.settings = Some(settings);
    }
}
