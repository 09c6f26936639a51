//! Sources, sinks and formats share one type of error. Code decides by its kind, and only people read its text.

mod advice;
mod kind;

pub use advice::{fill_in_task, shell_word};
pub use kind::{ErrorKind, Recovery};

use crate::Blocker;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error says why work cannot go on, and what to do about it. It never holds a secret or a row's value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    pub kind: ErrorKind,
    /// The cause starts in lower case and has no full stop, so that a context can stand before it.
    pub cause: String,
    /// The fix is one or more sentences. A command in it may hold the placeholders of [`fill_in_task`].
    pub fix: String,
    /// The work could go on without this.
    pub blocker: Option<Box<Blocker>>,
}

impl Error {
    pub fn new(kind: ErrorKind, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            kind,
            cause: cause.into(),
            fix: fix.into(),
            blocker: None,
        }
    }

    /// This function makes an error whose fix is the usual advice for its kind.
    pub fn of(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self::new(kind, cause, kind.advice())
    }

    /// This function makes an error whose fix begins with `opening`, as in "Keep binlogs for longer, and", and ends
    /// with the usual advice for its kind.
    pub fn with_opening(kind: ErrorKind, cause: impl Into<String>, opening: &str) -> Self {
        let mut advice = kind.advice().chars();
        let first = advice.next().unwrap_or_default().to_ascii_lowercase();
        Self::new(kind, cause, format!("{opening} {first}{}", advice.as_str()))
    }

    /// Retrying cannot cure a fatal error, so it stops its task or its table.
    pub fn is_fatal(&self) -> bool {
        self.kind.recovery() != Recovery::Retry
    }

    /// This method puts the name of what failed before the cause.
    pub fn context(mut self, subject: impl std::fmt::Display) -> Self {
        self.cause = format!("{subject}: {}", self.cause);
        self
    }

    /// This method names what has stopped the task, and adds to the fix that it can be skipped.
    pub fn stopped_by(mut self, blocker: Blocker) -> Self {
        self.fix = format!("{} {}", self.fix, blocker.extent.advice());
        self.blocker = Some(Box::new(blocker));
        self
    }

    /// This method returns the cause and the fix as one text.
    pub fn explain(&self) -> String {
        format!("{}. {}", self.cause, self.fix)
    }
}

/// This function describes a library's error with those beneath it, which often hold the real cause.
pub fn causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let cause = source.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_opening_runs_into_the_usual_advice() {
        let error = Error::with_opening(ErrorKind::LogGap, "the log is gone", "Keep it for longer, and");
        let expected = "Keep it for longer, and copy all of the shard's tables again with \
                        `tailrace copy PIPELINE --shard SHARD`.";
        assert_eq!(error.fix, expected);
        assert!(error.is_fatal());
    }
}
