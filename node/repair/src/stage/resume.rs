//! Before its first batch, an attempt starts the repairs that its checkpoint and its writer call for.

use std::collections::HashSet;

use tailrace_change::{Cause, Result};
use tailrace_connector::{Checkpointer, SinkWriter, StartMode};

use super::StageSetup;
use crate::triggers::{self, Triggers};

pub(super) struct Resumption<'a> {
    pub setup: &'a StageSetup,
    pub triggers: &'a Triggers,
    pub writer: &'a mut dyn SinkWriter,
    pub checkpointer: &'a mut Checkpointer,
}

impl Resumption<'_> {
    /// `has_jumped` says that the sink may have missed changes, as when the task goes on from another position.
    pub async fn update_states(mut self, position: Option<&str>, has_jumped: bool) -> Result<()> {
        let source = &self.setup.source;
        if let Some(position) = position {
            crate::migration::adopt_dropped_names(position, self.checkpointer);
        }
        self.writer.keep_only(&|table| source.selects(table));
        let will_copy = position.is_none() && source.start_mode() == StartMode::Copy;
        if self.writer.is_new_to_tables() && !will_copy {
            self.adopt_tables().await?;
        }
        self.forget_excluded_tables();
        let has_new_keys = self.store_key_layout();
        if (has_jumped || has_new_keys) && !self.setup.task.requirements.events_only {
            self.repair_every_table(has_jumped, has_new_keys).await?;
        }
        for table in self.writer.lost_tables().iter().filter(|table| source.selects(table)) {
            self.triggers.trigger(self.checkpointer, table, Cause::Gap, &[]);
        }
        Ok(())
    }

    async fn adopt_tables(&mut self) -> Result<()> {
        let captured = self
            .setup
            .tables()
            .await?
            .iter()
            .map(|table| table.name.clone())
            .collect();
        for table in self.writer.adopt_tables(captured).await? {
            self.triggers.trigger(self.checkpointer, &table, Cause::Gap, &[]);
        }
        Ok(())
    }

    fn forget_excluded_tables(&mut self) {
        let names = self.checkpointer.tables.iter().map(|state| state.name.clone());
        let excluded: Vec<_> = names.filter(|table| !self.setup.source.selects(table)).collect();
        for table in &excluded {
            self.checkpointer.tables.clear(table);
        }
    }

    /// This method returns whether the writer's layout of keys differs from the one that the checkpoint named.
    fn store_key_layout(&mut self) -> bool {
        let layout = self.writer.key_layout();
        let stored = &mut self.checkpointer.memory_mut().keys;
        let has_new_keys = stored.is_some() && layout.is_some() && layout != *stored;
        *stored = layout;
        has_new_keys
    }

    async fn repair_every_table(&mut self, has_jumped: bool, has_new_keys: bool) -> Result<()> {
        let tables = self.setup.tables().await?;
        for table in &tables {
            if has_jumped {
                self.triggers.trigger(self.checkpointer, &table.name, Cause::Gap, &[]);
            }
            if has_new_keys {
                self.triggers
                    .trigger(self.checkpointer, &table.name, Cause::NewKeys, &[]);
            }
        }
        if has_jumped && self.setup.source.table_source().is_some() {
            // The statement that dropped a table may lie in the part of the log that was passed over.
            let present: HashSet<_> = tables.iter().map(|table| &table.name).collect();
            for gone in self
                .writer
                .written_tables()
                .iter()
                .filter(|table| !present.contains(table))
            {
                triggers::dropped(self.checkpointer, gone);
            }
            self.writer.keep_only(&|table| present.contains(table));
        }
        Ok(())
    }
}
