//! This module checks that a cluster is whole and at rest.

use std::collections::{BTreeMap, BTreeSet};

use super::world::World;
use crate::{NodeId, leader::NodeContext, raft, state::ClusterState};

/// This function says what is amiss, if anything is.
pub fn check(world: &mut World) -> Result<(), String> {
    let mut hosts = BTreeMap::new();
    for host in &mut world.hosts {
        require(host.holds_lease(world.now), || format!("n{} has no lease", host.index))?;
        hosts.insert(host.context().ok_or("a node is starting")?.peers.node(), host.index);
    }
    let leader = world.hosts[world.leader().ok_or("there is no leader")?]
        .context()
        .unwrap();
    let state = leader.replica.read().clone();
    require(state.nodes().keys().eq(hosts.keys()), || {
        "other nodes are listed than those that are up".to_owned()
    })?;
    check_raft(world, leader, &hosts)?;
    check_tasks(world, &state, &hosts)
}

fn check_raft(world: &World, leader: &NodeContext, hosts: &BTreeMap<NodeId, usize>) -> Result<(), String> {
    let metrics = raft::metrics(&leader.raft);
    let membership = metrics.membership_config.membership();
    require(membership.get_joint_config().len() == 1, || {
        "the voters are changing".to_owned()
    })?;
    let (voters, members) = (membership.voter_ids().count(), membership.nodes().count());
    let allowed: &[usize] = if hosts.len() < 3 { &[1] } else { &[3, 5] };
    require(allowed.contains(&voters), || format!("{voters} nodes vote"))?;
    let drained = leader
        .replica
        .read()
        .nodes()
        .values()
        .filter(|node| node.drained)
        .count();
    let fewest = world.timing.replicas.min(hosts.len());
    require((fewest..=fewest.max(voters) + drained).contains(&members), || {
        format!("{members} nodes follow the log")
    })?;
    for (id, _) in membership.nodes() {
        let index = *hosts.get(id).ok_or("a node that is gone is still a member")?;
        let applied = raft::metrics(&world.hosts[index].context().unwrap().raft).last_applied;
        require(applied.map(|id| id.index) == metrics.last_log_index, || {
            format!("n{index} lags behind the log")
        })?;
    }
    Ok(())
}

fn check_tasks(world: &World, state: &ClusterState, hosts: &BTreeMap<NodeId, usize>) -> Result<(), String> {
    let (mut running, mut loads) = (BTreeSet::new(), BTreeSet::new());
    for (id, &index) in hosts {
        let (node, data_plane) = (
            &state.nodes()[id],
            &world.hosts[index].process.as_ref().unwrap().data_plane,
        );
        let session = data_plane
            .assignments
            .session
            .as_ref()
            .filter(|session| state.is_live(*id, session));
        let session = session.ok_or_else(|| format!("n{index} has a session that has ended"))?;
        for (key, run) in &data_plane.running {
            let is_current = state.owns(session, key, run.epoch) && !state.tasks()[key].assignment.stop;
            require(is_current, || format!("n{index} still runs {key}"))?;
            running.insert(key);
        }
        require(!node.is_leaving(), || format!("n{index} is leaving"))?;
        if node.drained {
            require(data_plane.running.is_empty(), || {
                format!("n{index} is drained and has tasks")
            })?;
        } else {
            loads.insert(data_plane.running.len());
        }
    }
    let spread = loads.last().zip(loads.first()).map_or(0, |(most, least)| most - least);
    require(spread <= 1, || format!("the nodes are uneven: {loads:?}"))?;

    for (name, pipeline) in state.pipelines() {
        require(!pipeline.deleting, || format!("{name} is being deleted"))?;
        let listed = pipeline
            .spec
            .definition
            .split_once(' ')
            .and_then(|(_, count)| count.parse().ok());
        let shards = listed.unwrap_or(*world.parser.topology.lock());
        let (expected, found) = (
            if pipeline.paused { 0 } else { shards },
            running.iter().filter(|key| key.pipeline == *name).count(),
        );
        require(found == expected, || format!("{name} runs {found} tasks of {expected}"))?;
        require(found == 0 || state.unfenced(name).is_empty(), || {
            format!("{name} has writers to fence")
        })?;
    }
    let owned = state.tasks().values().filter(|task| task.owner.is_some()).count();
    require(owned == running.len(), || {
        "a task has an owner that does not run it".to_owned()
    })
}

fn require(holds: bool, objection: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(objection()) }
}
