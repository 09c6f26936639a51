//! This module holds what this node knows of the others: where they are, and which leads. That may be out of date, but
//! it only decides whom to call. A message that reaches the wrong node is refused there.

use std::{
    collections::{BTreeMap, HashMap},
    sync::OnceLock,
    time::Duration,
};

use parking_lot::Mutex;
use tailrace_proto::{
    Addresses, Caller, Greeting, KnownLeader, coordinator_client::CoordinatorClient, peer_client::PeerClient,
};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tonic::{Status, body::Body, codegen::http, metadata::MetadataValue};
use tower::{ServiceExt, util::BoxCloneSyncService};

use crate::{ClientTls, NodeId, endpoint, local_user, node_name, raft::Identity, wire::MAX_NODE_MESSAGE_BYTES};

const PROTOCOL: u32 = 1;
/// A node without a cluster sets this key in the metadata of its refusals. A node that may found one relies on that.
const NOT_JOINED_KEY: &str = "tailrace-not-joined";
/// Release 0.2 knows no such key, and goes by these words at the end of the message.
const NOT_JOINED_TEXT: &str = "has not joined a cluster yet";

pub(crate) type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;
/// This function makes a channel to an address, which connects when it is first used.
pub(crate) type Dial = Box<dyn Fn(&str) -> Result<Channel, Status> + Send + Sync>;

fn not_joined(node: &str) -> Status {
    let mut status = Status::unavailable(format!("node {node} {NOT_JOINED_TEXT}"));
    status
        .metadata_mut()
        .insert(NOT_JOINED_KEY, MetadataValue::from_static("1"));
    status
}

/// This function returns whether the node that gave this answer belongs to no cluster.
pub(crate) fn is_not_joined(status: &Status) -> bool {
    status.metadata().contains_key(NOT_JOINED_KEY) || status.message().ends_with(NOT_JOINED_TEXT)
}

pub(crate) fn dial_tcp(tls: Option<ClientTls>, authenticates_by_user: bool) -> Dial {
    Box::new(move |address| {
        let endpoint = endpoint(address, tls.as_ref()).map_err(|error| Status::unavailable(format!("{error:#}")))?;
        let channel = if authenticates_by_user {
            local_user::channel_to_trusted_user(&endpoint, None)
        } else {
            endpoint.connect_lazy()
        };
        Ok(Channel::new(
            channel.map_err(|error| Status::from_error(Box::new(error))),
        ))
    })
}

/// Leaders are ordered as Raft orders leaders, so the greatest heard of is the latest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Leader {
    pub term: u64,
    pub node: NodeId,
}

pub(crate) struct Peers {
    node: NodeId,
    advertised: String,
    /// This node reaches itself here, since the advertised address may not allow that.
    local: String,
    dial: Dial,
    cluster: OnceLock<String>,
    addresses: watch::Sender<BTreeMap<NodeId, String>>,
    voters: watch::Sender<Vec<NodeId>>,
    leader: watch::Sender<Option<Leader>>,
    channels: Mutex<HashMap<String, Channel>>,
    last_heard: Mutex<HashMap<NodeId, Instant>>,
    /// See [`Self::leaderless_for`].
    last_led: Mutex<Instant>,
    /// In this term the node leads but sends nothing, so that it is replaced.
    silent_term: Mutex<Option<u64>>,
    /// This lock is held while this node answers a candidate, and while it decides to stand. Otherwise a vote could
    /// fall between the decision and its effect, and the node would undo the election that it has just voted in.
    pub voting: tokio::sync::Mutex<()>,
}

impl Peers {
    pub fn new(identity: &Identity, advertised: String, local: String, dial: Dial) -> Self {
        let mut addresses = identity.addresses.clone();
        addresses.insert(identity.node, advertised.clone());
        Self {
            node: identity.node,
            advertised,
            local,
            dial,
            cluster: identity.cluster.clone().map(OnceLock::from).unwrap_or_default(),
            addresses: watch::Sender::new(addresses),
            voters: watch::Sender::default(),
            leader: watch::Sender::new(None),
            channels: Mutex::default(),
            last_heard: Mutex::default(),
            last_led: Mutex::new(Instant::now()),
            silent_term: Mutex::default(),
            voting: Default::default(),
        }
    }

    pub fn node(&self) -> NodeId {
        self.node
    }

    pub fn cluster(&self) -> Option<&str> {
        self.cluster.get().map(String::as_str)
    }

    /// The cluster's id must be on disk first.
    pub fn enter(&self, cluster: &str) {
        self.cluster.get_or_init(|| cluster.to_owned());
    }

    pub fn caller(&self) -> Caller {
        let cluster = self.cluster().unwrap_or_default().to_owned();
        Caller {
            protocol: PROTOCOL,
            cluster,
            node: self.node,
            address: self.advertised.clone(),
        }
    }

    /// This method refuses a caller from another cluster, and records the address of one from this.
    pub fn admit(&self, caller: Option<&Caller>) -> Result<NodeId, Status> {
        let caller = caller.ok_or_else(|| Status::invalid_argument("the request does not name its caller"))?;
        let (me, them) = (node_name(self.node), node_name(caller.node));
        if caller.protocol > PROTOCOL {
            let newer = caller.protocol;
            return Err(Status::unimplemented(format!(
                "node {me} speaks protocol {PROTOCOL}, not {newer}; upgrade it"
            )));
        }
        let ours = self.cluster().ok_or_else(|| not_joined(&me))?;
        if caller.cluster != ours {
            let theirs = &caller.cluster;
            return Err(Status::failed_precondition(format!(
                "node {them} belongs to another cluster ({theirs}) than node {me} ({ours})"
            )));
        }
        self.record_address(caller.node, &caller.address);
        self.record_heard(caller.node);
        Ok(caller.node)
    }

    pub fn record_heard(&self, node: NodeId) {
        self.last_heard.lock().insert(node, Instant::now());
    }

    pub fn was_heard_within(&self, node: NodeId, span: Duration) -> bool {
        self.last_heard.lock().get(&node).is_some_and(|at| at.elapsed() < span)
    }

    /// This method records that a leader was at work so long ago. It must be called before this node does anything
    /// that counts towards a leader's quorum, as a follower or as that leader.
    pub fn record_leadership(&self, age: Duration) {
        if let Some(at) = Instant::now().checked_sub(age) {
            let mut last_led = self.last_led.lock();
            *last_led = at.max(*last_led);
        }
    }

    /// This method returns for how long neither this node nor any that has answered its request for a vote has counted
    /// towards a leader's quorum. It is never longer than the process has run. [`crate::decide::leases`] rests on it.
    pub fn leaderless_for(&self) -> Duration {
        self.last_led.lock().elapsed()
    }

    pub fn set_silent(&self, term: u64, is_silent: bool) {
        *self.silent_term.lock() = is_silent.then_some(term);
    }

    pub fn is_silent(&self, term: u64) -> bool {
        *self.silent_term.lock() == Some(term)
    }

    pub fn addresses(&self) -> watch::Receiver<BTreeMap<NodeId, String>> {
        self.addresses.subscribe()
    }

    pub fn address_of(&self, node: NodeId) -> Option<String> {
        self.addresses.borrow().get(&node).cloned()
    }

    pub fn record_address(&self, node: NodeId, address: &str) {
        if node != self.node && self.addresses.borrow().get(&node).is_none_or(|known| known != address) {
            self.addresses
                .send_modify(|addresses| drop(addresses.insert(node, address.to_owned())));
        }
    }

    /// This method takes the leader's list, which is the best there is, since every node calls it.
    pub fn adopt_addresses(
        &self,
        Addresses {
            nodes: mut addresses,
            voters,
        }: Addresses,
        leader: NodeId,
    ) {
        if leader != self.node {
            self.record_voters(voters);
            addresses.insert(self.node, self.advertised.clone());
            self.channels
                .lock()
                .retain(|address, _| *address == self.local || addresses.values().any(|it| it == address));
            self.addresses
                .send_if_modified(|known| std::mem::replace(known, addresses) != *known);
        }
    }

    pub fn forget(&self, node: NodeId) {
        self.disconnect(node);
        self.last_heard.lock().remove(&node);
        self.addresses
            .send_if_modified(|addresses| addresses.remove(&node).is_some());
    }

    /// The list is empty until a leader has sent one.
    pub fn voters(&self) -> watch::Receiver<Vec<NodeId>> {
        self.voters.subscribe()
    }

    pub fn record_voters(&self, voters: Vec<NodeId>) {
        self.voters
            .send_if_modified(|known| std::mem::replace(known, voters) != *known);
    }

    pub fn leader(&self) -> watch::Receiver<Option<Leader>> {
        self.leader.subscribe()
    }

    pub fn record_leader(&self, leader: Leader) {
        self.leader.send_if_modified(|known| {
            let is_later = Some(leader) > *known;
            if is_later {
                *known = Some(leader);
            }
            is_later
        });
    }

    pub fn greeting(&self) -> Greeting {
        let leader = *self.leader.borrow();
        let leader = leader.and_then(|Leader { term, node }| {
            Some(KnownLeader {
                term,
                node,
                address: self.address_of(node)?,
            })
        });
        Greeting {
            cluster: self.cluster().unwrap_or_default().to_owned(),
            node: self.node,
            leader,
        }
    }

    pub async fn greet(&self, address: &str) -> Result<Greeting, Status> {
        let mut client = PeerClient::new(self.channel_to(address)?);
        let answer = timeout(Duration::from_secs(2), client.greet(self.caller())).await;
        let answer = answer.unwrap_or_else(|_| Err(Status::unavailable("it does not answer")));
        Ok(answer?.into_inner())
    }

    /// The greeting must be from this cluster.
    pub fn learn(&self, greeting: Greeting, reached_at: &str) {
        // A --join address may be a load balancer's, so it never replaces one that the node itself gave.
        if self.address_of(greeting.node).is_none() {
            self.record_address(greeting.node, reached_at);
        }
        if let Some(KnownLeader { term, node, address }) = greeting.leader {
            let leader = Leader { term, node };
            if Some(leader) >= *self.leader.borrow() {
                self.record_address(node, &address);
            }
            self.record_leader(leader);
        }
    }

    pub fn peer_client(&self, node: NodeId) -> Result<PeerClient<Channel>, Status> {
        Ok(PeerClient::new(self.channel(node)?))
    }

    pub fn coordinator_client(&self, node: NodeId) -> Result<CoordinatorClient<Channel>, Status> {
        Ok(CoordinatorClient::new(self.channel(node)?).max_decoding_message_size(MAX_NODE_MESSAGE_BYTES))
    }

    pub fn channel(&self, node: NodeId) -> Result<Channel, Status> {
        let unknown = || Status::unavailable(format!("the address of node {} is not known", node_name(node)));
        self.channel_to(&self.route_to(node).ok_or_else(unknown)?)
    }

    /// This channel shares its connection with no other, so a long stream on it cannot hold up their calls.
    pub fn own_channel(&self, node: NodeId) -> Result<Channel, Status> {
        let unknown = || Status::unavailable("its address is not known");
        (self.dial)(&self.route_to(node).ok_or_else(unknown)?)
    }

    /// This method makes the next call use a new connection, since this one may be a black hole.
    pub fn disconnect(&self, node: NodeId) {
        if let Some(address) = self.route_to(node) {
            self.channels.lock().remove(&address);
        }
    }

    fn route_to(&self, node: NodeId) -> Option<String> {
        if node == self.node {
            Some(self.local.clone())
        } else {
            self.address_of(node)
        }
    }

    fn channel_to(&self, address: &str) -> Result<Channel, Status> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        Ok(channels
            .entry(address.to_owned())
            .or_insert((self.dial)(address)?)
            .clone())
    }

    /// This method calls the leader until `call` succeeds or fails for good, or `time_limit` has run out. A call to a
    /// leader that has been replaced is dropped, since a frozen one would never answer it.
    pub async fn call_leader<T, F>(&self, time_limit: Duration, call: impl Fn(NodeId) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let deadline = Instant::now() + time_limit;
        let mut leaders = self.leader();
        let mut cause = "none has been elected".to_owned();
        loop {
            let leader = *leaders.borrow_and_update();
            let attempt = async {
                if let Some(Leader { node, .. }) = leader {
                    match call(node).await {
                        Err(status) if crate::wire::is_retryable(&status) => {
                            cause = format!(
                                "the last was node {}: {}",
                                node_name(node),
                                crate::wire::describe(&status)
                            );
                        }
                        answer => return Some(answer),
                    }
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
                None
            };
            tokio::select! {
                answer = attempt => if let Some(answer) = answer { return answer },
                _ = leaders.changed() => {}
            }
            if Instant::now() >= deadline {
                return Err(Status::unavailable(format!(
                    "the cluster has no leader that this node can reach ({cause}); a majority of its voters must be up"
                )));
            }
        }
    }
}
