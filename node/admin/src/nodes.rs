//! This module runs `nodes`, `drain`, `undrain` and `remove`.

use anyhow::Result;
use clap::Args;
use tailrace_proto::{ListNodesRequest, Node, NodeRequest, admin_client::AdminClient};

use crate::{
    NodeChange,
    connection::{Cluster, ClusterArgs},
    output::{or_dash, print, table},
};

#[derive(Debug, Args)]
pub struct UndrainArgs {
    /// Name the node by its id, the start of its id, or its address
    node: String,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn list(args: ClusterArgs) -> Result<()> {
    let nodes = args
        .connect()?
        .call(AdminClient::list_nodes, ListNodesRequest {})
        .await?
        .nodes;
    print(args.json, &nodes, |nodes| {
        let rows = nodes.iter().cloned().map(
            |Node {
                 id,
                 address,
                 zone,
                 leader,
                 voter,
                 state,
                 tasks,
                 version,
                 cores,
                 used_cores,
                 ..
             }| {
                let role = match (leader, voter) {
                    (true, _) => "leader",
                    (false, true) => "voter",
                    (false, false) => "worker",
                };
                [
                    id,
                    address,
                    zone,
                    role.to_owned(),
                    state,
                    tasks.to_string(),
                    or_dash(version),
                    or_dash(used_cores.zip(cores).map(|(used, all)| format!("{used:.2} of {all}"))),
                ]
            },
        );
        table(
            ["ID", "ADDRESS", "ZONE", "ROLE", "STATE", "TASKS", "VERSION", "CORES"],
            rows,
        )
    })
}

pub(crate) async fn drain(args: NodeChange) -> Result<()> {
    let cluster = args.cluster.connect()?;
    let response = cluster
        .call(AdminClient::drain_node, NodeRequest { node: args.node })
        .await?;
    let is_empty = async || Ok(find(&cluster, &response.node).await?.is_none_or(|node| node.tasks == 0));
    let state = if args.wait.until("its tasks to move", is_empty).await? {
        "drained"
    } else {
        "draining"
    };
    print(args.cluster.json, &response, |response| {
        format!("Node {} is {state}.", response.node)
    })
}

pub(crate) async fn undrain(args: UndrainArgs) -> Result<()> {
    let response = args
        .cluster
        .connect()?
        .call(AdminClient::undrain_node, NodeRequest { node: args.node })
        .await?;
    let state = if response.changed {
        "takes tasks again"
    } else {
        "was not drained"
    };
    print(args.cluster.json, &response, |response| {
        format!("Node {} {state}.", response.node)
    })
}

pub(crate) async fn remove(args: NodeChange) -> Result<()> {
    let mut cluster = args.cluster.connect()?;
    let others = cluster.call(AdminClient::list_nodes, ListNodesRequest {}).await?.nodes;
    let response = cluster
        .call(AdminClient::remove_node, NodeRequest { node: args.node })
        .await?;
    // The node that took the call may be the one removed, which exits as soon as it is.
    cluster.also_try(
        others
            .into_iter()
            .filter(|node| node.id != response.node)
            .map(|node| node.address),
    );

    let is_gone = async || Ok(find(&cluster, &response.node).await?.is_none());
    let state = if args.wait.until("the node to leave Raft", is_gone).await? {
        "removed"
    } else {
        "being removed"
    };
    print(args.cluster.json, &response, |response| {
        format!("Node {} is {state}.", response.node)
    })
}

async fn find(cluster: &Cluster, id: &str) -> Result<Option<Node>> {
    let nodes = cluster.call(AdminClient::list_nodes, ListNodesRequest {}).await?.nodes;
    Ok(nodes.into_iter().find(|node| node.id == id))
}
