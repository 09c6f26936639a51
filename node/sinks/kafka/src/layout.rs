//! This module decides whether a pipeline's keys name their shard.
//!
//! Each checkpoint carries the layout in a header, and the pipeline's newest one counts. So the layout is committed
//! with the first records that have it, every new shard and node finds it, and it is never far from the topic's end.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::Format;
use tailrace_connector::format::{DEFAULT_SHARD_FIELD, ShardKey};

pub const LAYOUT_HEADER: &str = "__tailrace.layout";

const CHOICE: &str = "Set format.shard_key_field = true to put the shard into each key, which sends every row again \
    under its new key; or set it to false if no two shards have a row with the same key.";

/// A checkpoint without the header has the default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyLayout {
    shard_field: Option<String>,
    /// The pipeline's file listed exactly one shard.
    has_one_shard: bool,
}

/// This function says why a pipeline that has had one shard cannot get more before `format.shard_key_field` is set.
pub fn second_shard_refusal() -> Error {
    let cause = "the pipeline has had one shard and gets more, whose rows would replace each other in a topic wherever \
        their keys are equal";
    Error::new(ErrorKind::Config, cause, CHOICE)
}

impl KeyLayout {
    pub fn from_header(header: Option<&[u8]>) -> Result<Self> {
        header
            .map_or(Ok(Self::default()), serde_json::from_slice)
            .map_err(|error| {
                let cause = format!("the layout of keys beside the last checkpoint cannot be read: {error}");
                Error::new(
                    ErrorKind::NewerFormat,
                    cause,
                    "Run the newest release of Tailrace on every node.",
                )
            })
    }

    pub fn to_header(&self) -> Arc<str> {
        serde_json::json!(self).to_string().into()
    }

    /// A pipeline that has no checkpoint passes `None` for `stored`.
    pub fn decide(choice: &ShardKey, has_one_shard: bool, stored: Option<Self>) -> Result<Self> {
        let shard_field = match (choice, stored) {
            (ShardKey::Field(name), _) => Some(name.clone()),
            (ShardKey::Off, _) => None,
            (ShardKey::Unchosen, None) => (!has_one_shard).then(|| DEFAULT_SHARD_FIELD.to_owned()),
            (
                ShardKey::Unchosen,
                Some(Self {
                    shard_field: None,
                    has_one_shard: true,
                }),
            ) if !has_one_shard => {
                return Err(second_shard_refusal());
            }
            (ShardKey::Unchosen, Some(stored)) => stored.shard_field,
        };
        Ok(Self {
            shard_field,
            has_one_shard,
        })
    }

    pub fn names_shard(&self) -> bool {
        self.shard_field.is_some()
    }

    pub fn apply_to(&self, format: &Arc<dyn Format>) -> Arc<dyn Format> {
        let with_field = self
            .shard_field
            .as_deref()
            .and_then(|field| format.with_shard_field(field));
        with_field.unwrap_or_else(|| format.clone())
    }

    /// This method asks for the choice that a pipeline of several shards has never made.
    pub fn undecided_warning(&self, choice: &ShardKey) -> Option<Error> {
        let is_open = *choice == ShardKey::Unchosen && self.shard_field.is_none() && !self.has_one_shard;
        let cause = "the pipeline's shards share their topics and its keys do not name the shard, so rows with equal \
            keys replace each other";
        is_open.then(|| Error::new(ErrorKind::Blocked, cause, CHOICE))
    }
}
