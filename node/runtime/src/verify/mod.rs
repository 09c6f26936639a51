//! `tailrace verify` compares the source with what the sink holds, while writes go on.
//!
//! A private capture of each shard starts from the sink's own checkpoint and copies the tables. Then the sink is read.
//! Then the capture goes on to the primary's present end, which is past anything that the sink can have held. A key
//! that the log did not touch from the checkpoint to that end had one value all along, on both sides, so a difference
//! is real. A key that it did touch is in flight, and is only counted. The comparison is that of a repair.

mod capture;
mod hiding;
mod retired;
mod switch;
mod verdicts;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use capture::Capture;
use futures_util::{StreamExt, TryStreamExt, stream};
use hiding::withhold_stored_keys;
pub use retired::RetiredRowSearch;
use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_connector::{Checkpointer, ShardTable, SinkReader, SinkView, Source, TableSource};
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
    /// These shards are verified.
    pub shards: Shards,
    /// Each of the pipeline's shards has its key space here.
    pub all_shards: Vec<String>,
    /// Only the tables of this pattern are verified, if there is one.
    pub tables: Option<String>,
    pub spill_dir: PathBuf,
    pub progress: mpsc::Sender<VerifyResponse>,
}

/// A part is one table of one key space. The shards that share it each read their own rows, and are compared as one.
type PartName = (String, TableName);

impl Verification {
    /// This method returns the last response, which holds the result.
    pub async fn run(&self) -> Result<VerifyResponse> {
        let _held_logs = self.hold_logs().await?;
        let checkpoints = self.reader.checkpoints(self.shards.keys().cloned().collect()).await?;
        let starts = self.starts(&checkpoints)?;
        let maskers = self.maskers(&checkpoints).await?;
        let (parts, hidden_keys) = self.mask(self.parts().await?, maskers.clone());
        let view = self.reader.view(parts.clone()).await?;
        if let Some(tables) = verdicts::if_all_incomplete(&parts, &*view) {
            return Ok(VerifyResponse {
                tables,
                ..VerifyResponse::default()
            });
        }
        let capture = &Capture::new(self, &parts, &*view, maskers);

        let copies = stream::iter(starts).map(|(shard, start): (String, String)| async move {
            self.report_progress(format!("reading shard {shard}"));
            let position = capture
                .until_caught_up(&*self.pipeline.source.build(&shard), &shard, &start)
                .await?;
            Ok::<_, Error>((shard, position))
        });
        let positions: Vec<_> = copies.buffer_unordered(SHARDS_AT_ONCE).boxed().try_collect().await?;

        self.report_progress("reading the sink".into());
        let (index, departed) = self.read_sink(&*view, &parts).await?;

        self.report_progress("reading what has changed meanwhile".into());
        let rests = stream::iter(positions).map(|(shard, position): (String, String)| async move {
            let primary = self.pipeline.source.connector.clone().primary(&shard);
            capture.until_caught_up(&*primary, &shard, &position).await.map(drop)
        });
        rests
            .buffer_unordered(SHARDS_AT_ONCE)
            .boxed()
            .try_collect::<()>()
            .await?;

        self.report_progress("comparing".into());
        let mut tables = verdicts::compare(
            &parts,
            departed,
            &*view,
            capture.finish().await,
            &capture.touched,
            &index,
        )?;
        withhold_stored_keys(&mut tables, &hidden_keys);
        if tables.is_empty() {
            let pattern = self.tables.as_deref().unwrap_or("source.tables");
            let cause = format!("no captured table matches {pattern}");
            return Err(Error::new(ErrorKind::Config, cause, "Correct the pattern."));
        }
        Ok(VerifyResponse {
            tables,
            ..VerifyResponse::default()
        })
    }

    /// This method returns the sink's index, and the numbers that it gives to the tables of shards that have left the
    /// pipeline.
    async fn read_sink(
        &self,
        view: &dyn SinkView,
        parts: &[ShardTable],
    ) -> Result<(SinkIndex, BTreeMap<PartName, usize>)> {
        let tables: HashSet<_> = parts.iter().map(|part| &part.table.name).collect();
        let present: HashSet<_> = self.all_shards.iter().map(String::as_str).collect();
        let verifies_all_shards = self.shards.len() == self.all_shards.len();
        let mut departed = BTreeMap::new();
        let mut number_departed = |shard: &str, table: &TableName| {
            if !verifies_all_shards || present.contains(shard) || !tables.contains(table) {
                return None;
            }
            let next = parts.len() + departed.len();
            Some(*departed.entry((shard.to_owned(), table.clone())).or_insert(next))
        };
        let index = SinkIndex::build(
            view,
            parts.len(),
            &self.spill_dir,
            Detail::KeysAndColumns,
            &mut number_departed,
        )
        .await?;
        Ok((index, departed))
    }

    async fn hold_logs(&self) -> Result<Vec<Option<Box<dyn Send>>>> {
        let holds = stream::iter(self.shards.clone()).map(|(name, shard)| async move {
            let source = self.pipeline.source.build(&name);
            let held = self.table_source(&*source)?.hold_log(&shard.hosts).await;
            held.map_err(|error| error.context(format_args!("shard {name}")))
        });
        holds.buffer_unordered(SHARDS_AT_ONCE).boxed().try_collect().await
    }

    /// This method returns for each shard a position at its checkpoint, from which a capture also copies the tables.
    fn starts(&self, checkpoints: &HashMap<String, String>) -> Result<Vec<(String, String)>> {
        let mut starts = Vec::new();
        for shard in self.shards.keys() {
            let resumed = Checkpointer::resume(checkpoints.get(shard).map(String::as_str), None)?;
            let Some(position) = resumed.position else {
                let cause = format!("shard {shard} has no checkpoint yet");
                return Err(Error::new(ErrorKind::Rejected, cause, "Let its task run first."));
            };
            let source = self.pipeline.source.build(shard);
            let start = self
                .table_source(&*source)
                .and_then(|it| it.verifying(&position, self.tables.as_deref()));
            starts.push((shard.clone(), start.map_err(|error| error.context(shard))?));
        }
        Ok(starts)
    }

    fn table_source<'a>(&self, source: &'a dyn Source) -> Result<&'a dyn TableSource> {
        let (cause, fix) = if self.pipeline.source.entry.is_relay {
            (
                "a topic is no table to compare with",
                "Verify the pipeline that writes the topics.",
            )
        } else {
            (
                "the source carries only events, and has no table to compare with",
                "Compare them with another tool.",
            )
        };
        source
            .table_source()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, cause, fix))
    }

    async fn parts(&self) -> Result<Vec<ShardTable>> {
        let pattern = self.tables.clone().map(Pattern::try_from).transpose();
        let pattern = &pattern.map_err(|cause| Error::of(ErrorKind::Config, cause))?;
        let listings = stream::iter(self.shards.clone()).map(|(name, shard)| async move {
            let source = self.pipeline.source.build(&name);
            let tables = self.table_source(&*source)?.tables(&shard.hosts).await;
            let mut tables = tables.map_err(|error| error.context(format_args!("shard {name}")))?;
            tables.retain(|table| pattern.as_ref().is_none_or(|pattern| pattern.matches(&table.name)));
            Ok(tables
                .into_iter()
                .map(|table| ShardTable {
                    key_space: self.key_space(&name).to_owned(),
                    ..ShardTable::new(&name, table)
                })
                .collect::<Vec<_>>())
        });
        let mut parts: Vec<ShardTable> = listings.buffered(SHARDS_AT_ONCE).boxed().try_concat().await?;
        let mut names = HashSet::new();
        parts.retain(|part| names.insert((part.key_space.clone(), part.table.name.clone())));
        Ok(parts)
    }

    fn key_space<'a>(&'a self, shard: &'a str) -> &'a str {
        self.shards
            .get(shard)
            .and_then(|it| it.key_space.as_deref())
            .unwrap_or(shard)
    }

    fn report_progress(&self, progress: String) {
        // A reader that is behind only misses a line of progress.
        let _ = self.progress.try_send(VerifyResponse {
            progress: Some(progress),
            ..VerifyResponse::default()
        });
    }
}
