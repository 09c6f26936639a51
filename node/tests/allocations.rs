//! This module counts what it takes to read a real binlog and to encode it. A count, unlike a time, is the same on a
//! busy machine.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tailrace_connector::{
    BatchSender, Format, FormatContext, FormatType, MemoryPool, PendingBatch, Requirements, SourceConnector,
    SourceEntry, TaskContext, TaskSettings,
};
use tailrace_format_debezium::DebeziumConfig;
use tailrace_format_dms::DmsConfig;
use tailrace_source_mysql::MysqlConfig;
use testbed::mysql::{MySql, PASSWORD, USER, numbers};
use tokio::sync::{Semaphore, watch};

const COLUMNS: &str = "id INT PRIMARY KEY, n BIGINT, price DECIMAL(12,2), ratio DOUBLE, name VARCHAR(80), raw VARBINARY(16),
    day DATE, at DATETIME(6), seen TIMESTAMP NULL, span TIME, state ENUM('new','paid'), tags SET('a','b'), details JSON";
const VALUES: &str = r#"n, n / 7, n / 3e0, CONCAT('Zoë "', n, '" 🙂'), RANDOM_BYTES(16), CURDATE(), NOW(6), NOW(), CURTIME(),
    'new', 'a,b', JSON_OBJECT('n', n, 'list', JSON_ARRAY('x\ty', 1.5e0, NULL))"#;

/// This function counts the allocations and the changes of a pipeline that reads the whole binlog.
fn spent(server: &MySql, format: &dyn Format) -> (u64, u64) {
    let settings = json!({"type": "mysql", "user": USER, "password": PASSWORD, "tables": ["d.*"], "start": "earliest"});
    let source = Arc::new(serde_json::from_value::<MysqlConfig>(settings).unwrap()).source("s1");
    let task_settings = watch::Sender::new(TaskSettings {
        hosts: vec![server.address()],
        ..TaskSettings::default()
    });
    let (sender, mut batches) = BatchSender::new(Arc::new(TaskContext {
        task_settings: task_settings.subscribe(),
        // Batches are then cut by their size alone.
        requirements: Arc::new(Requirements {
            linger: Some(Duration::from_secs(3600)),
            ..format.requirements()
        }),
        cluster: String::new(),
        is_owner: true,
        is_transient: false,
        follows_cascades: true,
        schema_provider: None,
        progress: Arc::default(),
        memory: MemoryPool::new(64 << 20).share(),
        throttles: Default::default(),
        connecting: Arc::new(Semaphore::new(1)),
        spill_dir: std::env::temp_dir(),
    }));
    let (mut encoder, mut changes) = (format.encoder("s1"), 0);
    let encode = async {
        while let Some(PendingBatch { batch, ack }) = batches.recv().await {
            assert!(encoder.encode(&batch).unwrap().records.len() >= batch.changes.len());
            changes += batch.changes.len() as u64;
            if ack.catches_up() {
                return;
            }
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let counted = allocation_counter::measure(|| {
        runtime.block_on(async {
            tokio::select! {
                Err(error) = source.capture(None, &sender) => panic!("{error}"),
                () = encode => {}
            }
        })
    });
    (counted.count_total, changes)
}

#[test]
fn a_row_costs_no_allocation_and_a_transaction_only_the_drivers() {
    let _ = tailrace_source_mysql::crypto_provider().install_default();
    let server = MySql::start();
    let mut session = server.create_database("d");
    session.run(&format!(
        "CREATE TABLE t ({COLUMNS}); INSERT INTO t SELECT 0, {VALUES} FROM {}",
        numbers(1)
    ));
    let source = SourceEntry::of::<MysqlConfig>().description;
    let context = FormatContext {
        database: None,
        pipeline: "p",
        source,
        mappings: None,
        needs_sequences: false,
    };
    let debezium = DebeziumConfig::default().build(context).unwrap();
    let dms = DmsConfig::default().build(context).unwrap();
    let formats: [&dyn Format; 2] = [&*debezium, &*dms];
    // The first connection also reads what all later ones share.
    spent(&server, &*debezium);
    let mut so_far = formats.map(|format| spent(&server, format));
    let mut assert_each_change_costs_at_most = |limit: f64, changes: u64| {
        for (format, earlier) in formats.into_iter().zip(&mut so_far) {
            let now = spent(&server, format);
            assert_eq!(now.1 - earlier.1, changes);
            let each = (now.0 as f64 - earlier.0 as f64) / changes as f64;
            println!("{each:.2} allocations for each change");
            assert!(
                each <= limit,
                "{each:.2} allocations for each change, where {limit} are allowed"
            );
            *earlier = now;
        }
    };

    // The driver allocates for each event, which holds 8 kB of rows.
    session.run(&format!("INSERT INTO t SELECT n, {VALUES} FROM {}", numbers(5000)));
    session.run("UPDATE t SET n = -n, state = 'paid' WHERE id > 0; DELETE FROM t WHERE id > 0");
    assert_each_change_costs_at_most(0.25, 15_000);

    // Here each change takes five events.
    session.run(&"UPDATE t SET n = n + 1;".repeat(2000));
    assert_each_change_costs_at_most(21.5, 2000);
}
