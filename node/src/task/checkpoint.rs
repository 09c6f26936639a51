//! The stored form of a task's position, the same in every sink.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tailrace_change::{Error, Result};
use tailrace_coordinator::Reset;

const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Checkpoint<'a> {
    version: u32,
    /// The last reset that took effect, so that each does so once.
    reset: Option<String>,
    #[serde(borrow)]
    position: &'a RawValue,
}

/// Writes one task's checkpoints.
pub struct Checkpoints {
    opening: String,
}

impl Checkpoints {
    /// Returns also the position to go on from, if any.
    pub fn resume(stored: Option<&str>, reset: Option<&Reset>) -> Result<(Self, Option<String>)> {
        let (taken, position) = match (stored.map(read).transpose(), reset) {
            (Ok(Some(stored)), _) if reset.is_none_or(|reset| stored.reset.as_ref() == Some(&reset.id)) => {
                (stored.reset, Some(stored.position.get().to_owned()))
            }
            (Err(error), None) => return Err(error),
            // A newer release may have taken this reset long ago.
            (Err(error), Some(reset)) if stored.is_some_and(|stored| stored.contains(&reset.id)) => return Err(error),
            (_, reset) => (reset.map(|reset| reset.id.clone()), reset.map(|reset| reset.position.clone())),
        };
        Ok((
            Self { opening: format!(r#"{{"version":{VERSION},"reset":{},"position":"#, serde_json::json!(taken)) },
            position,
        ))
    }

    pub fn at(&self, position: &str) -> String {
        [&self.opening, position, "}"].concat()
    }
}

fn read(stored: &str) -> Result<Checkpoint<'_>> {
    let damaged =
        |error| Error::lasting(format!("the stored checkpoint cannot be read: {error}"), "Reset the task's position.");
    match serde_json::from_str(stored).map_err(damaged)? {
        Versioned { version: ..=VERSION } => serde_json::from_str(stored).map_err(damaged),
        Versioned { version } => Err(Error::lasting(
            format!("the stored checkpoint has format {version}, and this release knows only up to {VERSION}"),
            "Upgrade Tailrace on this node.",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reset(id: &str) -> Reset {
        Reset { id: id.into(), position: "\"copy\"".into() }
    }

    #[test]
    fn format_1_opens_and_a_newer_one_is_refused() {
        let stored = r#"{"version":1,"reset":"r1","position":{"gtids":""}}"#;
        let (checkpoints, position) = Checkpoints::resume(Some(stored), None).unwrap();
        assert_eq!(checkpoints.at(&position.unwrap()), stored);
        assert!(Checkpoints::resume(Some(r#"{"version":2}"#), None).err().unwrap().cause.contains("format 2"));
    }

    #[test]
    fn a_reset_takes_effect_once() {
        let (checkpoints, position) = Checkpoints::resume(Some("damaged"), Some(&reset("r1"))).unwrap();
        assert_eq!(position.unwrap(), "\"copy\"");
        let stored = checkpoints.at("7");
        assert_eq!(Checkpoints::resume(Some(&stored), Some(&reset("r1"))).unwrap().1.unwrap(), "7");
        assert_eq!(Checkpoints::resume(Some(&stored), Some(&reset("r2"))).unwrap().1.unwrap(), "\"copy\"");
    }
}
