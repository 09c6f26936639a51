//! The operator gives orders to the cluster, through the admin service of one of its nodes.

use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tailrace_proto::{ApplyRequest, NodeRequest, PipelineRequest, VerifyResponse, admin_client::AdminClient};
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tonic::Status;
use tracing::info;

use super::{host::Host, transport::address};
use crate::{ParsedPipeline, PipelineParser, Shard, Shards, peers::Channel};

#[derive(Clone, Debug)]
pub enum Order {
    /// Without a number of shards, the pipeline follows the topology.
    Apply(&'static str, Option<usize>),
    Pause(&'static str),
    Resume(&'static str),
    Delete(&'static str),
    Drain(usize),
    Undrain(usize),
}

impl Order {
    /// This method resolves to whether it was acknowledged.
    pub fn give_at(self, host: &Host) -> Option<JoinHandle<bool>> {
        let peers = host.context()?.peers.clone();
        Some(host.runtime()?.spawn(async move {
            let admin = AdminClient::new(peers.channel(peers.node()).unwrap());
            let answer = timeout(Duration::from_secs(10), self.clone().send(admin)).await;
            let answer = answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")));
            info!(
                "{self:?}: {}",
                answer.as_ref().map_or_else(Status::message, |()| "done")
            );
            answer.is_ok()
        }))
    }

    async fn send(self, mut admin: AdminClient<Channel>) -> Result<(), Status> {
        let pipeline = |name: &str| PipelineRequest {
            pipeline: name.to_owned(),
        };
        match self {
            Self::Apply(name, shards) => {
                let definition = format!("{name} {}", shards.map_or("topology".to_owned(), |it| it.to_string()));
                admin
                    .apply(ApplyRequest {
                        definition,
                        dry_run: false,
                    })
                    .await
                    .map(drop)
            }
            Self::Pause(name) => admin.pause_pipeline(pipeline(name)).await.map(drop),
            Self::Resume(name) => admin.resume_pipeline(pipeline(name)).await.map(drop),
            Self::Delete(name) => admin.delete_pipeline(pipeline(name)).await.map(drop),
            Self::Drain(host) => admin.drain_node(NodeRequest { node: address(host) }).await.map(drop),
            Self::Undrain(host) => admin.undrain_node(NodeRequest { node: address(host) }).await.map(drop),
        }
    }
}

/// A definition is a name, and a number of shards or `topology`.
pub struct FakeParser {
    /// The topology lists this many shards. Zero is a bad reading.
    pub topology: Mutex<usize>,
}

/// Every fourth shard prefers a zone.
fn shards(count: usize) -> Shards {
    let shard = |n| Shard {
        hosts: vec![format!("db{n}")],
        zone: (n % 4 == 3).then(|| "a".to_owned()),
        ..Shard::default()
    };
    (0..count).map(|n| (format!("s{n}"), shard(n))).collect()
}

#[async_trait]
impl PipelineParser for FakeParser {
    fn parse(&self, definition: &str) -> Result<ParsedPipeline, String> {
        let (name, count) = definition.split_once(' ').ok_or("it has no shards")?;
        Ok(ParsedPipeline {
            name: name.to_owned(),
            shards: count.parse().ok().map(shards),
            fingerprint: String::new(),
            shown: definition.to_owned(),
            fences: true,
            keeps_server_state: false,
            affinity: None,
            warnings: Vec::new(),
        })
    }

    async fn shards(&self, _: &str) -> Result<Shards, String> {
        Ok(shards(*self.topology.lock()))
    }

    fn parse_position(&self, _: &str, _: &str) -> Result<String, String> {
        Err("it has no positions".to_owned())
    }

    async fn verify(
        &self,
        _: &str,
        _: Shards,
        _: Vec<String>,
        _: tailrace_proto::VerifyRequest,
        _: mpsc::Sender<VerifyResponse>,
    ) -> Result<VerifyResponse, String> {
        Err("it has no sink".to_owned())
    }
}
