//! Asks whether an election could be won, before standing in it. openraft 0.9 has no pre-vote, and a hopeless candidate
//! does harm: each try raises its term, and so outbids the voter that could win.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};
use openraft::{Vote, raft::VoteRequest};

use super::{Raft, network::ask_for_vote};
use crate::peers::Peers;

/// Whether a majority of the voters answer this node, each with a log no longer than its own.
pub(crate) async fn could_win(raft: &Raft, peers: &Arc<Peers>) -> bool {
    let stored = raft.metrics().borrow().membership_config.clone();
    let (membership, own) = (stored.membership(), peers.node());
    if membership.voter_ids().all(|voter| voter != own) {
        return false;
    }
    let own_log = raft.data_metrics().borrow().last_log;
    // The lowest of all votes changes nothing, and its refusal tells where the voter's log ends.
    let sound_out = |voter| async move {
        let answer = ask_for_vote(peers.clone(), voter, VoteRequest::new(Vote::default(), own_log)).await.ok()?;
        (answer.last_log_id <= own_log).then_some(voter)
    };
    let others = membership.voter_ids().filter(|voter| *voter != own);
    let mut answers: FuturesUnordered<_> = others.map(sound_out).collect();
    let mut backers = BTreeSet::from([own]);
    while membership.get_joint_config().iter().any(|voters| voters.intersection(&backers).count() * 2 <= voters.len()) {
        let Some(answer) = answers.next().await else { return false };
        backers.extend(answer);
    }
    true
}
