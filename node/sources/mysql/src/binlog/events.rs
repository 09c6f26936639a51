//! The event reader tracks the binlog position, and notices a silent server.

use std::path::Path;

use futures_util::FutureExt;
use mysql_common::packets::binlog_request::BinlogRequest;
use tailrace_change::{Error, ErrorKind, Result};

use super::event::{Event, HEARTBEAT, ROTATE};
use super::stream::{Failure, Stream, StreamEvent};
use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::server::{Host, Session, dump};

const BINLOG_UNREADABLE: u16 = 1236;

pub struct Events {
    stream: Stream,
    host: Host,
    /// The last event ends here. Offsets on the wire wrap at 4 GiB; this one does not.
    pub log_position: BinlogPosition,
    last_start: u64,
}

impl Events {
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
        Ok(Self {
            stream,
            host,
            log_position: BinlogPosition::default(),
            last_start: 0,
        })
    }

    /// This method returns the next event, if it has already arrived.
    #[inline]
    pub fn ready(&mut self) -> Option<Result<Event>> {
        let item = match self.stream.arrived().transpose() {
            Some(item) => item,
            None => self.stream.next(None).now_or_never()?,
        };
        Some(self.accept(item))
    }

    pub async fn wait(&mut self) -> Result<Event> {
        let item = self.stream.next(Some(self.host.login.read_timeout())).await;
        self.accept(item)
    }

    #[inline]
    fn accept(&mut self, item: Result<StreamEvent, Failure>) -> Result<Event> {
        let StreamEvent { bytes, size } = item.map_err(|failure| self.failed(failure))?;
        let mut event = Event::new(bytes);
        let step = event.end().wrapping_sub(self.log_position.offset as u32);
        match (event.code(), event.data().split_first_chunk()) {
            (ROTATE, Some((offset, file))) => {
                self.log_position = BinlogPosition {
                    file: String::from_utf8_lossy(event.without_checksum(file)).into(),
                    offset: u64::from_le_bytes(*offset),
                };
            }
            (HEARTBEAT, _) if event.data() != self.log_position.file.as_bytes() || step > i32::MAX as u32 => {}
            // Events that the server makes up, and those inside a compressed transaction, have no position.
            _ if event.end() == 0 => {}
            _ => {
                self.log_position.offset += u64::from(step);
                self.last_start = self.log_position.offset.saturating_sub(size.into());
            }
        }
        event.offset = self.last_start;
        Ok(event)
    }

    #[cold]
    fn failed(&self, failure: Failure) -> Error {
        match failure {
            Failure::Connection(error) => self.explain(&error),
            Failure::Damaged => self.damaged(),
            Failure::Silent => {
                let silent = self.host.silent("read its binlog", self.host.login.read_timeout());
                self.host.login.timed_out();
                silent
            }
            Failure::Spill(error) => Error::new(
                ErrorKind::Unavailable,
                format!("cannot keep a compressed transaction on disk: {error}"),
                "Free space for the data folder.",
            ),
        }
    }

    fn damaged(&self) -> Error {
        Error::new(
            ErrorKind::Unavailable,
            format!(
                "{}: the event after {} fails its checksum",
                self.host.address, self.log_position
            ),
            "If this repeats, that binlog is damaged: list another host of the shard in its place.",
        )
    }

    fn explain(&self, error: &mysql_async::Error) -> Error {
        let explained = self.host.explain("read its binlog", error);
        if !matches!(error, mysql_async::Error::Server(refusal) if refusal.code == BINLOG_UNREADABLE) {
            return explained;
        }
        let opening = "If no host of the shard can serve this position,";
        let gap = Error::with_opening(ErrorKind::LogGap, explained.cause, opening);
        // Once the stream has begun, the task retries, and the next connection finds the cause.
        let has_begun = !self.log_position.file.is_empty();
        if has_begun {
            Error {
                kind: ErrorKind::Unavailable,
                ..gap
            }
        } else {
            gap
        }
    }
}
