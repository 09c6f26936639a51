//! Query events: the bounds of transactions, and DDL.

use tailrace_change::{ControlEvent, Op, Result, SchemaChange, TableName, TableSchema};

use super::events::Event;
use super::{BinlogReader, TransactionBuffer};
use crate::decode::Charset;
use crate::executed_set::BinlogPosition;
use crate::schema::{Ddl, table_events};
use crate::sql::{Effect, Statement, without_values};
use crate::table_filter::TableFilter;

const LOG_ROWS: &str = "Keep binlog_format at ROW in every session, and";

pub struct Logged {
    pub statement: Statement,
    thread: u32,
    text: String,
    database: String,
}

impl BinlogReader<'_> {
    pub(super) async fn read_statement(&self, event: &Event) -> Result<Logged> {
        let query = event.query().map_err(|why| self.unreadable("a statement", why))?;
        let thread = query.thread;
        if *query.text == *b"BEGIN" {
            return Ok(Logged { statement: Statement::Begin, thread, text: String::new(), database: String::new() });
        }
        let (dialect, collation) = event.query_context();
        let charset = match collation.filter(|_| !query.text.is_ascii()) {
            Some(id) => Box::pin(self.charsets.by_collation(&self.host, id)).await?,
            None => Charset::Utf8,
        };
        let (text, database) = (charset.to_string(&query.text), Charset::Utf8.to_string(query.database));
        Ok(Logged { statement: Statement::read(&text, &database, dialect, self.fold_names), thread, text, database })
    }

    pub(super) async fn statement(&mut self, event: &Event) -> Result<()> {
        let Logged { statement, thread, text, database } = self.read_statement(event).await?;
        let sender = self.sender;
        let open = self.transaction()?;
        open.thread = Some(thread);
        match statement {
            Statement::Begin => (open.has_begun, open.events) = (true, Some(0)),
            Statement::XaStart => (open.has_begun, open.held) = (true, Some(TransactionBuffer::new(sender))),
            Statement::Commit => return self.commit().await,
            Statement::Rollback => return self.roll_back(),
            _ if open.is_repeat || open.is_tentative => {}
            Statement::Savepoint(name) => {
                open.held.get_or_insert_with(|| TransactionBuffer::new(sender)).set_savepoint(&name)
            }
            Statement::RollbackTo(name) => {
                if !open.held.as_mut().is_some_and(|held| held.roll_back_to(&name)) {
                    return Err(self.stop("ROLLBACK TO names a savepoint that was not logged", "To go on,"));
                }
            }
            Statement::XaEnd(xid) => open.xid = Some(xid),
            Statement::XaCommit(xid) => Box::pin(self.xa_commit(&xid, event.offset)).await?,
            Statement::XaRollback(xid) => self.xa_forget(&xid),
            Statement::Writes(tables) => {
                if let Some(table) = tables.iter().find(|table| self.maps.table_filter.contains(table)) {
                    return Err(
                        self.stop(&format!("table {table}: a change was logged as a statement, not as rows"), LOG_ROWS)
                    );
                }
            }
            Statement::Call(database) if self.maps.table_filter.touches(&database) => {
                return Err(self.stop(
                    &format!("a stored function of {database} was logged as a statement, not as rows"),
                    LOG_ROWS,
                ));
            }
            Statement::Ddl(effects) => self.ddl(&effects, &text, &database, event),
            Statement::Unknown(names) => {
                let effects = self.tracker().effects_of_unknown(names);
                self.ddl(&effects, &text, &database, event);
            }
            Statement::Trigger(trigger) => self.track(|tracker| tracker.follow_trigger(&trigger)),
            Statement::CreatedView(name) => self.track(|tracker| tracker.follow_view(&name)),
            Statement::Call(_) | Statement::Other => {}
        }
        if self.transaction()?.has_begun { Ok(()) } else { self.end() }
    }

    fn ddl(&mut self, effects: &[Effect], text: &str, database: &str, event: &Event) {
        self.catch_up(&BinlogPosition { file: self.events.log_position.file.clone(), offset: event.offset });
        let dialect = event.query_context().0;
        let creates = effects.iter().any(|effect| matches!(effect, Effect::Created(_)));
        let model = creates.then(|| Statement::model(text, database, dialect, self.fold_names)).flatten();
        let ddl = Ddl { effects, text, dialect, model };
        // The statement may itself bring a table into the selection, or take one out.
        let mut table_filter = self.maps.table_filter.clone();
        self.track(|tracker| tracker.follow(&ddl));
        table_filter.lookalikes.extend(self.maps.table_filter.lookalikes.iter().cloned());
        self.follow_ddl(effects, text);
        if let (Some(open), true) = (&mut self.open, self.sender.task.requirements.table_events) {
            for (table, events) in table_events(&ddl, &table_filter) {
                let origin = open.add_origin(&self.events.log_position.file, event.offset, &mut self.batch);
                open.changes += events.len() as u32;
                self.batch.add_event(ControlEvent::Table { origin, table, events });
            }
        }
        self.note_schema(&ddl, &table_filter, event.offset);
        for effect in effects {
            if let Effect::Truncated(table) = effect
                && table_filter.contains(table)
            {
                self.truncate(table, event.offset);
            }
        }
    }

    fn note_schema(&mut self, ddl: &Ddl, table_filter: &TableFilter, offset: u64) {
        let effects = ddl.effects;
        let (Some(open), true) = (&mut self.open, self.sender.task.requirements.schema_changes) else { return };
        let changes = effects.iter().filter_map(|effect| match effect {
            Effect::Created(name) => Some((SchemaChange::Create, name.clone())),
            Effect::Altered(name) | Effect::Renamed { to: name, .. } => Some((SchemaChange::Alter, name.clone())),
            Effect::Dropped(name) => Some((SchemaChange::Drop, name.clone())),
            _ => None,
        });
        let tables: Vec<_> = changes.filter(|(_, name)| table_filter.contains(name)).collect();
        let other = effects.iter().find_map(|effect| match effect {
            Effect::DroppedDatabase(database) if table_filter.touches(database) => Some(database),
            Effect::Truncated(name) | Effect::Renamed { from: name, .. } if table_filter.contains(name) => {
                Some(&name.database)
            }
            _ => None,
        });
        if let Some(database) = tables.first().map(|(_, name)| &name.database).or(other).cloned() {
            let origin = open.add_origin(&self.events.log_position.file, offset, &mut self.batch);
            let (statement, without_values) = (ddl.text.to_owned(), without_values(ddl.text, ddl.dialect));
            self.batch.add_event(ControlEvent::Schema { origin, database, statement, without_values, tables });
        }
    }

    fn truncate(&mut self, name: &TableName, offset: u64) {
        let table = self.batch.add_table(&TableSchema::new(name.clone(), Vec::new(), Vec::new()));
        if let Some(open) = &mut self.open {
            let change =
                open.first_change(Op::Truncate, table, &self.events.log_position.file, offset, &mut self.batch);
            self.batch.changes.push(change);
        }
    }
}
