//! The leader refuses a `copy` of a table that does not exist. A copy is also how a table is mended during an outage, so any
//! doubt lets it through.

use std::time::Duration;

use futures_util::{StreamExt, future::ready, stream};
use tailrace_proto::{CopyRequest, DROPPED, ListTablesRequest, Notices, TableReport};
use tailrace_supervision::contained;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::LeaderState;
use crate::{Shard, TaskKey, notices::lists_all_persistent};

const SOURCES_AT_ONCE: usize = 4;
const SOURCES_TIMEOUT: Duration = Duration::from_secs(5);

impl LeaderState {
    pub(super) async fn refuse_unknown_table(&self, request: &CopyRequest, tasks: &[TaskKey]) -> Result<(), Status> {
        let CopyRequest { pipeline, table, .. } = request;
        if !self.sources_lack(request, tasks).await || self.tasks_may_know(request).await {
            return Ok(());
        }
        Err(Status::invalid_argument(format!(
            "cannot copy table {table}: pipeline {pipeline} captures no such table on the chosen shards; \
             `tailrace tables {pipeline}` lists its tables"
        )))
    }

    /// The sources are not asked if the pipeline is paused, or the table may have a state.
    async fn sources_lack(&self, request: &CopyRequest, tasks: &[TaskKey]) -> bool {
        let table = request.table.clone();
        let (spec, shards) = {
            let state = self.context.replica.read();
            let Some(pipeline) = state.pipelines().get(&request.pipeline).filter(|it| !it.paused) else {
                return false;
            };
            let may_have_state =
                |it: &Notices| !lists_all_persistent(it) || it.tables.iter().any(|it| it.table == table);
            let mut shards = Vec::new();
            for (key, task) in tasks.iter().filter_map(|key| state.tasks().get_key_value(key)) {
                if self.with_notices(key, task, may_have_state) == Some(true) {
                    return false;
                }
                shards.push((key.shard.clone(), task.assignment.shard.clone()));
            }
            (pipeline.spec.clone(), shards)
        };
        if shards.is_empty() {
            return false;
        }
        let parser = self.context.parser.clone();
        let asking = self.context.host_runtime.spawn(contained(async move {
            let (parser, definition, table) = (&parser, &spec.definition, &table);
            let ask = |(name, shard): (String, Shard)| async move {
                parser.lacks_table(definition, (&name, &shard), table).await
            };
            let answers = stream::iter(shards).map(ask).buffer_unordered(SOURCES_AT_ONCE).boxed();
            answers.all(ready).await
        }));
        matches!(
            timeout(SOURCES_TIMEOUT, AbortOnDropHandle::new(asking)).await,
            Ok(Ok(true))
        )
    }

    /// A task still knows a table that was dropped a moment ago, or with its database.
    async fn tasks_may_know(&self, request: &CopyRequest) -> bool {
        let listing = self.list_tables(ListTablesRequest {
            pipeline: request.pipeline.clone(),
            shard: request.shard.clone(),
            tables: Some(request.table.clone()),
        });
        let Ok(listed) = Box::pin(listing).await else {
            return true;
        };
        let is_it = |it: &TableReport| it.table == request.table || it.shard_counts.contains_key(DROPPED);
        listed.tables.iter().any(is_it) || listed.missing.iter().any(|missing| missing.node.is_some())
    }
}
