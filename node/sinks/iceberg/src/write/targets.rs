//! Notices when an Iceberg table no longer holds what a task has delivered to it.
//!
//! A catalog that does not show a table proves nothing: it may hide the table, or answer falsely for a while. So such a
//! table is only shown as diverged. It is gone once a table with another id has its name, and is then repaired.

use std::collections::BTreeMap;
use std::time::Duration;

use tailrace_change::{Batch, Cause, ControlEvent, Error, ErrorKind, Result, SchemaChange, TableName, TableSchema};
use tailrace_connector::{Checkpointer, ParkedTable};
use tokio::sync::watch;
use uuid::Uuid;

use super::TaskWriter;
use super::target_ids::TableId;
use crate::config::Mode;
use crate::error::{TableError, absent, replaced};
use crate::routing::TableRoute;
use crate::schema::Layout;
use crate::table_watcher::Observation;

/// A truncate that only a repair could make up for waits this long for its table to show again.
const WAIT_FOR_ABSENT: Duration = Duration::from_secs(30);

/// One attempt of a task knows this much beyond its checkpoint.
pub struct TargetWatch {
    changed: watch::Receiver<()>,
    is_reviewed: bool,
    /// These are the statuses of the source tables whose targets the catalog does not show.
    absent: Vec<ParkedTable>,
    /// These source tables lack rows in these targets, and their states do not say so yet.
    lacking: Vec<(TableName, TableName)>,
    /// The operator had given these `accept`s as of the last batch.
    accepted: Option<BTreeMap<String, String>>,
}

impl TargetWatch {
    pub fn new(changed: watch::Receiver<()>) -> Self {
        Self {
            changed,
            is_reviewed: false,
            absent: Vec::new(),
            lacking: Vec::new(),
            accepted: None,
        }
    }
}

struct Written {
    source: TableName,
    target: TableName,
    id: TableId,
}

impl TaskWriter {
    /// The writer calls this before each batch.
    pub(super) async fn check_targets(&mut self, batch: &Batch, checkpointer: &Checkpointer) -> Result<()> {
        self.state.target_ids.is_relayed |= batch.origins.iter().any(|origin| origin.upstream.is_some());
        if !self.watched.is_reviewed {
            self.review().await;
            self.watched.is_reviewed = true;
        }
        let accepted = &checkpointer.memory().accepted;
        let is_accept = self.watched.accepted.as_ref().is_some_and(|known| known != accepted);
        if is_accept || self.watched.accepted.is_none() {
            self.watched.accepted = Some(accepted.clone());
        }
        for (_, event) in &batch.events {
            match event {
                ControlEvent::Resuming(table) if is_accept => self.give_up(table).await,
                ControlEvent::SchemaChange(SchemaChange::Dropped(gone)) => {
                    self.state.target_ids.keep_sources(&|source| !gone.covers(source))
                }
                _ => {}
            }
        }
        self.shared.fence.require_ownership()
    }

    /// The writer calls this after each batch, before its checkpoint is sealed.
    pub(super) fn record_losses(&mut self, checkpointer: &mut Checkpointer) {
        for (source, target) in self.watched.lacking.drain(..) {
            if !self.state.target_ids.is_relayed {
                checkpointer.tables.repair(&source, Cause::Gap);
                continue;
            }
            let cause = format!("Iceberg table {target} lacks rows that were delivered earlier");
            let fix = format!("Have its producer send the table again, and run `tailrace accept PIPELINE {source}`.");
            checkpointer
                .tables
                .diverge(&source, Error::new(ErrorKind::Corrupt, cause, fix));
        }
        if !self.watched.absent.is_empty() {
            self.find_absent();
        }
        self.report_parked();
    }

    /// This method resolves when the task must end, since only a batch can change a table's state.
    pub(super) async fn watch_targets(&mut self) -> Error {
        while self.watched.is_reviewed && self.watched.changed.changed().await.is_ok() {
            if let Err(error) = self.shared.fence.require_ownership() {
                return error;
            }
            if let Some((Written { target, .. }, _)) = self.replaced().first() {
                return replaced(target);
            }
            self.find_absent();
            self.report_parked();
        }
        std::future::pending().await
    }

    /// The source's rows are about to be written with this layout.
    pub(super) async fn record_target(&mut self, source: &TableSchema, layout: &Layout) -> Result<(), TableError> {
        let target = &layout.name;
        let id = TableId::of(layout.uuid);
        let known = self.state.target_ids.get(&source.name, target);
        if known == Some(id) {
            return Ok(());
        }
        let mut seen = self.shared.watch.last(target).seen;
        if seen.as_ref().is_none_or(|seen| seen.uuid != layout.uuid) {
            seen = self.shared.observe_table(target).await?.seen;
        }
        let Some(seen) = seen.filter(|seen| seen.uuid == layout.uuid) else {
            self.shared.layout_cache.forget(target);
            return Err(replaced(target).into());
        };
        match known {
            Some(TableId::ANY) => {}
            Some(_) => self.record_replaced(&source.name, target),
            None => {
                // An earlier pipeline has left rows of this shard there, and nothing is known of the time since.
                let has_earlier_rows =
                    !self.state.target_ids.is_relayed && seen.has_rows_of(&self.token.shard, &source.name);
                let is_recopied = self.state.table(&source.name).copying_since.is_some();
                if has_earlier_rows && self.state.target_ids.is_complete && !is_recopied {
                    self.watched.lacking.push((source.name.clone(), target.clone()));
                }
            }
        }
        self.state.target_ids.set(&source.name, target, id);
        Ok(())
    }

    /// The source's older rows are to go from a target that the catalog does not show, and that may still have them.
    pub(super) async fn defer_clear(&mut self, source: &TableName, target: &TableName) -> Result<()> {
        let ids = &self.state.target_ids;
        let id = ids.get(source, target);
        let is_relayed = ids.is_relayed;
        if id.is_none() && ids.is_complete {
            return Ok(());
        }
        if id != Some(TableId::ANY) && (is_relayed || self.shared.warehouse.config.mode == Mode::Append) {
            let since = self.shared.observe_table(target).await?.absent_since;
            if since.is_none_or(|since| since.elapsed() < WAIT_FOR_ABSENT) {
                return Err(absent(target));
            }
        }
        if !is_relayed {
            self.repairs.push((source.clone(), Cause::Truncated));
        } else if id.is_some() {
            self.watched.lacking.push((source.clone(), target.clone()));
        }
        Ok(())
    }

    /// This method records the tables that hold rows which the checkpoint does not list. Returns the source tables
    /// whose rows are an earlier pipeline's. Those of a checkpoint of release 0.2.0 are its own.
    pub(super) async fn adopt_targets(&mut self, sources: Vec<TableName>) -> Vec<TableName> {
        let shared = self.shared.clone();
        let is_first_start = self.state.target_ids.is_complete;
        let mut pairs = Vec::new();
        for source in sources {
            let targets = self.targets(&source, &shared.warehouse.router.routes(&source));
            let unlisted = targets
                .into_iter()
                .filter(|target| self.state.target_ids.get(&source, target).is_none());
            pairs.extend(unlisted.map(|target| (source.clone(), target)));
        }
        shared
            .observe_tables(
                pairs.iter().map(|(_, target)| target.clone()).collect(),
                shared.watch_period(),
            )
            .await;
        let mut inherited = Vec::new();
        let mut is_whole = true;
        for (source, target) in pairs {
            let Observation { seen, absent_since } = shared.watch.last(&target);
            // A table that did not load is looked for again at the next start.
            is_whole &= seen.is_some() || (absent_since.is_some() && is_first_start);
            let Some(seen) = seen.filter(|seen| !is_first_start || seen.has_rows_of(&self.token.shard, &source)) else {
                continue;
            };
            self.state.target_ids.set(&source, &target, TableId::of(seen.uuid));
            if is_first_start {
                inherited.push(source);
            }
        }
        self.state.target_ids.is_adopted = is_whole;
        inherited
    }

    /// This method records the tables that a repair has compared, and whose ids no write has brought.
    pub(super) async fn list_targets(&mut self, source: &TableName) {
        let shared = self.shared.clone();
        let mut targets = Vec::from_iter(self.targets(source, &shared.warehouse.router.routes(source)));
        targets.retain(|target| {
            self.state
                .target_ids
                .get(source, target)
                .is_none_or(|id| id == TableId::ANY)
        });
        if targets.is_empty() {
            return;
        }
        shared
            .observe_tables(targets.iter().cloned().collect(), Duration::ZERO)
            .await;
        for target in targets {
            let observation = shared.watch.last(&target);
            match observation.present() {
                Some(uuid) => self.state.target_ids.set(source, &target, TableId::of(uuid)),
                // A table that did not load is looked for again at the next start.
                None if observation.seen.is_none() => self.state.target_ids.is_adopted = false,
                None => {}
            }
        }
    }

    /// This method finds out what has happened to the tables while the task was not running.
    async fn review(&mut self) {
        self.follow_routes();
        let shared = self.shared.clone();
        shared
            .observe_tables(
                self.written().into_iter().map(|it| it.target).collect(),
                shared.watch_period(),
            )
            .await;
        // The checkpoint may be newer than what this node has seen.
        shared
            .observe_tables(
                self.replaced().into_iter().map(|(it, _)| it.target).collect(),
                Duration::ZERO,
            )
            .await;
        for (Written { source, target, .. }, successor) in self.replaced() {
            self.record_replaced(&source, &target);
            self.state.target_ids.set(&source, &target, TableId::of(successor));
        }
        self.find_absent();
    }

    /// An edit of the routes may send a table somewhere that lacks its earlier rows.
    fn follow_routes(&mut self) {
        for source in self.state.target_ids.sources() {
            let routes = self.shared.warehouse.router.routes(&source);
            let targets = Vec::from_iter(self.targets(&source, &routes));
            let ids = &mut self.state.target_ids;
            for table_route in &routes {
                if let TableRoute::Always(target) = table_route
                    && ids.get(&source, target).is_none()
                {
                    self.watched.lacking.push((source.clone(), target.clone()));
                }
            }
            ids.keep_targets(&source, &targets);
        }
    }

    fn written(&mut self) -> Vec<Written> {
        let mut written = Vec::new();
        for source in self.state.target_ids.sources() {
            for target in self.targets(&source, &self.shared.warehouse.router.routes(&source)) {
                let id = self
                    .state
                    .target_ids
                    .get(&source, &target)
                    .filter(|id| *id != TableId::ANY);
                if let Some(id) = id {
                    written.push(Written {
                        source: source.clone(),
                        target,
                        id,
                    });
                }
            }
        }
        written
    }

    /// This method returns the replaced tables, each with the id of the table that has taken its name.
    fn replaced(&mut self) -> Vec<(Written, Uuid)> {
        let written = self.written();
        let with_successor = |it: Written| {
            let present = self.shared.watch.last(&it.target).present()?;
            (TableId::of(present) != it.id).then_some((it, present))
        };
        written.into_iter().filter_map(with_successor).collect()
    }

    fn record_replaced(&mut self, source: &TableName, target: &TableName) {
        self.shared.layout_cache.forget(target);
        self.watched.lacking.push((source.clone(), target.clone()));
        if self.shared.warehouse.config.mode == Mode::Append {
            self.progress.warn_of_event(Error::new(
                ErrorKind::Blocked,
                format!("the log {target} was dropped or replaced, and the new one lacks its history"),
                "If the old table can be restored, its rows can be inserted into the new one.",
            ));
        }
    }

    fn find_absent(&mut self) {
        let mut written = self.written();
        written.retain(|it| self.shared.watch.last(&it.target).absent_since.is_some());
        written.dedup_by(|a, b| a.source == b.source);
        self.watched.absent = written
            .into_iter()
            .map(|it| ParkedTable::retried(it.source, absent(&it.target)))
            .collect();
    }

    fn report_parked(&self) {
        let mut parked = self.state.parked();
        let others = self
            .watched
            .absent
            .iter()
            .filter(|absent| parked.iter().all(|it| it.table != absent.table));
        parked.append(&mut others.cloned().collect());
        self.shared.tasks.park(&self.token.shard, parked);
    }

    /// The operator agrees that whichever of the table's targets the catalog does not show is gone.
    async fn give_up(&mut self, table: &TableName) {
        let mut targets = Vec::from_iter(self.targets(table, &self.shared.warehouse.router.routes(table)));
        // The committer may have reported an absence that this task has yet to see.
        let shared = self.shared.clone();
        shared
            .observe_tables(targets.iter().cloned().collect(), Duration::ZERO)
            .await;
        // The committer shows a table whose commits wait under the target's name.
        for target in targets.iter().chain([table]) {
            self.shared.watch.give_up(target.clone());
        }
        targets.retain(|target| self.shared.watch.last(target).absent_since.is_none());
        self.state.target_ids.keep_targets(table, &targets);
    }
}
