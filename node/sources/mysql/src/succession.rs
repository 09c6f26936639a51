//! A shard that replaces others is made from their replicas, so its binlog has their transactions under their GTIDs.
//!
//! Going on from a predecessor's position is therefore a failover, with the same checks: the host must have all that
//! was sent, and must not have purged what was not.

use async_trait::async_trait;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::SuccessionSource;

use crate::MysqlSource;
use crate::config::Role;
use crate::executed_set::{ExecutedSet, GtidSet};
use crate::position::Position;
use crate::server::{HostFinder, Login, Server};
use crate::start::checkpointed;

const RESET: &str = "Start the shard with `tailrace copy PIPELINE --shard SHARD`, which copies its rows again.";

fn transferable(position: &str) -> Result<Position> {
    let (cause, fix) = match checkpointed(position) {
        None => ("it has yet to find its place in the binlog", "Let it run."),
        Some(position) if position.copy.has_work() => ("a copy is under way", "Let the copy finish."),
        Some(position) if matches!(position.executed_set, ExecutedSet::Binlog { .. }) => (
            "its position has no GTIDs, and means nothing on another server",
            "Take `replaces` out of the list, and turn GTIDs on first.",
        ),
        Some(position) => return Ok(position),
    };
    Err(Error::new(ErrorKind::Unsupported, cause, fix))
}

fn gtids(executed_set: &mut ExecutedSet) -> Result<&mut GtidSet> {
    match executed_set {
        ExecutedSet::Gtids(set) => Ok(set),
        _ => Err(Error::new(ErrorKind::Unsupported, "a merge needs MySQL's GTIDs", RESET)),
    }
}

/// Two shards may have read the same server's transactions up to different points, and sent different rows of them.
/// The one that is behind has missed nothing only if its history has left that server's since.
fn require_nothing_between(ahead: &GtidSet, behind: &GtidSet) -> Result<()> {
    let between = ahead.minus(behind).of_servers(|server| behind.has_server(server));
    let has_moved_on = behind.of_servers(|server| !ahead.has_server(server)).count() > 0;
    if between.count() == 0 || has_moved_on {
        return Ok(());
    }
    let cause = format!("only some of the shards that it replaces have sent their rows of transactions {between}");
    Err(Error::new(ErrorKind::Unsupported, cause, RESET))
}

fn join(positions: &[&str]) -> Result<String> {
    let mut all = positions
        .iter()
        .map(|it| transferable(it))
        .collect::<Result<Vec<_>>>()?;
    if let [only] = &all[..] {
        return Ok(only.to_json());
    }
    let sets = all.iter_mut().map(|it| gtids(&mut it.executed_set).cloned());
    let sets = sets.collect::<Result<Vec<_>>>()?;
    let mut sent = GtidSet::default();
    for ahead in &sets {
        sets.iter()
            .try_for_each(|behind| require_nothing_between(ahead, behind))?;
        sent.extend(ahead);
    }
    let mut joined = Position::new(ExecutedSet::Gtids(sent.clone()));
    // The first position comes last, so the joined one keeps what it knows of its log and its tables.
    for (position, own) in all.into_iter().zip(&sets).rev() {
        for (id, mut from) in position.prepared {
            gtids(&mut from)?.extend(&sent.minus(own));
            joined.prepared.insert(id, from);
        }
        joined.partial.extend(position.partial);
        joined.cascades.extend(position.cascades);
        joined = Position {
            copy: position.copy,
            schema: position.schema,
            fingerprint: position.fingerprint,
            folds_names: position.folds_names,
            ..joined
        };
    }
    Ok(joined.to_json())
}

impl MysqlSource {
    /// The task's own finder remembers what its hosts have lacked, so this one is new.
    async fn probe(&self, hosts: &[String]) -> Result<Server> {
        HostFinder::new(Login::new(self.config.clone())).find(hosts, None).await
    }
}

#[async_trait]
impl SuccessionSource for MysqlSource {
    fn require_transferable(&self, position: &str) -> Result<()> {
        transferable(position).map(drop)
    }

    fn join(&self, positions: &[&str]) -> Result<String> {
        join(positions)
    }

    async fn written_on(&self, former: &str, hosts: &[String]) -> Result<Option<String>> {
        let former = self.probe(&[former.to_owned()]).await?.info;
        let present = self.probe(hosts).await?.info;
        let identity = former.settings.identity();
        Ok(match (&former.executed, &present.executed) {
            (ExecutedSet::Gtids(written), ExecutedSet::Gtids(continued)) if continued.has_server(identity) => {
                Some(written.of_servers(|server| server == identity).to_string())
            }
            _ => None,
        })
    }

    async fn lacking(&self, hosts: &[String], transactions: &str) -> Result<Option<String>> {
        let Some(wanted @ ExecutedSet::Gtids(_)) = ExecutedSet::parse(transactions) else {
            return Ok(None);
        };
        let mut lacking = None;
        for host in hosts {
            // A host that is down takes no writes.
            let Ok(server) = self.probe(std::slice::from_ref(host)).await else {
                continue;
            };
            if server.info.executed.covers(&wanted) {
                return Ok(None);
            }
            if server.info.settings.role() == Role::Primary {
                lacking = Some(wanted.beyond(&server.info.executed));
            }
        }
        Ok(lacking)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each digit before a colon stands for a server's UUID.
    fn position(set: &str) -> String {
        let series = set
            .split(',')
            .map(|it| format!("00000000-0000-0000-0000-00000000000{it}"));
        Position::new(ExecutedSet::parse(&Vec::from_iter(series).join(",")).unwrap()).to_json()
    }

    #[test]
    fn positions_are_joined_only_if_no_shard_may_have_rows_to_send_of_what_another_has_read() {
        let joined = |one, other| join(&[&position(one), &position(other)]).map_err(|error| error.cause);
        assert_eq!(joined("1:1-5", "2:1-7"), Ok(position("1:1-5,2:1-7")));
        assert_eq!(joined("1:1-9", "1:1-5,2:1"), Ok(position("1:1-9,2:1")));
        assert_eq!(joined("1:1-5", "1:1-5"), Ok(position("1:1-5")));
        assert!(joined("1:1-5", "1:1-9,2:1").unwrap_err().ends_with("1:6-9"));
    }

    #[test]
    fn a_position_without_gtids_or_with_a_copy_is_not_handed_over() {
        for (position, why) in [
            (r#"{"binlog":{"server":"u","file":"b.1","offset":4}}"#, "no GTIDs"),
            (
                r#"{"gtids":"","copy":{"sweeps":[{"tables":{"include":["a.*"]}}]}}"#,
                "a copy",
            ),
        ] {
            assert!(transferable(position).unwrap_err().cause.contains(why));
        }
    }
}
