//! The sink gives each of a node's tasks a connection of its own to the primary of its target.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tailrace_change::{Column, Error, ErrorKind, Result, TableName};
use tailrace_connector::{
    CoordinatorClient, FencingToken, Ownership, PipelineInfo, Progress, SchemaProvider, Sink, SinkContext, SinkWriter,
};
use tokio_util::task::TaskTracker;

use crate::bookkeeping::Ledger;
use crate::config::{Settings, ShardColumn};
use crate::layout::SHARD_COLUMN;
use crate::schema::{Catalog, Intents};
use crate::server::Target;
use crate::session::Session;
use crate::types::Class;
use crate::writer::DatabaseWriter;

pub struct DatabaseSink {
    settings: Arc<Settings>,
    pipeline: PipelineInfo,
    coordinator: Arc<dyn CoordinatorClient>,
    ownership: Ownership,
    /// Each shard's target keeps its patience from one attempt to the next.
    targets: Mutex<HashMap<String, Target>>,
    identities: Mutex<HashMap<String, String>>,
    commits: TaskTracker,
}

impl DatabaseSink {
    pub fn new(settings: Arc<Settings>, context: &SinkContext) -> Self {
        let commits = TaskTracker::new();
        // A closed tracker still takes tasks, and can be waited for.
        commits.close();
        Self {
            settings,
            pipeline: context.pipeline.clone(),
            coordinator: context.coordinator.clone(),
            ownership: Ownership::new(context.coordinator.identity()),
            targets: Mutex::default(),
            identities: Mutex::default(),
            commits,
        }
    }
}

#[async_trait]
impl Sink for DatabaseSink {
    async fn open(
        &self,
        token: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(Box<dyn SinkWriter>, Option<String>)> {
        let (shard, hosts) = (&token.shard, self.settings.hosts_of(&token.shard)?);
        if token.key_space.is_shared() && self.settings.shard_column(&self.pipeline, shard) == ShardColumn::None {
            return Err(Error::new(
                ErrorKind::Config,
                "the shard owns only some rows of its target's tables, and those name no shard",
                "Set sink.shard_column.",
            ));
        }
        let target = self
            .targets
            .lock()
            .entry(shard.clone())
            .or_insert_with(|| Target::new(&self.settings, hosts))
            .clone();
        let (server, server_ids) = target.survey().await?;
        let ledger = Ledger::new(server.dialect, &self.pipeline.name, shard);
        self.coordinator.require_lease()?;
        let claim = ledger.claim(&server, &server_ids, &token, &self.ownership).await?;
        self.identities.lock().insert(shard.clone(), claim.identity);
        let session = Session::new(server, ledger, progress.clone(), self.commits.clone());

        let catalog = Catalog::load(
            session,
            &self.pipeline,
            token.key_space.clone(),
            progress.clone(),
            Intents::new(claim.intents),
        )
        .await?;
        Ok((
            Box::new(DatabaseWriter::new(catalog, progress, claim.state, claim.server_ids)),
            claim.checkpoint,
        ))
    }

    async fn identity(&self, shard: &str) -> Result<String> {
        let identity = self
            .identities
            .lock()
            .get(shard)
            .map(|identity| format!("database:{identity}"));
        identity.ok_or_else(|| Error::of(ErrorKind::Internal, "the shard's target has not been opened"))
    }

    fn checkpoint_store(&self) -> Option<String> {
        Some("table _tailrace.checkpoints".into())
    }

    fn schema_provider(&self) -> Option<Arc<dyn SchemaProvider>> {
        let hosts = *self.settings.targets().first()?;
        Some(Arc::new(TargetTypes(Target::new(&self.settings, hosts))))
    }

    async fn drain(&self) {
        self.commits.wait().await;
    }
}

struct TargetTypes(Target);

#[async_trait]
impl SchemaProvider for TargetTypes {
    async fn columns(&self, table: &TableName) -> Result<Vec<Column>> {
        let server = self.0.primary().await?;
        let present = server.describe(&self.0.settings.target_name(table)).await?;
        let columns = present
            .columns
            .into_iter()
            .filter(|column| column.name != SHARD_COLUMN)
            .filter_map(|column| {
                Some(Column {
                    kind: Class::of(server.dialect, &column.base_type).source_type(&column.base_type)?,
                    name: column.name,
                    nullable: !column.is_required,
                })
            });
        Ok(columns.collect())
    }
}
