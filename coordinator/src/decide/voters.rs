//! This module chooses the nodes that vote in Raft. There are five, three or one, they are spread over the zones, and
//! they change as little as possible.

use std::collections::BTreeSet;

use crate::NodeId;

/// A candidate is a voter, or a node that is up and could become one.
#[derive(Clone, Debug)]
pub struct Candidate<'a> {
    pub id: NodeId,
    pub zone: &'a str,
    pub availability: Availability,
    pub is_voter: bool,
    pub is_leader: bool,
}

/// The variants are in order from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Availability {
    Up,
    /// The node is shutting down, or down but expected back. A restart should not reshuffle the voters.
    Away,
    Drained,
    Gone,
}

/// This function ranks a node for a place as voter or learner, and the least rank wins. A node that holds a place keeps
/// it through a restart, which would otherwise cost another node a copy of the whole state.
pub(super) fn rank(availability: Availability, holds_place: bool, chosen_in_zone: usize) -> impl Ord {
    let availability = if holds_place && availability == Availability::Away {
        Availability::Up
    } else {
        availability
    };
    (availability, chosen_in_zone, !holds_place)
}

/// The result is empty only if `candidates` is.
pub fn choose(candidates: &[Candidate]) -> BTreeSet<NodeId> {
    let present = candidates
        .iter()
        .filter(|candidate| candidate.availability != Availability::Gone)
        .count();
    let chosen = if candidates.len() < 3 {
        // Two voters would stop when either did.
        let best = candidates
            .iter()
            .min_by_key(|it| (it.availability, !it.is_voter, !it.is_leader, it.id));
        best.into_iter().collect()
    } else {
        let (three, five) = (pick(candidates, 3), pick(candidates, 5));
        let five_is_safer = present >= 5 && (survives_any_zone(&five) || !survives_any_zone(&three));
        if five_is_safer { five } else { three }
    };
    chosen.iter().map(|candidate| candidate.id).collect()
}

fn pick<'a>(candidates: &'a [Candidate<'a>], count: usize) -> Vec<&'a Candidate<'a>> {
    let mut chosen: Vec<&Candidate> = Vec::new();
    for _ in 0..count {
        let rest = candidates
            .iter()
            .filter(|it| chosen.iter().all(|other| other.id != it.id));
        let best = rest.min_by_key(|it| {
            (
                rank(it.availability, it.is_voter, count_in(&chosen, it.zone)),
                !it.is_leader,
                it.id,
            )
        });
        chosen.extend(best);
    }
    chosen
}

fn count_in(voters: &[&Candidate], zone: &str) -> usize {
    voters.iter().filter(|voter| voter.zone == zone).count()
}

fn survives_any_zone(voters: &[&Candidate]) -> bool {
    voters
        .iter()
        .all(|voter| count_in(voters, voter.zone) * 2 < voters.len())
}

#[cfg(test)]
mod tests {
    use super::{Availability::*, *};

    /// Nodes are numbered from 1, and each letter of `zones` is one node's zone.
    fn chosen(zones: &str, voters: &[NodeId], availabilities: &[(NodeId, Availability)]) -> Vec<NodeId> {
        let candidate = |index: usize| {
            let id = index as NodeId + 1;
            let availability = availabilities
                .iter()
                .find(|(node, _)| *node == id)
                .map_or(Up, |(_, availability)| *availability);
            Candidate {
                id,
                zone: &zones[index..=index],
                availability,
                is_voter: voters.contains(&id),
                is_leader: id == 1,
            }
        };
        choose(&(0..zones.len()).map(candidate).collect::<Vec<_>>())
            .into_iter()
            .collect()
    }

    #[test]
    fn voters_are_one_three_or_five_across_zones() {
        assert_eq!(chosen("ab", &[1], &[]), [1]);
        assert_eq!(chosen("aabc", &[1, 2, 3], &[]), [1, 3, 4]);
        assert_eq!(chosen("aaabbc", &[1, 4, 6], &[]), [1, 2, 4, 5, 6]);
        assert_eq!(chosen("aaaaa", &[1], &[]), [1, 2, 3, 4, 5]);
    }

    #[test]
    fn three_are_preferred_to_five_that_one_zone_could_stop() {
        assert_eq!(chosen("aaabc", &[1, 4, 5], &[]), [1, 4, 5]);
    }

    #[test]
    fn a_voter_is_replaced_only_when_gone_or_drained() {
        assert_eq!(chosen("abcc", &[1, 2, 4], &[(4, Away)]), [1, 2, 4]);
        assert_eq!(chosen("abca", &[1, 2, 3], &[(3, Gone)]), [1, 2, 4]);
        assert_eq!(chosen("abcc", &[1, 2, 3], &[(3, Drained)]), [1, 2, 4]);
        assert_eq!(
            chosen("abc", &[1, 2, 3], &[(3, Gone)]),
            [1, 2, 3],
            "there is no substitute"
        );
    }

    #[test]
    fn a_sole_voter_that_leaves_passes_its_vote_on() {
        assert_eq!(chosen("ab", &[1], &[(1, Away)]), [2]);
    }
}
