//! `binlog URL FILE` reads the events from that file on and does nothing with them. `parquet FILE...` writes the files'
//! rows again. Each prints a count, and `parquet` also the seconds that the writing took.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use mysql_async::{BinlogStreamRequest, Conn, Opts, OptsBuilder, SslOpts};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["binlog", url, file] => read_binlog(url, file).await,
        ["parquet", files @ ..] => write_parquet(files),
        _ => bail!("give `binlog URL FILE` or `parquet FILE...`"),
    }
}

async fn read_binlog(url: &str, file: &str) -> Result<()> {
    // The reader uses TLS, as Tailrace does by default.
    let tls = SslOpts::default()
        .with_danger_accept_invalid_certs(true)
        .with_danger_skip_domain_validation(true);
    let connection = Conn::new(
        OptsBuilder::from_opts(Opts::from_url(url)?)
            .prefer_socket(false)
            .ssl_opts(tls),
    )
    .await?;
    let request = BinlogStreamRequest::new(1 << 29)
        .with_filename(file.as_bytes())
        .with_non_blocking();
    let events = connection.get_binlog_stream(request).await?;
    println!("{}", events.try_fold(0u64, async |count, _| Ok(count + 1)).await?);
    Ok(())
}

fn write_parquet(files: &[&str]) -> Result<()> {
    let (mut rows, mut spent) = (0, Duration::ZERO);
    for file in files {
        let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(file)?)?;
        let schema = reader.schema().clone();
        let batches = reader.build()?.collect::<Result<Vec<_>, _>>()?;
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(Default::default()))
            .set_dictionary_page_size_limit(128 << 10);
        let start = Instant::now();
        let mut writer = ArrowWriter::try_new(tempfile::tempfile()?, schema, Some(properties.build()))?;
        batches.iter().try_for_each(|batch| writer.write(batch))?;
        rows += writer.close()?.file_metadata().num_rows();
        spent += start.elapsed();
    }
    println!("{rows} {}", spent.as_secs_f64());
    Ok(())
}
