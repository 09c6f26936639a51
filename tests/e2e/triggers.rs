//! DDL that changes rows is mended or shown, and DDL that does not costs nothing.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::{Kafka, MySql, Pipeline, Tailrace, wait};

use crate::scene::{Followed, brief, small_table};

/// A table's name, its column `v` and what follows it, `v` in the rows 1 and 2, and what is done to it (`#`).
type Case = (&'static str, &'static str, [&'static str; 2], &'static str);

const RANGES: &str =
    "INT) PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (2), PARTITION b VALUES LESS THAN MAXVALUE";
const LISTS: &str = "INT) PARTITION BY LIST (id) (PARTITION a VALUES IN (1, 2)";
const NUMBERS: [&str; 2] = ["1", "NULL"];

const HARMLESS: &[Case] = &[
    (
        "indexed",
        "INT",
        NUMBERS,
        "CREATE UNIQUE INDEX i ON # (v); DROP INDEX i ON #; ALTER TABLE # ENGINE=InnoDB COMMENT 'x'",
    ),
    (
        "added",
        "INT",
        NUMBERS,
        "ALTER TABLE # ADD n INT FIRST, ADD at TIMESTAMP, ALTER v SET DEFAULT 4",
    ),
    (
        "widened",
        "INT",
        NUMBERS,
        "ALTER TABLE # MODIFY id BIGINT, MODIFY v BIGINT UNSIGNED",
    ),
    (
        "lengthened",
        "CHAR(3)",
        ["'é '", "''"],
        "ALTER TABLE # MODIFY v VARCHAR(9) NOT NULL; ALTER TABLE # MODIFY v TEXT",
    ),
    (
        "relabelled",
        "ENUM('a', 'b')",
        ["'b'", "NULL"],
        "ALTER TABLE # MODIFY v ENUM('c', 'b', 'a')",
    ),
    (
        "unicode",
        "VARCHAR(3) CHARSET latin1",
        ["'é'", "'ß'"],
        "ALTER TABLE # CONVERT TO CHARACTER SET utf8mb4",
    ),
    (
        "merged",
        RANGES,
        NUMBERS,
        "ALTER TABLE # REORGANIZE PARTITION a, b INTO (PARTITION c VALUES LESS THAN MAXVALUE)",
    ),
    (
        "ensured",
        "INT",
        NUMBERS,
        "CREATE TABLE IF NOT EXISTS # (id INT); DROP TABLE IF EXISTS never; OPTIMIZE TABLE #",
    ),
];

const CHANGING: &[Case] = &[
    (
        "filled",
        "INT",
        NUMBERS,
        "ALTER TABLE # ADD tier INT NOT NULL DEFAULT 3",
    ),
    ("derived", "INT", NUMBERS, "ALTER TABLE # ADD g INT AS (id + 1)"),
    ("rounded", "DECIMAL(12,2)", ["1.50", "2"], "ALTER TABLE # MODIFY v INT"),
    ("spelt", "INT", NUMBERS, "ALTER TABLE # MODIFY v VARCHAR(11)"),
    (
        "zeroed",
        "INT",
        NUMBERS,
        "SET sql_mode = ''; ALTER TABLE # MODIFY v INT NOT NULL; SET sql_mode = DEFAULT",
    ),
    (
        "trimmed",
        "VARCHAR(3)",
        ["'a '", "NULL"],
        "ALTER TABLE # MODIFY v CHAR(3)",
    ),
    (
        "reordered",
        "SET('a', 'b')",
        ["'a,b'", "''"],
        "ALTER TABLE # MODIFY v SET('b', 'a')",
    ),
    (
        "latin",
        "VARCHAR(3)",
        ["'中'", "''"],
        "SET sql_mode = ''; ALTER TABLE # CONVERT TO CHARSET latin1; SET sql_mode = DEFAULT",
    ),
    ("renamed", "INT", NUMBERS, "ALTER TABLE # RENAME COLUMN v TO w"),
    ("recased", "INT", NUMBERS, "ALTER TABLE # MODIFY V INT"),
    (
        "rekeyed",
        "INT NOT NULL",
        ["7", "8"],
        "ALTER TABLE # DROP PRIMARY KEY, ADD UNIQUE (v)",
    ),
    ("cut", RANGES, NUMBERS, "ALTER TABLE # DROP PARTITION a"),
    (
        "unlisted",
        LISTS,
        NUMBERS,
        "ALTER TABLE # REORGANIZE PARTITION a INTO (PARTITION b VALUES IN (2))",
    ),
    ("emptied", "INT", NUMBERS, "ALTER TABLE # ENGINE=BLACKHOLE"),
    (
        "swapped",
        "INT",
        NUMBERS,
        "CREATE TABLE _#_new LIKE #; INSERT INTO _#_new VALUES (2, 5), (3, 5); RENAME TABLE # TO _#_old, _#_new TO #",
    ),
];

const ONLY_MARIADB: &[Case] = &[
    ("deduplicated", "INT", ["1", "1"], "ALTER IGNORE TABLE # ADD UNIQUE (v)"),
    (
        "remade",
        "INT",
        NUMBERS,
        "CREATE OR REPLACE TABLE # (id INT PRIMARY KEY, v INT) SELECT 2 id, 9 v",
    ),
    (
        "twice",
        "INT",
        NUMBERS,
        "SET binlog_alter_two_phase = ON; ALTER TABLE # ADD n INT DEFAULT 1; SET binlog_alter_two_phase = OFF",
    ),
];

/// This function returns the rows that a compacting reader keeps. A field that a record lacks counts as NULL.
fn fold(kafka: &Kafka, topic: &str) -> BTreeSet<String> {
    let latest: BTreeMap<_, _> = kafka
        .read(topic)
        .into_iter()
        .map(|it| (format!("{:?}", it.key), it.value))
        .collect();
    latest
        .values()
        .filter(|value| value["after"].is_object())
        .map(|value| without_nulls(&value["after"]))
        .collect()
}

fn without_nulls(row: &Value) -> String {
    let fields: BTreeMap<_, _> = row
        .as_object()
        .unwrap()
        .iter()
        .filter(|(_, value)| !value.is_null())
        .collect();
    json!(fields).to_string()
}

/// Each table's rows, as a new pipeline copies them.
fn copied(pipeline: &Pipeline) -> BTreeMap<String, BTreeSet<String>> {
    let mut tables = BTreeMap::<_, BTreeSet<_>>::new();
    for record in Tailrace::catch_up(pipeline).records() {
        let table = record["source"]["table"].as_str().unwrap().to_owned();
        tables.entry(table).or_default().insert(without_nulls(&record["after"]));
    }
    tables
}

/// This function returns the tables that are not streaming, as in "t diverged".
fn states(tailrace: &mut Tailrace) -> BTreeSet<String> {
    let tasks = tailrace.admin(&["tasks", "--json"]).json();
    let brief = |it: &Value| {
        let (_, table) = it["table"].as_str().unwrap().split_once('.').unwrap();
        format!("{table} {}", it["state"].as_str().unwrap())
    };
    tasks[0]["tables"].as_array().into_iter().flatten().map(brief).collect()
}

#[track_caller]
fn wait_for_states(tailrace: &mut Tailrace, expected: BTreeSet<String>) {
    wait::eventually("the tables have their states", || {
        let states = states(tailrace);
        if states == expected {
            Ok(())
        } else {
            Err(format!("{:?}", states.symmetric_difference(&expected)))
        }
    });
}

fn ddl_is_a_trigger_just_where_it_changes_rows(server: &MySql, changing: &[Case]) {
    let (kafka, database) = (Kafka::shared(), unique("ddl"));
    let mut session = server.create_database(&database);
    for (table, column, [first, second], _) in HARMLESS.iter().chain(changing) {
        session.run(&format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY, v {column}); INSERT INTO {table} VALUES (1, {first}), (2, {second})"
        ));
    }
    let pipeline = || Pipeline::new(&unique("p"), &database).from(&[server]);
    let (mended, before) = (pipeline().to(kafka), copied(&pipeline()));
    let mut manual = Tailrace::run(&pipeline().set("", "repair", "manual"));
    let mut auto = Tailrace::run(&mended);
    for tailrace in [&mut manual, &mut auto] {
        tailrace.wait_for_rows(2 * before.len() as u32);
        wait_for_states(tailrace, BTreeSet::new());
    }

    for (table, .., statements) in HARMLESS.iter().chain(changing) {
        session.run(&statements.replace('#', table));
    }
    wait_for_states(
        &mut manual,
        changing.iter().map(|(table, ..)| format!("{table} diverged")).collect(),
    );
    let after = copied(&pipeline());
    for (table, ..) in changing {
        let expected = after.get(*table).cloned().unwrap_or_default();
        assert!(
            before[*table] != expected || *table == "rekeyed",
            "{table} has not changed"
        );
        wait::eventually(&format!("{table} is mended"), || {
            let folded = fold(kafka, &mended.topic(table));
            if folded == expected {
                Ok(())
            } else {
                Err(format!("{folded:?}, not {expected:?}"))
            }
        });
    }
    wait_for_states(&mut auto, BTreeSet::new());
    assert!(
        kafka
            .read(&mended.topic("rekeyed"))
            .iter()
            .any(|record| record.value.is_null())
    );
    for (table, ..) in HARMLESS {
        assert_eq!(before[*table], after[*table], "{table}");
        assert_eq!(kafka.read(&mended.topic(table)).len(), 2, "{table}");
    }
}

#[test]
fn ddl_is_a_trigger_just_where_it_changes_rows_on_mysql() {
    ddl_is_a_trigger_just_where_it_changes_rows(MySql::shared(), CHANGING);
}

#[test]
fn ddl_is_a_trigger_just_where_it_changes_rows_on_mariadb() {
    // Debian's build has no BLACKHOLE unless it is installed.
    let common = CHANGING.iter().filter(|(table, ..)| *table != "emptied");
    ddl_is_a_trigger_just_where_it_changes_rows(
        MySql::shared_mariadb(),
        &Vec::from_iter(common.chain(ONLY_MARIADB).copied()),
    );
}

/// This function runs what gh-ost runs on table `t` before its cut-over.
fn start_ghost(session: &mut Session, alter: &str) {
    session.run(&format!(
        "drop /* gh-ost */ table if exists `_t_ghc`;
         create /* gh-ost */ table `_t_ghc` (id bigint unsigned auto_increment, hint varchar(64) charset ascii not null,
           value varchar(4096) charset ascii not null, primary key(id), unique key hint_uidx(hint)) auto_increment=256;
         create /* gh-ost */ table `_t_gho` like `t`; alter /* gh-ost */ table `_t_gho` {alter};
         insert /* gh-ost */ into `_t_ghc` (id, hint, value) values (2, 'state', 'GhostTableMigrated')"
    ));
}

const GHOST_COPY: &str = "insert /* gh-ost */ ignore into `_t_gho` (id, v) (select id, v from `t` lock in share mode)";
const GHOST_ATOMIC: &str =
    "create /* gh-ost */ table `_t_del` (id int auto_increment primary key) comment='ghost-cut-over-sentry';
    drop /* gh-ost */ table if exists `_t_del`; rename /* gh-ost */ table `t` to `_t_del`, `_t_gho` to `t`;
    drop /* gh-ost */ table if exists `_t_ghc`; drop /* gh-ost */ table if exists `_t_del`";
const GHOST_TWO_STEPS: &str = "alter /* gh-ost */ table `t` rename `_t_20260131093000_del`;
    alter /* gh-ost */ table `_t_gho` rename `t`; drop /* gh-ost */ table if exists `_t_ghc`";

/// This function runs what pt-online-schema-change runs on table `t` before its swap, when an earlier run has left a
/// `_t_new`.
fn start_percona(session: &mut Session, alter: &str) {
    let (database, definition) = (
        session.database(),
        session.rows("SHOW CREATE TABLE t").remove(0).remove(1),
    );
    let (table, shadow) = (format!("`{database}`.`t`"), format!("`{database}`.`__t_new`"));
    let replace = format!("REPLACE INTO {shadow} (`id`, `v`) VALUES (NEW.`id`, NEW.`v`)");
    let delete = format!("DELETE IGNORE FROM {shadow} WHERE {shadow}.`id` <=> OLD.`id`");
    session.run(&format!(
        "{}; ALTER TABLE {shadow} {alter};
         CREATE TRIGGER `pt_osc_t_del` AFTER DELETE ON {table} FOR EACH ROW {delete};
         CREATE TRIGGER `pt_osc_t_upd` AFTER UPDATE ON {table} FOR EACH ROW BEGIN {delete}; {replace}; END;
         CREATE TRIGGER `pt_osc_t_ins` AFTER INSERT ON {table} FOR EACH ROW {replace}",
        definition.replacen("`t`", &shadow, 1)
    ));
}

const PERCONA_COPY: &str =
    "INSERT LOW_PRIORITY IGNORE INTO `__t_new` (`id`, `v`) SELECT `id`, `v` FROM `t` LOCK IN SHARE MODE";
const PERCONA_SWAP: &str = "ANALYZE TABLE `__t_new`; RENAME TABLE `t` TO `_t_old`, `__t_new` TO `t`; DROP TABLE IF EXISTS `_t_old`;
    DROP TRIGGER IF EXISTS `pt_osc_t_del`; DROP TRIGGER IF EXISTS `pt_osc_t_upd`; DROP TRIGGER IF EXISTS `pt_osc_t_ins`";
const PERCONA_DROP_SWAP: &str = "SET foreign_key_checks = 0; DROP TABLE IF EXISTS `t`; RENAME TABLE `__t_new` TO `t`;
    DROP TRIGGER IF EXISTS `pt_osc_t_del`; DROP TRIGGER IF EXISTS `pt_osc_t_upd`; DROP TRIGGER IF EXISTS `pt_osc_t_ins`";

#[test]
fn a_tools_swap_that_changes_no_row_sends_nothing_and_stays_streaming_across_a_restart() {
    let kafka = Kafka::shared();
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(kafka).set("", "repair", "manual");
    session.run("CREATE TABLE _t_new (id INT PRIMARY KEY); INSERT INTO _t_new VALUES (1)");
    let (mut tailrace, mut expected) = (Tailrace::run(&pipeline), vec!["r0".to_owned()]);
    let mut insert = |session: &mut Session, tailrace: &mut Tailrace| {
        session.run(&format!("INSERT INTO t (id, v) VALUES ({}, 1)", expected.len()));
        expected.push(format!("c{}", expected.len()));
        wait::until("the row has come", || {
            kafka.read(&pipeline.topic("t")).len() >= expected.len()
        });
        assert_eq!(crate::scene::briefs(kafka, &pipeline.topic("t")), expected);
        wait_for_states(tailrace, BTreeSet::new());
    };
    tailrace.wait_for_rows(1);
    let [ghost, percona]: [fn(&mut Session, &str); 2] = [start_ghost, start_percona];
    for (start, alter, copy, swap) in [
        (ghost, "ADD n INT", GHOST_COPY, GHOST_ATOMIC),
        (ghost, "MODIFY v BIGINT, ADD INDEX (n)", GHOST_COPY, GHOST_TWO_STEPS),
        (percona, "DROP n", PERCONA_COPY, PERCONA_SWAP),
        (percona, "MODIFY id BIGINT NOT NULL", PERCONA_COPY, PERCONA_DROP_SWAP),
    ] {
        start(&mut session, alter);
        insert(&mut session, &mut tailrace);
        tailrace.process.kill();
        tailrace.start_again();
        insert(&mut session, &mut tailrace);
        session.run(&format!("{copy}; {swap}"));
        insert(&mut session, &mut tailrace);
    }
    assert!(
        ["_t_new", "__t_new", "_t_gho", "_t_ghc"]
            .iter()
            .all(|it| kafka.partitions(&pipeline.topic(it)).is_none())
    );

    start_ghost(&mut session, "ADD UNIQUE (v)");
    session.run(&format!("{GHOST_COPY}; {GHOST_ATOMIC}"));
    wait_for_states(&mut tailrace, ["t diverged".to_owned()].into());
}

#[test]
fn a_tools_swap_that_fills_a_column_sends_each_row_with_it() {
    let mut followed = Followed::start(MySql::shared());
    start_percona(&mut followed.session, "ADD tier INT NOT NULL DEFAULT 3");
    followed.session.run(&format!("{PERCONA_COPY}; {PERCONA_SWAP}"));
    let filled = wait::eventually("the row is sent again", || {
        followed
            .changes()
            .into_iter()
            .find(|change| brief(change) == "r0")
            .ok_or("it is not".into())
    });
    assert_eq!(filled["after"], json!({"id": 0, "v": 0, "tier": 3}));
}

#[test]
fn a_table_with_a_working_name_is_captured_only_without_its_table_and_under_that_tables_rules() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let database = session.database();
    let pipeline = pipeline.set("format", "exclude_columns", [format!("{database}.t.v")]);
    let pipeline = pipeline.set("source", "exclude_tables", [format!("{database}.secret")]);
    session.run(
        "CREATE TABLE _prices_new (id INT PRIMARY KEY) SELECT 1 id; CREATE TABLE _t_old (id INT PRIMARY KEY) SELECT 2 id, 7 v;
         CREATE TABLE _secret_old (id INT PRIMARY KEY) SELECT 3 id",
    );
    let folder = testbed::machine::scratch("data");
    let catch_up = || {
        let run = Tailrace::command(&[
            "run",
            &pipeline.file(),
            "--data-dir",
            folder.to_str().unwrap(),
            "--until-caught-up",
        ]);
        let records = run.succeeded().records();
        BTreeSet::from_iter(
            records
                .iter()
                .map(|it| format!("{} {}", it["source"]["table"].as_str().unwrap(), it["after"])),
        )
    };
    assert_eq!(
        catch_up(),
        [r#"_prices_new {"id":1}"#.to_owned(), r#"t {"id":0}"#.to_owned()].into()
    );

    session.run(
        "INSERT INTO _prices_new VALUES (4); DROP TABLE IF EXISTS _rates_del; CREATE TABLE _rates_del (id INT PRIMARY KEY);
         INSERT INTO _rates_del VALUES (5); DROP TABLE t",
    );
    let expected = [
        r#"_prices_new {"id":4}"#,
        r#"_rates_del {"id":5}"#,
        r#"_t_old {"id":2}"#,
    ];
    assert_eq!(catch_up(), expected.map(String::from).into());
    assert_eq!(catch_up(), BTreeSet::new());
}
