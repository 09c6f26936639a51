//! The store finds files by their Iceberg locations, on local disks or in S3.

mod grants;
mod s3;

use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
pub use grants::{CredentialSource, VendedCredentials};
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use s3::S3;
pub use s3::http_client;
use tailrace_aws::Aws;
use tailrace_change::{Error, ErrorKind, Result, causes};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;

use crate::error::cannot;

const READ_BUFFER: usize = 1 << 20;
const LARGE_UPLOADS_AT_ONCE: usize = 4;

pub struct Store {
    local: Arc<dyn ObjectStore>,
    s3: S3,
    /// Each upload of a file above [`READ_BUFFER`] holds up to 16 MB.
    large_uploads: Semaphore,
}

/// This function returns the bucket, or none for a local file, and the path. Writers spell the same place in several
/// ways.
pub fn split(location: &str) -> (Option<&str>, &str) {
    match ["s3://", "s3a://", "s3n://"]
        .iter()
        .find_map(|scheme| location.strip_prefix(scheme))
    {
        Some(rest) => rest
            .split_once('/')
            .map_or((Some(rest), ""), |(bucket, path)| (Some(bucket), path)),
        None => (
            None,
            location
                .strip_prefix("file:")
                .unwrap_or(location)
                .trim_start_matches('/'),
        ),
    }
}

fn failed<E: std::error::Error>(doing: &str, location: &str) -> impl FnOnce(E) -> Error {
    move |error| {
        let fix = "Check that the store is up and has room, and that this node may read, write, list and delete there.";
        Error::new(
            ErrorKind::Unavailable,
            format!("cannot {doing} {location}: {}", causes(&error)),
            fix,
        )
    }
}

impl Store {
    pub fn new(aws: Arc<Aws>, endpoint: Option<String>) -> Self {
        Self {
            local: Arc::new(LocalFileSystem::new().with_fsync(true)),
            s3: S3::new(aws, endpoint),
            large_uploads: Semaphore::new(LARGE_UPLOADS_AT_ONCE),
        }
    }

    /// These credentials are used for all within the folder, if it is in S3.
    pub fn grant(&self, folder: &str, access: VendedCredentials, renewal: Box<dyn CredentialSource>) {
        if let (Some(bucket), path) = split(folder) {
            self.s3.grants.insert(bucket, path, access, renewal);
        }
    }

    async fn find(&self, location: &str) -> Result<(Arc<dyn ObjectStore>, Path)> {
        let (bucket, path) = split(location);
        if bucket.is_none() && !location.starts_with('/') && !location.starts_with("file:") {
            return Err(Error::new(
                ErrorKind::Config,
                format!("{location} is neither a local file nor in S3"),
                "Keep the table there.",
            ));
        }
        let store = match bucket {
            Some(bucket) => self.s3.find(bucket, path).await?,
            None => self.local.clone(),
        };
        Ok((store, Path::parse(path).map_err(failed("use", location))?))
    }

    pub async fn read_if_there(&self, location: &str) -> Result<Option<Bytes>> {
        let (store, path) = self.find(location).await?;
        match async { store.get(&path).await?.bytes().await }.await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            read => read.map(Some).map_err(failed("read", location)),
        }
    }

    pub async fn read(&self, location: &str) -> Result<Bytes> {
        let gone = || {
            Error::new(
                ErrorKind::Blocked,
                format!("{location} is gone"),
                "If this lasts, restore it, or make the table anew.",
            )
        };
        self.read_if_there(location).await?.ok_or_else(gone)
    }

    pub async fn read_ranges(&self, location: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let (store, path) = self.find(location).await?;
        store.get_ranges(&path, ranges).await.map_err(failed("read", location))
    }

    pub async fn exists(&self, location: &str) -> Result<bool> {
        let (store, path) = self.find(location).await?;
        match store.head(&path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true).map_err(failed("look for", location)),
        }
    }

    pub async fn write(&self, location: &str, bytes: impl Into<Bytes>) -> Result<()> {
        let (store, path) = self.find(location).await?;
        store
            .put(&path, bytes.into().into())
            .await
            .map(drop)
            .map_err(failed("write", location))
    }

    /// This method returns false if the file exists.
    pub async fn write_new(&self, location: &str, bytes: Vec<u8>) -> Result<bool> {
        let (store, path) = self.find(location).await?;
        match store.put_opts(&path, bytes.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            written => written.map(|_| true).map_err(failed("write", location)),
        }
    }

    pub async fn upload(&self, location: &str, mut file: std::fs::File) -> Result<()> {
        let (store, path) = self.find(location).await?;
        file.seek(SeekFrom::Start(0)).map_err(cannot("read a scratch file"))?;
        let length = file.metadata().map_err(cannot("read a scratch file"))?.len() as usize;
        let _turn = OptionFuture::from((length > READ_BUFFER).then(|| self.large_uploads.acquire())).await;
        let mut from = tokio::io::BufReader::with_capacity(length.min(READ_BUFFER), tokio::fs::File::from_std(file));
        let mut to = BufWriter::with_capacity(store, path, 5 << 20).with_max_concurrency(2);
        tokio::io::copy_buf(&mut from, &mut to)
            .await
            .map_err(failed("write", location))?;
        to.shutdown().await.map_err(failed("write", location))
    }

    pub async fn copy(&self, from: &str, to: &str) -> Result<()> {
        let (source, from_path) = self.find(from).await?;
        let (store, path) = self.find(to).await?;
        let mut chunks = source
            .get(&from_path)
            .await
            .map_err(failed("read", from))?
            .into_stream();
        let mut writer = BufWriter::with_capacity(store, path, 5 << 20).with_max_concurrency(2);
        while let Some(chunk) = chunks.try_next().await.map_err(failed("read", from))? {
            writer.write_all(&chunk).await.map_err(failed("write", to))?;
        }
        writer.shutdown().await.map_err(failed("write", to))
    }

    /// This method lists the wanted files under a folder, at any depth.
    pub async fn list(&self, folder: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let (store, path) = self.find(folder).await?;
        let mut files = store.list(Some(&path));
        let mut found = Vec::new();
        while let Some(file) = files.try_next().await.map_err(failed("list", folder))? {
            if file.location.filename().is_some_and(&is_wanted) {
                let below = &file.location.as_ref()[path.as_ref().len()..];
                found.push(format!(
                    "{}/{}",
                    folder.trim_end_matches('/'),
                    below.trim_start_matches('/')
                ));
            }
        }
        Ok(found)
    }

    pub async fn remove(&self, location: String) -> Result<()> {
        let (store, path) = self.find(&location).await?;
        match store.delete(&path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            removed => removed.map_err(failed("delete", &location)),
        }
    }

    pub async fn remove_all(&self, locations: Vec<String>) -> Result<()> {
        stream::iter(locations)
            .map(|location| self.remove(location))
            .buffer_unordered(8)
            .boxed()
            .try_collect()
            .await
    }
}
