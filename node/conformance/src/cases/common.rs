//! Both sources and sinks must pass these cases.

use tailrace_connector::{TaskStats, Verdict};
use tailrace_runtime::{Scope, check};

use crate::node::new_runtime;
use crate::{Harness, SinkFixture, SourceFixture, Workload};

/// The limit draws a copy out, so that writes and kills fall inside it.
const SLOWLY: &str = "[limits]\nrows_per_second = 1000";

pub fn a_copy_under_writes_ends_equal<Source: SourceFixture, Sink: SinkFixture>() {
    let mut harness = Harness::<Source, Sink>::create();
    harness.more_settings = SLOWLY.into();
    harness.start();
    harness.write_until("the task has caught up", |stats| stats.caught_up);
    let copied = harness.workload.last_version();
    harness.write_random(50);
    harness.expect_delivery_after(copied);
}

pub fn each_keys_changes_keep_their_order<Source: SourceFixture, Sink: SinkFixture>() {
    let mut harness = Harness::<Source, Sink>::create();
    harness.start_streaming();
    let copied = harness.workload.last_version();
    for _ in 0..4 {
        harness.write(|workload| workload.hot_edits(30));
    }
    harness.expect_delivery_after(copied);
}

/// One kill comes just after rows were read, and one just after some were acknowledged. Both come in the copy and again
/// in the stream.
pub fn kills_lose_nothing<Source: SourceFixture, Sink: SinkFixture>() {
    let counts: [fn(&TaskStats) -> u64; 2] = [|stats| stats.rows_in, |stats| stats.rows_out];
    let kill_twice = |harness: &mut Harness<Source, Sink>| {
        for count in counts {
            let point = count(&harness.stats()) + harness.workload.pick(1..=90);
            harness.write_until("the point of the kill is reached", |stats| count(stats) >= point);
            harness.kill();
            harness.write_random(10);
            harness.start();
        }
    };
    let mut harness = Harness::<Source, Sink>::create();
    harness.more_settings = SLOWLY.into();
    harness.start();
    kill_twice(&mut harness);
    harness.expect_delivery_after(harness.workload.last_version());

    let copied = harness.workload.last_version();
    kill_twice(&mut harness);
    harness.expect_delivery_after(copied);
}

/// A stop stores a checkpoint, so even a sink that may repeat changes gets only the new ones.
pub fn a_restart_goes_on_from_the_checkpoint<Source: SourceFixture, Sink: SinkFixture>() {
    let mut harness = Harness::<Source, Sink>::create();
    harness.start_streaming();
    let copied = harness.workload.last_version();
    let rows_before = harness.stats().rows_in;
    harness.write_random(30);
    harness.wait_for("the edits are read", |harness| {
        harness.stats().rows_in >= rows_before + 30
    });
    harness.stop();

    harness.write_random(20);
    harness.start();
    harness.expect_delivery_after(copied);
    harness.wait_for("the new edits are acknowledged", |harness| {
        harness.stats().rows_out >= 20
    });
    assert_eq!(
        harness.stats().rows_out,
        20,
        "the second task has sent rows that the first had read"
    );
}

pub fn a_new_column_arrives<Source: SourceFixture, Sink: SinkFixture>() {
    let mut harness = Harness::<Source, Sink>::create();
    harness.start_streaming();
    let copied = harness.workload.last_version();
    harness.write_random(30);
    harness.write(Workload::add_note);
    harness.write_random(30);
    harness.expect_delivery_after(copied);
}

pub fn a_truncate_empties_the_table_or_diverges_it<Source: SourceFixture, Sink: SinkFixture>() {
    let mut harness = Harness::<Source, Sink>::create();
    harness.start_streaming();
    harness.write_random(30);
    harness.write(Workload::truncate);
    harness.write_random(30);
    harness.expect_equal_or_diverged();
}

pub fn check_passes<Source: SourceFixture, Sink: SinkFixture>() {
    let harness = Harness::<Source, Sink>::create();
    let findings = new_runtime().block_on(check(&harness.pipeline(), Scope::Whole));
    assert!(
        findings.len() >= 3,
        "the file, the source and the sink must each have a finding: {findings:#?}"
    );
    assert!(
        findings.iter().all(|finding| finding.verdict != Verdict::Fail),
        "check fails: {findings:#?}"
    );
}
