//! This module finds a shard's primary, proves that it continues the checkpoint, and starts its stream.

use std::sync::Arc;

use futures_util::future::join_all;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::TaskContext;

use crate::PostgresSource;
use crate::catalog::{Catalog, Tracker};
use crate::config::Start;
use crate::inspector::Inspector;
use crate::lsn::Lsn;
use crate::position::{History, Partial, Position, Stored};
use crate::slot::{Slot, SlotState};
use crate::stream::Staged;
use crate::wire::{Connection, Host, Login, Mode, quote};

pub struct Started {
    pub host: Host,
    pub replication: Connection,
    pub inspector: Inspector,
    pub slot: Slot,
    pub position: Position,
    pub tracker: Tracker,
    /// The task has caught up once it has applied this catalog.
    pub staged: Staged,
}

/// This function returns the timeline that a primary writes, and `None` for a standby.
pub async fn timeline_of(connection: &mut Connection) -> Result<Option<u32>> {
    let sql = "SELECT CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END";
    let [timeline] = connection.row("ask for its role", sql).await?;
    Ok(u32::from_str_radix(&timeline, 16).ok())
}

/// A former primary may come back beside the new one, whose timeline is later.
pub async fn find_primary(login: &Arc<Login>, hosts: &[String]) -> Result<(Host, Connection)> {
    let probes = hosts.iter().map(async |address| {
        let host = Host {
            login: login.clone(),
            address: address.as_str().into(),
        };
        let mut connection = host.connect(Mode::Queries).await?;
        Ok::<_, Error>((timeline_of(&mut connection).await?, connection))
    });
    let (mut primaries, mut failures) = (Vec::new(), Vec::new());
    for probe in join_all(probes).await {
        match probe {
            Ok((Some(timeline), connection)) => primaries.push((timeline, connection)),
            Ok((None, standby)) => failures.push(Error::new(
                ErrorKind::Unavailable,
                format!("{} is a standby", standby.host.address),
                "List the primary among the shard's hosts, or promote one.",
            )),
            Err(error) => failures.push(error),
        }
    }
    if let Some((_, connection)) = primaries.into_iter().rev().max_by_key(|(timeline, _)| *timeline) {
        return Ok((connection.host.clone(), connection));
    }
    let cause = Vec::from_iter(failures.iter().map(|error| error.cause.as_str())).join("; ");
    // One host that may yet answer is reason to try again.
    match failures.into_iter().min_by_key(Error::is_fatal) {
        Some(error) => Err(Error { cause, ..error }),
        None => Err(Error::of(ErrorKind::Config, "the shard has no host")),
    }
}

pub async fn start(source: &PostgresSource, checkpointed: Option<&str>, task: &TaskContext) -> Result<Started> {
    let config = &source.config;
    let stored = match (checkpointed, config.start_at.get(&source.shard)) {
        (Some(json), _) => Stored::parse(json)?,
        (None, Some(given)) => Stored::At(
            Position::given(given)
                .map_err(|cause| Error::of(ErrorKind::Config, cause))?
                .into(),
        ),
        (None, None) => Stored::Start(config.start),
    };
    let hosts = task.task_settings.borrow().hosts.clone();
    let (host, mut connection) = find_primary(&source.login, &hosts).await?;
    crate::check::require_logical_wal(&mut connection).await?;
    let mut replication = host.connect(Mode::Replication).await?;
    if task.is_owner {
        crate::slot::name_reader(&mut replication, &task.cluster).await?;
    }
    let (history, end) = identify(&mut replication).await?;
    // On some versions a change that is older than the publication fails the stream, so the slot must come second.
    let first_catalog = Catalog::read(&mut connection).await?;
    first_catalog.require_publication(checkpointed.is_none())?;

    // A slot that the user has named, or has given a position in, is theirs to keep.
    let is_transient = task.is_transient && config.slot.is_none() && config.start_at.is_empty();
    let mut slot = source.slot.clone();
    if task.is_owner && checkpointed.is_some() && !is_transient {
        slot.take_from_former_owner(&mut connection).await?;
    }
    let is_resumed = matches!(stored, Stored::At(_));
    let mut position = match stored {
        Stored::At(mut position) => {
            require_history(&mut replication, &mut position, &history, end, hosts.len() > 1).await?;
            if !task.is_owner {
                slot = slot.copy_reaching(&mut replication, position.lsn).await?;
            } else if is_transient {
                let cause = "the connection was lost, and with it the temporary replication slot of a run that keeps no checkpoints";
                return Err(Error::new(
                    ErrorKind::LogGap,
                    cause,
                    "Run it again, with --data-dir if it is to outlast such a loss.",
                ));
            }
            *position
        }
        Stored::Start(start) => {
            let lsn = match start {
                Start::Earliest if !is_transient => Lsn(0),
                _ if is_transient => {
                    slot = Slot::temporary(&mut replication).await?;
                    slot.create(&mut replication, true).await?
                }
                _ => create_anew(&slot, &mut connection, &mut replication).await?,
            };
            let mut position = Position {
                lsn,
                ..Position::default()
            };
            if start == Start::Earliest && !is_transient && slot.state(&mut connection).await?.is_none() {
                position.lsn = slot.create(&mut replication, false).await?;
            } else if start == Start::Copy {
                position.copies_all = true;
                position.copy.copy_all(
                    config.patterns.clone(),
                    checkpointed.is_some() || task.requirements.mirrors,
                );
            }
            position
        }
    };
    let confirmed = follow(&slot, &mut replication, &mut connection, &position).await?;
    position.lsn = position.lsn.max(confirmed);
    position.history = Some(history);
    // With another start, a table that an edit adds is not copied.
    position.copies_all &= config.start == Start::Copy;

    let catalog = Catalog::read(&mut connection).await?;
    // The tables of a first start were there before the slot, so DDL during its creation is found like any other.
    let tracker = Tracker::resume(
        &position,
        if is_resumed { &catalog } else { &first_catalog },
        &config.patterns,
    );
    position
        .copy
        .select(config.patterns.clone(), is_resumed && config.start == Start::Copy);
    let inspector = Inspector::new(connection);
    let staged = Staged::of(catalog, &tracker, &inspector).await?;
    Ok(Started {
        host,
        replication,
        inspector,
        slot,
        position,
        tracker,
        staged,
    })
}

async fn identify(replication: &mut Connection) -> Result<(History, Lsn)> {
    const DOING: &str = "ask for its history";
    let [system, timeline, end, _] = replication.row(DOING, "IDENTIFY_SYSTEM").await?;
    let parsed = timeline.parse().ok().zip(end.parse().ok());
    let (timeline, end) = parsed.ok_or_else(|| replication.host.unexpected(DOING))?;
    Ok((History { system, timeline }, end))
}

/// This function fails unless the server holds all that has been sent. Where only idle WAL is gone, it moves the
/// position back to the fork.
async fn require_history(
    replication: &mut Connection,
    position: &mut Position,
    now: &History,
    end: Lsn,
    has_other_hosts: bool,
) -> Result<()> {
    let address = replication.host.address.clone();
    let lost = |cause: String| {
        Error::with_opening(
            ErrorKind::LogGap,
            format!("{address} {cause}"),
            "Correct the shard's hosts, or if this one is right,",
        )
    };
    let known = position.history.as_ref().unwrap_or(now);
    if known.system != now.system {
        return Err(lost(format!(
            "is another cluster: its system identifier is {}, not {}",
            now.system, known.system
        )));
    }
    if known.timeline > now.timeline {
        let error = lost(format!(
            "is on timeline {}, and the task has read the later timeline {}",
            now.timeline, known.timeline
        ));
        // The newer primary may be among the hosts that do not answer just now.
        return Err(if has_other_hosts {
            Error {
                kind: ErrorKind::Unavailable,
                ..error
            }
        } else {
            error
        });
    }
    if known.timeline == now.timeline && end < position.lsn {
        return Err(lost(format!(
            "has a log that ends at {end}, before the task's position {}",
            position.lsn
        )));
    } else if known.timeline == now.timeline {
        return Ok(());
    }
    let [_, forks] = replication
        .row("ask for its history", &format!("TIMELINE_HISTORY {}", now.timeline))
        .await?;
    let Some(fork) = fork_of(&forks, known.timeline) else {
        return Err(lost(format!(
            "is on timeline {}, which does not descend from timeline {}",
            now.timeline, known.timeline
        )));
    };
    let last_sent = match position.partial {
        Some(Partial::Counted { commit, .. }) => commit,
        _ => position.commit,
    };
    if last_sent >= fork {
        return Err(lost(format!(
            "was promoted at {fork}, and lacks the changes up to {last_sent} that the sink already has"
        )));
    }
    position.lsn = position.lsn.min(fork);
    position.replay_from = position.replay_from.filter(|from| *from < fork);
    Ok(())
}

/// Each line of a history file has a timeline, and the LSN at which the next one left it.
fn fork_of(history: &str, timeline: u32) -> Option<Lsn> {
    history.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.parse() == Ok(timeline)).then(|| words.next()?.parse().ok())?
    })
}

/// A slot that is there already was left by a start that stored no checkpoint, or is one that a reset gives up.
async fn create_anew(slot: &Slot, connection: &mut Connection, replication: &mut Connection) -> Result<Lsn> {
    if let Some(state) = slot.state(connection).await? {
        require_fit(slot, &state)?;
        if state.is_active {
            return Err(in_use(slot));
        }
        slot.drop_if_present(connection).await?;
    }
    slot.create(replication, false).await
}

pub fn require_fit(slot: &Slot, state: &SlotState) -> Result<()> {
    if state.fits {
        return Ok(());
    }
    let cause = format!("replication slot {} is not a pgoutput slot of this database", slot.name);
    Err(Error::new(
        ErrorKind::Config,
        cause,
        "Choose another name in source.slot.",
    ))
}

fn in_use(slot: &Slot) -> Error {
    let fix = "Stop its other reader, or choose another name in source.slot. The task starts once the slot is free.";
    Error::new(
        ErrorKind::Blocked,
        format!("replication slot {} is in use", slot.name),
        fix,
    )
}

/// This function starts the stream, and returns where the slot stands.
///
/// The server would silently skip to a slot that is ahead. That is checked once the slot is ours, and so cannot move.
async fn follow(
    slot: &Slot,
    replication: &mut Connection,
    connection: &mut Connection,
    position: &Position,
) -> Result<Lsn> {
    let from = position.replay_from.unwrap_or(position.lsn);
    let publication = quote(&connection.host.config().publication).replace('\'', "''");
    let command = format!(
        "START_REPLICATION SLOT {} LOGICAL {from} (proto_version '1', publication_names '{publication}'{})",
        quote(&slot.name),
        if connection.host.config().replicates {
            ", messages 'true'"
        } else {
            ""
        }
    );
    let started = replication
        .query(&format!("read replication slot {}", slot.name), &command)
        .await;
    let subject = format!("{}: replication slot {}", connection.host.address, slot.name);
    let gap = |cause: &str, opening| Error::with_opening(ErrorKind::LogGap, format!("{subject} {cause}"), opening);
    let Some(state) = slot.state(connection).await? else {
        return Err(gap(
            "is missing, so the changes since the checkpoint are gone",
            "If a failover lost it, have the standbys synchronise slots. Then",
        ));
    };
    require_fit(slot, &state)?;
    if state.is_lost {
        return Err(gap(
            "has lost its WAL",
            "Raise max_slot_wal_keep_size if that was the cause, and",
        ));
    }
    match started {
        Err(failure) if failure.code == "55006" => return Err(in_use(slot)),
        started => started?,
    };
    match state.confirmed {
        Some(confirmed) if from == Lsn(0) || confirmed <= from => Ok(confirmed),
        ahead => Err(gap(
            &format!(
                "stands at {}, past the task's position {from}",
                ahead.unwrap_or_default()
            ),
            "Let nothing else read or advance the slot, and",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_names_where_each_timeline_was_left() {
        let history = "1\t0/3000148\tno recovery target specified\n\n# a comment\n3\t1/A0\tat restore point \"2\"\n";
        assert_eq!(
            [1, 2, 3].map(|timeline| fork_of(history, timeline)),
            [Some(Lsn(0x300_0148)), None, Some(Lsn(0x1_0000_00A0))]
        );
    }
}
