//! This module has the administration, reads and writes that tests need of a broker.

use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};

use super::{Kafka, USER};
use crate::machine::{self, Jvm};
use crate::process::Process;
use crate::reader::{Reader, Record};
use crate::wait::{self, block_on};

const TIMEOUT: Duration = Duration::from_secs(30);

impl Kafka {
    /// Grants [`USER`] `operations` on `resources`, which are arguments of `kafka-acls.sh`.
    pub fn allow(&self, operations: &[&str], resources: &[&str]) {
        let mut command = machine::java("kafka", Jvm::QuickStart);
        command.args([
            "org.apache.kafka.tools.AclCommand",
            "--bootstrap-server",
            &self.address,
            "--add",
        ]);
        command
            .arg("--allow-principal")
            .arg(format!("User:{USER}"))
            .args(resources);
        command.args(operations.iter().flat_map(|operation| ["--operation", operation]));
        Process::complete("Kafka's ACL tool", command);
    }

    /// The broker delays a client of this id once it writes more.
    pub fn set_quota(&self, client_id: &str, bytes_per_second: u64) {
        let mut command = machine::java("kafka", Jvm::QuickStart);
        command.args([
            "kafka.admin.ConfigCommand",
            "--bootstrap-server",
            &self.address,
            "--alter",
        ]);
        command.args(["--entity-type", "clients", "--entity-name", client_id]);
        command
            .arg("--add-config")
            .arg(format!("producer_byte_rate={bytes_per_second}"));
        Process::complete("Kafka's configuration tool", command);
    }

    pub fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        self.create_replicated_topic(name, partitions, 1, settings);
    }

    pub fn create_replicated_topic(&self, name: &str, partitions: i32, replicas: i32, settings: &[(&str, &str)]) {
        let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(replicas));
        topic.config = settings.to_vec();
        block_on(self.admin().create_topics([&topic], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        wait::until("the topic exists", || self.partitions(name).is_some());
    }

    pub fn delete_topic(&self, name: &str) {
        assert!(self.start_deleting_topic(name), "there is no topic {name}");
        wait::until("the topic is gone", || self.partitions(name).is_none());
    }

    /// A task may make the topic again before it is seen to be gone, so this does not wait. The result says whether it
    /// was there.
    pub fn start_deleting_topic(&self, name: &str) -> bool {
        block_on(self.admin().delete_topics(&[name], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .is_ok()
    }

    /// This function makes a compacted topic of one partition on these brokers, led by the first.
    pub fn create_topic_on(&self, name: &str, brokers: &[i32]) {
        let assignment = [brokers];
        let topic = NewTopic::new(name, 1, TopicReplication::Variable(&assignment)).set("cleanup.policy", "compact");
        block_on(self.admin().create_topics([&topic], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        wait::until("the topic has its leader", || self.leader(name) == Some(brokers[0]));
    }

    pub fn add_partitions(&self, topic: &str, total: usize) {
        let partitions = rdkafka::admin::NewPartitions::new(topic, total);
        block_on(self.admin().create_partitions([&partitions], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
    }

    /// This function returns the leader of a topic's first partition.
    pub fn leader(&self, topic: &str) -> Option<i32> {
        let metadata = self
            .admin()
            .inner()
            .fetch_metadata(Some(topic), Duration::from_secs(2))
            .ok()?;
        metadata.topics()[0]
            .partitions()
            .first()
            .map(|partition| partition.leader())
    }

    /// This function returns how many partitions a topic has, if it exists.
    pub fn partitions(&self, topic: &str) -> Option<usize> {
        let metadata = self
            .admin()
            .inner()
            .fetch_metadata(Some(topic), TIMEOUT)
            .expect("Kafka answers");
        Some(metadata.topics()[0].partitions().len()).filter(|count| *count > 0)
    }

    /// This method waits until every replica of every partition has caught up.
    pub fn wait_until_in_sync(&self) {
        let admin = self.admin();
        wait::eventually_within(wait::FOR_A_SERVER, "all replicas are in sync", || {
            let metadata = admin
                .inner()
                .fetch_metadata(None, TIMEOUT)
                .map_err(|error| error.to_string())?;
            let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            let is_in_sync = partitions.all(|partition| partition.isr().len() == partition.replicas().len());
            is_in_sync.then_some(()).ok_or("some are behind".into())
        });
    }

    pub fn topics(&self) -> Vec<String> {
        let metadata = self
            .admin()
            .inner()
            .fetch_metadata(None, TIMEOUT)
            .expect("Kafka answers");
        metadata.topics().iter().map(|topic| topic.name().to_owned()).collect()
    }

    /// This method removes the first partition's records before an offset, or with -1 all of them, as retention would.
    pub fn delete_records(&self, topic: &str, before: i64) {
        let mut offsets = TopicPartitionList::new();
        offsets
            .add_partition_offset(topic, 0, Offset::from_raw(before))
            .unwrap();
        let deleted = block_on(self.admin().delete_records(&offsets, &AdminOptions::new())).unwrap();
        deleted.elements()[0].error().unwrap();
    }

    /// They take the place of all that the topic had of its own.
    pub fn set_topic_settings(&self, topic: &str, settings: &[(&str, &str)]) {
        let change = AlterConfig {
            specifier: ResourceSpecifier::Topic(topic),
            entries: settings.iter().copied().collect(),
        };
        block_on(self.admin().alter_configs([&change], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        let is_set = |(setting, value): &(&str, &str)| self.topic_setting(topic, setting) == *value;
        wait::until("the topic has its settings", || settings.iter().all(is_set));
    }

    pub fn topic_setting(&self, topic: &str, setting: &str) -> String {
        let admin = self.admin();
        let described = block_on(admin.describe_configs([&ResourceSpecifier::Topic(topic)], &AdminOptions::new()));
        described
            .unwrap()
            .remove(0)
            .unwrap()
            .get(setting)
            .and_then(|entry| entry.value.clone())
            .expect("the setting")
    }

    /// The size of a topic's records on this broker's disk.
    pub fn topic_bytes(&self, topic: &str) -> u64 {
        let folders = (0..self.partitions(topic).unwrap_or(0)).map(|it| self.folder.join(format!("data/{topic}-{it}")));
        let files = folders
            .flat_map(|folder| std::fs::read_dir(folder).unwrap())
            .map(Result::unwrap);
        let segments = files.filter(|file| file.path().extension().is_some_and(|extension| extension == "log"));
        segments.map(|segment| segment.metadata().unwrap().len()).sum()
    }

    /// This function returns all that the broker has read: requests, and the records that it sent to consumers.
    pub fn bytes_read(&self) -> u64 {
        self.process.bytes_read()
    }

    /// This function returns all the committed records of a topic, which must exist.
    #[track_caller]
    pub fn read(&self, topic: &str) -> Vec<Record> {
        Reader::new(self, &[topic]).read_to_end()
    }

    /// The records have no keys, and go to the first partition.
    pub fn write(&self, topic: &str, values: &[String]) {
        let producer: BaseProducer = self.client_config().create().unwrap();
        values.iter().for_each(|value| {
            producer
                .send(BaseRecord::<(), _>::to(topic).partition(0).payload(value))
                .unwrap()
        });
        producer.flush(wait::PATIENCE).unwrap();
    }

    /// The record goes to the first partition.
    pub fn write_keyed(&self, topic: &str, key: &str, value: &str) {
        let producer: BaseProducer = self.client_config().create().unwrap();
        producer
            .send(BaseRecord::to(topic).partition(0).key(key).payload(value))
            .unwrap();
        producer.flush(wait::PATIENCE).unwrap();
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client_config().create().unwrap()
    }
}
