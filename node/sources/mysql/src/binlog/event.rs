//! This module reads the header of one event, and the bodies of those that open a transaction or hold a statement.

use std::borrow::Cow;

use bytes::Bytes;
use mysql_async::binlog::events::{FormatDescriptionEvent, GtidEvent, QueryEvent, StatusVarVal};
use mysql_async::binlog::{BinlogVersion, StatusVarKey};
use mysql_common::binlog::BinlogCtx;
use mysql_common::io::ParseBuf;
use tailrace_change::{Engine, Replay};
use uuid::Uuid;

use crate::decode::{Malformed, Parsed, Reader, inflate};
use crate::executed_set::{BinlogPosition, DomainGtid, TransactionId};
use crate::sql::Dialect;

pub const HEADER: usize = 19;
pub const CODE_AT: usize = 4;
const SERVER_AT: usize = 5;
const END_AT: usize = 13;
const FLAGS_AT: usize = 17;
pub const ROTATE: u8 = 4;
pub const FORMAT_DESCRIPTION: u8 = 15;
const LOAD_QUERY: u8 = 18;
pub const TABLE_MAP: u8 = 19;
pub const HEARTBEAT: u8 = 27;
const ANONYMOUS_GTID: u8 = 34;
pub const PAYLOAD: u8 = 40;
const MARIADB_GTID: u8 = 162;
const COMPRESSED_QUERY: u8 = 165;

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
    /// The bytes start with a whole header.
    bytes: Bytes,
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
    pub fn new(bytes: Bytes) -> Self {
        Self { bytes, offset: 0 }
    }

    #[inline]
    pub fn code(&self) -> u8 {
        self.bytes[CODE_AT]
    }

    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.bytes[HEADER..]
    }

    pub fn server_id(&self) -> u32 {
        u32::from_le_bytes(self.field(SERVER_AT))
    }

    pub fn seconds(&self) -> u32 {
        u32::from_le_bytes(self.field(0))
    }

    /// This method returns the offset at which the event ends, modulo 4 GiB.
    #[inline]
    pub fn end(&self) -> u32 {
        u32::from_le_bytes(self.field(END_AT))
    }

    /// This method says whether the server makes the event up, or repeats it, for each new connection.
    pub fn is_of_connection(&self) -> bool {
        const ARTIFICIAL: u16 = 0x20;
        const START_ENCRYPTION: u8 = 164;
        let is_artificial = u16::from_le_bytes(self.field(FLAGS_AT)) & ARTIFICIAL != 0;
        is_artificial
            || matches!(self.code(), FORMAT_DESCRIPTION | START_ENCRYPTION)
            || self.kind() == EventKind::Heartbeat
    }

    /// MariaDB's first event has a checksum, though nothing has yet said so. This method cuts it off the event's `tail`.
    pub fn without_checksum<'a>(&self, tail: &'a [u8]) -> &'a [u8] {
        match (tail.split_last_chunk::<4>(), self.bytes.split_last_chunk()) {
            (Some((rest, _)), Some((covered, last))) if crc32fast::hash(covered) == u32::from_le_bytes(*last) => rest,
            _ => tail,
        }
    }

    #[inline]
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[at + index])
    }

    #[inline]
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
            _ if u16::from_le_bytes(self.field(FLAGS_AT)) & IGNORABLE != 0 => EventKind::Harmless,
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
        let format = FormatDescriptionEvent::new(BinlogVersion::Version4);
        let mut input = ParseBuf(self.data());
        let gtid = input.parse::<GtidEvent>(BinlogCtx::new(self.bytes.len(), &format, self.code()));
        let gtid = gtid.ok().filter(|_| input.is_empty());
        let gtid = gtid.ok_or(Malformed("its GTID is damaged"))?;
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

    /// This method returns an event that holds only a query's status variables.
    fn session(&self) -> QueryEvent<'_> {
        let variables = self.status_variables(&mut Reader(self.data().get(11..).unwrap_or_default()));
        QueryEvent::new(variables.unwrap_or_default(), &[][..])
    }

    /// This method returns what another server needs to run a query as this one did.
    pub fn replay(&self, engine: Engine, database: &str) -> Replay {
        let mut replay = Replay {
            engine,
            database: database.into(),
            sql_mode: 0,
            micros: i64::from(self.seconds()) * 1_000_000,
            time_zone: None,
            has_plain_timestamps: self.query_context().0.has_plain_timestamps,
        };
        let session = self.session();
        // The library expects four bytes where the log has three, and returns those as its error.
        if let Some(variable) = session.status_vars().get_status_var(StatusVarKey::Microseconds)
            && let Err(bytes) = variable.get_value()
        {
            replay.micros += Reader(bytes).little(3).unwrap_or(0) as i64;
        }
        for variable in session.status_vars().iter() {
            match variable.get_value() {
                Ok(StatusVarVal::SqlMode(mode)) => replay.sql_mode = mode.0,
                Ok(StatusVarVal::TimeZone(zone)) => replay.time_zone = Some(zone.as_str().into()),
                _ => {}
            }
        }
        replay
    }

    /// This method returns the dialect of the session that ran a query, and the collation in which it wrote.
    pub fn query_context(&self) -> (Dialect, Option<usize>) {
        const ANSI_QUOTES: u64 = 1 << 2;
        const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
        const STRICT: u64 = 3 << 21;
        const PAD_CHAR_TO_FULL_LENGTH: u64 = 1 << 31;
        const MARIADB_EXPLICIT_DEFAULTS: u32 = 1 << 24;
        let query = self.session();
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
