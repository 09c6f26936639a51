//! This module says whose rows a topic's records hold, and what they hold, with no allocation for a record.

use std::collections::HashMap;
use std::sync::Arc;

use tailrace_change::TableName;
use tailrace_connector::format::{DecodedRow, Projector, RecordParser, RecordSource, StoredRecord};
use tailrace_connector::{Effect, NULL_HASH, OwnedRows, ShardTable};
use tailrace_format_json as json;

use crate::Settings;
use crate::deletion::Deletion;
use crate::read_back::{KeyText, hash};
use crate::record_parts::{Field, Op, RecordParts, RecordSplitter, SourceNames};

/// The cache of authors is cleared at this size.
const MAX_AUTHORS: usize = 50_000;

pub struct TopicParser {
    splitter: RecordSplitter,
    authors: RecordSources,
    /// Each part's index maps to its fields.
    fields: HashMap<usize, Fields>,
    key_text: KeyText,
    hashes: Vec<u64>,
    /// The records are a stream's, whose readers apply truncates, and whose every record has a key.
    is_stream: bool,
}

impl TopicParser {
    pub(crate) fn new(
        settings: &Settings,
        parts: &[(usize, &ShardTable, &dyn Projector)],
        only_shard: Option<&str>,
    ) -> Self {
        let flatten = settings.config.flatten.as_ref();
        let added = flatten
            .iter()
            .flat_map(|it| it.added_names())
            .map(|name| json::quoted(&name))
            .collect();
        let name = |part: &ShardTable| (part.key_space.clone(), part.table.name.clone());
        // Debezium's own flattened records name no table, so they can be placed only in a topic that has just one.
        let unnamed = match parts {
            _ if settings.has_sequences => RecordSource::Unknown,
            [(index, _, projector)] if only_shard.is_some() && flatten.is_some() && projector.route().own.is_some() => {
                RecordSource::Part(*index)
            }
            _ => RecordSource::Unknown,
        };
        let authors = RecordSources {
            prefix: settings.prefix.clone(),
            only_shard: only_shard.map(String::from),
            parts: parts.iter().map(|(index, part, _)| (name(part), *index)).collect(),
            unnamed,
            known: HashMap::new(),
            last: (Vec::new(), RecordSource::Unknown),
            names: Vec::new(),
        };
        let source_fields = settings.added.fields.iter().filter(|_| settings.has_sequences);
        let source_fields = source_fields.map(|(name, meta)| (json::quoted(name), *meta)).collect();
        Self {
            splitter: RecordSplitter::new(added, source_fields),
            authors,
            fields: parts
                .iter()
                .map(|(index, part, projector)| (*index, Fields::of(part, *projector)))
                .collect(),
            key_text: KeyText::new(settings),
            hashes: Vec::new(),
            is_stream: settings.has_sequences,
        }
    }

    /// In a stream, a table's name stands in for a key that the record does not have. A key is an object or its hash.
    fn with_own_key<'a>(&self, record: StoredRecord<'a>) -> StoredRecord<'a> {
        let is_own = |key: &&[u8]| !self.is_stream || key.ends_with(b"}") || !key.contains(&b'.');
        StoredRecord {
            key: record.key.filter(is_own),
            ..record
        }
    }
}

impl RecordParser for TopicParser {
    fn parse(&mut self, record: StoredRecord, visit: &mut dyn FnMut(DecodedRow)) {
        let record = self.with_own_key(record);
        let key = self.key_text.of(record.key.unwrap_or_default());
        let stored = self.splitter.read(record);
        let author = stored
            .as_ref()
            .map_or(&RecordSource::Unknown, |stored| self.authors.find(stored));
        let micros = stored
            .as_ref()
            .and_then(|it| std::str::from_utf8(it.source?.micros).ok()?.parse().ok());
        let sequence = stored.as_ref().and_then(|it| it.source).map(|source| source.sequence);
        let part = if let RecordSource::Part(index) = author {
            self.fields.get(index)
        } else {
            None
        };
        let mut emit = |effect, row: Option<&[Field]>| {
            self.hashes.clear();
            let mut author = author;
            if let (Some(fields), Some(stored), Some(row)) = (part, &stored, row) {
                if !fields.is_foreign(stored.text, row) {
                    fields.hash(stored.text, row, &mut self.hashes);
                } else if record.key.is_some() {
                    author = &RecordSource::Unknown;
                } else {
                    return;
                }
            }
            visit(DecodedRow {
                author,
                effect,
                key,
                values: &self.hashes,
                micros,
                sequence: sequence.unwrap_or_default(),
            });
        };
        let unreadable = if record.value.is_some() { Op::Put } else { Op::Delete };
        let RecordSplitter { before, after, .. } = &self.splitter;
        match (stored.as_ref().map_or(unreadable, |stored| stored.op), record.key, part) {
            (Op::Delete, Some(_), _) => emit(Effect::Remove, None),
            (_, Some(_), _) => emit(Effect::Put, Some(after)),
            (_, None, None) => {}
            (Op::Put, None, Some(_)) => emit(Effect::Put, Some(after)),
            (Op::Update, None, Some(_)) => {
                emit(Effect::Remove, Some(before));
                emit(Effect::Put, Some(after));
            }
            (Op::Delete, None, Some(_)) if record.value.is_some() => emit(Effect::Remove, Some(before)),
            (Op::Truncate, None, Some(fields)) if fields.is_keyless || self.is_stream => emit(Effect::Clear, None),
            (Op::Delete | Op::Truncate, None, Some(_)) => {}
        }
    }

    fn deletion(&mut self, record: StoredRecord) -> Option<Vec<u8>> {
        let record = self.with_own_key(record);
        let stored = self
            .splitter
            .read(record)
            .filter(|stored| matches!(stored.op, Op::Put | Op::Update))?;
        let mut row = vec![b'{'];
        for field in &self.splitter.after {
            json::separate(&mut row);
            row.extend_from_slice(&stored.text[field.name.clone()]);
            row.push(b':');
            row.extend_from_slice(&stored.text[field.value.clone()]);
        }
        Some(
            Deletion {
                key: record.key,
                schema: stored.schema,
                row: &row,
            }
            .to_bytes(),
        )
    }
}

/// A part's fields are found by their quoted names.
struct Fields {
    names: Vec<Vec<u8>>,
    indexes: HashMap<Vec<u8>, usize>,
    is_keyless: bool,
    owned: Option<Arc<OwnedRows>>,
}

impl Fields {
    fn of(part: &ShardTable, projector: &dyn Projector) -> Self {
        let projection = projector.projection();
        let names: Vec<_> = projection.fields.iter().map(|name| json::quoted(name)).collect();
        Self {
            indexes: names.iter().cloned().zip(0..).collect(),
            names,
            is_keyless: projection.key.is_empty(),
            owned: part.owned.clone(),
        }
    }

    /// This method says whether the row belongs to another shard of the part's key space.
    fn is_foreign(&self, text: &[u8], row: &[Field]) -> bool {
        let json_of = |name: &str| {
            let name = json::quoted(name);
            let field = row.iter().find(|field| text[field.name.clone()] == name)?;
            Some(&text[field.value.clone()])
        };
        self.owned.as_ref().is_some_and(|owned| !owned.owns_json(json_of))
    }

    #[inline]
    fn hash(&self, text: &[u8], row: &[Field], hashes: &mut Vec<u64>) {
        hashes.resize(self.names.len(), NULL_HASH);
        let mut expected = 0;
        for field in row {
            let name = &text[field.name.clone()];
            let is_expected = self.names.get(expected).is_some_and(|known| known == name);
            let Some(index) = is_expected
                .then_some(expected)
                .or_else(|| self.indexes.get(name).copied())
            else {
                continue;
            };
            hashes[index] = hash(&text[field.value.clone()]);
            expected = index + 1;
        }
    }
}

struct RecordSources {
    prefix: String,
    only_shard: Option<String>,
    parts: HashMap<(String, TableName), usize>,
    unnamed: RecordSource,
    /// The authors are cached by the texts of the names in `source`.
    known: HashMap<Vec<u8>, RecordSource>,
    last: (Vec<u8>, RecordSource),
    names: Vec<u8>,
}

impl RecordSources {
    #[inline]
    fn find(&mut self, stored: &RecordParts) -> &RecordSource {
        let Some(source) = &stored.source else {
            return &self.unnamed;
        };
        self.names.clear();
        for text in [source.name, source.shard, source.database, source.table] {
            self.names.extend_from_slice(text);
            self.names.push(b',');
        }
        if self.names != self.last.0 {
            self.last.1 = self
                .known
                .get(&self.names)
                .cloned()
                .unwrap_or_else(|| self.identify_and_cache(source));
            self.last.0.clone_from(&self.names);
        }
        &self.last.1
    }

    fn identify_and_cache(&mut self, source: &SourceNames) -> RecordSource {
        if self.known.len() >= MAX_AUTHORS {
            self.known.clear();
        }
        let author = self.identify(source).unwrap_or(RecordSource::Unknown);
        self.known.insert(self.names.clone(), author.clone());
        author
    }

    fn identify(&self, source: &SourceNames) -> Option<RecordSource> {
        let text = |json: &[u8]| serde_json::from_slice::<String>(json).ok();
        let table = TableName::new(text(source.database)?, text(source.table)?);
        // A stream's flattened records need not name their pipeline.
        let prefix = match source.name {
            [] if !source.sequence.is_empty() => self.prefix.clone(),
            name => text(name)?,
        };
        let shard = match (text(source.shard), &self.only_shard) {
            (Some(shard), _) => shard,
            // Debezium names no shard. Where there was a connector for each, `import` names it after their prefixes.
            (None, Some(shard)) => shard.clone(),
            (None, None) => return self.parts.get(&(prefix, table)).copied().map(RecordSource::Part),
        };
        // Another pipeline may write to the same topic, with shards of the same names.
        if prefix != self.prefix {
            return None;
        }
        let name = (shard, table);
        Some(self.parts.get(&name).map_or_else(
            || RecordSource::Other(name.clone().into()),
            |index| RecordSource::Part(*index),
        ))
    }
}
