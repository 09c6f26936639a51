//! The sending side of Raft's transport.

use std::{error::Error, sync::Arc, time::Duration};

use openraft::{
    AnyError, EmptyNode, LogId, RaftNetwork, RaftNetworkFactory, Vote,
    error::{InstallSnapshotError, RPCError, RaftError, RemoteError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse, VoteRequest,
        VoteResponse,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tailrace_proto::RaftRequest;
use tokio_util::task::AbortOnDropHandle;

use super::Types;
use crate::{NodeId, peers::Peers};

type Reply<T, E = RaftError<NodeId>> = Result<T, RPCError<NodeId, EmptyNode, E>>;

pub(super) struct Network(pub Arc<Peers>);

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, target: NodeId, _: &EmptyNode) -> Client {
        Client { route: Route { peers: self.0.clone(), target }, append: None, is_behind: false }
    }
}

pub(super) struct Client {
    route: Route,
    append: Option<Append>,
    /// The follower has been found to lack an entry of an earlier term.
    is_behind: bool,
}

/// An append under way. openraft gives each a fixed time, in which a large entry or a slow disk might never
/// succeed; so the call outlives that timeout, and the retry waits for it instead of starting over.
struct Append {
    after: (Vote<NodeId>, Option<LogId<NodeId>>),
    last: LogId<NodeId>,
    call: AbortOnDropHandle<Reply<AppendEntriesResponse<NodeId>>>,
}

impl RaftNetwork<Types> for Client {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Reply<AppendEntriesResponse<NodeId>> {
        let route = self.route.clone();
        if route.peers.is_silent(request.vote.leader_id.term) {
            return Err(Unreachable::new(&AnyError::error("this leader hears no majority")).into());
        }
        // Heartbeats prove leadership at the time that they are sent, so their answers are never reused.
        let Some(last) = request.entries.last().map(|entry| entry.log_id) else {
            return route.call(Method::Append, request, Vec::new()).await;
        };
        // openraft has a new leader send up to half its log again, which may be megabytes, before it can take office.
        // A follower that holds the last of these entries holds them all.
        if last.leader_id != request.vote.leader_id && !self.is_behind {
            let question = AppendEntriesRequest::<Types> { prev_log_id: Some(last), entries: Vec::new(), ..request };
            match route.clone().call(Method::Append, question, Vec::new()).await? {
                AppendEntriesResponse::Conflict => self.is_behind = true,
                answer => return Ok(answer),
            }
        }
        let after = (request.vote, request.prev_log_id);
        self.append.take_if(|append| append.after != after || append.last > last);
        let append = self.append.get_or_insert_with(|| {
            let call = tokio::spawn(route.call(Method::Append, request, Vec::new()));
            Append { after, last, call: AbortOnDropHandle::new(call) }
        });
        let (reply, sent) = ((&mut append.call).await, append.last);
        self.append = None;
        match reply.map_err(|error| Unreachable::new(&error))?? {
            AppendEntriesResponse::Success if sent < last => Ok(AppendEntriesResponse::PartialSuccess(Some(sent))),
            response => Ok(response),
        }
    }

    async fn install_snapshot(
        &mut self,
        mut request: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Reply<InstallSnapshotResponse<NodeId>, RaftError<NodeId, InstallSnapshotError>> {
        let chunk = std::mem::take(&mut request.data);
        self.route.clone().call(Method::Snapshot, request, chunk).await
    }

    async fn vote(&mut self, request: VoteRequest<NodeId>, _: RPCOption) -> Reply<VoteResponse<NodeId>> {
        ask_for_vote(self.route.peers.clone(), self.route.target, request).await
    }

    // Well within an election timeout, so that a restarted voter hears from the leader before it stands.
    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(Duration::from_millis(200)))
    }
}

pub(super) async fn ask_for_vote(
    peers: Arc<Peers>,
    target: NodeId,
    request: VoteRequest<NodeId>,
) -> Reply<VoteResponse<NodeId>> {
    Route { peers, target }.call(Method::Vote, request, Vec::new()).await
}

enum Method {
    Append,
    Vote,
    Snapshot,
}

#[derive(Clone)]
struct Route {
    peers: Arc<Peers>,
    target: NodeId,
}

impl Route {
    async fn call<T, E>(self, method: Method, request: impl Serialize, snapshot_chunk: Vec<u8>) -> Reply<T, E>
    where
        T: DeserializeOwned,
        E: Error + DeserializeOwned,
    {
        let Self { peers, target } = self;
        let payload = serde_json::to_vec(&request).map_err(|error| Unreachable::new(&error))?;
        let request = RaftRequest { caller: Some(peers.caller()), target, payload, snapshot_chunk };
        let mut client = peers.peer_client(target).map_err(|status| Unreachable::new(&status))?;
        let response = match method {
            Method::Append => client.append_entries(request).await,
            Method::Vote => client.vote(request).await,
            Method::Snapshot => client.install_snapshot(request).await,
        };
        let payload = response.map_err(|status| Unreachable::new(&status))?.into_inner().payload;
        peers.note_heard(target);
        let result: Result<T, E> = serde_json::from_slice(&payload).map_err(|error| Unreachable::new(&error))?;
        result.map_err(|error| RemoteError::new(target, error).into())
    }
}
