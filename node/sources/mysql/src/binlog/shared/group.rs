//! A group is the tasks of this process that may share a connection.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tailrace_change::Result;

use super::log::SharedLog;
use crate::server::Host;

static GROUPS: Mutex<BTreeMap<Arc<Key>, Weak<Group>>> = Mutex::new(BTreeMap::new());

/// The key holds all that a connection is made with, so no task gets a weaker or another one than it has asked for.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    address: Arc<str>,
    /// An address may lead to several servers in turn.
    identity: String,
    user: String,
    password: String,
    tls: String,
    heartbeat_interval: Duration,
    read_timeout: Duration,
}

/// Each of the group's tasks holds one reference to it, and nothing else does.
pub struct Group {
    key: Arc<Key>,
    logs: Mutex<Vec<Weak<SharedLog>>>,
}

impl Group {
    pub fn enter(host: &Host, identity: &str) -> Result<Arc<Self>> {
        let config = &host.login.config;
        let key = Arc::new(Key {
            address: host.address.clone(),
            identity: identity.into(),
            user: config.user.reveal("source.user")?,
            password: config.password.reveal("source.password")?,
            tls: format!("{:?}", config.tls),
            heartbeat_interval: config.heartbeat_interval,
            read_timeout: config.read_timeout,
        });
        let mut groups = GROUPS.lock();
        if let Some(group) = groups.get(&key).and_then(Weak::upgrade) {
            return Ok(group);
        }
        let logs = Mutex::default();
        let group = Arc::new(Self { key: key.clone(), logs });
        groups.insert(key, Arc::downgrade(&group));
        Ok(group)
    }

    #[inline]
    pub fn has_one_task(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1
    }

    /// The oldest log is first.
    pub fn logs(&self) -> MutexGuard<'_, Vec<Weak<SharedLog>>> {
        let mut logs = self.logs.lock();
        logs.retain(|log| log.strong_count() > 0);
        logs
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let mut groups = GROUPS.lock();
        // A new group may have taken the key already.
        if groups.get(&self.key).is_some_and(|group| group.strong_count() == 0) {
            groups.remove(&self.key);
        }
    }
}
