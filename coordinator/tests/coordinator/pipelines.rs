//! These tests use the admin API on pipelines and tasks.

use tailrace_coordinator::{MAX_DEFINITION_BYTES, TaskKey};
use tailrace_proto::*;
use tonic::Code;

use crate::harness::{Cluster, changed, eventually, shards};

fn pipeline_p() -> PipelineRequest {
    PipelineRequest { pipeline: "p".into() }
}

#[tokio::test]
async fn apply_shows_what_changes_and_touches_nothing_else() {
    let cluster = Cluster::of("ab").await;
    let first = "name=p\nshards=4\nsecret=hunter2";
    let plan = cluster
        .admin()
        .apply(ApplyRequest {
            definition: first.into(),
            dry_run: true,
        })
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        (plan.action.as_str(), plan.applied, plan.shards_added.len()),
        ("create", false, 4)
    );
    assert!(cluster.tasks().await.is_empty());

    cluster.apply(first).await;
    let before = cluster.wait_until_balanced(4, 2).await;
    assert_eq!(cluster.apply(first).await.action, "none");
    let plan = cluster.apply("name=p\nshards=5\nsecret=hunter3\nlimit=1").await;
    assert_eq!(
        (plan.tasks_restarted, &plan.shards_added[..]),
        (0, &["s4".to_owned()][..])
    );
    assert!(
        plan.diff.contains("+limit=1") && !plan.diff.contains("hunter"),
        "{}",
        plan.diff
    );
    assert_eq!(changed(&before, &cluster.wait_until_balanced(5, 2).await), ["p/s4"]);
    let has_edit = async || {
        cluster.nodes[1].assignments().pipelines["p"]
            .definition
            .contains("limit")
            .then_some(())
    };
    eventually("the edit reaches the node", has_edit).await;

    let plan = cluster.apply("name=p\nshards=4\nsetting=1").await;
    assert_eq!((plan.tasks_restarted, plan.shards_removed), (4, vec!["s4".to_owned()]));
    assert_eq!(cluster.wait_until_balanced(4, 2).await, before);
}

#[tokio::test]
async fn bad_requests_are_refused_with_their_cause() {
    let cluster = Cluster::of("ab").await;
    let apply = async |definition| {
        cluster
            .admin()
            .apply(ApplyRequest {
                definition,
                dry_run: false,
            })
            .await
            .unwrap_err()
    };
    assert_eq!(apply("shards=1".into()).await.message(), "it has no name");
    assert!(
        apply("x".repeat(MAX_DEFINITION_BYTES + 1))
            .await
            .message()
            .contains("4 MiB")
    );
    assert_eq!(
        apply("x".repeat(MAX_DEFINITION_BYTES * 2)).await.code(),
        Code::OutOfRange
    );
    assert_eq!(
        cluster.admin().pause_pipeline(pipeline_p()).await.unwrap_err().code(),
        Code::NotFound
    );
    let request = ListTasksRequest {
        states: vec!["runing".into()],
        ..Default::default()
    };
    assert!(
        cluster
            .admin()
            .list_tasks(request)
            .await
            .unwrap_err()
            .message()
            .contains("running")
    );
}

#[tokio::test]
async fn a_paused_task_keeps_its_position_and_a_deleted_pipeline_goes() {
    let cluster = Cluster::of("ab").await;
    cluster.apply("name=p\nshards=2").await;
    cluster.wait_until_balanced(2, 2).await;
    let reset = |position: &str| ResetPositionRequest {
        pipeline: "p".into(),
        shard: "s1".into(),
        position: position.into(),
        keep_log: false,
    };
    assert_eq!(
        cluster.admin().reset_position(reset("x")).await.unwrap_err().code(),
        Code::InvalidArgument
    );
    cluster.admin().reset_position(reset("7")).await.unwrap();
    let is_at_seven = async || {
        let selector = TaskSelector {
            pipeline: "p".into(),
            shard: Some("s1".into()),
        };
        let positions = cluster
            .admin()
            .list_positions(selector)
            .await
            .unwrap()
            .into_inner()
            .positions;
        (positions[0].position.as_deref() == Some("at 7")).then_some(())
    };
    eventually("the reset shows", is_at_seven).await;

    cluster.admin().pause_pipeline(pipeline_p()).await.unwrap();
    eventually("all pause", async || {
        cluster
            .tasks()
            .await
            .iter()
            .all(|it| it.state == "paused")
            .then_some(())
    })
    .await;
    assert!(is_at_seven().await.is_some() && cluster.status().await.healthy);
    cluster.admin().resume_pipeline(pipeline_p()).await.unwrap();
    cluster.wait_until_balanced(2, 2).await;

    cluster.admin().delete_pipeline(pipeline_p()).await.unwrap();
    eventually("it is gone", async || {
        cluster.status().await.pipelines.is_empty().then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_failed_task_is_shown_and_it_alone_is_restarted() {
    let cluster = Cluster::of("a").await;
    cluster.make_faulty();
    cluster.apply("name=p\nshards=3").await;
    let status = eventually("it fails", async || {
        Some(cluster.status().await).filter(|it| it.tasks.get("running") == Some(&2))
    })
    .await;
    assert_eq!((status.healthy, status.max_lag_seconds), (false, Some(1.5)));
    assert_eq!(status.problems[0].problem.as_deref(), Some("the binlog is purged"));
    let kinds: Vec<_> = cluster.tasks().await.into_iter().map(|task| task.error_kind).collect();
    assert_eq!(kinds, [Some("log_gap".to_owned()), None, None]);

    let request = RestartTasksRequest {
        pipeline: "p".into(),
        shard: None,
        only_failed: true,
    };
    assert_eq!(
        cluster
            .admin()
            .restart_tasks(request)
            .await
            .unwrap()
            .into_inner()
            .shards,
        ["s0"]
    );
    cluster.wait_until_balanced(3, 1).await;

    let request = CopyRequest {
        pipeline: "p".into(),
        table: "shop.orders".into(),
        shard: Some("s2".into()),
    };
    cluster.admin().copy(request).await.unwrap();
    let copies = |shard| {
        cluster.nodes[0].assignments().tasks[&TaskKey::new("p", shard)]
            .copies
            .clone()
    };
    eventually("the task is asked to copy", async || copies("s2").remove("shop.orders")).await;
    assert!(copies("s1").is_empty());
}

#[tokio::test]
async fn shards_follow_the_topology_unless_it_is_empty_or_unreachable() {
    let cluster = Cluster::of("a").await;
    *cluster.parser.topology.lock() = Ok(shards(3));
    cluster.apply("name=p\nshards=topology").await;
    let before = cluster.wait_until_balanced(3, 1).await;

    for (reading, warning) in [
        (Ok(shards(0)), "no shards"),
        (Err("connection refused".to_owned()), "connection refused"),
    ] {
        *cluster.parser.topology.lock() = reading;
        eventually("it warns", async || {
            cluster
                .status()
                .await
                .warnings
                .into_iter()
                .find(|it| it.contains(warning))
        })
        .await;
        assert_eq!(cluster.wait_until_balanced(3, 1).await, before);
    }
    *cluster.parser.topology.lock() = Ok(shards(2));
    assert!(changed(&before, &cluster.wait_until_balanced(2, 1).await).is_empty());
    assert!(cluster.status().await.warnings.is_empty());
}
