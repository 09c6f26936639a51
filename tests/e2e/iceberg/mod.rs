//! The Iceberg sink and the Kafka source, read back by pyiceberg and DuckDB.

mod catalogs;
mod evolution;
mod from_kafka;
mod late_commits;
mod log;
mod mirror;
mod random;
mod routing;
mod unmounted;
mod upkeep;

use testbed::lake::{Lake, LakeTable};
use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::{MySql, Pipeline, Tailrace, wait};

/// One shard's new database, and a pipeline of it.
struct Scene {
    session: Session,
    database: String,
    lake: Lake,
    pipeline: Pipeline,
}

impl Scene {
    fn new(mode: &str, sql: &str) -> Self {
        Self::in_lake(Lake::folder(), mode, sql)
    }

    fn in_lake(lake: Lake, mode: &str, sql: &str) -> Self {
        let database = unique("lake");
        let mut session = MySql::shared().create_database(&database);
        session.run(sql);
        let pipeline = lake.take(Pipeline::new(&unique("p"), &database).from(&[MySql::shared()]), mode);
        Self { session, database, lake, pipeline }
    }

    fn table(&self, name: &str) -> LakeTable {
        self.lake.table(&self.database, name)
    }

    #[track_caller]
    fn mirrors(&self, name: &str) {
        self.table(name).wait_until_mirrors(&[MySql::shared()]);
    }

    /// Runs statements, and waits until table `t` shows them.
    #[track_caller]
    fn step(&mut self, sql: &str) {
        self.session.run(sql);
        self.mirrors("t");
    }
}

/// Waits until `tasks` says this, and gives all that it says.
#[track_caller]
fn task_says(tailrace: &mut Tailrace, phrase: &str) -> String {
    wait::eventually(&format!("a task says {phrase:?}"), || {
        let said = tailrace.admin(&["tasks", "--json"]).succeeded().stdout;
        if said.contains(phrase) { Ok(said) } else { Err(said) }
    })
}

/// The query that docs/iceberg.md gives for folding a log, on table `t` with the key `id`.
fn fold_query() -> String {
    let manual = include_str!("../../../docs/iceberg.md");
    let query = manual.split("```sql\n").nth(1).unwrap().split("```").next().unwrap();
    query.replace("shop.orders", "t")
}
