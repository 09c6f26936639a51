//! This module says what the audit list tells of each call: who made it, and what it names.

use tailrace_proto::*;
use tonic::{Request, Status, metadata::MetadataValue};

use super::admin::{LEADER_TIMEOUT, role_of};
use crate::{
    leader::LeaderWatcher,
    security::{Principal, Role},
};

/// A node that forwards a call names its caller in this header.
const PRINCIPAL: &str = "tailrace-principal-bin";

/// Only a node may speak for another caller.
pub(super) fn principal_of<Q>(request: &Request<Q>) -> Principal {
    let forwarded = || serde_json::from_slice(&request.metadata().get_bin(PRINCIPAL)?.to_bytes().ok()?).ok();
    let forwarded = (role_of(request) == Role::Node).then(forwarded).flatten();
    forwarded
        .or_else(|| request.extensions().get::<Principal>().cloned())
        .unwrap_or_default()
}

pub(super) fn forward_principal<Q>(principal: &Principal, request: &mut Request<Q>) {
    let encoded = serde_json::to_vec(principal).unwrap_or_default();
    request
        .metadata_mut()
        .insert_bin(PRINCIPAL, MetadataValue::from_bytes(&encoded));
}

/// This function returns the entry for a call of the method with this name.
pub(super) fn entry_of<Q: Audited>(method: &str, request: &Request<Q>) -> AuditEntry {
    let Principal { who, address, api } = principal_of(request);
    let objects = ["_pipeline", "_node", "_tasks", "_position"];
    let verb = objects.iter().find_map(|object| method.strip_suffix(object));
    AuditEntry {
        who,
        address,
        api,
        action: verb.unwrap_or(method).replace('_', "-"),
        ..request.get_ref().subject()
    }
}

impl LeaderWatcher {
    /// This method lists a call that this node serves, whether or not it leads.
    pub(super) async fn record_on_leader(&self, entry: AuditEntry) -> Result<(), Status> {
        let (peers, entry) = (&self.context.peers, &entry);
        let record = |leader| async move {
            let request = RecordAuditRequest {
                caller: Some(peers.caller()),
                entry: Some(entry.clone()),
            };
            let mut client = inspection_client::InspectionClient::new(peers.channel(leader)?);
            client.record_audit(request).await.map(drop)
        };
        peers.call_leader(LEADER_TIMEOUT, record).await
    }
}

/// The request of each call that needs the admin role says what the audit list may show of it. That is never a secret,
/// nor text that may hold a row's values.
#[diagnostic::on_unimplemented(note = "describe the request in coordinator/src/server/audit.rs")]
pub(super) trait Audited {
    /// The entry has only its pipeline, its details and whether it is read-only.
    fn subject(&self) -> AuditEntry;
}

/// The details are the parts that are present, each after its label.
fn about(pipeline: &str, parts: &[(&str, Option<&str>)]) -> AuditEntry {
    let parts = parts
        .iter()
        .filter_map(|(label, value)| Some(format!("{label} {}", (*value)?)));
    AuditEntry {
        pipeline: Some(pipeline.to_owned()),
        details: Vec::from_iter(parts).join(", "),
        ..AuditEntry::default()
    }
}

fn read_only(entry: AuditEntry) -> AuditEntry {
    AuditEntry {
        is_read_only: true,
        ..entry
    }
}

/// The leader describes the edit once it has read the file.
impl Audited for ApplyRequest {
    fn subject(&self) -> AuditEntry {
        AuditEntry::default()
    }
}

/// The leader names the node once it has found it.
impl Audited for NodeRequest {
    fn subject(&self) -> AuditEntry {
        AuditEntry::default()
    }
}

impl Audited for PipelineRequest {
    fn subject(&self) -> AuditEntry {
        about(&self.pipeline, &[])
    }
}

impl Audited for RestartTasksRequest {
    fn subject(&self) -> AuditEntry {
        let only = self.only_failed.then_some("failed tasks");
        about(&self.pipeline, &[("shard", self.shard.as_deref()), ("only", only)])
    }
}

impl Audited for ResetPositionRequest {
    fn subject(&self) -> AuditEntry {
        // A whole position may hold the key at which a copy stands.
        let is_whole = self.position.contains('{');
        let position = if is_whole { "a position in JSON" } else { &self.position };
        about(
            &self.pipeline,
            &[("shard", Some(self.shard.as_str())), ("to", Some(position))],
        )
    }
}

impl Audited for CopyRequest {
    fn subject(&self) -> AuditEntry {
        let parts = [("table", Some(self.table.as_str())), ("shard", self.shard.as_deref())];
        about(&self.pipeline, &parts)
    }
}

/// The condition may spell out a row's values, so it is left out.
impl Audited for CopyWhereRequest {
    fn subject(&self) -> AuditEntry {
        let parts = [("table", Some(self.table.as_str())), ("shard", self.shard.as_deref())];
        about(&self.pipeline, &parts)
    }
}

/// The answer shows the keys of rows.
impl Audited for FindBlockersRequest {
    fn subject(&self) -> AuditEntry {
        read_only(about(&self.pipeline, &[("shard", Some(self.shard.as_str()))]))
    }
}

impl Audited for SkipRequest {
    fn subject(&self) -> AuditEntry {
        let parts = [
            ("shard", Some(self.shard.as_str())),
            ("blocker", Some(self.id.as_str())),
        ];
        about(&self.pipeline, &parts)
    }
}

impl Audited for AcceptRequest {
    fn subject(&self) -> AuditEntry {
        let parts = [("table", Some(self.table.as_str())), ("shard", self.shard.as_deref())];
        about(&self.pipeline, &parts)
    }
}

impl Audited for VerifyRequest {
    fn subject(&self) -> AuditEntry {
        about(&self.pipeline, &[("shard", self.shard.as_deref())])
    }
}

impl Audited for PurgeRequest {
    fn subject(&self) -> AuditEntry {
        let forgets = self.forget.then_some("--forget");
        about(&self.pipeline, &[("shard", self.shard.as_deref()), ("with", forgets)])
    }
}

impl Audited for TailRequest {
    fn subject(&self) -> AuditEntry {
        let parts = [("table", self.tables.as_deref()), ("shard", self.shard.as_deref())];
        read_only(about(&self.pipeline, &parts))
    }
}

/// A backup holds the secrets that pipeline files spell out.
impl Audited for BackupRequest {
    fn subject(&self) -> AuditEntry {
        read_only(AuditEntry::default())
    }
}
