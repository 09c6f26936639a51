//! Reads shards' last committed checkpoints.
//!
//! The topic is read from its end backwards, in growing windows, so the time does not depend on how many checkpoints
//! have piled up before. Only a shard that has none needs the whole topic, which compaction keeps short.

use std::collections::{HashMap, HashSet};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::Message;
use tailrace_change::Result;

use crate::client::{Clients, blocking};
use crate::lingering::Lingering;
use crate::reader::{End, Reader};

const FIRST_WINDOW: i64 = 1000;

pub struct Checkpoints {
    clients: Arc<Clients>,
    reader: Lingering<Mutex<Option<Reader>>>,
}

impl Checkpoints {
    pub fn new(clients: Arc<Clients>) -> Self {
        Self { clients, reader: Lingering::default() }
    }

    /// The last value under each of these names, a shard's or a mark's, that has one.
    pub async fn read(&self, names: HashSet<String>) -> Result<HashMap<String, String>> {
        let prefix = self.clients.checkpoint_key("");
        let mut wanted: HashSet<String> = names.iter().map(|name| self.clients.checkpoint_key(name)).collect();
        self.with_reader(move |reader, topic| {
            let Range { start, mut end } = reader.decided_before_barrier(topic, &prefix)?;
            let (mut found, mut window) = (HashMap::new(), FIRST_WINDOW);
            while !wanted.is_empty() && end > start {
                let from = (end - window).max(start);
                for (key, value) in read_window(reader, topic, from..end, &wanted)? {
                    wanted.remove(&key);
                    found.extend(value.map(|value| (key[prefix.len()..].to_owned(), value)));
                }
                (end, window) = (from, window.saturating_mul(8));
            }
            Ok(found)
        })
        .await
    }

    /// Fetches from the topic without waiting for anyone's open transaction.
    pub async fn try_reading(&self) -> Result<()> {
        self.with_reader(|reader, topic| reader.read(topic, 0, 0..0, End::AsTold, |_| ControlFlow::Break(()))).await
    }

    async fn with_reader<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Reader, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (slot, clients) = (self.reader.get(|| Ok(Mutex::default()))?, self.clients.clone());
        // The call goes on even if its caller is stopped, so the lock is taken inside it.
        blocking(move || {
            let mut slot = slot.lock();
            let reader = slot.take().map_or_else(|| Reader::new(&clients), Ok)?;
            let outcome = read(&reader, &clients.checkpoint_topic);
            match outcome {
                Ok(_) => *slot = Some(reader),
                // Its late answers must not be taken for the next call's.
                Err(_) => drop(std::thread::spawn(move || drop(reader))),
            }
            outcome
        })
        .await
    }
}

/// Each wanted key's last record among these offsets; `None` for a tombstone.
fn read_window(
    reader: &Reader,
    topic: &str,
    offsets: Range<i64>,
    wanted: &HashSet<String>,
) -> Result<HashMap<String, Option<String>>> {
    let mut last = HashMap::new();
    reader.read(topic, 0, offsets, End::BeforeBarrier, |message| {
        let key = String::from_utf8_lossy(message.key().unwrap_or_default());
        if wanted.contains(&*key) {
            last.insert(key.into_owned(), message.payload().map(|text| String::from_utf8_lossy(text).into()));
        }
        ControlFlow::Continue(())
    })?;
    Ok(last)
}
