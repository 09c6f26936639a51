use serde_json::{Value, json};
use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::pipeline::shard_name;
use testbed::tailrace::Outcome;
use testbed::{Cluster, MySql, Postgres, Tailrace, wait};

use super::{UNHEALTHY, two_shards};
use crate::scene::small_table;

const TABLES: &str = "CREATE TABLE orders (id INT PRIMARY KEY, v INT); CREATE TABLE blank (id INT PRIMARY KEY);
    CREATE TABLE gone (id INT PRIMARY KEY); INSERT INTO orders VALUES (1, 1), (2, 1), (3, -1)";

#[track_caller]
fn wait_for(what: &str, mut command: impl FnMut() -> Outcome, is_wanted: impl Fn(&Value) -> bool) -> Value {
    wait::eventually(what, || {
        let outcome = command();
        let answer = outcome.status.success().then(|| outcome.json());
        answer.filter(&is_wanted).ok_or(outcome.to_string())
    })
}

/// This function returns a table's entry, or null.
fn table<'a>(answer: &'a Value, name: &str) -> &'a Value {
    let is_it = |table: &&Value| table["table"].as_str().unwrap().ends_with(&format!(".{name}"));
    let found = answer["tables"].as_array().unwrap().iter().find(is_it);
    found.unwrap_or(&Value::Null)
}

#[test]
fn the_table_that_is_behind_is_named_with_its_shard_and_a_silent_node_is_reported() {
    let ([mut first, mut second], pipeline) = two_shards(TABLES);
    let target_name = unique("target");
    let mut target = Postgres::shared().create_target(&target_name);
    let pipeline = pipeline
        .to_postgres(Postgres::shared(), &target_name)
        .with("[[filters]]\ntables = ['*.orders']\nwhere = 'v > 0'");
    let (name, orders) = (pipeline.name(), format!("{}.orders", pipeline.database()));
    // A frozen node keeps its task for as long as the test looks at it.
    let mut cluster = Cluster::start_nodes_with(3, &["--lease", "2m"]);
    cluster.apply(&pipeline);
    let tasks = cluster.settled(2);
    let all = ["tables", name, "--json"];
    wait_for(
        "both shards have copied",
        || cluster.admin(&all),
        |it| table(it, "orders")["rows"] == 4 && table(it, "orders")["state"] == "streaming",
    );
    first.run("INSERT INTO orders VALUES (4, 1), (5, -1), (6, 1); DELETE FROM orders WHERE id = 1; DROP TABLE gone");
    let listed = wait_for(
        "the changes that pass the filter are counted, and a table without rows is listed",
        || cluster.admin(&all),
        |it| {
            table(it, "orders")["rows"] == 7
                && table(it, "blank")["shard_counts"] == json!({"streaming": 2})
                && table(it, "gone")["shard_counts"] == json!({"dropped": 1, "streaming": 1})
        },
    );
    assert_eq!(table(&listed, "blank")["rows"], 0);
    assert_eq!(table(&listed, "gone")["shards"].as_array().unwrap().len(), 2);
    let of_second = cluster.admin(&["tables", name, "--shard", "s2", "--json"]).json();
    assert_eq!(table(&of_second, "orders")["rows"], 2);

    let held = target.rows("SELECT schemaname FROM pg_tables WHERE tablename = 'orders'");
    target.run(&format!("BEGIN; LOCK TABLE \"{}\".orders", held[0][0]));
    second.run("INSERT INTO orders VALUES (7, 1), (8, 1), (9, 1)");
    let lag = |entry: &Value| entry["lag_seconds"].as_f64().unwrap_or(0.0);
    let behind = wait_for(
        "only the table with waiting rows falls behind",
        || cluster.admin(&all),
        |it| lag(table(it, "orders")) > lag(table(it, "blank")) + 2.0,
    );
    let worst = &behind["tables"][0];
    assert_eq!(
        json!([worst["table"], worst["rows"], worst["pending_rows"]]),
        json!([orders, 7, 3])
    );
    assert_eq!(worst["shards"][0]["shard"], "s2");
    assert_eq!(worst["shards"][1]["pending_rows"], 0);
    cluster
        .admin(&["tables", name])
        .succeeded()
        .said(&["s2 (", "is dropped on s1"]);
    let by_shard = cluster.admin(&["tables", name, &orders]).succeeded().stdout;
    assert!(by_shard.lines().nth(1).unwrap().starts_with("s2 "), "{by_shard}");
    target.run("COMMIT");
    wait_for(
        "it catches up",
        || cluster.admin(&all),
        |it| table(it, "orders")["rows"] == 10 && table(it, "orders")["pending_rows"] == 0,
    );

    let leader = cluster.leader();
    let (task, owner) = tasks
        .iter()
        .find(|(_, it)| it.node != cluster.nodes[leader].id)
        .unwrap();
    let silent = cluster.nodes.iter().position(|node| node.id == owner.node).unwrap();
    cluster.nodes[silent].freeze();
    let outcome = cluster.admin(&all);
    let missing = &outcome.json()["missing"][0];
    assert_eq!(outcome.status.code(), Some(UNHEALTHY), "{outcome}");
    assert_eq!(missing["node"], owner.node);
    assert_eq!(missing["shards"], json!([task.split_once('/').unwrap().1]));
    assert_eq!(
        table(&outcome.json(), "orders")["shard_counts"],
        json!({"streaming": 1})
    );
    cluster.nodes[silent].thaw();

    let mistyped = cluster.admin(&["tables", name, &format!("{orders}z")]).failed();
    mistyped.said(&["knows no table", "; it knows "]);
    cluster.admin(&["pause", name]).succeeded();
    let paused = cluster.admin(&["tables", name]).succeeded();
    paused.said(&[
        "lack 2 shards (s1, s2), since their tasks are paused",
        "is dropped on s1",
    ]);
    for (wrong, advice) in [
        (&["tables", "none"][..], "no pipeline"),
        (&["tables", name, "--shard", "s3"], "no shard"),
        (&["tables", name, "orders"], "database.table"),
    ] {
        cluster.admin(wrong).failed().said(&[advice]);
    }
}

#[test]
fn a_copy_shows_its_progress_for_each_table() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run(&format!(
        "INSERT INTO t SELECT n, n FROM {}; CREATE TABLE u LIKE t; INSERT INTO u SELECT * FROM t",
        numbers(20_000)
    ));
    session.rows("ANALYZE TABLE t, u");
    let mut tailrace = Tailrace::run(&pipeline.clone().set("limits", "rows_per_second", 50));
    let number = |answer: &Value, name, field: &str| table(answer, name)[field].as_u64().unwrap_or(0);
    let mut copied = 0;
    for _ in 0..2 {
        let answer = wait_for(
            "the copy advances",
            || tailrace.admin(&["tables", pipeline.name(), "--json"]),
            |it| number(it, "t", "copied_rows") > copied,
        );
        copied = number(&answer, "t", "copied_rows");
        for name in ["t", "u"] {
            assert_eq!(table(&answer, name)["state"], "copying");
            assert!(
                (10_000..40_000).contains(&number(&answer, name, "estimated_rows")),
                "{answer}"
            );
        }
    }
    tailrace.admin(&["tables", pipeline.name()]).said(&["of about"]);
}

#[test]
fn of_many_shards_only_some_sources_are_asked_for_their_tables() {
    const SHARDS: usize = 12;
    let (mut session, mut pipeline) = small_table(MySql::shared());
    session.run("CREATE TABLE blank (id INT PRIMARY KEY)");
    for index in 1..SHARDS {
        pipeline = pipeline.shard(&shard_name(index), &[MySql::shared().address()]);
    }
    let mut tailrace = Tailrace::run(&pipeline);
    let all = ["tables", pipeline.name(), "--json"];
    let answer = wait_for(
        "every shard has sent its row",
        || tailrace.admin(&all),
        |it| table(it, "t")["rows"] == SHARDS && it["unlisted_shards"] == SHARDS - 8,
    );
    assert_eq!(table(&answer, "t")["shards"].as_array().unwrap().len(), 5);
    let one = tailrace.admin(&["tables", pipeline.name(), &format!("{}.t", pipeline.database())]);
    assert_eq!(one.stdout.matches("running").count(), SHARDS, "{one}");

    session.run(&format!("DROP DATABASE {}", pipeline.database()));
    wait_for(
        "the table is dropped on every shard",
        || tailrace.admin(&all),
        |it| table(it, "t")["shard_counts"] == json!({"dropped": SHARDS}),
    );
}
