//! A task's writer finds the fields for its source's columns here, and asks for a repair when a change needs one.

use std::sync::Arc;

use tailrace_change::{Error, ErrorKind, TableName, TableSchema};

use super::pending_files::PlanItem;
use super::{Split, TaskWriter};
use crate::config::Mode;
use crate::error::TableError;
use crate::routing::TableRoute;
use crate::schema::names::is_secondary;
use crate::schema::{Binding, ColumnLineage, Layout, Mapping};

impl TaskWriter {
    /// This method brings every table that the source feeds up to date, after which its DDL can be forgotten.
    pub(super) async fn bind_all(&mut self, source: &TableSchema, routes: &[TableRoute]) -> Result<(), TableError> {
        let lineage = self.state.table(&source.name).lineage.clone();
        let mut layouts = Vec::new();
        for target in self.targets(&source.name, routes) {
            layouts.push(self.bind(source, &target, &lineage, false).await?);
        }
        for layout in &layouts {
            self.adopt(source, layout, !lineage.is_empty());
        }
        self.state.table(&source.name).lineage = ColumnLineage::default();
        Ok(())
    }

    pub(super) async fn bind(
        &mut self,
        source: &TableSchema,
        target: &TableName,
        lineage: &ColumnLineage,
        keeps_required: bool,
    ) -> Result<Arc<Layout>, TableError> {
        let found = self.layout_of(source, target, lineage, keeps_required).await;
        let (layout, previous) = self.shared.classify_failure(target, found).await?;
        if let Some(previous) = previous {
            self.mappings.keep(&source.name, target, previous);
        }
        self.shared.require_storable(&layout).await?;
        self.record_target(source, &layout).await?;
        Ok(layout)
    }

    /// This method returns the layout, and the shard's mapping from which it follows.
    pub(super) async fn layout_of(
        &self,
        source: &TableSchema,
        target: &TableName,
        lineage: &ColumnLineage,
        keeps_required: bool,
    ) -> Result<(Arc<Layout>, Option<Arc<Mapping>>), TableError> {
        let binding = Binding {
            warehouse: &self.shared.warehouse,
            target,
            source,
            lineage,
            previous: None,
            is_alone: self.is_alone(source),
            keeps_required,
        };
        let previous = if is_mapped(source) {
            self.mappings
                .previous(&self.shared, &self.token.shard, &binding)
                .await?
        } else {
            None
        };
        let binding = Binding {
            previous: previous.as_deref(),
            ..binding
        };
        Ok((self.shared.layout_cache.layout(&binding).await?, previous))
    }

    /// This method says whether no other shard or table can feed the source's targets.
    fn is_alone(&self, source: &TableSchema) -> bool {
        self.shared.plans.committer_role().shard_count == 1
            && !self.shared.warehouse.router.merges()
            && source.shard.is_none()
    }

    /// The shard's rows are stored by this layout's mapping from now on.
    pub(super) fn adopt(&mut self, source: &TableSchema, layout: &Layout, follows_ddl: bool) {
        if !is_mapped(source) {
            return;
        }
        self.splits.set_dormant(false, |table| *table == source.name);
        let is_new = self.mappings.set(&source.name, layout);
        if (is_new || follows_ddl)
            && let Some(cause) = layout.repair
        {
            self.repairs.push((source.name.clone(), cause));
        }
        if !is_new {
            return;
        }
        match self.shared.warehouse.config.mode {
            Mode::Upsert if self.is_alone(source) => {}
            Mode::Upsert => self.record_splits(source, layout),
            Mode::Append => self.warn_of_secondary_fields(source, layout),
        }
        let name = layout.name.clone();
        let shard = self.token.shard.clone();
        let mapping = layout.mapping.clone();
        self.reports.push(PlanItem::Mapped {
            name,
            shard,
            source: source.name.to_string(),
            mapping,
        });
    }

    fn record_splits(&self, source: &TableSchema, layout: &Layout) {
        let split = |(column, field): &(String, i32)| Split {
            source: source.name.clone(),
            target: layout.name.clone(),
            column: column.clone(),
            field: *field,
            is_dormant: false,
        };
        self.splits
            .edit(|splits| splits.extend(layout.secondary_fields.iter().map(split)));
    }

    fn warn_of_secondary_fields(&self, source: &TableSchema, layout: &Layout) {
        for (column, bound) in layout.mapping.columns.iter().zip(&layout.rows.bound) {
            if is_secondary(&bound.field, &column.name) {
                let name = &column.name;
                let table = &source.name;
                let field = &bound.field.name;
                let target = &layout.name;
                self.progress.warn_of_event(Error::new(
                    ErrorKind::Blocked,
                    format!(
                        "column {name} of {table} lands in field {field} of {target}, since another field has its name"
                    ),
                    "Give the column one type on every shard, and in every table that is routed there.",
                ));
            }
        }
    }
}

/// A log's marker has no columns, and records from a topic show no DDL, so their fields are found by name.
fn is_mapped(source: &TableSchema) -> bool {
    !source.columns.is_empty() && source.shard.is_none()
}
