//! These transforms choose a record's topic, or drop it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_filter::{Evaluator, Expression};
use tailrace_settings::WholeRegex;

use super::Part;
use crate::data::{ConnectRecord, Data};
use crate::text::java_string;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RegexRouter {
    /// The whole topic must match this regular expression.
    regex: WholeRegex,
    /// This is the new topic, where `$1` is the first group.
    topic: String,
}

impl RegexRouter {
    pub fn apply(&self, record: &mut ConnectRecord) {
        if let Some(topic) = self.regex.replace(&record.topic, &self.topic) {
            record.topic = topic;
        }
    }
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ExtractTopic {
    /// The transform works on this part of the record.
    part: Part,
    /// This field names the topic. Without it, the whole part does.
    field: Option<String>,
    /// A record that names no topic stays where it is.
    skip_missing: bool,
}

impl ExtractTopic {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<(), String> {
        let whole = self.part.of(record).as_ref();
        let named = match &self.field {
            Some(field) => whole.and_then(|data| data.get(field)),
            None => whole.cloned(),
        };
        match named.filter(|named| !named.value.is_null()) {
            Some(Data { schema, value }) => record.topic = java_string(&schema, &value),
            None if self.skip_missing => {}
            None => return Err("the record names no topic".into()),
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Tombstones {
    #[default]
    Keep,
    Drop,
    Evaluate,
}

impl Tombstones {
    /// This method returns the variables of an expression, or else whether the record is kept without one.
    fn evaluator(self, record: &ConnectRecord) -> Result<Evaluator, bool> {
        match self {
            Self::Keep if record.value.is_none() => return Err(true),
            Self::Drop if record.value.is_none() => return Err(false),
            _ => {}
        }
        let mut evaluator = Evaluator::default();
        for (name, part) in [("key", &record.key), ("value", &record.value)] {
            evaluator.set_json(name, part.as_ref().map_or(&Value::Null, |data| &data.value));
        }
        evaluator.set_json("topic", &record.topic.as_str().into());
        Ok(evaluator)
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// This CEL expression over `key`, `value` and `topic` must be true.
    keep: Expression,
    /// This says what happens to tombstones.
    #[serde(default)]
    tombstones: Tombstones,
}

impl Filter {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<bool, String> {
        self.tombstones
            .evaluator(record)
            .map_or_else(Ok, |evaluator| evaluator.holds(&self.keep))
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// This CEL expression over `key`, `value` and `topic` gives the topic. Null keeps the old one.
    topic: Expression,
    /// This says what happens to tombstones.
    #[serde(default)]
    tombstones: Tombstones,
}

impl Route {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<bool, String> {
        let evaluator = match self.tombstones.evaluator(record) {
            Ok(evaluator) => evaluator,
            Err(is_kept) => return Ok(is_kept),
        };
        if let Some(topic) = evaluator.text(&self.topic)? {
            record.topic = topic;
        }
        Ok(true)
    }
}
