//! A purge commits deletes of rows, and tombstones in the checkpoint topic, through a producer of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tailrace_change::{Batch, ControlEvent, Error, ErrorKind, Result, SourceInfo, TableSchema, TableStates};
use tailrace_connector::format::{RecordEncoder, Records};
use tailrace_connector::{CoordinatorClient, Format, RowDeleter};
use tailrace_producer::BatchEncoder;

use crate::chunk::RecordView;
use crate::client::Clients;
use crate::producer::Producer;
use crate::topic::Topic;
use crate::topic_resolver::{Located, TopicResolver};

pub struct PurgeWriter {
    pub clients: Arc<Clients>,
    pub coordinator: Arc<dyn CoordinatorClient>,
    pub checkpoint_topic: Arc<Topic>,
    /// A dry run has no producer, and after a failure it is not started again, since another writer may have fenced it.
    pub producer: Option<Producer>,
    /// The next transaction removes these keys, which lack the pipeline's prefix, from the checkpoint topic.
    pub removals: Vec<String>,
}

impl PurgeWriter {
    /// The records all go to one topic.
    pub async fn commit(&mut self, records: Option<(&Topic, &Records)>) -> Result<()> {
        let failed = || Error::of(ErrorKind::Interrupted, "an earlier write of the purge has failed");
        let mut producer = self.producer.take().ok_or_else(failed)?;
        match self.send(&mut producer, records).await {
            Ok(()) => {
                self.removals.clear();
                self.producer = Some(producer);
                Ok(())
            }
            Err(error) => {
                // Whether the abort works matters only to readers.
                let _ = producer.transactional.abort().await;
                Err(error)
            }
        }
    }

    async fn send(&self, producer: &mut Producer, records: Option<(&Topic, &Records)>) -> Result<()> {
        let explain = |error| self.clients.explain_producer("commit a purge's records", &error);
        let client = &producer.client;
        let limit_of = |topic: &Topic| client.batch_bytes.min(topic.max_bytes / 2);
        let mut encoder = BatchEncoder::new(client.compression);
        if let Some((topic, records)) = records {
            let counts = client.client.partition_counts(&[&topic.name]).await.map_err(explain)?;
            let count = counts.first().copied().unwrap_or(topic.partitions).max(1);
            let mut partitions = BTreeMap::<usize, Vec<RecordView>>::new();
            for record in &records.records {
                let by_key = || client.partitioner.partition(records.part(&record.key), count);
                let partition = record.partition.map(|it| it as usize % count).or_else(by_key);
                let of_partition = partitions.entry(partition.unwrap_or(0)).or_default();
                of_partition.push(RecordView { records, record });
            }
            for (partition, records) in partitions {
                let added = encoder.add(&topic.name, partition, limit_of(topic), records);
                added.map_err(explain)?;
            }
        }
        if !self.removals.is_empty() {
            let keys = Vec::from_iter(self.removals.iter().map(|key| self.clients.checkpoint_key(key)));
            let tombstones = keys.iter().map(|key| (Some(key.as_bytes()), None, &[][..]));
            let topic = &self.checkpoint_topic;
            encoder
                .add(&topic.name, 0, limit_of(topic), tombstones)
                .map_err(explain)?;
        }
        producer.transactional.send(encoder.finish()).await.map_err(explain)?;
        self.coordinator.require_lease()?;
        producer.transactional.commit().await.map_err(explain)
    }
}

/// This type sends the deletes that a repair of the shard would.
pub struct ShardDeleter<'a> {
    pub writer: &'a mut PurgeWriter,
    pub format: Arc<dyn Format>,
    pub resolver: TopicResolver,
    pub key_space: &'a str,
}

#[async_trait]
impl RowDeleter for ShardDeleter<'_> {
    async fn delete(&mut self, table: &Arc<TableSchema>, rows: Vec<Vec<u8>>) -> Result<()> {
        // A definition without columns must not reach a schema registry.
        if table.columns.is_empty() && !self.format.encoder(self.key_space).is_prepared(table) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "its deletes need a schema, and no other shard has a table of that name",
                "Delete its topic, if no other shard writes to it.",
            ));
        }
        let Located::Found(topic) = self.resolver.locate(&self.format.route(&table.name)).await? else {
            return Err(Error::of(ErrorKind::Interrupted, "its topic has gone"));
        };
        let table = table.clone();
        let mut batch = Batch::of_event(ControlEvent::Stale { table, rows });
        batch.add_origin(SourceInfo::default());
        let mut encoder = RecordEncoder::new(&self.format, self.key_space, Arc::default()).exactly_once();
        let mut records = encoder.encode_all(&batch, &TableStates::default()).await?;
        match records.refused.pop() {
            Some((_, why)) => Err(why),
            None if records.records.is_empty() => Ok(()),
            None => self.writer.commit(Some((&topic, &records))).await,
        }
    }
}
