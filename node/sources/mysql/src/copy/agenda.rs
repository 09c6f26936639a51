//! The reads of tables that are not copies, and the tables that cannot be read for now. None of it is stored: a repair
//! asks for its scans again after a restart.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, TableName};
use tailrace_connector::{Progress, Scan, ScanExtent};

use super::state::{CopyState, KeyRange, TableCopy};
use crate::cascade::Cascades;
use crate::executed_set::BinlogPosition;

const FIRST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(10);

/// Whom a table is read for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Copy,
    Scan(u64),
    /// The rows go only into the index of cascades.
    Fill,
}

/// A range of a table, as a scan names it to repair.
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
        Self { purpose, extent, progress }
    }
}

struct Rest {
    until: Instant,
    /// The log must also have reached this place.
    log_position: Option<BinlogPosition>,
    failures: u32,
    /// The cause of the warning that stands for the table.
    warning: Option<String>,
}

#[derive(Default)]
pub struct Agenda {
    pub reads: Vec<Read>,
    /// Scans below this id have been taken on.
    next_scan: u64,
    rests: HashMap<TableName, Rest>,
}

impl Agenda {
    /// Takes on new scans and fills, and lets go of those that nobody waits for.
    pub fn update(&mut self, scans: Vec<Scan>, copy: &CopyState, cascades: &Cascades) {
        // A copy fills the index itself.
        let needs_fill = |name: &TableName| cascades.unfilled().contains(name) && !copy.awaits(name);
        self.reads.retain(|read| match read.purpose {
            Purpose::Scan(id) => scans.binary_search_by_key(&id, |scan| scan.id).is_ok(),
            _ => needs_fill(&read.progress.name),
        });
        for scan in scans {
            if scan.id >= self.next_scan {
                self.next_scan = scan.id + 1;
                self.reads.push(Read::new(Purpose::Scan(scan.id), scan.table, scan.extent));
            }
        }
        for name in cascades.unfilled().iter().filter(|name| needs_fill(name)) {
            if self.find(Purpose::Fill, name).is_none() {
                self.reads.push(Read::new(Purpose::Fill, name.clone(), ScanExtent::Whole));
            }
        }
    }

    pub fn find(&mut self, purpose: Purpose, name: &TableName) -> Option<&mut Read> {
        self.reads.iter_mut().find(|read| read.purpose == purpose && read.progress.name == *name)
    }

    pub fn remove(&mut self, purpose: Purpose, name: &TableName) -> Option<Read> {
        self.reads.extract_if(.., |read| read.purpose == purpose && read.progress.name == *name).next()
    }

    /// The reads that may go on now. A scan waits for its table's copy, and for the fills that precede its repair.
    pub fn runnable(
        &self,
        copy: &CopyState,
        cascades: &Cascades,
        log_position: &BinlogPosition,
    ) -> impl Iterator<Item = &Read> {
        self.reads.iter().filter(move |read| {
            let name = &read.progress.name;
            match read.purpose {
                Purpose::Fill => !self.is_resting(name, log_position),
                _ => !copy.awaits(name) && !cascades.holds_back_scan(name),
            }
        })
    }

    pub fn is_resting(&self, name: &TableName, log_position: &BinlogPosition) -> bool {
        let is_ahead =
            |rest: &Rest| rest.log_position.as_ref().is_some_and(|awaited| !log_position.has_reached(awaited));
        self.rests.get(name).is_some_and(|rest| Instant::now() < rest.until || is_ahead(rest))
    }

    /// Returns how often in a row the table could not be read. One failure is too common to warn of.
    pub fn rest_after_failure(&mut self, name: &TableName, error: Error, progress: &Progress) -> u32 {
        let rest = self.rest(name);
        rest.failures += 1;
        rest.until = Instant::now() + LONGEST_REST.min(FIRST_REST * 2u32.pow(rest.failures.min(8) - 1));
        if rest.warning.is_none() && (rest.failures > 1 || error.is_fatal()) {
            let warning = error.context(format_args!("table {name} cannot be read for now, and the others go on"));
            rest.warning = Some(warning.cause.clone());
            progress.warn(warning);
        }
        rest.failures
    }

    pub fn rest_until(&mut self, name: &TableName, log_position: BinlogPosition) {
        self.rest(name).log_position = Some(log_position);
    }

    fn rest(&mut self, name: &TableName) -> &mut Rest {
        let fresh = || Rest { until: Instant::now(), log_position: None, failures: 0, warning: None };
        self.rests.entry(name.clone()).or_insert_with(fresh)
    }

    pub fn end_rest(&mut self, name: &TableName, progress: &Progress) {
        if let Some(cause) = self.rests.remove(name).and_then(|rest| rest.warning) {
            progress.end_warning(&cause);
        }
    }
}
