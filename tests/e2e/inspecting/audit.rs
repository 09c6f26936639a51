use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};
use testbed::{Cluster, Kafka, MySql, Tailrace, machine, mysql, wait};

use super::{DENIED, make_certificates};
use crate::scene::small_table;

fn entries(cluster: &mut Cluster, arguments: &[&str]) -> Vec<Value> {
    wait::eventually("the audit list is read", || {
        let outcome = cluster.admin(&[&["audit", "--json"], arguments].concat());
        let entries = outcome.status.success().then(|| outcome.json()["entries"].take());
        entries.and_then(|it| it.as_array().cloned()).ok_or(outcome.to_string())
    })
}

fn lines(entries: &[Value], fields: &[&str]) -> Vec<String> {
    let line = |entry: &Value| Vec::from_iter(fields.iter().filter_map(|field| entry[*field].as_str())).join("|");
    entries.iter().map(line).collect()
}

#[test]
fn changes_are_listed_with_their_callers_through_a_failover_and_a_restore() {
    let tls = make_certificates();
    let mut cluster = Cluster::start_with(3, &["--tls-dir", &tls]);
    let pipeline = small_table(MySql::shared())
        .1
        .set("source", "password", mysql::PASSWORD);
    let (name, table) = (pipeline.name(), format!("{}.t", pipeline.database()));
    let edited = pipeline
        .clone()
        .with("[[filters]]\ntables = ['*.t']\nwhere = 'v != 424242'");
    cluster.apply(&pipeline);
    cluster.settled(1);

    let follower = cluster.follower();
    let (node, address) = (
        cluster.nodes[follower].id.clone(),
        cluster.nodes[follower].address.clone(),
    );
    let with_token = |role: &str, arguments: &[&str]| {
        let (ca, token) = (format!("{tls}/ca.pem"), format!("{tls}/{role}.token"));
        let options = ["--cluster", &address, "--tls-ca", &ca, "--token-file", &token];
        Tailrace::command(&[arguments, &options].concat())
    };
    with_token("admin", &["copy", name, &table, "--where", "v == 424242"]).succeeded();
    with_token("admin", &["apply", &edited.file(), "--no-check"]).succeeded();
    with_token("admin", &["pause", name]).succeeded();
    // None of these changes anything.
    with_token("admin", &["pause", name]).succeeded();
    with_token("admin", &["apply", &edited.file(), "--no-check"]).succeeded();
    with_token("admin", &["apply", &pipeline.file(), "--no-check", "--dry-run"]).succeeded();
    with_token("admin", &["accept", name, &table]).failed();
    with_token("admin", &["remove", &node]).failed();
    assert_eq!(with_token("reader", &["resume", name]).status.code(), Some(DENIED));
    cluster.admin(&["drain", &node]).succeeded();
    cluster.admin(&["undrain", &node]).succeeded();
    cluster.admin(&["purge", name, "--yes"]).failed();
    cluster.admin(&["delete", name]).succeeded();
    cluster.admin(&["purge", name, "--dry-run"]).succeeded();
    cluster.admin(&["purge", name, "--yes"]).succeeded();

    let listed = entries(&mut cluster, &[]);
    let admin = "certificate CN=admin, OU=tailrace-admin";
    let expected = [
        format!("{admin}|apply|{name}|created; added shard s1"),
        format!("admin token|copy-where|{name}|table {table}"),
        format!("admin token|apply|{name}|changed filters"),
        format!("admin token|pause|{name}|"),
        format!("{admin}|drain|node {node} at {address}"),
        format!("{admin}|undrain|node {node} at {address}"),
        format!("{admin}|delete|{name}|"),
        format!("{admin}|purge|{name}|"),
    ];
    assert_eq!(lines(&listed, &["who", "action", "pipeline", "details"]), expected);
    assert_eq!(lines(&listed, &["address", "api"]), ["127.0.0.1|admin"; 8]);
    assert_eq!(entries(&mut cluster, &[name]).len(), 6);
    let text = cluster.admin(&["audit"]).said(&["admin token from 127.0.0.1"]).stdout;
    assert!(!text.contains(mysql::PASSWORD) && !text.contains("424242"), "{text}");

    let leader = cluster.leader();
    cluster.nodes[leader].kill();
    assert_eq!(entries(&mut cluster, &[]), listed);
    let [backup, data_dir] = ["backup", "data"].map(|it| machine::scratch("restore").join(it).display().to_string());
    cluster.admin(&["backup", &backup]).succeeded();
    let last = entries(&mut cluster, &[]).pop().unwrap();
    assert_eq!(json!([last["action"], last["is_read_only"]]), json!(["backup", true]));
    drop(cluster);
    Tailrace::command(&["restore", &backup, "--data-dir", &data_dir]).succeeded();
    let mut restored = Cluster::default();
    restored.add_on("a", data_dir);
    assert_eq!(entries(&mut restored, &[]), listed);
}

#[test]
fn a_call_of_connects_api_is_listed_with_its_local_user() {
    let mut cluster = Cluster::start(2);
    let (_, pipeline) = small_table(MySql::shared());
    cluster.apply(&pipeline);
    cluster.settled(1);
    let follower = cluster.follower();
    let url = format!(
        "http://{}/connectors/{}",
        cluster.nodes[follower].address,
        pipeline.name()
    );
    let calls = [
        ("POST", "/tasks/0/restart"),
        ("DELETE", "/offsets"),
        ("PUT", "/stop"),
        ("PUT", "/resume"),
        ("DELETE", ""),
    ];
    let succeeded = calls.map(|(method, path)| {
        let (status, _) = wait::call(method, &format!("{url}{path}"), &[], &Value::Null).unwrap();
        status < 300
    });
    assert_eq!(succeeded, [true, false, true, true, true]);

    let listed = entries(&mut cluster, &[pipeline.name()]);
    assert_eq!(
        lines(&listed, &["api", "action"]),
        [
            "admin|apply",
            "connect|restart",
            "connect|stop",
            "connect|resume",
            "connect|delete"
        ]
    );
    let user = machine::scratch("own").metadata().unwrap().uid();
    assert_eq!(lines(&listed, &["who"]), vec![format!("local user {user}"); 5]);
}

#[test]
fn a_skip_is_listed_once_after_the_look_at_its_row() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("ALTER TABLE t ADD body TEXT");
    let pipeline = pipeline.to(Kafka::shared());
    Kafka::shared().create_topic(&pipeline.topic("t"), 1, &[("max.message.bytes", "20000")]);
    let mut cluster = Cluster::start(1);
    cluster.apply(&pipeline);
    cluster.nodes[0].tailrace.wait_for_rows(1);
    session.run("INSERT INTO t VALUES (424242, 1, REPEAT('x', 40000))");
    let skip = ["skip", pipeline.name(), "--shard", "s1", "--yes"];
    wait::until("the row is skipped", || cluster.admin(&skip).status.success());

    let listed = entries(&mut cluster, &[]);
    let mut actions = lines(&listed, &["action"]);
    // On a slow machine the command looks for more than a minute.
    actions.retain(|action| action != "find-blockers");
    assert_eq!(actions, ["apply", "skip"]);
    assert_eq!(
        json!([listed[1]["action"], listed[1]["is_read_only"]]),
        json!(["find-blockers", true])
    );
    assert!(!json!(listed).to_string().contains("424242"));
}
