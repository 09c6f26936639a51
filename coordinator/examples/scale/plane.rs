//! This data plane moves no rows, but asks of the coordinator what the Kafka sink does: before a pipeline's new tasks
//! run it fences former writers and confirms their ownership, and each task reports fresh figures every second.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use async_trait::async_trait;
use tailrace_coordinator::*;
use tailrace_proto::VerifyResponse;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{interval, sleep},
};

#[derive(Default)]
pub struct Counts {
    pub running: AtomicUsize,
    /// The count never falls, so it shows a task that has paused.
    pub started: AtomicUsize,
}

#[derive(Default)]
struct Pipeline {
    /// Each task maps to its epoch.
    running: BTreeMap<TaskKey, u64>,
    is_asking: bool,
    /// The pipeline has last fenced these sessions.
    fenced: Vec<SessionId>,
}

pub async fn run(worker: Worker, counts: Arc<Counts>) {
    let (mut changes, mut seconds) = (worker.assignments(), interval(Duration::from_secs(1)));
    let (mut pipelines, mut admissions) = (BTreeMap::<String, Pipeline>::new(), JoinSet::new());
    let (mut assignments, mut rows) = (Arc::<Assignments>::default(), 0);
    loop {
        let report = TaskReport {
            state: TaskState::Running,
            rows,
            lag_seconds: Some(0.1),
            ..TaskReport::default()
        };
        let mut due = Vec::new();
        tokio::select! {
            Ok(()) = changes.changed() => {
                let latest = changes.borrow_and_update().clone();
                let before = std::mem::replace(&mut assignments, latest);
                due = changed_pipelines(&before, &assignments);
            }
            Some(Ok(admitted)) = admissions.join_next() => {
                let (name, tasks): (String, Vec<(TaskKey, u64)>) = admitted;
                counts.started.fetch_add(tasks.len(), Relaxed);
                tasks.iter().for_each(|(key, epoch)| worker.report(key, *epoch, report.clone()));
                let pipeline = pipelines.entry(name.clone()).or_default();
                pipeline.running.extend(tasks);
                pipeline.is_asking = false;
                due.push(name);
            }
            _ = seconds.tick() => {
                rows += 1;
                for (key, epoch) in pipelines.values().flat_map(|pipeline| &pipeline.running) {
                    worker.report(key, *epoch, report.clone());
                }
            }
        }
        for name in due {
            let pipeline = pipelines.entry(name.clone()).or_default();
            let waiting = pipeline.follow(&worker, &assignments, &name);
            let prompt = assignments
                .pipelines
                .get(&name)
                .map_or(Vec::new(), |it| it.unfenced.clone());
            let must_fence = !prompt.is_empty() && prompt != pipeline.fenced;
            if let Some(session) = assignments
                .session
                .clone()
                .filter(|_| must_fence || !waiting.is_empty())
                && !std::mem::replace(&mut pipeline.is_asking, true)
            {
                pipeline.fenced = prompt;
                let worker = worker.clone();
                admissions.spawn(async move {
                    loop {
                        if let Ok(admitted) = admit(&worker, &session, &name, waiting.clone()).await {
                            return (name, admitted);
                        }
                        sleep(Duration::from_millis(100)).await;
                    }
                });
            }
        }
        counts
            .running
            .store(pipelines.values().map(|pipeline| pipeline.running.len()).sum(), Relaxed);
    }
}

impl Pipeline {
    /// This method stops what is no longer to run, and returns what is yet to.
    fn follow(&mut self, worker: &Worker, assignments: &Assignments, name: &str) -> Vec<(TaskKey, u64)> {
        self.running.retain(|key, epoch| {
            assignments
                .tasks
                .get(key)
                .is_some_and(|it| it.epoch == *epoch && !it.stop)
        });
        let mut waiting = Vec::new();
        for (key, assignment) in tasks_of(assignments, name) {
            if assignment.stop {
                worker.released(key, assignment.epoch);
            } else if !self.running.contains_key(key) {
                waiting.push((key.clone(), assignment.epoch));
            }
        }
        waiting
    }
}

fn tasks_of<'a>(all: &'a Assignments, name: &'a str) -> impl Iterator<Item = (&'a TaskKey, &'a Arc<Assignment>)> {
    all.tasks
        .range(TaskKey::new(name, "")..)
        .take_while(move |(key, _)| key.pipeline == name)
}

fn changed_pipelines(before: &Assignments, after: &Assignments) -> Vec<String> {
    let gone = before
        .pipelines
        .keys()
        .filter(|name| !after.pipelines.contains_key(*name));
    let changed = after.pipelines.keys().filter(|name| {
        let tasks = |all| tasks_of(all, name).map(|(_, assignment)| Arc::as_ptr(assignment));
        before.pipelines.get(*name) != after.pipelines.get(*name) || !tasks(before).eq(tasks(after))
    });
    gone.chain(changed).cloned().collect()
}

async fn admit(
    worker: &Worker,
    session: &SessionId,
    pipeline: &str,
    tasks: Vec<(TaskKey, u64)>,
) -> Result<Vec<(TaskKey, u64)>> {
    let unfenced = worker.unfenced(pipeline).await?;
    if !unfenced.is_empty() {
        worker.fenced(pipeline, &unfenced).await?;
    }
    let owned = if tasks.is_empty() {
        Vec::new()
    } else {
        worker.confirm(session, &tasks).await?
    };
    Ok(tasks
        .into_iter()
        .zip(owned)
        .filter_map(|(task, is_owned)| is_owned.then_some(task))
        .collect())
}

/// A definition is a name and a number of shards.
pub struct FakeParser;

#[async_trait]
impl PipelineParser for FakeParser {
    fn parse(&self, definition: &str) -> Result<ParsedPipeline, String> {
        let (name, count) = definition.split_once(' ').ok_or("it has no shards")?;
        let shard = |n| {
            let hosts = ["a", "b"]
                .map(|host| format!("shard-{n:04}-{host}.db.example:3306"))
                .into();
            (format!("shard-{n:04}"), Shard::on(hosts, None))
        };
        Ok(ParsedPipeline {
            name: name.to_owned(),
            shards: count.parse().ok().map(|count: usize| (0..count).map(shard).collect()),
            fingerprint: String::new(),
            shown: definition.to_owned(),
            fences: true,
            keeps_server_state: false,
            affinity: None,
            warnings: Vec::new(),
        })
    }

    async fn shards(&self, _: &str) -> Result<Shards, String> {
        Err("it has no topology".to_owned())
    }

    fn parse_position(&self, _: &str, _: &str) -> Result<String, String> {
        Err("it has no positions".to_owned())
    }

    async fn verify(
        &self,
        _: &str,
        _: Shards,
        _: Vec<String>,
        _: tailrace_proto::VerifyRequest,
        _: mpsc::Sender<VerifyResponse>,
    ) -> Result<VerifyResponse, String> {
        Err("it has no sink".to_owned())
    }
}
