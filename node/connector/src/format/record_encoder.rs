//! Every sink that carries bytes takes these steps from a batch to its records.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value};
use tailrace_change::{Batch, ControlEvent, Error, Result, State, TableName, TableStates};

use super::{Encoder, Format, Record, Records};
use crate::{Ack, Progress};

/// It encodes the batches of one attempt of a task.
pub struct RecordEncoder {
    encoder: Box<dyn Encoder>,
    progress: Arc<Progress>,
    /// This is the last version of each table that the encoder has prepared.
    prepared: HashMap<TableName, u64>,
}

impl RecordEncoder {
    pub fn new(format: &dyn Format, shard: &str, progress: Arc<Progress>) -> Self {
        Self { encoder: format.encoder(shard), progress, prepared: HashMap::new() }
    }

    /// A table that the format refuses is parked in `states`, and its changes are counted as left out.
    pub async fn encode(&mut self, batch: &Batch, ack: &mut Ack, states: &mut TableStates) -> Result<Records> {
        let mut records = self.encode_all(batch, states).await?;
        records.park_refused(batch, states, ack, &self.progress);
        Ok(records)
    }

    /// A sink that may refuse tables too calls this, adds its own refusals, and then calls [`Records::park_refused`].
    pub async fn encode_all(&mut self, batch: &Batch, states: &TableStates) -> Result<Records> {
        self.note_resent_tables(batch, states);
        let refused = self.prepare(batch).await?;
        let mut records = self.encoder.encode(batch)?;
        for (table, why) in &refused {
            records.refuse(table, why);
        }
        Ok(records)
    }

    pub fn origin_of(&self, records: &Records, record: &Record) -> Map<String, Value> {
        self.encoder.origin_of(records, record)
    }

    /// The states tell of a second copy that began in an earlier attempt.
    fn note_resent_tables(&mut self, batch: &Batch, states: &TableStates) {
        for (_, event) in &batch.events {
            if let ControlEvent::CopyStarted(table) = event {
                self.encoder.note_resent(table);
            }
        }
        for table in &batch.tables {
            if states.get(&table.name).is_some_and(|known| known.state != State::Copying) {
                self.encoder.note_resent(&table.name);
            }
        }
    }

    /// Returns the tables that the encoder has refused.
    async fn prepare(&mut self, batch: &Batch) -> Result<Vec<(TableName, Error)>> {
        let mut refused = Vec::new();
        for table in &batch.tables {
            if self.prepared.get(&table.name) == Some(&table.version) {
                continue;
            }
            match self.encoder.prepare(table).await {
                Ok(()) => drop(self.prepared.insert(table.name.clone(), table.version)),
                Err(error) if error.is_fatal() => refused.push((table.name.clone(), error)),
                Err(error) => return Err(error),
            }
        }
        Ok(refused)
    }
}
