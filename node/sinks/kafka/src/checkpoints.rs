//! Reads shards' last committed checkpoints.
//!
//! The topic is read from its end backwards, in growing windows, so the time does not depend on how many checkpoints
//! have piled up before. Only a shard that has none needs the whole topic, which compaction keeps short.

use std::collections::{HashMap, HashSet};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use rdkafka::Message;
use tailrace_change::Result;

use crate::client::{Clients, blocking};
use crate::lingering::Lingering;
use crate::reader::Reader;

const FIRST_WINDOW: i64 = 1000;

pub struct Checkpoints {
    clients: Arc<Clients>,
    reader: Lingering<Reader>,
}

impl Checkpoints {
    pub fn new(clients: Arc<Clients>) -> Self {
        Self { clients, reader: Lingering::default() }
    }

    /// The last value under each of these names, a shard's or a mark's, that has one. One call at a time.
    pub async fn read(&self, names: HashSet<String>) -> Result<HashMap<String, String>> {
        let prefix = self.clients.checkpoint_key("");
        let mut wanted: HashSet<String> = names.iter().map(|name| self.clients.checkpoint_key(name)).collect();
        self.with_reader(move |reader, topic| {
            let Range { start, mut end } = reader.decided(topic, 0)?;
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
        self.with_reader(|reader, topic| read_window(reader, topic, 0..0, &HashSet::new()).map(drop)).await
    }

    async fn with_reader<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Reader, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reader, topic) = (self.reader.get(|| Reader::new(&self.clients))?, self.clients.checkpoint_topic.clone());
        blocking(move || read(&reader, &topic)).await.inspect_err(|_| self.reader.discard())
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
    reader.read(topic, 0, offsets, |message| {
        let key = String::from_utf8_lossy(message.key().unwrap_or_default());
        if wanted.contains(&*key) {
            last.insert(key.into_owned(), message.payload().map(|text| String::from_utf8_lossy(text).into()));
        }
        ControlFlow::Continue(())
    })?;
    Ok(last)
}
