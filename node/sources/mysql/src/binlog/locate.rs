//! This module turns a start point into a position, by reading the binlog around it on connections of its own.

use std::path::Path;

use mysql_async::Row;
use tailrace_change::{Error, ErrorKind, Result, now_micros};

use super::event::{Event, EventKind, FORMAT_DESCRIPTION, GtidHeader, PAYLOAD};
use super::events::Events;
use super::takeover::take_over;
use crate::decode::Malformed;
use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::position::Position;
use crate::server::{FIRST_EVENT, Host, Server};
use crate::start::StartPoint;

pub async fn locate(mut server: Server, start_point: &StartPoint, spill_dir: &Path) -> Result<Position> {
    match start_point {
        StartPoint::At(log_position) | StartPoint::OnHost { log_position, .. } => {
            before_position(&mut server, log_position, spill_dir)
                .await
                .map(Position::new)
        }
        StartPoint::Time(micros) => before_time(&mut server, *micros, spill_dir).await.map(Position::new),
        StartPoint::Debezium(offset) => {
            let executed_set = match offset.executed_set() {
                Some(executed_set) => executed_set,
                None => before_position(&mut server, &offset.log_position(), spill_dir).await?,
            };
            take_over(server, executed_set, offset, spill_dir).await
        }
    }
}

/// A scan reads the events up to where the binlog ended when it was opened.
pub struct LogScan {
    pub events: Events,
    host: Host,
    end: BinlogPosition,
}

impl LogScan {
    pub async fn open(host: &Host, after: &ExecutedSet, spill_dir: &Path) -> Result<Self> {
        let Server { host, session, info } = Server::probe(host.clone()).await?;
        Ok(Self {
            events: Events::open(session, after, spill_dir).await?,
            host,
            end: info.end,
        })
    }

    pub async fn next(&mut self) -> Result<Option<Event>> {
        if self.events.log_position.has_reached(&self.end) {
            Ok(None)
        } else {
            self.events.wait().await.map(Some)
        }
    }

    pub fn gtid_header(&self, event: &Event) -> Result<GtidHeader> {
        event
            .gtid_header(&self.events.log_position.file)
            .map_err(|why| self.unreadable(why))
    }

    pub fn unreadable(&self, Malformed(why): Malformed) -> Error {
        let cause = format!(
            "{} at {}: cannot read an event: {why}",
            self.host.address, self.events.log_position
        );
        Error::with_opening(ErrorKind::LogGap, cause, "Start on another host of the shard, or")
    }
}

/// This function returns each binlog file, with its size.
pub async fn files(server: &mut Server) -> Result<Vec<BinlogPosition>> {
    let doing = "list its binlog files";
    let rows: Vec<Row> = server.session.query(doing, "SHOW BINARY LOGS").await?;
    let end = |row: &Row| {
        Some(BinlogPosition {
            file: row.get_opt::<String, _>(0)?.ok()?.into(),
            offset: row.get_opt(1)?.ok()?,
        })
    };
    rows.iter()
        .map(|row| end(row).ok_or_else(|| server.session.unexpected(doing)))
        .collect()
}

async fn before_position(server: &mut Server, log_position: &BinlogPosition, spill_dir: &Path) -> Result<ExecutedSet> {
    if !files(server)
        .await?
        .iter()
        .any(|end| end.file == log_position.file && end.offset >= log_position.offset)
    {
        let cause = format!("{}: its binlog has no {log_position} to start at", server.host.address);
        return Err(Error::new(
            ErrorKind::Config,
            cause,
            "Give a file and an offset of this host; SHOW BINARY LOGS lists them.",
        ));
    }
    walk(server, &log_position.file, spill_dir, |_, end| {
        log_position.has_reached(end)
    })
    .await
}

async fn before_time(server: &mut Server, micros: i64, spill_dir: &Path) -> Result<ExecutedSet> {
    if micros > now_micros() {
        return Err(Error::new(
            ErrorKind::Config,
            "the time to start at has not yet come",
            "Correct it, and mind its zone.",
        ));
    }
    // A file's last transactions may share a second with the start of the next.
    let files = files(server).await?;
    let (mut older, mut newer) = (0, files.len());
    while older < newer {
        let middle = older.midpoint(newer);
        if i64::from(began(server, &files[middle].file, spill_dir).await?) < micros.div_euclid(1_000_000) {
            older = middle + 1;
        } else {
            newer = middle;
        }
    }
    let mut start = files[..older].last();
    // A clone's binlog also begins with that number, but not with the shard's first transaction.
    if start.is_none()
        && let Some(first) = files.first()
        && first.file.ends_with(".000001")
    {
        let purged = server.earliest().await?;
        if matches!(purged, ExecutedSet::Binlog { .. }) || purged.rank() == 0 {
            start = Some(first);
        }
    }
    let Some(start) = start else {
        let cause = format!("{} has purged the binlogs of the time to start at", server.host.address);
        return Err(Error::with_opening(
            ErrorKind::LogGap,
            cause,
            "Start later or at \"earliest\", or",
        ));
    };
    walk(server, &start.file, spill_dir, |header, _| header.micros < micros).await
}

/// This function returns the time at which a file was begun, in seconds.
pub async fn began(server: &Server, file: &str, spill_dir: &Path) -> Result<u32> {
    let start = server.by_file(BinlogPosition {
        file: file.into(),
        offset: FIRST_EVENT,
    });
    let mut scan = LogScan::open(&server.host, &start, spill_dir).await?;
    loop {
        let event = scan.events.wait().await?;
        if event.code() == FORMAT_DESCRIPTION {
            return Ok(event.seconds());
        }
    }
}

/// This function returns the transactions before `file`, and those from there on for as long as `is_before` holds for
/// their header and end. The result goes by GTID where the log has them, so that the task can fail over.
async fn walk(
    server: &mut Server,
    file: &str,
    spill_dir: &Path,
    is_before: impl Fn(&GtidHeader, &BinlogPosition) -> bool,
) -> Result<ExecutedSet> {
    let mut by_gtid = server.gtids_before(file).await?;
    let mut by_file = server.by_file(BinlogPosition {
        file: file.into(),
        offset: FIRST_EVENT,
    });
    let mut scan = LogScan::open(&server.host, &by_file, spill_dir).await?;
    let mut open = None::<GtidHeader>;
    let mut end = BinlogPosition::default();
    loop {
        let event = scan.next().await?;
        let ends_transaction = event.as_ref().is_none_or(|event| event.kind() == EventKind::Gtid);
        if ends_transaction && let Some(ended) = open.take() {
            if by_gtid.as_ref().is_some_and(|set| !set.can_hold(&ended.id)) {
                by_gtid = None;
            }
            if !is_before(&ended, &end) {
                break;
            }
            if let Some(set) = &mut by_gtid {
                set.add(&ended.id, &end);
            }
            by_file.add(&ended.id, &end);
        }
        let Some(event) = event else { break };
        match event.kind() {
            EventKind::Gtid => open = Some(scan.gtid_header(&event)?),
            EventKind::Harmless | EventKind::Heartbeat if event.code() != PAYLOAD => {}
            _ => end.clone_from(&scan.events.log_position),
        }
    }
    Ok(by_gtid.unwrap_or(by_file))
}
