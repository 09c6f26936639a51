//! These tests cover mutual TLS between nodes, and certificates, tokens and roles for admin calls.

use testbed::{Cluster, Kafka, MySql, Reader, Tailrace, machine};

use crate::scene::small_table;

const UNREACHABLE: i32 = 3;
const DENIED: i32 = 5;

fn make_certificates() -> String {
    let folder = machine::scratch("certs").join("tls").display().to_string();
    Tailrace::command(&["certs", &folder]).succeeded();
    folder
}

#[test]
fn a_cluster_with_tls_delivers_and_gives_each_credential_its_role_through_every_node() {
    let (tls, other) = (make_certificates(), make_certificates());
    let mut cluster = Cluster::start_with(3, &["--tls-dir", &tls]);
    let pipeline = small_table(MySql::shared()).1.to(Kafka::shared());
    cluster.apply(&pipeline);
    Reader::new(Kafka::shared(), &[pipeline.topic("t")]).take(1);

    let trusting = |options: String| format!("--tls-ca {tls}/ca.pem {options}");
    let certificate =
        |folder: &str, role| trusting(format!("--tls-cert {folder}/{role}.pem --tls-key {folder}/{role}.key"));
    let token = |folder: &str, role| trusting(format!("--token-file {folder}/{role}.token"));
    // The exit codes of a command that reads and of one that changes.
    let cases = [
        (certificate(&tls, "admin"), [0, 0]),
        (token(&tls, "admin"), [0, 0]),
        (certificate(&tls, "reader"), [0, DENIED]),
        (token(&tls, "reader"), [0, DENIED]),
        (token(&other, "admin"), [DENIED; 2]),
        (trusting(String::new()), [DENIED; 2]),
        (certificate(&other, "admin"), [UNREACHABLE; 2]),
        (String::new(), [UNREACHABLE; 2]),
    ];
    for node in &mut cluster.nodes {
        for (options, codes) in &cases {
            for (command, code) in ["tasks", "resume"].into_iter().zip(codes) {
                let arguments: Vec<&str> = [command, pipeline.name()]
                    .into_iter()
                    .chain(options.split_whitespace())
                    .collect();
                let outcome = node.tailrace.admin(&arguments);
                assert_eq!(outcome.status.code(), Some(*code), "{arguments:?}: {outcome}");
            }
        }
    }
}

#[test]
fn a_node_with_another_authoritys_certificate_cannot_join() {
    let (tls, other) = (make_certificates(), make_certificates());
    let mut cluster = Cluster::start_with(1, &["--tls-dir", &tls]);
    let (folder, address) = (machine::scratch("data").display().to_string(), machine::free_address());
    let join = &cluster.nodes[0].address;
    let mut stranger = Tailrace::spawn(&[
        "node",
        "--data-dir",
        &folder,
        "--listen",
        &address,
        "--join",
        join,
        "--tls-dir",
        &other,
    ]);

    stranger.logged("certificate");
    assert_eq!(cluster.list("nodes").unwrap().len(), 1);
}

#[test]
fn a_node_of_another_cluster_is_refused() {
    let (mut ours, mut theirs) = (Cluster::start(1), Cluster::start(2));
    theirs.nodes.iter_mut().for_each(|node| node.kill());
    let (node, join) = (&theirs.nodes[1], &ours.nodes[0].address);
    let mut stranger = Tailrace::spawn(&[
        "node",
        "--data-dir",
        &node.data_dir,
        "--listen",
        &node.address,
        "--join",
        join,
    ]);

    stranger.logged("another cluster");
    assert_eq!(ours.list("nodes").unwrap().len(), 1);
}
