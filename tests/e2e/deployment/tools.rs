//! The repository's files, and the programs that read them.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use testbed::machine;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// This function returns a program of a service that `install.py` has installed.
pub fn installed(service: &str, program: &str) -> Command {
    Command::new(machine::service(service).join(program))
}

/// This function returns what a command prints if it succeeds, or else all that it said.
#[track_caller]
pub fn output(command: &mut Command) -> Result<String, String> {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() {
        Ok(stdout)
    } else {
        Err(format!("{command:?}: {}\n{stdout}{stderr}", output.status))
    }
}

/// The documents of a YAML file.
pub fn yaml(path: &Path) -> Vec<Value> {
    let script = "import json, sys, yaml; json.dump(list(yaml.safe_load_all(open(sys.argv[1]))), sys.stdout)";
    let json = output(installed("manifests", "venv/bin/python").args(["-c", script]).arg(path)).unwrap();
    serde_json::from_str(&json).unwrap()
}

/// This function fails on a status of 400 or more. Like the kubelet, it checks no certificate.
pub fn curl(arguments: &[&str]) -> Result<String, String> {
    let options = [
        "--disable",
        "--no-progress-meter",
        "--fail-with-body",
        "--insecure",
        "--noproxy",
        "*",
        "-m",
        "30",
    ];
    output(Command::new("curl").args(options).args(arguments))
}

/// An absent field has no items.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

pub fn strings(list: &Value) -> Vec<String> {
    items(list).iter().map(|item| text(item).to_owned()).collect()
}

#[track_caller]
pub fn find<'a>(list: &'a [Value], key: &str, wanted: &Value) -> &'a Value {
    list.iter()
        .find(|item| item[key] == *wanted)
        .unwrap_or_else(|| panic!("nothing has {key} {wanted} in {list:?}"))
}
