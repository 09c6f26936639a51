//! This module shows the nodes' panics in `status`.

use std::time::Duration;

use tailrace_proto::{ClusterStatus, Panics};

use super::LeaderState;
use crate::{node_name, state::ClusterState};

/// Work that panics again and again gets nothing done, so the cluster is not healthy for this long after each.
const UNHEALTHY_SECONDS: u64 = 60;

impl LeaderState {
    pub(super) fn show_panics(&self, state: &ClusterState, status: &mut ClusterStatus) {
        for (node, link) in state
            .nodes()
            .keys()
            .filter_map(|node| Some((node_name(*node), self.link(*node)?)))
        {
            for Panics {
                place,
                ended_node,
                count,
                seconds_since_last,
            } in link.panics.lock().iter()
            {
                let times = if *count == 1 {
                    "once".to_owned()
                } else {
                    format!("{count} times")
                };
                let age = humantime::format_duration(Duration::from_secs(*seconds_since_last));
                let outcome = if *ended_node {
                    "which ended the node"
                } else {
                    "and that work failed or restarted"
                };
                status.healthy &= *seconds_since_last >= UNHEALTHY_SECONDS;
                status.warnings.push(format!(
                    "node {node} panicked {times} at {place}, last {age} ago, {outcome}; please report it with the node's log"
                ));
            }
        }
    }
}
