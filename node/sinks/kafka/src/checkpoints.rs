//! This module reads shards' last committed checkpoints, and what lies beside them.
//!
//! The topic is read from its end backwards, in growing windows, so the time does not depend on how many checkpoints
//! have piled up before. Only a shard that has none needs the whole topic, which compaction keeps short.

use std::collections::{HashMap, HashSet};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use tailrace_change::Result;

use crate::client::Clients;
use crate::layout::{KeyLayout, LAYOUT_HEADER};
use crate::reader::{End, Purpose, header};
use crate::shared_reader::SharedReader;
use crate::takeover::{Announcement, History, WRITER_HEADER, WriterHeader};
use crate::used_topics::{self, PAGES_HEADER, TopicList, UsedTopic};

const FIRST_WINDOW: i64 = 1000;

pub struct Checkpoints {
    clients: Arc<Clients>,
    reader: SharedReader,
}

#[derive(Default)]
pub struct StoredCheckpoints {
    /// The topic was read up to this offset.
    pub end: i64,
    /// This map holds each wanted shard's last record, if it has one.
    records: HashMap<String, CheckpointRecord>,
    /// This map holds the wanted shards' pages of topics, by their keys.
    pages: HashMap<String, Vec<u8>>,
    announcements: Vec<(i64, Announcement)>,
    /// If any shard has a checkpoint, this holds the layout's header from the newest one.
    layout_header: Option<Option<Vec<u8>>>,
}

struct CheckpointRecord {
    offset: i64,
    /// A tombstone has no checkpoint.
    checkpoint: Option<String>,
    writer_header: Option<WriterHeader>,
    pages: Option<usize>,
}

impl Checkpoints {
    pub fn new(clients: Arc<Clients>) -> Self {
        Self {
            reader: SharedReader::new(clients.clone(), Purpose::Lookup),
            clients,
        }
    }

    /// This method reads all that was written before this call. A writer gives its announcement, which then marks the
    /// end.
    pub async fn read(
        &self,
        shards: HashSet<String>,
        announcement: Option<&Announcement>,
    ) -> Result<StoredCheckpoints> {
        let topic = self.clients.checkpoint_topic.clone();
        let prefix = self.clients.checkpoint_key("");
        let barrier = self.write_barrier(announcement).await?;
        let found = self.reader.with(move |reader| {
            let Range { start, mut end } = reader.decided_before(&topic, barrier)?;
            let mut found = StoredCheckpoints {
                end,
                ..StoredCheckpoints::default()
            };
            let mut width = FIRST_WINDOW;
            while end > start && !found.is_complete(&shards) {
                let from = (end - width).max(start);
                let mut window = StoredCheckpoints::default();
                reader.read(&topic, 0, from..end, End::BeforeBarrier, |message| {
                    window.take(message, &prefix, &shards);
                    ControlFlow::Continue(())
                })?;
                found.add_earlier(window);
                end = from;
                width = width.saturating_mul(8);
            }
            Ok(found)
        });
        Ok(found.await?)
    }

    /// This method writes a record, and returns its offset. A broker that has lost the lead without knowing it would tell
    /// an old end of the topic, but cannot have a write acknowledged.
    pub async fn write_barrier(&self, announcement: Option<&Announcement>) -> Result<i64> {
        let topic = &self.clients.checkpoint_topic;
        let key = self
            .clients
            .checkpoint_key(&announcement.map(Announcement::key).unwrap_or_default());
        let value = announcement.map(|announcement| serde_json::json!(announcement).to_string());
        let record = (Some(key.as_bytes()), value.as_deref().map(str::as_bytes), &[][..]);
        let producer = self.clients.producer_client().await?;
        let written = producer.client.send_one(topic, 0, record).await;
        written.map_err(|error| {
            self.clients
                .explain_producer(&format!("write to topic {topic}"), &error)
        })
    }

    /// This method fetches from the topic without waiting for anyone's open transaction.
    pub async fn try_reading(&self) -> Result<()> {
        let topic = self.clients.checkpoint_topic.clone();
        Ok(self.reader.with(move |reader| reader.try_reading(&topic)).await?)
    }
}

impl StoredCheckpoints {
    pub fn checkpoint(&self, shard: &str) -> Option<&str> {
        self.records.get(shard)?.checkpoint.as_deref()
    }

    /// This method returns `None` if no shard of the pipeline has a checkpoint.
    pub fn layout(&self) -> Result<Option<KeyLayout>> {
        self.layout_header
            .as_ref()
            .map(|header| KeyLayout::from_header(header.as_deref()))
            .transpose()
    }

    pub fn history(&self, shard: &str) -> History<'_> {
        let checkpoint = self
            .records
            .get(shard)
            .map(|stored| (stored.offset, stored.writer_header.as_ref()));
        History {
            checkpoint,
            announcements: &self.announcements,
        }
    }

    pub fn used_topics(&self, shard: &str) -> TopicList {
        let Some(pages) = self.pages_of(shard) else {
            return if self.checkpoint(shard).is_some() {
                TopicList::NeverKept
            } else {
                TopicList::Whole(Vec::new())
            };
        };
        let read = |page: Option<&Vec<u8>>| serde_json::from_slice::<Vec<UsedTopic>>(page?).ok();
        match pages.map(read).collect::<Option<Vec<_>>>() {
            Some(pages) => TopicList::Whole(pages.concat()),
            None => TopicList::Lost,
        }
    }

    fn pages_of(&self, shard: &str) -> Option<impl Iterator<Item = Option<&Vec<u8>>>> {
        let count = self.records.get(shard)?.pages?;
        Some((0..count).map(move |page| self.pages.get(&used_topics::page_key(shard, page))))
    }

    fn is_complete(&self, shards: &HashSet<String>) -> bool {
        let has_pages = |shard| {
            self.pages_of(shard)
                .is_none_or(|mut pages| pages.all(|page| page.is_some()))
        };
        self.layout_header.is_some()
            && shards
                .iter()
                .all(|shard| self.records.contains_key(shard) && has_pages(shard))
    }

    /// This method takes the records of a window in order.
    fn take(&mut self, message: &BorrowedMessage, prefix: &str, wanted: &HashSet<String>) {
        let key = String::from_utf8_lossy(message.key().unwrap_or_default());
        let Some(key) = key.strip_prefix(prefix) else { return };
        let offset = message.offset();
        let value = message.payload();
        match (key.split_once('/'), value) {
            (None, _) => {
                if value.is_some() {
                    self.layout_header = Some(header(message, LAYOUT_HEADER).map(<[u8]>::to_vec));
                }
                if wanted.contains(key) {
                    let stored = CheckpointRecord {
                        offset,
                        checkpoint: value.map(|text| String::from_utf8_lossy(text).into()),
                        writer_header: header(message, WRITER_HEADER).and_then(|it| serde_json::from_slice(it).ok()),
                        pages: header(message, PAGES_HEADER).and_then(|it| serde_json::from_slice(it).ok()),
                    };
                    self.records.insert(key.to_owned(), stored);
                }
            }
            (Some(("", _)), Some(value)) => {
                if let Ok(announcement) = serde_json::from_slice(value) {
                    self.announcements.push((offset, announcement));
                }
            }
            (Some((shard, _)), Some(value)) if wanted.contains(shard) => {
                self.pages.insert(key.to_owned(), value.to_vec());
            }
            _ => {}
        }
    }

    fn add_earlier(&mut self, earlier: Self) {
        for (shard, stored) in earlier.records {
            self.records.entry(shard).or_insert(stored);
        }
        for (key, page) in earlier.pages {
            self.pages.entry(key).or_insert(page);
        }
        self.announcements.extend(earlier.announcements);
        self.layout_header = self.layout_header.take().or(earlier.layout_header);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_whose_pages_are_gone_is_not_taken_for_one_that_never_had_any() {
        let list = |pages| {
            let stored = CheckpointRecord {
                offset: 0,
                checkpoint: Some("{}".into()),
                writer_header: None,
                pages,
            };
            StoredCheckpoints {
                records: [("s1".into(), stored)].into(),
                ..StoredCheckpoints::default()
            }
            .used_topics("s1")
        };
        let lists = [None, Some(0), Some(1)].map(list);
        assert!(matches!(
            lists,
            [TopicList::NeverKept, TopicList::Whole(_), TopicList::Lost]
        ));
    }
}
