//! This module keeps a job running for each table whose state asks for one, and serves the jobs' requests.

use std::sync::Arc;

use tailrace_change::{Batch, ControlEvent, Result, ScanEnd, SourceInfo, State, TableName, TableSchema, TableState};
use tailrace_connector::{Ack, Scans, StartMode};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::Stage;
use super::batches::insert_truncate;
use crate::job::{Job, Request, ScanConsumer};
use crate::policy::{Outcome, RepairCase};
use crate::shared_read::PartView;

pub struct JobHandle {
    id: u64,
    /// This was the state's last trigger when the job began. Another trigger makes it begin again.
    trigger: u64,
    /// The job has found the table diverged for now, and will only try again later.
    pub has_concluded: bool,
    /// The job knows the table in this form, and its touched keys are recorded in this view.
    pub tracking: Option<(Arc<TableSchema>, PartView)>,
    /// The keys are not all recorded for this reason. It is kept until the job has heard of it.
    interruption: Option<ScanEnd>,
    pub scan: Option<AwaitedScan>,
    _task: AbortOnDropHandle<()>,
}

pub struct AwaitedScan {
    pub guard: ScanGuard,
    pub rows: ScanConsumer,
    ended: oneshot::Sender<(ScanEnd, ScanConsumer)>,
}

/// The source gives up the scan when this is dropped.
pub struct ScanGuard {
    pub id: u64,
    scans: Arc<Scans>,
}

impl Drop for ScanGuard {
    fn drop(&mut self) {
        self.scans.withdraw(self.id);
    }
}

impl JobHandle {
    pub fn awaits(&self, scan: u64) -> bool {
        self.scan.as_ref().is_some_and(|awaited| awaited.guard.id == scan)
    }

    /// The job's comparison proves nothing any more, so it must send nothing further.
    pub fn interrupt(&mut self, end: ScanEnd) {
        self.tracking = None;
        self.interruption = Some(end.clone());
        self.end_scan(end);
    }

    fn end_scan(&mut self, end: ScanEnd) {
        if let Some(AwaitedScan { rows, ended, .. }) = self.scan.take() {
            let _ = ended.send((end, rows));
        }
    }
}

impl Stage {
    fn case(&self, state: &TableState) -> RepairCase {
        RepairCase {
            table: state.name.clone(),
            causes: state.causes.clone(),
            mode: self.setup.mode,
            requirements: self.setup.task.requirements.clone(),
            started_without_copy: self.setup.source.start_mode() != StartMode::Copy,
        }
    }

    pub(super) fn reconcile(&mut self) {
        let states = &self.checkpointer.tables;
        if self.reconciled == Some(states.revision()) {
            return;
        }
        let is_first = self.reconciled.is_none();
        self.jobs.retain(|table, job| {
            states
                .get(table)
                .is_some_and(|it| it.trigger == job.trigger && !it.is_parked && it.state != State::Dropped)
        });
        // After an edit from "manual" to "auto", the tables that awaited the operator are repaired.
        let needs_job = |state: &&TableState| match state.state {
            State::Repairing => true,
            State::Diverged => is_first && (state.is_retried || state.obstacle.is_none()),
            State::Copying | State::Dropped => false,
        };
        let due = states
            .iter()
            .filter(needs_job)
            .filter(|state| !self.jobs.contains_key(&state.name));
        for state in due.cloned().collect::<Vec<_>>() {
            let case = self.case(&state);
            if case.is_worth_reading() {
                self.start_job(case, state);
            } else {
                self.apply_outcome(&state.name, Outcome::AwaitsOperator);
            }
        }
        self.reconciled = Some(self.checkpointer.tables.revision());
    }

    fn start_job(&mut self, case: RepairCase, state: TableState) {
        self.jobs_started += 1;
        let id = self.jobs_started;
        let job = Job {
            id,
            case,
            columns: state.columns,
            setup: self.setup.clone(),
            requests: self.requester.clone(),
        };
        let running = JobHandle {
            id,
            trigger: state.trigger,
            has_concluded: false,
            tracking: None,
            interruption: None,
            scan: None,
            _task: AbortOnDropHandle::new(tokio::spawn(job.run().in_current_span())),
        };
        self.jobs.insert(state.name, running);
    }

    fn apply_outcome(&mut self, table: &TableName, outcome: Outcome) {
        let states = &mut self.checkpointer.tables;
        let (obstacle, is_retried) = match outcome {
            Outcome::Dropped => return crate::triggers::dropped(&mut self.checkpointer, table),
            // The writer has left something out meanwhile.
            Outcome::Equal
                if states
                    .get(table)
                    .is_some_and(|it| it.obstacle.is_some() && !it.is_retried) =>
            {
                return;
            }
            Outcome::Equal => return self.end_repair(table),
            Outcome::AwaitsOperator => (None, false),
            Outcome::HeldBack(obstacle) => (Some(obstacle), false),
            Outcome::HeldBackForNow(obstacle) => (Some(obstacle), true),
        };
        let state = states.enter(table, State::Diverged);
        state.obstacle = obstacle;
        state.is_retried = is_retried;
    }

    pub(super) fn end_scan(&mut self, scan: u64, end: ScanEnd) {
        if let Some(job) = self.jobs.values_mut().find(|job| job.awaits(scan)) {
            job.end_scan(end);
        }
    }

    /// A request that is dropped unanswered tells its job to begin again.
    pub(super) async fn serve(&mut self, id: u64, request: Request) -> Result<()> {
        let Some((name, job)) = self.jobs.iter_mut().find(|(_, job)| job.id == id) else {
            return Ok(());
        };
        let name = name.clone();
        match request {
            Request::Track { table, part, durable } => {
                job.tracking = Some((table, part));
                self.write_own(Batch::default(), 0, None, |ack| ack.notify_when_durable(durable))
                    .await?;
            }
            Request::StopTracking => {
                job.tracking = None;
                job.interruption = None;
            }
            Request::Scan { extent, rows, ended } => {
                let guard = ScanGuard {
                    id: self.scans.ask(name, extent),
                    scans: self.scans.clone(),
                };
                job.scan = Some(AwaitedScan { guard, rows, ended });
                if let Some(end) = job.interruption.clone() {
                    job.end_scan(end);
                }
            }
            Request::Check(intact) => {
                if job.tracking.is_some() {
                    let _ = intact.send(());
                }
            }
            Request::Delete { rows, memory, sent } => {
                let Some((table, PartView { number, touched, .. })) = &job.tracking else {
                    return Ok(());
                };
                let mut untouched = Vec::with_capacity(rows.len());
                for (hash, row) in rows {
                    if !touched.excuses(*number, hash)? {
                        untouched.push(row);
                    }
                }
                let count = untouched.len();
                let mut batch = Batch::of_event(ControlEvent::Stale {
                    table: table.clone(),
                    rows: untouched,
                });
                // A reader of a stream drops a delete whose rank is below its row's.
                let reached = self.position.as_deref().map_or(0, |it| self.setup.source.rank(it));
                batch.add_origin(SourceInfo {
                    rank: self.rank.max(reached),
                    ..SourceInfo::default()
                });
                self.write_own(batch, count, Some(memory), |_| {}).await?;
                let _ = sent.send(count as u64);
            }
            Request::Truncate => {
                let mut batch = Batch::default();
                insert_truncate(&mut batch, 0, name, self.rank);
                self.write_own(batch, 1, None, |_| {}).await?;
            }
            Request::Conclude(outcome) => {
                job.has_concluded = true;
                if !matches!(outcome, Outcome::HeldBackForNow(_)) {
                    self.jobs.remove(&name);
                }
                if outcome != Outcome::Dropped {
                    self.writer.record_repaired(&name).await?;
                }
                self.apply_outcome(&name, outcome);
                self.write_own(Batch::default(), 0, None, Ack::expedite).await?;
            }
        }
        Ok(())
    }
}
