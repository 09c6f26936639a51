//! These histories show how soon a lost node's tasks run again with the default timing, and what that timing bears.
//! Time is simulated, so the bounds hold on any machine.

use rand::{random_range, seq::IndexedRandom};

use super::{cases::cluster_with, faults::Fault, runner::check_seeds, world::World};
use crate::Timing;

const TASKS: usize = 6;

fn tasks_running_beside(world: &World, victim: usize) -> usize {
    let others = world.hosts.iter().filter(|host| host.index != victim);
    let processes = others.flat_map(|host| &host.process);
    processes.map(|process| process.data_plane.running.len()).sum()
}

fn lose(world: &mut World, victim: usize, faults: &[Fault]) {
    world.checker.bystanders = (0..world.hosts.len()).filter(|index| *index != victim).collect();
    world.run_for(random_range(1..1000));
    let _lost = world.inflict(*faults.choose(&mut rand::rng()).unwrap(), &[victim]);
}

#[test]
fn the_tasks_of_a_lost_follower_or_leader_run_again_soon_after_one_lease() {
    check_seeds(20, || {
        let (mut world, leader, follower) = cluster_with("abc", Timing::default());
        let victim = if rand::random() { leader } else { follower };
        lose(&mut world, victim, &[Fault::Crash, Fault::Freeze, Fault::PowerLoss]);
        world.run_for(3300);
        assert_eq!(tasks_running_beside(&world, victim), TASKS);
    });
}

/// The new leader may be the voter that the old one stopped reaching long before it stopped granting its own lease.
#[test]
fn a_former_leader_is_timed_by_the_voter_that_heard_it_last() {
    check_seeds(20, || {
        let (mut world, leader, follower) = cluster_with("abc", Timing::default());
        let _cut = world.inflict(Fault::CutFrom(follower), &[leader]);
        world.run_for(random_range(1000..1500));
        let _lost = world.inflict(Fault::Partition, &[leader]);
        world.run_for(7000);
        assert_eq!(tasks_running_beside(&world, leader), TASKS);
    });
}

#[test]
fn an_election_on_slow_disks_and_links_costs_no_other_node_its_lease() {
    check_seeds(20, || {
        let (mut world, leader, follower) = cluster_with("abc", Timing::default());
        let _slow = world.inflict(Fault::SlowLinks(50), &[follower]);
        for host in &mut world.hosts {
            host.disk_delay = 100;
        }
        lose(&mut world, leader, &[Fault::PowerLoss]);
        world.run_for(4000);
    });
}

#[test]
fn nodes_that_stall_for_up_to_a_second_again_and_again_keep_their_leases() {
    check_seeds(10, || {
        let (mut world, _, _) = cluster_with("abc", Timing::default());
        world.checker.bystanders = (0..3).collect();
        for _ in 0..10 {
            let stalled: Vec<_> = (0..3).filter(|_| rand::random()).collect();
            let stall = world.inflict(Fault::Freeze, &stalled);
            world.run_for(random_range(300..=1000));
            world.heal_with(stall, false);
            world.run_for(random_range(400..1000));
        }
    });
}
