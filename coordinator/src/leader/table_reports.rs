//! The leader answers `tailrace tables`. It asks the nodes that own the tasks, and says which tasks gave no figures.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tailrace_proto::{
    ListTablesRequest, ListTablesResponse, MissingTasks, ReadTablesRequest, ReadTablesResponse, TableShard, TableState,
    inspection_client::InspectionClient,
};
use tokio::time::timeout;
use tonic::Status;

use super::{Condition, LeaderState, views::select};
use crate::{
    NodeId, TaskKey,
    inspection::{Selection, TableSummary},
    node_name,
    state::ClusterState,
    wire,
};

const NODE_TIMEOUT: Duration = Duration::from_secs(5);

/// This is what the nodes have said.
struct Answers {
    summary: TableSummary,
    shards: HashSet<String>,
    unlisted_shards: u64,
    /// Each of these nodes gave no answer, for this reason.
    failures: BTreeMap<NodeId, String>,
}

impl LeaderState {
    pub async fn list_tables(&self, request: ListTablesRequest) -> Result<ListTablesResponse, Status> {
        let selection = Selection::new(request.pipeline.clone(), request.shard.clone(), request.tables.clone())?;
        self.settle().await?;
        let owners = self.read(|state| {
            let tasks = select(state, &request.pipeline, request.shard.as_deref())?;
            Ok::<_, Status>(BTreeSet::from_iter(tasks.iter().filter_map(|(_, task)| task.owner)))
        });
        let owners = owners.await??;
        let mut asked = FuturesUnordered::from_iter(owners.into_iter().map(|node| self.ask_node(node, &request)));
        let mut answers = Answers {
            summary: TableSummary::new(&selection),
            shards: HashSet::new(),
            unlisted_shards: 0,
            failures: BTreeMap::new(),
        };
        while let Some((node, answer)) = asked.next().await {
            match answer {
                Ok(ReadTablesResponse { tables, shards }) => {
                    let tables = tables.unwrap_or_default();
                    answers.unlisted_shards += tables.unlisted_shards;
                    answers.summary.add_node(tables);
                    answers.shards.extend(shards);
                }
                Err(cause) => drop(answers.failures.insert(node, cause)),
            }
        }
        self.complete(&self.context.replica.read(), &selection, answers)
    }

    async fn ask_node(
        &self,
        node: NodeId,
        request: &ListTablesRequest,
    ) -> (NodeId, Result<ReadTablesResponse, String>) {
        let peers = &self.context.peers;
        let ask = async {
            let mut client = InspectionClient::new(peers.channel(node)?).max_decoding_message_size(usize::MAX);
            let request = ReadTablesRequest {
                caller: Some(peers.caller()),
                request: Some(request.clone()),
            };
            client.read_tables(request).await
        };
        let answer = match timeout(NODE_TIMEOUT, ask).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(status)) => Err(wire::describe(&status)),
            Err(_) => Err(format!("it was silent for {NODE_TIMEOUT:?}")),
        };
        (node, answer)
    }

    /// This method adds what the leader knows itself: each task's state, and the last word of those that gave no answer.
    fn complete(
        &self,
        state: &ClusterState,
        selection: &Selection,
        mut answers: Answers,
    ) -> Result<ListTablesResponse, Status> {
        let mut missing = BTreeMap::<_, Vec<String>>::new();
        for (key, task) in select(state, &selection.pipeline, selection.shard.as_deref())? {
            if answers.shards.contains(&key.shard) {
                continue;
            }
            let reason = match task.owner.and_then(|owner| answers.failures.get_key_value(&owner)) {
                Some((node, cause)) => (Some(node_name(*node)), cause.clone()),
                None => match self.condition(state, key, task) {
                    // The task has begun to run, or has moved, since its node was asked.
                    Condition::Running => (None, Condition::Starting.name().to_owned()),
                    condition => (None, condition.name().to_owned()),
                },
            };
            missing.entry(reason).or_default().push(key.shard.clone());
            let known = task.notices.iter().flat_map(|notices| &notices.tables);
            for table in known.filter(|table| table.is_persistent() && is_selected(selection, table)) {
                let shard = TableShard {
                    shard: key.shard.clone(),
                    state: table.state.clone(),
                    cause: table.cause.clone(),
                    fix: table.fix.clone(),
                    ..TableShard::default()
                };
                answers.summary.add_shard(table.table.clone(), shard);
            }
        }
        let mut response = answers.summary.finish();
        for shard in response.tables.iter_mut().flat_map(|table| &mut table.shards) {
            let key = TaskKey::new(&selection.pipeline, &shard.shard);
            let condition = state.tasks().get(&key).map(|task| self.condition(state, &key, task));
            shard.task_state = condition.unwrap_or(Condition::Unknown).name().to_owned();
        }
        response.unlisted_shards = answers.unlisted_shards;
        let missing = missing.into_iter();
        response.missing = Vec::from_iter(missing.map(|((node, cause), shards)| MissingTasks { node, cause, shards }));
        Ok(response)
    }
}

/// A name's text does not tell which of its dots ends the database, so each is tried.
fn is_selected(selection: &Selection, TableState { table, .. }: &TableState) -> bool {
    let mut dots = table.match_indices('.');
    dots.any(|(dot, _)| selection.includes(&table[..dot], &table[dot + 1..]))
}
