//! This is the one place that says how each level of the supervision tree ends, and what its supervisor does then.
//!
//! ```text
//! node ─┬─ pipeline ─┬─ task ─┬─ capture
//!       │            │        └─ apply
//!       │            └─ fencing
//!       └─ the drain of a pipeline that has panicked
//! ```
//!
//! | child | exit | its supervisor's answer |
//! |---|---|---|
//! | capture, apply | any [`Exit`] | The task ends the other, drains the sink, and asks its [`AttemptPolicy`]. |
//! | task | [`TaskExit::Drained`] | The pipeline releases the task, or starts it as it is assigned by then. |
//! | task | [`TaskExit::Panicked`] | The pipeline starts another supervisor, which begins with a pause and a drain. |
//! | fencing | failed or panicked | The pipeline tries again after [`FENCING_PAUSE`]. |
//! | pipeline | [`PipelineExit::Drained`] | The node builds its successor, if one is assigned. |
//! | pipeline | [`PipelineExit::Panicked`] | The node drains its sink after a pause, and only then builds it anew. |
//! | node | [`NodeExit`] | The process ends. It leaves the cluster at once only after [`NodeExit::Drained`]. |
//!
//! No path releases a task or builds a second sink before a drain has returned. A drain that panics is repeated.

use std::time::Duration;

use tailrace_change::{ErrorKind, Recovery};
use tailrace_supervision::{Backoff, Exit};

/// The longest pause is short enough for a task to notice a promoted replica within seconds.
const ATTEMPT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(3));
/// An attempt that has lasted this long starts the backoff anew.
const STEADY: Duration = Duration::from_secs(15);
/// Apply may take this long over the batches that capture has left it.
pub const APPLY_GRACE: Duration = Duration::from_secs(5);
pub const FENCING_PAUSE: Duration = Duration::from_secs(10);
/// A supervisor that panics every time must not take a core.
pub const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(1);
/// A shutdown waits this long for the last checkpoints. Giving up loses nothing, since the rest is read again.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeExit {
    /// Every task has stopped at a checkpoint.
    Drained,
    /// The lease ran out before that.
    LeaseLost,
    /// A sink did not drain within [`SHUTDOWN_GRACE`].
    SinkSilent,
    /// A panic in the node's own supervisor ends the process.
    Panicked,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PipelineExit {
    /// The pipeline was edited or taken away, or the session or the process is ending. All of its tasks have drained.
    Drained,
    /// Its tasks are being killed, and its sink may still hold their batches.
    Panicked,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TaskExit {
    /// The task was asked to stop, and all that it has written is durable or will never be committed.
    Drained,
    /// Its capture and apply are being killed, and the sink may still hold their batches.
    Panicked,
}

/// A pipeline's supervisor stops only itself, and only once it has no task left.
impl<E> From<Exit<E>> for PipelineExit {
    fn from(exit: Exit<E>) -> Self {
        match exit {
            Exit::Finished | Exit::Stopped => Self::Drained,
            Exit::Failed(_) | Exit::Panicked => Self::Panicked,
        }
    }
}

/// A task's supervisor stops only itself, and only after a drain.
impl<E> From<Exit<E>> for TaskExit {
    fn from(exit: Exit<E>) -> Self {
        match exit {
            Exit::Finished | Exit::Stopped => Self::Drained,
            Exit::Failed(_) | Exit::Panicked => Self::Panicked,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AfterAttempt {
    /// The task starts again from its checkpoint after this pause.
    Restart(Duration),
    /// The task stays `failed` until it is stopped.
    StayFailed,
}

/// An attempt is one run of a task's capture and apply. The kind of its first error decides what follows it.
pub struct AttemptPolicy {
    backoff: Backoff,
}

impl Default for AttemptPolicy {
    fn default() -> Self {
        Self {
            backoff: ATTEMPT_BACKOFF,
        }
    }
}

impl AttemptPolicy {
    /// A task whose operator has asked for a copy already goes on at once after such an error, at the log's end.
    pub fn is_cured_by_copy(kind: ErrorKind) -> bool {
        kind.recovery() == Recovery::StopUntilCopied
    }

    pub fn after(&mut self, kind: ErrorKind, lasted: Duration) -> AfterAttempt {
        match kind.recovery() {
            Recovery::Stop | Recovery::StopUntilCopied => AfterAttempt::StayFailed,
            Recovery::Retry => {
                if lasted > STEADY {
                    self.backoff.reset();
                }
                // Tasks that have failed together should not all come back together.
                let jitter = rand::random_range(0.5..1.0);
                AfterAttempt::Restart(self.backoff.next_pause().mul_f64(jitter))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_retries_ever_more_slowly_until_an_attempt_lasts_and_never_after_a_fatal_error() {
        let mut policy = AttemptPolicy::default();
        let mut pause_after = |lasted| match policy.after(ErrorKind::Unavailable, lasted) {
            AfterAttempt::Restart(pause) => pause.as_millis(),
            AfterAttempt::StayFailed => panic!("an outage is retried"),
        };
        let pauses: Vec<_> = (0..10).map(|_| pause_after(Duration::ZERO)).collect();
        assert!(pauses[0] <= 50 && (1500..=3000).contains(&pauses[9]), "{pauses:?}");
        assert!(pause_after(STEADY * 2) <= 50);
        for kind in [ErrorKind::Config, ErrorKind::LogGap] {
            assert_eq!(policy.after(kind, Duration::ZERO), AfterAttempt::StayFailed);
        }
    }
}
