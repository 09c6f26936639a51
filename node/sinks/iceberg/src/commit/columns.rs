//! This module records the shards' mappings in a table, and drops each field when its last shard has left it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use futures_util::TryStreamExt;
use iceberg::TableUpdate;
use iceberg::spec::{DataContentType, NestedField, Schema};
use tailrace_change::Result;

use super::manifest_cache::ManifestCache;
use crate::catalog::LoadedTable;
use crate::error::cannot;
use crate::files::projection;
use crate::plan::TableWork;
use crate::schema::names::{is_secondary, named, secondary_name, source_holder, source_names};
use crate::schema::{FieldIdHistory, MappingGroup, Mappings, SHARD, mappings, updates};
use crate::warehouse::Warehouse;

/// The pipeline has these shards at present.
#[derive(PartialEq)]
pub struct Shards(BTreeSet<String>);

impl Shards {
    pub fn new(names: &[String]) -> Self {
        Self(names.iter().cloned().collect())
    }

    /// If the cluster has named none, any shard may be there.
    fn has(&self, shard: &str) -> bool {
        self.0.is_empty() || self.0.contains(shard)
    }
}

/// This function returns the table's updates, and whether fields remain that wait for a shard.
pub async fn follow(
    warehouse: &Warehouse,
    table: &LoadedTable,
    manifest_cache: &ManifestCache,
    work: &[&TableWork],
    shards: &Shards,
) -> Result<(Vec<TableUpdate>, bool)> {
    let stored = Mappings::of(table)?;
    let mut mappings = stored.clone();
    let reported = record_reports(&mut mappings, table, work);
    let used = names_in_use(&mappings, shards);
    let current = table.metadata.current_schema();
    let mut fields: Vec<NestedField> = current
        .as_struct()
        .fields()
        .iter()
        .map(|field| (**field).clone())
        .collect();

    // A shard may have taken up a field just as its last other shard left it.
    let missing = reported
        .iter()
        .filter(|id| used.contains_key(id) && current.field_by_id(**id).is_none());
    for field in missing.filter_map(|id| table.last_form_of(*id)) {
        let name = used[&field.id].first().unwrap_or(&field.name);
        fields.push(NestedField {
            name: secondary_name(name, field.id),
            required: false,
            ..(**field).clone()
        });
    }

    let pinned: BTreeSet<_> = table.pinned_fields().collect();
    mappings
        .released
        .retain(|id| !pinned.contains(id) && fields.iter().any(|field| field.id == *id));
    let unused: BTreeSet<_> = mappings
        .released
        .iter()
        .copied()
        .filter(|id| !used.contains_key(id))
        .collect();
    if !unused.is_empty() && !has_unmapped_rows(warehouse, table, manifest_cache, &mappings, shards).await? {
        fields.retain(|field| !unused.contains(&field.id));
        mappings.released.retain(|id| !unused.contains(id));
    }
    restore_names(&mut fields, &used, &mappings.released);

    let mut identifiers: Vec<_> = current.identifier_field_ids().collect();
    if identifiers.iter().any(|id| unused.contains(id)) {
        identifiers.clear();
    }
    let schema = Schema::builder()
        .with_fields(fields.into_iter().map(Arc::new))
        .with_identifier_field_ids(identifiers);
    let schema = schema.build().map_err(cannot("make a schema"))?;
    let mut properties = HashMap::new();
    if mappings.groups != stored.groups || mappings.released != stored.released {
        properties.insert(mappings::PROPERTY.to_owned(), mappings.to_json());
    }
    Ok((updates(table, &schema, properties)?, !mappings.released.is_empty()))
}

/// This function records the reports that the table does not have yet, and returns the fields that they name.
fn record_reports(mappings: &mut Mappings, table: &LoadedTable, work: &[&TableWork]) -> BTreeSet<i32> {
    let last_recorded = mappings.plan.clone();
    let is_new = |work: &TableWork| {
        last_recorded
            .as_ref()
            .is_none_or(|(series, last)| *series != work.series || work.number > *last)
    };
    let mut reported = BTreeSet::new();
    for work in work
        .iter()
        .filter(|work| work.table.uuid == table.metadata.uuid() && is_new(work))
    {
        for report in &work.table.mappings {
            mappings.record(report);
            mappings.plan = Some((work.series.clone(), work.number));
            reported.extend(report.mapping.columns.iter().map(|column| column.field));
        }
    }
    reported
}

/// This function returns what the pipeline's shards call each field that they use.
fn names_in_use(mappings: &Mappings, shards: &Shards) -> BTreeMap<i32, BTreeSet<String>> {
    let is_present = |group: &&MappingGroup| group.shards.values().flatten().any(|shard| shards.has(shard));
    let mut used = BTreeMap::<_, BTreeSet<_>>::new();
    for column in mappings
        .groups
        .iter()
        .filter(is_present)
        .flat_map(|group| &group.mapping.columns)
    {
        used.entry(column.field).or_default().insert(column.name.clone());
    }
    used
}

/// A field that was given another name for a shard that has since left it gets back the name that its shards agree on.
fn restore_names(fields: &mut [NestedField], used: &BTreeMap<i32, BTreeSet<String>>, released: &BTreeSet<i32>) {
    for index in 0..fields.len() {
        let field = &fields[index];
        let agreed = used
            .get(&field.id)
            .filter(|names| names.len() == 1)
            .and_then(BTreeSet::first);
        let due = agreed.filter(|name| is_secondary(field, name) || released.contains(&field.id));
        if let Some(name) = due.filter(|name| named(fields, name).is_none()) {
            fields[index].name = name.clone();
        }
    }
}

/// A shard that has been quiet since release 0.2.0 has reported no mapping, and may use any field.
async fn has_unmapped_rows(
    warehouse: &Warehouse,
    table: &LoadedTable,
    manifest_cache: &ManifestCache,
    mappings: &Mappings,
    shards: &Shards,
) -> Result<bool> {
    let schema = table.metadata.current_schema();
    let (Some(_), Some(shard_field)) = (FieldIdHistory::of(table)?, schema.field_id_by_name(SHARD)) else {
        return Ok(false);
    };
    let own_name = table.name.to_string();
    let is_unmapped = |shard: &str, source: &str| shards.has(shard) && mappings.get(shard, source).is_none();
    if !warehouse.router.merges() && !shards.0.is_empty() && !shards.0.iter().any(|shard| is_unmapped(shard, &own_name))
    {
        return Ok(false);
    }
    let ids: Vec<_> = [shard_field]
        .into_iter()
        .chain(source_holder(warehouse, schema))
        .collect();
    let wanted = projection(table, &ids)?;
    for file in manifest_cache.files(DataContentType::Data) {
        let mut batches = file.open(&warehouse.store)?.read(wanted.clone()).await?;
        while let Some(batch) = batches.try_next().await? {
            let Some(names) = batch.column(0).as_string_opt::<i32>() else {
                continue;
            };
            let sources = batch.columns().get(1).and_then(source_names);
            let source_of = |row: usize| sources.map_or(&*own_name, |sources| sources.value(row));
            for (row, shard) in names.iter().enumerate() {
                if shard.is_some_and(|shard| is_unmapped(shard, source_of(row))) {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}
