//! The finder chooses which of a shard's hosts to read, at the start and for as long as the task runs.
//!
//! A host is fit if `purged ⊆ position ⊆ executed`. A primary that lacks what was published outranks everything:
//! following some other host then would hide that the shard's history has forked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::TaskSettings;
use tokio::sync::watch;

use super::{Host, Login, Server};
use crate::config::Role;
use crate::executed_set::ExecutedSet;

/// Once a fit host has answered, silent ones may delay the choice for this long.
const STRAGGLERS: Duration = Duration::from_millis(300);

pub struct HostFinder {
    login: Arc<Login>,
    /// A primary was first seen to lack these transactions at this time.
    lacking: Mutex<Option<(String, Instant)>>,
    /// The task last left this host because it had stopped getting the primary's changes.
    stale: Mutex<Option<Arc<str>>>,
}

enum Standing {
    Fit(Box<Server>),
    Behind { role: Role, missing: String, forked: bool },
    Unfit(Error),
}

impl HostFinder {
    pub fn new(login: Arc<Login>) -> Self {
        Self { login, lacking: Mutex::default(), stale: Mutex::default() }
    }

    pub async fn find(&self, hosts: &[String], position: Option<&ExecutedSet>) -> Result<Server> {
        let preferred = self.login.config.prefer;
        let mut survey = self.survey(hosts, position).await;
        // The position came from the primary a moment ago, or from a commit that is still finishing.
        for _ in 0..5 {
            let wanted = |standing: &Standing| matches!(standing, Standing::Fit(server) if server.info.settings.role() == preferred);
            let close = |standing: &Standing| matches!(standing, Standing::Behind { role, .. } if *role == preferred);
            if survey.iter().any(|(_, standing)| wanted(standing))
                || !survey.iter().any(|(_, standing)| close(standing))
            {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
            survey = self.survey(hosts, position).await;
        }
        let stale = self.stale.lock().take();
        self.choose(survey, |address| stale.as_deref() != Some(address))
    }

    /// Resolves when the host being read is no longer the right one. `sent` holds the transactions sent so far.
    pub async fn watch(
        &self,
        current: &str,
        mut task_settings: watch::Receiver<TaskSettings>,
        mut sent: watch::Receiver<ExecutedSet>,
    ) -> Error {
        let moving = |why: String| {
            Error::new(ErrorKind::Interrupted, format!("leaving {current}: {why}"), "The task reconnects by itself.")
        };
        let (mut quiet_ticks, mut ticks) = (0u64, 0u64);
        let mut was_missing_changes = false;
        let mut settled = true;
        loop {
            // With one host there is no other to choose.
            let _ = task_settings.wait_for(|now| now.hosts != [current]).await.map(drop);
            tokio::time::sleep(Duration::from_secs(2)).await;
            let hosts = task_settings.borrow().hosts.clone();
            if !hosts.iter().any(|host| host == current) {
                return moving("it is no longer one of the shard's hosts".into());
            }
            ticks += 1;
            let quiet = !sent.has_changed().unwrap_or(true);
            quiet_ticks = if quiet { quiet_ticks + 1 } else { 0 };
            was_missing_changes &= quiet;
            let position = sent.borrow_and_update().clone();
            // A switchover shows as silence, so that is when to look often.
            let due = (1..=5).contains(&quiet_ticks) || !settled || ticks % if quiet { 4 } else { 15 } == 0;
            if hosts.len() < 2 || !due {
                continue;
            }
            let survey = self.survey(&hosts, Some(&position)).await;
            let fit = |wanted: bool| {
                survey.iter().filter_map(move |(address, standing)| match standing {
                    Standing::Fit(server) if (&**address == current) == wanted => Some(&**server),
                    _ => None,
                })
            };
            let Some(here) = fit(true).next() else { continue };
            let preferred = self.login.config.prefer;
            let role = here.info.settings.role();
            let ahead = |other: &&Server| {
                other.info.settings.role() == Role::Primary
                    && !here.executed_like(&position).covers(&other.executed_like(&position))
            };
            let missing_changes =
                fit(false).find(ahead).filter(|_| quiet && position.covers(&here.executed_like(&position)));
            if let (Some(primary), true) = (missing_changes, was_missing_changes) {
                *self.stale.lock() = Some(current.into());
                return moving(format!("it is not getting the changes of {}", primary.host.address));
            }
            was_missing_changes = missing_changes.is_some();
            settled = !was_missing_changes && (role == preferred || preferred == Role::Replica);
            let as_far = |other: &&Server| {
                other.info.settings.role() == preferred
                    && !(preferred == Role::Replica && quiet && !other.info.executed.covers(&here.info.executed))
            };
            if let Some(better) = fit(false).find(as_far).filter(|_| role != preferred) {
                return moving(format!("{} is the preferred kind of host", better.host.address));
            }
            if let Err(error) = self.choose(survey, |_| true) {
                settled = false;
                if error.is_fatal() {
                    return error;
                }
            }
        }
    }

    async fn survey(&self, hosts: &[String], position: Option<&ExecutedSet>) -> Vec<(Arc<str>, Standing)> {
        let probe = |index: usize| async move {
            let host = Host { login: self.login.clone(), address: hosts[index].as_str().into() };
            (index, host.address.clone(), standing(host, position).await.unwrap_or_else(Standing::Unfit))
        };
        let mut probes: FuturesUnordered<_> = (0..hosts.len()).map(probe).collect();
        let mut answers = Vec::new();
        while let Some(answer) = probes.next().await {
            let is_fit = matches!(answer.2, Standing::Fit(_));
            answers.push(answer);
            if is_fit {
                let _ = tokio::time::timeout(STRAGGLERS, async {
                    while let Some(answer) = probes.next().await {
                        answers.push(answer);
                    }
                })
                .await;
                break;
            }
        }
        answers.sort_by_key(|(index, ..)| *index);
        answers.into_iter().map(|(_, address, standing)| (address, standing)).collect()
    }

    fn choose(&self, survey: Vec<(Arc<str>, Standing)>, is_fresh: impl Fn(&str) -> bool) -> Result<Server> {
        let (mut fit, mut problems, mut lacking) = (Vec::new(), Vec::new(), None);
        for (address, standing) in survey {
            match standing {
                Standing::Fit(server) => fit.push(*server),
                Standing::Unfit(error) => problems.push(error),
                Standing::Behind { role: Role::Primary, missing, forked } => lacking = Some((address, missing, forked)),
                Standing::Behind { missing, .. } => problems.push(Error::new(
                    ErrorKind::Unavailable,
                    format!("{address} is behind: it lacks {missing}"),
                    "The task goes on once a host has these transactions.",
                )),
            }
        }
        let has_primary = fit.iter().any(|server| server.info.settings.role() == Role::Primary);
        if let (Some((address, missing, forked)), false) = (lacking, has_primary) {
            return Err(self.primary_lacks(&address, missing, forked));
        }
        self.lacking.lock().take();
        let preferred = self.login.config.prefer;
        let rank = |server: &Server| (is_fresh(&server.host.address), server.info.settings.role() == preferred);
        let best = fit.into_iter().reduce(|best, next| {
            let further =
                !best.info.executed.covers(&next.info.executed) && next.info.executed.covers(&best.info.executed);
            if (rank(&next), further) > (rank(&best), false) { next } else { best }
        });
        best.ok_or_else(|| no_fit_host(&problems))
    }

    /// A new primary may still be applying its relay log, so the task stops only once the gap has stopped closing.
    fn primary_lacks(&self, address: &str, missing: String, forked: bool) -> Error {
        let cause = format!("{address} takes writes but lacks transactions that were already published: {missing}");
        let mut lacking = self.lacking.lock();
        let since =
            lacking.take().filter(|(earlier, _)| *earlier == missing).map_or(Instant::now(), |(_, since)| since);
        *lacking = Some((missing, since));
        let opening = "Restore them on that host and restart the task; or, as after a reset of its binlog,";
        let gap = Error::with_opening(ErrorKind::LogGap, cause, opening);
        let grace = Duration::from_secs(if forked { 3 } else { 20 });
        if since.elapsed() > grace { gap } else { Error { kind: ErrorKind::Unavailable, ..gap } }
    }
}

/// Joins the hosts' problems. The task retries as long as any host may recover, and the fix is that of the worst problem.
fn no_fit_host(problems: &[Error]) -> Error {
    let cause = problems.iter().map(|problem| problem.cause.as_str()).collect::<Vec<_>>().join("; ");
    let Some(worst) = problems.iter().max_by_key(|problem| problem.is_fatal()) else {
        return Error::new(ErrorKind::Config, cause, "List the shard's hosts.");
    };
    let retryable = problems.iter().find(|problem| !problem.is_fatal());
    Error::new(retryable.unwrap_or(worst).kind, cause, worst.fix.clone())
}

async fn standing(host: Host, position: Option<&ExecutedSet>) -> Result<Standing> {
    let mut server = Server::probe(host).await?;
    server.require_unfiltered().await?;
    let Some(position) = position else { return Ok(Standing::Fit(server.into())) };
    let executed = server.executed_like(position);
    if !executed.covers(position) {
        let role = server.info.settings.role();
        return Ok(Standing::Behind { role, missing: position.beyond(&executed), forked: !position.covers(&executed) });
    }
    let purged = server.earliest_like(position).await?;
    if !position.covers(&purged) {
        let cause =
            format!("{} has purged binlogs that were not yet read: {}", server.host.address, purged.beyond(position));
        return Err(Error::with_opening(ErrorKind::LogGap, cause, "Keep binlogs for longer, and"));
    }
    Ok(Standing::Fit(server.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_in_one_hosts_log_stops_the_task_only_if_no_other_host_may_recover() {
        let gap = Error::of(ErrorKind::LogGap, "a has purged it");
        let down = Error::of(ErrorKind::Unavailable, "b is down");
        let both = no_fit_host(&[gap.clone(), down]);
        assert_eq!(both, Error::new(ErrorKind::Unavailable, "a has purged it; b is down", gap.fix.clone()));
        assert_eq!(no_fit_host(std::slice::from_ref(&gap)), gap);
    }
}
