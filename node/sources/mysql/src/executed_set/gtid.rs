//! MySQL's GTID sets may have holes and tags.

use std::collections::BTreeMap;
use std::fmt;

use mysql_async::{GnoInterval, Sid};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A series is a server's UUID and a tag, which is empty for plain GTIDs.
pub type Series = (Uuid, String);

/// Each series has ordered ranges `(first, last)` that neither overlap nor touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GtidSet(BTreeMap<Series, Vec<(u64, u64)>>);

impl GtidSet {
    pub fn parse(text: &str) -> Option<Self> {
        let mut set = Self::default();
        // The mysql client prints the line breaks in a set as `\n`.
        for entry in text
            .replace("\\n", "")
            .split(',')
            .map(str::trim)
            .filter(|entry| !entry.is_empty())
        {
            let (uuid, parts) = entry.split_once(':')?;
            let mut series = (Uuid::parse_str(uuid.trim()).ok()?, String::new());
            for part in parts.split(':').map(str::trim) {
                if part.starts_with(|first: char| first.is_ascii_digit()) {
                    let (first, last) = part.split_once('-').unwrap_or((part, part));
                    let (first, last): (i64, i64) = (first.parse().ok()?, last.parse().ok()?);
                    if !(1..=last).contains(&first) {
                        return None;
                    }
                    set.add(&series, first as u64, last as u64);
                } else {
                    let is_tag =
                        (1..=32).contains(&part.len()) && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
                    if !is_tag {
                        return None;
                    }
                    series.1 = part.to_ascii_lowercase();
                }
            }
        }
        Some(set)
    }

    pub fn count(&self) -> u64 {
        self.0
            .values()
            .flatten()
            .fold(0, |sum, (first, last)| sum.saturating_add(last - first + 1))
    }

    pub fn add(&mut self, series: &Series, first: u64, last: u64) {
        let Some(ranges) = self.0.get_mut(series) else {
            self.0.insert(series.clone(), vec![(first, last)]);
            return;
        };
        let from = ranges.partition_point(|range| range.1.saturating_add(1) < first);
        let to = ranges.partition_point(|range| range.0 <= last.saturating_add(1));
        if from == to {
            ranges.insert(from, (first, last));
        } else {
            ranges[from] = (first.min(ranges[from].0), last.max(ranges[to - 1].1));
            ranges.drain(from + 1..to);
        }
    }

    pub fn extend(&mut self, other: &Self) {
        for (series, ranges) in &other.0 {
            ranges.iter().for_each(|(first, last)| self.add(series, *first, *last));
        }
    }

    pub fn contains(&self, series: &Series, first: u64, last: u64) -> bool {
        self.0.get(series).is_some_and(|ranges| {
            ranges
                .get(ranges.partition_point(|range| range.1 < last))
                .is_some_and(|range| range.0 <= first)
        })
    }

    pub fn has_server(&self, uuid: &str) -> bool {
        self.0.keys().any(|(server, _)| Uuid::parse_str(uuid) == Ok(*server))
    }

    /// This method returns the transactions of the servers whose UUIDs are chosen.
    pub fn of_servers(&self, is_chosen: impl Fn(&str) -> bool) -> Self {
        let mut chosen = self.clone();
        chosen.0.retain(|(server, _), _| is_chosen(&server.to_string()));
        chosen
    }

    pub fn covers(&self, other: &Self) -> bool {
        other
            .0
            .iter()
            .all(|(series, ranges)| ranges.iter().all(|(first, last)| self.contains(series, *first, *last)))
    }

    pub fn minus(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for (series, ranges) in &self.0 {
            let holes = other.0.get(series).map_or(&[][..], Vec::as_slice);
            for &(mut first, last) in ranges {
                for hole in holes.iter().filter(|hole| hole.0 <= last) {
                    if hole.0 > first {
                        rest.add(series, first, hole.0 - 1);
                    }
                    first = first.max(hole.1.saturating_add(1));
                }
                if first <= last {
                    rest.add(series, first, last);
                }
            }
        }
        rest
    }

    /// This method returns the set with the earlier transactions too, if a series is one transaction other than its
    /// first.
    pub fn with_predecessors_of_singles(&self) -> Option<Self> {
        let mut filled = self.clone();
        for (series, ranges) in &self.0 {
            if let [(first, last)] = ranges[..]
                && first == last
            {
                filled.add(series, 1, last);
            }
        }
        (filled != *self).then_some(filled)
    }

    /// This method adds the series of `other` that it does not name.
    pub fn complete_from(&mut self, other: &Self) {
        for (series, ranges) in &other.0 {
            self.0.entry(series.clone()).or_insert_with(|| ranges.clone());
        }
    }

    pub fn to_sids(&self) -> Vec<Sid<'static>> {
        let sids = self.0.iter().map(|((uuid, tag), ranges)| {
            // The tag's type is only reachable through the parser.
            let tagged = if tag.is_empty() {
                None
            } else {
                format!("{uuid}:{tag}:1").parse::<Sid>().ok()
            };
            let intervals = ranges
                .iter()
                .map(|(first, last)| GnoInterval::new(*first, last.saturating_add(1)));
            tagged
                .unwrap_or(Sid::new(uuid.into_bytes()))
                .with_intervals(intervals.collect())
        });
        sids.collect()
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut previous = None;
        for ((uuid, tag), ranges) in &self.0 {
            match previous.replace(uuid) {
                None => write!(f, "{uuid}")?,
                Some(previous) if previous != uuid => write!(f, ",{uuid}")?,
                Some(_) => {}
            }
            if !tag.is_empty() {
                write!(f, ":{tag}")?;
            }
            for (first, last) in ranges {
                if first == last {
                    write!(f, ":{first}")
                } else {
                    write!(f, ":{first}-{last}")
                }?;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for GtidSet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or(format!("{text:?} is not a GTID set"))
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const U: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    #[test]
    fn holes_and_tags_are_kept() {
        let saved = GtidSet::parse(&format!("{U}:1-40:900-910")).unwrap();
        let server = GtidSet::parse(&format!("{}:1-55:900-910:OPS:1-2,\n", U.to_uppercase())).unwrap();
        assert_eq!(server.minus(&saved).to_string(), format!("{U}:41-55:ops:1-2"));
        assert_eq!(server.to_sids()[1].to_string(), format!("{U}:ops:1-2"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_a_set_of_numbers(ranges in prop::array::uniform2(prop::collection::vec((1..40u64, 0..6u64), 0..8))) {
            let series = (Uuid::nil(), String::new());
            let numbers = ranges.clone().map(|ranges| ranges.iter().flat_map(|(first, more)| *first..=first + more).collect::<BTreeSet<_>>());
            let sets = ranges.map(|ranges| {
                let mut set = GtidSet::default();
                ranges.iter().for_each(|(first, more)| set.add(&series, *first, first + more));
                set
            });
            let rest = GtidSet::parse(&sets[0].minus(&sets[1]).to_string()).unwrap();
            prop_assert_eq!((0..50).filter(|n| rest.contains(&series, *n, *n)).collect::<BTreeSet<_>>(), &numbers[0] - &numbers[1]);
            prop_assert_eq!(sets[0].covers(&sets[1]), numbers[0].is_superset(&numbers[1]));
        }
    }
}
