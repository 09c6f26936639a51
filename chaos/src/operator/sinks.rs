//! This module reads each kind of sink with a reader that is not ours, and compares it with MySQL.

use testbed::lake::{Lake, LakeTable, Row, source_rows};
use testbed::life::{Difference, Replica};
use testbed::{Kafka, MySql, Pipeline};

use super::site::SHARDS;

const MANUAL: &str = include_str!("../../../docs/iceberg.md");

pub enum Sink {
    Topics,
    Mirror(Lake),
    Log(Lake),
}

impl Sink {
    pub fn differences(&self, pipeline: &Pipeline, shards: &[&MySql], table: &str) -> Vec<Difference> {
        let database = pipeline.database();
        let found = match self {
            Self::Topics => return Replica::Topics(Kafka::shared()).differences(pipeline, shards, table),
            Self::Mirror(lake) => lake.table(database, table).scan("true"),
            Self::Log(lake) => fold(&lake.table(database, table)),
        };
        let expected = source_rows(shards, database, table);
        let columns: Vec<_> = expected[0].keys().collect();
        let of_shard = |shard: &str| {
            let detail = match &found {
                Ok(found) => describe(&texts(&expected, shard, &columns), &texts(found, shard, &columns))?,
                Err(error) => format!("it cannot be read: {error:.200}"),
            };
            Some(Difference {
                table: table.into(),
                shard: shard.into(),
                detail,
            })
        };
        SHARDS.into_iter().filter_map(of_shard).collect()
    }

    /// This method deletes the topic or the Iceberg table. The result is false if it has not come back since the last
    /// time.
    pub fn delete(&self, pipeline: &Pipeline, table: &str) -> bool {
        match self {
            Self::Topics => Kafka::shared().start_deleting_topic(&pipeline.topic(table)),
            Self::Mirror(lake) | Self::Log(lake) => {
                let table = lake.table(pipeline.database(), table);
                table.scan("true").map(|_| table.drop_table()).is_ok()
            }
        }
    }
}

/// This function gives a log's present rows, by the query that the manual gives its readers.
fn fold(log: &LakeTable) -> Result<Vec<Row>, String> {
    let query = MANUAL
        .split("```sql\n")
        .nth(1)
        .and_then(|rest| rest.split("```").next());
    log.query(&query.expect("the manual has a query").replace("shop.orders", "t"))
}

fn texts(rows: &[Row], shard: &str, columns: &[&String]) -> Vec<String> {
    let text = |row: &Row| serde_json::json!(columns.iter().map(|name| row.get(*name)).collect::<Vec<_>>()).to_string();
    let mut texts: Vec<_> = rows.iter().filter(|row| row["_shard"] == shard).map(text).collect();
    texts.sort();
    texts
}

/// Both lists are sorted.
fn describe(source: &[String], sink: &[String]) -> Option<String> {
    let only_in = |own: &[String], other: &[String]| {
        let rows: Vec<_> = own.iter().filter(|row| other.binary_search(row).is_err()).collect();
        format!(
            "{} rows, of which {} are only there, such as {:?}",
            own.len(),
            rows.len(),
            rows.first()
        )
    };
    (source != sink).then(|| {
        format!(
            "the source has {}; the sink has {}",
            only_in(source, sink),
            only_in(sink, source)
        )
    })
}
