//! A fingerprint tells a binlog that was reset from the one that was read. After a reset a server gives the same GTIDs,
//! file names and offsets to other transactions, so the position alone would pass over them.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result};
use uuid::Uuid;

use super::BinlogReader;
use super::event::{Event, EventKind};
use super::locate::{LogScan, began, files};
use crate::executed_set::{ExecutedSet, GtidSet, TransactionId};
use crate::server::{Health, Server, probe_unless};

/// The members of a replication group each give a transaction a time of their own.
const GROUP_SKEW_MICROS: u64 = 10_000_000;
const FIRST_PROBE_INTERVAL: Duration = Duration::from_secs(4);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(120);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogFingerprint {
    #[serde(flatten)]
    file: LogFile,
    /// MySQL gives a transaction the same commit time on every host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    last: Option<Commit>,
}

/// This file is being read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct LogFile {
    server: String,
    file: Arc<str>,
    /// The file was begun at this time, in seconds since 1970.
    began: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct Commit {
    server: Uuid,
    number: u64,
    micros: i64,
}

impl From<Commit> for String {
    fn from(Commit { server, number, micros }: Commit) -> Self {
        format!("{server}:{number}@{micros}")
    }
}

impl TryFrom<String> for Commit {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let (server, rest) = text.split_once(':')?;
            let (number, micros) = rest.split_once('@')?;
            Some(Self {
                server: server.parse().ok()?,
                number: number.parse().ok()?,
                micros: micros.parse().ok()?,
            })
        };
        parse().ok_or("its anchor is damaged")
    }
}

impl LogFingerprint {
    pub fn record_commit(&mut self, id: &TransactionId, micros: i64) {
        if let TransactionId::Gtid((server, tag), number) = id
            && tag.is_empty()
        {
            self.last = Some(Commit {
                server: *server,
                number: *number,
                micros,
            });
        }
    }

    async fn is_reset(&self, server: &mut Server, executed_set: &ExecutedSet, spill_dir: &Path) -> Result<bool> {
        let purged = server.earliest_like(executed_set).await?;
        let identity = server.info.settings.identity().to_owned();
        if self.file.server == identity {
            let is_listed = files(server).await?.iter().any(|end| end.file == self.file.file);
            if is_listed && began(server, &self.file.file, spill_dir).await? == self.file.began {
                return Ok(false);
            }
            // The file that held these is gone, though they were not purged. A replica that was set up anew gets others'
            // transactions again, but a server numbers its own from the start.
            let has_renumbered = match (executed_set, &purged) {
                (ExecutedSet::Gtids(read), ExecutedSet::Gtids(purged)) => read.minus(purged).has_server(&identity),
                (ExecutedSet::MariadbGtids(read), ExecutedSet::MariadbGtids(purged)) => {
                    read.minus(purged).has_server(&identity)
                }
                _ => is_listed,
            };
            if has_renumbered {
                return Ok(true);
            }
        }
        match (self.last, &purged) {
            (Some(last), ExecutedSet::Gtids(purged)) => last.differs_on(server, purged, spill_dir).await,
            _ => Ok(false),
        }
    }
}

impl Commit {
    /// This method says whether a host has another transaction under this one's GTID.
    async fn differs_on(self, server: &Server, purged: &GtidSet, spill_dir: &Path) -> Result<bool> {
        let series = (self.server, String::new());
        let mut this = GtidSet::default();
        this.add(&series, self.number, self.number);
        let ExecutedSet::Gtids(executed) = &server.info.executed else {
            return Ok(false);
        };
        if purged.covers(&this) || !executed.covers(&this) {
            return Ok(false);
        }
        let skew = if this.has_server(server.info.settings.identity()) {
            0
        } else {
            GROUP_SKEW_MICROS
        };
        let id = TransactionId::Gtid(series, self.number);
        let mut scan = LogScan::open(&server.host, &ExecutedSet::Gtids(executed.minus(&this)), spill_dir).await?;
        while let Some(event) = scan.next().await? {
            if event.kind() != EventKind::Gtid {
                continue;
            }
            let header = scan.gtid_header(&event)?;
            if header.id == id {
                return Ok(header.micros.abs_diff(self.micros) > skew);
            }
        }
        Ok(false)
    }
}

/// An idle task asks its host, ever less often, whether it is still being sent all changes.
pub struct IdleProbe {
    interval: Duration,
    due: Instant,
}

impl Default for IdleProbe {
    fn default() -> Self {
        Self {
            interval: FIRST_PROBE_INTERVAL,
            due: Instant::now() + FIRST_PROBE_INTERVAL,
        }
    }
}

impl BinlogReader<'_> {
    /// This method takes the event that opens each binlog file. `is_first` says that nothing has yet shown that this
    /// log is the known one.
    pub(super) async fn fingerprint(&mut self, event: &Event, is_first: bool) -> Result<()> {
        let file = LogFile {
            server: self.identity.clone(),
            file: self.events.log_position.file.clone(),
            began: event.seconds(),
        };
        match &self.position.fingerprint {
            Some(known) if known.file == file => return Ok(()),
            Some(known) if is_first => {
                let mut server = Server::probe(self.host.clone()).await?;
                if known
                    .is_reset(&mut server, &self.position.executed_set, &self.sender.task.spill_dir)
                    .await?
                {
                    let address = &self.host.address;
                    let cause = format!("{address}: its binlog was reset, and holds other transactions than were read");
                    return Err(Error::with_opening(
                        ErrorKind::LogGap,
                        cause,
                        "The position means nothing there now, so",
                    ));
                }
            }
            _ => {}
        }
        let last = self
            .position
            .fingerprint
            .as_ref()
            .and_then(|fingerprint| fingerprint.last);
        self.position.fingerprint = Some(LogFingerprint { file, last });
        self.moved = true;
        Ok(())
    }

    /// A server whose binlog is reset, or that is given a filter, goes on sending heartbeats.
    pub(super) async fn probe_if_due(&mut self) -> Result<()> {
        if Instant::now() < self.idle_probe.due {
            return Ok(());
        }
        let most_age = self.idle_probe.interval / 2;
        self.idle_probe.interval = (self.idle_probe.interval * 2).min(MAX_PROBE_INTERVAL);
        self.idle_probe.due = Instant::now() + self.idle_probe.interval.mul_f64(rand::random_range(0.5..1.0));
        let (identity, read) = (&self.identity, &self.events.log_position);
        let is_well = |health: &Health| health.identity == *identity && health.logs_all && health.end.has_reached(read);
        let probing = tokio::time::timeout(PROBE_TIMEOUT, probe_unless(&self.host, most_age, is_well));
        // If the host does not answer, the stream will show it.
        let Ok(Ok(Some(mut server))) = probing.await else {
            return Ok(());
        };
        let is_same_server = server.info.settings.identity() == self.identity;
        let cause = match server.require_unfiltered().await {
            Err(refusal) if refusal.is_fatal() && is_same_server => refusal.cause,
            _ if is_same_server && !server.info.end.has_reached(&self.events.log_position) => {
                format!(
                    "{}: its binlog now ends before {}, which was read",
                    self.host.address, self.events.log_position
                )
            }
            _ => return Ok(()),
        };
        Err(Error::new(
            ErrorKind::Interrupted,
            cause,
            "The task reconnects by itself.",
        ))
    }
}
