//! This benchmark streams the backlog to stdout, and measures what the libraries on each path cost alone.

use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::process::Process;
use testbed::{Pipeline, Reader, Tailrace, machine, tailrace};

use crate::contenders::{Arena, PATIENCE};
use crate::sysbench::Tables;

fn limits_binary() -> Command {
    Command::new(tailrace::binary().with_file_name("tailrace-limits"))
}

/// Its CPU seconds, and what it printed.
fn measure(command: Command) -> (f64, String) {
    let mut process = Process::spawn("a yardstick", command, &machine::scratch("limit").join("log"));
    let (status, usage) = process.wait_measured(PATIENCE);
    assert!(status.success(), "{}", process.log());
    (usage.cpu.as_secs_f64(), process.log())
}

/// This is a pipeline that stands just before the backlog, which starts a file of the binlog.
pub struct Waiting {
    arguments: [String; 5],
    binlog: String,
}

pub fn prepare(arena: &Arena) -> Waiting {
    let pipeline: Pipeline = arena.source("printed").start("latest");
    let folder = machine::scratch("data").display().to_string();
    let arguments = ["run", &pipeline.file(), "--until-caught-up", "--data-dir", &folder].map(String::from);
    Tailrace::command(&arguments).succeeded();
    arena.mysql.run("FLUSH BINARY LOGS");
    Waiting {
        arguments,
        binlog: arena.mysql.binlog_file().file_name().unwrap().to_str().unwrap().into(),
    }
}

pub fn compare(arena: &Arena, waiting: Waiting, [before, after]: [&Tables; 2], changes: u64) {
    let mut printer = Tailrace::spawn(&waiting.arguments);
    let (status, usage) = printer.process.wait_measured(PATIENCE);
    assert!(status.success(), "tailrace ended with {status}");
    before.assert_lines_give(after, &printer.stdout(), changes);

    let mut read = limits_binary();
    read.args(["binlog", &arena.mysql.url(""), &waiting.binlog]);
    let (raw, events) = measure(read);
    assert!(
        events.trim().parse::<u64>().unwrap() > changes * 2,
        "each change has a table map and its rows"
    );

    let topic = machine::unique("kcat");
    arena.kafka.create_topic(&topic, 1, &[]);
    let mut send = Command::new("kcat");
    send.args([
        "-P",
        "-z",
        "lz4",
        "-X",
        "linger.ms=100",
        "-b",
        arena.kafka.address(),
        "-t",
        &topic,
        "-l",
    ]);
    send.arg(printer.stdout_file());
    let (produced, _) = measure(send);
    assert_eq!(Reader::offsets_written(&arena.kafka, &[topic])(), changes);

    println!("\nThe same backlog{:>52}{:>10}", "changes per CPU second", "CPU s");
    let printed = usage.cpu.as_secs_f64();
    for (name, cpu) in [
        ("Tailrace to stdout", printed),
        ("Reading the raw events", raw),
        ("kcat, sending ready-made values", produced),
    ] {
        println!("{name:44}{:>24.0}{cpu:>10.2}", changes as f64 / cpu);
    }
    println!("Stdout has {:.2} of the raw speed.", raw / printed);
}

/// This function returns the seconds that one thread takes to write a warehouse's rows as Parquet, given them as Arrow.
pub fn parquet(warehouse: &str, rows: u64) -> f64 {
    let mut write = limits_binary();
    write.arg("parquet").args(data_files(Path::new(warehouse)));
    let (_, printed) = measure(write);
    let (written, seconds) = printed.trim().split_once(' ').unwrap();
    assert_eq!(written.parse(), Ok(rows));
    seconds.parse().unwrap()
}

fn data_files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| data_files(&entry.unwrap().path())).collect(),
        Err(_) => path
            .extension()
            .filter(|it| *it == "parquet")
            .map(|_| path.to_owned())
            .into_iter()
            .collect(),
    }
}
