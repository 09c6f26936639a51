//! `Purge` is long work for the data plane, so the node that is asked does it, under a claim that the leader records.
//!
//! A claim takes a shard's checkpoint away and is put on the audit list. So every purge starts as a dry run, and claims only
//! if that is not refused and finds something to remove.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, stream, stream::BoxStream};
use tailrace_proto::{
    AuditEntry, BeginPurgeRequest, EndPurgeRequest, GetPipelineResponse, PurgeItem, PurgeRequest, PurgeResponse,
    PurgeScope,
};
use tailrace_supervision::contained;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::admin::LEADER_TIMEOUT;
use crate::{Purged, Shard, leader::LeaderWatcher, model::unique_id, wire};

const SOURCES_AT_ONCE: usize = 32;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(super) type Responses = BoxStream<'static, Result<PurgeResponse, Status>>;
type Sender = mpsc::Sender<Result<PurgeResponse, Status>>;

fn would_remove(preview: &PurgeResponse) -> bool {
    preview.items.iter().any(|item| item.outcome == PurgeItem::WOULD_REMOVE)
}

impl LeaderWatcher {
    /// The work ends when the caller hangs up, and the claim is given back even then.
    pub(super) fn start_purging(&self, request: PurgeRequest, entry: AuditEntry) -> Responses {
        let (sender, responses) = mpsc::channel(16);
        let watcher = self.clone();
        self.context.host_runtime.spawn(contained(async move {
            let outcome = watcher.preview_and_purge(&request, entry, &sender).await;
            let _ = sender.send(outcome).await;
        }));
        ReceiverStream::new(responses).boxed()
    }

    async fn preview_and_purge(
        &self,
        request: &PurgeRequest,
        entry: AuditEntry,
        sender: &Sender,
    ) -> Result<PurgeResponse, Status> {
        let mut preview = Box::pin(self.preview_purge(request, sender)).await?;
        if request.dry_run || !would_remove(&preview) {
            preview.dry_run = request.dry_run;
            return Ok(preview);
        }
        let mut end = EndPurgeRequest {
            caller: Some(self.context.peers.caller()),
            pipeline: request.pipeline.clone(),
            id: unique_id(),
            ..EndPurgeRequest::default()
        };
        let outcome = Box::pin(async {
            let scope = self.claim(request, &end.id).await?;
            self.record_on_leader(entry).await?;
            self.purge_scope(request, scope, &mut end, sender).await
        })
        .await;
        // A call that seems to have failed may have made the claim.
        self.give_claim_back(end).await;
        outcome
    }

    /// The sink is searched even for a name that the cluster does not know, since the shard may have left before a restore.
    async fn preview_purge(&self, request: &PurgeRequest, sender: &Sender) -> Result<PurgeResponse, Status> {
        let request = PurgeRequest {
            dry_run: true,
            ..request.clone()
        };
        let mut scope = self.claim(&request, "").await?;
        let (unknown_name, mut unused) = (scope.unknown_name.take(), EndPurgeRequest::default());
        let mut outcome = self.purge_scope(&request, scope, &mut unused, sender).await;
        let items = outcome.iter_mut().flat_map(|preview| &mut preview.items);
        for item in items.filter(|item| item.outcome == PurgeItem::REMOVED) {
            item.outcome = PurgeItem::WOULD_REMOVE.into();
        }
        match (outcome, unknown_name) {
            (Ok(preview), Some(unknown)) if !would_remove(&preview) => Err(Status::not_found(unknown)),
            (Err(refusal), Some(unknown)) => Err(Status::not_found(format!(
                "{unknown}. The sink was not searched for it: {}",
                refusal.message()
            ))),
            (outcome, _) => outcome,
        }
    }

    async fn purge_scope(
        &self,
        request: &PurgeRequest,
        mut scope: PurgeScope,
        end: &mut EndPurgeRequest,
        sender: &Sender,
    ) -> Result<PurgeResponse, Status> {
        let tombstones = std::mem::take(&mut scope.tombstones);
        let present = scope.present.take().map(wire::decode_pipeline);
        let (parser, asked) = (self.context.parser.clone(), request.clone());
        let (progress, mut lines) = mpsc::channel(16);
        let work = async move { parser.purge(asked, scope, present, progress).await };
        let mut work = AbortOnDropHandle::new(tokio::spawn(contained(work)));
        let purged = loop {
            tokio::select! {
                done = &mut work => break done.unwrap_or_else(|error| Err(error.to_string())),
                Some(line) = lines.recv() => {
                    // A reader that is behind only misses a line of progress.
                    let _ = sender.try_send(Ok(PurgeResponse { progress: Some(line), ..PurgeResponse::default() }));
                }
                () = sender.closed() => {
                    work.abort();
                    let _ = work.await;
                    return Err(Status::cancelled("the caller has gone"));
                }
            }
        };
        let Purged {
            mut items,
            is_unfinished,
            taken_over,
        } = purged.map_err(Status::failed_precondition)?;

        // A shard whose checkpoint may still stand needs its slot if it returns.
        let keeps_slots = is_unfinished && request.shard.is_some() && !request.forget;
        let tombstones = if keeps_slots { Vec::new() } else { tombstones };
        let slots = self.free_slots(request, tombstones, &taken_over, &mut items).await;
        end.is_finished = !is_unfinished || request.forget;
        end.settled_tombstones = slots;
        Ok(PurgeResponse {
            progress: None,
            pipeline: request.pipeline.clone(),
            shard: request.shard.clone(),
            dry_run: request.dry_run,
            is_complete: items.iter().all(|item| item.outcome != PurgeItem::LEFT),
            items,
        })
    }

    /// This method returns the shards whose sources need not be asked again.
    async fn free_slots(
        &self,
        request: &PurgeRequest,
        tombstones: Vec<GetPipelineResponse>,
        taken_over: &BTreeSet<String>,
        items: &mut Vec<PurgeItem>,
    ) -> Vec<String> {
        let mut settled = Vec::new();
        let mut freed = 0;
        for (definition, shards) in tombstones.into_iter().map(wire::decode_pipeline) {
            let (foreign, own): (Vec<_>, Vec<_>) = shards.into_iter().partition(|(name, _)| taken_over.contains(name));
            for (name, _) in foreign {
                let why = "the shard's new writer may be using it";
                items.push(PurgeItem::kept(format!("the slot of shard {name}"), why));
                settled.push(name);
            }
            let definition = &definition;
            let calls = stream::iter(own).map(|(name, shard): (String, Shard)| async move {
                let outcome = match request.dry_run {
                    true => Ok(()),
                    false => self.free_slot(definition, &name, &shard).await,
                };
                (name, outcome)
            });
            let outcomes: Vec<_> = calls.buffered(SOURCES_AT_ONCE).boxed().collect().await;
            for (name, outcome) in outcomes {
                if outcome.is_ok() || request.forget {
                    settled.push(name.clone());
                }
                let fix =
                    "If the server is gone for good, purge again with --forget, so that the cluster stops asking it.";
                match outcome {
                    Ok(()) => freed += 1,
                    Err(cause) => {
                        let fix = (!request.forget).then(|| fix.to_owned());
                        items.push(PurgeItem::left(format!("the slot of shard {name}"), cause, fix));
                    }
                }
            }
        }
        if freed > 0 {
            items.push(PurgeItem::removed("slots on the source's servers", freed));
        }
        settled
    }

    async fn free_slot(&self, definition: &str, name: &str, shard: &Shard) -> Result<(), String> {
        if !self.context.lease.is_held() {
            return Err("this node's lease has run out".into());
        }
        let time_limit = self.context.timing.retire_timeout;
        let cluster = self.context.peers.cluster().unwrap_or_default();
        let call = timeout(
            time_limit,
            self.context.parser.retire(definition, (name, shard), cluster),
        )
        .await;
        call.unwrap_or_else(|_| Err(format!("its server gave no answer in {time_limit:?}")))
    }

    async fn claim(&self, request: &PurgeRequest, id: &str) -> Result<PurgeScope, Status> {
        let peers = &self.context.peers;
        let ask = |leader| async move {
            let request = BeginPurgeRequest {
                caller: Some(peers.caller()),
                pipeline: request.pipeline.clone(),
                shard: request.shard.clone(),
                id: id.to_owned(),
                dry_run: request.dry_run,
            };
            let mut leader = peers.coordinator_client(leader)?.max_decoding_message_size(usize::MAX);
            Ok(leader.begin_purge(request).await?.into_inner())
        };
        peers.call_leader(LEADER_TIMEOUT, ask).await
    }

    /// The claim holds tasks back for as long as this node's session lasts, so the call is repeated until a leader answers.
    async fn give_claim_back(&self, end: EndPurgeRequest) {
        let (peers, end) = (&self.context.peers, &end);
        let ask = |leader| async move { peers.coordinator_client(leader)?.end_purge(end.clone()).await };
        while let Err(status) = peers.call_leader(LEADER_TIMEOUT, ask).await {
            if !wire::is_retryable(&status) {
                return tracing::debug!("the end of a purge is not recorded: {}", status.message());
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}
