//! PostgreSQL servers, standbys and SQL sessions. `TAILRACE_POSTGRES` chooses the version, from 14 to 18 (the default).

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use postgres::{Client, NoTls, SimpleQueryMessage};

use crate::link::DelayedLink;
pub use crate::mysql::{PASSWORD, USER};
use crate::process::{Process, Signal};
use crate::{Certificates, Pipeline, machine, wait};

/// Only the product's account comes over TCP, so that it must sign in.
const ACCESS: &str = "local all all trust\nlocal replication all trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
/// The last of these differ from the defaults, so that a value that depends on the server's settings shows.
const SETTINGS: &str = "listen_addresses = '127.0.0.1'\nwal_level = logical\nfsync = off\nmax_replication_slots = 100
    max_wal_senders = 100\nmax_connections = 200\nshared_buffers = 32MB\ndynamic_shared_memory_type = mmap
    hot_standby_feedback = on\ntimezone = 'Europe/Berlin'\n";

pub fn version() -> u32 {
    std::env::var("TAILRACE_POSTGRES").map_or(18, |version| version.parse().expect("TAILRACE_POSTGRES is a number"))
}

/// The server refuses to run as root, so root runs it as nobody in a namespace of its own.
pub fn program(name: &str) -> Command {
    let path = machine::service(&format!("postgres-{}", version()))
        .join("bin")
        .join(name);
    if std::fs::metadata("/proc/self").unwrap().uid() != 0 {
        return Command::new(path);
    }
    let mut command = Command::new("unshare");
    command
        .args(["--user", "--map-user=65534", "--map-group=65534"])
        .arg(path);
    command
}

static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(initialize);

fn initialize() -> PathBuf {
    let data = machine::scratch("template").join("data");
    let mut command = program("initdb");
    command
        .args([
            "--no-sync",
            "--username=postgres",
            "--encoding=UTF8",
            "--locale=C.UTF-8",
        ])
        .arg(&data);
    Process::complete("initdb", command);
    machine::write(&data.join("pg_hba.conf"), ACCESS);
    machine::write(&data.join("postgresql.conf"), SETTINGS);
    data
}

pub struct Postgres {
    process: Process,
    folder: PathBuf,
    port: u16,
    settings: Vec<String>,
    link: Option<DelayedLink>,
}

impl Postgres {
    /// This function returns a server for tests that neither restart nor reconfigure it, and keep to databases of their
    /// own.
    pub fn shared() -> &'static Self {
        static SERVER: LazyLock<Postgres> = LazyLock::new(|| Postgres::start(&[]));
        &SERVER
    }

    /// Each setting is `NAME=VALUE`. All such servers have one system identifier.
    pub fn start(settings: &[&str]) -> Self {
        Self::start_from(&TEMPLATE, settings)
    }

    pub fn start_unrelated() -> Self {
        Self::start_from(&initialize(), &[])
    }

    pub fn start_with_tls(certificates: &Certificates) -> Self {
        std::fs::set_permissions(certificates.path("server.key"), Permissions::from_mode(0o600)).unwrap();
        let file = |setting: &str, name| format!("ssl_{setting}_file={}", certificates.path(name));
        Self::start(&[
            "ssl=on",
            &file("ca", "ca.pem"),
            &file("cert", "server.pem"),
            &file("key", "server.key"),
        ])
    }

    fn start_from(template: &Path, settings: &[&str]) -> Self {
        let folder = machine::scratch("postgres");
        let mut copy = Command::new("cp");
        copy.arg("-a").arg(template).arg(folder.join("data"));
        Process::complete("cp", copy);
        let server = Self::launch(folder, settings);
        server
            .session("postgres")
            .run(&format!("CREATE ROLE {USER} LOGIN REPLICATION PASSWORD '{PASSWORD}'"));
        server
    }

    fn launch(folder: PathBuf, settings: &[&str]) -> Self {
        let (port, settings) = (
            machine::free_port(),
            Vec::from_iter(settings.iter().map(|it| it.to_string())),
        );
        let mut server = Self {
            process: spawn(&folder, port, &settings),
            folder,
            port,
            settings,
            link: None,
        };
        server.wait_until_ready();
        server
    }

    /// This method starts a standby with a physical slot of this name. From version 17 it synchronises slots.
    pub fn standby(&self, slot: &str) -> Self {
        let folder = machine::scratch("postgres");
        let mut command = program("pg_basebackup");
        let source = format!(
            "host={} port={} user=postgres dbname=postgres application_name={slot}",
            self.folder.display(),
            self.port
        );
        command
            .args([
                "--no-sync",
                "--checkpoint=fast",
                "-R",
                "-C",
                "-S",
                slot,
                "-d",
                &source,
                "-D",
            ])
            .arg(folder.join("data"));
        Process::complete("pg_basebackup", command);
        Self::launch(
            folder,
            if version() >= 17 {
                &["sync_replication_slots=on"]
            } else {
                &[]
            },
        )
    }

    pub fn promote(&self) {
        assert_eq!(self.session("postgres").value("SELECT pg_promote()"), "t");
    }

    pub fn configure(&self, setting: &str, value: &str) {
        let mut session = self.session("postgres");
        session.run(&format!("ALTER SYSTEM SET {setting} = '{value}'"));
        session.run("SELECT pg_reload_conf()");
    }

    /// This is a fast shutdown, which waits for the readers of the WAL.
    pub fn stop(&mut self) {
        self.process.signal(Signal::SIGINT);
        self.process.wait();
    }

    pub fn crash(&mut self) {
        self.process.signal(Signal::SIGQUIT);
        self.process.wait();
    }

    pub fn start_again(&mut self) {
        self.process = spawn(&self.folder, self.port, &self.settings);
        self.wait_until_ready();
    }

    /// From here on, the server's address is this far away. The testbed's own sessions stay near.
    pub fn at_distance(mut self, round_trip: Duration) -> Self {
        self.link = (!round_trip.is_zero()).then(|| DelayedLink::to(&self.address(), round_trip));
        self
    }

    pub fn port(&self) -> u16 {
        self.link.as_ref().map_or(self.port, DelayedLink::port)
    }

    /// This method returns the folder of the socket on which the superuser signs in, and the port that names it.
    pub fn socket(&self) -> (&Path, u16) {
        (&self.folder, self.port)
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://{USER}:{PASSWORD}@{}/{database}", self.address())
    }

    /// This method returns a session of the superuser.
    #[track_caller]
    pub fn session(&self, database: &str) -> Session {
        self.try_session(database).expect("PostgreSQL takes a connection")
    }

    fn try_session(&self, database: &str) -> Result<Session, String> {
        let mut config = postgres::Config::new();
        config
            .host_path(&self.folder)
            .port(self.port)
            .user("postgres")
            .dbname(database);
        let client = config.connect(NoTls).map_err(|error| format!("{error:?}"))?;
        Ok(Session {
            client,
            database: database.into(),
        })
    }

    /// This method creates a database in which the product's account may read each later table.
    #[track_caller]
    pub fn create_database(&self, name: &str) -> Session {
        self.session("postgres").run(&format!("CREATE DATABASE {name}"));
        let mut session = self.session(name);
        session.run(&format!(
            "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {USER}; ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO {USER}"
        ));
        session
    }

    /// The pipeline sends the tables of the schema `public` to stdout.
    pub fn pipeline(&self, name: &str, database: &str) -> Pipeline {
        let pipeline = Pipeline::new(name, "public").shard("s1", &[self.address()]);
        pipeline
            .set("source", "type", "postgres")
            .set("source", "database", database)
    }

    fn wait_until_ready(&mut self) {
        wait::eventually_within(wait::FOR_A_SERVER, "PostgreSQL is ready", || {
            self.process.assert_running();
            self.try_session("postgres")
        });
    }
}

fn spawn(folder: &Path, port: u16, settings: &[String]) -> Process {
    let mut command = program("postgres");
    command
        .arg("-D")
        .arg(folder.join("data"))
        .arg("-k")
        .arg(folder)
        .args(["-p", &port.to_string()]);
    command.args(settings.iter().flat_map(|setting| ["-c", setting]));
    Process::spawn("PostgreSQL", command, &folder.join("log"))
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if self.process.exit_status().is_none() {
            self.crash();
        }
        let _ = std::fs::remove_dir_all(self.folder.join("data"));
    }
}

pub struct Session {
    client: Client,
    pub database: String,
}

impl Session {
    /// Several statements in one text are one transaction.
    #[track_caller]
    pub fn run(&mut self, sql: &str) {
        self.rows(sql);
    }

    pub fn try_rows(&mut self, sql: &str) -> Result<Vec<Vec<String>>, String> {
        let messages = self
            .client
            .simple_query(sql)
            .map_err(|error| format!("{error:?} in {sql:.300}"))?;
        let row = |message| match message {
            SimpleQueryMessage::Row(row) => Some(
                (0..row.len())
                    .map(|index| row.get(index).unwrap_or("NULL").to_owned())
                    .collect(),
            ),
            _ => None,
        };
        Ok(messages.into_iter().filter_map(row).collect())
    }

    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> Vec<Vec<String>> {
        self.try_rows(sql).unwrap()
    }

    #[track_caller]
    pub fn value(&mut self, sql: &str) -> String {
        self.rows(sql).remove(0).remove(0)
    }
}
