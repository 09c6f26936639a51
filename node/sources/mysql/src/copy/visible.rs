//! This module waits until queries can see what has been sent. A commit reaches the binlog first, and with
//! semi-synchronous replication it may stay invisible for long.

use std::time::{Duration, Instant};

use mysql_async::Row;
use tailrace_change::{Error, ErrorKind, Result};

use crate::executed_set::{BinlogPosition, ExecutedSet, GtidSet};
use crate::server::{Flavor, Session, binlog_end};

const DOING: &str = "see what it has committed";
const COMMITTING: &str = "SELECT ID FROM information_schema.PROCESSLIST \
    WHERE STATE = 'waiting for handler commit' OR STATE LIKE 'Waiting for semi-sync ACK%' OR STATE = 'Waiting for preceding transaction to commit'";

pub async fn wait(session: &mut Session, flavor: Flavor, sent: &ExecutedSet) -> Result<()> {
    let deadline = Instant::now() + session.slow_query_timeout();
    let end = if flavor == Flavor::Mariadb {
        binlog_end(session, flavor).await?
    } else {
        BinlogPosition::default()
    };
    let mut committing: Option<Vec<u64>> = None;
    for attempt in 0.. {
        let is_visible = match (flavor, sent) {
            (Flavor::Mariadb, _) => mariadb_visible(session).await?.has_reached(&end),
            (_, ExecutedSet::Gtids(sent)) => {
                let executed: String = session.first(DOING, "SELECT @@GLOBAL.gtid_executed").await?;
                GtidSet::parse(&executed)
                    .ok_or_else(|| session.unexpected(DOING))?
                    .covers(sent)
            }
            // Without GTIDs the server does not say; but each session that was committing must be seen to have finished.
            _ => {
                let now: Vec<u64> = session.query(DOING, COMMITTING).await?;
                let still = committing.get_or_insert_with(|| now.clone());
                still.retain(|id| now.contains(id));
                still.is_empty()
            }
        };
        if is_visible {
            return Ok(());
        } else if Instant::now() > deadline {
            break;
        }
        tokio::time::sleep(Duration::from_millis(attempt.min(100))).await;
    }
    let cause = format!(
        "{}: a logged commit is still not visible, so the copy cannot go on",
        session.host.address
    );
    Err(Error::new(
        ErrorKind::Unavailable,
        cause,
        "Look for a commit that waits for a semi-synchronous replica.",
    ))
}

async fn mariadb_visible(session: &mut Session) -> Result<BinlogPosition> {
    let status: Vec<(String, String)> = session.query(DOING, "SHOW STATUS LIKE 'binlog\\_snapshot\\_%'").await?;
    let [(_, file), (_, offset)] = &status[..] else {
        return Err(session.unexpected(DOING));
    };
    let offset = offset.parse().map_err(|_| session.unexpected(DOING))?;
    Ok(BinlogPosition {
        file: file.as_str().into(),
        offset,
    })
}

/// Without this privilege the list of sessions is silently short.
pub async fn require_process(session: &mut Session) -> Result<()> {
    let needs_it = "SELECT 1 FROM information_schema.INNODB_TRX LIMIT 1";
    match session
        .query::<Row>("see other sessions, which a copy without GTIDs needs", needs_it)
        .await
    {
        Ok(_) => Ok(()),
        Err(error) => Err(Error {
            fix: format!("GRANT PROCESS ON *.* TO {};", session.host.login.account()),
            ..error
        }),
    }
}
