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
            /// Only columns that match these patterns are sent. A pattern is `database.table.column`, where `*` is any
            /// text, or a `/regular expression/`.
            columns: Option<Vec<$crate::ColumnPattern>>,
            /// Columns that match these patterns are left out.
            exclude_columns: Vec<$crate::ColumnPattern>,
            /// Each entry replaces text, even NULL, with asterisks.
            mask: Vec<$crate::LengthRule>,
            /// Each entry shortens text and binary values.
            truncate: Vec<$crate::LengthRule>,
            /// Each entry replaces text with its salted hash, in hex.
            pub(crate) hash: Vec<$crate::HashRule>,
            /// A rule's pattern must match a column unless it is repeated here.
            optional_columns: Vec<String>,
            /// These columns inherit no rule through a rename or a generated column.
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
    /// The rule applies to columns that match these patterns.
    pub columns: Vec<ColumnPattern>,
    /// A mask has this many asterisks, and a truncated value keeps this many characters.
    pub length: usize,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HashRule {
    /// The rule applies to columns that match these patterns.
    pub columns: Vec<ColumnPattern>,
    /// This is hashed with each value.
    pub salt: Secret,
    /// This algorithm makes the hash.
    #[serde(default)]
    pub algorithm: Algorithm,
    /// `"utf8"` gives the hashes of Debezium's `column.mask.hash.v2`, and `"java"` those of `column.mask.hash`.
    #[serde(default)]
    pub input: HashInput,
    /// The hash is cut to this many characters.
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
