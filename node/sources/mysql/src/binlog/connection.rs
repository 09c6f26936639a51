//! This module asks a server for its binlog, and explains why that has failed.

use std::path::Path;

use futures_util::FutureExt;
use mysql_common::packets::binlog_request::BinlogRequest;
use tailrace_change::{Error, ErrorKind, Result};

use super::cursor::Cursor;
use super::stream::{Failure, Stream, StreamEvent};
use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::server::{Host, Session, Settings, dump};

const BINLOG_UNREADABLE: u16 = 1236;

pub struct Connection {
    stream: Stream,
    host: Host,
    /// The server leaves these transactions out, wherever they stand in its log.
    pub left_out: Option<ExecutedSet>,
}

impl Connection {
    pub fn new(stream: Stream, host: Host, left_out: Option<ExecutedSet>) -> Self {
        Self { stream, host, left_out }
    }

    /// This function asks for all that `executed_set` does not hold. Large compressed transactions wait in `spill_dir`.
    pub async fn open(session: Session, executed_set: &ExecutedSet, spill_dir: &Path) -> Result<Self> {
        let host = session.host.clone();
        let period = host.login.config.heartbeat_interval.as_nanos();
        // The write timeout keeps the server from hanging up while a slow sink or a long copy holds the reader back.
        let mut setup = format!(
            "SET net_write_timeout = 31536000, @master_heartbeat_period = {period}, @source_heartbeat_period = {period}, \
             @master_binlog_checksum = 'ALL', @mariadb_slave_capability = 4"
        );
        // The server drops a reader when another comes with its id, and real replicas have small ones.
        let request = BinlogRequest::new(rand::random_range(1 << 30..u32::MAX));
        let request =
            match executed_set {
                ExecutedSet::Gtids(set) => request.with_use_gtid(true).with_sids(set.to_sids()),
                ExecutedSet::MariadbGtids(domains) => {
                    setup += &format!(", @slave_connect_state = '{domains}', @slave_gtid_strict_mode = 1");
                    request
                }
                // An offset that does not fit the request is reached by skipping from the file's start.
                ExecutedSet::Binlog { log_position, .. } => request
                    .with_filename(log_position.file.as_bytes())
                    .with_pos(if log_position.offset > u32::MAX.into() {
                        4
                    } else {
                        log_position.offset
                    }),
            };
        let stream = Stream::new(Box::pin(dump(session, &setup, request)).await?, spill_dir.to_owned());
        let is_by_file = matches!(executed_set, ExecutedSet::Binlog { .. });
        Ok(Self::new(stream, host, (!is_by_file).then(|| executed_set.clone())))
    }

    /// This function asks the server with this `identity` for its log from `cursor` on. It also returns the cursor of the
    /// new connection, which may be an earlier one.
    pub async fn resume(host: &Host, identity: &str, cursor: &Cursor, spill_dir: &Path) -> Result<(Self, Cursor)> {
        let changed = |how: &str| {
            let cause = format!("{} {how}", host.address);
            Error::new(ErrorKind::Interrupted, cause, "The task reconnects by itself.")
        };
        let mut session = host.connect().await?;
        if Settings::read(&mut session).await?.identity() != identity {
            return Err(changed("now leads to another server"));
        }
        let start = ExecutedSet::Binlog {
            server: String::new(),
            log_position: cursor.resume_position(),
        };
        let (mut connection, mut reached) = (Self::open(session, &start, spill_dir).await?, Cursor::default());
        while reached.file_began.is_none() {
            let item = connection.wait().await;
            reached.advance(item.map_err(|failure| explain(&failure, host, &cursor.log_position))?);
        }
        if reached.distance(cursor).is_none() {
            return Err(changed(&format!("has begun {} anew", cursor.log_position.file)));
        }
        Ok((connection, reached))
    }

    /// This method returns the next event, if it has already arrived.
    #[inline]
    pub fn ready(&mut self) -> Option<Result<StreamEvent, Failure>> {
        match self.stream.arrived().transpose() {
            Some(item) => Some(item),
            None => self.stream.next(None).now_or_never(),
        }
    }

    /// The call may be cancelled.
    pub fn wait(&mut self) -> impl Future<Output = Result<StreamEvent, Failure>> {
        self.stream.next(Some(self.host.login.read_timeout()))
    }
}

/// This function makes the error for a task that had read the host's log up to `read`.
#[cold]
pub fn explain(failure: &Failure, host: &Host, read: &BinlogPosition) -> Error {
    match failure {
        Failure::Connection(error) => explain_refusal(error, host, read),
        Failure::Damaged => Error::new(
            ErrorKind::Unavailable,
            format!("{}: the event after {read} fails its checksum", host.address),
            "If this repeats, that binlog is damaged: list another host of the shard in its place.",
        ),
        Failure::Silent => {
            let silent = host.silent("read its binlog", host.login.read_timeout());
            host.login.timed_out();
            silent
        }
        Failure::Spill(error) => Error::new(
            ErrorKind::Unavailable,
            format!("cannot keep a compressed transaction on disk: {error}"),
            "Free space for the data folder.",
        ),
    }
}

fn explain_refusal(error: &mysql_async::Error, host: &Host, read: &BinlogPosition) -> Error {
    let explained = host.explain("read its binlog", error);
    if !matches!(error, mysql_async::Error::Server(refusal) if refusal.code == BINLOG_UNREADABLE) {
        return explained;
    }
    let opening = "If no host of the shard can serve this position,";
    let gap = Error::with_opening(ErrorKind::LogGap, explained.cause, opening);
    // Once the stream has begun, the task retries, and the next connection finds the cause.
    let has_begun = !read.file.is_empty();
    if has_begun {
        Error {
            kind: ErrorKind::Unavailable,
            ..gap
        }
    } else {
        gap
    }
}
