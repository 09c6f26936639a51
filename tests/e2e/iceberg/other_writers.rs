//! Iceberg's Java library compacts, expires, deletes and alters beside Tailrace's commits, as Spark or Flink would.

use serde_json::json;
use testbed::lake::{Content, Lake, LakeAudit, LakeTable, Seaweed, Work, source_rows};
use testbed::mysql::numbers;
use testbed::{Load, MySql, Pipeline, Tailrace, wait};

use super::{Scene, fold_query};
use crate::scene::wait_until_verified;

const COMPACT_ALL: Work = Work::Compact {
    every: 1,
    keeps_sequence: false,
};

fn start(load: &Load, lake: &Lake, mode: &str) -> (Pipeline, LakeAudit, Tailrace) {
    let pipeline = lake
        .take(load.pipeline().from(&[MySql::shared()]), mode)
        .set("sink", "table", format!("{{database}}.{mode}"))
        .set("sink.upkeep", "file_size", "64KiB");
    let audit = LakeAudit::new(lake.table(load.database(), mode), mode).in_java_too();
    let tailrace = Tailrace::run(&pipeline);
    wait::until("the copy is committed", || audit.progress().0 > 0);
    (pipeline, audit, tailrace)
}

#[track_caller]
fn wait_for_our_commit(audit: &LakeAudit) {
    let added = audit.progress().0;
    wait::until("Tailrace commits", || audit.progress().0 > added);
}

/// A commit of Tailrace's lands in the middle of the first try. Work that conflicts is done again in a short rest of
/// the load, since it might never win otherwise.
#[track_caller]
fn commit_under_load(load: &mut Load, audit: &LakeAudit, work: Work) {
    let java = audit.table.java();
    wait::eventually(&format!("Java commits {work:?}"), || {
        let prepared = java.prepare(work)?;
        wait_for_our_commit(audit);
        prepared.commit().or_else(|_| {
            load.stop();
            let outcome = (0..3).fold(java.commit(work), |last, _| last.or_else(|_| java.commit(work)));
            load.start();
            outcome
        })
    });
}

#[track_caller]
fn assert_is_right(load: &Load, audit: &LakeAudit) {
    assert_eq!(audit.faults_once_settled(&load.truth(), wait::PATIENCE), []);
    assert_eq!(audit.broken_rules(), [""; 0]);
}

fn maintain_under_load(lake: Lake, mode: &str) {
    let mut load = Load::create("lake", &[MySql::shared()], 500);
    let (pipeline, audit, mut tailrace) = start(&load, &lake, mode);
    let compact_half = |keeps_sequence| Work::Compact {
        every: 2,
        keeps_sequence,
    };
    let in_format_2 = [
        compact_half(true),
        Work::RewriteDeletes,
        Work::RewriteManifests,
        Work::Partition {
            values: &["bucket(id, 2)"],
        },
        compact_half(false),
        Work::Sort { values: &["-note"] },
        Work::Expire,
    ];
    let in_format_3 = [
        Work::UPGRADE,
        compact_half(false),
        Work::Partition { values: &[] },
        Work::RewriteManifests,
        compact_half(true),
        // This follows the compactions, since Java's expiry would delete its own file of vectors if they took only some.
        Work::RewriteDeletes,
        Work::Expire,
    ];
    for works in [in_format_2, in_format_3] {
        load.start();
        for work in works {
            // A log has no deletes.
            if mode == "upsert" || !matches!(work, Work::RewriteDeletes) {
                commit_under_load(&mut load, &audit, work);
            }
        }
        wait_for_our_commit(&audit);
        load.stop();
        assert_is_right(&load, &audit);
    }
    assert_eq!(audit.table.metadata()["format-version"], 3);
    tailrace.admin(&["verify", pipeline.name()]).succeeded();
}

#[test]
fn a_mirror_in_a_folder_stays_equal_while_another_engine_maintains_and_upgrades_it() {
    maintain_under_load(Lake::folder(), "upsert");
}

#[test]
fn a_mirror_in_a_rest_catalog_stays_equal_while_another_engine_maintains_and_upgrades_it() {
    maintain_under_load(Seaweed::shared().lake_for_format_3(), "upsert");
}

#[test]
fn a_log_has_each_change_once_while_another_engine_maintains_and_upgrades_it() {
    maintain_under_load(Lake::folder(), "append");
}

/// The load neither changes nor expects the accounts from this key on, so one that is in the mirror is a fault.
const SPARE: u64 = 900_000_000;

#[test]
fn rows_that_another_engine_deletes_under_load_stay_deleted_until_a_copy() {
    let mut load = Load::create("lake", &[MySql::shared()], 300);
    let (database, mut session) = (load.database().to_owned(), MySql::shared().session());
    session.run(&format!(
        "USE {database}; INSERT INTO accounts SELECT {SPARE} + n, 1, UUID() FROM {}",
        numbers(80)
    ));
    let (pipeline, audit, mut tailrace) = start(&load, &Lake::folder(), "upsert");
    let ids = Vec::from_iter((1..=80).map(|number| (SPARE + number).to_string()));
    let ids = Vec::from_iter(ids.iter().map(String::as_str));
    load.start();
    // Each round takes enough of the remaining spare rows to have their file compacted.
    for (round, values) in [&ids[..40], &ids[40..60], &ids[60..70], &ids[70..]]
        .into_iter()
        .enumerate()
    {
        if round == 2 {
            commit_under_load(&mut load, &audit, Work::UPGRADE);
        }
        let (column, (few, most)) = ("id", values.split_at(2));
        commit_under_load(&mut load, &audit, Work::DeleteByEquality { column, values: few });
        let file = file_of(&audit.table, most[0]);
        commit_under_load(&mut load, &audit, Work::DeleteByPosition { column, values: most });
        wait::eventually("Tailrace has compacted the file of those rows", || {
            let wear = "BEGIN; UPDATE ledger JOIN accounts USING (id)
                        SET ledger.version = ledger.version + 1, accounts.version = accounts.version + 1; COMMIT";
            session.try_run(wear).map_err(|error| error.to_string())?;
            wait_for_our_commit(&audit);
            let is_live = audit.table.java().files()?.iter().any(|it| it.location == file);
            if is_live { Err(file.clone()) } else { Ok(()) }
        });
    }
    load.stop();
    assert_is_right(&load, &audit);

    let name = pipeline.name();
    assert_eq!(differences(&mut tailrace, name), [80, 0, 0]);
    tailrace
        .admin(&["copy", name, &format!("{database}.accounts")])
        .succeeded();
    audit
        .table
        .wait_until_all_read(&source_rows(&[MySql::shared()], &database, "accounts"));
}

/// This function returns how many rows `verify` finds missing, extra and different.
#[track_caller]
fn differences(tailrace: &mut Tailrace, pipeline: &str) -> [u64; 3] {
    let verdict = tailrace.admin(&["verify", pipeline, "--json"]).failed().json();
    ["missing", "extra", "different"].map(|kind| verdict[0][kind].as_u64().unwrap_or_else(|| panic!("{verdict}")))
}

#[track_caller]
fn file_of(table: &LakeTable, id: &str) -> String {
    let rows = wait::eventually("the table is read", || table.java().rows());
    let row = rows.iter().find(|row| row["id"] == id).expect("the row is live");
    row["_file"].as_str().unwrap().into()
}

/// Table `t` has 300 rows in one file, which is large enough to be compacted alone.
fn one_file(lake: Lake, mode: &str) -> Scene {
    let rows = format!("INSERT INTO t SELECT n, 0, RANDOM_BYTES(100) FROM {}", numbers(300));
    let table = "CREATE TABLE t (id INT PRIMARY KEY, v INT, b BLOB)";
    let mut scene = Scene::in_lake(lake, mode, &format!("{table}; {rows}"));
    scene.pipeline = scene.pipeline.set("sink.upkeep", "file_size", "1MiB");
    scene
}

impl Scene {
    /// This method waits until all readers find the rows of table `t`, but for those with these ids.
    #[track_caller]
    fn mirrors_without(&self, ids: &[&str]) {
        let mut expected = source_rows(&[MySql::shared()], &self.database, "t");
        expected.retain(|row| ids.iter().all(|id| row["id"] != *id));
        self.table("t").wait_until_all_read(&expected);
    }
}

#[test]
fn verify_finds_what_an_equality_delete_removed_and_a_copy_mends_it() {
    for mode in ["upsert", "append"] {
        let mut scene = one_file(Lake::folder(), mode);
        scene.pipeline = scene.pipeline.set("sink.upkeep", "compact", false);
        let (mut tailrace, table) = (Tailrace::run(&scene.pipeline), scene.table("t"));
        let present = if mode == "upsert" {
            "FROM t".into()
        } else {
            fold_query()
        };
        let sums = format!("SELECT count(*), sum(v) FROM ({present})");
        table.wait_for(&sums, &["300 0"]);
        let (column, values) = ("id", &["1", "2", "3"]);
        table.java().insist(Work::DeleteByEquality { column, values });
        // A later version of a row is beyond the delete's reach.
        scene.session.run("UPDATE t SET v = 7 WHERE id = 3");
        table.wait_for(&sums, &["298 7"]);

        let name = scene.pipeline.name();
        assert_eq!(differences(&mut tailrace, name), [2, 0, 0]);
        tailrace
            .admin(&["copy", name, &format!("{}.t", scene.database)])
            .succeeded();
        table.wait_for(&sums, &["300 7"]);
        if mode == "upsert" {
            scene.mirrors_without(&[]);
        }
        wait_until_verified(|| tailrace.admin(&["verify", name]));
    }
}

#[test]
fn a_delete_that_lands_between_our_compaction_and_its_commit_holds() {
    let mut lake = Seaweed::shared().lake_for_format_3();
    let proxy = lake.proxy_catalog();
    let mut scene = one_file(lake, "upsert");
    let (_tailrace, table) = (Tailrace::run(&scene.pipeline), scene.table("t"));
    scene.mirrors("t");
    let mut deleted = Vec::new();
    for (round, id) in ["1", "2", "3", "4"].into_iter().enumerate() {
        if round == 2 {
            table.java().insist(Work::UPGRADE);
        }
        let (file, column, values) = (file_of(&table, id), "id", &[id]);
        // The commit is sent again, with the same files, once the other engine has had its turn.
        proxy.answer(json!({"status": 429, "headers": {"retry-after": "2"}, "only": r#""operation":"replace""#}));
        // A third of the file's rows die.
        let last = [200, 130, 85, 55][round];
        scene.session.run(&format!("DELETE FROM t WHERE id > {last}"));
        wait::until("the compaction waits to commit", || proxy.lies_told() > 0);
        table.java().insist(match round % 2 {
            0 => Work::DeleteByPosition { column, values },
            _ => Work::DeleteByEquality { column, values },
        });
        deleted.push(id);
        proxy.tell_the_truth();
        scene.session.run(&format!("DELETE FROM t WHERE id = {last}"));
        wait::until("the file is compacted", || file_of(&table, "5") != file);
        scene.mirrors_without(&deleted);
    }
    assert_eq!(table.broken_rules_of_format_3(), Ok(Vec::new()));
}

/// The other engine sees a conflict only if our snapshots have the right operations, entries and bounds.
#[test]
fn another_engine_sees_the_conflicts_of_its_stale_work_with_our_commits() {
    for is_upgraded in [false, true] {
        let mut scene = one_file(Lake::folder(), "upsert");
        let (_tailrace, table) = (Tailrace::run(&scene.pipeline), scene.table("t"));
        scene.mirrors("t");
        let java = table.java();
        if is_upgraded {
            java.insist(Work::UPGRADE);
        }
        let delete = Work::DeleteByPosition {
            column: "id",
            values: &["1"],
        };
        let mut refused = |work, sql: &str, is_compacted: bool| {
            let (file, prepared) = (file_of(&table, "1"), java.prepare(work).unwrap());
            scene.step(sql);
            wait::until("the file is compacted", || {
                !is_compacted || file_of(&table, "1") != file
            });
            let error = prepared.commit().expect_err(sql);
            assert!(error.contains("ValidationException"), "{error}");
        };
        let keeping_sequence = Work::Compact {
            every: 1,
            keeps_sequence: true,
        };
        refused(COMPACT_ALL, "DELETE FROM t WHERE id = 2", false);
        refused(keeping_sequence, "UPDATE t SET v = 1 WHERE id = 3", false);
        if is_upgraded {
            refused(delete, "DELETE FROM t WHERE id = 4", false);
        }
        refused(delete, "DELETE FROM t WHERE id > 200", true);
        refused(COMPACT_ALL, "TRUNCATE t", false);

        scene.step("INSERT INTO t VALUES (1, 0, ''), (2, 0, '')");
        // An insert conflicts with nothing, and the rows are then found in their new places.
        let prepared = java.prepare(COMPACT_ALL).unwrap();
        scene.step("INSERT INTO t VALUES (3, 0, '')");
        assert_eq!(prepared.commit(), Ok(()));
        scene.step("DELETE FROM t WHERE id = 1");
        scene.mirrors_without(&[]);
        let kind = if is_upgraded {
            Content::Vector
        } else {
            Content::PositionDeletes
        };
        assert!(java.files().unwrap().iter().any(|file| file.content == kind));
    }
}

#[test]
fn a_mirror_goes_on_after_another_engine_drops_the_column_that_partitioned_its_old_files() {
    let table =
        "CREATE TABLE t (id INT PRIMARY KEY, part INT, v INT); INSERT INTO t VALUES (1, 7, 0), (2, 7, 0), (3, 8, 0)";
    let mut scene = Scene::new("upsert", table);
    scene.pipeline = scene.pipeline.set("sink", "partition_by", ["part"]);
    Tailrace::catch_up(&scene.pipeline);
    scene.session.run("ALTER TABLE t DROP part");
    Tailrace::catch_up(&scene.pipeline);
    let table = scene.table("t");
    table.java().insist(Work::Partition { values: &[] });
    let mut schema = table.schema();
    schema["fields"]
        .as_array_mut()
        .unwrap()
        .retain(|field| field["name"] != "part");
    schema["schema-id"] = 99.into();
    table.edit_metadata(|it| {
        it["schemas"].as_array_mut().unwrap().push(schema);
        it["current-schema-id"] = 99.into();
    });
    for sql in ["UPDATE t SET v = 1 WHERE id = 1", "DELETE FROM t WHERE id = 3"] {
        scene.session.run(sql);
        Tailrace::catch_up(&scene.pipeline);
    }
    // DuckDB cannot read a table that has lost such a column.
    let mut rows = table.read_in_java(&["id", "v"]);
    rows.sort();
    assert_eq!(rows, [["1", "1"], ["2", "0"]]);
}
