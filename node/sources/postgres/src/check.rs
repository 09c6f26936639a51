//! This module tries a shard as a task would, changes nothing, and says how to mend what is missing.

use std::sync::Arc;

use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::Finding;

use crate::catalog::{Catalog, Table};
use crate::copy::require_readable;
use crate::slot::Slot;
use crate::start;
use crate::wire::{Connection, Host, Login, Mode, quote_table};

const DOING: &str = "read its settings";

pub async fn require_logical_wal(connection: &mut Connection) -> Result<()> {
    let [level] = connection.row(DOING, "SHOW wal_level").await?;
    if level == "logical" {
        return Ok(());
    }
    let fix = "ALTER SYSTEM SET wal_level = logical; and restart the server. On RDS, set rds.logical_replication to 1.";
    Err(Error::new(
        ErrorKind::Config,
        format!("{}: wal_level is {level}", connection.host.address),
        fix,
    ))
}

pub async fn check(login: &Arc<Login>, slot: &Slot, hosts: &[String]) -> Vec<Finding> {
    let (host, mut connection) = match start::find_primary(login, hosts).await {
        Ok(found) => found,
        Err(error) => return vec![Finding::fail("source", error)],
    };
    let mut findings = vec![Finding::ok(
        &*host.address,
        format!("PostgreSQL {} is the primary", connection.version),
    )];
    for address in hosts.iter().filter(|address| **address != *host.address) {
        let other = Host {
            login: login.clone(),
            address: address.as_str().into(),
        };
        findings.push(
            check_standby(&other)
                .await
                .unwrap_or_else(|error| Finding::warn(address, error.cause, error.fix)),
        );
    }
    let outcomes = [
        (
            "WAL",
            require_logical_wal(&mut connection)
                .await
                .map(|()| "wal_level is logical"),
        ),
        (
            "replication",
            host.connect(Mode::Replication).await.map(|_| "the role may replicate"),
        ),
    ];
    findings.extend(outcomes.map(|(subject, outcome)| {
        outcome.map_or_else(|error| Finding::fail(subject, error), |said| Finding::ok(subject, said))
    }));
    if let Err(error) = check_slot(&mut connection, slot, hosts.len() > 1, &mut findings).await {
        findings.push(Finding::fail("slot", error));
    }
    match Catalog::read(&mut connection).await {
        Ok(catalog) => check_tables(&catalog, &host, &mut findings),
        Err(error) => findings.push(Finding::fail("tables", error)),
    }
    findings
}

async fn check_standby(host: &Host) -> Result<Finding> {
    let mut connection = host.connect(Mode::Queries).await?;
    let sql = "SELECT pg_is_in_recovery(), current_setting('sync_replication_slots', true)";
    let [is_standby, synchronises] = connection.row(DOING, sql).await?;
    Ok(match (&*is_standby, &*synchronises) {
        ("t", "on") => Finding::ok(&*host.address, "it is a standby that synchronises slots"),
        ("t", _) => Finding::warn(
            &*host.address,
            "this standby does not synchronise slots, so after a failover the tables must be copied again",
            "From PostgreSQL 17, set sync_replication_slots and hot_standby_feedback on it. With Patroni, list the slot under `slots`.",
        ),
        _ => Finding::warn(
            &*host.address,
            "it is a primary too, and is not read",
            "List only one replica set for a shard.",
        ),
    })
}

async fn check_slot(
    connection: &mut Connection,
    slot: &Slot,
    has_standbys: bool,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    let sql = "SELECT current_setting('max_replication_slots')::int > (SELECT count(*) FROM pg_replication_slots),
        current_setting('synchronous_standby_names'), current_setting('synchronized_standby_slots', true) = ''";
    let [has_room, synchronous, may_outrun] = connection.row(DOING, sql).await?;
    let name = &slot.name;
    findings.push(match slot.state(connection).await? {
        None if has_room == "t" => Finding::ok("slot", format!("{name} is made at the first start")),
        None => Finding::fail(
            "slot",
            Error::new(
                ErrorKind::Blocked,
                "no replication slot is free",
                "Drop one that is not used, or raise max_replication_slots.",
            ),
        ),
        Some(state) => match start::require_fit(slot, &state) {
            Err(error) => Finding::fail("slot", error),
            Ok(()) if state.is_lost => {
                Finding::warn("slot", format!("{name} has lost its WAL"), ErrorKind::LogGap.advice())
            }
            Ok(()) if has_standbys && connection.version >= 17 && !state.survives_failover => Finding::warn(
                "slot",
                format!("{name} is not marked for failover"),
                "Let Tailrace make a slot of its own.",
            ),
            Ok(()) => Finding::ok(
                "slot",
                format!(
                    "{name} keeps {:.0} MB of WAL",
                    state.retained_bytes.unwrap_or(0.0) / 1e6
                ),
            ),
        },
    });
    if synchronous.contains('*') {
        let cause = "synchronous_standby_names holds *, so commits may wait for Tailrace's sink in place of a standby";
        findings.push(Finding::warn("standbys", cause, "Name the standbys in that setting."));
    }
    if has_standbys && may_outrun == "t" {
        let cause = "Tailrace may send changes that no standby has, and a failover would then stop the task";
        findings.push(Finding::warn(
            "standbys",
            cause,
            "List the standbys' slots in synchronized_standby_slots.",
        ));
    }
    Ok(())
}

fn check_tables(catalog: &Catalog, host: &Host, findings: &mut Vec<Finding>) {
    let publication = catalog
        .require_publication(false)
        .map_err(|_| catalog.require_publication(true));
    if let Err(Err(error)) = &publication {
        findings.push(Finding::fail("publication", error.clone()));
    }
    let count = findings.len();
    for table in catalog.tables.values() {
        let subject = format!("table {}", table.name());
        let problem = table.problem.clone().filter(|_| publication.is_ok());
        let failures = [problem, require_readable(table, host).err()];
        findings.extend(
            failures
                .into_iter()
                .flatten()
                .map(|error| Finding::fail(&subject, error.context(&subject))),
        );
        findings.extend(remark_on_key(table, host, &subject));
    }
    if catalog.tables.is_empty() {
        let cause = format!("no table of database {} matches source.tables", host.config().database);
        findings.push(Finding::warn(
            "tables",
            cause,
            "A pattern is SCHEMA.TABLE, as in \"public.*\".",
        ));
    } else if findings.len() == count && publication.is_ok() {
        findings.push(Finding::ok(
            "tables",
            format!("{} are published and can be read", catalog.tables.len()),
        ));
    }
}

fn remark_on_key(table: &Table, host: &Host, subject: &str) -> Option<Finding> {
    if table.key.is_empty() && host.config().needs_keys {
        let fix = "Give it a primary key that is not deferrable, or add it to source.exclude_tables.";
        return Some(Finding::warn(subject, "it has no key, which a mirror needs", fix));
    }
    if table.problem.is_none() && table.leaves.iter().any(|leaf| !leaf.has_identity) {
        let fix = table
            .identity_statements()
            .unwrap_or_else(|| "Give it a primary key.".into());
        return Some(Finding::warn(
            subject,
            "it is published without a replica identity, so the server refuses its updates and deletes",
            fix,
        ));
    }
    let lacking = table
        .leaves
        .iter()
        .filter(|leaf| table.relation.identity == 'f' && leaf.identity != 'f');
    let fix: String = lacking
        .map(|leaf| format!("ALTER TABLE {} REPLICA IDENTITY FULL; ", quote_table(&leaf.name())))
        .collect();
    (!fix.is_empty()).then(|| {
        Finding::warn(
            subject,
            "some of its partitions do not log whole old rows, so only keys are sent",
            fix.trim_end(),
        )
    })
}
