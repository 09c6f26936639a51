//! A command that cannot be undone asks before it acts.

use std::io::{IsTerminal, Write, stderr, stdin};

use anyhow::Result;

/// The operator types the name, so that the wrong pipeline or shard is not confirmed out of habit.
pub(crate) async fn is_confirmed(noun: &str, name: &str) -> Result<bool> {
    let end = if stdin().is_terminal() { " " } else { "\n" };
    write!(stderr(), "This cannot be undone. Type the {noun}'s name to go on:{end}")?;
    let answer = tokio::task::spawn_blocking(|| stdin().lines().next()).await?;
    Ok(answer.transpose()?.is_some_and(|answer| answer.trim() == name))
}
