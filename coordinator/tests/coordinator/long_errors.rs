//! In these tests, errors are too long for a gRPC status.

use tailrace_proto::{PipelineRequest, VerifyRequest};
use tonic::Code;

use crate::harness::*;

#[tokio::test]
async fn a_long_error_keeps_its_code_and_both_ends_through_any_node_and_in_a_stream() {
    let cluster = Cluster::of("ab").await;
    let name = "é%".repeat(10_000);
    for node in &cluster.nodes {
        let status = node
            .admin()
            .pause_pipeline(PipelineRequest { pipeline: name.clone() })
            .await
            .unwrap_err();
        assert_eq!(status.code(), Code::NotFound, "{status}");
    }

    cluster.apply("name=q\nshards=1").await;
    let request = VerifyRequest {
        pipeline: "q".to_owned(),
        tables: Some(name),
        ..Default::default()
    };
    let status = cluster
        .admin()
        .verify(request)
        .await
        .unwrap()
        .into_inner()
        .message()
        .await
        .unwrap_err();
    assert!(
        status.message().starts_with("cannot verify q") && status.message().ends_with("it has no sink"),
        "{status}"
    );
}
