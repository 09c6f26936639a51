//! This module deletes the stored rows that a repair found its source no longer has.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StructArray, new_null_array};
use arrow_schema::{ArrowError, DataType, Fields};
use tailrace_change::{Result, TableSchema, now_micros};

use super::TaskWriter;
use super::arrays::{OutputRow, RowLabels, array, record_batch};
use super::open_file::FileRows;
use super::pending_files::PlanItem;
use super::rows::unfit;
use crate::catalog::LoadedTable;
use crate::config::Mode;
use crate::deletion::{Deletion, LogColumns};
use crate::error::{TableError, absent, replaced};
use crate::schema::mappings::MappedColumn;
use crate::schema::{BoundField, ColumnLineage, FieldSource, Layout};

/// These rows belong to no source's key, so they do not count as a change of one.
const STREAM_ID: u64 = 0;

impl TaskWriter {
    pub(super) async fn delete_stale(
        &mut self,
        source: &TableSchema,
        rows: &[Vec<u8>],
        items: &mut Vec<PlanItem>,
    ) -> Result<(), TableError> {
        let deletions = rows
            .iter()
            .map(|row| Deletion::parse(row))
            .collect::<Result<Vec<_>>>()?;
        let name = source.name.to_string();
        for run in deletions.chunk_by(|a, b| a.place == b.place) {
            let target = run[0].place.name();
            let table = self.load(&target).await?.ok_or_else(|| absent(&target))?;
            if table.metadata.uuid() != run[0].place.uuid {
                return Err(replaced(&target).into());
            }
            let shard = self.token.key_space.name.clone();
            let target_name = target.to_string();
            let labels = RowLabels {
                shard: &shard,
                source: &name,
                target: &target_name,
            };
            if self.shared.warehouse.config.mode == Mode::Upsert {
                let layout = Layout::of_sequences(&table)?;
                self.shared.require_storable(&layout).await?;
                items.push(for_mirror(layout, run, labels)?);
                continue;
            }
            let layout = self.bind(source, &target, &ColumnLineage::default(), false).await?;
            let sequences = run.iter().map(|_| self.state.next_sequence()).collect();
            items.push(for_log(&table, source, &layout, run, sequences, labels)?);
        }
        Ok(())
    }
}

fn entries(sequences: impl Iterator<Item = i64>) -> Vec<OutputRow<'static>> {
    let micros = now_micros() / 1000 * 1000;
    sequences
        .map(|sequence| OutputRow {
            row: None,
            op: "D",
            sequence,
            micros,
            offset: None,
        })
        .collect()
}

fn for_mirror(layout: Layout, deletions: &[Deletion], labels: RowLabels) -> Result<PlanItem, TableError> {
    let entries = entries(deletions.iter().map(|deletion| deletion.sequence));
    let batch = record_batch(&layout.keys, &entries, labels).map_err(unfit)?;
    Ok(PlanItem::Rows {
        layout: Arc::new(layout),
        stream_id: STREAM_ID,
        rows: FileRows::keys(batch),
    })
}

/// Each row is written once more as a `D`, with one of these sequences.
fn for_log(
    table: &LoadedTable,
    source: &TableSchema,
    layout: &Arc<Layout>,
    deletions: &[Deletion],
    sequences: Vec<i64>,
    labels: RowLabels,
) -> Result<PlanItem, TableError> {
    let values = LogColumns::of(table, deletions[0].place.schema_id)?;
    let parser = values.converter.parser();
    let stored = values
        .converter
        .convert_rows(deletions.iter().map(|it| parser.parse(it.row)))
        .map_err(unfit)?;
    let of_column = |column: &MappedColumn| {
        values
            .ids
            .iter()
            .position(|id| *id == column.field)
            .map(|index| stored[index].clone())
    };
    let mut columns: Vec<_> = layout.mapping.columns.iter().map(of_column).collect();
    // The stored row may be older than the rule that masks a column.
    for (index, column) in columns.iter_mut().enumerate() {
        if source.masked.contains(&index) && !layout.key.contains(&index) {
            *column = None;
        }
    }
    let rows = StoredRows {
        columns,
        entries: entries(sequences.into_iter()),
        labels,
    };
    let arrays = rows
        .arrays(&layout.rows.bound, layout.rows.arrow.fields())
        .map_err(unfit)?;
    let batch = RecordBatch::try_new(layout.rows.arrow.clone(), arrays).map_err(unfit)?;
    Ok(PlanItem::Rows {
        layout: layout.clone(),
        stream_id: STREAM_ID,
        rows: FileRows::new(layout, batch)?,
    })
}

struct StoredRows<'a> {
    /// These are the stored values of each of the source's columns.
    columns: Vec<Option<ArrayRef>>,
    entries: Vec<OutputRow<'a>>,
    labels: RowLabels<'a>,
}

impl StoredRows<'_> {
    fn arrays(&self, bound: &[BoundField], fields: &Fields) -> Result<Vec<ArrayRef>, ArrowError> {
        bound
            .iter()
            .zip(fields)
            .map(|(bound, field)| self.array(bound, field.data_type()))
            .collect()
    }

    fn array(&self, bound: &BoundField, kind: &DataType) -> Result<ArrayRef, ArrowError> {
        match (bound.field_source, kind) {
            (FieldSource::Column(column) | FieldSource::PartsOf(column), _) => match &self.columns[column] {
                Some(stored) => arrow_cast::cast(stored, kind),
                None => Ok(new_null_array(kind, self.entries.len())),
            },
            (FieldSource::Group, DataType::Struct(fields)) => Ok(Arc::new(StructArray::try_new(
                fields.clone(),
                self.arrays(&bound.children, fields)?,
                None,
            )?)),
            _ => array(bound, kind, &self.entries, self.labels),
        }
    }
}
