use serde::Serialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The way out where the log cannot be followed, to end a fix with. The node fills in the two names.
pub const COPY_AGAIN: &str = "copy all of the shard's tables again with `tailrace copy PIPELINE --shard SHARD`";

/// Whether a task's fix says that it has missed changes of every table. It goes by the words of [`COPY_AGAIN`], since a
/// fix reaches the admin commands as text.
pub fn asks_to_copy_again(fix: &str) -> bool {
    COPY_AGAIN.split('`').next().is_some_and(|words| fix.contains(words))
}

/// Why a task cannot go on, and what to do about it. Never holds a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    /// Retrying cannot cure it, so the task stops.
    pub lasting: bool,
    pub cause: String,
    pub fix: String,
}

impl Error {
    pub fn passing(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { lasting: false, cause: cause.into(), fix: fix.into() }
    }

    pub fn lasting(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { lasting: true, cause: cause.into(), fix: fix.into() }
    }

    /// Puts the name of what failed before the cause.
    pub fn about(mut self, subject: impl std::fmt::Display) -> Self {
        self.cause = format!("{subject}: {}", self.cause);
        self
    }
}

/// A library's error with those beneath it, which often hold the real cause.
pub fn causes(error: &dyn std::error::Error) -> String {
    let beneath = std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string);
    beneath.fold(error.to_string(), |all, cause| if all.contains(&cause) { all } else { format!("{all}: {cause}") })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warn,
    Fail,
}

/// One result of `tailrace check`.
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub subject: String,
    pub message: String,
    pub fix: Option<String>,
    /// A failure that waiting will not cure.
    #[serde(skip)]
    pub lasting: bool,
}

impl Finding {
    pub fn ok(subject: impl Into<String>, message: impl Into<String>) -> Self {
        Self { verdict: Verdict::Ok, subject: subject.into(), message: message.into(), fix: None, lasting: false }
    }

    pub fn warn(subject: impl Into<String>, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warn, fix: Some(fix.into()), ..Self::ok(subject, message) }
    }

    pub fn fail(subject: impl Into<String>, error: Error) -> Self {
        Self { verdict: Verdict::Fail, fix: Some(error.fix), lasting: error.lasting, ..Self::ok(subject, error.cause) }
    }
}
