//! A purge finds a retired shard's rows by a verification in which that shard's source has no rows.
//!
//! Its server may be gone, so its tables take their definitions from a present shard's tables of the same name. Where
//! keys do not name their shard, the present shards' sources are read too, and their keys are spared. The pipeline is
//! paused then, so a change that this reading misses reaches the sink after the purge's deletes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use tailrace_change::{Error, ErrorKind, Result, TableName, TableSchema};
use tailrace_connector::{PurgeReport, RowDeleter, ShardRowSearch, ShardTable, SinkContext, SinkView};
use tailrace_coordinator::Shards;
use tailrace_repair::{Detail, RetiredCounts, RetiredRows, SinkIndex, SourceRows};
use tokio::sync::mpsc;

use super::capture::Capture;
use super::hiding::Maskers;
use super::{SHARDS_AT_ONCE, Verification};
use crate::pipeline::Pipeline;

/// So many present shards are asked for their tables, until one answers.
const MOST_ASKED: usize = 4;

pub struct RetiredRowSearch {
    /// The search takes these.
    inputs: Option<(Pipeline, Shards)>,
    context: SinkContext,
    key_space: String,
    progress: mpsc::Sender<String>,
}

/// The present shards' tables are as the sink gets them.
struct Present {
    checkpoints: HashMap<String, String>,
    maskers: Maskers,
    parts: Vec<ShardTable>,
}

#[async_trait]
impl ShardRowSearch for RetiredRowSearch {
    async fn delete_rows(
        &mut self,
        tables: BTreeSet<TableName>,
        keys_name_shard: bool,
        deleter: &mut dyn RowDeleter,
        report: &mut PurgeReport,
    ) -> Result<()> {
        let mut verification = match self.verification()? {
            Ok(verification) => verification,
            Err(cause) => {
                let fix = "Remove the rows in the consumers.";
                report.impossible("the shard's rows", Error::new(ErrorKind::Unsupported, cause, fix));
                return Ok(());
            }
        };
        let present = match keys_name_shard {
            true => verification.survey_one().await?,
            false => verification.survey().await?,
        };
        let parts = [present.parts.clone(), self.retired_parts(tables, &present.parts)].concat();
        let retired = present.parts.len()..parts.len();
        let view = verification.reader.view(parts.clone()).await?;
        let folder = &self.context.spill_dir;

        let rows = if keys_name_shard {
            SourceRows::new(folder, Detail::None)
        } else {
            self.report_progress("reading the keys of the other shards".into());
            verification.read_present(present, &*view).await?
        };
        self.report_progress("reading the sink".into());
        let index = SinkIndex::build(&*view, parts.len(), folder, Detail::KeysAndColumns, &mut |_, _| None).await?;
        let mut found = RetiredRows::find(rows, &index, retired.clone(), folder)?;
        drop(index);

        let mut deletable = HashSet::new();
        for (number, counts) in retired.clone().zip(&found.counts) {
            let table = &parts[number].table;
            if judge(&*view, number, table, counts, &self.context.pipeline.name, report) {
                deletable.insert(number);
            }
        }
        let mut counts = vec![0; parts.len()];
        while let Some((number, locators)) = found.next_batch()? {
            let table = &parts[number].table;
            if !deletable.contains(&number) {
                continue;
            }
            if !report.is_dry_run {
                if counts[number] == 0 {
                    self.report_progress(format!("deleting the rows of {}", table.name));
                }
                let deleting = async {
                    let rows = view.deletions(number, &locators).await?;
                    deleter.delete(table, rows.into_iter().flatten().collect()).await
                };
                if let Err(error) = deleting.await {
                    report.failed(rows_of(table), error);
                    deletable.remove(&number);
                    continue;
                }
            }
            counts[number] += locators.len();
        }
        for number in retired {
            report.removed(rows_of(&parts[number].table), counts[number]);
        }
        Ok(())
    }
}

impl RetiredRowSearch {
    pub fn new(
        pipeline: Pipeline,
        context: &SinkContext,
        present: Shards,
        key_space: &str,
        progress: mpsc::Sender<String>,
    ) -> Self {
        Self {
            inputs: Some((pipeline, present)),
            context: context.clone(),
            key_space: key_space.to_owned(),
            progress,
        }
    }

    /// The inner error says why the pipeline's rows cannot be searched.
    fn verification(&mut self) -> Result<Result<Verification, &'static str>> {
        let repeated = || Error::of(ErrorKind::Internal, "a purge has searched for rows twice");
        let (pipeline, shards) = self.inputs.take().ok_or_else(repeated)?;
        if pipeline.requirements.events_only {
            return Ok(Err("the pipeline carries events, and no table's rows"));
        }
        let Some(reader) = pipeline.sink.connector.reader(&self.context)? else {
            return Ok(Err("records in the pipeline's format cannot be read back"));
        };
        Ok(Ok(Verification {
            pipeline,
            reader,
            all_shards: Vec::new(),
            shards,
            tables: None,
            spill_dir: self.context.spill_dir.clone(),
            progress: mpsc::channel(1).0,
        }))
    }

    /// The shard may also have rows in each table of the others. A table like none of theirs gets no columns.
    fn retired_parts(&self, mut tables: BTreeSet<TableName>, present: &[ShardTable]) -> Vec<ShardTable> {
        let schemas = || present.iter().map(|part| &part.table);
        tables.extend(schemas().map(|schema| schema.name.clone()));
        let by_name: HashMap<_, _> = schemas().map(|schema| (&schema.name, schema)).collect();
        // The shards of a fleet may each have a database of their own name.
        let by_table: HashMap<_, _> = schemas().map(|schema| (&schema.name.table, schema)).collect();
        let part = |name: TableName| {
            let table = match by_name.get(&name).or(by_table.get(&name.table)) {
                Some(like) => Arc::new(TableSchema {
                    name,
                    ..like.new_version()
                }),
                None => TableSchema::new(name, Vec::new(), Vec::new()),
            };
            ShardTable::new(&self.key_space, table)
        };
        tables.into_iter().map(part).collect()
    }

    fn report_progress(&self, line: String) {
        let _ = self.progress.try_send(line);
    }
}

fn rows_of(table: &TableSchema) -> String {
    format!("rows of table {}", table.name)
}

/// This function reports what must stay of a part's rows, and returns whether the others may be deleted.
fn judge(
    view: &dyn SinkView,
    number: usize,
    table: &TableSchema,
    counts: &RetiredCounts,
    pipeline: &str,
    report: &mut PurgeReport,
) -> bool {
    let gap = match view.projection(number) {
        Ok(projection) => projection.gap.clone(),
        Err(why) => {
            report.failed(rows_of(table), why);
            return false;
        }
    };
    if counts.shared > 0 {
        let why = format!(
            "another shard has their keys too; `tailrace copy {pipeline} {}` puts its rows in their place",
            table.name
        );
        report.kept(format!("{} {}", counts.shared, rows_of(table)), why);
    }
    let is_doubtful = gap.is_some() || table.columns.is_empty();
    match gap {
        Some(why) if why.kind == ErrorKind::PermissionDenied => report.failed(rows_of(table), why),
        Some(why) => report.impossible(format!("some {}", rows_of(table)), why),
        None if is_doubtful && counts.keyless > 0 => {
            let cause = "it has no key, and no other shard has a table of that name to tell its columns";
            let why = Error::new(
                ErrorKind::Unsupported,
                cause,
                "Delete its topic, if no other shard writes to it.",
            );
            report.impossible(rows_of(table), why);
        }
        None => {}
    }
    // Rows without a key are told apart by all of their values, so every record must have been understood.
    !is_doubtful || counts.keyless == 0
}

impl Verification {
    async fn survey(&self) -> Result<Present> {
        let checkpoints = self.reader.checkpoints(self.shards.keys().cloned().collect()).await?;
        let maskers = self.maskers(&checkpoints).await?;
        let (parts, _) = self.mask(self.parts().await?, maskers.clone());
        Ok(Present {
            checkpoints,
            maskers,
            parts,
        })
    }

    /// This method leaves the verification with only the first shard that answers.
    async fn survey_one(&mut self) -> Result<Present> {
        let mut candidates = std::mem::take(&mut self.shards).into_iter().take(MOST_ASKED);
        loop {
            self.shards = candidates.next().into_iter().collect();
            match self.survey().await {
                Err(_) if candidates.len() > 0 => {}
                outcome => return outcome,
            }
        }
    }

    /// This method fails unless it has read every table of every present shard.
    async fn read_present(&self, present: Present, view: &dyn SinkView) -> Result<SourceRows> {
        let capture = &Capture::new(self, &present.parts, view, present.maskers);
        let copies = stream::iter(self.starts(&present.checkpoints)?);
        let copies = copies.map(|(shard, start): (String, String)| async move {
            let source = self.pipeline.source.build(&shard);
            capture.until_caught_up(&*source, &shard, &start).await.map(drop)
        });
        copies
            .buffer_unordered(SHARDS_AT_ONCE)
            .boxed()
            .try_collect::<()>()
            .await?;
        let captured = capture.finish().await;
        for part in &present.parts {
            let name = (part.key_space.clone(), part.table.name.clone());
            let why = match captured.skipped.get(&name) {
                Some(why) => why,
                None if captured.copied.contains(&name) => continue,
                None => "it was not read to its end",
            };
            let cause = format!("the keys of table {} on shard {} are not known: {why}", name.1, name.0);
            return Err(Error::of(ErrorKind::Interrupted, cause));
        }
        Ok(captured.rows)
    }
}
