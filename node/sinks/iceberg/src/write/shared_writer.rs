//! Collects the files and checkpoints of a node's tasks, submits them as plans, and completes their acks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{Ack, CheckpointAdvance, CommitQueue, FencingToken, Progress};
use tokio::sync::{Notify, OnceCell, watch};

use super::bindings::Bindings;
use super::mappings::ShardMappings;
use super::refusals::Refusals;
use super::roster::Roster;
use super::round::{Piece, Round};
use super::splits::SplitWatch;
use super::{ShardState, TaskWriter, state};
use crate::error::surviving_panics;
use crate::fence::Fence;
use crate::file_names::Names;
use crate::lake::Lake;
use crate::plan::{Plan, TablePlan};
use crate::queue::Queue;
use crate::watch::Watch;

/// With this many plans submitted and not yet in their tables, reading waits.
pub const MOST_AHEAD: usize = 8;

/// All of a pipeline's tasks on one node write through this.
pub struct Station {
    pub lake: Arc<Lake>,
    pub plans: Arc<dyn CommitQueue>,
    /// A notification asks for a plan and a commit before the interval is over.
    pub hurry: Notify,
    pub tasks: Roster,
    pub refusals: Refusals,
    pub splits: SplitWatch,
    pub watch: Watch,
    pub fence: Fence,
    /// At this time a search found that no shard's checkpoint names a folder.
    pub(super) folder_search: tokio::sync::Mutex<Option<Instant>>,
    pub(super) bindings: Bindings,
    /// The plans were last listed at this time, with this result.
    listed: tokio::sync::Mutex<Option<(Instant, Arc<Queue>)>>,
    names: OnceCell<Names>,
    /// This lock is held while a plan is submitted, and while a task joins.
    handing_in: tokio::sync::Mutex<()>,
    round: tokio::sync::Mutex<Round>,
    /// Each failure replaces this channel.
    failure: Mutex<watch::Sender<Option<Error>>>,
    /// These acks wait for the commit of the plan with the given number.
    unsigned: watch::Sender<VecDeque<(u64, Vec<Ack>)>>,
}

/// Runs one submission to its end, even if its caller is stopped. A submission that was dropped halfway would lose the
/// files of all tasks, and tell none of them.
pub async fn uncancelled(submission: impl Future<Output = ()> + Send + 'static) {
// A submission turns its own panic into a failure of the tasks, so only a shutdown makes this an error.
let _ = tokio::spawn(submission).await;
}

impl Station {
    pub fn new(pipeline: &str, lake: Arc<Lake>, plans: Arc<dyn CommitQueue>) -> Self {
        Self { lake, plans, hurry: Notify::new(), tasks: Roster::default(), refusals: Refusals::default(), splits: SplitWatch::default(),
watch: Watch::default(), fence: Fence::new(pipeline), folder_search: Default::default(), bindings: Bindings::default(), listed: Default::default(),
names: OnceCell::new(), handing_in: Default::default(), round: Default::default(), failure: Mutex::default(), unsigned: watch::Sender::default() }
    }

    pub async fn names(&self) -> Result<&Names> {
        self.names.get_or_try_init(|| async { Ok(Names { series: self.plans.pending(false).await?.series }) }).await
    }

    /// Lists the plans, unless a listing was asked for at a time that is good enough. Tasks that start together share one.
    pub async fn queue(&self, is_fresh: impl Fn(Instant) -> bool) -> Result<Arc<Queue>> {
        let mut listed = self.listed.lock().await;
        if let Some((_, queue)) = listed.as_ref().filter(|(asked, _)| is_fresh(*asked)) {
            return Ok(queue.clone());
        }
        let asked = Instant::now();
        let queue = Arc::new(Queue::of(&self.plans.pending(true).await?)?);
        *listed = Some((asked, queue.clone()));
        Ok(queue)
    }

    pub async fn join(
        self: &Arc<Self>,
        claim: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(TaskWriter, Option<String>)> {
        let station = self.clone();
        uncancelled(async move { station.hand_in_for_those_that_left().await }).await;
        let failure = self.failure.lock().subscribe();
        let stored = self.plans.checkpoint(&claim.shard).await?;
        let (mut state, checkpoint) = ShardState::resume(&self.lake.config, stored.clone())?;
        let folder = self.agreed_folder(state.folder.take()).await?;
        state.folder = folder.clone();
        state.target_ids.is_complete |= checkpoint.is_none();
        state.skip_to_now();
        let mappings = match checkpoint {
            Some(_) => {
                let read = Instant::now();
                ShardMappings::resume(&claim.shard, &*self.queue(|asked| asked >= read).await?)
            }
            None => ShardMappings::default(),
        };
        progress.allow_silence(self.lake.config.commit_interval * 3);
        self.tasks.enter(&claim, stored, folder, progress.clone());
        self.tasks.park(&claim.shard, state.parked());
        Ok((TaskWriter::new(self.clone(), claim, state, mappings, progress, failure), checkpoint))
    }

    pub(super) async fn wait_for_room(&self) {
        let _ = self.unsigned.subscribe().wait_for(|unsigned| unsigned.len() < MOST_AHEAD).await;
    }

    /// A task may be stopped at any wait, so its items and its checkpoint are added with no wait between them.
    pub(super) async fn add(
        self: &Arc<Self>,
        claim: &FencingToken,
        failure: &watch::Receiver<Option<Error>>,
        pieces: Vec<Piece>,
        checkpoint: String,
        mut ack: Ack,
    ) -> Result<()> {
        let mut round = self.round.lock().await;
        if let Some(error) = failure.borrow().clone() {
            return Err(error);
        }
        let adding = async { pieces.into_iter().try_for_each(|piece| round.add(&self.lake, piece)) };
        if let Err(error) = surviving_panics(adding).await {
            self.fail(&mut round, error.clone());
            return Err(error);
        }
        // After the pipeline's last task has caught up, nothing more is worth waiting for.
        let is_last = ack.catches_up() && self.tasks.note_caught_up(&claim.shard) >= self.plans.duty().shard_count;
        round.is_awaited |= ack.is_awaited();
        if is_last || ack.is_awaited() {
            self.hurry.notify_one();
        }
        ack.free_memory();
        round.reached.insert(claim.shard.clone(), (claim.clone(), checkpoint));
        round.acks.push(ack);
        if round.is_full() {
            drop(round);
            let station = self.clone();
            uncancelled(async move { station.hand_in_if(Round::is_full).await }).await;
        }
        Ok(())
    }

    fn fail(&self, round: &mut Round, error: Error) {
        *round = Round::default();
        // Tasks that join from here on get a new channel, and so do not see this failure.
let mut channel = self.failure.lock();
std::mem::take(&mut *channel).send_replace(Some(error));
    }

    pub async fn hand_in(&self) {
        self.hand_in_if(|_| self.unsigned.borrow().len() < MOST_AHEAD).await;
    }

    /// The successor of a task that has ended must find that task's last checkpoint.
    pub async fn hand_in_for_those_that_left(&self) {
        self.hand_in_if(|round| round.reached.keys().any(|shard| self.tasks.has_left(shard))).await;
    }

    async fn hand_in_if(&self, is_due: impl Fn(&Round) -> bool) {
        let _in_order = self.handing_in.lock().await;
        let mut round = {
            let mut current = self.round.lock().await;
            if current.reached.is_empty() || !is_due(&current) {
                return;
            }
            std::mem::take(&mut *current)
        };
        match surviving_panics(self.submit(&mut round)).await {
            Ok(number) => self.unsigned.send_modify(|unsigned| unsigned.push_back((number, round.acks))),
            Err(error) => self.fail(&mut *self.round.lock().await, error),
        }
    }

    async fn submit(&self, round: &mut Round) -> Result<u64> {
        if self.plans.duty().is_halting {
            return Err(Error::new(
                ErrorKind::Interrupted,
                "the pipeline is stopping",
                "It goes on from its last checkpoints.",
            ));
        }
        let is_full = round.is_full();
let tables = self.store_files(round).await?;
// The folder is checked even if there are no files, since a task may have passed over a truncate of a table that seemed
// gone.
        let folder = self.lake.folder_id().await?;
        for shard in round.reached.keys() {
            self.lake.require_folder(self.tasks.folder(shard).as_deref(), folder.as_deref())?;
        }
        let advance = |(shard, (claim, to)): (&String, &(FencingToken, String))| CheckpointAdvance {
            claim: claim.clone(),
            from: self.tasks.stored(shard),
            to: to.clone(),
        };
        let mut plan = Plan::new(folder);
        plan.is_full = is_full;
plan.is_awaited = round.is_awaited;
plan.tables = tables;
        let plan = (plan.is_awaited || !plan.tables.is_empty()).then(|| plan.into_json());
        let number = self.plans.submit(round.reached.iter().map(advance).collect(), plan).await?;
        for (shard, (_, checkpoint)) in std::mem::take(&mut round.reached) {
            self.tasks.note_stored(shard, checkpoint);
        }
        Ok(number)
    }

    async fn store_files(&self, round: &mut Round) -> Result<Vec<TablePlan>> {
let started = Instant::now();
let tables = match round.store(&self.lake, self.names().await?).await {
Ok(tables) => tables,
Err((table, error)) => {
self.refusals.note_unstored(table);
return Err(error);
}
};
for table in tables.iter().filter(|table| !table.files.is_empty()) {
self.refusals.note_stored(&table.name);
}
if started.elapsed() > self.lake.config.upkeep.time_to_hand_in() {
let cause = "storing the files took so long that they could be taken for orphans";
return Err(Error::new(ErrorKind::Unavailable, cause, "Check the store, or raise sink.upkeep.orphan_age."));
}
Ok(tables)
}

/// Puts the committer's own plan at the end of the queue, of which it has seen all up to `last`.
    pub async fn hand_in_held(&self, plan: Plan, last: u64) -> Result<()> {
        let _in_order = self.handing_in.lock().await;
        let no_task = || {
            Error::new(
                ErrorKind::Interrupted,
                "no task of the pipeline runs on this node",
                "The commit is tried again.",
            )
        };
        let (claim, from) = self.tasks.any_stored().ok_or_else(no_task)?;
        let shard = claim.shard.clone();
let to = state::restated(&from, last);
        let advance = CheckpointAdvance { claim, from: Some(from), to: to.clone() };
self.plans.submit(vec![advance], Some(plan.into_json())).await?;
        self.tasks.note_stored(shard, to);
        Ok(())
    }

    pub fn awaits_commit(&self) -> bool {
        !self.unsigned.borrow().is_empty()
    }

    /// Completes the acks of what the tables now hold.
    pub async fn note_applied(&self, applied: u64) {
        // A run that has caught up ends at once, so its states must be current by then.
        if self.unsigned.borrow().front().is_some_and(|(number, _)| *number <= applied) {
            self.splits.refresh(&self.lake).await;
        }
        let has_signed = self.unsigned.send_if_modified(|unsigned| {
            let done = unsigned.iter().take_while(|(number, _)| *number <= applied).count();
            unsigned.drain(..done).flat_map(|(_, acks)| acks).for_each(Ack::complete);
            done > 0
        });
        // An awaited plan that found no room earlier has some now.
        if has_signed && self.round.try_lock().is_ok_and(|round| round.is_awaited) {
            self.hurry.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tailrace_change::TableName;
    use uuid::Uuid;

    use super::*;
    use crate::commit::Committer;
    use crate::plan::Clear;

    /// Clears fill a plan as rows do, and cost far less.
    async fn hand_in(station: &Station, is_enough: impl Fn(&Round) -> bool) {
        let mut round = station.round.lock().await;
        round.reached.insert("s1".into(), (FencingToken { shard: "s1".into(), epoch: 1 }, "{}".into()));
        loop {
            let clear = Clear { shard: "s1".into(), source: "d.t".into(), before: 1 };
            round
                .add(&station.lake, Piece::Clear { name: TableName::new("d", "t"), uuid: Uuid::nil(), clear })
                .unwrap();
            if is_enough(&round) {
                break;
            }
        }
        drop(round);
        station.hand_in().await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_of_full_plans_is_committed_before_reading_must_wait_and_small_plans_are_not() {
        let (station, _warehouse) = crate::testing::station("1h");
        let schema = iceberg::spec::Schema::builder().build().unwrap();
        let table = crate::catalog::NewTable { schema, spec: Default::default(), properties: Default::default() };
        station.lake.catalog.create(&TableName::new("d", "t"), table).await.unwrap();
        tokio::spawn(crate::schedule::run(station.clone(), Arc::new(Committer::new(station.clone()).into())));
        // The clock is paused. A first interval is never shorter than its twentieth, three minutes.
        let waiting_a_minute_later = async || {
            tokio::time::sleep(Duration::from_secs(60)).await;
            (station.plans.pending(true).await.unwrap().plans.len(), station.unsigned.borrow().len())
        };
        for _ in 1..MOST_AHEAD / 2 {
            hand_in(&station, Round::is_full).await;
        }
        hand_in(&station, |_| true).await;
        assert_eq!(waiting_a_minute_later().await, (MOST_AHEAD / 2, MOST_AHEAD / 2));
        hand_in(&station, Round::is_full).await;
        assert_eq!(waiting_a_minute_later().await, (0, 0));
    }
}
