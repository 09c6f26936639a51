//! This module chooses which nodes follow the Raft log without a vote. The leader sends every entry to each, so they
//! are few however large the cluster; and they are spread over the zones, to stand in for a voter or be the seed of a
//! recovery.

use std::collections::BTreeSet;

use super::voters::{Availability, rank};
use crate::NodeId;

#[derive(Clone, Debug)]
pub struct Candidate<'a> {
    pub id: NodeId,
    pub zone: &'a str,
    pub availability: Availability,
    pub is_voter: bool,
    /// The node follows the log already.
    pub is_member: bool,
}

/// This function returns enough learners to make `replicas` with the voters. A voter that is to be replaced takes up no
/// place.
pub fn learners(candidates: &[Candidate], replicas: usize) -> BTreeSet<NodeId> {
    let mut chosen: Vec<_> = candidates
        .iter()
        .filter(|it| it.is_voter && it.availability <= Availability::Away)
        .collect();
    while chosen.len() < replicas {
        let rest = candidates
            .iter()
            .filter(|it| !it.is_voter && chosen.iter().all(|other| other.id != it.id));
        let in_zone = |zone| chosen.iter().filter(|other| other.zone == zone).count();
        let best = rest.min_by_key(|it| (rank(it.availability, it.is_member, in_zone(it.zone)), it.id));
        let Some(best) = best else { break };
        chosen.push(best);
    }
    chosen.iter().filter(|it| !it.is_voter).map(|it| it.id).collect()
}

#[cfg(test)]
mod tests {
    use super::{Availability::*, *};

    /// Nodes are numbered from 1, the first three vote, and each letter of `zones` is one node's zone.
    fn chosen(zones: &str, members: &[NodeId], availabilities: &[(NodeId, Availability)]) -> Vec<NodeId> {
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
                is_voter: id <= 3,
                is_member: members.contains(&id),
            }
        };
        learners(&(0..zones.len()).map(candidate).collect::<Vec<_>>(), 5)
            .into_iter()
            .collect()
    }

    #[test]
    fn learners_are_few_and_go_to_the_zones_with_fewest_replicas() {
        assert_eq!(chosen("abca", &[], &[]), [4]);
        assert_eq!(chosen("aabaabbcc", &[], &[]), [6, 8]);
    }

    #[test]
    fn a_learner_is_replaced_only_when_gone_or_drained() {
        assert_eq!(chosen("abcabcabc", &[7, 8], &[(7, Away)]), [7, 8]);
        assert_eq!(chosen("abcabcabc", &[7, 8], &[(7, Gone)]), [4, 8]);
        assert_eq!(chosen("abcabcabc", &[7, 8], &[(8, Drained)]), [5, 7]);
    }

    #[test]
    fn a_voter_that_is_gone_makes_room_for_a_substitute_from_its_zone() {
        assert_eq!(chosen("abcabcabc", &[7, 8], &[(3, Gone)]), [6, 7, 8]);
    }
}
