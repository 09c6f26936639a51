//! Repair and `verify` read a sink back through these. Both sides of a comparison are put in the sink's terms: a row is
//! its key and a hash of each field, after every rule that shapes it.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use tailrace_change::{Batch, Change, Error, ErrorKind, Result, TableDefinition, TableName, TableSchema};
use tailrace_filter::OwnedRows;

/// This hash stands for NULL, and for a field that a stored row lacks.
pub const NULL_HASH: u64 = 0;

/// A view compares one table of one shard as one of its parts. The schema is the source's present one.
#[derive(Debug, Clone)]
pub struct ShardTable {
    pub shard: String,
    pub table: Arc<TableSchema>,
    /// The shard's rows are stored under this name. No two parts of a view have the same key space and table.
    pub key_space: String,
    /// With this, a stored row is the part's only if the shard owns it.
    pub owned: Option<Arc<OwnedRows>>,
}

impl ShardTable {
    /// The shard of this part has a key space of its own.
    pub fn new(shard: &str, table: Arc<TableSchema>) -> Self {
        Self {
            shard: shard.to_owned(),
            table,
            key_space: shard.to_owned(),
            owned: None,
        }
    }
}

/// This trait reads what a pipeline has committed, without disturbing its writers.
#[async_trait]
pub trait SinkReader: Send + Sync {
    /// This method returns the shards' checkpoints, once the sink shows all that they stand for.
    async fn checkpoints(&self, shards: Vec<String>) -> Result<HashMap<String, String>>;

    /// Parts that get the same name here are read together. It is a topic, or a table of the sink.
    fn place(&self, table: &TableName) -> String;

    /// This method says whether a row can be found and deleted by an image that holds only the columns of its source's
    /// key.
    fn deletes_by_source_key(&self, table: &TableSchema) -> bool;

    /// A stream forgets its records in time, and is slow to read. So its readers are told of lost rows as if it could
    /// not be read back, and it is read only where that saves a second copy.
    fn is_stream(&self) -> bool {
        false
    }

    /// Tables that get the same name here cannot be told apart in a stream.
    fn name_in_records(&self, table: &TableName) -> TableName {
        table.clone()
    }

    /// This method prepares to compare these parts. It reads no rows yet.
    async fn view(&self, parts: Vec<ShardTable>) -> Result<Arc<dyn SinkView>>;

    /// A database makes a shard's tables ready for writes, given their definitions at the source. It returns the line of
    /// `[source]` with which a pipeline in the other direction starts from there.
    async fn prepare_switch(&self, _shard: &str, _tables: &[(TableName, TableDefinition)]) -> Result<String> {
        Err(Error::of(ErrorKind::Unsupported, "its sink is not a database"))
    }
}

/// A view shows a sink's rows of some parts, which are named by their index.
#[async_trait]
pub trait SinkView: Send + Sync {
    fn keeps(&self) -> DuplicateRule;

    /// This method fails if the settings or the sink do not fit the part's table.
    fn projection(&self, part: usize) -> Result<&Projection>;

    /// This method visits what the sink would hold for each image of these changes, before and after, with the change's
    /// index in `changes`. Their table has the part's columns. A row that goes to several places is visited for each.
    /// An image may hold `Unchanged` cells, and then only its place and its key count.
    async fn project(
        &self,
        part: usize,
        batch: &Batch,
        changes: &[Change],
        visit: &mut (dyn for<'a> FnMut(usize, Image<'a>) + Send),
    ) -> Result<()>;

    /// This method visits all that the parts' places hold, whoever wrote it, and reads each place once. It shows at
    /// least what had been acknowledged when the call began.
    async fn read(&self, visit: &mut (dyn for<'a> FnMut(StoredRow<'a>) -> Result<()> + Send)) -> Result<()>;

    /// This method says why the part cannot be compared at all, as when a stream no longer holds its first records.
    /// That may show only in [`Self::read`], so it must be asked again afterwards.
    fn incomplete(&self, _part: usize) -> Option<Error> {
        None
    }

    /// For each of these rows, which [`Self::read`] has visited, returns what the sink's writer needs to delete it; see
    /// [`ControlEvent::Stale`](tailrace_change::ControlEvent::Stale). The locators are sorted.
    /// `None` stands for a row that has gone meanwhile.
    async fn deletions(&self, part: usize, rows: &[Locator]) -> Result<Vec<Option<Vec<u8>>>>;
}

/// The rule says which of several stored rows with one key a reader of the sink takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DuplicateRule {
    /// The last of a segment counts, as in a partition of a topic. Among segments, the highest version does.
    LastInSegment,
    HighestVersion,
    /// Each is visible, so all but the highest version are extra.
    Every,
}

/// A projection says how a sink stores one part.
#[derive(Debug, Clone)]
pub struct Projection {
    /// These columns reach the sink, in the order of [`Image::values`].
    pub fields: Vec<String>,
    /// These columns make the key. With none, the rows are compared as a multiset.
    pub key: Vec<String>,
    /// Reading may not give all that a consumer holds, as when a topic may not be read or has lost records.
    pub gap: Option<Error>,
    /// For this reason a reader does not see the source's table, even if all of its rows are stored rightly.
    pub caveat: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct Image<'a> {
    /// The place tells apart the view's topics or tables. Equal keys in one place are the same row to a reader.
    pub place: u32,
    /// The key is text that a user can read. It is empty if the table has no key.
    pub key: &'a [u8],
    /// Each of the part's fields has a hash. There may be none for a row of no part, and for the delete of a key.
    pub values: &'a [u64],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// The row exists. An update of a table without a key is a `Remove` and a `Put`.
    Put,
    Remove,
    /// The part's rows of lower versions are gone. The image is ignored.
    Clear,
}

#[derive(Debug, Clone, Copy)]
pub enum Owner<'a> {
    Part(usize),
    /// This pipeline wrote the row for another shard or table.
    Other {
        shard: &'a str,
        table: &'a TableName,
    },
    /// The record does not say, as a tombstone does not, or it is another writer's.
    Unknown,
}

/// A locator says where a stored row is, in the sink's own terms.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Locator {
    /// A segment is a partition or a file, numbered within the view.
    pub segment: u32,
    pub offset: u64,
    /// The version is a time or a sequence number, which rises with the changes of a part.
    pub version: i64,
}

#[derive(Debug, Clone, Copy)]
pub struct StoredRow<'a> {
    pub owner: Owner<'a>,
    pub effect: Effect,
    pub image: Image<'a>,
    pub locator: Locator,
    /// Its deletion takes about this many bytes.
    pub bytes: u32,
}
