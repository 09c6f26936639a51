//! The ways to alter a table: directly, or by the statements that gh-ost and pt-online-schema-change send.

use rand::rngs::StdRng;

use super::console::Console;
use super::table::Table;

#[derive(Clone, Copy)]
pub enum Tool {
    Direct,
    GhOst,
    PtOsc,
}

/// These are the rows that are updated after the tool has copied them.
const BUSY_IDS: &str = "BETWEEN 4 AND 6";

impl Tool {
    pub fn alter(self, console: &mut Console, before: &Table, clause: &str, after: &Table, random: &mut StdRng) {
        let kept = after.writable();
        let shared: Vec<_> = before
            .writable()
            .into_iter()
            .filter(|column| kept.contains(column))
            .collect();
        match self {
            Self::Direct => console.run(&format!("ALTER TABLE {} {clause}", before.name)),
            Self::GhOst => gh_ost(console, before, clause, &shared, random),
            Self::PtOsc => pt_osc(console, before, clause, &shared, random),
        }
    }
}

fn gh_ost(console: &mut Console, before: &Table, clause: &str, shared: &[&str], random: &mut StdRng) {
    let (Table { name, id, .. }, database, columns) = (before, console.database.clone(), shared.join(", "));
    let table = format!("`{database}`.`{name}`");
    let [changelog, ghost, old] = ["ghc", "gho", "del"].map(|suffix| format!("`{database}`.`_{name}_{suffix}`"));
    let state = |value: &str| {
        format!(
            "insert /* gh-ost */ into {changelog} (id, hint, value) values (NULLIF(2, 0), 'state', '{value}')
             on duplicate key update last_update=NOW(), value=VALUES(value)"
        )
    };
    let statements = [
        format!("drop /* gh-ost */ table if exists {changelog}"),
        format!(
            "create /* gh-ost */ table {changelog} (
               id bigint unsigned auto_increment,
               last_update timestamp not null DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP,
               hint varchar(64) charset ascii not null, value varchar(4096) charset ascii not null,
               primary key(id), unique key hint_uidx(hint)
             ) auto_increment=256 comment='gh-ost changelog'"
        ),
        format!("create /* gh-ost */ table {ghost} like {table}"),
        format!("alter /* gh-ost */ table {ghost} {clause}"),
        state("GhostTableMigrated"),
        format!(
            "insert /* gh-ost {table} */ ignore into {ghost} ({columns})
             (select {columns} from {table} lock in share mode)"
        ),
        before.update(BUSY_IDS, random),
        format!(
            "replace /* gh-ost {table} */ into {ghost} ({columns}) select {columns} from {table} where {id} {BUSY_IDS}"
        ),
        format!(
            "create /* gh-ost */ table {old} (id int auto_increment primary key) engine=InnoDB
             comment='ghost-cut-over-sentry'"
        ),
        state("AllEventsUpToLockProcessed:1"),
        format!("lock /* gh-ost */ tables {table} write, {old} write"),
        format!("drop /* gh-ost */ table if exists {old}"),
        "unlock /* gh-ost */ tables".into(),
        format!("rename /* gh-ost */ table {table} to {old}, {ghost} to {table}"),
        format!("drop /* gh-ost */ table if exists {changelog}"),
        format!("drop /* gh-ost */ table if exists {old}"),
    ];
    statements.iter().for_each(|statement| console.run(statement));
}

fn pt_osc(console: &mut Console, before: &Table, clause: &str, shared: &[&str], random: &mut StdRng) {
    let (Table { name, id, .. }, database, columns) = (before, console.database.clone(), shared.join(", "));
    let table = format!("`{database}`.`{name}`");
    let [new, old] = ["new", "old"].map(|suffix| format!("`{database}`.`_{name}_{suffix}`"));
    let values: Vec<_> = shared.iter().map(|column| format!("NEW.`{column}`")).collect();
    let replace = format!("REPLACE INTO {new} ({columns}) VALUES ({})", values.join(", "));
    let same_id = format!("{new}.`{id}` <=> OLD.`{id}`");
    let triggers = [
        ("del", "DELETE", format!("DELETE IGNORE FROM {new} WHERE {same_id}")),
        (
            "upd",
            "UPDATE",
            format!("DELETE IGNORE FROM {new} WHERE !(OLD.`{id}` <=> NEW.`{id}`) AND {same_id}; {replace}"),
        ),
        ("ins", "INSERT", replace),
    ];

    let definition = console.definition(name, &format!("{database}`.`_{name}_new"));
    console.run("SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO'");
    console.run(&definition);
    console.run(&format!("ALTER TABLE {new} {clause}"));
    for (suffix, event, body) in &triggers {
        console.run(&format!(
            "CREATE TRIGGER `pt_osc_{database}_{name}_{suffix}` AFTER {event} ON {table} FOR EACH ROW
             BEGIN DECLARE CONTINUE HANDLER FOR 1146 begin end; {body}; END"
        ));
    }
    console.run(&format!(
        "INSERT LOW_PRIORITY IGNORE INTO {new} ({columns}) SELECT {columns} FROM {table} LOCK IN SHARE MODE
         /*pt-online-schema-change 4711 copy table*/"
    ));
    console.run(&before.update(BUSY_IDS, random));
    console.run(&before.write(random));
    console.run(&format!("ANALYZE TABLE {new} /* pt-online-schema-change */"));
    console.run(&format!("RENAME TABLE {table} TO {old}, {new} TO {table}"));
    console.run(&format!("DROP TABLE IF EXISTS {old}"));
    for (suffix, ..) in &triggers {
        console.run(&format!(
            "DROP TRIGGER IF EXISTS `{database}`.`pt_osc_{database}_{name}_{suffix}`"
        ));
    }
    console.run("SET sql_mode = DEFAULT");
}
