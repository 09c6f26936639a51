//! `Check` needs no state, so the node that is asked does it, with its own secrets and its own network.

use tailrace_proto::{CheckRequest, CheckResponse};
use tailrace_supervision::contained;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::{MAX_DEFINITION_BYTES, leader::LeaderWatcher};

impl LeaderWatcher {
    /// The work ends when the caller hangs up.
    pub(super) async fn check_pipeline(&self, request: CheckRequest) -> Result<CheckResponse, Status> {
        let CheckRequest {
            definition,
            shards,
            only_refusals,
        } = request;
        if definition.len() > MAX_DEFINITION_BYTES {
            return Err(Status::invalid_argument("the pipeline file is larger than 4 MiB"));
        }
        let parser = self.context.parser.clone();
        let work = self.context.host_runtime.spawn(contained(async move {
            let mut response = CheckResponse::default();
            if only_refusals {
                response.refusals = parser.refusals(&definition).await?;
            } else {
                response.findings = parser.check(&definition, &shards).await?;
            }
            Ok::<_, String>(response)
        }));
        let checked = AbortOnDropHandle::new(work)
            .await
            .map_err(|_| Status::aborted("the node failed to check it"))?;
        checked.map_err(Status::invalid_argument)
    }
}
