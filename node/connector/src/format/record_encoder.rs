//! Every sink that carries bytes takes these steps from a batch to its records.

use std::sync::Arc;

use serde_json::{Map, Value};
use tailrace_change::{Batch, ControlEvent, Error, Result, State, TableName, TableStates};

use super::row_search::RowSearch;
use super::{Encoder, Format, Record, Records, SizeTest};
use crate::{Ack, Progress};

/// Each attempt of a task has one such encoder.
pub struct RecordEncoder {
    encoder: Box<dyn Encoder>,
    progress: Arc<Progress>,
    /// Readers drop repeats by their sequences, so the rows of a second copy need new ones.
    may_repeat: bool,
    search: Option<RowSearch>,
}

impl RecordEncoder {
    pub fn new(format: &Arc<dyn Format>, shard: &str, progress: Arc<Progress>) -> Self {
        Self {
            encoder: format.encoder(shard),
            progress,
            may_repeat: true,
            search: Some(RowSearch {
                format: format.clone(),
                shard: shard.to_owned(),
            }),
        }
    }

    /// A sink that never repeats a record calls this, so that the rows of a second copy keep their plain sequences.
    pub fn exactly_once(self) -> Self {
        Self {
            may_repeat: false,
            ..self
        }
    }

    /// A table that the format refuses is parked in `states`, and its changes are counted as left out.
    pub async fn encode(&mut self, batch: &Batch, ack: &mut Ack, states: &mut TableStates) -> Result<Records> {
        let mut records = self.encode_all(batch, states).await?;
        self.explain_refusals(batch, &mut records, &|_, _| false).await;
        records.park_refused(batch, states, ack, &self.progress);
        Ok(records)
    }

    /// A sink that may refuse tables too calls this, adds its own refusals, and then calls [`Self::explain_refusals`]
    /// and [`Records::park_refused`].
    pub async fn encode_all(&mut self, batch: &Batch, states: &TableStates) -> Result<Records> {
        if self.may_repeat {
            self.mark_resent_tables(batch, states);
        }
        let refused = self.prepare(batch, states).await?;
        let mut records = self.encoder.encode(batch)?;
        // The encoder may have refused the same tables, with less to say about why.
        let of_encoder = std::mem::replace(&mut records.refused, refused);
        of_encoder.iter().for_each(|(table, why)| records.refuse(table, why));
        if let Err(error) = self.encoder.convert(&mut records).await {
            return Err(self.explain_failure(batch, error, &|_, _| false).await);
        }
        Ok(records)
    }

    /// This method names the row in each refusal that one row has caused, so that an operator can skip it.
    pub async fn explain_refusals(&mut self, batch: &Batch, records: &mut Records, is_too_large: SizeTest<'_>) {
        if let Some(search) = self.search.as_ref().filter(|_| !records.refused.is_empty()) {
            Box::pin(search.explain_refusals(batch, records, is_too_large)).await;
        }
    }

    /// This method does the same for an error that stops the task.
    pub async fn explain_failure(&mut self, batch: &Batch, error: Error, is_too_large: SizeTest<'_>) -> Error {
        match &self.search {
            Some(search) => Box::pin(search.explain_failure(batch, error, is_too_large)).await,
            None => error,
        }
    }

    pub fn origin_of(&self, records: &Records, record: &Record) -> Map<String, Value> {
        self.encoder.origin_of(records, record)
    }

    /// The states tell of a second copy that began in an earlier attempt.
    fn mark_resent_tables(&mut self, batch: &Batch, states: &TableStates) {
        for (_, event) in &batch.events {
            if let ControlEvent::CopyStarted(table) | ControlEvent::PartlyCopied { table, .. } = event {
                self.encoder.mark_resent(table);
            }
        }
        for table in &batch.tables {
            if states
                .get(&table.name)
                .is_some_and(|known| known.state != State::Copying)
            {
                self.encoder.mark_resent(&table.name);
            }
        }
    }

    /// This method returns the tables that the encoder has refused. A parked one has no changes, and is not asked about.
    async fn prepare(&mut self, batch: &Batch, states: &TableStates) -> Result<Vec<(TableName, Error)>> {
        let with_stale_rows = batch.events.iter().filter_map(|(_, event)| match event {
            ControlEvent::Stale { table, .. } => Some(table),
            _ => None,
        });
        let mut refused = Vec::new();
        for table in batch.tables.iter().chain(with_stale_rows) {
            if self.encoder.is_prepared(table) || states.is_parked(&table.name) {
                continue;
            }
            match self.encoder.prepare(table).await {
                Ok(()) => {}
                Err(error) if error.is_fatal() => refused.push((table.name.clone(), error)),
                Err(error) => return Err(error.context(format_args!("table {}", table.name))),
            }
        }
        Ok(refused)
    }
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;
    use parking_lot::Mutex;
    use tailrace_change::{ErrorKind, TableSchema};

    use super::*;

    /// This encoder logs its calls, and fails to prepare a table that is named after a kind of error.
    struct LoggingEncoder(Arc<Mutex<Vec<String>>>);

    #[async_trait]
    impl Encoder for LoggingEncoder {
        fn is_prepared(&mut self, _: &TableSchema) -> bool {
            false
        }

        async fn prepare(&mut self, table: &Arc<TableSchema>) -> Result<()> {
            tokio::task::yield_now().await;
            self.0.lock().push(format!("prepare {}", table.name.table));
            match ErrorKind::from_name(&table.name.table) {
                Some(kind) => Err(Error::of(kind, "the registry says no")),
                None => Ok(()),
            }
        }

        fn encode(&mut self, _: &Batch) -> Result<Records> {
            self.0.lock().push("encode".into());
            Ok(Records::default())
        }

        fn mark_resent(&mut self, table: &TableName) {
            self.0.lock().push(format!("resent {}", table.table));
        }

        fn origin_of(&self, _: &Records, _: &Record) -> Map<String, Value> {
            Map::new()
        }
    }

    fn logging_encoder() -> (RecordEncoder, Arc<Mutex<Vec<String>>>) {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let encoder = Box::new(LoggingEncoder(calls.clone()));
        (
            RecordEncoder {
                encoder,
                progress: Arc::default(),
                may_repeat: true,
                search: None,
            },
            calls,
        )
    }

    fn batch_of(tables: &[&str]) -> Batch {
        let mut batch = Batch::default();
        for table in tables {
            batch.add_table(&TableSchema::new(
                TableName::new("shop", *table),
                Vec::new(),
                Vec::new(),
            ));
        }
        batch
    }

    #[tokio::test]
    async fn only_a_sink_that_may_repeat_records_marks_a_second_copy() {
        let batch = Batch::of_event(ControlEvent::CopyStarted(TableName::new("shop", "orders")));
        let (mut encoder, calls) = logging_encoder();
        encoder.encode_all(&batch, &TableStates::default()).await.unwrap();
        encoder
            .exactly_once()
            .encode_all(&batch, &TableStates::default())
            .await
            .unwrap();
        assert_eq!(*calls.lock(), ["resent orders", "encode", "encode"]);
    }

    #[tokio::test]
    async fn a_fatal_error_in_preparing_refuses_only_its_table() {
        let (mut encoder, calls) = logging_encoder();
        let records = encoder
            .encode_all(&batch_of(&["rejected", "orders"]), &TableStates::default())
            .await
            .unwrap();
        let refused = Vec::from_iter(
            records
                .refused
                .iter()
                .map(|(table, why)| (table.table.as_str(), why.kind)),
        );
        assert_eq!(refused, [("rejected", ErrorKind::Rejected)]);
        assert_eq!(*calls.lock(), ["prepare rejected", "prepare orders", "encode"]);
    }

    #[tokio::test]
    async fn a_retryable_error_in_preparing_fails_the_batch_before_it_is_encoded() {
        let (mut encoder, calls) = logging_encoder();
        let error = encoder
            .encode_all(&batch_of(&["unavailable"]), &TableStates::default())
            .await
            .unwrap_err();
        assert_eq!(error.kind, ErrorKind::Unavailable);
        assert_eq!(*calls.lock(), ["prepare unavailable"]);
    }
}
