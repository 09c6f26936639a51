use std::sync::Arc;

use parking_lot::Mutex;

use crate::client::{Clients, blocking};
use crate::fault::Fault;
use crate::lingering::ClientCache;
use crate::reader::{Purpose, Reader};

/// A [`Reader`] for async callers, who take turns. Its clients are kept between calls that follow each other closely.
pub struct SharedReader {
    clients: Arc<Clients>,
    purpose: Purpose,
    reader: ClientCache<Mutex<Option<Reader>>>,
}

impl SharedReader {
    pub fn new(clients: Arc<Clients>, purpose: Purpose) -> Self {
        Self { clients, purpose, reader: ClientCache::default() }
    }

    pub async fn with<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Reader) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (slot, clients, purpose) = (self.reader.get(|| Ok(Mutex::default()))?, self.clients.clone(), self.purpose);
        // The call goes on even if its caller is stopped, so the lock is taken inside it.
        let outcome = blocking(move || {
            let mut slot = slot.lock();
            let reader = slot.take().map_or_else(|| Reader::new(&clients, purpose), Ok)?;
            let outcome = read(&reader);
            match outcome {
                Ok(_) => *slot = Some(reader),
                // Its late answers must not be taken for the next call's.
                Err(_) => drop(std::thread::spawn(move || drop(reader))),
            }
            Ok(outcome)
        });
        outcome.await?
    }
}
