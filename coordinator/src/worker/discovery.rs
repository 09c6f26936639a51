//! Joining a cluster, and finding it again. A node that gets no grants greets every address that it knows: the
//! greeting tells them where it is now, and the answer tells it who leads.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};
use tonic::Code;
use tracing::{info, warn};

use super::Lease;
use crate::{
    Timing,
    model::unique_id,
    peers::{NOT_JOINED, Peers},
    raft::{Identity, Raft, Store},
    wire,
};

const ROUND_INTERVAL: Duration = Duration::from_millis(250);
const FIRST_WARNING: Duration = Duration::from_secs(3);
const WARNING_INTERVAL: Duration = Duration::from_secs(15);

pub(crate) struct Discovery {
    pub peers: Arc<Peers>,
    pub lease: Arc<Lease>,
    pub raft: Raft,
    pub store: Store,
    /// As stored.
    pub identity: Identity,
    pub seeds: Vec<String>,
    pub may_found: bool,
    pub timing: Timing,
}

impl Discovery {
    /// Returns only an error that must stop the node.
    pub async fn run(mut self) -> Result<std::convert::Infallible> {
        let mut warn_at = Instant::now() + FIRST_WARNING;
        let mut failures = self.greet_all().await?;
        loop {
            sleep(ROUND_INTERVAL).await;
            self.save().await?;
            if self.lease.is_held() && self.lease.now() < self.lease.granted_at() + self.timing.patience() {
                warn_at = Instant::now() + FIRST_WARNING;
                continue;
            }
            if Instant::now() >= warn_at && !self.lease.is_held() {
                warn_at = Instant::now() + WARNING_INTERVAL;
                let goal = if self.identity.cluster.is_some() { "a leader" } else { "a cluster to join" };
                warn!("waiting for {goal}{}", failures.concat());
            }
            failures = self.greet_all().await?;
        }
    }

    /// Returns what went wrong, as clauses.
    async fn greet_all(&mut self) -> Result<Vec<String>> {
        let peers = self.peers.clone();
        let mut addresses: BTreeSet<_> = self.seeds.iter().cloned().collect();
        addresses.extend(peers.addresses().borrow().values().cloned());
        addresses.remove(&peers.caller().address);

        let mut answers: FuturesUnordered<_> =
            addresses.iter().map(|address| peers.greet(address).map(move |answer| (answer, address))).collect();
        let (mut failures, mut not_joined) = (Vec::new(), 0);
        while let Some((answer, address)) = answers.next().await {
            match answer {
                Ok(greeting) => {
                    if self.identity.cluster.is_none() {
                        self.join(&greeting.cluster, address).await?;
                    }
                    if peers.cluster() == Some(&greeting.cluster) {
                        peers.learn(greeting, address);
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
                Err(status) => {
                    not_joined += usize::from(status.message().ends_with(NOT_JOINED));
                    failures.push(format!("; {address}: {}", wire::describe(&status)));
                }
            }
        }
        // Silence is not enough: this may be a wiped founder whose cluster is down or out of reach.
        if self.may_found && self.identity.cluster.is_none() && not_joined == addresses.len() {
            self.found().await?;
        }
        Ok(failures)
    }

    async fn join(&mut self, cluster: &str, address: &str) -> Result<()> {
        self.identity.cluster = Some(cluster.to_owned());
        self.store.save_identity(self.identity.clone()).await.context("cannot write to the data folder")?;
        self.peers.enter(cluster);
        info!(cluster, through = address, "joining");
        Ok(())
    }

    async fn found(&mut self) -> Result<()> {
        let cluster = unique_id();
        (self.identity.cluster, self.identity.founder) = (Some(cluster.clone()), true);
        self.store.save_identity(self.identity.clone()).await.context("cannot write to the data folder")?;
        self.peers.enter(&cluster);
        info!(cluster, "founding a cluster, since no node in --join has one");
        Ok(self.raft.initialize(BTreeSet::from([self.identity.node])).await?)
    }

    fn is_only_member(&self) -> bool {
        self.identity.cluster.is_some() && self.raft.metrics().borrow().membership_config.nodes().count() <= 1
    }

    /// Keeps the addresses on disk, so that a restart needs no --join.
    async fn save(&mut self) -> Result<()> {
        let addresses = self.peers.addresses().borrow().clone();
        if addresses != self.identity.addresses {
            self.identity.addresses = addresses;
            self.store.save_identity(self.identity.clone()).await.context("cannot write to the data folder")?;
        }
        Ok(())
    }
}
