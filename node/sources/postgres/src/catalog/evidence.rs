//! The catalog does not say why a table has a new file, or whether a new partition has brought rows. A glance at the rows
//! can prove that nothing is amiss, which spares a repair.

use std::collections::HashSet;

use tailrace_change::Result;

use super::{Catalog, Relation, Tracker};
use crate::wire::{Connection, quote_table};

/// Beyond this many relations, a repair is left to find out.
const MOST_GLANCES: usize = 200;

/// These relations hold no row that the stream has not sent.
#[derive(Default)]
pub struct Evidence(HashSet<u32>);

impl Evidence {
    pub fn clears(&self, leaf: u32) -> bool {
        self.0.contains(&leaf)
    }

    pub async fn gather(connection: &mut Connection, catalog: &Catalog, tracker: &Tracker) -> Result<Self> {
        let mut questions = Vec::new();
        for table in catalog.tables.values().filter(|table| table.problem.is_none()) {
            let known = tracker.files_of(table);
            for leaf in &table.leaves {
                match known.iter().find(|(oid, _)| *oid == leaf.oid) {
                    Some((_, file)) if *file == leaf.file => {}
                    Some(_) => questions.push((leaf.oid, has_kept_its_rows(leaf, tracker.horizon()))),
                    None => questions.push((leaf.oid, has_brought_no_rows(leaf, table.relation.is_partitioned))),
                }
            }
        }
        let mut cleared = HashSet::new();
        for (oid, sql) in questions.into_iter().take(MOST_GLANCES) {
            match connection.row("look at a table after DDL", &sql).await {
                Ok([answer]) if answer == "t" => drop(cleared.insert(oid)),
                Err(failure) if failure.code.is_empty() => return Err(failure.error),
                // A lock would hold up each of the other questions too.
                Err(failure) if failure.code == "55P03" => break,
                _ => {}
            }
        }
        Ok(Self(cleared))
    }
}

/// `VACUUM FULL` and `CLUSTER` keep each row's transaction, while `ALTER TABLE` gives all rows its own, and a truncate
/// leaves none. So one row from before the last look at the catalog rules those out.
fn has_kept_its_rows(leaf: &Relation, horizon: u64) -> String {
    format!(
        "SELECT EXISTS (SELECT FROM (SELECT xmin AS xid FROM ONLY {} LIMIT 1000) AS sample WHERE age(xid) > age('{}'::xid))",
        quote_table(&leaf.name()),
        horizon as u32
    )
}

/// A partition that was made in its place has had all of its rows logged under the root, unless the same transaction
/// filled it first.
fn has_brought_no_rows(leaf: &Relation, is_partition: bool) -> String {
    let condition = match leaf.attached_by {
        Some(xid) if is_partition && xid == leaf.made_by && leaf.file == leaf.oid => format!("xmin = '{xid}'::xid"),
        _ => "true".into(),
    };
    format!(
        "SELECT NOT EXISTS (SELECT FROM ONLY {} WHERE {condition})",
        quote_table(&leaf.name())
    )
}
