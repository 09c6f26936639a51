//! This module lets async code use a blocking reader.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::client::{Clients, blocking};
use crate::client_cache::ClientCache;
use crate::reader::{Purpose, Reader};
use crate::topic_error::TopicError;

/// Async callers take turns at one [`Reader`]. Its clients are kept between calls that follow each other closely.
pub struct SharedReader {
    clients: Arc<Clients>,
    purpose: Purpose,
    reader: ClientCache<Mutex<Option<Reader>>>,
    /// Callers wait here, and not each on a thread of its own.
    turn: tokio::sync::Mutex<()>,
}

impl SharedReader {
    pub fn new(clients: Arc<Clients>, purpose: Purpose) -> Self {
        Self {
            clients,
            purpose,
            reader: ClientCache::default(),
            turn: Default::default(),
        }
    }

    pub async fn with<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Reader) -> Result<T, TopicError> + Send + 'static,
    ) -> Result<T, TopicError> {
        let _turn = self.turn.lock().await;
        let slot = self.reader.get(|| Ok(Mutex::default()))?;
        let clients = self.clients.clone();
        let purpose = self.purpose;
        // The call goes on even if its caller is stopped, so the lock is taken inside it.
        let outcome = blocking(move || {
            let mut slot = slot.lock();
            let reader = match slot.take() {
                Some(reader) => reader,
                None => Reader::new(&clients, purpose)?,
            };
            let outcome = read(&reader);
            match outcome {
                Ok(_) => *slot = Some(reader),
                // The reader's late answers must not be taken for the next call's.
                Err(_) => drop(std::thread::spawn(move || drop(reader))),
            }
            Ok(outcome)
        });
        outcome.await?
    }
}
