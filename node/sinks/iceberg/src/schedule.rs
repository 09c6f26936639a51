//! The schedule decides when a node submits plans, and when it commits them.
//!
//! Nodes submit at whole multiples of the interval by their clocks, and the committer follows a little later. So a
//! change waits for one interval, not two. A wrong clock costs only that.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};

use crate::commit::Committer;
use crate::error::surviving_panics;
use crate::plan::Plan;
use crate::write::{MOST_AHEAD, Station, uncancelled};

const LOOK_FOR_BACKLOG: Duration = Duration::from_secs(12);
const LOOK_FOR_HELD: Duration = Duration::from_secs(60);

pub async fn run(station: Arc<Station>, committer: Arc<Mutex<Committer>>) {
    let submitted = Notify::new();
tokio::join!(
submit_each_interval(&station, &submitted),
commit_or_follow(&station, &committer, &submitted),
refresh_splits(&station),
station.watch_tables(),
);
}

/// The committer waits this long for the plans of other nodes.
fn grace_period(station: &Station) -> Duration {
(station.lake.config.commit_interval / 5).min(Duration::from_secs(2))
}

fn time_to_next_multiple(interval: Duration) -> Duration {
let elapsed_micros = tailrace_change::now_micros() as u128 % interval.as_micros();
let remaining = interval - Duration::from_micros(elapsed_micros as u64);
// A timer may fire just before the clock's multiple.
if remaining < interval / 20 { remaining + interval } else { remaining }
}

async fn submit_each_interval(station: &Arc<Station>, submitted: &Notify) {
loop {
let wait = time_to_next_multiple(station.lake.config.commit_interval);
let _ = timeout(wait, station.hurry.notified()).await;
let started = Instant::now();
let station_of_task = station.clone();
uncancelled(async move { station_of_task.hand_in().await }).await;
if station.tasks.open() < station.plans.duty().shard_count {
tokio::time::sleep_until(started + grace_period(station)).await;
}
submitted.notify_one();
}
}

async fn commit_or_follow(station: &Station, committer: &Mutex<Committer>, submitted: &Notify) {
loop {
let is_following = station.awaits_commit() && !station.plans.duty().commits;
let wait = if is_following { grace_period(station) } else { LOOK_FOR_BACKLOG };
let is_due = timeout(wait, submitted.notified()).await.is_ok();
let mut committer = committer.lock().await;
if !station.plans.duty().commits {
committer.resign();
follow_committer(station).await;
} else if is_due || committer.is_failing() || is_urgent(station).await {
commit(station, &mut committer).await;
committer.keep_up().await;
}
}
}

/// Another node commits, so this one only asks how far that has come.
async fn follow_committer(station: &Station) {
station.tasks.tell(None);
station.tasks.hold(Vec::new());
if !station.awaits_commit() {
return;
}
// A listing that fails is made again at the next turn.
let _ = station.queue(|listed| listed.elapsed() < LOOK_FOR_HELD).await;
match station.plans.pending(false).await {
Ok(pending) => station.note_applied(pending.applied).await,
Err(_) => sleep(grace_period(station)).await,
}
}

async fn refresh_splits(station: &Station) {
let period = station.lake.config.commit_interval.max(Duration::from_secs(1));
loop {
sleep(period).await;
station.splits.refresh(&station.lake).await;
}
}

/// A node may submit only so much, so a long interval would otherwise hold back a copy, or a repair that waits.
async fn is_urgent(station: &Station) -> bool {
    let plans = station.plans.pending(true).await.map(|pending| pending.plans).unwrap_or_default();
    let plans: Vec<_> = plans.iter().filter_map(|plan| Plan::parse(&plan.body).ok()).collect();
    let full_count = plans.iter().filter(|plan| plan.is_full).count();
plans.iter().any(|plan| plan.is_awaited) || full_count >= MOST_AHEAD / 2
}

pub async fn commit(station: &Station, committer: &mut Committer) {
    let problem = surviving_panics(committer.commit()).await.err();
    station.tasks.tell(problem.as_ref());
}
