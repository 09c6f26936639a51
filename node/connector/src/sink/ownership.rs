//! Who may write a pipeline, where a `run` and a cluster, or two clusters, have one of the same name and sink.
//!
//! The newcomer takes it over, and the one that it displaces is refused until an operator restarts it. Each sink keeps the
//! [`PipelineOwner`] where all of them can see it.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{FencingToken, WriterIdentity};

use tailrace_change::{Error, ErrorKind, Result};

const MOST_DISPLACED: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PipelineOwner {
    #[serde(flatten)]
    pub identity: WriterIdentity,
    /// The clusters that held the pipeline before, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<String>,
}

/// How a shard's last attempt on this node went.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Admitted,
    Refused { epoch: u64 },
}

/// One node's view, for one pipeline.
pub struct Ownership {
    identity: WriterIdentity,
    standings: Mutex<HashMap<String, Standing>>,
}

impl Ownership {
    pub fn new(identity: WriterIdentity) -> Self {
        Self { identity, standings: Mutex::default() }
    }

    pub fn as_first_holder(&self) -> PipelineOwner {
        PipelineOwner { identity: self.identity.clone(), displaced: Vec::new() }
    }

    pub fn is_foreign(&self, holder: &PipelineOwner) -> bool {
        holder.identity.cluster != self.identity.cluster
    }

    /// The holder that the sink is to name from now on, unless the task is refused.
    pub fn succeed(&self, claim: &FencingToken, holder: Option<&PipelineOwner>) -> Result<PipelineOwner> {
        let Some(holder) = holder else { return Ok(self.as_first_holder()) };
        let mut displaced = holder.displaced.clone();
        if self.is_foreign(holder) {
            let (cluster, standing) = (&self.identity.cluster, self.standings.lock().get(&claim.shard).copied());
            // A task that was refused has stopped, so only an operator makes it ask again without a move.
            let is_restarted = standing == Some(Standing::Refused { epoch: claim.epoch });
            if !is_restarted && (standing.is_some() || displaced.contains(cluster)) {
                return Err(refusal(holder));
            }
            displaced.retain(|earlier| earlier != cluster);
            // A `run` that is started again is a newcomer.
            if !holder.identity.is_run {
                displaced.insert(0, holder.identity.cluster.clone());
                displaced.truncate(MOST_DISPLACED);
            }
        }
        Ok(PipelineOwner { identity: self.identity.clone(), displaced })
    }

    /// Records the answer that the task gets in the end.
    pub fn note(&self, claim: &FencingToken, is_admitted: bool) {
        let standing = if is_admitted { Standing::Admitted } else { Standing::Refused { epoch: claim.epoch } };
        self.standings.lock().insert(claim.shard.clone(), standing);
    }
}

fn refusal(holder: &PipelineOwner) -> Error {
    let cause = format!("{} has taken the pipeline over, and only one may write it", holder.identity);
    Error::of(ErrorKind::Displaced, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(cluster: &str) -> Ownership {
        Ownership::new(WriterIdentity { cluster: cluster.into(), is_run: cluster == "run", ..Default::default() })
    }

    fn claim(epoch: u64) -> FencingToken {
        FencingToken { shard: "s".into(), epoch }
    }

    #[test]
    fn a_displaced_cluster_stays_out_on_every_node_until_an_operator_restarts_it() {
        let old = node("old");
        let run = node("run").succeed(&claim(1), Some(&old.as_first_holder())).unwrap();
        let new = node("new").succeed(&claim(1), Some(&run)).unwrap();
        assert!(old.succeed(&claim(1), Some(&new)).unwrap_err().cause.contains("cluster new"));

        old.note(&claim(1), false);
        assert!(old.succeed(&claim(3), Some(&new)).is_err(), "a move is no restart");
        assert_eq!(old.succeed(&claim(1), Some(&new)).unwrap().displaced, ["new"]);
    }

    #[test]
    fn a_displaced_run_stays_out_only_while_its_process_lasts() {
        let run = node("run");
        run.note(&claim(1), true);
        let new = node("new").succeed(&claim(1), Some(&run.as_first_holder())).unwrap();
        assert!(run.succeed(&claim(1), Some(&new)).is_err());
        assert!(node("run").succeed(&claim(1), Some(&new)).is_ok());
    }
}
