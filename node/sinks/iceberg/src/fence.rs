//! This module keeps two clusters, or a cluster and a `run`, from both writing one pipeline's tables.
//!
//! Each table lists the series that have written it under the pipeline's name, the present one last. A series that is
//! not listed adds itself when it first sees the table, or else with its first commit. One that is listed, but not
//! last, has been displaced and stops. So the later writer wins, and no clock decides which that is.

use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};

use crate::catalog::LoadedTable;
use crate::commit::APPLIED;

/// The pipeline's name follows this prefix in the property's key.
pub const WRITERS: &str = "tailrace.writers.";
const MOST_LISTED: usize = 32;

pub struct Fence {
    property: String,
    /// Former writers are listed in new tables too, where they would otherwise pass for newcomers.
    predecessors: Mutex<Vec<String>>,
    displaced: Mutex<Option<Error>>,
}

impl Fence {
    pub fn new(pipeline: &str) -> Self {
        Self {
            property: format!("{WRITERS}{pipeline}"),
            predecessors: Mutex::default(),
            displaced: Mutex::default(),
        }
    }

    fn writers<'a>(&self, table: &'a LoadedTable) -> Vec<&'a str> {
        table
            .property(&self.property)
            .into_iter()
            .flat_map(|list| list.split(','))
            .collect()
    }

    pub fn has_writer(&self, table: &LoadedTable) -> bool {
        table.property(&self.property).is_some()
    }

    pub fn observe(&self, table: &LoadedTable, ours: &str) {
        match self.writers(table).split_last() {
            Some((present, former)) if *present == ours => self.add_predecessors(former, ours),
            Some((present, former)) if former.contains(&ours) => {
                *self.displaced.lock() = Some(Error::new(
                    ErrorKind::Displaced,
                    format!(
                        "another cluster or `tailrace run` ({present}) has taken over this pipeline in Iceberg table {}",
                        table.name
                    ),
                    "Delete the pipeline here. To take it back, apply it again after that, or give `tailrace run` a new \
                     data folder. To run both, give one of them another name and other tables.",
                ));
            }
            _ => {}
        }
    }

    pub fn require_ownership(&self) -> Result<()> {
        self.displaced.lock().clone().map_or(Ok(()), Err)
    }

    /// This method returns the property that makes this series the table's writer, unless it is that already.
    pub fn claim(&self, table: &LoadedTable, ours: &str) -> Option<(String, String)> {
        let writers = self.writers(table);
        if writers.last() == Some(&ours) {
            return None;
        }
        // A writer that has not committed since release 0.2.0 is known only by its plans.
        let unlisted = table
            .metadata
            .properties()
            .keys()
            .filter_map(|key| key.strip_prefix(APPLIED));
        self.add_predecessors(&Vec::from_iter(unlisted), ours);
        self.add_predecessors(&writers, ours);
        let mut list = self.predecessors.lock().clone();
        list.push(ours.to_owned());
        Some((self.property.clone(), list.join(",")))
    }

    fn add_predecessors(&self, series: &[&str], ours: &str) {
        let mut known = self.predecessors.lock();
        known.retain(|known| !series.contains(&known.as_str()));
        known.extend(series.iter().filter(|series| **series != ours).map(ToString::to_string));
        let excess = known.len().saturating_sub(MOST_LISTED);
        known.drain(..excess);
    }
}
