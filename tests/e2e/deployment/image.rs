//! These tests cover the Dockerfile, and the image that `./dev image` builds from it.

use std::process::Command;

use testbed::{Kafka, MySql, Reader, Tailrace, machine, mysql, tailrace, wait};

use super::tools::{output, read, repository};
use crate::scene::{brief, small_table};

/// This function returns the argument of the last instruction of a kind.
pub fn instruction(name: &str) -> String {
    let file = read(repository("docker/Dockerfile")).replace("\\\n", " ");
    let argument = file
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    argument
        .unwrap_or_else(|| panic!("the Dockerfile has no {name}"))
        .to_owned()
}

pub fn entrypoint() -> Vec<String> {
    serde_json::from_str(&instruction("ENTRYPOINT")).expect("an ENTRYPOINT without a shell, which would keep SIGTERM")
}

#[test]
fn the_image_is_built_with_the_workspaces_rust() {
    let builder = format!("FROM rust:{}-", env!("CARGO_PKG_RUST_VERSION"));
    assert!(
        read(repository("docker/Dockerfile")).contains(&builder),
        "the Dockerfile lacks {builder}"
    );
}

#[test]
fn the_image_installs_each_library_that_the_binary_needs() {
    let headers = output(Command::new("objdump").arg("--private-headers").arg(tailrace::binary())).unwrap();
    let libraries: Vec<&str> = headers
        .lines()
        .filter_map(|line| line.trim().strip_prefix("NEEDED"))
        .collect();
    assert!(!libraries.is_empty(), "{headers}");
    let setup = instruction("RUN");
    for library in libraries {
        let package = match library.trim().split('.').next().unwrap() {
            "libssl" | "libcrypto" => "libssl3",
            "libz" => "zlib1g",
            // Every Debian has these.
            "libc" | "libm" | "libgcc_s" | "libstdc++" => continue,
            loader if loader.starts_with("ld-linux") => continue,
            other => panic!("the binary needs {other}; install its package in the Dockerfile, and name it here"),
        };
        assert!(
            setup.split_whitespace().any(|word| word == package),
            "the image lacks {package}"
        );
    }
}

/// This function starts the image with a read-only root and no capability. Podman passes signals on to it.
fn run_image(options: &[&str], arguments: &[&str]) -> Tailrace {
    let image = std::env::var("TAILRACE_IMAGE").expect("`./dev image` names the image");
    let password = format!("--env=MYSQL_PASSWORD={}", mysql::PASSWORD);
    // A container outlives a killed podman, so it has a time limit of its own.
    let run = [
        "run",
        "--rm",
        "--pull=never",
        "--timeout=300",
        "--network=host",
        &password,
    ];
    let confined = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=all"];
    let words = [&run[..], &confined, options, &[&image], arguments].concat();
    let storage = ["CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF"].map(|name| (name, std::env::var(name).unwrap()));
    let environment = Vec::from_iter(storage.iter().map(|(name, value)| (*name, value.as_str())));
    Tailrace::spawn_binary("/usr/bin/podman".into(), &words, &environment)
}

#[test]
#[ignore = "./dev image builds the image first"]
fn a_node_in_the_image_copies_and_follows_a_table_across_a_restart() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(Kafka::shared());
    let (address, volume) = (machine::free_address(), machine::unique("data"));
    let data = format!("--volume={volume}:/var/lib/tailrace");
    let mut node = run_image(
        &[&data],
        &["node", "--data-dir", "/var/lib/tailrace", "--listen", &address],
    );
    node.address();

    let file = format!("--volume={}:/pipeline.toml:ro", pipeline.file());
    let admin = |words: &[&str]| run_image(&[&file], &[words, &["--cluster", &address]].concat()).finish();
    admin(&["apply", "/pipeline.toml"]).succeeded();
    let mut reader = Reader::new(Kafka::shared(), &[pipeline.topic("t")]);
    assert_eq!(brief(&reader.take(1)[0].value), "r0");

    node.stop();
    session.run("INSERT INTO t VALUES (1, 1)");
    node.start_again();
    assert_eq!(brief(&reader.take(1)[0].value), "c1");
    wait::eventually("the cluster is healthy", || {
        let status = admin(&["status"]);
        status.status.success().then_some(()).ok_or(status.to_string())
    });
    admin(&["verify", pipeline.name()]).succeeded();
    node.stop();
    output(Command::new("podman").args(["volume", "rm", &volume])).unwrap();
}
