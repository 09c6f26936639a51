//! This module publishes the control plane's metrics. Those of the whole cluster come from the leader and are zero
//! elsewhere, so that a sum over nodes is right.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, gauge};
use tailrace_proto::TABLE_STATES;

use crate::{
    Worker,
    leader::{Condition, LeaderState, LeaderWatcher, NodeContext, PipelineCounts, TaskCounts},
    raft,
    state::MoveReason,
};

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn publish(watcher: LeaderWatcher, worker: Worker, zone: String) {
    describe();
    let mut task_counts = TaskCounts::default();
    let mut moves_seen = [0; MoveReason::ALL.len()];
    loop {
        let leader_state = watcher.current();
        publish_node(&watcher.context, &worker, leader_state.is_some(), &zone);

        let previous: Vec<_> = task_counts.counts.keys().cloned().collect();
        task_counts.update(leader_state.clone()).await;
        for gone in previous.iter().filter(|name| !task_counts.counts.contains_key(*name)) {
            publish_counts(gone, &zone, &PipelineCounts::default());
        }
        for (name, counts) in &task_counts.counts {
            publish_counts(name, &zone, counts);
        }

        publish_cluster(&watcher.context, leader_state.as_deref(), &mut moves_seen, &zone);
        tokio::time::sleep(INTERVAL).await;
    }
}

fn set_gauge(name: &'static str, zone: &str, value: u64) {
    gauge!(name, "zone" => zone.to_owned()).set(value as f64);
}

fn publish_node(context: &NodeContext, worker: &Worker, is_leader: bool, zone: &str) {
    let set = |name, value| set_gauge(name, zone, value);
    let raft = raft::metrics(&context.raft);
    set("tailrace_raft_is_leader", u64::from(is_leader));
    set("tailrace_raft_term", raft.current_term);
    set("tailrace_raft_last_log_index", raft.last_log_index.unwrap_or(0));
    set(
        "tailrace_raft_applied_index",
        raft.last_applied.map_or(0, |id| id.index),
    );
    set("tailrace_raft_snapshot_index", raft.snapshot.map_or(0, |id| id.index));
    // A node that does not follow the log knows the voters only from the leader.
    let from_leader = context.peers.voters().borrow().len();
    let voters = if from_leader > 0 {
        from_leader
    } else {
        raft.membership_config.voter_ids().count()
    };
    set("tailrace_raft_voters", voters as u64);
    set("tailrace_lease_held", u64::from(context.lease.is_held()));
    set("tailrace_stored_format", u64::from(worker.format()));
    gauge!("tailrace_build_info", "version" => context.version.name.clone(), "zone" => zone.to_owned()).set(1);
}

fn publish_cluster(context: &NodeContext, leader_state: Option<&LeaderState>, moves_seen: &mut [u64], zone: &str) {
    let state = context.replica.read();
    let (mut up, mut lost) = (0, 0);
    if leader_state.is_some() {
        up = state.nodes().values().filter(|node| node.session.is_some()).count();
        lost = state.nodes().values().filter(|node| node.lost).count();
    }
    set_gauge("tailrace_nodes_up", zone, up as u64);
    set_gauge("tailrace_nodes_lost", zone, lost as u64);

    for (reason, seen) in MoveReason::ALL.into_iter().zip(moves_seen) {
        let total = state.move_total(reason);
        let new = total.saturating_sub(*seen);
        *seen = total;
        // What a new leader has just read from the log was counted by the one that wrote it.
        let own = leader_state.map_or(0, |leader| total.saturating_sub(leader.inherited_moves(reason)));
        let moves = counter!("tailrace_task_moves_total", "reason" => reason.name(), "zone" => zone.to_owned());
        moves.increment(new.min(own));
    }
}

fn publish_counts(
    pipeline: &str,
    zone: &str,
    PipelineCounts {
        intended,
        by_condition,
        tables,
    }: &PipelineCounts,
) {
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
    describe_gauge!(
        "tailrace_raft_last_log_index",
        "The last entry in this node's Raft log."
    );
    describe_gauge!(
        "tailrace_raft_applied_index",
        "The last entry that this node has applied."
    );
    describe_gauge!(
        "tailrace_raft_snapshot_index",
        "The last entry in this node's snapshot."
    );
    describe_gauge!("tailrace_raft_voters", "How many nodes vote.");
    describe_gauge!("tailrace_lease_held", "1 while this node may run tasks.");
    describe_gauge!(
        "tailrace_stored_format",
        "The format in which this node writes what others may read."
    );
    describe_gauge!("tailrace_build_info", "1, with this node's version as a label.");
    describe_gauge!(
        "tailrace_tasks_intended",
        "Tasks that should be running. From the leader."
    );
    describe_gauge!(
        "tailrace_tasks_running",
        "Tasks that are making progress or caught up. From the leader."
    );
    describe_gauge!("tailrace_tasks", "Tasks in each state. From the leader.");
    describe_gauge!(
        "tailrace_tables",
        "Tables in each state but streaming, summed over tasks. From the leader."
    );
    describe_gauge!("tailrace_nodes_up", "Nodes with a session. From the leader.");
    describe_gauge!("tailrace_nodes_lost", "Nodes whose lease ran out. From the leader.");
    describe_counter!(
        "tailrace_task_moves_total",
        "Tasks that changed node while this node led."
    );
}
