//! This module fetches what `export` needs of a cluster.

use anyhow::{Context, Result, ensure};
use tailrace_proto::{ListPipelinesRequest, TaskSelector, admin_client::AdminClient};

use crate::connection::ClusterArgs;

pub struct Paused {
    /// The definition has its secrets hidden.
    pub definition: String,
    /// Each shard comes with its checkpoint, where that is known for certain.
    pub positions: Vec<(String, Option<String>)>,
}

/// This function refuses a pipeline that may still move on from its positions.
pub async fn paused(args: &ClusterArgs, name: &str) -> Result<Paused> {
    let cluster = args.connect()?;
    let listed = cluster
        .call(
            AdminClient::list_pipelines,
            ListPipelinesRequest {
                pipeline: Some(name.into()),
            },
        )
        .await?;
    let pipeline = listed
        .pipelines
        .into_iter()
        .next()
        .with_context(|| format!("there is no pipeline {name}"))?;
    ensure!(
        pipeline.state == "paused",
        "pipeline {name} is {}; first run `tailrace pause {name}`",
        pipeline.state
    );
    let listed = cluster
        .call(
            AdminClient::list_positions,
            TaskSelector {
                pipeline: name.into(),
                shard: None,
            },
        )
        .await?;
    let mut positions = Vec::new();
    for listed in listed.positions {
        let position = if listed.is_final { listed.position } else { None };
        positions.push((listed.shard, position));
    }
    Ok(Paused {
        definition: pipeline.definition.unwrap_or_default(),
        positions,
    })
}
