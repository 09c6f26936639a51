//! This module reads one table's live rows, and says whose each is.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, RecordBatch};
use arrow_schema::SchemaRef;
use roaring::RoaringBitmap;
use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_connector::{Effect, Image, Locator, OwnedRows, Owner, ShardTable, StoredRow};

use super::row_hasher::RowHasher;
use super::target::StoredSchema;
use crate::catalog::LoadedTable;
use crate::config::Mode;
use crate::files::projection;
use crate::schema::names::{source_holder, source_names};
use crate::schema::{SEQUENCE, SHARD};
use crate::warehouse::Warehouse;

pub type Visit<'v> = dyn for<'a> FnMut(StoredRow<'a>) -> Result<()> + Send + 'v;

/// A deletion has about this size without its row.
const DELETION_BYTES: usize = 96;

struct Member {
    part: usize,
    stored_schema: Arc<StoredSchema>,
    /// Each of the part's columns has this position among those that are read.
    positions: Vec<Option<usize>>,
    owned: Option<Arc<OwnedRows>>,
}

pub struct Scan {
    place: u32,
    mode: Mode,
    merges: bool,
    own_name: String,
    /// The scan reads the parts' fields, and then the shard, the sequence and what names the source.
    pub wanted: SchemaRef,
    fields: usize,
    members: Vec<Member>,
    /// This map finds each member's index by source table and shard.
    owners: HashMap<String, HashMap<String, usize>>,
}

impl Scan {
    /// This function returns `None` if Tailrace has written nothing to the table.
    pub fn new(
        warehouse: &Warehouse,
        table: &LoadedTable,
        place: u32,
        parts: Vec<(usize, &ShardTable, Arc<StoredSchema>)>,
    ) -> Result<Option<Self>> {
        let schema = table.metadata.current_schema();
        let Some((shard, sequence)) = schema.field_id_by_name(SHARD).zip(schema.field_id_by_name(SEQUENCE)) else {
            return Ok(None);
        };
        let mut ids = Vec::new();
        let mut members = Vec::new();
        let mut owners = HashMap::<_, HashMap<_, _>>::new();
        for (index, part, stored_schema) in parts {
            let mut position = |id: i32| {
                ids.iter().position(|known| *known == id).unwrap_or_else(|| {
                    ids.push(id);
                    ids.len() - 1
                })
            };
            let fields = stored_schema
                .columns
                .iter()
                .map(|(bound, _)| schema.field_by_id(bound.field.id));
            let positions = fields.map(|field| field.map(|field| position(field.id))).collect();
            owners
                .entry(part.table.name.to_string())
                .or_default()
                .insert(part.key_space.clone(), members.len());
            members.push(Member {
                part: index,
                stored_schema,
                positions,
                owned: part.owned.clone(),
            });
        }
        let fields = ids.len();
        ids.extend([shard, sequence].into_iter().chain(source_holder(warehouse, schema)));
        let mode = warehouse.config.mode;
        let merges = warehouse.router.merges();
        let own_name = table.name.to_string();
        Ok(Some(Self {
            place,
            mode,
            merges,
            own_name,
            wanted: projection(table, &ids)?,
            fields,
            members,
            owners,
        }))
    }

    /// `first` is where the batch begins. Rows without a shard are another writer's, and are passed over.
    pub fn visit(&self, batch: &RecordBatch, first: Locator, dead: &RoaringBitmap, visit: &mut Visit) -> Result<()> {
        let (fields, own) = batch.columns().split_at(self.fields);
        let altered = || {
            Error::new(
                ErrorKind::Corrupt,
                format!("its column {SHARD} or {SEQUENCE} was changed"),
                "Change it back.",
            )
        };
        let shards = own[0].as_string_opt::<i32>().ok_or_else(altered)?;
        let sequences = own[1].as_primitive_opt::<Int64Type>().ok_or_else(altered)?;
        let sources = own.get(2).and_then(source_names);
        let ops = own
            .get(2)
            .and_then(|cdc| cdc.as_struct_opt()?.column_by_name("op")?.as_string_opt::<i32>());
        let row_bytes = if self.mode == Mode::Append {
            batch.get_array_memory_size() / batch.num_rows().max(1)
        } else {
            0
        };
        let bytes = u32::try_from(DELETION_BYTES + row_bytes).unwrap_or(u32::MAX);

        let mut images = RowHasher::of(fields)?;
        let mut others = HashMap::new();
        let mut last = None;
        for row in (0..batch.num_rows()).filter(|row| shards.is_valid(*row)) {
            let locator = Locator {
                offset: first.offset + row as u64,
                version: sequences.value(row),
                ..first
            };
            if u32::try_from(locator.offset).is_ok_and(|offset| dead.contains(offset)) {
                continue;
            }
            let shard = shards.value(row);
            let source = sources.map_or(&*self.own_name, |it| it.value(row));
            let (member, like) = match last {
                Some((of, found)) if of == (shard, source) => found,
                _ => last.insert(((shard, source), self.find(shard, source))).1,
            };
            let Some(like) = like else { continue };
            let is_keyless = images.load(
                row,
                &like.stored_schema,
                &like.positions,
                shard,
                self.merges.then_some(source),
            );
            // A rebuilt key is NULL in every old row, and those are not one row.
            if is_keyless && self.mode == Mode::Upsert {
                let _ = write!(images.key, ", {SEQUENCE}={}", locator.version);
            }
            let mut owner = match member {
                Some(member) => Owner::Part(member.part),
                None => Owner::Other {
                    shard,
                    table: others.entry(source).or_insert_with(|| table_name(source)),
                },
            };
            let effect = match ops.map(|ops| ops.value(row)) {
                Some("D") => Effect::Remove,
                Some("T") => Effect::Clear,
                _ => Effect::Put,
            };
            // A marker has no values, and a delete by key need have no others.
            let shows_row = effect == Effect::Put || effect == Effect::Remove && images.key.is_empty();
            let text_of = |column: usize, _: &str| images.text(row, (*like.positions.get(column)?)?);
            let owned = member.and_then(|member| member.owned.as_ref());
            if shows_row && owned.is_some_and(|owned| !owned.owns_stored(text_of)) {
                if self.mode == Mode::Upsert || images.key.is_empty() {
                    continue;
                }
                // In a log, another shard's record supersedes the older ones of its key, which may be this shard's.
                owner = Owner::Unknown;
            }
            let image = Image {
                place: self.place,
                key: images.key.as_bytes(),
                values: &images.values,
            };
            visit(StoredRow {
                owner,
                effect,
                image,
                locator,
                bytes,
            })?;
        }
        Ok(())
    }

    /// This method returns the row's member if it has one, and the member by whose columns it is read.
    fn find(&self, shard: &str, source: &str) -> (Option<&Member>, Option<&Member>) {
        let of_source = self.owners.get(source);
        let member = of_source.and_then(|shards| shards.get(shard));
        let like = member.or_else(|| of_source?.values().min()).unwrap_or(&0);
        (member.map(|index| &self.members[*index]), self.members.get(*like))
    }
}

fn table_name(source: &str) -> TableName {
    let (database, table) = source.split_once('.').unwrap_or(("", source));
    TableName::new(database, table)
}
