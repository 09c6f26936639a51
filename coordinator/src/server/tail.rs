//! The node that is asked for `Tail` gathers the records of all nodes.
//!
//! It listens on every node, whether or not that has one of the tasks, so a task that moves is heard from its first record on
//! and the leader is needed only at the start. Each stream has a connection of its own, which holds up no message of Raft's.
//! The streams are always read: what a slow caller has no room for is counted and dropped.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tailrace_proto::{AuditEntry, ReadRecordsRequest, TailRequest, TailResponse, inspection_client::InspectionClient};
use tailrace_supervision::contained;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

use crate::{NodeId, inspection::Selection, leader::LeaderWatcher, node_name, peers::Peers, wire};

/// This many bytes of records may wait for one caller.
const QUEUE_BYTES: usize = 8 << 20;
/// Each response and each record is charged this much beside its text.
const OVERHEAD_BYTES: usize = 256;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A count of records that were left out waits at most this long for a response to carry it.
const COUNT_DELAY: Duration = Duration::from_secs(1);

pub(super) type Responses = BoxStream<'static, Result<TailResponse, Status>>;

struct Relay {
    peers: Arc<Peers>,
    request: TailRequest,
    responses: mpsc::UnboundedSender<(TailResponse, OwnedSemaphorePermit)>,
    memory: Arc<Semaphore>,
    left_out: Arc<AtomicU64>,
}

impl LeaderWatcher {
    /// No record is shown unless the call is on the audit list. The work ends when the caller hangs up.
    pub(super) async fn start_tailing(&self, request: TailRequest, entry: AuditEntry) -> Result<Responses, Status> {
        let TailRequest {
            pipeline,
            shard,
            tables,
        } = request.clone();
        let (_, shards) = self.fetch_pipeline(&pipeline).await?;
        if let Some(shard) = shard.as_ref().filter(|shard| !shards.contains_key(*shard)) {
            return Err(Status::not_found(format!(
                "pipeline {pipeline} has no shard {shard:?}; `tailrace tasks {pipeline}` lists them"
            )));
        }
        Selection::new(pipeline, shard, tables)?;
        self.record_on_leader(entry).await?;

        let (responses, queue) = mpsc::unbounded_channel();
        let left_out = Arc::<AtomicU64>::default();
        let relay = Arc::new(Relay {
            peers: self.context.peers.clone(),
            request,
            responses,
            memory: Arc::new(Semaphore::new(QUEUE_BYTES)),
            left_out: left_out.clone(),
        });
        let (started, has_started) = oneshot::channel();
        let work = self.context.host_runtime.spawn(contained(relay.follow_nodes(started)));
        let work = AbortOnDropHandle::new(work);
        // The sender is only ever dropped.
        let _ = has_started.await;
        let later = stream::unfold((queue, left_out, work), |(mut queue, left_out, work)| async move {
            let mut response = loop {
                match timeout(COUNT_DELAY, queue.recv()).await {
                    Ok(queued) => break queued?.0,
                    Err(_) if left_out.load(Relaxed) > 0 => break TailResponse::default(),
                    Err(_) => {}
                }
            };
            response.left_out += left_out.swap(0, Relaxed);
            Some((response, (queue, left_out, work)))
        });
        Ok(stream::iter([TailResponse::default()]).chain(later).map(Ok).boxed())
    }
}

impl Relay {
    /// `started` is dropped once each of the nodes that are known now is listening, or has failed to.
    async fn follow_nodes(self: Arc<Self>, started: oneshot::Sender<()>) {
        let mut addresses = self.peers.addresses();
        let mut followed = HashMap::new();
        let mut started = Some(Arc::new(started));
        loop {
            let nodes = Vec::from_iter(addresses.borrow_and_update().keys().copied());
            followed.retain(|node, _| nodes.contains(node));
            for node in nodes {
                followed.entry(node).or_insert_with(|| {
                    let following = self.clone().follow_node(node, started.clone());
                    AbortOnDropHandle::new(tokio::spawn(contained(following)))
                });
            }
            started = None;
            if addresses.changed().await.is_err() {
                return;
            }
        }
    }

    async fn follow_node(self: Arc<Self>, node: NodeId, mut started: Option<Arc<oneshot::Sender<()>>>) {
        let name = node_name(node);
        let mut is_known_as_missing = false;
        loop {
            let connected = timeout(CONNECT_TIMEOUT, self.connect(node)).await;
            let is_late = started.take().is_none();
            let failure = match connected {
                Ok(Ok(responses)) => {
                    if is_late {
                        self.notify(format!("the records of node {name} are shown from now on"))
                            .await;
                    }
                    is_known_as_missing = false;
                    self.pass_on(responses).await
                }
                Ok(Err(status)) => status,
                Err(_) => Status::unavailable("it does not answer"),
            };
            if !is_known_as_missing {
                is_known_as_missing = true;
                let cause = wire::describe(&failure);
                self.notify(format!(
                    "the records of node {name}, if it has any, are missing: {cause}"
                ))
                .await;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn connect(&self, node: NodeId) -> Result<Streaming<TailResponse>, Status> {
        let mut client = InspectionClient::new(self.peers.own_channel(node)?).max_decoding_message_size(usize::MAX);
        let request = ReadRecordsRequest {
            caller: Some(self.peers.caller()),
            request: Some(self.request.clone()),
        };
        Ok(client.read_records(request).await?.into_inner())
    }

    /// This method returns why the stream has ended.
    async fn pass_on(&self, mut responses: Streaming<TailResponse>) -> Status {
        loop {
            let mut response = match responses.message().await {
                Ok(Some(response)) => response,
                Ok(None) => return Status::unavailable("it has stopped"),
                Err(status) => return status,
            };
            self.left_out.fetch_add(std::mem::take(&mut response.left_out), Relaxed);
            if response.records.is_empty() {
                continue;
            }
            let records = response.records.iter();
            let bytes: usize = records.map(|it| it.value.len() + it.key().len() + OVERHEAD_BYTES).sum();
            let permits = u32::try_from(bytes).unwrap_or(u32::MAX);
            match self.memory.clone().try_acquire_many_owned(permits) {
                Ok(memory) => drop(self.responses.send((response, memory))),
                Err(_) => {
                    self.left_out.fetch_add(response.records.len() as u64, Relaxed);
                }
            }
        }
    }

    /// A notice is never dropped, so it waits for room.
    async fn notify(&self, notice: String) {
        let permits = (notice.len() + OVERHEAD_BYTES) as u32;
        if let Ok(memory) = self.memory.clone().acquire_many_owned(permits).await {
            let response = TailResponse {
                notice: Some(notice),
                ..TailResponse::default()
            };
            let _ = self.responses.send((response, memory));
        }
    }
}
