//! These tests rehearse rolling upgrades, with members that pose as the next release.

use std::time::Duration;

use tailrace_coordinator::{Member, TaskKey, TaskReport, Version, endpoint, recovery};
use tailrace_proto::{AcceptRequest, BackupRequest, NodeRequest, Notices, TableState, admin_client::AdminClient};
use tempfile::TempDir;

use crate::harness::{Cluster, config, eventually, start};

fn next() -> Version {
    Version {
        name: "99.0.0".into(),
        format: Version::current().format + 1,
    }
}

async fn restart_as(cluster: &mut Cluster, index: usize, version: Version) {
    cluster.nodes[index].stop().await;
    cluster.nodes[index].version = version;
    cluster.start(index).await;
    eventually("it holds a lease", async || {
        cluster.nodes[index].worker().lease_held().then_some(())
    })
    .await;
}

/// This function requires that the format stays as it is, for several of the leader's looks, and that `status` names
/// the node.
async fn assert_held_back_by(cluster: &Cluster, index: usize) {
    let warning = format!(
        "stored format {} waits for node {}",
        next().format,
        cluster.nodes[index].id
    );
    let is_named = async || {
        cluster
            .status()
            .await
            .warnings
            .iter()
            .any(|it| it.contains(&warning))
            .then_some(())
    };
    eventually(&warning, is_named).await;
    tokio::time::sleep(Duration::from_millis(1500)).await;
    assert_eq!(cluster.status().await.format, Version::current().format);
    assert!(cluster.up().all(|node| node.worker().format() < next().format));
}

async fn wait_for_next_format(cluster: &Cluster) {
    let is_in_use = async || {
        cluster
            .up()
            .all(|node| node.worker().format() == next().format)
            .then_some(())
    };
    eventually("every node writes the new format", is_in_use).await;
}

#[tokio::test]
async fn a_new_format_is_used_once_all_nodes_read_it_and_then_older_releases_are_refused() {
    let mut cluster = Cluster::of("abc").await;
    cluster.apply("name=p\nshards=6").await;
    restart_as(&mut cluster, 0, next()).await;
    restart_as(&mut cluster, 0, Version::current()).await;
    for index in [0, 1] {
        restart_as(&mut cluster, index, next()).await;
    }
    cluster.wait_until_balanced(6, 3).await;
    let versions: Vec<_> = cluster
        .listed()
        .await
        .into_iter()
        .map(|node| node.version.unwrap())
        .collect();
    assert_eq!(versions, [next().name, next().name, Version::current().name]);
    assert!(
        cluster
            .status()
            .await
            .warnings
            .iter()
            .any(|it| it.contains("different versions"))
    );
    assert_held_back_by(&cluster, 2).await;

    restart_as(&mut cluster, 2, next()).await;
    wait_for_next_format(&cluster).await;
    cluster.wait_until_balanced(6, 3).await;
    let status = cluster.status().await;
    assert_eq!((status.format, status.warnings), (next().format, Vec::new()));

    let advice = format!("reads up to {}; upgrade it", Version::current().format);
    let assert_refused = |error: anyhow::Error| assert!(format!("{error:#}").contains(&advice), "{error:#}");
    let folder = TempDir::new().unwrap();
    let newcomer = start(config(&folder, "d", vec![cluster.nodes[0].address.clone()]))
        .await
        .unwrap();
    assert_refused(newcomer.failed().await);
    assert_eq!(cluster.listed().await.len(), 3);

    let backup = eventually("a backup is taken", async || {
        cluster.admin().backup(BackupRequest {}).await.ok()
    })
    .await;
    assert_refused(recovery::restore(TempDir::new().unwrap().path(), &backup.into_inner().backup).unwrap_err());

    let leader = cluster.leader().await;
    cluster.nodes[leader].stop().await;
    assert_refused(start(cluster.nodes[leader].config.clone()).await.err().unwrap());
}

#[tokio::test]
async fn a_node_that_is_down_holds_a_new_format_back_until_it_is_removed() {
    let mut cluster = Cluster::of("ab").await;
    cluster.nodes[1].stop().await;
    cluster.wait_for_nodes(1, 1).await;
    restart_as(&mut cluster, 0, next()).await;
    assert_held_back_by(&cluster, 1).await;

    cluster
        .admin()
        .remove_node(NodeRequest {
            node: cluster.nodes[1].id.clone(),
        })
        .await
        .unwrap();
    wait_for_next_format(&cluster).await;
}

#[tokio::test]
async fn the_format_outlasts_the_log_entry_that_raised_it() {
    let mut cluster = Cluster::tuned("a", |config| config.timing.snapshot_every = 4).await;
    restart_as(&mut cluster, 0, next()).await;
    wait_for_next_format(&cluster).await;
    for limit in 0..20 {
        cluster.apply(&format!("name=p\nshards=1\nlimit={limit}")).await;
    }
    // The new node joins from a snapshot.
    let folder = TempDir::new().unwrap();
    let joining = config(&folder, "b", vec![cluster.nodes[0].address.clone()]);
    let member = Member::start_as(next(), joining.clone(), cluster.parser.clone(), Default::default());
    let member = member.await.unwrap();
    let has_entries = async || {
        cluster
            .apply(&format!("name=p\nshards=1\nlimit={}", rand::random::<u64>()))
            .await;
        (member.log_written().entries > 0).then_some(())
    };
    eventually("it follows the log", has_entries).await;
    member.abort().await;
    assert!(format!("{:#}", start(joining).await.err().unwrap()).contains("upgrade it"));

    // The other node is down, so the format could not be raised anew.
    cluster.wait_for_nodes(1, 1).await;
    restart_as(&mut cluster, 0, next()).await;
    assert_eq!(cluster.status().await.format, next().format);
}

#[tokio::test]
async fn table_states_reach_the_log_only_once_no_node_is_of_format_1() {
    let (folder, parser) = (TempDir::new().unwrap(), Cluster::of("a").await.parser.clone());
    let first = Version {
        name: "0.2.0".into(),
        format: 1,
    };
    let member = Member::start_as(first, config(&folder, "a", Vec::new()), parser, Default::default())
        .await
        .unwrap();
    member.apply_only("name=p\nshards=1").await.unwrap();
    let (key, mut assignments) = (TaskKey::new("p", "s0"), member.worker().assignments());
    let epoch = assignments
        .wait_for(|it| it.tasks.contains_key(&key))
        .await
        .unwrap()
        .tasks[&key]
        .epoch;
    let tables = vec![TableState {
        table: "d.t".into(),
        state: "diverged".into(),
        ..TableState::default()
    }];
    let notices = Notices {
        tables,
        table_counts: [("diverged".into(), 1)].into(),
        warnings: Vec::new(),
    };
    member.worker().report(
        &key,
        epoch,
        TaskReport {
            notices: Some(notices.into()),
            ..TaskReport::default()
        },
    );

    let mut admin = AdminClient::new(endpoint(&member.address().to_string(), None).unwrap().connect_lazy());
    let request = AcceptRequest {
        pipeline: "p".into(),
        table: "d.t".into(),
        shard: None,
    };
    let is_refused = async || {
        admin
            .accept(request.clone())
            .await
            .err()
            .filter(|it| it.message().contains("format 2"))
    };
    eventually("accept names the format that it needs", is_refused).await;
    let backup = admin.backup(BackupRequest {}).await.unwrap().into_inner().backup;
    assert!(!String::from_utf8(backup).unwrap().contains("d.t"));
}
