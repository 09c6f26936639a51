//! A format implements this contract. Its [`Encoder`] turns a batch of changes into [`Records`] for any sink that
//! carries bytes.

mod declared_field;
mod key_layout;
mod key_strategy;
mod missing_values;
mod read_back;
mod record_encoder;
mod records;
mod route;
mod row_search;
mod sequence;
mod topic;

use std::sync::Arc;

use async_trait::async_trait;
pub use declared_field::DeclaredField;
pub use key_layout::{DEFAULT_SHARD_FIELD, ShardKey, key_layout_name};
pub use key_strategy::KeyStrategy;
pub use missing_values::{has_only_old_key, old_value_refusal, partial_row_refusal};
pub use read_back::{
    DecodedRow, Projector, ReadBack, RecordParser, RecordSource, SOURCE_HEADER, StoredRecord, VisitImage,
};
pub use record_encoder::RecordEncoder;
pub use records::{Record, Records};
pub use route::{OwnTopic, Route};
pub use row_search::SizeTest;
pub use sequence::Sequence;
use serde_json::{Map, Value};
use tailrace_change::{Batch, Error, Result, TableName, TableSchema};
use tailrace_columns::Rules;
pub use topic::{is_legal_in_topic, require_topic_name, sanitise};

use crate::{Finding, Requirements};

/// A format holds a pipeline's settings for its records, and makes each task's encoder.
#[async_trait]
pub trait Format: Send + Sync {
    /// A sink uses the encoder through a [`RecordEncoder`].
    fn encoder(&self, shard: &str) -> Box<dyn Encoder>;

    fn requirements(&self) -> Requirements;

    /// This method tries the services that the format itself needs, such as a schema registry.
    async fn check(&self) -> Vec<Finding> {
        Vec::new()
    }

    /// This method says where a table's records go. The table is assumed to have a key.
    fn route(&self, table: &TableName) -> Route;

    /// This method says whether some topic may not be named after its table.
    fn has_routes(&self) -> bool;

    /// This method returns the `name` in its records' `source`, if they have one.
    fn source_name(&self) -> Option<&str> {
        None
    }

    /// This method returns the table's name as its records give it.
    fn name_in_records(&self, table: &TableName) -> TableName {
        table.clone()
    }

    /// This method returns the table that a stored record names. It may be slow, since it is asked only of samples.
    fn table_of(&self, record: StoredRecord) -> Option<TableName>;

    /// This method returns a stored value as JSON, if it is in another encoding. It may block.
    fn value_as_json(&self, _value: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn shard_key(&self) -> &ShardKey {
        &ShardKey::Off
    }

    /// This method returns the same format with this field in each key, if its [`Self::shard_key`] is unchosen.
    fn with_shard_field(&self, _field: &str) -> Option<Arc<dyn Format>> {
        None
    }

    /// This method returns the same format for records that are only shown, if its own encoders change anything outside,
    /// as by registering a schema. Only the result's [`Self::value_as_json`] reads those records.
    fn offline(&self) -> Option<Arc<dyn Format>> {
        None
    }

    /// This method returns a name for the settings that decide the bytes of keys and the names of topics.
    fn key_layout(&self) -> Result<String>;

    /// This method returns the pipeline's rules that hide columns.
    fn rules(&self) -> &Arc<Rules>;

    /// This method says whether it masks, hashes and truncates by itself. Otherwise its batches come with that done.
    fn applies_masks(&self) -> bool;

    /// This method says whether keys show the columns that rules hide.
    fn unmasks_keys(&self) -> bool;

    /// This method fails if the settings do not fit the table.
    fn key_strategy(&self, table: &TableSchema) -> Result<KeyStrategy>;

    /// This method says whether neither records nor keys have a use for the column. For the name "", it says whether a
    /// rule may leave out any column of the table.
    fn omits(&self, table: &TableName, column: &str) -> bool;

    /// This method says what a sink that carries only values would lose, if anything.
    fn loss_in_values_alone(&self) -> Option<Error> {
        None
    }

    /// This method returns `None` if its records do not give a table's rows back.
    fn read_back(&self) -> Option<Arc<dyn ReadBack>> {
        None
    }
}

#[async_trait]
pub trait Encoder: Send {
    fn is_prepared(&mut self, _table: &TableSchema) -> bool {
        true
    }

    /// This method does the I/O that a version of a table needs before its first record, such as registering its
    /// schema. A fatal error parks the table, and another restarts the task.
    async fn prepare(&mut self, _table: &Arc<TableSchema>) -> Result<()> {
        Ok(())
    }

    /// A table that the settings do not fit gets no records, and is listed in [`Records::refused`].
    fn encode(&mut self, batch: &Batch) -> Result<Records>;

    /// This method finishes what [`Self::encode`] has written, where that may need I/O.
    async fn convert(&mut self, _records: &mut Records) -> Result<()> {
        Ok(())
    }

    /// The table's copied rows are sent a second time from now on, and get sequences that mark them as no repeats.
    fn mark_resent(&mut self, table: &TableName);

    /// This method returns the fields that tell which change one of its records is of, for a pointer that stands in for
    /// the record.
    fn origin_of(&self, records: &Records, record: &Record) -> Map<String, Value>;
}
