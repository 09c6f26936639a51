//! The demo's small database, whose rows change in ways that MySQL does not log.

use std::time::Instant;

use testbed::life::Replica;
use testbed::pipeline::shard_name;
use testbed::{Cluster, Kafka, MySql, Pipeline, Reader, wait};

const NAME: &str = "store";
const TABLES: [&str; 3] = ["carts", "customers", "orders"];

pub struct Store {
    pipeline: Pipeline,
}

impl Store {
    /// This function returns once the cluster has copied it.
    pub fn open(cluster: &mut Cluster) -> Self {
        let shards = MySql::shared_pair();
        for (server, [first, second, third]) in shards.iter().zip([["Ada", "Ben", "Cy"], ["Dee", "Eli", "Flo"]]) {
            server.create_database(NAME).run(&format!(
                "CREATE TABLE carts (id INT PRIMARY KEY, items INT);
                 CREATE TABLE customers (id INT PRIMARY KEY, name VARCHAR(20));
                 CREATE TABLE orders (id INT PRIMARY KEY, customer INT,
                   FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE);
                 INSERT INTO carts VALUES (1, 4), (2, 1);
                 INSERT INTO customers VALUES (1, '{first}'), (2, '{second}'), (3, '{third}');
                 INSERT INTO orders VALUES (10, 1), (11, 1), (12, 2), (13, 3)"
            ));
        }
        let store = Self {
            pipeline: Pipeline::new(NAME, NAME).from(&shards).to(Kafka::shared()),
        };
        cluster.apply(&store.pipeline);
        store.wait_until_equal();
        store
    }

    pub fn name(&self) -> &'static str {
        NAME
    }

    /// This method runs a statement on some shards, and prints the records that it leads to in one table's topic.
    pub fn change(&self, shards: &[usize], sql: &str, table: &str) {
        let topic = self.pipeline.topic(table);
        let (mut reader, start) = (Reader::from_now(Kafka::shared(), &topic), Instant::now());
        for &shard in shards {
            println!("{}> {sql};", shard_name(shard));
            MySql::shared_pair()[shard].run(&format!("USE {NAME}; {sql}"));
        }
        self.wait_until_equal();
        let seconds = start.elapsed().as_secs_f64();
        for record in reader.read_to_end().iter().filter(|record| !record.value.is_null()) {
            let (key, value) = (record.key.as_deref().expect("a key"), &record.value);
            println!("{topic}   op={} key={key} after={}", value["op"], value["after"]);
        }
        println!("After {seconds:.1} s, a reader of the topics found them equal to MySQL again.");
    }

    fn wait_until_equal(&self) {
        let (topics, shards) = (Replica::Topics(Kafka::shared()), MySql::shared_pair());
        for table in TABLES {
            wait::eventually("the topic equals its table", || {
                topics
                    .differences(&self.pipeline, &shards, table)
                    .first()
                    .map_or(Ok(()), |it| Err(it.to_string()))
            });
        }
    }
}
