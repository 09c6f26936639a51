//! `tailrace verify`: compares the source with what the sink holds, while writes go on.
//!
//! A private capture of each shard starts from the sink's own checkpoint, copies the tables, and encodes them as the
//! pipeline would. Then the sink is read. Then the capture goes on to the primary's present end, which is past anything
//! that the sink can have held. A key that the log did not touch from the checkpoint to that end had one value all
//! along, on both sides, so a difference is real. A key that it did touch is in flight, and is only counted.

mod capture;
mod ledger;

use std::path::PathBuf;

use futures_util::{StreamExt, TryStreamExt, stream};
use ledger::Ledger;
use parking_lot::Mutex;
use tailrace_change::{Error, Result};
use tailrace_coordinator::Shards;
use tailrace_formats::Contents;
use tailrace_proto::VerifyResponse;
use tokio::sync::mpsc;

use crate::pipeline::Pipeline;
use crate::task::Checkpoints;

const SHARDS_AT_ONCE: usize = 4;

pub struct Verification {
    pub pipeline: Pipeline,
    pub contents: Box<dyn Contents>,
    pub shards: Shards,
    /// A pattern of tables, if not all.
    pub tables: Option<String>,
    pub spill_dir: PathBuf,
    pub progress: mpsc::Sender<VerifyResponse>,
}

impl Verification {
    /// Returns the last response, which holds the result.
    pub async fn run(&self) -> Result<VerifyResponse> {
        let checkpoints = self.contents.checkpoints(self.shards.keys().cloned().collect()).await?;
        let ledger = Mutex::new(Ledger::new(&self.spill_dir)?);
        let (ledger, checkpoints) = (&ledger, &checkpoints);
        let capture = &capture::Capture::new(self, ledger);

        let copies = stream::iter(self.shards.keys().cloned()).map(|shard: String| async move {
            let not_begun =
                || Error::lasting(format!("shard {shard} has no checkpoint yet"), "Let its task run first.");
            let (_, position) = Checkpoints::resume(checkpoints.get(&shard).map(String::as_str), None)?;
            let source = self.pipeline.source.build(&shard);
            let start = source.verifying(&position.ok_or_else(not_begun)?, self.tables.as_deref());
            self.say(format!("reading shard {shard}"));
            let position =
                capture.until_caught_up(&*source, &shard, &start.map_err(|error| error.about(&shard))?).await?;
            Ok::<_, Error>((shard, position))
        });
        let positions: Vec<_> = copies.buffer_unordered(SHARDS_AT_ONCE).boxed().try_collect().await?;

        let tables = ledger.lock().tables().cloned().collect();
        for place in self.contents.places(tables).await {
            self.say(format!("reading {place}"));
            self.contents.read(&place, &mut |sightings| ledger.lock().add_stored(sightings)).await?;
        }

        self.say("reading what has changed meanwhile".into());
        let rests = stream::iter(positions).map(|(shard, position): (String, String)| async move {
            capture
                .until_caught_up(&*self.pipeline.source.connector.clone().primary(&shard), &shard, &position)
                .await
                .map(drop)
        });
        rests.buffer_unordered(SHARDS_AT_ONCE).boxed().try_collect::<()>().await?;
        self.say("comparing".into());
        ledger.lock().compare()
    }

    fn say(&self, progress: String) {
        // A reader that is behind only misses a line of progress.
        let _ = self.progress.try_send(VerifyResponse { progress: Some(progress), ..VerifyResponse::default() });
    }
}
