//! This module gives each of the server's types its place in the change model. A type that has none is carried as text.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use tailrace_change::{DataType, Notation};

use crate::decode::ColumnType;

const BOOL: u32 = 16;
const BYTEA: u32 = 17;
const INT8: u32 = 20;
const INT2: u32 = 21;
const INT4: u32 = 23;
pub const TEXT: u32 = 25;
const OID: u32 = 26;
const JSON: u32 = 114;
const XML: u32 = 142;
const POINT: u32 = 600;
const FLOAT4: u32 = 700;
const FLOAT8: u32 = 701;
const MONEY: u32 = 790;
pub const VARCHAR: u32 = 1043;
const DATE: u32 = 1082;
const TIME: u32 = 1083;
const TIMESTAMP: u32 = 1114;
const TIMESTAMPTZ: u32 = 1184;
const INTERVAL: u32 = 1186;
const TIMETZ: u32 = 1266;
const BIT: u32 = 1560;
const VARBIT: u32 = 1562;
pub const NUMERIC: u32 = 1700;
const UUID: u32 = 2950;
const TSVECTOR: u32 = 3614;
const JSONB: u32 = 3802;

/// Each built-in array comes with its element. Those with `TEXT` hold characters, addresses or ranges.
const ARRAYS: [(u32, u32); 39] = [
    (143, XML),
    (199, JSON),
    (651, TEXT),
    (775, TEXT),
    (791, MONEY),
    (1000, BOOL),
    (1001, BYTEA),
    (1002, TEXT),
    (1003, TEXT),
    (1005, INT2),
    (1007, INT4),
    (1009, TEXT),
    (1014, TEXT),
    (1015, TEXT),
    (1016, INT8),
    (1017, POINT),
    (1021, FLOAT4),
    (1022, FLOAT8),
    (1028, OID),
    (1040, TEXT),
    (1041, TEXT),
    (1115, TIMESTAMP),
    (1182, DATE),
    (1183, TIME),
    (1185, TIMESTAMPTZ),
    (1187, INTERVAL),
    (1231, NUMERIC),
    (1270, TIMETZ),
    (1561, BIT),
    (1563, VARBIT),
    (2951, UUID),
    (3643, TSVECTOR),
    (3807, JSONB),
    (3905, TEXT),
    (3907, TEXT),
    (3909, TEXT),
    (3911, TEXT),
    (3913, TEXT),
    (3927, TEXT),
];

#[derive(Deserialize)]
struct CustomType {
    oid: u32,
    name: String,
    class: char,
    base: u32,
    modifier: i32,
    element: u32,
    labels: Arc<[String]>,
    members: Vec<Option<String>>,
}

#[derive(Deserialize)]
#[serde(from = "Vec<CustomType>")]
pub struct Types(HashMap<u32, CustomType>);

impl From<Vec<CustomType>> for Types {
    fn from(types: Vec<CustomType>) -> Self {
        Self(types.into_iter().map(|custom| (custom.oid, custom)).collect())
    }
}

impl Types {
    pub fn of(&self, oid: u32, modifier: i32) -> ColumnType {
        let array = |element| match self.of(element, modifier) {
            ColumnType { is_hstore: true, .. } => DataType::Array(DataType::Text.into()),
            // An array of a domain over an array has arrays as its elements' text.
            ColumnType {
                kind: DataType::Array(_),
                ..
            } => DataType::Array(DataType::Text.into()),
            ColumnType { kind, .. } => DataType::Array(kind.into()),
        };
        let custom = self.0.get(&oid);
        let is_named = |name| custom.is_some_and(|custom| custom.class == 'b' && custom.name == name);
        let kind = match (custom, ARRAYS.iter().find(|(array, _)| *array == oid)) {
            (Some(domain), _) if domain.class == 'd' => return self.of(domain.base, domain.modifier),
            (Some(custom), _) if custom.class == 'e' => DataType::Enum {
                labels: custom.labels.clone(),
            },
            (Some(custom), _) if custom.element != 0 => array(custom.element),
            (None, Some((_, element))) => array(*element),
            _ if is_named("hstore") => DataType::Json,
            _ if is_named("ltree") => DataType::Notation(Notation::LabelPath),
            _ => built_in(oid, modifier),
        };
        ColumnType {
            kind,
            is_hstore: is_named("hstore"),
        }
    }

    /// The text of a type's values changes if one of these does: an enum's labels, or a composite's list of fields. A new
    /// label comes last, and changes no value.
    pub fn members(&self, oid: u32) -> &[Option<String>] {
        match self.0.get(&oid) {
            Some(domain) if domain.class == 'd' => self.members(domain.base),
            Some(array) if array.element != 0 => self.members(array.element),
            Some(custom) => &custom.members,
            None => &[],
        }
    }
}

fn built_in(oid: u32, modifier: i32) -> DataType {
    let int = |bytes| DataType::Int { bytes, unsigned: false };
    let precision = u8::try_from(modifier).unwrap_or(6);
    match oid {
        BOOL => DataType::Boolean,
        BIT if modifier == 1 => DataType::Boolean,
        BIT | VARBIT => DataType::BitString {
            length: modifier.try_into().ok(),
        },
        BYTEA => DataType::Bytes,
        INT2 => int(2),
        INT4 => int(4),
        INT8 => int(8),
        OID => DataType::Int {
            bytes: 4,
            unsigned: true,
        },
        FLOAT4 => DataType::Float,
        FLOAT8 => DataType::Double,
        NUMERIC => numeric(modifier),
        MONEY => DataType::Money,
        JSON | JSONB => DataType::Json,
        XML => DataType::Notation(Notation::Xml),
        UUID => DataType::Notation(Notation::Uuid),
        TSVECTOR => DataType::Notation(Notation::SearchVector),
        POINT => DataType::Geometry { point: true },
        DATE => DataType::Date,
        TIME => DataType::TimeOfDay { precision },
        TIMETZ => DataType::ZonedTime,
        TIMESTAMP => DataType::DateTime { precision },
        TIMESTAMPTZ => DataType::Timestamp { precision },
        INTERVAL => DataType::Interval,
        _ => DataType::Text,
    }
}

/// A scale that is negative or above the precision fits no sink's decimal, so such values carry their own.
pub fn numeric(modifier: i32) -> DataType {
    let packed = modifier.wrapping_sub(4);
    match (u8::try_from(packed >> 16), u8::try_from(packed & 0x7FF)) {
        (Ok(precision), Ok(scale)) if scale <= precision => DataType::Decimal { precision, scale },
        _ => DataType::Numeric,
    }
}

pub fn is_large(oid: u32, modifier: i32) -> bool {
    matches!(oid, TEXT | BYTEA | XML) || oid == VARCHAR && !(0..1 << 14).contains(&modifier)
}
