//! Opening a session ends the node's last one, which is safe only if the node no longer holds that. But a hello may be
//! so late that its sender has given up on it, has called again, and is running tasks. Two rules guard against that:
//!
//! - A hello counts only once a renewal follows it. A node sends none before the leader has answered the call, so it
//!   was still waiting when the hello arrived, and any later hello of that node arrives later.
//! - A hello is dropped if one that arrived after it has been acted on.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tailrace_proto::{Hello, NodeMessage, Renewal, node_message::Kind as Up};
use tonic::{Status, Streaming};
use tracing::info;

use super::{
    LeaderState,
    link::{End, hung_up},
};
use crate::{NodeId, SessionId, Timing, node_name, state::Command};

#[derive(Default)]
pub(super) struct HelloOrder {
    hellos: u64,
    /// Each node maps to the number of its last hello that was acted on.
    last_used: BTreeMap<NodeId, Arc<tokio::sync::Mutex<u64>>>,
}

/// Hellos are numbered in order of arrival.
pub(crate) struct NumberedHello {
    pub node: NodeId,
    pub hello: Hello,
    number: u64,
}

impl LeaderState {
    /// The leader must number a hello before it answers the call.
    pub fn number_hello(&self, node: NodeId, hello: Hello) -> NumberedHello {
        let mut hello_order = self.hello_order.lock();
        hello_order.hellos += 1;
        NumberedHello {
            node,
            hello,
            number: hello_order.hellos,
        }
    }

    /// This method returns the renewal to grant.
    pub(super) async fn open_session(
        &self,
        NumberedHello { node, hello, number }: NumberedHello,
        inbound: &mut Streaming<NodeMessage>,
    ) -> Result<(SessionId, Renewal), End> {
        let lease = Duration::from_millis(hello.lease_millis);
        if !Timing::LEASES.contains(&lease) {
            return Err(Status::invalid_argument(format!("a lease of {lease:?} is out of range")).into());
        }
        if self.read(|state| state.was_removed(node)).await? {
            return Err(End::Dismissed);
        }
        let renewal = loop {
            if let Some(Up::Renewal(it)) = inbound.message().await?.ok_or_else(hung_up)?.kind {
                break it;
            }
        };
        let last_used = self.hello_order.lock().last_used.entry(node).or_default().clone();
        let mut last_used = last_used.lock().await;
        if *last_used > number {
            return Err(Status::cancelled("the node has called again").into());
        }
        *last_used = number;

        let (session, zone) = (SessionId::generate(node), hello.zone);
        let address = hello.caller.map(|caller| caller.address).unwrap_or_default();
        info!(node = node_name(node), address, zone, "a node is up");
        self.propose(Command::OpenSession {
            node,
            session: session.clone(),
            address,
            zone,
            lease,
        })
        .await?;
        Ok((session, renewal))
    }
}
