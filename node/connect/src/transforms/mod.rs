//! These are Connect's and Debezium's transforms, and the predicates that choose their records.

mod fields;
mod outbox;
mod payload;
mod routing;
mod unwrap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tailrace_settings::WholeRegex;
pub use unwrap::Deletes;

use crate::data::{ConnectRecord, Data, Header};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "Map<String, Value>")]
#[schemars(!try_from)]
pub struct Transform {
    #[serde(flatten)]
    action: Action,
    /// The transform applies only to records that meet all of these conditions.
    when: Option<Predicate>,
}

/// `#[serde(flatten)]` would accept unknown keys.
impl TryFrom<Map<String, Value>> for Transform {
    type Error = serde_json::Error;

    fn try_from(mut keys: Map<String, Value>) -> Result<Self, Self::Error> {
        Ok(Self {
            when: serde_json::from_value(keys.shift_remove("when").unwrap_or_default())?,
            action: serde_json::from_value(keys.into())?,
        })
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Action {
    /// Each inserted row of an outbox table becomes one event, as with Debezium's `EventRouter`.
    Outbox(Box<outbox::Outbox>),
    /// The row replaces its envelope, as with `ExtractNewRecordState`.
    Unwrap(unwrap::Unwrap),
    /// One field replaces the whole key or value.
    ExtractField(fields::ExtractField),
    /// Fields are added. A name that ends in `!` makes a required field.
    InsertField(fields::InsertField),
    /// Fields are removed or renamed.
    ReplaceField(fields::ReplaceField),
    /// A new key is made from the value.
    ValueToKey(fields::ValueToKey),
    /// Fields are copied to headers.
    HeaderFrom(fields::HeaderFrom),
    /// The schema's name or version is replaced.
    SetSchema(fields::SetSchema),
    /// A fixed header is added.
    InsertHeader {
        /// The header has this name.
        header: String,
        /// The header has this value.
        value: String,
    },
    /// Headers are removed.
    DropHeaders {
        /// These headers are removed.
        headers: Vec<String>,
    },
    /// Topics are renamed.
    RegexRouter(routing::RegexRouter),
    /// A field's value becomes the topic.
    ExtractTopic(routing::ExtractTopic),
    /// An expression chooses the topic.
    Route(routing::Route),
    /// An expression chooses the records to keep.
    Filter(routing::Filter),
    /// Records are dropped. Choose them with `when`.
    Drop {},
}

/// A record must meet all that a predicate gives.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
struct Predicate {
    /// The topic must match this regular expression.
    topic: Option<WholeRegex>,
    /// The record must have this header.
    header: Option<String>,
    /// The record must be a tombstone.
    tombstone: bool,
    /// The result is reversed.
    negate: bool,
}

impl Predicate {
    fn holds(&self, record: &ConnectRecord) -> bool {
        let has_header = |wanted: &String| record.headers.iter().any(|(name, _)| **name == **wanted);
        let is_met = self.topic.as_ref().is_none_or(|regex| regex.matches(&record.topic))
            && self.header.as_ref().is_none_or(has_header)
            && (!self.tombstone || record.value.as_ref().is_none_or(|data| data.value.is_null()));
        is_met != self.negate
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Part {
    Key,
    #[default]
    Value,
}

impl Part {
    fn of(self, record: &mut ConnectRecord) -> &mut Option<Data> {
        match self {
            Self::Key => &mut record.key,
            Self::Value => &mut record.value,
        }
    }

    /// A part that is null stays as it is.
    fn edit(self, record: &mut ConnectRecord, edit: impl FnOnce(Data) -> Result<Data, String>) -> Result<(), String> {
        let part = self.of(record);
        if let Some(data) = part.take_if(|data| !data.value.is_null()) {
            *part = Some(edit(data)?);
        }
        Ok(())
    }
}

impl Transform {
    pub fn is_outbox(&self) -> bool {
        matches!(self.action, Action::Outbox(_))
    }

    /// This method says whether it may leave out some of a table's changes.
    pub fn may_drop_changes(&self) -> bool {
        match &self.action {
            Action::Outbox(_) | Action::Route(_) | Action::Filter(_) | Action::Drop {} => true,
            Action::Unwrap(unwrap) => unwrap.drops_deletes(),
            _ => false,
        }
    }

    /// This method returns false if the record is dropped.
    pub(crate) fn apply(&self, record: &mut ConnectRecord) -> Result<bool, String> {
        if self.when.as_ref().is_some_and(|predicate| !predicate.holds(record)) {
            return Ok(true);
        }
        match &self.action {
            Action::Outbox(outbox) => return outbox.apply(record),
            Action::Unwrap(unwrap) => return unwrap.apply(record),
            Action::Route(route) => return route.apply(record),
            Action::Filter(filter) => return filter.apply(record),
            Action::Drop {} => return Ok(false),
            Action::ExtractField(extract) => extract.apply(record)?,
            Action::InsertField(insert) => insert.apply(record)?,
            Action::ReplaceField(replace) => replace.apply(record)?,
            Action::ValueToKey(copy) => copy.apply(record)?,
            Action::HeaderFrom(copy) => copy.apply(record)?,
            Action::SetSchema(set) => set.apply(record)?,
            Action::RegexRouter(router) => router.apply(record),
            Action::ExtractTopic(extract) => extract.apply(record)?,
            Action::InsertHeader { header, value } => record
                .headers
                .push((header.as_str().into(), Header::Added(Data::text(value)))),
            Action::DropHeaders { headers } => record
                .headers
                .retain(|(name, _)| !headers.iter().any(|it| **it == **name)),
        }
        Ok(true)
    }
}
