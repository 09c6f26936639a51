//! Changes arrive exactly once and in order, while processes die and connections break.

use std::time::Duration;

use rand::RngExt;
use testbed::machine::{self, dead_address};
use testbed::{Audit, Kafka, Load, MySql, Pipeline, Proxy, Tailrace, wait};

use crate::scene::streaming;

const BOTH: &[&str] = &["s1", "s2"];

#[test]
fn kills_at_random_moments_during_and_after_the_copy_lose_and_repeat_nothing() {
    const ROWS: usize = 4000;
    let (servers, kafka, mut random) = (MySql::shared_pair(), Kafka::shared(), machine::seeded());
    let mut load = Load::create("kills", &servers, ROWS as u64);
    // The limit stretches the copy, so that kills land inside it.
    let pipeline = load
        .pipeline()
        .from(&servers)
        .to(kafka)
        .set("source.copy", "chunk_rows", 50);
    let pipeline = pipeline
        .set("sink.topics", "partitions", 3)
        .set("limits.each_shard", "rows_per_second", 700);
    let (mut tailrace, audit) = streaming(&mut load, &pipeline, kafka, BOTH);

    let mut crash = |tailrace: &mut Tailrace| {
        std::thread::sleep(Duration::from_millis(random.random_range(0..300)));
        tailrace.process.kill();
        tailrace.start_again();
    };
    let mut copied_at_kills = Vec::new();
    for _ in 0..3 {
        let copied = audit.copied();
        audit.wait_until("the copy goes on", |audit| {
            audit.copied() > copied || audit.copied() > ROWS
        });
        crash(&mut tailrace);
        copied_at_kills.push(audit.copied());
    }
    audit.verify(&mut load);
    assert!(
        copied_at_kills[0] < audit.copied(),
        "no kill landed inside the copy: {copied_at_kills:?}"
    );

    load.start();
    for round in 0..3 {
        audit.wait_for_fresh_changes(BOTH);
        crash(&mut tailrace);
        if round == 1 {
            // This one lands in the recovery from the last.
            crash(&mut tailrace);
        }
    }
    audit.wait_for_fresh_changes(BOTH);
    audit.verify(&mut load);
}

#[test]
fn a_restart_or_a_crash_of_mysql_loses_and_repeats_nothing() {
    let (mut mysql, kafka) = (MySql::start(), Kafka::shared());
    let mut load = Load::create("restart", &[&mysql], 200);
    let pipeline = load.pipeline().from(&[&mysql]).to(kafka);
    let (_tailrace, audit) = streaming(&mut load, &pipeline, kafka, &["s1"]);

    for end in [MySql::stop, MySql::kill] {
        end(&mut mysql);
        mysql.start_again();
        audit.wait_for_fresh_changes(&["s1"]);
    }
    audit.verify(&mut load);
}

#[test]
fn a_restart_or_a_crash_of_the_broker_loses_and_repeats_nothing() {
    let (servers, mut kafka) = (MySql::shared_pair(), Kafka::start());
    let mut load = Load::create("broker", &servers, 200);
    let pipeline = load.pipeline().from(&servers).to(&kafka);
    let (_tailrace, audit) = streaming(&mut load, &pipeline, &kafka, BOTH);

    for end in [Kafka::stop, Kafka::kill] {
        end(&mut kafka);
        kafka.start_again();
        audit.wait_for_fresh_changes(BOTH);
    }
    audit.verify(&mut load);
}

#[test]
fn a_broker_that_has_lost_the_lead_without_knowing_it_is_not_believed_about_the_checkpoint() {
    let (mysql, kafka) = (MySql::shared(), Kafka::start());
    let mut session = mysql.create_database("deposed");
    session.run("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    // A client asks any broker who leads, so it takes several for one to ask the deposed.
    let pipeline = |_| Pipeline::new(&machine::unique("p"), "deposed").from(&[mysql]);
    let pipelines: Vec<_> = (0..6)
        .map(pipeline)
        .map(|it| it.set("sink", "checkpoint_topic", "checkpoints"))
        .collect();
    let run_all = |kafka: &Kafka| -> Vec<Tailrace> {
        pipelines
            .iter()
            .map(|it| Tailrace::spawn(&["run", &it.clone().to(kafka).file(), "--until-caught-up"]))
            .collect()
    };
    // Their exits are also the test that a process ends cleanly while Kafka's clients are still closing.
    let finish = |runs: Vec<Tailrace>| runs.into_iter().for_each(|mut run| drop(run.finish().succeeded()));
    // Kafka's transaction log and the records stay on the broker that stays well.
    Tailrace::catch_up(&pipeline(0).to(&kafka));
    pipelines
        .iter()
        .for_each(|pipeline| kafka.create_topic(&pipeline.topic("t"), 1, &[]));
    let (deposed, to_controller) = kafka.add_broker();
    kafka.create_topic_on("checkpoints", &[1, 0]);
    finish(run_all(&kafka));

    to_controller.set_refusing(true);
    wait::until("the other broker leads", || kafka.leader("checkpoints") == Some(0));
    session.run("INSERT INTO t VALUES (2)");
    finish(run_all(&kafka));

    let runs = run_all(&deposed);
    wait::until("each task has started, or has declined to", || {
        runs.iter().all(|run| {
            [": reading ", "retrying"]
                .iter()
                .any(|word| run.process.log().contains(word))
        })
    });
    to_controller.set_refusing(false);
    finish(runs);
    for pipeline in &pipelines {
        let ids: Vec<_> = kafka
            .read(&pipeline.topic("t"))
            .iter()
            .map(|it| it.value["after"]["id"].clone())
            .collect();
        assert_eq!(ids, [1, 2]);
    }
}

#[test]
fn kafka_stalled_beyond_the_transaction_timeout_holds_the_reader_back_and_then_gets_each_change_once() {
    const MEMORY: f64 = (16 << 20) as f64;
    let (mysql, mut kafka) = (MySql::shared(), Kafka::start());
    let mut load = Load::create("stall", &[mysql], 200);
    let pipeline = load
        .pipeline()
        .from(&[mysql])
        .to(&kafka)
        .set("sink.client", "transaction.timeout.ms", "4000");
    load.start();
    let mut tailrace = Tailrace::spawn(&["run", &pipeline.file(), "--memory", "16MiB"]);
    let audit = Audit::start(&kafka, &pipeline);
    audit.wait_for_fresh_changes(&["s1"]);
    load.mark();

    kafka.freeze();
    wait::until("the lag shows a stall of twice the transaction timeout", || {
        let buffered = tailrace.metric("tailrace_buffered_bytes", &[]).unwrap_or_default();
        assert!(buffered <= MEMORY, "{buffered} bytes are buffered");
        tailrace
            .metric("tailrace_lag_seconds", &[])
            .is_some_and(|lag| lag > 8.0)
    });
    kafka.thaw();
    audit.wait_for_fresh_changes(&["s1"]);
    audit.verify(&mut load);
}

#[test]
fn a_large_transaction_arrives_whole_though_its_connection_is_cut_twice_and_the_process_killed() {
    // Each row takes about 130 bytes of binlog, after 50 for the ledger.
    const ROWS: usize = 20_000;
    let (mysql, kafka) = (MySql::start(), Kafka::shared());
    let proxy = Proxy::to(&mysql.address());
    let mut load = Load::create("cut", &[&mysql], ROWS as u64);
    let pipeline = load
        .pipeline()
        .shard("s1", &[proxy.address()])
        .to(kafka)
        .set("source", "read_timeout", "60s");
    let (mut tailrace, audit) = (Tailrace::run(&pipeline), Audit::start(kafka, &pipeline));
    audit.wait_until("the copy is done", |audit| audit.copied() == ROWS);

    proxy.allow(0);
    load.update_all(0);
    for (attempt, bytes) in [1_400_000, 1_900_000, 2_400_000].into_iter().enumerate() {
        let before = audit.streamed();
        proxy.allow(bytes);
        audit.wait_until("a further part has come", |audit| {
            proxy.is_holding_back() && audit.streamed() > before
        });
        assert!(audit.streamed() < ROWS, "the cut must fall inside the transaction");
        if attempt < 2 {
            assert!(proxy.cut() > 0);
        } else {
            tailrace.process.kill();
            proxy.cut();
            tailrace.start_again();
        }
    }
    proxy.allow_all();
    audit.verify(&mut load);
}

#[test]
fn a_connection_that_falls_silent_is_replaced() {
    let (mysql, kafka) = (MySql::shared(), Kafka::shared());
    let proxy = Proxy::to(&mysql.address());
    let mut load = Load::create("silent", &[mysql], 200);
    let pipeline = load
        .pipeline()
        .shard("s1", &[proxy.address()])
        .to(kafka)
        .set("source", "read_timeout", "3s");
    let (_tailrace, audit) = streaming(&mut load, &pipeline, kafka, &["s1"]);

    assert!(proxy.black_hole() > 0);
    audit.wait_for_fresh_changes(&["s1"]);
    audit.verify(&mut load);
}

#[test]
fn a_shard_that_is_down_holds_up_no_other_and_joins_in_when_it_is_back() {
    let (up, mut down, kafka) = (MySql::shared(), MySql::start(), Kafka::shared());
    let mut load = Load::create("down", &[up, &down], 200);
    let pipeline = load
        .pipeline()
        .from(&[up, &down])
        .shard("never", &[dead_address()])
        .to(kafka);
    down.stop();
    load.start();
    let (mut tailrace, audit) = (Tailrace::run(&pipeline), Audit::start(kafka, &pipeline));
    audit.wait_for_fresh_changes(&["s1"]);
    tailrace.wait_for_metric("tailrace_task_up", &[("shard", "s2")], |up| up == 0.0);

    down.start_again();
    audit.wait_for_fresh_changes(BOTH);
    load.mark();
    audit.wait_for_fresh_changes(BOTH);
    audit.verify(&mut load);
    let restarts = tailrace.metric("tailrace_task_restarts_total", &[("shard", "s1")]);
    assert_eq!(restarts.unwrap_or_default(), 0.0, "the healthy shard was disturbed");
}
