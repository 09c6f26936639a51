//! This module says whose rows a stream's records hold, and what they hold.

use std::collections::HashMap;
use std::sync::Arc;

use tailrace_change::TableName;
use tailrace_connector::format::{DecodedRow, RecordParser, RecordSource, StoredRecord};
use tailrace_connector::{Effect, NULL_HASH, OwnedRows, ShardTable};
use tailrace_format_json::{self as json, Scanner};
use xxhash_rust::xxh3::xxh3_64;

use crate::plan::{Field, Plan};

const TRUNCATE: &[u8] = b"\"truncate-table\"";
const QUOTED_DOCUMENT: &[u8] = b"\"_doc\"";

/// A record has fields in these objects.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Section {
    Data,
    Document,
    Metadata,
    BeforeImage,
}

/// A field is found by its section and its quoted name.
type FieldName = (Section, Vec<u8>);

/// Each field of a record comes with its quoted name and its JSON text.
#[derive(Default)]
pub struct RecordParts<'a>(Vec<(Section, &'a [u8], &'a [u8])>);

impl<'a> RecordParts<'a> {
    pub fn read(text: &'a [u8]) -> Option<Self> {
        let mut parts = Self::default();
        Scanner::new(text).object(|name, scanner| {
            let section = match name {
                b"\"data\"" => Section::Data,
                b"\"metadata\"" => Section::Metadata,
                _ if scanner.peek()? == b'{' => Section::BeforeImage,
                _ => return scanner.value().map(drop),
            };
            parts.read_section(section, scanner)
        })?;
        Some(parts)
    }

    fn read_section(&mut self, section: Section, scanner: &mut Scanner<'a>) -> Option<()> {
        scanner.object(|name, scanner| {
            if section == Section::Data && name == QUOTED_DOCUMENT && scanner.peek()? == b'{' {
                return self.read_section(Section::Document, scanner);
            }
            self.0.push((section, name, scanner.value()?));
            Some(())
        })
    }

    fn get(&self, section: Section, name: &[u8]) -> Option<&'a [u8]> {
        let found = self.0.iter().find(|field| (field.0, field.1) == (section, name));
        found.map(|field| field.2)
    }

    fn metadata(&self, name: &str) -> &'a [u8] {
        self.get(Section::Metadata, name.as_bytes()).unwrap_or_default()
    }

    fn column(&self, name: &str) -> Option<&'a [u8]> {
        let name = json::quoted(name);
        self.get(Section::Document, &name)
            .or_else(|| self.get(Section::Data, &name))
    }

    fn has_any(&self, fields: &[FieldName]) -> bool {
        fields.iter().any(|(section, name)| self.get(*section, name).is_some())
    }
}

/// A layout says where a table's records hold its key, and which of their fields are compared.
pub struct RowLayout {
    pub names: Vec<String>,
    /// Each quoted name has its section, and its index in `names`.
    indexes: HashMap<Vec<u8>, Vec<(Section, usize)>>,
    key: Vec<FieldName>,
    /// An update shows its old key in these fields, if it shows it at all.
    old_key: Vec<FieldName>,
}

impl RowLayout {
    pub fn new(plan: &Plan, key: &[usize]) -> Self {
        let own = if plan.is_document {
            Section::Document
        } else {
            Section::Data
        };
        let columns = plan.columns.iter().map(|field| (own, &field.name));
        // A field that tells of the change, such as its time, is no part of the row.
        let added = plan.added.iter().filter(|field| field.is_of_row());
        let attributes = plan.attributes.iter().map(|(name, _)| (Section::Data, name));
        let compared = Vec::from_iter(columns.chain(added.map(|it| (own, &it.name))).chain(attributes));
        let mut indexes = HashMap::<_, Vec<_>>::new();
        for (index, (section, name)) in compared.iter().enumerate() {
            indexes.entry(json::quoted(name)).or_default().push((*section, index));
        }
        let key_among = |section: Section, fields: &[Field]| {
            let find = |column: &usize| fields.iter().find(|field| field.writer.column == *column);
            let found = key
                .iter()
                .map(|column| Some((section, json::quoted(&find(column)?.name))));
            found.collect::<Option<Vec<_>>>()
        };
        let of_image = plan.before_image.as_ref();
        let old_key = of_image.and_then(|(_, fields)| key_among(Section::BeforeImage, fields));
        Self {
            names: compared.into_iter().map(|(_, name)| name.clone()).collect(),
            indexes,
            key: key_among(own, &plan.columns).unwrap_or_default(),
            old_key: old_key
                .or_else(|| key_among(own, &plan.before_columns))
                .unwrap_or_default(),
        }
    }

    /// This method replaces what `out` holds. A table without a key leaves it empty.
    pub fn write_key(&self, parts: &RecordParts, out: &mut Vec<u8>) {
        self.write_key_from(&self.key, parts, out);
    }

    fn write_key_from(&self, fields: &[FieldName], parts: &RecordParts, out: &mut Vec<u8>) {
        out.clear();
        if self.key.is_empty() {
            return;
        }
        out.push(b'{');
        for ((_, name), (section, stored_name)) in self.key.iter().zip(fields) {
            if let Some(value) = parts.get(*section, stored_name) {
                json::separate(out);
                out.extend([name, &b":"[..], value].concat());
            }
        }
        out.push(b'}');
    }

    /// This method replaces what `hashes` holds.
    pub fn hash(&self, parts: &RecordParts, hashes: &mut Vec<u64>) {
        hashes.clear();
        hashes.resize(self.names.len(), NULL_HASH);
        for (section, name, value) in parts.0.iter().filter(|field| field.2 != b"null") {
            let mut places = self.indexes.get(*name).into_iter().flatten();
            if let Some((_, index)) = places.find(|(known, _)| known == section) {
                hashes[*index] = xxh3_64(value);
            }
        }
    }
}

/// A deletion carries what is needed to delete a stored row from the sink's reader to its writer. It holds no value
/// but the key's, since the stored row may be older than a rule that hides a column.
pub struct Deletion<'a> {
    pub key_type: &'a str,
    /// This is the text of the field `data`.
    pub data: &'a [u8],
    pub partition_key: &'a [u8],
}

impl<'a> Deletion<'a> {
    fn to_bytes(&self) -> Vec<u8> {
        [self.key_type.as_bytes(), self.data, self.partition_key].join(&b'\n')
    }

    pub fn from_bytes(bytes: &'a [u8]) -> Option<Self> {
        let mut parts = bytes.splitn(3, |byte| *byte == b'\n');
        Some(Self {
            key_type: std::str::from_utf8(parts.next()?).ok()?,
            data: parts.next()?,
            partition_key: parts.next()?,
        })
    }
}

type Part = (RecordSource, Arc<RowLayout>, Option<Arc<OwnedRows>>);

#[derive(Default)]
pub struct StreamParser {
    /// A part is found by the quoted names of its schema and table, and then by that of its shard.
    parts: HashMap<Vec<u8>, HashMap<Vec<u8>, Part>>,
    keys: [Vec<u8>; 2],
    hashes: Vec<u64>,
}

fn names_of(parts: &RecordParts) -> Vec<u8> {
    [parts.metadata("\"schema-name\""), parts.metadata("\"table-name\"")].concat()
}

impl StreamParser {
    pub fn add_part(&mut self, index: usize, part: &ShardTable, name: &TableName, layout: Arc<RowLayout>) {
        let names = [json::quoted(&name.database), json::quoted(&name.table)].concat();
        let shards = self.parts.entry(names).or_default();
        shards.insert(
            json::quoted(&part.key_space),
            (RecordSource::Part(index), layout, part.owned.clone()),
        );
    }
}

impl RecordParser for StreamParser {
    fn parse(&mut self, record: StoredRecord, visit: &mut dyn FnMut(DecodedRow)) {
        let Some(parts) = record.value.and_then(RecordParts::read) else {
            return;
        };
        let Some(shards) = self.parts.get(&names_of(&parts)) else {
            return;
        };
        let operation = parts.metadata("\"operation\"");
        let effect = match operation {
            b"\"load\"" | b"\"insert\"" | b"\"update\"" => Effect::Put,
            b"\"delete\"" => Effect::Remove,
            TRUNCATE | b"\"drop-table\"" | b"\"rename-table\"" => Effect::Clear,
            _ => return,
        };
        let unclear = |author| DecodedRow {
            author,
            effect,
            key: &[],
            values: &[],
            micros: None,
            sequence: &[],
        };
        let shard = parts.metadata("\"source-shard\"");
        if shard.is_empty() {
            // DMS itself names no shard, so its record may be of any.
            return shards.values().for_each(|(author, ..)| visit(unclear(author)));
        }
        let Some((author, layout, owned)) = shards.get(shard) else {
            return;
        };
        let is_update = operation == b"\"update\"";
        let is_unclear = match effect {
            // Some consumers let a table's rows go with its name, and others keep them.
            Effect::Clear => operation != TRUNCATE,
            _ if layout.key.is_empty() => is_update,
            _ => !parts.has_any(&layout.key),
        };
        if is_unclear {
            return visit(unclear(author));
        }
        // A repair's delete holds only the key, and harms no row of the part that has another.
        let shows_row = effect == Effect::Put || effect == Effect::Remove && layout.key.is_empty();
        let is_foreign = shows_row
            && owned
                .as_ref()
                .is_some_and(|it| !it.owns_json(|name| parts.column(name)));
        let [key, old_key] = &mut self.keys;
        layout.write_key(&parts, key);
        layout.hash(&parts, &mut self.hashes);
        let row = DecodedRow {
            key,
            values: &self.hashes,
            sequence: parts.metadata("\"source-position\""),
            ..unclear(author)
        };
        if is_update && parts.has_any(&layout.old_key) {
            layout.write_key_from(&layout.old_key, &parts, old_key);
            if **old_key != *row.key {
                visit(DecodedRow {
                    effect: Effect::Remove,
                    key: old_key,
                    ..row
                });
            }
        }
        if !is_foreign {
            visit(row);
        } else if !layout.key.is_empty() {
            // The key is another shard's from here on, so the part's older records of it no longer count.
            visit(DecodedRow {
                effect: Effect::Remove,
                ..row
            });
        }
    }

    fn deletion(&mut self, record: StoredRecord) -> Option<Vec<u8>> {
        let parts = RecordParts::read(record.value?)?;
        let (_, layout, _) = self
            .parts
            .get(&names_of(&parts))?
            .get(parts.metadata("\"source-shard\""))?;
        let (section, _) = layout.key.first()?;
        let mut data = Vec::new();
        layout.write_key(&parts, &mut data);
        if *section == Section::Document {
            data = [b"{", QUOTED_DOCUMENT, b":", &data, b"}"].concat();
        }
        let deletion = Deletion {
            key_type: serde_json::from_slice(parts.metadata("\"partition-key-type\"")).ok()?,
            data: &data,
            partition_key: record.key?,
        };
        Some(deletion.to_bytes())
    }
}
