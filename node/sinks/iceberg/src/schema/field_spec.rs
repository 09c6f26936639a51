//! A source table needs one field for each column, and Tailrace's own fields.

use tailrace_change::{Column, DataType};

use super::{Binding, CDC, FieldSource, SEQUENCE, SHARD, SOURCE, types};
use crate::config::Mode;
use crate::error::TableError;

const LONG: DataType = DataType::Int {
    bytes: 8,
    unsigned: false,
};

pub struct FieldSpec {
    pub name: String,
    pub field_source: FieldSource,
    pub kind: DataType,
    pub is_never_null: bool,
    pub children: Vec<FieldSpec>,
}

impl FieldSpec {
    fn new(name: &str, field_source: FieldSource, kind: DataType) -> Self {
        Self {
            name: name.into(),
            field_source,
            kind,
            is_never_null: !matches!(field_source, FieldSource::Offset),
            children: Vec::new(),
        }
    }

    fn group(name: &str, children: Vec<Self>) -> Self {
        Self {
            children,
            ..Self::new(name, FieldSource::Group, DataType::Text)
        }
    }

    pub fn column(index: usize, column: &Column, name: &str, is_key: bool) -> Self {
        let is_never_null = !column.nullable && (is_key || !types::may_be_no_date(&column.kind));
        let plain = Self {
            is_never_null,
            ..Self::new(name, FieldSource::Column(index), column.kind.clone())
        };
        let DataType::Geometry { .. } = column.kind else {
            return plain;
        };
        let part = |name, field_source, kind| Self {
            is_never_null: false,
            ..Self::new(name, field_source, kind)
        };
        let srid = DataType::Int {
            bytes: 4,
            unsigned: true,
        };
        let children = vec![
            part("wkb", FieldSource::Wkb(index), DataType::Bytes),
            part("srid", FieldSource::Srid(index), srid),
        ];
        Self {
            field_source: FieldSource::PartsOf(index),
            children,
            ..plain
        }
    }
}

pub fn key(
    Binding {
        warehouse,
        source,
        target,
        ..
    }: &Binding,
) -> Result<Vec<usize>, TableError> {
    const FIX: &str = "Give it a primary key, name unique columns as `key` in [[sink.tables]], or leave it to a \
                           pipeline with mode = \"append\"";
    let column = |name: &String| {
        source
            .column_named(name)
            .ok_or_else(|| TableError::unfit(format!("it has no column {name} for its key"), FIX))
    };
    let key = match warehouse.config.key(target) {
        // A log's marker has no columns, and so no key.
        _ if source.columns.is_empty() => return Ok(Vec::new()),
        Some(names) => names.iter().map(column).collect::<Result<_, _>>()?,
        None => source.key.clone(),
    };
    if key.is_empty() && warehouse.config.mode == Mode::Upsert {
        return Err(TableError::unfit("it has no key, which mode = \"upsert\" needs", FIX));
    }
    Ok(key)
}

/// `names` are what the source's columns are called within a log's key.
pub fn own_fields(Binding { warehouse, source, .. }: &Binding, key: &[usize], names: &[String]) -> Vec<FieldSpec> {
    let text = |name, field_source| FieldSpec::new(name, field_source, DataType::Text);
    let mut own = Vec::new();
    if warehouse.config.mode == Mode::Append {
        let mut cdc = vec![
            text("op", FieldSource::Op),
            FieldSpec::new("ts", FieldSource::Time, DataType::Timestamp { precision: 3 }),
            FieldSpec::new("offset", FieldSource::Offset, LONG),
            text("source", FieldSource::Source),
            text("target", FieldSource::Target),
        ];
        let columns: Vec<_> = key
            .iter()
            .map(|index| FieldSpec::column(*index, &source.columns[*index], &names[*index], false))
            .collect();
        if !columns.is_empty() {
            cdc.push(FieldSpec::group("key", columns));
        }
        own.push(FieldSpec::group(CDC, cdc));
    }
    own.push(text(SHARD, FieldSource::Shard));
    if warehouse.config.mode == Mode::Upsert && warehouse.router.merges() {
        own.push(text(SOURCE, FieldSource::Source));
    }
    own.push(FieldSpec::new(SEQUENCE, FieldSource::Sequence, LONG));
    own
}
