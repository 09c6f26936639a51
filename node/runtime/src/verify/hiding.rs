//! This module applies the rules that hide columns as each shard's task does, and keeps hidden values out of the
//! result.

use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use tailrace_change::Result;
use tailrace_columns::Screen;
use tailrace_connector::{Checkpointer, ShardTable};
use tailrace_proto::TableVerdict;

use super::{SHARDS_AT_ONCE, Verification};

/// Each shard has a screen. A pipeline without rules has none.
pub type Screens = HashMap<String, Screen>;

impl Verification {
    /// This method returns screens that each know what its task knew at the checkpoint.
    pub(super) async fn screens(&self, checkpoints: &HashMap<String, String>) -> Result<Screens> {
        if self.pipeline.columns.rules.is_empty() {
            return Ok(Screens::new());
        }
        let screens = stream::iter(self.shards.clone()).map(|(name, shard)| async move {
            let resumed = Checkpointer::resume(checkpoints.get(&name).map(String::as_str), None)?;
            let stored = resumed.checkpointer.memory().columns.clone();
            let mut screen = Screen::resume(self.pipeline.columns.clone(), stored.as_ref())?;
            let tables = self.pipeline.source.build(&name).columns(&shard.hosts).await;
            let tables = tables.map_err(|error| error.context(format_args!("shard {name}")))?;
            screen.survey(&tables.unwrap_or_default());
            Ok((name, screen))
        });
        screens.buffer_unordered(SHARDS_AT_ONCE).boxed().try_collect().await
    }

    /// This method returns the parts as the sink gets them, and the tables whose keys may have held a hidden column in
    /// the clear.
    pub(super) fn screen(
        &self,
        mut parts: Vec<ShardTable>,
        mut screens: Screens,
    ) -> (Vec<ShardTable>, HashSet<String>) {
        let shows_keys = self
            .pipeline
            .format
            .as_ref()
            .is_some_and(|format| format.unmasks_keys());
        let mut hidden_keys = HashSet::new();
        for part in &mut parts {
            let Some(screen) = screens.get_mut(&part.shard) else {
                continue;
            };
            if screen.may_hide_keys(&part.table) && !shows_keys {
                hidden_keys.insert(part.table.name.to_string());
            }
            part.table = screen.table(&part.table);
        }
        (parts, hidden_keys)
    }
}

/// A key that only the sink has may be older than the rule that hides it.
pub fn withhold_stored_keys(verdicts: &mut [TableVerdict], hidden_keys: &HashSet<String>) {
    for verdict in verdicts
        .iter_mut()
        .filter(|verdict| hidden_keys.contains(&verdict.table))
    {
        let is_of_source = |kind: &str| ["missing", "different", "overwritten"].contains(&kind);
        for difference in verdict
            .differences
            .iter_mut()
            .filter(|difference| !is_of_source(&difference.kind))
        {
            difference.key = "(a hidden key)".into();
        }
    }
}
