//! In these tests, nodes stop without warning.

use tailrace_coordinator::TaskKey;
use tailrace_proto::GetStatusRequest;
use tonic::Code;

use crate::harness::*;

async fn only_the_lost_nodes_tasks_move(is_leader: bool) {
    let mut cluster = Cluster::with_long_leases("abc").await;
    cluster.apply("name=p\nshards=9").await;
    let before = cluster.wait_until_balanced(9, 3).await;
    let victim = (cluster.leader().await + usize::from(!is_leader)) % 3;
    let lost = cluster.nodes[victim].assignments();
    cluster.nodes[victim].crash().await;

    let after = cluster.wait_until_balanced(9, 2).await;
    assert_eq!(changed(&before, &after), owned_by(&before, &cluster.nodes[victim]));
    let status = cluster.status().await;
    assert!(
        !status.healthy && status.recent_moves.iter().all(|it| it.reason == "node_lost"),
        "{status:?}"
    );

    let (successor, session) = (cluster.up().next().unwrap(), lost.session.clone().unwrap());
    let tasks: Vec<_> = lost
        .tasks
        .iter()
        .map(|(key, assignment)| (key.clone(), assignment.epoch))
        .collect();
    assert_eq!(successor.worker().confirm(&session, &tasks).await.unwrap(), [false; 3]);
    assert!(
        successor
            .worker()
            .store_checkpoint(&tasks[0].0, tasks[0].1, "stale".into())
            .await
            .is_err()
    );

    let unfenced = successor.worker().unfenced("p").await.unwrap();
    assert_eq!(
        (&unfenced, &successor.assignments().pipelines["p"].unfenced),
        (&vec![session], &unfenced)
    );
    successor.worker().fenced("p", &unfenced).await.unwrap();
    assert_eq!(successor.worker().unfenced("p").await.unwrap(), []);
}

#[tokio::test]
async fn when_a_follower_is_lost_only_its_tasks_move() {
    only_the_lost_nodes_tasks_move(false).await;
}

#[tokio::test]
async fn when_the_leader_is_lost_only_its_tasks_move() {
    only_the_lost_nodes_tasks_move(true).await;
}

#[tokio::test]
async fn a_node_that_is_back_within_its_lease_keeps_its_tasks_under_a_new_session() {
    let mut cluster = Cluster::tuned("abc", |config| config.timing.lease *= 10).await;
    cluster.apply("name=p\nshards=6").await;
    let before = cluster.wait_until_balanced(6, 3).await;
    let old = cluster.nodes[1].assignments().session.clone().unwrap();
    cluster.nodes[1].crash().await;
    cluster.nodes[1].config.join.clear();
    cluster.start(1).await;

    let node = &cluster.nodes[1];
    let new = eventually("it has a session", async || node.assignments().session.clone()).await;
    let after = cluster.wait_until_balanced(6, 3).await;
    assert_eq!(owned_by(&after, node), owned_by(&before, node));
    assert_eq!(
        changed(&before, &after),
        owned_by(&before, node),
        "their epochs, and no others, rose"
    );
    assert_eq!(node.worker().unfenced("p").await.unwrap(), [old]);
    let tasks: Vec<_> = node
        .assignments()
        .tasks
        .iter()
        .map(|(key, it)| (key.clone(), it.epoch))
        .collect();
    assert_eq!(node.worker().confirm(&new, &tasks).await.unwrap(), [true; 2]);
}

#[tokio::test]
async fn without_a_quorum_tasks_stop_and_with_it_they_resume_where_they_were() {
    let mut cluster = Cluster::of("abc").await;
    cluster.apply("name=p\nshards=6").await;
    let before = cluster.wait_until_balanced(6, 3).await;
    let leader = cluster.leader().await;
    let others = [(leader + 1) % 3, (leader + 2) % 3];
    for index in others {
        cluster.nodes[index].crash().await;
    }
    let survivor = &cluster.nodes[leader];
    eventually("its tasks stop", async || {
        survivor.assignments().tasks.is_empty().then_some(())
    })
    .await;
    assert!(!survivor.worker().lease_held());
    let refusal = survivor.admin().get_status(GetStatusRequest {}).await.unwrap_err();
    assert!(
        refusal.code() == Code::Unavailable && refusal.message().contains("majority"),
        "{refusal}"
    );

    for index in others {
        cluster.start(index).await;
    }
    let after = cluster.wait_until_balanced(6, 3).await;
    assert!(
        cluster
            .nodes
            .iter()
            .all(|node| owned_by(&after, node) == owned_by(&before, node))
    );
}

#[tokio::test]
async fn all_nodes_restart_at_once_and_on_new_addresses() {
    let mut cluster = Cluster::of("abc").await;
    cluster.apply("name=p\nshards=6").await;
    cluster.wait_until_balanced(6, 3).await;
    for index in 0..3 {
        cluster.nodes[index].crash().await;
    }
    let mut join = Vec::new();
    for index in [2, 0, 1] {
        let config = &mut cluster.nodes[index].config;
        (config.listen, config.zone, config.join) = ("127.0.0.1:0".into(), String::new(), join.clone());
        cluster.start(index).await;
        join = vec![cluster.nodes[index].address.clone()];
    }
    cluster.wait_until_balanced(6, 3).await;
    let listed: Vec<_> = cluster
        .listed()
        .await
        .into_iter()
        .map(|it| (it.id, it.address, it.zone))
        .collect();
    let expected = cluster
        .nodes
        .iter()
        .zip(["a", "b", "c"])
        .map(|(it, zone)| (it.id.clone(), it.address.clone(), zone.into()));
    assert_eq!(listed, expected.collect::<Vec<_>>());
}

#[tokio::test]
async fn a_cluster_of_one_keeps_its_checkpoints_through_a_crash_and_drops_other_pipelines() {
    let mut cluster = Cluster::of("a").await;
    let key = TaskKey::new("p", "s0");
    cluster.apply("name=other\nshards=2").await;
    cluster.nodes[0].member().apply_only("name=p\nshards=1").await.unwrap();
    let (_, epoch) = cluster.wait_until_balanced(1, 1).await["p/s0"];
    cluster.nodes[0]
        .worker()
        .store_checkpoint(&key, epoch, "here".into())
        .await
        .unwrap();

    cluster.nodes[0].crash().await;
    cluster.start(0).await;
    let node = &cluster.nodes[0];
    node.member().apply_only("name=p\nshards=1\nsetting=2").await.unwrap();
    assert_eq!(node.assignments().pipelines["p"].fingerprint, "2");
    assert_eq!(
        node.worker().load_checkpoint(&key).await.unwrap().as_deref(),
        Some("here")
    );

    let refusal = start(config(&node.folder, "a", Vec::new())).await.err().unwrap();
    assert!(refusal.to_string().contains("in use"), "{refusal}");
    cluster.nodes[0].stop().await;
}
