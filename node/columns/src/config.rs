//! Every sink takes these keys of `[format]`.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_settings::Secret;

use crate::ColumnPattern;

const MAX_MASK_LENGTH: usize = 10_000;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RulesConfig {
    pub columns: Option<Vec<ColumnPattern>>,
    pub exclude_columns: Vec<ColumnPattern>,
    pub mask: Vec<LengthRule>,
    pub truncate: Vec<LengthRule>,
    pub hash: Vec<HashRule>,
    /// These patterns may match no column.
    pub optional_columns: Vec<String>,
    /// These columns take no rule over from another column or table.
    pub revealed_columns: Vec<ColumnPattern>,
}

/// This macro declares a format's settings with the keys of [`RulesConfig`] between two groups of its own, and a method
/// `rules` that returns those keys. `#[serde(flatten)]` cannot do this, since it loses the errors for unknown keys and
/// their lines.
#[macro_export]
macro_rules! config_with_rules {
    ($(#[$attribute:meta])* pub struct $name:ident { $($before:tt)* } + RulesConfig + { $($after:tt)* }) => {
        $(#[$attribute])*
        pub struct $name {
            $($before)*
            columns: Option<Vec<$crate::ColumnPattern>>,
            exclude_columns: Vec<$crate::ColumnPattern>,
            mask: Vec<$crate::LengthRule>,
            truncate: Vec<$crate::LengthRule>,
            pub(crate) hash: Vec<$crate::HashRule>,
            optional_columns: Vec<String>,
            revealed_columns: Vec<$crate::ColumnPattern>,
            $($after)*
        }

        impl $name {
            pub(crate) fn rules(&self) -> $crate::RulesConfig {
                $crate::RulesConfig {
                    columns: self.columns.clone(),
                    exclude_columns: self.exclude_columns.clone(),
                    mask: self.mask.clone(),
                    truncate: self.truncate.clone(),
                    hash: self.hash.clone(),
                    optional_columns: self.optional_columns.clone(),
                    revealed_columns: self.revealed_columns.clone(),
                }
            }
        }
    };
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LengthRule {
    pub columns: Vec<ColumnPattern>,
    pub length: usize,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HashRule {
    pub columns: Vec<ColumnPattern>,
    pub salt: Secret,
    #[serde(default)]
    pub algorithm: Algorithm,
    #[serde(default)]
    pub input: HashInput,
    pub length: Option<NonZeroUsize>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    Sha224,
    #[default]
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HashInput {
    #[default]
    Utf8,
    /// The string is hashed as Java serialises it, which Debezium's first kind of hash does too.
    Java,
}

impl RulesConfig {
    pub fn validate(&self) -> Result<(), String> {
        if self.mask.iter().any(|rule| rule.length > MAX_MASK_LENGTH) {
            return Err(format!("format.mask.length must be at most {MAX_MASK_LENGTH}"));
        }
        let lists = [
            ("columns", self.columns.as_ref().is_some_and(Vec::is_empty)),
            ("mask.columns", self.mask.iter().any(|rule| rule.columns.is_empty())),
            (
                "truncate.columns",
                self.truncate.iter().any(|rule| rule.columns.is_empty()),
            ),
            ("hash.columns", self.hash.iter().any(|rule| rule.columns.is_empty())),
        ];
        match lists.iter().find(|(_, is_empty)| *is_empty) {
            Some((setting, _)) => Err(format!("format.{setting} is empty; list at least one")),
            None => Ok(()),
        }
    }
}
