//! A purge drops PostgreSQL's slots at once, and says which it could not reach.

use testbed::machine::unique;
use testbed::{Cluster, Kafka, Postgres, Proxy, wait};

use super::{items, purge, stored_state, wait_until_streaming};

#[test]
fn a_retired_shard_s_slot_goes_at_once_and_one_whose_server_is_gone_is_named_until_it_is_forgotten() {
    let (server, mut cluster) = (Postgres::shared(), Cluster::start(1));
    let mut session = server.create_database(&unique("db"));
    session.run(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); CREATE PUBLICATION tailrace FOR ALL TABLES",
    );
    let proxies = [(); 2].map(|()| Proxy::to(&server.address()));
    let first = server.pipeline(&unique("p"), &session.database).to(Kafka::shared());
    let pipeline = &first.shard("s1", &[proxies[0].address()]);
    let mut slots = || {
        let names = session.rows("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()");
        Vec::from_iter(names.concat())
    };
    cluster.apply(&pipeline.clone().shard("s2", &[proxies[1].address()]));
    wait_until_streaming(&mut cluster, pipeline, 2);
    cluster.apply(pipeline);
    wait_until_streaming(&mut cluster, pipeline, 1);

    purge(&mut cluster, pipeline, &["--shard", "s2", "--dry-run"]).succeeded();
    assert_eq!(slots().len(), 2);
    let purged = purge(&mut cluster, pipeline, &["--shard", "s2", "--yes"]).succeeded();
    assert_eq!(items(&purged, "removed", "rows of table public.t"), ["1"]);
    let [remaining] = &slots()[..] else { panic!("{purged}") };
    assert!(remaining.contains("_s1_"), "{remaining}");

    proxies[0].set_refusing(true);
    cluster.admin(&["delete", pipeline.name()]).succeeded();
    let purged = purge(&mut cluster, pipeline, &["--yes"]);
    assert_eq!(purged.status.code(), Some(4), "{purged}");
    assert!(
        items(&purged, "left", "slot of shard s1")[0].contains(remaining),
        "{purged}"
    );
    assert!(stored_state(&mut cluster).contains(&proxies[0].address()));
    let forgotten = purge(&mut cluster, pipeline, &["--yes", "--forget"]);
    assert_eq!(items(&forgotten, "left", "slot").len(), 1, "{forgotten}");
    wait::until("the cluster has forgotten the server", || {
        !stored_state(&mut cluster).contains(&proxies[0].address())
    });
    session.run(&format!("SELECT pg_drop_replication_slot('{remaining}')"));
}
