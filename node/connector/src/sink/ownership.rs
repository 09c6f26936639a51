//! This module decides who may write a pipeline where a `run` and a cluster, or two clusters, have one of the same name
//! and sink.
//!
//! The newcomer takes it over, and the one that it displaces is refused until an operator restarts it. Each sink keeps
//! the [`PipelineOwner`] where all of them can see it.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result};

use crate::{FencingToken, WriterIdentity};

const MOST_DISPLACED: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PipelineOwner {
    #[serde(flatten)]
    pub identity: WriterIdentity,
    /// These clusters held the pipeline before. The newest is first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<String>,
}

/// A shard's last attempt on this node got this answer.
#[derive(Clone, Copy, PartialEq)]
enum OpenOutcome {
    Admitted,
    Refused { epoch: u64 },
}

/// Each node keeps one of these for each pipeline.
pub struct Ownership {
    identity: WriterIdentity,
    admissions: Mutex<HashMap<String, OpenOutcome>>,
}

impl Ownership {
    pub fn new(identity: WriterIdentity) -> Self {
        Self {
            identity,
            admissions: Mutex::default(),
        }
    }

    pub fn as_first_holder(&self) -> PipelineOwner {
        PipelineOwner {
            identity: self.identity.clone(),
            displaced: Vec::new(),
        }
    }

    pub fn is_foreign(&self, owner: &PipelineOwner) -> bool {
        owner.identity.cluster != self.identity.cluster
    }

    /// This method returns the owner that the sink is to name from now on, unless the task is refused.
    pub fn succeed(&self, token: &FencingToken, owner: Option<&PipelineOwner>) -> Result<PipelineOwner> {
        let Some(owner) = owner else {
            return Ok(self.as_first_holder());
        };
        let mut displaced = owner.displaced.clone();
        if self.is_foreign(owner) {
            let cluster = &self.identity.cluster;
            let admission = self.admissions.lock().get(&token.shard).copied();
            // A task that was refused has stopped, so only an operator makes it ask again without a move.
            let is_restarted = admission == Some(OpenOutcome::Refused { epoch: token.epoch });
            if !is_restarted && (admission.is_some() || displaced.contains(cluster)) {
                return Err(refusal(owner));
            }
            displaced.retain(|earlier| earlier != cluster);
            // A `run` that is started again is a newcomer.
            if !owner.identity.is_run {
                displaced.insert(0, owner.identity.cluster.clone());
                displaced.truncate(MOST_DISPLACED);
            }
        }
        Ok(PipelineOwner {
            identity: self.identity.clone(),
            displaced,
        })
    }

    /// This method records the answer that the task gets in the end.
    pub fn note(&self, token: &FencingToken, is_admitted: bool) {
        let admission = if is_admitted {
            OpenOutcome::Admitted
        } else {
            OpenOutcome::Refused { epoch: token.epoch }
        };
        self.admissions.lock().insert(token.shard.clone(), admission);
    }
}

fn refusal(owner: &PipelineOwner) -> Error {
    let cause = format!(
        "{} has taken the pipeline over, and only one may write it",
        owner.identity
    );
    Error::of(ErrorKind::Displaced, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(cluster: &str) -> Ownership {
        Ownership::new(WriterIdentity {
            cluster: cluster.into(),
            is_run: cluster == "run",
            ..Default::default()
        })
    }

    fn token(epoch: u64) -> FencingToken {
        FencingToken::new("s", epoch)
    }

    #[test]
    fn a_displaced_cluster_stays_out_on_every_node_until_an_operator_restarts_it() {
        let old = node("old");
        let run = node("run").succeed(&token(1), Some(&old.as_first_holder())).unwrap();
        let new = node("new").succeed(&token(1), Some(&run)).unwrap();
        assert!(
            old.succeed(&token(1), Some(&new))
                .unwrap_err()
                .cause
                .contains("cluster new")
        );

        old.note(&token(1), false);
        assert!(old.succeed(&token(3), Some(&new)).is_err(), "a move is no restart");
        assert_eq!(old.succeed(&token(1), Some(&new)).unwrap().displaced, ["new"]);
    }

    #[test]
    fn a_displaced_run_stays_out_only_while_its_process_lasts() {
        let run = node("run");
        run.note(&token(1), true);
        let new = node("new").succeed(&token(1), Some(&run.as_first_holder())).unwrap();
        assert!(run.succeed(&token(1), Some(&new)).is_err());
        assert!(node("run").succeed(&token(1), Some(&new)).is_ok());
    }
}
