//! This module removes a deleted pipeline's records from the checkpoint topic, and a retired shard's rows from the others.
//!
//! A purge joins as any writer does: it starts its producer, announces itself, and only then reads. So a cluster that
//! takes the pipeline over is either seen by that read, or sees the announcement and fences the purge.

mod inventory;
mod writer;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use inventory::Inventory;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{PurgeReport, RetiredShard, ShardRowSearch, SinkContext};
use tailrace_kafka::Polling;
use writer::{PurgeWriter, ShardDeleter};

use crate::KafkaConfig;
use crate::checkpoints::Checkpoints;
use crate::client::Clients;
use crate::layout::KeyLayout;
use crate::producer::Producer;
use crate::reader::{End, Purpose};
use crate::shared_reader::SharedReader;
use crate::takeover::Takeover;
use crate::topic_resolver::{Located, TopicResolver};
use crate::topics::{Topics, options};

struct Purge {
    topics: Arc<Topics>,
    writer: PurgeWriter,
    inventory: Inventory,
    cluster: String,
    /// The purge has announced itself under this key.
    own_announcement: Option<String>,
}

impl Purge {
    /// This function returns `None` if there is no checkpoint topic. It keeps the contents of the `wanted` shards.
    async fn open(
        config: &KafkaConfig,
        context: &SinkContext,
        wanted: &[String],
        is_dry_run: bool,
    ) -> Result<Option<Self>> {
        let coordinator = context.coordinator.clone();
        let clients = Clients::new(&context.pipeline.name, config.clone());
        let topics = Topics::new(clients.clone());
        let Some(checkpoint_topic) = topics.find(&clients.checkpoint_topic).await? else {
            if topics.all_names().await?.contains(&clients.checkpoint_topic) {
                let cause = format!("topic {} has no leader", clients.checkpoint_topic);
                return Err(Error::of(ErrorKind::Unavailable, cause));
            }
            return Ok(None);
        };
        // A lost node's open transaction would hold the read back, or bring a checkpoint back after it.
        let unfenced = coordinator.unfenced().await?;
        for writer in &unfenced {
            Producer::start(&clients, writer).await?;
        }
        if !unfenced.is_empty() {
            coordinator.fenced(&unfenced).await?;
        }

        let (mut producer, mut barrier, mut own_announcement) = (None, None, None);
        if !is_dry_run {
            producer = Some(Producer::start(&clients, coordinator.writer()).await?);
            let announcement = Takeover::new(coordinator.identity(), coordinator.writer()).first_announcement();
            let checkpoints = Checkpoints::new(clients.clone());
            barrier = Some(checkpoints.write_barrier(Some(&announcement)).await?);
            own_announcement = Some(announcement.key());
        }
        Ok(Some(Self {
            topics,
            inventory: read(&clients, barrier, wanted.to_vec()).await?,
            cluster: coordinator.identity().cluster,
            own_announcement,
            writer: PurgeWriter {
                clients,
                coordinator,
                checkpoint_topic,
                producer,
                removals: Vec::new(),
            },
        }))
    }

    /// This method commits the removals that wait, and withdraws the purge's announcement.
    async fn finish(&mut self) -> Result<()> {
        let Some(key) = self.own_announcement.take() else {
            return Ok(());
        };
        self.writer.removals.push(key);
        self.writer.commit(None).await
    }

    fn in_topic(&self, what: &str) -> String {
        format!("{what} in topic {}", self.writer.checkpoint_topic.name)
    }

    /// This method returns why the brokers have refused, if they have.
    async fn delete_topic(&self) -> Result<Option<String>> {
        let (name, admin) = (&self.writer.checkpoint_topic.name, self.topics.admin()?);
        self.writer.coordinator.require_lease()?;
        let answers = admin.delete_topics(&[name], &options()).await;
        let answers = answers.map_err(|error| self.topics.explain(&admin, &format!("delete topic {name}"), &error))?;
        if let Some(Err((_, code))) = answers.first() {
            return Ok(Some(code.to_string()));
        }
        // A pipeline that is applied at once must not find the topic that is going.
        let polling = Polling::start();
        self.topics.forget();
        while polling.has_time() && self.topics.find(name).await?.is_some() {
            tokio::time::sleep(polling.step()).await;
            self.topics.forget();
        }
        Ok(None)
    }
}

/// A dry run writes no barrier, and reads to the end that the broker tells.
async fn read(clients: &Arc<Clients>, barrier: Option<i64>, wanted: Vec<String>) -> Result<Inventory> {
    let (topic, prefix) = (clients.checkpoint_topic.clone(), clients.checkpoint_key(""));
    let reader = SharedReader::new(clients.clone(), Purpose::Bulk);
    let found = reader.with(move |reader| {
        let (offsets, end) = match barrier {
            Some(barrier) => (reader.decided_before(&topic, barrier)?, End::BeforeBarrier),
            None => (reader.partitions(&topic)?.remove(&0).unwrap_or_default(), End::Reported),
        };
        let mut inventory = Inventory::default();
        if !offsets.is_empty() {
            reader.read(&topic, 0, offsets, end, |message| {
                inventory.take(message, &prefix, &wanted);
                ControlFlow::Continue(())
            })?;
        }
        Ok(inventory)
    });
    Ok(found.await?)
}

pub async fn purge_pipeline(config: &KafkaConfig, context: &SinkContext, report: &mut PurgeReport) -> Result<()> {
    let Some(mut purge) = Purge::open(config, context, &[], report.is_dry_run).await? else {
        return Ok(());
    };
    let foreign = purge.inventory.foreign_shards(&purge.cluster);
    let (announcements, foreign_announcements) = purge.inventory.spent_announcements(&purge.cluster);
    let (mut checkpoints, mut others) = (Vec::new(), announcements);
    for (shard, records) in purge
        .inventory
        .shards
        .iter()
        .filter(|(it, _)| !foreign.contains_key(*it))
    {
        checkpoints.extend(records.has_checkpoint.then(|| shard.clone()));
        others.extend(records.pages.keys().cloned());
    }
    let counts = [checkpoints.len(), others.len()];
    purge.writer.removals = [checkpoints, others].concat();
    report.taken_over.extend(foreign.keys().cloned());
    purge.finish().await?;
    report.removed(purge.in_topic("checkpoints"), counts[0]);
    report.removed(purge.in_topic("Tailrace's other bookkeeping records"), counts[1]);
    for owner in BTreeSet::from_iter(foreign.values().map(ToString::to_string)) {
        let why = "it has taken the pipeline over";
        report.kept(purge.in_topic(&format!("the checkpoints of {owner}")), why);
    }

    let topic = format!("topic {}", purge.writer.checkpoint_topic.name);
    if !foreign.is_empty() || foreign_announcements > 0 {
        report.kept(topic, "another cluster or `tailrace run` uses it");
    } else if config.checkpoint_topic.is_some() || purge.inventory.has_other_pipelines {
        report.kept(topic, "other pipelines may share it");
    } else if !report.is_dry_run
        && let Some(refusal) = purge.delete_topic().await?
    {
        report.kept(
            topic,
            format!("it holds no checkpoint, and Kafka does not let this account delete it: {refusal}"),
        );
    } else {
        report.removed(topic, 1);
    }
    Ok(())
}

pub async fn purge_shard(
    config: &KafkaConfig,
    context: &SinkContext,
    retired: &RetiredShard,
    search: &mut dyn ShardRowSearch,
    report: &mut PurgeReport,
) -> Result<()> {
    let Some(mut purge) = Purge::open(config, context, &retired.shards, report.is_dry_run).await? else {
        let cause = "the pipeline has no checkpoint topic, so its keys are not known";
        return Err(Error::new(ErrorKind::Blocked, cause, "Let the pipeline run first."));
    };
    let layout = match permit(&purge, context, retired) {
        Ok(layout) => layout,
        Err(refusal) => return purge.finish().await.and(Err(refusal)),
    };
    let format = layout.apply_to(&context.pipeline.format()?);
    let resolver = TopicResolver::new(purge.writer.clients.clone(), purge.topics.clone(), format.clone());
    let (mut tables, mut pages) = (BTreeSet::new(), Vec::new());
    for (shard, records) in purge
        .inventory
        .shards
        .iter()
        .filter(|(it, _)| retired.shards.contains(it))
    {
        purge
            .writer
            .removals
            .extend(records.has_checkpoint.then(|| shard.clone()));
        tables.extend(records.tables());
        pages.extend(records.pages.keys().cloned());
        for used in records.pages.values().flatten() {
            let located = resolver.locate(&format.route(&used.table)).await?;
            let is_elsewhere = !matches!(&located, Located::Found(topic) if topic.name == used.topic);
            if is_elsewhere && purge.topics.find(&used.topic).await?.is_some() {
                let cause = format!("the pipeline now sends table {} to {}", used.table, located.name());
                let why = Error::new(
                    ErrorKind::Config,
                    cause,
                    "Delete the topic, if nothing else writes to it.",
                );
                report.impossible(format!("rows in topic {}", used.topic), why);
            }
        }
    }
    let checkpoints = purge.writer.removals.len();

    let mut deleter = ShardDeleter {
        writer: &mut purge.writer,
        format,
        resolver,
        key_space: &retired.key_space,
    };
    let searched = search
        .delete_rows(tables, layout.names_shard(), &mut deleter, report)
        .await;
    if let Err(error) = searched {
        report.failed("the shard's rows", error);
    }
    // The first delete has taken the checkpoints with it. If a failure came before that, the shard is as it was.
    let keeps_checkpoints = report.is_unfinished && !purge.writer.removals.is_empty();
    if report.is_unfinished {
        purge.writer.removals.clear();
        // The failure may have ended the producer. An announcement that stays only makes a later writer fence it.
        let _ = purge.finish().await;
    } else {
        purge.writer.removals.extend(pages);
        purge.finish().await?;
    }
    if !keeps_checkpoints {
        report.removed(purge.in_topic("checkpoints"), checkpoints);
    }
    Ok(())
}

/// This function refuses a purge that could delete a row of another writer or shard, and returns the layout of the keys.
fn permit(purge: &Purge, context: &SinkContext, retired: &RetiredShard) -> Result<KeyLayout> {
    let pipeline = &context.pipeline;
    let foreign = purge.inventory.foreign_shards(&purge.cluster);
    let stored = purge.inventory.layout()?;
    let layout = KeyLayout::decide(pipeline.format()?.shard_key(), pipeline.only_shard.is_some(), stored)?;
    // A pause here does not stop another writer, whose shards may have the same keys.
    let may_have_its_keys = |shard: &String| retired.shards.contains(shard) || !layout.names_shard();
    if let Some((shard, owner)) = foreign.iter().find(|(shard, _)| may_have_its_keys(shard)) {
        let cause = format!("{owner} writes shard {shard} of the pipeline");
        return Err(Error::new(ErrorKind::Displaced, cause, "Purge the shard there."));
    }
    if !layout.names_shard() && !retired.is_paused {
        return Err(Error::new(
            ErrorKind::Blocked,
            "the pipeline's keys do not name their shard, so a delete could overtake another shard's new row",
            format!(
                "Run `tailrace pause {}` first, and resume it after the purge.",
                pipeline.name
            ),
        ));
    }
    Ok(layout)
}
