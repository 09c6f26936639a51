//! A source must pass these cases. The memory sink drains it.

use tailrace_change::{Error, ErrorKind};
use tailrace_connector::{Requirements, SourceType};
use tailrace_coordinator::TaskState;
use url::Url;

use super::secrets::{self, SECRET};
use super::{BACKLOG_ROWS, SMALL_MEMORY};
use crate::memory::MemorySinkFixture;
use crate::node::new_runtime;
use crate::workload::FIRST_ROWS;
use crate::{Harness, SinkFixture, SourceFixture};

type SourceHarness<Source> = Harness<Source, MemorySinkFixture>;

fn has_table_source<Source: SourceFixture>(harness: &SourceHarness<Source>) -> bool {
    let (shard, _) = harness.shard();
    harness.pipeline().source.build(&shard).table_source().is_some()
}

pub fn it_has_no_table_source<Source: SourceFixture>() {
    let harness = SourceHarness::<Source>::create();
    assert!(
        !has_table_source(&harness),
        "the source can read tables, so its suite may not be `without_tables`"
    );
}

/// The sink stalls part of the way through, so the kill is sure to fall inside the copy.
pub fn a_copy_that_is_killed_goes_on_where_it_was<Source: SourceFixture>() {
    let mut harness = SourceHarness::<Source>::create();
    assert!(
        has_table_source(&harness),
        "the source cannot read tables, so its suite must be `without_tables`"
    );
    let store = harness.sink.store();
    store.stall_after(harness.workload.pick(10..=100) as usize);
    harness.start();
    harness.wait_for("the sink has stalled; the fixture's chunks may be too large", |_| {
        store.is_holding_commit()
    });
    harness.kill();
    let copied_rows = store.journal(&harness.table()).len();
    assert!(
        (1..FIRST_ROWS).contains(&copied_rows),
        "the kill was to cut the copy short, after {copied_rows} rows"
    );

    store.resume();
    let first_rows = harness.workload.last_version();
    harness.write_random(50);
    harness.start();
    harness.expect_delivery_after(first_rows);
}

pub fn a_damaged_sink_is_repaired<Source: SourceFixture>() {
    let mut harness = SourceHarness::<Source>::create();
    harness.start_streaming();
    harness.stop();
    harness.sink.store().damage(&harness.table());
    harness.start();
    harness.write_random(20);
    harness.expect_equal();
}

/// The task keeps its [`Source`](tailrace_connector::Source) through the restart, which a kill does not.
pub fn what_a_failed_commit_held_comes_again<Source: SourceFixture>() {
    let mut harness = SourceHarness::<Source>::create();
    harness.start_streaming();
    let copied = harness.workload.last_version();
    let store = harness.sink.store();
    store.stall_after(0);
    harness.write_random(50);
    harness.wait_for("the sink holds the edits", |_| store.is_holding_commit());
    store.fail_next_commit(Error::of(
        ErrorKind::Unavailable,
        "the store has dropped the connection",
    ));
    store.resume();
    harness.expect_delivery_after(copied);
    assert!(
        harness.status().report.restarts > 0,
        "the failure has not restarted the task"
    );
}

/// The backlog is there before the task starts, so a source that does not cut its batches sends all of it at once.
pub fn a_stalled_sink_holds_the_source_back<Source: SourceFixture>() {
    let mut harness = SourceHarness::<Source>::create();
    harness.start_streaming();
    harness.stop();
    let copied = harness.workload.last_version();
    harness.write(|workload| workload.large_inserts(BACKLOG_ROWS));

    let store = harness.sink.store();
    store.stall_after(0);
    harness.memory = SMALL_MEMORY;
    harness.start();
    harness.wait_for("the sink has stalled", |_| store.is_holding_commit());
    let bytes_read = harness.stats().bytes_in;
    assert!(
        bytes_read <= SMALL_MEMORY as u64,
        "the source has sent {bytes_read} bytes to a stalled sink"
    );

    store.resume();
    harness.expect_delivery_after(copied);
    let peak = harness.peak_memory();
    assert!(
        peak <= SMALL_MEMORY,
        "the task has held {peak} bytes, of a budget of {SMALL_MEMORY}"
    );
}

/// `LogGap` advises a second copy. A source that cannot copy has other advice, so any error that stops it will do.
pub fn a_purged_log_stops_the_task<Source: SourceFixture>() {
    let mut harness = SourceHarness::with_source(Source::create_for_purge);
    harness.start_streaming();
    harness.stop();
    harness.write_random(20);
    harness.source.purge_log();
    harness.write_random(20);

    harness.start();
    harness.wait_for("the task has failed", |harness| {
        harness.status().report.state == TaskState::Failed
    });
    let status = harness.status();
    assert_eq!(status.stats.rows_in, 0, "the task has read on past the gap");
    if has_table_source(&harness) {
        assert_eq!(
            status.report.error_kind,
            Some(ErrorKind::LogGap.name()),
            "{:?}",
            status.report.problem
        );
    }
}

/// A new leader asks again if it cannot tell whether the last one did.
pub fn a_shard_may_be_retired_twice<Source: SourceFixture>() {
    let mut harness = SourceHarness::<Source>::create();
    harness.start_streaming();
    harness.stop();
    harness.retire();
    harness.retire();
}

pub fn no_secret_is_shown<Source: SourceFixture>() {
    let harness = SourceHarness::<Source>::create();
    let section = harness.source.section_with_secret(SECRET);
    let file = section.map(|section| harness.file(&section, &harness.sink.section()));
    if let Some(file) = &file {
        harness.parse(file);
    }
    secrets::assert_hidden(
        harness.registry,
        &(harness.registry.sources[0].schema)(),
        file.as_deref(),
    );
}

pub fn init_writes_a_section_that_parses<Source: SourceFixture>() {
    let harness = SourceHarness::<Source>::create();
    let (form, url) = match (Source::Config::URL, harness.source.url()) {
        (Some(form), Some(url)) => (form, Url::parse(&url).expect("the fixture's URL is one")),
        (None, None) => return,
        _ => panic!("the fixture must give a URL exactly if its type has that form"),
    };
    let drafting = (form.init)(url.clone(), Requirements::default());
    let draft = new_runtime().block_on(drafting).expect("init takes the fixture's URL");
    assert!(
        url.password().is_none_or(|password| !draft.text.contains(password)),
        "init shows the password"
    );
    harness.parse(&harness.file(&draft.text, &harness.sink.section()));
}
