//! A DMS task's documents, as AWS describes them, imported and run.

use testbed::kinesis::Kinesis;
use testbed::{MySql, Tailrace};

use super::{pipeline_from, saved};

const TASKS: &str = include_str!("../../../node/import/src/tests/samples/tasks.json");
const ENDPOINTS: &str = include_str!("../../../node/import/src/tests/samples/endpoints.json");

#[test]
fn a_stream_goes_on_from_the_tasks_checkpoint_with_the_tasks_partition_keys() {
    let mysql = MySql::start();
    let mut session = mysql.create_database("shop");
    session.run("CREATE TABLE orders (id INT PRIMARY KEY, customer INT); CREATE TABLE notes (id INT PRIMARY KEY)");
    session.run("INSERT INTO orders VALUES (1, 7)");
    let end = session.rows("SHOW BINARY LOGS").pop().unwrap();
    let checkpoint = format!(
        "RecoveryCheckpoint=checkpoint:V1#4#{0}:{1}:-1:{1}:77:{0}:{1}#0#0#*#0#8",
        end[0], end[1]
    );
    session.run("INSERT INTO orders VALUES (2, 8); INSERT INTO notes VALUES (3)");

    for (threads, keys) in [("8", ["2", "3"]), ("0", ["shop.notes", "shop.orders"])] {
        let stream = Kinesis::shared().stream(1);
        let endpoints = ENDPOINTS
            .replace("db1", "127.0.0.1")
            .replace("3306", &mysql.port().to_string());
        let endpoints = endpoints.replace("stream/orders", &format!("stream/{}", stream.name));
        let endpoints = saved(
            "endpoints.json",
            &endpoints.replace("kinesis:eu-west-1", "kinesis:us-east-1"),
        );
        let (tasks, threads) = (
            saved("tasks.json", TASKS),
            format!("TargetMetadata.ParallelApplyThreads={threads}"),
        );
        let file = pipeline_from(&["import", &tasks, &endpoints, "--set", &checkpoint, "--set", &threads]);
        let environment = [("AWS_ENDPOINT_URL_KINESIS", &*stream.gate.endpoint)];
        Tailrace::spawn_with(
            &[
                "run",
                &file,
                "--data-dir",
                &testbed::tailrace::data_dir(),
                "--until-caught-up",
            ],
            &environment,
        )
        .finish()
        .succeeded();

        let mut records = stream.read();
        records.sort_by(|a, b| a.key.cmp(&b.key));
        assert_eq!(records.iter().map(|record| &record.key).collect::<Vec<_>>(), keys);
        assert!(records.iter().any(|record| record.value["data"]["who"] == "8:2"));
    }
}
