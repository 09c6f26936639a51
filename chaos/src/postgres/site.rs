//! The site has three nodes, a primary with a standby, a writer, and pipelines to Kafka and to a mirror.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use testbed::cluster::{Node, owned_by};
use testbed::lake::Lake;
use testbed::postgres::{Session, version};
use testbed::{Cluster, Kafka, Pipeline, Postgres, wait};

pub const DATABASE: &str = "bank";
const ROWS: usize = 200;
const STANDBY_SLOT: &str = "standby";
/// One row in ten has a body that is stored out of line, which its updates leave out.
const TABLE: &str = "CREATE TABLE accounts (id int PRIMARY KEY, version int, body text);
    INSERT INTO accounts SELECT id, 0, (SELECT string_agg(md5(id::text || n), '')
        FROM generate_series(1, CASE id % 10 WHEN 0 THEN 100 ELSE 1 END) n) FROM generate_series(1, 200) id;
    CREATE PUBLICATION tailrace FOR ALL TABLES";

type Fault = fn(&mut Site);

pub const FAULTS: [(&str, Fault); 5] = [
    ("kill -9 of a task's node", Site::kill_owner),
    ("a task's node is frozen past its lease", Site::freeze_owner),
    ("the server ends each connection", Site::end_connections),
    ("the primary crashes and recovers", Site::restart_primary),
    ("the primary crashes, and the standby is promoted", Site::promote),
];

pub struct Site {
    pub cluster: Cluster,
    pub primary: Postgres,
    standby: Postgres,
    pub lake: Lake,
    pub pipeline: Pipeline,
    /// The writer writes while this holds a session.
    pub writer: Arc<Mutex<Option<Session>>>,
}

impl Site {
    pub fn start() -> Self {
        assert!(version() >= 17, "only PostgreSQL 17 and later synchronise slots");
        let primary = Postgres::start(&[]);
        primary.create_database(DATABASE).run(TABLE);
        let mut site = Self {
            cluster: Cluster::start(3),
            standby: add_standby(&primary),
            lake: Lake::folder(),
            pipeline: primary.pipeline("topics", DATABASE).to(Kafka::shared()),
            writer: Arc::default(),
            primary,
        };
        site.apply();
        site.cluster.settled(2);
        wait::until("the rows are copied", || {
            Kafka::shared().read(&site.pipeline.topic("accounts")).len() == ROWS
        });
        site.connect_writer();
        let writer = Arc::downgrade(&site.writer);
        thread::spawn(move || {
            for (step, writer) in (0..).zip(std::iter::from_fn(|| writer.upgrade())) {
                // The table says in the end which of the writes counted, so one that fails does no harm.
                let sql = format!(
                    "UPDATE accounts SET version = version + 1 WHERE id % 37 = {}",
                    step % 37
                );
                writer.lock().as_mut().map(|session| session.try_rows(&sql));
                thread::sleep(Duration::from_millis(20));
            }
        });
        site
    }

    fn apply(&mut self) {
        let mirror = self.lake.take(self.primary.pipeline("mirror", DATABASE), "upsert");
        for pipeline in [self.pipeline.clone(), mirror] {
            self.cluster
                .apply(&pipeline.shard("s1", &[self.standby.address(), self.primary.address()]));
        }
    }

    fn connect_writer(&self) {
        *self.writer.lock() = Some(self.primary.session(DATABASE));
    }

    /// This method does something to the node of the task that writes to Kafka, until another node runs that task.
    fn displace_owner(&mut self, begin: fn(&mut Node), end: fn(&mut Node)) {
        const TASK: &str = "topics/s1";
        let tasks = self.cluster.settled(2);
        let owns = |node: &Node| owned_by(&tasks, &node.id).iter().any(|task| task == TASK);
        let owner = self.cluster.nodes.iter().position(owns).expect("the task has a node");
        begin(&mut self.cluster.nodes[owner]);
        self.cluster.wait_for_tasks("the task runs on another node", |now| {
            now[TASK].node != tasks[TASK].node && now[TASK].state == "running"
        });
        end(&mut self.cluster.nodes[owner]);
    }

    fn kill_owner(&mut self) {
        self.displace_owner(Node::kill, Node::start_again);
    }

    fn freeze_owner(&mut self) {
        self.displace_owner(Node::freeze, Node::thaw);
    }

    fn end_connections(&mut self) {
        let user = testbed::postgres::USER;
        let sql = format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{user}'");
        self.primary.session(DATABASE).run(&sql);
    }

    fn restart_primary(&mut self) {
        self.primary.crash();
        self.primary.start_again();
        self.connect_writer();
    }

    fn promote(&mut self) {
        let (mut primary, mut standby) = (self.primary.session(DATABASE), self.standby.session(DATABASE));
        // After a crash of its primary, a standby may take over a minute to synchronise again.
        wait::eventually_within(Duration::from_secs(300), "the standby has both slots", || {
            // The standby's copy becomes lasting only once the slot has passed a list of running transactions.
            primary.run("SELECT pg_log_standby_snapshot()");
            let count = standby.value("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary");
            (count == "2").then_some(()).ok_or(format!("it has {count}"))
        });
        self.primary.crash();
        self.standby.promote();
        std::mem::swap(&mut self.primary, &mut self.standby);
        self.connect_writer();
        // The tasks must find the new primary by themselves, before the edit that lists its standby.
        wait::until("both tasks read the new primary", || {
            standby.value("SELECT count(*) FROM pg_replication_slots WHERE active AND database IS NOT NULL") == "2"
        });
        self.standby = add_standby(&self.primary);
        self.apply();
    }
}

fn add_standby(primary: &Postgres) -> Postgres {
    let standby = primary.standby(STANDBY_SLOT);
    primary.configure("synchronized_standby_slots", STANDBY_SLOT);
    standby
}
