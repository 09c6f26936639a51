//! Every sink keeps a split's rows under their old name, and a repair of one half leaves the other's alone.

use serde_json::json;
use testbed::kinesis::Kinesis;
use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::{Cluster, Kafka, MySql, Pipeline, Postgres, ZooKeeper, wait};

use super::traffic::{ROWS, Traffic, tenant};
use super::{EVEN, ODD, entry, wait_until_running, wait_until_verified, with_shards};

#[test]
fn a_split_in_zookeeper_reaches_every_sink_and_a_truncate_of_one_half_removes_only_its_rows() {
    let old = MySql::start();
    let (odd, zookeeper) = (old.replica(), ZooKeeper::start());
    let traffic = Traffic::start("sinks", [&old, &old]);
    let database = &traffic.database;
    zookeeper.put("/shards/s1", &json!({"hosts": [old.address()]}).to_string());
    let new = || {
        let pipeline = traffic.pipeline().set("source.topology", "type", "zookeeper");
        let pipeline = pipeline.set("source.topology", "servers", zookeeper.address());
        pipeline.set("source.topology", "path", "/shards")
    };
    let (lake, stream, name) = (Lake::folder(), Kinesis::shared().stream(2), unique("target"));
    let mut target = Postgres::shared().create_target(&name);
    let (log, copied_to) = (Lake::folder(), unique("copy"));
    let pipelines = [
        new().to(Kafka::shared()),
        lake.take(new(), "upsert"),
        stream.take(new()),
        new().to_postgres(Postgres::shared(), &name),
        new()
            .to_mysql(MySql::shared())
            .set("sink.schemas", database, &*copied_to),
        log.take(new(), "append"),
    ];
    let mut cluster = Cluster::start(1);
    for pipeline in &pipelines {
        cluster.apply(pipeline);
    }
    for pipeline in &pipelines {
        wait_until_verified(&mut cluster, pipeline, ROWS);
    }
    traffic.run_once_copied(&[]);

    // ZooKeeper's nodes change one at a time, and half a split changes nothing.
    let second = json!({"hosts": [odd.address()], "replaces": ["s1"], "where": {"*.*": ODD}});
    zookeeper.put("/shards/b", &second.to_string());
    cluster.nodes[0].tailrace.logged("is still listed with the same rows");
    wait_until_running(&mut cluster, &["s1"]);
    let first = json!({"hosts": [old.address()], "replaces": ["s1"], "where": EVEN});
    zookeeper.put("/shards/a", &first.to_string());
    zookeeper.delete("/shards/s1");
    wait_until_running(&mut cluster, &["a", "b"]);
    traffic.cut_over([&old, &odd], &[&old]);
    traffic.clean_up([&old, &odd]);
    traffic.wait_for_more();
    let counts = traffic.stop();
    for pipeline in &pipelines {
        wait_until_verified(&mut cluster, pipeline, ROWS);
    }
    let rows = Vec::from_iter(counts.iter().map(|(id, v)| format!("s1 {id} {v}")));
    let (mirror, query) = (lake.table(database, "t"), "SELECT _shard, id, v FROM t ORDER BY id");
    mirror.wait_for(query, &Vec::from_iter(rows.iter().map(String::as_str)));
    let mut lines = |query: &str| Vec::from_iter(target.rows(query).iter().map(|row| row.join(" ")));
    assert_eq!(lines(&query.replace("FROM t", &format!("FROM {database}.t"))), rows);
    let new_records = stream.read().into_iter().filter(|record| record.is_new);
    let of_table = new_records.filter(|it| it.value["metadata"]["table-name"] == "t" && it.value["data"].is_object());
    let mut next = std::collections::BTreeMap::new();
    for record in of_table {
        let expected = next.entry(record.value["data"]["id"].as_u64().unwrap()).or_insert(0);
        assert_eq!(record.value["data"]["v"], *expected, "{}", record.value);
        *expected += 1;
    }
    assert_eq!(next, counts.iter().map(|(id, count)| (*id, count + 1)).collect());

    // A second copy of one half replaces only its own rows.
    odd.run(&format!("ALTER TABLE {database}.t ADD w INT DEFAULT 7"));
    old.run(&format!("ALTER TABLE {database}.t ADD w INT DEFAULT 7"));
    for pipeline in [1, 3, 4].map(|index| &pipelines[index]) {
        cluster.admin(&["copy", pipeline.name(), "--shard", "b"]).succeeded();
    }
    for pipeline in &pipelines {
        wait_until_verified(&mut cluster, pipeline, ROWS);
    }
    mirror.wait_for("SELECT sum(w) FROM t", &[&(7 * ROWS).to_string()]);

    odd.run(&format!("SET foreign_key_checks = 0; TRUNCATE {database}.t"));
    let kept = Vec::from_iter(
        counts
            .keys()
            .filter(|id| tenant(**id).is_multiple_of(2))
            .map(u64::to_string),
    );
    for pipeline in &pipelines {
        wait_until_verified(&mut cluster, pipeline, kept.len() as u64);
    }
    mirror.wait_for(
        "SELECT id FROM t ORDER BY id",
        &Vec::from_iter(kept.iter().map(String::as_str)),
    );
    assert_eq!(lines(&format!("SELECT id FROM {database}.t ORDER BY id")), kept);
    wait::until("no table is diverged", || cluster.admin(&["status"]).status.success());
    let records = Kafka::shared().read(&pipelines[0].topic("notes"));
    assert_eq!(records.len() as u64, ROWS, "the clean-up's cascades have sent nothing");
}

#[test]
fn a_repair_spares_a_row_that_was_once_its_shard_s_and_a_row_of_no_shard_makes_the_table_diverged() {
    let (server, database) = (MySql::start(), unique("spared"));
    server
        .create_database(&database)
        .run("CREATE TABLE t (id INT PRIMARY KEY, tenant INT NOT NULL); INSERT INTO t VALUES (5, 2), (6, 2), (7, 2)");
    let (log, stream) = (Lake::folder(), Kinesis::shared().stream(1));
    let new = || Pipeline::new(&unique("p"), &database);
    let pipelines = [log.take(new(), "append"), stream.take(new())];
    let mut cluster = Cluster::start(1);
    let verify = |cluster: &mut Cluster, rows| pipelines.iter().for_each(|it| wait_until_verified(cluster, it, rows));
    for pipeline in &pipelines {
        cluster.apply(&with_shards(pipeline, &[entry("s1", &server, &[], "")]));
    }
    verify(&mut cluster, 3);
    server.run(&format!("UPDATE {database}.t SET tenant = 1 WHERE id = 5"));
    verify(&mut cluster, 3);
    let halves = [entry("a", &server, &["s1"], EVEN), entry("b", &server, &["s1"], ODD)];
    for pipeline in &pipelines {
        cluster.apply(&with_shards(pipeline, &halves));
    }
    wait_until_running(&mut cluster, &["a", "b"]);

    // Only the repair removes this row from the sinks, which shows that it has run.
    server.run(&format!(
        "SET sql_log_bin = 0; DELETE FROM {database}.t WHERE id = 6; SET sql_log_bin = 1"
    ));
    for pipeline in &pipelines {
        cluster.admin(&["copy", pipeline.name(), "--shard", "a"]).succeeded();
    }
    verify(&mut cluster, 2);

    server.run(&format!("INSERT INTO {database}.t VALUES (8, -1)"));
    wait::eventually("the table is diverged", || {
        let tables = cluster.admin(&["tables", pipelines[0].name(), "--json"]).stdout;
        let says = tables.contains("diverged") && tables.contains("of no shard of the key space");
        says.then_some(()).ok_or(tables)
    });
}

#[test]
#[ignore = "it starts servers of its own, so `./dev long` runs it"]
fn a_single_shard_s_target_is_split_too_and_verify_finds_rows_that_no_shard_or_two_own() {
    let old = MySql::start();
    let (odd, target, copied_to) = (old.replica(), MySql::shared(), unique("copy"));
    let traffic = Traffic::start("single", [&old, &old]);
    let database = &traffic.database;
    old.run(&format!(
        "USE {database}; CREATE TABLE keyless (tenant INT NOT NULL); INSERT INTO keyless SELECT tenant FROM t;
         CREATE TABLE twice (id INT PRIMARY KEY, tenant INT NOT NULL); INSERT INTO twice VALUES (1, 1)"
    ));
    let pipeline = traffic.pipeline().to_mysql(target);
    let pipeline = pipeline.set("sink.schemas", &traffic.database, &*copied_to);
    let mut cluster = Cluster::start(1);
    cluster.apply(&with_shards(&pipeline, &[entry("s1", &old, &[], "")]));
    wait_until_verified(&mut cluster, &pipeline, ROWS);
    traffic.run_once_copied(&[]);

    let halves = [entry("s1", &old, &[], EVEN), entry("s2", &odd, &["s1"], ODD)];
    let pipeline = pipeline.set("sink", "shard_column", "key");
    cluster.apply(&with_shards(&pipeline, &halves));
    wait_until_running(&mut cluster, &["s1", "s2"]);
    traffic.cut_over([&old, &odd], &[&old]);
    traffic.clean_up([&old, &odd]);
    traffic.wait_for_more();
    let counts = traffic.stop();
    wait_until_verified(&mut cluster, &pipeline, ROWS);
    let query = format!(
        "SELECT CONCAT_WS(' ', _shard, id, v) FROM {copied_to}.t JOIN {copied_to}.notes USING (id) ORDER BY id"
    );
    let rows = Vec::from_iter(counts.iter().map(|(id, v)| format!("s1 {id} {v}")));
    assert_eq!(target.session().rows(&query).concat(), rows);

    cluster.admin(&["copy", pipeline.name(), "--shard", "s2"]).succeeded();
    cluster.nodes[0]
        .tailrace
        .logged(&format!("shard=s2}}: copied table {database}.twice"));
    wait_until_verified(&mut cluster, &pipeline, ROWS);
    assert_eq!(
        target.value(&format!("SELECT COUNT(*) FROM {copied_to}.keyless")),
        ROWS.to_string()
    );

    // Conditions for single tables may be added, and `verify` finds those that leave a gap or overlap.
    let more = r#"where = { "*.notes" = "false", "*.twice" = "true", "*.*" ="#;
    let faulty = halves.map(|half| half.replace(" }", " } }").replace("where =", more));
    cluster.apply(&with_shards(&pipeline, &faulty));
    wait::eventually("verify finds both faults", || {
        let found = cluster.admin(&["verify", pipeline.name(), "--json"]).stdout;
        let has = |kind: &str| found.replace(' ', "").contains(&format!(r#""kind":"{kind}""#));
        (has("extra") && has("duplicate")).then_some(()).ok_or(found.clone())
    });
}
