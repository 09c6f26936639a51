//! This module finds overlapping owners and needless moves in what nodes log about their tasks.
//!
//! The rule for moves is guarantee 5: **a task leaves its node only if that node is lost or drained, or has at least two
//! more tasks than the node that the task sets out for.** An edit of its pipeline may restart it too.
//!
//! The rule has no exceptions. What the logs leave open is what the leader knew when it decided, and [`Loads`] bounds that.
//!
//! Times are seconds since the start. A node's clock may be off by whole days, so only the time of day is read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::SystemTime;

const DAY: f64 = 86_400.0;
/// This is how long a thawed node may take to notice that its lease is over. It can commit nothing meanwhile.
const WAKING: f64 = 2.0;
/// This is how old the counts may be on which the leader decided a move.
const DECIDING: [f64; 5] = [0.001, 0.25, 0.5, 1.0, 3.0];

/// This type holds what was done to a cluster, as far as it explains what became of the tasks.
pub struct History {
    start: SystemTime,
    /// Each node has a zone.
    zones: Vec<String>,
    deaths: Vec<(usize, f64)>,
    freezes: Vec<(usize, Range<f64>)>,
    excuses: Vec<(Subject, Range<f64>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Node(usize),
    Pipeline(String),
}

/// This is a time for which a node said that it owned a task.
#[derive(Clone, Debug, PartialEq)]
pub struct Tenure {
    pub node: usize,
    pub epoch: u64,
    pub time: Range<f64>,
    /// This field says when it began to stop.
    stopping: f64,
}

/// The keys are `pipeline/shard`, and each task's tenures are in the order of their epochs.
pub type Tenures = BTreeMap<String, Vec<Tenure>>;

impl History {
    pub fn start(zones: &[&str]) -> Self {
        let zones = zones.iter().map(|zone| zone.to_string()).collect();
        Self {
            start: SystemTime::now(),
            zones,
            deaths: Vec::new(),
            freezes: Vec::new(),
            excuses: Vec::new(),
        }
    }

    pub fn now(&self) -> f64 {
        self.start
            .elapsed()
            .expect("this machine's own clock does not jump")
            .as_secs_f64()
    }

    /// The node's process has ended.
    pub fn died(&mut self, node: usize) {
        self.deaths.push((node, self.now()));
    }

    pub fn thawed(&mut self, node: usize, frozen_at: f64) {
        self.freezes.push((node, frozen_at..self.now() + WAKING));
    }

    /// The subject's tasks had a reason to move at these times.
    pub fn excuse(&mut self, subject: Subject, time: Range<f64>) {
        self.excuses.push((subject, time));
    }

    /// `logs` are by node.
    pub fn tenures(&self, logs: &[String]) -> Tenures {
        let mut tenures = Tenures::new();
        for (node, log) in logs.iter().enumerate() {
            for line in log.lines() {
                let Some((lead, _)) = line.split_once(" the task epoch=") else {
                    continue;
                };
                let verb = lead.rsplit(' ').next().unwrap_or_default();
                let (at, epoch) = (self.time_of(line), field(line, "epoch").parse().expect("an epoch"));
                let of_task = tenures.entry(format!("{}/{}", field(line, "pipeline"), field(line, "shard")));
                let of_task = of_task.or_default();
                if verb == "taking" {
                    let deaths = self.deaths.iter().filter(|(dead, when)| *dead == node && *when >= at);
                    let end = deaths.map(|(_, when)| *when).fold(f64::INFINITY, f64::min);
                    of_task.push(Tenure {
                        node,
                        epoch,
                        time: at..end,
                        stopping: end,
                    });
                } else {
                    let tenure = of_task
                        .last_mut()
                        .filter(|last| (last.node, last.epoch) == (node, epoch));
                    let tenure = tenure.expect("a node stops only what it took");
                    tenure.stopping = tenure.stopping.min(at);
                    match verb {
                        "stopping" => {}
                        "leaving" => tenure.time.end = at,
                        _ => panic!("an unknown change of ownership: {line}"),
                    }
                }
            }
        }
        tenures
            .values_mut()
            .for_each(|of_task| of_task.sort_by_key(|tenure| tenure.epoch));
        tenures
    }

    pub fn overlaps(&self, tenures: &Tenures) -> Vec<String> {
        let mut overlaps = Vec::new();
        for (task, of_task) in tenures {
            for (index, first) in of_task.iter().enumerate() {
                for second in of_task[index + 1..].iter().filter(|second| second.node != first.node) {
                    let shared = first.time.start.max(second.time.start)..first.time.end.min(second.time.end);
                    if let Some(at) = self.first_moment_awake(shared, [first.node, second.node]) {
                        overlaps.push(format!(
                            "{task} had nodes {} and {} at {at:.2} s",
                            first.node, second.node
                        ));
                    }
                }
            }
        }
        overlaps
    }

    /// This function returns the changes of epoch that break the rule.
    pub fn needless_moves(&self, tenures: &Tenures) -> Vec<String> {
        let mut needless = Vec::new();
        for (task, of_task) in tenures {
            for pair in of_task.windows(2).filter(|pair| pair[0].epoch != pair[1].epoch) {
                let (from, to, arrival) = (pair[0].node, pair[1].node, pair[1].time.start);
                // A task that is slow to stop for one reason may meet another meanwhile.
                let [stopping, end] = [pair[0].stopping, pair[0].time.end].map(|at| at.min(arrival));
                let journey = Journey {
                    from,
                    to,
                    time: stopping..arrival,
                };
                let has_reason = |at| self.is_excused(task, from, at) || self.restores_balance(tenures, &journey, at);
                if !has_reason(stopping) && !has_reason(end) {
                    needless.push(format!("{task} went from node {from} to node {to} at {stopping:.2} s"));
                }
            }
        }
        needless
    }

    fn restores_balance(&self, tenures: &Tenures, journey: &Journey, left_at: f64) -> bool {
        DECIDING
            .iter()
            .map(|earlier| Loads {
                history: self,
                tenures,
                at: left_at - earlier,
            })
            .any(|loads| {
                let mut goals = (0..self.zones.len()).filter(|node| self.may_be_goal(*node, journey, loads.at));
                goals.any(|goal| loads.at_most(journey.from) >= loads.at_least(goal, journey.time.end) + 2)
            })
    }

    /// A task arrives where it set out for, unless that node fails meanwhile.
    fn may_be_goal(&self, node: usize, journey: &Journey, decided: f64) -> bool {
        let has_failed = self.has_trouble_within(node, journey.time.clone());
        // A node that is long gone has no tasks, and would explain any move. Only a failed goal explains a return.
        let was_there = journey.from == journey.to || !self.has_excuse(&Subject::Node(node), decided);
        node != journey.from && (node == journey.to || (has_failed && was_there))
    }

    fn first_moment_awake(&self, time: Range<f64>, nodes: [usize; 2]) -> Option<f64> {
        let mut at = time.start;
        while let Some((_, freeze)) = self
            .freezes
            .iter()
            .find(|(node, it)| nodes.contains(node) && it.contains(&at))
        {
            at = freeze.end;
        }
        (at < time.end).then_some(at)
    }

    fn is_excused(&self, task: &str, node: usize, at: f64) -> bool {
        let pipeline = task.split('/').next().unwrap_or_default();
        let troubled = (0..self.zones.len()).filter(|node| self.has_excuse(&Subject::Node(*node), at));
        // Two zones in trouble may cost the quorum, and with it every lease.
        troubled.map(|node| &self.zones[node]).collect::<BTreeSet<_>>().len() > 1
            || self.has_excuse(&Subject::Node(node), at)
            || self.has_excuse(&Subject::Pipeline(pipeline.into()), at)
    }

    fn has_excuse(&self, subject: &Subject, at: f64) -> bool {
        self.excuses
            .iter()
            .any(|(excused, time)| excused == subject && time.contains(&at))
    }

    fn has_trouble_within(&self, node: usize, time: Range<f64>) -> bool {
        let mut troubles = self
            .excuses
            .iter()
            .filter(|(excused, _)| *excused == Subject::Node(node));
        troubles.any(|(_, trouble)| trouble.start <= time.end && time.start <= trouble.end)
    }

    fn time_of(&self, line: &str) -> f64 {
        let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64();
        let stamp = humantime::parse_rfc3339(line.split(' ').next().unwrap()).expect("a line starts with its time");
        (seconds(stamp) - seconds(self.start)).rem_euclid(DAY)
    }
}

/// A task's way from one tenure to the next.
struct Journey {
    from: usize,
    to: usize,
    time: Range<f64>,
}

/// This type bounds how many tasks the leader counted for each node at one moment. It counts a task for a node from
/// when it sends it there until it tells it to stop, and nodes log both a little later.
struct Loads<'a> {
    history: &'a History,
    tenures: &'a Tenures,
    at: f64,
}

impl Loads<'_> {
    fn held(&self, node: usize) -> impl Iterator<Item = (&String, &Tenure)> {
        let all = self
            .tenures
            .iter()
            .flat_map(|(task, of_task)| of_task.iter().map(move |tenure| (task, tenure)));
        all.filter(move |(_, it)| it.node == node && it.time.contains(&self.at))
    }

    fn at_most(&self, node: usize) -> usize {
        self.held(node).count() + coming(self.tenures, node, self.at)
    }

    /// An edit may have ended a task before its node heard of that, which it has by `informed`.
    fn at_least(&self, node: usize, informed: f64) -> usize {
        let is_edited = |task: &str, tenure: &Tenure| {
            let pipeline = Subject::Pipeline(task.split('/').next().unwrap_or_default().into());
            tenure.stopping <= informed && self.history.has_excuse(&pipeline, tenure.stopping)
        };
        self.held(node)
            .filter(|(task, tenure)| tenure.stopping > self.at && !is_edited(task, tenure))
            .count()
    }
}

/// Tasks that the leader counts as the node's though it does not hold them: those that it has yet to start, and those
/// that are stopping on other nodes and go to it next.
fn coming(tenures: &Tenures, node: usize, at: f64) -> usize {
    // All tasks draw their epochs from one counter, so an epoch had been given out once any node had taken a task at it
    // or at a later one.
    let given = tenures
        .values()
        .flatten()
        .filter(|it| it.time.start <= at)
        .map(|it| it.epoch)
        .max();
    let is_yet_to_start = |of_task: &[Tenure]| {
        let epoch = of_task.iter().rfind(|it| Some(it.epoch) <= given).map(|it| it.epoch);
        of_task
            .iter()
            .find(|it| Some(it.epoch) == epoch)
            .is_some_and(|it| it.node == node && it.time.start > at)
    };
    let is_on_its_way = |pair: &[Tenure]| {
        let is_stopping = (pair[0].stopping..pair[0].time.end).contains(&at);
        is_stopping && pair[0].node != node && pair[1].node == node && pair[1].time.start > at
    };
    tenures
        .values()
        .filter(|of_task| is_yet_to_start(of_task) || of_task.windows(2).any(is_on_its_way))
        .count()
}

fn field<'a>(line: &'a str, name: &str) -> &'a str {
    let mut fields = line
        .split([' ', '{', '}'])
        .filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    fields.next().unwrap_or_else(|| panic!("no {name} in: {line}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history() -> History {
        History {
            start: SystemTime::UNIX_EPOCH,
            ..History::start(&["a", "b", "c"])
        }
    }

    /// Each node's log is written as in "+s1:1@0 ~s1:1@8 -s1:1@9", for taking, stopping and leaving s1 at epoch 1.
    fn tenures(history: &History, logs: [&str; 3]) -> Tenures {
        let line = |word: &str| {
            let [shard, epoch, second] = word[1..].split([':', '@']).collect::<Vec<_>>()[..] else {
                panic!("{word}")
            };
            let verb = match &word[..1] {
                "+" => "taking",
                "~" => "stopping",
                _ => "leaving",
            };
            format!(
                "1999-03-07T00:00:{second:0>2}.000000Z  INFO task{{pipeline=p shard={shard}}}: {verb} the task \
                 epoch={epoch}\n"
            )
        };
        history.tenures(&logs.map(|log| log.split_whitespace().map(line).collect()))
    }

    #[test]
    fn two_owners_overlap_unless_the_first_has_left_died_or_is_frozen() {
        let overlaps = |history: &History, first| history.overlaps(&tenures(history, [first, "+s1:2@10", ""]));
        assert_eq!(
            overlaps(&history(), "+s1:1@0 -s1:1@11"),
            ["p/s1 had nodes 0 and 1 at 10.00 s"]
        );
        assert_eq!(overlaps(&history(), "+s1:1@0").len(), 1);
        assert!(overlaps(&history(), "+s1:1@0 -s1:1@10").is_empty());
        assert!(
            overlaps(
                &History {
                    deaths: vec![(0, 5.0)],
                    ..history()
                },
                "+s1:1@0"
            )
            .is_empty()
        );
        let frozen = History {
            freezes: vec![(0, 5.0..22.0)],
            ..history()
        };
        assert!(overlaps(&frozen, "+s1:1@0 -s1:1@21").is_empty());
        assert_eq!(
            overlaps(&frozen, "+s1:1@0 -s1:1@30"),
            ["p/s1 had nodes 0 and 1 at 22.00 s"]
        );
    }

    #[test]
    fn a_move_is_needless_unless_a_fault_an_edit_or_an_imbalance_explains_it() {
        let even = ["+s1:1@0 +s2:1@0 -s1:1@10", "+s3:1@0 +s1:2@10", "+s4:1@0"];
        let needless = |excused: &[Subject], logs| {
            let history = History {
                excuses: excused.iter().map(|it| (it.clone(), 5.0..15.0)).collect(),
                ..history()
            };
            history.needless_moves(&tenures(&history, logs))
        };
        assert_eq!(needless(&[], even), ["p/s1 went from node 0 to node 1 at 10.00 s"]);
        assert_eq!(
            needless(&[Subject::Node(2)], even).len(),
            1,
            "another node's fault is no reason"
        );
        assert!(needless(&[Subject::Node(0)], even).is_empty());
        assert!(needless(&[Subject::Node(1), Subject::Node(2)], even).is_empty());
        assert!(needless(&[Subject::Pipeline("p".into())], even).is_empty());
        assert!(needless(&[], [even[0], "+s1:2@10", even[2]]).is_empty());
        assert_eq!(
            needless(&[], ["+s1:1@0 +s2:1@0 -s1:1@10 +s1:2@11", "", ""]).len(),
            1,
            "it lost its lease"
        );
        let returned = ["+s1:1@0 +s2:1@0 -s1:1@10 +s1:2@11", "", "+s4:1@0"];
        assert!(
            needless(&[Subject::Node(1)], returned).is_empty(),
            "the node that it set out for failed"
        );
        assert_eq!(
            needless(&[Subject::Node(2)], returned).len(),
            1,
            "it had no reason to set out for that one"
        );
        assert!(
            needless(&[], ["+s1:1@0 +s2:1@0 -s1:1@10 +s5:1@12", even[1], even[2]]).is_empty(),
            "s5 starts late"
        );
        assert_eq!(
            needless(&[], ["+s1:1@0 +s2:1@0 -s1:1@10 +s5:3@12", even[1], even[2]]).len(),
            1,
            "s5 came later"
        );
    }

    #[test]
    fn a_move_to_a_full_node_is_needless_even_while_another_has_room() {
        let needless = |logs| history().needless_moves(&tenures(&history(), logs));
        let giver = "+s1:1@0 +s2:1@0 -s1:1@10";
        assert_eq!(
            needless([giver, "+s3:1@0 +s1:2@10", ""]),
            ["p/s1 went from node 0 to node 1 at 10.00 s"]
        );
        assert!(needless([giver, "+s3:1@0", "+s1:2@10"]).is_empty());
    }

    #[test]
    fn nodes_that_swap_their_tasks_move_each_needlessly() {
        let first = "+s1:1@0 +s2:1@0 -s1:1@10 -s2:1@10 +s3:2@11 +s4:2@11";
        let second = "+s3:1@0 +s4:1@0 -s3:1@10 -s4:1@10 +s1:2@11 +s2:2@11";
        assert_eq!(
            history()
                .needless_moves(&tenures(&history(), [first, second, ""]))
                .len(),
            4
        );
    }

    #[test]
    fn a_task_that_is_slow_to_stop_counts_for_the_node_that_it_is_bound_for() {
        let needless = |stopping: u8, [giver, taker]: [&str; 2]| {
            let history = History {
                excuses: vec![(Subject::Node(2), 0.0..20.0)],
                ..history()
            };
            let slow = format!("+s4:1@0 +s5:1@0 ~s5:1@{stopping} -s5:1@12");
            history.needless_moves(&tenures(&history, [giver, taker, &slow])).len()
        };
        let giver = "+s1:1@0 +s2:1@0 -s1:1@10";
        let bound_for_giver = [&*format!("{giver} +s5:3@12"), "+s3:1@0 +s1:2@10"];
        assert_eq!(needless(5, bound_for_giver), 0);
        assert_eq!(needless(11, bound_for_giver), 1, "it set out after the move");
        assert_eq!(
            needless(5, [giver, "+s3:1@0 +s1:2@10 +s5:3@12"]),
            1,
            "it is bound for another"
        );
    }

    #[test]
    fn a_node_that_dies_while_stopping_a_task_had_room_for_another() {
        let history = History {
            deaths: vec![(1, 11.0)],
            ..history()
        };
        let needless =
            |taker| history.needless_moves(&tenures(&history, ["+s1:1@0 +s2:1@0 -s1:1@10", taker, "+s4:1@0"]));
        assert!(needless("+s3:1@0 ~s3:1@9 +s1:2@10").is_empty());
        assert_eq!(needless("+s3:1@0 +s1:2@10").len(), 1);
    }

    #[test]
    fn a_task_whose_owner_froze_while_stopping_it_is_counted_once() {
        let tenures = tenures(&history(), ["+s1:2@12", "+s1:1@0 ~s1:1@5 -s1:1@20", "+s2:3@9"]);
        assert_eq!([4.0, 6.0, 10.0, 15.0].map(|at| coming(&tenures, 0, at)), [0, 1, 1, 0]);
    }
}
