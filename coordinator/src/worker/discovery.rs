//! A node joins its cluster, and finds it again, through discovery. A node that gets no grants greets others: the
//! greeting tells them where it is now, and the answer tells it who leads.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream::FuturesUnordered};
use rand::seq::IteratorRandom;
use tailrace_proto::Greeting;
use tokio::time::{Instant, MissedTickBehavior, interval};
use tonic::{Code, Status};
use tracing::{info, warn};

use super::Lease;
use crate::{
    Timing,
    model::unique_id,
    peers::{Peers, is_not_joined},
    raft::{self, Identity, Raft, Store},
    wire,
};

const ROUND_INTERVAL: Duration = Duration::from_millis(200);
/// In a larger cluster a round greets only a sample. Otherwise the connections would number the square of its size.
const FEW_NODES: usize = 8;
const SAMPLE: usize = 2;
const FIRST_WARNING: Duration = Duration::from_secs(3);
const WARNING_INTERVAL: Duration = Duration::from_secs(15);

pub(crate) struct Discovery {
    pub peers: Arc<Peers>,
    pub lease: Arc<Lease>,
    pub raft: Raft,
    pub store: Store,
    /// The identity is kept here as it is stored.
    pub identity: Identity,
    pub seeds: Vec<String>,
    pub may_found: bool,
    pub timing: Timing,
}

impl Discovery {
    /// This method returns only an error that must stop the node.
    pub async fn run(mut self) -> Result<std::convert::Infallible> {
        let mut warn_at = Instant::now() + FIRST_WARNING;
        let mut rounds = interval(ROUND_INTERVAL);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A round does not wait for the last one's answers, since a leader that has vanished gives none.
        let (mut answers, mut awaited) = (FuturesUnordered::new(), BTreeSet::new());
        let mut failures = BTreeMap::new();
        loop {
            tokio::select! {
                _ = rounds.tick() => {}
                Some((answer, address)) = answers.next() => {
                    let address: String = address;
                    awaited.remove(&address);
                    match self.handle_greeting(answer, &address).await? {
                        Some(status) => failures.insert(address, status),
                        None => failures.remove(&address),
                    };
                    continue;
                }
            }
            self.save().await?;
            // Silence is not enough: this may be a wiped founder whose cluster is down or out of reach.
            if self.may_found
                && self.identity.cluster.is_none()
                && awaited.is_empty()
                && self.none_has_joined(&failures)
            {
                self.found().await?;
            }
            if self.lease.is_being_renewed(self.timing.suspicion_timeout()) {
                warn_at = Instant::now() + FIRST_WARNING;
                failures.clear();
                continue;
            }
            if Instant::now() >= warn_at && !self.lease.is_held() {
                warn_at = Instant::now() + WARNING_INTERVAL;
                self.warn_of_wait(&failures);
            }
            for address in self.whom_to_greet() {
                if awaited.insert(address.clone()) {
                    let peers = self.peers.clone();
                    answers.push(async move { (peers.greet(&address).await, address) });
                }
            }
        }
    }

    fn warn_of_wait(&self, failures: &BTreeMap<String, Status>) {
        let goal = if self.identity.cluster.is_some() {
            "a leader"
        } else {
            "a cluster to join"
        };
        let shown = failures.iter().take(FEW_NODES);
        let causes: String = shown
            .map(|(address, status)| format!("; {address}: {}", wire::describe(status)))
            .collect();
        warn!("waiting for {goal}{causes}");
    }

    /// The voters are the first to know the next leader. Others are tried too once that has not helped.
    fn whom_to_greet(&self) -> BTreeSet<String> {
        let (known, voters) = (
            self.peers.addresses().borrow().clone(),
            self.peers.voters().borrow().clone(),
        );
        let count = if known.len() <= FEW_NODES { FEW_NODES } else { SAMPLE };
        let of_voters = voters.iter().filter_map(|voter| known.get(voter)).cloned();
        let mut addresses = BTreeSet::from_iter(of_voters.sample(&mut rand::rng(), count));
        if voters.is_empty() || !self.lease.is_held() {
            addresses.extend(self.seeds.iter().cloned());
            addresses.extend(known.into_values().sample(&mut rand::rng(), count));
        }
        addresses.remove(&self.peers.caller().address);
        addresses
    }

    /// This method returns what went wrong, if it is worth showing.
    async fn handle_greeting(&mut self, answer: Result<Greeting, Status>, address: &str) -> Result<Option<Status>> {
        match answer {
            Ok(greeting) => {
                if self.identity.cluster.is_none() {
                    self.join(&greeting.cluster, address).await?;
                }
                if self.peers.cluster() == Some(&greeting.cluster) {
                    self.peers.learn(greeting, address);
                }
            }
            // With others in its cluster, the stranger is more likely a founder that was wiped and restarted.
            Err(status) if status.code() == Code::FailedPrecondition && self.is_only_member() => {
                if self.seeds.iter().any(|seed| seed == address) {
                    bail!(
                        "cannot join {address}: {}; to join it, start with an empty data folder",
                        status.message()
                    );
                }
            }
            Err(status) => return Ok(Some(status)),
        }
        Ok(None)
    }

    async fn join(&mut self, cluster: &str, address: &str) -> Result<()> {
        self.identity.cluster = Some(cluster.to_owned());
        self.store
            .save_identity(self.identity.clone())
            .await
            .context("cannot write to the data folder")?;
        self.peers.enter(cluster);
        info!(cluster, through = address, "joining");
        Ok(())
    }

    /// This method judges by the latest answer of every other node that is known.
    fn none_has_joined(&self, failures: &BTreeMap<String, Status>) -> bool {
        let (known, own) = (self.peers.addresses().borrow().clone(), self.peers.caller().address);
        let mut others = self
            .seeds
            .iter()
            .chain(known.values())
            .filter(|address| **address != own);
        others.all(|address| failures.get(address).is_some_and(is_not_joined))
    }

    async fn found(&mut self) -> Result<()> {
        let cluster = unique_id();
        self.identity.cluster = Some(cluster.clone());
        self.identity.founder = true;
        self.store
            .save_identity(self.identity.clone())
            .await
            .context("cannot write to the data folder")?;
        self.peers.enter(&cluster);
        info!(cluster, "founding a cluster, since no node in --join has one");
        Ok(self.raft.initialize(BTreeSet::from([self.identity.node])).await?)
    }

    fn is_only_member(&self) -> bool {
        let nodes = match raft::metrics(&self.raft).membership_config.nodes().count() {
            // This node does not follow the log.
            0 => self.peers.addresses().borrow().len(),
            members => members,
        };
        self.identity.cluster.is_some() && nodes <= 1
    }

    /// This method keeps the addresses on disk, so that a restart needs no --join.
    async fn save(&mut self) -> Result<()> {
        let addresses = self.peers.addresses().borrow().clone();
        if addresses != self.identity.addresses {
            self.identity.addresses = addresses;
            self.store
                .save_identity(self.identity.clone())
                .await
                .context("cannot write to the data folder")?;
        }
        Ok(())
    }
}
