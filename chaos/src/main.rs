//! This program injects faults into a real cluster under an accountable load, heals them, and judges what was
//! delivered.

mod faults;
mod journal;
mod life;
mod network;
mod node;
mod operator;
mod output;
mod postgres;
mod region;
mod report;
mod requests;
mod schedule;
mod shard;
mod soak;
mod stage;
mod verdict;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use schedule::{Fault, Scenario, Step};
use soak::Soak;
use stage::{Pace, Stage};

const LONGEST: Duration = Duration::from_secs(12 * 3600);

#[derive(Parser)]
#[command(
    name = "./dev chaos",
    about = "Injects faults into a real cluster, and checks what it delivered"
)]
struct Arguments {
    /// Several faults at once, each in turn, or one again and again
    #[arg(default_value = "mixed", value_parser = Scenario::parser())]
    scenario: Scenario,
    /// Repeats the schedule of an earlier run [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// For how long new faults begin, up to 12h [default: 2m, for `soak` 2h, and for `each` one round]
    #[arg(long, value_parser = duration)]
    duration: Option<Duration>,
    /// Leave the pipelines and the topology alone
    #[arg(long)]
    no_edits: bool,
    /// Write a tenth as much and commit less often, for a debug build on a small machine
    #[arg(long)]
    gentle: bool,
    /// Switch off a safeguard in the nodes, to see the damage; only debug builds can
    #[arg(long, value_parser = ["fencing", "leases"])]
    without: Option<String>,
    /// End a run of `operator` with a change that the binlog lacks, to see its verdict fail
    #[arg(long)]
    plant_difference: bool,
    /// The folder for the report and the nodes' logs
    #[arg(long, value_name = "DIR", default_value = "chaos/reports")]
    out: PathBuf,
}

fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration <= LONGEST {
        Ok(duration)
    } else {
        Err("a run takes 12h at most".into())
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    arguments.refuse_flags_of_other_scenarios();
    let seed = arguments.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let duration = arguments.duration.unwrap_or(arguments.scenario.usual_duration());
    let command = arguments.command(seed);
    println!("{command}\nStarting the servers and the nodes");
    // The servers have hundreds of threads, among which a leader would get too little time to renew leases.
    testbed::process::lower_priority_of_servers();
    let folder = arguments.out.join(format!("{}-{seed}", arguments.scenario.name()));
    let played = match arguments.scenario {
        Scenario::Postgres => Some(postgres::play(seed, duration, &folder, &command)),
        Scenario::Region => Some(region::play(seed, duration, &folder, &command)),
        _ => None,
    };
    if let Some(played) = played {
        let (verdict, has_passed, report) = played.expect("the report's folder is writable");
        println!("{verdict}Report: {}", report.display());
        return ExitCode::from(u8::from(!has_passed));
    }
    if let Scenario::Operator = arguments.scenario {
        let run = operator::play(seed, duration, arguments.plant_difference);
        let report = run.report(&folder, &command).expect("the report's folder is writable");
        println!("{}Report: {}", run.verdict(), report.display());
        return if run.has_passed() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        };
    }
    let lanes = schedule::lanes(arguments.scenario, seed, duration, !arguments.no_edits);
    let has_life = lanes.iter().flatten().any(|step| step.fault == Fault::OrdinaryLife);
    let pace = if arguments.gentle { Pace::GENTLE } else { Pace::FULL };
    let stage = Stage::start(seed, arguments.without.as_deref(), has_life, pace);

    let is_over = AtomicBool::new(false);
    let mut soak = matches!(arguments.scenario, Scenario::Soak).then(|| Soak::watch(&stage));
    let mut verdict = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                stage.journal.sample(&stage.outputs);
                soak.iter_mut().for_each(|soak| soak.sample(stage.journal.now()));
                thread::sleep(Duration::from_secs(1));
            }
        });
        let (stage, end) = (&stage, Instant::now() + duration);
        // Edits go on for as long as the first lane's faults do.
        let are_faults_over = AtomicBool::new(false);
        thread::scope(|scope| {
            for (index, lane) in lanes.iter().enumerate() {
                let are_faults_over = &are_faults_over;
                scope.spawn(move || {
                    play(stage, lane, || Instant::now() >= end || are_faults_over.load(Relaxed));
                    are_faults_over.fetch_or(index == 0, Relaxed);
                });
            }
        });
        let verdict = verdict::reach(stage);
        is_over.store(true, Relaxed);
        verdict
    });

    if let Some(soak) = &soak {
        verdict.add_soak(soak);
    }
    let report = report::write(&folder, &command, &stage, &verdict).expect("the report's folder is writable");
    if let Some(soak) = &soak {
        std::fs::write(folder.join("resources.csv"), soak.csv()).expect("the report's folder is writable");
    }
    println!("{verdict}Report: {}", report.display());
    if verdict.damage.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn play(stage: &Stage, lane: &[Step], is_over: impl Fn() -> bool) {
    for (index, step) in lane.iter().enumerate() {
        thread::sleep(step.pause);
        if index > 0 && is_over() || !stage.journal.attempt(|| faults::inject(stage, step)) {
            return;
        }
    }
}

impl Arguments {
    fn refuse_flags_of_other_scenarios(&self) {
        let refusal = match self.scenario {
            Scenario::Operator | Scenario::Postgres | Scenario::Region
                if self.no_edits || self.gentle || self.without.is_some() =>
            {
                "`operator`, `postgres` and `region` take none of --no-edits, --gentle and --without"
            }
            Scenario::Operator => return,
            _ if self.plant_difference => "--plant-difference needs the scenario `operator`",
            _ => return,
        };
        <Self as CommandFactory>::command()
            .error(ErrorKind::ArgumentConflict, refusal)
            .exit()
    }

    fn command(&self, seed: u64) -> String {
        let duration = self
            .duration
            .map(|it| format!(" --duration {}s", it.as_secs()))
            .unwrap_or_default();
        let without = self
            .without
            .as_ref()
            .map(|it| format!(" --without {it}"))
            .unwrap_or_default();
        let flags = [
            (self.no_edits, " --no-edits"),
            (self.gentle, " --gentle"),
            (self.plant_difference, " --plant-difference"),
        ];
        let flags = String::from_iter(
            flags
                .into_iter()
                .filter_map(|(is_given, flag)| is_given.then_some(flag)),
        );
        format!(
            "./dev chaos {} --seed {seed}{duration}{without}{flags}",
            self.scenario.name()
        )
    }
}
