//! This module lets the repairs of a node's shards share one read of a topic or table, and spaces those reads out.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{ShardTable, SinkReader, SinkView};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::Instant;
use tracing::Instrument;

use crate::digest::Detail;
use crate::sink_index::SinkIndex;
use crate::touched::TouchedKeys;

/// Shards that get a statement at the same moment have this long to join one read.
const GATHER: Duration = Duration::from_millis(100);
const LONGEST_GAP: Duration = Duration::from_secs(600);
/// A place that has had no repair for this long, beyond its gap, starts again with no gap.
const QUIET: Duration = Duration::from_secs(30);
const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(1);

/// These bound the repairs of all of a node's pipelines, and with them their memory.
static OPEN_VIEWS: Semaphore = Semaphore::const_new(32);
static READS: Semaphore = Semaphore::const_new(2);
/// A stream may take hours to read, so it takes no turn from other sinks.
static STREAM_READS: Semaphore = Semaphore::const_new(2);
pub(crate) static SCANS: Semaphore = Semaphore::const_new(4);

/// A pipeline's tasks on one node read their sink through this.
pub struct SharedReads {
    pipeline: String,
    pub(crate) reader: Arc<dyn SinkReader>,
    folder: PathBuf,
    places: Mutex<HashMap<String, ReadQueue>>,
}

/// Repairs wait here for the next read of one topic or table.
#[derive(Default)]
struct ReadQueue {
    waiting: Vec<(ShardTable, oneshot::Sender<Result<Participant>>)>,
    is_served: bool,
    /// This many reads have followed each other closely.
    streak: u32,
    /// The last read ended at this time, and the next must wait this long from then.
    last: Option<(Instant, Duration)>,
}

/// A shard's repair takes part in a shared read with this.
pub(crate) struct Participant {
    pub part: PartView,
    /// The sink is read once every participant has sent on this or dropped it, and only if one has sent.
    pub ready: mpsc::UnboundedSender<()>,
    pub index: watch::Receiver<Option<Result<Arc<SinkIndex>>>>,
}

#[derive(Clone)]
pub(crate) struct PartView {
    pub view: Arc<dyn SinkView>,
    pub number: usize,
    pub touched: Arc<TouchedKeys>,
}

pub(crate) fn interrupted() -> Error {
    Error::new(
        ErrorKind::Interrupted,
        "the repair was interrupted",
        "It is tried again.",
    )
}

impl SharedReads {
    pub fn new(pipeline: &str, reader: Arc<dyn SinkReader>, folder: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            pipeline: pipeline.to_owned(),
            reader,
            folder,
            places: Mutex::default(),
        })
    }

    pub(crate) async fn join(self: &Arc<Self>, part: ShardTable) -> Result<Participant> {
        let mut name = self.reader.place(&part.table.name);
        // A view has one part for each key space, and the other shards of this one may be here too.
        if part.owned.is_some() || part.key_space != part.shard {
            name += &format!(" for shard {}", part.shard);
        }
        let (reply, participant) = oneshot::channel();
        let was_served = {
            let mut places = self.places.lock();
            places.retain(|_, it| it.is_served || it.last.is_some_and(|(ended, gap)| ended.elapsed() < gap + QUIET));
            let place = places.entry(name.clone()).or_default();
            place.waiting.push((part, reply));
            std::mem::replace(&mut place.is_served, true)
        };
        if !was_served {
            let span = tracing::info_span!(parent: None, "sink", pipeline = %self.pipeline);
            tokio::spawn(self.clone().serve_despite_panics(name).instrument(span));
        }
        participant.await.unwrap_or_else(|_| Err(interrupted()))
    }

    /// A panic drops the replies of one read, so its repairs try again. Those that wait for the next must be served.
    async fn serve_despite_panics(self: Arc<Self>, name: String) {
        while tailrace_supervision::catching(self.serve(&name)).await.is_none() {
            tokio::time::sleep(PAUSE_AFTER_PANIC).await;
        }
    }

    fn with_place<T>(&self, name: &str, work: impl FnOnce(&mut ReadQueue) -> T) -> T {
        work(self.places.lock().entry(name.to_owned()).or_default())
    }

    /// This method reads the place again and again, until no repair waits for it.
    async fn serve(&self, name: &str) {
        loop {
            let due = self.with_place(name, |place| place.last.map(|(ended, gap)| ended + gap));
            tokio::time::sleep_until((Instant::now() + GATHER).max(due.unwrap_or_else(Instant::now))).await;
            let _open_view = OPEN_VIEWS.acquire().await;
            let turn = READS.acquire().await;
            let mut waiting = self.with_place(name, |place| std::mem::take(&mut place.waiting));
            waiting.retain(|(_, reply)| !reply.is_closed());
            let took = if waiting.is_empty() {
                None
            } else {
                self.read(name, waiting, turn).await
            };
            let goes_on = self.with_place(name, |place| {
                if let Some(took) = took {
                    place.streak += 1;
                    place.last = Some((Instant::now(), gap(place.streak, took)));
                }
                place.is_served = !place.waiting.is_empty();
                place.is_served
            });
            if !goes_on {
                return;
            }
        }
    }

    /// This method returns how long it read, if it did.
    async fn read(
        &self,
        name: &str,
        waiting: Vec<(ShardTable, oneshot::Sender<Result<Participant>>)>,
        turn: impl Send,
    ) -> Option<Duration> {
        let (parts, replies): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
        let count = parts.len();
        let view = self.reader.view(parts).await;
        // The participants wait for a commit next, which the reads of other places should share.
        drop(turn);
        let touched = Arc::new(TouchedKeys::new(self.reader.clone(), self.folder.clone()));
        let (ready, mut readiness) = mpsc::unbounded_channel();
        let (announce, index) = watch::channel(None);
        for (number, reply) in replies.into_iter().enumerate() {
            let part = view.clone().map(|view| PartView {
                view,
                number,
                touched: touched.clone(),
            });
            // A repair that has been given up no longer listens.
            let _ = reply.send(part.map(|part| Participant {
                part,
                ready: ready.clone(),
                index: index.clone(),
            }));
        }
        drop((ready, index, touched));
        let view = view.ok()?;
        let mut members = 0;
        while readiness.recv().await.is_some() {
            members += 1;
        }
        if members == 0 {
            return None;
        }
        let turns = if self.reader.is_stream() { &STREAM_READS } else { &READS };
        let _turn = turns.acquire().await;
        tracing::info!("reading {name} for the repair of {members} shards");
        let began = Instant::now();
        let mut no_other_owners = |_: &str, _: &_| None;
        tokio::select! {
            built = SinkIndex::build(&*view, count, &self.folder, Detail::None, &mut no_other_owners) => {
                announce.send_replace(Some(built.map(Arc::new)));
            }
            () = announce.closed() => {}
        }
        Some(began.elapsed())
    }
}

/// The gap grows slowly, so that a few triggers in a row are served at once, and DDL that is rolled over a fleet for
/// hours costs about a hundred reads.
fn gap(streak: u32, took: Duration) -> Duration {
    Duration::from_millis(200)
        .mul_f64(f64::from(streak).powf(1.5))
        .max(took)
        .min(LONGEST_GAP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_statement_rolled_over_a_thousand_shards_for_three_hours_reads_the_sink_far_less_often() {
        let mut elapsed = Duration::ZERO;
        let reads = (1..).take_while(|streak| {
            elapsed += gap(*streak, Duration::ZERO).max(Duration::from_secs(10));
            elapsed < Duration::from_secs(10_000)
        });
        assert!(reads.count() < 120);
    }
}
