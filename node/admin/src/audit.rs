//! This module runs `audit`.

use anyhow::Result;
use clap::Args;
use tailrace_proto::{AuditEntry, ListAuditRequest, ListAuditResponse, admin_client::AdminClient};

use crate::{
    connection::ClusterArgs,
    output::{or_dash, print, table},
};

#[derive(Debug, Args)]
pub struct AuditArgs {
    /// List only the entries of this pipeline, which may have been deleted
    pipeline: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn list(AuditArgs { pipeline, cluster }: AuditArgs) -> Result<()> {
    let request = ListAuditRequest { pipeline };
    let response = cluster.connect()?.call(AdminClient::list_audit, request).await?;
    print(cluster.json, &response, render)
}

fn render(ListAuditResponse { entries, forgotten }: &ListAuditResponse) -> String {
    let rows = entries.iter().map(|entry| {
        [
            entry.time.clone(),
            caller(entry),
            entry.action.clone(),
            or_dash(entry.pipeline.as_ref()),
            entry.details.replace('\n', " "),
        ]
    });
    let list = match entries.len() {
        0 => "The audit list has no such entry.\n".to_owned(),
        _ => table(["TIME", "WHO", "ACTION", "PIPELINE", "DETAILS"], rows),
    };
    match forgotten {
        0 => list,
        _ => format!("{list}The cluster no longer keeps {forgotten} of its entries. Its nodes have logged them."),
    }
}

fn caller(entry: &AuditEntry) -> String {
    let address = entry.address.as_ref().map(|address| format!(" from {address}"));
    let api = if entry.api == "connect" {
        " by Connect's API"
    } else {
        ""
    };
    format!("{}{}{api}", entry.who, address.unwrap_or_default())
}
