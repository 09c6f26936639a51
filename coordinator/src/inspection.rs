//! An operator looks into running tasks through this module. Nodes report none of it by themselves, so a cluster at rest
//! pays nothing: the node that is asked calls the others, and each sums up its own tasks first.

use std::{cmp::Reverse, collections::BTreeMap};

use futures_util::stream::BoxStream;
use tailrace_proto::{
    DIVERGED, ListTablesResponse, ReadTablesResponse, TableReport, TableShard, TailResponse, table_state_rank,
};
use tailrace_settings::Pattern;
use tonic::Status;

use crate::notices::add_counts;

/// A table is in this state if it is in no other.
pub const STREAMING: &str = "streaming";
const SHARDS_LISTED: usize = 5;
const TABLES_LISTED: usize = 2000;

/// The data plane answers for the tasks on its node.
#[async_trait::async_trait]
pub trait Inspector: Send + Sync {
    async fn tables(&self, selection: Selection) -> ReadTablesResponse;

    /// The stream covers tasks that start later too. Dropping it ends its cost.
    fn records(&self, selection: Selection) -> Result<BoxStream<'static, TailResponse>, String>;
}

#[derive(Clone)]
pub struct Selection {
    pub pipeline: String,
    pub shard: Option<String>,
    pub tables: Option<Pattern>,
}

impl Selection {
    pub(crate) fn new(pipeline: String, shard: Option<String>, tables: Option<String>) -> Result<Self, Status> {
        let tables = tables.map(Pattern::try_from).transpose();
        Ok(Self {
            pipeline,
            shard,
            tables: tables.map_err(Status::invalid_argument)?,
        })
    }

    /// A state may have `*` for its table or its database, and then stands for all of them.
    pub fn includes(&self, database: &str, table: &str) -> bool {
        self.tables.as_ref().is_none_or(|pattern| match (database, table) {
            ("*", "*") => true,
            (_, "*") => pattern.touches(database),
            _ => {
                let mut name = pattern.parts.clone();
                (name.database, name.table) = (database.to_owned(), table.to_owned());
                pattern.matches(&name)
            }
        })
    }
}

/// A summary adds tables up over their shards, in bounded memory.
pub struct TableSummary {
    tables: BTreeMap<String, TableReport>,
    most_shards: usize,
    is_cut: bool,
}

impl TableSummary {
    /// A selection of one table gets all of its shards.
    pub fn new(selection: &Selection) -> Self {
        let is_one_table = |pattern: &Pattern| !pattern.parts.to_string().contains('*');
        let lists_all = selection.tables.as_ref().is_some_and(is_one_table);
        Self {
            tables: BTreeMap::new(),
            most_shards: if lists_all { usize::MAX } else { SHARDS_LISTED },
            is_cut: false,
        }
    }

    pub fn add_shard(&mut self, table: String, shard: TableShard) {
        self.add(TableReport {
            table,
            state: shard.state.clone(),
            shard_counts: [(shard.state.clone(), 1)].into(),
            rows: shard.rows,
            pending_rows: shard.pending_rows,
            lag_seconds: shard.lag_seconds,
            copied_rows: shard.copied_rows,
            estimated_rows: shard.estimated_rows,
            shards: vec![shard],
        });
    }

    pub(crate) fn add_node(&mut self, response: ListTablesResponse) {
        self.is_cut |= response.is_cut;
        response.tables.into_iter().for_each(|report| self.add(report));
    }

    fn add(&mut self, report: TableReport) {
        let Some(sum) = self.tables.get_mut(&report.table) else {
            self.tables.insert(report.table.clone(), report);
            if self.tables.len() > 2 * TABLES_LISTED {
                self.tables = self.take_worst().into_iter().map(|it| (it.table.clone(), it)).collect();
            }
            return;
        };
        let add = |sum: Option<u64>, more: Option<u64>| sum.into_iter().chain(more).reduce(u64::saturating_add);
        if table_state_rank(&report.state) < table_state_rank(&sum.state) {
            sum.state = report.state;
        }
        add_counts(&mut sum.shard_counts, &report.shard_counts);
        sum.rows += report.rows;
        sum.pending_rows += report.pending_rows;
        sum.lag_seconds = sum.lag_seconds.into_iter().chain(report.lag_seconds).reduce(f64::max);
        sum.copied_rows = add(sum.copied_rows, report.copied_rows);
        sum.estimated_rows = add(sum.estimated_rows, report.estimated_rows);
        sum.shards.extend(report.shards);
        if sum.shards.len() / 2 > self.most_shards {
            keep_worst_shards(sum, self.most_shards);
        }
    }

    fn take_worst(&mut self) -> Vec<TableReport> {
        let mut tables = Vec::from_iter(std::mem::take(&mut self.tables).into_values());
        tables.sort_by_key(|table| urgency(&table.state, table.lag_seconds, table.pending_rows));
        self.is_cut |= tables.len() > TABLES_LISTED;
        tables.truncate(TABLES_LISTED);
        tables
    }

    pub fn finish(mut self) -> ListTablesResponse {
        let mut tables = self.take_worst();
        for table in &mut tables {
            keep_worst_shards(table, self.most_shards);
            for shard in table.shards.iter_mut().skip(SHARDS_LISTED) {
                (shard.cause, shard.fix) = (None, None);
            }
        }
        ListTablesResponse {
            tables,
            is_cut: self.is_cut,
            ..ListTablesResponse::default()
        }
    }
}

fn keep_worst_shards(table: &mut TableReport, most: usize) {
    let rank = |shard: &TableShard| urgency(&shard.state, shard.lag_seconds, shard.pending_rows);
    table
        .shards
        .sort_by(|a, b| (rank(a), &a.shard).cmp(&(rank(b), &b.shard)));
    table.shards.truncate(most);
}

/// The least comes first. Fractions of a second do not count, so that a healthy list keeps its order.
fn urgency(state: &str, lag_seconds: Option<f64>, pending_rows: u64) -> impl Ord + use<> {
    let lag = lag_seconds.unwrap_or(0.0) as u64;
    let late_rows = if lag > 0 { pending_rows } else { 0 };
    (state != DIVERGED, Reverse((lag, late_rows)), table_state_rank(state))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(tables: Option<&str>) -> TableSummary {
        TableSummary::new(&Selection::new("p".into(), None, tables.map(Into::into)).unwrap())
    }

    fn shard(number: usize, state: &str, lag: f64) -> TableShard {
        TableShard {
            shard: format!("s{number}"),
            state: state.into(),
            rows: 2,
            lag_seconds: Some(lag),
            ..TableShard::default()
        }
    }

    #[test]
    fn ten_thousand_shards_on_ten_nodes_add_up_and_the_worst_are_named() {
        for (pattern, listed) in [
            (None, SHARDS_LISTED),
            (Some("d.*"), SHARDS_LISTED),
            (Some("d.t"), 10_000),
        ] {
            let mut all = summary(pattern);
            for node in 0..10 {
                let mut own = summary(pattern);
                for number in (node..10_000).step_by(10) {
                    let (state, lag) = match number {
                        4321 => (DIVERGED, 0.0),
                        77 => (STREAMING, 90.0),
                        9000 => ("copying", 0.5),
                        _ => (STREAMING, 0.1),
                    };
                    own.add_shard("d.t".into(), shard(number, state, lag));
                }
                all.add_node(own.finish());
            }
            let table = all.finish().tables.remove(0);
            assert_eq!((&*table.state, table.rows), (DIVERGED, 20_000));
            assert_eq!((table.lag_seconds, table.shard_counts[STREAMING]), (Some(90.0), 9998));
            assert_eq!(table.shards.len(), listed);
            let worst = Vec::from_iter(table.shards[..3].iter().map(|it| it.shard.as_str()));
            assert_eq!(worst, ["s4321", "s77", "s9000"]);
        }
    }

    #[test]
    fn of_too_many_tables_those_that_are_behind_stay() {
        let mut all = summary(None);
        for number in 0..10 * TABLES_LISTED {
            let lag = if number == 9999 { 5.0 } else { 0.0 };
            all.add_shard(format!("d{number}.t"), shard(number, STREAMING, lag));
            assert!(all.tables.len() <= 2 * TABLES_LISTED);
        }
        let response = all.finish();
        assert!(response.is_cut);
        assert_eq!(
            (response.tables.len(), &*response.tables[0].table),
            (TABLES_LISTED, "d9999.t")
        );
    }
}
