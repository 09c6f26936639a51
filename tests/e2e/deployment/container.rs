//! This module runs a container's command as a plain process, with its addresses on loopback and its mounts in scratch
//! folders.
//!
//! An address or a path that the container would not have fails the test.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::process::Process;
use testbed::tailrace::{self, Outcome};
use testbed::{machine, wait};

use super::tools::read;

/// A loopback address stands for each `host:port`.
pub type Network = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Container {
    pub name: String,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// This field says where each path in the container is on this machine.
    pub mounts: BTreeMap<String, PathBuf>,
    network: Network,
}

/// This function returns the port that a command serves to other containers.
pub fn served_port(command: &[String]) -> Option<&str> {
    command
        .iter()
        .find_map(|argument| Some(argument.split_once("=0.0.0.0:")?.1))
}

impl Container {
    pub fn new(host: &str, command: Vec<String>, network: &Network) -> Self {
        let mut network = network.clone();
        if let Some(port) = served_port(&command) {
            let own = network[&format!("{host}:{port}")].clone();
            network.extend(["0.0.0.0", "127.0.0.1"].map(|ip| (format!("{ip}:{port}"), own.clone())));
        }
        Self {
            name: host.into(),
            command,
            environment: BTreeMap::new(),
            mounts: BTreeMap::new(),
            network,
        }
    }

    /// This method mounts a copy of a file or folder, in which addresses and paths are this machine's.
    pub fn mount_translated(&mut self, source: &Path, target: &str) {
        let copy = machine::scratch("mount").join(source.file_name().unwrap());
        self.mounts.insert(target.into(), copy.clone());
        self.copy_translated(source, &copy);
    }

    fn copy_translated(&self, source: &Path, copy: &Path) {
        if source.is_dir() {
            std::fs::create_dir(copy).unwrap();
            for entry in source.read_dir().unwrap().map(Result::unwrap) {
                self.copy_translated(&entry.path(), &copy.join(entry.file_name()));
            }
        } else {
            machine::write(copy, self.translate(&read(source)));
        }
    }

    /// This method replaces each `host:port` and each absolute path in a text.
    pub fn translate(&self, text: &str) -> String {
        let ends_word = |c: char| !c.is_ascii_alphanumeric() && !"./:_-".contains(c);
        let translate_piece = |piece: &str| {
            let word = piece.trim_end_matches(ends_word);
            self.translate_word(word) + &piece[word.len()..]
        };
        text.split_inclusive(ends_word).map(translate_piece).collect()
    }

    fn translate_word(&self, word: &str) -> String {
        let name = &self.name;
        if let Some(scheme) = ["file:", "http://"].into_iter().find(|scheme| word.starts_with(scheme)) {
            format!("{scheme}{}", self.translate_word(&word[scheme.len()..]))
        } else if word.starts_with('/') && word != "/" {
            let mount = self
                .mounts
                .iter()
                .rev()
                .find(|(target, _)| Path::new(word).starts_with(target));
            let (target, folder) = mount.unwrap_or_else(|| panic!("{name} has nothing mounted at {word}"));
            format!("{}{}", folder.display(), &word[target.len()..])
        } else if word
            .rsplit_once(':')
            .is_some_and(|(_, port)| port.parse::<u16>().is_ok())
        {
            self.network
                .get(word)
                .unwrap_or_else(|| panic!("{name} would find nothing at {word}"))
                .clone()
        } else {
            word.into()
        }
    }

    pub fn start(&self) -> Process {
        Process::spawn(
            &self.name,
            self.prepare(&self.command),
            &machine::scratch("container").join("log"),
        )
    }

    /// This method runs a command to its end, as `exec` would.
    pub fn run(&self, command: &[impl AsRef<str>]) -> Outcome {
        let folder = machine::scratch("exec");
        let (stdout, log) = (folder.join("stdout"), folder.join("log"));
        let mut process = Process::spawn_split(&self.name, self.prepare(command), &stdout, &log);
        Outcome {
            status: process.wait_within(wait::PATIENCE),
            stdout: read(stdout),
            stderr: process.log(),
        }
    }

    fn prepare(&self, words: &[impl AsRef<str>]) -> Command {
        let mut command = Command::new(match words[0].as_ref() {
            "tailrace" => tailrace::binary(),
            "prometheus" | "promtool" => machine::service("prometheus").join("usr/bin").join(words[0].as_ref()),
            other => panic!("no program stands for {other}"),
        });
        command.args(words[1..].iter().map(|word| self.translate(word.as_ref())));
        // The root file system is read-only, so there is no temporary folder.
        command
            .env_clear()
            .env("TMPDIR", "/dev/null")
            .current_dir(machine::scratch("workdir"));
        // Where admin commands go by default, which must never be this machine's own port 7400.
        let default = self
            .network
            .get("127.0.0.1:7400")
            .cloned()
            .unwrap_or_else(machine::dead_address);
        command.env("TAILRACE_CLUSTER", default);
        command.envs(
            self.environment
                .iter()
                .map(|(name, value)| (name, self.translate(value))),
        );
        command
    }
}
