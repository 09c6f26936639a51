//! Lets the repairs of a node's shards share one read of a topic or table, and spaces those reads out.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_change::{Error, Result};
use tailrace_connector::{ShardTable, SinkReader, SinkView};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::Instant;
use tracing::Instrument;

use crate::digest::Detail;
use crate::sink_index::SinkIndex;
use crate::touched::Touched;

/// Shards that get a statement at the same moment have this long to join one pass.
const GATHER: Duration = Duration::from_millis(100);
const LONGEST_GAP: Duration = Duration::from_secs(600);
/// A place that has had no repair for this long, beyond its gap, starts again with no gap.
const QUIET: Duration = Duration::from_secs(30);

/// These bound the repairs of all of a node's pipelines, and with them their memory.
static PASSES: Semaphore = Semaphore::const_new(32);
static READS: Semaphore = Semaphore::const_new(2);
pub(crate) static SCANS: Semaphore = Semaphore::const_new(4);

/// One pipeline's reads of its sink on this node.
pub struct Passes {
    pipeline: String,
    pub(crate) reader: Arc<dyn SinkReader>,
    folder: PathBuf,
    places: Mutex<HashMap<String, Place>>,
}

#[derive(Default)]
struct Place {
    waiting: Vec<(ShardTable, oneshot::Sender<Result<Member>>)>,
    is_served: bool,
    /// How many passes have followed each other closely.
    streak: u32,
    /// When the last pass ended, and how long the next must wait from then.
    last: Option<(Instant, Duration)>,
}

/// One shard's share in a pass.
pub(crate) struct Member {
    pub part: PartView,
    /// The sink is read once every member has sent on this or dropped it, and only if one has sent.
    pub ready: mpsc::UnboundedSender<()>,
    pub index: watch::Receiver<Option<Result<Arc<SinkIndex>>>>,
}

#[derive(Clone)]
pub(crate) struct PartView {
    pub view: Arc<dyn SinkView>,
    pub number: usize,
    pub touched: Arc<Touched>,
}

pub(crate) fn stopped() -> Error {
    Error::passing("the repair was interrupted", "It is tried again.")
}

impl Passes {
    pub fn new(pipeline: &str, reader: Arc<dyn SinkReader>, folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { pipeline: pipeline.to_owned(), reader, folder, places: Mutex::default() })
    }

    pub(crate) async fn join(self: &Arc<Self>, part: ShardTable) -> Result<Member> {
        let (name, (reply, member)) = (self.reader.place(&part.table.name), oneshot::channel());
        {
            let mut places = self.places.lock();
            places.retain(|_, it| it.is_served || it.last.is_some_and(|(ended, gap)| ended.elapsed() < gap + QUIET));
            let place = places.entry(name.clone()).or_default();
            place.waiting.push((part, reply));
            if !std::mem::replace(&mut place.is_served, true) {
                let span = tracing::info_span!(parent: None, "sink", pipeline = %self.pipeline);
                let passes = self.clone();
                let serve = move || passes.clone().serve(name.clone());
                tokio::spawn(tailrace_supervision::restarting(serve).instrument(span));
            }
        }
        member.await.unwrap_or_else(|_| Err(stopped()))
    }

    fn with_place<T>(&self, name: &str, work: impl FnOnce(&mut Place) -> T) -> T {
        work(self.places.lock().entry(name.to_owned()).or_default())
    }

    async fn serve(self: Arc<Self>, name: String) {
        loop {
            let due = self.with_place(&name, |place| place.last.map(|(ended, gap)| ended + gap));
            tokio::time::sleep_until((Instant::now() + GATHER).max(due.unwrap_or_else(Instant::now))).await;
            let _pass = PASSES.acquire().await;
            let turn = READS.acquire().await;
            let mut waiting = self.with_place(&name, |place| std::mem::take(&mut place.waiting));
            waiting.retain(|(_, reply)| !reply.is_closed());
            let took = if waiting.is_empty() { None } else { self.pass(&name, waiting, turn).await };
            let goes_on = self.with_place(&name, |place| {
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

    /// Returns how long it read, if it did.
    async fn pass(
        &self,
        name: &str,
        waiting: Vec<(ShardTable, oneshot::Sender<Result<Member>>)>,
        turn: impl Send,
    ) -> Option<Duration> {
        let (parts, replies): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
        let count = parts.len();
        let view = self.reader.view(parts).await;
        // The members now wait for a commit, which the passes over other places should share.
        drop(turn);
        let touched = Arc::new(Touched::new(self.folder.clone()));
        let ((ready, mut readiness), (announce, index)) = (mpsc::unbounded_channel(), watch::channel(None));
        for (number, reply) in replies.into_iter().enumerate() {
            let part = view.clone().map(|view| PartView { view, number, touched: touched.clone() });
            // A repair that has been given up no longer listens.
            let _ = reply.send(part.map(|part| Member { part, ready: ready.clone(), index: index.clone() }));
        }
        drop((ready, index, touched));
        let (view, mut members) = (view.ok()?, 0);
        while readiness.recv().await.is_some() {
            members += 1;
        }
        if members == 0 {
            return None;
        }
        let _turn = READS.acquire().await;
        tracing::info!("reading {name} for the repair of {members} shards");
        let (began, mut no_strays) = (Instant::now(), |_: &str, _: &_| None);
        tokio::select! {
            built = SinkIndex::build(&*view, count, &self.folder, Detail::None, &mut no_strays) => {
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
    Duration::from_millis(200).mul_f64(f64::from(streak).powf(1.5)).max(took).min(LONGEST_GAP)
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
