//! How a task is doing. `running` means making progress or caught up; anything else says why not.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_change::Error;
use tailrace_connector::TaskStats;
use tailrace_coordinator::{CopyProgress, TaskReport, TaskState};

use super::Task;
use super::notices::Summary;

const SINK_STALL: Duration = Duration::from_secs(5);
const SOURCE_STALL: Duration = Duration::from_secs(30);
const DIVERGENCES_LOGGED: usize = 20;

#[derive(Default)]
pub struct Health(Mutex<Attempts>);

#[derive(Default)]
struct Attempts {
    /// The first thing that went wrong in the current attempt.
    noted: Option<Error>,
    trouble: Option<Trouble>,
    restarts: u64,
}

/// Why the last attempt ended. It stands until the sink signs for something again.
#[derive(Clone)]
struct Trouble {
    error: Error,
    signed: u64,
    since: Instant,
}

impl Health {
    pub fn note(&self, error: Error) {
        self.0.lock().noted.get_or_insert(error);
    }

    /// Forgets what went wrong in this attempt, if it is as `is_answered` wants.
    pub fn dismiss_if(&self, is_answered: impl FnOnce(&Error) -> bool) -> Option<Error> {
        self.0.lock().noted.take_if(|error| is_answered(error))
    }

    /// Ends an attempt. Returns why it ended, and whether that differs from the last time.
    pub fn conclude(&self, signed: u64) -> (Error, bool) {
        let mut attempts = self.0.lock();
        let error = attempts.noted.take().unwrap_or(Error::passing("an actor ended", "The task restarts by itself."));
        let earlier = attempts.trouble.take().filter(|earlier| earlier.signed == signed);
        // Times and counts in a cause do not make it another.
        let wording = |error: &Error| error.cause.replace(|letter: char| !letter.is_alphabetic(), "");
        let is_news = earlier.as_ref().is_none_or(|earlier| wording(&earlier.error) != wording(&error));
        let since = earlier.map_or(Instant::now(), |earlier| earlier.since);
        attempts.restarts += u64::from(!error.is_fatal());
        attempts.trouble = Some(Trouble { error: error.clone(), signed, since });
        (error, is_news)
    }
}

#[derive(Clone)]
pub struct Status {
    pub report: TaskReport,
    pub reading: TaskStats,
    pub summary: Arc<Summary>,
    /// How long it has been retrying with no progress.
    pub stuck_for: Duration,
}

/// Turns a task's counts into reports with rates.
pub struct Reporter {
    task: Arc<Task>,
    last: (Instant, u64),
    rows_per_second: f64,
    /// The host that the log last said it was reading, until something went wrong.
    announced: Option<String>,
    /// When the copy was first seen, and how far it was.
    copy_start: Option<(Instant, u64)>,
    summary: Arc<Summary>,
}

impl Reporter {
    pub fn new(task: Arc<Task>) -> Self {
        let summary = Arc::new(Summary::new(&TaskStats::default(), &task.key));
        Self { task, last: (Instant::now(), 0), rows_per_second: 0.0, announced: None, copy_start: None, summary }
    }

    pub fn status(&mut self) -> Status {
        let reading = self.task.context.progress.read();
        let (trouble, restarts) = {
            let attempts = self.task.health.0.lock();
            (
                attempts.trouble.clone().filter(|trouble| trouble.signed == reading.signed || trouble.error.is_fatal()),
                attempts.restarts,
            )
        };
        let held_up_for = reading.held_up.as_ref().map_or(Duration::ZERO, |_| reading.sink_silence);
        let stuck_for = trouble.as_ref().map_or(held_up_for, |trouble| trouble.since.elapsed());
        let (state, problem) = judge(&reading, trouble.map(|trouble| trouble.error));
        self.summarize(&reading);
        let (problem, fix) = match problem {
            Some(problem) => Some((problem.cause, super::spell_out(&problem.fix, &self.task.key))),
            None if state == TaskState::Running => self.summary.headline().map(|it| (it.cause, it.fix)),
            None => None,
        }
        .unzip();
        self.announced.take_if(|_| state == TaskState::Retrying);
        if let Some(host) =
            reading.host.as_ref().filter(|_| state == TaskState::Running && self.announced != reading.host)
        {
            self.task.span().in_scope(|| tracing::info!("reading {host}"));
            self.announced = Some(host.clone());
        }
        if self.last.0.elapsed() > Duration::from_millis(900) {
            self.rows_per_second = (reading.rows_out - self.last.1) as f64 / self.last.0.elapsed().as_secs_f64();
            self.last = (Instant::now(), reading.rows_out);
        }
        let report = TaskReport {
            state,
            problem,
            fix,
            host: reading.host.clone(),
            lag_seconds: reading.lag.map(|lag| lag.as_millis() as f64 / 1000.0),
            rows: reading.rows_out,
            rows_per_second: self.rows_per_second.round(),
            restarts,
            position: reading.position.as_deref().map(str::to_owned),
            copy: self.copy(&reading),
            bottleneck: (reading.bottleneck.clone()).map(|it| tailrace_proto::Bottleneck {
                kind: it.kind.into(),
                cause: it.cause,
                fix: it.fix,
            }),
            notices: reading.has_resumed.then(|| self.summary.notices.clone()),
        };
        Status { report, reading, summary: self.summary.clone(), stuck_for }
    }

    /// Brings the summary up to date, and logs the tables that have diverged.
    fn summarize(&mut self, reading: &TaskStats) {
        if self.summary.is_current(reading) {
            return;
        }
        let summary = Summary::new(reading, &self.task.key);
        let news = summary.news_since(&self.summary);
        let _named = self.task.span().entered();
        for divergence in news.iter().take(DIVERGENCES_LOGGED) {
            tracing::warn!("{divergence}. Fix: {}", divergence.fix);
        }
        if news.len() > DIVERGENCES_LOGGED {
            tracing::warn!("{} more tables are diverged; `tailrace tasks` lists them", news.len() - DIVERGENCES_LOGGED);
        }
        self.summary = Arc::new(summary);
    }

    fn copy(&mut self, reading: &TaskStats) -> Option<CopyProgress> {
        self.copy_start.take_if(|_| reading.copy.is_none());
        let copy = reading.copy?;
        let (since, rows_then) = *self.copy_start.get_or_insert((Instant::now(), copy.rows_done));
        let rate = copy.rows_done.saturating_sub(rows_then) as f64 / since.elapsed().as_secs_f64();
        Some(CopyProgress {
            tables_done: copy.tables_done,
            tables: copy.tables,
            rows_done: copy.rows_done,
            rows_estimated: copy.rows_estimated,
            seconds_left: (rate > 0.0)
                .then(|| (copy.rows_estimated.saturating_sub(copy.rows_done) as f64 / rate) as u64),
        })
    }
}

fn judge(reading: &TaskStats, trouble: Option<Error>) -> (TaskState, Option<Error>) {
    let stalled = |who: &str, silence: Duration, fix: &str| {
        (TaskState::Stalled, Some(Error::passing(format!("the {who} has been silent for over {silence:?}"), fix)))
    };
    match trouble {
        Some(error) if error.is_fatal() => (TaskState::Failed, Some(error)),
        Some(error) => (TaskState::Retrying, Some(error)),
        None if reading.held_up.is_some() => (TaskState::Stalled, reading.held_up.clone()),
        None if reading.sink_silence > SINK_STALL => {
            stalled("sink", SINK_STALL, "Check the sink; reading waits for it.")
        }
        None if reading.host.is_none() => (TaskState::Starting, None),
        None if reading.cut_off.is_some() => (TaskState::Stalled, reading.cut_off.clone()),
        None if reading.source_silence > SOURCE_STALL => {
            stalled("source", SOURCE_STALL, "Look for a slow or blocked query on it.")
        }
        None => (TaskState::Running, None),
    }
}
