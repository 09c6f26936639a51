//! The systemd unit's command and its file of settings, run as a plain process. `./dev installs` runs this on
//! installed binaries.

use testbed::{Kafka, MySql, Reader, machine, mysql, wait};

use super::admin::Admin;
use super::container::{Container, Network};
use super::tools::{curl, read, repository};
use crate::scene::{brief, small_table};

fn setting(file: &str, key: &str) -> String {
    let content = read(repository("packaging").join(file));
    let value = content
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    value.unwrap_or_else(|| panic!("{file} does not set {key}")).to_owned()
}

#[test]
fn the_units_command_copies_and_follows_a_table_across_a_restart() {
    let command = setting("tailrace.service", "ExecStart");
    let command = command.replace("$NODE_OPTIONS", &setting("tailrace.env", "NODE_OPTIONS"));
    let words = command
        .strip_prefix("/usr/local/bin/")
        .unwrap()
        .split_whitespace()
        .map(String::from);
    let network = Network::from([("127.0.0.1:7400".into(), machine::free_address())]);
    let mut service = Container::new("service", words.collect(), &network);
    let state = format!("/var/lib/{}", setting("tailrace.service", "StateDirectory"));
    service.mounts.insert(state, machine::scratch("state"));
    service
        .environment
        .insert("MYSQL_PASSWORD".into(), mysql::PASSWORD.into());

    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(Kafka::shared());
    service
        .mounts
        .insert("/etc/tailrace/pipeline.toml".into(), pipeline.file().into());
    let mut process = service.start();
    wait::eventually("the node answers", || service.json("nodes"));
    service.admin(&["apply", "/etc/tailrace/pipeline.toml"]).succeeded();
    let mut reader = Reader::new(Kafka::shared(), &[pipeline.topic("t")]);
    assert_eq!(brief(&reader.take(1)[0].value), "r0");

    assert!(process.terminate().success());
    session.run("INSERT INTO t VALUES (1, 1)");
    let _process = service.start();
    assert_eq!(brief(&reader.take(1)[0].value), "c1");
    assert!(
        curl(&[&service.translate("http://127.0.0.1:7400")])
            .unwrap()
            .contains(pipeline.name())
    );
}
