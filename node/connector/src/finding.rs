//! `tailrace check` gathers findings from the source, the format and the sink.

use serde::Serialize;
use tailrace_change::{Error, ErrorKind, Recovery};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub subject: String,
    pub message: String,
    pub fix: Option<String>,
    /// Only a failure has a kind.
    #[serde(skip)]
    pub kind: Option<ErrorKind>,
}

impl Finding {
    pub fn ok(subject: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            verdict: Verdict::Ok,
            subject: subject.into(),
            message: message.into(),
            fix: None,
            kind: None,
        }
    }

    pub fn warn(subject: impl Into<String>, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            verdict: Verdict::Warn,
            fix: Some(fix.into()),
            ..Self::ok(subject, message)
        }
    }

    pub fn fail(subject: impl Into<String>, error: Error) -> Self {
        Self {
            verdict: Verdict::Fail,
            fix: Some(error.fix),
            kind: Some(error.kind),
            ..Self::ok(subject, error.cause)
        }
    }

    /// This method says whether this is a failure that waiting will not cure.
    pub fn is_fatal(&self) -> bool {
        self.kind.is_some_and(|kind| kind.recovery() != Recovery::Retry)
    }
}
