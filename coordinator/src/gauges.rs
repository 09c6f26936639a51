//! This module publishes the control plane's metrics. Those of the whole cluster come from the leader and are zero
//! elsewhere, so that a sum over nodes is right.

use std::{collections::BTreeMap, time::Duration};

use metrics::{counter, describe_counter, describe_gauge, gauge};
use tailrace_proto::TABLE_STATES;

use crate::{
    Worker,
    leader::{Condition, LeaderWatcher, PipelineCounts, TaskCounts},
    raft,
    state::MoveReason,
};

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn publish(watcher: LeaderWatcher, worker: Worker, zone: String) {
    describe();
    let context = &watcher.context;
    let set = |name: &'static str, value: u64| gauge!(name, "zone" => zone.clone()).set(value as f64);
    let (mut pipelines, mut task_counts) = (BTreeMap::new(), TaskCounts::default());
    let mut moves_seen = [0; MoveReason::ALL.len()];
    loop {
        let raft = raft::metrics(&context.raft);
        let leader_state = watcher.current();
        set("tailrace_raft_is_leader", leader_state.is_some().into());
        set("tailrace_raft_term", raft.current_term);
        set("tailrace_raft_last_log_index", raft.last_log_index.unwrap_or(0));
        set("tailrace_raft_applied_index", raft.last_applied.map_or(0, |id| id.index));
        set("tailrace_raft_snapshot_index", raft.snapshot.map_or(0, |id| id.index));
        // A node that does not follow the log knows the voters only from the leader.
        let told = Some(context.peers.voters().borrow().len()).filter(|voters| *voters > 0);
        set("tailrace_raft_voters", told.unwrap_or(raft.membership_config.voter_ids().count()) as u64);
        set("tailrace_lease_held", context.lease.is_held().into());
        set("tailrace_stored_format", worker.format().into());
        gauge!("tailrace_build_info", "version" => context.version.name.clone(), "zone" => zone.clone()).set(1);

        task_counts.update(leader_state.clone()).await;
        let previous = std::mem::replace(&mut pipelines, task_counts.counts.clone());
        let none = PipelineCounts::default();
        let gone = previous.keys().filter(|name| !pipelines.contains_key(*name)).map(|name| (name, &none));
        for (name, counts) in gone.chain(&pipelines) {
            publish_counts(name, &zone, counts);
        }

        {
            let state = context.replica.read();
            let nodes = state.nodes().values().filter(|_| leader_state.is_some());
            set("tailrace_nodes_up", nodes.clone().filter(|node| node.session.is_some()).count() as u64);
            set("tailrace_nodes_lost", nodes.filter(|node| node.lost).count() as u64);
            for (reason, seen) in MoveReason::ALL.into_iter().zip(&mut moves_seen) {
                let total = state.move_total(reason);
                let new = total.saturating_sub(std::mem::replace(seen, total));
                // What a new leader has just read from the log was counted by the one that wrote it.
                let own = leader_state
                    .as_ref()
                    .map_or(0, |leader_state| total.saturating_sub(leader_state.inherited_moves(reason)));
                counter!("tailrace_task_moves_total", "reason" => reason.name(), "zone" => zone.clone())
                    .increment(new.min(own));
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn publish_counts(pipeline: &str, zone: &str, PipelineCounts { intended, by_condition, tables }: &PipelineCounts) {
    let labels = [("pipeline", pipeline.to_owned()), ("zone", zone.to_owned())];
    gauge!("tailrace_tasks_intended", &labels).set(*intended as f64);
    gauge!("tailrace_tasks_running", &labels).set(by_condition[Condition::Running as usize] as f64);
    for (state, tasks) in Condition::NAMES.into_iter().zip(by_condition) {
        gauge!("tailrace_tasks", "pipeline" => pipeline.to_owned(), "state" => state, "zone" => zone.to_owned())
            .set(*tasks as f64);
    }
    for (state, tables) in TABLE_STATES.into_iter().zip(tables) {
        gauge!("tailrace_tables", "pipeline" => pipeline.to_owned(), "state" => state, "zone" => zone.to_owned())
            .set(*tables as f64);
    }
}

fn describe() {
    describe_gauge!("tailrace_raft_is_leader", "1 on the node that leads.");
    describe_gauge!("tailrace_raft_term", "The Raft term, which rises with each election.");
    describe_gauge!("tailrace_raft_last_log_index", "The last entry in this node's Raft log.");
    describe_gauge!("tailrace_raft_applied_index", "The last entry that this node has applied.");
    describe_gauge!("tailrace_raft_snapshot_index", "The last entry in this node's snapshot.");
    describe_gauge!("tailrace_raft_voters", "How many nodes vote.");
    describe_gauge!("tailrace_lease_held", "1 while this node may run tasks.");
    describe_gauge!("tailrace_stored_format", "The format in which this node writes what others may read.");
    describe_gauge!("tailrace_build_info", "1, with this node's version as a label.");
    describe_gauge!("tailrace_tasks_intended", "Tasks that should be running. From the leader.");
    describe_gauge!("tailrace_tasks_running", "Tasks that are making progress or caught up. From the leader.");
    describe_gauge!("tailrace_tasks", "Tasks in each state. From the leader.");
    describe_gauge!("tailrace_tables", "Tables in each state but streaming, summed over tasks. From the leader.");
    describe_gauge!("tailrace_nodes_up", "Nodes with a session. From the leader.");
    describe_gauge!("tailrace_nodes_lost", "Nodes whose lease ran out. From the leader.");
    describe_counter!("tailrace_task_moves_total", "Tasks that changed node while this node led.");
}
