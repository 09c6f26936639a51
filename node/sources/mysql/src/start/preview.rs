//! This module tells an operator what a reset would skip or send again.

use std::path::Path;

use tailrace_change::{Error, ErrorKind, Result};

use super::{beginning, checkpointed};
use crate::config::{MysqlConfig, Start};
use crate::executed_set::ExecutedSet;
use crate::position::{Stored, parse_reset};
use crate::server::HostFinder;

pub async fn preview_reset(
    config: &MysqlConfig,
    finder: &HostFinder,
    hosts: &[String],
    current: Option<&str>,
    text: &str,
    spill_dir: &Path,
) -> Result<Vec<String>> {
    let current = current.and_then(checkpointed).map(|position| position.executed_set);
    refuse_single_gtid(text.trim(), current.as_ref())?;
    let json = parse_reset(text).map_err(|cause| Error::of(ErrorKind::Config, cause))?;
    let target = match beginning(config, finder, hosts, Some(&json), spill_dir).await? {
        Stored::At(position) => position.executed_set,
        Stored::Start(Start::Earliest) => finder.find(hosts, None).await?.earliest().await?,
        Stored::Start(Start::Copy | Start::Latest) => finder.find(hosts, None).await?.info.executed,
    };
    Ok(match current {
        Some(current) => compare(&current, &target),
        None => vec![format!(
            "The task's position is not known. It skips what it has not sent {}.",
            up_to(&target)
        )],
    })
}

/// `UUID:N` reads as "after transaction N", but as a set it lacks all the others.
pub fn refuse_single_gtid(text: &str, current: Option<&ExecutedSet>) -> Result<()> {
    let Some(ExecutedSet::Gtids(typed)) = ExecutedSet::parse(text) else {
        return Ok(());
    };
    let Some(mut meant) = typed.with_predecessors_of_singles() else {
        return Ok(());
    };
    if let Some(ExecutedSet::Gtids(current)) = current {
        meant.complete_from(current);
    }
    Err(Error::new(
        ErrorKind::Config,
        format!(
            "a GTID set lists all that is done, so {typed} would send {} again",
            meant.minus(&typed)
        ),
        format!(
            r#"To go on after that transaction, give {meant}. If you mean it as it is, give '{{"gtids":"{typed}"}}'."#
        ),
    ))
}

fn up_to(executed_set: &ExecutedSet) -> String {
    match executed_set {
        ExecutedSet::Gtids(set) => format!("of {set}"),
        ExecutedSet::MariadbGtids(domains) => format!("up to {domains}"),
        ExecutedSet::Binlog { log_position, .. } => format!("up to {log_position}"),
    }
}

fn compare(current: &ExecutedSet, target: &ExecutedSet) -> Vec<String> {
    let mut effects = Vec::new();
    if !current.covers(target) {
        effects.push(format!(
            "It skips the transactions {}, which have not been sent.",
            target.beyond(current)
        ));
    }
    if !target.covers(current) {
        effects.push(format!("It sends the transactions {} again.", current.beyond(target)));
    }
    if effects.is_empty() {
        effects.push("As of now it skips and repeats nothing.".into());
    }
    effects
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: &str = "aaaaaaaa-71ca-11e1-9e33-c80aa9429562";
    const B: &str = "bbbbbbbb-71ca-11e1-9e33-c80aa9429562";

    #[test]
    fn a_single_gtid_is_refused_with_the_set_that_was_meant() {
        let current = ExecutedSet::parse(&format!("{A}:1-9,{B}:1-4"));
        let refusal = refuse_single_gtid(&format!("{A}:7"), current.as_ref()).unwrap_err();
        assert!(
            refusal.cause.ends_with(&format!("would send {A}:1-6,{B}:1-4 again")),
            "{refusal}"
        );
        assert!(
            refusal.fix.contains(&format!("give {A}:1-7,{B}:1-4.")),
            "{}",
            refusal.fix
        );
        for plain in [
            format!("{A}:1"),
            format!("{A}:1-5:7"),
            format!(r#"{{"gtids":"{A}:7"}}"#),
            "0-1-7".into(),
        ] {
            assert_eq!(refuse_single_gtid(&plain, current.as_ref()), Ok(()), "{plain}");
        }
    }
}
