//! A comparison loads each table once, and works out how each part's columns lie in it.

use std::sync::Arc;

use arrow_schema::DataType;
use tailrace_change::{Result, TableName, TableSchema};
use tailrace_connector::ShardTable;

use crate::catalog::LoadedTable;
use crate::error::{TableError, cannot};
use crate::schema::{Binding, BoundField, ColumnLineage, Evolution, Mapping, Mappings};
use crate::warehouse::Warehouse;

/// A source table's columns would be written like this.
pub struct StoredSchema {
    pub source: Arc<TableSchema>,
    /// A field that the table lacks has an id that no file has.
    pub columns: Vec<(BoundField, DataType)>,
    pub key: Vec<usize>,
}

pub struct LoadedTarget {
    name: TableName,
    /// This is `None` if there is no such table yet.
    pub table: Option<Arc<LoadedTable>>,
    mappings: Mappings,
    /// Most shards are alike, so they share one of these.
    shapes: Vec<(Option<Mapping>, Arc<StoredSchema>)>,
}

impl LoadedTarget {
    pub async fn of(warehouse: &Warehouse, name: &TableName) -> Result<Self> {
        let table = warehouse.catalog.load(name).await?;
        let mappings = table.as_ref().map(Mappings::of).transpose()?.unwrap_or_default();
        Ok(Self {
            name: name.clone(),
            table: table.map(Arc::new),
            mappings,
            shapes: Vec::new(),
        })
    }

    pub fn stored_schema(
        &mut self,
        warehouse: &Warehouse,
        ShardTable {
            shard, table: source, ..
        }: &ShardTable,
    ) -> Result<Arc<StoredSchema>> {
        let previous = self.mappings.get(shard, &source.name.to_string());
        let is_alike = |(mapping, stored_schema): &&(Option<Mapping>, Arc<StoredSchema>)| {
            mapping.as_ref() == previous
                && stored_schema.source.columns == source.columns
                && stored_schema.source.key == source.key
        };
        if let Some((_, stored_schema)) = self.shapes.iter().find(is_alike) {
            return Ok(stored_schema.clone());
        }
        let target = &self.name;
        let lineage = &ColumnLineage::default();
        let binding = Binding {
            warehouse,
            target,
            source,
            lineage,
            previous,
            is_alone: false,
            keeps_required: false,
        };
        let evolution = self
            .table
            .as_ref()
            .map_or_else(|| Evolution::of(&binding, None), |table| binding.evolve(table));
        let Evolution { bound, key, .. } = evolution.map_err(TableError::into_error)?;
        let typed =
            |bound: BoundField| iceberg::arrow::type_to_arrow_type(&bound.field.field_type).map(|kind| (bound, kind));
        let columns = bound
            .into_iter()
            .take(source.columns.len())
            .map(typed)
            .collect::<Result<_, _>>();
        let stored_schema = Arc::new(StoredSchema {
            source: source.clone(),
            columns: columns.map_err(cannot("compare values"))?,
            key,
        });
        self.shapes.push((previous.cloned(), stored_schema.clone()));
        Ok(stored_schema)
    }
}
