//! Makes the calls for all of a pipeline's tasks on this node, and acts on the answers.
//!
//! Calls are made as the lanes' pace allows and not as answers come, so the number under way follows the round trip.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_connector::CoordinatorClient;

use tailrace_change::{Error, ErrorKind, Result};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::account::{AckTracker, Part};
use crate::bottleneck::{self, Watch};
use crate::config::Caps;
use crate::meters::Meters;
use crate::pace::TICK;
use crate::queues::{Item, Queues};
use crate::stream::{Answer, CallError, Layout, Stream};

/// With this many calls under way, records wait for an answer or a tick, and so gather.
const EAGER_CALLS: usize = 4;
/// How long a stopping task's records are still sent. Its next owner sends the rest, and repeats what followed them.
const GRACE: Duration = Duration::from_secs(3);
const REVIEW: Duration = Duration::from_secs(1);
const STALL: Duration = Duration::from_secs(4);
/// A resharding shows in the answers, unless all records of the shard are throttled.
const LAYOUT_LIFE: Duration = Duration::from_secs(60);
const BACKOFF: (Duration, Duration) = (Duration::from_millis(25), Duration::from_secs(2));

pub enum Command {
    Open(u64, Box<AckTracker>, Arc<Layout>),
    Add(u64, Box<Part>),
    Close(u64),
    /// Answered, by being dropped, once nothing is under way for the writers that are gone by now.
    Settle(oneshot::Sender<()>),
}

struct Call {
    items: Vec<Item>,
    sent_at: Instant,
    answers: Result<Vec<Answer>, CallError>,
}

pub struct Dispatcher {
    stream: Arc<Stream>,
    coordinator: Arc<dyn CoordinatorClient>,
    queues: Queues,
    /// By attempt.
    accounts: HashMap<u64, AckTracker>,
    settling: Vec<(Vec<u64>, oneshot::Sender<()>)>,
    calls: JoinSet<Call>,
    caps: Caps,
    looks: JoinSet<Result<Arc<Layout>>>,
    layout_seen_at: Option<Instant>,
    stream_identity: Option<String>,
    look_at: Instant,
    /// Since the last call that worked: how many failed whole, and why the last did.
    failures: Option<(u32, Error)>,
    resume_at: Instant,
    round_trip: Option<Duration>,
    tick_at: Instant,
    reviewed_at: Instant,
    watch: Watch,
    meters: Meters,
}

impl Dispatcher {
    pub fn spawn(
        pipeline: &str,
        stream: Arc<Stream>,
        coordinator: Arc<dyn CoordinatorClient>,
    ) -> mpsc::UnboundedSender<Command> {
        let ((commands, mailbox), now) = (mpsc::unbounded_channel(), Instant::now());
        let dispatcher = Self {
            caps: stream.config.caps(false),
            stream,
            coordinator,
            queues: Queues::default(),
            accounts: HashMap::new(),
            settling: Vec::new(),
            calls: JoinSet::new(),
            looks: JoinSet::new(),
            layout_seen_at: None,
            stream_identity: None,
            look_at: now,
            failures: None,
            resume_at: now,
            round_trip: None,
            tick_at: now,
            reviewed_at: now,
            watch: Watch::default(),
            meters: Meters::new(pipeline),
        };
        tokio::spawn(dispatcher.run(mailbox));
        commands
    }

    async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<Command>) {
        let (mut commands, mut is_busy) = (Vec::new(), false);
        loop {
            let wake_at = if is_busy { self.tick_at } else { self.tick_at.max(self.reviewed_at + REVIEW) };
            let mut is_eager = tokio::select! {
                received = mailbox.recv_many(&mut commands, 256) => {
                    if received == 0 {
                        return;
                    }
                    is_busy = true;
                    commands.drain(..).for_each(|command| self.obey(command));
                    self.calls.len() < EAGER_CALLS
                }
                Some(call) = self.calls.join_next() => {
                    let Ok(call) = call else { return };
                    self.conclude(call);
                    true
                }
                Some(Ok(layout)) = self.looks.join_next() => {
                    layout.iter().for_each(|layout| self.follow(layout));
                    true
                }
                () = tokio::time::sleep_until(wake_at.into()) => true,
            };
            let now = Instant::now();
            if now >= self.tick_at {
                self.tick(now);
                is_busy = self.accounts.values().any(|account| !account.is_idle() || account.closes_at.is_some());
                is_eager = true;
            }
            if is_eager {
                self.send(now);
            }
        }
    }

    fn obey(&mut self, command: Command) {
        let now = Instant::now();
        match command {
            Command::Open(attempt, account, layout) => {
                self.follow(&layout);
                self.accounts.insert(attempt, *account);
            }
            Command::Add(attempt, part) => {
                let Some(account) = self.accounts.get_mut(&attempt).filter(|account| !account.is_over) else { return };
                if part.is_copy {
                    self.caps = self.stream.config.caps(true);
                }
                account.add(*part, now).into_iter().for_each(|item| self.queues.push(item));
            }
            Command::Close(attempt) => {
                self.accounts.get_mut(&attempt).into_iter().for_each(|it| it.closes_at = Some(now + GRACE))
            }
            Command::Settle(settled) => {
                let closing = self.accounts.iter().filter(|(_, account)| account.closes_at.is_some());
                self.settling.push((closing.map(|(attempt, _)| *attempt).collect(), settled));
            }
        }
    }

    fn follow(&mut self, layout: &Layout) {
        if self.layout_seen_at >= Some(layout.seen_at) {
            return;
        }
        if self.stream_identity.replace(layout.identity.clone()).is_some_and(|known| known != layout.identity) {
            let error = self.stream.context(Error::new(
                ErrorKind::Interrupted,
                "it was made again",
                "The task starts afresh in it.",
            ));
            self.accounts.values_mut().for_each(|account| account.fail(&error));
            self.discard();
        }
        self.look_at = layout.seen_at + LAYOUT_LIFE;
        if self.queues.reshard(&layout.shards, Instant::now()) {
            self.meters.reshard(&self.queues.lanes);
            if self.layout_seen_at.is_some() {
                tracing::info!("stream {} now has {} shards", self.stream.config.stream, layout.shards.len());
            }
        }
        self.layout_seen_at = Some(layout.seen_at);
    }

    fn send(&mut self, now: Instant) {
        while now >= self.resume_at && self.calls.len() < self.caps.calls && self.queues.may_send() {
            // Kinesis cannot fence, so this is all that keeps a former owner from going on.
            if let Err(error) = self.coordinator.require_lease() {
                self.accounts.values_mut().for_each(|account| account.fail(&error));
                return self.discard();
            }
            let (items, stream) = (self.queues.take(self.caps.records_in_call), self.stream.clone());
            for item in &items {
                self.accounts.entry(item.attempt).and_modify(|account| account.under_way += 1);
            }
            self.meters.calls.increment(1);
            self.calls.spawn(async move { Call { answers: stream.put(&items).await, items, sent_at: now } });
        }
    }

    fn conclude(&mut self, Call { items, sent_at, answers }: Call) {
        let now = Instant::now();
        let answers = match answers {
            Ok(answers) => {
                let taken = now.duration_since(sent_at);
                self.round_trip = Some(self.round_trip.map_or(taken, |usual| (usual * 7 + taken) / 8));
                self.failures = None;
                answers
            }
            Err(error) => self.failed_whole(&items, error, now),
        };
        // By lane: the records, and those throttled.
        let mut tallies = BTreeMap::<usize, (usize, usize)>::new();
        for (item, answer) in items.into_iter().zip(answers) {
            let lane = self.queues.lane_of(&item);
            let (tally, [taken, throttled]) = (tallies.entry(lane).or_default(), &self.meters.shards[lane]);
            let Some(account) = self.accounts.get_mut(&item.attempt) else { continue };
            (tally.0, account.under_way) = (tally.0 + 1, account.under_way - 1);
            match answer {
                Answer::Taken(shard) => {
                    if shard != self.queues.lanes[lane].shard {
                        self.look_at = self.look_at.min(now + REVIEW);
                    }
                    taken.increment(1);
                    account.acknowledge(&item, now);
                    self.queues.acknowledge(&item);
                }
                Answer::Throttled => {
                    tally.1 += 1;
                    throttled.increment(self.failures.is_none().into());
                    self.queues.retry(item);
                }
                Answer::Failed => self.queues.retry(item),
            }
        }
        for (lane, (records, throttled)) in tallies {
            self.queues.lanes[lane].pace.answered(sent_at, now, records, throttled);
        }
    }

    /// Returns the answers that the failure amounts to.
    fn failed_whole(&mut self, items: &[Item], error: CallError, now: Instant) -> Vec<Answer> {
        self.meters.failed_calls.increment(1);
        let is_overload = matches!(error, CallError::Overload(_));
        if let CallError::Refused(error) | CallError::NoSuchStream(error) = &error {
            for item in items {
                self.accounts.entry(item.attempt).and_modify(|account| account.fail(error));
            }
            self.discard();
        }
        // One failure among successes says nothing of the next call.
        let count = self.failures.take().map_or(0, |(count, _)| count + 1);
        let backoff = (BACKOFF.0 * ((1 << count.min(10)) - 1)).min(BACKOFF.1);
        self.resume_at = now + backoff.mul_f64(rand::random_range(0.5..1.0));
        self.failures = Some((count, error.into_error()));
        items.iter().map(|_| if is_overload { Answer::Throttled } else { Answer::Failed }).collect()
    }

    fn discard(&mut self) {
        self.queues.discard(|attempt| self.accounts.get(&attempt).is_none_or(|account| account.is_over));
    }

    fn tick(&mut self, now: Instant) {
        self.tick_at = now + TICK;
        self.watch.tick(&self.queues, self.calls.len() < self.caps.calls);
        self.queues.lanes.iter_mut().for_each(|lane| lane.pace.refill(now));
        self.caps = self.stream.config.caps(self.accounts.values().any(AckTracker::is_copying));
        self.close_accounts(now);
        if now >= self.look_at && self.looks.is_empty() && !self.accounts.values().all(AckTracker::is_idle) {
            let stream = self.stream.clone();
            self.look_at = now + REVIEW * 5;
            self.looks.spawn(async move { stream.layout().await });
        }
        if now >= self.reviewed_at + REVIEW {
            self.review(now);
        }
    }

    fn close_accounts(&mut self, now: Instant) {
        let mut has_leftovers = false;
        for account in self.accounts.values_mut().filter(|account| !account.is_over) {
            account.is_over = account.closes_at.is_some_and(|at| now >= at || account.is_idle());
            has_leftovers |= account.is_over && !account.is_idle();
        }
        if has_leftovers {
            self.discard();
        }
        let is_closed = |_: &u64, account: &mut AckTracker| {
            account.closes_at.is_some() && account.is_over && account.under_way == 0
        };
        self.accounts.extract_if(is_closed).for_each(|(_, account)| account.progress.held_up(None));
        self.settling.retain(|(closing, _)| closing.iter().any(|attempt| self.accounts.contains_key(attempt)));
    }

    /// Tells each task what holds it back.
    fn review(&mut self, now: Instant) {
        let span = now.duration_since(std::mem::replace(&mut self.reviewed_at, now));
        let round_trip = self.round_trip.unwrap_or(TICK);
        let cause =
            std::mem::take(&mut self.watch).conclude(&mut self.queues, span, round_trip, self.caps != Caps::NONE);
        self.meters.set(self.round_trip.map_or(f64::NAN, |it| it.as_secs_f64()), self.calls.len());
        for account in self.accounts.values() {
            let has_backlog = account.has_backlog(now, REVIEW.max(round_trip * 4));
            account.progress.limited_by(if has_backlog {
                cause.explain(round_trip, account.shortfall())
            } else {
                bottleneck::source()
            });
            account.progress.held_up((account.silence(now) > STALL).then(|| match &self.failures {
                Some((_, error)) => error.clone(),
                None => self.stream.context(Error::new(
                    ErrorKind::Unavailable,
                    "it throttles, fails or does not answer for all of this task's records",
                    "Look at its shards' throttles and at the link to it. The records are kept, and sent again.",
                )),
            }));
        }
    }
}
