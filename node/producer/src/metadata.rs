//! This module remembers which brokers there are, and which of them leads each partition.

use std::collections::HashMap;
use std::time::Duration;

use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{BrokerId, MetadataResponse};
use tokio::time::Instant;
use uuid::Uuid;

use crate::batch::TopicPartition;
use crate::{Address, Error, Result};

/// A topic that is written to is asked about at least this often, so that new partitions are noticed.
const LONGEST_KEPT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Metadata {
    pub cluster_id: Option<String>,
    brokers: HashMap<BrokerId, Address>,
    topics: HashMap<String, Topic>,
}

struct Topic {
    id: Uuid,
    leaders: Vec<Leader>,
    fetched: Instant,
}

#[derive(Clone, Copy)]
struct Leader {
    broker: BrokerId,
    epoch: i32,
}

impl Metadata {
    pub fn brokers(&self) -> Vec<Address> {
        self.brokers.values().cloned().collect()
    }

    pub fn leader(&self, TopicPartition { topic, index }: &TopicPartition) -> Option<&Address> {
        let leader = self.topics.get(topic.as_str())?.leaders.get(*index as usize)?;
        self.brokers.get(&leader.broker)
    }

    pub fn partition_count(&self, topic: &str) -> Option<usize> {
        let known = self.topics.get(topic)?;
        (known.fetched.elapsed() < LONGEST_KEPT).then_some(known.leaders.len())
    }

    pub fn update(&mut self, answer: &MetadataResponse) -> Result<()> {
        let cluster_id = answer.cluster_id.as_deref().unwrap_or_default();
        if self.cluster_id.get_or_insert_with(|| cluster_id.to_owned()) != cluster_id {
            return Err(Error::OtherCluster);
        }
        // A broker that is still starting lists none.
        if !answer.brokers.is_empty() {
            let brokers = answer.brokers.iter();
            self.brokers = brokers.map(|it| (it.node_id, address(&it.host, it.port))).collect();
        }
        for topic in &answer.topics {
            if let Some(name) = &topic.name
                && topic.error_code == 0
                && !topic.partitions.is_empty()
            {
                self.update_topic(name, topic);
            }
        }
        Ok(())
    }

    /// An answer may be older than the last one. So partitions are never forgotten, and leaders only move forward.
    fn update_topic(&mut self, name: &str, found: &MetadataResponseTopic) {
        let known = self.topics.remove(name).filter(|known| known.id == found.topic_id);
        let mut leaders = known.map_or(Vec::new(), |known| known.leaders);
        let nobody = Leader {
            broker: BrokerId(-1),
            epoch: -1,
        };
        leaders.resize(leaders.len().max(found.partitions.len()), nobody);
        for partition in &found.partitions {
            let (broker, epoch) = (partition.leader_id, partition.leader_epoch);
            if let Some(leader) = leaders.get_mut(partition.partition_index as usize)
                && (epoch >= leader.epoch || epoch < 0)
            {
                *leader = Leader { broker, epoch };
            }
        }
        let (id, fetched) = (found.topic_id, Instant::now());
        self.topics.insert(name.to_owned(), Topic { id, leaders, fetched });
    }
}

pub fn address(host: &str, port: i32) -> Address {
    Address {
        host: host.to_owned(),
        port: port as u16,
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::metadata_response::{MetadataResponseBroker, MetadataResponsePartition};

    use super::*;
    use crate::batch::topic_name;

    /// Broker 1 has port 1, and so on. Each partition is given as its leader and that leader's epoch.
    fn answer(topic_id: u128, partitions: &[(i32, i32)]) -> MetadataResponse {
        let broker = |id| {
            MetadataResponseBroker::default()
                .with_node_id(BrokerId(id))
                .with_port(id)
        };
        let partition = |(&(leader, epoch), index): (&(i32, i32), i32)| {
            MetadataResponsePartition::default()
                .with_partition_index(index)
                .with_leader_id(BrokerId(leader))
                .with_leader_epoch(epoch)
        };
        let topic = MetadataResponseTopic::default()
            .with_name(Some(topic_name("t")))
            .with_topic_id(Uuid::from_u128(topic_id))
            .with_partitions(partitions.iter().zip(0..).map(partition).collect());
        MetadataResponse::default()
            .with_brokers(vec![broker(1), broker(2)])
            .with_topics(vec![topic])
    }

    #[test]
    fn an_old_answer_takes_back_no_leader_and_no_partition_unless_the_topic_is_new() {
        let mut metadata = Metadata::default();
        let mut learn = |topic_id, partitions: &[_]| {
            metadata.update(&answer(topic_id, partitions)).unwrap();
            let leader = metadata.leader(&TopicPartition::new("t", 0)).unwrap();
            (leader.port, metadata.partition_count("t").unwrap())
        };
        assert_eq!(learn(7, &[(2, 5), (1, 0)]), (2, 2));
        assert_eq!(learn(7, &[(1, 4)]), (2, 2));
        assert_eq!(learn(7, &[(1, 6)]), (1, 2));
        assert_eq!(learn(8, &[(2, 0)]), (2, 1));
    }

    #[test]
    fn the_answer_of_another_cluster_is_refused() {
        let mut metadata = Metadata::default();
        let mut learn = |id: &'static str| metadata.update(&answer(7, &[(1, 0)]).with_cluster_id(Some(id.into())));
        assert!(learn("first").is_ok());
        assert!(matches!(learn("second"), Err(Error::OtherCluster)));
    }
}
