//! With `--bootstrap` every node has the same `--join` at every start, and there is never a second cluster.

use std::path::PathBuf;

use serde_json::Value;
use testbed::{Tailrace, machine, wait};

const WAITING: &str = "waiting for a cluster to join";

struct Trio {
    addresses: [String; 3],
    folders: [PathBuf; 3],
}

impl Trio {
    fn new() -> Self {
        Self {
            addresses: [(); 3].map(|()| format!("localhost:{}", machine::free_port())),
            folders: [(); 3].map(|()| machine::scratch("data")),
        }
    }

    fn start(&self, index: usize) -> Tailrace {
        self.start_with(index, &["--bootstrap"])
    }

    fn start_with(&self, index: usize, options: &[&str]) -> Tailrace {
        let (folder, join) = (self.folders[index].to_str().unwrap(), self.addresses.join(","));
        let node = [
            "node",
            "--data-dir",
            folder,
            "--listen",
            &self.addresses[index],
            "--join",
            &join,
        ];
        Tailrace::spawn(&[&node, options].concat())
    }

    fn wipe(&self, index: usize) {
        std::fs::remove_dir_all(&self.folders[index]).unwrap();
    }
}

/// This function waits until the nodes are one cluster in which all three vote, and gives its id.
#[track_caller]
fn formed(nodes: &mut [Tailrace; 3]) -> Value {
    let ids = nodes.each_mut().map(|node| {
        wait::eventually("three nodes are up, and all vote", || {
            let outcome = node.admin(&["status", "--json"]);
            let status = outcome.status.success().then(|| outcome.json());
            let status =
                status.filter(|status| status["voters"] == 3 && status["nodes"] == serde_json::json!({"up": 3}));
            status
                .map(|status| status["cluster"].clone())
                .ok_or(outcome.to_string())
        })
    });
    assert!(ids[0].is_string() && ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    ids[0].clone()
}

#[test]
fn the_first_node_founds_once_all_have_answered_and_never_while_its_cluster_may_exist() {
    let trio = Trio::new();
    let (mut first, second) = (trio.start(0), trio.start(1));
    assert!(first.logged(WAITING).contains(&trio.addresses[2]));
    let mut nodes = [first, second, trio.start(2)];
    let cluster = formed(&mut nodes);

    nodes.iter_mut().for_each(|node| node.process.kill());
    trio.wipe(0);
    nodes[0].start_again();
    nodes[0].logged(WAITING);
    nodes[1..].iter_mut().for_each(Tailrace::start_again);
    assert_eq!(formed(&mut nodes), cluster);
}

#[test]
fn wiped_nodes_join_a_recovered_survivor_that_is_not_the_first() {
    let trio = Trio::new();
    let mut nodes = [0, 1, 2].map(|index| trio.start(index));
    formed(&mut nodes);
    nodes.iter_mut().for_each(|node| node.process.kill());
    trio.wipe(0);
    trio.wipe(1);
    let recover = ["recover", "--data-dir", trio.folders[2].to_str().unwrap(), "--json"];
    let survivor = Tailrace::command(&recover).succeeded().json()["node"].clone();

    nodes.iter_mut().for_each(Tailrace::start_again);
    formed(&mut nodes);
    let members = nodes[0].admin(&["nodes", "--json"]).succeeded().json();
    assert!(
        members.as_array().unwrap().iter().any(|node| node["id"] == survivor),
        "{survivor} in {members}"
    );
}

#[test]
fn without_the_flag_new_nodes_that_name_each_other_found_nothing() {
    let trio = Trio::new();
    let _others = [1, 2].map(|index| {
        let mut node = trio.start(index);
        node.address();
        node
    });
    let line = trio.start_with(0, &[]).logged(WAITING);
    assert_eq!(line.matches("has not joined").count(), 2, "{line}");
}
