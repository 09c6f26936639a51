//! This module runs the DDL of a fitting.

use std::collections::HashSet;

use tailrace_change::{Cause, Error, Result, TableStates};

use super::Catalog;
use super::alignment::{Alteration, Depth};
use super::ddl::{Ddl, Way};
use super::design::Design;
use super::fitting::{ALTER_IT, Fitting, Occasion, stop};
use crate::server::{Refusal, RefusalKind};

/// An alteration that is refused may work after the others.
const PASSES: usize = 3;

impl Catalog {
    /// This method returns whether the table is to be looked at again, since another shard may have changed it.
    pub(super) async fn make_way(&mut self, fitting: &mut Fitting<'_>) -> Result<bool> {
        self.session
            .make_way_for_ddl(fitting.occasion != Occasion::Rows)
            .await?;
        let must_wait = fitting.is_shared && !fitting.is_locked;
        if must_wait {
            self.take_turn(fitting).await?;
        }
        Ok(must_wait)
    }

    pub(super) async fn take_turn(&mut self, fitting: &mut Fitting<'_>) -> Result<()> {
        fitting.is_locked = true;
        self.session.lock_table(&fitting.place.table).await?;
        fitting.others = self
            .records
            .of_other_shards(&self.session, &fitting.place, &self.key_space)
            .await?;
        fitting.present = self.session.server.describe(&fitting.place.table).await?;
        Ok(())
    }

    /// This method returns whether this writer has made the table.
    pub(super) async fn create(&mut self, fitting: &mut Fitting<'_>, design: &Design) -> Result<Result<bool, Error>> {
        self.make_way(fitting).await?;
        let (table, record) = (&fitting.place.table, &mut fitting.record);
        if record.is_known() && !record.is_dropped {
            self.report_difference(&record.source, "it was dropped there, and has been made again");
            record.needs_repair = true;
        }
        if fitting.present.exists() {
            return Ok(Ok(false));
        }
        record.is_managed = true;
        record.columns.clear();
        record.constraints.clear();
        self.records.store_now(&self.session, &fitting.place, record).await?;
        self.session.prepare(&design.prerequisites).await?;
        let ddl = Ddl {
            dialect: self.session.dialect,
            table,
        };
        let ways = ddl.create(design);
        let mut outcome = self.take_a_way(&ways[..1]).await?;
        if outcome.is_err() {
            self.session.forget_prepared();
            self.session.prepare(&design.prerequisites).await?;
            outcome = self.take_a_way(&ways).await?;
        }
        if let Err(refusal) = outcome {
            record.is_managed = false;
            return Ok(Err(stop(
                format!("the target refuses to make {table}: {}", refusal.reason),
                "Make the table there yourself.",
            )));
        }
        tracing::info!("made table {table} in the target");
        fitting.present = self.session.server.describe(table).await?;
        let made = fitting.present.constraints.iter().filter(|it| !it.name.is_empty());
        let made = made.filter_map(|it| design.constraints.iter().find(|wanted| wanted.name == it.name));
        record
            .constraints
            .extend(made.map(|it| (it.name.clone(), it.signature())));
        Ok(Ok(true))
    }

    pub(super) async fn align(
        &mut self,
        fitting: &mut Fitting<'_>,
        design: &Design,
        states: &TableStates,
    ) -> Result<Result<(), Error>> {
        let state = states.get(&fitting.schema.name);
        let is_repaired = |column: &str| state.is_some_and(|state| state.columns.contains(&column.to_lowercase()));
        let (mut done, mut refused) = (HashSet::new(), Vec::new());
        let (mut pass, mut has_advanced) = (0, true);
        while pass <= PASSES {
            let alignment = self.alignment(fitting, design, &is_repaired);
            let mut plan = if has_advanced && pass < PASSES {
                alignment.plan()
            } else {
                Vec::new()
            };
            // On MySQL an alteration would undo the open transaction, again and again if it is refused.
            let is_costly =
                fitting.depth == Depth::Rows && self.session.is_open() && !self.session.dialect.is_postgres();
            plan.retain(|it| !done.contains(&it.ways) && (it.is_needed || !is_costly));
            if plan.is_empty() {
                refused.retain(|_| !has_advanced || pass == PASSES);
                plan.extend(alignment.lookup_index());
                pass = PASSES;
            }
            if plan.is_empty() {
                break;
            }
            if self.make_way(fitting).await? {
                (pass, has_advanced) = (0, true);
                continue;
            }
            refused.retain(|_| pass == PASSES);
            (pass, has_advanced) = (pass + 1, false);
            for alteration in plan {
                match self.alter(fitting, &alteration).await? {
                    Ok(()) => has_advanced |= done.insert(alteration.ways),
                    Err(refusal) => refused.push((alteration, refusal)),
                }
            }
            let before = std::mem::replace(
                &mut fitting.present,
                self.session.server.describe(&fitting.place.table).await?,
            );
            let is_new = |name: &str| !before.constraints.iter().any(|it| it.name == name);
            let added = design
                .constraints
                .iter()
                .filter(|it| is_new(&it.name) && fitting.present.constraints.iter().any(|own| own.name == it.name));
            fitting
                .record
                .constraints
                .extend(added.map(|it| (it.name.clone(), it.signature())));
        }
        if fitting.depth == Depth::Full {
            fitting.record.is_unaligned = design.is_ahead || !refused.is_empty();
        }
        if design.is_ahead && fitting.occasion == Occasion::Settled && fitting.record.is_managed {
            let cause = format!(
                "{} in the target may lack constraints, since the source's definition does not suit its rows yet",
                fitting.place.table
            );
            self.progress
                .warn_of_event(stop(cause, "Compare the definitions before a switch."));
        }
        for (alteration, refusal) in refused {
            let cause = format!(
                "{} in the target refuses to {}: {}",
                fitting.place.table, alteration.purpose, refusal.reason
            );
            if alteration.is_needed {
                return Ok(Err(stop(cause, ALTER_IT)));
            } else if fitting.occasion == Occasion::Settled
                || fitting.occasion == Occasion::Change && fitting.record.is_whole && state.is_none()
            {
                self.progress
                    .warn_of_event(stop(cause, "Its rows still arrive. Alter it by hand before a switch."));
            }
        }
        Ok(Ok(()))
    }

    async fn alter(&mut self, fitting: &mut Fitting<'_>, alteration: &Alteration) -> Result<Result<(), Refusal>> {
        let mut before = fitting.record.clone();
        before.needs_repair |= alteration.needs_repair;
        before.is_unaligned |= fitting.depth == Depth::Full;
        self.records.store_now(&self.session, &fitting.place, &before).await?;
        let outcome = self.take_a_way(&alteration.ways).await?;
        if outcome.is_ok() {
            tracing::info!(
                "altered {} in the target to {}",
                fitting.place.table,
                alteration.purpose
            );
            if alteration.needs_repair {
                fitting.record.needs_repair = true;
                self.repairs.push((fitting.schema.name.clone(), Cause::Replaced));
            }
        }
        Ok(outcome)
    }

    /// This method returns the refusal of the first way, if all are refused.
    pub(super) async fn take_a_way(&mut self, ways: &[Way]) -> Result<Result<(), Refusal>> {
        let mut first = None;
        for way in ways {
            match self.session.alter(way).await? {
                Ok(()) => return Ok(Ok(())),
                Err(refusal) => first = first.or(Some(refusal)),
            }
        }
        Ok(Err(first.unwrap_or_else(|| {
            Refusal::new(RefusalKind::Other, "Tailrace has not made the table")
        })))
    }
}
