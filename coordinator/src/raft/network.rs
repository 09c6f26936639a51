//! This module is the sending side of Raft's transport.

use std::{sync::Arc, time::Duration};

use openraft::{
    EmptyNode, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
        VoteRequest, VoteResponse,
    },
};
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use tailrace_proto::RaftRequest;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{
    Snapshot, Types, Vote,
    messages::{AppendAnswer, Chunk},
};
use crate::{NodeId, peers::Peers};

/// A follower gets one heartbeat at a time, so one that has stalled must soon make room for the next.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// Every other call may be large, or wait for a slow disk.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CHUNK_BYTES: usize = 1 << 20;

type Reply<T> = Result<T, RPCError<Types>>;

pub(super) struct Network(pub Arc<Peers>);

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, target: NodeId, _: &EmptyNode) -> Client {
        Client {
            peers: self.0.clone(),
            target,
            is_behind: false,
        }
    }
}

pub(super) struct Client {
    peers: Arc<Peers>,
    target: NodeId,
    /// The follower has been found to lack an entry of an earlier term.
    is_behind: bool,
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Vec<u8>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Reply<AppendResult<Types>> {
        self.ensure_may_speak(&request.vote)?;
        let (previous, last) = (request.prev_log_id, request.last_log_id());
        // Once a call has failed, openraft searches with batches of old entries, again and again for a node that is
        // down. A follower that holds the last of them holds them all, so it is asked that first.
        let is_old = request
            .entries
            .last()
            .is_some_and(|entry| entry.log_id.leader_id != request.vote.leader_id);
        if is_old && !self.is_behind {
            let question = AppendEntriesRequest::<Types> {
                prev_log_id: last,
                entries: Vec::new(),
                ..request
            };
            match self.call(Method::Heartbeat, question).await.map_err(unreachable)? {
                AppendAnswer::Conflict => self.is_behind = true,
                answer => return answer.into_result(previous, last).map_err(unreachable),
            }
        }
        let method = if request.entries.is_empty() {
            Method::Heartbeat
        } else {
            Method::Append
        };
        let answer: AppendAnswer = self.call(method, request).await.map_err(unreachable)?;
        answer.into_result(previous, last).map_err(unreachable)
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Reply<VoteResponse<Types>> {
        self.call(Method::Vote, request).await.map_err(unreachable)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Reply<VoteResponse<Types>> {
        let answer = match self.call(Method::PreVote, &request).await {
            Err(status) if status.code() == Code::Unimplemented => self.compare_logs(request).await,
            answer => answer,
        };
        answer.map_err(unreachable)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            closed = cancel => Err(closed.into()),
            answer = self.send_chunks(vote, snapshot) => Ok(answer?),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Reply<TransferLeaderResponse<Types>> {
        // The other voters learn of the transfer from the successor's request for their votes.
        if *request.to_node_id() == self.target {
            self.call::<IgnoredAny>(Method::Campaign, request)
                .await
                .map_err(unreachable)?;
        }
        Ok(Ok(()))
    }
}

enum Method {
    Heartbeat,
    Append,
    Vote,
    PreVote,
    Campaign,
    Snapshot(Vec<u8>),
}

impl Client {
    fn ensure_may_speak(&self, vote: &Vote) -> Reply<()> {
        if self.peers.is_silent(vote.leader_id.term) {
            return Err(unreachable(Status::unavailable(
                "this leader is waiting to be replaced",
            )));
        }
        Ok(())
    }

    /// Release 0.2.0 has no pre-vote. The lowest of all votes changes nothing there, and its refusal tells where the
    /// voter's log ends.
    async fn compare_logs(&self, request: VoteRequest<Types>) -> Result<VoteResponse<Types>, Status> {
        let lowest = VoteRequest::<Types>::new(Vote::new(0, 0), request.last_log_id);
        let answer: VoteResponse<Types> = self.call(Method::Vote, lowest).await?;
        let vote_granted = answer.last_log_id <= request.last_log_id && answer.vote.leader_id <= request.vote.leader_id;
        Ok(VoteResponse { vote_granted, ..answer })
    }

    async fn send_chunks(&self, vote: Vote, snapshot: Snapshot) -> Reply<SnapshotResponse<Types>> {
        let (mut chunk, data) = (Chunk::first(vote, snapshot.meta), snapshot.snapshot);
        loop {
            self.ensure_may_speak(&vote)?;
            let end = data.len().min(chunk.offset + CHUNK_BYTES);
            chunk.done = end == data.len();
            let method = Method::Snapshot(data[chunk.offset..end].to_vec());
            let answer: SnapshotResponse<Types> = self.call(method, &chunk).await.map_err(unreachable)?;
            if chunk.done || answer.vote > vote {
                return Ok(answer);
            }
            chunk.offset = end;
        }
    }

    async fn call<T: DeserializeOwned>(&self, method: Method, request: impl Serialize) -> Result<T, Status> {
        let Self { peers, target, .. } = self;
        let payload = serde_json::to_vec(&request).map_err(|error| Status::internal(error.to_string()))?;
        let request = RaftRequest {
            caller: Some(peers.caller()),
            target: *target,
            payload,
            ..Default::default()
        };
        let mut client = peers.peer_client(*target)?;
        let time_limit = if matches!(method, Method::Heartbeat) {
            HEARTBEAT_TIMEOUT
        } else {
            CALL_TIMEOUT
        };
        let is_vote = matches!(method, Method::Vote);
        let response = timeout(time_limit, async {
            match method {
                Method::Heartbeat | Method::Append => client.append_entries(request).await,
                Method::Vote => client.vote(request).await,
                Method::PreVote => client.pre_vote(request).await,
                Method::Campaign => client.campaign(request).await,
                Method::Snapshot(snapshot_chunk) => {
                    client
                        .install_snapshot(RaftRequest {
                            snapshot_chunk,
                            ..request
                        })
                        .await
                }
            }
        });
        let response = response
            .await
            .map_err(|_| Status::deadline_exceeded("the node does not answer"))??;
        peers.record_heard(*target);
        let response = response.into_inner();
        if is_vote {
            peers.record_leadership(Duration::from_micros(response.leaderless_micros));
        }
        super::messages::decode_answer(&response.payload)
    }
}

fn unreachable(status: Status) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&status))
}
