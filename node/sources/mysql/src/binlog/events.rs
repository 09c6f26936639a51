//! The event reader verifies each event's checksum, tracks the binlog position, and notices a silent server.

use std::borrow::Cow;
use std::path::Path;

use futures_util::FutureExt;
use mysql_async::binlog::events::{Event as RawEvent, GtidEvent, QueryEvent, StatusVarVal};
use mysql_async::binlog::{BinlogChecksumAlg, StatusVarKey};
use mysql_common::packets::binlog_request::BinlogRequest;
use tailrace_change::{Error, ErrorKind, Result};
use uuid::Uuid;

use super::stream::{Failure, Stream, StreamEvent};
use crate::decode::{Malformed, Parsed, Reader, inflate};
use crate::executed_set::{BinlogPosition, DomainGtid, ExecutedSet, TransactionId};
use crate::server::{Host, Session, dump};
use crate::sql::Dialect;

pub const HEADER: usize = 19;
const ROTATE: u8 = 4;
pub const FORMAT_DESCRIPTION: u8 = 15;
const LOAD_QUERY: u8 = 18;
pub const TABLE_MAP: u8 = 19;
const HEARTBEAT: u8 = 27;
const ANONYMOUS_GTID: u8 = 34;
pub const PAYLOAD: u8 = 40;
const MARIADB_GTID: u8 = 162;
const COMPRESSED_QUERY: u8 = 165;
const BINLOG_UNREADABLE: u16 = 1236;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Gtid,
    Query,
    TableMap,
    Rows,
    Commit,
    XaPrepare,
    Heartbeat,
    Incident,
    Harmless,
    Unknown,
}

pub struct Event {
    raw: RawEvent,
    /// The event starts here. An event in a compressed transaction has the offset of that transaction.
    pub offset: u64,
}

/// A GTID event opens each transaction and describes it.
pub struct GtidHeader {
    pub id: TransactionId,
    pub micros: i64,
    /// MariaDB says here what MySQL says with BEGIN and XA START.
    pub begins: bool,
    pub is_xa: bool,
    /// MariaDB can log an `ALTER` when it starts, and again when it commits or fails. Only the commit counts.
    pub is_tentative: bool,
}

pub struct Query<'a> {
    pub thread: u32,
    pub database: &'a [u8],
    pub text: Cow<'a, [u8]>,
}

impl Event {
    pub fn code(&self) -> u8 {
        self.raw.header().event_type_raw()
    }

    pub fn data(&self) -> &[u8] {
        self.raw.data()
    }

    pub fn server_id(&self) -> u32 {
        self.raw.header().server_id()
    }

    pub fn seconds(&self) -> u32 {
        self.raw.header().timestamp()
    }

    pub fn kind(&self) -> EventKind {
        const IGNORABLE: u16 = 0x80;
        match self.code() {
            33 | ANONYMOUS_GTID | 42 | MARIADB_GTID => EventKind::Gtid,
            2 | LOAD_QUERY | COMPRESSED_QUERY => EventKind::Query,
            TABLE_MAP => EventKind::TableMap,
            23..=25 | 30..=32 | 39 | 166..=171 => EventKind::Rows,
            16 => EventKind::Commit,
            38 => EventKind::XaPrepare,
            HEARTBEAT | 41 => EventKind::Heartbeat,
            26 => EventKind::Incident,
            // These are the bookkeeping of files and of group replication, comments, and the context of a statement
            // that follows. A compressed transaction is followed by its events.
            3
            | ROTATE
            | 5
            | 9
            | 11
            | 13
            | 14
            | FORMAT_DESCRIPTION
            | 17
            | 28
            | 29
            | 35..=37
            | PAYLOAD
            | 160
            | 161
            | 163
            | 164 => EventKind::Harmless,
            _ if self.raw.header().flags_raw() & IGNORABLE != 0 => EventKind::Harmless,
            _ => EventKind::Unknown,
        }
    }

    pub fn gtid_header(&self, file: &std::sync::Arc<str>) -> Parsed<GtidHeader> {
        let whole_seconds = i64::from(self.seconds()) * 1_000_000;
        if self.code() == MARIADB_GTID {
            const STANDALONE: u8 = 1;
            const GROUP_COMMIT: u8 = 2;
            const PREPARED_XA: u8 = 64;
            const XA: u8 = PREPARED_XA | 128;
            const ALTER_STARTS_OR_FAILS: u8 = 2 | 8;
            let mut input = Reader(self.data());
            let sequence = input.little(8)?;
            let domain = input.little(4)? as u32;
            let flags = input.byte()?;
            let _commit_id = input.take(if flags & GROUP_COMMIT == 0 { 0 } else { 8 })?;
            let more_flags = if flags & XA == 0 { input.byte().unwrap_or(0) } else { 0 };
            let id = TransactionId::Domain(DomainGtid {
                domain,
                server: self.server_id(),
                sequence,
            });
            return Ok(GtidHeader {
                id,
                micros: whole_seconds,
                begins: flags & STANDALONE == 0,
                is_xa: flags & PREPARED_XA != 0,
                is_tentative: more_flags & ALTER_STARTS_OR_FAILS != 0,
            });
        }
        let gtid: GtidEvent = self.raw.read_event().map_err(|_| Malformed("its GTID is damaged"))?;
        let id = match self.code() {
            ANONYMOUS_GTID => TransactionId::Anonymous(BinlogPosition {
                file: file.clone(),
                offset: self.offset,
            }),
            _ => TransactionId::Gtid(
                (
                    Uuid::from_bytes(gtid.sid()),
                    gtid.tag().map_or(String::new(), |tag| tag.to_string()),
                ),
                gtid.gno(),
            ),
        };
        let commit_micros = gtid.original_commit_timestamp() as i64;
        let micros = if commit_micros > 0 {
            commit_micros
        } else {
            whole_seconds
        };
        Ok(GtidHeader {
            id,
            micros,
            begins: false,
            is_xa: false,
            is_tentative: false,
        })
    }

    pub fn query(&self) -> Parsed<Query<'_>> {
        let mut input = Reader(self.data());
        let thread = input.little(4)? as u32;
        let _duration = input.take(4)?;
        let database_length = input.byte()?;
        let _error = input.take(2)?;
        self.status_variables(&mut input)?;
        let database = input.take(database_length.into())?;
        let _nul = input.byte()?;
        let text = if self.code() == COMPRESSED_QUERY {
            inflate(input.0)?.into()
        } else {
            input.0.into()
        };
        Ok(Query { thread, database, text })
    }

    /// This method reads the variables, starting at their length.
    fn status_variables<'a>(&self, input: &mut Reader<'a>) -> Parsed<&'a [u8]> {
        const ABOUT_THE_FILE: usize = 13;
        let length = input.little(2)? as usize;
        input.take(if self.code() == LOAD_QUERY { ABOUT_THE_FILE } else { 0 })?;
        input.take(length)
    }

    /// This method returns the dialect of the session that ran a query, and the collation in which it wrote.
    pub fn query_context(&self) -> (Dialect, Option<usize>) {
        const ANSI_QUOTES: u64 = 1 << 2;
        const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
        const STRICT: u64 = 3 << 21;
        const PAD_CHAR_TO_FULL_LENGTH: u64 = 1 << 31;
        const MARIADB_EXPLICIT_DEFAULTS: u32 = 1 << 24;
        let variables = self
            .status_variables(&mut Reader(self.data().get(11..).unwrap_or_default()))
            .unwrap_or_default();
        let query = QueryEvent::new(variables, &[][..]);
        let mode = query.status_vars().get_status_var(StatusVarKey::SqlMode);
        let charset = query.status_vars().get_status_var(StatusVarKey::Charset);
        let mode = match mode.as_ref().map(|variable| variable.get_value()) {
            Some(Ok(StatusVarVal::SqlMode(mode))) => mode.0,
            _ => 0,
        };
        let collation = match charset.as_ref().map(|variable| variable.get_value()) {
            Some(Ok(StatusVarVal::Charset { charset_client, .. })) => Some(charset_client.into()),
            _ => None,
        };
        let has_plain_timestamps = query.status_vars().iter().any(|variable| match variable.get_value() {
            Ok(StatusVarVal::ExplicitDefaultsForTimestamp(is_on)) => is_on,
            Ok(StatusVarVal::Flags2(flags)) => flags.0 & MARIADB_EXPLICIT_DEFAULTS != 0,
            _ => false,
        });
        let dialect = Dialect {
            ansi_quotes: mode & ANSI_QUOTES != 0,
            no_backslash_escapes: mode & NO_BACKSLASH_ESCAPES != 0,
            is_strict: mode & STRICT != 0,
            pads_chars: mode & PAD_CHAR_TO_FULL_LENGTH != 0,
            has_plain_timestamps,
        };
        (dialect, collation)
    }
}

pub struct Events {
    stream: Stream,
    host: Host,
    /// The last event ends here. Offsets on the wire wrap at 4 GiB; this one does not.
    pub log_position: BinlogPosition,
    last_start: u64,
    crc: crc32fast::Hasher,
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
            crc: crc32fast::Hasher::new(),
        })
    }

    /// This method returns the next event, if it has already arrived.
    pub fn ready(&mut self) -> Option<Result<Event>> {
        self.stream.next(None).now_or_never().map(|item| self.accept(item))
    }

    pub async fn wait(&mut self) -> Result<Event> {
        let item = self.stream.next(Some(self.host.login.read_timeout())).await;
        self.accept(item)
    }

    fn accept(&mut self, item: Result<StreamEvent, Failure>) -> Result<Event> {
        let StreamEvent { raw, size } = item.map_err(|failure| self.failed(failure))?;
        if !self.is_intact(&raw) {
            return Err(self.damaged());
        }
        let header = raw.header();
        let step = header.log_pos().wrapping_sub(self.log_position.offset as u32);
        match (header.event_type_raw(), raw.data().split_first_chunk()) {
            (ROTATE, Some((offset, mut file))) => {
                // MariaDB's first event has a checksum, though nothing has yet told the driver so.
                if let Some((name, last)) = file.split_last_chunk()
                    && self.checksum(&raw, &raw.data()[..offset.len() + name.len()]) == u32::from_le_bytes(*last)
                {
                    file = name;
                }
                self.log_position = BinlogPosition {
                    file: String::from_utf8_lossy(file).into(),
                    offset: u64::from_le_bytes(*offset),
                };
            }
            (HEARTBEAT, _) if raw.data() != self.log_position.file.as_bytes() || step > i32::MAX as u32 => {}
            // Events that the server makes up, and those inside a compressed transaction, have no position.
            _ if header.log_pos() == 0 => {}
            _ => {
                self.log_position.offset += u64::from(step);
                self.last_start = self.log_position.offset.saturating_sub(size.into());
            }
        }
        Ok(Event {
            raw,
            offset: self.last_start,
        })
    }

    fn is_intact(&self, raw: &RawEvent) -> bool {
        let header = raw.header();
        let has_checksum = header.event_size() as usize > HEADER + raw.data().len();
        let (true, Some(stored)) = (has_checksum, raw.checksum().map(u32::from_le_bytes)) else {
            return true;
        };
        if header.event_type_raw() == FORMAT_DESCRIPTION {
            // Where checksums are off, the server alters this event as it sends it and leaves its checksum be.
            let algorithm = BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32;
            return raw.footer().get_checksum_alg().ok().flatten() != Some(algorithm)
                || raw.calc_checksum(algorithm) == stored;
        }
        self.checksum(raw, raw.data()) == stored
    }

    fn checksum(&self, raw: &RawEvent, data: &[u8]) -> u32 {
        let header = raw.header();
        let mut bytes = [0; HEADER];
        bytes[..4].copy_from_slice(&header.timestamp().to_le_bytes());
        bytes[4] = header.event_type_raw();
        bytes[5..9].copy_from_slice(&header.server_id().to_le_bytes());
        bytes[9..13].copy_from_slice(&header.event_size().to_le_bytes());
        bytes[13..17].copy_from_slice(&header.log_pos().to_le_bytes());
        bytes[17..].copy_from_slice(&header.flags_raw().to_le_bytes());
        let mut crc = self.crc.clone();
        crc.update(&bytes);
        crc.update(data);
        crc.finalize()
    }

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
