//! These histories are spelt out. Some show that the checker can fail, and the others each repeat a weakness that seeds
//! found.

use std::time::Duration;

use super::{
    faults::Fault,
    operator::Order,
    runner::{check_seeds, simulate},
    world::World,
};
use crate::{
    TaskKey, Timing,
    raft::{self, Proposal},
    state::{Command, MoveReason},
};

const SEEDS: u64 = 2;

fn cluster(zones: &str) -> (World, usize, usize) {
    cluster_with(zones, Timing::default())
}

/// The manual advises this lease where disks or links are slow.
fn cluster_with_a_longer_lease(zones: &str) -> (World, usize, usize) {
    let timing = Timing {
        lease: Duration::from_secs(5),
        ..Timing::default()
    };
    cluster_with(zones, timing)
}

pub(super) fn cluster_with(zones: &str, timing: Timing) -> (World, usize, usize) {
    let mut world = World::new(zones, timing);
    world.found(2 * zones.len());
    world.run_for(1000);
    let leader = world.leader().unwrap();
    (world, leader, (leader + 1) % zones.len())
}

fn assert_reports<F: Fn() + Sync>(violation: &str, scenario: F) {
    let outcome = simulate(0, &scenario);
    let verdict = outcome.trace.lines().last().unwrap();
    assert!(!outcome.passed && verdict.starts_with(violation), "{}", outcome.trace);
}

#[test]
fn a_node_that_ignores_its_deadline_is_reported_as_an_overlap() {
    assert_reports("overlap", || {
        let (mut world, _, follower) = cluster("abc");
        world.hosts[follower].context().unwrap().lease.set_alone(true);
        let _cut = world.inflict(Fault::Partition, &[follower]);
        world.run_for(7000);
    });
}

#[test]
fn a_clock_that_is_slower_than_the_margin_allows_is_reported_as_an_overlap() {
    assert_reports("overlap", || {
        let mut world = World::new("abc", Timing::default());
        world.hosts[1].rate = 0.85;
        world.found(6);
        let _frozen = world.inflict(Fault::Freeze, &[1]);
        world.run_for(7000);
    });
}

#[test]
fn a_move_without_cause_is_reported() {
    assert_reports("needless move", || {
        let (mut world, leader, follower) = cluster("abc");
        let context = world.hosts[leader].context().unwrap().clone();
        let to = world.hosts[follower].context().unwrap().peers.node();
        let state = context.replica.read().clone();
        let (key, task) = state.tasks_on(context.peers.node()).next().unwrap();
        let moves = vec![(key.clone(), task.assignment.epoch, to, MoveReason::Balance)];
        let term = raft::metrics(&context.raft).current_term;
        let proposal = Proposal {
            term,
            unix_seconds: 0,
            command: Command::StartMoves { moves },
            audit: None,
        };
        world.hosts[leader]
            .runtime()
            .unwrap()
            .spawn(async move { context.raft.client_write(proposal).await });
        world.run_for(1000);
    });
}

#[test]
fn a_hello_that_arrives_after_its_successor_ends_no_session() {
    check_seeds(SEEDS, || {
        let (mut world, _, node) = cluster("abc");
        world.crash(node);
        let slow = world.inflict(Fault::SlowCalls(3000), &[node]);
        world.start(node);
        world.run_for(1000);
        world.heal(slow);
        // The node gives up on its first stream, and the second is quick.
        world.run_for(1300);
        assert!(world.hosts[node].holds_lease(world.now));

        world.checker.bystanders.insert(node);
        let _slow = world.inflict(Fault::SlowTasks(3000), &[node]);
        world.retry_order(Order::Drain(node));
        world.run_for(2000);
        world.run_until_stable();
    });
}

#[test]
fn a_leader_that_hears_nobody_is_replaced_before_leases_run_out() {
    check_seeds(SEEDS, || {
        let (mut world, leader, _) = cluster("abc");
        world.checker.bystanders = (0..3).filter(|index| *index != leader).collect();
        let deaf = world.inflict(Fault::Deaf, &[leader]);
        world.run_for(7000);
        world.heal(deaf);
        world.run_until_stable();
    });
}

#[test]
fn a_leader_that_hears_nobody_is_replaced_in_time_on_a_busy_machine_too() {
    check_seeds(10, || {
        let (mut world, leader, follower) = cluster_with_a_longer_lease("abc");
        world.checker.bystanders = (0..3).filter(|index| *index != leader).collect();
        let _slow = world.inflict(Fault::SlowLinks(150), &[follower]);
        for host in &mut world.hosts {
            host.disk_delay = 100;
        }
        world.run_for(rand::random_range(1000..1500));
        let _deaf = world.inflict(Fault::Deaf, &[leader]);
        world.run_for(1000);
        let context = world.hosts[leader].context().unwrap();
        assert!(
            context.peers.is_silent(raft::metrics(&context.raft).current_term),
            "it still sends heartbeats"
        );
        world.run_for(6000);
    });
}

#[test]
fn an_election_that_is_slow_to_finish_is_not_undone_by_the_next() {
    check_seeds(20, || {
        let (mut world, leader, follower) = cluster_with_a_longer_lease("abc");
        world.checker.bystanders = (0..3).filter(|index| *index != leader).collect();
        let _slow = world.inflict(Fault::SlowLinks(150), &[follower]);
        for host in &mut world.hosts {
            host.disk_delay = 300;
        }
        world.run_for(rand::random_range(1000..1500));
        let _lost = world.inflict(Fault::PowerLoss, &[leader]);
        world.run_for(6000);
    });
}

#[test]
fn a_drained_leader_is_followed_in_the_next_term_on_a_busy_machine_too() {
    check_seeds(10, || {
        let (mut world, leader, follower) = cluster("abca");
        let term = |world: &World| raft::metrics(&world.hosts[leader].context().unwrap().raft).current_term;
        let before = term(&world);
        world.checker.bystanders = (0..4).collect();
        let _slow = world.inflict(Fault::SlowLinks(100), &[follower]);
        for host in &mut world.hosts {
            host.disk_delay = 300;
        }
        world.retry_order(Order::Drain(leader));
        world.run_until(|world| {
            world
                .leader()
                .filter(|it| *it != leader)
                .map(drop)
                .ok_or("it leads on".to_owned())
        });
        world.run_for(6000);
        assert_eq!(term(&world), before + 1);
    });
}

#[test]
fn a_leader_whose_heir_is_lost_in_the_transfer_is_replaced_before_leases_run_out() {
    check_seeds(10, || {
        let (mut world, leader, _) = cluster("abca");
        Order::Drain(leader).give_at(&world.hosts[leader]);
        let successor = loop {
            assert!(world.now < 20_000, "no heir is chosen");
            world.run_for(1);
            if let Some(successor) = world.hosts[leader]
                .watcher()
                .unwrap()
                .current()
                .and_then(|it| it.successor())
            {
                break world
                    .hosts
                    .iter()
                    .position(|host| host.context().unwrap().peers.node() == successor)
                    .unwrap();
            }
        };
        world.checker.bystanders = (0..4).filter(|index| *index != successor).collect();
        let lost = world.inflict(Fault::PowerLoss, &[successor]);
        world.run_for(7000);
        world.heal(lost);
        world.run_until_stable();
    });
}

#[test]
fn a_burst_of_writes_to_a_slow_disk_unseats_no_leader() {
    check_seeds(SEEDS, || {
        let (mut world, _, follower) = cluster("abc");
        let metrics = |world: &World| raft::metrics(&world.hosts[follower].context().unwrap().raft);
        let before = metrics(&world);
        world.checker.bystanders = (0..3).collect();
        for host in &mut world.hosts {
            host.disk_delay = 60;
        }
        // There are so many calls that some give up while they wait their turn.
        for _ in 0..600 {
            Order::Resume("p").give_at(&world.hosts[follower]);
            world.run_for(2);
        }
        world.run_for(16_000);
        assert_eq!(metrics(&world).current_term, before.current_term);
        assert!(metrics(&world).last_log_index >= before.last_log_index.map(|index| index + 150));
    });
}

#[test]
fn a_new_leader_sends_old_entries_only_to_a_follower_that_lacks_them() {
    const ENTRIES: usize = 60;
    const ENTRY_BYTES: usize = 100_000;
    check_seeds(SEEDS, || {
        let (mut world, leader, absent) = cluster("abcab");
        world.crash(absent);
        let raft = world.hosts[leader].context().unwrap().raft.clone();
        let term = raft::metrics(&raft).current_term;
        for _ in 0..ENTRIES {
            let (task, position) = (TaskKey::new("gone", "s0"), "x".repeat(ENTRY_BYTES));
            let command = Command::StoreCheckpoint {
                task,
                epoch: 1,
                position,
            };
            let (raft, proposal) = (
                raft.clone(),
                Proposal {
                    term,
                    unix_seconds: 0,
                    command,
                    audit: None,
                },
            );
            world.hosts[leader]
                .runtime()
                .unwrap()
                .spawn(async move { raft.client_write(proposal).await });
            world.run_for(20);
        }
        let entries_sent_since = |world: &World, before| (world.network().bytes() - before) / ENTRY_BYTES;

        world.crash(leader);
        world.run_until(|world| world.leader().map(drop).ok_or("nobody leads".to_owned()));
        let before = world.network().bytes();
        world.run_for(1000);
        // The entries that share a message with the new leader's first entry go again, to each of the three.
        assert!(
            entries_sent_since(&world, before) < 20,
            "{}",
            entries_sent_since(&world, before)
        );

        let before = world.network().bytes();
        world.start(absent);
        world.start(leader);
        world.run_until_stable();
        assert!(entries_sent_since(&world, before) >= ENTRIES);
    });
}

#[test]
fn a_follower_that_hears_nobody_unseats_no_leader() {
    check_seeds(SEEDS, || {
        let (mut world, leader, follower) = cluster("abc");
        let term = |world: &World| raft::metrics(&world.hosts[leader].context().unwrap().raft).current_term;
        let before = term(&world);
        world.checker.bystanders = (0..3).filter(|index| *index != follower).collect();
        let deaf = world.inflict(Fault::Deaf, &[follower]);
        world.run_for(7000);
        assert_eq!(term(&world), before);
        world.heal(deaf);
        world.run_until_stable();
    });
}

fn a_slow_leader_costs_nobody_a_lease(fault: Fault) {
    let (mut world, leader, _) = cluster("abca");
    world.checker.bystanders = (0..4).collect();
    let slow = world.inflict(fault, &[leader]);
    world.run_for(40_000);
    world.heal(slow);
    world.run_until_stable();
}

#[test]
fn heartbeats_that_take_longer_than_their_interval_still_renew_leases() {
    check_seeds(SEEDS, || a_slow_leader_costs_nobody_a_lease(Fault::SlowCalls(300)));
}

#[test]
fn round_trips_that_vary_as_on_a_busy_machine_still_renew_leases() {
    check_seeds(SEEDS, || a_slow_leader_costs_nobody_a_lease(Fault::SlowLinks(300)));
}

#[test]
fn nodes_that_do_not_follow_the_log_find_the_next_leader_in_time() {
    check_seeds(SEEDS, || {
        let (mut world, leader, _) = cluster("abcabcabcabc");
        let metrics = world
            .hosts
            .iter()
            .map(|host| raft::metrics(&host.context().unwrap().raft));
        let applied: Vec<_> = metrics.map(|metrics| metrics.last_applied).collect();
        assert_eq!(
            applied.iter().filter(|it| **it == applied[leader]).count(),
            world.timing.replicas
        );

        world.checker.bystanders = (0..12).filter(|index| *index != leader).collect();
        let _lost = world.inflict(Fault::PowerLoss, &[leader]);
        world.run_for(5500);
    });
}

#[test]
fn a_writer_that_every_node_fences_takes_one_log_entry() {
    check_seeds(SEEDS, || {
        let (mut world, leader, follower) = cluster("abcab");
        let entries = |world: &World| raft::metrics(&world.hosts[leader].context().unwrap().raft).last_log_index;
        let before = entries(&world).unwrap();
        world.crash(follower);
        world.start(follower);
        world.run_until_stable();
        assert_eq!(
            entries(&world),
            Some(before + 2),
            "one opens the session, and one records the fence"
        );
    });
}

#[test]
fn a_sole_voter_that_is_cut_off_while_it_passes_its_vote_on_still_elects_its_heir() {
    check_seeds(SEEDS, || {
        let (mut world, leader, successor) = cluster("ab");
        let voter_sets = |world: &World, index: usize| {
            let metrics = raft::metrics(&world.hosts[index].context().unwrap().raft);
            metrics.membership_config.membership().get_joint_config().len()
        };
        Order::Drain(leader).give_at(&world.hosts[leader]);
        while voter_sets(&world, successor) == 1 {
            assert!(world.now < 10_000, "the voters do not change");
            world.run_for(1);
        }
        let mute = world.inflict(Fault::Mute, &[leader]);
        world.run_for(3000);
        assert_eq!(
            [leader, successor].map(|index| voter_sets(&world, index)),
            [1, 2],
            "only the leader has the change's end"
        );
        // By now the successor has stood, so it takes no more entries from the old leader.
        world.heal_with(mute, true);
        world.run_until_stable();
    });
}
