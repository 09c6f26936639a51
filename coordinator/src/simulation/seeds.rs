//! These histories are drawn from a seed.

#![expect(
    clippy::redundant_closure,
    reason = "the runner finds a test by the name of its closure"
)]

use std::time::Duration;

use rand::{random_range, random_ratio, seq::IndexedRandom};

use super::{
    faults::{ActiveFault, Fault},
    network::Millis,
    operator::Order,
    runner::{check_seeds, simulate},
    world::World,
};
use crate::Timing;

fn pick<T: Clone>(choices: &[T]) -> T {
    choices.choose(&mut rand::rng()).unwrap().clone()
}

fn found(layouts: &[&str], replicas: &[usize]) -> World {
    let timing = Timing {
        move_batch: pick(&[2, 32]),
        voter_grace: Duration::from_secs(pick(&[1, 30])),
        snapshot_every: pick(&[8, 1000]),
        // Even among a few nodes some do not follow the log, as most of a large cluster do not.
        replicas: pick(replicas),
        ..Timing::default()
    };
    let mut world = World::new(pick(layouts), timing);
    world.found(random_range(4..12));
    world
}

/// This function picks the leader, any host, or a zone.
fn victims(world: &World) -> Vec<usize> {
    let any = random_range(0..world.hosts.len());
    match random_range(0..5) {
        0 | 1 => vec![world.leader().unwrap_or(any)],
        2 | 3 => vec![any],
        _ => world
            .hosts
            .iter()
            .filter(|host| host.zone == world.hosts[any].zone)
            .map(|host| host.index)
            .collect(),
    }
}

/// This function picks a time that is shorter than an election, about as long as a lease, or well past it.
fn span() -> Millis {
    random_range(pick(&[50..1500, 1500..4500, 4500..6000, 6000..9000]))
}

fn edit(world: &mut World) {
    let (name, host) = (pick(&["p", "q"]), random_range(0..world.hosts.len()));
    let order = match random_range(0..10) {
        0 | 1 => Order::Apply(name, Some(random_range(1..10))),
        2 => Order::Apply(name, None),
        3 => Order::Pause(name),
        4 => Order::Resume(name),
        5 => Order::Delete("q"),
        6 | 7 => Order::Drain(host),
        8 => Order::Undrain(host),
        _ => return *world.parser.topology.lock() = random_range(0..8),
    };
    order.give_at(&world.hosts[random_range(0..world.hosts.len())]);
}

/// This function takes back the drains, and requires that the cluster takes a new pipeline and comes to rest.
fn recover(world: &mut World) {
    let topology = *world.parser.topology.lock();
    *world.parser.topology.lock() = topology.max(1);
    world.retry_order(Order::Apply("last", Some(2)));
    world.run_until(|world| {
        let leader = world.leader().ok_or("there is no leader")?;
        let state = world.hosts[leader].context().unwrap().replica.read().clone();
        // With every node drained, tasks would rightly have nowhere to run.
        if state
            .nodes()
            .values()
            .all(|node| node.drained || node.session.is_none())
        {
            world.retry_order(Order::Undrain(leader));
        }
        super::recovery::check(world)
    });
    assert!(
        world.hosts.iter().flat_map(|it| &it.process).any(|it| it
            .data_plane
            .assignments
            .pipelines
            .contains_key("last"))
    );
}

/// This function piles faults and edits on top of each other, with or without a quorum left.
fn storm() {
    let mut world = found(
        &["a", "ab", "abc", "abc", "abc", "abc", "abca", "abca", "aabbc"],
        &[3, 4, 7],
    );
    let mut active_faults: Vec<(Millis, ActiveFault)> = Vec::new();
    // A wiped voter is lost until it is replaced, and a cluster does not outlive most of its voters.
    let mut may_wipe = world.hosts.len() >= 3;
    let calm_at = world.now + 10_000;
    while world.now < calm_at || !active_faults.is_empty() {
        if world.now < calm_at && random_ratio(1, 2) {
            edit(&mut world);
        }
        if world.now < calm_at && random_ratio(1, 3) {
            let (fault, hosts) = (any_fault(&world), victims(&world));
            if fault != Fault::Wipe || (hosts.len() == 1 && std::mem::take(&mut may_wipe)) {
                active_faults.push((world.now + span(), world.inflict(fault, &hosts)));
            }
        }
        world.run_for(random_range(pick(&[1..50, 50..1000, 50..1500])));
        let now = world.now;
        for (_, active_fault) in active_faults.extract_if(.., |(until, _)| *until <= now) {
            world.heal(active_fault);
        }
    }
    recover(&mut world);
}

fn any_fault(world: &World) -> Fault {
    use Fault::*;
    let (other, delay) = (random_range(0..world.hosts.len()), pick(&[60, 300, 3000]));
    let of_hosts = [
        Crash,
        PowerLoss,
        Wipe,
        Stop,
        Freeze,
        Freeze,
        SlowDisk(delay),
        SlowTasks(5000),
    ];
    let of_links = [
        Partition,
        Deaf,
        Mute,
        Unreachable,
        CannotCall,
        CutFrom(other),
        SlowLinks(delay),
        SlowCalls(delay),
    ];
    pick(&pick(&[of_hosts, of_links]))
}

/// This function inflicts one fault that leaves a quorum, which no other node may notice.
fn loss_of_a_minority() {
    use Fault::*;
    let mut world = found(&["abc", "abc", "abca", "aabbc"], &[4, 7]);
    world.run_for(random_range(500..1500));
    let (mut hosts, fault) = (
        victims(&world),
        pick(&[Crash, PowerLoss, Wipe, Stop, Freeze, Partition, Deaf, Mute]),
    );
    if fault == Wipe {
        hosts.truncate(1);
    }
    world.checker.bystanders = (0..world.hosts.len()).filter(|index| !hosts.contains(index)).collect();
    let active_fault = world.inflict(fault, &hosts);
    world.run_for(span());
    world.heal(active_fault);
    recover(&mut world);
}

/// Each node restarts in turn, and then the leader is lost. The log grows throughout, so voters' logs often differ.
fn busy_restart() {
    let mut world = found(&["abc", "abca", "aabbc"], &[7]);
    let (count, delay) = (world.hosts.len(), pick(&[5, 20, 60]));
    for host in &mut world.hosts {
        host.disk_delay = delay;
    }
    let all_but = |victim| (0..count).filter(|index| *index != victim).collect();
    let keep_busy_until = |world: &mut World, is_done: &dyn Fn(&mut World) -> bool| {
        let deadline = world.now + 30_000;
        while !is_done(world) {
            assert!(world.now < deadline, "no recovery: a restart does not end");
            let through = pick(&Vec::from_iter(world.checker.bystanders.iter().copied()));
            pick(&[Order::Pause("p"), Order::Resume("p")]).give_at(&world.hosts[through]);
            world.run_for(random_range(10..150));
        }
    };
    for index in 0..count {
        world.checker.bystanders = all_but(index);
        let stop = world.inflict(Fault::Stop, &[index]);
        keep_busy_until(&mut world, &|world| world.hosts[index].process.is_none());
        world.heal(stop);
        keep_busy_until(&mut world, &|world| {
            let now = world.now;
            world.hosts[index].holds_lease(now)
        });
    }
    let leader = world.leader().unwrap();
    world.checker.bystanders = all_but(leader);
    let (_lost, end) = (
        world.inflict(pick(&[Fault::Crash, Fault::Partition]), &[leader]),
        world.now + 5500,
    );
    keep_busy_until(&mut world, &|world| world.now > end);
}

#[test]
fn a_rolling_restart_under_edits_and_then_the_loss_of_the_leader_pause_no_other_node() {
    check_seeds(20, || busy_restart());
}

#[test]
fn a_storm_of_faults_breaks_no_invariant_and_ends_in_recovery() {
    check_seeds(120, || storm());
}

#[test]
fn the_loss_of_a_minority_pauses_no_other_node() {
    check_seeds(80, || loss_of_a_minority());
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    let scenario = || storm();
    let traces = |seeds: std::ops::Range<u64>| seeds.map(|seed| simulate(seed, &scenario).trace).collect::<Vec<_>>();
    let (first, second) = (traces(0..3), traces(0..3));
    assert!(first == second, "the traces differ");
    assert!(first[0] != first[1] && first.iter().all(|trace| trace.contains("digest=")));
}
