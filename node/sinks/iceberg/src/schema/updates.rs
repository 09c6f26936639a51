//! This module turns a table's next schema into updates for its catalog.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use iceberg::spec::{MappedField, NameMapping, NestedFieldRef, Schema, Type};
use iceberg::{TableRequirement, TableUpdate};
use tailrace_change::Error;

use crate::catalog::LoadedTable;
use crate::error::cannot;

const NAME_MAPPING: &str = "schema.name-mapping.default";

pub fn is_schema_unchanged(table: &LoadedTable) -> Vec<TableRequirement> {
    vec![
        table.is_same_table(),
        TableRequirement::CurrentSchemaIdMatch {
            current_schema_id: table.metadata.current_schema_id(),
        },
        TableRequirement::LastAssignedFieldIdMatch {
            last_assigned_field_id: table.metadata.last_column_id(),
        },
    ]
}

/// This function returns the updates that give the table this schema and these properties.
pub fn updates(
    table: &LoadedTable,
    after: &Schema,
    mut properties: HashMap<String, String>,
) -> Result<Vec<TableUpdate>, Error> {
    let before = table.metadata.current_schema();
    let identifiers = |schema: &Schema| schema.identifier_field_ids().collect::<BTreeSet<_>>();
    let is_changed = before.as_struct() != after.as_struct() || identifiers(before) != identifiers(after);
    if is_changed || table.property(NAME_MAPPING).is_none() {
        let former: Option<NameMapping> = table
            .property(NAME_MAPPING)
            .and_then(|it| serde_json::from_str(it).ok());
        let former: Vec<_> = former.iter().flat_map(NameMapping::fields).collect();
        let mapping = NameMapping::new(name_mapping(after.as_struct().fields(), &former));
        properties.insert(
            NAME_MAPPING.into(),
            serde_json::to_string(&mapping).map_err(cannot("map names"))?,
        );
    }
    properties.retain(|key, value| table.property(key) != Some(value));

    let mut updates = Vec::new();
    if is_changed {
        let id = table
            .metadata
            .schemas_iter()
            .map(|schema| schema.schema_id())
            .max()
            .unwrap_or_default()
            + 1;
        let schema = after
            .clone()
            .into_builder()
            .with_schema_id(id)
            .build()
            .map_err(cannot("make a schema"))?;
        updates.extend([
            TableUpdate::AddSchema { schema },
            TableUpdate::SetCurrentSchema { schema_id: -1 },
        ]);
    }
    if !properties.is_empty() {
        updates.push(TableUpdate::SetProperties { updates: properties });
    }
    Ok(updates)
}

/// Each field keeps its former names, unless another has taken them.
fn name_mapping(fields: &[NestedFieldRef], former: &[&MappedField]) -> Vec<MappedField> {
    let mut taken: HashSet<_> = fields.iter().map(|field| field.name.clone()).collect();
    let map = |field: &NestedFieldRef| {
        let known = former.iter().find(|mapped| mapped.field_id() == Some(field.id));
        let mut names = vec![field.name.clone()];
        names.extend(
            known
                .iter()
                .flat_map(|it| it.names())
                .filter(|name| taken.insert(name.to_string()))
                .cloned(),
        );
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
