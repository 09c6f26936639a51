//! This module collects the files and checkpoints of a node's tasks, submits them as plans, and completes their acks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{Ack, CheckpointAdvance, CommitQueue, FencingToken, Progress};
use tokio::sync::{Notify, OnceCell, Semaphore, watch};

use super::layout_cache::LayoutCache;
use super::mappings::ShardMappings;
use super::pending_files::{LONGEST_GATHERING, PendingFiles, PlanItem};
use super::splits::SplitWatch;
use super::table_failures::TableFailures;
use super::task_registry::TaskRegistry;
use super::{ShardState, TaskWriter, state};
use crate::error::panic_as_error;
use crate::fence::Fence;
use crate::file_names::FileNames;
use crate::files::RecentFiles;
use crate::plan::{Plan, TablePlan};
use crate::queue::PlanQueue;
use crate::table_watcher::TableWatcher;
use crate::warehouse::Warehouse;

/// With this many plans submitted and not yet in their tables, reading waits.
pub const MOST_AHEAD: usize = 8;
const RESOLVING_AT_ONCE: usize = 4;

/// All of a pipeline's tasks on one node write through this.
pub struct SharedWriter {
    pub warehouse: Arc<Warehouse>,
    pub plans: Arc<dyn CommitQueue>,
    /// A notification asks for a plan and a commit before the interval is over.
    pub submit_now: Notify,
    pub tasks: TaskRegistry,
    pub table_failures: TableFailures,
    pub splits: SplitWatch,
    pub watch: TableWatcher,
    pub fence: Fence,
    /// A commit holds a permit while it finds the rows to delete, which takes far more memory than the rest of it.
    pub resolving: Semaphore,
    /// At this time a search found that no shard's checkpoint names a folder.
    pub(super) folder_search: tokio::sync::Mutex<Option<Instant>>,
    pub(super) layout_cache: LayoutCache,
    /// The plans were last listed at this time, with this result.
    listed: tokio::sync::Mutex<Option<(Instant, Arc<PlanQueue>)>>,
    names: OnceCell<FileNames>,
    /// This lock is held while a plan is submitted, and while a task joins.
    submitting: tokio::sync::Mutex<()>,
    pending_files: tokio::sync::Mutex<PendingFiles>,
    /// Each failure replaces this channel.
    failure: Mutex<watch::Sender<Option<Error>>>,
    /// These acks, and the kept parts of files, wait for the commit of the plan with the given number.
    uncommitted: watch::Sender<VecDeque<(u64, Vec<Ack>, RecentFiles)>>,
}

/// This function runs one submission to its end, even if its caller is stopped. A submission that was dropped halfway
/// would lose the files of all tasks, and tell none of them.
pub async fn uncancelled(submission: impl Future<Output = ()> + Send + 'static) {
    // A submission turns its own panic into a failure of the tasks, so only a shutdown makes this an error.
    let _ = tokio::spawn(submission).await;
}

impl SharedWriter {
    pub fn new(pipeline: &str, warehouse: Arc<Warehouse>, plans: Arc<dyn CommitQueue>) -> Self {
        Self {
            warehouse,
            plans,
            submit_now: Notify::new(),
            tasks: TaskRegistry::default(),
            table_failures: TableFailures::default(),
            splits: SplitWatch::default(),
            watch: TableWatcher::default(),
            fence: Fence::new(pipeline),
            folder_search: Default::default(),
            layout_cache: LayoutCache::default(),
            resolving: Semaphore::new(RESOLVING_AT_ONCE),
            listed: Default::default(),
            names: OnceCell::new(),
            submitting: Default::default(),
            pending_files: Default::default(),
            failure: Mutex::default(),
            uncommitted: watch::Sender::default(),
        }
    }

    pub async fn names(&self) -> Result<&FileNames> {
        self.names
            .get_or_try_init(|| async {
                Ok(FileNames {
                    series: self.plans.pending(false).await?.series,
                })
            })
            .await
    }

    /// This method lists the plans, unless a listing was asked for at a time that is good enough. Tasks that start
    /// together share one.
    pub async fn queue(&self, is_fresh: impl Fn(Instant) -> bool) -> Result<Arc<PlanQueue>> {
        let mut listed = self.listed.lock().await;
        if let Some((_, queue)) = listed.as_ref().filter(|(asked, _)| is_fresh(*asked)) {
            return Ok(queue.clone());
        }
        let asked = Instant::now();
        let queue = Arc::new(PlanQueue::of(&self.plans.pending(true).await?)?);
        *listed = Some((asked, queue.clone()));
        Ok(queue)
    }

    pub async fn join(
        self: &Arc<Self>,
        token: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(TaskWriter, Option<String>)> {
        let shared = self.clone();
        uncancelled(async move { shared.submit_for_ended_tasks().await }).await;
        let failure = self.failure.lock().subscribe();
        let stored = self.plans.checkpoint(&token.shard).await?;
        let (mut state, checkpoint) = ShardState::resume(&self.warehouse.config, stored.clone())?;
        let folder = self.agreed_folder(state.folder.take()).await?;
        state.folder = folder.clone();
        state.target_ids.is_complete |= checkpoint.is_none();
        state.skip_to_now();
        let mappings = match checkpoint {
            Some(_) => {
                let read = Instant::now();
                ShardMappings::resume(&token.shard, &*self.queue(|asked| asked >= read).await?)
            }
            None => ShardMappings::default(),
        };
        progress.allow_silence(self.usual_silence());
        self.tasks.enter(&token, stored, folder, progress.clone());
        self.tasks.park(&token.shard, state.parked());
        Ok((
            TaskWriter::new(self.clone(), token, state, mappings, progress, failure),
            checkpoint,
        ))
    }

    pub(super) async fn wait_for_room(&self) {
        let _ = self
            .uncommitted
            .subscribe()
            .wait_for(|uncommitted| uncommitted.len() < MOST_AHEAD)
            .await;
    }

    /// A task may be stopped at any wait, so its items and its checkpoint are added with no wait between them.
    pub(super) async fn add(
        self: &Arc<Self>,
        token: &FencingToken,
        failure: &watch::Receiver<Option<Error>>,
        items: Vec<PlanItem>,
        is_copy: bool,
        checkpoint: String,
        mut ack: Ack,
    ) -> Result<()> {
        let mut pending_files = self.pending_files.lock().await;
        if let Some(error) = failure.borrow().clone() {
            return Err(error);
        }
        let adding = async {
            items
                .into_iter()
                .try_for_each(|item| pending_files.add(&self.warehouse, item))
        };
        if let Err(error) = panic_as_error(adding).await {
            self.fail(&mut pending_files, error.clone());
            return Err(error);
        }
        // After the pipeline's last task has caught up, nothing more is worth waiting for.
        let is_last =
            ack.catches_up() && self.tasks.record_caught_up(&token.shard) >= self.plans.committer_role().shard_count;
        pending_files.is_awaited |= ack.is_awaited();
        pending_files.is_beyond_copy |= !is_copy || ack.catches_up();
        if is_last || ack.is_awaited() {
            self.submit_now.notify_one();
        }
        ack.free_memory();
        pending_files
            .reached
            .insert(token.shard.clone(), (token.clone(), checkpoint));
        pending_files.acks.push(ack);
        if pending_files.is_full() {
            drop(pending_files);
            let shared = self.clone();
            uncancelled(async move { shared.submit_plan_if(PendingFiles::is_full).await }).await;
        }
        Ok(())
    }

    fn fail(&self, pending_files: &mut PendingFiles, error: Error) {
        *pending_files = PendingFiles::default();
        // Tasks that join from here on get a new channel, and so do not see this failure.
        let mut channel = self.failure.lock();
        std::mem::take(&mut *channel).send_replace(Some(error));
    }

    pub async fn submit_plan(&self) {
        let is_due = |pending_files: &PendingFiles| {
            let is_gathering = pending_files.is_gathering_copy(self.warehouse.config.commit_interval);
            if is_gathering {
                self.tasks.allow_silence(self.usual_silence() + LONGEST_GATHERING);
            }
            !is_gathering && self.uncommitted.borrow().len() < MOST_AHEAD
        };
        self.submit_plan_if(is_due).await;
    }

    fn usual_silence(&self) -> Duration {
        self.warehouse.config.commit_interval * 3
    }

    /// The successor of a task that has ended must find that task's last checkpoint.
    pub async fn submit_for_ended_tasks(&self) {
        self.submit_plan_if(|pending_files| pending_files.reached.keys().any(|shard| self.tasks.has_left(shard)))
            .await;
    }

    async fn submit_plan_if(&self, is_due: impl Fn(&PendingFiles) -> bool) {
        let _in_order = self.submitting.lock().await;
        let mut pending_files = {
            let mut current = self.pending_files.lock().await;
            if current.reached.is_empty() || !is_due(&current) {
                return;
            }
            std::mem::take(&mut *current)
        };
        match panic_as_error(self.submit_files(&mut pending_files)).await {
            Ok(number) => self
                .uncommitted
                .send_modify(|uncommitted| uncommitted.push_back((number, pending_files.acks, pending_files.recent))),
            Err(error) => self.fail(&mut *self.pending_files.lock().await, error),
        }
    }

    async fn submit_files(&self, pending_files: &mut PendingFiles) -> Result<u64> {
        if self.plans.committer_role().is_halting {
            return Err(Error::new(
                ErrorKind::Interrupted,
                "the pipeline is stopping",
                "It goes on from its last checkpoints.",
            ));
        }
        let is_full = pending_files.is_full();
        let tables = self.store_files(pending_files).await?;
        // The folder is checked even if there are no files, since a task may have passed over a truncate of a table
        // that seemed gone.
        let folder = self.warehouse.folder_id().await?;
        for shard in pending_files.reached.keys() {
            self.warehouse
                .require_folder(self.tasks.folder(shard).as_deref(), folder.as_deref())?;
        }
        let advance = |(shard, (token, to)): (&String, &(FencingToken, String))| CheckpointAdvance {
            token: token.clone(),
            from: self.tasks.stored(shard),
            to: to.clone(),
        };
        let mut plan = Plan::new(folder);
        plan.is_full = is_full;
        plan.is_awaited = pending_files.is_awaited;
        plan.tables = tables;
        let plan = (plan.is_awaited || !plan.tables.is_empty()).then(|| plan.into_json());
        let number = self
            .plans
            .submit(pending_files.reached.iter().map(advance).collect(), plan)
            .await?;
        for (shard, (_, checkpoint)) in std::mem::take(&mut pending_files.reached) {
            self.tasks.record_stored(shard, checkpoint);
        }
        Ok(number)
    }

    async fn store_files(&self, pending_files: &mut PendingFiles) -> Result<Vec<TablePlan>> {
        let started = Instant::now();
        let tables = match pending_files.store(&self.warehouse, self.names().await?).await {
            Ok(tables) => tables,
            Err((table, error)) => {
                self.table_failures.record_unstored(table);
                return Err(error);
            }
        };
        for table in tables.iter().filter(|table| !table.files.is_empty()) {
            self.table_failures.record_stored(&table.name);
        }
        if started.elapsed() > self.warehouse.config.upkeep.submit_deadline() {
            let cause = "storing the files took so long that they could be taken for orphans";
            return Err(Error::new(
                ErrorKind::Unavailable,
                cause,
                "Check the store, or raise sink.upkeep.orphan_age.",
            ));
        }
        Ok(tables)
    }

    /// This method puts the committer's own plan at the end of the queue, of which it has seen all up to `last`.
    pub async fn submit_held_work(&self, plan: Plan, last: u64) -> Result<()> {
        let _in_order = self.submitting.lock().await;
        let no_task = || {
            Error::new(
                ErrorKind::Interrupted,
                "no task of the pipeline runs on this node",
                "The commit is tried again.",
            )
        };
        let (token, from) = self.tasks.any_stored().ok_or_else(no_task)?;
        let shard = token.shard.clone();
        let to = state::restated(&from, last);
        let advance = CheckpointAdvance {
            token,
            from: Some(from),
            to: to.clone(),
        };
        self.plans.submit(vec![advance], Some(plan.into_json())).await?;
        self.tasks.record_stored(shard, to);
        Ok(())
    }

    pub fn awaits_commit(&self) -> bool {
        !self.uncommitted.borrow().is_empty()
    }

    /// This method completes the acks of what the tables now hold.
    pub async fn complete_acks(&self, applied: u64) {
        // A run that has caught up ends at once, so its states must be current by then.
        if self
            .uncommitted
            .borrow()
            .front()
            .is_some_and(|(number, ..)| *number <= applied)
        {
            self.splits.refresh(&self.warehouse).await;
        }
        let has_completed = self.uncommitted.send_if_modified(|uncommitted| {
            let done = uncommitted.iter().take_while(|(number, ..)| *number <= applied).count();
            for ack in uncommitted.drain(..done).flat_map(|(_, acks, _)| acks) {
                ack.complete();
            }
            done > 0
        });
        if has_completed {
            self.tasks.allow_silence(self.usual_silence());
        }
        // An awaited plan that found no room earlier has some now.
        if has_completed
            && self
                .pending_files
                .try_lock()
                .is_ok_and(|pending_files| pending_files.is_awaited)
        {
            self.submit_now.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use tailrace_change::TableName;
    use uuid::Uuid;

    use super::*;
    use crate::commit::Committer;
    use crate::plan::Clear;

    /// This function clears fill a plan as rows do, and cost far less.
    async fn submit_plan(shared: &SharedWriter, is_enough: impl Fn(&PendingFiles) -> bool) {
        let mut pending_files = shared.pending_files.lock().await;
        pending_files
            .reached
            .insert("s1".into(), (FencingToken::new("s1", 1), "{}".into()));
        loop {
            let clear = Clear {
                shard: "s1".into(),
                source: "d.t".into(),
                before: 1,
            };
            pending_files
                .add(
                    &shared.warehouse,
                    PlanItem::Clear {
                        name: TableName::new("d", "t"),
                        uuid: Uuid::nil(),
                        clear,
                    },
                )
                .unwrap();
            if is_enough(&pending_files) {
                break;
            }
        }
        drop(pending_files);
        shared.submit_plan().await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_of_full_plans_is_committed_before_reading_must_wait_and_small_plans_are_not() {
        let (shared, _directory) = crate::testing::shared("1h");
        let schema = iceberg::spec::Schema::builder().build().unwrap();
        let table = crate::catalog::NewTable {
            schema,
            spec: Default::default(),
            properties: Default::default(),
        };
        shared
            .warehouse
            .catalog
            .create(&TableName::new("d", "t"), table)
            .await
            .unwrap();
        tokio::spawn(crate::schedule::run(
            shared.clone(),
            Arc::new(Committer::new(shared.clone()).into()),
        ));
        // The clock is paused. A first interval is never shorter than its twentieth, three minutes.
        let waiting_a_minute_later = async || {
            tokio::time::sleep(Duration::from_secs(60)).await;
            (
                shared.plans.pending(true).await.unwrap().plans.len(),
                shared.uncommitted.borrow().len(),
            )
        };
        for _ in 1..MOST_AHEAD / 2 {
            submit_plan(&shared, PendingFiles::is_full).await;
        }
        submit_plan(&shared, |_| true).await;
        assert_eq!(waiting_a_minute_later().await, (MOST_AHEAD / 2, MOST_AHEAD / 2));
        submit_plan(&shared, PendingFiles::is_full).await;
        assert_eq!(waiting_a_minute_later().await, (0, 0));
    }
}
