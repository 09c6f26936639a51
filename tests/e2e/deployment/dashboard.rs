//! The page on each node's port, in a real browser.

use testbed::machine::{self, unique};
use testbed::mysql::numbers;
use testbed::{Cluster, Load, MySql, Pipeline, Tailrace, wait};

use super::browser::Browser;
use super::tools::{curl, read};

const MARKUP: &str = "<img/src=x>&amp;\"'";

#[test]
fn the_dashboard_follows_a_cluster_through_a_copy_a_failure_a_drain_and_the_loss_of_its_quorum() {
    let servers = MySql::shared_pair();
    let mut load = Load::create("shop", &servers, 100);
    let flowing = load.pipeline_named("flowing").from(&servers);
    let database = unique("large");
    let rows = format!(
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t SELECT n FROM {}; ANALYZE TABLE t",
        numbers(20_000)
    );
    servers[0].create_database(&database).run(&rows);
    let slow = Pipeline::new("slow", &database)
        .from(&servers[..1])
        .set("limits", "rows_per_second", 50);
    let user = MARKUP.replace('\'', "''");
    servers[0].run(&format!(
        "SET sql_log_bin = 0; CREATE USER '{user}' IDENTIFIED BY 'another password'"
    ));
    let refused = Pipeline::new("refused", &database)
        .from(&servers[..1])
        .set("source", "user", MARKUP);

    let mut cluster = Cluster::start(2);
    cluster.add(MARKUP);
    wait::until("all three vote", || {
        cluster
            .list("nodes")
            .is_ok_and(|it| it.iter().all(|it| it["voter"] == true))
    });
    let (watched, browser) = (cluster.follower(), Browser::start());
    let home = format!("http://{}/", cluster.nodes[watched].address);
    browser.open(&home);
    browser.wait_for("main", &["no pipeline yet", "Nodes up 3 of 3"]);
    for pipeline in [&flowing, &slow, &refused] {
        cluster.apply(pipeline);
    }
    load.start();

    browser.wait_for(".tiles", &["Tasks running 3 of 4"]);
    browser.wait_for("#verdict", &["not healthy"]);
    browser.wait_for(
        "#zones",
        &["Zone a", "Zone b", &format!("Zone {MARKUP}"), "leader", "2 tasks"],
    );
    browser.wait_for("#copies", &["slow", "0 of 1 table on 1 shard"]);
    browser.wait_for("#problems", &["refused/s1", "Access denied", MARKUP, "Fix: "]);
    assert_eq!(
        (browser.count("#map svg a"), browser.count("#map svg .trouble")),
        (4, 1)
    );
    for chart in ["#throughput", "#lag"] {
        let has_risen =
            format!("(box => box.width > 0 && box.y < 100)(document.querySelector('{chart} .line').getBBox())");
        wait::until(&format!("{chart} has a line above zero"), || {
            browser.evaluate(&has_risen) == true
        });
    }
    assert_eq!(browser.count("img, script"), 0, "users' text became markup");
    assert_eq!(browser.evaluate("performance.getEntriesByType('resource').length"), 0);

    let backgrounds = ["light", "dark"].map(|scheme| {
        browser.prefer(scheme);
        browser.evaluate("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(backgrounds[0], backgrounds[1]);

    browser.click("#map a[href*=refused]");
    browser.wait_for("h1", &["pipeline refused"]);
    browser.wait_for(".tiles", &["0 of 1"]);
    browser.click("#hold");
    browser.submit("[name=find]", MARKUP);
    browser.wait_for("main", &[&format!("find {MARKUP}"), "No task matches"]);
    assert_eq!(browser.count("img, [http-equiv=refresh]"), 0);

    browser.open(&home);
    let drained = cluster.nodes[watched].address.clone();
    cluster.admin(&["drain", &drained]).succeeded();
    browser.wait_for("#moves", &[&drained, "its node was drained"]);

    cluster
        .nodes
        .iter_mut()
        .filter(|node| node.address != drained)
        .for_each(|node| node.kill());
    browser.wait_for(
        "main",
        &["cannot reach a leader", "a majority of its voters", "Throughput"],
    );
}

#[test]
fn ten_thousand_tasks_fit_on_one_screen_and_each_can_be_found() {
    // On a drained node none of them starts.
    let mut cluster = Cluster::start(1);
    let address = cluster.nodes[0].address.clone();
    cluster.admin(&["drain", &address]).succeeded();
    let host = [machine::dead_address()];
    cluster.apply(&(0..10_000).fold(Pipeline::new("wide", "shop"), |it, n| {
        it.shard(&format!("s{n:04}"), &host)
    }));

    let browser = Browser::start();
    browser.open(&format!("http://{address}/?refresh=off"));
    browser.wait_for("#problems", &["9,999 more", "no node can take it"]);
    let cells = "[...document.querySelectorAll('#map path')].flatMap(it => it.getAttribute('d').match(/M/g)).length";
    assert_eq!(browser.evaluate(cells), 10_000);
    assert!(
        browser
            .evaluate("document.querySelector('#map').offsetHeight")
            .as_u64()
            .unwrap()
            < 700
    );
    assert!(browser.count("*") < 2000);

    browser.submit("[name=find]", "s9876");
    browser.wait_for("#tasks", &["wide/s9876 unassigned"]);
}

#[test]
fn with_tls_the_dashboard_needs_a_token_or_a_certificate() {
    let tls = machine::scratch("certs").join("tls").display().to_string();
    Tailrace::command(&["certs", &tls]).succeeded();
    let cluster = Cluster::start_with(2, &["--tls-dir", &tls]);
    let (address, token) = (
        &cluster.nodes[1].address,
        read(format!("{tls}/reader.token")).trim().to_owned(),
    );
    let get = |options: &[&str]| curl(&[&[format!("https://{address}/").as_str()], options].concat());

    let (certificate, key) = (format!("{tls}/reader.pem"), format!("{tls}/reader.key"));
    for options in [
        &["--oauth2-bearer", &token][..],
        &["--cert", &certificate, "--key", &key],
    ] {
        assert!(get(options).unwrap().contains("Zone b"));
    }
    let as_user = format!("{token}:");
    let wrong: [&[&str]; 5] = [
        &[],
        &["--user", "me:0123456789abcdef"],
        &["--user", &as_user],
        &["--oauth2-bearer", &token[1..]],
        &["--header", "Authorization: Basic ?"],
    ];
    for options in wrong {
        let refusal = get(options).unwrap_err();
        assert!(refusal.contains("error: 401") && !refusal.contains("Zone"), "{refusal}");
    }

    let browser = Browser::start();
    browser.open(&format!("https://me:{token}@{address}/"));
    browser.wait_for("#zones", &["Zone a", "Zone b"]);
}
