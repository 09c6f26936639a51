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
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(300);

pub struct HostFinder {
    login: Arc<Login>,
    /// A primary was first seen to lack these transactions at this time.
    lacking: Mutex<Option<(String, Instant)>>,
    /// The task last left this host because it had stopped getting the primary's changes.
    stale: Mutex<Option<Arc<str>>>,
}

enum HostStatus {
    Fit(Box<Server>),
    Behind { role: Role, missing: String, forked: bool },
    Unfit(Error),
}

impl HostFinder {
    pub fn new(login: Arc<Login>) -> Self {
        Self {
            login,
            lacking: Mutex::default(),
            stale: Mutex::default(),
        }
    }

    pub async fn find(&self, hosts: &[String], position: Option<&ExecutedSet>) -> Result<Server> {
        let preferred = self.login.config.prefer;
        let mut survey = self.survey(hosts, position).await;
        // The position came from the primary a moment ago, or from a commit that is still finishing.
        for _ in 0..5 {
            let wanted = |status: &HostStatus| matches!(status, HostStatus::Fit(server) if server.info.settings.role() == preferred);
            let close = |status: &HostStatus| matches!(status, HostStatus::Behind { role, .. } if *role == preferred);
            if survey.iter().any(|(_, status)| wanted(status)) || !survey.iter().any(|(_, status)| close(status)) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
            survey = self.survey(hosts, position).await;
        }
        let stale = self.stale.lock().take();
        self.choose(survey, position.is_some(), |address| stale.as_deref() != Some(address))
    }

    /// This method resolves when the host being read is no longer the right one. `sent` holds the transactions sent so
    /// far.
    pub async fn watch(
        &self,
        current: &str,
        mut task_settings: watch::Receiver<TaskSettings>,
        mut sent: watch::Receiver<ExecutedSet>,
    ) -> Error {
        let moving = |why: String| {
            Error::new(
                ErrorKind::Interrupted,
                format!("leaving {current}: {why}"),
                "The task reconnects by itself.",
            )
        };
        let (mut quiet_ticks, mut ticks) = (0u64, 0u64);
        let mut was_missing_changes = false;
        let mut is_stable = true;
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
            let period = if quiet { 4 } else { 15 };
            let due = (1..=5).contains(&quiet_ticks) || !is_stable || ticks.is_multiple_of(period);
            if hosts.len() < 2 || !due {
                continue;
            }
            let survey = self.survey(&hosts, Some(&position)).await;
            let (mut here, mut others) = (None, Vec::new());
            for (address, status) in &survey {
                match status {
                    HostStatus::Fit(server) if &**address == current => here = here.or(Some(&**server)),
                    HostStatus::Fit(server) => others.push(&**server),
                    HostStatus::Behind { .. } | HostStatus::Unfit(_) => {}
                }
            }
            let Some(here) = here else { continue };

            // A host is left only if two surveys in a row find it cut off, since a change may be on its way.
            let primary_ahead = if quiet {
                primary_ahead_of(here, &others, &position)
            } else {
                None
            };
            if was_missing_changes && let Some(primary) = primary_ahead {
                *self.stale.lock() = Some(current.into());
                return moving(format!("it is not getting the changes of {}", primary.host.address));
            }
            was_missing_changes = primary_ahead.is_some();

            let preferred = self.login.config.prefer;
            let is_preferred = here.info.settings.role() == preferred;
            is_stable = !was_missing_changes && (is_preferred || preferred == Role::Replica);
            if !is_preferred && let Some(better) = host_with_role(preferred, here, &others, quiet) {
                return moving(format!("{} is the preferred kind of host", better.host.address));
            }
            if let Err(error) = self.choose(survey, true, |_| true) {
                is_stable = false;
                if error.is_fatal() {
                    return error;
                }
            }
        }
    }

    async fn survey(&self, hosts: &[String], position: Option<&ExecutedSet>) -> Vec<(Arc<str>, HostStatus)> {
        let probe = |index: usize| async move {
            let host = Host {
                login: self.login.clone(),
                address: hosts[index].as_str().into(),
            };
            (
                index,
                host.address.clone(),
                status(host, position).await.unwrap_or_else(HostStatus::Unfit),
            )
        };
        let mut probes: FuturesUnordered<_> = (0..hosts.len()).map(probe).collect();
        let mut answers = Vec::new();
        while let Some(answer) = probes.next().await {
            let is_fit = matches!(answer.2, HostStatus::Fit(_));
            answers.push(answer);
            if is_fit {
                let _ = tokio::time::timeout(STRAGGLER_TIMEOUT, async {
                    while let Some(answer) = probes.next().await {
                        answers.push(answer);
                    }
                })
                .await;
                break;
            }
        }
        answers.sort_by_key(|(index, ..)| *index);
        answers
            .into_iter()
            .map(|(_, address, status)| (address, status))
            .collect()
    }

    /// Only a survey that `has_position` can show that the primary no longer lacks anything.
    fn choose(
        &self,
        survey: Vec<(Arc<str>, HostStatus)>,
        has_position: bool,
        is_fresh: impl Fn(&str) -> bool,
    ) -> Result<Server> {
        let mut fit = Vec::new();
        let mut problems = Vec::new();
        let mut lacking = None;
        for (address, status) in survey {
            match status {
                HostStatus::Fit(server) => fit.push(*server),
                HostStatus::Unfit(error) => problems.push(error),
                HostStatus::Behind {
                    role: Role::Primary,
                    missing,
                    forked,
                } => lacking = Some((address, missing, forked)),
                HostStatus::Behind { missing, .. } => problems.push(Error::new(
                    ErrorKind::Unavailable,
                    format!("{address} is behind: it lacks {missing}"),
                    "The task goes on once a host has these transactions.",
                )),
            }
        }
        let has_primary = fit.iter().any(|server| server.info.settings.role() == Role::Primary);
        if !has_primary && let Some((address, missing, forked)) = lacking {
            return Err(self.primary_lacks(&address, missing, forked));
        }
        self.lacking.lock().take_if(|_| has_position);
        let preferred = self.login.config.prefer;
        let rank = |server: &Server| (is_fresh(&server.host.address), server.info.settings.role() == preferred);
        let best = fit.into_iter().reduce(|best, next| {
            let further =
                !best.info.executed.covers(&next.info.executed) && next.info.executed.covers(&best.info.executed);
            if (rank(&next), further) > (rank(&best), false) {
                next
            } else {
                best
            }
        });
        best.ok_or_else(|| no_fit_host(&problems))
    }

    /// A new primary may still be applying its relay log, so the task stops only once the gap has stopped closing.
    fn primary_lacks(&self, address: &str, missing: String, forked: bool) -> Error {
        let cause = format!("{address} takes writes but lacks transactions that were already published: {missing}");
        let mut lacking = self.lacking.lock();
        let since = match lacking.take() {
            Some((earlier, since)) if earlier == missing => since,
            _ => Instant::now(),
        };
        *lacking = Some((missing, since));
        let opening = "Restore them on that host and restart the task; or, as after a reset of its binlog,";
        let gap = Error::with_opening(ErrorKind::LogGap, cause, opening);
        let grace = Duration::from_secs(if forked { 3 } else { 20 });
        if since.elapsed() > grace {
            gap
        } else {
            Error {
                kind: ErrorKind::Unavailable,
                ..gap
            }
        }
    }
}

/// This function returns a primary that has changes which `here` lacks, provided that all of `here` has been sent.
fn primary_ahead_of<'a>(here: &Server, others: &[&'a Server], sent: &ExecutedSet) -> Option<&'a Server> {
    let executed = here.executed_like(sent);
    if !sent.covers(&executed) {
        return None;
    }
    let is_ahead =
        |other: &&Server| other.info.settings.role() == Role::Primary && !executed.covers(&other.executed_like(sent));
    others.iter().copied().find(is_ahead)
}

/// This function returns a host with this role. While the log is quiet, a replica must have come as far as `here`.
fn host_with_role<'a>(role: Role, here: &Server, others: &[&'a Server], quiet: bool) -> Option<&'a Server> {
    let lags = |other: &Server| role == Role::Replica && quiet && !other.info.executed.covers(&here.info.executed);
    others
        .iter()
        .copied()
        .find(|other| other.info.settings.role() == role && !lags(other))
}

/// This function joins the hosts' problems. The task retries as long as any host may recover, and the fix is that of
/// the worst problem.
fn no_fit_host(problems: &[Error]) -> Error {
    let cause = problems
        .iter()
        .map(|problem| problem.cause.as_str())
        .collect::<Vec<_>>()
        .join("; ");
    let Some(worst) = problems.iter().max_by_key(|problem| problem.is_fatal()) else {
        return Error::new(ErrorKind::Config, cause, "List the shard's hosts.");
    };
    let retryable = problems.iter().find(|problem| !problem.is_fatal());
    Error::new(retryable.unwrap_or(worst).kind, cause, worst.fix.clone())
}

async fn status(host: Host, position: Option<&ExecutedSet>) -> Result<HostStatus> {
    let mut server = Server::probe(host).await?;
    server.require_unfiltered().await?;
    let Some(position) = position else {
        return Ok(HostStatus::Fit(server.into()));
    };
    let executed = server.executed_like(position);
    if !executed.covers(position) {
        let role = server.info.settings.role();
        return Ok(HostStatus::Behind {
            role,
            missing: position.beyond(&executed),
            forked: !position.covers(&executed),
        });
    }
    let purged = server.earliest_like(position).await?;
    if !position.covers(&purged) {
        let cause = format!(
            "{} has purged binlogs that were not yet read: {}",
            server.host.address,
            purged.beyond(position)
        );
        return Err(Error::with_opening(
            ErrorKind::LogGap,
            cause,
            "Keep binlogs for longer, and",
        ));
    }
    Ok(HostStatus::Fit(server.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_in_one_hosts_log_stops_the_task_only_if_no_other_host_may_recover() {
        let gap = Error::of(ErrorKind::LogGap, "a has purged it");
        let down = Error::of(ErrorKind::Unavailable, "b is down");
        let both = no_fit_host(&[gap.clone(), down]);
        assert_eq!(
            both,
            Error::new(ErrorKind::Unavailable, "a has purged it; b is down", gap.fix.clone())
        );
        assert_eq!(no_fit_host(std::slice::from_ref(&gap)), gap);
    }
}
