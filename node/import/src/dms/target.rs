//! This module translates a task's target endpoint.

use crate::translation::{Translation, choice, flag, text};
use crate::{Handover, Options};

const FLAGS: &[(&str, &str)] = &[
    ("IncludeTransactionDetails", "include_transaction_details"),
    ("IncludePartitionValue", "include_partition_value"),
    ("PartitionIncludeSchemaTable", "partition_include_schema_table"),
    ("IncludeTableAlterOperations", "include_table_alter_operations"),
    ("IncludeControlDetails", "include_control_details"),
    ("IncludeNullAndEmpty", "include_null_and_empty"),
    ("NoHexPrefix", "no_hex_prefix"),
    ("UseLargeIntegerValue", "use_large_integer_value"),
];

pub fn translate(translation: &mut Translation, options: &Options) {
    translation.require("Target.EngineName", "sink.type");
    translation.map_setting(
        "Target.EngineName",
        "sink.type",
        choice(&[("kinesis", "kinesis"), ("kafka", "kafka")]),
    );
    let label = if let Handover::Beside(label) = &options.handover {
        Some(label.as_str())
    } else {
        None
    };
    let prefix = match translation.value("sink.type").and_then(|kind| kind.as_str()) {
        Some("kinesis") => {
            kinesis(translation, label);
            "Target.KinesisSettings."
        }
        Some(_) => {
            kafka(translation, options, label);
            "Target.KafkaSettings."
        }
        None => return translation.not_needed(&[("Target.*", "its engine is refused")]),
    };
    let formats = [
        ("json", "json"),
        ("json-unformatted", "json-unformatted"),
        ("json_unformatted", "json-unformatted"),
    ];
    translation.map_setting(
        &format!("{prefix}MessageFormat"),
        "format.message_format",
        choice(&formats),
    );
    for (theirs, ours) in FLAGS {
        translation.map_setting(&format!("{prefix}{theirs}"), &format!("format.{ours}"), flag);
    }
    translation.not_needed(&[("Target.SslMode", "it does not apply to a stream")]);
}

fn kinesis(translation: &mut Translation, label: Option<&str>) {
    let Some(arn) = translation.require("Target.KinesisSettings.StreamArn", "sink.stream") else {
        return;
    };
    let stream = label.map_or(arn.clone(), |label| format!("{arn}-{label}"));
    if label.is_some() {
        translation
            .notes
            .push(format!("It starts at the latest change. Create its stream, {stream}."));
    }
    translation.set("sink.stream", stream);
    if let Some(region) = arn.split(':').nth(3) {
        translation.set("sink.region", region);
    }
    let why = "only DMS may assume that role; nodes use their own credentials, or sink.role_arn";
    translation.not_needed(&[("Target.*ServiceAccessRoleArn", why)]);
}

fn kafka(translation: &mut Translation, options: &Options, label: Option<&str>) {
    let key = |name: &str| format!("Target.KafkaSettings.{name}");
    if let Some(brokers) = options
        .brokers
        .clone()
        .or_else(|| translation.require(&key("Broker"), "sink.brokers"))
    {
        translation.set("sink.brokers", brokers);
    }
    let topic = translation
        .take(&key("Topic"), "format.topic")
        .unwrap_or("kafka-default-topic".into());
    translation.set(
        "format.topic",
        label.map_or(topic.clone(), |label| format!("{label}.{topic}")),
    );
    if label.is_some()
        && translation
            .get("TableMappings")
            .is_some_and(|rules| rules.contains("kafka-target-topic"))
    {
        translation.refuse(
            "TableMappings",
            "its rules name topics, which --beside cannot move; give a copy with others",
        );
    }

    let protocols = [
        ("plaintext", "PLAINTEXT"),
        ("ssl-encryption", "SSL"),
        ("ssl-authentication", "SSL"),
        ("sasl-ssl", "SASL_SSL"),
    ];
    translation.map_setting(
        &key("SecurityProtocol"),
        "sink.client/security.protocol",
        choice(&protocols),
    );
    if translation
        .get(&key("SecurityProtocol"))
        .is_some_and(|protocol| protocol.eq_ignore_ascii_case("sasl-ssl"))
    {
        let (mechanism, mechanisms) = (
            "sink.client/sasl.mechanism",
            [("scram-sha-512", "SCRAM-SHA-512"), ("plain", "PLAIN")],
        );
        translation.set(mechanism, "SCRAM-SHA-512");
        translation.map_setting(&key("SaslMechanism"), mechanism, choice(&mechanisms));
        translation.require(&key("SaslUsername"), "sink.client/sasl.username");
        translation.map_setting(&key("SaslUsername"), "sink.client/sasl.username", text);
        let written = translation.get(&key("SaslPassword")).unwrap_or_default().to_owned();
        translation.secret(
            &key("SaslPassword"),
            &written,
            "sink.client/sasl.password",
            "KAFKA_PASSWORD",
        );
    }
    let identification = "sink.client/ssl.endpoint.identification.algorithm";
    translation.map_setting(&key("SslEndpointIdentificationAlgorithm"), identification, text);
    translation.refuse_all(&[(
        &key("Ssl*"),
        "--unset it, and name PEM files as ssl.ca.location and the like in [sink.client]",
    )]);
    translation.not_needed(&[
        (&key("Broker"), "--brokers takes its place"),
        (&key("Sasl*"), "the protocol has no SASL"),
        (&key("MessageMaxBytes"), "the topic's own limit applies"),
    ]);
}
