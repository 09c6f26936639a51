//! This module runs each simulation in a process of its own, whose output is its trace. tokio mixes a count of the
//! process's runtimes into their seeds, so two simulations in one process would disturb each other.

use std::{
    any::type_name,
    env, fmt,
    process::{self, Command},
    thread,
    time::Duration,
};

use nix::sys::resource::{Resource, setrlimit};
use tracing_subscriber::{
    filter::Targets,
    fmt::{format::Writer, layer},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use super::{entropy, host};

/// The child process gets its seed in this variable.
const CHILD: &str = "TAILRACE_SIMULATION_CHILD";
/// Only a node that spins, or is deadlocked, takes so long.
const CPU_SECONDS: u64 = 60;
const TIME_LIMIT: Duration = Duration::from_secs(600);

pub struct Outcome {
    pub passed: bool,
    pub trace: String,
}

/// `scenario` must be a closure written in the test's own body: the child runs that test again to reach it.
pub fn simulate<F: Fn() + Sync>(seed: u64, scenario: &F) -> Outcome {
    if let Ok(seed) = env::var(CHILD) {
        run_here(seed.parse().unwrap(), scenario);
    }
    let (_crate, test) = type_name::<F>()
        .trim_end_matches("::{{closure}}")
        .split_once("::")
        .unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child
        .args([test, "--exact", "--nocapture"])
        .env(CHILD, seed.to_string())
        .output()
        .unwrap();
    let mut trace = String::from_utf8_lossy(&output.stderr).into_owned();
    if output.status.code().is_none() {
        trace += &format!("the simulation was killed, as it is when it spins: {}\n", output.status);
    }
    assert!(!trace.is_empty(), "{test} ran no simulation");
    Outcome {
        passed: output.status.success(),
        trace,
    }
}

fn run_here(seed: u64, scenario: &(impl Fn() + Sync)) -> ! {
    // tokio would swallow the panic of a node's task.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("FAILED: {panic}");
        process::exit(1);
    }));
    setrlimit(Resource::RLIMIT_CPU, CPU_SECONDS, CPU_SECONDS).unwrap();
    let targets: Targets = env::var("RUST_LOG")
        .unwrap_or("tailrace_coordinator=info".into())
        .parse()
        .unwrap();
    let stamp: fn(&mut Writer) -> fmt::Result = |line| write!(line, "{}", host::stamp());
    let log = layer()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false)
        .with_timer(stamp);
    tracing_subscriber::registry().with(targets).with(log).init();
    thread::scope(|scope| {
        scope.spawn(|| {
            entropy::seed_this_thread(seed);
            scenario();
            process::exit(0);
        });
        thread::sleep(TIME_LIMIT);
        panic!("the simulation hangs");
    })
}

/// This function fails with the seeds that fail. `TAILRACE_SEED` runs one seed and prints its trace, and
/// `TAILRACE_SEEDS=FROM..TO` runs others than the first `count`.
pub fn check_seeds<F: Fn() + Sync>(count: u64, scenario: F) {
    if let Ok(seed) = env::var("TAILRACE_SEED") {
        let outcome = simulate(seed.parse().expect("TAILRACE_SEED is a number"), &scenario);
        println!("{}", outcome.trace);
        return assert!(outcome.passed, "seed {seed} failed");
    }
    let seeds = env::var("TAILRACE_SEEDS").map_or(0..count, |range| {
        let bounds = range
            .split_once("..")
            .and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
        bounds
            .filter(|seeds| !seeds.is_empty())
            .expect("TAILRACE_SEEDS is a range such as 0..10000")
    });
    if env::var(CHILD).is_ok() {
        simulate(0, &scenario);
    }
    let (seeds, failures) = (parking_lot::Mutex::new(seeds), parking_lot::Mutex::new(Vec::new()));
    let next = || seeds.lock().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let Outcome { passed, trace } = simulate(seed, &scenario);
                    if !passed {
                        println!("seed {seed}: {}", trace.lines().last().unwrap_or_default());
                        failures.lock().push(seed);
                    }
                }
            });
        }
    });
    let failures = failures.into_inner();
    assert!(
        failures.is_empty(),
        "these seeds failed; replay one with TAILRACE_SEED: {failures:?}"
    );
}
