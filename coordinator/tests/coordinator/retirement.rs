//! A source hears of each task whose removal has committed, and of no other.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use tailrace_proto::{ApplyRequest, NodeRequest, PipelineRequest};
use tokio::time::sleep;

use crate::harness::{Cluster, eventually, shards};

/// The leader looks at its tombstones several times in this period.
const SEVERAL_LOOKS: Duration = Duration::from_millis(750);

fn keeping(name: &str, shards: &str) -> String {
    format!("name={name}\nshards={shards}\nkeeps=true")
}

fn request(pipeline: &str) -> PipelineRequest {
    PipelineRequest {
        pipeline: pipeline.into(),
    }
}

async fn delete(cluster: &Cluster, pipeline: &str) {
    cluster.admin().delete_pipeline(request(pipeline)).await.unwrap();
}

async fn wait_for_task_count(cluster: &Cluster, count: usize) {
    eventually("the tasks are gone", async || {
        (cluster.tasks().await.len() == count).then_some(())
    })
    .await;
}

async fn wait_for_calls(cluster: &Cluster, count: usize) {
    let is_called = async || (cluster.parser.retire_calls.load(SeqCst) >= count).then_some(());
    eventually("the source is called", is_called).await;
}

async fn wait_for_retired(cluster: &Cluster, count: usize) -> Vec<String> {
    eventually("the tasks are retired", async || {
        let retired: Vec<_> = cluster.parser.retired.lock().iter().cloned().collect();
        (retired.len() >= count).then_some(retired)
    })
    .await
}

async fn assert_calls_stay_at(cluster: &Cluster, count: usize) {
    sleep(SEVERAL_LOOKS).await;
    assert_eq!(cluster.parser.retire_calls.load(SeqCst), count);
}

#[tokio::test]
async fn a_source_is_called_only_after_the_removal_has_committed() {
    let cluster = Cluster::with_long_leases("a").await;
    cluster.apply(&keeping("p", "2")).await;
    cluster.apply("name=plain\nshards=2").await;
    cluster.wait_until_balanced(4, 1).await;
    cluster.hold_releases(true);
    delete(&cluster, "p").await;
    delete(&cluster, "plain").await;
    assert_calls_stay_at(&cluster, 0).await;

    cluster.parser.is_source_hanging.store(true, SeqCst);
    cluster.hold_releases(false);
    wait_for_calls(&cluster, 2).await;
    let tasks = cluster.tasks().await;
    assert!(tasks.iter().all(|task| task.pipeline != "p"));
    wait_for_task_count(&cluster, 0).await;
    cluster.parser.is_source_hanging.store(false, SeqCst);
    sleep(SEVERAL_LOOKS).await;
    assert_eq!(wait_for_retired(&cluster, 2).await, ["p/s0 on db0", "p/s1 on db1"]);
}

#[tokio::test]
async fn a_move_a_pause_and_a_shard_that_returns_in_time_retire_nothing() {
    let cluster = Cluster::with_long_leases("ab").await;
    *cluster.parser.topology.lock() = Ok(shards(4));
    cluster.apply(&keeping("p", "topology")).await;
    cluster.wait_until_balanced(4, 2).await;
    let node = cluster.nodes[1].id.clone();
    cluster.admin().drain_node(NodeRequest { node }).await.unwrap();
    cluster.wait_until_balanced(4, 1).await;

    *cluster.parser.topology.lock() = Ok(shards(3));
    wait_for_task_count(&cluster, 3).await;
    assert_calls_stay_at(&cluster, 0).await;
    *cluster.parser.topology.lock() = Ok(shards(4));
    cluster.wait_until_balanced(4, 1).await;

    cluster.admin().pause_pipeline(request("p")).await.unwrap();
    let is_paused = async || (cluster.status().await.tasks.get("paused") == Some(&4)).then_some(());
    eventually("the tasks pause", is_paused).await;
    assert_calls_stay_at(&cluster, 0).await;
}

#[tokio::test]
async fn a_shard_that_stays_away_is_retired_after_the_grace_period() {
    let cluster = Cluster::tuned("a", |config| config.timing.retire_grace = Duration::from_millis(300)).await;
    cluster.apply(&keeping("p", "2")).await;
    cluster.wait_until_balanced(2, 1).await;
    cluster.apply(&keeping("p", "1")).await;
    assert_eq!(wait_for_retired(&cluster, 1).await, ["p/s1 on db1"]);
}

#[tokio::test]
async fn a_pipeline_that_run_replaces_is_not_retired() {
    let cluster = Cluster::with_long_leases("a").await;
    let member = cluster.nodes[0].member();
    member.apply_only(&keeping("p", "2")).await.unwrap();
    cluster.wait_until_balanced(2, 1).await;
    member.apply_only(&keeping("q", "1")).await.unwrap();
    cluster.wait_until_balanced(1, 1).await;
    assert_calls_stay_at(&cluster, 0).await;
}

#[tokio::test]
async fn a_task_that_returns_during_the_call_waits_for_its_end() {
    let cluster = Cluster::tuned("a", |config| config.timing.retire_timeout = Duration::from_secs(60)).await;
    cluster.apply(&keeping("p", "1")).await;
    cluster.parser.is_source_hanging.store(true, SeqCst);
    delete(&cluster, "p").await;
    wait_for_calls(&cluster, 1).await;
    cluster.apply(&keeping("p", "1")).await;
    assert_calls_stay_at(&cluster, 1).await;
    assert_eq!(cluster.tasks().await[0].node, None);

    cluster.parser.is_source_hanging.store(false, SeqCst);
    cluster.wait_until_balanced(1, 1).await;
}

#[tokio::test]
async fn a_failing_source_shows_in_the_status_and_is_asked_until_it_succeeds() {
    let cluster = Cluster::with_long_leases("a").await;
    cluster.apply(&keeping("p", "40")).await;
    cluster.parser.is_source_failing.store(true, SeqCst);
    delete(&cluster, "p").await;
    let problem = eventually("the status shows every failure", async || {
        let problems = cluster.status().await.problems;
        problems.into_iter().find(|it| it.state == "removed" && it.tasks == 40)
    })
    .await;
    assert_eq!((problem.pipeline.as_str(), problem.shard.as_str()), ("p", "s0"));
    assert!(problem.problem.unwrap().contains("the server is down"));

    cluster.parser.is_source_failing.store(false, SeqCst);
    wait_for_retired(&cluster, 40).await;
    let is_clear = async || cluster.status().await.problems.is_empty().then_some(());
    eventually("the problem is gone", is_clear).await;
}

#[tokio::test]
async fn the_next_leader_goes_on_with_the_claims_of_a_lost_leader() {
    let mut cluster = Cluster::tuned("abc", |config| config.timing.retire_timeout = Duration::from_secs(2)).await;
    cluster.apply(&keeping("p", "6")).await;
    cluster.wait_until_balanced(6, 3).await;
    cluster.parser.is_source_hanging.store(true, SeqCst);
    delete(&cluster, "p").await;
    wait_for_task_count(&cluster, 0).await;
    wait_for_calls(&cluster, 1).await;
    let leader = cluster.leader().await;
    cluster.nodes[leader].crash().await;
    // Another node answers only once it leads, and by then the lost leader's calls have been dropped.
    assert_ne!(cluster.leader().await, leader);
    assert!(cluster.parser.retired.lock().is_empty());

    cluster.parser.is_source_hanging.store(false, SeqCst);
    assert_eq!(wait_for_retired(&cluster, 6).await.len(), 6);
}

#[tokio::test]
async fn such_a_pipeline_is_refused_until_format_2_is_in_use() {
    let mut cluster = Cluster::empty(|_| {});
    cluster
        .add_as(
            "a",
            tailrace_coordinator::Version {
                name: "0.2.0".into(),
                format: 1,
            },
        )
        .await;
    cluster.apply("name=plain\nshards=1").await;
    let request = ApplyRequest {
        definition: keeping("p", "1"),
        dry_run: false,
    };
    let refusal = cluster.admin().apply(request).await.unwrap_err();
    assert!(
        refusal.message().contains("needs stored format 2; upgrade"),
        "{refusal}"
    );
}
