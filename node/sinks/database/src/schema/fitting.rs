//! This module fits one of the target's tables to a version of the source's, and records what it has found.

use std::sync::Arc;

use tailrace_change::{Error, ErrorKind, Result, TableDefinition, TableSchema, TableStates};

use super::alignment::{Alignment, Depth};
use super::ddl::Ddl;
use super::design::{Design, Situation};
use super::{Catalog, Fit, Record};
use crate::config::ShardColumn;
use crate::layout::{Layout, Place, SHARD_COLUMN};

pub(super) const ALTER_IT: &str = "Alter the table in the target yourself.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// The source's table has changed, so the rows before this point have another shape.
    Change,
    /// The table is needed for the first time in this attempt, or has refused a row.
    Rows,
    /// The copies and the repairs are done, so what the target refuses now is worth a warning.
    Settled,
}

/// A fitting is one round of work on one table.
pub(super) struct Fitting<'a> {
    pub schema: &'a Arc<TableSchema>,
    pub place: Place,
    pub record: Record,
    pub others: Vec<(String, Record)>,
    pub present: TableDefinition,
    pub depth: Depth,
    pub occasion: Occasion,
    pub is_shared: bool,
    pub is_locked: bool,
}

pub(super) fn stop(cause: String, fix: &str) -> Error {
    Error::new(ErrorKind::Unsupported, cause, fix)
}

impl Catalog {
    pub async fn fit_for_rows(&mut self, schema: &Arc<TableSchema>, states: &TableStates) -> Fit {
        let has_changed = self.layouts.contains_key(&self.place_of(schema));
        self.fit(
            schema,
            Depth::Rows,
            if has_changed { Occasion::Change } else { Occasion::Rows },
            states,
        )
        .await
    }

    pub async fn fit_again(&mut self, schema: &Arc<TableSchema>, states: &TableStates) -> Fit {
        self.fit(schema, Depth::Rows, Occasion::Rows, states).await
    }

    /// The source may have changed a constraint or a type before the log says so.
    pub async fn align_for_row(&mut self, schema: &Arc<TableSchema>, states: &TableStates) -> Fit {
        let place = self.place_of(schema);
        let Some(record) = self.records.get(&place) else {
            return self.fit_again(schema, states).await;
        };
        // On MySQL each try begins the attempt again, so there is only one.
        let is_futile = record.is_unaligned && !self.session.dialect.is_postgres();
        self.fit(
            schema,
            if is_futile { Depth::Rows } else { Depth::Full },
            Occasion::Rows,
            states,
        )
        .await
    }

    pub(super) async fn fit(
        &mut self,
        schema: &Arc<TableSchema>,
        depth: Depth,
        occasion: Occasion,
        states: &TableStates,
    ) -> Fit {
        let place = self.place_of(schema);
        self.layouts.remove(&place);
        let mut record = self
            .records
            .get(&place)
            .cloned()
            .unwrap_or_else(|| Record::new(schema.name.clone()));
        if let Some(why) = self.obstacle(schema, &place, &record)? {
            return Ok(Err(why));
        }
        if let Some(cause) = record.refused.take().filter(|_| self.session.is_open()) {
            self.records.put(&place, record);
            return Ok(Err(stop(cause, ALTER_IT)));
        }
        record.source = schema.name.clone();
        let present = match self.described.remove(&place.table) {
            Some(present) => present,
            None => self.session.server.describe(&place.table).await?,
        };
        let is_alone = !self.shares_target && self.shard_column == ShardColumn::None;
        let others = if is_alone {
            Vec::new()
        } else {
            self.records
                .of_other_shards(&self.session, &place, &self.key_space)
                .await?
        };
        let mut fitting = Fitting {
            schema,
            others,
            present,
            is_shared: self.shard_column != ShardColumn::None || schema.shard.is_some(),
            place,
            record,
            depth,
            occasion,
            is_locked: false,
        };
        // Of shards whose rows name none, the first to take a table must have said so before the next one looks.
        let is_contested = self.shares_target && self.shard_column == ShardColumn::None && !fitting.record.is_known();
        if is_contested {
            self.session.make_way_for_ddl(occasion != Occasion::Rows).await?;
            self.take_turn(&mut fitting).await?;
        }
        let outcome = self.carry_out(&mut fitting, states).await?;
        let Fitting {
            place,
            mut record,
            present,
            is_locked,
            ..
        } = fitting;
        if is_contested {
            self.records.store_now(&self.session, &place, &record).await?;
        }
        if is_locked {
            self.session.unlock_table(&place.table).await?;
        }
        if let (Err(why), Err(_)) = (&outcome, self.session.require_whole()) {
            record.refused = Some(why.cause.clone());
            self.records.store_now(&self.session, &place, &record).await?;
        }
        self.session.require_whole()?;
        record.needs_repair = false;
        self.records.put(&place, record);
        Ok(outcome.map(|()| {
            let layout = Arc::new(Layout::new(
                self.session.dialect,
                schema,
                place.clone(),
                self.shard_column,
                &present,
            ));
            self.layouts.insert(place, layout.clone());
            layout
        }))
    }

    fn obstacle(&self, schema: &TableSchema, place: &Place, record: &Record) -> Result<Option<Error>> {
        let Place { table, .. } = place;
        if self.origin.as_ref() == Some(&self.session.server.facts.id) && *table == schema.name {
            let cause = format!("the target is the source, so table {table} would be written into itself");
            return Err(Error::new(
                ErrorKind::Config,
                cause,
                "Correct sink.hosts, or give the tables another place in [sink.schemas].",
            ));
        }
        let columns = || schema.columns.iter().map(|column| &column.name);
        let dialect = self.session.dialect;
        let has_twin = |(at, name): &(usize, &String)| columns().take(*at).any(|other| dialect.is_same(other, name));
        let leave_out = "Rename it at the source, or leave it out of the pipeline.";
        Ok(
            if let Some(name) = columns()
                .chain([&table.database, &table.table])
                .find(|name| !dialect.holds_name(name))
            {
                Some(stop(format!("the name {name} is too long for the target"), leave_out))
            } else if let Some((_, name)) = columns().enumerate().find(has_twin) {
                Some(stop(
                    format!("the target takes column {name} for another that differs only in its case"),
                    leave_out,
                ))
            } else if self.shard_column != ShardColumn::None
                && columns().any(|name| dialect.is_same(name, SHARD_COLUMN))
            {
                Some(stop(
                    format!("it has a column {SHARD_COLUMN}, which the target needs for the shard's name"),
                    leave_out,
                ))
            } else if record.source != schema.name && !record.is_dropped {
                Some(stop(
                    format!("{} is written to {table} already", record.source),
                    "Give each a place of its own in [sink.schemas].",
                ))
            } else {
                None
            },
        )
    }

    async fn carry_out(&mut self, fitting: &mut Fitting<'_>, states: &TableStates) -> Result<Result<(), Error>> {
        let (schema, table) = (fitting.schema, fitting.place.table.clone());
        if let (ShardColumn::None, Some((other, _))) = (
            self.shard_column,
            fitting.others.iter().find(|(_, it)| it.is_known() && !it.is_dropped),
        ) {
            let cause = format!("shard {other} writes to {table} too, and its rows name no shard");
            return Ok(Err(stop(
                cause,
                "Set sink.shard_column, or give each shard a target in [sink.shards].",
            )));
        }
        let is_new_key =
            fitting.record.is_known() && fitting.record.key != crate::layout::key_names(schema, self.shard_column);
        let lacks_shards = self.shard_column != ShardColumn::None && fitting.present.column(SHARD_COLUMN).is_none();
        if is_new_key || lacks_shards || !fitting.present.exists() {
            fitting.depth = Depth::Full;
        }
        let mut design = self.design(fitting, None);
        if fitting.depth == Depth::Full || !self.alignment(fitting, &design, &|_| false).plan().is_empty() {
            design = self.design(fitting, self.definition(&schema.name).await?.as_ref());
        }
        if fitting.depth == Depth::Full
            && self.session.dialect.is_postgres()
            && (fitting.record.is_managed || !fitting.present.exists())
        {
            self.session.prepare(&design.prerequisites).await?;
        }
        let mut is_created = false;
        if !fitting.present.exists() {
            match self.create(fitting, &design).await? {
                Ok(was_missing) => is_created = was_missing,
                Err(why) => return Ok(Err(why)),
            }
        }
        fitting.record.is_managed |= fitting.others.iter().any(|(_, other)| other.is_managed);
        if let Err(why) = self.align(fitting, &design, states).await? {
            return Ok(Err(why));
        }
        if !fitting.record.is_known() && !is_created && self.holds_rows(fitting).await? {
            fitting.record.may_hold_stale = true;
        }
        self.remember(fitting, &design);
        self.switch_triggers_off(fitting).await
    }

    fn design(&self, fitting: &Fitting, source: Option<&TableDefinition>) -> Design {
        let server = &self.session.server;
        let can_skip_checks = server.facts.skips_triggers || !server.dialect.is_postgres();
        let situation = Situation {
            dialect: server.dialect,
            table: &fitting.place.table,
            shard_column: self.shard_column,
            takes_foreign_keys: can_skip_checks && !fitting.is_shared && self.takes_all_rows(),
        };
        Design::new(situation, fitting.schema, source)
    }

    pub(super) fn alignment<'a>(
        &self,
        fitting: &'a Fitting,
        design: &'a Design,
        is_repaired: &'a (dyn Fn(&str) -> bool + Sync),
    ) -> Alignment<'a> {
        Alignment {
            ddl: Ddl {
                dialect: self.session.dialect,
                table: &fitting.place.table,
            },
            shard: &fitting.place.shard,
            design,
            present: &fitting.present,
            record: &fitting.record,
            others: &fitting.others,
            depth: fitting.depth,
            is_shared: fitting.is_shared,
            is_relayed: fitting.schema.shard.is_some(),
            is_repaired,
        }
    }

    async fn holds_rows(&self, fitting: &Fitting<'_>) -> Result<bool> {
        let layout = Layout::new(
            self.session.dialect,
            fitting.schema,
            fitting.place.clone(),
            self.shard_column,
            &fitting.present,
        );
        let query = format!(
            "SELECT 1 FROM {} WHERE {} LIMIT 1",
            layout.table,
            layout.of_shard("true")
        );
        Ok(self
            .session
            .server
            .run_slow(&query)
            .await?
            .iter()
            .any(|answer| !answer.rows.is_empty()))
    }

    fn remember(&self, fitting: &mut Fitting, design: &Design) {
        let alignment = self.alignment(fitting, design, &|_| false);
        let former = alignment.formers().map(|column| column.name.clone()).collect();
        let counterparts = design
            .constraints
            .iter()
            .filter_map(|it| Some((alignment.counterpart(it)?.name.clone(), it.signature())));
        let counterparts = Vec::from_iter(counterparts);
        let Fitting { record, present, .. } = fitting;
        record.constraints.extend(counterparts);
        record
            .constraints
            .retain(|name, _| !name.is_empty() && present.constraints.iter().any(|it| it.name == *name));
        let columns = design.columns.iter().filter(|it| it.definition.name != SHARD_COLUMN);
        record.columns = columns
            .map(|it| (it.definition.name.clone(), it.mapped_type.clone()))
            .collect();
        (record.former, record.key, record.is_dropped) = (former, design.key.clone(), false);
        if design.lacks_foreign_keys && !fitting.is_shared && record.is_managed {
            let cause = "the target's tables lack the source's foreign keys".to_owned();
            let fix = "Add them before a switch. A target gets them if the pipeline has no filter, and on PostgreSQL if no schema \
                       is renamed and the role may set session_replication_role.";
            self.progress.warn(stop(cause, fix));
        }
    }

    async fn switch_triggers_off(&mut self, fitting: &mut Fitting<'_>) -> Result<Result<(), Error>> {
        let server = &self.session.server;
        if !fitting.present.has_triggers || server.facts.skips_triggers {
            return Ok(Ok(()));
        }
        if server.dialect.is_postgres() {
            let cause = format!(
                "{} in the target has triggers or foreign keys, which the role may not switch off",
                fitting.place.table
            );
            return Ok(Err(stop(
                cause,
                "Run GRANT SET ON PARAMETER session_replication_role TO the role, or make it a superuser.",
            )));
        }
        let unguarded = self.unguarded_triggers(Some(&fitting.place.table)).await?;
        if unguarded.is_empty() {
            return Ok(Ok(()));
        }
        self.make_way(fitting).await?;
        self.guard_triggers(&fitting.place.table).await
    }
}
