//! Counts and names what the comparison finds in each table.

use std::collections::{BTreeMap, HashSet};

use tailrace_change::{Result, TableName};
use tailrace_connector::{ShardTable, SinkView};
use tailrace_proto::TableVerdict;
use tailrace_repair::{Difference, KeyComparison, SinkIndex, TouchedKeys};

use super::PartName;
use super::capture::Captured;

/// This many differences of each table are named, and the rest are only counted.
const MOST_NAMED: usize = 100;

/// `departed` numbers the tables of shards that have left the pipeline.
pub fn compare(
    parts: &[ShardTable],
    departed: BTreeMap<PartName, usize>,
    view: &dyn SinkView,
    Captured {
        rows,
        mut skipped,
        copied,
        cascaded,
    }: Captured,
    touched: &TouchedKeys,
    index: &SinkIndex,
) -> Result<Vec<TableVerdict>> {
    let mut names: Vec<PartName> = parts
        .iter()
        .map(|part| (part.key_space.clone(), part.table.name.clone()))
        .collect();
    skip_incomparable(&names, view, &copied, &mut skipped);
    let mut departed: Vec<_> = departed.into_iter().collect();
    departed.sort_by_key(|(_, number)| *number);
    names.extend(departed.into_iter().map(|(name, _)| name));

    let mut verdicts = BTreeMap::<TableName, TableVerdict>::new();
    let mut doubted = HashSet::new();
    for (_, table) in names.iter().chain(skipped.keys()) {
        verdicts.entry(table.clone()).or_insert_with(|| TableVerdict {
            table: table.to_string(),
            ..Default::default()
        });
    }
    let compared = (0..names.len()).filter(|number| !skipped.contains_key(&names[*number]));
    rows.compare(index, compared, &mut |number, comparison| {
        let name = &names[number];
        let Some(verdict) = verdicts.get_mut(&name.1) else {
            return Ok(());
        };
        if number >= parts.len() {
            count(verdict, &name.0, &comparison, "departed", &[]);
        } else if touched.contains(number, comparison.hash)? {
            verdict.in_flight += comparison.rows;
        } else if comparison.difference != Difference::None && cascaded.contains(name) {
            verdict.in_flight += comparison.rows;
            doubted.insert(name.clone());
        } else {
            count(
                verdict,
                &name.0,
                &comparison,
                kind(comparison.difference),
                &view.projection(number)?.fields,
            );
        }
        Ok(())
    })?;

    let why = "some rows differ, and a cascade may have changed them meanwhile; verify it again";
    skipped.extend(doubted.into_iter().map(|name| (name, why.to_owned())));
    for (number, name) in names.iter().enumerate().take(parts.len()) {
        if let Some(caveat) = view
            .projection(number)
            .ok()
            .and_then(|projection| projection.caveat.clone())
        {
            skipped.entry(name.clone()).or_insert(caveat);
        }
    }
    for ((shard, table), why) in skipped {
        verdicts
            .entry(table)
            .and_modify(|verdict| verdict.skipped.push(format!("shard {shard}: {why}")));
    }
    for verdict in verdicts.values_mut() {
        verdict
            .differences
            .sort_by(|a, b| (&a.shard, a.key.len(), &a.key).cmp(&(&b.shard, b.key.len(), &b.key)));
    }
    Ok(verdicts.into_values().collect())
}

/// This function returns the verdicts if no part can be compared, so that nothing need be read.
pub fn if_all_incomplete(parts: &[ShardTable], view: &dyn SinkView) -> Option<Vec<TableVerdict>> {
    let mut verdicts = BTreeMap::new();
    for (number, ShardTable { shard, table, .. }) in parts.iter().enumerate() {
        let why = view.incomplete(number)?.explain();
        let verdict = verdicts.entry(&table.name).or_insert_with(|| TableVerdict {
            table: table.name.to_string(),
            ..Default::default()
        });
        verdict.skipped.push(format!("shard {shard}: {why}"));
    }
    (!verdicts.is_empty()).then(|| verdicts.into_values().collect())
}

/// This function adds the tables that the sink does not fit, and those that were only listed or only read.
fn skip_incomparable(
    names: &[PartName],
    view: &dyn SinkView,
    copied: &HashSet<PartName>,
    skipped: &mut BTreeMap<PartName, String>,
) {
    for (number, name) in names.iter().enumerate() {
        let why = match view.projection(number).err().or_else(|| view.incomplete(number)) {
            Some(error) => error.explain(),
            None if !copied.contains(name) => "it was not there to be read; verify it again".into(),
            None => continue,
        };
        skipped.entry(name.clone()).or_insert(why);
    }
    let listed: HashSet<_> = names.iter().collect();
    for name in copied.iter().filter(|name| !listed.contains(name)) {
        skipped
            .entry(name.clone())
            .or_insert("it was made meanwhile; verify it again".into());
    }
}

fn kind(difference: Difference) -> &'static str {
    match difference {
        Difference::None => "equal",
        Difference::Missing => "missing",
        Difference::Extra => "extra",
        Difference::Different => "different",
        Difference::Surplus | Difference::NotUnique => "duplicate",
        Difference::Overwritten => "overwritten",
    }
}

fn count(verdict: &mut TableVerdict, shard: &str, comparison: &KeyComparison, kind: &str, fields: &[String]) {
    let count = match comparison.difference {
        Difference::None => &mut verdict.equal,
        Difference::Missing | Difference::NotUnique | Difference::Overwritten => &mut verdict.missing,
        Difference::Extra | Difference::Surplus => &mut verdict.extra,
        Difference::Different => &mut verdict.different,
    };
    *count += comparison.rows;
    if comparison.difference != Difference::None && verdict.differences.len() < MOST_NAMED {
        let columns = match comparison.difference {
            Difference::Different => comparison
                .fields()
                .filter_map(|index| fields.get(index).cloned())
                .collect(),
            _ => Vec::new(),
        };
        let key = match comparison.key() {
            [] => "(a row without a key)".into(),
            key => String::from_utf8_lossy(key).into_owned(),
        };
        verdict.differences.push(tailrace_proto::Difference {
            shard: shard.into(),
            key,
            kind: kind.into(),
            columns,
        });
    }
}
