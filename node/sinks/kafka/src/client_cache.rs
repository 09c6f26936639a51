//! This module keeps a client between uses that follow each other closely.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_change::Result;

/// The cache holds a client that is needed in bursts. Each client costs threads, so it is kept only for a while after
/// its last use.
pub struct ClientCache<T>(Mutex<Weak<T>>);

impl<T> Default for ClientCache<T> {
    fn default() -> Self {
        Self(Mutex::new(Weak::new()))
    }
}

impl<T: Send + Sync + 'static> ClientCache<T> {
    pub fn get(&self, create: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut slot = self.0.lock();
        let client = match slot.upgrade() {
            Some(client) => client,
            None => Arc::new(create()?),
        };
        *slot = Arc::downgrade(&client);
        let kept = BackgroundDrop(Some(client.clone()));
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(5)).await;
            drop(kept);
        });
        Ok(client)
    }

    /// The next use makes a new client, with secrets read afresh.
    pub fn discard(&self) {
        *self.0.lock() = Weak::new();
    }
}

/// Closing a client blocks, so it is never done on an async thread, not even when the runtime shuts down.
struct BackgroundDrop<T: Send + Sync + 'static>(Option<Arc<T>>);

impl<T: Send + Sync + 'static> Drop for BackgroundDrop<T> {
    fn drop(&mut self) {
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            std::thread::spawn(move || drop(last));
        }
    }
}
