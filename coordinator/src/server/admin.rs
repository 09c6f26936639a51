//! The admin service checks the caller's role, then answers as the leader or forwards to it.

use std::{sync::Arc, time::Duration};

use tailrace_proto::{admin_client::AdminClient, admin_server::Admin, *};
use tonic::{Request, Response, Status, metadata::MetadataValue};

use super::audit::{entry_of, forward_principal, principal_of};
use crate::{
    leader::{LeaderState, LeaderWatcher},
    peers::Channel,
    security::Role,
};

/// This header marks a call that is not to be forwarded again.
const FORWARDED: &str = "tailrace-forwarded";
/// The wait is long enough for an election.
pub(super) const LEADER_TIMEOUT: Duration = Duration::from_secs(4);

impl LeaderWatcher {
    async fn route<Q: Clone, A, Here, There>(
        &self,
        request: Request<Q>,
        needed: Role,
        entry: Option<AuditEntry>,
        here: fn(Arc<LeaderState>, Q) -> Here,
        there: fn(AdminClient<Channel>, Request<Q>) -> There,
    ) -> Result<Response<A>, Status>
    where
        Here: Future<Output = Result<A, Status>>,
        There: Future<Output = Result<Response<A>, Status>>,
    {
        role_of(&request).require(needed)?;
        let is_forwarded = request.metadata().contains_key(FORWARDED);
        let (principal, entry) = (&principal_of(&request), &entry);
        let (peers, message) = (&self.context.peers, &request.into_inner());
        let call = |leader| async move {
            if leader == peers.node() {
                let leader_state = self.leader_state().await?;
                // Without the boxes, the futures nest deeper than the compiler allows.
                let answer = Box::pin(here(leader_state.clone(), message.clone()));
                return Box::pin(leader_state.audited(entry.clone(), answer)).await;
            }
            // The call goes under this node's certificate, since the caller's role has been checked.
            let mut request = Request::new(message.clone());
            request
                .metadata_mut()
                .insert(FORWARDED, MetadataValue::from_static("1"));
            forward_principal(principal, &mut request);
            let client = AdminClient::new(peers.channel(leader)?).max_decoding_message_size(usize::MAX);
            Ok(there(client, request).await?.into_inner())
        };
        let answer = if is_forwarded {
            call(peers.node()).await
        } else {
            peers.call_leader(LEADER_TIMEOUT, call).await
        };
        answer.map(Response::new)
    }
}

pub(super) fn role_of<Q>(request: &Request<Q>) -> Role {
    request.extensions().get::<Role>().copied().unwrap_or(Role::Reader)
}

/// Every call that needs the admin role has an entry, which reaches the audit list if the call changes something.
macro_rules! audit_entry {
    (Reader, $method:ident, $request:ident) => {
        None
    };
    (Admin, $method:ident, $request:ident) => {
        Some(entry_of(stringify!($method), &$request))
    };
}

/// Each method is answered by the one of the same name on [`LeaderState`].
macro_rules! admin_service {
    ($($role:ident: $method:ident($request:ty) -> $response:ty;)*) => {
        #[tonic::async_trait]
        impl Admin for LeaderWatcher {
            type VerifyStream = super::verify::Responses;

            async fn verify(&self, request: Request<VerifyRequest>) -> Result<Response<Self::VerifyStream>, Status> {
                role_of(&request).require(Role::Admin)?;
                let switch = entry_of("switch", &request);
                self.start_verifying(request.into_inner(), switch).await.map(Response::new)
            }

            type TailStream = super::tail::Responses;

            async fn tail(&self, request: Request<TailRequest>) -> Result<Response<Self::TailStream>, Status> {
                role_of(&request).require(Role::Admin)?;
                let entry = entry_of("tail", &request);
                self.start_tailing(request.into_inner(), entry).await.map(Response::new)
            }

            type PurgeStream = super::purge::Responses;

            async fn purge(&self, request: Request<PurgeRequest>) -> Result<Response<Self::PurgeStream>, Status> {
                role_of(&request).require(Role::Admin)?;
                let entry = entry_of("purge", &request);
                Ok(Response::new(self.start_purging(request.into_inner(), entry)))
            }

            async fn check(&self, request: Request<CheckRequest>) -> Result<Response<CheckResponse>, Status> {
                role_of(&request).require(Role::Admin)?;
                self.check_pipeline(request.into_inner()).await.map(Response::new)
            }

            async fn list_positions(
                &self,
                request: Request<TaskSelector>,
            ) -> Result<Response<ListPositionsResponse>, Status> {
                let is_reader = role_of(&request) == Role::Reader;
                let answer = self.route(
                    request,
                    Role::Reader,
                    None,
                    |leader_state, message| async move { leader_state.list_positions(message).await },
                    |mut leader, request| async move { leader.list_positions(request).await },
                );
                let mut response = answer.await?;
                if is_reader {
                    super::positions::hide_conditions(response.get_mut());
                }
                Ok(response)
            }

            $(async fn $method(&self, request: Request<$request>) -> Result<Response<$response>, Status> {
                let entry = audit_entry!($role, $method, request);
                self.route(
                    request,
                    Role::$role,
                    entry,
                    |leader_state, message| async move { leader_state.$method(message).await },
                    |mut leader, request| async move { leader.$method(request).await },
                )
                .await
            })*
        }
    };
}

admin_service! {
    Reader: get_status(GetStatusRequest) -> ClusterStatus;
    Reader: list_pipelines(ListPipelinesRequest) -> ListPipelinesResponse;
    Reader: list_tasks(ListTasksRequest) -> ListTasksResponse;
    Reader: list_nodes(ListNodesRequest) -> ListNodesResponse;
    Reader: list_tables(ListTablesRequest) -> ListTablesResponse;
    Reader: list_audit(ListAuditRequest) -> ListAuditResponse;
    Admin: apply(ApplyRequest) -> ApplyResponse;
    Admin: pause_pipeline(PipelineRequest) -> PipelineResponse;
    Admin: resume_pipeline(PipelineRequest) -> PipelineResponse;
    Admin: delete_pipeline(PipelineRequest) -> PipelineResponse;
    Admin: stop_pipeline(PipelineRequest) -> PipelineResponse;
    Admin: apply_stopped(ApplyRequest) -> ApplyResponse;
    Admin: restart_tasks(RestartTasksRequest) -> TasksResponse;
    Admin: reset_position(ResetPositionRequest) -> TasksResponse;
    Admin: preview_reset(ResetPositionRequest) -> PreviewResetResponse;
    Admin: copy(CopyRequest) -> TasksResponse;
    Admin: copy_where(CopyWhereRequest) -> TasksResponse;
    Admin: find_blockers(FindBlockersRequest) -> FindBlockersResponse;
    Admin: skip(SkipRequest) -> TasksResponse;
    Admin: accept(AcceptRequest) -> AcceptResponse;
    Admin: drain_node(NodeRequest) -> NodeResponse;
    Admin: undrain_node(NodeRequest) -> NodeResponse;
    Admin: remove_node(NodeRequest) -> NodeResponse;
    Admin: backup(BackupRequest) -> BackupResponse;
}
