//! Short runs of the suite: the product passes, and without a safeguard it does not.

use std::process::Command;
use std::sync::Mutex;

/// A run needs the whole machine.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Whether it passed, what it printed, and its report.
fn chaos(scenario: &str, seed: &str, options: &[&str]) -> (bool, String, String) {
    let _alone = ONE_AT_A_TIME.lock();
    // Kept, since only the nodes' logs explain a failure.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tailrace-chaos"));
    let output = command.args([scenario, "--seed", seed]).args(options).arg("--out").arg(&folder).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "it crashed, with {}: {printed}", output.status);
    let report = std::fs::read_to_string(folder.join(format!("{scenario}-{seed}/report.html")));
    (output.status.success(), printed.clone(), report.unwrap_or_else(|error| panic!("no report ({error}): {printed}")))
}

#[test]
fn a_minute_of_mixed_faults_does_no_damage() {
    let (has_passed, printed, report) = chaos("mixed", "1", &["--duration", "60s"]);
    assert!(has_passed, "{printed}");
    assert!(report.contains("The chaos run passed") && report.contains("./dev chaos mixed --seed 1 --duration 60s"));
}

#[test]
fn without_fencing_a_dead_owner_s_commit_repeats_changes() {
    let (has_passed, printed, report) =
        chaos("zombie-commit", "1", &["--duration", "1s", "--no-edits", "--without", "fencing"]);
    assert!(!has_passed && printed.contains("repeated changes"), "{printed}");
    assert!(report.contains("The chaos run failed"));
}

#[test]
fn without_leases_a_node_that_is_cut_off_remains_an_owner() {
    let (has_passed, printed, _) =
        chaos("cut-from-coordinator", "1", &["--duration", "1s", "--no-edits", "--without", "leases"]);
    assert!(!has_passed && printed.contains("overlapping owners"), "{printed}");
}
