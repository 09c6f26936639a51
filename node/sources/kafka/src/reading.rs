//! The thread that reads one partition of each topic. It ends when nobody takes its batches.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use tailrace_change::{Batch, ControlEvent, Error, ErrorKind, Result, Span};
use tailrace_connector::TaskContext;
use tokio::sync::mpsc;

use crate::KafkaSourceConfig;
use crate::dead_letters::DeadLetters;
use crate::decoder::{Decoder, Fault, Record};
use crate::position::{KnownTopic, Position};
use crate::topics::Topics;

const LOOK_FOR_TOPICS: Duration = Duration::from_secs(5);
/// The ids of the topics that are being read are asked for less often. A late answer still stops the task.
const RECHECK_IDS: Duration = Duration::from_secs(60);
/// For the next fetch, before a batch that is not full is sent.
const GATHER: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// With the position after it, and whether that reaches the goal.
pub type Filled = (Batch, String, bool);

pub struct Reading {
    pub config: Arc<KafkaSourceConfig>,
    pub partition: i32,
    pub task: Arc<TaskContext>,
    pub position: Position,
    /// Each topic's end when the task first looked.
    pub goal: Arc<OnceLock<BTreeMap<String, i64>>>,
    pub filled: mpsc::Sender<Result<Filled>>,
}

#[derive(Default)]
struct Work {
    batch: Batch,
    /// The topic of the last record, and its name in the batch.
    label: Option<Span>,
    decoders: HashMap<String, Decoder>,
    dead_letters: Option<DeadLetters>,
    /// The topics that have gained partitions, each with its end when that was seen.
    grown: BTreeMap<String, (KnownTopic, i64)>,
    ids_checked: Option<Instant>,
    has_caught_up: bool,
}

impl Reading {
    pub fn run(mut self) {
        if let Err(error) = self.read() {
            let _ = self.filled.blocking_send(Err(error));
        }
    }

    fn read(&mut self) -> Result<()> {
        let (topics, mut work) = (Topics::connect(&self.config)?, Work::default());
        self.resume_parked(&topics, &mut work.batch)?;
        let ends = self.assign_new(&topics, &mut work)?;
        self.goal.get_or_init(|| ends);
        self.task.progress.connected(&self.config.brokers);
        self.send(&mut work);
        let (mut looked, mut sent) = (Instant::now(), self.position.clone());
        while !self.filled.is_closed() {
            let is_dry = self.fill(&topics, &mut work)?;
            if is_dry {
                self.pass_markers(&topics)?;
            }
            let newest = work.batch.origins.last().and_then(|origin| origin.commit_micros);
            self.task.progress.heard(newest.filter(|_| !is_dry));
            self.report_grown_topics(&mut work);
            if self.position != sent || !work.batch.is_empty() {
                sent.clone_from(&self.position);
                self.send(&mut work);
            }
            topics.connection.authorize(topics.consumer.client())?;
            if looked.elapsed() > LOOK_FOR_TOPICS {
                self.assign_new(&topics, &mut work)?;
                looked = Instant::now();
            }
        }
        Ok(())
    }

    /// Whatever parked a table may have been mended since; if not, it is parked again at the same place. Only when an
    /// operator asks does it go on past a truncate, or past records that are gone.
    fn resume_parked(&mut self, topics: &Topics, batch: &mut Batch) -> Result<()> {
        let requests = self.task.task_settings.borrow().copies.clone();
        for parked in self.task.progress.read().parked {
            let name = parked.table.to_string();
            let is_asked = requests.get(&name).is_some_and(|id| self.position.requests.get(&name) != Some(id));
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

    /// Returns the new topics' ends.
    fn assign_new(&mut self, topics: &Topics, work: &mut Work) -> Result<BTreeMap<String, i64>> {
        let (mut ends, mut assignment) = (BTreeMap::new(), TopicPartitionList::new());
        let explain = |error| topics.explain("read the topics", &error);
        let mut listed = topics.list(&self.config)?;
        listed.retain(|_, partitions| *partitions > self.partition as usize);
        let is_first_look = work.ids_checked.is_none();
        if work.ids_checked.is_none_or(|checked| checked.elapsed() > RECHECK_IDS) {
            work.ids_checked = Some(Instant::now());
        } else {
            let has_changed = |topic: &String, partitions: usize| {
                self.position.topics.get(topic).is_none_or(|known| known.partitions != partitions)
            };
            listed.retain(|topic, partitions| !work.decoders.contains_key(topic) || has_changed(topic, *partitions));
        }
        let mut described = topics.describe(listed.keys().map(String::as_str))?;
        for (topic, partitions) in listed {
            let Some(description) = described.remove(&topic) else {
                // The first look sets the goal, which must lack no topic.
                if is_first_look {
                    return Err(Error::new(
                        ErrorKind::Unavailable,
                        format!("Kafka does not describe topic {topic}"),
                        "The task tries again.",
                    ));
                }
                continue;
            };
            self.recognize(topics, &topic, description, work)?;
            if let Some(known) = work.decoders.get_mut(&topic) {
                known.is_scattered = partitions > 1;
                continue;
            }
            let (first, end) = topics.ends(&topic, self.partition)?;
            let start = if self.position.is_latest { end } else { first };
            let offset = *self.position.offsets.entry(topic.clone()).or_insert(start);
            if offset < first {
                return Err(self.gone(&format!("topic {topic} now starts at offset {first}, not {offset}")));
            }
            assignment.add_partition_offset(&topic, self.partition, Offset::Offset(offset)).map_err(explain)?;
            let decoder = Decoder::new(self.config.clone(), self.task.schema_provider.clone(), partitions > 1);
            work.decoders.insert(topic.clone(), decoder);
            ends.insert(topic, end);
        }
        self.position.is_latest = false;
        if assignment.count() > 0 {
            topics.consumer.incremental_assign(&assignment).map_err(explain)?;
        }
        Ok(ends)
    }

    /// An offset means nothing in a topic that was made again, though that may well have as many records.
    fn recognize(&mut self, topics: &Topics, topic: &str, now: KnownTopic, work: &mut Work) -> Result<()> {
        let known = self.position.topics.entry(topic.to_owned()).or_insert_with(|| now.clone());
        if known.id.is_some() && now.id.is_some() && known.id != now.id {
            return Err(self.gone(&format!("topic {topic} was deleted and made again")));
        }
        known.id = known.id.take().or(now.id.clone());
        if now.partitions > known.partitions && !work.grown.contains_key(topic) {
            work.grown.insert(topic.to_owned(), (now, topics.ends(topic, self.partition)?.1));
        }
        Ok(())
    }

    /// New partitions move keys between tasks, so another task may have written a key's later change before this one
    /// writes an earlier one. That can hit any table that it meets until it has read all that came before them.
    fn report_grown_topics(&mut self, work: &mut Work) {
        for (topic, (now, end)) in std::mem::take(&mut work.grown) {
            for table in work.decoders.get(&topic).into_iter().flat_map(Decoder::tables) {
                let why = Error::new(
                    ErrorKind::Unsupported,
                    format!("topic {topic} gained partitions, so a key's changes from that time may be out of order"),
                    format!(
                        "Have the topic's writer copy the table again, and then run `tailrace accept PIPELINE {table}`."
                    ),
                );
                work.batch.add_event(ControlEvent::Diverged { table: table.clone(), why });
            }
            if self.position.offsets.get(&topic).is_some_and(|next| *next >= end) {
                self.position.topics.insert(topic, now);
            } else {
                work.grown.insert(topic, (now, end));
            }
        }
    }

    fn gone(&self, detail: &str) -> Error {
        Error::new(
            ErrorKind::Rejected,
            format!("records of partition {} that were not yet read are gone: {detail}", self.partition),
            "Keep records for longer, and go on with `tailrace position PIPELINE --shard SHARD --reset earliest`.",
        )
    }

    /// True if the records ran out before the batch was full.
    fn fill(&mut self, topics: &Topics, work: &mut Work) -> Result<bool> {
        let (started, most_bytes) = (Instant::now(), self.task.batch_bytes());
        for _ in 0..self.task.batch_rows().min(10_000) {
            let wait = if work.label.is_none() { LONGEST_WAIT } else { GATHER };
            let is_early = || started.elapsed() < LONGEST_WAIT;
            match topics.consumer.poll(Duration::ZERO).or_else(|| is_early().then(|| topics.consumer.poll(wait))?) {
                None => return Ok(true),
                Some(Ok(message)) => self.take(topics, &message, work)?,
                Some(Err(error)) => match error.rdkafka_error_code() {
                    Some(Code::GroupAuthorizationFailed) => {}
                    Some(Code::AutoOffsetReset) => return Err(self.gone("a topic was cut short or made again")),
                    _ => return Err(topics.explain("read the topics", &error)),
                },
            }
            if work.batch.size() >= most_bytes {
                break;
            }
        }
        Ok(false)
    }

    fn take(&mut self, topics: &Topics, message: &BorrowedMessage, work: &mut Work) -> Result<()> {
        let (topic, offset) = (message.topic(), message.offset());
        let label = work.label.filter(|label| work.batch.text(*label) == topic);
        let label = *work.label.insert(label.unwrap_or_else(|| work.batch.add_text(topic)));
        if let Some((value, decoder)) = message.payload().zip(work.decoders.get_mut(topic)) {
            let record = Record { key: message.key(), value, topic: label, offset };
            let place = || format!("topic {topic}, partition {}, offset {offset}", self.partition);
            match decoder.decode(record, &mut work.batch, |table, is_doubtful| {
                self.position.should_send(topic, offset, table, is_doubtful)
            }) {
                Ok(()) => {}
                Err(Fault::Other(error)) => return Err(error.context(place())),
                Err(Fault::Unreadable(cause)) => {
                    let Some(dead_letter_topic) = &self.config.dead_letter_topic else {
                        let fix =
                            "Correct [source.types] or source.topics, or set source.dead_letter_topic to go past it.";
                        return Err(Error::new(ErrorKind::Unsupported, format!("{}: {cause}", place()), fix));
                    };
                    let letters = work.dead_letters.take().map_or_else(
                        || DeadLetters::new(&topics.connection, self.task.requirements.hides_columns),
                        Ok,
                    )?;
                    work.dead_letters.insert(letters).send(&topics.connection, dead_letter_topic, message, &cause)?;
                    self.task.progress.left_out(1);
                    let warning = format!("unreadable records of topic {topic} went to topic {dead_letter_topic}");
                    self.task.progress.warn_of_event(Error::new(
                        ErrorKind::Blocked,
                        &warning,
                        "Their headers say why.",
                    ));
                    let table = Decoder::table_named_in(value);
                    if let Some(table) = table.filter(|table| self.position.should_send(topic, offset, table, false)) {
                        let fix = format!("Have those rows sent again, and run `tailrace accept PIPELINE {table}`.");
                        work.batch.add_event(ControlEvent::Diverged {
                            table,
                            why: Error::new(ErrorKind::Unsupported, warning, fix),
                        });
                    }
                }
            }
        }
        self.position.advance(topic, offset + 1);
        Ok(())
    }

    /// A partition may end in transaction markers, which are never handed out.
    fn pass_markers(&mut self, topics: &Topics) -> Result<()> {
        for read in topics.consumer.position().map_err(|error| topics.explain("read the topics", &error))?.elements() {
            if let Offset::Offset(next) = read.offset() {
                self.position.advance(read.topic(), next);
            }
        }
        Ok(())
    }

    fn send(&mut self, work: &mut Work) {
        let is_reached = |(topic, end): (&String, &i64)| self.position.offsets.get(topic).is_some_and(|at| at >= end);
        let catches_up = !work.has_caught_up && self.goal.get().is_some_and(|goal| goal.iter().all(is_reached));
        (work.has_caught_up, work.label) = (work.has_caught_up || catches_up, None);
        let (next, format) = (work.batch.empty_like(), self.task.task_settings.borrow().format);
        let _ = self.filled.blocking_send(Ok((
            std::mem::replace(&mut work.batch, next),
            self.position.to_stored(format),
            catches_up,
        )));
    }
}
