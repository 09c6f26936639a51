//! One thread reads one partition of each topic. It ends when nobody takes its batches.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use tailrace_change::{Batch, Blocker, ControlEvent, Error, ErrorKind, Result, Span, TableName};
use tailrace_connector::TaskContext;
use tokio::sync::mpsc;

use crate::KafkaSourceConfig;
use crate::dead_letters;
use crate::decoder::{DecodeError, Decoder};
use crate::position::{KnownTopic, Position};
use crate::topics::TopicClient;
use crate::unpacker::Unpacker;

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);
/// The ids of the topics that are being read are asked for less often. A late answer still stops the task.
const RECHECK_IDS: Duration = Duration::from_secs(60);
/// The reader waits this long for the next fetch before it sends a batch that is not full.
const LINGER: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// A batch comes with the position after it, and says whether the task catches up with it.
pub type ReadBatch = (Batch, String, bool);

pub struct PartitionReader {
    pub config: Arc<KafkaSourceConfig>,
    pub partition: i32,
    pub task: Arc<TaskContext>,
    pub position: Position,
    /// The task has caught up once it reaches these offsets, where the topics ended when it first looked.
    pub catch_up_offsets: Arc<OnceLock<BTreeMap<String, i64>>>,
    pub batch_sender: mpsc::Sender<Result<ReadBatch>>,
}

#[derive(Default)]
struct ReadState {
    unpacker: Unpacker,
    batch: Batch,
    /// The batch holds the name of the last record's topic at this span.
    topic_name: Option<Span>,
    decoders: HashMap<String, Decoder>,
    /// These topics have gained partitions. Each comes with its end at the time when that was seen.
    grown: BTreeMap<String, (KnownTopic, i64)>,
    ids_checked: Option<Instant>,
    has_caught_up: bool,
}

impl PartitionReader {
    pub fn run(mut self) {
        if let Err(error) = self.read() {
            let _ = self.batch_sender.blocking_send(Err(error));
        }
    }

    fn read(&mut self) -> Result<()> {
        let topics = TopicClient::connect(&self.config)?;
        let mut state = ReadState::default();
        self.resume_parked(&topics, &mut state.batch)?;
        let ends = self.assign_new(&topics, &mut state)?;
        self.catch_up_offsets.get_or_init(|| ends);
        self.task.progress.connected(&self.config.brokers);
        self.send(&mut state);
        let mut listed_at = Instant::now();
        let mut sent = self.position.clone();
        while !self.batch_sender.is_closed() {
            let is_drained = self.fill(&topics, &mut state)?;
            if is_drained {
                self.pass_markers(&topics)?;
            }
            // A record without a commit time is as old as the time at which it was written to its topic.
            let newest = state.batch.origins.last().and_then(|origin| {
                let written = origin.upstream.map(|upstream| upstream.micros);
                origin.commit_micros.or(written)
            });
            self.task.progress.read_up_to(if is_drained { None } else { newest });
            self.report_grown_topics(&mut state);
            if self.position != sent || !state.batch.is_empty() {
                sent.clone_from(&self.position);
                self.send(&mut state);
            }
            topics.connection.authorize(topics.consumer.client())?;
            if listed_at.elapsed() > DISCOVERY_INTERVAL {
                self.assign_new(&topics, &mut state)?;
                listed_at = Instant::now();
            }
        }
        Ok(())
    }

    /// Whatever parked a table may have been fixed since. If not, the table is parked again at the same place. It goes
    /// on past a truncate, or past records that are gone, only when an operator asks.
    fn resume_parked(&mut self, topics: &TopicClient, batch: &mut Batch) -> Result<()> {
        let requests = self.task.task_settings.borrow().copies.clone();
        for parked in self.task.progress.read().parked {
            let name = parked.table.to_string();
            let is_asked = requests
                .get(&name)
                .is_some_and(|id| self.position.requests.get(&name) != Some(id));
            let mut starts = Vec::new();
            for (topic, from) in &parked.missed_from {
                starts.push((topic, *from, topics.ends(topic, self.partition)?.0));
            }
            if starts.iter().any(|(_, from, first)| from < first) {
                tracing::warn!(
                    "table {name}: some of what it missed is no longer in its topic, and resuming it skips that"
                );
                if !is_asked {
                    continue;
                }
            }
            for (topic, from, first) in starts {
                self.position.replay(topic, &parked.table, from.max(first));
            }
            batch.add_event(ControlEvent::Resuming(parked.table));
        }
        self.position.take_requests(requests);
        Ok(())
    }

    /// This method starts to read the topics that are new, and returns their ends.
    fn assign_new(&mut self, topics: &TopicClient, state: &mut ReadState) -> Result<BTreeMap<String, i64>> {
        let mut ends = BTreeMap::new();
        let mut assignment = TopicPartitionList::new();
        let explain = |error| topics.explain("read the topics", &error);
        let mut listed = topics.list(&self.config)?;
        listed.retain(|_, partitions| *partitions > self.partition as usize);
        let is_first_listing = state.ids_checked.is_none();
        if state.ids_checked.is_none_or(|checked| checked.elapsed() > RECHECK_IDS) {
            state.ids_checked = Some(Instant::now());
        } else {
            let has_changed = |topic: &String, partitions: usize| {
                self.position
                    .topics
                    .get(topic)
                    .is_none_or(|known| known.partitions != partitions)
            };
            listed.retain(|topic, partitions| !state.decoders.contains_key(topic) || has_changed(topic, *partitions));
        }
        let mut described = topics.describe(listed.keys().map(String::as_str))?;
        for (topic, partitions) in listed {
            let Some(description) = described.remove(&topic) else {
                // The first listing sets the offsets to catch up with, which must lack no topic.
                if is_first_listing {
                    return Err(Error::new(
                        ErrorKind::Unavailable,
                        format!("Kafka does not describe topic {topic}"),
                        "The task tries again.",
                    ));
                }
                continue;
            };
            self.check_topic_identity(topics, &topic, description, state)?;
            if let Some(known) = state.decoders.get_mut(&topic) {
                known.is_scattered = partitions > 1;
                continue;
            }
            let (first, end) = topics.ends(&topic, self.partition)?;
            let start = if self.position.is_latest { end } else { first };
            let offset = *self.position.offsets.entry(topic.clone()).or_insert(start);
            if offset < first {
                return Err(self.records_gone(&format!("topic {topic} now starts at offset {first}, not {offset}")));
            }
            assignment
                .add_partition_offset(&topic, self.partition, Offset::Offset(offset))
                .map_err(explain)?;
            let decoder = Decoder::new(self.config.clone(), self.task.schema_provider.clone(), partitions > 1);
            state.decoders.insert(topic.clone(), decoder);
            ends.insert(topic, end);
        }
        self.position.is_latest = false;
        if assignment.count() > 0 {
            topics.consumer.incremental_assign(&assignment).map_err(explain)?;
        }
        Ok(ends)
    }

    /// An offset means nothing in a topic that was made again, though that may well have as many records.
    fn check_topic_identity(
        &mut self,
        topics: &TopicClient,
        topic: &str,
        now: KnownTopic,
        state: &mut ReadState,
    ) -> Result<()> {
        let known = self
            .position
            .topics
            .entry(topic.to_owned())
            .or_insert_with(|| now.clone());
        if known.id.is_some() && now.id.is_some() && known.id != now.id {
            return Err(self.records_gone(&format!("topic {topic} was deleted and made again")));
        }
        known.id = known.id.take().or(now.id.clone());
        if now.partitions > known.partitions && !state.grown.contains_key(topic) {
            state
                .grown
                .insert(topic.to_owned(), (now, topics.ends(topic, self.partition)?.1));
        }
        Ok(())
    }

    /// New partitions move keys between tasks, so another task may have written a key's later change before this one
    /// writes an earlier one. That can hit any table that it meets until it has read all that came before them.
    fn report_grown_topics(&mut self, state: &mut ReadState) {
        for (topic, (now, end)) in std::mem::take(&mut state.grown) {
            for table in state.decoders.get(&topic).into_iter().flat_map(Decoder::tables) {
                let why = Error::new(
                    ErrorKind::Unsupported,
                    format!("topic {topic} gained partitions, so a key's changes from that time may be out of order"),
                    format!(
                        "Have the topic's writer copy the table again, and then run `tailrace accept PIPELINE {table}`."
                    ),
                );
                state.batch.add_event(ControlEvent::Diverged {
                    table: table.clone(),
                    why,
                });
            }
            if self.position.offsets.get(&topic).is_some_and(|next| *next >= end) {
                self.position.topics.insert(topic, now);
            } else {
                state.grown.insert(topic, (now, end));
            }
        }
    }

    fn records_gone(&self, detail: &str) -> Error {
        Error::new(
            ErrorKind::Rejected,
            format!(
                "records of partition {} that were not yet read are gone: {detail}",
                self.partition
            ),
            "Keep records for longer, and go on with `tailrace position PIPELINE --shard SHARD --reset earliest`.",
        )
    }

    /// This method returns whether the records ran out before the batch was full.
    fn fill(&mut self, topics: &TopicClient, state: &mut ReadState) -> Result<bool> {
        let started = Instant::now();
        let most_bytes = self.task.batch_bytes();
        for _ in 0..self.task.batch_rows().min(10_000) {
            let wait = if state.topic_name.is_none() {
                LONGEST_WAIT
            } else {
                LINGER
            };
            let mut polled = topics.consumer.poll(Duration::ZERO);
            if polled.is_none() && started.elapsed() < LONGEST_WAIT {
                polled = topics.consumer.poll(wait);
            }
            match polled {
                None => return Ok(true),
                Some(Ok(message)) => self.take(topics, &message, state)?,
                Some(Err(error)) => match error.rdkafka_error_code() {
                    Some(Code::GroupAuthorizationFailed) => {}
                    Some(Code::AutoOffsetReset) => return Err(self.records_gone("a topic was cut short or made again")),
                    _ => return Err(topics.explain("read the topics", &error)),
                },
            }
            // The next record may stop the task too, which must not undo a skip.
            let has_skipped = matches!(state.batch.events.last(), Some((_, ControlEvent::Skipped(_))));
            if state.batch.size() >= most_bytes || has_skipped {
                break;
            }
        }
        Ok(false)
    }

    fn take(&mut self, topics: &TopicClient, message: &BorrowedMessage, state: &mut ReadState) -> Result<()> {
        let topic = message.topic();
        let offset = message.offset();
        let topic_name = state
            .topic_name
            .filter(|topic_name| state.batch.text(*topic_name) == topic);
        let topic_name = *state
            .topic_name
            .insert(topic_name.unwrap_or_else(|| state.batch.add_text(topic)));
        if let Some(decoder) = state.decoders.get_mut(topic) {
            let is_wanted =
                |table: &TableName, is_doubtful| self.position.should_send(topic, offset, table, is_doubtful);
            let decode = |record| decoder.decode(record, (topic_name, offset), &mut state.batch, is_wanted);
            match state
                .unpacker
                .unpack(&self.config, message)
                .and_then(|record| record.map_or(Ok(()), decode))
            {
                Ok(()) => {}
                Err(DecodeError::Other(error)) => return Err(error.context(self.place_of(message))),
                Err(DecodeError::Unreadable(cause)) => self.divert(topics, message, &cause, state)?,
            }
        }
        self.position.advance(topic, offset + 1);
        Ok(())
    }

    fn place_of(&self, message: &BorrowedMessage) -> String {
        format!(
            "topic {}, partition {}, offset {}",
            message.topic(),
            self.partition,
            message.offset()
        )
    }

    /// This method sends an unreadable record to the dead-letter topic, if there is one.
    fn divert(
        &self,
        topics: &TopicClient,
        message: &BorrowedMessage,
        cause: &str,
        state: &mut ReadState,
    ) -> Result<()> {
        let Some(dead_letter_topic) = &self.config.dead_letter_topic else {
            return self.skip_or_stop(message, cause, state);
        };
        let hides_columns = self.task.requirements.hides_columns;
        dead_letters::send(&topics.connection, dead_letter_topic, message, cause, hides_columns)?;
        self.task.progress.left_out(1);

        let topic = message.topic();
        let warning = format!("unreadable records of topic {topic} went to topic {dead_letter_topic}");
        self.task
            .progress
            .warn_of_event(Error::new(ErrorKind::Blocked, &warning, "Their headers say why."));
        let record = state.unpacker.unpack(&self.config, message).ok().flatten();
        if let Some(table) = record.and_then(|record| record.envelope.table())
            && self.position.should_send(topic, message.offset(), &table, false)
        {
            let fix = format!("Have those rows sent again, and run `tailrace accept PIPELINE {table}`.");
            let why = Error::new(ErrorKind::Unsupported, warning, fix);
            state.batch.add_event(ControlEvent::Diverged { table, why });
        }
        Ok(())
    }

    /// This method fails unless an operator has asked to skip the unreadable record.
    fn skip_or_stop(&self, message: &BorrowedMessage, cause: &str, state: &mut ReadState) -> Result<()> {
        let (topic, offset) = (message.topic(), message.offset());
        let record = state.unpacker.unpack(&self.config, message).ok().flatten();
        let table = record.and_then(|record| record.envelope.table());
        // A replay for a parked table meets again what has been skipped.
        let is_replayed = self.position.replays.get(topic).is_some_and(|it| offset < it.until);
        if is_replayed
            && table
                .as_ref()
                .is_none_or(|it| !self.position.should_send(topic, offset, it, false))
        {
            return Ok(());
        }
        let blocker = Blocker::of_record(topic, offset, table);
        if !self.task.skips(&blocker.id) {
            let fix = "Correct [source.types] or source.topics, or set source.dead_letter_topic to go past it.";
            let why = Error::new(
                ErrorKind::Unsupported,
                format!("{}: {cause}", self.place_of(message)),
                fix,
            );
            return Err(why.stopped_by(blocker));
        }
        self.task.progress.left_out(1);
        state.batch.add_event(ControlEvent::Skipped(Box::new(blocker)));
        Ok(())
    }

    /// A partition may end in transaction markers, which are never handed out.
    fn pass_markers(&mut self, topics: &TopicClient) -> Result<()> {
        for read in topics
            .consumer
            .position()
            .map_err(|error| topics.explain("read the topics", &error))?
            .elements()
        {
            if let Offset::Offset(next) = read.offset() {
                self.position.advance(read.topic(), next);
            }
        }
        Ok(())
    }

    fn send(&mut self, state: &mut ReadState) {
        let is_reached = |(topic, end): (&String, &i64)| self.position.offsets.get(topic).is_some_and(|at| at >= end);
        let catches_up = !state.has_caught_up
            && self
                .catch_up_offsets
                .get()
                .is_some_and(|catch_up_offsets| catch_up_offsets.iter().all(is_reached));
        state.has_caught_up |= catches_up;
        state.topic_name = None;
        let format = self.task.task_settings.borrow().format;
        let next = state.batch.empty_like();
        let batch = std::mem::replace(&mut state.batch, next);
        // If nobody takes the batch, the loop sees that the channel is closed.
        let _ = self
            .batch_sender
            .blocking_send(Ok((batch, self.position.to_stored(format), catches_up)));
    }
}
