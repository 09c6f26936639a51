//! An executed set names transactions of a shard, in one of the three ways that servers have.

mod domains;
mod gtid;

use std::fmt::{self, Write};
use std::sync::Arc;

pub use domains::{DomainGtid, Domains};
pub use gtid::{GtidSet, Series};
use serde::{Deserialize, Serialize};
use tailrace_copy::LogOffset;

/// A binlog position is valid only on one host.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BinlogPosition {
    pub file: Arc<str>,
    pub offset: u64,
}

impl BinlogPosition {
    /// Files are numbered, and the numbers outgrow their padding.
    pub fn has_reached(&self, other: &Self) -> bool {
        if self.file == other.file {
            self.offset >= other.offset
        } else {
            self.file_number() > other.file_number()
        }
    }

    fn file_number(&self) -> Option<u64> {
        self.file.rsplit('.').next()?.parse().ok()
    }
}

impl From<&BinlogPosition> for LogOffset {
    fn from(position: &BinlogPosition) -> Self {
        let file = position.file_number().unwrap_or(0);
        Self(u128::from(file) << 64 | u128::from(position.offset))
    }
}

impl fmt::Display for BinlogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TransactionId {
    Gtid(Series, u64),
    Domain(DomainGtid),
    /// The transaction has no GTID, and starts here.
    Anonymous(BinlogPosition),
}

impl TransactionId {
    /// This method writes what `Display` does, without the cost of the formatting machinery for each transaction.
    pub fn write(&self, out: &mut String) {
        match self {
            Self::Gtid((uuid, tag), number) => {
                out.push_str(uuid.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()));
                for part in [tag, itoa::Buffer::new().format(*number)]
                    .into_iter()
                    .filter(|part| !part.is_empty())
                {
                    out.push(':');
                    out.push_str(part);
                }
            }
            // Writing to a string cannot fail.
            Self::Domain(gtid) => drop(write!(out, "{gtid}")),
            Self::Anonymous(log_position) => drop(write!(out, "{log_position}")),
        }
    }
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.write(&mut text);
        f.write_str(&text)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExecutedSet {
    Gtids(GtidSet),
    MariadbGtids(Domains),
    /// With GTIDs off, the set is all before a position in the binlog of the server with this UUID. An empty UUID means
    /// any server.
    Binlog {
        server: String,
        #[serde(flatten)]
        log_position: BinlogPosition,
    },
}

impl ExecutedSet {
    pub fn parse(text: &str) -> Option<Self> {
        let log_position = || {
            let (file, offset) = text.rsplit_once(':').filter(|(file, _)| file.contains('.'))?;
            Some(Self::Binlog {
                server: String::new(),
                log_position: BinlogPosition {
                    file: file.into(),
                    offset: offset.parse().ok()?,
                },
            })
        };
        let gtids = || {
            GtidSet::parse(text)
                .map(Self::Gtids)
                .or_else(|| Domains::parse(text).map(Self::MariadbGtids))
        };
        if text.is_empty() {
            None
        } else {
            gtids().or_else(log_position)
        }
    }

    /// The rank rises with each transaction. It is their count, or without GTIDs the position as one number.
    pub fn rank(&self) -> u64 {
        match self {
            Self::Gtids(set) => set.count(),
            Self::MariadbGtids(domains) => domains.count(),
            Self::Binlog { log_position, .. } => {
                log_position.file_number().unwrap_or(0) << 32 | log_position.offset.min(u32::MAX.into())
            }
        }
    }

    /// This method says whether transactions with such ids can be recorded in it.
    pub fn can_hold(&self, id: &TransactionId) -> bool {
        matches!(
            (self, id),
            (Self::Gtids(_), TransactionId::Gtid(..))
                | (Self::MariadbGtids(_), TransactionId::Domain(_))
                | (Self::Binlog { .. }, _)
        )
    }

    /// This method says whether it holds the transaction that starts at `start`. MariaDB never sends one twice.
    pub fn holds(&self, id: &TransactionId, start: &BinlogPosition) -> bool {
        match (self, id) {
            (Self::Gtids(set), TransactionId::Gtid(series, number)) => set.contains(series, *number, *number),
            (Self::Binlog { log_position, .. }, _) => !start.has_reached(log_position),
            _ => false,
        }
    }

    pub fn add(&mut self, id: &TransactionId, end: &BinlogPosition) {
        match (&mut *self, id) {
            (Self::Gtids(set), TransactionId::Gtid(series, number)) => set.add(series, *number, *number),
            (Self::MariadbGtids(domains), TransactionId::Domain(gtid)) => domains.add(*gtid),
            _ => drop(self.pass(end)),
        }
    }

    /// This method adds a transaction by its id as text, if that is a GTID of this kind.
    pub fn add_named(&mut self, id: &str) {
        match (self, Self::parse(id)) {
            (Self::Gtids(set), Some(Self::Gtids(one))) => set.extend(&one),
            (Self::MariadbGtids(domains), Some(Self::MariadbGtids(one))) => domains.extend(one),
            _ => {}
        }
    }

    /// This method records a point between transactions, so that a position by file does not pin old files. It returns
    /// whether the set moved.
    pub fn pass(&mut self, reached: &BinlogPosition) -> bool {
        match self {
            Self::Binlog { log_position, .. } if !log_position.has_reached(reached) => log_position.clone_from(reached),
            _ => return false,
        }
        true
    }

    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Gtids(ours), Self::Gtids(theirs)) => ours.covers(theirs),
            (Self::MariadbGtids(ours), Self::MariadbGtids(theirs)) => theirs.minus(ours).is_empty(),
            (
                Self::Binlog { server, log_position },
                Self::Binlog {
                    server: their_server,
                    log_position: theirs,
                },
            ) => {
                (server == their_server || server.is_empty() || their_server.is_empty())
                    && log_position.has_reached(theirs)
            }
            _ => false,
        }
    }

    /// This method describes what it holds that `other` does not, for a message.
    pub fn beyond(&self, other: &Self) -> String {
        match (self, other) {
            (Self::Gtids(ours), Self::Gtids(theirs)) => ours.minus(theirs).to_string(),
            (Self::MariadbGtids(ours), Self::MariadbGtids(theirs)) => format!("up to {}", ours.minus(theirs)),
            (Self::Gtids(ours), _) => ours.to_string(),
            (Self::MariadbGtids(ours), _) => format!("up to {ours}"),
            (Self::Binlog { server, log_position }, _) => format!("up to {log_position} of server {server}"),
        }
    }
}
