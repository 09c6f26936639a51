//! `Verify` is long work for the data plane, so the node that is asked does it, not the leader.

use futures_util::{StreamExt, stream::BoxStream};
use tailrace_proto::{AuditEntry, GetPipelineRequest, VerifyRequest, VerifyResponse};
use tailrace_supervision::contained;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::admin::LEADER_TIMEOUT;
use crate::{Shard, Shards, leader::LeaderWatcher, wire};

pub(super) type Responses = BoxStream<'static, Result<VerifyResponse, Status>>;

impl LeaderWatcher {
    /// The work ends when the caller hangs up. `switch` goes on the audit list if the targets are made ready for writes.
    pub(super) async fn start_verifying(
        &self,
        request: VerifyRequest,
        switch: AuditEntry,
    ) -> Result<Responses, Status> {
        let pipeline = request.pipeline.clone();
        let (definition, mut shards) = self.fetch_pipeline(&pipeline).await?;
        let key_space = |name: &String, shard: &Shard| shard.key_space.as_ref().unwrap_or(name).clone();
        let all_shards = shards.iter().map(|(name, shard)| key_space(name, shard)).collect();
        // The shards of one key space are compared together, since their rows are stored as one shard's.
        if let Some(name) = &request.shard {
            let chosen = shards.get(name).map(|shard| key_space(name, shard));
            shards.retain(|name, shard| Some(key_space(name, shard)) == chosen);
        }
        if shards.is_empty() {
            return Err(Status::not_found(format!(
                "no such shard; `tailrace tasks {pipeline}` lists them"
            )));
        }
        let (progress, updates) = mpsc::channel(16);
        let parser = self.context.parser.clone();
        let work = async move { parser.verify(&definition, shards, all_shards, request, progress).await };
        let work = AbortOnDropHandle::new(self.context.host_runtime.spawn(contained(work)));
        let watcher = self.clone();
        let result = async move {
            let result = work.await.unwrap_or_else(|error| Err(error.to_string()));
            if result.as_ref().is_ok_and(|it| !it.reverse_settings.is_empty())
                && let Err(status) = watcher.record_on_leader(switch).await
            {
                let cause = wire::describe(&status);
                tracing::warn!("the switch of pipeline {pipeline} is missing from the audit list: {cause}");
            }
            result.map_err(|cause| Status::failed_precondition(format!("cannot verify {pipeline}: {cause}")))
        };
        Ok(ReceiverStream::new(updates)
            .map(Ok)
            .chain(futures_util::stream::once(result))
            .boxed())
    }

    /// This method asks the leader, since this node may not follow the log. Without a leader, the node's own copy is
    /// the best there is.
    pub(super) async fn fetch_pipeline(&self, pipeline: &str) -> Result<(String, Shards), Status> {
        let peers = &self.context.peers;
        let ask = |leader| async move {
            let request = GetPipelineRequest {
                caller: Some(peers.caller()),
                pipeline: pipeline.to_owned(),
            };
            Ok(peers
                .coordinator_client(leader)?
                .get_pipeline(request)
                .await?
                .into_inner())
        };
        let answer = match peers.call_leader(LEADER_TIMEOUT, ask).await {
            Err(status) if status.code() != Code::NotFound => {
                wire::encode_pipeline(&self.context.replica.read(), pipeline).map_err(|_| status)
            }
            answer => answer,
        };
        answer.map(wire::decode_pipeline)
    }
}
