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
use crate::error::{Refusal, absent, replaced};
use crate::routing::Way;
use crate::schema::Layout;
use crate::watch::Sighting;

/// A truncate that only a repair could make up for waits this long for its table to show again.
const WAIT_FOR_ABSENT: Duration = Duration::from_secs(30);

/// One attempt of a task knows this much beyond its checkpoint.
pub struct Targets {
    news: watch::Receiver<()>,
    is_reviewed: bool,
    /// These are the statuses of the source tables whose targets the catalog does not show.
    absent: Vec<ParkedTable>,
    /// These source tables lack rows in these targets, and their states do not say so yet.
    lacking: Vec<(TableName, TableName)>,
    /// The operator had given these `accept`s as of the last batch.
    accepted: Option<BTreeMap<String, String>>,
}

impl Targets {
    pub fn new(news: watch::Receiver<()>) -> Self {
        Self { news, is_reviewed: false, absent: Vec::new(), lacking: Vec::new(), accepted: None }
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
        for (_, note) in &batch.events {
            match note {
                ControlEvent::Resuming(table) if is_accept => self.give_up(table).await,
                ControlEvent::SchemaChange(SchemaChange::Dropped(gone)) => {
                    self.state.target_ids.keep_sources(&|source| !gone.covers(source))
                }
                _ => {}
            }
        }
        self.station.fence.require_standing()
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
            checkpointer.tables.diverge(&source, Error::new(ErrorKind::Corrupt, cause, fix));
        }
        if !self.watched.absent.is_empty() {
            self.find_absent();
        }
        self.report_parked();
    }

    /// Resolves when the task must end, since only a batch can change a table's state.
    pub(super) async fn watch_targets(&mut self) -> Error {
        while self.watched.is_reviewed && self.watched.news.changed().await.is_ok() {
            if let Err(error) = self.station.fence.require_standing() {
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
    pub(super) async fn note_target(&mut self, source: &TableSchema, layout: &Layout) -> Result<(), Refusal> {
        let target = &layout.name;
let id = TableId::of(layout.uuid);
        let known = self.state.target_ids.get(&source.name, target);
        if known == Some(id) {
            return Ok(());
        }
        let mut seen = self.station.watch.last(target).seen;
        if seen.as_ref().is_none_or(|seen| seen.uuid != layout.uuid) {
            seen = self.station.look_at(target).await?.seen;
        }
        let Some(seen) = seen.filter(|seen| seen.uuid == layout.uuid) else {
            self.station.bindings.forget(target);
            return Err(replaced(target).into());
        };
        match known {
            Some(TableId::ANY) => {}
            Some(_) => self.note_replaced(&source.name, target),
            None => {
                // An earlier pipeline has left rows of this shard there, and nothing is known of the time since.
                let has_earlier_rows =
                    !self.state.target_ids.is_relayed && seen.has_rows_of(&self.claim.shard, &source.name);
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
    pub(super) async fn put_off_clearing(&mut self, source: &TableName, target: &TableName) -> Result<()> {
        let ids = &self.state.target_ids;
        let id = ids.get(source, target);
let is_relayed = ids.is_relayed;
        if id.is_none() && ids.is_complete {
            return Ok(());
        }
        if id != Some(TableId::ANY) && (is_relayed || self.station.lake.config.mode == Mode::Append) {
            let since = self.station.look_at(target).await?.absent_since;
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

    /// Records the tables that hold rows which the checkpoint does not list. Returns the source tables whose rows are an
    /// earlier pipeline's. Those of a checkpoint of release 0.2.0 are its own.
    pub(super) async fn adopt_targets(&mut self, sources: Vec<TableName>) -> Vec<TableName> {
        let station = self.station.clone();
let is_first_start = self.state.target_ids.is_complete;
        let mut pairs = Vec::new();
        for source in sources {
            let targets = self.targets(&source, &station.lake.router.ways(&source));
            let unlisted = targets.into_iter().filter(|target| self.state.target_ids.get(&source, target).is_none());
            pairs.extend(unlisted.map(|target| (source.clone(), target)));
        }
        station.look_at_all(pairs.iter().map(|(_, target)| target.clone()).collect(), station.watch_period()).await;
        let mut inherited = Vec::new();
let mut is_whole = true;
        for (source, target) in pairs {
            let Sighting { seen, absent_since } = station.watch.last(&target);
            // A table that did not load is looked for again at the next start.
            is_whole &= seen.is_some() || (absent_since.is_some() && is_first_start);
            let Some(seen) = seen.filter(|seen| !is_first_start || seen.has_rows_of(&self.claim.shard, &source)) else {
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

    /// Records the tables that a repair has compared, and whose ids no write has brought.
    pub(super) async fn list_targets(&mut self, source: &TableName) {
        let station = self.station.clone();
        let mut targets = Vec::from_iter(self.targets(source, &station.lake.router.ways(source)));
        targets.retain(|target| self.state.target_ids.get(source, target).is_none_or(|id| id == TableId::ANY));
        if targets.is_empty() {
            return;
        }
        station.look_at_all(targets.iter().cloned().collect(), Duration::ZERO).await;
        for target in targets {
            let sighting = station.watch.last(&target);
            match sighting.present() {
                Some(uuid) => self.state.target_ids.set(source, &target, TableId::of(uuid)),
                // A table that did not load is looked for again at the next start.
                None if sighting.seen.is_none() => self.state.target_ids.is_adopted = false,
                None => {}
            }
        }
    }

    /// Finds out what has happened to the tables while the task was not running.
    async fn review(&mut self) {
        self.follow_routes();
        let station = self.station.clone();
        station.look_at_all(self.written().into_iter().map(|it| it.target).collect(), station.watch_period()).await;
        // The checkpoint may be newer than what this node has seen.
        station.look_at_all(self.replaced().into_iter().map(|(it, _)| it.target).collect(), Duration::ZERO).await;
        for (Written { source, target, .. }, successor) in self.replaced() {
            self.note_replaced(&source, &target);
            self.state.target_ids.set(&source, &target, TableId::of(successor));
        }
        self.find_absent();
    }

    /// An edit of the routes may send a table somewhere that lacks its earlier rows.
    fn follow_routes(&mut self) {
        for source in self.state.target_ids.sources() {
            let ways = self.station.lake.router.ways(&source);
            let targets = Vec::from_iter(self.targets(&source, &ways));
            let ids = &mut self.state.target_ids;
            for way in &ways {
                if let Way::Always(target) = way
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
            for target in self.targets(&source, &self.station.lake.router.ways(&source)) {
                let id = self.state.target_ids.get(&source, &target).filter(|id| *id != TableId::ANY);
                if let Some(id) = id {
written.push(Written { source: source.clone(), target, id });
}
            }
        }
        written
    }

    /// Returns the replaced tables, each with the id of the table that has taken its name.
    fn replaced(&mut self) -> Vec<(Written, Uuid)> {
        let written = self.written();
        let with_successor = |it: Written| {
            let present = self.station.watch.last(&it.target).present()?;
            (TableId::of(present) != it.id).then_some((it, present))
        };
        written.into_iter().filter_map(with_successor).collect()
    }

    fn note_replaced(&mut self, source: &TableName, target: &TableName) {
        self.station.bindings.forget(target);
        self.watched.lacking.push((source.clone(), target.clone()));
        if self.station.lake.config.mode == Mode::Append {
            self.progress.warn_of_event(Error::new(
                ErrorKind::Blocked,
                format!("the log {target} was dropped or replaced, and the new one lacks its history"),
                "If the old table can be restored, its rows can be inserted into the new one.",
            ));
        }
    }

    fn find_absent(&mut self) {
        let mut written = self.written();
        written.retain(|it| self.station.watch.last(&it.target).absent_since.is_some());
        written.dedup_by(|a, b| a.source == b.source);
        self.watched.absent =
            written.into_iter().map(|it| ParkedTable::retried(it.source, absent(&it.target))).collect();
    }

    fn report_parked(&self) {
        let mut parked = self.state.parked();
        let others = self.watched.absent.iter().filter(|absent| parked.iter().all(|it| it.table != absent.table));
        parked.append(&mut others.cloned().collect());
        self.station.tasks.park(&self.claim.shard, parked);
    }

    /// The operator agrees that whichever of the table's targets the catalog does not show is gone.
    async fn give_up(&mut self, table: &TableName) {
        let mut targets = Vec::from_iter(self.targets(table, &self.station.lake.router.ways(table)));
        // The committer may have reported an absence that this task has yet to see.
        let station = self.station.clone();
        station.look_at_all(targets.iter().cloned().collect(), Duration::ZERO).await;
        // The committer shows a table whose commits wait under the target's name.
        for target in targets.iter().chain([table]) {
self.station.watch.give_up(target.clone());
}
        targets.retain(|target| self.station.watch.last(target).absent_since.is_none());
        self.state.target_ids.keep_targets(table, &targets);
    }
}
