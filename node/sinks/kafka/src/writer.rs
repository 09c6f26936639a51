//! This module encodes one task's batches, and hands them to the shared transactions.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use tailrace_change::{Batch, ControlEvent, Error, ErrorKind, Result, State, TableName, TableStates};
use tailrace_connector::Format;
use tailrace_connector::format::{Record, RecordEncoder, Records, Route};
use tailrace_connector::{Ack, Checkpointer, FencingToken, Inherited, PendingBatch, Progress, SinkWriter};

use crate::chunk::{Checkpoint, Delivery};
use crate::client::Clients;
use crate::layout::KeyLayout;
use crate::losses::{LossDetector, Verified, missing_status};
use crate::oversized;
use crate::takeover::WriterHeader;
use crate::topic::Topic;
use crate::topic_error::TopicError;
use crate::topic_resolver::{Located, TopicResolver};
use crate::topics::Topics;
use crate::transactions::Transactions;
use crate::used_topics::{TopicList, UsedTopic, UsedTopics, page_key};

/// Look-ups that run together share their requests.
const LOOKUPS_AT_ONCE: usize = 256;

/// A pipeline's writers share these.
pub struct Shared {
    pub clients: Arc<Clients>,
    pub format: Arc<dyn Format>,
    pub topics: Arc<Topics>,
    pub resolver: TopicResolver,
    pub losses: LossDetector,
}

pub struct TaskWriter {
    shared: Arc<Shared>,
    shard: String,
    progress: Arc<Progress>,
    /// This is the pipeline's format with the layout of its keys applied.
    format: Arc<dyn Format>,
    encoder: RecordEncoder,
    key_layout: String,
    layout_header: Arc<str>,
    writer_header: Arc<str>,
    transactions: Transactions,
    used: UsedTopics,
    /// The topics of these tables were found lost at the start. They stay here until their repairs have been asked for.
    lost: Vec<TableName>,
    /// These topics were missing at the start, though not proven gone.
    missing: Vec<UsedTopic>,
    /// A checkpoint's list that is not whole stays here until the source's tables have stood in for it.
    unlisted: Option<TopicList>,
    /// Dropped tables were last looked for in this revision of the table states.
    seen_revision: Option<u64>,
    /// This map finds a topic by the id of its route.
    known: HashMap<String, Arc<Topic>>,
    /// This map finds a topic by its name. Records keep their order only if all routes to one topic get the same
    /// handle.
    handles: HashMap<String, Arc<Topic>>,
}

#[async_trait]
impl SinkWriter for TaskWriter {
    /// Whatever could abort the shared transaction is ruled out here, where it affects only one table or task.
    async fn write(
        &mut self,
        PendingBatch { batch, mut ack }: PendingBatch,
        checkpointer: &mut Checkpointer,
    ) -> Result<()> {
        self.give_up_accepted(&batch);
        let is_retry = self.forget_resumed(&batch);
        let mut records = self.encoder.encode_all(&batch, &checkpointer.tables).await?;
        let mut topics = self.topics_of(&mut records).await?;
        self.require_keys(&mut records, &topics)?;
        let shared = self.shared.clone();
        let dead_letters = shared.clients.config.dead_letter_topic.as_deref();
        let is_too_large = |records: &Records, record: &Record| {
            let topic = self.known.get(records.routes[record.route as usize].id());
            dead_letters.is_none() && topic.is_some_and(|topic| oversized::exceeds(record, topic))
        };
        if dead_letters.is_none()
            && let Err(error) = oversized::refuse(&mut records, &topics)
        {
            return Err(self.encoder.explain_failure(&batch, error, &is_too_large).await);
        }
        self.encoder.explain_refusals(&batch, &mut records, &is_too_large).await;
        records.park_refused(&batch, &mut checkpointer.tables, &mut ack, &self.progress);
        drop(batch);
        ack.encoded(records.buffer.len());
        self.record_used_topics(&records, &topics)?;
        self.forget_dropped(&checkpointer.tables);

        let diverted = match dead_letters {
            Some(name) => oversized::divert(
                &mut records,
                &topics,
                &self.encoder,
                &self.shard,
                name,
                &mut checkpointer.tables,
            ),
            None => 0,
        };
        if diverted > 0 {
            let cause = "records too large for their topic went to the dead-letter topic";
            ack.diverted(diverted, Error::new(ErrorKind::Blocked, cause, "Read it to see which."));
            topics = self.topics_of(&mut records).await?;
            self.require_keys(&mut records, &topics)?;
        }
        self.deliver(records, topics, ack, checkpointer);
        if is_retry {
            // If the topic is refused again, the event must not come again, or the table would never be parked.
            self.transactions.drain().await;
        }
        Ok(())
    }

    async fn inherit(&mut self, predecessors: &[Inherited]) -> Result<()> {
        if predecessors.iter().any(|it| it.shard != self.shard) {
            self.unlisted.get_or_insert(TopicList::NeverKept);
        }
        Ok(())
    }

    fn format(&self) -> Option<&Arc<dyn Format>> {
        Some(&self.format)
    }

    fn key_layout(&self) -> Option<String> {
        Some(self.key_layout.clone())
    }

    fn lost_tables(&mut self) -> Vec<TableName> {
        std::mem::take(&mut self.lost)
    }

    fn keep_only(&mut self, is_captured: &dyn Fn(&TableName) -> bool) {
        self.used.edit(|list| list.retain(|used| is_captured(&used.table)));
        self.lost.retain(is_captured);
        self.missing.retain(|used| is_captured(&used.table));
        self.report_missing();
    }

    fn is_new_to_tables(&self) -> bool {
        self.unlisted.is_some()
    }

    async fn adopt_tables(&mut self, captured: Vec<TableName>) -> Result<Vec<TableName>> {
        let present = self.shared.losses.topics_of(&captured).await?;
        let is_lost = matches!(self.unlisted.take(), Some(TopicList::Lost));
        self.verify_topics(TopicList::Whole(present)).await?;
        Ok(if is_lost { captured } else { Vec::new() })
    }

    async fn record_repaired(&mut self, table: &TableName) -> Result<()> {
        if self.used.has(table) {
            return Ok(());
        }
        let route = self.shared.format.route(table);
        if let Ok(Located::Found(topic)) = TopicError::split(self.shared.resolver.locate(&route).await)? {
            self.used.record(table, &topic)?;
            self.transactions.watched.add(&topic.name, &topic.id);
        }
        Ok(())
    }

    fn written_tables(&self) -> Vec<TableName> {
        [self.used.tables(), self.lost.clone()].concat()
    }

    async fn failed(&mut self) -> Error {
        self.transactions.failure().await
    }
}

impl Drop for TaskWriter {
    fn drop(&mut self) {
        self.shared.topics.forget();
    }
}

impl TaskWriter {
    pub fn new(
        shared: Arc<Shared>,
        FencingToken { shard, key_space, .. }: FencingToken,
        layout: &KeyLayout,
        writer_header: &WriterHeader,
        transactions: Transactions,
        progress: Arc<Progress>,
    ) -> Result<Self> {
        let format = layout.apply_to(&shared.format);
        Ok(Self {
            encoder: RecordEncoder::new(&format, &key_space.name, progress.clone()).exactly_once(),
            key_layout: format.key_layout()?,
            format,
            layout_header: layout.to_header(),
            writer_header: serde_json::json!(writer_header).to_string().into(),
            used: UsedTopics::new(Vec::new()),
            lost: Vec::new(),
            missing: Vec::new(),
            unlisted: None,
            seen_revision: None,
            known: HashMap::new(),
            handles: HashMap::new(),
            shared,
            shard,
            progress,
            transactions,
        })
    }

    /// This method finds out what has become of the topics that the task has written.
    pub async fn verify_topics(&mut self, list: TopicList) -> Result<()> {
        let TopicList::Whole(used) = list else {
            self.unlisted = Some(list);
            return Ok(());
        };
        let Verified { kept, missing, lost } = self.shared.losses.verify(used, &self.transactions.watched).await?;
        for UsedTopic { table, topic, .. } in lost {
            let cause = format!("topic {topic} was deleted, with the records of table {table}");
            let fix = "The table's state says whether its rows are sent again.";
            self.progress
                .warn_of_event(Error::new(ErrorKind::Interrupted, cause, fix));
            self.lost.push(table);
        }
        self.used = UsedTopics::new(kept);
        self.missing = missing;
        self.report_missing();
        Ok(())
    }

    /// This method seals the batch's checkpoint, and hands it to the same transaction as the records.
    fn deliver(
        &mut self,
        records: Records,
        topics: Vec<Option<Arc<Topic>>>,
        mut ack: Ack,
        checkpointer: &mut Checkpointer,
    ) {
        let checkpoint = Checkpoint {
            text: checkpointer.seal(&mut ack),
            layout: self.layout_header.clone(),
            writer: self.writer_header.clone(),
            page_count: self.used.page_count(),
        };
        let clients = &self.shared.clients;
        let key = clients.checkpoint_key(&self.shard);
        let mut pages = Vec::new();
        for (number, text) in self.used.take_due() {
            pages.push((clients.checkpoint_key(&page_key(&self.shard, number)), text));
        }
        self.transactions.deliver(Delivery {
            records,
            topics,
            key,
            checkpoint,
            pages,
            ack,
        });
    }

    fn report_missing(&self) {
        self.progress
            .diverge_in_sink(self.missing.iter().map(missing_status).collect());
    }

    /// The operator agrees that a table's missing topic is gone.
    fn give_up_accepted(&mut self, batch: &Batch) {
        for (_, event) in &batch.events {
            if let ControlEvent::Resuming(accepted) = event
                && self.missing.iter().any(|used| used.table == *accepted)
            {
                self.keep_only(&|table| table != accepted);
            }
        }
    }

    /// The topic of a dropped table is the operator's to delete.
    fn forget_dropped(&mut self, states: &TableStates) {
        if self.seen_revision == Some(states.revision()) {
            return;
        }
        self.seen_revision = Some(states.revision());
        let dropped = states
            .iter()
            .filter(|known| known.state == State::Dropped)
            .map(|known| &known.name);
        // Thousands of tables may have been dropped, so those are looked up and only databases are gone through.
        let (databases, tables): (BTreeSet<_>, BTreeSet<_>) = dropped.partition(|name| name.is_whole_database());
        if databases.is_empty() && tables.is_empty() {
            return;
        }
        self.keep_only(&|table| !tables.contains(table) && !databases.iter().any(|database| database.covers(table)));
    }

    /// The operator may have fixed the topic of a table that is resumed. Returns whether a write to one had failed.
    fn forget_resumed(&mut self, batch: &Batch) -> bool {
        let mut had_failed = false;
        for (_, event) in &batch.events {
            if let ControlEvent::CopyStarted(table) | ControlEvent::Resuming(table) = event {
                let route = self.shared.format.route(table);
                for name in [&route.topic, route.id()] {
                    self.handles.remove(name);
                    self.known.retain(|_, topic| topic.name != name);
                    had_failed |= self.shared.topics.forget_one(name);
                }
            }
        }
        had_failed
    }

    /// This method returns the topic of each route that has records. A table whose topic is refused is added to the
    /// refused ones.
    async fn topics_of(&mut self, records: &mut Records) -> Result<Vec<Option<Arc<Topic>>>> {
        let mut used: Vec<Option<&Route>> = vec![None; records.routes.len()];
        for record in &records.records {
            used[record.route as usize] = Some(&records.routes[record.route as usize]);
        }
        let new = used
            .iter()
            .flatten()
            .filter(|route| !self.known.contains_key(route.id()));
        let new: BTreeMap<&str, &Route> = new.map(|route| (route.id(), *route)).collect();
        let new = Vec::from_iter(new.into_values());
        if !new.is_empty() && self.known.is_empty() {
            // The task will likely write again to the topics that it has written before.
            self.shared.topics.prefetch(self.used.topics()).await?;
        }
        for some in new.chunks(LOOKUPS_AT_ONCE) {
            let lookups: Vec<_> = some.iter().map(|route| self.shared.topic_of(route)).collect();
            let outcomes = join_all(lookups).await;
            for (route, outcome) in some.iter().zip(outcomes) {
                let why = match TopicError::split(outcome)? {
                    Ok(topic) => {
                        if let Some(warning) = topic.durability_warning() {
                            self.progress.warn(warning);
                        }
                        let handle = self.handles.entry(topic.name.clone()).or_insert(topic);
                        self.known.insert(route.id().to_owned(), handle.clone());
                        continue;
                    }
                    Err(why) => why,
                };
                for sharing in used.iter().flatten().filter(|other| other.id() == route.id()) {
                    if !sharing.is_of_table() {
                        return Err(why);
                    }
                    records.refused.push((sharing.table.clone(), why.clone()));
                }
            }
        }
        Ok(used
            .into_iter()
            .map(|route| self.known.get(route?.id()).cloned())
            .collect())
    }

    fn record_used_topics(&mut self, records: &Records, topics: &[Option<Arc<Topic>>]) -> Result<()> {
        for (route, topic) in records.routes.iter().zip(topics) {
            if let Some(topic) = topic
                && route.is_of_table()
                && self.used.record(&route.table, topic)?
            {
                self.transactions.watched.add(&topic.name, &topic.id);
            }
        }
        Ok(())
    }

    /// A compacted topic takes no record without a key.
    fn require_keys(&self, records: &mut Records, topics: &[Option<Arc<Topic>>]) -> Result<()> {
        let compacted = |record: &Record| {
            topics[record.route as usize]
                .as_ref()
                .filter(|topic| topic.is_compacted())
        };
        let is_unfit = |record: &Record| record.key.is_none() && compacted(record).is_some();
        let mut unfit = BTreeMap::new();
        for record in records.records.iter().filter(|record| is_unfit(record)) {
            unfit.extend(compacted(record).map(|topic| (record.route as usize, topic)));
        }
        for (index, topic) in &unfit {
            let route = &records.routes[*index];
            if !route.is_of_table() {
                let cause = format!(
                    "a pointer has no key, and the dead-letter topic {} is compacted",
                    topic.name
                );
                return Err(Error::new(
                    ErrorKind::Config,
                    cause,
                    "Set that topic's cleanup.policy to delete.",
                ));
            } else if route.is_keyless {
                records.refused.push((route.table.clone(), topic.keyless_refusal()));
            } else {
                let cause = format!("topic {} is compacted, and so gets no record of a truncate", topic.name);
                self.progress.warn(Error::new(
                    ErrorKind::Blocked,
                    cause,
                    "Add \"truncate\" to format.skip; repair deletes the rows.",
                ));
            }
        }
        if !unfit.is_empty() {
            records.retain(|record| !is_unfit(record));
        }
        Ok(())
    }
}

impl Shared {
    async fn topic_of(&self, route: &Route) -> Result<Arc<Topic>, TopicError> {
        let topic = self.resolver.ensure(route).await?;
        match self.topics.write_refusal(&topic) {
            Some(why) if route.is_of_table() || !topic.may_write => Err(TopicError::Refused(why)),
            _ => Ok(topic),
        }
    }
}
