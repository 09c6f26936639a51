//! These functions build the items of a purge's result.

use crate::PurgeItem;

impl PurgeItem {
    pub const REMOVED: &str = "removed";
    pub const WOULD_REMOVE: &str = "would_remove";
    pub const KEPT: &str = "kept";
    pub const LEFT: &str = "left";

    pub fn removed(what: impl Into<String>, count: u64) -> Self {
        Self {
            outcome: Self::REMOVED.into(),
            what: what.into(),
            count: Some(count),
            ..Self::default()
        }
    }

    pub fn kept(what: impl Into<String>, why: impl Into<String>) -> Self {
        Self {
            outcome: Self::KEPT.into(),
            what: what.into(),
            why: Some(why.into()),
            ..Self::default()
        }
    }

    pub fn left(what: impl Into<String>, why: String, fix: Option<String>) -> Self {
        Self {
            outcome: Self::LEFT.into(),
            fix,
            ..Self::kept(what, why)
        }
    }
}
