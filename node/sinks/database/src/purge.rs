//! This module removes a deleted pipeline's rows from `_tailrace`, and a retired shard's rows from the target's tables.
//!
//! A purge claims each shard as a writer does, and each of its transactions passes the same fence. So it shuts out a
//! frozen former writer, and is itself shut out by a task that starts later.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_connector::{PipelineOwner, PurgeReport, RetiredShard, SinkContext, WriterIdentity};
use tailrace_sql::{origin_mark, replicated_from};

use crate::bookkeeping::{Ledger, fenced, from_json};
use crate::config::Settings;
use crate::layout::SHARD_COLUMN;
use crate::server::{Answer, Failure, RefusalKind, Server, Target};

/// This is a shard's row in `_tailrace.writers`.
struct Writer {
    ledger: Ledger,
    /// The column `owner` has this text.
    owner: String,
    foreign: Option<WriterIdentity>,
    origin_mark: String,
}

struct Purge<'a> {
    server: Server,
    context: &'a SinkContext,
    writers: Vec<Writer>,
}

impl<'a> Purge<'a> {
    /// This function returns `None` if the target has no `_tailrace`.
    async fn open(settings: &Arc<Settings>, hosts: &[String], context: &'a SinkContext) -> Result<Option<Self>> {
        let server = Target::new(settings, hosts).primary().await?;
        let (pipeline, cluster) = (&context.pipeline.name, context.coordinator.identity().cluster);
        let query = format!(
            "SELECT shard, owner, origin FROM _tailrace.writers WHERE pipeline = {}",
            server.dialect.text(pipeline)
        );
        let rows = match Failure::split(server.rows(&query).await)? {
            Err(refusal) if refusal.kind == RefusalKind::Missing => return Ok(None),
            rows => rows.map_err(Failure::from)?,
        };
        let mut writers = Vec::new();
        for row in rows {
            let owner: Option<PipelineOwner> = from_json(&row[1])?;
            writers.push(Writer {
                ledger: Ledger::new(server.dialect, pipeline, &row[0]),
                owner: row[1].clone(),
                foreign: owner.map(|it| it.identity).filter(|it| it.cluster != cluster),
                origin_mark: origin_mark(&replicated_from(row[2].as_bytes()).unwrap_or_default()),
            });
        }
        Ok(Some(Self {
            server,
            context,
            writers,
        }))
    }

    fn in_target(&self, what: &str) -> String {
        format!("{what} in target {}", self.server.address)
    }

    /// This method deletes the rows, or in a dry run counts them. `rows` is what follows `FROM`.
    async fn delete(&self, writers: &[&Writer], rows: &[String], is_dry_run: bool) -> Result<Vec<u64>> {
        if is_dry_run {
            let script = Vec::from_iter(rows.iter().map(|rows| format!("SELECT count(*) FROM {rows}")));
            let answers = self.server.run_slow(&script.join("; ")).await?;
            return Ok(answers.iter().map(|it| it.value().parse().unwrap_or(0)).collect());
        }
        self.context.coordinator.require_lease()?;
        let mut script = vec!["BEGIN".to_owned()];
        for Writer {
            ledger, origin_mark, ..
        } in writers
        {
            script.extend([ledger.fence(origin_mark), ledger.require_fence()]);
            // A pipeline in the other direction must not take these deletes back to the source.
            let message = format!("SELECT pg_logical_emit_message(true, '{origin_mark}', '')");
            script.extend(self.server.dialect.is_postgres().then_some(message));
        }
        let first = script.len();
        script.extend(rows.iter().map(|rows| format!("DELETE FROM {rows}")));
        script.push("COMMIT".into());
        match Failure::split(self.server.run_slow(&script.join("; ")).await)? {
            Ok(answers) => Ok(answers
                .iter()
                .skip(first)
                .take(rows.len())
                .map(|it: &Answer| it.matched)
                .collect()),
            Err(refusal) => {
                self.server.run("ROLLBACK").await?;
                Err(match refusal.kind {
                    RefusalKind::ManyRows => fenced(),
                    _ => Failure::from(refusal).into(),
                })
            }
        }
    }

    async fn seize(&self, writer: &Writer, is_dry_run: bool) -> Result<()> {
        if is_dry_run {
            return Ok(());
        }
        self.context.coordinator.require_lease()?;
        writer.ledger.seize(&self.server, &writer.owner).await
    }

    async fn remove_pipeline(&self, report: &mut PurgeReport) -> Result<()> {
        let (mut checkpoints, mut others) = (0, 0);
        let mut owners = BTreeSet::new();
        for writer in &self.writers {
            if let Some(owner) = &writer.foreign {
                report.taken_over.insert(writer.ledger.shard.clone());
                owners.insert(owner.to_string());
                continue;
            }
            self.seize(writer, report.is_dry_run).await?;
            let rows = ["checkpoints", "tables", "writers"].map(|table| bookkeeping(writer, table));
            let counts = self.delete(&[writer], &rows, report.is_dry_run).await?;
            checkpoints += counts.iter().take(1).sum::<u64>();
            others += counts.iter().skip(1).sum::<u64>();
        }
        report.removed(self.in_target("checkpoints"), checkpoints);
        report.removed(self.in_target("Tailrace's other bookkeeping rows"), others);
        for owner in owners {
            let what = self.in_target(&format!("the checkpoints of {owner}"));
            report.kept(what, "it has taken the pipeline over");
        }
        Ok(())
    }

    async fn remove_shard(&self, retired: &RetiredShard, report: &mut PurgeReport) -> Result<()> {
        let writers = Vec::from_iter(self.writers_of(retired));
        let mut checkpoints = 0;
        for writer in &writers {
            self.seize(writer, report.is_dry_run).await?;
            let rows = [bookkeeping(writer, "checkpoints")];
            checkpoints += self
                .delete(&[writer], &rows, report.is_dry_run)
                .await?
                .iter()
                .sum::<u64>();
        }
        for (table, users) in self.tables(retired).await? {
            let what = self.in_target(&format!("rows of table {table}"));
            let rows = match self.rows_in(&table, &users, retired).await? {
                Ok(Some(rows)) => rows,
                Ok(None) => continue,
                Err(cause) => {
                    report.impossible(what, Error::new(ErrorKind::Blocked, cause, "Delete them yourself."));
                    continue;
                }
            };
            match self.delete(&writers, &[rows], report.is_dry_run).await {
                Ok(counts) => report.removed(what, counts.iter().sum::<u64>()),
                Err(error) if error.is_fatal() => report.failed(what, error),
                Err(error) => return Err(error.context(what)),
            }
        }
        report.removed(self.in_target("checkpoints"), checkpoints);
        for writer in writers.iter().filter(|_| !report.is_unfinished) {
            let rows = ["tables", "writers"].map(|table| bookkeeping(writer, table));
            self.delete(&[writer], &rows, report.is_dry_run).await?;
        }
        Ok(())
    }

    fn writers_of(&self, retired: &RetiredShard) -> impl Iterator<Item = &Writer> {
        self.writers
            .iter()
            .filter(|it| retired.shards.contains(&it.ledger.shard))
    }

    /// This method returns the pipeline's tables, since a shard that an earlier purge has forgotten may be in any.
    async fn tables(&self, retired: &RetiredShard) -> Result<BTreeMap<TableName, TableUsers>> {
        let text = |text: &str| self.server.dialect.text(text);
        let shards = Vec::from_iter(retired.shards.iter().map(|shard| text(shard))).join(", ");
        let query = format!(
            "SELECT DISTINCT schema_name, table_name, pipeline, CASE WHEN shard IN ({shards}) THEN 1 ELSE 0 END,
               CASE WHEN row_shard = {} THEN 1 ELSE 0 END FROM _tailrace.tables",
            text(&retired.key_space)
        );
        let mut tables = BTreeMap::<TableName, TableUsers>::new();
        for row in self.server.rows(&query).await? {
            let users = tables.entry(TableName::new(&row[0], &row[1])).or_default();
            let is_own_pipeline = row[2] == self.context.pipeline.name;
            users.has_pipeline |= is_own_pipeline;
            if is_own_pipeline && row[3] == "1" {
                users.has_retired = true;
                continue;
            }
            if row[4] == "1" {
                users.namesake = Some(row[2].clone());
            }
            users.other = Some(row[2].clone());
        }
        tables.retain(|_, users| users.has_pipeline);
        Ok(tables)
    }

    /// This method returns what selects the shard's rows, if the table may have any. The inner error says why nothing can.
    async fn rows_in(
        &self,
        table: &TableName,
        users: &TableUsers,
        retired: &RetiredShard,
    ) -> Result<Result<Option<String>, String>> {
        let (dialect, present) = (self.server.dialect, self.server.describe(table).await?);
        let (name, has_shards) = (dialect.table(table), dialect.column(&present, SHARD_COLUMN).is_some());
        let rival = if has_shards { &users.namesake } else { &users.other };
        if !present.exists() || !users.has_retired && (!has_shards || rival.is_some()) {
            return Ok(Ok(None));
        }
        if let Some(pipeline) = rival {
            let cause =
                format!("another shard of pipeline {pipeline} writes there, and no column tells their rows apart");
            return Ok(Err(cause));
        }
        if dialect.is_postgres() && !self.server.facts.skips_triggers {
            let query = format!(
                "SELECT conname FROM pg_constraint WHERE confrelid = {}::regclass AND confdeltype IN ('c', 'n', 'd')",
                dialect.text(&name)
            );
            if let Some(row) = self.server.rows(&query).await?.first() {
                return Ok(Err(format!(
                    "foreign key {} would carry the deletes to other rows",
                    row[0]
                )));
            }
        }
        Ok(Ok(Some(match has_shards {
            true => format!("{name} WHERE {SHARD_COLUMN} = {}", dialect.text(&retired.key_space)),
            false => name,
        })))
    }
}

/// These shards have a record of one of the target's tables.
#[derive(Default)]
struct TableUsers {
    has_pipeline: bool,
    has_retired: bool,
    /// This pipeline has another shard there.
    other: Option<String>,
    /// This pipeline has another shard there whose rows bear the retired one's name.
    namesake: Option<String>,
}

fn bookkeeping(writer: &Writer, table: &str) -> String {
    format!("_tailrace.{table} WHERE {}", writer.ledger.own_row())
}

pub async fn purge_pipeline(settings: &Arc<Settings>, context: &SinkContext, report: &mut PurgeReport) {
    for hosts in settings.targets() {
        let outcome = match Purge::open(settings, hosts, context).await {
            Ok(Some(purge)) => purge.remove_pipeline(report).await,
            other => other.map(drop),
        };
        if let Err(error) = outcome {
            report.failed(format!("checkpoints in target {}", hosts.join(", ")), error);
        }
    }
}

pub async fn purge_shard(
    settings: &Arc<Settings>,
    context: &SinkContext,
    retired: &RetiredShard,
    report: &mut PurgeReport,
) -> Result<()> {
    // Each shard's target is named in the file, which has lost the retired shard's entry.
    let has_own_targets = settings.hosts_of(&retired.key_space).is_err();
    let mut is_found = false;
    for hosts in settings.targets() {
        let Some(purge) = Purge::open(settings, hosts, context).await? else {
            continue;
        };
        if let Some(owner) = purge.writers_of(retired).find_map(|it| it.foreign.as_ref()) {
            let cause = format!("{owner} writes that shard of the pipeline");
            return Err(Error::new(ErrorKind::Displaced, cause, "Purge the shard there."));
        }
        if !has_own_targets || purge.writers_of(retired).next().is_some() {
            is_found = true;
            purge.remove_shard(retired, report).await?;
        }
    }
    if has_own_targets && !is_found {
        let cause = "no target in [sink.shards] knows the shard";
        let fix = "If it had a target of its own, drop the tables and `_tailrace` there yourself.";
        report.impossible("the shard's rows", Error::new(ErrorKind::Config, cause, fix));
    }
    Ok(())
}
