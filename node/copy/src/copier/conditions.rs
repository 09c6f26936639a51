//! A pipeline's row filters become conditions in the copy's queries.

use tailrace_change::{Result, TableSchema};

use super::planning::Job;
use super::{Copier, partial};
use crate::schedule::Purpose;
use crate::{ChangeLog, Chunk, KeyRange, TableReader};

/// One query with a condition looks at no more rows than this.
const MOST_SEARCHED: usize = 200_000;

/// This function adds a condition to clauses that start with `WHERE`, or are empty.
pub fn and_where(clauses: &str, condition: Option<&str>) -> String {
    match (condition, clauses.strip_prefix("WHERE ")) {
        (None, _) => clauses.to_owned(),
        (Some(condition), Some(rest)) => format!("WHERE {condition} AND {rest}"),
        (Some(condition), None) => format!("WHERE {condition} {clauses}"),
    }
}

impl<L: ChangeLog, R: TableReader<L>> Copier<L, R> {
    /// The source's index must have every row, since a cascade may bring one into the filter.
    pub(super) fn condition(&self, log: &L, purpose: Purpose, table: &TableSchema) -> Option<String> {
        let task = &log.sender().task;
        let dialect = R::DIALECT?;
        let filters = task.requirements.filters.iter();
        let pushed = filters
            .clone()
            .flat_map(|filters| filters.pushed(table, dialect))
            .filter(|_| self.fill_of(purpose, &table.name).is_none());
        // Planning has refused a condition that does not fit.
        let selection = partial::selection(log, purpose, table).ok().flatten();
        // A repair and `verify` must see every row that the sink may hold. A partial copy has a condition of its own.
        let given = filters
            .flat_map(|filters| filters.for_copy(&table.name))
            .filter(|_| purpose == Purpose::Copy && task.is_owner && selection.is_none());
        let chosen = selection.as_ref().and_then(|selection| selection.pushed(dialect));
        let conditions = Vec::from_iter(
            pushed
                .chain(given)
                .chain(chosen)
                .map(|condition| format!("({condition})")),
        );
        (!conditions.is_empty()).then(|| conditions.join(" AND "))
    }
}

pub async fn read_chunk<L: ChangeLog, R: TableReader<L>>(
    reader: &R,
    connection: &mut R::Connection,
    Job { table, range, size, .. }: &Job<R::Details>,
    condition: Option<&str>,
    log: &L,
) -> Result<Chunk> {
    let bound = match condition {
        Some(_) => reader.key_after(connection, table, range, MOST_SEARCHED).await?,
        None => None,
    };
    let searched = KeyRange {
        after: range.after.clone(),
        upto: bound.clone().unwrap_or_else(|| range.upto.clone()),
    };
    let Chunk { batch, next } = reader
        .read_chunk(connection, table, &searched, *size, condition, log)
        .await?;
    Ok(Chunk {
        batch,
        next: next.or(bound),
    })
}
