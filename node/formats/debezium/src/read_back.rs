//! Puts rows and stored records in the same terms: a key's text, and a hash of each field's JSON text.

use std::io::Write;
use std::sync::Arc;

use tailrace_change::{Batch, Change, Error, Result, TableSchema};

use tailrace_connector::{NULL_HASH, Projection, ShardTable};
use xxhash_rust::xxh3::xxh3_64;

use super::outline::Leads;
use super::plan::{Plan, key_columns};
use super::{Parser, Settings};
use crate::Route;

#[derive(Clone)]
pub struct ReadBack(pub(super) Arc<Settings>);

impl ReadBack {
    /// Fails if the settings do not fit the part's table.
    pub fn projector(&self, part: &ShardTable) -> Result<Projector> {
        self.0.plan(&part.shard, &part.table).map(|plan| Projector { plan, is_flat: self.0.config.flatten.is_some() })
    }

    /// Reads one topic, whose parts come with their indexes. `only_shard` is the pipeline's, if it has just one.
    pub fn parser(&self, parts: &[(usize, &ShardTable, &Projector)], only_shard: Option<&str>) -> Parser {
        Parser::new(&self.0, parts, only_shard)
    }

    pub fn deletes_by_source_key(&self, table: &TableSchema) -> bool {
        let is_within = |key: Vec<usize>| !key.is_empty() && key.iter().all(|column| table.key.contains(column));
        key_columns(&self.0.config, table).is_ok_and(is_within)
    }
}

/// Says what the records of one part's rows would hold, without building them.
pub struct Projector {
    pub(super) plan: Plan,
    is_flat: bool,
}

impl Projector {
    pub fn route(&self) -> &Route {
        &self.plan.route
    }

    pub fn projection(&self) -> Projection {
        let cause = "it has no key, and a flattened update does not say which row it replaces";
        let fix = "Give it a key, in the source or in [[format.keys]].";
        Projection {
            fields: self.plan.row.names().map(String::from).collect(),
            key: self.plan.key.iter().flat_map(|key| key.names()).map(String::from).collect(),
            gap: (self.is_flat && self.plan.key.is_none()).then(|| Error::lasting(cause, fix)),
            caveat: None,
        }
    }

    /// Visits each image of the changes, with its change's index, its key and its fields' hashes.
    pub fn project(&self, batch: &Batch, changes: &[Change], mut visit: impl FnMut(usize, &[u8], &[u64])) {
        let (mut key, mut scratch, mut hashes) = (Vec::new(), Vec::new(), Vec::new());
        let mut key_text = KeyText::default();
        for (index, change) in changes.iter().enumerate() {
            for row in [batch.before(change), batch.after(change)].into_iter().flatten() {
                key.clear();
                self.plan.key.iter().for_each(|plan| plan.write(&mut key, row));
                hashes.clear();
                self.plan.row.visit_values(row, &mut scratch, |text| hashes.push(hash(text)));
                visit(index, key_text.of(&key), &hashes);
            }
        }
    }
}

#[inline]
pub(super) fn hash(json: &[u8]) -> u64 {
    if json == b"null" { NULL_HASH } else { xxh3_64(json) }
}

/// Keys that differ only in their schemas are different keys to Kafka, so a schema's hash stands in for it.
#[derive(Default)]
pub(super) struct KeyText {
    leads: Leads,
    text: Vec<u8>,
}

impl KeyText {
    #[inline]
    pub fn of<'a>(&'a mut self, key: &'a [u8]) -> &'a [u8] {
        let (Some(schema), payload) = self.leads.split(key) else { return key };
        self.text.clear();
        self.text.extend_from_slice(payload.strip_suffix(b"}").unwrap_or(payload));
        // Writing to a vector cannot fail.
        let _ = write!(self.text, " (schema {:012x})", xxh3_64(schema) >> 16);
        &self.text
    }
}
