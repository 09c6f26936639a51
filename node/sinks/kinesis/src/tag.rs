//! This module names the pipeline's writer in a tag of the stream, which is the only state that two clusters share.
//!
//! Kinesis cannot fence. So a writer reads the tag now and then, and stops once another has put its name there.
//!
//! The tag also says when its writer took over, so that every node knows that the stream has another writer's records.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tailrace_change::{Error, ErrorKind, Result, now_micros};
use tailrace_connector::{FencingToken, Ownership, PipelineOwner, WriterIdentity};
use tokio::sync::{Mutex, watch};

use crate::stream::{CallError, Stream};

/// Tasks that start together share one read of the tag, since an account gets only five a second.
const CACHE_TIME: Duration = Duration::from_secs(2);
const FIRST_POLL: Duration = Duration::from_secs(4);
const LONGEST_POLL: Duration = Duration::from_secs(60);

/// The word that holds the time of a takeover starts with this.
const SINCE: &str = "since=";

#[derive(Debug, Clone, PartialEq)]
struct TagValue {
    holder: PipelineOwner,
    /// The time is in microseconds since 1970, and the pipeline's first writer has none.
    taken_over_at: Option<i64>,
}

/// This holds the time at which the tag was read, and the answer.
type CachedRead = (Instant, Result<Option<TagValue>, CallError>);

pub struct WriterTag {
    stream: Arc<Stream>,
    key: String,
    ownership: Ownership,
    last_read: Mutex<Option<CachedRead>>,
    /// The time is 0 until a task has found or made a takeover.
    taken_over_at: AtomicI64,
    /// The channel is notified whenever a read finds another writer.
    displacement: watch::Sender<()>,
}

impl WriterTag {
    pub fn spawn(pipeline: &str, stream: Arc<Stream>, identity: WriterIdentity) -> Arc<Self> {
        let tag = Arc::new(Self {
            stream,
            key: key(pipeline),
            ownership: Ownership::new(identity),
            last_read: Mutex::default(),
            taken_over_at: AtomicI64::new(0),
            displacement: watch::Sender::new(()),
        });
        tokio::spawn(poll_tag(Arc::downgrade(&tag)));
        tag
    }

    pub fn displacement(&self) -> watch::Receiver<()> {
        self.displacement.subscribe()
    }

    pub fn taken_over_at(&self) -> Option<i64> {
        Some(self.taken_over_at.load(Relaxed)).filter(|at| *at != 0)
    }

    /// This method makes the pipeline this cluster's, or refuses the task. It gives a warning if the tag may not be
    /// used.
    pub async fn acquire(&self, token: &FencingToken) -> Result<Option<Error>> {
        let mut last_read = self.last_read.lock().await;
        let present = match self.read_cached(&mut last_read).await {
            Ok(present) => present,
            Err(error) => return warning_if_refused(error),
        };
        let mut taken_over_at = present.as_ref().and_then(|value| value.taken_over_at);
        let present = present.map(|value| value.holder);
        let holder = self
            .ownership
            .succeed(token, present.as_ref())
            .inspect_err(|_| self.ownership.note(token, false))?;
        if present
            .as_ref()
            .is_none_or(|present| self.ownership.is_foreign(present))
        {
            taken_over_at = present.is_some().then(now_micros);
            let value = TagValue { holder, taken_over_at };
            match (self.stream.set_tag(&self.key, &write(&value)).await, present) {
                (Ok(()), _) => {}
                // The other writer would never hear of the takeover.
                (Err(CallError::Refused(refusal) | CallError::NoSuchStream(refusal)), Some(other)) => {
                    let cause = format!(
                        "{} writes the pipeline, and cannot be told to stop: {refusal}",
                        other.identity
                    );
                    let fix = format!(
                        "Allow kinesis:AddTagsToStream; or stop it, and remove the tag {}.",
                        self.key
                    );
                    return Err(Error::new(ErrorKind::PermissionDenied, cause, fix));
                }
                (Err(error), _) => return warning_if_refused(error),
            }
            *last_read = Some((Instant::now(), Ok(Some(value))));
        }
        self.taken_over_at.store(taken_over_at.unwrap_or(0), Relaxed);
        self.ownership.note(token, true);
        Ok(None)
    }

    async fn read_cached(&self, last: &mut Option<CachedRead>) -> Result<Option<TagValue>, CallError> {
        if let Some((_, answer)) = last.as_ref().filter(|(at, _)| at.elapsed() < CACHE_TIME) {
            return answer.clone();
        }
        let answer = Box::pin(self.stream.tag(&self.key)).await.map(|value| read(&value?));
        *last = Some((Instant::now(), answer.clone()));
        answer
    }
}

async fn poll_tag(tag: Weak<WriterTag>) {
    let mut pause = FIRST_POLL;
    loop {
        tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
        pause = LONGEST_POLL.min(pause * 2);
        let Some(tag) = tag.upgrade() else { return };
        if tag.displacement.receiver_count() == 0 {
            continue;
        }
        let mut last_read = tag.last_read.lock().await;
        if matches!(tag.read_cached(&mut last_read).await, Ok(Some(value)) if tag.ownership.is_foreign(&value.holder)) {
            tag.displacement.send_replace(());
        }
    }
}

pub fn key(pipeline: &str) -> String {
    format!("tailrace-writer/{pipeline}")
}

pub fn warning_if_refused(error: CallError) -> Result<Option<Error>> {
    let (CallError::Refused(refusal) | CallError::NoSuchStream(refusal)) = error else {
        return Err(error.into_error());
    };
    tracing::debug!("{refusal}");
    Ok(Some(Error::new(
        ErrorKind::Blocked,
        "the stream's tags cannot be used, so a second cluster or `tailrace run` with this pipeline would go unnoticed",
        "Allow kinesis:ListTagsForStream and kinesis:AddTagsToStream on the stream, and leave room for one tag.",
    )))
}

/// A tag takes few characters but letters, digits and spaces.
fn write(TagValue { holder, taken_over_at }: &TagValue) -> String {
    let kind = if holder.identity.is_run { "run" } else { "cluster" };
    let mut words = vec![kind.to_owned(), holder.identity.cluster.clone()];
    words.extend(taken_over_at.map(|at| format!("{SINCE}{at}")));
    words.extend_from_slice(&holder.displaced);
    words.join(" ")
}

fn read(value: &str) -> Option<TagValue> {
    let mut words = value.split(' ').map(String::from).peekable();
    let is_run = words.next()? == "run";
    let cluster = words.next()?;
    let taken_over_at = words
        .next_if(|word| word.starts_with(SINCE))
        .and_then(|word| word[SINCE.len()..].parse().ok());
    let identity = WriterIdentity {
        cluster,
        is_run,
        ..Default::default()
    };
    Some(TagValue {
        holder: PipelineOwner {
            identity,
            displaced: words.collect(),
        },
        taken_over_at,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_keeps_the_time_of_its_takeover_apart_from_the_displaced() {
        for (text, at, displaced) in [
            ("run a", None, 0),
            ("cluster a b", None, 1),
            ("run a since=7 b c", Some(7), 2),
        ] {
            let value = read(text).unwrap();
            assert_eq!(
                (value.taken_over_at, value.holder.displaced.len(), &*write(&value)),
                (at, displaced, text)
            );
        }
    }
}
