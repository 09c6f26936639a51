//! What a node has to tell the leader about its tasks. Healthy tasks cause no traffic, however many there are.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use tailrace_proto::{Flow, Release, Releases, Reports, Survey};

use crate::{Assignments, TaskKey, TaskReport, flow, wire};

#[derive(Default)]
pub(super) struct Outbox {
    assignments: Arc<Assignments>,
    reports: HashMap<TaskKey, (u64, TaskReport)>,
    unsent: HashSet<TaskKey>,
    /// Each stays until its task leaves the assignments, which is how the leader acknowledges it.
    releases: HashMap<TaskKey, PendingRelease>,
}

struct PendingRelease {
    epoch: u64,
    is_sent: bool,
}

fn is_current(assignments: &Assignments, key: &TaskKey, epoch: u64) -> bool {
    assignments.tasks.get(key).is_some_and(|assignment| assignment.epoch == epoch)
}

impl Outbox {
    pub fn follow(&mut self, assignments: Arc<Assignments>) {
        self.reports.retain(|key, (epoch, _)| is_current(&assignments, key, *epoch));
        self.unsent.retain(|key| self.reports.contains_key(key));
        self.releases.retain(|key, release| is_current(&assignments, key, release.epoch));
        self.assignments = assignments;
    }

    /// Whether there is something new to send.
    pub fn report(&mut self, key: &TaskKey, epoch: u64, report: TaskReport) -> bool {
        if !is_current(&self.assignments, key, epoch) {
            return false;
        }
        let is_news = match self.reports.get_mut(key) {
            Some((_, last)) => {
                let is_news = (last.state, &last.problem) != (report.state, &report.problem);
                // A task that is starting again, or has failed, may not know its position.
                *last = TaskReport { position: report.position.or(last.position.take()), ..report };
                is_news
            }
            None => self.reports.insert(key.clone(), (epoch, report)).is_none(),
        };
        is_news && self.unsent.insert(key.clone())
    }

    /// Whether there is something new to send.
    pub fn release(&mut self, key: &TaskKey, epoch: u64) -> bool {
        let is_new = is_current(&self.assignments, key, epoch) && !self.releases.contains_key(key);
        if is_new {
            self.releases.insert(key.clone(), PendingRelease { epoch, is_sent: false });
        }
        is_new
    }

    /// For a new stream, whose leader knows nothing. A leader that cannot record a release ends its stream.
    pub fn mark_all_unsent(&mut self) {
        self.unsent = self.reports.keys().cloned().collect();
        self.releases.values_mut().for_each(|release| release.is_sent = false);
    }

    pub fn take_reports(&mut self) -> Option<Reports> {
        let unsent = self.unsent.drain().filter_map(|key| self.reports.get_key_value(&key));
        let reports: Vec<_> = unsent.map(|(key, (epoch, it))| wire::encode_report(key, *epoch, it, false)).collect();
        (!reports.is_empty()).then_some(Reports { reports, survey: None })
    }

    pub fn take_releases(&mut self) -> Option<Releases> {
        let mut releases = Vec::new();
        for (key, release) in self.releases.iter_mut().filter(|(_, release)| !release.is_sent) {
            release.is_sent = true;
            let position = self.reports.get(key).and_then(|(_, report)| report.position.clone());
            releases.push(Release { task: Some(wire::owned_task(key, release.epoch)), position });
        }
        (!releases.is_empty()).then_some(Releases { releases })
    }

    pub fn flow(&self) -> Flow {
        let of_task = |it: &TaskReport| Flow { rows_per_second: it.rows_per_second, max_lag_seconds: it.lag_seconds };
        flow::total(self.reports.values().map(|(_, report)| of_task(report)))
    }

    pub fn answer(&self, survey: &Survey) -> Reports {
        let asked =
            self.reports.iter().filter(|(key, _)| survey.pipeline.as_ref().is_none_or(|it| *it == key.pipeline));
        let reports = asked.map(|(key, (epoch, report))| wire::encode_report(key, *epoch, report, survey.positions));
        Reports { reports: reports.collect(), survey: Some(survey.id) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Assignment, TaskState};

    fn owning(key: &TaskKey, epoch: u64) -> Arc<Assignments> {
        let tasks = [(key.clone(), Arc::new(Assignment { epoch, ..Assignment::default() }))].into();
        Arc::new(Assignments { tasks, ..Assignments::default() })
    }

    #[test]
    fn changes_of_health_are_sent_and_figures_are_not() {
        let (key, mut outbox) = (TaskKey::new("p", "s"), Outbox::default());
        let report = |state, rows| TaskReport { state, rows, position: Some(rows.to_string()), ..Default::default() };
        outbox.follow(owning(&key, 1));
        outbox.report(&key, 1, report(TaskState::Running, 1));
        assert!(outbox.take_reports().is_some());
        outbox.report(&key, 1, report(TaskState::Running, 2));
        assert!(outbox.take_reports().is_none());
        assert_eq!(outbox.answer(&Survey::default()).reports[0].rows, 2);
        outbox.report(&key, 1, report(TaskState::Stalled, 2));
        assert!(outbox.take_reports().is_some());
    }

    #[test]
    fn a_release_is_sent_on_each_stream_until_its_task_is_gone() {
        let (key, mut outbox) = (TaskKey::new("p", "s"), Outbox::default());
        outbox.follow(owning(&key, 2));
        assert!(!outbox.release(&key, 1), "a stale epoch is ignored");
        outbox.release(&key, 2);
        assert!(outbox.take_releases().is_some() && outbox.take_releases().is_none());
        outbox.mark_all_unsent();
        assert!(outbox.take_releases().is_some());
        outbox.follow(owning(&key, 3));
        outbox.mark_all_unsent();
        assert!(outbox.take_releases().is_none());
    }
}
