//! This module stands in for the network, so that a name in a pipeline file leads to a server in this process.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};

pub struct Directory<T>(Mutex<BTreeMap<String, Weak<T>>>);

impl<T> Directory<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// The server answers at this address for as long as someone holds it.
    pub fn listen(&self, address: &str, server: T) -> Arc<T> {
        let server = Arc::new(server);
        self.0.lock().insert(address.to_owned(), Arc::downgrade(&server));
        server
    }

    pub fn connect(&self, address: &str) -> Result<Arc<T>> {
        let server = self.0.lock().get(address).and_then(Weak::upgrade);
        server.ok_or_else(|| Error::of(ErrorKind::Unavailable, format!("nothing answers at {address}")))
    }
}
