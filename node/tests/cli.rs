//! The command line, as far as it needs no service.

use std::process::{Command, Output};

fn tailrace(arguments: &[&str]) -> (Option<i32>, String) {
    let Output { status, stdout, stderr } =
        Command::new(env!("CARGO_BIN_EXE_tailrace")).args(arguments).output().unwrap();
    (status.code(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[test]
fn a_missing_file_is_named() {
    for command in ["run", "check"] {
        let (code, output) = tailrace(&[command, "no-such-pipeline.toml"]);
        assert_eq!(code, Some(1));
        assert!(output.contains("cannot read no-such-pipeline.toml"), "{output}");
    }
}

#[test]
fn an_endless_file_is_refused() {
    let (code, output) = tailrace(&["run", "/dev/zero"]);
    assert_eq!(code, Some(1));
    assert!(output.contains("larger than 4 MiB"), "{output}");
}

#[test]
fn another_kind_of_url_is_refused_without_showing_its_password() {
    let (code, output) = tailrace(&["run", "postgres://user:hunter2@db/shop"]);
    assert_eq!(code, Some(1));
    assert!(output.contains("mysql://") && !output.contains("hunter2"), "{output}");
}
