//! A type of sink registers with these.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_columns::SinkKeys;
use tailrace_settings::Document;

use crate::format::KeyStrategy;
use crate::{
    CommitQueue, CoordinatorClient, DeletedPipeline, Finding, Format, PurgeReport, Requirements, RetiredShard,
    ShardRowSearch, Sink, SinkReader,
};

/// A crate implements this for the struct that reads its `[sink]`.
pub trait SinkType: SinkConnector + DeserializeOwned + JsonSchema {
    /// This is the value of `sink.type`, and the scheme in `tailrace init --sink TYPE://PLACE`.
    const TYPE: &'static str;
    /// It can park a table of a [relay](crate::SourceType::IS_RELAY), and merge its changes from several tasks.
    const TAKES_RELAYED: bool = false;
    /// `tailrace init` takes this flag in place of `--sink`.
    const INIT_FLAG: Option<InitFlag> = None;

    /// This method refuses settings that cannot work. It does no I/O.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }

    /// This function writes the lines under `[sink]` for `tailrace init`. `place` is the URL after `TYPE://`, or the
    /// flag's value.
    fn init(place: &str) -> Result<String, String>;

    /// This function picks from `[sink]` the settings whose edit changes rows that were written, so that those are
    /// repaired.
    fn row_settings(_section: &Value) -> Vec<RowSetting> {
        Vec::new()
    }
}

/// It stands for a pipeline's sink with its settings.
#[async_trait]
pub trait SinkConnector: Send + Sync + 'static {
    fn capabilities(&self) -> SinkCapabilities;

    /// The pipeline meets these together with those of its format.
    fn requirements(&self) -> Requirements {
        Requirements::default()
    }

    /// This method tries the destination, and changes nothing in it. `key_strategies` say how the tables' records are
    /// keyed, where that is known.
    async fn check(&self, pipeline: &PipelineInfo, key_strategies: &[(TableName, KeyStrategy)]) -> Vec<Finding>;

    /// This method creates the sink that the pipeline's tasks on one node share.
    fn build(&self, context: &SinkContext) -> Result<Arc<dyn Sink>>;

    /// This method creates the reader for repair and `verify`. A sink without one gets a second copy in place of a
    /// repair.
    fn reader(&self, _context: &SinkContext) -> Result<Option<Arc<dyn SinkReader>>> {
        Ok(None)
    }

    /// This method removes what a deleted pipeline keeps in the sink beside its rows.
    async fn purge_pipeline(&self, _: &SinkContext, _: &DeletedPipeline, _report: &mut PurgeReport) -> Result<()> {
        Ok(())
    }

    /// This method removes a retired shard's rows and its checkpoint. It refuses with an error of the kind `Displaced`
    /// or `Blocked`, before it has changed or reported anything.
    async fn purge_shard(
        &self,
        _: &SinkContext,
        _: &RetiredShard,
        _search: &mut dyn ShardRowSearch,
        report: &mut PurgeReport,
    ) -> Result<()> {
        let cause = "a record that was sent to this type of sink cannot be taken back";
        let fix = "Remove the rows in the consumers.";
        report.impossible("the shard's rows", Error::new(ErrorKind::Unsupported, cause, fix));
        Ok(())
    }

    /// A sink without a format says by which columns it keys or routes rows, since no rule may mask those.
    fn keys(&self) -> Result<SinkKeys, String> {
        Ok(SinkKeys::of_source())
    }

    /// A sink that has settings for each shard refuses a list of shards that they do not cover.
    fn check_shards(&self, _shards: &[&str]) -> Result<(), String> {
        Ok(())
    }

    /// An edit gives a pipeline of one shard more of them. The sink refuses it if their keys could collide.
    fn check_more_shards(&self, _pipeline: &PipelineInfo) -> Result<()> {
        Ok(())
    }
}

#[derive(Debug, Clone, Default)]
pub struct SinkCapabilities {
    /// It names the format for a file that names none. A sink without one takes rows, and never has a format.
    pub default_format: Option<&'static str>,
    /// Each record must hold a sequence in its value, by which readers drop repeats.
    pub needs_sequences: bool,
    /// Its writers outlive their node unless [`Sink::fence`] shuts them out.
    pub fences: bool,
    /// It writes to the process's standard output.
    pub uses_stdout: bool,
    pub run_folder: RunFolder,
}

/// This type says where `tailrace run` keeps its state when it gets no `--data-dir`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum RunFolder {
    /// The cluster keeps the checkpoints, so `run` refuses to start without the flag.
    #[default]
    Required,
    /// The sink holds its own checkpoints, or may start afresh.
    Temporary,
    /// Each pipeline gets a hidden folder in this one.
    Within(PathBuf),
}

/// A sink learns this much of its pipeline.
#[derive(Clone)]
pub struct PipelineInfo {
    pub name: String,
    /// This is the shard's name, if the file lists exactly one. A topology may gain more at any time.
    pub only_shard: Option<String>,
    pub format: Option<Arc<dyn Format>>,
}

impl PipelineInfo {
    /// It fails only for a sink that names no [default format](SinkCapabilities::default_format).
    pub fn format(&self) -> Result<Arc<dyn Format>> {
        self.format
            .clone()
            .ok_or_else(|| Error::of(ErrorKind::Internal, "the sink has no format"))
    }
}

/// The node gives these to a sink. A sink uses only the services that it needs.
#[derive(Clone)]
pub struct SinkContext {
    pub pipeline: PipelineInfo,
    pub coordinator: Arc<dyn CoordinatorClient>,
    pub commit_queue: Arc<dyn CommitQueue>,
    /// What exceeds the memory budget may be kept here.
    pub spill_dir: PathBuf,
}

#[derive(Debug, Clone, Copy)]
pub struct InitFlag {
    pub name: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    /// The pipeline's usual name ends in this, so that applying it replaces no other of the same database.
    pub name_suffix: &'static str,
}

#[derive(Debug, Clone)]
pub struct RowSetting {
    pub name: String,
    pub value: Value,
    pub effect: SettingEffect,
}

/// This type says what an edit of a setting changes in the rows that were written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SettingEffect {
    /// The edit changes which rows go where.
    Rows,
    Keys,
    Values,
}

type Parse = fn(&Document) -> Result<Arc<dyn SinkConnector>, String>;

/// This type holds a [`SinkType`] as a value.
pub struct SinkEntry {
    pub name: &'static str,
    pub takes_relayed: bool,
    pub init_flag: Option<InitFlag>,
    pub schema: fn() -> Value,
    pub parse: Parse,
    pub init: fn(&str) -> Result<String, String>,
    pub row_settings: fn(&Value) -> Vec<RowSetting>,
}

impl SinkEntry {
    pub const fn of<T: SinkType>() -> Self {
        Self {
            name: T::TYPE,
            takes_relayed: T::TAKES_RELAYED,
            init_flag: T::INIT_FLAG,
            schema: || super::schema_with_type::<T>(T::TYPE),
            parse: |document| {
                let settings: T = document.sink()?;
                settings.validate()?;
                Ok(Arc::new(settings))
            },
            init: T::init,
            row_settings: T::row_settings,
        }
    }
}
