//! This is the one place that says what follows each kind of error.

use serde::{Deserialize, Serialize};

/// The gRPC API and `tasks --json` show a kind by its name in snake case, so the names must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// A server, the network or a disk does not answer, or is not ready.
    Unavailable,
    /// A service refuses for now. The work goes on by itself once someone has granted or made what is missing.
    Blocked,
    /// The attempt has to begin again, though nothing is wrong.
    Interrupted,
    /// This node no longer owns the task.
    LeaseLost,
    /// Tailrace has a defect.
    Internal,
    /// The settings of the pipeline or of a server do not fit.
    Config,
    /// A service refuses the credentials, or a right is missing.
    PermissionDenied,
    /// A service refuses the request, and will do so again.
    Rejected,
    /// A table, a type or a value cannot be carried as it is.
    Unsupported,
    /// Data that was stored or received is damaged.
    Corrupt,
    /// A newer release has stored the data.
    NewerFormat,
    /// Another cluster or `run` has taken the pipeline over.
    Displaced,
    /// The log cannot be followed from the task's position, so changes of any table may be missing.
    LogGap,
    /// The shard has run before, and its checkpoint is gone.
    CheckpointLost,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recovery {
    /// The task starts again from its checkpoint, after a pause.
    Retry,
    /// The task stays `failed` until an operator restarts it or edits its pipeline.
    Stop,
    /// The task stops, and `tailrace copy` may start it again at the end of the log.
    StopUntilCopied,
}

impl ErrorKind {
    pub fn recovery(self) -> Recovery {
        self.policy().0
    }

    /// This method returns the fix for an error that has no better one.
    pub fn advice(self) -> &'static str {
        self.policy().1
    }

    fn policy(self) -> (Recovery, &'static str) {
        use Recovery::{Retry, Stop, StopUntilCopied};
        const COPY_AGAIN: &str = "Copy all of the shard's tables again with `tailrace copy PIPELINE --shard SHARD`.";
        match self {
            Self::Unavailable => (Retry, "The task tries again."),
            Self::Blocked => (Retry, "The task goes on once the service allows it."),
            Self::Interrupted => (Retry, "The task restarts from its checkpoint."),
            Self::LeaseLost => (Retry, "The task goes on where it is placed next."),
            Self::Internal => (Retry, "Please report it."),
            Self::Config => (Stop, "Correct it."),
            Self::PermissionDenied => (Stop, "Check the credentials and their rights, and restart the task."),
            Self::Rejected => (Stop, "Remove the cause, and restart the task."),
            Self::Unsupported => (Stop, "Leave the table or its column out of the pipeline."),
            Self::Corrupt => (Stop, "Reset the task's position."),
            Self::NewerFormat => (Stop, "Upgrade Tailrace on this node."),
            Self::Displaced => (
                Stop,
                "Delete the pipeline here, or rename one of the two. Or take it back with `tailrace restart PIPELINE`.",
            ),
            Self::LogGap | Self::CheckpointLost => (StopUntilCopied, COPY_AGAIN),
        }
    }

    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    /// This function returns `None` for a name that only a newer release knows.
    pub fn from_name(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_crosses_the_api_by_its_name() {
        assert_eq!(ErrorKind::LogGap.name(), "log_gap");
        assert_eq!(ErrorKind::from_name("log_gap"), Some(ErrorKind::LogGap));
        assert_eq!(ErrorKind::from_name("of_a_later_release"), None);
    }
}
