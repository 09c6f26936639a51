//! A node answers other nodes' questions about its own tasks, on the data plane's threads.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tailrace_proto::{
    ListTablesRequest, ReadRecordsRequest, ReadTablesRequest, ReadTablesResponse, RecordAuditRequest,
    RecordAuditResponse, TailRequest, TailResponse, inspection_server::Inspection,
};
use tailrace_supervision::contained;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};

use crate::{
    inspection::{Inspector, Selection},
    leader::LeaderWatcher,
};

type Answer<T> = Result<Response<T>, Status>;

impl LeaderWatcher {
    fn local_tasks(&self) -> Result<Arc<dyn Inspector>, Status> {
        let inspector = self.inspector.get().cloned();
        inspector.ok_or_else(|| Status::unavailable("it runs no tasks yet"))
    }
}

#[tonic::async_trait]
impl Inspection for LeaderWatcher {
    type ReadRecordsStream = super::tail::Responses;

    async fn read_tables(&self, request: Request<ReadTablesRequest>) -> Answer<ReadTablesResponse> {
        let ReadTablesRequest { caller, request } = request.into_inner();
        self.context.peers.admit(caller.as_ref())?;
        let ListTablesRequest {
            pipeline,
            shard,
            tables,
        } = request.unwrap_or_default();
        let (selection, inspector) = (Selection::new(pipeline, shard, tables)?, self.local_tasks()?);
        let work = contained(async move { inspector.tables(selection).await });
        let answer = AbortOnDropHandle::new(self.context.host_runtime.spawn(work)).await;
        let answer = answer.map_err(|_| Status::aborted("it failed to read its tables"))?;
        Ok(Response::new(answer))
    }

    async fn read_records(&self, request: Request<ReadRecordsRequest>) -> Answer<Self::ReadRecordsStream> {
        let ReadRecordsRequest { caller, request } = request.into_inner();
        self.context.peers.admit(caller.as_ref())?;
        let TailRequest {
            pipeline,
            shard,
            tables,
        } = request.unwrap_or_default();
        let (selection, inspector) = (Selection::new(pipeline, shard, tables)?, self.local_tasks()?);
        let _on_host_runtime = self.context.host_runtime.enter();
        let records = inspector.records(selection).map_err(Status::resource_exhausted)?;
        let responses = stream::iter([TailResponse::default()]).chain(records);
        Ok(Response::new(responses.map(Ok).boxed()))
    }

    async fn record_audit(&self, request: Request<RecordAuditRequest>) -> Answer<RecordAuditResponse> {
        let RecordAuditRequest { caller, entry } = request.into_inner();
        self.context.peers.admit(caller.as_ref())?;
        let entry = entry.ok_or_else(|| Status::invalid_argument("the request has no entry"))?;
        self.leader_state().await?.record_audit(entry).await?;
        Ok(Response::new(RecordAuditResponse {}))
    }
}
