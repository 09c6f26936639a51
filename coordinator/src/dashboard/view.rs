//! What the leader says of the cluster. All who look at one node share an answer, so viewers add no load on the leader.

use std::{sync::Arc, time::Duration};

use tailrace_proto::{
    ClusterStatus, GetStatusRequest, ListNodesRequest, ListPipelinesRequest, ListTasksRequest, Node, Pipeline, Task,
    admin_server::Admin,
};
use tokio::{sync::Mutex, time::Instant};
use tonic::{Request, Status};

use crate::{leader::Office, wire};

const SHORTEST_LIFE: Duration = Duration::from_secs(2);
/// An answer costs the leader time for each task, so a larger cluster is asked less often.
const LIFE_PER_TASK: Duration = Duration::from_micros(300);

#[derive(Default)]
pub(super) struct View {
    pub status: ClusterStatus,
    pub nodes: Vec<Node>,
    pub pipelines: Vec<Pipeline>,
    /// By pipeline, then shard.
    pub tasks: Vec<Task>,
}

/// Or why there is none.
pub(super) type Answer = Result<Arc<View>, String>;

#[derive(Default)]
pub(super) struct Views(Mutex<Option<(Instant, Answer)>>);

impl Views {
    pub async fn recent(&self, office: &Office) -> Answer {
        let mut last = self.0.lock().await;
        if let Some((_, answer)) = last.as_ref().filter(|(expiry, _)| Instant::now() < *expiry) {
            return answer.clone();
        }
        let answer = View::fetch(office).await.map(Arc::new).map_err(|status| wire::describe(&status));
        *last = Some((Instant::now() + life(&answer), answer.clone()));
        answer
    }
}

/// How long an answer is shown again.
pub(super) fn life(answer: &Answer) -> Duration {
    SHORTEST_LIFE.max(LIFE_PER_TASK * answer.as_ref().map_or(0, |view| view.tasks.len() as u32))
}

impl View {
    /// One call at a time, which leaves the leader a thread for renewals.
    async fn fetch(office: &Office) -> Result<Self, Status> {
        let status = office.get_status(Request::new(GetStatusRequest {})).await?.into_inner();
        let nodes = office.list_nodes(Request::new(ListNodesRequest {})).await?.into_inner().nodes;
        let pipelines = office.list_pipelines(Request::new(ListPipelinesRequest::default())).await?.into_inner();
        let tasks = office.list_tasks(Request::new(ListTasksRequest::default())).await?.into_inner().tasks;
        Ok(Self { status, nodes, pipelines: pipelines.pipelines, tasks })
    }

    /// People know a node by its address.
    pub fn address_of<'a>(&'a self, id: &'a str) -> &'a str {
        self.nodes.iter().find(|node| node.id == id).map_or(id, |node| &node.address)
    }
}
