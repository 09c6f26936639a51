//! This module decides which topic a table's records go to, and what tells tables apart in a topic that they share.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tailrace_change::TableName;
use tailrace_connector::format::{OwnTopic, Route, is_legal_in_topic, sanitise};
use tailrace_settings::WholeRegex;

use crate::DebeziumConfig;

const SHARD_PLACEHOLDER: &str = "{shard}";

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RouteRule {
    /// The whole topic must match this regular expression.
    regex: WholeRegex,
    /// This is the new topic, where `$1` is the first group.
    topic: Template,
    /// Each key gets a field that holds the original topic.
    #[serde(default = "yes")]
    unique_keys: bool,
    /// Schemas are named after this in place of `topic`. `"$0"` keeps their names.
    schema_name: Option<Template>,
    /// The key's added field has this name.
    #[schemars(extend("default" = "__dbz__physicalTableIdentifier"))]
    key_field: Option<String>,
    /// This replaces `regex` as the source of the groups in `key_value`.
    key_regex: Option<WholeRegex>,
    /// The key's added field holds this instead. It may use groups and `{shard}`.
    key_value: Option<Template>,
}

fn yes() -> bool {
    true
}

impl RouteRule {
    pub fn validate(&self) -> Result<(), String> {
        let is_legal = |text: &str| text.chars().all(is_legal_in_topic);
        if self.topic.0.is_empty() || !self.topic.0.iter().all(|(text, _)| is_legal(text)) {
            return Err("format.routes.topic must be letters, digits, `-`, `_`, `.` and groups such as $1".into());
        }
        self.topic.validate("topic", &self.regex)?;
        self.schema_name
            .iter()
            .try_for_each(|name| name.validate("schema_name", &self.regex))?;
        if !self.unique_keys && (self.key_field.is_some() || self.key_value.is_some()) {
            return Err("format.routes: key_field and key_value have no effect with unique_keys = false".into());
        }
        if self.key_field.as_deref() == Some("") {
            return Err("format.routes.key_field is empty; for no such field, set unique_keys = false".into());
        }
        match (&self.key_value, &self.key_regex) {
            (Some(value), regex) => value.validate("key_value", regex.as_ref().unwrap_or(&self.regex)),
            (None, Some(_)) => Err("format.routes.key_regex needs a key_value, such as \"$1\"".into()),
            (None, None) => Ok(()),
        }
    }

    /// This method returns the rule's part in the [name of a key layout](tailrace_connector::format::key_layout_name).
    pub fn layout(&self) -> Value {
        let anchored = |regex: &WholeRegex| format!("^(?:{})$", regex.text());
        let key_regex = self.key_regex.as_ref().map(anchored);
        let key_value = self.key_value.as_ref().map(|template| &template.0);
        let layout = json!([
            anchored(&self.regex),
            self.topic.0,
            self.unique_keys,
            self.key_field,
            key_regex,
            key_value
        ]);
        match &self.schema_name {
            Some(name) => json!([layout, name.0]),
            None => layout,
        }
    }

    /// `name` is what the rule matched.
    fn destination(&self, name: &str, shard: &str) -> Option<Destination> {
        let topic = sanitise(&self.topic.fill(&self.regex, name, shard)?);
        let key_regex = self.key_regex.as_ref().unwrap_or(&self.regex);
        let rewritten = self
            .key_value
            .as_ref()
            .and_then(|value| value.fill(key_regex, name, shard));
        let field = self.key_field.as_deref().unwrap_or("__dbz__physicalTableIdentifier");
        Some(Destination {
            schema_topic: match &self.schema_name {
                Some(template) => sanitise(&template.fill(&self.regex, name, shard)?),
                None => topic.clone(),
            },
            topic,
            is_ambiguous: false,
            is_routed: true,
            exclusive_name: (self.unique_keys && rewritten.is_none()).then(|| name.to_owned()),
            key_field: self
                .unique_keys
                .then(|| (field.to_owned(), rewritten.unwrap_or_else(|| name.to_owned()))),
        })
    }
}

pub struct Destination {
    pub topic: String,
    /// The names of the schemas start with this.
    pub schema_topic: String,
    /// The table's name holds the delimiter, so another table's may give the same topic.
    is_ambiguous: bool,
    is_routed: bool,
    /// Keys gain a field with this name and value.
    pub key_field: Option<(String, String)>,
    /// This name keeps a routed table's keys apart from all others', unless the pipeline file merges them on purpose.
    pub exclusive_name: Option<String>,
}

impl Destination {
    pub fn route(&self, table: &TableName) -> Route {
        let mut own = (!self.is_routed).then(|| OwnTopic::new(&self.topic, table.clone()));
        own.iter_mut().for_each(|own| own.is_ambiguous |= self.is_ambiguous);
        Route {
            own,
            ..Route::to(self.topic.clone(), table.clone())
        }
    }
}

pub fn destination(prefix: &str, config: &DebeziumConfig, table: &TableName, shard: &str) -> Destination {
    let unsanitised = [prefix, &table.database, &table.table].join(config.delimiter());
    let topic = sanitise(&unsanitised);
    // Debezium's rules see the topic. The name as it is spelled lets a rule separate tables that would share one.
    let routed = config.routes.iter().find_map(|rule| {
        rule.destination(&topic, shard)
            .or(rule.destination(&unsanitised, shard))
    });
    routed.unwrap_or(Destination {
        schema_topic: topic.clone(),
        topic,
        is_ambiguous: table.to_string().contains(config.delimiter()) && config.delimiter() != ".",
        is_routed: false,
        key_field: None,
        exclusive_name: None,
    })
}

/// A template consists of runs of text, each followed by a group. As in Java, `$1_a` is group 1 and then `_a`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
struct Template(Vec<(String, Option<usize>)>);

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut pieces = Vec::new();
        let mut rest = text.as_str();
        while let Some((before, after)) = rest.split_once('$') {
            let Some(group) = after.chars().next().and_then(|digit| digit.to_digit(10)) else {
                return Err(format!(
                    "in {text:?}, a `$` must be followed by a group's number, from 0 to 9"
                ));
            };
            pieces.push((before.to_owned(), Some(group as usize)));
            rest = &after[1..];
        }
        if !rest.is_empty() {
            pieces.push((rest.to_owned(), None));
        }
        Ok(Self(pieces))
    }
}

impl Template {
    fn validate(&self, setting: &str, regex: &WholeRegex) -> Result<(), String> {
        match self
            .0
            .iter()
            .filter_map(|(_, group)| *group)
            .find(|&group| group >= regex.group_count())
        {
            Some(group) => Err(format!(
                "format.routes.{setting} uses ${group}, and its regex has no such group"
            )),
            None => Ok(()),
        }
    }

    fn fill(&self, regex: &WholeRegex, name: &str, shard: &str) -> Option<String> {
        let groups = regex.captures(name)?;
        let mut filled = String::new();
        for (text, group) in &self.0 {
            filled += &text.replace(SHARD_PLACEHOLDER, shard);
            filled += group
                .and_then(|group| groups.get(group))
                .map_or("", |found| found.as_str());
        }
        Some(filled)
    }
}
