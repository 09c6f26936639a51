//! This module joins a source's fixture, a sink's fixture and a cluster for one case.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tailrace_change::{State, TableName, TableStatus};
use tailrace_connector::{FormatEntry, Registry, SinkEntry, SourceEntry, TaskStats};
use tailrace_coordinator::{PipelineParser, Shard, TaskState};
use tailrace_format_debezium::DebeziumConfig;
use tailrace_format_dms::DmsConfig;
use tailrace_proto::TableVerdict;
use tailrace_runtime::{Pipeline, RegistryParser, TaskStatus, Verification};
use tailrace_settings::Document;
use tempfile::TempDir;
use tokio::sync::mpsc;

use crate::cluster::Cluster;
use crate::node::{Node, new_runtime};
use crate::{Edit, Record, SinkFixture, SourceFixture, TABLE, Workload, audit};

/// Only a fault runs this out, and never a busy machine.
pub(crate) const DEADLINE: Duration = Duration::from_secs(90);
const FORMATS: &[FormatEntry] = &[FormatEntry::of::<DebeziumConfig>(), FormatEntry::of::<DmsConfig>()];

/// Its methods panic when the case fails. A connector's own tests may use it for cases of their own.
pub struct Harness<Source, Sink> {
    /// It comes first, so that the node is gone before the fixtures' servers are.
    node: Option<Node>,
    pub source: Source,
    pub sink: Sink,
    pub workload: Workload,
    /// The pipeline file ends with these sections.
    pub more_settings: String,
    /// Each node that starts has a memory budget of this many bytes.
    pub memory: usize,
    pub(crate) name: String,
    pub(crate) registry: &'static Registry,
    cluster: Arc<Cluster>,
    seed: u64,
}

/// A harness is set up with these methods.
impl<Source: SourceFixture, Sink: SinkFixture> Harness<Source, Sink> {
    /// This function creates the fixtures and fills the table. No task runs yet.
    pub fn create() -> Self {
        Self::with_source(Source::create)
    }

    pub fn with_source(create_source: impl FnOnce(&str) -> Source) -> Self {
        static CASES: AtomicU32 = AtomicU32::new(0);
        let name = format!("case_{}_{}", std::process::id(), CASES.fetch_add(1, Relaxed));
        let seed = match std::env::var("TAILRACE_SEED") {
            Ok(seed) => seed.parse().expect("TAILRACE_SEED is a number"),
            Err(_) => rand::random::<u32>().into(),
        };
        eprintln!("TAILRACE_SEED={seed}");
        let registry = Registry {
            sources: vec![SourceEntry::of::<Source::Config>()].leak(),
            sinks: vec![SinkEntry::of::<Sink::Config>()].leak(),
            formats: FORMATS,
        };
        let mut harness = Self {
            node: None,
            source: create_source(&name),
            sink: Sink::create(&name),
            workload: Workload::new(seed),
            more_settings: String::new(),
            memory: 64 << 20,
            registry: Box::leak(Box::new(registry)),
            cluster: Cluster::new(&name),
            name,
            seed,
        };
        harness.write(Workload::first_rows);
        harness
    }

    pub fn table(&self) -> TableName {
        TableName::new(&self.name, TABLE)
    }

    pub(crate) fn file(&self, source_section: &str, sink_section: &str) -> String {
        format!(
            "name = \"{}\"\n{source_section}\n{sink_section}\n{}\n",
            self.name, self.more_settings
        )
    }

    pub(crate) fn parse(&self, file: &str) -> Pipeline {
        let parsed = Pipeline::parse(self.registry, &Document(file));
        parsed.unwrap_or_else(|cause| panic!("the pipeline file is refused: {cause}\n{file}"))
    }

    pub fn pipeline(&self) -> Pipeline {
        self.parse(&self.file(&self.source.section(), &self.sink.section()))
    }

    pub(crate) fn shard(&self) -> (String, Shard) {
        let mut shards = new_runtime()
            .block_on(self.pipeline().read_shards())
            .expect("the shards are read");
        assert_eq!(shards.len(), 1, "the source's fixture must have one shard");
        shards.pop_first().expect("there is a shard")
    }
}

/// A case acts with these methods.
impl<Source: SourceFixture, Sink: SinkFixture> Harness<Source, Sink> {
    pub fn write(&mut self, make_edits: impl FnOnce(&mut Workload) -> Vec<Edit>) {
        let edits = make_edits(&mut self.workload);
        self.source.write(&edits);
    }

    pub fn write_random(&mut self, count: usize) {
        self.write(|workload| workload.random_edits(count));
    }

    /// This method writes a few edits each time that the task has read more, until its counts are as `is_done` wants.
    pub fn write_until(&mut self, what: &str, is_done: impl Fn(&TaskStats) -> bool) {
        let mut rows_read = None;
        self.wait_until(what, |harness| {
            let stats = harness.stats();
            if is_done(&stats) {
                return Ok(());
            }
            if rows_read.replace(stats.rows_in) != Some(stats.rows_in) {
                harness.write_random(3);
            }
            Err("not yet".into())
        });
    }

    /// This method gives the task to a new node.
    pub fn start(&mut self) {
        assert!(self.node.is_none(), "a node runs already");
        let (name, shard) = self.shard();
        self.node = Some(Node::start(
            self.pipeline(),
            self.cluster.assign(&name),
            shard,
            self.memory,
        ));
    }

    /// This method starts the first task, and waits until the sink has the table.
    pub fn start_streaming(&mut self) {
        self.start();
        self.expect_equal();
    }

    pub fn stop(&mut self) {
        self.take_node().stop();
    }

    pub fn kill(&mut self) {
        drop(self.take_node());
    }

    /// The node goes on running, and will not hear that a later one has its task.
    pub(crate) fn take_node(&mut self) -> Node {
        self.node.take().expect("a node runs")
    }

    /// The next start is in a new cluster, which knows nothing of the last.
    pub fn replace_cluster(&mut self) {
        self.cluster = Cluster::new(&format!("{}-again", self.name));
    }

    /// This method does what the leader does once a deleted pipeline's task has stopped.
    pub fn retire(&self) {
        let (name, shard) = self.shard();
        let file = self.file(&self.source.section(), &self.sink.section());
        let parser = RegistryParser::new(self.registry, std::env::temp_dir());
        new_runtime()
            .block_on(parser.retire(&file, (&name, &shard), "cluster"))
            .expect("the shard is retired");
    }

    /// This method does what `tailrace verify` does. No task may be running.
    pub fn verify(&self) -> Vec<TableVerdict> {
        assert!(self.node.is_none(), "a node runs");
        let (name, shard) = self.shard();
        let pipeline = self.pipeline();
        let spill_dir = TempDir::new().expect("a temporary folder is made");
        let services = self.cluster.assign(&name).services();
        new_runtime().block_on(async {
            let reader = pipeline
                .reader(&services, spill_dir.path().to_owned())
                .expect("the reader is made");
            let verification = Verification {
                pipeline,
                reader: reader.expect("the sink can be read back"),
                shards: [(name.clone(), shard)].into(),
                all_shards: vec![name],
                tables: None,
                spill_dir: spill_dir.path().to_owned(),
                progress: mpsc::channel(1).0,
            };
            let verified = tokio::time::timeout(DEADLINE, verification.run()).await;
            verified.expect("verify ends").expect("verify succeeds").tables
        })
    }
}

/// A case observes and judges with these methods.
impl<Source: SourceFixture, Sink: SinkFixture> Harness<Source, Sink> {
    pub fn status(&mut self) -> TaskStatus {
        self.node.as_mut().expect("a node runs").status()
    }

    pub fn stats(&mut self) -> TaskStats {
        self.status().stats
    }

    /// This method returns the most bytes of its quota that the present task has been seen to hold.
    pub fn peak_memory(&self) -> usize {
        self.node.as_ref().expect("a node runs").peak_memory
    }

    /// This method returns the table's state, unless it is simply streaming.
    pub fn table_status(&mut self) -> Option<TableStatus> {
        let stats = self.stats();
        let parked = stats.parked.iter().map(|parked| parked.status());
        parked
            .chain(stats.tables.iter().cloned())
            .chain(stats.diverged_in_sink.iter().cloned())
            .next()
    }

    #[track_caller]
    pub fn fail(&self, why: impl std::fmt::Display) -> ! {
        panic!("{why} (TAILRACE_SEED={})", self.seed)
    }

    /// Repeats `attempt` until it succeeds. Its last error explains a timeout, and a task that fails ends the wait.
    #[track_caller]
    pub fn wait_until<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Result<T, String>) -> T {
        let start = Instant::now();
        loop {
            let report = self.status().report;
            let why = match attempt(self) {
                Ok(value) => return value,
                Err(why) => why,
            };
            let problem = report.problem.as_deref().unwrap_or("no problem");
            if report.state == TaskState::Failed {
                let kind = report.error_kind.as_deref().unwrap_or_default();
                self.fail(format!("the task has failed with {kind} before {what}: {problem}"));
            }
            if start.elapsed() > DEADLINE {
                self.fail(format!(
                    "gave up waiting until {what}: {why}. The task is {:?}: {problem}",
                    report.state
                ));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    #[track_caller]
    pub fn wait_for(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        self.wait_until(what, |harness| {
            if condition(harness) {
                Ok(())
            } else {
                Err("not yet".into())
            }
        });
    }

    /// This method reads the sink whenever the task is idle, until `judge` accepts its records.
    #[track_caller]
    pub fn wait_for_sink(&mut self, what: &str, mut judge: impl FnMut(&Self, &[Record]) -> Result<(), String>) {
        const BETWEEN_READS: Duration = Duration::from_millis(50);
        let mut last_verdict = String::new();
        let mut next_read = Instant::now();
        self.wait_until(what, |harness| {
            let stats = harness.stats();
            if !stats.caught_up || stats.pending_rows > 0 {
                return Err(format!(
                    "the task has not caught up, with {} rows pending",
                    stats.pending_rows
                ));
            }
            if let Some(status) = harness.table_status() {
                return Err(format!("the table is {}: {}", status.state.name(), status.cause));
            }
            if Instant::now() >= next_read {
                let Err(why) = harness.sink.read().and_then(|records| judge(harness, &records)) else {
                    return Ok(());
                };
                last_verdict = why;
                next_read = Instant::now() + BETWEEN_READS;
            }
            Err(last_verdict.clone())
        });
    }

    /// This method waits until the sink has the table as it is now, and the table is simply streaming.
    #[track_caller]
    pub fn expect_equal(&mut self) {
        self.wait_for_sink("the sink equals its source", |harness, records| {
            harness.judge_table(records)
        });
    }

    /// This method waits as [`Self::expect_equal`] does, and until each write after this version has arrived. A row
    /// that is garbled, out of order or repeated against the sink's promise fails the case at once.
    #[track_caller]
    pub fn expect_delivery_after(&mut self, version: i64) {
        self.wait_for_sink("the sink has every change", |harness, records| {
            let versions = &harness.workload.versions;
            let allows_repeats = !Sink::PROMISES.exactly_once;
            if let Err(fault) = audit::is_ungarbled(records, versions).and(audit::is_in_order(records, allows_repeats))
            {
                harness.fail(fault);
            }
            harness.judge_table(records)?;
            audit::has_writes(records, versions.values().filter(|row| row.version > version))
        });
    }

    /// Rows have gone from the source without a delete, so the sink must lose them too or say that it has not.
    #[track_caller]
    pub fn expect_equal_or_diverged(&mut self) {
        if Sink::PROMISES.removes_lost_rows {
            return self.expect_equal();
        }
        let what = "the table is diverged, since the sink does not promise to remove lost rows";
        self.wait_until(what, |harness| {
            let status = harness.table_status();
            if status.as_ref().is_some_and(|status| status.state == State::Diverged) {
                return Ok(());
            }
            let is_equal = || {
                harness
                    .sink
                    .read()
                    .and_then(|records| harness.judge_table(&records))
                    .is_ok()
            };
            if status.is_none() && is_equal() {
                harness.fail("the table has ended equal, so promise `removes_lost_rows: true`");
            }
            Err("not yet".into())
        });
    }

    fn judge_table(&self, records: &[Record]) -> Result<(), String> {
        audit::equals(records, &self.workload.rows)?;
        audit::has_unique_keys(records)
    }
}
