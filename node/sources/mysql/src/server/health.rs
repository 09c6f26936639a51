//! An idle task asks its host now and then whether all is well, each time on a new connection. The tasks of a node share
//! the answers, so that a host which many pipelines read is asked no more often than one which a single pipeline reads.
//!
//! An answer is used only to skip a probe. A task that finds any doubt in it asks for itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_change::Result;

use super::{Host, Server};
use crate::config::Role;
use crate::executed_set::BinlogPosition;

/// No task takes an older answer, so those of hosts that are no longer read are forgotten then.
const LONGEST_KEPT: Duration = Duration::from_secs(120);

type Slot = Arc<tokio::sync::Mutex<Option<Health>>>;

/// The key is the host's address.
static SLOTS: Mutex<BTreeMap<Arc<str>, Slot>> = Mutex::new(BTreeMap::new());

pub struct Health {
    asked: Instant,
    account: String,
    pub identity: String,
    pub role: Role,
    pub end: BinlogPosition,
    /// No filter keeps any table's changes from its binlog.
    pub logs_all: bool,
}

/// This function returns `None` if an answer within `most_age` shows that all `is_well`, and otherwise a new probe.
pub async fn probe_unless(
    host: &Host,
    most_age: Duration,
    is_well: impl Fn(&Health) -> bool,
) -> Result<Option<Server>> {
    let slot = slot_of(host);
    let account = host.login.account();
    // A primary tells every account the same, but a replica hides its filters from some.
    let applies = |last: &Health| last.role == Role::Primary || last.account == account;
    // Tasks that fall quiet together wait for the first one's answer.
    let mut last = slot.lock().await;
    if last
        .as_ref()
        .is_some_and(|last| last.asked.elapsed() < most_age && applies(last) && is_well(last))
    {
        return Ok(None);
    }
    *last = None;
    let asked = Instant::now();
    let mut server = Server::probe(host.clone()).await?;
    let health = last.insert(Health {
        asked,
        account,
        logs_all: server.logs_all().await,
        identity: server.info.settings.identity().to_owned(),
        role: server.info.settings.role(),
        end: server.info.end.clone(),
    });
    Ok((!is_well(health)).then_some(server))
}

fn slot_of(host: &Host) -> Slot {
    let key = host.address.clone();
    let mut slots = SLOTS.lock();
    if !slots.contains_key(&key) {
        let is_recent = |last: &Option<Health>| last.as_ref().is_some_and(|last| last.asked.elapsed() < LONGEST_KEPT);
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|last| is_recent(&last)));
    }
    slots.entry(key).or_default().clone()
}
