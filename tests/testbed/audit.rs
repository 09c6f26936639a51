//! This module reads a pipeline of a [`Load`] from Kafka in the background, checks its records and notes when they
//! came.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, UNIX_EPOCH};

use parking_lot::Mutex;

use crate::checker::{Checker, Fault, Truth};
use crate::kafka::Kafka;
use crate::load::Load;
use crate::pipeline::Pipeline;
use crate::reader::{Reader, Record};
use crate::wait;

pub struct Audit {
    topic: String,
    seen: Arc<Mutex<Seen>>,
    reader: JoinHandle<()>,
}

#[derive(Default)]
struct Seen {
    checker: Checker,
    copied: usize,
    /// This field says when each streamed change came, by shard.
    arrivals: BTreeMap<String, Vec<Instant>>,
    /// This field says when the last of them was committed, by shard.
    committed_ms: BTreeMap<String, u64>,
    latest: Option<Record>,
    at_end: bool,
}

impl Audit {
    pub fn start(kafka: &Kafka, pipeline: &Pipeline) -> Self {
        let topic = pipeline.topic("accounts");
        let mut reader = Reader::new(kafka, &[&topic]);
        let seen = Arc::new(Mutex::new(Seen::default()));
        let weak = Arc::downgrade(&seen);
        let reader = thread::spawn(move || {
            while let Some(seen) = weak.upgrade() {
                let record = reader.poll();
                let mut seen = seen.lock();
                seen.at_end = reader.is_at_end();
                if let Some(record) = record {
                    seen.note(record);
                }
            }
        });
        Self { topic, seen, reader }
    }

    /// This function returns how many copied rows have come.
    pub fn copied(&self) -> usize {
        self.seen.lock().copied
    }

    /// This function returns how many streamed changes have come.
    pub fn streamed(&self) -> usize {
        self.seen.lock().arrivals.values().map(Vec::len).sum()
    }

    pub fn streamed_from(&self, shard: &str) -> usize {
        self.seen.lock().arrivals.get(shard).map_or(0, Vec::len)
    }

    /// This function returns the last streamed change.
    pub fn latest(&self) -> Option<Record> {
        self.seen.lock().latest.clone()
    }

    /// This method waits until `condition` holds, and fails at once on a fault.
    #[track_caller]
    pub fn wait_until(&self, what: &str, condition: impl Fn(&Self) -> bool) {
        wait::until(&format!("{what} in {}", self.topic), || {
            self.assert_sound();
            condition(self)
        });
    }

    /// This method waits until each shard has delivered a change that was committed after this call began.
    #[track_caller]
    pub fn wait_for_fresh_changes(&self, shards: &[&str]) {
        let now = UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        for shard in shards {
            self.wait_until(&format!("{shard} delivers a fresh change"), |audit| {
                audit
                    .seen
                    .lock()
                    .committed_ms
                    .get(*shard)
                    .is_some_and(|committed| *committed > now)
            });
        }
    }

    /// This function returns the longest time without a change from `shard`, between `since` and now.
    pub fn longest_pause(&self, shard: &str, since: Instant) -> Duration {
        let seen = self.seen.lock();
        let arrivals = seen
            .arrivals
            .get(shard)
            .into_iter()
            .flatten()
            .copied()
            .filter(|arrival| *arrival > since);
        let moments: Vec<Instant> = [since].into_iter().chain(arrivals).chain([Instant::now()]).collect();
        moments
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .max()
            .unwrap_or_default()
    }

    /// This function returns the age of the newest change that the slowest of `shards` has delivered.
    pub fn lag(&self, shards: &[&str]) -> Duration {
        let seen = self.seen.lock();
        let oldest = shards
            .iter()
            .map(|shard| seen.committed_ms.get(*shard).copied().unwrap_or_default())
            .min();
        (UNIX_EPOCH + Duration::from_millis(oldest.unwrap_or_default()))
            .elapsed()
            .unwrap_or_default()
    }

    /// This method stops the load, waits for all its changes, and requires each exactly once and in order.
    #[track_caller]
    pub fn verify(&self, load: &mut Load) {
        load.stop();
        assert_none(&self.topic, &self.faults_once_settled(&load.truth(), wait::PATIENCE));
    }

    /// This method waits for the changes that are still missing, unless a fault has been found that none can mend.
    #[track_caller]
    pub fn faults_once_settled(&self, truth: &Truth, patience: Duration) -> Vec<Fault> {
        let start = Instant::now();
        wait::eventually_within(patience * 2, &format!("the end of {} is reached", self.topic), || {
            assert!(
                !self.reader.is_finished(),
                "the reader of {} met a malformed record",
                self.topic
            );
            let seen = self.seen.lock();
            let faults = seen.checker.verdict(truth);
            let is_final = faults.is_empty() && seen.at_end
                || !faults.is_empty() && start.elapsed() > patience
                || !seen.checker.faults().is_empty() && seen.at_end;
            if is_final {
                Ok(faults)
            } else {
                Err(format!("{} faults so far", faults.len()))
            }
        })
    }

    #[track_caller]
    fn assert_sound(&self) {
        assert!(
            !self.reader.is_finished(),
            "the reader of {} met a malformed record",
            self.topic
        );
        let faults = self.seen.lock().checker.faults().to_vec();
        assert_none(&self.topic, &faults);
    }
}

#[track_caller]
fn assert_none(topic: &str, faults: &[Fault]) {
    assert!(
        faults.is_empty(),
        "{topic}: {} faults, first {:?}",
        faults.len(),
        &faults[..faults.len().min(10)]
    );
}

impl Seen {
    fn note(&mut self, record: Record) {
        self.checker.observe(&record);
        match record.value["op"].as_str() {
            None => {}
            Some("r") => self.copied += 1,
            Some(_) => {
                let source = &record.value["source"];
                let shard = source["shard"].as_str().expect("a record names its shard");
                self.arrivals.entry(shard.into()).or_default().push(Instant::now());
                self.committed_ms
                    .insert(shard.into(), source["ts_ms"].as_u64().expect("a commit time"));
                self.latest = Some(record);
            }
        }
    }
}
