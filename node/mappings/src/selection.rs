//! Selection rules choose tables and rows.

use serde::Deserialize;
use serde_json::Value;
use tailrace_settings::{Like, LikeTables};

use super::scalar_text;

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "RawRule")]
pub struct SelectionRule {
    pub action: SelectionAction,
    pub tables: LikeTables,
    pub filters: Vec<Filter>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SelectionAction {
    Include,
    Exclude,
    /// The rule includes one table, whose name has no wildcards.
    Explicit,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct RawRule {
    rule_action: SelectionAction,
    object_locator: Locator,
    load_order: Option<Value>,
    #[serde(default)]
    filters: Vec<Filter>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Locator {
    schema_name: String,
    table_name: String,
    /// Views cannot be followed.
    #[serde(rename = "table-type")]
    _table_type: Option<TableType>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum TableType {
    Table,
}

impl TryFrom<RawRule> for SelectionRule {
    type Error = String;

    fn try_from(
        RawRule {
            rule_action: action,
            object_locator,
            load_order,
            filters,
        }: RawRule,
    ) -> Result<Self, String> {
        if action == SelectionAction::Exclude && !filters.is_empty() {
            return Err(
                "DMS ignores the filters of a rule that excludes, and leaves out the whole table; remove them".into(),
            );
        }
        if let Some(empty) = filters.iter().find(|filter| filter.filter_conditions.is_empty()) {
            return Err(format!(
                "the filter on {} has no condition, so no row would pass",
                empty.column_name
            ));
        }
        let like = |name: String| {
            if action == SelectionAction::Explicit {
                Like::exactly(&name)
            } else {
                name.try_into()
            }
        };
        let load_order = load_order.map_or(Some(0), |order| scalar_text(&order)?.parse().ok());
        let tables = LikeTables {
            database: like(object_locator.schema_name)?,
            table: like(object_locator.table_name)?,
            load_order: load_order.ok_or("load-order must be a whole number, from 0")?,
        };
        Ok(Self {
            action,
            tables,
            filters,
        })
    }
}

/// A row passes if it meets any of the conditions.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Filter {
    #[serde(rename = "filter-type")]
    _type: Option<FilterType>,
    pub column_name: String,
    pub filter_conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum FilterType {
    Source,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(
    tag = "filter-operator",
    deny_unknown_fields,
    rename_all = "lowercase",
    rename_all_fields = "kebab-case"
)]
pub enum Condition {
    Eq {
        value: Operand,
    },
    NotEq {
        value: Operand,
    },
    #[serde(alias = "ste")]
    Lte {
        value: Operand,
    },
    Gte {
        value: Operand,
    },
    Between {
        start_value: Operand,
        end_value: Operand,
    },
    NotBetween {
        start_value: Operand,
        end_value: Operand,
    },
    Null {},
    NotNull {},
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct Operand(pub String);

impl TryFrom<Value> for Operand {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        scalar_text(&value)
            .map(Self)
            .ok_or("a filter's value must be a string or a number")
    }
}
