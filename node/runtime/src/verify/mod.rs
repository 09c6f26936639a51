//! `tailrace verify`: compares the source with what the sink holds, while writes go on.
//!
//! A private capture of each shard starts from the sink's own checkpoint and copies the tables. Then the sink is read.
//! Then the capture goes on to the primary's present end, which is past anything that the sink can have held. A key
//! that the log did not touch from the checkpoint to that end had one value all along, on both sides, so a difference
//! is real. A key that it did touch is in flight, and is only counted. The comparison is that of a repair.

mod capture;
mod hiding;
mod verdicts;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use capture::Capture;
use futures_util::{StreamExt, TryStreamExt, stream};
use hiding::withhold_stored_keys;
use tailrace_change::{Error, Result, TableName};
use tailrace_connector::{Checkpointer, ShardTable, SinkReader};
use tailrace_coordinator::Shards;
use tailrace_proto::VerifyResponse;
use tailrace_repair::{Detail, SinkIndex};
use tailrace_settings::Pattern;
use tokio::sync::mpsc;

use crate::pipeline::Pipeline;

const SHARDS_AT_ONCE: usize = 4;

pub struct Verification {
    pub pipeline: Pipeline,
    pub reader: Arc<dyn SinkReader>,
    /// The shards to verify, and the names of all that the pipeline has.
    pub shards: Shards,
    pub all_shards: Vec<String>,
    /// A pattern of tables, if not all.
    pub tables: Option<String>,
    pub spill_dir: PathBuf,
    pub progress: mpsc::Sender<VerifyResponse>,
}

/// A table of a shard.
type PartName = (String, TableName);

impl Verification {
    /// Returns the last response, which holds the result.
    pub async fn run(&self) -> Result<VerifyResponse> {
        let checkpoints = self.reader.checkpoints(self.shards.keys().cloned().collect()).await?;
        let starts = self.starts(&checkpoints)?;
        let screens = self.screens(&checkpoints).await?;
        let (parts, hidden_keys) = self.screen(self.parts().await?, screens.clone());
        let view = self.reader.view(parts.clone()).await?;
        let capture = &Capture::new(self, &parts, &*view, screens);

        let copies = stream::iter(starts).map(|(shard, start): (String, String)| async move {
            self.say(format!("reading shard {shard}"));
            let position = capture.until_caught_up(&*self.pipeline.source.build(&shard), &shard, &start).await?;
            Ok::<_, Error>((shard, position))
        });
        let positions: Vec<_> = copies.buffer_unordered(SHARDS_AT_ONCE).boxed().try_collect().await?;

        self.say("reading the sink".into());
        let mut departed = BTreeMap::<PartName, usize>::new();
        let tables: HashSet<_> = parts.iter().map(|part| &part.table.name).collect();
        let mut all_shards = self.all_shards.clone();
        all_shards.sort();
        let mut strays = |shard: &str, table: &TableName| {
            let has_left = all_shards.binary_search_by(|name| name.as_str().cmp(shard)).is_err();
            let is_asked_for = self.shards.len() == all_shards.len() && tables.contains(table);
            let next = parts.len() + departed.len();
            (has_left && is_asked_for).then(|| *departed.entry((shard.to_owned(), table.clone())).or_insert(next))
        };
        let index = SinkIndex::build(&*view, parts.len(), &self.spill_dir, Detail::KeysAndColumns, &mut strays).await?;

        self.say("reading what has changed meanwhile".into());
        let rests = stream::iter(positions).map(|(shard, position): (String, String)| async move {
            let primary = self.pipeline.source.connector.clone().primary(&shard);
            capture.until_caught_up(&*primary, &shard, &position).await.map(drop)
        });
        rests.buffer_unordered(SHARDS_AT_ONCE).boxed().try_collect::<()>().await?;

        self.say("comparing".into());
        let mut tables = verdicts::compare(&parts, departed, &*view, capture.finish().await, &capture.touched, &index)?;
        withhold_stored_keys(&mut tables, &hidden_keys);
        if tables.is_empty() {
            let pattern = self.tables.as_deref().unwrap_or("source.tables");
            return Err(Error::lasting(format!("no captured table matches {pattern}"), "Correct the pattern."));
        }
        Ok(VerifyResponse { progress: None, tables })
    }

    /// For each shard, a position at its checkpoint from which a capture also copies the tables.
    fn starts(&self, checkpoints: &HashMap<String, String>) -> Result<Vec<(String, String)>> {
        let start = |shard: &String| {
            let position = Checkpointer::resume(checkpoints.get(shard).map(String::as_str), None)?.position;
            let not_begun =
                || Error::lasting(format!("shard {shard} has no checkpoint yet"), "Let its task run first.");
            let start =
                self.pipeline.source.build(shard).verifying(&position.ok_or_else(not_begun)?, self.tables.as_deref());
            Ok((shard.clone(), start.map_err(|error| error.context(shard))?))
        };
        self.shards.keys().map(start).collect()
    }

    async fn parts(&self) -> Result<Vec<ShardTable>> {
        let pattern = self.tables.clone().map(Pattern::try_from).transpose();
        let pattern = &pattern.map_err(|cause| Error::lasting(cause, "Correct it."))?;
        let listings = stream::iter(self.shards.clone()).map(|(name, shard)| async move {
            let tables = self.pipeline.source.build(&name).tables(&shard.hosts).await;
            let mut tables = tables.map_err(|error| error.context(format_args!("shard {name}")))?;
            tables.retain(|table| pattern.as_ref().is_none_or(|pattern| pattern.matches(&table.name)));
            Ok(tables.into_iter().map(|table| ShardTable { shard: name.clone(), table }).collect::<Vec<_>>())
        });
        listings.buffered(SHARDS_AT_ONCE).boxed().try_concat().await
    }

    fn say(&self, progress: String) {
        // A reader that is behind only misses a line of progress.
        let _ = self.progress.try_send(VerifyResponse { progress: Some(progress), ..VerifyResponse::default() });
    }
}
