//! This module answers what nodes ask of the leader.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tailrace_proto::{coordinator_server::Coordinator, node_message::Kind, *};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    CheckpointRecord, NodeId, SessionId,
    leader::{LeaderState, LeaderWatcher},
    state::{self, ClusterState, Command},
    supervisor::Job,
    version::PROGRESS_FORMAT,
    wire,
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

type Answer<T> = Result<Response<T>, Status>;

impl LeaderWatcher {
    async fn admit_as_leader(&self, caller: Option<Caller>) -> Result<(NodeId, Arc<LeaderState>), Status> {
        // To the caller, a stranger at its leader's address is one more way for the leader to be out of reach.
        let node = self
            .context
            .peers
            .admit(caller.as_ref())
            .map_err(|status| Status::unavailable(status.message()))?;
        Ok((node, self.leader_state().await?))
    }

    async fn look<T>(&self, caller: Option<Caller>, look: impl FnOnce(&ClusterState) -> T) -> Answer<T> {
        self.admit_as_leader(caller)
            .await?
            .1
            .read(look)
            .await
            .map(Response::new)
    }

    fn series(&self, state: &ClusterState, pipeline: &str) -> Result<String, Status> {
        Ok(state.series(self.context.peers.cluster().unwrap_or_default(), pipeline)?)
    }

    async fn record(&self, caller: Option<Caller>, command: impl FnOnce(NodeId) -> Command) -> Answer<Recorded> {
        let (node, leader_state) = self.admit_as_leader(caller).await?;
        leader_state.propose(command(node)).await?;
        Ok(Response::new(Recorded {}))
    }
}

#[tonic::async_trait]
impl Coordinator for LeaderWatcher {
    type LinkStream = ReceiverStream<Result<LeaderMessage, Status>>;

    async fn link(&self, request: Request<Streaming<NodeMessage>>) -> Answer<Self::LinkStream> {
        let mut inbound = request.into_inner();
        let first = timeout(HELLO_TIMEOUT, inbound.message()).await.unwrap_or(Ok(None))?;
        let Some(NodeMessage {
            kind: Some(Kind::Hello(hello)),
        }) = first
        else {
            return Err(Status::invalid_argument("a link must start with a hello"));
        };
        let (node, leader_state) = self.admit_as_leader(hello.caller.clone()).await?;
        let (sender, receiver) = mpsc::channel(64);
        let hello = leader_state.number_hello(node, hello);
        self.context
            .supervisor
            .start(Job::LinkToNode, leader_state.serve_link(hello, inbound, sender));
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn leave(&self, request: Request<SessionRequest>) -> Answer<LeaveResponse> {
        let SessionRequest { caller, session } = request.into_inner();
        let (node, leader_state) = self.admit_as_leader(caller).await?;
        leader_state.leave(node, SessionId(session)).await.map(Response::new)
    }

    async fn end_session(&self, request: Request<SessionRequest>) -> Answer<Recorded> {
        let SessionRequest { caller, session } = request.into_inner();
        self.record(caller, |node| Command::EndSession {
            node,
            session: SessionId(session),
            lost: false,
        })
        .await
    }

    async fn list_unfenced(&self, request: Request<ListUnfencedRequest>) -> Answer<ListUnfencedResponse> {
        let ListUnfencedRequest { caller, pipeline } = request.into_inner();
        let sessions = |state: &ClusterState| state.unfenced(&pipeline).iter().map(ToString::to_string).collect();
        self.look(caller, |state| ListUnfencedResponse {
            sessions: sessions(state),
        })
        .await
    }

    async fn mark_fenced(&self, request: Request<MarkFencedRequest>) -> Answer<Recorded> {
        let MarkFencedRequest {
            caller,
            pipeline,
            sessions,
        } = request.into_inner();
        self.admit_as_leader(caller)
            .await?
            .1
            .mark_fenced(pipeline, sessions.into_iter().map(SessionId).collect())
            .await?;
        Ok(Response::new(Recorded {}))
    }

    async fn confirm(&self, request: Request<ConfirmRequest>) -> Answer<ConfirmResponse> {
        let ConfirmRequest { caller, session, tasks } = request.into_inner();
        let (session, tasks) = (SessionId(session), tasks.into_iter().map(wire::key_and_epoch));
        let owned = |state: &ClusterState| tasks.map(|(key, epoch)| state.owns(&session, &key, epoch)).collect();
        self.look(caller, |state| ConfirmResponse { owned: owned(state) }).await
    }

    async fn load_checkpoint(&self, request: Request<LoadCheckpointRequest>) -> Answer<LoadCheckpointResponse> {
        let LoadCheckpointRequest {
            caller,
            pipeline,
            shard,
        } = request.into_inner();
        let position = |state: &ClusterState| state.pipelines().get(&pipeline)?.checkpoints.get(&shard).cloned();
        self.look(caller, |state| LoadCheckpointResponse {
            position: position(state),
        })
        .await
    }

    async fn submit_plan(&self, request: Request<SubmitPlanRequest>) -> Answer<SubmitPlanResponse> {
        let SubmitPlanRequest {
            caller,
            pipeline,
            advances,
            plan,
        } = request.into_inner();
        let (_, leader_state) = self.admit_as_leader(caller).await?;
        let series = self.series(&self.context.replica.read(), &pipeline)?;
        let advances = advances
            .into_iter()
            .map(|Advance { shard, epoch, from, to }| state::Advance { shard, epoch, from, to });
        let plan = plan.map(|body| (series, body.into()));
        leader_state
            .propose(Command::SubmitPlan {
                pipeline: pipeline.clone(),
                advances: advances.collect(),
                plan,
            })
            .await?;
        let last = self
            .context
            .replica
            .read()
            .pipelines()
            .get(&pipeline)
            .map_or(0, |it| it.plans.last);
        Ok(Response::new(SubmitPlanResponse { last }))
    }

    async fn list_plans(&self, request: Request<ListPlansRequest>) -> Answer<ListPlansResponse> {
        let ListPlansRequest {
            caller,
            pipeline,
            with_plans,
        } = request.into_inner();
        let list = |state: &ClusterState| {
            let series = self.series(state, &pipeline)?;
            let queue = &state.pipelines()[&pipeline].plans;
            let mut response = ListPlansResponse {
                series,
                last: queue.last,
                applied: queue.applied(),
                ..Default::default()
            };
            if with_plans {
                for plan in &queue.pending {
                    let body = plan.body.to_string();
                    response.plans.push(PendingPlan {
                        series: plan.series.clone(),
                        number: plan.number,
                        body,
                    });
                }
                let present = || state.tasks_of(&pipeline).filter(|(_, task)| !task.retired);
                response.shards = present().map(|(key, _)| key.shard.clone()).collect();
                let owners: BTreeSet<_> = present().filter_map(|(_, task)| task.owner).collect();
                response.nodes = owners.into_iter().collect();
            }
            Ok(response)
        };
        self.look(caller, list).await?.into_inner().map(Response::new)
    }

    async fn drop_plans(&self, request: Request<DropPlansRequest>) -> Answer<Recorded> {
        let DropPlansRequest {
            caller,
            pipeline,
            series,
            through,
        } = request.into_inner();
        let created = |state: &ClusterState| {
            let is_current = self.series(state, &pipeline).is_ok_and(|current| current == series);
            is_current.then(|| state.pipelines()[&pipeline].created)
        };
        let created = self.look(caller.clone(), created).await?.into_inner();
        let created = created.ok_or_else(|| Status::failed_precondition("the pipeline has been deleted"))?;
        self.record(caller, |_| Command::DropPlans {
            pipeline,
            created,
            through,
        })
        .await
    }

    async fn get_pipeline(&self, request: Request<GetPipelineRequest>) -> Answer<GetPipelineResponse> {
        let GetPipelineRequest { caller, pipeline } = request.into_inner();
        let found = self
            .look(caller, |state| wire::encode_pipeline(state, &pipeline))
            .await?;
        Ok(Response::new(found.into_inner()?))
    }

    async fn begin_purge(&self, request: Request<BeginPurgeRequest>) -> Answer<PurgeScope> {
        let request = request.into_inner();
        let (node, leader_state) = self.admit_as_leader(request.caller.clone()).await?;
        leader_state.begin_purge(node, request).await.map(Response::new)
    }

    async fn end_purge(&self, request: Request<EndPurgeRequest>) -> Answer<Recorded> {
        let request = request.into_inner();
        let (_, leader_state) = self.admit_as_leader(request.caller.clone()).await?;
        leader_state.end_purge(request).await?;
        Ok(Response::new(Recorded {}))
    }

    async fn record_progress(&self, request: Request<RecordProgressRequest>) -> Answer<Recorded> {
        let RecordProgressRequest { caller, tasks } = request.into_inner();
        if self.context.replica.read().format() < PROGRESS_FORMAT {
            return Err(Status::failed_precondition(format!(
                "it needs stored format {PROGRESS_FORMAT}"
            )));
        }
        let decode = |tailrace_proto::Checkpointed {
                          task,
                          sink,
                          reset,
                          copies,
                          former_names,
                          handover,
                          requests,
                      }| {
            let (key, epoch) = wire::key_and_epoch(task);
            (
                key,
                epoch,
                CheckpointRecord {
                    sink,
                    reset,
                    copies,
                    former_names: former_names.into_iter().collect(),
                    handover: handover.and_then(|json| serde_json::from_str(&json).ok()),
                    requests: requests.into_iter().collect(),
                },
            )
        };
        self.record(caller, |_| Command::RecordProgress {
            tasks: tasks.into_iter().map(decode).collect(),
        })
        .await
    }

    async fn store_checkpoint(&self, request: Request<StoreCheckpointRequest>) -> Answer<Recorded> {
        let StoreCheckpointRequest { caller, task, position } = request.into_inner();
        let (task, epoch) = wire::key_and_epoch(task);
        self.record(caller, |_| Command::StoreCheckpoint { task, epoch, position })
            .await
    }
}
