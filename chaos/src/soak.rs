//! A soak watches what the nodes that are never restarted hold, and fails if any of it grows.
//!
//! The first quarter of a run fills the caches, so the medians of the second and the last quarter are compared. A
//! median ignores the peaks that follow each fault.

use std::fmt::Write as _;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use testbed::process::Usage;
use walkdir::WalkDir;

use crate::stage::Stage;

/// These nodes meet every fault but those that end a process, which would hide a leak.
pub const WATCHED: [usize; 2] = [1, 2];
/// A resource is flat if it grows by no more than this share, or by no more than its `noise`.
const TOLERANCE: f64 = 0.1;
const MEGABYTE: f64 = 1e6;

struct Resource {
    name: &'static str,
    /// A task more or less on the node changes the resource by about this much.
    noise: f64,
}

const RESOURCES: [Resource; 4] = [
    Resource {
        name: "memory in MB",
        noise: 5.0,
    },
    Resource {
        name: "threads",
        noise: 2.0,
    },
    Resource {
        name: "descriptors",
        noise: 8.0,
    },
    Resource {
        name: "disk in MB",
        noise: 2.0,
    },
];

type Reading = [f64; RESOURCES.len()];

struct WatchedNode {
    index: usize,
    pid: u32,
    data_dir: PathBuf,
    /// Each reading comes with the second at which it was taken.
    readings: Vec<(f64, Reading)>,
}

pub struct Soak(Vec<WatchedNode>);

impl Soak {
    /// A fault keeps its node locked, so what a reading needs is noted beforehand.
    pub fn watch(stage: &Stage) -> Self {
        let watch = |index: usize| {
            let node = stage.nodes[index].lock();
            WatchedNode {
                index,
                pid: node.tailrace.process.pid(),
                data_dir: node.data_dir.clone(),
                readings: Vec::new(),
            }
        };
        Self(WATCHED.map(watch).into())
    }

    pub fn sample(&mut self, now: f64) {
        for node in &mut self.0 {
            node.readings.push((now, read(node.pid, &node.data_dir)));
        }
    }

    /// This method gives the median of each quarter of the run.
    pub fn summary(&self) -> String {
        let lines = self.trends().map(|trend| format!("\n{trend}"));
        format!("\nThe medians of each quarter:{}", String::from_iter(lines))
    }

    pub fn growth(&self) -> Vec<String> {
        let growing = self.trends().filter(|trend| !trend.is_flat());
        growing.map(|trend| trend.to_string()).collect()
    }

    pub fn csv(&self) -> String {
        let mut text = format!("node,second,{}\n", RESOURCES.map(|resource| resource.name).join(","));
        for node in &self.0 {
            for (second, reading) in &node.readings {
                let values = reading.map(|value| format!("{value:.1}")).join(",");
                writeln!(text, "{},{second:.0},{values}", node.index).unwrap();
            }
        }
        text
    }

    fn trends(&self) -> impl Iterator<Item = Trend> {
        self.0.iter().flat_map(|node| {
            RESOURCES.iter().enumerate().map(|(place, resource)| {
                let values = Vec::from_iter(node.readings.iter().map(|(_, reading)| reading[place]));
                Trend::of(node.index, resource, &values)
            })
        })
    }
}

struct Trend {
    node: usize,
    resource: &'static Resource,
    medians: [f64; 4],
}

impl Trend {
    fn of(node: usize, resource: &'static Resource, values: &[f64]) -> Self {
        let medians = [0, 1, 2, 3].map(|quarter| {
            let mut part = values[values.len() * quarter / 4..values.len() * (quarter + 1) / 4].to_vec();
            part.sort_by(f64::total_cmp);
            part.get(part.len() / 2).copied().unwrap_or(f64::NAN)
        });
        Self {
            node,
            resource,
            medians,
        }
    }

    fn is_flat(&self) -> bool {
        let [_, warm, _, last] = self.medians;
        last - warm <= (warm * TOLERANCE).max(self.resource.noise)
    }
}

impl std::fmt::Display for Trend {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let medians = self.medians.map(|median| format!("{median:.1}")).join(", ");
        write!(f, "node {}, {}: {medians}", self.node, self.resource.name)
    }
}

fn read(pid: u32, data_dir: &Path) -> Reading {
    let usage = Usage::of(pid);
    let descriptors = Vec::from_iter(fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten());
    // A scratch file may have no name, and is then found only by its descriptor.
    let open = descriptors.iter().filter_map(|entry| fs::metadata(entry.path()).ok());
    let unnamed = open.filter(|file| file.is_file() && file.nlink() == 0);
    let named = WalkDir::new(data_dir)
        .into_iter()
        .filter_map(|entry| entry.ok()?.metadata().ok());
    let disk: u64 = named.chain(unnamed).map(|file| file.blocks() * 512).sum();
    [
        usage.resident_bytes as f64 / MEGABYTE,
        usage.threads as f64,
        descriptors.len() as f64,
        disk as f64 / MEGABYTE,
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_flat(memory_at: impl Fn(f64) -> f64) -> bool {
        let values = Vec::from_iter((0..7200).map(|second| memory_at(second.into())));
        Trend::of(1, &RESOURCES[0], &values).is_flat()
    }

    #[test]
    fn a_slow_leak_is_growth_but_warming_and_peaks_are_not() {
        assert!(!is_flat(|second| 100.0 + second * 0.004));
        assert!(is_flat(|second| 40.0 + second.min(1500.0) * 0.04));
        assert!(is_flat(|second| if second % 60.0 < 10.0 { second } else { 100.0 }));
    }

    #[test]
    fn a_run_without_readings_is_not_flat() {
        assert!(!Trend::of(1, &RESOURCES[0], &[]).is_flat());
    }
}
