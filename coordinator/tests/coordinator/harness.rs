//! The harness runs members with a fake parser and a fake data plane, which fails the test if two nodes ever run one
//! task.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use axum::{Router, routing::get};
use parking_lot::Mutex;
use tailrace_coordinator::*;
use tailrace_proto::{self as proto, admin_client::AdminClient};
use tempfile::TempDir;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;

/// Definitions are lines of `key=value`: `name`, `shards` (a number, or `topology`), `setting`, which restarts
/// tasks, `limit`, which does not, `secret`, and `keeps`, with which the source keeps state on its server.
pub struct FakeParser {
    pub topology: Mutex<Result<Shards, String>>,
    /// Each entry names a task that has been retired, and its first host.
    pub retired: Mutex<BTreeSet<String>>,
    pub retire_calls: AtomicUsize,
    /// No call to retire returns while this is set.
    pub is_source_hanging: AtomicBool,
    pub is_source_failing: AtomicBool,
}

impl FakeParser {
    fn new() -> Self {
        Self {
            topology: Mutex::new(Ok(Shards::new())),
            retired: Mutex::default(),
            retire_calls: AtomicUsize::default(),
            is_source_hanging: AtomicBool::default(),
            is_source_failing: AtomicBool::default(),
        }
    }
}

pub fn shards(count: usize) -> Shards {
    (0..count)
        .map(|n| {
            (
                format!("s{n}"),
                Shard {
                    hosts: vec![format!("db{n}")],
                    zone: None,
                    ..Shard::default()
                },
            )
        })
        .collect()
}

#[async_trait]
impl PipelineParser for FakeParser {
    fn parse(&self, definition: &str) -> Result<ParsedPipeline, String> {
        let value = |key| definition.lines().find_map(|line| line.strip_prefix(key));
        Ok(ParsedPipeline {
            name: value("name=").ok_or("it has no name")?.to_owned(),
            shards: value("shards=").and_then(|count| count.parse().ok()).map(shards),
            fingerprint: value("setting=").unwrap_or_default().to_owned(),
            shown: definition
                .lines()
                .filter(|line| !line.starts_with("secret="))
                .flat_map(|it| [it, "\n"])
                .collect(),
            fences: true,
            keeps_server_state: value("keeps=").is_some(),
            affinity: None,
            warnings: Vec::new(),
        })
    }

    async fn shards(&self, _: &str) -> Result<Shards, String> {
        self.topology.lock().clone()
    }

    async fn retire(&self, definition: &str, (name, shard): (&str, &Shard), _cluster: &str) -> Result<(), String> {
        self.retire_calls.fetch_add(1, SeqCst);
        while self.is_source_hanging.load(SeqCst) {
            sleep(Duration::from_millis(25)).await;
        }
        if self.is_source_failing.load(SeqCst) {
            return Err("the server is down".to_owned());
        }
        let pipeline = self.parse(definition)?.name;
        self.retired
            .lock()
            .insert(format!("{pipeline}/{name} on {}", shard.hosts[0]));
        Ok(())
    }

    async fn verify(
        &self,
        _: &str,
        _: Shards,
        _: Vec<String>,
        request: tailrace_proto::VerifyRequest,
        _: tokio::sync::mpsc::Sender<tailrace_proto::VerifyResponse>,
    ) -> Result<tailrace_proto::VerifyResponse, String> {
        Err(format!(
            "{}: it has no sink",
            request.tables.as_deref().unwrap_or("all tables")
        ))
    }

    fn parse_position(&self, _: &str, text: &str) -> Result<String, String> {
        text.parse::<u64>()
            .map(|number| format!("at {number}"))
            .map_err(|_| "a position is a number".to_owned())
    }
}

pub fn config(folder: &TempDir, zone: &str, join: Vec<String>) -> MemberConfig {
    MemberConfig {
        data_dir: folder.path().to_owned(),
        listen: "127.0.0.1:0".to_owned(),
        advertise: None,
        zone: zone.to_owned(),
        join,
        bootstrap: false,
        security: Security::default(),
        timing: Timing {
            topology_poll: Duration::from_millis(50),
            topology_debounce: Duration::from_millis(300),
            ..Timing::default()
        },
        raises_priority: true,
    }
}

pub async fn start(config: MemberConfig) -> anyhow::Result<Member> {
    let routes = Router::new().route("/metrics", get(async || "the host's route"));
    Member::start(config, Arc::new(FakeParser::new()), routes).await
}

pub async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = attempt().await {
            return value;
        }
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "it never happened that {what}"
        );
        sleep(Duration::from_millis(25)).await;
    }
}

/// Each task maps to its node and epoch.
pub type Owners = BTreeMap<String, (String, u64)>;

pub fn changed(before: &Owners, after: &Owners) -> Vec<String> {
    after
        .iter()
        .filter(|(task, owner)| before.get(*task) != Some(owner))
        .map(|(task, _)| task.clone())
        .collect()
}

pub fn owned_by(owners: &Owners, node: &Node) -> Vec<String> {
    owners
        .iter()
        .filter(|(_, (owner, _))| *owner == node.id)
        .map(|(task, _)| task.clone())
        .collect()
}

pub struct Node {
    pub id: String,
    pub address: String,
    pub config: MemberConfig,
    pub folder: TempDir,
    /// The node poses as this release at its next start.
    pub version: Version,
    running: Option<(Member, AbortOnDropHandle<()>)>,
}

impl Node {
    pub fn member(&self) -> &Member {
        &self.running.as_ref().expect("the node is up").0
    }

    pub fn worker(&self) -> Worker {
        self.member().worker()
    }

    pub fn assignments(&self) -> Arc<Assignments> {
        self.worker().assignments().borrow().clone()
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(endpoint(&self.address, None).unwrap().connect_lazy())
    }

    pub async fn crash(&mut self) {
        self.running.take().unwrap().0.abort().await;
    }

    /// This method stops the node as SIGTERM does.
    pub async fn stop(&mut self) {
        self.member().hand_over().await;
        self.running.take().unwrap().0.shutdown().await;
    }
}

#[derive(Default)]
struct DataPlane {
    running: Mutex<BTreeMap<TaskKey, (Worker, SessionId)>>,
    overlaps: Mutex<Vec<TaskKey>>,
    /// This flag makes each task of shard `s0` fail until it is restarted.
    is_faulty: AtomicBool,
    /// No task finishes stopping while this flag is set.
    holds_releases: AtomicBool,
}

impl DataPlane {
    async fn work(self: Arc<Self>, worker: Worker) {
        let mut changes = worker.assignments();
        loop {
            let assignments = changes.borrow_and_update().clone();
            for (key, assignment) in &assignments.tasks {
                self.run(&worker, assignments.session.clone().unwrap(), key, assignment);
            }
            let _ = tokio::time::timeout(Duration::from_millis(200), changes.changed()).await;
        }
    }

    fn run(&self, worker: &Worker, session: SessionId, key: &TaskKey, assignment: &Assignment) {
        let has_failed = self.is_faulty.load(SeqCst) && key.shard == "s0" && assignment.restarts == 0;
        let report = TaskReport {
            state: if has_failed {
                TaskState::Failed
            } else {
                TaskState::Running
            },
            problem: has_failed.then(|| "the binlog is purged".to_owned()),
            error_kind: has_failed.then(|| "log_gap".to_owned()),
            position: Some(
                assignment
                    .reset
                    .as_ref()
                    .map_or("at 0".to_owned(), |reset| reset.position.clone()),
            ),
            lag_seconds: Some(1.5),
            ..TaskReport::default()
        };
        worker.report(key, assignment.epoch, report);

        let mut running = self.running.lock();
        if assignment.stop {
            if self.holds_releases.load(SeqCst) {
                return;
            }
            running.retain(|other, (_, owner)| other != key || *owner != session);
            worker.released(key, assignment.epoch);
        } else if worker.lease_held()
            && let Some((other, its_session)) = running.insert(key.clone(), (worker.clone(), session.clone()))
            && its_session != session
            && other.lease_held()
            && other.assignments().borrow().session == Some(its_session)
        {
            self.overlaps.lock().push(key.clone());
        }
    }
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub parser: Arc<FakeParser>,
    tune: fn(&mut MemberConfig),
    data_plane: Arc<DataPlane>,
}

impl Drop for Cluster {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || self.data_plane.overlaps.lock().is_empty(),
            "two nodes ran one task"
        );
    }
}

impl Cluster {
    /// This function starts a cluster in which no lease lapses during an election, however busy the machine.
    pub async fn with_long_leases(zones: &str) -> Self {
        Self::tuned(zones, |config| config.timing.lease *= 3).await
    }

    /// This function starts one node for each letter, which is its zone.
    pub async fn of(zones: &str) -> Self {
        Self::tuned(zones, |_| {}).await
    }

    pub fn empty(tune: fn(&mut MemberConfig)) -> Self {
        Self {
            nodes: Vec::new(),
            parser: Arc::new(FakeParser::new()),
            tune,
            data_plane: Arc::default(),
        }
    }

    pub async fn tuned(zones: &str, tune: fn(&mut MemberConfig)) -> Self {
        let mut cluster = Self::empty(tune);
        for zone in zones.chars() {
            cluster.add(&zone.to_string()).await;
        }
        let voters = [0, 1, 1, 3, 3, 5][zones.len()];
        cluster.wait_for_nodes(zones.len(), voters).await;
        let is_newest = async || (cluster.status().await.format == Version::current().format).then_some(());
        eventually("the newest format is in use", is_newest).await;
        cluster
    }

    pub async fn add(&mut self, zone: &str) -> usize {
        self.add_as(zone, Version::current()).await
    }

    pub async fn add_as(&mut self, zone: &str, version: Version) -> usize {
        let folder = TempDir::new().unwrap();
        let mut config = config(&folder, zone, self.up().map(|node| node.address.clone()).collect());
        (self.tune)(&mut config);
        self.nodes.push(Node {
            id: String::new(),
            address: String::new(),
            config,
            folder,
            version,
            running: None,
        });
        self.start(self.nodes.len() - 1).await;
        self.nodes.len() - 1
    }

    /// Later starts use the same address, unless the test changes it.
    pub async fn start(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        // Another test's outgoing connection may hold the port for a moment.
        let start = async || {
            Member::start_as(
                node.version.clone(),
                node.config.clone(),
                self.parser.clone(),
                Router::new(),
            )
            .await
            .ok()
        };
        let member = eventually("the node starts", start).await;
        (node.id, node.address) = (member.id(), member.address().to_string());
        node.config.listen = node.address.clone();
        let work = AbortOnDropHandle::new(tokio::spawn(self.data_plane.clone().work(member.worker())));
        node.running = Some((member, work));
    }

    pub fn make_faulty(&self) {
        self.data_plane.is_faulty.store(true, SeqCst);
    }

    pub fn hold_releases(&self, holds: bool) {
        self.data_plane.holds_releases.store(holds, SeqCst);
    }

    pub fn up(&self) -> impl DoubleEndedIterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.running.is_some())
    }

    /// Calls through the last node that is up, which is seldom the leader.
    pub fn admin(&self) -> AdminClient<Channel> {
        self.up().next_back().unwrap().admin()
    }

    pub async fn apply(&self, definition: &str) -> proto::ApplyResponse {
        let request = proto::ApplyRequest {
            definition: definition.to_owned(),
            dry_run: false,
        };
        eventually("it is applied", async || self.admin().apply(request.clone()).await.ok())
            .await
            .into_inner()
    }

    pub async fn status(&self) -> proto::ClusterStatus {
        let status = async || self.admin().get_status(proto::GetStatusRequest {}).await.ok();
        eventually("the cluster answers", status).await.into_inner()
    }

    pub async fn listed(&self) -> Vec<proto::Node> {
        let nodes = async || self.admin().list_nodes(proto::ListNodesRequest {}).await.ok();
        eventually("the cluster answers", nodes).await.into_inner().nodes
    }

    pub async fn tasks(&self) -> Vec<proto::Task> {
        let tasks = async || self.admin().list_tasks(proto::ListTasksRequest::default()).await.ok();
        eventually("the cluster answers", tasks).await.into_inner().tasks
    }

    pub async fn leader(&self) -> usize {
        let leader = self.status().await.leader;
        self.nodes.iter().position(|node| node.id == leader).unwrap()
    }

    /// This method waits until so many nodes are up, and so many nodes vote, all of them up.
    pub async fn wait_for_nodes(&self, up: usize, voters: usize) {
        eventually(&format!("{up} nodes are up and {voters} vote"), async || {
            let (nodes, rest): (Vec<_>, Vec<_>) = self.listed().await.into_iter().partition(|node| node.state == "up");
            let voting = nodes.iter().filter(|node| node.voter).count();
            (nodes.len() == up && voting == voters && !rest.iter().any(|node| node.voter)).then_some(())
        })
        .await;
    }

    /// This method waits until so many tasks run, evenly on so many nodes.
    pub async fn wait_until_balanced(&self, tasks: usize, nodes: usize) -> Owners {
        eventually(&format!("{tasks} tasks run evenly on {nodes} nodes"), async || {
            let listed = self.tasks().await;
            let running = listed.iter().filter(|task| task.state == "running");
            let owner = |it: &proto::Task| {
                (
                    format!("{}/{}", it.pipeline, it.shard),
                    (it.node.clone().unwrap(), it.epoch),
                )
            };
            let owners: Owners = running.map(owner).collect();
            let counts: Vec<_> = self
                .up()
                .map(|node| owned_by(&owners, node).len())
                .filter(|count| *count > 0)
                .collect();
            let is_even = counts.len() == nodes && counts.iter().max()? - counts.iter().min()? <= 1;
            (is_even && listed.len() == tasks && counts.iter().sum::<usize>() == tasks).then_some(owners)
        })
        .await
    }
}
