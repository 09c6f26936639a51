//! What each side says of each key, kept on disk in order of key and compared a range at a time.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use tailrace_change::{Batch, Note, Op, Result, Scratch, TableName};
use tailrace_formats::{Fact, Meaning, Sighting};
use tailrace_proto::{Difference, TableVerdict, VerifyResponse};
use xxhash_rust::xxh3::xxh3_64;

/// For each table; the rest are only counted.
const MOST_NAMED: usize = 100;

/// The last byte of an entry's key.
const SOURCE: u8 = 0;
const SINK: u8 = 1;
const IN_FLIGHT: u8 = 2;

pub struct Ledger {
    scratch: Scratch,
    /// One table of one shard, found by its number, which starts its entries' keys.
    parts: Vec<Part>,
    numbers: HashMap<(String, TableName), u32>,
    columns: HashMap<u32, String>,
}

struct Part {
    shard: String,
    table: TableName,
    skipped: Option<&'static str>,
    /// The sink's rows from before this time have been truncated.
    truncated_micros: i64,
}

impl Ledger {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self { scratch: Scratch::new(folder)?, parts: Vec::new(), numbers: HashMap::new(), columns: HashMap::new() })
    }

    pub fn tables(&self) -> impl Iterator<Item = &TableName> {
        self.parts.iter().map(|part| &part.table)
    }

    pub fn add_captured(&mut self, shard: &str, batch: &Batch, sightings: Vec<Sighting>) -> Result<()> {
        const REPLACED: &str = "it was truncated or replaced meanwhile; verify it again";
        for (_, note) in &batch.notes {
            if let Note::Recopying(table) = note {
                let is_second_time = self.numbers.contains_key(&(shard.to_owned(), table.clone()));
                self.part(shard, table).skipped = is_second_time.then_some(REPLACED);
            }
        }
        for change in batch.changes.iter().filter(|change| change.op == Op::Truncate) {
            self.skip(shard, &batch.table(change).name, REPLACED);
        }
        let is_copy = batch.changes.first().is_some_and(|change| change.op == Op::Read);
        let mut entries = Vec::new();
        for Sighting { key, meaning } in sightings.into_iter().filter(|it| it.meaning.fact != Fact::Truncated) {
            if key.is_none() {
                self.skip(shard, &meaning.table, "it has no key");
            } else if let Some(key) = self.entry_key(&meaning, key, if is_copy { SOURCE } else { IN_FLIGHT }) {
                entries.push((key, Some(self.digest(&meaning).unwrap_or_default())));
            }
        }
        self.scratch.write(entries)
    }

    pub fn add_stored(&mut self, sightings: Vec<Sighting>) -> Result<()> {
        let mut entries = Vec::new();
        for Sighting { key, meaning } in sightings {
            if meaning.fact != Fact::Truncated {
                entries.extend(self.entry_key(&meaning, key, SINK).map(|key| (key, self.digest(&meaning))));
            } else if let Some(number) = self.numbers.get(&(meaning.shard, meaning.table)) {
                let truncated = &mut self.parts[*number as usize].truncated_micros;
                *truncated = meaning.micros.max(*truncated);
            }
        }
        self.scratch.write(entries)
    }

    fn part(&mut self, shard: &str, table: &TableName) -> &mut Part {
        let number = *self.numbers.entry((shard.to_owned(), table.clone())).or_insert_with(|| {
            self.parts.push(Part {
                shard: shard.to_owned(),
                table: table.clone(),
                skipped: None,
                truncated_micros: i64::MIN,
            });
            self.parts.len() as u32 - 1
        });
        &mut self.parts[number as usize]
    }

    fn skip(&mut self, shard: &str, table: &TableName, why: &'static str) {
        if let Some(number) = self.numbers.get(&(shard.to_owned(), table.clone())) {
            self.parts[*number as usize].skipped = Some(why);
        }
    }

    /// The part's number, the record's key, a zero, the side. A table can change before its copy begins, so the log's
    /// changes are kept for any table; they become a part only by [`Note::Recopying`].
    fn entry_key(&self, meaning: &Meaning, key: Option<Vec<u8>>, side: u8) -> Option<Vec<u8>> {
        let part = part_digest(&meaning.shard, &meaning.table);
        let is_wanted = side == IN_FLIGHT || self.numbers.contains_key(&(meaning.shard.clone(), meaning.table.clone()));
        key.as_deref().filter(|_| is_wanted).map(|key| [&part[..], key, &[0, side]].concat())
    }

    /// The time, then for each column a hash of its name and one of its value.
    fn digest(&mut self, meaning: &Meaning) -> Option<Vec<u8>> {
        let Fact::Row(columns) = &meaning.fact else { return None };
        let mut digest = meaning.micros.to_le_bytes().to_vec();
        for (name, value) in columns {
            let id = xxh3_64(name.as_bytes()) as u32;
            self.columns.entry(id).or_insert_with(|| name.clone());
            digest.extend(id.to_le_bytes().into_iter().chain(xxh3_64(value.as_bytes()).to_le_bytes()));
        }
        Some(digest)
    }

    pub fn compare(&mut self) -> Result<VerifyResponse> {
        let parts: HashMap<_, _> =
            self.parts.iter().map(|part| (part_digest(&part.shard, &part.table), part)).collect();
        let mut verdicts: BTreeMap<&TableName, TableVerdict> = BTreeMap::new();
        for part in &self.parts {
            let verdict = verdicts
                .entry(&part.table)
                .or_insert_with(|| TableVerdict { table: part.table.to_string(), ..Default::default() });
            verdict.skipped.extend(part.skipped.map(|why| format!("shard {}: {why}", part.shard)));
        }
        let mut judge = |group: Group| {
            let Some((digest, key)) = group.key.split_first_chunk::<8>() else { return };
            if let Some(part) = parts.get(digest).filter(|part| part.skipped.is_none())
                && let Some(verdict) = verdicts.get_mut(&part.table)
            {
                group.judge(part, key, &self.columns, verdict);
            }
        };
        let mut group = Group::default();
        while let Some(page) = self.scratch.next_page()? {
            for (mut key, digest) in page {
                let (side, _zero) = (key.pop().unwrap_or(IN_FLIGHT), key.pop());
                if key != group.key {
                    judge(std::mem::replace(&mut group, Group { key, ..Group::default() }));
                }
                group.sides[usize::from(side)] = Some(digest);
            }
        }
        judge(group);
        Ok(VerifyResponse { progress: None, tables: verdicts.into_values().collect() })
    }
}

fn part_digest(shard: &str, table: &TableName) -> [u8; 8] {
    xxh3_64([shard, &table.database, &table.table].join("\0").as_bytes()).to_be_bytes()
}

/// One key's entries.
#[derive(Default)]
struct Group {
    key: Vec<u8>,
    sides: [Option<Vec<u8>>; 3],
}

impl Group {
    fn judge(&self, part: &Part, key: &[u8], names: &HashMap<u32, String>, verdict: &mut TableVerdict) {
        let [source, sink, in_flight] =
            self.sides.each_ref().map(|side| side.as_ref().map(|digest| digest.split_at(digest.len().min(8))));
        let outlived_truncate = |(time, _): &(&[u8], _)| {
            (*time).try_into().is_ok_and(|time| i64::from_le_bytes(time) >= part.truncated_micros)
        };
        let (count, kind, columns) = match (source, sink) {
            _ if in_flight.is_some() => return verdict.in_flight += 1,
            (None, sink) if sink.filter(outlived_truncate).is_none() => return,
            (None, _) => (&mut verdict.extra, "extra", Vec::new()),
            (Some(_), None) => (&mut verdict.missing, "missing", Vec::new()),
            (Some((_, source)), Some((_, sink))) => match differing(source, sink, names) {
                columns if columns.is_empty() => return verdict.equal += 1,
                columns => (&mut verdict.different, "different", columns),
            },
        };
        *count += 1;
        if verdict.differences.len() < MOST_NAMED {
            let key = String::from_utf8_lossy(key).into_owned();
            verdict.differences.push(Difference { shard: part.shard.clone(), key, kind: kind.into(), columns });
        }
    }
}

/// A record from before a column was added or dropped is not wrong for that, so only shared columns count.
fn differing(source: &[u8], sink: &[u8], names: &HashMap<u32, String>) -> Vec<String> {
    if source == sink {
        return Vec::new();
    }
    let columns = |digest: &[u8]| -> Vec<(u32, [u8; 8])> {
        digest
            .as_chunks::<12>()
            .0
            .iter()
            .map(|&[a, b, c, d, value @ ..]| (u32::from_le_bytes([a, b, c, d]), value))
            .collect()
    };
    let held: HashMap<_, _> = columns(sink).into_iter().collect();
    let changed = columns(source).into_iter().filter(|(name, value)| held.get(name).is_some_and(|held| held != value));
    changed.filter_map(|(name, _)| names.get(&name).cloned()).collect()
}
