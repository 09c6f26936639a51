//! Deletes the stored rows that a repair found its source no longer has.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StructArray, new_null_array};
use arrow_schema::{ArrowError, DataType, Fields};
use tailrace_change::{Result, TableSchema, now_micros};

use super::TaskWriter;
use super::arrays::{Entry, Labels, array, record_batch};
use super::round::Piece;
use super::sorting::{split, unfit};
use crate::catalog::Loaded;
use crate::config::Mode;
use crate::deletion::{Deletion, Values};
use crate::error::{Refusal, absent, replaced};
use crate::schema::mappings::Mapped;
use crate::schema::{Bound, Feed, Layout, Lineage};

/// These rows belong to no source's key, so they do not count as a change of one.
const FEED: u64 = 0;

impl TaskWriter {
    pub(super) async fn delete_stale(
        &mut self,
        source: &TableSchema,
        rows: &[Vec<u8>],
        pieces: &mut Vec<Piece>,
    ) -> Result<(), Refusal> {
        let deletions = rows.iter().map(|row| Deletion::parse(row)).collect::<Result<Vec<_>>>()?;
        let name = source.name.to_string();
        for run in deletions.chunk_by(|a, b| a.place == b.place) {
            let target = run[0].place.name();
            let table = self.load(&target).await?.ok_or_else(|| absent(&target))?;
            if table.metadata.uuid() != run[0].place.uuid {
                return Err(replaced(&target).into());
            }
            let shard = self.claim.shard.clone();
let target_name = target.to_string();
            let labels = Labels { shard: &shard, source: &name, target: &target_name };
            if self.station.lake.config.mode == Mode::Upsert {
                let layout = Layout::of_sequences(&table)?;
                self.station.admit(&layout).await?;
                pieces.push(for_mirror(layout, run, labels)?);
                continue;
            }
            let layout = self.bind(source, &target, &Lineage::default(), false).await?;
            let sequences = run.iter().map(|_| self.state.next_sequence()).collect();
            pieces.extend(for_log(&table, source, &layout, run, sequences, labels)?);
        }
        Ok(())
    }
}

fn entries(sequences: impl Iterator<Item = i64>) -> Vec<Entry<'static>> {
    let micros = now_micros() / 1000 * 1000;
    sequences.map(|sequence| Entry { row: None, op: "D", sequence, micros, offset: None }).collect()
}

fn for_mirror(layout: Layout, deletions: &[Deletion], labels: Labels) -> Result<Piece, Refusal> {
    let entries = entries(deletions.iter().map(|deletion| deletion.sequence));
    let batch = record_batch(&layout.keys, &entries, labels).map_err(unfit)?;
    Ok(Piece::Rows { layout: Arc::new(layout), feed: FEED, partition: None, batch })
}

/// Each row is written once more as a `D`, with one of these sequences.
fn for_log(
    table: &Loaded,
    source: &TableSchema,
    layout: &Arc<Layout>,
    deletions: &[Deletion],
    sequences: Vec<i64>,
    labels: Labels,
) -> Result<Vec<Piece>, Refusal> {
    let values = Values::of(table, deletions[0].place.schema_id)?;
    let parser = values.converter.parser();
    let stored = values.converter.convert_rows(deletions.iter().map(|it| parser.parse(it.row))).map_err(unfit)?;
    let of_column =
        |column: &Mapped| values.ids.iter().position(|id| *id == column.field).map(|index| stored[index].clone());
    let mut columns: Vec<_> = layout.mapping.columns.iter().map(of_column).collect();
    // The stored row may be older than the rule that masks a column.
    for (index, column) in columns.iter_mut().enumerate() {
        if source.masked.contains(&index) && !layout.key.contains(&index) {
*column = None;
}
    }
    let rows = Rows { columns, entries: entries(sequences.into_iter()), labels };
    let arrays = rows.arrays(&layout.rows.bound, layout.rows.arrow.fields()).map_err(unfit)?;
    let batch = RecordBatch::try_new(layout.rows.arrow.clone(), arrays).map_err(unfit)?;
    let piece =
        |(partition, batch)| Piece::Rows { layout: layout.clone(), feed: FEED, partition: Some(partition), batch };
    Ok(split(layout, batch)?.into_iter().map(piece).collect())
}

struct Rows<'a> {
    /// These are the stored values of each of the source's columns.
    columns: Vec<Option<ArrayRef>>,
    entries: Vec<Entry<'a>>,
    labels: Labels<'a>,
}

impl Rows<'_> {
    fn arrays(&self, bound: &[Bound], fields: &Fields) -> Result<Vec<ArrayRef>, ArrowError> {
        bound.iter().zip(fields).map(|(bound, field)| self.array(bound, field.data_type())).collect()
    }

    fn array(&self, bound: &Bound, kind: &DataType) -> Result<ArrayRef, ArrowError> {
        match (bound.feed, kind) {
            (Feed::Column(column) | Feed::PartsOf(column), _) => match &self.columns[column] {
                Some(stored) => arrow_cast::cast(stored, kind),
                None => Ok(new_null_array(kind, self.entries.len())),
            },
            (Feed::Group, DataType::Struct(fields)) => {
                Ok(Arc::new(StructArray::try_new(fields.clone(), self.arrays(&bound.children, fields)?, None)?))
            }
            _ => array(bound, kind, &self.entries, self.labels),
        }
    }
}
