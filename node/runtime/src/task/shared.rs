use std::sync::Arc;

use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{Sink, Throttle};
use tailrace_repair::{SharedReads, Tap};
use tailrace_settings::Document;

use super::WaitGroup;
use crate::pipeline::{Pipeline, RowSettings, fingerprint};
use crate::services::{ClusterServices, NodeResources};

/// One pipeline's tasks on one node share this.
pub struct SharedPipeline {
    pub config: Pipeline,
    pub sink: Arc<dyn Sink>,
    pub(super) cluster: ClusterServices,
    pub(super) node: NodeResources,
    pub(super) fingerprint: String,
    pub(super) row_settings: Arc<RowSettings>,
    /// A sink that cannot be read back has none.
    pub(super) shared_reads: Option<Arc<SharedReads>>,
    pub(crate) throttle: Arc<Throttle>,
    /// A node puts its own tap here, which outlasts edits of the pipeline.
    pub(crate) tap: Arc<Tap>,
    /// Each task is in this group for as long as it may use the sink.
    pub(crate) tasks: WaitGroup,
}

impl SharedPipeline {
    /// This function builds the pipeline's sink and its reader.
    pub fn new(config: Pipeline, cluster: ClusterServices, node: NodeResources) -> Result<Self> {
        let unreadable = |cause| Error::of(ErrorKind::Config, cause);
        let document = Document(&config.definition);
        let fingerprint = fingerprint(&document).map_err(unreadable)?;
        let row_settings = RowSettings::of(&document, config.sink.entry, config.format_entry).map_err(unreadable)?;
        let context = config.sink_context(&cluster, node.spill_dir.clone());
        let sink = config.sink.connector.build(&context)?;
        let reader = config.sink.connector.reader(&context)?;
        let shared_reads = reader.map(|reader| SharedReads::new(&config.name, reader, node.spill_dir.clone()));
        Ok(Self {
            config,
            sink,
            cluster,
            node,
            fingerprint,
            row_settings: Arc::new(row_settings),
            shared_reads,
            throttle: Arc::default(),
            tap: Arc::default(),
            tasks: WaitGroup::default(),
        })
    }
}
