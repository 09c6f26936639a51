//! This test makes a node's jobs panic. Supervision covers a whole process, so this test has one to itself.

#[allow(dead_code)]
#[path = "coordinator/harness.rs"]
mod harness;

use std::fmt;

use harness::{Cluster, eventually, shards};
use parking_lot::Mutex;
use tailrace_proto::ClusterStatus;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

/// The next job to log one of these messages panics there.
static TRAPS: Mutex<Vec<&str>> = Mutex::new(Vec::new());

struct Trap;

impl<S: Subscriber> Layer<S> for Trap {
    fn on_event(&self, event: &Event, _: Context<S>) {
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
            let message = format!("{value:?}");
            let sprung = TRAPS.lock().extract_if(.., |trap| *trap == message).count();
            assert_eq!(sprung, 0, "a row's secret value");
        });
    }
}

async fn status_with(cluster: &Cluster, warning: &str) -> ClusterStatus {
    let is_shown = |status: &ClusterStatus| status.warnings.iter().any(|it| it.contains(warning));
    eventually(warning, async || Some(cluster.status().await).filter(is_shown)).await
}

#[tokio::test]
async fn a_duty_that_panics_restarts_any_other_job_ends_the_node_and_status_shows_both() {
    let own_events = tracing_subscriber::filter::Targets::new().with_target("tailrace", tracing::Level::INFO);
    tracing_subscriber::registry().with(Trap).with(own_events).init();
    let mut cluster = Cluster::with_long_leases("a").await;
    tailrace_supervision::start(cluster.nodes[0].folder.path());

    *cluster.parser.topology.lock() = Ok(shards(2));
    cluster.apply("name=p\nshards=topology").await;
    cluster.wait_until_balanced(2, 1).await;
    TRAPS
        .lock()
        .extend(["the shards changed", "a node is up", "the voters changed"]);
    *cluster.parser.topology.lock() = Ok(shards(6));
    cluster.add("b").await;
    cluster.add("c").await;
    cluster.wait_until_balanced(6, 3).await;
    cluster.wait_for_nodes(3, 3).await;
    let status = status_with(&cluster, "panicked 3 times at coordinator/tests/panics.rs").await;
    assert!(
        !status.healthy && !format!("{status:?}").contains("secret"),
        "{status:?}"
    );

    // The duty that panicked last is the one that passes on the leadership.
    let leader = cluster.leader().await;
    cluster.nodes[leader].member().hand_over().await;
    assert_ne!(cluster.leader().await, leader);

    std::thread::spawn(|| panic!("nobody watches this thread"))
        .join()
        .unwrap_err();
    for node in &mut cluster.nodes {
        assert!(
            node.member()
                .failed()
                .await
                .to_string()
                .contains("panicked at coordinator/tests/panics.rs")
        );
        node.crash().await;
    }
    tailrace_supervision::start(cluster.nodes[0].folder.path());
    for index in 0..3 {
        cluster.start(index).await;
    }
    status_with(&cluster, "ended the node").await;
}
