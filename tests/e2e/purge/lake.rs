//! These tests read the tables with pyiceberg and DuckDB.

use std::path::PathBuf;

use testbed::kafka::AWS_SECRET;
use testbed::lake::{Gate, Lake, LakeTable, Seaweed};
use testbed::machine::unique;
use testbed::{Cluster, MySql, Pipeline};

use super::{Fleet, assert_nothing_is_left, items, purge, stored_state, wait_until_streaming};
use crate::scene::small_table;

const ROWS: &str = "SELECT concat(_shard, ' ', id) FROM t ORDER BY 1";

fn sequences(table: &LakeTable) -> Vec<i64> {
    let rows = table.scan("true").unwrap();
    Vec::from_iter(
        rows.iter()
            .map(|row| row["_sequence"].as_str().unwrap().parse().unwrap()),
    )
}

/// This function makes a file that no snapshot has, as a node does that dies before it hands in its plan. The start of
/// a file's name says who wrote it.
fn leave_scratch(table: &LakeTable, is_own: bool) -> PathBuf {
    let mut files = std::fs::read_dir(table.folder().join("data")).unwrap();
    let written = files.next().unwrap().unwrap();
    let name = written.file_name().into_string().unwrap();
    let start = if is_own { &name[..13] } else { "00000000-0000" };
    let scratch = written
        .path()
        .with_file_name(format!("{start}-4000-8000-000000000000.parquet"));
    std::fs::copy(written.path(), &scratch).unwrap();
    scratch
}

/// This function returns the nameless files in its data folder that the first node has open.
fn open_scratch(cluster: &Cluster) -> Vec<String> {
    let node = &cluster.nodes[0];
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", node.tailrace.process.pid())).unwrap();
    let files = descriptors.filter_map(|it| std::fs::read_link(it.ok()?.path()).ok());
    let files = files.map(|it| it.display().to_string());
    files
        .filter(|it| it.starts_with(&node.data_dir) && it.ends_with("(deleted)"))
        .collect()
}

#[test]
fn a_purge_removes_only_its_own_scratch_and_the_next_pipeline_ends_equal_with_higher_sequences() {
    let (lake, (mut session, pipeline)) = (Lake::folder(), small_table(MySql::shared()));
    let (pipeline, mut cluster) = (&lake.take(pipeline, "upsert"), Cluster::start(1));
    let table = lake.table(pipeline.database(), "t");
    session.run("INSERT INTO t VALUES (1, 1)");
    cluster.apply(pipeline);
    table.wait_until_mirrors(&[MySql::shared()]);
    assert!(!open_scratch(&cluster).is_empty(), "the mirror has an index");
    cluster.admin(&["delete", pipeline.name()]).succeeded();
    let [own, foreign] = [true, false].map(|is_own| leave_scratch(&table, is_own));
    let reached = sequences(&table).into_iter().max().unwrap();

    let preview = purge(&mut cluster, pipeline, &["--dry-run"]).succeeded();
    assert!(own.exists() && stored_state(&mut cluster).contains("target_ids"));
    let purged = purge(&mut cluster, pipeline, &["--yes"]).succeeded();
    super::assert_is_as_previewed(&purged, &preview);
    assert_eq!((own.exists(), foreign.exists()), (false, true));
    assert!(!stored_state(&mut cluster).contains("target_ids"));
    testbed::wait::until("the node has no scratch", || open_scratch(&cluster).is_empty());
    table.wait_until_mirrors(&[MySql::shared()]);
    assert_nothing_is_left(&mut cluster, pipeline, &[]);

    session.run("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (2, 2)");
    cluster.apply(pipeline);
    table.wait_until_mirrors(&[MySql::shared()]);
    assert!(sequences(&table).iter().all(|it| *it > reached));

    let mut successor = Cluster::start(1);
    cluster.admin(&["delete", pipeline.name()]).succeeded();
    session.run("INSERT INTO t VALUES (3, 3)");
    successor.apply(pipeline);
    table.wait_until_mirrors(&[MySql::shared()]);
    let purged = purge(&mut cluster, pipeline, &["--yes"]).succeeded();
    assert!(items(&purged, "kept", "scratch")[0].contains("taken the pipeline over"));
}

#[test]
fn a_mirror_loses_a_retired_shard_s_rows_while_the_other_goes_on_and_gets_them_back_if_it_returns() {
    for format_version in [2, 3] {
        let (lake, mut fleet, mut cluster) = (Lake::folder(), Fleet::new([&[1, 2], &[1, 3]]), Cluster::start(1));
        let pipeline = lake.take(fleet.first_alone.clone(), "upsert");
        let pipeline = &pipeline.set("sink", "format_version", format_version);
        let table = lake.table(pipeline.database(), "t");
        fleet.run_and_retire(&mut cluster, pipeline);
        table.wait_for(ROWS, &["s1 1", "s1 2", "s2 1", "s2 3"]);

        fleet.sessions[0].run("UPDATE t SET v = 5; INSERT INTO t VALUES (4, 1)");
        let purged = purge(&mut cluster, pipeline, &["--shard", "s2", "--yes"]).succeeded();
        assert_eq!(items(&purged, "removed", ""), ["2", "1"], "{purged}");
        fleet.sessions[0].run("DELETE FROM t WHERE id = 2");
        table.wait_until_mirrors(&MySql::shared_pair()[..1]);
        assert_nothing_is_left(&mut cluster, pipeline, &["--shard", "s2"]);

        fleet.second.set_refusing(false);
        cluster.apply(&fleet.with_second(pipeline));
        table.wait_until_mirrors(&MySql::shared_pair());
    }
}

#[test]
fn a_log_keeps_a_retired_shard_s_changes_and_says_so() {
    let (lake, fleet, mut cluster) = (Lake::folder(), Fleet::new([&[1], &[1]]), Cluster::start(1));
    let pipeline = &lake.take(fleet.first_alone.clone(), "append");
    fleet.run_and_retire(&mut cluster, pipeline);
    let purged = cluster.admin(&["purge", pipeline.name(), "--shard", "s2", "--yes"]);
    assert_eq!(purged.status.code(), Some(4), "{purged}");
    purged.said(&["Could not remove", "a log keeps every change", "query engine"]);
    lake.table(pipeline.database(), "t").wait_for(ROWS, &["s1 1", "s2 1"]);
}

#[test]
fn rows_that_may_be_those_of_another_pipeline_s_shard_of_the_same_name_stay() {
    let (lake, fleet, mut cluster) = (Lake::folder(), Fleet::new([&[1], &[1]]), Cluster::start(1));
    let pipeline = &lake.take(fleet.first_alone.clone(), "upsert");
    fleet.run_and_retire(&mut cluster, pipeline);
    let neighbour = Pipeline::new(&unique("p"), pipeline.database()).shard("s2", &[MySql::shared_pair()[1].address()]);
    cluster.apply(&lake.take(neighbour.clone(), "upsert"));
    wait_until_streaming(&mut cluster, &neighbour, 1);
    let purged = purge(&mut cluster, pipeline, &["--shard", "s2", "--yes"]).failed();
    assert!(items(&purged, "left", "rows")[0].contains(neighbour.name()), "{purged}");
    lake.table(pipeline.database(), "t").wait_for(ROWS, &["s1 1", "s2 1"]);
}

#[test]
fn a_commit_that_reaches_the_catalog_after_a_purge_has_removed_its_files_is_refused() {
    let (gate, lake) = (Gate::start("token", &[]), Seaweed::shared().lake());
    let ((mut session, pipeline), mut cluster) = (small_table(MySql::shared()), Cluster::start(1));
    let pipeline = lake.take(pipeline, "upsert").set("sink.catalog", "uri", &*gate.uri);
    let pipeline = &pipeline.set("sink.catalog", "token", AWS_SECRET);
    let table = lake.table(pipeline.database(), "t");
    cluster.apply(pipeline);
    table.wait_until_mirrors(&[MySql::shared()]);
    gate.hold();
    session.run("INSERT INTO t VALUES (1, 1)");
    testbed::wait::until("the commit is held", || gate.is_holding_one());
    cluster.admin(&["delete", pipeline.name()]).succeeded();
    gate.open();

    let purged = purge(&mut cluster, pipeline, &["--yes"]).succeeded();
    assert_eq!(items(&purged, "removed", "scratch").len(), 1, "{purged}");
    assert_eq!(gate.deliver(), 0);
    assert_eq!(table.scan("true").unwrap().len(), 1);
    cluster.apply(pipeline);
    table.wait_until_mirrors(&[MySql::shared()]);
}
