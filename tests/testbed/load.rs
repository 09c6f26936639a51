//! This module has a workload whose every change can be accounted for.
//!
//! Each shard has a table `accounts`, which is captured, and a table `ledger`, which is not. Every insert, update and
//! delete of an account raises that key's version in the ledger by one, in the same transaction. So the database itself
//! knows which changes were committed, whatever became of the connection that made them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::checker::{Expected, Truth};
use crate::machine;
use crate::mysql::{MySql, Session};
use crate::pipeline::{Pipeline, shard_name};

/// Shard `i` has the keys from `i * KEYS_PER_SHARD + 1` on.
const KEYS_PER_SHARD: u64 = 1_000_000_000;
const PAUSE_BETWEEN_TRANSACTIONS: Duration = Duration::from_millis(15);

pub struct Load {
    database: String,
    /// The socket of each shard's primary.
    primaries: Vec<Arc<Mutex<PathBuf>>>,
    keys: u64,
    random: StdRng,
    running: Arc<AtomicBool>,
    writers: Vec<JoinHandle<()>>,
}

impl Load {
    /// This function creates a database on each server, with `rows` accounts and room for a quarter more.
    pub fn create(stem: &str, servers: &[&MySql], rows: u64) -> Self {
        let (database, keys) = (machine::unique(stem), rows + rows / 4);
        for (shard, server) in servers.iter().enumerate() {
            let base = shard as u64 * KEYS_PER_SHARD;
            server.create_database(&database).run(&format!(
                "CREATE TABLE accounts (id BIGINT PRIMARY KEY, version BIGINT NOT NULL, note VARCHAR(64) NOT NULL);
                 CREATE TABLE ledger (id BIGINT PRIMARY KEY, version BIGINT NOT NULL, marked BIGINT NOT NULL);
                 INSERT INTO ledger SELECT {base} + n, n <= {rows}, n <= {rows} FROM {};
                 INSERT INTO accounts SELECT id, version, HEX(RANDOM_BYTES(16)) FROM ledger WHERE version > 0",
                server.numbers(keys)
            ));
        }
        let primaries = servers
            .iter()
            .map(|server| Arc::new(Mutex::new(server.socket())))
            .collect();
        Self {
            database,
            primaries,
            keys,
            random: machine::seeded(),
            running: Arc::default(),
            writers: Vec::new(),
        }
    }

    pub fn seeded(mut self, seed: u64) -> Self {
        self.random = StdRng::seed_from_u64(seed);
        self
    }

    pub fn database(&self) -> &str {
        &self.database
    }

    /// This function returns a pipeline of the accounts, with a new name, and with no shards yet.
    pub fn pipeline(&self) -> Pipeline {
        self.pipeline_named(&machine::unique("p"))
    }

    pub fn pipeline_named(&self, name: &str) -> Pipeline {
        Pipeline::new(name, &self.database).set("source", "tables", [format!("{}.accounts", self.database)])
    }

    /// This method starts a writer on each shard. A writer outlasts its server's restarts.
    pub fn start(&mut self) {
        self.start_paced(|_| PAUSE_BETWEEN_TRANSACTIONS);
    }

    /// `pause` gives each shard's time between transactions.
    pub fn start_paced(&mut self, pause: impl Fn(usize) -> Duration) {
        assert!(!self.running.swap(true, Ordering::Relaxed), "the load runs already");
        for (shard, primary) in self.primaries.iter().enumerate() {
            let writer = Writer {
                database: self.database.clone(),
                primary: primary.clone(),
                first_key: shard as u64 * KEYS_PER_SHARD + 1,
                keys: self.keys,
                pause: pause(shard),
                random: StdRng::seed_from_u64(self.random.random()),
            };
            let running = self.running.clone();
            self.writers.push(thread::spawn(move || writer.write_while(&running)));
        }
    }

    pub fn stop(&mut self) {
        self.running.store(false, Ordering::Relaxed);
        for writer in self.writers.drain(..) {
            writer.thread().unpark();
            writer.join().expect("a writer does not panic");
        }
    }

    /// This method sends a shard's writes to a new primary.
    pub fn redirect(&self, shard: usize, primary: &MySql) {
        *self.primaries[shard].lock() = primary.socket();
    }

    /// This method updates every account of a shard, in one transaction.
    pub fn update_all(&self, shard: usize) {
        self.insist(
            shard,
            "BEGIN;
             UPDATE ledger SET version = version + 1 WHERE id IN (SELECT id FROM accounts);
             UPDATE accounts SET version = version + 1;
             COMMIT",
        );
    }

    /// This method says that the tasks have started by now: changes so far may be folded into the copy, and later ones
    /// must each be streamed. Without this call, all changes must be.
    pub fn mark(&self) {
        for shard in 0..self.primaries.len() {
            self.insist(shard, "UPDATE ledger SET marked = version");
        }
    }

    /// A writer's transaction may choose this one as the victim of a deadlock.
    fn insist(&self, shard: usize, sql: &str) {
        let mut session = self.session(shard);
        crate::wait::eventually("a transaction commits", || {
            session.try_run(sql).map_err(|error| error.to_string())
        });
    }

    /// This function returns what the databases hold now.
    pub fn truth(&self) -> Truth {
        let mut truth = Truth::new();
        for shard in 0..self.primaries.len() {
            let query = "SELECT id, marked, ledger.version, note FROM ledger LEFT JOIN accounts USING (id)";
            for row in self.session(shard).rows(query) {
                let expected = Expected {
                    shard: shard_name(shard),
                    marked: row[1].parse().unwrap(),
                    version: row[2].parse().unwrap(),
                    note: Some(row[3].clone()).filter(|note| note != "NULL"),
                };
                truth.insert(row[0].parse().unwrap(), expected);
            }
        }
        truth
    }

    fn session(&self, shard: usize) -> Session {
        let mut session = Session::open(&self.primaries[shard].lock()).expect("the primary is up");
        session.run(&format!("USE {}", self.database));
        session
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.running.store(false, Ordering::Relaxed);
    }
}

struct Writer {
    database: String,
    primary: Arc<Mutex<PathBuf>>,
    first_key: u64,
    keys: u64,
    pause: Duration,
    random: StdRng,
}

impl Writer {
    fn write_while(mut self, running: &AtomicBool) {
        // The shards must not all commit in step.
        thread::park_timeout(self.pause.mul_f64(self.random.random()));
        let mut last_error = String::new();
        while running.load(Ordering::Relaxed) {
            if let Err(error) = self.write_on_one_connection(running) {
                if error.to_string() != last_error {
                    last_error = error.to_string();
                    eprintln!("the load's writer will reconnect after: {error}");
                }
                thread::sleep(Duration::from_millis(50));
            }
        }
    }

    fn write_on_one_connection(&mut self, running: &AtomicBool) -> mysql_async::Result<()> {
        let socket = self.primary.lock().clone();
        let mut session = Session::open(&socket)?;
        session.try_run(&format!("USE {}", self.database))?;
        while running.load(Ordering::Relaxed) && *self.primary.lock() == socket {
            session.try_run(&self.transaction())?;
            thread::park_timeout(self.pause);
        }
        Ok(())
    }

    fn transaction(&mut self) -> String {
        let mut sql = String::from("BEGIN;");
        for _ in 0..self.random.random_range(1..=3) {
            // Half of the changes go to a few keys, where a wrong order soon shows.
            let spread = if self.random.random_bool(0.5) {
                self.keys.min(16)
            } else {
                self.keys
            };
            let first = self.first_key + self.random.random_range(0..spread);
            let keys = format!("id BETWEEN {first} AND {}", first + self.random.random_range(0..3));
            if self.random.random_bool(0.2) {
                sql += &format!(
                    "UPDATE ledger JOIN accounts USING (id) SET ledger.version = ledger.version + 1 WHERE {keys};
                     DELETE FROM accounts WHERE {keys};"
                );
            } else {
                let note = format!("{:016x}", self.random.random::<u64>());
                sql += &format!(
                    "UPDATE ledger SET version = version + 1 WHERE {keys};
                     INSERT INTO accounts SELECT id, version, '{note}' FROM ledger WHERE {keys}
                       ON DUPLICATE KEY UPDATE version = ledger.version, note = '{note}';"
                );
            }
        }
        sql + if self.random.random_bool(0.1) {
            "ROLLBACK"
        } else {
            "COMMIT"
        }
    }
}
