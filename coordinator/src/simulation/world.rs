//! The world holds the hosts, the network between them, and the time that they share.

use std::sync::Arc;

use openraft::ServerState;
use tracing::info;

use super::{
    checker::Checker,
    host::{self, Disk, Host},
    network::{Millis, Network},
    operator::{FakeParser, Order},
    recovery,
    transport::{Transport, address},
};
use crate::{Timing, raft};

/// A cluster without faults may take this long over anything.
const TIME_LIMIT: Millis = 60_000;

pub struct World {
    pub now: Millis,
    pub hosts: Vec<Host>,
    pub timing: Timing,
    pub parser: Arc<FakeParser>,
    pub checker: Checker,
    transport: Transport,
}

impl World {
    /// This function makes one host for each letter, which is its zone. None is started.
    pub fn new(zones: &str, timing: Timing) -> Self {
        let host = |(index, zone): (usize, char)| Host {
            index,
            zone: zone.to_string(),
            // The fastest and the slowest are just within the lease's margin of 5%.
            rate: [0.976, 1.0, 1.024][rand::random_range(0..3)],
            disk_delay: 0,
            is_frozen: false,
            disk: Disk::default(),
            process: None,
        };
        let hosts: Vec<_> = zones.chars().enumerate().map(host).collect();
        info!(zones, rates = ?hosts.iter().map(|host| host.rate).collect::<Vec<_>>(), "{timing:?}");
        let (parser, checker) = (Arc::new(FakeParser { topology: 3.into() }), Checker::new(hosts.len()));
        Self {
            now: 0,
            hosts,
            timing,
            parser,
            checker,
            transport: Transport::default(),
        }
    }

    /// This method starts every host, and returns when they share a pipeline of so many shards.
    pub fn found(&mut self, shards: usize) {
        self.hosts[0].start(
            self.now,
            &self.transport,
            Vec::new(),
            self.timing.clone(),
            self.parser.clone(),
        );
        (1..self.hosts.len()).for_each(|index| self.start(index));
        self.run_until_stable();
        self.retry_order(Order::Apply("p", Some(shards)));
        self.run_until_stable();
    }

    pub fn network(&self) -> &Network {
        &self.transport.network
    }

    pub fn start(&mut self, index: usize) {
        info!("n{index} starts");
        let join = (0..self.hosts.len())
            .filter(|other| *other != index)
            .map(address)
            .collect();
        self.hosts[index].start(
            self.now,
            &self.transport,
            join,
            self.timing.clone(),
            self.parser.clone(),
        );
    }

    pub fn crash(&mut self, index: usize) {
        info!("n{index} is down");
        self.hosts[index].crash(&self.transport);
    }

    /// This method returns the host that leads in the latest term, if it is up.
    pub fn leader(&self) -> Option<usize> {
        let term = |host: &Host| {
            let metrics = raft::metrics(&host.context()?.raft);
            (metrics.state == ServerState::Leader).then_some((metrics.vote.leader_id, host.index))
        };
        self.hosts.iter().filter_map(term).max().map(|(_, index)| index)
    }

    /// This method gives the order until it is acknowledged.
    pub fn retry_order(&mut self, order: Order) {
        let deadline = self.now + TIME_LIMIT;
        while self.now < deadline {
            let host = &self.hosts[rand::random_range(0..self.hosts.len())];
            if let Some(call) = order.clone().give_at(host).filter(|_| !host.is_frozen) {
                self.run_until(|_| {
                    call.is_finished()
                        .then_some(())
                        .ok_or(format!("{order:?} is not answered"))
                });
                if matches!(futures_util::FutureExt::now_or_never(call), Some(Ok(true))) {
                    return;
                }
            }
            self.run_for(100);
        }
        panic!("no recovery: {order:?} is never carried out");
    }

    /// This method runs until the cluster is whole and at rest.
    pub fn run_until_stable(&mut self) {
        self.run_until(recovery::check);
        info!("settled");
    }

    /// This method fails with the last objection if it never holds.
    pub fn run_until(&mut self, mut holds: impl FnMut(&mut Self) -> Result<(), String>) {
        let deadline = self.now + TIME_LIMIT;
        while let Err(objection) = holds(self) {
            assert!(self.now < deadline, "no recovery: {objection}");
            self.run_for(100);
        }
    }

    pub fn run_for(&mut self, span: Millis) {
        let end = self.now + span;
        while self.now < end {
            let awake = self
                .hosts
                .iter()
                .filter(|host| !host.is_frozen)
                .filter_map(|host| host.process.as_ref());
            let next = awake
                .map(|process| process.next_run)
                .chain(self.network().next_due())
                .min();
            self.step(next.unwrap_or(end).clamp(self.now + 1, end));
        }
    }

    fn step(&mut self, now: Millis) {
        self.now = now;
        host::set_time(now);
        let called = self.network().advance_to(now);
        for index in 0..self.hosts.len() {
            let host = &mut self.hosts[index];
            let is_due = host
                .process
                .as_ref()
                .is_some_and(|it| it.next_run <= now || called.contains(&index));
            if is_due && !host.is_frozen {
                host.run(now);
                if host.has_exited() {
                    self.crash(index);
                }
                self.checker.observe(&mut self.hosts, index, now);
            }
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let (messages, digest) = self.network().digest();
        info!(messages, digest, "the end");
    }
}
