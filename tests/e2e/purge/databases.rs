//! These tests read MySQL and PostgreSQL targets by plain SQL.

use testbed::machine::unique;
use testbed::{Cluster, MySql, Pipeline, Postgres, Tailrace, wait};

use super::{Fleet, assert_nothing_is_left, items, purge, wait_until_streaming};

/// A session runs a statement in the target, and returns its rows with spaces between their values, sorted.
type Session = Box<dyn FnMut(&str) -> Vec<String>>;

struct Target {
    is_postgres: bool,
    /// The target has the tables in a MySQL database or a PostgreSQL schema of this name.
    name: String,
}

impl Target {
    fn each() -> [Self; 2] {
        [false, true].map(|is_postgres| {
            let name = unique("merged");
            if is_postgres {
                Postgres::shared().create_target(&name);
            }
            Self { is_postgres, name }
        })
    }

    fn take(&self, pipeline: Pipeline) -> Pipeline {
        let database = pipeline.database().to_owned();
        let pipeline = pipeline.set("sink.schemas", &database, &*self.name);
        let pipeline = pipeline.set("sink", "shard_column", "key");
        match self.is_postgres {
            true => pipeline.to_postgres(Postgres::shared(), &self.name),
            false => pipeline.to_mysql(MySql::shared_pair()[1]),
        }
    }

    fn session(&self) -> Session {
        let lines = |rows: Result<Vec<Vec<String>>, String>| {
            let mut lines = Vec::from_iter(rows.unwrap().iter().map(|row| row.join(" ")));
            lines.sort();
            lines
        };
        if self.is_postgres {
            let mut session = Postgres::shared().session(&self.name);
            return Box::new(move |sql| lines(session.try_rows(sql)));
        }
        let mut session = MySql::shared_pair()[1].session();
        Box::new(move |sql| lines(session.try_rows(sql)))
    }

    fn rows(&self, table: &str) -> Vec<String> {
        self.session()(&format!("SELECT _shard, id FROM {}.{table}", self.name))
    }

    /// This method returns the shard of each of the pipeline's rows in `_tailrace`.
    fn bookkeeping(&self, pipeline: &Pipeline) -> Vec<String> {
        let select = |table| {
            format!(
                "SELECT shard FROM _tailrace.{table} WHERE pipeline = '{}'",
                pipeline.name()
            )
        };
        self.session()(&["checkpoints", "tables", "writers"].map(select).join(" UNION ALL "))
    }
}

#[test]
fn a_deleted_pipeline_loses_its_bookkeeping_alone_and_the_next_one_ends_equal() {
    for target in Target::each() {
        let (mut fleet, mut cluster) = (Fleet::new([&[1, 2], &[1]]), Cluster::start(1));
        let pipeline = &target.take(fleet.with_second(&fleet.first_alone));
        let neighbour = Pipeline::new(&format!("{}2", pipeline.name()), pipeline.database());
        let neighbour = &target.take(neighbour.shard("other", &[fleet.second.address()]));
        cluster.apply(pipeline);
        wait_until_streaming(&mut cluster, pipeline, 2);
        Tailrace::catch_up(neighbour);
        cluster.admin(&["delete", pipeline.name()]).succeeded();

        let preview = purge(&mut cluster, pipeline, &["--dry-run"]).succeeded();
        assert_eq!(target.bookkeeping(pipeline).len(), 6);
        let purged = purge(&mut cluster, pipeline, &["--yes"]).succeeded();
        super::assert_is_as_previewed(&purged, &preview);
        assert!(target.bookkeeping(pipeline).is_empty());
        assert_eq!(target.bookkeeping(neighbour), ["other"; 3]);
        assert_eq!(target.rows("t"), ["other 1", "s1 1", "s1 2", "s2 1"]);

        fleet.sessions[0].run("UPDATE t SET id = 3 WHERE id = 2");
        cluster.apply(pipeline);
        wait::until("the target is equal", || {
            target.rows("t") == ["other 1", "s1 1", "s1 3", "s2 1"]
        });
        wait_until_streaming(&mut cluster, pipeline, 2);

        cluster.admin(&["delete", pipeline.name()]).succeeded();
        Tailrace::catch_up(pipeline);
        let purged = purge(&mut cluster, pipeline, &["--yes"]).succeeded();
        assert!(items(&purged, "kept", "checkpoints of")[0].contains("taken the pipeline over"));
        assert_eq!(target.bookkeeping(pipeline).len(), 6);
    }
}

#[test]
fn a_shard_that_returns_after_its_purge_was_killed_halfway_gets_its_rows_back_and_can_be_purged_again() {
    for target in Target::each() {
        let (mut fleet, mut cluster) = (Fleet::new([&[1, 2], &[1, 3]]), Cluster::start(1));
        for session in &mut fleet.sessions {
            session.run("CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO u VALUES (5)");
        }
        let pipeline = &target.take(fleet.first_alone.clone());
        fleet.run_and_retire(&mut cluster, pipeline);

        let mut locker = target.session();
        locker("BEGIN");
        locker(&format!("SELECT id FROM {}.u FOR UPDATE", target.name));
        let address = cluster.nodes[0].address.clone();
        let arguments = [
            "purge",
            pipeline.name(),
            "--shard",
            "s2",
            "--yes",
            "--cluster",
            &address,
        ];
        let mut is_refused = || {
            let preview = purge(&mut cluster, pipeline, &["--shard", "s2", "--dry-run"]);
            preview.stderr.contains("is running a purge")
        };
        let mut abandoned = Tailrace::spawn(&arguments);
        wait::until("the first table is purged", || target.rows("t") == ["s1 1", "s1 2"]);
        assert!(is_refused());
        abandoned.process.kill();
        wait::until("the node has given the purge up", || !is_refused());
        let mut halfway = Tailrace::spawn(&arguments);
        wait::until("the next purge has begun", &mut is_refused);
        cluster.nodes[0].kill();
        halfway.finish().failed().said(&["run it again"]);
        locker("ROLLBACK");
        cluster.nodes[0].start_again();
        cluster.wait_for_node(0, "up");

        fleet.second.set_refusing(false);
        fleet.run_and_retire(&mut cluster, pipeline);
        assert_eq!(target.rows("t"), ["s1 1", "s1 2", "s2 1", "s2 3"]);
        let purged = purge(&mut cluster, pipeline, &["--shard", "s2", "--yes"]).succeeded();
        assert_eq!(items(&purged, "removed", ""), ["2", "1", "1"], "{purged}");
        assert_eq!([target.rows("t"), target.rows("u")].concat(), ["s1 1", "s1 2", "s1 5"]);
        assert_eq!(target.bookkeeping(pipeline), ["s1"; 4]);
        assert_nothing_is_left(&mut cluster, pipeline, &["--shard", "s2"]);
    }
}

#[test]
fn rows_that_may_be_those_of_another_pipeline_s_shard_of_the_same_name_stay() {
    for target in Target::each() {
        let (fleet, mut cluster) = (Fleet::new([&[1], &[1]]), Cluster::start(1));
        let pipeline = &target.take(fleet.first_alone.clone());
        let neighbour = Pipeline::new(&unique("p"), pipeline.database());
        Tailrace::catch_up(&target.take(fleet.with_second(&neighbour)));
        fleet.run_and_retire(&mut cluster, pipeline);
        let purged = purge(&mut cluster, pipeline, &["--shard", "s2", "--yes"]).failed();
        assert!(items(&purged, "left", "rows")[0].contains(neighbour.name()), "{purged}");
        assert_eq!(target.rows("t"), ["s1 1", "s2 1"]);
    }
}
