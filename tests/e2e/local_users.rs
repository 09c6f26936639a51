//! These tests cover a node on loopback without TLS, and the other users of its machine.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::process::Process;
use testbed::tailrace::{Outcome, binary};
use testbed::{MySql, Tailrace, machine, wait};

use crate::scene::small_table;

const DENIED: i32 = 5;
const NOBODY: u32 = 65534;
const ADMIN_TOKEN: &str = "the-admin-token-0123";
const READER_TOKEN: &str = "the-reader-token-0123";

/// A user without privileges, and a folder in which it has the binary.
struct Stranger {
    folder: tempfile::TempDir,
}

impl Stranger {
    /// Only root can act as another user.
    fn new() -> Option<Self> {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        if folder.path().metadata().unwrap().uid() != 0 {
            return None;
        }
        let stranger = Self { folder };
        std::os::unix::fs::chown(stranger.folder.path(), Some(NOBODY), None).unwrap();
        if fs::hard_link(binary(), stranger.binary()).is_err() {
            fs::copy(binary(), stranger.binary()).unwrap();
        }
        Some(stranger)
    }

    fn binary(&self) -> PathBuf {
        self.folder.path().join("tailrace")
    }

    fn command(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .uid(NOBODY)
            .gid(NOBODY)
            .env_clear()
            .current_dir(self.folder.path());
        command
    }

    fn admin(&self, address: &str, token: &str, arguments: &[&str]) -> Outcome {
        let mut command = self.command(&self.binary(), arguments);
        let output = command
            .args(["--cluster", address])
            .env("TAILRACE_TOKEN", token)
            .output()
            .unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Outcome {
            status: output.status,
            stdout,
            stderr,
        }
    }

    fn node(&self, name: &str, listen: &str, options: &[&str]) -> Process {
        let mut command = self.command(&self.binary(), &["node", "--data-dir", name, "--listen", listen]);
        command.args(options);
        Process::spawn(name, command, &machine::scratch(name).join("log"))
    }
}

/// The status of an HTTP request. Where the tests cannot act as another user, the caller that is not trusted is a web
/// page in the browser of the node's own user.
fn untrusted_get(stranger: Option<&Stranger>, address: &str, path: &str, options: &[&str]) -> String {
    let curl = Path::new("/usr/bin/curl");
    let mut command = stranger.map_or_else(|| Command::new(curl), |stranger| stranger.command(curl, &[]));
    if stranger.is_none() {
        command.args(["--header", "Origin: https://example.com"]);
    }
    command
        .args([
            "--silent",
            "--noproxy",
            "*",
            "--output",
            "/dev/null",
            "--write-out",
            "%{http_code}",
        ])
        .args(options);
    String::from_utf8(command.arg(format!("http://{address}{path}")).output().unwrap().stdout).unwrap()
}

#[test]
fn another_user_gets_only_metrics_and_health_from_a_run_unless_it_has_a_token() {
    let pipeline = small_table(MySql::shared()).1;
    let [admin, reader] = [ADMIN_TOKEN, READER_TOKEN].map(|token| {
        let file = machine::scratch("token").join("token");
        machine::write(&file, token);
        file.display().to_string()
    });
    let mut run = Tailrace::spawn(&[
        "run",
        &pipeline.file(),
        "--admin-token-file",
        &admin,
        "--reader-token-file",
        &reader,
    ]);
    run.printed(1);
    let (address, stranger) = (run.address(), Stranger::new());
    run.admin(&["resume", pipeline.name()]).succeeded();
    assert_eq!(run.get("/").0, 200);

    for caller in [stranger.as_ref(), None] {
        let answers = ["/metrics", "/healthz", "/readyz", "/"].map(|path| untrusted_get(caller, &address, path, &[]));
        assert_eq!(answers, ["200", "200", "200", "401"]);
        assert_eq!(
            untrusted_get(caller, &address, "/", &["--user", &format!("any:{READER_TOKEN}")]),
            "200"
        );
    }

    if let Some(stranger) = stranger {
        let file = stranger.folder.path().join("pipeline.toml");
        fs::copy(pipeline.file(), &file).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
        let commands: [&[&str]; 3] = [
            &["tasks"],
            &["apply", "pipeline.toml", "--no-check"],
            &["backup", "backup.json"],
        ];
        let codes = |token| commands.map(|command| stranger.admin(&address, token, command).status.code().unwrap());
        assert_eq!(codes(""), [DENIED; 3]);
        assert_eq!(codes("not-the-token-0123456"), [DENIED; 3]);
        assert_eq!(codes(READER_TOKEN), [0, DENIED, DENIED]);
        assert_eq!(codes(ADMIN_TOKEN), [0; 3]);
        stranger
            .admin(&address, "", &["status"])
            .said(&["own user", "sudo", "token"]);
        nodes_of_two_users_do_not_join_each_other(&stranger, &mut run);
    }
}

fn nodes_of_two_users_do_not_join_each_other(stranger: &Stranger, ours: &mut Tailrace) {
    let joiner = stranger.node("joiner", &machine::free_address(), &["--join", &ours.address()]);
    wait::until("the other user's node is refused", || joiner.log().contains("own user"));
    assert_eq!(
        ours.admin(&["nodes", "--json"])
            .succeeded()
            .json()
            .as_array()
            .unwrap()
            .len(),
        1
    );

    // The other user's node takes commands from root, and would let root's node join.
    let theirs = machine::free_address();
    let _founder = stranger.node("founder", &theirs, &[]);
    wait::until("root is answered", || {
        Tailrace::command(&["nodes", "--cluster", &theirs]).status.success()
    });
    stranger.admin(&theirs, "", &["nodes"]).succeeded();
    let with_token =
        Tailrace::spawn_with(&["nodes", "--cluster", &theirs], &[("TAILRACE_TOKEN", ADMIN_TOKEN)]).finish();
    with_token.failed().said(&["belongs to another user"]);
    let folder = machine::scratch("data").display().to_string();
    let mut node = Tailrace::spawn(&[
        "node",
        "--data-dir",
        &folder,
        "--listen",
        "127.0.0.1:0",
        "--join",
        &theirs,
    ]);
    node.logged("belongs to another user");
}
