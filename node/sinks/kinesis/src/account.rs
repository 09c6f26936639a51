//! What one run of a task has handed over, and how much of that Kinesis has.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_connector::{Ack, CheckpointBatcher, FailureSender, FencingToken, Progress};

use tailrace_change::Error;
use tokio::sync::watch;

use crate::queues::Item;

/// The stretch of delivery over which the source's rate is judged.
const RATE_SPAN: Duration = Duration::from_secs(10);

/// A batch's records, or those between two of its barriers.
pub struct Part {
    pub items: Vec<Item>,
    /// The batch's last part has them.
    pub end: Option<(String, Ack)>,
    pub is_copy: bool,
    /// When its last change was committed.
    pub committed_micros: Option<i64>,
}

struct Open {
    part: Part,
    unacknowledged: usize,
    memory: usize,
    since: Instant,
}

/// The writer's side.
pub struct News {
    pub acknowledged: watch::Receiver<u64>,
    pub failure: watch::Receiver<Option<Error>>,
}

pub struct AckTracker {
    claim: FencingToken,
    pub progress: Arc<Progress>,
    checkpoint_batcher: Arc<CheckpointBatcher>,
    open: VecDeque<Open>,
    /// The number of the first of those.
    first_part: u64,
    acknowledged: watch::Sender<u64>,
    failure: FailureSender,
    /// Its records that are in calls.
    pub under_way: usize,
    /// Its writer is gone, and what it left may be sent until then.
    pub closes_at: Option<Instant>,
    /// Nothing more of it is sent.
    pub is_over: bool,
    advanced_at: Instant,
    short_of_memory_at: Option<Instant>,
    /// Once a second or so: when a part was done, and when its changes had been committed.
    marks: VecDeque<(Instant, i64)>,
}

impl AckTracker {
    pub fn new(
        claim: FencingToken,
        progress: Arc<Progress>,
        checkpoint_batcher: Arc<CheckpointBatcher>,
    ) -> (Self, News) {
        let (acknowledged, failure) = (watch::Sender::new(0), FailureSender::new(None));
        let news = News { acknowledged: acknowledged.subscribe(), failure: failure.subscribe() };
        let account = Self {
            claim,
            progress,
            checkpoint_batcher,
            open: VecDeque::new(),
            first_part: 0,
            acknowledged,
            failure,
            under_way: 0,
            closes_at: None,
            is_over: false,
            advanced_at: Instant::now(),
            short_of_memory_at: None,
            marks: VecDeque::new(),
        };
        (account, news)
    }

    /// Returns the part's records, to be sent.
    pub fn add(&mut self, mut part: Part, now: Instant) -> Vec<Item> {
        let mut items = std::mem::take(&mut part.items);
        items.iter_mut().for_each(|item| item.part = self.first_part + self.open.len() as u64);
        // A finished part behind an unfinished one still holds its position, twice.
        let own = size_of::<Open>() + part.end.as_ref().map_or(0, |(checkpoint, _)| checkpoint.len() * 2);
        let memory = own + items.iter().map(Item::memory).sum::<usize>();
        if let Some((_, ack)) = &mut part.end {
            ack.holds(memory);
            self.short_of_memory_at = ack.leaves_no_room().then_some(now).or(self.short_of_memory_at);
        }
        if self.open.is_empty() {
            self.advanced_at = now;
        }
        self.open.push_back(Open { part, unacknowledged: items.len(), memory, since: now });
        self.checkpoint(now);
        items
    }

    pub fn acknowledge(&mut self, item: &Item, now: Instant) {
        let Some(open) = self.open.get_mut(item.part.wrapping_sub(self.first_part) as usize) else { return };
        open.unacknowledged -= 1;
        open.memory -= item.memory();
        open.part.end.iter_mut().for_each(|(_, ack)| ack.holds(open.memory));
        self.acknowledged.send_modify(|count| *count += 1);
        if std::mem::replace(&mut self.advanced_at, now) != now {
            self.progress.sink_advanced();
        }
        self.checkpoint(now);
    }

    fn checkpoint(&mut self, now: Instant) {
        while let Some(Open { part, .. }) = self.open.pop_front_if(|open| open.unacknowledged == 0) {
            self.first_part += 1;
            if part.is_copy {
                self.marks.clear();
            } else if self.marks.back().is_none_or(|(at, _)| now.duration_since(*at) > RATE_SPAN / 10) {
                self.marks.retain(|(at, _)| now.duration_since(*at) < RATE_SPAN);
                self.marks.extend(part.committed_micros.map(|micros| (now, micros)));
            }
            if let Some((checkpoint, ack)) = part.end {
                self.checkpoint_batcher.enter(&self.claim, checkpoint, ack, &self.failure);
            }
        }
    }

    pub fn fail(&mut self, error: &Error) {
        self.is_over = true;
        self.failure.send_replace(Some(error.clone()));
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    pub fn is_copying(&self) -> bool {
        self.open.back().is_some_and(|open| open.part.is_copy)
    }

    /// How long it has waited for any acknowledgement.
    pub fn silence(&self, now: Instant) -> Duration {
        if self.is_idle() { Duration::ZERO } else { now.duration_since(self.advanced_at) }
    }

    /// Whether the sink keeps its records for longer than `usual`, or its source waiting for memory.
    pub fn has_backlog(&self, now: Instant, usual: Duration) -> bool {
        let is_short = self.short_of_memory_at.is_some_and(|at| now.duration_since(at) < usual);
        self.open.front().is_some_and(|open| is_short || now.duration_since(open.since) > usual)
    }

    /// How many times faster the changes were committed than they are being delivered.
    pub fn shortfall(&self) -> Option<f64> {
        let ((first_at, first), (last_at, last)) = (self.marks.front()?, self.marks.back()?);
        let delivering = last_at.duration_since(*first_at);
        (last > first && delivering > RATE_SPAN / 4).then(|| delivering.as_micros() as f64 / (last - first) as f64)
    }
}
