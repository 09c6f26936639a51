//! This module tells an operator what a reset would skip or read again.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use crate::position::Position;

pub fn effects(current: &Position, target: &Position) -> Vec<String> {
    if target.is_latest {
        let known = current
            .offsets
            .iter()
            .map(|(topic, next)| format!(" In {topic} that is all from offset {next}."));
        return vec![known.fold(
            "It skips every record that has not been read.".to_owned(),
            |all, one| all + &one,
        )];
    }
    let effect = |topic: &String| {
        let [from, to] = [current, target].map(|position| position.offsets.get(topic).copied().unwrap_or(0));
        match to.cmp(&from) {
            Ordering::Greater => Some(format!("It skips the offsets {from} to {} of {topic}.", to - 1)),
            Ordering::Less => Some(format!("It reads the offsets {to} to {} of {topic} again.", from - 1)),
            Ordering::Equal => None,
        }
    };
    let topics: BTreeSet<_> = current.offsets.keys().chain(target.offsets.keys()).collect();
    topics.into_iter().filter_map(effect).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_that_a_reset_leaves_out_is_read_again() {
        let [current, target] =
            [r#"{"offsets":{"a":5,"b":3}}"#, r#"{"offsets":{"a":9}}"#].map(|json| Position::parse(json).unwrap());
        let expected = [
            "It skips the offsets 5 to 8 of a.",
            "It reads the offsets 0 to 2 of b again.",
        ];
        assert_eq!(effects(&current, &target), expected);
    }
}
