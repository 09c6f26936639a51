//! Closed pipes, files that are far too large, what a deleted pipeline leaves behind, and a busy apt.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use testbed::process::Process;
use testbed::{Cluster, MySql, Tailrace, machine, mysql, tailrace, wait};

use crate::scene::small_table;

/// This function runs a line of bash in which `$0` is the product. The result is the exit code of its first command,
/// and its stderr.
fn shell(line: &str, arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new("bash");
    command
        .args(["-c", &format!("{line}; exit ${{PIPESTATUS[0]}}")])
        .arg(tailrace::binary())
        .args(arguments);
    command.env("MYSQL_PASSWORD", mysql::PASSWORD);
    let folder = machine::scratch("shell");
    let mut process = Process::spawn_split("bash", command, &folder.join("stdout"), &folder.join("stderr"));
    (process.wait().code(), process.log())
}

#[test]
fn a_command_whose_reader_has_gone_ends_quietly() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run(&format!("INSERT INTO t SELECT n, n FROM {}", mysql::numbers(2000)));
    for line in [
        r#""$0" run "$1" 2>&1 | head -1"#,
        r#""$0" run "$1" --log-format json 2>&1 | head -1"#,
        r#""$0" run "$1" | head -1"#,
        r#""$0" run "$1" --until-caught-up | head -1"#,
        r#""$0" check "$1" | true"#,
    ] {
        let (code, stderr) = shell(line, &[&pipeline.file()]);
        assert_eq!(code, Some(141), "{line}: {stderr}");
        assert!(
            !["panicked", "error", "stdout"]
                .iter()
                .any(|word| stderr.to_lowercase().contains(word)),
            "{line}: {stderr}"
        );
    }
}

#[test]
fn a_node_goes_on_when_the_reader_of_its_log_has_gone() {
    for format in ["text", "json"] {
        let ((_, pipeline), address, folder) = (
            small_table(MySql::shared()),
            machine::free_address(),
            machine::scratch("node"),
        );
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = Command::new("timeout");
        command
            .arg("120")
            .arg(tailrace::binary())
            .args(["node", "--listen", &address, "--log-format", format]);
        command
            .arg("--data-dir")
            .arg(folder.join("data"))
            .env("MYSQL_PASSWORD", mysql::PASSWORD);
        let mut node = command.stdout(Stdio::piped()).stderr(writer).spawn().unwrap();
        assert!(
            BufReader::new(reader)
                .lines()
                .any(|line| line.unwrap().contains("listening on"))
        );

        Tailrace::command(&["apply", &pipeline.file(), "--cluster", &address]).succeeded();
        let first = BufReader::new(node.stdout.as_mut().unwrap()).lines().next();
        assert!(
            first.is_some_and(|line| line.unwrap().contains(r#""op":"r""#)),
            "the task printed no row"
        );
        // `timeout` hands the signal on, and gives the node's own exit code.
        assert!(
            Command::new("bash")
                .args(["-c", r#"kill "$0""#, &node.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
        assert!(node.wait().unwrap().success());
    }
}

#[test]
fn a_file_past_its_limit_is_refused_by_name() {
    let folder = machine::scratch("large");
    let large = folder.join("large.json").display().to_string();
    std::fs::File::create(&large).unwrap().set_len(8 << 30).unwrap();
    let (_, pipeline) = small_table(MySql::shared());
    let refused = |arguments: &[&str], limit: &str| {
        Tailrace::command(arguments)
            .failed()
            .said(&["large.json", &format!("larger than {limit}")]);
    };
    refused(&["import", &large], "8 MiB");
    refused(&["check", &large], "4 MiB");
    refused(
        &["status", "--cluster", &machine::dead_address(), "--token-file", &large],
        "4 MiB",
    );
    refused(
        &["restore", &large, "--data-dir", folder.join("data").to_str().unwrap()],
        "1024 MiB",
    );
    refused(
        &["check", &pipeline.clone().set("table_mappings", "file", &*large).file()],
        "4 MiB",
    );
    refused(
        &[
            "check",
            &pipeline.set("source", "password", format!("${{file:{large}}}")).file(),
        ],
        "1 MiB",
    );
}

#[test]
fn a_deleted_pipeline_leaves_the_metrics_and_an_idle_one_stays() {
    let mut cluster = Cluster::start(1);
    let [kept, deleted] = [(); 2].map(|()| small_table(MySql::shared()).1);
    for pipeline in [&kept, &deleted] {
        cluster.apply(pipeline);
        let labels = [("pipeline", pipeline.name())];
        cluster.nodes[0]
            .tailrace
            .wait_for_metric("tailrace_rows_out_total", &labels, |rows| rows == 1.0);
    }
    cluster.admin(&["delete", deleted.name()]).succeeded();
    let (node, label) = (
        &mut cluster.nodes[0].tailrace,
        format!("pipeline=\"{}\"", deleted.name()),
    );
    wait::eventually("the deleted pipeline has no series", || {
        node.get("/metrics")
            .1
            .lines()
            .find(|line| line.contains(&label))
            .map_or(Ok(()), |line| Err(line.into()))
    });
    assert_eq!(
        node.metric("tailrace_rows_out_total", &[("pipeline", kept.name())]),
        Some(1.0)
    );
}

#[test]
fn dev_waits_while_another_program_holds_a_lock_of_apt() {
    let folder = machine::scratch("programs");
    // Each of apt's commands meets the lock once.
    let apt =
        r#"[ -e "$0.$2" ] && exit; touch "$0.$2"; echo 'E: Could not get lock /var/lib/apt/lists/lock.' >&2; exit 100"#;
    let sudo = r#"[ "$1" = -n ] || exec "$@""#;
    for (name, script) in [
        ("apt-get", apt),
        ("sudo", sudo),
        ("dpkg-query", "exit 1"),
        ("cargo", "exit 7"),
    ] {
        machine::write(&folder.join(name), format!("#!/bin/sh\n{script}\n"));
        std::fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let dev = concat!(env!("CARGO_MANIFEST_DIR"), "/../dev");
    let (code, stderr) = shell(r#"PATH="$1:$PATH" "$2" package"#, &[folder.to_str().unwrap(), dev]);
    assert_eq!(code, Some(7), "it did not get as far as the build: {stderr}");
    assert!(
        stderr.contains("Waiting for another program") && folder.join("apt-get.install").exists(),
        "{stderr}"
    );
}
