use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_connector::Finding;

use crate::IcebergConfig;
use crate::catalog::root;
use crate::config::CatalogType;
use crate::lake::Lake;
use crate::store::split;

/// Tries the catalog and the store, and creates no table.
pub async fn check(config: IcebergConfig) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Err(error) = try_out(config, &mut findings).await {
        findings.push(Finding::fail("sink", error));
    }
    findings
}

async fn try_out(config: IcebergConfig, findings: &mut Vec<Finding>) -> Result<()> {
    let lake = Lake::open(config, std::env::temp_dir())?;
    if lake.config.catalog_type() != CatalogType::Folder {
        lake.catalog.load(&TableName::new("tailrace", "check")).await?;
        findings.push(Finding::ok("sink", "the catalog answers"));
    }
    if lake.config.catalog_type() == CatalogType::Rest {
        findings.extend(try_reading(&lake).await);
    } else {
        let root = root(&lake.config)?;
        // One trial could span a change of the mount, and the verdict stops the pipeline.
        let is_unsafe = overwrites(&lake, &root).await? && overwrites(&lake, &root).await?;
        if is_unsafe && lake.config.catalog_type() == CatalogType::Folder {
            let cause = format!("{root} overwrites a file when asked only to create it, so commits could be lost");
            return Err(Error::new(ErrorKind::Config, cause, "Use a REST or Glue catalog with this store."));
        }
        findings.push(Finding::ok("sink", format!("{root} can be written")));
    }
    Ok(())
}

async fn overwrites(lake: &Lake, root: &str) -> Result<bool> {
    let probe = format!("{root}/.tailrace-check-{}", uuid::Uuid::new_v4());
    lake.store.write_new(&probe, Vec::new()).await?;
    let is_overwritten = lake.store.write_new(&probe, Vec::new()).await;
    lake.store.remove(probe).await?;
    is_overwritten
}

/// A REST catalog chooses where its tables lie, so only a place that the pipeline names can be tried.
async fn try_reading(lake: &Lake) -> Option<Finding> {
    let location = lake.config.rest_location()?;
    let (Some(_bucket), _) = split(location) else { return None };
Some(match lake.store.list(&format!("{location}/tailrace/check"), |_| false).await {
        Ok(_) => Finding::ok("sink", format!("{location} can be read")),
        Err(error) => Finding::warn(
            "sink",
            format!("this node's own credentials do not reach the store: {error}"),
            "Give it access there, unless the catalog vends credentials with its tables.",
        ),
    })
}
