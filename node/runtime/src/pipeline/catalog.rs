use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use tailrace_connector::Verdict;
use tailrace_coordinator::{Catalog, ParsedPipeline, Shard, Shards, Worker};
use tailrace_proto::{Finding, VerifyResponse};
use tokio::sync::mpsc;

use super::{Document, Pipeline, ShardList};
use crate::commands::check::{Scope, check, refusals};
use crate::coordinator::ClusterClient;
use crate::verify::Verification;

/// It is less than the other checks may take.
const START_AT_PATIENCE: Duration = Duration::from_secs(10);

/// Reads pipeline files for the coordinator, which knows no source or sink.
pub struct PipelineCatalog {
    pub spill_dir: PathBuf,
    /// Once the node has started.
    pub worker: OnceLock<Worker>,
}

impl PipelineCatalog {
    /// It only reads, so it needs no session.
    fn cluster(&self, pipeline: &Pipeline) -> Result<Arc<ClusterClient>, String> {
        let worker = self.worker.get().cloned().ok_or("this node is still starting")?;
        Ok(Arc::new(ClusterClient {
            worker,
            pipeline: pipeline.name.clone(),
            session: "".into(),
            writer: String::new(),
        }))
    }

    /// A sink that cannot be reached fails another check, and a task that starts gives the same warning.
    async fn check_start_at(&self, pipeline: &Pipeline) -> Option<Vec<tailrace_connector::Finding>> {
        let cluster = self.cluster(pipeline).ok()?;
        let reader = pipeline.reader(cluster.clone(), self.spill_dir.clone()).ok()?;
        let checking = super::start_at::check(pipeline, reader.as_deref(), &*cluster);
        tokio::time::timeout(START_AT_PATIENCE, checking).await.ok()?.ok()
    }
}

#[async_trait]
impl Catalog for PipelineCatalog {
    fn parse(&self, definition: &str) -> Result<ParsedPipeline, String> {
        let document = Document(definition);
        let pipeline = Pipeline::parse(&document)?;
        let (shown, exposed) = document.shown()?;
        let warning = |setting| {
            format!("{setting} is written out, so the cluster stores it; use \"${{NAME}}\" or \"${{file:/path}}\"")
        };
        Ok(ParsedPipeline {
            fingerprint: document.fingerprint()?,
            shown,
            fences: pipeline.sink.fences(),
            warnings: exposed.into_iter().map(warning).collect(),
            shards: if let ShardList::Inline(shards) = pipeline.shards { Some(shards) } else { None },
            name: pipeline.name,
        })
    }

    fn check_edit(&self, definition: &str, earlier: &str) -> Result<(), String> {
        // A stored file that this release cannot read must not stand in the way of the edit that corrects it.
        let Ok(earlier) = Pipeline::parse(&Document(earlier)) else { return Ok(()) };
        Pipeline::parse(&Document(definition))?.check_edit(&earlier)
    }

    async fn check(&self, definition: &str, first_shards: &[String]) -> Result<Vec<Finding>, String> {
        let pipeline = Pipeline::parse(&Document(definition))?;
        let (findings, of_start_at) =
            tokio::join!(check(&pipeline, Scope::brief(first_shards)), self.check_start_at(&pipeline));
        Ok(findings.into_iter().chain(of_start_at.unwrap_or_default()).map(encode_finding).collect())
    }

    async fn refusals(&self, definition: &str) -> Result<Vec<Finding>, String> {
        let pipeline = Pipeline::parse(&Document(definition))?;
        Ok(refusals(&pipeline).await.into_iter().map(encode_finding).collect())
    }

    async fn shards(&self, definition: &str) -> Result<Shards, String> {
        Pipeline::parse(&Document(definition))?.read_shards().await
    }

    async fn verify(
        &self,
        definition: &str,
        shards: Shards,
        all_shards: Vec<String>,
        tables: Option<String>,
        progress: mpsc::Sender<VerifyResponse>,
    ) -> Result<VerifyResponse, String> {
        let pipeline = Pipeline::parse(&Document(definition))?;
        let explain = |error: tailrace_change::Error| format!("{error}. {}", error.fix);
        let reader = pipeline.reader(self.cluster(&pipeline)?, self.spill_dir.clone()).map_err(explain)?;
        let reader = reader
            .ok_or("its sink cannot be read back. Only Iceberg, and Debezium's records in Kafka, can be verified.")?;
        let verification =
            Verification { pipeline, reader, shards, all_shards, tables, spill_dir: self.spill_dir.clone(), progress };
        verification.run().await.map_err(explain)
    }

    async fn preview_reset(
        &self,
        definition: &str,
        (name, shard): (&str, &Shard),
        current: Option<&str>,
        text: &str,
    ) -> Result<Vec<String>, String> {
        let source = Pipeline::parse(&Document(definition))?.source.build(name);
        match source.preview_reset(current, text, &shard.hosts, &self.spill_dir).await {
            Ok(effects) => Ok(effects),
            Err(error) if error.is_fatal() => Err(format!("{error}. {}", error.fix)),
            Err(error) => Ok(vec![format!("It may skip or repeat changes. The source did not say which: {error}.")]),
        }
    }

    fn parse_position(&self, definition: &str, text: &str) -> Result<String, String> {
        Pipeline::parse(&Document(definition))?.source.connector.parse_reset(text)
    }
}

fn encode_finding(
    tailrace_connector::Finding { verdict, subject, message, fix, .. }: tailrace_connector::Finding,
) -> Finding {
    let verdict = match verdict {
        Verdict::Ok => "ok",
        Verdict::Warn => "warn",
        Verdict::Fail => "fail",
    };
    Finding { verdict: verdict.to_owned(), subject, message, fix }
}
