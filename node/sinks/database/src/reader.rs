//! This module puts the source's rows and the target's in the same terms, for repair and `verify`.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tailrace_change::{Batch, Change, Error, ErrorKind, Result, TableDefinition, TableName, TableSchema};
use tailrace_connector::{
    DuplicateRule, Effect, Image, Locator, NULL_HASH, OwnedRows, Owner, PipelineInfo, Projection, ShardTable,
    SinkContext, SinkReader, SinkView, StoredRow,
};
use tailrace_spill::disk_failed;

use crate::bookkeeping::{Ledger, to_json};
use crate::config::{Settings, ShardColumn};
use crate::layout::{Field, Layout, Place, SHARD_COLUMN};
use crate::server::{Server, Target};
use crate::text::canonical;

/// No text of a value is this, so a value that the target cannot hold differs from all that it does hold.
const MISFIT: &str = "\0misfit";

pub struct DatabaseReader {
    settings: Arc<Settings>,
    pipeline: PipelineInfo,
    spill_dir: PathBuf,
}

impl DatabaseReader {
    pub fn new(settings: Arc<Settings>, context: &SinkContext) -> Self {
        Self {
            settings,
            pipeline: context.pipeline.clone(),
            spill_dir: context.spill_dir.clone(),
        }
    }

    /// This method groups things by their shard's target.
    fn by_target<T>(
        &self,
        things: impl IntoIterator<Item = T>,
        shard_of: impl Fn(&T) -> &str,
    ) -> Result<Vec<(Target, Vec<T>)>> {
        let mut groups = BTreeMap::<&[String], Vec<T>>::new();
        for thing in things {
            groups
                .entry(self.settings.hosts_of(shard_of(&thing))?)
                .or_default()
                .push(thing);
        }
        Ok(groups
            .into_iter()
            .map(|(hosts, things)| (Target::new(&self.settings, hosts), things))
            .collect())
    }
}

#[async_trait]
impl SinkReader for DatabaseReader {
    async fn checkpoints(&self, shards: Vec<String>) -> Result<HashMap<String, String>> {
        let mut checkpoints = HashMap::new();
        for (target, shards) in self.by_target(shards, |shard| shard)? {
            let server = target.primary().await?;
            for shard in shards {
                let stored = Ledger::new(server.dialect, &self.pipeline.name, &shard)
                    .read_checkpoint(&server)
                    .await?;
                checkpoints.extend(stored.map(|(checkpoint, _)| (shard, checkpoint)));
            }
        }
        Ok(checkpoints)
    }

    fn place(&self, table: &TableName) -> String {
        self.settings.target_name(table).to_string()
    }

    fn deletes_by_source_key(&self, table: &TableSchema) -> bool {
        !table.key.is_empty()
    }

    async fn view(&self, parts: Vec<ShardTable>) -> Result<Arc<dyn SinkView>> {
        let mut owned = HashMap::new();
        let (mut layouts, mut reads) = (BTreeMap::new(), Vec::new());
        for (target, parts) in self.by_target(parts.into_iter().enumerate(), |(_, part)| &part.shard)? {
            let server = target.primary().await?;
            let mut tables = BTreeMap::<TableName, TableRead>::new();
            for (number, part) in parts {
                let (shard, schema) = (part.shard, part.table);
                owned.extend(part.owned.map(|it| (number, it)));
                let table = self.settings.target_name(&schema.name);
                if !tables.contains_key(&table) {
                    let present = server.describe(&table).await?;
                    tables.insert(
                        table.clone(),
                        TableRead {
                            table: table.clone(),
                            present,
                            parts: Vec::new(),
                        },
                    );
                }
                let Some(read) = tables.get_mut(&table) else { continue };
                let has_shards = server.dialect.column(&read.present, SHARD_COLUMN).is_some();
                let shard_column = if has_shards {
                    self.settings.shard_column(&self.pipeline, &shard)
                } else {
                    ShardColumn::None
                };
                layouts.insert(
                    number,
                    Layout::new(
                        server.dialect,
                        &schema,
                        Place {
                            table,
                            shard: part.key_space,
                        },
                        shard_column,
                        &read.present,
                    ),
                );
                read.parts.push(number);
            }
            reads.push((target, Vec::from_iter(tables.into_values())));
        }
        std::fs::create_dir_all(&self.spill_dir).map_err(disk_failed)?;
        let layouts = Vec::from_iter(layouts.into_values());
        Ok(Arc::new(DatabaseView {
            projections: layouts.iter().map(projection).collect(),
            layouts,
            owned,
            reads,
            identities: Mutex::new((
                BufWriter::new(tempfile::tempfile_in(&self.spill_dir).map_err(disk_failed)?),
                0,
            )),
        }))
    }

    async fn prepare_switch(&self, shard: &str, tables: &[(TableName, TableDefinition)]) -> Result<String> {
        let server = Target::new(&self.settings, self.settings.hosts_of(shard)?)
            .primary()
            .await?;
        crate::switch::prepare(&server, tables).await
    }
}

fn projection(layout: &Layout) -> Projection {
    let fields = Vec::from_iter(layout.schema.columns.iter().map(|column| column.name.clone()));
    Projection {
        key: layout.key().iter().map(|index| fields[*index].clone()).collect(),
        fields,
        gap: None,
        caveat: None,
    }
}

/// One query reads these parts of a table.
struct TableRead {
    table: TableName,
    present: TableDefinition,
    parts: Vec<usize>,
}

/// Each part is a place of its own, since shards may have equal keys.
struct DatabaseView {
    layouts: Vec<Layout>,
    /// These parts have only some of their key space's rows.
    owned: HashMap<usize, Arc<OwnedRows>>,
    projections: Vec<Projection>,
    reads: Vec<(Target, Vec<TableRead>)>,
    /// The file has what finds each row that was read, after its length. A locator is a place in it.
    identities: Mutex<(BufWriter<File>, u64)>,
}

fn hash(field: &Field, text: Option<&str>) -> u64 {
    text.map_or(NULL_HASH, |text| {
        xxhash_rust::xxh3::xxh3_64(canonical(text, field.class).as_bytes())
    })
}

impl DatabaseView {
    /// This method stores what finds the row again: its key if that is unique in the target, and else all of it.
    fn locate(&self, layout: &Layout, texts: &[Option<&str>]) -> Result<(u64, u32)> {
        let is_part = |index: &usize| {
            layout.fields[*index].is_present && (!layout.has_unique_key || layout.key().contains(index))
        };
        let named = (0..texts.len())
            .filter(is_part)
            .map(|index| (&layout.fields[index].name, texts[index]));
        let identity = to_json(&BTreeMap::from_iter(named));
        let (file, end) = &mut *self.identities.lock();
        let (offset, length) = (*end, identity.len() as u32);
        file.write_all(&length.to_le_bytes())
            .and_then(|()| file.write_all(identity.as_bytes()))
            .map_err(disk_failed)?;
        *end += 4 + u64::from(length);
        Ok((offset, length))
    }

    async fn read_table(
        &self,
        server: &Server,
        read: &TableRead,
        visit: &mut (dyn for<'a> FnMut(StoredRow<'a>) -> Result<()> + Send),
    ) -> Result<()> {
        let mut selected = vec!["''".to_owned()];
        let mut parts = HashMap::<&str, Vec<(usize, Vec<Option<usize>>)>>::new();
        let mut shards = Vec::new();
        for number in read.parts.iter().copied() {
            let layout = &self.layouts[number];
            let mut select = |field: &Field| {
                let expression = field.selected();
                selected
                    .iter()
                    .position(|known| *known == expression)
                    .unwrap_or_else(|| {
                        selected.push(expression);
                        selected.len() - 1
                    })
            };
            let fields = &layout.fields[..layout.schema.columns.len()];
            let columns = fields
                .iter()
                .map(|field| field.is_present.then(|| select(field)))
                .collect();
            shards.extend(layout.shard.as_deref());
            let shard = if layout.shard.is_some() {
                layout.place.shard.as_str()
            } else {
                ""
            };
            parts.entry(shard).or_default().push((number, columns));
        }
        let mut filter = String::new();
        if !shards.is_empty() {
            selected[0] = SHARD_COLUMN.into();
            filter = format!(" WHERE {SHARD_COLUMN} IN ({})", shards.join(","));
        }
        let query = format!(
            "SELECT {} FROM {}{filter}",
            selected.join(", "),
            server.dialect.table(&read.table)
        );
        let mut visit_row = |row: &[Option<&str>]| {
            for (number, columns) in parts.get(row[0].unwrap_or_default()).into_iter().flatten() {
                let layout = &self.layouts[*number];
                let texts = Vec::from_iter(columns.iter().map(|column| row[(*column)?]));
                let text_of = |column: usize, _: &str| texts.get(column)?.map(Into::into);
                if self.owned.get(number).is_some_and(|owned| !owned.owns_stored(text_of)) {
                    continue;
                }
                let values = Vec::from_iter(layout.fields.iter().zip(&texts).map(|(field, text)| hash(field, *text)));
                let key = layout.show_key(layout.key().iter().map(|index| texts[*index]));
                let (offset, bytes) = self.locate(layout, &texts)?;
                visit(StoredRow {
                    owner: Owner::Part(*number),
                    effect: Effect::Put,
                    image: Image {
                        place: *number as u32,
                        key: key.as_bytes(),
                        values: &values,
                    },
                    locator: Locator {
                        segment: *number as u32,
                        offset,
                        version: offset as i64,
                    },
                    bytes,
                })?;
            }
            Ok(())
        };
        Ok(server.read(&query, &mut visit_row).await?)
    }
}

#[async_trait]
impl SinkView for DatabaseView {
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
        let layout = &self.layouts[part];
        let fields = &layout.fields[..layout.schema.columns.len()];
        let mut buffers = vec![String::new(); fields.len()];
        for (index, change) in changes.iter().enumerate() {
            for row in [batch.before(change), batch.after(change)].into_iter().flatten() {
                let written = fields.iter().zip(&mut buffers).enumerate();
                let texts = Vec::from_iter(
                    written.map(|(at, (field, buffer))| field.text(row.get(at), buffer).unwrap_or(Some(MISFIT))),
                );
                let values = Vec::from_iter(fields.iter().zip(&texts).map(|(field, text)| hash(field, *text)));
                let key = layout.show_key(layout.key().iter().map(|index| texts[*index]));
                visit(
                    index,
                    Image {
                        place: part as u32,
                        key: key.as_bytes(),
                        values: &values,
                    },
                );
            }
        }
        Ok(())
    }

    async fn read(&self, visit: &mut (dyn for<'a> FnMut(StoredRow<'a>) -> Result<()> + Send)) -> Result<()> {
        let types = |table: &TableDefinition| {
            Vec::from_iter(table.columns.iter().map(|it| (it.name.clone(), it.base_type.clone())))
        };
        for (target, reads) in &self.reads {
            let server = target.primary().await?;
            for read in reads {
                if types(&server.describe(&read.table).await?) != types(&read.present) {
                    let cause = format!("table {} was altered in the target during the comparison", read.table);
                    return Err(Error::new(ErrorKind::Interrupted, cause, "Try again."));
                }
                if read.present.exists() {
                    self.read_table(&server, read, visit).await?;
                }
            }
        }
        Ok(())
    }

    async fn deletions(&self, _: usize, rows: &[Locator]) -> Result<Vec<Option<Vec<u8>>>> {
        let (file, _) = &mut *self.identities.lock();
        file.flush().map_err(disk_failed)?;
        let identity = |locator: &Locator| {
            let mut length = [0; 4];
            file.get_ref().read_exact_at(&mut length, locator.offset)?;
            let mut identity = vec![0; u32::from_le_bytes(length) as usize];
            file.get_ref()
                .read_exact_at(&mut identity, locator.offset + 4)
                .map(|()| Some(identity))
        };
        rows.iter().map(identity).collect::<Result<_, _>>().map_err(disk_failed)
    }
}
