//! This module sorts a run of one source table's changes into what each Iceberg table gets.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::Array;
use tailrace_change::{Batch, Change, Extent, Op, Row, TableName, TableSchema, Value};
use tailrace_connector::blocking_row;
use xxhash_rust::xxh3::xxh3_64;

use super::arrays::{OutputRow, RowLabels, record_batch};
use super::open_file::FileRows;
use super::partial_rows::{PartialRow, partial_batch};
use super::pending_files::PlanItem;
use crate::config::Mode;
use crate::error::TableError;
use crate::routing::TableRoute;
use crate::schema::{FieldSource, Layout};

/// A change comes with the first of its two numbers, since it may become a delete and an insert.
pub type Numbered<'a> = (&'a Change, i64);

/// This is a change as one table sees it. An update that a route takes elsewhere is a delete here and an insert there.
pub struct Routed<'a> {
    pub numbered: Numbered<'a>,
    pub before: Option<Row<'a>>,
    pub after: Option<Row<'a>>,
}

/// This function returns each table's changes, and how many changes go nowhere.
pub fn route<'a>(
    batch: &'a Batch,
    source: &TableSchema,
    routes: &[TableRoute],
    changes: &[Numbered<'a>],
) -> (BTreeMap<TableName, Vec<Routed<'a>>>, usize) {
    let whole = |&numbered: &Numbered<'a>| Routed {
        numbered,
        // An update without a before image is taken to have kept its key and its route.
        before: batch.old_key(numbered.0),
        after: batch.after(numbered.0),
    };
    if routes
        .iter()
        .all(|table_route| matches!(table_route, TableRoute::Always(_)))
    {
        let targets = routes
            .iter()
            .filter_map(TableRoute::fixed)
            .map(|target| (target, changes.iter().map(whole).collect()));
        return (targets.collect(), if routes.is_empty() { changes.len() } else { 0 });
    }
    let mut routed = BTreeMap::<_, Vec<_>>::new();
    let mut unrouted = 0;
    for Routed {
        numbered,
        before,
        after,
    } in changes.iter().map(whole)
    {
        let mut images = BTreeMap::<TableName, [Option<Row>; 2]>::new();
        for (side, row) in [before, after].into_iter().enumerate() {
            for target in routes.iter().filter_map(|table_route| table_route.target(source, row?)) {
                images.entry(target).or_default()[side] = row;
            }
        }
        let is_routed = match after {
            Some(_) => images.values().any(|[_, new]| new.is_some()),
            None => !images.is_empty(),
        };
        unrouted += usize::from(!is_routed);
        for (target, [before, after]) in images {
            routed.entry(target).or_default().push(Routed {
                numbered,
                before,
                after,
            });
        }
    }
    (routed, unrouted)
}

#[derive(Default)]
pub struct Entries<'a> {
    pub rows: Vec<OutputRow<'a>>,
    /// A mirror deletes the keys of these rows.
    pub deleted: Vec<OutputRow<'a>>,
    pub partial: Vec<PartialRow<'a>>,
}

pub fn entries<'a>(batch: &'a Batch, routed: &[Routed<'a>], key: &[usize], mode: Mode) -> Entries<'a> {
    let (mut rows, mut deleted, mut partial) = (Vec::with_capacity(routed.len()), Vec::new(), Vec::new());
    let now = tailrace_change::now_micros() / 1000 * 1000;
    for &Routed {
        numbered: (change, sequence),
        before,
        after,
    } in routed
    {
        let upstream = batch.origins[change.origin as usize].upstream;
        let micros = upstream.map_or(now, |upstream| upstream.micros);
        let offset = upstream.map(|upstream| upstream.offset);
        let entry = |row, op, sequence| OutputRow {
            row: Some(row),
            op,
            sequence,
            micros,
            offset,
        };
        let keeps_key = before
            .zip(after)
            .is_some_and(|(old, new)| key.iter().all(|it| old.get(*it) == new.get(*it)));
        // Without a key, only the old row tells a reader of the log which row has changed.
        let needs_old = !keeps_key || (key.is_empty() && upstream.is_none());
        if needs_old && let Some(old) = before {
            match mode {
                Mode::Append => rows.push(entry(old, "D", sequence)),
                Mode::Upsert => deleted.push(entry(old, "D", sequence)),
            }
        }
        let op = if change.op == Op::Update && keeps_key { "U" } else { "I" };
        match after {
            Some(new) if change.is_partial => partial.push(PartialRow {
                entry: entry(new, op, sequence + 1),
                former: before.unwrap_or(new),
            }),
            Some(new) => rows.push(entry(new, op, sequence + 1)),
            None => {}
        }
    }
    Entries { rows, deleted, partial }
}

pub fn items(
    layout: &Arc<Layout>,
    Entries { rows, deleted, partial }: &Entries,
    labels: RowLabels,
    mode: Mode,
) -> Result<Vec<PlanItem>, TableError> {
    let mut items = Vec::new();
    let stream_id = xxh3_64(labels.shard.as_bytes()).rotate_left(1) ^ xxh3_64(labels.source.as_bytes());
    let mut add = |rows| {
        items.push(PlanItem::Rows {
            layout: layout.clone(),
            stream_id,
            rows,
        })
    };
    if mode == Mode::Upsert {
        require_real_dates(layout, rows, labels)?;
    }
    if !deleted.is_empty() {
        add(FileRows::keys(
            record_batch(&layout.keys, deleted, labels).map_err(unfit)?,
        ));
    }
    if !rows.is_empty() {
        add(FileRows::new(
            layout,
            record_batch(&layout.rows, rows, labels).map_err(unfit)?,
        )?);
    }
    if !partial.is_empty() {
        add(FileRows::new(
            layout,
            partial_batch(layout, partial, labels).map_err(unfit)?,
        )?);
    }
    Ok(items)
}

/// This function names the first row that does not fit by itself, so that an operator can skip it. A mirror is then
/// repaired, which needs the row's key.
pub fn name_row(
    refusal: TableError,
    batch: &Batch,
    routed: &[Routed],
    layout: &Arc<Layout>,
    labels: RowLabels,
    mode: Mode,
) -> TableError {
    let TableError::Unfit(mut error) = refusal else {
        return refusal;
    };
    let is_unfit = |row: &&Routed| {
        let alone = entries(batch, std::slice::from_ref(*row), &layout.key, mode);
        items(layout, &alone, labels, mode).is_err()
    };
    let found = routed.iter().find(is_unfit);
    error.blocker = found
        .and_then(|row| blocking_row(batch, row.numbered.0, None))
        .filter(|it| mode == Mode::Append || it.extent == Extent::Record || it.key.is_some())
        .map(Box::new);
    TableError::Unfit(error)
}

/// Invalid dates become NULL, and as keys they would overwrite each other.
fn require_real_dates(layout: &Layout, rows: &[OutputRow], labels: RowLabels) -> Result<(), TableError> {
    for (bound, field) in layout.keys.bound.iter().zip(layout.keys.arrow.fields()) {
        let FieldSource::Column(column) = bound.field_source else {
            continue;
        };
        if !crate::schema::may_be_no_date(&bound.kind) {
            continue;
        }
        let nulls = rows
            .iter()
            .filter(|it| it.row.is_some_and(|row| row.get(column) == Value::Null))
            .count();
        if super::arrays::array(bound, field.data_type(), rows, labels)
            .map_err(unfit)?
            .null_count()
            > nulls
        {
            return Err(TableError::unfit(
                format!(
                    "key column {} holds a date that is none, such as 0000-00-00",
                    field.name()
                ),
                "Correct those rows, or make the table yourself with that column as a string",
            ));
        }
    }
    Ok(())
}

pub fn unfit(error: arrow_schema::ArrowError) -> TableError {
    TableError::unfit(
        format!("its rows do not fit: {error}"),
        "Make that column optional, or a string",
    )
}

#[cfg(test)]
mod tests {
    use tailrace_change::{Cell, Column, DataType, SourceInfo};

    use super::*;
    use crate::schema::{Binding, ColumnLineage};

    #[tokio::test]
    async fn rows_become_arrow_with_no_allocation_for_each() {
        const ROWS: i64 = 10_000;
        let kinds = [
            DataType::Int {
                bytes: 8,
                unsigned: false,
            },
            DataType::Text,
            DataType::Timestamp { precision: 6 },
        ];
        let column = |(kind, name): (DataType, &str)| Column {
            name: name.into(),
            kind,
            nullable: false,
        };
        let columns = kinds.into_iter().zip(["id", "name", "at"]).map(column).collect();
        let source = TableSchema::new(TableName::new("d", "t"), columns, vec![0]);
        let mut batch = Batch::default();
        let (table, origin) = (batch.add_table(&source), batch.add_origin(SourceInfo::default()));
        for id in 0..ROWS {
            let (name, first_cell) = (batch.add_text("name"), batch.cells.len() as u32);
            batch.cells.extend([Cell::Int(id), Cell::Text(name), Cell::Micros(1)]);
            batch.changes.push(Change::new(Op::Insert, table, origin, first_cell));
        }
        let (shared, _directory) = crate::testing::shared("1h");
        let (warehouse, target, lineage) = (&shared.warehouse, &source.name, &ColumnLineage::default());
        let binding = Binding {
            warehouse,
            target,
            source: &source,
            lineage,
            previous: None,
            is_alone: true,
            keeps_required: false,
        };
        let layout = binding.establish().await;
        let (layout, mode) = (Arc::new(layout.ok().unwrap()), warehouse.config.mode);
        let (changes, labels) = (
            Vec::from_iter(batch.changes.iter().zip(1..)),
            RowLabels {
                shard: "s",
                source: "a",
                target: "b",
            },
        );
        let counted = allocation_counter::measure(|| {
            let (routed, _) = route(&batch, &source, &warehouse.router.routes(target), &changes);
            let made = items(
                &layout,
                &entries(&batch, &routed[target], &layout.key, mode),
                labels,
                mode,
            )
            .ok()
            .unwrap();
            assert!(matches!(&made[..], [PlanItem::Rows { rows, .. }] if rows.batch.num_rows() == ROWS as usize));
        });
        assert!(counted.count_total < 300, "{} allocations", counted.count_total);
    }
}
