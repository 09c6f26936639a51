use tailrace_change::{Error, Finding};

use crate::KafkaConfig;
use crate::checkpoints::Checkpoints;
use crate::client::{Clients, blocking};
use crate::producer::Producer;
use crate::topics::Topics;

/// Tries the sink without creating a topic or disturbing a running writer.
pub async fn check(pipeline: &str, config: KafkaConfig) -> Vec<Finding> {
    let clients = Clients::new(pipeline, config);
    let topics = Topics::new(clients.clone());
    let (for_producer, largest_batch) = (clients.clone(), topics.smallest_limit());
    let producer = blocking(move || Producer::start(&for_producer, "check", largest_batch).map(drop));
    let (producer, checkpoints) = tokio::join!(producer, check_checkpoints(&clients, &topics));
    if let Err(error) = producer {
        return vec![Finding::fail("sink", error)];
    }
    let creating = match topics.try_creating(&format!("{pipeline}.tailrace.check")).await {
        Ok(()) => Finding::ok("sink", "topics can be created"),
        Err(error) if error.lasting => Finding::fail("sink", error),
        Err(error) => Finding::warn("sink", format!("only existing topics can be used: {error}"), error.fix),
    };
    vec![
        Finding::ok("sink", format!("Kafka at {} takes transactions", clients.config.brokers)),
        checkpoints.unwrap_or_else(|error| Finding::fail("sink", error)),
        creating,
    ]
}

async fn check_checkpoints(clients: &std::sync::Arc<Clients>, topics: &Topics) -> Result<Finding, Error> {
    let name = &clients.checkpoint_topic;
    let Some(topic) = topics.find(name).await? else {
        topics.try_creating(name).await?;
        return Ok(Finding::ok("sink", format!("topic {name} will be created")));
    };
    Checkpoints::new(clients.clone()).try_reading().await?;
    Ok(match topic.cleanup_policy.as_deref() {
        None | Some("compact") => Finding::ok("sink", format!("topic {name} can be read")),
        Some(policy) => Finding::warn(
            "sink",
            format!("topic {name} has cleanup.policy={policy}, so a stopped pipeline's checkpoints may expire"),
            format!("kafka-configs.sh --alter --topic {name} --add-config cleanup.policy=compact"),
        ),
    })
}
