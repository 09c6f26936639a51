//! This module lists the files of a snapshot. Manifests never change, so what was read of them is kept.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{
    DataContentType, DataFile, DataFileFormat, FormatVersion, Literal, Manifest, ManifestFile, ManifestList,
    PrimitiveLiteral, PrimitiveType, Snapshot, Struct, StructType, Type,
};
use tailrace_change::{Error, ErrorKind, Result};

use crate::catalog::LoadedTable;
use crate::error::cannot;
use crate::files::ParquetFile;
use crate::schema::{SEQUENCE, SHARD};
use crate::store::Store;

/// A partition is named by its spec's id and its values.
pub type PartitionKey = (i32, Struct);

/// A committer keeps this much of a manifest's entry, which holds far more.
pub struct LiveFile {
    pub location: Arc<str>,
    pub content: DataContentType,
    pub part: PartitionKey,
    pub rows: u64,
    pub bytes: u64,
    is_parquet: bool,
    /// The file's statistics show that it has Tailrace's fields, and so field ids.
    pub is_numbered: bool,
    pub lowest_sequence: Option<i64>,
    pub shards: Option<(String, String)>,
}

impl LiveFile {
    pub fn new(table: &LoadedTable, spec: i32, file: &DataFile) -> Result<Arc<Self>> {
        let id = |name| table.metadata.current_schema().field_id_by_name(name).unwrap_or(-1);
        let text = |bound: Option<&iceberg::spec::Datum>| match bound?.literal() {
            PrimitiveLiteral::String(text) => Some(text.clone()),
            _ => None,
        };
        let lowest_sequence = match file.lower_bounds().get(&id(SEQUENCE)).map(|bound| bound.literal()) {
            Some(PrimitiveLiteral::Long(lowest)) => Some(*lowest),
            _ => None,
        };
        Ok(Arc::new(Self {
            location: file.file_path().into(),
            content: file.content_type(),
            part: (spec, widen(file.partition(), &partition_type(table, spec)?)),
            rows: file.record_count(),
            bytes: file.file_size_in_bytes(),
            is_parquet: file.file_format() == DataFileFormat::Parquet,
            is_numbered: file.value_counts().contains_key(&id(SEQUENCE)),
            lowest_sequence,
            shards: text(file.lower_bounds().get(&id(SHARD))).zip(text(file.upper_bounds().get(&id(SHARD)))),
        }))
    }

    pub fn open(&self, store: &Arc<Store>) -> Result<ParquetFile> {
        if !self.is_parquet {
            return Err(Error::new(
                ErrorKind::Blocked,
                format!("{} is no Parquet file", self.location),
                "Rewrite it as one.",
            ));
        }
        Ok(ParquetFile::new(store, &self.location, self.bytes))
    }
}

pub fn partition_type(table: &LoadedTable, spec: i32) -> Result<StructType> {
    let unknown = || {
        Error::new(
            ErrorKind::Blocked,
            format!("the table has no partition spec {spec}"),
            "Restore its metadata.",
        )
    };
    let spec = table.metadata.partition_spec_by_id(spec).ok_or_else(unknown)?;
    spec.partition_type(table.metadata.current_schema())
        .map_err(cannot("read a partition spec"))
}

/// A manifest from before a column was widened holds the narrower type.
pub fn widen(values: &Struct, kinds: &StructType) -> Struct {
    let widened = values
        .iter()
        .zip(kinds.fields())
        .map(|(value, field)| match (value, &*field.field_type) {
            (Some(Literal::Primitive(PrimitiveLiteral::Int(it))), Type::Primitive(PrimitiveType::Long)) => {
                Some(Literal::long(*it))
            }
            (Some(Literal::Primitive(PrimitiveLiteral::Float(it))), Type::Primitive(PrimitiveType::Double)) => {
                Some(Literal::double(it.0))
            }
            _ => value.cloned(),
        });
    widened.collect()
}

#[derive(Default)]
pub struct ManifestCache {
    pub manifests: Vec<(ManifestFile, Arc<[Arc<LiveFile>]>)>,
    schema_id: i32,
}

impl ManifestCache {
    pub async fn update(&mut self, store: &Store, table: &LoadedTable) -> Result<()> {
        let listed = match table.metadata.current_snapshot() {
            Some(snapshot) => manifests_of(store, snapshot).await?,
            None => Vec::new(),
        };
        let mut known = HashMap::new();
        // What is kept of an entry depends on the schema.
        if self.schema_id == table.metadata.current_schema_id() {
            known.extend(
                self.manifests
                    .iter()
                    .map(|(manifest, files)| (&manifest.manifest_path, files)),
            );
        }
        let read = |manifest: ManifestFile| {
            let known = known.get(&manifest.manifest_path).map(|files| Arc::clone(files));
            async move {
                let files = match known {
                    Some(files) => files,
                    None => live_files(store, table, &manifest).await?,
                };
                Ok::<_, Error>((manifest, files))
            }
        };
        let manifests = stream::iter(listed).map(read).buffered(4).boxed().try_collect().await?;
        *self = Self {
            manifests,
            schema_id: table.metadata.current_schema_id(),
        };
        Ok(())
    }

    pub fn files(&self, content: DataContentType) -> impl Iterator<Item = &Arc<LiveFile>> {
        self.manifests
            .iter()
            .flat_map(|(_, files)| files.iter())
            .filter(move |file| file.content == content)
    }
}

async fn live_files(store: &Store, table: &LoadedTable, manifest: &ManifestFile) -> Result<Arc<[Arc<LiveFile>]>> {
    let whole = read_manifest(store, &manifest.manifest_path).await?;
    let live = whole.entries().iter().filter(|entry| entry.is_alive());
    live.map(|entry| LiveFile::new(table, manifest.partition_spec_id, entry.data_file()))
        .collect()
}

pub async fn manifests_of(store: &Store, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
    let version = if snapshot.row_range().is_some() {
        FormatVersion::V3
    } else {
        FormatVersion::V2
    };
    let list = ManifestList::parse_with_version(&store.read(snapshot.manifest_list()).await?, version);
    Ok(list
        .map_err(cannot(&format!("read {}", snapshot.manifest_list())))?
        .consume_entries()
        .into_iter()
        .collect())
}

pub async fn read_manifest(store: &Store, location: &str) -> Result<Manifest> {
    Manifest::parse_avro(&store.read(location).await?).map_err(cannot(&format!("read {location}")))
}
