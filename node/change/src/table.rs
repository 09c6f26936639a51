use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

impl TableName {
    pub fn new(database: impl Into<String>, table: impl Into<String>) -> Self {
        Self { database: database.into(), table: table.into() }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}

/// A column's type. Each names the [`Value`](crate::Value) that its cells hold.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kind {
    /// `Int`, or `UInt` if unsigned.
    Int {
        bytes: u8,
        unsigned: bool,
    },
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// `UInt`.
    Bit {
        bits: u8,
    },
    /// `Int`.
    Year,
    /// `Civil`.
    Date,
    /// `Civil`.
    DateTime {
        precision: u8,
    },
    /// `Micros`: a signed duration.
    Time {
        precision: u8,
    },
    /// `Micros` since 1970 in UTC; 0 is the zero date.
    Timestamp {
        precision: u8,
    },
    Text,
    Bytes,
    /// `Text`: one label.
    Enum {
        labels: Arc<[String]>,
    },
    /// `Text`: labels joined by commas.
    Set {
        labels: Arc<[String]>,
    },
    /// `Text`: compact JSON.
    Json,
    /// `Bytes`: a little-endian 32-bit SRID, then WKB.
    Geometry {
        point: bool,
    },
    /// `Bytes`: little-endian 32-bit floats.
    Vector,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    pub nullable: bool,
}

/// One version of a table's definition.
#[derive(Debug)]
pub struct Table {
    /// Unique in this process, so that plans compiled for the version can be found by it.
    pub version: u64,
    pub name: TableName,
    pub columns: Vec<Column>,
    /// Indexes into `columns`, in the key's order; empty if there is no key.
    pub key: Vec<usize>,
}

impl Table {
    pub fn new(name: TableName, columns: Vec<Column>, key: Vec<usize>) -> Arc<Self> {
        static NEXT_VERSION: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { version: NEXT_VERSION.fetch_add(1, Ordering::Relaxed), name, columns, key })
    }
}
