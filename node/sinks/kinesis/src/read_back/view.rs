//! This module reads a stream's rows of some parts. No record of a stream replaces another part's by its key, so each
//! part is a place of its own.

use std::collections::{BTreeSet, HashMap};
use std::pin::pin;

use async_trait::async_trait;
use aws_sdk_kinesis::types::Record;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tailrace_change::{Batch, Change, Error, ErrorKind, Result, now_micros};
use tailrace_connector::format::{Projector, RecordParser, RecordSource, StoredRecord};
use tailrace_connector::{
    Checkpointer, DuplicateRule, Effect, FirstRecord, Image, Locator, Owner, Projection, ShardTable, SinkReader,
    SinkView, StoredRow, StreamMarks,
};
use tailrace_spill::disk_failed;
use tailrace_spill::sorter::{OrderedFile, OrderedWriter};
use tokio::task::block_in_place;
use xxhash_rust::xxh3::xxh3_64;

use super::KinesisReader;
use super::fold::{Arrival, Entry, Fold};
use super::position::Position;
use super::proof::{Evidence, Proof};
use super::shard_reader::{ReadError, ShardReader, try_reading};
use crate::stream::{CallError, Summary};
use crate::writer::shorten_key;

const SHARDS_AT_ONCE: usize = 8;

pub struct View {
    reader: KinesisReader,
    parts: Vec<ShardTable>,
    projected: Vec<Result<(Box<dyn Projector>, Projection)>>,
    /// Each part that cannot be compared has its reason here.
    gaps: Mutex<Vec<Option<Error>>>,
    /// This file holds each row's deletion under its locator's offset.
    deletions: Mutex<Option<OrderedFile>>,
}

impl View {
    pub async fn open(reader: KinesisReader, parts: Vec<ShardTable>) -> Result<Self> {
        let mut projected = Vec::new();
        for part in &parts {
            let projector = reader.read_back.projector(part).await;
            projected.push(projector.map(|projector| {
                let projection = projector.projection();
                (projector, projection)
            }));
        }
        let gaps = projected.iter().map(|it| it.as_ref().ok()?.1.gap.clone()).collect();
        let view = Self {
            reader,
            parts,
            projected,
            gaps: Mutex::new(gaps),
            deletions: Mutex::default(),
        };
        if !view.reader.stream.config.read_back {
            let off = Error::new(ErrorKind::Config, "sink.read_back is false", "Remove that setting.");
            view.add_gaps(|_| Some(off.clone()));
        } else {
            view.find_namesakes();
            let summary = view.summary().await?;
            let marks = view.marks(&summary).await?;
            view.add_gaps(|part| view.proof(part, &summary, &marks).gap_before_reading());
        }
        if view.is_worth_reading() {
            let denial = try_reading(&view.reader.stream).await?;
            view.add_gaps(|_| denial.clone());
        }
        Ok(view)
    }

    fn add_gaps(&self, gap_of: impl Fn(usize) -> Option<Error>) {
        for (part, gap) in self.gaps.lock().iter_mut().enumerate() {
            *gap = gap.take().or_else(|| gap_of(part));
        }
    }

    fn is_worth_reading(&self) -> bool {
        self.gaps.lock().iter().any(Option::is_none)
    }

    fn find_namesakes(&self) {
        let name_of = |part: &ShardTable| (part.shard.clone(), self.reader.name_in_records(&part.table.name));
        let mut tables = HashMap::<_, BTreeSet<_>>::new();
        for part in &self.parts {
            tables.entry(name_of(part)).or_default().insert(&part.table.name);
        }
        self.add_gaps(|part| {
            let part = &self.parts[part];
            let other = tables[&name_of(part)].iter().find(|it| ***it != part.table.name)?;
            let cause = format!("its records have the same names as those of table {other}");
            Some(Error::new(
                ErrorKind::Config,
                cause,
                "Give each a name of its own in [table_mappings].",
            ))
        });
    }

    async fn summary(&self) -> Result<Summary> {
        self.reader.stream.describe().await.map_err(CallError::into_error)
    }

    /// This method returns each shard's marks, which are empty unless its checkpoint is of this stream.
    async fn marks(&self, summary: &Summary) -> Result<HashMap<String, StreamMarks>> {
        let shards = BTreeSet::from_iter(self.parts.iter().map(|part| part.shard.clone()));
        let checkpoints = self.reader.checkpoints(shards.iter().cloned().collect()).await?;
        let marks_of = |shard: &String| {
            let resumed = Checkpointer::resume(Some(checkpoints.get(shard)?), None).ok()?;
            let metadata = resumed.checkpointer.metadata();
            (metadata.sink.as_ref() == Some(&summary.identity)).then(|| metadata.stream.clone())
        };
        Ok(shards
            .iter()
            .map(|it| (it.clone(), marks_of(it).unwrap_or_default()))
            .collect())
    }

    fn proof<'a>(&'a self, part: usize, summary: &'a Summary, marks: &'a HashMap<String, StreamMarks>) -> Proof<'a> {
        let ShardTable { shard, table, .. } = &self.parts[part];
        Proof {
            summary,
            marks: &marks[shard],
            table: &table.name,
            now: now_micros(),
        }
    }

    fn parser(&self) -> Box<dyn RecordParser> {
        let comparable = |(index, gap): (usize, &Option<Error>)| {
            let (projector, _) = self.projected[index].as_ref().ok().filter(|_| gap.is_none())?;
            Some((index, &self.parts[index], &**projector))
        };
        let parts = Vec::from_iter(self.gaps.lock().iter().enumerate().filter_map(comparable));
        self.reader.read_back.parser(&parts, self.reader.only_shard.as_deref())
    }

    async fn read_shards(&self, gathered: &mut Gathered) -> Result<(), ReadError> {
        let pages_of = |reader| {
            let pages = stream::try_unfold(reader, |mut reader: ShardReader<'_>| async move {
                Ok::<_, ReadError>(reader.next_page().await?.map(|page| (page, reader)))
            });
            pages.boxed()
        };
        let readers = ShardReader::for_all_shards(&self.reader.stream).await?;
        let shards = Vec::from_iter(readers.into_iter().map(pages_of));
        let mut pages = pin!(stream::iter(shards).flatten_unordered(SHARDS_AT_ONCE).boxed());
        while let Some(page) = pages.next().await.transpose()? {
            for (record, offset) in page.records.iter().zip(page.offset..) {
                gathered.add(record, page.segment, offset)?;
            }
        }
        Ok(())
    }

    fn visit_rows(
        &self,
        fold: Fold,
        visit: &mut (dyn for<'a> FnMut(StoredRow<'a>) -> Result<()> + Send),
    ) -> Result<()> {
        let mut deletions = OrderedWriter::new(&self.reader.spill_dir)?;
        let mut offset = 0_u64;
        fold.finish(&mut |entry| {
            offset += 1;
            deletions.push(&offset.to_be_bytes(), &entry.deletion)?;
            visit(StoredRow {
                owner: Owner::Part(entry.part),
                effect: entry.effect(),
                image: Image {
                    place: entry.part as u32,
                    key: &entry.key,
                    values: &entry.values,
                },
                locator: Locator {
                    offset,
                    ..Locator::default()
                },
                bytes: entry.deletion.len() as u32,
            })
        })?;
        *self.deletions.lock() = Some(deletions.finish()?);
        Ok(())
    }
}

/// A reading gathers its records here.
struct Gathered {
    parser: Box<dyn RecordParser>,
    fold: Fold,
    evidence: Vec<Evidence>,
    /// The hash of each shard's first record has the time of its arrival, once it is found.
    first_records: HashMap<u64, Option<i64>>,
}

impl Gathered {
    fn add(&mut self, record: &Record, segment: u32, offset: u64) -> Result<()> {
        let arrived_at = record.approximate_arrival_timestamp.map(|time| time.as_nanos() / 1000);
        let micros = arrived_at.unwrap_or(0) as i64;
        let arrival = Arrival {
            segment,
            offset,
            micros,
        };
        let partition_key = record.partition_key().unwrap_or_default().as_bytes();
        let stored = StoredRecord {
            key: Some(partition_key),
            value: Some(record.data.as_ref()),
            source: None,
        };
        if let Some(found) = self.first_records.get_mut(&xxh3_64(record.data.as_ref())) {
            *found = Some(found.map_or(micros, |known| known.min(micros)));
        }
        let mut entries = Vec::new();
        self.parser.parse(stored, &mut |row| {
            let RecordSource::Part(part) = *row.author else { return };
            let evidence = &mut self.evidence[part];
            match Position::parse(row.sequence) {
                None => evidence.last_unclear = evidence.last_unclear.max(Some(micros)),
                Some(position) if row.effect == Effect::Clear => {
                    evidence.last_truncate = evidence.last_truncate.max(Some(micros));
                    self.fold.add_truncate(part, arrival, position);
                }
                Some(position) => entries.push(Entry {
                    part,
                    is_put: row.effect == Effect::Put,
                    key: shorten_key(row.key).into_bytes(),
                    values: row.values.to_vec(),
                    position,
                    arrival,
                    deletion: Vec::new(),
                }),
            }
        });
        for mut entry in entries {
            if entry.is_put {
                entry.deletion = self.parser.deletion(stored).unwrap_or_default();
            }
            self.fold.add(&entry, partition_key)?;
        }
        Ok(())
    }
}

fn first_record_hash(marks: &StreamMarks) -> Option<u64> {
    match marks.first_record? {
        FirstRecord::Sent { hash, .. } => Some(hash),
        FirstRecord::Unsent => None,
    }
}

#[async_trait]
impl SinkView for View {
    fn keeps(&self) -> DuplicateRule {
        DuplicateRule::LastInSegment
    }

    fn projection(&self, part: usize) -> Result<&Projection> {
        self.projected[part].as_ref().map(|it| &it.1).map_err(Error::clone)
    }

    async fn project(
        &self,
        part: usize,
        batch: &Batch,
        changes: &[Change],
        visit: &mut (dyn for<'a> FnMut(usize, Image<'a>) + Send),
    ) -> Result<()> {
        let (projector, _) = self.projected[part].as_ref().map_err(Error::clone)?;
        projector.project(batch, changes, &mut |index, key, values| {
            let (place, key) = (part as u32, shorten_key(key));
            let key = key.as_bytes();
            visit(index, Image { place, key, values });
        });
        Ok(())
    }

    async fn read(&self, visit: &mut (dyn for<'a> FnMut(StoredRow<'a>) -> Result<()> + Send)) -> Result<()> {
        let before = self.summary().await?;
        let marks = self.marks(&before).await?;
        let first_records = marks.values().filter_map(first_record_hash);
        let mut gathered = Gathered {
            parser: self.parser(),
            fold: Fold::new(&self.reader.spill_dir, self.parts.len()),
            evidence: vec![Evidence::default(); self.parts.len()],
            first_records: first_records.map(|hash| (hash, None)).collect(),
        };
        match self.read_shards(&mut gathered).await {
            Ok(()) => {}
            Err(ReadError::Denied(why)) => self.add_gaps(|_| Some(why.clone())),
            Err(ReadError::Failed(error)) => return Err(error),
        }
        let after = self.summary().await?;
        if after.identity != before.identity {
            let cause = "it was made again while it was read";
            let interrupted = Error::new(ErrorKind::Interrupted, cause, "Try again.");
            return Err(self.reader.stream.context(interrupted));
        }
        self.add_gaps(|part| {
            let proof = self.proof(part, &after, &marks);
            proof.gap_after_reading(Evidence {
                first_record: first_record_hash(proof.marks).and_then(|hash| gathered.first_records[&hash]),
                ..gathered.evidence[part]
            })
        });
        block_in_place(|| self.visit_rows(gathered.fold, visit))
    }

    fn incomplete(&self, part: usize) -> Option<Error> {
        self.gaps.lock()[part].clone()
    }

    async fn deletions(&self, _: usize, rows: &[Locator]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut file = self.deletions.lock();
        let file = file
            .as_mut()
            .ok_or_else(|| Error::of(ErrorKind::Internal, "the stream has not been read"))?;
        let find = |row: &Locator| {
            let found = file
                .move_on_key_equal_to(row.offset.to_be_bytes())
                .map_err(disk_failed)?;
            Ok(found.map(|(_, deletion)| deletion.to_vec()).filter(|it| !it.is_empty()))
        };
        block_in_place(|| rows.iter().map(find).collect())
    }
}
