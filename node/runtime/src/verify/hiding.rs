//! This module applies the rules that hide columns as each shard's task does, and keeps hidden values out of the
//! result.

use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use tailrace_change::Result;
use tailrace_columns::ColumnMasker;
use tailrace_connector::{Checkpointer, ShardTable};
use tailrace_proto::TableVerdict;

use super::{SHARDS_AT_ONCE, Verification};

/// Each shard has a masker. A pipeline without rules has none.
pub type Maskers = HashMap<String, ColumnMasker>;

impl Verification {
    /// This method returns maskers that each know what its task knew at the checkpoint.
    pub(super) async fn maskers(&self, checkpoints: &HashMap<String, String>) -> Result<Maskers> {
        if self.pipeline.columns.rules.is_empty() {
            return Ok(Maskers::new());
        }
        let maskers = stream::iter(self.shards.clone()).map(|(name, shard)| async move {
            let resumed = Checkpointer::resume(checkpoints.get(&name).map(String::as_str), None)?;
            let stored = resumed.checkpointer.memory().columns.clone();
            let mut masker = ColumnMasker::resume(self.pipeline.columns.clone(), stored.as_ref())?;
            let tables = self.pipeline.source.build(&name).columns(&shard.hosts).await;
            let tables = tables.map_err(|error| error.context(format_args!("shard {name}")))?;
            masker.survey(&tables.unwrap_or_default());
            Ok((name, masker))
        });
        maskers.buffer_unordered(SHARDS_AT_ONCE).boxed().try_collect().await
    }

    /// This method returns the parts as the sink gets them, and the tables whose keys may have held a hidden column in
    /// the clear.
    pub(super) fn mask(&self, mut parts: Vec<ShardTable>, mut maskers: Maskers) -> (Vec<ShardTable>, HashSet<String>) {
        let shows_keys = self
            .pipeline
            .format
            .as_ref()
            .is_some_and(|format| format.unmasks_keys());
        let mut hidden_keys = HashSet::new();
        for part in &mut parts {
            let Some(masker) = maskers.get_mut(&part.shard) else {
                continue;
            };
            if masker.may_hide_keys(&part.table) && !shows_keys {
                hidden_keys.insert(part.table.name.to_string());
            }
            part.table = masker.table(&part.table);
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
