//! This module runs a purge's work on the sink, and puts its report into the cluster's terms.

use std::path::PathBuf;

use tailrace_change::{Error, ErrorKind};
use tailrace_connector::{DeletedPipeline, PurgeOutcome, PurgeReport, RetiredShard, SinkContext};
use tailrace_coordinator::{Purged, Shards, Worker};
use tailrace_proto::{PurgeItem, PurgeScope, PurgedFile};
use tokio::sync::mpsc;

use crate::cluster_client::ClusterClient;
use crate::pipeline::Pipeline;
use crate::verify::RetiredRowSearch;

const CLUSTER_CHECKPOINTS: &str = "checkpoints in the cluster";

pub struct Purge {
    pub worker: Worker,
    pub spill_dir: PathBuf,
    pub scope: PurgeScope,
    pub report: PurgeReport,
    /// The cluster is to forget what cannot be removed.
    pub forgets: bool,
    pub progress: mpsc::Sender<String>,
}

impl Purge {
    /// A pipeline that was deleted more than once may have had several files.
    pub async fn of_pipeline(mut self, parse: impl Fn(&str) -> Result<Pipeline, String> + Send) -> Purged {
        let files = std::mem::take(&mut self.scope.files);
        let (file_count, checkpoints) = (files.len(), files.iter().map(|it| it.checkpoints.len()).sum::<usize>());
        for file in files {
            match parse(&file.definition) {
                Ok(pipeline) => self.purge_sink(&pipeline, file).await,
                Err(cause) => {
                    let cause = format!("the pipeline's file cannot be read: {cause}");
                    let why = Error::new(ErrorKind::Config, cause, "Apply a corrected file, and delete it again.");
                    self.report.failed("what it keeps in its sink", why);
                }
            }
        }
        if self.report.is_unfinished && !self.forgets {
            let why = "another purge needs it, unless you give --forget";
            self.report.kept("the cluster's copy of the pipeline's file", why);
        } else {
            self.report.removed(CLUSTER_CHECKPOINTS, checkpoints);
            self.report.removed("copies of its file in the cluster", file_count);
        }
        if file_count > 0 && !self.scope.shards.is_empty() {
            self.report.kept(
                "the rows in the sink, and the names of the shards that wrote them",
                "if you apply the pipeline again, it brings those rows up to date",
            );
        }
        conclude(self.report)
    }

    async fn purge_sink(&mut self, pipeline: &Pipeline, file: PurgedFile) {
        let deleted = DeletedPipeline {
            series: file.series,
            checkpoints: file.checkpoints.into_iter().map(|it| (it.shard, it.text)).collect(),
        };
        let (sink, context) = (&pipeline.sink.connector, self.context(pipeline));
        if let Err(error) = sink.purge_pipeline(&context, &deleted, &mut self.report).await {
            self.report.failed("what it keeps in its sink", error);
        }
    }

    /// The result is an error if the purge is refused, in which case no row has been removed.
    pub async fn of_shard(mut self, pipeline: Pipeline, present: Shards) -> Result<Purged, String> {
        if pipeline.source.entry.is_relay {
            return Err("its shards are partitions of topics, and no row bears their names; \
                        purge the shard in the pipeline that writes the topics"
                .into());
        }
        let (sink, context) = (pipeline.sink.connector.clone(), self.context(&pipeline));
        let PurgeScope {
            key_space,
            shards,
            checkpoints,
            earlier_checkpoints,
            is_paused,
            namesakes,
            ..
        } = self.scope;
        let checkpoint_count = checkpoints.len();
        let retired = RetiredShard {
            key_space,
            shards,
            checkpoints: [checkpoints, earlier_checkpoints].concat(),
            is_paused,
            namesakes,
        };
        let mut search = RetiredRowSearch::new(pipeline, &context, present, &retired.key_space, self.progress);
        match sink
            .purge_shard(&context, &retired, &mut search, &mut self.report)
            .await
        {
            Ok(()) => {}
            Err(error)
                if matches!(error.kind, ErrorKind::Displaced | ErrorKind::Blocked) && self.report.items.is_empty() =>
            {
                return Err(error.explain());
            }
            Err(error) => self.report.failed("the shard's rows", error),
        }
        if !self.report.is_unfinished || self.forgets {
            self.report.removed(CLUSTER_CHECKPOINTS, checkpoint_count);
        }
        Ok(conclude(self.report))
    }

    fn context(&self, pipeline: &Pipeline) -> SinkContext {
        let client = ClusterClient {
            worker: self.worker.clone(),
            pipeline: pipeline.name.clone(),
            session: self.scope.session.as_str().into(),
            writer: self.scope.writer.clone(),
        };
        pipeline.sink_context(&client.into_services(), self.spill_dir.clone())
    }
}

fn conclude(report: PurgeReport) -> Purged {
    let mut items = Vec::new();
    for (what, outcome) in report.items {
        let item = match outcome {
            PurgeOutcome::Removed(count) => PurgeItem::removed(what, count),
            PurgeOutcome::Kept(why) => PurgeItem::kept(what, why),
            PurgeOutcome::Left(error) => PurgeItem::left(what, error.cause, Some(error.fix)),
        };
        // Two files of a pipeline may name the same sink.
        if !items.contains(&item) {
            items.push(item);
        }
    }
    Purged {
        items,
        is_unfinished: report.is_unfinished,
        taken_over: report.taken_over,
    }
}
