//! This module answers greetings, and is the receiving side of Raft's transport.

use std::time::Duration;

use openraft::{
    async_runtime::WatchReceiver,
    raft::{SnapshotResponse, TransferLeaderRequest, VoteRequest},
};
use serde::{Serialize, de::DeserializeOwned};
use tailrace_proto::{Caller, Greeting, RaftRequest, RaftResponse, peer_server::Peer};
use tonic::{Request, Response, Status};

use crate::{
    leader::LeaderWatcher,
    node_name,
    raft::{AppendAnswer, Chunk, Types, Vote, encode_answer},
};

type Answer<T> = Result<Response<T>, Status>;

impl LeaderWatcher {
    /// A wiped node has forgotten its votes and its log, so it must never answer for the one that it replaced.
    fn accept(&self, request: Request<RaftRequest>) -> Result<RaftRequest, Status> {
        let (peers, request) = (&self.context.peers, request.into_inner());
        peers.admit(request.caller.as_ref())?;
        if request.target != peers.node() {
            let (me, target) = (node_name(peers.node()), node_name(request.target));
            return Err(Status::failed_precondition(format!(
                "this is node {me}, not node {target}"
            )));
        }
        Ok(request)
    }

    fn own_vote(&self) -> Vote {
        self.context.raft.server_metrics().borrow_watched().vote
    }
}

fn decode<T: DeserializeOwned>(request: &RaftRequest) -> Result<T, Status> {
    // The parser's own message may quote a secret.
    serde_json::from_slice(&request.payload).map_err(|_| Status::invalid_argument("the Raft message is malformed"))
}

fn encode(result: Result<impl Serialize, impl std::error::Error>) -> Answer<RaftResponse> {
    let answer = result.map_err(|error| Status::unavailable(format!("Raft has stopped: {error}")))?;
    Ok(Response::new(RaftResponse {
        payload: encode_answer(answer)?,
        leaderless_micros: 0,
    }))
}

#[tonic::async_trait]
impl Peer for LeaderWatcher {
    async fn greet(&self, request: Request<Caller>) -> Answer<Greeting> {
        let (peers, mut caller) = (&self.context.peers, request.into_inner());
        if caller.cluster.is_empty() {
            caller.cluster = peers.cluster().unwrap_or_default().to_owned();
        }
        peers.admit(Some(&caller))?;
        Ok(Response::new(peers.greeting()))
    }

    async fn append_entries(&self, request: Request<RaftRequest>) -> Answer<RaftResponse> {
        let request = decode(&self.accept(request)?)?;
        self.context.peers.record_leadership(Duration::ZERO);
        encode(self.context.raft.append_entries(request).await.map(AppendAnswer::from))
    }

    async fn vote(&self, request: Request<RaftRequest>) -> Answer<RaftResponse> {
        let mut request: VoteRequest<Types> = decode(&self.accept(request)?)?;
        // A successor of release 0.2.0 does not say that it was asked to stand.
        if self
            .current()
            .is_some_and(|leader_state| leader_state.successor() == Some(request.vote.leader_id.node_id))
        {
            request.leadership_transfer_from = Some(self.own_vote());
        }
        let _voting = self.context.peers.voting.lock().await;
        let mut answer = encode(self.context.raft.vote(request).await)?;
        // The time is read after the vote, from which on this node refuses every earlier leader.
        answer.get_mut().leaderless_micros = self.context.peers.leaderless_for().as_micros() as u64;
        Ok(answer)
    }

    async fn pre_vote(&self, request: Request<RaftRequest>) -> Answer<RaftResponse> {
        let request = decode(&self.accept(request)?)?;
        // After a stall of this node, its leader's heartbeats wait beside this request, and must be heard first.
        // Otherwise the candidate would unseat that leader, and then be refused its votes.
        tokio::time::sleep(self.context.timing.election / 14).await;
        encode(self.context.raft.pre_vote(request).await)
    }

    async fn install_snapshot(&self, request: Request<RaftRequest>) -> Answer<RaftResponse> {
        let request = self.accept(request)?;
        let chunk: Chunk = decode(&request)?;
        self.context.peers.record_leadership(Duration::ZERO);
        let (leader, own) = (chunk.vote, self.own_vote());
        let whole = if leader >= own {
            self.incoming.lock().receive(chunk, &request.snapshot_chunk)?
        } else {
            None
        };
        encode(match whole {
            Some(snapshot) => self.context.raft.install_full_snapshot(leader, snapshot).await,
            None => Ok(SnapshotResponse::new(own)),
        })
    }

    async fn campaign(&self, request: Request<RaftRequest>) -> Answer<RaftResponse> {
        let request = self.accept(request)?;
        let transfer = if request.payload.is_empty() {
            // A leader of release 0.2.0 sends no request, but has seen to it that this node has its whole log.
            let leader = self.own_vote();
            if request
                .caller
                .is_none_or(|caller| caller.node != leader.leader_id.node_id)
            {
                return Err(Status::failed_precondition("this node follows another leader"));
            }
            TransferLeaderRequest::new(leader, request.target, None)
        } else {
            decode(&request)?
        };
        let outcome = self.context.raft.handle_transfer_leader(transfer).await;
        if let Ok(Err(refusal)) = &outcome {
            return Err(Status::failed_precondition(refusal.to_string()));
        }
        encode(outcome.map(drop))
    }
}
