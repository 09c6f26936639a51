//! A log sequence number is a byte's place in the write-ahead log.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tailrace_copy::LogOffset;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Lsn(pub u64);

impl FromStr for Lsn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let parsed = text
            .split_once('/')
            .and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        parsed
            .map(Self)
            .ok_or_else(|| format!("{text:?} is no LSN, such as 16/B374D848"))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl TryFrom<String> for Lsn {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

impl From<Lsn> for LogOffset {
    fn from(lsn: Lsn) -> Self {
        lsn.0.into()
    }
}
