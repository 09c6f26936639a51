//! This module translates Debezium's MySQL, MariaDB and PostgreSQL connectors.

mod columns;
mod postgres;
mod routes;
mod source;
mod transforms;

pub use routes::share_topics;

use crate::input::Job;
use crate::report::Verdict;
use crate::translation::{Translation, choice, flag, list, number, text};
use crate::{Options, client, connect};

const NOT_NEEDED: &[(&str, &str)] = &[
    (
        "schema.history.* database.history* ddl.parser.type resolve.create.table.like.schema",
        "there is no schema history",
    ),
    (
        "database.server.id database.server.id.offset",
        "each connection takes a random id above 2^30",
    ),
    (
        "max.batch.size max.queue.* poll.* queue.provider.type *.fetch.size min.row.count.to.stream.results \
         binlog.buffer.size topic.cache.size",
        "a node's --memory bounds all buffers",
    ),
    (
        "snapshot.locking.* snapshot.lock.timeout.ms snapshot.max.threads* legacy.snapshot.max.threads snapshot.delay.ms \
         snapshot.tables.order.by.row.count snapshot.new.tables streaming.delay.ms incremental.snapshot.* read.only",
        "the copy takes no locks and runs beside the log; [source.copy] tunes it",
    ),
    (
        "connect.* binlog.net.* use.nongraceful.disconnect retriable.restart.connector.wait.ms database.query.timeout.ms \
         connection.validation.timeout.ms executor.shutdown.timeout.ms database.connectTimeout database.socketTimeout",
        "a silent connection is replaced after source.read_timeout",
    ),
    (
        "database.jdbc.driver database.protocol *.allowPublicKeyRetrieval *.characterEncoding \
         *.useUnicode database.dbname",
        "there is no JDBC driver",
    ),
    (
        "*.connectionTimeZone *.serverTimezone",
        "a TIMESTAMP is always read as UTC",
    ),
    (
        "event.*.failure.handling.mode inconsistent.schema.handling.mode",
        "a task stops rather than skip a change that it cannot read",
    ),
    ("enable.time.adjuster", "years stay as they are stored"),
    ("extended.headers.enabled", "there are no __debezium.context headers"),
    ("include.schema.comments", "schemas hold no comments"),
    ("unavailable.value.placeholder", "rows are always whole"),
    (
        "notification.* custom.metric.tags custom.sanitize.pattern statistics.metrics.enabled guardrail.* openlineage.*",
        "Tailrace has metrics and a status of its own",
    ),
    ("topic.creation.enable", "missing topics are created"),
];

const FIXED: &[(&str, &str)] = &[
    ("include.query", "false"),
    ("skip.messages.without.change", "false"),
    ("table.ignore.builtin", "true"),
    ("schema.name.adjustment.mode", "none"),
    ("field.name.adjustment.mode", "none"),
    ("sanitize.field.names", "false"),
    ("gtid.ignore.on.recovery", "false"),
    ("topic.delimiter", "."),
    ("topic.naming.strategy", "io.debezium.schema.DefaultTopicNamingStrategy"),
    ("topic.heartbeat.prefix", "__debezium-heartbeat"),
    ("heartbeat.topics.prefix", "__debezium-heartbeat"),
    ("topic.transaction", "transaction"),
    ("snapshot.query.mode", "select_all"),
];

const REFUSED: &[(&str, &str)] = &[
    (
        "snapshot.select.statement.overrides* snapshot.include.collection.list",
        "a copy reads all rows of each captured table",
    ),
    (
        "signal.*",
        "signals would go unanswered, and the signal table is no longer captured unless the lists name it. Have \
         whatever sends them run `tailrace copy`, and --unset 'signal.*'",
    ),
    (
        "heartbeat.action.query",
        "Tailrace never writes to the source, so the table of this query would go quiet. The position needs no such \
         writes; move whatever watches them to tailrace_lag_seconds, and --unset it",
    ),
    (
        "gtid.source.*",
        "the changes of every server in the binlog are captured",
    ),
    (
        "database.ssl.keystore* database.ssl.truststore*",
        "--unset it, and name PEM files in [source.tls]",
    ),
    ("converters post.processors", "Tailrace runs no Java classes"),
    (
        "topic.creation.*",
        "all new topics get the same settings; create those that differ yourself, and --unset it",
    ),
];

pub fn translate(translation: &mut Translation, job: &Job, options: &Options) {
    source::translate(translation, job, options);
    translation.repair_manually();
    format(translation);
    if job.is_mariadb() {
        translation.set("format.connector", "mariadb");
    }
    columns::translate(translation);
    transforms::translate(translation);
    sink(translation, options);
    connect::remaining(translation);
    for (key, only) in FIXED {
        translation.fixed(key, only);
    }
    translation.not_needed(NOT_NEEDED);
    translation.not_needed(&[("gtid.source.filter.dml.events", "no server's changes are left out")]);
    translation.refuse_all(REFUSED);
    connect::worker(translation, "producer");
}

fn format(translation: &mut Translation) {
    let prefix = translation.first_present(&["topic.prefix", "database.server.name"]);
    if let Some(prefix) = translation.require(&prefix, routes::PREFIX) {
        translation.set(routes::PREFIX, prefix);
    }
    translation.not_needed(&[("database.server.name", "topic.prefix has taken its place")]);
    for part in ["key", "value"] {
        let path = format!("format.{part}_schemas");
        match connect::converter(translation, part, &path) {
            Some(has_schemas) => translation.set(&path, has_schemas),
            None => translation.refuse(
                &format!("{part}.converter"),
                "it is left to the worker, and decides the records' bytes; add the worker's file, or give it with --set",
            ),
        }
    }
    let same = |name| (name, name);
    translation.map_setting(
        "decimal.handling.mode",
        "format.decimals",
        choice(&["precise", "double", "string"].map(same)),
    );
    translation.map_setting(
        "bigint.unsigned.handling.mode",
        "format.unsigned_bigints",
        choice(&["long", "precise"].map(same)),
    );
    // Each connector's default is `adaptive` in a pipeline.
    let is_postgres = translation.is_postgres();
    let adaptive: &[_] = if is_postgres {
        &[same("adaptive"), same("adaptive_time_microseconds")]
    } else {
        &[("adaptive_time_microseconds", "adaptive")]
    };
    let fixed = [
        same("connect"),
        same("microseconds"),
        same("nanoseconds"),
        same("isostring"),
    ];
    let times = [adaptive, &fixed].concat();
    translation.map_setting("time.precision.mode", "format.times", choice(&times));
    let binary = [
        same("bytes"),
        same("base64"),
        ("base64-url-safe", "base64_url_safe"),
        same("hex"),
    ];
    translation.map_setting("binary.handling.mode", "format.binary", choice(&binary));
    translation.map_setting("skipped.operations", "format.skip", |operations| {
        let operation = choice(&[("c", "insert"), ("u", "update"), ("d", "delete"), ("t", "truncate")]);
        list(operations)
            .iter()
            .filter(|it| *it != "none")
            .map(|it| operation(it))
            .collect::<Result<Vec<_>, _>>()
    });
    translation.map_setting("tombstones.on.delete", "format.tombstones", flag);
    translation.map_setting("provide.transaction.metadata", "format.transactions", flag);
    // The connector's keys stay as they are.
    translation.set("format.shard_key_field", false);
    if !is_postgres {
        translation.set("format.schema_changes", true);
        translation.map_setting("include.schema.changes", "format.schema_changes", flag);
    }
    if let Some(millis @ 1..) = translation.parsed("heartbeat.interval.ms", "format.heartbeat_interval", number) {
        translation.set("format.heartbeat_interval", format!("{millis}ms"));
    }
}

fn sink(translation: &mut Translation, options: &Options) {
    translation.set("sink.type", "kafka");
    let brokers = [
        "producer.override.bootstrap.servers",
        "worker:producer.bootstrap.servers",
        "worker:bootstrap.servers",
        "schema.history.internal.kafka.bootstrap.servers",
        "database.history.kafka.bootstrap.servers",
    ];
    connect::brokers(translation, options, &brokers, "sink.brokers");
    client::translate(translation, &["producer.override.", "worker:producer."], "sink");
    for (key, name) in translation.under("topic.creation.default.") {
        match name.as_str() {
            _ if translation.get(&key) == Some("-1") && ["partitions", "replication.factor"].contains(&&*name) => {
                translation.record(&key, Verdict::NotNeeded, "the broker's default applies");
            }
            "partitions" => translation.map_setting(&key, "sink.topics.partitions", number),
            "replication.factor" => translation.map_setting(&key, "sink.topics.replication", number),
            "include" | "exclude" => translation.record(&key, Verdict::NotNeeded, "Connect ignores it"),
            _ => translation.map_setting(&key, &format!("sink.topics.settings/{name}"), text),
        }
    }
}
