//! A host that gets no more changes sends heartbeats like an idle one, so it has to be asked.
//!
//! Its replication may have stopped. Or it may have been retired, as by a blue/green switchover, which leaves it
//! running and read-only and gives its name to another server. Each probe makes a new connection, and so resolves the
//! name again.

use std::time::Duration;

use mysql_async::Row;
use mysql_async::prelude::Queryable;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::Progress;
use tokio::sync::watch;

use super::{Flavor, Health, Host, Server, Session, probe_unless};
use crate::config::Role;
use crate::executed_set::ExecutedSet;

/// A position that moves without output is sent every 5 s, so a shorter silence means nothing.
const QUIET: Duration = Duration::from_secs(8);
/// A host that takes writes is asked ever less often, down to once in this many quiet spells.
const MAX_SPELLS_BETWEEN_PROBES: u32 = 8;
const ACCESS_DENIED: u16 = 1227;

/// This function returns a row for each source that the host replicates from, or `None` if the account may not ask.
pub async fn replication_status(session: &mut Session, flavor: Flavor) -> Result<Option<Vec<Row>>> {
    let sql = match flavor {
        Flavor::Mariadb => "SHOW ALL REPLICAS STATUS",
        Flavor::Mysql if session.conn.server_version() < (8, 0, 22) => "SHOW SLAVE STATUS",
        Flavor::Mysql => "SHOW REPLICA STATUS",
    };
    let asking = async {
        match session.conn.query(sql).await {
            Err(mysql_async::Error::Server(refusal)) if refusal.code == ACCESS_DENIED => Ok(None),
            answer => answer.map(Some),
        }
    };
    session
        .host
        .within(
            session.host.login.config.read_timeout,
            "read its replication status",
            asking,
        )
        .await
}

pub fn status_refusal(host: &Host, flavor: Flavor) -> Error {
    let privilege = if flavor == Flavor::Mariadb {
        "REPLICA MONITOR"
    } else {
        "REPLICATION CLIENT"
    };
    Error::new(
        ErrorKind::Blocked,
        format!(
            "{}: the account may not read its replication status, so a stopped replica looks idle",
            host.address
        ),
        format!("GRANT {privilege} ON *.* TO {};", host.login.account()),
    )
}

fn is_stopped(channel: &Row) -> bool {
    let threads = [
        "Replica_IO_Running",
        "Replica_SQL_Running",
        "Slave_IO_Running",
        "Slave_SQL_Running",
    ];
    let mut states = threads
        .into_iter()
        .filter_map(|thread| channel.get_opt::<String, _>(thread)?.ok());
    states.any(|state| state != "Yes")
}

/// This function returns why a read-only host is getting no changes, if it says so.
async fn why_cut_off(server: &mut Server, progress: &Progress) -> Option<Error> {
    let flavor = server.flavor();
    let refusal = status_refusal(&server.host, flavor);
    let Some(channels) = replication_status(&mut server.session, flavor).await.ok()? else {
        progress.warn(refusal);
        return None;
    };
    progress.end_warning(&refusal.cause);
    let address = &server.host.address;
    if channels.iter().any(is_stopped) {
        let fix = "See SHOW REPLICA STATUS on it, and list the primary among the shard's hosts.";
        return Some(Error::new(
            ErrorKind::Unavailable,
            format!("{address} is a replica that is not replicating"),
            fix,
        ));
    }
    if channels.is_empty() && !server.info.settings.is_group_member() {
        let cause = format!("{address} is read-only and replicates from nowhere");
        let fix = "After a switchover, let this name lead to the new primary, or list that among the shard's hosts.";
        return Some(Error::new(ErrorKind::Unavailable, cause, fix));
    }
    None
}

/// This function keeps the task's progress informed while its host is quiet. It resolves if the host's name has passed
/// to a server with newer changes than the one with this `identity` has sent.
pub async fn watch_host(
    host: &Host,
    identity: &str,
    progress: &Progress,
    mut sent: watch::Receiver<ExecutedSet>,
) -> Error {
    let mut quiet_spells = 0u32;
    let mut is_doubted = false;
    loop {
        if tokio::time::timeout(QUIET, sent.changed()).await.is_ok() {
            quiet_spells = 0;
            is_doubted = false;
            progress.cut_off(None);
            // A busy log must not wake this with each batch.
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        }
        quiet_spells += 1;
        if !is_doubted && !quiet_spells.is_power_of_two() && !quiet_spells.is_multiple_of(MAX_SPELLS_BETWEEN_PROBES) {
            continue;
        }
        let most_age = QUIET * quiet_spells.min(MAX_SPELLS_BETWEEN_PROBES) / 2;
        let is_well = |health: &Health| health.identity == identity && health.role == Role::Primary;
        let mut server = match probe_unless(host, most_age, is_well).await {
            Ok(Some(server)) => server,
            Ok(None) => {
                is_doubted = false;
                progress.cut_off(None);
                continue;
            }
            // If the host does not answer, the stream will show it.
            Err(_) => continue,
        };
        let is_same = server.info.settings.identity() == identity;
        let position = sent.borrow().clone();
        let is_read_only = server.info.settings.role() == Role::Replica;
        if !is_same && !position.covers(&server.executed_like(&position)) {
            let cause = format!("{} now leads to another server, which has newer changes", host.address);
            return Error::new(ErrorKind::Interrupted, cause, "The task reconnects by itself.");
        }
        is_doubted = is_read_only || !is_same;
        progress.cut_off(if is_read_only {
            why_cut_off(&mut server, progress).await
        } else {
            None
        });
    }
}
