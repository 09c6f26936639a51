//! Shards that were never one keep their key spaces on the server that they are merged into.

use testbed::{Cluster, Kafka, MySql, Tailrace};

use super::traffic::{ROWS, Traffic, tenant};
use super::{EVEN, ODD, assert_each_change_once, entry, wait_until_running, wait_until_verified, with_shards};

#[test]
#[ignore = "it starts servers of its own, so `./dev long` runs it"]
fn a_merge_of_two_key_spaces_lists_its_server_once_for_each_and_changes_no_key() {
    let (even, odd) = (MySql::start(), MySql::start());
    let traffic = Traffic::start("merge", [&even, &odd]);
    let pipeline = traffic.pipeline().to(Kafka::shared());
    let mut cluster = Cluster::start(1);
    let apart = with_shards(&pipeline, &[entry("s1", &even, &[], ""), entry("s2", &odd, &[], "")]);
    cluster.apply(&apart);
    traffic.run_once_copied(&[&pipeline]);
    let merged = traffic.replica_of_both([&even, &odd]);
    traffic.paused(|| wait_until_verified(&mut cluster, &pipeline, ROWS));

    let as_one = with_shards(&pipeline, &[entry("m", &merged, &["s1", "s2"], "")]);
    let refusal = cluster.admin(&["apply", &as_one.file(), "--no-check"]).failed();
    refusal.said(&["key space s2", "once for each key space"]);

    let first = entry("m1", &merged, &["s1", "s2"], EVEN);
    let second = entry("m2", &merged, &["s1", "s2"], ODD).replace(" }", ", key_space = 's2' }");
    cluster.apply(&with_shards(&pipeline, &[first, second]));
    wait_until_running(&mut cluster, &["m1", "m2"]);
    traffic.cut_over([&merged, &merged], &[&even, &odd]);
    traffic.wait_for_more();
    let counts = traffic.stop();
    wait_until_verified(&mut cluster, &pipeline, ROWS);
    let refusal = Tailrace::try_catch_up(&apart).failed();
    refusal.said(&["other shards have replaced it"]);
    assert_each_change_once(&pipeline, &counts, |id| ["s1", "s2"][tenant(id) as usize % 2]);
}
