//! Transformation rules rename schemas, tables and columns, and remove and add columns.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::added_column::{AddedColumn, AddedType};
use super::{Locator, read};

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "RawRule")]
pub struct Transformation {
    pub target: Target,
    pub locator: Locator,
    pub action: Action,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    Schema,
    Table,
    Column,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct RawRule {
    rule_target: Target,
    object_locator: Locator,
    #[serde(flatten)]
    action: Map<String, Value>,
}

#[derive(Debug, Clone)]
pub enum Action {
    Rename(String),
    RemoveColumn,
    IncludeColumn,
    Lowercase,
    Uppercase,
    /// Adding replaces nothing, and removing replaces with nothing.
    ReplacePrefix {
        old: String,
        new: String,
    },
    ReplaceSuffix {
        old: String,
        new: String,
    },
    AddBeforeImage(BeforeImageColumns),
    AddColumn(AddedColumn),
    ChangeType(AddedType),
}

#[derive(Deserialize)]
#[serde(
    tag = "rule-action",
    deny_unknown_fields,
    rename_all = "kebab-case",
    rename_all_fields = "kebab-case"
)]
enum RawAction {
    Rename {
        value: String,
    },
    RemoveColumn {},
    IncludeColumn {},
    ConvertLowercase {},
    ConvertUppercase {},
    AddPrefix {
        value: String,
    },
    RemovePrefix {
        value: String,
    },
    ReplacePrefix {
        value: String,
        old_value: String,
    },
    AddSuffix {
        value: String,
    },
    RemoveSuffix {
        value: String,
    },
    ReplaceSuffix {
        value: String,
        old_value: String,
    },
    AddBeforeImageColumns {
        before_image_def: BeforeImageColumns,
    },
    ChangeDataType {
        data_type: AddedType,
    },
    AddColumn {
        value: String,
        expression: String,
        data_type: AddedType,
    },
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct BeforeImageColumns {
    #[serde(default = "default_prefix")]
    pub column_prefix: String,
    #[serde(default)]
    pub column_suffix: String,
    #[serde(default)]
    pub column_filter: ColumnFilter,
}

fn default_prefix() -> String {
    "BI_".into()
}

impl TryFrom<RawRule> for Transformation {
    type Error = String;

    fn try_from(
        RawRule {
            rule_target: target,
            object_locator: mut locator,
            action,
        }: RawRule,
    ) -> Result<Self, String> {
        use RawAction as Raw;
        let none = String::new;
        let action = match read(action)? {
            Raw::Rename { value } if value.is_empty() => return Err("the new name is empty".into()),
            Raw::Rename { value } => Action::Rename(value),
            Raw::RemoveColumn {} => Action::RemoveColumn,
            Raw::IncludeColumn {} => Action::IncludeColumn,
            Raw::ConvertLowercase {} => Action::Lowercase,
            Raw::ConvertUppercase {} => Action::Uppercase,
            Raw::AddPrefix { value } => Action::ReplacePrefix {
                old: none(),
                new: value,
            },
            Raw::RemovePrefix { value } => Action::ReplacePrefix {
                old: value,
                new: none(),
            },
            Raw::ReplacePrefix { value, old_value } => Action::ReplacePrefix {
                old: old_value,
                new: value,
            },
            Raw::AddSuffix { value } => Action::ReplaceSuffix {
                old: none(),
                new: value,
            },
            Raw::RemoveSuffix { value } => Action::ReplaceSuffix {
                old: value,
                new: none(),
            },
            Raw::ReplaceSuffix { value, old_value } => Action::ReplaceSuffix {
                old: old_value,
                new: value,
            },
            Raw::AddBeforeImageColumns { before_image_def } => Action::AddBeforeImage(before_image_def),
            Raw::ChangeDataType { data_type } if data_type.is_text() || data_type.name == "datetime" => {
                Action::ChangeType(data_type)
            }
            Raw::ChangeDataType { .. } => return Err("a type can be changed only to a string or to datetime".into()),
            Raw::AddColumn {
                value,
                expression,
                data_type,
            } => Action::AddColumn(AddedColumn::new(value, &expression, data_type)?),
        };
        let adds = matches!(action, Action::AddBeforeImage(_) | Action::AddColumn(_));
        let is_for_columns = adds
            || matches!(
                action,
                Action::RemoveColumn | Action::IncludeColumn | Action::ChangeType(_)
            );
        if is_for_columns && target != Target::Column {
            return Err("its rule-action needs \"rule-target\": \"column\"".into());
        }
        if target == Target::Column && locator.column_name.is_none() && !adds {
            return Err("its object-locator needs a column-name".into());
        }
        if target == Target::Schema {
            locator.table_name = None;
        }
        Ok(Self {
            target,
            locator,
            action,
        })
    }
}

impl Action {
    pub fn rename(&self, name: String) -> String {
        match self {
            Self::Rename(new) => new.clone(),
            Self::Lowercase => name.to_lowercase(),
            Self::Uppercase => name.to_uppercase(),
            Self::ReplacePrefix { old, new } => name
                .strip_prefix(old)
                .map(|rest| format!("{new}{rest}"))
                .unwrap_or(name),
            Self::ReplaceSuffix { old, new } => name
                .strip_suffix(old)
                .map(|rest| format!("{rest}{new}"))
                .unwrap_or(name),
            Self::RemoveColumn
            | Self::IncludeColumn
            | Self::AddBeforeImage(_)
            | Self::AddColumn(_)
            | Self::ChangeType(_) => name,
        }
    }
}

/// A column filter says which columns a before image holds.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ColumnFilter {
    #[default]
    PkOnly,
    NonLob,
    All,
}
