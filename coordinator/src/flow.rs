//! This module keeps the cluster's throughput and lag over the last hour.
//!
//! A renewal carries the sum of its node's tasks, and a grant the sum of all nodes. So every node has the history, it
//! outlasts a leader, and its traffic does not grow with the number of tasks.

use std::{collections::VecDeque, time::Duration};

use tailrace_proto::Flow;

pub(crate) const STEP_SECONDS: u64 = 5;
pub(crate) const KEPT_SECONDS: u64 = 3600;

pub(crate) fn total(flows: impl IntoIterator<Item = Flow>) -> Flow {
    flows.into_iter().fold(Flow::default(), |sum, part| Flow {
        rows_per_second: sum.rows_per_second + part.rows_per_second,
        max_lag_seconds: greater(sum.max_lag_seconds, part.max_lag_seconds),
    })
}

pub(crate) fn greater(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::max)
}

/// A sample holds one step's mean rate and greatest lag.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sample {
    pub seconds_ago: u64,
    pub flow: Flow,
}

#[derive(Default)]
pub(crate) struct History(VecDeque<Step>);

struct Step {
    start: u64,
    sum: Flow,
    readings: u32,
}

impl History {
    pub fn record(&mut self, now: Duration, flow: Flow) {
        let start = step_start(now);
        match self.0.back_mut().filter(|last| last.start == start) {
            Some(last) => (last.sum, last.readings) = (total([last.sum, flow]), last.readings + 1),
            None => self.0.push_back(Step {
                start,
                sum: flow,
                readings: 1,
            }),
        }
        while self
            .0
            .pop_front_if(|first| first.start + KEPT_SECONDS < start)
            .is_some()
        {}
    }

    /// This method returns the samples, oldest first. A step in which no leader was heard has none.
    pub fn samples(&self, now: Duration) -> Vec<Sample> {
        let sample = |Step { start, sum, readings }: &Step| Sample {
            seconds_ago: step_start(now).saturating_sub(*start),
            flow: Flow {
                rows_per_second: sum.rows_per_second / f64::from(*readings),
                ..*sum
            },
        };
        self.0
            .iter()
            .map(sample)
            .filter(|sample| sample.seconds_ago <= KEPT_SECONDS)
            .collect()
    }
}

fn step_start(now: Duration) -> u64 {
    now.as_secs() / STEP_SECONDS * STEP_SECONDS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(rows_per_second: f64, lag: f64) -> Flow {
        Flow {
            rows_per_second,
            max_lag_seconds: Some(lag),
        }
    }

    #[test]
    fn a_step_has_the_mean_rate_and_the_greatest_lag_and_is_kept_for_an_hour() {
        let (mut history, at) = (History::default(), Duration::from_secs);
        for (second, reading) in [(0, flow(10.0, 7.0)), (4, flow(30.0, 1.0)), (16, flow(5.0, 2.0))] {
            history.record(at(second), reading);
        }
        let expected = [
            Sample {
                seconds_ago: 20,
                flow: flow(20.0, 7.0),
            },
            Sample {
                seconds_ago: 5,
                flow: flow(5.0, 2.0),
            },
        ];
        assert_eq!(history.samples(at(21)), expected);

        (20..10_000).for_each(|second| history.record(at(second), flow(1.0, 1.0)));
        assert_eq!(history.0.len() as u64, KEPT_SECONDS / STEP_SECONDS + 1);
    }
}
