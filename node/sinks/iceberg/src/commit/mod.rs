//! One node for each pipeline sees to it that the cluster's plans become snapshots, and [others help](sharing).
//!
//! Plans are numbered, and a table's property holds the last that it has. A commit asserts the snapshot that it was
//! worked out from, so replaying a plan, or a former committer that wakes, changes nothing twice.

mod columns;
mod compaction;
pub mod deletes;
mod expiry;
mod held;
mod held_copies;
mod index;
pub mod manifest_cache;
mod mirror;
mod orphans;
mod partial_rows;
mod purge;
mod reachability;
mod row_ids;
mod sharing;
mod snapshot;
mod specs;
mod summary;
mod table_committer;
mod tiers;
mod value_spool;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use columns::Shards;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use index::IndexStore;
pub use purge::Purge;
use sharing::Owners;
pub use table_committer::APPLIED;
use table_committer::TableCommitter;
use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_connector::{ParkedTable, PendingPlans};

use crate::error::panic_as_error;
use crate::plan::{Plan, Target};
use crate::queue::{PlanQueue, TableQueue, WorkByTable};
use crate::write::SharedWriter;

/// A commit mostly waits for the catalog and the store.
const COMMITS_AT_ONCE: usize = 16;
const UPKEEPS_AT_ONCE: usize = 4;

type Failures = BTreeMap<TableName, Error>;

pub struct Committer {
    shared: Arc<SharedWriter>,
    index_store: Option<Arc<IndexStore>>,
    table_committers: BTreeMap<TableName, TableCommitter>,
    /// The last commit of each of these tables failed, and its failures began at this time.
    failing: BTreeMap<TableName, Instant>,
    is_holding: bool,
}

impl Committer {
    pub fn new(shared: Arc<SharedWriter>) -> Self {
        Self {
            shared,
            index_store: None,
            table_committers: BTreeMap::new(),
            failing: BTreeMap::new(),
            is_holding: false,
        }
    }

    /// This method says whether a table's failure keeps the plans in the queue.
    pub fn is_failing(&self) -> bool {
        !self.failing.is_empty() && !self.is_holding
    }

    /// This method frees the caches, once this node has lost its lease.
    pub fn resign(&mut self) {
        *self = Self::new(self.shared.clone());
    }

    /// This method applies every plan that waits. If a table fails the others are still committed. The plans then stay,
    /// unless the failure concerns only that table. Its work then moves to a new plan, so that the tasks can go on.
    pub async fn commit(&mut self) -> Result<()> {
        let (pending, queue, folder, failed) = loop {
            let pending = self.shared.plans.pending(true).await?;
            let queue = PlanQueue::of(&pending)?;
            self.shared.fence.require_ownership()?;
            let folder = self.require_same_warehouse(&pending, &queue).await?;
            if let Some(failed) = self.apply(&pending, &queue).await? {
                break (pending, queue, folder, failed);
            }
        };
        self.failing.retain(|name, _| failed.contains_key(name));
        self.is_holding = false;
        let Some(last) = pending.plans.last() else {
            self.shared.complete_acks(pending.applied).await;
            return Ok(());
        };
        self.require_isolated_failures(&queue, &failed).await?;
        let waiting = self.still_waiting(&queue, &failed, &pending.shards).await?;
        if !waiting.is_empty() {
            self.hold(&queue, &waiting, &failed, Plan::new(folder), last.number)
                .await?;
        }
        let held = |(name, error): (&TableName, &Error)| ParkedTable::retried(name.clone(), error.clone());
        self.shared.tasks.hold(failed.iter().map(held).collect());

        self.shared.plans.applied(&pending.series, last.number).await?;
        // What is left is removed as an orphan.
        let _ = self
            .shared
            .warehouse
            .store
            .remove_all(spent_files(&queue, &waiting))
            .await;
        self.shared.complete_acks(last.number).await;
        Ok(())
    }

    /// This method returns the id of a local warehouse, if there are plans.
    async fn require_same_warehouse(&self, pending: &PendingPlans, queue: &PlanQueue) -> Result<Option<String>> {
        let folder = if pending.plans.is_empty() {
            None
        } else {
            self.shared.warehouse.folder_id().await?
        };
        if folder
            .as_ref()
            .is_some_and(|ours| queue.folders.iter().any(|theirs| theirs != ours))
        {
            let fix =
                "Mount one shared folder on every node. If it was emptied, delete the pipeline and apply it again.";
            return Err(Error::new(
                ErrorKind::Blocked,
                "a node wrote to another warehouse than this node finds at that path",
                fix,
            ));
        }
        Ok(folder)
    }

    /// This method returns the tables that have not taken their work, or `None` if tables have moved between nodes.
    async fn apply(&mut self, pending: &PendingPlans, queue: &PlanQueue) -> Result<Option<Failures>> {
        let shards = Arc::new(Shards::new(&pending.shards));
        let owners = Owners::new(pending, self.shared.plans.committer_role());
        let by_table = queue.by_table();
        self.add_table_committers(&by_table)?;
        let deadline = tokio::time::Instant::now() + self.shared.warehouse.config.failure_timeout();
        let (mut own, mut supervised) = (Vec::new(), Vec::new());
        for (name, table_committer) in &mut self.table_committers {
            let failure = move |outcome: Result<()>| Some((name.clone(), outcome.err()?));
            let is_elsewhere = owners.is_elsewhere(name) && !self.failing.contains_key(name);
            match by_table.get(name) {
                Some(TableQueue {
                    work, is_held: false, ..
                }) if is_elsewhere => {
                    let commit = panic_as_error(table_committer.supervise(work, &shards, deadline));
                    supervised.push(commit.map(failure).boxed());
                }
                Some(TableQueue { lists, work, .. }) => {
                    own.push(
                        panic_as_error(table_committer.apply(lists, work, &shards))
                            .map(failure)
                            .boxed(),
                    );
                }
                None if table_committer.is_due(&shards) => {
                    own.push(
                        panic_as_error(table_committer.apply(&[], &[], &shards))
                            .map(|_| None)
                            .boxed(),
                    );
                }
                None => {}
            }
        }
        let until_nodes_change = async {
            tokio::select! {
                outcomes = run_commits(supervised) => Some(outcomes),
                () = owners.changed(&self.shared) => None,
            }
        };
        let (own, supervised) = tokio::join!(run_commits(own), until_nodes_change);
        Ok(supervised.map(|supervised| own.into_iter().chain(supervised).flatten().collect()))
    }

    fn add_table_committers(&mut self, by_table: &WorkByTable) -> Result<()> {
        for name in by_table.keys().copied() {
            if !self.table_committers.contains_key(name) {
                let table_committer = TableCommitter::new(self.shared.clone(), name.clone(), self.index_store()?);
                self.table_committers.insert(name.clone(), table_committer);
            }
        }
        Ok(())
    }

    fn index_store(&mut self) -> Result<Arc<IndexStore>> {
        if let Some(index_store) = &self.index_store {
            return Ok(index_store.clone());
        }
        let index_store = IndexStore::new(&self.shared.warehouse.spill_dir)?;
        self.index_store = Some(index_store.clone());
        Ok(index_store)
    }

    /// This method returns why the whole queue must wait, unless each failure has proved to be its table's own.
    async fn require_isolated_failures(&mut self, queue: &PlanQueue, failed: &Failures) -> Result<()> {
        for name in failed.keys() {
            self.failing.entry(name.clone()).or_insert_with(Instant::now);
        }
        let warehouse = &self.shared.warehouse;
        let is_reachable = failed.is_empty() || warehouse.is_reachable().await;
        for (name, error) in failed {
            let has_lasted = self
                .failing
                .get(name)
                .is_some_and(|since| since.elapsed() >= warehouse.config.failure_timeout());
            let is_own_failure = error.is_fatal() || has_lasted || queue.holds(name);
            if !is_reachable || !is_own_failure {
                return Err(error.clone().context(format_args!("table {name}")));
            }
        }
        Ok(())
    }

    /// Work for a table that has been replaced waits too, until every shard has recorded that it owes a repair.
    /// Otherwise the old table could come back without that work, and no task would know.
    async fn still_waiting<'a>(
        &self,
        queue: &'a PlanQueue,
        failed: &Failures,
        shards: &[String],
    ) -> Result<BTreeSet<Target<'a>>> {
        let mut waiting = BTreeSet::new();
        for (name, uuid) in queue.targets() {
            let offered_to = self
                .table_committers
                .get(name)
                .and_then(|table_committer| table_committer.offered_to);
            let is_replaced = offered_to.is_some_and(|present| present != uuid);
            if failed.contains_key(name) || (is_replaced && held::is_counted_on(&self.shared, shards, uuid).await?) {
                waiting.insert((name, uuid));
            } else if is_replaced {
                tracing::warn!("table {name} has been replaced, so the files for the old one are not committed");
            }
        }
        Ok(waiting)
    }

    /// This method moves these tables' work to the end of the queue.
    async fn hold(
        &mut self,
        queue: &PlanQueue,
        waiting: &BTreeSet<Target<'_>>,
        failed: &Failures,
        mut plan: Plan,
        last: u64,
    ) -> Result<()> {
        let warehouse = &self.shared.warehouse;
        let names = self.shared.names().await?;
        for target in waiting {
            let carried = held::carry(warehouse, names, queue, *target, &mut plan).await;
            let name = target.0;
            let why = failed.get(target.0).map_or("it was replaced", |error| &error.cause);
            carried.map_err(|obstacle| obstacle.context(format_args!("table {name}: {why}")))?;
        }
        self.shared.submit_held_work(plan, last).await?;
        for (name, error) in failed.iter().filter(|(name, _)| !queue.holds(name)) {
            tracing::error!(
                "table {name} is held back, and the others go on: {error}. Fix: {}",
                error.fix
            );
        }
        self.is_holding = true;
        Ok(())
    }

    pub async fn run_upkeep(&mut self) {
        let mut jobs = Vec::new();
        let plans = &self.shared.plans;
        for (name, table_committer) in self
            .table_committers
            .iter_mut()
            .filter(|(name, _)| !self.failing.contains_key(name))
        {
            // A former committer that wakes finds files gone that its successor expired; that is no fault of the
            // table's.
            let warn = move |error: Error| {
                if plans.committer_role().node.is_some() {
                    tracing::warn!("upkeep of table {name} will be tried again: {error}. {}", error.fix)
                } else {
                    tracing::info!("upkeep of table {name} is left to the next committer: {error}")
                }
            };
            jobs.push(
                panic_as_error(table_committer.run_upkeep())
                    .map(move |outcome| outcome.unwrap_or_else(warn))
                    .boxed(),
            );
        }
        stream::iter(jobs)
            .buffer_unordered(UPKEEPS_AT_ONCE)
            .boxed()
            .collect::<()>()
            .await;
    }
}

async fn run_commits<T: Send>(commits: Vec<BoxFuture<'_, T>>) -> Vec<T> {
    let outcomes = stream::iter(commits).buffer_unordered(COMMITS_AT_ONCE);
    outcomes.boxed().collect().await
}

/// Files of keys, files of partial rows and lists of work never join a table, so they can go once their work is committed.
fn spent_files(queue: &PlanQueue, waiting: &BTreeSet<Target<'_>>) -> Vec<String> {
    let done = queue.work.iter().filter(|work| !waiting.contains(&work.target()));
    let planned = done
        .flat_map(|work| &work.table.files)
        .filter(|file| !file.joins_table());
    let lists = queue.lists.iter().filter(|list| !waiting.contains(&list.target()));
    planned
        .map(|file| file.location.clone())
        .chain(lists.map(|list| list.location.clone()))
        .collect()
}

#[cfg(test)]
mod tests {
    use iceberg::spec::Schema;
    use tailrace_connector::{CheckpointAdvance, FencingToken};
    use uuid::Uuid;

    use super::*;
    use crate::catalog::NewTable;
    use crate::plan::{Clear, TablePlan};
    use crate::write::{ShardState, TableId};

    #[tokio::test]
    async fn work_for_a_replaced_table_waits_until_no_checkpoint_counts_on_that_table() {
        let (shared, _directory) = crate::testing::shared("10s");
        let (name, replaced, token) = (TableName::new("d", "t"), Uuid::new_v4(), FencingToken::new("s1", 1));
        let (schema, spec, properties) = (Schema::builder().build().unwrap(), Default::default(), [].into());
        shared
            .warehouse
            .catalog
            .create(
                &name,
                NewTable {
                    schema,
                    spec,
                    properties,
                },
            )
            .await
            .unwrap();
        let count_on = async |uuid, plan| {
            let (mut state, _) = ShardState::resume(&shared.warehouse.config, None).unwrap();
            state.target_ids.set(&name, &name, TableId::of(uuid));
            let to = state.add_to(r#"{"version":1}"#);
            shared.tasks.enter(&token, Some(to.clone()), None, Default::default());
            shared
                .plans
                .submit(
                    vec![CheckpointAdvance {
                        token: token.clone(),
                        from: None,
                        to,
                    }],
                    plan,
                )
                .await
                .unwrap();
        };
        let waiting_after_a_commit = async || {
            Committer::new(shared.clone()).commit().await.unwrap();
            PlanQueue::of(&shared.plans.pending(true).await.unwrap())
                .unwrap()
                .work
                .len()
        };
        let (mut plan, clears) = (
            Plan::default(),
            vec![Clear {
                shard: "s1".into(),
                source: "d.t".into(),
                before: 1,
            }],
        );
        plan.tables.push(TablePlan {
            clears,
            ..TablePlan::new(name.clone(), replaced)
        });

        count_on(replaced, Some(plan.into_json())).await;
        assert_eq!(waiting_after_a_commit().await, 1);
        count_on(Uuid::new_v4(), None).await;
        assert_eq!(waiting_after_a_commit().await, 0);
    }
}
