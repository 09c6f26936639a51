//! These tests run the producer against real brokers, and read with librdkafka.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tailrace_producer::{
    Address, BatchEncoder, Batches, Client, Codec, Compression, Config, Error, KeyHash, Partitioner, ResponseError,
    Result, TransactionalProducer,
};
use testbed::kafka::Release;
use testbed::machine::unique;
use testbed::tap::{END_TRANSACTION, PRODUCE, Tap};
use testbed::wait::{self, block_on};
use testbed::{Kafka, Record};

const SMALL_BATCH: usize = 1000;

/// A writer sends numbers to one topic. Its id is its topic's name.
struct Writer {
    client: Arc<Client>,
    producer: TransactionalProducer,
    topic: String,
    partitions: usize,
}

impl Writer {
    fn start(brokers: &str, topic: &str) -> Self {
        wait::eventually("the producer starts", || {
            block_on(Self::try_start(brokers, topic)).map_err(|error| error.to_string())
        })
    }

    async fn try_start(brokers: &str, topic: &str) -> Result<Self> {
        let address = |text: &str| {
            let (host, port) = text.split_once(':').unwrap();
            Address {
                host: host.into(),
                port: port.parse().unwrap(),
            }
        };
        let client = Client::new(Config {
            bootstrap: brokers.split(',').map(address).collect(),
            client_id: topic.into(),
            tls: None,
            sasl: None,
            request_timeout: Duration::from_secs(10),
            reconnect_backoff: Duration::from_millis(20),
        });
        Ok(Self {
            producer: TransactionalProducer::start(client.clone(), topic, wait::FOR_A_SERVER).await?,
            partitions: client.partition_counts(&[topic]).await?[0],
            topic: topic.into(),
            client,
        })
    }

    /// Number `n` goes to partition `n` modulo their count, in batches so small that several are in flight.
    fn numbers(&self, numbers: impl Iterator<Item = usize> + Clone) -> Batches {
        let mut encoder = BatchEncoder::new(Compression::default());
        for partition in 0..self.partitions {
            let own = numbers.clone().filter(|number| number % self.partitions == partition);
            let values = Vec::from_iter(own.map(|number| number.to_string()));
            let records = values.iter().map(|value| (None, Some(value.as_bytes()), &[][..]));
            encoder.add(&self.topic, partition, SMALL_BATCH, records).unwrap();
        }
        encoder.finish()
    }

    fn send(&mut self, numbers: impl Iterator<Item = usize> + Clone) -> Result<()> {
        let batches = self.numbers(numbers);
        block_on(self.producer.send(batches))
    }

    fn commit(&mut self, numbers: impl Iterator<Item = usize> + Clone) -> Result<()> {
        self.send(numbers)?;
        block_on(self.producer.commit())
    }
}

/// This function waits until every transaction has ended, and checks each partition's order. The result is sorted.
fn committed_numbers(kafka: &Kafka, writer: &mut Writer) -> Vec<usize> {
    const END: usize = 1 << 40;
    writer.commit(END..END + writer.partitions).unwrap();
    let mut reader = testbed::Reader::new(kafka, &[&writer.topic]);
    let (mut last, mut numbers, mut ends) = (BTreeMap::new(), Vec::new(), 0);
    while ends < writer.partitions {
        let Record { partition, value, .. } = reader.take(1).remove(0);
        let number = value.as_u64().unwrap() as usize;
        assert!(
            last.insert(partition, number) < Some(number),
            "{number} is repeated or late"
        );
        if number < END {
            numbers.push(number);
        } else {
            ends += 1;
        }
    }
    numbers.sort_unstable();
    numbers
}

fn new_topic(kafka: &Kafka, partitions: i32) -> String {
    let topic = unique("produced");
    kafka.create_topic(&topic, partitions, &[]);
    topic
}

#[test]
fn each_codec_shrinks_records_that_read_back_the_same() {
    let kafka = Kafka::shared();
    let noise = String::from_iter((0..20_000u64).map(|n| format!("{:x}", n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20)));
    let mut values = Vec::from_iter((0..3000).map(|n| format!("\"{}\"", n.to_string().repeat(n % 200))));
    // This record fills several of lz4's blocks, which do not shrink.
    values.insert(1500, format!("\"{noise}\""));
    let sizes = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd].map(|codec| {
        let mut writer = Writer::start(kafka.brokers(), &new_topic(kafka, 1));
        let mut encoder = BatchEncoder::new(Compression { codec, level: None });
        let headers = [("näme", "välue")];
        let records = values
            .iter()
            .map(|value| (Some(&b"key"[..]), Some(value.as_bytes()), &headers[..]));
        let tombstone = (Some(&b""[..]), None, &[][..]);
        encoder
            .add(&writer.topic, 0, 500_000, records.chain([tombstone]))
            .unwrap();
        block_on(writer.producer.send(encoder.finish())).unwrap();
        block_on(writer.producer.commit()).unwrap();

        let mut read = testbed::Reader::new(kafka, &[&writer.topic]).take(values.len() + 1);
        let tombstone = read.pop().unwrap();
        assert!(tombstone.key.as_deref() == Some("") && tombstone.value.is_null());
        assert!(
            read.iter().map(|record| record.value.to_string()).eq(values.clone()),
            "{codec:?}"
        );
        assert!(read.iter().all(|record| record.headers["näme"] == "välue"));
        kafka.topic_bytes(&writer.topic)
    });
    assert!(sizes[1..].iter().all(|size| *size < sizes[0] / 2), "{sizes:?}");
}

#[test]
fn each_partitioner_chooses_as_librdkafka_does() {
    let (kafka, partitions) = (Kafka::shared(), 7);
    let named = [
        ("murmur2", KeyHash::Murmur2),
        ("consistent", KeyHash::Crc32),
        ("fnv1a", KeyHash::Fnv1a),
    ];
    for (name, hash) in named {
        let topic = new_topic(kafka, partitions);
        let theirs: BaseProducer = kafka.client_config().set("partitioner", name).create().unwrap();
        for key in (0..300).map(|n| (n > 0).then(|| format!("{}ü{n}", "k".repeat(n % 9)))) {
            let record = BaseRecord::<String, _>::to(&topic).payload("1");
            theirs
                .send(BaseRecord {
                    key: key.as_ref(),
                    ..record
                })
                .unwrap();
        }
        theirs.flush(wait::PATIENCE).unwrap();
        let ours = Partitioner {
            hash,
            hashes_missing_keys: true,
        };
        for Record { key, partition, .. } in testbed::Reader::new(kafka, &[&topic]).take(300) {
            let chosen = ours.partition(key.as_deref().map(str::as_bytes), partitions as usize);
            assert_eq!(chosen, Some(partition as usize), "{name} of {key:?}");
        }
    }
}

#[test]
fn a_quota_slows_the_producer_and_fails_nothing() {
    let kafka = Kafka::shared();
    let topic = new_topic(kafka, 1);
    let bytes_per_second = 20_000;
    kafka.set_quota(&topic, bytes_per_second);
    let mut writer = Writer::start(kafka.brokers(), &topic);
    // Kafka lets ten seconds' worth through at once.
    let (started, mut sent) = (Instant::now(), 0);
    while kafka.topic_bytes(&topic) < 15 * bytes_per_second {
        writer.commit(sent..sent + 5000).unwrap();
        sent += 5000;
    }
    assert!(started.elapsed() > Duration::from_secs(2), "the quota had no effect");
    assert_eq!(committed_numbers(kafka, &mut writer), Vec::from_iter(0..sent));
}

#[test]
fn a_record_outside_a_transaction_gives_its_offset_and_a_refusal_names_its_topic() {
    let kafka = Kafka::shared();
    let topic = unique("compacted");
    kafka.create_topic(&topic, 1, &[("cleanup.policy", "compact")]);
    let mut writer = Writer::start(kafka.brokers(), &topic);
    let record = (Some(&b"key"[..]), Some(&b"1"[..]), &[][..]);
    let offsets = [(); 2].map(|()| block_on(writer.client.send_one(&topic, 0, record)).unwrap());
    assert_eq!(offsets, [0, 1]);
    let Err(Error::Topics(failures)) = writer.send(0..1) else {
        panic!("a compacted topic took a record without a key");
    };
    assert_eq!(
        (&failures[0].topic, failures[0].code),
        (&topic, ResponseError::InvalidRecord)
    );
}

/// On Kafka 4 each commit uses an epoch up, so a busy producer comes to this every quarter of an hour.
#[test]
fn a_producer_whose_epochs_run_out_goes_on_under_a_new_id() {
    let kafka = Kafka::shared();
    let mut writer = Writer::start(kafka.brokers(), &new_topic(kafka, 2));
    block_on(async {
        for _ in 0..i16::MAX - 6 {
            let started = TransactionalProducer::start(writer.client.clone(), &writer.topic, wait::PATIENCE);
            writer.producer = started.await.unwrap();
        }
    });
    for number in 0..12 {
        writer.commit(number * 1000..(number + 1) * 1000).unwrap();
    }
    assert_eq!(committed_numbers(kafka, &mut writer), Vec::from_iter(0..12_000));
}

fn lost_answers_and_fencing(release: Release) {
    let kafka = &Kafka::start_cluster_of(release, 1)[0];
    let (tap, topic) = (Tap::before(kafka), new_topic(kafka, 3));
    let mut writer = Writer::start(&tap.address, &topic);
    writer.commit(0..3).unwrap();
    assert_eq!(tap.count(PRODUCE), 1, "one request carries all partitions");

    tap.lose_answer_to(PRODUCE);
    writer.commit(3..3000).unwrap();

    tap.lose_answer_to(END_TRANSACTION);
    let commits_before = tap.count(END_TRANSACTION);
    let outcome = writer.commit(3000..3100);
    if release == Release::Three {
        assert!(matches!(outcome, Err(Error::CommitUnknown(_))), "{outcome:?}");
        assert_eq!(
            tap.count(END_TRANSACTION),
            commits_before + 1,
            "the commit was sent twice"
        );
        writer = Writer::start(&tap.address, &topic);
    } else {
        outcome.unwrap();
    }

    writer.send(10_000..10_100).unwrap();
    block_on(writer.producer.abort()).unwrap();

    let mut fenced = Writer::start(&tap.address, &topic);
    fenced.send(20_000..20_100).unwrap();
    let mut successor = Writer::start(&tap.address, &topic);
    let refusal = block_on(fenced.producer.commit()).unwrap_err();
    assert_eq!(refusal.code(), Some(ResponseError::ProducerFenced), "{refusal}");
    assert!(fenced.send(20_100..20_200).is_err());
    assert_eq!(committed_numbers(kafka, &mut successor), Vec::from_iter(0..3100));
}

#[test]
fn lost_answers_repeat_nothing_and_a_fenced_producer_commits_nothing_on_kafka_3() {
    lost_answers_and_fencing(Release::Three);
}

#[test]
fn lost_answers_repeat_nothing_and_a_fenced_producer_commits_nothing_on_kafka_4() {
    lost_answers_and_fencing(Release::Four);
}

/// Each broker is lost in turn, and so once the transactions' coordinator, and each partition's leader.
fn brokers_are_killed_under_load(release: Release) {
    const SIZE: usize = 1200;
    let mut brokers = Kafka::start_cluster_of(release, 3);
    let (addresses, topic) = (brokers[0].brokers().to_owned(), unique("produced"));
    brokers[0].create_replicated_topic(&topic, 6, 3, &[]);
    let (transactions, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let write = || {
        let (mut writer, mut unknown) = (Writer::start(&addresses, &topic), Vec::new());
        let deadline = Instant::now() + 4 * wait::FOR_A_SERVER;
        while !is_over.load(Relaxed) && Instant::now() < deadline {
            let number = transactions.load(Relaxed);
            match writer.commit(number * SIZE..(number + 1) * SIZE) {
                Ok(()) => {}
                Err(Error::CommitUnknown(_)) if release == Release::Three => {
                    unknown.push(number);
                    writer = Writer::start(&addresses, &topic);
                }
                Err(error) => panic!("transaction {number} failed: {error}"),
            }
            transactions.fetch_add(1, Relaxed);
            std::thread::sleep(Duration::from_millis(100));
        }
        (writer, unknown)
    };
    let (mut writer, unknown) = std::thread::scope(|scope| {
        let writing = scope.spawn(write);
        let wait_for_commits = || {
            let goal = transactions.load(Relaxed) + 5;
            wait::eventually_within(wait::FOR_A_SERVER, "transactions commit", || {
                let is_there = transactions.load(Relaxed) >= goal || writing.is_finished();
                is_there.then_some(()).ok_or(String::new())
            });
        };
        for broker in &mut brokers {
            wait_for_commits();
            broker.kill();
            wait_for_commits();
            broker.start_again();
            broker.wait_until_in_sync();
        }
        is_over.store(true, Relaxed);
        writing.join().unwrap()
    });

    let read = committed_numbers(&brokers[0], &mut writer);
    let is_committed = |number: &usize| !unknown.contains(number) || read.binary_search(&(number * SIZE)).is_ok();
    let committed = (0..transactions.into_inner()).filter(is_committed);
    assert!(
        committed
            .flat_map(|number| number * SIZE..(number + 1) * SIZE)
            .eq(read.iter().copied())
    );
}

#[test]
fn no_record_is_lost_or_repeated_while_three_brokers_of_kafka_3_are_killed_in_turn() {
    brokers_are_killed_under_load(Release::Three);
}

#[test]
fn no_record_is_lost_or_repeated_while_three_brokers_of_kafka_4_are_killed_in_turn() {
    brokers_are_killed_under_load(Release::Four);
}
