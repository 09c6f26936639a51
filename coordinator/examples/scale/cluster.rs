//! The cluster has real members on loopback, each with its own threads, port and data folder.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use tailrace_coordinator::{Member, MemberConfig, Security, Timing, endpoint};
use tailrace_proto::{self as proto, admin_client::AdminClient};
use tempfile::TempDir;
use tokio::{net::TcpListener, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;

use crate::{meter, plane};

/// An election is slow where all the nodes share a few cores, so the lease is longer than the default.
const LEASE: Duration = Duration::from_secs(5);

pub struct Node {
    pub member: Member,
    pub counts: Arc<plane::Counts>,
    /// This is the address of the node's proxy.
    address: String,
    _tasks: [AbortOnDropHandle<()>; 2],
    _folder: TempDir,
}

#[derive(Default)]
pub struct Cluster {
    pub nodes: Vec<Node>,
}

impl Cluster {
    pub async fn add_node(&mut self) -> Result<()> {
        let (folder, listener) = (TempDir::new()?, TcpListener::bind("127.0.0.1:0").await?);
        let address = listener.local_addr()?.to_string();
        let config = MemberConfig {
            data_dir: folder.path().to_owned(),
            listen: "127.0.0.1:0".to_owned(),
            advertise: Some(address.clone()),
            zone: ["a", "b", "c"][self.nodes.len() % 3].to_owned(),
            join: self
                .nodes
                .iter()
                .take(1)
                .map(|founder| founder.address.clone())
                .collect(),
            bootstrap: false,
            security: Security::default(),
            timing: Timing {
                lease: LEASE,
                ..Timing::default()
            },
            // The proxies stand for the network, and must not wait behind a hundred control planes.
            raises_priority: false,
        };
        let (member, counts) = (
            Member::start(config, Arc::new(plane::FakeParser), axum::Router::new()).await?,
            Arc::default(),
        );
        let proxy = tokio::spawn(meter::proxy(listener, member.address()));
        let plane = tokio::spawn(plane::run(member.worker(), Arc::clone(&counts)));
        let _tasks = [proxy, plane].map(AbortOnDropHandle::new);
        self.nodes.push(Node {
            member,
            counts,
            address,
            _tasks,
            _folder: folder,
        });
        Ok(())
    }

    pub fn admin(&self) -> Result<AdminClient<Channel>> {
        Ok(AdminClient::new(
            endpoint(&self.nodes[0].member.address().to_string(), None)?.connect_lazy(),
        ))
    }

    pub async fn listed(&self) -> Result<Vec<proto::Node>> {
        Ok(self
            .admin()?
            .list_nodes(proto::ListNodesRequest {})
            .await?
            .into_inner()
            .nodes)
    }

    /// This method takes the first such node out of the cluster's list, to be crashed.
    pub async fn take(&mut self, is_wanted: fn(&proto::Node) -> bool) -> Result<Node> {
        let id = self
            .listed()
            .await?
            .into_iter()
            .find(|node| node.state == "up" && is_wanted(node));
        let id = id.context("there is no such node")?.id;
        let index = self
            .nodes
            .iter()
            .position(|node| node.member.id() == id)
            .context("the node is not ours")?;
        Ok(self.nodes.remove(index))
    }

    /// This method waits until so many tasks run, and no former writer is left to fence.
    pub async fn wait_for_tasks(&self, tasks: usize) {
        let running = || {
            self.nodes
                .iter()
                .map(|node| node.counts.running.load(Relaxed))
                .sum::<usize>()
        };
        let is_fenced = |node: &Node| {
            node.member
                .worker()
                .assignments()
                .borrow()
                .pipelines
                .values()
                .all(|it| it.unfenced.is_empty())
        };
        while running() != tasks || !self.nodes.iter().all(is_fenced) {
            sleep(Duration::from_millis(10)).await;
        }
    }
}
