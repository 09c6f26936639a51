use std::fs::File;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use tailrace_change::Result;

use crate::catalog::LoadedTable;
use crate::error::cannot;
use crate::schema::SEQUENCE;
use crate::warehouse::Warehouse;

const DOING: &str = "write a Parquet file in the data folder";
/// A writer holds a row group in memory, and a reader a whole column of one.
const ROW_GROUP_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub struct Encoding {
    compression: Compression,
    /// Readers choose delete files by the bounds of their paths, which must then be whole.
    pub has_whole_bounds: bool,
}

impl Encoding {
    pub fn of(table: &LoadedTable) -> Self {
        let compression = match table
            .property("write.parquet.compression-codec")
            .map(str::to_lowercase)
            .as_deref()
        {
            Some("snappy") => Compression::SNAPPY,
            Some("gzip") => Compression::GZIP(Default::default()),
            Some("uncompressed") => Compression::UNCOMPRESSED,
            _ => Compression::ZSTD(Default::default()),
        };
        Self {
            compression,
            has_whole_bounds: false,
        }
    }
}

/// A Parquet file is written to a nameless local file first, and then uploaded.
pub struct DataFileWriter(ArrowWriter<File>);

pub struct Stored {
    pub bytes: u64,
    pub footer: ParquetMetaData,
}

impl DataFileWriter {
    pub fn new(warehouse: &Warehouse, schema: SchemaRef, encoding: Encoding) -> Result<Self> {
        let properties = WriterProperties::builder()
            .set_compression(encoding.compression)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_statistics_truncate_length((!encoding.has_whole_bounds).then_some(64))
            // A column with more distinct values than this gains little, and hashing them is not free.
            .set_dictionary_page_size_limit(128 << 10)
            .set_column_dictionary_enabled(SEQUENCE.into(), false);
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(true);
        let file = tempfile::tempfile_in(&warehouse.spill_dir).map_err(cannot(DOING))?;
        ArrowWriter::try_new_with_options(file, schema, options)
            .map(Self)
            .map_err(cannot(DOING))
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.0.write(batch).map_err(cannot(DOING))?;
        if self.0.memory_size() > ROW_GROUP_BYTES {
            self.end_row_group()
        } else {
            Ok(())
        }
    }

    pub fn end_row_group(&mut self) -> Result<()> {
        self.0.flush().map_err(cannot(DOING))
    }

    pub fn bytes(&self) -> u64 {
        self.0.bytes_written() as u64
    }

    pub async fn store(mut self, warehouse: &Warehouse, location: &str) -> Result<Stored> {
        let stored = self.finish()?;
        self.upload(warehouse, location).await?;
        Ok(stored)
    }

    /// A log's file goes to the holding folder if its own refuses it. Returns where it lies.
    pub async fn store_or_hold(mut self, warehouse: &Warehouse, location: String) -> Result<(String, Stored)> {
        let stored = self.finish()?;
        let Err(refusal) = self.upload(warehouse, &location).await else {
            return Ok((location, stored));
        };
        let (Some(folder), Some((_, name))) = (warehouse.holding_folder(), location.rsplit_once('/')) else {
            return Err(refusal);
        };
        let held = format!("{folder}/{name}");
        self.upload(warehouse, &held).await.map_err(|_| refusal)?;
        Ok((held, stored))
    }

    fn finish(&mut self) -> Result<Stored> {
        // With no row group open, only the footer is left to write.
        let footer = match self.0.in_progress_rows() {
            0 => self.0.finish(),
            _ => tokio::task::block_in_place(|| self.0.finish()),
        };
        let footer = footer.map_err(cannot(DOING))?;
        Ok(Stored {
            bytes: self.0.inner().metadata().map_err(cannot(DOING))?.len(),
            footer,
        })
    }

    async fn upload(&mut self, warehouse: &Warehouse, location: &str) -> Result<()> {
        let file = self.0.inner().try_clone().map_err(cannot(DOING))?;
        warehouse.store.upload(location, file).await
    }
}
