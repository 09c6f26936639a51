//! A comparison loads each table once, and works out how each part's columns lie in it.

use std::sync::Arc;

use arrow_schema::DataType;
use tailrace_change::{Result, TableName, TableSchema};
use tailrace_connector::ShardTable;

use crate::catalog::Loaded;
use crate::error::{Refusal, cannot};
use crate::lake::Lake;
use crate::schema::{Binding, Bound, Evolution, Lineage, Mapping, Mappings};

/// A source table's columns would be written like this.
pub struct Shape {
    pub source: Arc<TableSchema>,
    /// A field that the table lacks has an id that no file has.
    pub columns: Vec<(Bound, DataType)>,
    pub key: Vec<usize>,
}

pub struct Survey {
    name: TableName,
    /// This is `None` if there is no such table yet.
    pub table: Option<Arc<Loaded>>,
    mappings: Mappings,
    /// Most shards are alike, so they share one of these.
    shapes: Vec<(Option<Mapping>, Arc<Shape>)>,
}

impl Survey {
    pub async fn of(lake: &Lake, name: &TableName) -> Result<Self> {
        let table = lake.catalog.load(name).await?;
        let mappings = table.as_ref().map(Mappings::of).transpose()?.unwrap_or_default();
        Ok(Self { name: name.clone(), table: table.map(Arc::new), mappings, shapes: Vec::new() })
    }

    pub fn shape(&mut self, lake: &Lake, ShardTable { shard, table: source }: &ShardTable) -> Result<Arc<Shape>> {
        let previous = self.mappings.get(shard, &source.name.to_string());
        let is_alike = |(mapping, shape): &&(Option<Mapping>, Arc<Shape>)| {
            mapping.as_ref() == previous && shape.source.columns == source.columns && shape.source.key == source.key
        };
        if let Some((_, shape)) = self.shapes.iter().find(is_alike) {
            return Ok(shape.clone());
        }
        let target = &self.name;
let lineage = &Lineage::default();
        let binding = Binding { lake, target, source, lineage, previous, is_alone: false, keeps_required: false };
        let evolution =
            self.table.as_ref().map_or_else(|| Evolution::of(&binding, None), |table| binding.evolve(table));
        let Evolution { bound, key, .. } = evolution.map_err(Refusal::into_error)?;
        let typed =
            |bound: Bound| iceberg::arrow::type_to_arrow_type(&bound.field.field_type).map(|kind| (bound, kind));
        let columns = bound.into_iter().take(source.columns.len()).map(typed).collect::<Result<_, _>>();
        let shape =
            Arc::new(Shape { source: source.clone(), columns: columns.map_err(cannot("compare values"))?, key });
        self.shapes.push((previous.cloned(), shape.clone()));
        Ok(shape)
    }
}
