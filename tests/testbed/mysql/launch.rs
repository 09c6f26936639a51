//! This module makes data folders, and starts servers on them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Flavor, PASSWORD, USER};
use crate::machine;
use crate::process::Process;

pub fn version() -> String {
    std::env::var("TAILRACE_MYSQL").unwrap_or_else(|_| "8.4".into())
}

static SAVES_MEMORY: AtomicBool = AtomicBool::new(false);

/// Servers that start from now on take less than half the memory, at rest and for each connection.
pub fn save_memory() {
    SAVES_MEMORY.store(true, Relaxed);
}

fn row_metadata() -> String {
    std::env::var("TAILRACE_ROW_METADATA").unwrap_or_else(|_| "FULL".into())
}

/// This data folder is made once and copied for each server, which is several times quicker than initialising each.
pub(super) static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(|| initialize_mysql(&[]));

/// This function writes a script that runs `first` and makes the account.
fn accounts(folder: &Path, first: &str) -> String {
    let script = folder.join("accounts.sql");
    machine::write(
        &script,
        format!(
            "{first}CREATE USER {USER} IDENTIFIED BY '{PASSWORD}';\n\
             GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT /*M! , REPLICA MONITOR */ ON *.* TO {USER};\n"
        ),
    );
    script.display().to_string()
}

pub(super) fn initialize_mysql(options: &[&str]) -> PathBuf {
    let folder = machine::scratch("template");
    let mut command = mysqld(&folder);
    command
        .arg("--initialize-insecure")
        .arg(format!("--init-file={}", accounts(&folder, "")))
        .args(options);
    Process::complete("mysqld --initialize", command);
    // Without this file each copy makes a server UUID of its own.
    std::fs::remove_file(folder.join("data/auto.cnf")).unwrap();
    folder.join("data")
}

pub(super) fn initialize_mariadb() -> PathBuf {
    let folder = machine::scratch("template");
    let mut command = Command::new("mariadb-install-db");
    command.args([
        "--no-defaults",
        "--auth-root-authentication-method=normal",
        "--skip-test-db",
        "--skip-name-resolve",
    ]);
    command.arg(format!("--datadir={}", folder.join("data").display()));
    command.arg(format!("--extra-file={}", accounts(&folder, "FLUSH PRIVILEGES;\n")));
    command
        .args(MARIADB_STORAGE)
        .arg(format!("--tmpdir={}", folder.display()));
    Process::complete("mariadb-install-db", command);
    folder.join("data")
}

const MARIADB_STORAGE: [&str; 3] = [
    "--innodb-log-file-size=16M",
    "--innodb-use-native-aio=OFF",
    "--debug-no-sync",
];

/// The server is Debian's, which `./dev` installs.
fn mariadbd(folder: &Path) -> Command {
    let mut command = Command::new("/usr/sbin/mariadbd");
    command.args(["--no-defaults", "--user=root"]).args(MARIADB_STORAGE);
    command.arg(format!("--datadir={}", folder.join("data").display()));
    command.arg(format!("--tmpdir={}", folder.display()));
    command
}

fn mysqld(folder: &Path) -> Command {
    let mut command = Command::new(machine::service(&format!("mysql-{}", version())).join("bin/mysqld"));
    // `--user` only lets root run the server; it is ignored for anyone else.
    command.args([
        "--no-defaults",
        "--user=root",
        "--innodb-redo-log-capacity=32M",
        "--innodb-use-native-aio=OFF",
    ]);
    command.arg(format!("--datadir={}", folder.join("data").display()));
    command.arg(format!("--tmpdir={}", folder.display()));
    command
}

pub(super) fn launch(flavor: Flavor, folder: &Path, port: u16, options: &[String]) -> Process {
    let (mut command, own_options): (_, &[&str]) = match flavor {
        Flavor::Mysql => (
            mysqld(folder),
            &[
                "--mysqlx=OFF",
                "--gtid-mode=ON",
                "--enforce-gtid-consistency=ON",
                "--collation-server=utf8mb4_0900_ai_ci",
            ],
        ),
        Flavor::Mariadb => (mariadbd(folder), &["--binlog-format=ROW", "--log-slave-updates"]),
    };
    if flavor == Flavor::Mysql && SAVES_MEMORY.load(Relaxed) {
        command.args(["--innodb-buffer-pool-size=16M", "--innodb-log-buffer-size=1M"]);
        // By default the allocator keeps the large buffers of connections that have closed.
        command.env(
            "GLIBC_TUNABLES",
            "glibc.malloc.mmap_threshold=262144:glibc.malloc.arena_max=2",
        );
    }
    command
        .args([
            "--bind-address=127.0.0.1",
            "--performance-schema=OFF",
            "--max-connections=500",
        ])
        .args([format!("--port={port}"), format!("--server-id={port}")])
        .arg(format!("--socket={}", folder.join("socket").display()))
        .args([
            "--log-bin=binlog",
            &format!("--binlog-row-metadata={}", row_metadata()),
            "--character-set-server=utf8mb4",
        ])
        .args(own_options)
        // Commits reach the kernel but not the disk: safe against kill -9, and quick.
        .args([
            "--innodb-flush-log-at-trx-commit=2",
            "--sync-binlog=0",
            "--innodb-doublewrite=OFF",
        ])
        .args(options)
        // Berlin's rules, so that a value that depends on the server's zone shows.
        .env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3");
    Process::spawn("MySQL", command, &folder.join("log"))
}
