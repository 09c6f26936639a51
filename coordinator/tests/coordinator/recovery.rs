//! In these tests, a quorum is lost for good.

use tailrace_coordinator::{TaskKey, recovery};
use tailrace_proto::BackupRequest;

use crate::harness::*;

async fn survives(from_backup: bool) {
    let mut cluster = Cluster::of("abc").await;
    cluster.apply("name=p\nshards=6").await;
    let (key, before) = (TaskKey::new("p", "s0"), cluster.wait_until_balanced(6, 3).await);
    cluster.nodes[0]
        .worker()
        .store_checkpoint(&key, before["p/s0"].1, "here".into())
        .await
        .unwrap();
    let backup = cluster
        .admin()
        .backup(BackupRequest {})
        .await
        .unwrap()
        .into_inner()
        .backup;
    let (survivor, old_cluster) = (cluster.leader().await, cluster.status().await.cluster);
    let folder = cluster.nodes[survivor].folder.path().to_owned();
    assert!(
        recovery::recover(&folder, false)
            .unwrap_err()
            .to_string()
            .contains("in use")
    );
    for node in &mut cluster.nodes {
        node.crash().await;
    }

    if from_backup {
        assert!(
            recovery::restore(&folder, &backup)
                .unwrap_err()
                .to_string()
                .contains("new folder")
        );
        std::fs::remove_dir_all(&folder).unwrap();
        assert!(recovery::restore(&folder, &backup[..backup.len() / 2]).is_err());
        recovery::restore(&folder, &backup).unwrap();
    } else {
        recovery::recover(&folder, false).unwrap();
    }
    cluster.nodes[survivor].config.join.clear();
    cluster.start(survivor).await;
    let after = cluster.wait_until_balanced(6, 1).await;
    assert!(after.iter().all(|(task, (_, epoch))| *epoch > before[task].1));
    assert_ne!(cluster.status().await.cluster, old_cluster);

    cluster.add("b").await;
    cluster.add("c").await;
    cluster.wait_for_nodes(3, 3).await;
    cluster.nodes[survivor].stop().await;
    cluster.wait_until_balanced(6, 2).await;
    let worker = cluster.up().next().unwrap().worker();
    assert_eq!(worker.load_checkpoint(&key).await.unwrap().as_deref(), Some("here"));
    assert_eq!(worker.unfenced("p").await.unwrap().len(), 3 + 1);
}

#[tokio::test]
async fn a_survivor_becomes_a_new_cluster() {
    survives(false).await;
}

#[tokio::test]
async fn a_backup_becomes_a_new_cluster() {
    survives(true).await;
}
