//! After a refusal each table's changes are sent apart, and halved until one row is left. The table is then mended so
//! that it takes the row, or else it stops.

use std::sync::Arc;

use tailrace_change::{Error, ErrorKind, Extent, Result, Row, TableStates};
use tailrace_connector::blocking_row;

use super::script::{Script, equalities, literal, text_of, value};
use super::{Entry, Gathered, Group, Item, Mode, Stopped, Work, run};
use crate::layout::{Layout, SHARD_COLUMN};
use crate::schema::Catalog;
use crate::server::{Refusal, RefusalKind};
use crate::session::Step;

/// These are tried in turn for one row.
#[derive(Clone, Copy)]
enum Remedy {
    Describe,
    Align,
    Evict,
    Loosen,
}

pub async fn apply_apart(gathered: &Gathered, catalog: &mut Catalog, states: &TableStates) -> Result<Vec<Stopped>> {
    let mut stopped = Vec::<Stopped>::new();
    for group in &gathered.groups {
        let (table, entries) = (&group.layout.schema.name, group.work.entries());
        let mut done = 0;
        if !stopped.iter().any(|it| it.table == *table) {
            let mut recovery = Recovery {
                gathered,
                catalog,
                states,
                layout: group.layout.clone(),
                done: 0,
            };
            let outcome = recovery.apply(group).await?;
            done = recovery.done;
            stopped.extend(outcome.err().map(|why| Stopped {
                table: table.clone(),
                why,
                changes: Vec::new(),
            }));
        }
        if let Some(stopped) = stopped.iter_mut().find(|it| it.table == *table) {
            let change = |entry: &Entry| {
                (
                    gathered.batches[entry.batch as usize].clone(),
                    *gathered.item(*entry).change,
                )
            };
            stopped.changes.extend(entries[done..].iter().map(change));
        }
    }
    Ok(stopped)
}

/// An operator can skip the row if a replay or a repair can tell it from the others.
fn blocked_by(item: Item, why: Error) -> Error {
    let blocker = blocking_row(item.batch, item.change, None);
    Error {
        blocker: blocker
            .filter(|it| it.extent == Extent::Record || it.key.is_some())
            .map(Box::new),
        ..why
    }
}

struct Recovery<'a> {
    gathered: &'a Gathered,
    catalog: &'a mut Catalog,
    states: &'a TableStates,
    layout: Arc<Layout>,
    /// This many of the group's changes have been applied.
    done: usize,
}

impl Recovery<'_> {
    async fn apply(&mut self, group: &Group) -> Result<Result<(), Error>> {
        let mut parts = vec![group.work.entries()];
        while let Some(part) = parts.pop() {
            match self.attempt(&group.work, part).await? {
                Ok(()) => {}
                // A table that is not there has no rows to delete.
                Err(refusal) if part.is_empty() && refusal.kind == RefusalKind::Missing => {}
                Err(refusal) if part.is_empty() => return Ok(Err(self.explain(&refusal, None))),
                Err(_) if part.len() > 1 => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                    continue;
                }
                Err(refusal) => {
                    if let Err(why) = self.mend(&group.work, part, refusal).await? {
                        return Ok(Err(why));
                    }
                }
            }
            self.done += part.len();
        }
        Ok(Ok(()))
    }

    async fn attempt(&mut self, work: &Work, entries: &[Entry]) -> Result<Result<(), Refusal>> {
        match self.attempt_in(Mode::Fast, work, entries).await? {
            Err(refusal) if refusal.kind == RefusalKind::Duplicate || matches!(work, Work::Cascading(_)) => {
                self.attempt_in(Mode::Careful, work, entries).await
            }
            outcome => Ok(outcome),
        }
    }

    async fn attempt_in(&mut self, mode: Mode, work: &Work, entries: &[Entry]) -> Result<Result<(), Refusal>> {
        let mut script = Script::default();
        match self.gathered.write(&mut script, &self.layout, work, entries, mode)? {
            Ok(()) => run(self.catalog, script).await,
            refused => Ok(refused),
        }
    }

    async fn mend(&mut self, work: &Work, entry: &[Entry], mut refusal: Refusal) -> Result<Result<(), Error>> {
        let item = self.gathered.item(entry[0]);
        let Some(row) = item.batch.after(item.change).or(item.batch.old_key(item.change)) else {
            return Ok(Err(self.explain(&refusal, None)));
        };
        if refusal.kind == RefusalKind::Duplicate
            && let Some(why) = self.collision(row).await?
        {
            return Ok(Err(blocked_by(item, why)));
        }
        // A row may break several constraints, and the target names one at a time.
        let in_turn = std::iter::repeat_n([Remedy::Evict, Remedy::Loosen], self.layout.fields.len() + 2).flatten();
        for remedy in [Remedy::Describe, Remedy::Align].into_iter().chain(in_turn) {
            let (schema, states) = (self.layout.schema.clone(), self.states);
            let layout = match remedy {
                Remedy::Describe => self.catalog.fit_again(&schema, states).await?,
                Remedy::Align => self.catalog.align_for_row(&schema, states).await?,
                Remedy::Evict if refusal.kind == RefusalKind::Duplicate && self.evict(item, row).await? => {
                    Ok(self.layout.clone())
                }
                Remedy::Evict => continue,
                Remedy::Loosen => {
                    self.find_column(&mut refusal, row).await?;
                    if !self.catalog.loosen(&self.layout, &refusal).await? {
                        break;
                    }
                    self.catalog.fit_again(&schema, states).await?
                }
            };
            match layout {
                Ok(layout) => self.layout = layout,
                Err(why) => return Ok(Err(why)),
            }
            match self.attempt(work, entry).await? {
                Ok(()) => return Ok(Ok(())),
                Err(next) => refusal = next,
            }
        }
        Ok(Err(blocked_by(item, self.explain(&refusal, Some(row)))))
    }

    /// This method returns an error if another shard has a row with this key.
    async fn collision(&mut self, row: Row<'_>) -> Result<Option<Error>> {
        let layout = &self.layout;
        let (Some(shard), false, Ok(key)) = (&layout.shard, layout.can_upsert, equalities(layout, row, layout.key()))
        else {
            return Ok(None);
        };
        let query = format!(
            "SELECT {SHARD_COLUMN} FROM {} WHERE {key} AND {SHARD_COLUMN} <> {shard} LIMIT 1",
            layout.table
        );
        let other = if key.is_empty() {
            String::new()
        } else {
            self.catalog.session.server.value(&query).await?
        };
        let cause = format!(
            "shards {other} and {} both have a row with key {}",
            layout.place.shard,
            self.key_of(row)
        );
        let fix = "Make the keys differ, or set sink.shard_column = \"key\" and add `_shard` to the target's keys.";
        Ok((!other.is_empty()).then(|| Error::new(ErrorKind::Unsupported, cause, fix)))
    }

    /// This method deletes the rows that stand in this one's way in a unique key which the source has too. The source
    /// cannot hold both, so they are stale, and a repair follows.
    async fn evict(&mut self, item: Item<'_>, row: Row<'_>) -> Result<bool> {
        let layout = self.layout.clone();
        let own = item.batch.old_key(item.change).unwrap_or(row);
        let Ok(own_key) = equalities(&layout, own, layout.key()) else {
            return Ok(false);
        };
        let mut steps = Vec::new();
        for columns in self.catalog.source_uniques(&layout.schema).await? {
            let field = |name: &String| layout.fields.iter().position(|field| field.name == *name);
            let fields: Option<Vec<usize>> = columns.iter().map(field).collect();
            if let Some(Ok(condition)) = fields.map(|fields| equalities(&layout, row, &fields)) {
                let others = if own_key.is_empty() {
                    String::new()
                } else {
                    format!(" AND NOT ({own_key})")
                };
                steps.push(Step::Statement(format!(
                    "DELETE FROM {} WHERE {}{others}",
                    layout.table,
                    layout.of_shard(&condition)
                )));
            }
        }
        let has_evicted = self
            .catalog
            .session
            .attempt(&steps)
            .await?
            .is_ok_and(|counts| counts.iter().any(|count| *count > 0));
        if has_evicted {
            self.catalog.repair(&layout.schema.name);
        }
        Ok(has_evicted)
    }

    /// PostgreSQL does not say which value does not fit, so each is tried by itself.
    async fn find_column(&mut self, refusal: &mut Refusal, row: Row<'_>) -> Result<()> {
        let layout = self.layout.clone();
        if refusal.column.is_some() || refusal.kind != RefusalKind::Value || !layout.dialect.is_postgres() {
            return Ok(());
        }
        for index in layout.written.iter().copied() {
            let (field, Ok(literal)) = (&layout.fields[index], literal(&layout, row, index)) else {
                continue;
            };
            let probe = format!(
                "SELECT CAST({literal} AS {}) IS NULL",
                field.type_sql.split(" COLLATE ").next().unwrap_or_default()
            );
            if self.catalog.session.attempt(&[Step::Statement(probe)]).await?.is_err() {
                refusal.column = Some(field.name.clone());
                break;
            }
        }
        Ok(())
    }

    fn key_of(&self, row: Row) -> String {
        let layout = &self.layout;
        let text = |field: &usize| match text_of(layout, row, *field, &mut String::new()) {
            Ok(text) => text.map(|text| text.chars().take(100).collect()),
            Err(_) => Some(format!("{:.100}", format!("{:?}", value(layout, row, *field)))),
        };
        let texts: Vec<Option<String>> = layout.key().iter().map(text).collect();
        layout.show_key(texts.iter().map(Option::as_deref))
    }

    fn explain(&self, refusal: &Refusal, row: Option<Row>) -> Error {
        let table = &self.layout.place.table;
        let row = match row {
            Some(row) if !self.layout.key().is_empty() => format!("the row with key {}", self.key_of(row)),
            Some(_) => "a row, which has no key".into(),
            None => "to delete rows".into(),
        };
        let subject = refusal
            .column
            .as_ref()
            .map_or(String::new(), |column| format!("column {column} of "));
        Error::new(
            ErrorKind::Unsupported,
            format!("{subject}{table} in the target refuses {row}: {}", refusal.reason),
            "Alter the target's table so that it takes the row, or change the row at the source.",
        )
    }
}
