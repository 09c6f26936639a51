//! Reads Debezium's JSON records from Kafka. Shard `pN` is partition N of every topic, so a key never changes shard.

mod check;
mod config;
mod dead_letters;
mod decoder;
mod envelope;
mod position;
mod reading;
mod topics;
mod types;
mod values;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
pub use config::KafkaSourceConfig;
use parking_lot::Mutex;
use position::Position;
pub use position::{connect_offsets, parse_reset};
use reading::Reading;
use tailrace_change::{Error, Finding, Outlet, Result, Source};
use tailrace_kafka::blocking;
use tokio::sync::mpsc;
use topics::Topics;

pub struct KafkaSource {
    config: Arc<KafkaSourceConfig>,
    partition: i32,
    goal: Arc<OnceLock<BTreeMap<String, i64>>>,
}

impl KafkaSource {
    pub fn new(config: Arc<KafkaSourceConfig>, shard: &str) -> Self {
        Self { config, partition: partition_of(shard), goal: Arc::default() }
    }
}

fn partition_of(shard: &str) -> i32 {
    shard.trim_start_matches('p').parse().unwrap_or_default()
}

fn no_topics() -> Error {
    Error::passing("no topic matches source.topics", "Check the patterns, and that this user may describe the topics.")
}

/// The leader asks every second, and a client is dear, so an answer is kept for a while.
pub async fn shards(config: &Arc<KafkaSourceConfig>) -> Result<Vec<String>> {
    static ANSWERS: Mutex<BTreeMap<String, (Instant, usize)>> = Mutex::new(BTreeMap::new());
    let (config, question) = (config.clone(), format!("{} {:?}", config.brokers, config.topics));
    ANSWERS.lock().retain(|_, (given, _)| given.elapsed() < Duration::from_secs(15));
    let kept = ANSWERS.lock().get(&question).map(|(_, count)| *count);
    let count = match kept {
        Some(count) => count,
        None => {
            blocking(move || Topics::connect(&config)?.list(&config)?.into_values().max().ok_or_else(no_topics)).await?
        }
    };
    ANSWERS.lock().entry(question).or_insert((Instant::now(), count));
    Ok((0..count).map(|partition| format!("p{partition}")).collect())
}

#[async_trait]
impl Source for KafkaSource {
    async fn capture(&self, position: Option<&str>, outlet: &Outlet) -> Result<Infallible> {
        let (filled, mut batches) = mpsc::channel(1);
        let reading = Reading {
            config: self.config.clone(),
            partition: self.partition,
            task: outlet.task.clone(),
            position: position.map(Position::parse).transpose()?.unwrap_or_else(|| self.config.start(self.partition)),
            goal: self.goal.clone(),
            batch_limits: (outlet.batch_bytes(), outlet.batch_rows()),
            filled,
        };
        let mut directions = outlet.task.directions.clone();
        let requests = directions.borrow().copies.clone();
        tokio::task::spawn_blocking(move || reading.run());
        let forward = async {
            while let Some(filled) = batches.recv().await {
                let (batch, position, catches_up) = filled?;
                outlet.send(batch, position, catches_up).await?;
            }
            Err(Error::passing("the reader of the topics has ended", "The task restarts by itself."))
        };
        tokio::select! {
            ended = forward => ended,
            true = async { directions.wait_for(|now| now.copies != requests).await.is_ok() } => {
                Err(Error::passing("it starts again, to resume its parked tables", "Nothing needs doing."))
            }
        }
    }

    fn verifying(&self, _: &str, _: Option<&str>) -> Result<String> {
        Err(Error::lasting("a topic is no table to compare with", "Verify the pipeline that writes the topics."))
    }

    async fn check(&self, _: &[String]) -> Vec<Finding> {
        let config = self.config.clone();
        blocking(move || check::check(&config)).await.unwrap_or_else(|error| vec![Finding::fail("source", error)])
    }
}
