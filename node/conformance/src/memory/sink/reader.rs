//! This module puts the source's rows and the store's rows in the same terms, so that repair and `verify` can compare
//! them.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Map, Value};
use tailrace_change::{Batch, Change, Result, TableName, TableSchema};
use tailrace_connector::{
    DuplicateRule, Effect, Image, Locator, NULL_HASH, Owner, Projection, ShardTable, SinkReader, SinkView, StoredRow,
};

use super::store::Store;
use super::{MemorySinkConfig, values};

pub struct MemoryReader {
    pub config: MemorySinkConfig,
}

#[async_trait]
impl SinkReader for MemoryReader {
    async fn checkpoints(&self, shards: Vec<String>) -> Result<HashMap<String, String>> {
        let store = self.config.connect()?;
        let stored = |shard: String| store.checkpoint(&shard).map(|checkpoint| (shard, checkpoint));
        Ok(shards.into_iter().filter_map(stored).collect())
    }

    fn place(&self, table: &TableName) -> String {
        table.to_string()
    }

    fn deletes_by_source_key(&self, _: &TableSchema) -> bool {
        true
    }

    async fn view(&self, parts: Vec<ShardTable>) -> Result<Arc<dyn SinkView>> {
        let projections = parts.iter().map(|part| projection(&part.table)).collect();
        Ok(Arc::new(MemoryView {
            store: self.config.connect()?,
            parts,
            projections,
        }))
    }
}

fn projection(table: &TableSchema) -> Projection {
    let fields: Vec<String> = table.columns.iter().map(|column| column.name.clone()).collect();
    let key = table.key.iter().map(|index| fields[*index].clone()).collect();
    Projection {
        fields,
        key,
        gap: None,
        caveat: None,
    }
}

/// The store keeps each shard's table apart, so each part is a place of its own.
struct MemoryView {
    store: Arc<Store>,
    parts: Vec<ShardTable>,
    projections: Vec<Projection>,
}

impl MemoryView {
    fn hashes(&self, part: usize, cells: &Map<String, Value>) -> Vec<u64> {
        self.projections[part]
            .fields
            .iter()
            .map(|field| hash(cells.get(field)))
            .collect()
    }
}

fn hash(value: Option<&Value>) -> u64 {
    let Some(value) = value.filter(|value| !value.is_null()) else {
        return NULL_HASH;
    };
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[async_trait]
impl SinkView for MemoryView {
    fn keeps(&self) -> DuplicateRule {
        DuplicateRule::Every
    }

    fn projection(&self, part: usize) -> Result<&Projection> {
        Ok(&self.projections[part])
    }

    async fn project(
        &self,
        part: usize,
        batch: &Batch,
        changes: &[Change],
        visit: &mut (dyn for<'a> FnMut(usize, Image<'a>) + Send),
    ) -> Result<()> {
        let table = &self.parts[part].table;
        for (index, change) in changes.iter().enumerate() {
            for row in [batch.before(change), batch.after(change)].into_iter().flatten() {
                let key = values::key(table, row);
                let hashes = self.hashes(part, &values::cells(table, row));
                visit(
                    index,
                    Image {
                        place: part as u32,
                        key: key.as_bytes(),
                        values: &hashes,
                    },
                );
            }
        }
        Ok(())
    }

    async fn read(&self, visit: &mut (dyn for<'a> FnMut(StoredRow<'a>) -> Result<()> + Send)) -> Result<()> {
        for (part, ShardTable { shard, table, .. }) in self.parts.iter().enumerate() {
            for (key, row) in self.store.rows(shard, &table.name) {
                let hashes = self.hashes(part, &row.cells);
                visit(StoredRow {
                    owner: Owner::Part(part),
                    effect: Effect::Put,
                    image: Image {
                        place: part as u32,
                        key: key.as_bytes(),
                        values: &hashes,
                    },
                    locator: Locator {
                        segment: part as u32,
                        offset: row.serial,
                        version: row.serial as i64,
                    },
                    bytes: key.len() as u32,
                })?;
            }
        }
        Ok(())
    }

    async fn deletions(&self, part: usize, rows: &[Locator]) -> Result<Vec<Option<Vec<u8>>>> {
        let ShardTable { shard, table, .. } = &self.parts[part];
        let stored = self.store.rows(shard, &table.name);
        let mut keys: HashMap<u64, String> = stored.into_iter().map(|(key, row)| (row.serial, key)).collect();
        Ok(rows
            .iter()
            .map(|locator| keys.remove(&locator.offset).map(String::into_bytes))
            .collect())
    }
}
