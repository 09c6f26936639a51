use metrics_exporter_prometheus::PrometheusBuilder;
use tailrace_proto::NodeRequest;

use crate::harness::{Cluster, eventually};

#[tokio::test]
async fn the_leader_counts_intended_and_running_tasks_and_moves() {
    // The recorder is the whole process's, so this cluster has zones that no other test uses.
    let recorder = PrometheusBuilder::new().install_recorder().unwrap();
    let cluster = Cluster::of("xy").await;
    cluster.apply("name=p\nshards=4").await;
    cluster.wait_until_balanced(4, 2).await;
    cluster.make_faulty();
    cluster
        .admin()
        .drain_node(NodeRequest {
            node: cluster.nodes[1].id.clone(),
        })
        .await
        .unwrap();

    for line in [
        r#"tailrace_raft_is_leader{zone="x"} 1"#,
        r#"tailrace_raft_is_leader{zone="y"} 0"#,
        r#"tailrace_tasks_intended{pipeline="p",zone="x"} 4"#,
        r#"tailrace_tasks_running{pipeline="p",zone="x"} 3"#,
        r#"tailrace_tasks{pipeline="p",state="failed",zone="x"} 1"#,
        r#"tailrace_task_moves_total{reason="drain",zone="x"} 2"#,
        r#"tailrace_task_moves_total{reason="drain",zone="y"} 0"#,
    ] {
        eventually(line, async || {
            recorder.render().lines().any(|it| it == line).then_some(())
        })
        .await;
    }
}
