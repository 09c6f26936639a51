//! This module reads all that a pipeline has in its checkpoint topic, and says which of it is this cluster's.

use std::collections::{BTreeMap, BTreeSet};

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use tailrace_change::{Result, TableName};
use tailrace_connector::{WriterIdentity, tables_with_states};

use crate::layout::{KeyLayout, LAYOUT_HEADER};
use crate::reader::header;
use crate::takeover::{Announcement, History, WRITER_HEADER, WriterHeader};
use crate::used_topics::UsedTopic;

/// The keys here lack the pipeline's prefix.
#[derive(Default)]
pub struct Inventory {
    pub shards: BTreeMap<String, ShardRecords>,
    /// Each announcement has the offset of its last record.
    announcements: BTreeMap<String, (i64, Announcement)>,
    layout_header: Option<Option<Vec<u8>>>,
    pub has_other_pipelines: bool,
}

#[derive(Default)]
pub struct ShardRecords {
    /// The shard's last record has this offset and this header. It may be a tombstone.
    last: Option<(i64, Option<WriterHeader>)>,
    pub has_checkpoint: bool,
    /// Only a wanted shard's checkpoint and pages are kept, and the others are left empty.
    checkpoint: String,
    pub pages: BTreeMap<String, Vec<UsedTopic>>,
}

impl ShardRecords {
    pub fn tables(&self) -> BTreeSet<TableName> {
        let listed = self.pages.values().flatten().map(|used| used.table.clone());
        listed.chain(tables_with_states(&self.checkpoint)).collect()
    }
}

impl Inventory {
    /// This method takes the topic's records in order.
    pub fn take(&mut self, message: &BorrowedMessage, prefix: &str, wanted: &[String]) {
        let key = String::from_utf8_lossy(message.key().unwrap_or_default());
        let Some(key) = key.strip_prefix(prefix) else {
            self.has_other_pipelines = true;
            return;
        };
        let (offset, value) = (message.offset(), message.payload());
        let shard = key.split('/').next().unwrap_or_default();
        if shard.is_empty() {
            match value.and_then(|value| serde_json::from_slice(value).ok()) {
                Some(announcement) => self.announcements.insert(key.to_owned(), (offset, announcement)),
                None => self.announcements.remove(key),
            };
            return;
        }
        let text = value
            .filter(|_| wanted.iter().any(|it| it == shard))
            .unwrap_or_default();
        let records = self.shards.entry(shard.to_owned()).or_default();
        if key == shard {
            let writer = header(message, WRITER_HEADER).and_then(|it| serde_json::from_slice(it).ok());
            records.last = Some((offset, writer));
            records.has_checkpoint = value.is_some();
            records.checkpoint = String::from_utf8_lossy(text).into();
            if value.is_some() {
                self.layout_header = Some(header(message, LAYOUT_HEADER).map(<[u8]>::to_vec));
            }
        } else if value.is_some() {
            let page = serde_json::from_slice(text).unwrap_or_default();
            records.pages.insert(key.to_owned(), page);
        } else {
            records.pages.remove(key);
        }
    }

    pub fn layout(&self) -> Result<Option<KeyLayout>> {
        let stored = self.layout_header.as_ref();
        stored
            .map(|header| KeyLayout::from_header(header.as_deref()))
            .transpose()
    }

    /// This method returns each shard that another cluster or `run` has written last, or has taken over since.
    pub fn foreign_shards(&self, cluster: &str) -> BTreeMap<String, WriterIdentity> {
        let takeovers = self.announcements.values().filter(|(_, it)| it.takes_over);
        let announcements = &Vec::from_iter(takeovers.cloned());
        let mut foreign = BTreeMap::new();
        for (shard, records) in &self.shards {
            let checkpoint = records.last.as_ref().map(|(offset, it)| (*offset, it.as_ref()));
            let history = History {
                checkpoint,
                announcements,
            };
            let is_there = records.has_checkpoint || !records.pages.is_empty();
            if let Some(owner) = history.owner().filter(|it| is_there && it.identity.cluster != cluster) {
                foreign.insert(shard.clone(), owner.identity.clone());
            }
        }
        foreign
    }

    /// This method returns the keys of the announcements that no writer needs, and the count of the others. Another
    /// cluster's is spent only if that cluster has no shard, and this one has stored a checkpoint since.
    pub fn spent_announcements(&self, cluster: &str) -> (Vec<String>, usize) {
        let offsets = self.shards.values().filter_map(|it| Some(it.last.as_ref()?.0));
        let newest = offsets.max().filter(|_| self.foreign_shards(cluster).is_empty());
        let is_spent = |(offset, announcement): &(i64, Announcement)| {
            announcement.writer_header.owner.identity.cluster == cluster || Some(*offset) < newest
        };
        let spent = self.announcements.iter().filter(|(_, it)| is_spent(it));
        let spent = Vec::from_iter(spent.map(|(key, _)| key.clone()));
        let others = self.announcements.len() - spent.len();
        (spent, others)
    }
}
