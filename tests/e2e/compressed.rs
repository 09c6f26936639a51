//! Transactions that MySQL has compressed.

use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::{MySql, Tailrace};

use crate::scene::{brief, small_table};

#[test]
fn a_large_compressed_transaction_is_held_whole_neither_before_nor_after_it_is_inflated() {
    let rows: u64 = if std::env::var_os("TAILRACE_LONG").is_some() {
        6400
    } else {
        2000
    };
    let inflated = rows * 64 * 1024;
    // The other tests of a shared server would have to read past it.
    let mysql = MySql::start();
    let (mut session, pipeline) = small_table(&mysql);
    let other = unique("other");
    mysql.create_database(&other).run("CREATE TABLE big (body MEDIUMBLOB)");
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.printed(1);
    let before = tailrace.process.usage().peak_bytes;

    // Half of each row is random, so the transaction also arrives as several full packets.
    let random = vec!["RANDOM_BYTES(1024)"; 32].join(", ");
    session.run(&format!(
        "SET binlog_transaction_compression = ON; BEGIN; INSERT INTO t VALUES (1, 1);
         INSERT INTO {other}.big SELECT CONCAT({random}, REPEAT('x', 32 * 1024)) FROM {};
         INSERT INTO t VALUES (2, 1); COMMIT; INSERT INTO t VALUES (3, 1)",
        numbers(rows)
    ));
    let logged = std::fs::metadata(mysql.binlog_file()).unwrap().len();
    assert!(
        (inflated / 2..inflated * 3 / 4).contains(&logged),
        "{logged} bytes were logged"
    );

    assert_eq!(
        Vec::from_iter(tailrace.printed(4).iter().map(brief)),
        ["r0", "c1", "c2", "c3"]
    );
    let growth = tailrace.process.usage().peak_bytes - before;
    assert!(growth < inflated / 4, "memory grew by {growth} bytes");
}
