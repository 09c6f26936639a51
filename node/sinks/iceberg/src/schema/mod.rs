//! How a source table's columns become an Iceberg table's fields, and how that table follows them.
//!
//! Shards pass a migration at different times, and a task that restarts passes it again. So each shard has its own
//! map from columns to fields ([`mappings`]), and one that is behind still writes to the right ones. A task adds, renames
//! and widens fields as it needs them ([`assignment`], [`evolution`]); the committer drops those that no shard uses.

mod assignment;
mod evolution;
mod layout;
mod legacy;
mod lineage;
pub mod mappings;
pub mod names;
mod partitioning;
mod types;
mod wanted;

use std::collections::HashMap;
use std::sync::Arc;

pub use evolution::Evolution;
use iceberg::spec::{MappedField, NameMapping, NestedFieldRef, Schema, Type};
use iceberg::{TableRequirement, TableUpdate};
pub use layout::{Bound, CDC, Columns, Feed, Layout, SEQUENCE, SHARD, SOURCE};
pub use legacy::Legacy;
pub use lineage::Lineage;
pub use mappings::{Group, Mapping, Mappings};
pub use partitioning::PartitionTerm;
use tailrace_change::{Error, ErrorKind, TableName, TableSchema};
pub use types::{may_be_no_date, suggested};

use crate::catalog::{Loaded, NewTable};
use crate::config::Mode;
use crate::error::{Refusal, absent, cannot};
use crate::lake::Lake;

const NAME_MAPPING: &str = "schema.name-mapping.default";
const ATTEMPTS: usize = 20;

/// A source table on its way into one Iceberg table.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub lake: &'a Lake,
    pub target: &'a TableName,
    pub source: &'a TableSchema,
    /// What DDL has done since its last rows.
    pub lineage: &'a Lineage,
    /// How the shard has stored it so far, if that is known.
    pub previous: Option<&'a Mapping>,
    /// No other shard or table feeds the target.
    pub is_alone: bool,
    /// Only keys will be written, so the columns' NULLs say nothing of the table's fields.
    pub keeps_required: bool,
}

impl Binding<'_> {
    /// Creates or changes the table as needed.
    pub async fn establish(&self) -> Result<Layout, Refusal> {
        let catalog = &self.lake.catalog;
        for _ in 0..ATTEMPTS {
            let table = self.load_or_create().await?;
            let evolution = self.evolve(&table)?;
            let updates = updates(&table, &evolution.schema, self.properties())?;
            if updates.is_empty() {
                return Layout::new(&table, evolution);
            }
            catalog.commit(&table, is_schema_unchanged(&table), updates).await?;
        }
        let cause = format!("the schema of table {} did not settle in {ATTEMPTS} attempts", self.target);
        Err(Error::new(ErrorKind::Blocked, cause, "If this lasts, look for another writer that changes it back.")
            .into())
    }

    /// A table that the catalog hides cannot be created either, so this never takes it for one with no history.
    pub async fn load_or_create(&self) -> Result<Loaded, Refusal> {
        let catalog = &self.lake.catalog;
        if let Some(table) = catalog.load(self.target).await? {
            return Ok(table);
        }
        catalog.create(self.target, self.new_table()?).await?;
        Ok(catalog.load(self.target).await?.ok_or_else(|| absent(self.target))?)
    }

    /// Works out how the rows would be written, and changes nothing.
    pub fn evolve(&self, table: &Loaded) -> Result<Evolution, Refusal> {
        table.require_writable(self.lake.config.mode).map_err(Refusal::Unfit)?;
        let (schema, merges) = (table.metadata.current_schema(), self.lake.router.merges());
        let has = |name: &str| schema.field_by_name(name).is_some();
        let is_column = !merges && self.source.column_named(SOURCE).is_some() && !has(&format!("{SOURCE}_"));
        let names_sources = names::source_field(schema).is_some() && !is_column;
        if self.lake.config.mode == Mode::Upsert && has(SHARD) && names_sources != merges {
            let cause = format!(
                "a mirror's key has {SOURCE} only where there are routes, and that has changed for {}",
                self.target
            );
            return Err(Refusal::unfit(cause, "Drop that table, or put the routes back as they were"));
        }
        Evolution::of(self, Some(table))
    }

    fn new_table(&self) -> Result<NewTable, Refusal> {
        let schema = Evolution::of(self, None)?.schema;
        let spec = partitioning::spec(self.lake.config.partition_by(self.target), &schema)?;
        let defaults = [
            ("write.parquet.compression-codec", "zstd"),
            ("write.metadata.delete-after-commit.enabled", "true"),
            ("write.metadata.previous-versions-max", "20"),
        ];
        let mut properties: HashMap<_, _> = defaults.map(|(key, value)| (key.into(), value.into())).into();
        properties.extend(self.properties());
        properties.insert(mappings::PROPERTY.into(), Mappings::default().to_json());
        Ok(NewTable { schema, spec, properties })
    }

    fn properties(&self) -> HashMap<String, String> {
        self.lake.config.properties(self.target).into_iter().filter(|(key, _)| key != "format-version").collect()
    }
}

pub fn is_schema_unchanged(table: &Loaded) -> Vec<TableRequirement> {
    vec![
        table.is_same_table(),
        TableRequirement::CurrentSchemaIdMatch { current_schema_id: table.metadata.current_schema_id() },
        TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: table.metadata.last_column_id() },
    ]
}

/// What it takes to give the table this schema and these properties.
pub fn updates(
    table: &Loaded,
    after: &Schema,
    mut properties: HashMap<String, String>,
) -> Result<Vec<TableUpdate>, Error> {
    let before = table.metadata.current_schema();
    let identifiers = |schema: &Schema| schema.identifier_field_ids().collect::<std::collections::BTreeSet<_>>();
    let is_changed = before.as_struct() != after.as_struct() || identifiers(before) != identifiers(after);
    if is_changed || table.property(NAME_MAPPING).is_none() {
        let former: Option<NameMapping> = table.property(NAME_MAPPING).and_then(|it| serde_json::from_str(it).ok());
        let former: Vec<_> = former.iter().flat_map(NameMapping::fields).collect();
        let mapping = NameMapping::new(name_mapping(after.as_struct().fields(), &former));
        properties.insert(NAME_MAPPING.into(), serde_json::to_string(&mapping).map_err(cannot("map names"))?);
    }
    properties.retain(|key, value| table.property(key) != Some(value));

    let mut updates = Vec::new();
    if is_changed {
        let id = table.metadata.schemas_iter().map(|schema| schema.schema_id()).max().unwrap_or_default() + 1;
        let schema = after.clone().into_builder().with_schema_id(id).build().map_err(cannot("make a schema"))?;
        updates.extend([TableUpdate::AddSchema { schema }, TableUpdate::SetCurrentSchema { schema_id: -1 }]);
    }
    updates.extend((!properties.is_empty()).then_some(TableUpdate::SetProperties { updates: properties }));
    Ok(updates)
}

/// Each field keeps its former names, unless another has taken them.
fn name_mapping(fields: &[NestedFieldRef], former: &[&MappedField]) -> Vec<MappedField> {
    let mut taken: std::collections::HashSet<_> = fields.iter().map(|field| field.name.clone()).collect();
    let map = |field: &NestedFieldRef| {
        let known = former.iter().find(|mapped| mapped.field_id() == Some(field.id));
        let mut names = vec![field.name.clone()];
        names.extend(known.iter().flat_map(|it| it.names()).filter(|name| taken.insert(name.to_string())).cloned());
        let children = match &*field.field_type {
            Type::Struct(inner) => inner.fields().to_vec(),
            Type::List(list) => vec![list.element_field.clone()],
            Type::Map(map) => vec![map.key_field.clone(), map.value_field.clone()],
            _ => Vec::new(),
        };
        let former: Vec<_> = known.iter().flat_map(|it| it.fields()).map(Arc::as_ref).collect();
        MappedField::new(Some(field.id), names, name_mapping(&children, &former))
    };
    fields.iter().map(map).collect()
}
