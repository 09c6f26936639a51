//! These tests cover finding the stream, signing in, and what the service may answer.

use serde_json::json;
use testbed::Tailrace;
use testbed::kinesis::{LIMITS, service_model};
use testbed::lake::Glue;

use super::{Scene, comes_to_say};

#[test]
fn a_stream_is_reached_by_its_arn_with_an_assumed_role() {
    let (scene, moto) = (Scene::new(1, 1), Glue::start());
    let arn = format!("arn:aws:kinesis:us-east-1:000000000000:stream/{}", scene.stream.name);
    let pipeline =
        scene
            .pipeline
            .clone()
            .set("sink", "stream", arn)
            .set("sink", "role_arn", "arn:aws:iam::000000000000:role/cdc");
    let arguments = [
        "run",
        &pipeline.file(),
        "--data-dir",
        &testbed::tailrace::data_dir(),
        "--until-caught-up",
    ];
    Tailrace::spawn_with(&arguments, &[("AWS_ENDPOINT_URL_STS", &moto.uri)])
        .finish()
        .succeeded();
    assert_eq!(scene.briefs(), ["load 1 0"]);
    let keys = scene.stream.gate.tally().access_keys;
    assert!(
        !keys.is_empty() && keys.iter().all(|key| key.starts_with("ASIA")),
        "{keys:?}"
    );
}

#[test]
fn a_stream_that_is_missing_misnamed_or_unordered_is_refused() {
    let scene = Scene::new(1, 1);
    let with = |key: &str, value: &str| {
        Tailrace::run(&scene.pipeline.clone().set("sink", key, value))
            .finish()
            .failed()
    };
    with("stream", "absent").said(&["stream absent", "Create the stream"]);
    with("stream", "a b").said(&["sink.stream"]);
    with("stream", "arn:aws:kinesis:eu-west-1:0:stream/a").said(&["sink.region", "eu-west-1"]);
    with("endpoint", "127.0.0.1:1").said(&["sink.endpoint", "https://"]);
    scene
        .stream
        .gate
        .set(|conditions| conditions.summary = Some(json!({"RecordDistributionStrategy": "AUTO"})));
    with("oversized", "stop").said(&["no order could be kept", "USER_PARTITION_KEY"]);
}

#[test]
fn every_error_in_the_services_model_is_shown_and_outlived() {
    let model = service_model();
    assert_eq!(
        [&model["records"], &model["key"]],
        [LIMITS.records_in_call, LIMITS.key_characters]
    );
    let errors: Vec<_> = model["errors"]
        .as_array()
        .unwrap()
        .iter()
        .map(|name| name.as_str().unwrap())
        .collect();
    assert!(errors.len() >= 10, "{errors:?}");

    let mut scene = Scene::new(1, 1);
    let mut tailrace = scene.run(1);
    scene
        .stream
        .gate
        .set(|conditions| conditions.refusal = Some(errors[0].into()));
    scene.session.run("UPDATE t SET v = 1; UPDATE t SET v = 2");
    for error in errors {
        scene
            .stream
            .gate
            .set(|conditions| conditions.refusal = Some(error.into()));
        comes_to_say(&mut tailrace, "tasks --json", &[&format!("PutRecords failed: {error}")]);
    }
    scene.stream.gate.set(|conditions| conditions.refusal = None);
    tailrace.wait_for_rows(3);
    assert_eq!(scene.briefs(), ["load 1 0", "update 1 1", "update 1 2"]);
}
