use std::path::Path;

use testbed::lake::{Lake, LakeAudit};
use testbed::mysql::numbers;
use testbed::{Load, MySql, Tailrace, wait};

use super::Scene;

fn files(folder: &Path) -> Vec<String> {
    std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

fn count(summary: &serde_json::Value, what: &str) -> usize {
    summary[what].as_str().unwrap().parse().unwrap()
}

#[test]
fn files_and_snapshots_level_off_and_only_our_own_orphans_go() {
    let mut load = Load::create("lake", &[MySql::shared()], 2000);
    let [(kept, _keeper), (unkept, _idler)] = [true, false].map(|is_on| {
        let lake = Lake::folder();
        let pipeline =
            lake.take(load.pipeline().from(&[MySql::shared()]), "upsert")
                .set("sink", "commit_interval", "300ms");
        let pipeline = pipeline
            .set("sink.upkeep", "keep_snapshots", "3s")
            .set("sink.upkeep", "orphan_age", "10s");
        let switches = ["compact", "merge_manifests", "expire_snapshots", "remove_orphans"];
        let pipeline = switches
            .iter()
            .fold(pipeline, |it, switch| it.set("sink.upkeep", switch, is_on));
        (
            LakeAudit::new(lake.table(load.database(), "accounts"), "upsert"),
            Tailrace::run(&pipeline),
        )
    });
    wait::until("both have committed", || {
        kept.progress().0 > 0 && unkept.progress().0 > 0
    });
    load.start();
    let [orphans, foreign] = [true, false].map(|is_ours| {
        [&kept, &unkept].map(|audit| {
            let data = audit.table.folder().join("data");
            let own = files(&data)
                .into_iter()
                .find(|name| name.ends_with(".parquet"))
                .unwrap();
            let path = data.join(if is_ours {
                format!("{}-left.parquet", &own[..18])
            } else {
                "theirs.parquet".into()
            });
            std::fs::write(&path, "").map(|()| path).unwrap()
        })
    });
    wait::until("the orphan is gone", || !orphans[0].exists());
    wait::until("there have been many commits", || unkept.table.summaries().len() >= 50);
    load.stop();
    assert!(orphans[1].exists() && foreign.iter().all(|path| path.exists()));
    for audit in [&kept, &unkept] {
        assert_eq!(audit.faults_once_settled(&load.truth(), wait::PATIENCE), []);
    }

    assert!(
        unkept
            .table
            .summaries()
            .iter()
            .all(|summary| summary["operation"] != "replace")
    );
    let (tidy, untidy) = (
        kept.table.summaries().pop().unwrap(),
        unkept.table.summaries().pop().unwrap(),
    );
    assert!(
        count(&tidy, "total-data-files") <= 16 && count(&tidy, "total-delete-files") <= 16,
        "{tidy}"
    );
    assert!(count(&untidy, "total-delete-files") > 30, "{untidy}");
    wait::eventually("only the last snapshot's files are left", || {
        let (summaries, data) = (kept.table.summaries(), files(&kept.table.folder().join("data")));
        let live = count(&summaries[0], "total-data-files") + count(&summaries[0], "total-delete-files");
        let manifests = files(&kept.table.folder().join("metadata"))
            .iter()
            .filter(|it| it.ends_with(".avro"))
            .count();
        let is_tidy = summaries.len() == 1 && data.len() == live + 1 && manifests <= 25;
        if is_tidy {
            Ok(())
        } else {
            Err(format!(
                "{} snapshots, {manifests} manifests, {live} of {data:?}",
                summaries.len()
            ))
        }
    });
    assert_eq!(kept.faults_once_settled(&load.truth(), wait::PATIENCE), []);
}

#[test]
fn rows_that_die_while_their_file_is_compacted_stay_dead() {
    let rows = format!(
        "INSERT INTO t SELECT n, 0, CONCAT(RANDOM_BYTES(1000), RANDOM_BYTES(1000)) FROM {}",
        numbers(10_000)
    );
    let mut scene = Scene::new(
        "upsert",
        &format!("CREATE TABLE t (id INT PRIMARY KEY, v INT, b BLOB); {rows}"),
    );
    // A compaction of this size goes on beside the commits.
    let pipeline =
        scene
            .pipeline
            .clone()
            .set("sink", "commit_interval", "100ms")
            .set("sink.upkeep", "file_size", "64MiB");
    let (_tailrace, table) = (Tailrace::run(&pipeline), scene.table("t"));
    table.wait_for("SELECT count(*) FROM t", &["10000"]);
    let mut round = 0;
    wait::eventually("a compaction has had to delete rows of its own file", || {
        round += 1;
        // Other rows change each time, so that every round wears out the files of the last and starts a compaction.
        scene
            .session
            .run(&format!("UPDATE t SET v = v + 1 WHERE RAND({round}) < 0.3"));
        for step in 0..40 {
            scene.session.run(&format!(
                "DELETE FROM t WHERE id = {}",
                (round * 40 + step) * 7919 % 10_000
            ));
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        if table.dead_in_compacted_files()? > 0 {
            Ok(())
        } else {
            Err(format!("none in {round} rounds"))
        }
    });
    let sums = "SELECT count(*), sum(id), sum(id * v) FROM t";
    table.wait_for(sums, &[&scene.session.rows(sums)[0].join(" ")]);
}

#[test]
fn manifests_from_before_and_after_a_column_was_widened_merge() {
    let mut scene = Scene::new("upsert", "CREATE TABLE t (id INT PRIMARY KEY, part INT, v INT)");
    let pipeline = scene
        .pipeline
        .clone()
        .set("sink", "partition_by", ["part"])
        .set("sink.upkeep", "compact", false);
    let (_tailrace, table) = (Tailrace::run(&pipeline), scene.table("t"));
    // The narrow manifest is the smallest, and so leads the merge.
    scene.step("INSERT INTO t VALUES (0, 0, -7)");
    scene.session.run("ALTER TABLE t MODIFY v BIGINT");
    for id in 1..=8 {
        scene.step(&format!("INSERT INTO t VALUES ({id}, 0, {id} << 40), (-{id}, 1, {id})"));
    }
    let manifests = format!(
        "SELECT count(DISTINCT manifest_path) < 8 FROM iceberg_metadata('{}')",
        table.folder().display()
    );
    table.wait_for(&manifests, &["1"]);
    // The reader skips files by their bounds.
    for (filter, id) in [("v < 0", "0"), ("v == 1099511627776", "1")] {
        assert_eq!(
            Vec::from_iter(table.scan(filter).unwrap().iter().map(|row| row["id"].clone())),
            [id]
        );
    }
}
