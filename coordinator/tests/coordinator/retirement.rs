//! A source hears of each task that has stopped and is deleted for good, and of no other.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use tailrace_proto::PipelineRequest;

use crate::harness::{Cluster, eventually, shards};

fn request(pipeline: &str) -> PipelineRequest {
    PipelineRequest {
        pipeline: pipeline.into(),
    }
}

fn retired(cluster: &Cluster) -> Vec<String> {
    cluster.parser.retired.lock().iter().cloned().collect()
}

async fn pause(cluster: &Cluster, pipeline: &str) {
    cluster.admin().pause_pipeline(request(pipeline)).await.unwrap();
    let is_paused = async || {
        let tasks = cluster.tasks().await;
        tasks
            .iter()
            .all(|task| task.pipeline != pipeline || task.state == "paused")
            .then_some(())
    };
    eventually("its tasks pause", is_paused).await;
}

async fn wait_for_task_count(cluster: &Cluster, count: usize) {
    eventually("the tasks are gone", async || {
        (cluster.tasks().await.len() == count).then_some(())
    })
    .await;
}

#[tokio::test]
async fn running_failed_and_paused_tasks_are_retired_before_their_pipeline_is_gone() {
    let cluster = Cluster::with_long_leases("ab").await;
    cluster.make_faulty();
    cluster.apply("name=p\nshards=2").await;
    cluster.apply("name=q\nshards=2").await;
    eventually("s0 fails", async || {
        (cluster.status().await.tasks.get("failed") == Some(&2)).then_some(())
    })
    .await;
    pause(&cluster, "q").await;
    assert!(retired(&cluster).is_empty());

    cluster.admin().delete_pipeline(request("p")).await.unwrap();
    wait_for_task_count(&cluster, 2).await;
    assert_eq!(retired(&cluster), ["p/s0 on db0", "p/s1 on db1"]);
    cluster.admin().delete_pipeline(request("q")).await.unwrap();
    assert_eq!(retired(&cluster)[2..], ["q/s0 on db0", "q/s1 on db1"]);
}

#[tokio::test]
async fn a_shard_that_leaves_its_pipeline_is_retired() {
    let cluster = Cluster::with_long_leases("a").await;
    *cluster.parser.topology.lock() = Ok(shards(3));
    cluster.apply("name=p\nshards=3").await;
    cluster.apply("name=q\nshards=topology").await;
    cluster.wait_until_balanced(6, 1).await;

    *cluster.parser.topology.lock() = Ok(shards(2));
    cluster.apply("name=p\nshards=2").await;
    wait_for_task_count(&cluster, 4).await;
    assert_eq!(retired(&cluster), ["p/s2 on db2", "q/s2 on db2"]);

    pause(&cluster, "p").await;
    pause(&cluster, "q").await;
    *cluster.parser.topology.lock() = Ok(shards(1));
    cluster.apply("name=p\nshards=1").await;
    wait_for_task_count(&cluster, 2).await;
    assert_eq!(
        retired(&cluster),
        ["p/s1 on db1", "p/s2 on db2", "q/s1 on db1", "q/s2 on db2"]
    );
}

#[tokio::test]
async fn a_source_that_hangs_holds_a_deletion_for_seconds_and_hears_of_it_afterwards() {
    let cluster = Cluster::with_long_leases("a").await;
    cluster.apply("name=p\nshards=200").await;
    cluster.wait_until_balanced(200, 1).await;
    cluster.parser.is_source_hanging.store(true, SeqCst);

    let started = Instant::now();
    cluster.admin().delete_pipeline(request("p")).await.unwrap();
    wait_for_task_count(&cluster, 0).await;
    assert!(started.elapsed() < Duration::from_secs(10), "{:?}", started.elapsed());
    let calls = cluster.parser.retire_calls.load(SeqCst);
    assert!(
        (1..200).contains(&calls),
        "only some of the calls may be under way, not {calls}"
    );

    cluster.parser.is_source_hanging.store(false, SeqCst);
    eventually("all are retired", async || {
        (retired(&cluster).len() == 200).then_some(())
    })
    .await;
}

#[tokio::test]
async fn the_next_leader_retires_what_a_lost_leader_could_not() {
    let mut cluster = Cluster::of("abc").await;
    cluster.apply("name=p\nshards=6").await;
    cluster.wait_until_balanced(6, 3).await;
    let leader = cluster.leader().await;
    cluster.parser.is_source_hanging.store(true, SeqCst);

    cluster.admin().delete_pipeline(request("p")).await.unwrap();
    eventually("the source is called", async || {
        (cluster.parser.retire_calls.load(SeqCst) > 0).then_some(())
    })
    .await;
    cluster.nodes[leader].crash().await;
    assert!(retired(&cluster).is_empty());

    cluster.parser.is_source_hanging.store(false, SeqCst);
    eventually("all are retired", async || (retired(&cluster).len() == 6).then_some(())).await;
}
