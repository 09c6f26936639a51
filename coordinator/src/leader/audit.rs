//! This module puts operators' calls on the audit list.
//!
//! While the leader serves a call, the call's entry waits in a task-local variable. Each command that the call proposes takes
//! it along, until one has changed something. So the change and its entry are one entry of the Raft log: no failover can part
//! them, a refused call leaves nothing, and a new call needs no code of its own to be listed.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use serde_json::Value;
use tailrace_proto::{ApplyResponse, AuditEntry, ListAuditRequest, ListAuditResponse};
use tailrace_settings::Document;
use tonic::Status;

use super::LeaderState;
use crate::state::Command;

/// A command that waits asks again and again, so a look is listed once in this time.
const LOOK_SPAN: Duration = Duration::from_secs(60);

tokio::task_local! {
    static WAITING: RefCell<Option<AuditEntry>>;
}

/// This function returns the entry that the next command is to carry.
pub(super) fn waiting() -> Option<Box<AuditEntry>> {
    WAITING.try_with(|entry| entry.borrow().clone().map(Box::new)).ok()?
}

/// A command has put the waiting entry on the list. The log gets it too, since the list is bounded.
pub(super) fn mark_recorded() {
    if let Ok(Some(entry)) = WAITING.try_with(RefCell::take) {
        let AuditEntry {
            who,
            address,
            action,
            pipeline,
            details,
            ..
        } = entry;
        tracing::info!(who, address, action, pipeline, details, "added to the audit list");
    }
}

/// A call adds with this what its request alone does not tell.
pub(super) fn amend(edit: impl FnOnce(&mut AuditEntry)) {
    let _ = WAITING.try_with(|entry| entry.borrow_mut().as_mut().map(edit));
}

impl LeaderState {
    /// A call that only shows something proposes nothing, so it is listed afterwards. Its answer is withheld if that fails.
    pub async fn audited<T>(
        &self,
        entry: Option<AuditEntry>,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let (look, change) = match entry {
            Some(entry) if entry.is_read_only => (Some(entry), None),
            change => (None, change),
        };
        let answer = WAITING.scope(RefCell::new(change), call).await?;
        if let Some(look) = look {
            self.record_audit(look).await?;
        }
        Ok(answer)
    }

    /// This method lists a call that makes no command.
    pub async fn record_audit(&self, entry: AuditEntry) -> Result<(), Status> {
        let since = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .saturating_sub(LOOK_SPAN);
        let is_repeated = self.read(|state| state.lists_look(&entry, since.as_secs())).await?;
        if is_repeated {
            return Ok(());
        }
        let recorded = WAITING.scope(RefCell::new(Some(entry)), self.propose(Command::Barrier));
        recorded.await.map(drop)
    }

    /// A deleted pipeline keeps its entries, so an unknown name is no error.
    pub async fn list_audit(&self, request: ListAuditRequest) -> Result<ListAuditResponse, Status> {
        self.read(|state| state.audit(request.pipeline.as_deref())).await
    }
}

/// This function names the settings that differ, such as `source.tables`. Their values may be secret, or those of rows.
pub(super) fn changed_settings(old: &str, new: &str) -> Vec<String> {
    let [old, new] = [old, new].map(|text| Document(text).whole::<Value>().unwrap_or_default());
    let mut names = Vec::new();
    for section in changed_keys(&old, &new) {
        let keys = changed_keys(&old[section], &new[section]);
        if keys.is_empty() {
            names.push(section.to_owned());
        }
        names.extend(keys.iter().map(|key| format!("{section}.{key}")));
    }
    names
}

fn changed_keys<'a>(old: &'a Value, new: &'a Value) -> BTreeSet<&'a str> {
    let tables = [old, new].into_iter().filter_map(Value::as_object);
    let keys = tables.flat_map(|table| table.keys().map(String::as_str));
    keys.filter(|key| old[*key] != new[*key]).collect()
}

pub(super) fn describe_apply(response: &ApplyResponse, settings: &[String]) -> String {
    let mut parts = vec![match response.action.as_str() {
        "create" => "created".to_owned(),
        _ if settings.is_empty() => "changed no setting".to_owned(),
        _ => format!("changed {}", settings.join(", ")),
    }];
    for (verb, shards) in [
        ("added", &response.shards_added),
        ("removed", &response.shards_removed),
        ("edited", &response.shards_changed),
    ] {
        match shards.len() {
            0 => {}
            1 => parts.push(format!("{verb} shard {}", shards[0])),
            2..=5 => parts.push(format!("{verb} shards {}", shards.join(", "))),
            count => parts.push(format!("{verb} {count} shards")),
        }
    }
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_is_told_by_the_names_of_its_settings_alone() {
        let old = "name = 'p'\n[source]\nuser = 'u'\npassword = 'one'\n[limits]\nrows_per_second = 1";
        let new = "name = 'p'\n[source]\nuser = 'u'\npassword = 'two'\n[[filters]]\nwhere = 'id == 7'";
        assert_eq!(
            changed_settings(old, new),
            ["filters", "limits.rows_per_second", "source.password"]
        );
    }
}
