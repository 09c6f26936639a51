//! In these tests, nodes join, leave and are replaced.

use std::time::Duration;

use tailrace_proto::{NodeRequest, VerifyRequest};
use tempfile::TempDir;
use tonic::Code;

use crate::harness::*;

fn naming(node: &Node) -> NodeRequest {
    NodeRequest { node: node.id.clone() }
}

#[tokio::test]
async fn a_node_may_start_before_the_one_that_it_joins() {
    let mut cluster = Cluster::of("a").await;
    let founder = cluster.nodes[0].address.clone();
    cluster.nodes[0].crash().await;
    let folder = TempDir::new().unwrap();
    let early = start(config(&folder, "b", vec![founder])).await.unwrap();
    assert!(!early.worker().lease_held());
    cluster.start(0).await;
    cluster.wait_for_nodes(2, 1).await;
}

#[tokio::test]
async fn a_joining_node_catches_up_from_a_snapshot_and_takes_only_its_share() {
    let mut cluster = Cluster::tuned("ab", |config| {
        config.timing.snapshot_every = 8;
        config.timing.lease *= 10;
    })
    .await;
    // The definition is also large enough that no append could take it within one heartbeat.
    cluster
        .apply(&format!("name=p\nshards=12\nsecret={}", "x".repeat(1 << 20)))
        .await;
    for limit in 0..20 {
        cluster.apply(&format!("name=q\nshards=0\nlimit={limit}")).await;
    }
    let before = cluster.wait_until_balanced(12, 2).await;
    let joiner = cluster.add("c").await;
    let after = cluster.wait_until_balanced(12, 3).await;
    assert_eq!(changed(&before, &after), owned_by(&after, &cluster.nodes[joiner]));

    cluster.wait_for_nodes(3, 3).await;
    cluster.nodes[joiner].crash().await;
    let held = tailrace_coordinator::recovery::recover(cluster.nodes[joiner].folder.path(), true).unwrap();
    assert_eq!((held.pipelines, held.tasks), (2, 12));
}

#[tokio::test]
async fn a_drained_leader_stays_drained_until_told_and_can_be_removed() {
    let mut cluster = Cluster::with_long_leases("abc").await;
    cluster.apply("name=p\nshards=6").await;
    let before = cluster.wait_until_balanced(6, 3).await;
    let index = cluster.leader().await;
    let request = naming(&cluster.nodes[index]);
    assert_eq!(
        cluster.admin().remove_node(request.clone()).await.unwrap_err().code(),
        Code::FailedPrecondition
    );

    cluster.admin().drain_node(request.clone()).await.unwrap();
    assert_eq!(
        changed(&before, &cluster.wait_until_balanced(6, 2).await),
        owned_by(&before, &cluster.nodes[index])
    );
    cluster.nodes[index].stop().await;
    cluster.start(index).await;
    let is_drained = async || {
        cluster
            .listed()
            .await
            .into_iter()
            .find(|it| it.id == request.node && it.state == "drained")
    };
    eventually("it is back, and drained", is_drained).await;
    cluster.admin().undrain_node(request).await.unwrap();
    cluster.wait_until_balanced(6, 3).await;

    let index = cluster.leader().await;
    let request = naming(&cluster.nodes[index]);
    cluster.admin().drain_node(request.clone()).await.unwrap();
    let drained = cluster.wait_until_balanced(6, 2).await;
    cluster.admin().remove_node(request).await.unwrap();
    assert!(
        cluster.nodes[index]
            .member()
            .failed()
            .await
            .to_string()
            .contains("was removed")
    );
    cluster.nodes[index].crash().await;
    cluster.wait_for_nodes(2, 1).await;
    assert_eq!(
        (cluster.listed().await.len(), cluster.wait_until_balanced(6, 2).await),
        (2, drained)
    );

    cluster.start(index).await;
    assert!(
        cluster.nodes[index]
            .member()
            .failed()
            .await
            .to_string()
            .contains("was removed")
    );
}

async fn rolling_restart(zones: &str) {
    let (mut cluster, nodes) = (Cluster::with_long_leases(zones).await, zones.len());
    cluster.apply("name=p\nshards=10").await;
    cluster.wait_until_balanced(10, nodes).await;
    for index in 0..nodes {
        cluster.nodes[index].member().hand_over().await;
        let listed = cluster.listed().await;
        let own = listed.iter().find(|node| node.id == cluster.nodes[index].id).unwrap();
        assert_eq!((own.tasks, own.leader), (0, false));
        cluster.nodes[index].stop().await;
        cluster.wait_until_balanced(10, nodes - 1).await;
        cluster.start(index).await;
        cluster.wait_until_balanced(10, nodes).await;
    }
    assert!(
        cluster
            .status()
            .await
            .recent_moves
            .iter()
            .all(|it| it.reason != "node_lost")
    );
}

#[tokio::test]
async fn three_nodes_restart_in_turn_and_each_hands_over_first() {
    rolling_restart("abc").await;
}

#[tokio::test]
async fn two_nodes_restart_in_turn_and_pass_their_one_vote() {
    rolling_restart("ab").await;
}

#[tokio::test]
async fn five_nodes_restart_in_turn() {
    rolling_restart("abcab").await;
}

#[tokio::test]
async fn a_voter_that_is_gone_is_replaced() {
    let mut cluster = Cluster::tuned("abcc", |config| config.timing.voter_grace = Duration::from_millis(100)).await;
    let voter = cluster
        .listed()
        .await
        .into_iter()
        .find(|node| node.zone == "c" && node.voter)
        .unwrap();
    cluster
        .nodes
        .iter_mut()
        .find(|node| node.id == voter.id)
        .unwrap()
        .crash()
        .await;
    cluster.wait_for_nodes(3, 3).await;
    cluster
        .admin()
        .remove_node(NodeRequest { node: voter.address })
        .await
        .unwrap();
    eventually("it is no longer listed", async || {
        (cluster.listed().await.len() == 3).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_wiped_node_returns_as_a_new_one() {
    let mut cluster = Cluster::of("abc").await;
    cluster.apply("name=p\nshards=6").await;
    cluster.wait_until_balanced(6, 3).await;
    let old = cluster.nodes[1].id.clone();
    cluster.nodes[1].crash().await;
    std::fs::remove_dir_all(cluster.nodes[1].folder.path()).unwrap();
    cluster.start(1).await;

    cluster.wait_until_balanced(6, 3).await;
    cluster.wait_for_nodes(3, 3).await;
    eventually("the old one is forgotten", async || {
        cluster.listed().await.iter().all(|it| it.id != old).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_node_that_does_not_follow_the_log_runs_tasks_and_verifies() {
    let cluster = Cluster::tuned("ab", |config| config.timing.replicas = 1).await;
    cluster.apply("name=p\nshards=4").await;
    cluster.wait_until_balanced(4, 2).await;
    let node = &cluster.nodes[1];
    assert_eq!(node.member().log_written().entries, 0);

    let verify = |pipeline: &str| VerifyRequest {
        pipeline: pipeline.to_owned(),
        ..Default::default()
    };
    let mut answers = node.admin().verify(verify("p")).await.unwrap().into_inner();
    assert!(
        answers
            .message()
            .await
            .unwrap_err()
            .message()
            .contains("it has no sink"),
        "the catalog was asked"
    );
    assert_eq!(
        node.admin().verify(verify("q")).await.unwrap_err().code(),
        Code::NotFound
    );
}

#[tokio::test]
async fn a_node_of_another_cluster_is_refused() {
    let (ours, mut theirs) = (Cluster::of("a").await, Cluster::of("a").await);
    theirs.nodes[0].stop().await;
    theirs.nodes[0].config.join = vec![ours.nodes[0].address.clone()];
    theirs.start(0).await;
    assert!(
        theirs.nodes[0]
            .member()
            .failed()
            .await
            .to_string()
            .contains("another cluster")
    );
    assert_eq!(ours.listed().await.len(), 1);
}
