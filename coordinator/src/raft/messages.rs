//! This module defines the JSON of those Raft messages for which openraft has no form of its own. Every release must
//! read them alike, since two releases share a cluster during an upgrade.

use openraft::raft::{AppendError, AppendResult};
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use tonic::Status;

use super::{LogId, Meta, Snapshot, StoredMembership, Types, Vote};
use crate::model::unique_id;

pub(crate) fn encode_answer(answer: impl Serialize) -> Result<Vec<u8>, Status> {
    serde_json::to_vec(&Ok::<_, ()>(answer)).map_err(|error| Status::internal(error.to_string()))
}

pub(super) fn decode_answer<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Status> {
    let answer: Result<T, IgnoredAny> =
        serde_json::from_slice(payload).map_err(|_| Status::internal("the Raft answer is malformed"))?;
    answer.map_err(|_| Status::unavailable("the node's Raft refused the message"))
}

#[derive(Serialize, Deserialize)]
pub(crate) enum AppendAnswer {
    Success,
    Conflict,
    HigherVote(Vote),
}

impl From<AppendResult<Types>> for AppendAnswer {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(_) => Self::Success,
            Err(AppendError::Conflict { .. }) => Self::Conflict,
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

impl AppendAnswer {
    /// The request held the entries after `previous`, up to `last`.
    pub(super) fn into_result(
        self,
        previous: Option<LogId>,
        last: Option<LogId>,
    ) -> Result<AppendResult<Types>, Status> {
        Ok(match self {
            Self::Success => Ok(last),
            Self::Conflict => {
                let log_id = previous.ok_or_else(|| Status::internal("the start of a log cannot conflict"))?;
                Err(AppendError::Conflict { log_id, hint: None })
            }
            Self::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        })
    }
}

/// A chunk describes a part of a snapshot.
#[derive(Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub vote: Vote,
    meta: Transfer,
    pub offset: usize,
    /// This field is always empty, since the bytes travel beside the JSON.
    data: [u8; 0],
    pub done: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Transfer {
    last_log_id: Option<LogId>,
    last_membership: StoredMembership,
    snapshot_id: String,
}

impl Chunk {
    pub(super) fn first(
        vote: Vote,
        Meta {
            last_log_id,
            last_membership,
        }: Meta,
    ) -> Self {
        let meta = Transfer {
            last_log_id,
            last_membership,
            snapshot_id: unique_id(),
        };
        Self {
            vote,
            meta,
            offset: 0,
            data: [],
            done: false,
        }
    }
}

/// This buffer holds the part of a snapshot that has arrived.
#[derive(Default)]
pub(crate) struct Incoming(Option<(Vote, Transfer, Vec<u8>)>);

impl Incoming {
    /// This method returns the snapshot once it is whole. A chunk may come twice, but none may be left out.
    pub fn receive(&mut self, chunk: Chunk, bytes: &[u8]) -> Result<Option<Snapshot>, Status> {
        let Chunk {
            vote,
            meta,
            offset,
            done,
            ..
        } = chunk;
        let begun = self
            .0
            .take_if(|(its_vote, its_meta, _)| *its_vote == vote && *its_meta == meta);
        let mut data = begun.map(|(.., data)| data).unwrap_or_default();
        if offset > data.len() {
            return Err(Status::aborted("an earlier part of the snapshot is missing"));
        }
        data.truncate(offset);
        data.extend_from_slice(bytes);
        if !done {
            self.0 = Some((vote, meta, data));
            return Ok(None);
        }
        self.0 = None;
        let meta = Meta {
            last_log_id: meta.last_log_id,
            last_membership: meta.last_membership,
        };
        Ok(Some(Snapshot { meta, snapshot: data }))
    }
}

#[cfg(test)]
mod tests {
    use openraft::raft::{VoteRequest, VoteResponse};
    use serde_json::{Value, json};

    use super::*;

    fn vote() -> Value {
        json!({"leader_id": {"term": 2, "node_id": 7}, "committed": true})
    }

    fn chunk(snapshot_id: &str, offset: usize, done: bool) -> Value {
        let log_id = json!({"leader_id": {"term": 2, "node_id": 7}, "index": 9});
        let membership = json!({"log_id": log_id, "membership": {"configs": [[7]], "nodes": {"7": {}}}});
        let meta = json!({"last_log_id": log_id, "last_membership": membership, "snapshot_id": snapshot_id});
        json!({"vote": vote(), "meta": meta, "offset": offset, "data": [], "done": done})
    }

    fn assert_answer_is_kept<T: Serialize + DeserializeOwned>(answer: Value) {
        let released = json!({"Ok": answer}).to_string();
        let decoded: T = decode_answer(released.as_bytes()).unwrap();
        assert_eq!(String::from_utf8(encode_answer(decoded).unwrap()).unwrap(), released);
    }

    #[test]
    fn messages_have_the_forms_of_the_first_release() {
        for answer in [json!("Success"), json!("Conflict"), json!({"HigherVote": vote()})] {
            assert_answer_is_kept::<AppendAnswer>(answer);
        }
        assert_answer_is_kept::<VoteResponse<Types>>(
            json!({"vote": vote(), "vote_granted": true, "last_log_id": null}),
        );
        serde_json::from_value::<VoteRequest<Types>>(json!({"vote": vote(), "last_log_id": null})).unwrap();
        let decoded: Chunk = serde_json::from_str(&chunk("a", 3, true).to_string()).unwrap();
        assert_eq!(serde_json::to_value(decoded).unwrap(), chunk("a", 3, true));
        assert!(decode_answer::<AppendAnswer>(br#"{"Err":{"Fatal":"Stopped"}}"#).is_err());
    }

    #[test]
    fn a_snapshot_is_made_only_of_all_the_chunks_of_one_transfer() {
        let mut incoming = Incoming::default();
        let mut receive = |id, offset, done, bytes: &str| {
            let chunk = serde_json::from_str(&chunk(id, offset, done).to_string()).unwrap();
            incoming
                .receive(chunk, bytes.as_bytes())
                .map(|whole| whole.map(|it| it.snapshot))
                .map_err(drop)
        };
        assert_eq!(receive("a", 0, false, "ab"), Ok(None));
        assert_eq!(receive("b", 2, true, "xx"), Err(()));
        assert_eq!(receive("a", 2, false, "cd"), Ok(None));
        assert_eq!(receive("a", 2, false, "cd"), Ok(None));
        assert_eq!(receive("a", 4, true, "e"), Ok(Some(b"abcde".to_vec())));
        assert_eq!(receive("a", 0, false, "ab"), Ok(None));
        assert_eq!(receive("a", 4, true, "e"), Err(()));
    }
}
