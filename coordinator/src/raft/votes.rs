//! Lets a change of voters finish when its leader falls between its two entries.
//!
//! A node that holds the second entry, which takes its vote away, never stands in openraft 0.9. Yet a candidate that
//! holds only the first still needs that vote, and is refused it for its shorter log; so nobody could lead again. Such a
//! node therefore does not compare logs with such a candidate. That is safe, since the first entry is committed:
//! whatever else is committed, a majority of the new voters hold, and the candidate needs a majority of those too.

use openraft::{
    error::RaftError,
    raft::{VoteRequest, VoteResponse},
};

use super::Raft;
use crate::NodeId;

pub(crate) async fn vote(
    raft: &Raft,
    node: NodeId,
    mut request: VoteRequest<NodeId>,
) -> Result<VoteResponse<NodeId>, RaftError<NodeId>> {
    let offered = request.last_log_id;
    let is_waived = raft.with_raft_state(move |state| {
        let (first, second) = (state.membership_state.committed(), state.membership_state.effective());
        first.voter_ids().any(|id| id == node) && second.voter_ids().all(|id| id != node) && offered >= *first.log_id()
    });
    if !is_waived.await? {
        return raft.vote(request).await;
    }
    request.last_log_id = offered.max(raft.data_metrics().borrow().last_log);
    Ok(VoteResponse { last_log_id: offered, ..raft.vote(request).await? })
}
