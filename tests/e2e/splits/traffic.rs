//! The traffic counts up the column `v` of the rows of a table `t`, and sends each write to the server of its tenant.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use testbed::machine::unique;
use testbed::mysql::{PASSWORD, Session, USER};
use testbed::{Kafka, MySql, Pipeline, wait};

pub const ROWS: u64 = 60;

/// A note goes with its row, by a cascade that the binlog may not show.
const TABLES: &str = "CREATE TABLE IF NOT EXISTS t (id INT PRIMARY KEY, tenant INT NOT NULL, v INT NOT NULL);
    CREATE TABLE IF NOT EXISTS notes (id INT PRIMARY KEY, tenant INT NOT NULL, FOREIGN KEY (id) REFERENCES t (id) ON DELETE CASCADE)";

pub struct Traffic {
    pub database: String,
    state: Arc<Mutex<State>>,
    writer: Option<JoinHandle<()>>,
}

struct State {
    /// The even tenants' server is first.
    routes: [Session; 2],
    /// Each id has had so many updates.
    counts: BTreeMap<u64, u64>,
    written: u64,
    is_running: bool,
    is_stopped: bool,
}

pub fn tenant(id: u64) -> u64 {
    id / 5
}

fn insert(rows: impl Iterator<Item = (u64, u64)>) -> String {
    let rows = Vec::from_iter(rows.map(|(id, v)| format!("({id}, {}, {v})", tenant(id)))).join(", ");
    format!("INSERT INTO t VALUES {rows}; INSERT IGNORE INTO notes SELECT id, tenant FROM t")
}

fn session(server: &MySql, database: &str) -> Session {
    let mut session = server.session();
    session.run(&format!("CREATE DATABASE IF NOT EXISTS {database}; USE {database}"));
    session
}

impl Traffic {
    /// The servers get their rows, and no update yet.
    pub fn start(stem: &str, servers: [&MySql; 2]) -> Self {
        let database = unique(stem);
        let mut routes = servers.map(|server| session(server, &database));
        for (half, route) in (0..).zip(&mut routes) {
            route.run(TABLES);
            route.run(&insert(
                (1..=ROWS).filter(|id| tenant(*id) % 2 == half).map(|id| (id, 0)),
            ));
        }
        let state = Arc::new(Mutex::new(State {
            routes,
            counts: (1..=ROWS).map(|id| (id, 0)).collect(),
            written: 0,
            is_running: false,
            is_stopped: false,
        }));
        let shared = state.clone();
        let writer = thread::spawn(move || {
            while shared.lock().is_ok_and(|mut state| state.write()) {
                thread::sleep(Duration::from_millis(5));
            }
        });
        Self {
            database,
            state,
            writer: Some(writer),
        }
    }

    pub fn pipeline(&self) -> Pipeline {
        Pipeline::new(&unique("p"), &self.database)
    }

    /// The updates begin once these pipelines have copied the rows to Kafka, so that each has a record.
    pub fn run_once_copied(&self, pipelines: &[&Pipeline]) {
        for pipeline in pipelines {
            let mut reader = testbed::Reader::new(Kafka::shared(), &[pipeline.topic("t")]);
            reader.take(ROWS as usize);
        }
        self.state.lock().unwrap().is_running = true;
        self.wait_for_more();
    }

    pub fn wait_for_more(&self) {
        let written = || self.state.lock().unwrap().written;
        let goal = written() + 2 * ROWS;
        wait::until("each row has had more updates", || written() >= goal);
    }

    pub fn paused(&self, work: impl FnOnce()) {
        let _state = self.state.lock().unwrap();
        work();
    }

    /// The writes wait until the new servers have all that the old ones took, and then go to the new ones.
    pub fn cut_over(&self, new: [&MySql; 2], old: &[&MySql]) {
        let mut state = self.state.lock().unwrap();
        for server in new {
            for old in old.iter().filter(|old| old.port() != server.port()) {
                server.catch_up_with(old);
            }
            server.promote();
        }
        for (route, server) in state.routes.iter_mut().zip(new) {
            *route = server.session();
            route.run(&format!("USE {}", self.database));
        }
    }

    /// Each half deletes the rows of the other.
    pub fn clean_up(&self, halves: [&MySql; 2]) {
        for (half, server) in halves.into_iter().enumerate() {
            server.run(&format!("DELETE FROM {}.t WHERE tenant % 2 <> {half}", self.database));
        }
    }

    /// This method returns a new server that is loaded as from dumps of both, and then replicates from both.
    pub fn replica_of_both(&self, servers: [&MySql; 2]) -> MySql {
        let merged = MySql::start_with(&["--read-only=ON", "--relay-log=relay"]);
        let state = self.state.lock().unwrap();
        let (database, rows) = (&self.database, insert(state.counts.iter().map(|(id, v)| (*id, *v))));
        merged.run(&format!(
            "SET sql_log_bin = 0; CREATE DATABASE {database}; USE {database}; {TABLES}; {rows};
             SET GLOBAL gtid_purged = '{},{}'",
            servers[0].executed(),
            servers[1].executed()
        ));
        drop(state);
        for server in servers {
            let port = server.port();
            merged.run(&format!(
                "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = '{USER}',
                   SOURCE_PASSWORD = '{PASSWORD}', SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1
                   FOR CHANNEL 'from{port}';
                 START REPLICA FOR CHANNEL 'from{port}'"
            ));
        }
        // A task must have read past the dumps before it hands over, since the new server has no log of that time.
        self.wait_for_more();
        merged
    }

    /// This method returns how many updates each id has had.
    pub fn stop(&self) -> BTreeMap<u64, u64> {
        let mut state = self.state.lock().unwrap();
        state.is_stopped = true;
        state.counts.clone()
    }
}

impl State {
    /// This method returns whether to go on.
    fn write(&mut self) -> bool {
        if self.is_running && !self.is_stopped {
            let id = self.written * 7 % ROWS + 1;
            self.routes[tenant(id) as usize % 2].run(&format!("UPDATE t SET v = v + 1 WHERE id = {id}"));
            *self.counts.entry(id).or_default() += 1;
            self.written += 1;
        }
        !self.is_stopped
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        if let Ok(mut state) = self.state.lock() {
            state.is_stopped = true;
        }
        // A writer that has failed has poisoned the lock, which fails the test.
        let _ = self.writer.take().map(JoinHandle::join);
    }
}
