//! A source table needs one field for each column, and Tailrace's own fields.

use tailrace_change::{Column, DataType};

use super::{Binding, CDC, Feed, SEQUENCE, SHARD, SOURCE, types};
use crate::config::Mode;
use crate::error::Refusal;

const LONG: DataType = DataType::Int { bytes: 8, unsigned: false };

pub struct Wanted {
    pub name: String,
    pub feed: Feed,
    pub kind: DataType,
    pub is_never_null: bool,
    pub children: Vec<Wanted>,
}

impl Wanted {
    fn new(name: &str, feed: Feed, kind: DataType) -> Self {
        Self { name: name.into(), feed, kind, is_never_null: !matches!(feed, Feed::Offset), children: Vec::new() }
    }

    fn group(name: &str, children: Vec<Self>) -> Self {
        Self { children, ..Self::new(name, Feed::Group, DataType::Text) }
    }

    pub fn column(index: usize, column: &Column, name: &str, is_key: bool) -> Self {
        let is_never_null = !column.nullable && (is_key || !types::may_be_no_date(&column.kind));
        let plain = Self { is_never_null, ..Self::new(name, Feed::Column(index), column.kind.clone()) };
        let DataType::Geometry { .. } = column.kind else { return plain };
        let part = |name, feed, kind| Self { is_never_null: false, ..Self::new(name, feed, kind) };
        let srid = DataType::Int { bytes: 4, unsigned: true };
        let children = vec![part("wkb", Feed::Wkb(index), DataType::Bytes), part("srid", Feed::Srid(index), srid)];
        Self { feed: Feed::PartsOf(index), children, ..plain }
    }
}

pub fn key(Binding { lake, source, target, .. }: &Binding) -> Result<Vec<usize>, Refusal> {
    const WAY_OUT: &str = "Give it a primary key, name unique columns as `key` in [[sink.tables]], or leave it to a \
                           pipeline with mode = \"append\"";
    let column = |name: &String| {
        source.column_named(name).ok_or_else(|| Refusal::unfit(format!("it has no column {name} for its key"), WAY_OUT))
    };
    let key = match lake.config.key(target) {
        // A log's marker has no columns, and so no key.
        _ if source.columns.is_empty() => return Ok(Vec::new()),
        Some(names) => names.iter().map(column).collect::<Result<_, _>>()?,
        None => source.key.clone(),
    };
    if key.is_empty() && lake.config.mode == Mode::Upsert {
        return Err(Refusal::unfit("it has no key, which mode = \"upsert\" needs", WAY_OUT));
    }
    Ok(key)
}

/// `names` are what the source's columns are called within a log's key.
pub fn own_fields(Binding { lake, source, .. }: &Binding, key: &[usize], names: &[String]) -> Vec<Wanted> {
    let text = |name, feed| Wanted::new(name, feed, DataType::Text);
    let mut own = Vec::new();
    if lake.config.mode == Mode::Append {
        let mut cdc = vec![
            text("op", Feed::Op),
            Wanted::new("ts", Feed::Time, DataType::Timestamp { precision: 3 }),
            Wanted::new("offset", Feed::Offset, LONG),
            text("source", Feed::Source),
            text("target", Feed::Target),
        ];
        let columns: Vec<_> =
            key.iter().map(|index| Wanted::column(*index, &source.columns[*index], &names[*index], false)).collect();
        if !columns.is_empty() {
cdc.push(Wanted::group("key", columns));
}
        own.push(Wanted::group(CDC, cdc));
    }
    own.push(text(SHARD, Feed::Shard));
    if lake.config.mode == Mode::Upsert && lake.router.merges() {
own.push(text(SOURCE, Feed::Source));
}
    own.push(Wanted::new(SEQUENCE, Feed::Sequence, LONG));
    own
}
