//! `Verify` is long work for the data plane, so the node that is asked does it, not the leader.

use futures_util::{StreamExt, stream::BoxStream};
use tailrace_proto::{VerifyRequest, VerifyResponse};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::{leader::Office, state::Refusal};

pub(super) type Responses = BoxStream<'static, Result<VerifyResponse, Status>>;

impl Office {
    /// The work ends when the caller hangs up.
    pub(super) fn start_verifying(&self, request: VerifyRequest) -> Result<Responses, Status> {
        let VerifyRequest { pipeline, shard, tables } = request;
        let (spec, mut shards) = {
            let state = self.parts.replica.read();
            let known = state.pipelines().get(&pipeline).ok_or_else(|| Refusal::no_pipeline(&pipeline))?;
            (known.spec.clone(), state.shards_of(&pipeline))
        };
        shards.retain(|name, _| shard.as_ref().is_none_or(|chosen| chosen == name));
        if shards.is_empty() {
            return Err(Status::not_found(format!("no such shard; `tailrace tasks {pipeline}` lists them")));
        }
        let (progress, updates) = mpsc::channel(16);
        let catalog = self.parts.catalog.clone();
        let work = async move { catalog.verify(&spec.definition, shards, tables, progress).await };
        let work = AbortOnDropHandle::new(self.parts.host_runtime.spawn(work));
        let result = async move {
            let result = work.await.unwrap_or_else(|error| Err(error.to_string()));
            result.map_err(|cause| Status::failed_precondition(format!("cannot verify {pipeline}: {cause}")))
        };
        Ok(ReceiverStream::new(updates).map(Ok).chain(futures_util::stream::once(result)).boxed())
    }
}
