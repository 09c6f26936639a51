//! This is a child process that logs to a file and cannot outlive this one.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::prctl;
pub use nix::sys::signal::Signal;
use nix::unistd::{Pid, SysconfVar, sysconf};

use crate::{machine, wait};

static SERVERS_YIELD: AtomicBool = AtomicBool::new(false);

/// Servers that start from now on get the CPU after Tailrace's nodes, as if they had machines of their own.
pub fn lower_priority_of_servers() {
    SERVERS_YIELD.store(true, Relaxed);
}

fn with_low_priority(command: &Command) -> Command {
    let mut nice = Command::new("nice");
    nice.args(["-n", "3"])
        .arg(command.get_program())
        .args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => nice.env(name, value),
            None => nice.env_remove(name),
        };
    }
    if let Some(folder) = command.get_current_dir() {
        nice.current_dir(folder);
    }
    nice
}

pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
    /// This field says how many lines of the log a panic shows.
    shown: usize,
}

/// This type holds what a process has cost so far.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub cpu: Duration,
    pub peak_bytes: u64,
    pub resident_bytes: u64,
    pub threads: u64,
}

impl Process {
    /// This function starts a server, with both of its outputs appended to `log`.
    pub fn spawn(name: &str, command: Command, log: &Path) -> Self {
        let command = if SERVERS_YIELD.load(Relaxed) {
            with_low_priority(&command)
        } else {
            command
        };
        let mut process = Self::spawn_split(name, command, log, log);
        process.shown = 8;
        process
    }

    pub fn spawn_split(name: &str, mut command: Command, stdout: &Path, log: &Path) -> Self {
        let append = |path| {
            File::options()
                .create(true)
                .append(true)
                .open(path)
                .expect("a log file")
        };
        command.stdin(Stdio::null()).stdout(append(stdout)).stderr(append(log));
        let child = spawn_tied(command).unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self {
            name: name.into(),
            child,
            log: log.into(),
            shown: 60,
        }
    }

    /// This function runs a tool that must succeed.
    pub fn complete(name: &str, command: Command) {
        let mut process = Self::spawn(name, command, &machine::scratch("tool").join("log"));
        let status = process.wait_within(Duration::from_secs(3600));
        assert!(status.success(), "{name} ended with {status}");
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("a child can be waited for")
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(status) = self.exit_status() {
            panic!("{} ended unasked, with {status}", self.name);
        }
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        // Until it has been waited for, the id cannot pass to another process.
        self.assert_running();
        nix::sys::signal::kill(Pid::from_raw(self.pid() as i32), signal).expect("a child can be signalled");
    }

    /// This is `kill -9`. The process must still be running.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.wait();
    }

    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.wait_within(wait::PATIENCE)
    }

    #[track_caller]
    pub fn wait_within(&mut self, patience: Duration) -> ExitStatus {
        wait::eventually_within(patience, &format!("{} ends", self.name), || {
            self.exit_status().ok_or("it runs".into())
        })
    }

    /// This method waits for the end, and gives the cost of the whole run. Peak memory is as last seen, 5 ms before the
    /// end.
    pub fn wait_measured(&mut self, patience: Duration) -> (ExitStatus, Usage) {
        let start = Instant::now();
        let mut peak_bytes = 0;
        while stat(self.pid())[0] != "Z" {
            assert!(
                start.elapsed() < patience,
                "{} still runs after {patience:?}",
                self.name
            );
            peak_bytes = peak_bytes.max(status(self.pid(), "VmHWM:") * 1024);
            thread::sleep(Duration::from_millis(5));
        }
        let usage = Usage {
            peak_bytes,
            ..self.usage()
        };
        (self.wait(), usage)
    }

    pub fn usage(&self) -> Usage {
        Usage::of(self.pid())
    }

    /// This function returns the bytes that it has taken from files and sockets by `read` and `sendfile`.
    pub fn bytes_read(&self) -> u64 {
        let counters = fs::read_to_string(format!("/proc/{}/io", self.pid())).expect("the kernel counts I/O");
        counters
            .lines()
            .find_map(|line| line.strip_prefix("rchar: ")?.parse().ok())
            .expect("a count")
    }
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let stat = stat(pid);
        let (user, system): (f64, f64) = (stat[11].parse().unwrap(), stat[12].parse().unwrap());
        let ticks_per_second = sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as f64;
        Self {
            cpu: Duration::from_secs_f64((user + system) / ticks_per_second),
            peak_bytes: status(pid, "VmHWM:") * 1024,
            resident_bytes: status(pid, "VmRSS:") * 1024,
            threads: status(pid, "Threads:"),
        }
    }
}

/// This function returns a number from proc_pid_status(5).
fn status(pid: u32, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process exists");
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    line.map_or(0, |line| line.trim_end_matches("kB").trim().parse().unwrap())
}

/// The fields of proc_pid_stat(5), from the state on.
fn stat(pid: u32) -> Vec<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).expect("the process exists");
    stat.rsplit_once(')')
        .unwrap()
        .1
        .split_whitespace()
        .map(String::from)
        .collect()
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(self.shown)..].join("\n");
            eprintln!("---- end of the log of {} ----\n{end}", self.name);
        }
    }
}

/// This function spawns a child that the kernel kills when this process ends.
///
/// The parent-death signal follows the spawning *thread*, so one thread that never ends does all the spawning.
#[allow(unsafe_code)]
fn spawn_tied(mut command: Command) -> io::Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, reply) in requests {
                let _ = reply.send(command.spawn());
            }
        });
        sender
    });
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply)).unwrap();
    child.recv().unwrap()
}
