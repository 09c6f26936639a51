//! This module checks the topics of many pipelines through one reader, and notes what each task has delivered.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use rdkafka::Message;
use testbed::checker::{Checker, Truth};
use testbed::{Kafka, Pipeline, Reader, Record, wait};

use super::PATIENCE;

pub struct Deliveries(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    /// Each pipeline has a checker.
    checkers: HashMap<String, Checker>,
    /// The last change of each `pipeline/shard` was committed at this time.
    committed: HashMap<String, SystemTime>,
    /// These are the tasks that have delivered a copied row.
    copied: HashSet<String>,
    /// Each streamed change took this long from its commit to the reader.
    delays: Vec<Duration>,
}

impl Deliveries {
    pub fn start(kafka: &Kafka, pipelines: &[Pipeline]) -> Self {
        let topics: Vec<_> = pipelines.iter().map(|pipeline| pipeline.topic("accounts")).collect();
        let checkers = pipelines
            .iter()
            .map(|pipeline| (pipeline.name().into(), Checker::default()))
            .collect();
        let seen = Arc::new(Mutex::new(Seen {
            checkers,
            ..Seen::default()
        }));
        let (mut reader, weak) = (Reader::new(kafka, &topics), Arc::downgrade(&seen));
        thread::spawn(move || {
            while let Some(seen) = weak.upgrade() {
                if let Some(message) = reader.poll_raw() {
                    seen.lock()
                        .note(message.topic().split('.').next().unwrap(), &Record::of(&message));
                }
            }
        });
        Self(seen)
    }

    pub fn streamed(&self) -> usize {
        self.0.lock().delays.len()
    }

    /// This method waits for a change of each task, and returns the median, the 99th percentile and the longest of the
    /// delays so far.
    pub fn delays(&self, tasks: usize) -> [Duration; 3] {
        wait::eventually_within(PATIENCE, "each task has delivered a change", || {
            let delivering = self.0.lock().committed.len();
            (delivering == tasks).then_some(()).ok_or(format!("{delivering} have"))
        });
        let mut delays = self.0.lock().delays.clone();
        delays.sort();
        [50, 99, 100].map(|percent| delays[(delays.len() - 1) * percent / 100])
    }

    /// This method returns how many tasks have copied their table. A task counts as running before that.
    pub fn copied(&self) -> usize {
        self.0.lock().copied.len()
    }

    /// This method waits until each task has delivered a change that was committed after a moment, and gives the time
    /// since then.
    pub fn wait_for(&self, tasks: &[String], since: SystemTime) -> Duration {
        wait::eventually_within(PATIENCE, "the tasks deliver", || {
            let committed = &self.0.lock().committed;
            let silent = tasks
                .iter()
                .filter(|task| committed.get(*task).is_none_or(|last| *last <= since))
                .count();
            if silent == 0 {
                Ok(since.elapsed().unwrap())
            } else {
                Err(format!("{silent} do not"))
            }
        })
    }

    pub fn verify(&self, truth: &Truth) {
        wait::eventually_within(PATIENCE, "each pipeline holds each change once", || {
            let seen = self.0.lock();
            seen.checkers
                .iter()
                .try_for_each(|(pipeline, checker)| match checker.verdict(truth).first() {
                    Some(fault) => Err(format!("{pipeline}: {fault:?}")),
                    None => Ok(()),
                })
        });
    }
}

impl Seen {
    fn note(&mut self, pipeline: &str, record: &Record) {
        self.checkers
            .get_mut(pipeline)
            .expect("one of the pipelines")
            .observe(record);
        let (Some(op), source) = (record.value["op"].as_str(), &record.value["source"]) else {
            return;
        };
        let task = format!("{pipeline}/{}", source["shard"].as_str().expect("a shard"));
        if op == "r" {
            self.copied.insert(task);
        } else {
            let committed = UNIX_EPOCH + Duration::from_millis(source["ts_ms"].as_u64().expect("a commit time"));
            self.committed.insert(task, committed);
            self.delays.push(committed.elapsed().unwrap_or_default());
        }
    }
}
