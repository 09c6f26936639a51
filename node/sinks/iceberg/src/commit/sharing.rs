//! The nodes that run a pipeline share its commits by table, since a mirror's cost memory, disk and time.
//!
//! The queue stays with one node, the committer. It follows each table's columns, and drops a plan once the tables
//! themselves show that they have it. Work that another node has not done in time, or that is held, it does itself.
//! Commits exclude each other in the catalog, so it does no harm when two nodes take a table for theirs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use tailrace_change::{Error, Result, TableName};
use tailrace_connector::{CommitterRole, PendingPlans};
use tokio::time::sleep;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::columns::Shards;
use super::{Committer, run_commits};
use crate::error::panic_as_error;
use crate::queue::PlanQueue;
use crate::write::SharedWriter;

const LOOK_AT_NODES: Duration = Duration::from_secs(1);

/// A table goes to the node that scores highest for its name, so few tables move when a node comes or goes.
pub struct Owners {
    nodes: Vec<u64>,
    this_node: Option<u64>,
}

impl Owners {
    pub fn new(pending: &PendingPlans, role: CommitterRole) -> Self {
        Self {
            // The other nodes of a pipeline that stops commit nothing more.
            nodes: if role.is_halting {
                Vec::new()
            } else {
                pending.nodes.clone()
            },
            this_node: role.node,
        }
    }

    fn of(&self, table: &TableName) -> Option<u64> {
        let name = table.to_string();
        let score = |node: &u64| xxh3_64_with_seed(name.as_bytes(), *node);
        self.nodes.iter().copied().max_by_key(score)
    }

    pub fn is_elsewhere(&self, table: &TableName) -> bool {
        self.of(table).is_some_and(|owner| Some(owner) != self.this_node)
    }

    fn is_here(&self, table: &TableName) -> bool {
        self.of(table).is_some_and(|owner| Some(owner) == self.this_node)
    }

    /// This method resolves when a node has come or gone.
    pub async fn changed(&self, shared: &SharedWriter) {
        loop {
            sleep(LOOK_AT_NODES).await;
            if shared
                .plans
                .pending(true)
                .await
                .is_ok_and(|now| now.nodes != self.nodes)
            {
                return;
            }
        }
    }
}

impl Committer {
    /// A node that is not the committer applies its own tables' work with this. It returns the last plan that it saw.
    pub async fn commit_share(&mut self) -> Result<u64> {
        self.failing.clear();
        let pending = self.shared.plans.pending(true).await?;
        let queue = PlanQueue::of(&pending)?;
        let owners = Owners::new(&pending, self.shared.plans.committer_role());
        self.table_committers.retain(|name, _| owners.is_here(name));
        self.shared.fence.require_ownership()?;
        self.require_same_warehouse(&pending, &queue).await?;
        let mut by_table = queue.by_table();
        by_table.retain(|name, work| owners.is_here(name) && !work.is_held);
        self.add_table_committers(&by_table)?;
        let shards = Arc::new(Shards::new(&pending.shards));
        let mut commits = Vec::new();
        for (name, table_committer) in &mut self.table_committers {
            let Some(of_table) = by_table.get(name) else { continue };
            let commit = panic_as_error(table_committer.apply_share(&of_table.work, &shards));
            let named = move |error: Error| error.context(format_args!("table {name}"));
            commits.push(commit.map_err(named).boxed());
        }
        run_commits(commits).await.into_iter().collect::<Result<()>>()?;
        Ok(pending.last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_spread_evenly_and_only_those_of_a_lost_node_move() {
        let owners = |nodes: &[u64]| {
            let owners = Owners {
                nodes: nodes.into(),
                this_node: None,
            };
            Vec::from_iter((0..900).map(|number| owners.of(&TableName::new("d", format!("t{number}"))).unwrap()))
        };
        let (before, after) = (owners(&[1, 2, 3]), owners(&[1, 3]));
        for node in 1..=3 {
            let count = before.iter().filter(|owner| **owner == node).count();
            assert!((250..350).contains(&count), "node {node} has {count}");
        }
        assert!(
            before
                .iter()
                .zip(after)
                .all(|(before, after)| *before == after || *before == 2)
        );
    }
}
