//! A commit can be streamed before queries see it, as while it waits for a standby. A snapshot says which ones they see.

use std::str::FromStr;

use serde::Deserialize;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Snapshot {
    /// All transactions before this one had ended.
    pub oldest: u64,
    next: u64,
    running: Vec<u64>,
}

impl Snapshot {
    /// The stream gives only the low half of an id, which stands for the nearest whole one.
    pub fn sees(&self, xid: u32) -> bool {
        let distance = xid.wrapping_sub(self.next as u32) as i32;
        distance < 0 && !self.running.contains(&self.next.wrapping_add_signed(distance.into()))
    }
}

impl TryFrom<String> for Snapshot {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let ids = text
            .split_terminator([':', ','])
            .map(u64::from_str)
            .collect::<Result<Vec<_>, _>>();
        match ids.as_deref() {
            Ok(&[oldest, next, ref running @ ..]) => Ok(Self {
                oldest,
                next,
                running: running.to_vec(),
            }),
            _ => Err("it is no snapshot"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_sees_what_had_ended_on_either_side_of_a_wraparound() {
        let epoch = 1u64 << 32;
        let snapshot = Snapshot::try_from(format!("{}:{}:{},{}", epoch - 2, epoch + 6, epoch - 2, epoch + 4)).unwrap();
        let seen = [u32::MAX - 2, u32::MAX - 1, u32::MAX, 3, 4, 5, 6, 7].map(|xid| snapshot.sees(xid));
        assert_eq!(seen, [true, false, true, true, false, true, false, false]);
        assert!(Snapshot::try_from("7:7:".to_owned()).unwrap().sees(6));
    }
}
