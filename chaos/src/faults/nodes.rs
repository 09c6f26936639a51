//! Faults of nodes and their machines.

use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use testbed::owners::Subject;
use testbed::wait;

use super::{LEASE, edits};
use crate::journal::Excuse;
use crate::network::{Effect, Party};
use crate::node::Node;
use crate::schedule::Step;
use crate::stage::{PATIENCE, Stage, ZONES};

pub fn kill(stage: &Stage, step: &Step) -> String {
    kill_node(stage, step.target(ZONES.len()), step.length)
}

pub fn freeze(stage: &Stage, step: &Step) -> String {
    freeze_node(stage, step.target(ZONES.len()), step.length)
}

pub fn leader_loss(stage: &Stage, step: &Step) -> String {
    let leader = wait::eventually_within(PATIENCE, "there is a leader", || stage.leader().ok_or("none".into()));
    [kill_node, freeze_node][step.variant(2)](stage, leader, step.length)
}

pub fn zone_loss(stage: &Stage, step: &Step) -> String {
    let (broker, zone) = (step.target(3), ZONES[step.target(3)]);
    let mut nodes: Vec<_> = (0..ZONES.len())
        .filter(|node| ZONES[*node] == zone)
        .map(|it| seize(stage, it))
        .collect();
    let mut brokers = stage.brokers.lock();
    let shards = stage.shards.iter().map(|shard| shard.lock());
    let mut hosts: Vec<_> = shards
        .filter_map(|shard| shard.host_in(zone).map(|host| (shard, host)))
        .collect();

    nodes.iter_mut().for_each(|(node, _)| node.kill(&stage.journal));
    brokers[broker].kill();
    hosts
        .iter_mut()
        .for_each(|(shard, host)| shard.lose(*host, &stage.load.lock(), || {}));
    sleep(step.length);
    nodes.iter_mut().for_each(|(node, _)| node.start_again());
    drop(nodes);
    hosts.iter_mut().for_each(|(shard, host)| shard.start_again(*host));
    brokers[broker].start_again();
    format!("zone {zone}")
}

/// No task may move for this.
pub fn clock_jump(stage: &Stage, step: &Step) -> String {
    let (node, days) = (
        stage.nodes[step.target(ZONES.len())].lock(),
        [-400, -1, 1, 400][step.variant(4)],
    );
    node.set_clock_offset(days);
    sleep(step.length);
    node.set_clock_offset(0);
    format!("node {}, by {days} days", node.index)
}

pub fn full_disk(stage: &Stage, step: &Step) -> String {
    let (mut node, _excuse) = seize(stage, step.target(ZONES.len()));
    node.set_disk_full(true);
    wait::eventually_within(PATIENCE, "the node with the full disk exits", || {
        // A quiet cluster writes nothing.
        edits::change_limit(stage, 0, 5000 + stage.journal.now() as usize);
        node.tailrace.process.exit_status().ok_or("it runs".into())
    });
    stage.journal.history.lock().died(node.index);
    node.tailrace.logged("No space left on device");
    // A supervisor would start it again.
    node.tailrace.start_again();
    node.tailrace.logged("No space left on device");
    assert!(
        !node.tailrace.process.log().contains("empty the folder"),
        "a full disk is no reason to wipe it"
    );
    assert!(
        !node.tailrace.process.wait().success(),
        "a node that cannot write must exit with a failure"
    );
    sleep(step.length);
    node.set_disk_full(false);
    node.start_again();
    format!("node {}", node.index)
}

pub fn wipe(stage: &Stage, step: &Step) -> String {
    // Two of three voters lost for good are more than any cluster survives, so the last wipe must be made up for.
    wait::eventually_within(PATIENCE, "the cluster is whole", || stage.is_whole());
    let (mut node, _excuse) = seize(stage, step.target(ZONES.len()));
    node.kill(&stage.journal);
    node.wipe();
    sleep(step.length);
    node.start_again();
    wait::eventually_within(PATIENCE, "the wiped node has taken its old place", || stage.is_whole());
    format!("node {}", node.index)
}

pub fn rolling_restart(stage: &Stage, _: &Step) -> String {
    for (index, node) in stage.nodes.iter().enumerate() {
        let (mut node, _excuse) = (node.lock(), stage.journal.excuse(Subject::Node(index), Duration::ZERO));
        node.stop(&stage.journal);
        node.start_again();
        wait::eventually_within(PATIENCE, "the node is ready", || match node.tailrace.get("/readyz") {
            (200, _) => Ok(()),
            (_, why) => Err(why),
        });
    }
    "every node".into()
}

pub fn drain(stage: &Stage, step: &Step) -> String {
    let (node, _excuse) = seize(stage, step.target(ZONES.len()));
    stage.insist(&["drain", &stage.addresses[node.index], "--no-wait"]);
    sleep(step.length);
    stage.insist(&["undrain", &stage.addresses[node.index]]);
    format!("node {}", node.index)
}

pub fn zombie_commit(stage: &Stage, step: &Step) -> String {
    let (mut node, _excuse) = seize(stage, step.target(ZONES.len()));
    let rule = stage
        .network
        .impose(Effect::DelayCommit, vec![(Party::Node(node.index), Party::Broker)]);
    let start = Instant::now();
    while rule.hits() == 0 && start.elapsed() < LEASE {
        sleep(Duration::from_millis(10));
    }
    node.kill(&stage.journal);
    sleep(step.length);
    let detail = format!("node {}, with {} commits held", node.index, rule.hits());
    drop(rule);
    node.start_again();
    detail
}

fn kill_node(stage: &Stage, index: usize, length: Duration) -> String {
    let (mut node, _excuse) = seize(stage, index);
    node.kill(&stage.journal);
    sleep(length);
    node.start_again();
    format!("node {index} is killed")
}

fn freeze_node(stage: &Stage, index: usize, length: Duration) -> String {
    let (mut node, _excuse) = seize(stage, index);
    node.freeze_while(&stage.journal, || sleep(length));
    format!("node {index} is frozen")
}

fn seize(stage: &Stage, index: usize) -> (MutexGuard<'_, Node>, Excuse<'_>) {
    (
        stage.nodes[index].lock(),
        stage.journal.excuse(Subject::Node(index), LEASE),
    )
}
