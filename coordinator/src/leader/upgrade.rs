//! The leader takes a new stored format into use once every node reads it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tailrace_proto::Node;
use tokio::time::sleep;
use tracing::info;

use super::LeaderState;
use crate::state::Command;

const TICK: Duration = Duration::from_millis(100);

impl LeaderState {
    /// A node that goes back to an older release just as the entry is written loses its lease at its next renewal.
    pub(super) async fn raise_format(self: Arc<Self>) {
        while self.context.replica.read().format() < self.context.version.format {
            if let Some(format) = self.common_new_format()
                && let Ok(true) = self.propose(Command::RaiseFormat { format }).await
            {
                info!("every node reads stored format {format}, which is now in use; older releases cannot join");
            }
            sleep(TICK).await;
        }
    }

    /// A node that is down may come back with any release, so it holds the others back.
    fn common_new_format(&self) -> Option<u32> {
        let state = self.context.replica.read();
        let formats = state
            .nodes()
            .keys()
            .map(|node| self.link(*node).map(|link| link.version.format));
        let common = formats.min()??.min(self.context.version.format);
        (common > state.format()).then_some(common)
    }
}

pub(super) fn warnings(nodes: &[Node], format: u32) -> Vec<String> {
    let mut warnings = Vec::new();
    // The first release does not tell its version.
    let up = nodes.iter().filter(|node| node.newest_format.is_some());
    let versions: BTreeSet<_> = up.map(|node| node.version.as_deref().unwrap_or("0.1.0")).collect();
    if versions.len() > 1 {
        let versions = Vec::from_iter(versions).join(", ");
        warnings.push(format!(
            "the nodes run different versions ({versions}); `tailrace nodes` shows which"
        ));
    }
    let newest = nodes
        .iter()
        .filter_map(|node| node.newest_format)
        .max()
        .filter(|newest| *newest > format);
    let behind = nodes.iter().find(|node| node.newest_format < newest);
    if let Some((newest, Node { id, .. })) = newest.zip(behind) {
        warnings.push(format!(
            "stored format {newest} waits for node {id}; start it upgraded, or remove it"
        ));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_tells_no_version_is_of_the_first_release_unless_it_is_down() {
        let new = Node {
            version: Some("0.2.0".into()),
            newest_format: Some(1),
            ..Node::default()
        };
        let old = Node {
            newest_format: Some(1),
            ..Node::default()
        };
        assert!(warnings(&[new.clone(), old], 1)[0].contains("(0.1.0, 0.2.0)"));
        assert!(warnings(&[new, Node::default()], 1).is_empty());
    }
}
