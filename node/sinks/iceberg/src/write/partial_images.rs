//! A source may leave values out of an image. This module refuses the changes that cannot be placed without them.
//!
//! The sink does not know the old values, so a guess could delete the wrong row or leave a stale one. Where nothing
//! depends on a missing value of the old row, a log's `D` row has NULL for it.

use tailrace_change::{Batch, BeforeImage, Change, Op, Row, TableSchema, Value};

use super::arrays::Entry;
use super::sorting::{Numbered, Routed};
use crate::error::Refusal;
use crate::routing::Way;
use crate::schema::Layout;

const WAY_OUT: &str = "Have the source send whole rows, before and after each change";

/// Changes whose images are whole need none of the other checks.
pub fn lacks_values(change: &Change) -> bool {
    match change.before {
        BeforeImage::Full => change.is_partial,
        BeforeImage::KeyOnly => true,
        BeforeImage::Absent => change.is_partial || change.op == Op::Update,
    }
}

/// Each new row must be whole, and each old row must have the values that the routes look at.
pub fn require_routable(
    batch: &Batch,
    source: &TableSchema,
    ways: &[Way],
    changes: &[Numbered],
) -> Result<(), Refusal> {
    let mut columns = Vec::new();
    for way in ways {
        if let Way::ByValue { field, .. } = way {
            columns.extend(source.column_named(field));
        }
    }
    for (change, _) in changes {
        if change.is_partial {
            return Err(Refusal::unfit("a change leaves out values of its new row", WAY_OUT));
        }
        require_values(source, batch.before(change), &columns, "a route")?;
    }
    Ok(())
}

/// Each old row must have the values that identify it in this table.
pub fn require_identifiable(
    batch: &Batch,
    source: &TableSchema,
    layout: &Layout,
    routed: &[Routed],
) -> Result<(), Refusal> {
    for &Routed { numbered: (change, _), before, .. } in routed {
        require_values(source, before, &layout.key, "its key")?;
        // A log without a key shows the whole old row. It shows none for a relayed update.
        let is_relayed = batch.origins[change.origin as usize].upstream.is_some();
        let needs_old_row = change.op == Op::Delete || (change.op == Op::Update && !is_relayed);
        if layout.key.is_empty() && needs_old_row && change.before != BeforeImage::Full {
            return Err(Refusal::unfit("it has no key, and a change does not bring its old row", WAY_OUT));
        }
    }
    Ok(())
}

/// A log stores old rows too, so they need a partition. A mirror deletes by key in all partitions.
pub fn require_partitionable(source: &TableSchema, layout: &Layout, rows: &[Entry]) -> Result<(), Refusal> {
    for entry in rows {
        require_values(source, entry.row, &layout.partition_columns, "its partition")?;
    }
    Ok(())
}

fn require_values(source: &TableSchema, row: Option<Row>, columns: &[usize], purpose: &str) -> Result<(), Refusal> {
    let Some(row) = row else { return Ok(()) };
    let Some(missing) = columns.iter().find(|column| matches!(row.get(**column), Value::Unchanged)) else {
        return Ok(());
    };
    let name = &source.columns[*missing].name;
    Err(Refusal::unfit(format!("a change leaves out the old value of column {name}, which {purpose} needs"), WAY_OUT))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tailrace_change::{Cell, Column, DataType, SourceInfo, TableName};

    use super::*;
    use crate::lake::Lake;
    use crate::schema::{Binding, Lineage};
    use crate::write::sorting::{entries, route};

    const KEY_ONLY: [Cell; 2] = [Cell::Int(1), Cell::Unchanged];
    const WHOLE: [Cell; 2] = [Cell::Int(1), Cell::Int(7)];

    /// Writes one change of a table `(id, region)`. Returns the operations that result, or why it is refused.
    async fn write(
        mut settings: serde_json::Value,
        op: Op,
        before: BeforeImage,
        cells: &[Cell],
    ) -> Result<String, String> {
        let folder = tempfile::TempDir::new().unwrap();
        settings["type"] = "iceberg".into();
        settings["warehouse"] = json!(folder.path());
        let lake = &Lake::open(serde_json::from_value(settings).unwrap(), folder.path().into()).unwrap();
        let column = |name: &str| Column {
            name: name.into(),
            kind: DataType::Int { bytes: 8, unsigned: false },
            nullable: false,
        };
        let source = &*TableSchema::new(TableName::new("d", "t"), vec![column("id"), column("region")], vec![0]);
        let mut batch = Batch::default();
        let table = batch.add_table(&source.new_version().into());
        let origin = batch.add_origin(SourceInfo::default());
        batch.cells.extend(cells);
        let change = Change { before, ..Change::new(op, table, origin, 0) };
        assert!(lacks_values(&change));

        let (target, lineage) = (&source.name, &Lineage::default());
        let binding = Binding { lake, target, source, lineage, previous: None, is_alone: true, keeps_required: false };
        let layout = binding.establish().await.ok().unwrap();
        let (ways, changes) = (lake.router.ways(target), [(&change, 1)]);
        let cause = |refusal: Refusal| refusal.into_error().cause;
        require_routable(&batch, source, &ways, &changes).map_err(cause)?;
        let routed = &route(&batch, source, &ways, &changes).0[target];
        require_identifiable(&batch, source, &layout, routed).map_err(cause)?;
        let [rows, deleted] = entries(&batch, routed, &layout.key, lake.config.mode);
        require_partitionable(source, &layout, &rows).map_err(cause)?;
        Ok(deleted.iter().chain(&rows).map(|entry| entry.op).collect())
    }

    #[tokio::test]
    async fn an_update_without_a_before_image_keeps_its_key_and_its_route() {
        let settings =
            json!({"routes": [{"field": "region", "table": "d.t"}], "tables": [{"name": "*", "key": ["region"]}]});
        assert_eq!(write(settings, Op::Update, BeforeImage::Absent, &WHOLE).await.unwrap(), "U");
    }

    #[tokio::test]
    async fn an_old_key_is_enough_where_nothing_else_places_the_row() {
        for settings in [json!({"partition_by": ["region"]}), json!({"mode": "append"})] {
            assert_eq!(write(settings, Op::Delete, BeforeImage::KeyOnly, &KEY_ONLY).await.unwrap(), "D");
        }
        let log = json!({"mode": "append", "partition_by": ["region"]});
        assert_eq!(write(log, Op::Update, BeforeImage::KeyOnly, &[KEY_ONLY, WHOLE].concat()).await.unwrap(), "U");
    }

    #[tokio::test]
    async fn an_old_row_is_refused_if_its_key_route_or_partition_needs_a_missing_value() {
        for (settings, expected) in [
            (json!({"tables": [{"name": "*", "key": ["region"]}]}), "column region, which its key needs"),
            (json!({"routes": [{"field": "region", "table": "d.t"}]}), "column region, which a route needs"),
            (json!({"mode": "append", "partition_by": ["region"]}), "column region, which its partition needs"),
            (json!({"mode": "append", "tables": [{"name": "*", "key": []}]}), "does not bring its old row"),
        ] {
            let cause = write(settings, Op::Delete, BeforeImage::KeyOnly, &KEY_ONLY).await.unwrap_err();
            assert!(cause.ends_with(expected), "{cause}");
        }
    }
}
