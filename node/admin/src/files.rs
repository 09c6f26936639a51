//! This module runs `backup`, `restore`, `recover` and `certs`.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use tailrace_coordinator::{
    certs,
    recovery::{self, Recovered},
};
use tailrace_proto::{BackupRequest, admin_client::AdminClient};
use tempfile::NamedTempFile;

use crate::{
    connection::ClusterArgs,
    output::{count, print},
};

#[derive(Debug, Args)]
pub struct BackupArgs {
    /// Write the backup to this file. It holds any secret that a pipeline file spells out
    file: PathBuf,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
pub struct RestoreArgs {
    /// Read this file from `tailrace backup`
    file: PathBuf,
    /// Create this data folder for the new cluster's first node
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
pub struct RecoverArgs {
    /// Use this stopped node's data folder. Every other node of the old cluster must be stopped for good
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Show what the folder holds, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
pub struct CertsArgs {
    /// Write the files to this folder
    dir: PathBuf,
    /// Add these names or IP addresses to the nodes' certificate, for HTTPS clients such as Prometheus
    #[arg(long = "host", value_delimiter = ',', value_name = "NAME")]
    hosts: Vec<String>,
    /// Make the certificates last this many days
    #[arg(long, default_value_t = 1825)]
    days: u32,
    /// Issue new certificates from the folder's authority, and keep its tokens
    #[arg(long)]
    renew: bool,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

pub(crate) async fn backup(args: BackupArgs) -> Result<()> {
    let backup = args
        .cluster
        .connect()?
        .call(AdminClient::backup, BackupRequest {})
        .await?
        .backup;
    let file = args.file.display().to_string();
    replace_privately(&args.file, &backup).with_context(|| format!("cannot write {file}"))?;
    let written = json!({ "file": file, "bytes": backup.len() });
    print(args.cluster.json, &written, |_| {
        format!("Wrote {} to {file}.", count(backup.len(), "byte"))
    })
}

/// A failure leaves the last backup as it was.
fn replace_privately(path: &Path, bytes: &[u8]) -> Result<()> {
    ensure!(!path.exists() || path.is_file(), "it is not a regular file");
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// Every node holds the state in memory, so no real backup comes near this.
const LARGEST_BACKUP_MEBIBYTES: usize = 1024;

pub(crate) fn restore(args: RestoreArgs) -> Result<()> {
    let backup = tailrace_settings::read_bytes(&args.file, LARGEST_BACKUP_MEBIBYTES);
    let backup = backup.with_context(|| format!("cannot read {}", args.file.display()))?;
    print(args.json, &recovery::restore(&args.data_dir, &backup)?, |it| {
        render_recovered(it, &args.data_dir)
    })
}

pub(crate) fn recover(args: RecoverArgs) -> Result<()> {
    print(args.json, &recovery::recover(&args.data_dir, args.dry_run)?, |it| {
        render_recovered(it, &args.data_dir)
    })
}

fn render_recovered(recovered: &Recovered, data_dir: &Path) -> String {
    let folder = data_dir.display();
    let content = format!(
        "{} and {}",
        count(recovered.pipelines, "pipeline"),
        count(recovered.tasks, "task")
    );
    if recovered.node.is_none() {
        let epoch = recovered.last_epoch;
        return format!("{folder} holds {content}, up to epoch {epoch}. Recover the survivor with the greatest epoch.");
    }
    format!(
        "{folder} is now a new cluster of one, with {content}.\n\
         Start it with `tailrace node --data-dir {folder}` and no --join; then join others with empty data folders."
    )
}

pub(crate) fn certs(args: CertsArgs) -> Result<()> {
    let make = if args.renew { certs::renew } else { certs::create };
    let files: Vec<_> = make(&args.dir, &args.hosts, args.days)?
        .iter()
        .map(|it| it.display().to_string())
        .collect();
    print(args.json, &json!({ "files": files }), |_| {
        format!(
            "Wrote {} to {}. Pass a folder with these files as --tls-dir:\n  \
             nodes      ca.pem node.pem node.key, and admin.token reader.token to accept tokens\n  \
             operators  ca.pem admin.pem admin.key\n  \
             read-only  ca.pem reader.pem reader.key\n\
             Keep ca.key away from all of them: only --renew needs it.",
            count(files.len(), "file"),
            args.dir.display()
        )
    })
}
