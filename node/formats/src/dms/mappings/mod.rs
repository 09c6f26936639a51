//! DMS's table-mapping JSON. Rules always name what they apply to by its name in the source.

mod object;
mod selection;
mod transformation;

use std::str::FromStr;

pub use object::{KeyType, ObjectMapping};
pub use selection::{Condition, Filter};
use selection::{SelectionAction, SelectionRule};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tailrace_change::{Like, LikeTables, TableName};
use transformation::{Action, BeforeImageColumns, Target, Transformation};

/// The console saves these beside a rule's own.
const WITHOUT_EFFECT: [&str; 3] = ["rule-id", "rule-name", "isAutoSegmentationChecked"];

#[derive(Debug, Clone, Default)]
pub struct TableMappings {
    selections: Vec<Named<SelectionRule>>,
    transformations: Vec<Named<Transformation>>,
    objects: Vec<Named<ObjectMapping>>,
}

#[derive(Debug, Clone)]
pub struct Named<T> {
    /// Such as `rule 3 (orders)`.
    pub label: String,
    pub rule: T,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    rules: Vec<Map<String, Value>>,
}

impl FromStr for TableMappings {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let file: File = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("it is not JSON of the form {{\"rules\": [...]}}: {error}"))?;
        let mut mappings = Self::default();
        for (index, fields) in file.rules.into_iter().enumerate() {
            let label = label(index, &fields);
            mappings.add(label.clone(), fields).map_err(|cause| format!("{label}: {cause}"))?;
        }
        if mappings.included().next().is_none() {
            return Err("no selection rule includes a table; add one with \"rule-action\": \"include\"".into());
        }
        Ok(mappings)
    }
}

fn label(index: usize, fields: &Map<String, Value>) -> String {
    let [id, name] = ["rule-id", "rule-name"].map(|field| fields.get(field).and_then(scalar_text));
    let id = id.unwrap_or_else(|| format!("number {}", index + 1));
    name.filter(|name| *name != id).map_or_else(|| format!("rule {id}"), |name| format!("rule {id} ({name})"))
}

/// DMS takes numbers with or without quotes.
fn scalar_text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| value.as_number().map(ToString::to_string))
}

fn read<T: DeserializeOwned>(fields: Map<String, Value>) -> Result<T, String> {
    serde_json::from_value(fields.into()).map_err(|error| {
        let cause = error.to_string();
        match cause.strip_prefix("unknown field ").or(cause.strip_prefix("unknown variant ")) {
            Some(rest) => rest.replacen(", expected", " is not supported; remove the rule, or use", 1),
            None => cause,
        }
    })
}

impl TableMappings {
    fn add(&mut self, label: String, mut fields: Map<String, Value>) -> Result<(), String> {
        fields.retain(|name, value| !value.is_null() && !WITHOUT_EFFECT.contains(&name.as_str()));
        match fields.shift_remove("rule-type").as_ref().and_then(Value::as_str) {
            Some("selection") => self.selections.push(Named { label, rule: read(fields)? }),
            Some("transformation") => self.transformations.push(Named { label, rule: read(fields)? }),
            Some("object-mapping") => self.objects.push(Named { label, rule: read(fields)? }),
            Some(other) => return Err(format!("rule-type `{other}` is not supported; remove the rule")),
            None => return Err("it has no rule-type".into()),
        }
        Ok(())
    }

    pub fn included(&self) -> impl Iterator<Item = LikeTables> {
        self.chosen(false)
    }

    pub fn excluded(&self) -> impl Iterator<Item = LikeTables> {
        self.chosen(true)
    }

    fn chosen(&self, excluded: bool) -> impl Iterator<Item = LikeTables> {
        let rules = self.selections.iter().map(|named| &named.rule);
        rules.filter(move |rule| (rule.action == SelectionAction::Exclude) == excluded).map(|rule| rule.tables.clone())
    }

    pub fn first_that_shapes_records(&self) -> Option<&str> {
        let filtering = self.selections.iter().filter(|named| !named.rule.filters.is_empty()).map(|it| &*it.label);
        let transforming = self.transformations.iter().map(|named| &*named.label);
        filtering.chain(transforming).chain(self.objects.iter().map(|named| &*named.label)).next()
    }

    pub(super) fn first_before_image(&self) -> Option<&str> {
        let adds = |named: &&Named<Transformation>| matches!(named.rule.action, Action::AddBeforeImage(_));
        self.transformations.iter().find(adds).map(|named| &*named.label)
    }

    pub(super) fn topics(&self) -> impl Iterator<Item = &String> {
        self.objects.iter().filter_map(|named| named.rule.kafka_target_topic.as_ref())
    }

    /// The filters of each rule that has any for the table. A row must pass all those of one rule.
    pub(super) fn filters(&self, table: &TableName) -> impl Iterator<Item = (&str, &[Filter])> {
        let applies = |rule: &SelectionRule| {
            !rule.filters.is_empty()
                && rule.tables.database.matches(&table.database)
                && rule.tables.table.matches(&table.table)
        };
        self.selections.iter().filter(move |named| applies(&named.rule)).map(|it| (&*it.label, &*it.rule.filters))
    }

    /// The first that matches.
    pub(super) fn named_object_mapping(&self, table: &TableName) -> Option<&Named<ObjectMapping>> {
        self.objects.iter().find(|named| named.rule.object_locator.matches(table))
    }

    pub(super) fn object_mapping(&self, table: &TableName) -> Option<&ObjectMapping> {
        self.named_object_mapping(table).map(|named| &named.rule)
    }

    fn actions(&self, target: Target, table: &TableName) -> impl Iterator<Item = &Transformation> {
        let rules = self.transformations.iter().map(|named| &named.rule);
        rules.filter(move |rule| rule.target == target && rule.locator.matches(table))
    }

    pub(super) fn target_name(&self, table: &TableName) -> TableName {
        let renamed =
            |target, name: &str| self.actions(target, table).fold(name.to_owned(), |it, rule| rule.action.rename(it));
        let mapped = self.object_mapping(table).and_then(|mapping| mapping.target_table_name.clone());
        TableName::new(
            renamed(Target::Schema, &table.database),
            mapped.unwrap_or_else(|| renamed(Target::Table, &table.table)),
        )
    }

    /// `None` if it is removed.
    pub(super) fn target_column(&self, table: &TableName, column: &str) -> Option<String> {
        let is_inclusion = |rule: &Transformation| matches!(rule.action, Action::IncludeColumn);
        let own = || self.actions(Target::Column, table).filter(|rule| rule.locator.matches_column(column));
        let is_included = !self.actions(Target::Column, table).any(is_inclusion) || own().any(is_inclusion);
        let is_kept = is_included && !own().any(|rule| matches!(rule.action, Action::RemoveColumn));
        is_kept.then(|| own().fold(column.to_owned(), |name, rule| rule.action.rename(name)))
    }

    pub(super) fn before_image_columns(&self, table: &TableName, column: &str) -> Option<&BeforeImageColumns> {
        let mut own = self.actions(Target::Column, table).filter(|rule| rule.locator.matches_column(column));
        own.find_map(|rule| if let Action::AddBeforeImage(columns) = &rule.action { Some(columns) } else { None })
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Locator {
    schema_name: Like,
    table_name: Option<Like>,
    column_name: Option<Like>,
}

impl Locator {
    fn matches(&self, table: &TableName) -> bool {
        self.schema_name.matches(&table.database) && self.table_name.as_ref().is_none_or(|it| it.matches(&table.table))
    }

    fn matches_column(&self, column: &str) -> bool {
        self.column_name.as_ref().is_none_or(|name| name.matches(column))
    }
}
