//! This module says how a task is doing. A `running` task makes progress or is caught up, and any other state comes
//! with a reason.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, rfc3339};
use tailrace_connector::TaskStats;
use tailrace_coordinator::{CopyProgress, TaskReport, TaskState};
use tailrace_proto::{Bottleneck, Moment};

use super::Task;
use super::notices::Summary;
use super::rate::RateMeter;
use crate::load::{TaskLoad, TaskMeter};

const SINK_STALL: Duration = Duration::from_secs(5);
const SOURCE_STALL: Duration = Duration::from_secs(30);
const DIVERGENCES_LOGGED: usize = 20;

#[derive(Default)]
pub struct Health(Mutex<Attempts>);

#[derive(Default)]
struct Attempts {
    /// This went wrong first in the current attempt.
    first_error: Option<Error>,
    last_failure: Option<LastFailure>,
    restarts: u64,
}

/// The last attempt ended with this error, which stands until the sink completes another `Ack`.
#[derive(Clone)]
struct LastFailure {
    error: Error,
    completed_acks: u64,
    since: Instant,
}

impl Health {
    pub fn record_error(&self, error: Error) {
        self.0.lock().first_error.get_or_insert(error);
    }

    /// This method forgets what went wrong in this attempt, if it is as `is_answered` wants.
    pub fn dismiss_if(&self, is_answered: impl FnOnce(&Error) -> bool) -> Option<Error> {
        self.0.lock().first_error.take_if(|error| is_answered(error))
    }

    /// This method ends an attempt. Returns why it ended, and whether that differs from the last time.
    pub fn conclude(&self, completed_acks: u64) -> (Error, bool) {
        let mut attempts = self.0.lock();
        let unexplained = || Error::new(ErrorKind::Interrupted, "an actor ended", "The task restarts by itself.");
        let error = attempts.first_error.take().unwrap_or_else(unexplained);
        let earlier = attempts
            .last_failure
            .take()
            .filter(|earlier| earlier.completed_acks == completed_acks);
        let is_news = earlier
            .as_ref()
            .is_none_or(|earlier| !reads_alike(&earlier.error, &error));
        let since = earlier.map_or(Instant::now(), |earlier| earlier.since);
        attempts.restarts += u64::from(!error.is_fatal());
        attempts.last_failure = Some(LastFailure {
            error: error.clone(),
            completed_acks,
            since,
        });
        (error, is_news)
    }

    /// This method returns the failure that still stands, and how often the task has restarted.
    fn current(&self, completed_acks: u64) -> (Option<LastFailure>, u64) {
        let attempts = self.0.lock();
        let stands = |last_failure: &&LastFailure| {
            last_failure.completed_acks == completed_acks || last_failure.error.is_fatal()
        };
        (
            attempts.last_failure.as_ref().filter(stands).cloned(),
            attempts.restarts,
        )
    }
}

/// This decides only whether a line is logged again. Times and counts in a cause do not make it another.
fn reads_alike(earlier: &Error, later: &Error) -> bool {
    let letters = |error: &Error| error.cause.replace(|letter: char| !letter.is_alphabetic(), "");
    letters(earlier) == letters(later)
}

#[derive(Clone)]
pub struct TaskStatus {
    pub report: TaskReport,
    pub stats: TaskStats,
    pub summary: Arc<Summary>,
    /// The task has failed, retries or stalls with this error.
    pub error: Option<Error>,
    /// The task has made no progress for this long since something went wrong.
    pub stuck_for: Duration,
    /// The task holds this much of the node's memory pool.
    pub buffered_bytes: usize,
    pub load: TaskLoad,
}

/// This type turns a task's counts into reports with rates.
pub(super) struct Reporter {
    task: Arc<Task>,
    rate: RateMeter,
    /// The log last named this host as the one being read. A retry forgets it.
    announced: Option<String>,
    /// The copy was first seen at this time, with this many rows done.
    copy_start: Option<(Instant, u64)>,
    summary: Arc<Summary>,
    meter: TaskMeter,
}

impl Reporter {
    pub fn new(task: Arc<Task>) -> Self {
        let summary = Arc::new(Summary::new(&TaskStats::default(), &task.key));
        Self {
            task,
            rate: RateMeter::new(Instant::now()),
            announced: None,
            copy_start: None,
            meter: TaskMeter::new(),
            summary,
        }
    }

    pub fn status(&mut self) -> TaskStatus {
        let stats = self.task.context.progress.read();
        let (last_failure, restarts) = self.task.health.current(stats.completed_acks);
        let stuck_for = match &last_failure {
            Some(last_failure) => last_failure.since.elapsed(),
            None if stats.stalled_by.is_some() => stats.sink_silence,
            None => Duration::ZERO,
        };
        let (state, error) = state_of(&stats, last_failure.map(|last_failure| last_failure.error));
        self.summarize(&stats);
        self.announce_host(state, &stats);
        let accepted = stats.rows_out + stats.pending_rows;
        let rows_per_second = self.rate.measure(Instant::now(), accepted, state == TaskState::Running);
        let (problem, fix) = self.problem(state, error.as_ref()).unzip();
        let bottleneck = stats.bottleneck.clone();
        let report = TaskReport {
            state,
            problem,
            fix,
            error_kind: error.as_ref().map(|error| error.kind.name()),
            host: stats.host.clone(),
            lag_seconds: stats.lag.map(|lag| lag.as_millis() as f64 / 1000.0),
            rows: stats.rows_out,
            rows_per_second,
            // The node fills this in, since it knows what its tasks do together.
            cores: 0.0,
            restarts,
            position: stats.position.as_deref().map(str::to_owned),
            copy: self.copy(&stats),
            bottleneck: bottleneck.map(|it| Bottleneck {
                kind: it.kind.into(),
                cause: it.cause,
                fix: it.fix,
            }),
            moment: stats.moment.map(|it| Moment {
                source_time: it.micros.map(rfc3339),
                is_consistent: it.is_consistent,
            }),
            blockers: super::blockers::list(error.as_ref(), &stats),
            notices: stats.has_resumed.then(|| self.summary.notices.clone()),
        };
        let buffered_bytes = self.task.context.memory.held();
        TaskStatus {
            load: self.meter.read(&self.task.cpu, stats.bytes_in),
            report,
            stats,
            summary: self.summary.clone(),
            error,
            stuck_for,
            buffered_bytes,
        }
    }

    /// This method returns the cause and the fix that the report shows.
    fn problem(&self, state: TaskState, error: Option<&Error>) -> Option<(String, String)> {
        match error {
            Some(error) => Some((error.cause.clone(), self.task.fill_in(&error.fix))),
            None if state == TaskState::Running => self.summary.headline().map(|it| (it.cause, it.fix)),
            None => None,
        }
    }

    fn announce_host(&mut self, state: TaskState, stats: &TaskStats) {
        if state == TaskState::Retrying {
            self.announced = None;
        }
        if state == TaskState::Running
            && self.announced != stats.host
            && let Some(host) = &stats.host
        {
            self.task.span().in_scope(|| tracing::info!("reading {host}"));
            self.announced = Some(host.clone());
        }
    }

    /// This method brings the summary up to date, and logs the tables that have diverged.
    fn summarize(&mut self, stats: &TaskStats) {
        if self.summary.is_current(stats) {
            return;
        }
        let summary = Summary::new(stats, &self.task.key);
        let news = summary.news_since(&self.summary);
        let _named = self.task.span().entered();
        for divergence in news.iter().take(DIVERGENCES_LOGGED) {
            tracing::warn!("{divergence}. Fix: {}", divergence.fix);
        }
        if news.len() > DIVERGENCES_LOGGED {
            tracing::warn!(
                "{} more tables are diverged; `tailrace tasks` lists them",
                news.len() - DIVERGENCES_LOGGED
            );
        }
        self.summary = Arc::new(summary);
    }

    fn copy(&mut self, stats: &TaskStats) -> Option<CopyProgress> {
        let Some(copy) = stats.copy else {
            self.copy_start = None;
            return None;
        };
        let (since, rows_then) = *self.copy_start.get_or_insert((Instant::now(), copy.rows_done));
        let rate = copy.rows_done.saturating_sub(rows_then) as f64 / since.elapsed().as_secs_f64();
        let rows_left = copy.rows_estimated.saturating_sub(copy.rows_done);
        Some(CopyProgress {
            tables_done: copy.tables_done,
            tables: copy.tables,
            rows_done: copy.rows_done,
            rows_estimated: copy.rows_estimated,
            seconds_left: (rate > 0.0).then(|| (rows_left as f64 / rate) as u64),
        })
    }
}

fn state_of(stats: &TaskStats, last_failure: Option<Error>) -> (TaskState, Option<Error>) {
    let stalled = |who: &str, silence: Duration, fix: &str| {
        let cause = format!("the {who} has been silent for over {silence:?}");
        (TaskState::Stalled, Some(Error::new(ErrorKind::Unavailable, cause, fix)))
    };
    match last_failure {
        Some(error) if error.is_fatal() => (TaskState::Failed, Some(error)),
        Some(error) => (TaskState::Retrying, Some(error)),
        None if stats.stalled_by.is_some() => (TaskState::Stalled, stats.stalled_by.clone()),
        None if stats.sink_silence > SINK_STALL => stalled("sink", SINK_STALL, "Check the sink; reading waits for it."),
        None if stats.host.is_none() => (TaskState::Starting, None),
        None if stats.cut_off.is_some() => (TaskState::Stalled, stats.cut_off.clone()),
        None if stats.source_silence > SOURCE_STALL => {
            stalled("source", SOURCE_STALL, "Look for a slow or blocked query on it.")
        }
        None => (TaskState::Running, None),
    }
}
