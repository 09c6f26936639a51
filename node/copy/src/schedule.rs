//! The schedule holds the reads that are not copies, and the tables that cannot be read for now. None of it is stored:
//! a repair asks for its scans again after a restart.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, TableName};
use tailrace_connector::{Progress, Scan, ScanExtent};

use crate::state::TableCopy;
use crate::{ChangeLog, KeyRange, LogOffset};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// This says what a table is read for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Copy,
    Scan(u64),
    /// The rows go only into the source's [index](crate::RowIndex).
    Fill,
}

/// A scan names a range to repair in this form.
#[derive(Serialize, Deserialize)]
pub struct NamedRange {
    pub key: Option<String>,
    pub range: KeyRange,
}

pub struct Read {
    pub purpose: Purpose,
    pub extent: ScanExtent,
    pub progress: TableCopy,
}

impl Read {
    fn new(purpose: Purpose, name: TableName, extent: ScanExtent) -> Self {
        let mut progress = TableCopy::new(name, None);
        if let ScanExtent::Ranges(ranges) = &extent {
            for NamedRange { key, range } in ranges.iter().filter_map(|range| serde_json::from_str(range).ok()) {
                progress.key = key;
                progress.ranges.push(range);
            }
        }
        Self {
            purpose,
            extent,
            progress,
        }
    }
}

struct Pause {
    until: Instant,
    /// The log must also have reached this offset.
    offset: Option<LogOffset>,
    failures: u32,
    /// A warning with this cause stands for the table.
    warning: Option<String>,
}

#[derive(Default)]
pub struct Schedule {
    pub reads: Vec<Read>,
    /// Scans below this id have been taken on.
    next_scan: u64,
    pauses: HashMap<TableName, Pause>,
}

impl Schedule {
    /// This method takes on new scans and fills, and lets go of those that nobody waits for.
    pub fn update(&mut self, scans: Vec<Scan>, log: &impl ChangeLog) {
        // A copy fills the index itself.
        let needs_fill = |name: &TableName| log.awaiting_fill().contains(name) && !log.state().awaits(name);
        self.reads.retain(|read| match read.purpose {
            Purpose::Scan(id) => scans.binary_search_by_key(&id, |scan| scan.id).is_ok(),
            _ => needs_fill(&read.progress.name),
        });
        for scan in scans {
            if scan.id >= self.next_scan {
                self.next_scan = scan.id + 1;
                self.reads
                    .push(Read::new(Purpose::Scan(scan.id), scan.table, scan.extent));
            }
        }
        for name in log.awaiting_fill().iter().filter(|name| needs_fill(name)) {
            if self.find(Purpose::Fill, name).is_none() {
                self.reads
                    .push(Read::new(Purpose::Fill, name.clone(), ScanExtent::Whole));
            }
        }
    }

    pub fn find(&mut self, purpose: Purpose, name: &TableName) -> Option<&mut Read> {
        self.reads
            .iter_mut()
            .find(|read| read.purpose == purpose && read.progress.name == *name)
    }

    pub fn remove(&mut self, purpose: Purpose, name: &TableName) -> Option<Read> {
        self.reads
            .extract_if(.., |read| read.purpose == purpose && read.progress.name == *name)
            .next()
    }

    /// This method returns the reads that may go on now. A scan waits for its table's copy, and for the fills that
    /// precede its repair.
    pub fn runnable(&self, log: &impl ChangeLog) -> Vec<&Read> {
        let may_run = |read: &&Read| {
            let name = &read.progress.name;
            match read.purpose {
                Purpose::Fill => !self.is_paused(name, log.offset()),
                _ => !log.state().awaits(name) && !log.holds_back_scan(name),
            }
        };
        self.reads.iter().filter(may_run).collect()
    }

    pub fn is_paused(&self, name: &TableName, offset: LogOffset) -> bool {
        let Some(pause) = self.pauses.get(name) else {
            return false;
        };
        Instant::now() < pause.until || pause.offset.is_some_and(|awaited| offset < awaited)
    }

    /// This method returns how often in a row the table could not be read. One failure is too common to warn of.
    pub fn pause_after_failure(&mut self, name: &TableName, error: Error, progress: &Progress) -> u32 {
        let pause = self.pause(name);
        pause.failures += 1;
        pause.until = Instant::now() + LONGEST_PAUSE.min(FIRST_PAUSE * 2u32.pow(pause.failures.min(8) - 1));
        if pause.warning.is_none() && (pause.failures > 1 || error.is_fatal()) {
            let warning = error.context(format_args!(
                "table {name} cannot be read for now, and the others go on"
            ));
            pause.warning = Some(warning.cause.clone());
            progress.warn(warning);
        }
        pause.failures
    }

    pub fn has_failed(&self, name: &TableName) -> bool {
        self.pauses.get(name).is_some_and(|pause| pause.failures > 0)
    }

    pub fn pause_until(&mut self, name: &TableName, offset: LogOffset) {
        self.pause(name).offset = Some(offset);
    }

    fn pause(&mut self, name: &TableName) -> &mut Pause {
        let fresh = || Pause {
            until: Instant::now(),
            offset: None,
            failures: 0,
            warning: None,
        };
        self.pauses.entry(name.clone()).or_insert_with(fresh)
    }

    pub fn resume(&mut self, name: &TableName, progress: &Progress) {
        if let Some(cause) = self.pauses.remove(name).and_then(|pause| pause.warning) {
            progress.end_warning(&cause);
        }
    }
}
