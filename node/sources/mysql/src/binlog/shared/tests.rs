//! These tests put tasks at exact places of a made-up log, which a real server cannot be made to do.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use serde_json::{Value, json};
use tailrace_connector::{MemoryPool, MemoryQuota};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::{Semaphore, watch};

use super::pump::{LONGEST_STALL, MOST_LAG};
use super::*;
use crate::binlog::connection::Connection;
use crate::binlog::event::{FORMAT_DESCRIPTION, HEADER, HEARTBEAT, PAYLOAD, ROTATE};
use crate::binlog::events::Events;
use crate::binlog::stream::Stream;
use crate::server::Login;
use crate::server::packets::Packets;

const ROWS: u8 = 30;
const BEGAN: u32 = 1_000_000;
const NOTHING: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562:1";
const MORE: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562:1:7";

/// The log's events are kept as packets. Each event of rows bears its number in place of its time.
#[derive(Default)]
struct Log {
    packets: Vec<Vec<u8>>,
    file: String,
    offset: u32,
    rows: u32,
}

fn event(seconds: u32, code: u8, end: u32, data: &[u8]) -> Vec<u8> {
    let size = (HEADER + data.len()) as u32;
    let fields = [&seconds.to_le_bytes()[..], &[code], &[0; 4], &size.to_le_bytes()];
    [&fields.concat()[..], &end.to_le_bytes(), &[0; 2], data].concat()
}

impl Log {
    fn new(began: u32) -> Self {
        let mut log = Self::default();
        log.rotate("log.000001", began);
        log
    }

    fn send(&mut self, event: &[u8]) {
        let [low, middle, high, _] = (event.len() as u32 + 1).to_le_bytes();
        self.packets.push([&[low, middle, high, 0, 0], event].concat());
    }

    fn append(&mut self, seconds: u32, code: u8, data: &[u8]) {
        self.offset += (HEADER + data.len()) as u32;
        self.send(&event(seconds, code, self.offset, data));
    }

    fn rotate(&mut self, file: &str, began: u32) {
        self.send(&event(0, ROTATE, 0, &[&4u64.to_le_bytes(), file.as_bytes()].concat()));
        (self.file, self.offset) = (file.into(), 4);
        // The description has a version, a server's name, a time, the header's size, and no checksums.
        let server = format!("{:\0<50}", "8.4.0");
        let description = [&[4, 0], server.as_bytes(), &[0; 4], &[HEADER as u8], &[0; 41], &[0; 5]];
        self.append(began, FORMAT_DESCRIPTION, &description.concat());
    }

    fn rows(&mut self, count: u32, bytes: usize) {
        for _ in 0..count {
            self.rows += 1;
            self.append(self.rows, ROWS, &vec![0; bytes]);
        }
    }

    fn compressed_rows(&mut self, count: u32) {
        let numbers = self.rows + 1..=self.rows + count;
        let events = Vec::from_iter(numbers.flat_map(|number| event(number, ROWS, 0, &[0; 8])));
        let compressed = zstd::encode_all(&events[..], 3).unwrap();
        self.rows += count;
        self.append(
            0,
            PAYLOAD,
            &[&[2, 1, 0, 1, 1, compressed.len() as u8, 0], &compressed[..]].concat(),
        );
    }

    fn heartbeat(&mut self) {
        self.send(&event(0, HEARTBEAT, self.offset, self.file.clone().as_bytes()));
    }
}

/// A node's tasks have one memory budget and one server, whose identity no other test has.
struct Node {
    identity: String,
    memory: Arc<MemoryPool>,
    /// A task that is sent away waits here for ever, so no connection is made.
    connecting: Arc<Semaphore>,
}

struct Task {
    events: Events,
    context: Arc<TaskContext>,
    executed_set: ExecutedSet,
    server: DuplexStream,
    packets_sent: usize,
    /// These are the numbers of the events of rows that it has read.
    rows: Vec<u32>,
}

impl Node {
    fn new(memory: usize) -> Self {
        static NODES: AtomicU32 = AtomicU32::new(0);
        Self {
            identity: NODES.fetch_add(1, Relaxed).to_string(),
            memory: MemoryPool::new(memory),
            connecting: Arc::new(Semaphore::new(0)),
        }
    }

    fn task(&self) -> Task {
        self.task_with(json!({}), NOTHING, None)
    }

    fn task_with(&self, changes: Value, executed_set: &str, earliest: Option<BinlogPosition>) -> Task {
        let mut settings = json!({"type": "mysql", "user": "cdc", "password": "secret", "read_timeout": "1h"});
        (settings.as_object_mut().unwrap()).extend(changes.as_object().unwrap().clone());
        let host = Host {
            login: Login::new(Arc::new(serde_json::from_value(settings).unwrap())),
            address: "never dialed".into(),
        };
        let context = self.context(self.memory.share());
        let (ours, server) = tokio::io::duplex(usize::MAX);
        let stream = Stream::new(Packets::new(Box::new(ours)), std::env::temp_dir());
        let executed_set = ExecutedSet::parse(executed_set).unwrap();
        let connection = Connection::new(stream, host.clone(), Some(executed_set.clone()));
        let mut events = Events::new(connection, host.clone());
        events.allow_sharing(Some(Sharing::new(&host, &self.identity, &context, earliest).unwrap()));
        Task {
            events,
            context,
            executed_set,
            server,
            packets_sent: 0,
            rows: Vec::new(),
        }
    }

    fn context(&self, memory: Arc<MemoryQuota>) -> Arc<TaskContext> {
        Arc::new(TaskContext {
            task_settings: watch::channel(Default::default()).1,
            requirements: Arc::default(),
            cluster: String::new(),
            is_owner: true,
            is_transient: false,
            follows_cascades: false,
            schema_provider: None,
            progress: Arc::default(),
            memory,
            throttles: Default::default(),
            connecting: self.connecting.clone(),
            spill_dir: std::env::temp_dir(),
        })
    }
}

impl Task {
    /// The server sends its log up to this packet, unless the connection is closed.
    async fn serve(&mut self, log: &Log, packets: usize) -> bool {
        let unsent = log.packets[self.packets_sent..packets].concat();
        self.packets_sent = packets;
        self.server.write_all(&unsent).await.is_ok()
    }

    async fn serve_all(&mut self, log: &Log) -> bool {
        self.serve(log, log.packets.len()).await
    }

    /// This method reads at most so many events, and stops early if none comes.
    async fn read(&mut self, events: usize) {
        for _ in 0..events {
            let Ok(event) = tokio::time::timeout(Duration::from_millis(10), self.events.wait()).await else {
                return;
            };
            let event = event.unwrap();
            self.rows.extend((event.code() == ROWS).then(|| event.seconds()));
            self.events.share(&self.executed_set);
        }
    }

    async fn follow(&mut self, log: &Log) {
        self.serve_all(log).await;
        self.read(usize::MAX).await;
    }

    async fn look(&mut self) {
        tokio::time::sleep(FIRST_ABSENCE).await;
        self.events.share(&self.executed_set);
    }

    fn shared_with(&self) -> usize {
        self.context.progress.read().log_shared_with
    }

    #[track_caller]
    fn assert_has_read(&self, log: &Log) {
        assert_eq!(self.rows, Vec::from_iter(1..=log.rows));
    }
}

/// The tasks come to the end of the log and look for each other. The first offers its connection.
async fn meet<const N: usize>(log: &Log, mut tasks: [Task; N]) -> [Task; N] {
    for task in &mut tasks {
        task.follow(log).await;
    }
    for task in &mut tasks {
        task.look().await;
    }
    tasks
}

#[tokio::test(start_paused = true)]
async fn a_task_that_joins_from_any_place_a_log_at_any_other_reads_each_event_once() {
    let mut log = Log::new(BEGAN);
    log.rows(2, 8);
    log.heartbeat();
    log.compressed_rows(3);
    log.heartbeat();
    log.compressed_rows(2);
    log.rows(1, 8);
    let packets = log.packets.len();
    log.rotate("log.000002", BEGAN + 1);
    log.rows(2, 8);
    for (ours, theirs) in (2..=packets + 5).flat_map(|ours| (2..=packets).map(move |theirs| (ours, theirs))) {
        let node = Node::new(64 << 20);
        let (mut first, mut second) = (node.task(), node.task());
        first.serve(&log, theirs).await;
        first.read(usize::MAX).await;
        second.serve_all(&log).await;
        second.read(ours).await;
        first.look().await;
        second.look().await;
        first.follow(&log).await;
        second.read(usize::MAX).await;
        for task in [&first, &second] {
            task.assert_has_read(&log);
            assert_eq!(task.shared_with(), 1, "{ours} events and {theirs} packets");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tasks_share_only_with_the_same_account_password_and_tls_settings() {
    let cases = [
        (json!({"tables": ["other.*"], "start": "latest"}), 1),
        (json!({"user": "another"}), 0),
        (json!({"password": "another"}), 0),
        (json!({"tls": {"mode": "required"}}), 0),
        (json!({"tls": {"cert_file": "a.pem", "key_file": "a.key"}}), 0),
    ];
    for (changes, expected) in cases {
        let node = Node::new(64 << 20);
        let tasks = [node.task(), node.task_with(changes.clone(), NOTHING, None)];
        let [_first, second] = meet(&Log::new(BEGAN), tasks).await;
        assert_eq!(second.shared_with(), expected, "{changes}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_does_not_join_a_connection_that_leaves_out_a_transaction_which_it_lacks() {
    let (node, log) = (Node::new(64 << 20), Log::new(BEGAN));
    let [_first, mut second] = meet(&log, [node.task_with(json!({}), MORE, None), node.task()]).await;
    assert_eq!(second.shared_with(), 0);
    second.executed_set = ExecutedSet::parse(MORE).unwrap();
    second.look().await;
    assert_eq!(second.shared_with(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_task_shares_neither_across_a_reset_nor_before_its_earliest_place() {
    let (node, mut log) = (Node::new(64 << 20), Log::new(BEGAN));
    let earliest = BinlogPosition {
        file: log.file.as_str().into(),
        offset: u64::from(log.offset) + 1,
    };
    let [mut first, mut early] = meet(&log, [node.task(), node.task_with(json!({}), NOTHING, Some(earliest))]).await;
    let [_after_reset] = meet(&Log::new(BEGAN + 1), [node.task()]).await;
    assert_eq!(first.shared_with(), 0);

    log.rows(1, 8);
    first.follow(&log).await;
    early.follow(&log).await;
    early.look().await;
    assert_eq!(first.shared_with(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_takes_nothing_is_sent_away_by_the_size_of_its_queue_or_the_budget_and_the_others_go_on() {
    const EVENT: usize = 8000;
    for (budget, most_queued) in [(256 << 20, MOST_LAG), (4 << 20, 1 << 20)] {
        let (node, mut log) = (Node::new(budget), Log::new(BEGAN));
        let [mut fast, slow] = meet(&log, [node.task(), node.task()]).await;
        let events = (most_queued / EVENT) as u32;
        log.rows(events * 3 / 4, EVENT);
        fast.follow(&log).await;
        assert_eq!((fast.shared_with(), slow.shared_with()), (1, 1));
        log.rows(events / 2, EVENT);
        fast.follow(&log).await;
        assert_eq!((fast.shared_with(), slow.shared_with()), (0, 0));
        fast.assert_has_read(&log);

        // A quota may borrow a quarter of the budget only while half of it is free.
        let [first, second] = [(); 2].map(|()| node.memory.share());
        let _held = (first.reserve(budget / 4).await, second.reserve(1).await);
        assert!(second.admits(budget / 4 - 1), "the queue's memory has been returned");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_task_is_sent_away_from_a_quiet_log_too_but_not_while_all_are_stalled() {
    let (node, mut log) = (Node::new(64 << 20), Log::new(BEGAN));
    let [mut first, second] = meet(&log, [node.task(), node.task()]).await;
    for is_reading in [false, true] {
        assert_eq!(second.shared_with(), 1);
        for _ in 0..4 {
            log.heartbeat();
            first.serve_all(&log).await;
            first.read(if is_reading { usize::MAX } else { 0 }).await;
            tokio::time::sleep(LONGEST_STALL).await;
        }
    }
    assert_eq!(second.shared_with(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_log_outlives_the_task_that_offered_it_and_closes_with_its_last() {
    let (node, mut log) = (Node::new(64 << 20), Log::new(BEGAN));
    let [first, mut second, third] = meet(&log, [node.task(), node.task(), node.task()]).await;
    assert_eq!(second.shared_with(), 2);
    log.rows(1, 8);
    assert!(!second.serve_all(&log).await, "its own connection is closed");
    let Task { events, mut server, .. } = first;
    drop((events, third));

    // The last task is given the connection, and the pump ends.
    second.look().await;
    for _ in 0..3 {
        server.write_all(log.packets.last().unwrap()).await.unwrap();
        second.read(usize::MAX).await;
        second.assert_has_read(&log);
        log.rows(1, 8);
    }
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
    drop(second);
    assert!(server.write_all(&[0]).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn each_task_gets_the_events_before_a_failure_and_then_the_failure() {
    let (node, mut log) = (Node::new(64 << 20), Log::new(BEGAN));
    let mut tasks = meet(&log, [node.task(), node.task()]).await;
    log.rows(3, 8);
    tasks[0].serve_all(&log).await;
    tasks[0].server.shutdown().await.unwrap();
    for task in &mut tasks {
        task.read(3).await;
        task.assert_has_read(&log);
        let error = task.events.wait().await.err().unwrap();
        assert!(
            !error.is_fatal() && error.cause.contains("cannot read its binlog"),
            "{error}"
        );
    }
}
