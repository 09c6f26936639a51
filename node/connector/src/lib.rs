//! The contracts by which sources, formats and sinks meet without knowing each other.
//!
//! A [`Source`] fills batches and sends each, with the position just after it, through a [`BatchSender`]. A [`Sink`]
//! stores the batch and that position together, and then completes the batch's [`Ack`]. A sink that carries bytes gets
//! them from a [`Format`]. Each type of the three has an entry in the [`Registry`].

mod blocking_row;
mod checkpoint;
mod checkpoint_metadata;
mod finding;
pub mod format;
mod memory;
mod progress;
mod registry;
mod requirements;
mod safeguard;
mod scan;
mod sink;
mod source;
mod succession;
mod table_counts;
mod task_context;
mod throttle;
mod warnings;

pub use blocking_row::{blocking_row, shown_key};
pub use checkpoint::{Checkpointer, RepairMemory, Reset, Resumed};
pub use checkpoint_metadata::{CheckpointMetadata, FirstRecord, Numbering, SettingChecksums, StreamMarks};
pub use finding::{Finding, Verdict};
pub use format::Format;
pub use memory::{MemoryPool, MemoryQuota, Reservation};
pub use progress::{Ack, Bottleneck, CopyProgress, Moment, Progress, TaskStats};
pub use registry::{
    FormatContext, FormatEntry, FormatType, InitFlag, PipelineInfo, Registry, RowSetting, RunFolder, SettingEffect,
    SinkCapabilities, SinkConnector, SinkContext, SinkEntry, SinkType, SourceConnector, SourceDescription, SourceDraft,
    SourceEntry, SourceSetup, SourceType, UrlForm,
};
pub use requirements::{Definitions, HiddenKeys, Requirements, TableSelection, UnusedColumns};
pub use safeguard::Safeguard;
pub use scan::{Scan, ScanExtent, Scans};
pub use sink::{
    CheckpointAdvance, CheckpointBatcher, CommitQueue, CommitterRole, CoordinatorClient, DeletedPipeline,
    DuplicateRule, Effect, ExistingRecords, FailureSender, FencingToken, Image, Locator, NULL_HASH, Owner, Ownership,
    ParkedTable, PendingBatch, PendingPlan, PendingPlans, PipelineOwner, Projection, PurgeOutcome, PurgeReport,
    RetiredShard, RowDeleter, SchemaProvider, ShardRowSearch, ShardTable, Sink, SinkReader, SinkView, SinkWriter,
    StoredRow, WriterIdentity, first_failure, tables_with_states,
};
pub use source::{Source, StartMode, TableSource};
pub use succession::{Inherited, KeySpace, SuccessionSource};
pub use table_counts::TableCount;
pub use tailrace_filter::OwnedRows;
pub use task_context::{BatchSender, PartialCopy, TaskContext, TaskSettings};
pub use throttle::{Rates, Throttle};
pub use warnings::{Warning, WarningList};
