//! The coordinator knows no source or sink, so it asks the node whatever depends on a pipeline's file.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tailrace_connector::{PurgeReport, Registry, Verdict};
use tailrace_coordinator::{ParsedPipeline, PartialCopy, PipelineParser, Purged, Shard, Shards, Worker};
use tailrace_proto::{Finding, PurgeRequest, PurgeScope, VerifyRequest, VerifyResponse};
use tailrace_settings::Document;
use tokio::sync::mpsc;

use crate::check::{Scope, check, refusals};
use crate::cluster_client::ClusterClient;
use crate::pipeline::{Pipeline, ShardList, fingerprint, shown, start_at};
use crate::purge::Purge;
use crate::services::ClusterServices;
use crate::verify::Verification;

/// The other checks may take longer than this.
const START_AT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct RegistryParser {
    registry: &'static Registry,
    spill_dir: PathBuf,
    worker: OnceLock<Worker>,
    /// The leader retires a pipeline's shards one by one, and parsing its file for each would take quadratic time.
    last_parsed: Mutex<Option<Arc<Pipeline>>>,
}

impl RegistryParser {
    pub fn new(registry: &'static Registry, spill_dir: PathBuf) -> Self {
        Self {
            registry,
            spill_dir,
            worker: OnceLock::new(),
            last_parsed: Mutex::default(),
        }
    }

    /// The node starts with its parser, so the worker comes later. No sink can be read until then.
    pub fn set_worker(&self, worker: Worker) {
        self.worker.get_or_init(|| worker);
    }

    fn pipeline(&self, definition: &str) -> Result<Pipeline, String> {
        Pipeline::parse(self.registry, &Document(definition))
    }

    fn cached_pipeline(&self, definition: &str) -> Result<Arc<Pipeline>, String> {
        let mut last = self.last_parsed.lock();
        if let Some(pipeline) = last.as_ref().filter(|pipeline| pipeline.definition == definition) {
            return Ok(pipeline.clone());
        }
        Ok(last.insert(Arc::new(self.pipeline(definition)?)).clone())
    }

    /// This method returns services that only read, and so need no session.
    fn cluster(&self, pipeline: &Pipeline) -> Result<ClusterServices, String> {
        let worker = self.worker.get().cloned().ok_or("this node is still starting")?;
        let client = ClusterClient {
            worker,
            pipeline: pipeline.name.clone(),
            session: "".into(),
            writer: String::new(),
        };
        Ok(client.into_services())
    }

    /// A sink that cannot be reached fails another check, and a task that starts gives the same warning.
    async fn check_start_at(&self, pipeline: &Pipeline) -> Option<Vec<tailrace_connector::Finding>> {
        let cluster = self.cluster(pipeline).ok()?;
        let reader = pipeline.reader(&cluster, self.spill_dir.clone()).ok()?;
        let checking = start_at::check(pipeline, reader.as_deref(), &*cluster.commit_queue);
        tokio::time::timeout(START_AT_TIMEOUT, checking).await.ok()?.ok()
    }
}

#[async_trait]
impl PipelineParser for RegistryParser {
    fn parse(&self, definition: &str) -> Result<ParsedPipeline, String> {
        let document = Document(definition);
        let pipeline = self.pipeline(definition)?;
        let (shown, exposed) = shown(self.registry, &document)?;
        let warning = |setting| {
            format!("{setting} is written out, so the cluster stores it; use \"${{NAME}}\" or \"${{file:/path}}\"")
        };
        Ok(ParsedPipeline {
            fingerprint: fingerprint(&document)?,
            shown,
            fences: pipeline.sink.connector.capabilities().fences,
            keeps_server_state: pipeline.source.entry.keeps_server_state,
            affinity: pipeline.source.connector.affinity(),
            warnings: exposed.into_iter().map(warning).collect(),
            shards: if let ShardList::Inline(shards) = pipeline.shards {
                Some(shards)
            } else {
                None
            },
            name: pipeline.name,
        })
    }

    fn check_edit(&self, definition: &str, earlier: &str) -> Result<(), String> {
        // A stored file that this release cannot read must not stand in the way of the edit that corrects it.
        let Ok(earlier) = self.pipeline(earlier) else {
            return Ok(());
        };
        self.pipeline(definition)?.check_edit(&earlier)
    }

    async fn check(&self, definition: &str, first_shards: &[String]) -> Result<Vec<Finding>, String> {
        let pipeline = self.pipeline(definition)?;
        let (findings, of_start_at) = tokio::join!(
            check(&pipeline, Scope::brief(first_shards)),
            self.check_start_at(&pipeline)
        );
        Ok(findings
            .into_iter()
            .chain(of_start_at.unwrap_or_default())
            .map(encode_finding)
            .collect())
    }

    async fn refusals(&self, definition: &str) -> Result<Vec<Finding>, String> {
        let pipeline = self.pipeline(definition)?;
        Ok(refusals(&pipeline).await.into_iter().map(encode_finding).collect())
    }

    async fn shards(&self, definition: &str) -> Result<Shards, String> {
        self.pipeline(definition)?.read_shards().await
    }

    async fn verify(
        &self,
        definition: &str,
        shards: Shards,
        all_shards: Vec<String>,
        request: VerifyRequest,
        progress: mpsc::Sender<VerifyResponse>,
    ) -> Result<VerifyResponse, String> {
        let pipeline = self.pipeline(definition)?;
        let spill_dir = self.spill_dir.clone();
        let reader = pipeline
            .reader(&self.cluster(&pipeline)?, spill_dir.clone())
            .map_err(|error| error.explain())?;
        let reader = reader.ok_or_else(|| cannot_verify(&pipeline))?;
        if request.prepares_switch && !pipeline.requirements.replicates {
            return Err("only a pipeline into MySQL or PostgreSQL can be switched".into());
        }
        let verification = Verification {
            pipeline,
            reader,
            shards,
            all_shards,
            tables: request.tables,
            spill_dir,
            progress,
        };
        let response = match request.prepares_switch {
            true => verification.run_for_switch().await,
            false => verification.run().await,
        };
        response.map_err(|error| error.explain())
    }

    async fn purge(
        &self,
        request: PurgeRequest,
        scope: PurgeScope,
        present: Option<(String, Shards)>,
        progress: mpsc::Sender<String>,
    ) -> Result<Purged, String> {
        let purge = Purge {
            worker: self.worker.get().cloned().ok_or("this node is still starting")?,
            spill_dir: self.spill_dir.clone(),
            scope,
            report: PurgeReport {
                is_dry_run: request.dry_run,
                ..PurgeReport::default()
            },
            forgets: request.forget,
            progress,
        };
        match present {
            Some((definition, shards)) => purge.of_shard(self.pipeline(&definition)?, shards).await,
            None => Ok(purge.of_pipeline(|definition| self.pipeline(definition)).await),
        }
    }

    async fn preview_reset(
        &self,
        definition: &str,
        (name, shard): (&str, &Shard),
        current: Option<&str>,
        text: &str,
    ) -> Result<Vec<String>, String> {
        let source = self.pipeline(definition)?.source.build(name);
        match source.preview_reset(current, text, &shard.hosts, &self.spill_dir).await {
            Ok(effects) => Ok(effects),
            Err(error) if error.is_fatal() => Err(error.explain()),
            Err(error) => Ok(vec![format!(
                "It may skip or repeat changes. The source did not say which: {error}."
            )]),
        }
    }

    async fn check_partial_copy(
        &self,
        definition: &str,
        shard: (&str, &Shard),
        former_names: &std::collections::BTreeSet<String>,
        copy: &PartialCopy,
    ) -> Result<bool, String> {
        crate::partial_copy::check(&self.pipeline(definition)?, shard, former_names, copy).await
    }

    async fn lacks_table(&self, definition: &str, (name, shard): (&str, &Shard), table: &str) -> bool {
        let Ok(source) = self.cached_pipeline(definition).map(|it| it.source.build(name)) else {
            return false;
        };
        let Some(table_source) = source.table_source() else {
            return false;
        };
        let tables = table_source.tables(&shard.hosts).await;
        tables.is_ok_and(|tables| tables.iter().all(|it| it.name.to_string() != table))
    }

    fn parse_position(&self, definition: &str, text: &str) -> Result<String, String> {
        self.pipeline(definition)?.source.connector.parse_reset(text)
    }

    async fn retire(&self, definition: &str, (name, shard): (&str, &Shard), cluster: &str) -> Result<(), String> {
        let source = self.cached_pipeline(definition)?.source.build(name);
        source
            .retire(&shard.hosts, cluster)
            .await
            .map_err(|error| error.explain())
    }

    async fn meter_server_state(&self, definition: &str, (name, shard): (&str, &Shard)) {
        if let Ok(pipeline) = self.cached_pipeline(definition)
            && let Err(error) = pipeline.source.build(name).meter_server_state(&shard.hosts).await
        {
            tracing::debug!(
                pipeline = pipeline.name,
                shard = name,
                "its server's state is not metered: {error}"
            );
        }
    }
}

fn cannot_verify(pipeline: &Pipeline) -> String {
    let sink = pipeline.sink.entry.name;
    let format = pipeline
        .format_entry
        .map_or_else(String::new, |it| format!(" with the format {:?}", it.name));
    format!("its sink cannot be read back. A sink of type {sink:?}{format} cannot be verified.")
}

fn encode_finding(finding: tailrace_connector::Finding) -> Finding {
    let tailrace_connector::Finding {
        verdict,
        subject,
        message,
        fix,
        ..
    } = finding;
    let verdict = match verdict {
        Verdict::Ok => "ok",
        Verdict::Warn => "warn",
        Verdict::Fail => "fail",
    };
    Finding {
        verdict: verdict.to_owned(),
        subject,
        message,
        fix,
    }
}
