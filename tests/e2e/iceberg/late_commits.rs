//! These tests cover a commit that is still on its way to the catalog when its node dies.

use testbed::kafka::AWS_SECRET;
use testbed::lake::{Gate, Seaweed};
use testbed::{Tailrace, machine, wait};

use super::Scene;

struct Delayed {
    scene: Scene,
    gate: Gate,
    run: [String; 4],
}

impl Delayed {
    /// The table has rows 1 and 2, and the gate holds the commit of `sql`.
    fn commit_of(mode: &str, sql: &str) -> Self {
        let table = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)";
        let (gate, scene) = (
            Gate::start("token", &[]),
            Scene::in_lake(Seaweed::shared().lake(), mode, table),
        );
        let pipeline = scene.pipeline.clone().set("sink.catalog", "uri", &*gate.uri);
        // So each process commits once, when it has caught up.
        let pipeline = pipeline
            .set("sink.catalog", "token", AWS_SECRET)
            .set("sink", "commit_interval", "1h");
        let run = [
            "run".into(),
            pipeline.file(),
            "--data-dir".into(),
            machine::scratch("data").display().to_string(),
        ];
        let mut delayed = Self { scene, gate, run };
        delayed.catch_up();

        delayed.scene.session.run(sql);
        delayed.gate.hold();
        let mut tailrace = Tailrace::spawn(&delayed.run);
        wait::until("the commit is held", || delayed.gate.is_holding_one());
        tailrace.process.kill();
        delayed.gate.open();
        delayed
    }

    #[track_caller]
    fn catch_up(&self) {
        Tailrace::command(&[&self.run[..], &["--until-caught-up".into()]].concat()).succeeded();
    }

    /// Another writer moves all rows to a new file, and expires every earlier snapshot.
    fn rewrite_from_outside(&self) {
        let code = "table = catalog.load_table(name)
table.overwrite(table.scan().to_arrow())
old = [it.snapshot_id for it in table.snapshots() if it != table.current_snapshot()]
table.maintenance.expire_snapshots().by_ids(old).commit()";
        assert_eq!(self.scene.table("t").change(code), Ok(()));
    }

    fn ids(&self) -> Vec<String> {
        let rows = self.scene.table("t").scan("true").unwrap();
        let mut ids: Vec<_> = rows.iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect();
        ids.sort();
        ids
    }
}

#[test]
fn a_row_whose_plans_cancel_out_is_not_brought_back_by_a_late_commit_of_the_first() {
    let mut delayed = Delayed::commit_of("upsert", "INSERT INTO t VALUES (3)");
    delayed.scene.session.run("DELETE FROM t WHERE id = 3");
    delayed.catch_up();
    delayed.gate.deliver();
    assert_eq!(delayed.ids(), ["1", "2"]);
}

#[test]
fn a_plan_that_landed_unheard_is_not_repeated_after_its_snapshot_has_expired() {
    let delayed = Delayed::commit_of("append", "INSERT INTO t VALUES (3)");
    assert_eq!(delayed.gate.deliver(), 1);
    delayed.rewrite_from_outside();
    delayed.catch_up();
    assert_eq!(delayed.ids(), ["1", "2", "3"]);
}

#[test]
fn a_delete_that_an_outside_rewrite_overtakes_is_refused_and_done_again() {
    let delayed = Delayed::commit_of("upsert", "DELETE FROM t WHERE id = 2");
    delayed.rewrite_from_outside();
    assert_eq!(delayed.gate.deliver(), 0);
    delayed.catch_up();
    assert_eq!(delayed.ids(), ["1"]);
}
