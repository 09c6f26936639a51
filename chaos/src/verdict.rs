//! This module requires full recovery once the faults have healed, and gathers all that the checkers found.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use serde_json::json;
use testbed::checker::Fault;
use testbed::owners::Tenures;
use testbed::wait;

use crate::output::Output;
use crate::soak::Soak;
use crate::stage::{PATIENCE, Stage, ZONES};

pub struct Verdict {
    /// Instances, by kind.
    pub damage: BTreeMap<&'static str, Vec<String>>,
    pub tenures: Tenures,
    /// Each node has a log.
    pub logs: Vec<String>,
    pub summary: String,
}

pub fn reach(stage: &Stage) -> Verdict {
    let (journal, healed) = (&stage.journal, Instant::now());
    let has_recovered = journal.attempt(|| recover(stage));
    let recovery = healed.elapsed().as_secs_f64();

    let mut damage = BTreeMap::<_, Vec<_>>::new();
    journal.attempt(|| {
        let mut load = stage.load.lock();
        load.stop();
        let truth = load.truth();
        for (output, pipeline) in stage.outputs.iter().zip(stage.pipelines.lock().iter()) {
            for fault in output.faults_once_settled(&truth) {
                damage
                    .entry(kind(&fault))
                    .or_default()
                    .push(format!("{}: {fault:?}", pipeline.name()));
            }
            if let Output::Table(audit) = output {
                let broken = audit.broken_rules().into_iter();
                damage
                    .entry("broken rules of Iceberg's format 3")
                    .or_default()
                    .extend(broken.map(|rule| format!("{}: {rule}", pipeline.name())));
            }
        }
    });
    let mut tables = String::new();
    if let Some(life) = &stage.life {
        journal.attempt(|| {
            damage.insert(
                "tables that differ from their source",
                life.differences_once_settled(stage),
            );
            damage.insert("pipelines that `verify` does not pass", life.failures_to_verify(stage));
            tables = format!(" {}", life.summary());
        });
    }
    let logs: Vec<_> = stage
        .nodes
        .iter()
        .map(|node| node.lock().tailrace.process.log())
        .collect();
    let history = journal.history.lock();
    let tenures = history.tenures(&logs);
    damage.extend([
        ("overlapping owners", history.overlaps(&tenures)),
        ("needless moves", history.needless_moves(&tenures)),
        ("panics", crate::journal::panics(&logs).collect()),
        ("failures to recover", journal.mishaps.lock().clone()),
    ]);
    damage.retain(|_, instances| !instances.is_empty());

    let summary = format!(
        "{} faults and edits in {:.0} s, {} changes and copied rows checked, {} changes of owner; {}.{tables}",
        journal.episodes.lock().len(),
        history.now(),
        stage.outputs.iter().map(|output| output.progress().0).sum::<usize>(),
        tenures
            .values()
            .flat_map(|it| it.windows(2))
            .filter(|pair| pair[0].node != pair[1].node)
            .count(),
        if has_recovered {
            format!("recovered {recovery:.0} s after the last healed")
        } else {
            "no recovery".into()
        }
    );
    Verdict {
        damage,
        tenures,
        logs,
        summary,
    }
}

/// Every node is up, the tasks are evenly spread, and each delivers what is being written now.
fn recover(stage: &Stage) {
    stage
        .nodes
        .iter()
        .for_each(|node| node.lock().tailrace.process.assert_running());
    let (count, healed) = (stage.task_count(), Instant::now());
    wait::eventually_within(PATIENCE, "the cluster has recovered", || {
        stage.is_whole()?;
        let (tasks, nodes) = (stage.list("tasks")?, stage.list("nodes")?);
        let unwell: Vec<_> = tasks.iter().filter(|task| task["state"] != "running").collect();
        if tasks.len() != count || !unwell.is_empty() {
            return Err(format!("of {} tasks, these do not run: {}", tasks.len(), json!(unwell)));
        }
        let fair = (count / ZONES.len()) as u64..=count.div_ceil(ZONES.len()) as u64;
        if !nodes
            .iter()
            .all(|node| node["tasks"].as_u64().is_some_and(|tasks| fair.contains(&tasks)))
        {
            return Err(format!("the tasks are not evenly spread: {}", json!(nodes)));
        }
        match stage
            .outputs
            .iter()
            .position(|output| output.progress().1 >= healed.elapsed())
        {
            Some(index) => Err(format!(
                "pipeline {} has not caught up",
                stage.pipelines.lock()[index].name()
            )),
            None => Ok(()),
        }
    });
}

fn kind(fault: &Fault) -> &'static str {
    match fault {
        Fault::Lost { .. } => "lost changes",
        Fault::Repeated { .. } => "repeated changes",
        Fault::Reordered { .. } => "reordered changes",
        Fault::NeverCommitted { .. } => "changes that were never committed",
        Fault::WrongRow { .. } | Fault::WrongTombstone { .. } => "wrong records",
    }
}

impl Verdict {
    pub fn add_soak(&mut self, soak: &Soak) {
        self.summary += &soak.summary();
        let growth = soak.growth();
        if !growth.is_empty() {
            self.damage.insert("resources that grow", growth);
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.summary)?;
        if self.damage.is_empty() {
            return writeln!(
                f,
                "PASSED: each change once and in order, one owner at a time, and no needless move."
            );
        }
        for (kind, instances) in &self.damage {
            writeln!(f, "FAILED: {} {kind}", instances.len())?;
            instances
                .iter()
                .take(10)
                .try_for_each(|instance| writeln!(f, "  {instance}"))?;
        }
        Ok(())
    }
}
