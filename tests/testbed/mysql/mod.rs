//! MySQL and MariaDB servers, replicas and SQL sessions. `TAILRACE_MYSQL` chooses the version: 8.0, 8.4 (the default) or 9.

mod launch;
mod session;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use launch::{TEMPLATE, initialize_mariadb, initialize_mysql, launch};
pub use launch::{save_memory, version};
pub use session::{Session, numbers};

use crate::certificates::Certificates;
use crate::link::DelayedLink;
use crate::machine;
use crate::process::Process;
use crate::wait;

/// This is an account on every server, with only the grants that the documentation asks for.
pub const USER: &str = "cdc";
pub const PASSWORD: &str = "hush-7f3a9c";

pub struct MySql {
    process: Process,
    folder: PathBuf,
    port: u16,
    options: Vec<String>,
    flavor: Flavor,
    link: Option<DelayedLink>,
}

#[derive(Clone, Copy, PartialEq)]
enum Flavor {
    Mysql,
    Mariadb,
}

impl MySql {
    /// This function returns a server for tests that neither restart nor reconfigure it, and keep to databases of their
    /// own.
    pub fn shared() -> &'static Self {
        static SERVER: LazyLock<MySql> = LazyLock::new(MySql::start);
        &SERVER
    }

    /// This function returns such a server that logs no cascades, which MySQL does from 9.6 on.
    pub fn shared_hiding_cascades() -> &'static Self {
        static SERVER: LazyLock<MySql> = LazyLock::new(|| MySql::start_with(&["--innodb-native-foreign-keys=ON"]));
        if version() == "9" { &SERVER } else { Self::shared() }
    }

    /// Two such servers, as two shards.
    pub fn shared_pair() -> [&'static Self; 2] {
        static SECOND: LazyLock<MySql> = LazyLock::new(MySql::start);
        [Self::shared(), &SECOND]
    }

    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// `options` are for `mysqld`, and override the testbed's.
    pub fn start_with(options: &[&str]) -> Self {
        Self::start_from(&TEMPLATE, Flavor::Mysql, options)
    }

    /// Some options must be the same as when the data folder was made.
    pub fn initialize_with(options: &[&str]) -> Self {
        Self::start_from(&initialize_mysql(options), Flavor::Mysql, options)
    }

    /// The rules of [`Self::shared`] apply.
    pub fn shared_mariadb() -> &'static Self {
        static SERVER: LazyLock<MySql> = LazyLock::new(|| MySql::start_mariadb(&[]));
        &SERVER
    }

    pub fn start_mariadb(options: &[&str]) -> Self {
        static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(initialize_mariadb);
        Self::start_from(&TEMPLATE, Flavor::Mariadb, options)
    }

    pub fn is_mariadb(&self) -> bool {
        self.flavor == Flavor::Mariadb
    }

    fn start_from(template: &Path, flavor: Flavor, options: &[&str]) -> Self {
        let folder = machine::scratch("mysql");
        let mut copy = Command::new("cp");
        copy.arg("-a").arg(template).arg(folder.join("data"));
        Process::complete("cp", copy);
        let port = machine::free_port();
        let options: Vec<String> = options.iter().map(|option| option.to_string()).collect();
        let mut server = Self {
            process: launch(flavor, &folder, port, &options),
            folder,
            port,
            options,
            flavor,
            link: None,
        };
        server.wait_until_ready();
        server
    }

    /// This function starts a server that refuses TCP connections without TLS.
    pub fn start_with_tls(certificates: &Certificates) -> Self {
        Self::start_with(&[
            &format!("--ssl-ca={}", certificates.path("ca.pem")),
            &format!("--ssl-cert={}", certificates.path("server.pem")),
            &format!("--ssl-key={}", certificates.path("server.key")),
            "--require-secure-transport=ON",
        ])
    }

    /// This method starts a read-only replica of this server.
    pub fn replica(&self) -> Self {
        let options = ["--read-only=ON", "--relay-log=relay"];
        if self.is_mariadb() {
            let replica = Self::start_mariadb(&options);
            replica.run(&format!(
                "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = '{USER}',
                   MASTER_PASSWORD = '{PASSWORD}', MASTER_USE_GTID = slave_pos;
                 START REPLICA",
                self.port
            ));
            return replica;
        }
        let replica = Self::start_with(&options);
        replica.follow(self);
        replica
    }

    pub fn follow(&self, primary: &Self) {
        self.run(&format!(
            "STOP REPLICA;
             CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, SOURCE_USER = '{USER}',
               SOURCE_PASSWORD = '{PASSWORD}', SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1,
               SOURCE_CONNECT_RETRY = 1, SOURCE_RETRY_COUNT = 3600;
             START REPLICA",
            primary.port
        ));
    }

    /// This method waits until this replica holds all that `primary` holds now.
    pub fn catch_up_with(&self, primary: &Self) {
        let covered = match self.flavor {
            Flavor::Mysql => format!("SELECT GTID_SUBSET('{}', @@gtid_executed)", primary.executed()),
            Flavor::Mariadb => format!("SELECT MASTER_GTID_WAIT('{}', 0) = 0", primary.executed()),
        };
        wait::until("the replica has caught up", || self.value(&covered) == "1");
    }

    /// This method kills this primary at a moment when `replica` holds all that it has committed, as lossless
    /// replication would.
    pub fn kill_once_replicated_to(&mut self, replica: &Self) {
        self.run("SET GLOBAL super_read_only = ON");
        replica.catch_up_with(self);
        self.kill();
    }

    pub fn promote(&self) {
        self.run("STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = OFF");
    }

    pub fn stop(&mut self) {
        self.process.terminate();
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// This method starts a stopped or killed server on its old port and data.
    pub fn start_again(&mut self) {
        self.process = launch(self.flavor, &self.folder, self.port, &self.options);
        self.wait_until_ready();
    }

    /// From here on, the server's address is this far away. The testbed's own sessions stay near.
    pub fn at_distance(mut self, round_trip: Duration) -> Self {
        if !round_trip.is_zero() {
            self.link = Some(DelayedLink::to(&self.address(), round_trip));
        }
        self
    }

    pub fn port(&self) -> u16 {
        self.link.as_ref().map_or(self.port, DelayedLink::port)
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    pub fn url(&self, database: &str) -> String {
        format!("mysql://{USER}:{PASSWORD}@{}/{database}", self.address())
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.join("socket")
    }

    pub fn executed(&self) -> String {
        let variable = if self.is_mariadb() {
            "gtid_binlog_pos"
        } else {
            "gtid_executed"
        };
        self.value(&format!("SELECT @@{variable}")).replace('\n', "")
    }

    /// This function returns the file that is being written.
    pub fn binlog_file(&self) -> PathBuf {
        self.folder
            .join("data")
            .join(&self.session().rows("SHOW BINARY LOGS").pop().unwrap()[0])
    }

    /// This method drops all of the binlog that has been written so far.
    pub fn purge_binlog(&self) {
        self.run("FLUSH BINARY LOGS");
        // A file that a reader has open is left, with only a warning.
        wait::until("the old binlog files are gone", || {
            let files = self.session().rows("SHOW BINARY LOGS");
            self.run(&format!("PURGE BINARY LOGS TO '{}'", files[files.len() - 1][0]));
            files.len() == 1
        });
    }

    /// This function returns a session as root.
    #[track_caller]
    pub fn session(&self) -> Session {
        Session::open(&self.socket()).expect("MySQL takes a connection")
    }

    /// This method creates a database, and gives a session that uses it.
    #[track_caller]
    pub fn create_database(&self, name: &str) -> Session {
        let mut session = self.session();
        session.run(&format!("CREATE DATABASE {name}; USE {name}"));
        session
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.session().run(sql);
    }

    /// This method returns [`numbers`] in a form that this server knows.
    pub fn numbers(&self, count: u64) -> String {
        match self.flavor {
            Flavor::Mysql => numbers(count),
            Flavor::Mariadb => format!("(SELECT seq AS n FROM seq_1_to_{count}) numbers"),
        }
    }

    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        self.session().rows(sql).remove(0).remove(0)
    }

    fn wait_until_ready(&mut self) {
        wait::eventually_within(wait::FOR_A_SERVER, "MySQL is ready", || {
            self.process.assert_running();
            Session::open(&self.socket()).map_err(|error| error.to_string())
        });
    }
}

impl Drop for MySql {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(self.folder.join("data"));
    }
}
