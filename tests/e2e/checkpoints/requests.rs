use testbed::lake::Lake;
use testbed::{Cluster, Kafka, MySql, Pipeline, wait};

use super::{reset, task_where, wait_for_position};
use crate::scene::{brief, briefs, small_table};

#[track_caller]
fn wait_for_briefs(pipeline: &Pipeline, expected: &[&str]) {
    wait::eventually("the topic holds the changes", || {
        let found = briefs(Kafka::shared(), &pipeline.topic("t"));
        if found == expected {
            Ok(())
        } else {
            Err(format!("{found:?}"))
        }
    });
}

#[test]
fn requests_that_were_used_do_not_reach_a_new_sink() {
    let mut cluster = Cluster::start(1);
    let (mut session, pipeline) = small_table(MySql::shared());
    let (name, table) = (pipeline.name(), format!("{}.t", pipeline.database()));
    cluster.apply(&pipeline);
    cluster.nodes[0].tailrace.printed(1);
    reset(&mut cluster, &pipeline, &["latest"]).succeeded();
    task_where(&mut cluster, &pipeline, |task| task["table_counts"]["diverged"] == 1);
    cluster.admin(&["pause", name]).succeeded();

    // A repair would add no row here, and a mirror needs none after its copy.
    let (lake, manual) = (Lake::folder(), pipeline.clone().set("", "repair", "manual"));
    cluster.apply(&lake.take(manual, "upsert"));
    cluster.admin(&["resume", name]).succeeded();
    lake.table(pipeline.database(), "t")
        .wait_for("SELECT id FROM t", &["0"]);
    session.run("SET sql_log_bin = 0; INSERT INTO t VALUES (1, 1); SET sql_log_bin = 1");
    cluster.admin(&["copy", name, &table]).succeeded();
    lake.table(pipeline.database(), "t")
        .wait_for("SELECT id FROM t ORDER BY id", &["0", "1"]);
    cluster.admin(&["pause", name]).succeeded();

    let from_now = pipeline.clone().to(Kafka::shared()).start("latest");
    cluster.apply(&from_now);
    cluster.admin(&["resume", name]).succeeded();
    let task = task_where(&mut cluster, &pipeline, |task| task["state"] == "running");
    assert_eq!(task["table_counts"], serde_json::json!({}));
    session.run("INSERT INTO t VALUES (2, 2)");
    wait_for_briefs(&from_now, &["c2"]);
}

#[test]
fn a_copy_keeps_the_unread_log_and_outlasts_an_edit_while_the_source_is_away() {
    let (mut mysql, mut cluster) = (MySql::start(), Cluster::start(1));
    let (mut session, pipeline) = small_table(&mysql);
    let (pipeline, name) = (pipeline.clone().to(Kafka::shared()), pipeline.name());
    cluster.apply(&pipeline);
    wait_for_briefs(&pipeline, &["r0"]);
    cluster.admin(&["pause", name]).succeeded();
    session.run("INSERT INTO t VALUES (1, 1); DELETE FROM t WHERE id = 1");
    cluster.admin(&["copy", name]).succeeded();
    cluster.admin(&["resume", name]).succeeded();
    wait_for_briefs(&pipeline, &["r0", "c1", "d1", "r0"]);

    mysql.stop();
    cluster.admin(&["copy", name, "--shard", "s1"]).succeeded();
    task_where(&mut cluster, &pipeline, |task| task["state"] == "retrying");
    assert_eq!(
        cluster.apply(&pipeline.clone().set("source", "read_timeout", "6s"))["tasks_restarted"],
        1
    );
    mysql.start_again();
    wait_for_briefs(&pipeline, &["r0", "c1", "d1", "r0", "r0"]);
}

#[test]
fn a_reset_says_what_it_skips_or_repeats_and_refuses_what_cannot_be_meant() {
    let (primary, mut cluster) = (MySql::start(), Cluster::start(1));
    let (mut session, pipeline) = small_table(&primary);
    let hosts = [primary.address(), testbed::machine::free_address()];
    let pipeline = pipeline.shard("s1", &hosts).set("format", "skip", ["delete"]);
    let name = pipeline.name();
    cluster.apply(&pipeline);
    cluster.nodes[0].tailrace.printed(1);
    let done = primary.executed();
    let (server, last) = (
        done.split(':').next().unwrap(),
        done.rsplit('-').next().unwrap().parse::<u64>().unwrap(),
    );
    wait_for_position(&mut cluster, &pipeline, &done);
    cluster.admin(&["pause", name]).succeeded();
    session.run("INSERT INTO t VALUES (1, 1)");
    let file = session.rows("SHOW BINARY LOGS").pop().unwrap();
    let place = format!("{}:{}", file[0], file[1]);
    session.run("INSERT INTO t VALUES (2, 2)");

    let unread = format!("skips the transactions {server}:{}-{}", last + 1, last + 2);
    reset(&mut cluster, &pipeline, &["latest", "--dry-run"])
        .succeeded()
        .said(&[&unread]);
    let earlier = format!("{server}:1-{}", last - 1);
    let again = format!("sends the transactions {server}:{last} again");
    reset(&mut cluster, &pipeline, &[&earlier, "--dry-run"])
        .succeeded()
        .said(&[&again]);
    let meant = [format!("would send {earlier} again"), format!("give {done}")];
    reset(&mut cluster, &pipeline, &[&format!("{server}:{last}")])
        .failed()
        .said(&[&meant[0], &meant[1]]);
    let on_host = format!("{}/{place}", hosts[0]);
    reset(&mut cluster, &pipeline, &[&place]).failed().said(&[&on_host]);
    wait_for_position(&mut cluster, &pipeline, &done);

    reset(&mut cluster, &pipeline, &[&on_host])
        .succeeded()
        .said(&[&format!("skips the transactions {server}:{},", last + 1)]);
    cluster.admin(&["resume", name]).succeeded();
    assert_eq!(
        cluster.nodes[0]
            .tailrace
            .printed(2)
            .iter()
            .map(brief)
            .collect::<Vec<_>>(),
        ["r0", "c2"]
    );
}

#[test]
fn apply_says_that_a_checkpoint_holds_over_a_new_start_at() {
    const HOLDS: &str = "has a checkpoint, which holds";
    let (mysql, mut cluster) = (MySql::shared(), Cluster::start(1));
    let (mut session, pipeline) = small_table(mysql);
    let pipeline = pipeline.to(Kafka::shared());
    let imported = || {
        pipeline.clone().with(&format!(
            "[source.start_at]\n{:?} = {:?}",
            mysql.address(),
            mysql.executed()
        ))
    };
    let first = imported();
    cluster.apply(&first);
    session.run("INSERT INTO t VALUES (1, 1)");
    wait_for_briefs(&pipeline, &["c1"]);
    assert!(
        !cluster
            .admin(&["apply", &first.file()])
            .succeeded()
            .stdout
            .contains(HOLDS)
    );
    cluster.admin(&["delete", pipeline.name()]).succeeded();

    session.run("INSERT INTO t VALUES (2, 2)");
    let command = format!("tailrace position {} --shard s1 --reset", pipeline.name());
    cluster
        .admin(&["apply", &imported().file()])
        .succeeded()
        .said(&[HOLDS, &command]);
    task_where(&mut cluster, &pipeline, |task| {
        task["warnings"].to_string().contains(HOLDS)
    });
    wait_for_briefs(&pipeline, &["c1", "c2"]);
}
