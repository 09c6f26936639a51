use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const FILES: [&str; 4] = [
    "tailrace/v1/admin.proto",
    "tailrace/v1/coordinator.proto",
    "tailrace/v1/inspection.proto",
    "tailrace/v1/peer.proto",
];

/// Admin commands print these messages with `--json`, so that both contracts use the same names.
const PRINTED: [&str; 26] = [
    "AcceptResponse",
    "ApplyResponse",
    "Blocker",
    "Bottleneck",
    "ClusterStatus",
    "CopyProgress",
    "Difference",
    "Finding",
    "ListAuditResponse",
    "ListTablesResponse",
    "MissingTasks",
    "Moment",
    "Move",
    "Node",
    "NodeResponse",
    "Pipeline",
    "PipelineResponse",
    "Problem",
    "PurgeItem",
    "PurgeResponse",
    "TableGroup",
    "TableReport",
    "TableShard",
    "TableVerdict",
    "Task",
    "TasksResponse",
];

/// The cluster's state holds these messages.
const STORED: [&str; 4] = ["AuditEntry", "Notices", "TableState", "Warning"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=tailrace");
    let descriptors = protox::compile(FILES, ["."])?;
    fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"),
        descriptors.encode_to_vec(),
    )?;

    let mut builder = tonic_prost_build::configure().btree_map(".");
    for message in PRINTED {
        builder = builder.type_attribute(format!(".tailrace.v1.{message}"), "#[derive(serde::Serialize)]");
    }
    builder = builder.field_attribute(".tailrace.v1.PurgeResponse.progress", "#[serde(skip)]");
    for message in STORED {
        let attributes = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
        builder = builder.type_attribute(format!(".tailrace.v1.{message}"), attributes);
    }
    Ok(builder.compile_fds(descriptors)?)
}
