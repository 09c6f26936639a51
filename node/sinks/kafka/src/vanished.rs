//! Deletes the keys that a second copy of a table did not find.
//!
//! When the copy begins, the topic's end is stored beside the checkpoint, in the same transaction. From there on the
//! source sends every row that exists, copied or changed. So when the copy ends, a key of this shard and table whose
//! last record lies before that mark, and is no delete, has vanished. The deletes are committed before the checkpoint
//! that ends the copy, and a repeat after a crash finds them done.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, Result, Scratch, TableName};
use tailrace_formats::{Fact, Stored};
use tokio::sync::Semaphore;

use crate::client::blocking;
use crate::oversized::Pointer;
use crate::reader::{Reader, scan};
use crate::writer::TaskWriter;

const MARK_VERSION: u32 = 1;

/// Each takes clients with their threads, and a search a scratch file too; so only a few of a node's tasks may at once.
static MARKING: Semaphore = Semaphore::const_new(4);
static SEARCHING: Semaphore = Semaphore::const_new(2);

#[derive(Serialize, Deserialize)]
struct Mark {
    version: u32,
    topic: String,
    /// Each partition's next offset.
    ends: BTreeMap<i32, i64>,
}

/// A key and a value for the checkpoint topic.
pub type Entry = (String, Option<String>);

impl TaskWriter {
    fn mark_name(&self, table: &TableName) -> String {
        format!("{}/{table}", self.shard)
    }

    fn mark_key(&self, table: &TableName) -> String {
        self.shared.clients.checkpoint_key(&self.mark_name(table))
    }

    pub async fn mark_copy(&mut self, table: &TableName) -> Result<Entry> {
        self.settle().await?;
        let _turn = MARKING.acquire().await;
        let (clients, topic) = (self.shared.clients.clone(), self.shared.format.topic(table));
        let mark = blocking(move || {
            let ends = Reader::new(&clients)?.partitions(&topic)?.into_iter().map(|(id, offsets)| (id, offsets.end));
            Ok(Mark { version: MARK_VERSION, ends: ends.collect(), topic })
        });
        Ok((self.mark_key(table), Some(serde_json::json!(mark.await?).to_string())))
    }

    /// Returns the entry that removes the mark, and a warning if the keys could not be found.
    pub async fn end_copy(&mut self, table: &TableName) -> Result<(Entry, Option<Error>)> {
        let warning = match self.delete_vanished(table).await {
            Err(error) if error.lasting => {
                Some(error.about(format_args!("rows that are gone from {table} were not deleted")))
            }
            outcome => outcome.map(|()| None)?,
        };
        Ok(((self.mark_key(table), None), warning))
    }

    async fn delete_vanished(&mut self, table: &TableName) -> Result<()> {
        self.settle().await?;
        let key = self.mark_name(table);
        let stored = self.shared.marks.read([key.clone()].into()).await?.remove(&key);
        let mark = stored.and_then(|text| serde_json::from_str::<Mark>(&text).ok());
        let mark = mark.filter(|mark| mark.version == MARK_VERSION && mark.topic == self.shared.format.topic(table));
        let mark = mark.ok_or_else(|| Error::lasting("its topic changed during the copy", "Copy the table again."))?;
        if mark.ends.values().all(|end| *end == 0) {
            return Ok(());
        }
        if !self.shared.format.reads_back() {
            return Err(Error::lasting("its records cannot be read back", "Delete them in the consumers."));
        }
        let _turn = SEARCHING.acquire().await;
        let mut scratch = self.gather(table, &mark).await?;
        let (mut last_sent, mut deleted) = (None, 0);
        loop {
            let Some(page) = scratch.next_page()? else {
                tracing::info!("table {table}: deleted {deleted} keys that are gone from the source");
                return Ok(());
            };
            let mut vanished: Vec<Stored> = Vec::new();
            for (mut entry_key, record) in page {
                if entry_key.pop() == Some(SENT) {
                    last_sent = Some(entry_key);
                } else if last_sent.as_ref() != Some(&entry_key) {
                    vanished.push(
                        serde_json::from_slice(&record)
                            .map_err(|error| Error::passing(error.to_string(), "Check the disk."))?,
                    );
                }
            }
            deleted += vanished.len();
            let records = self.encoder.encode_vanished(table, &vanished)?;
            self.deliver(records, Vec::new(), None).await?;
            self.settle().await?;
        }
    }

    /// For each key: whether it was sent since the mark, and its last record before, unless that deletes it.
    async fn gather(&mut self, table: &TableName, mark: &Mark) -> Result<Scratch> {
        let clients = &self.shared.clients;
        let mut scratch = Scratch::new(&self.shared.spill_dir)?;
        let mut pages = scan(clients, &mark.topic);
        while let Some(page) = pages.recv().await {
            scratch.write(page?.into_iter().filter_map(|(partition, offset, record)| {
                let meaning = self.shared.format.read_back(&record)?;
                let key = record.key.as_deref()?;
                let is_ours = *meaning.shard == *self.shard && meaning.table == *table;
                Some(match meaning.fact {
                    // The key has moved to another shard or table, whose row a delete would remove.
                    Fact::Row(_) if !is_ours => (entry_key(key, BEFORE), None),
                    _ if !is_ours => return None,
                    _ if mark.ends.get(&partition).is_none_or(|end| offset >= *end) => {
                        (entry_key(key, SENT), Some(Vec::new()))
                    }
                    Fact::Row(_) => (entry_key(key, BEFORE), Some(serde_json::json!(record).to_string().into_bytes())),
                    Fact::Deleted | Fact::Truncated => (entry_key(key, BEFORE), None),
                })
            }))?;
        }
        // A row that was too large to send may well exist.
        if let Some(topic) = &clients.config.dead_letter_topic {
            let mut pages = scan(clients, topic);
            while let Some(page) = pages.recv().await {
                scratch.write(page?.into_iter().filter_map(|(_, _, record)| {
                    let pointer: Pointer = serde_json::from_slice(record.value.as_ref()?).ok()?;
                    let is_ours = *pointer.shard == *self.shard && pointer.name == *table;
                    record.key.filter(|_| is_ours).map(|key| (entry_key(&key, SENT), Some(Vec::new())))
                }))?;
            }
        }
        Ok(scratch)
    }
}

/// A key's entries are neighbours, in this order; its text is JSON, which holds no zero byte.
const SENT: u8 = 0;
const BEFORE: u8 = 1;

fn entry_key(key: &[u8], kind: u8) -> Vec<u8> {
    [key, &[0, kind]].concat()
}
