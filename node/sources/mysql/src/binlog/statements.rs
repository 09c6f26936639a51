//! Query events carry the bounds of transactions, and DDL.

use tailrace_change::{ControlEvent, Op, Replay, Result, TableName, TableSchema};
use tailrace_sql::replicated_from;

use super::event::Event;
use super::{BinlogReader, TransactionBuffer};
use crate::decode::Charset;
use crate::executed_set::BinlogPosition;
use crate::schema::{Ddl, statement_effects};
use crate::sql::{Effect, Statement, without_values};
use crate::table_filter::TableFilter;

const LOG_ROWS: &str = "Keep binlog_format at ROW in every session, and";

pub struct LoggedStatement {
    pub statement: Statement,
    thread: u32,
    text: String,
    database: String,
}

impl BinlogReader<'_> {
    pub(super) async fn read_statement(&self, event: &Event) -> Result<LoggedStatement> {
        let query = event.query().map_err(|why| self.unreadable("a statement", why))?;
        let thread = query.thread;
        if *query.text == *b"BEGIN" {
            return Ok(LoggedStatement {
                statement: Statement::Begin,
                thread,
                text: String::new(),
                database: String::new(),
            });
        }
        let (dialect, collation) = event.query_context();
        let charset = match collation {
            Some(id) if !query.text.is_ascii() => Box::pin(self.charsets.by_collation(&self.host, id)).await?,
            _ => Charset::Utf8,
        };
        let text = charset.to_string(&query.text);
        let database = Charset::Utf8.to_string(query.database);
        Ok(LoggedStatement {
            statement: Statement::read(&text, &database, dialect, self.fold_names),
            thread,
            text,
            database,
        })
    }

    pub(super) async fn statement(&mut self, event: &Event) -> Result<()> {
        let LoggedStatement {
            statement,
            thread,
            text,
            database,
        } = self.read_statement(event).await?;
        let sender = self.sender;
        if sender.task.requirements.replicates && matches!(statement, Statement::Ddl(_) | Statement::Unknown(_)) {
            Box::pin(self.begin_batch_for_ddl()).await?;
        }
        let open = self.transaction()?;
        open.thread = Some(thread);
        match statement {
            Statement::Begin => {
                open.has_begun = true;
                open.events = Some(0);
            }
            Statement::XaStart => {
                open.has_begun = true;
                open.buffer = Some(TransactionBuffer::new(sender));
            }
            Statement::Commit => return self.commit().await,
            Statement::Rollback => return self.roll_back(),
            _ if open.is_repeat || open.is_tentative => {}
            Statement::Savepoint(name) => open
                .buffer
                .get_or_insert_with(|| TransactionBuffer::new(sender))
                .set_savepoint(&name),
            Statement::RollbackTo(name) => {
                if !open.buffer.as_mut().is_some_and(|buffer| buffer.roll_back_to(&name)) {
                    return Err(self.stop("ROLLBACK TO names a savepoint that was not logged", "To go on,"));
                }
            }
            Statement::XaEnd(xid) => open.xid = Some(xid),
            Statement::XaCommit(xid) => Box::pin(self.xa_commit(&xid, event.offset)).await?,
            Statement::XaRollback(xid) => self.xa_forget(&xid),
            Statement::Writes(tables) => {
                let captured = Vec::from_iter(tables.into_iter().filter(|it| self.maps.table_filter.contains(it)));
                if let Some(table) = captured.first() {
                    let cause = format!("table {table}: a change was logged as a statement, not as rows");
                    self.skip_or_stop(captured, self.stop(&cause, LOG_ROWS))?;
                }
            }
            Statement::Call(database) if self.maps.table_filter.touches(&database) => {
                let cause = format!("a stored function of {database} was logged as a statement, not as rows");
                // A function may write to any database.
                self.skip_or_stop(Vec::new(), self.stop(&cause, LOG_ROWS))?;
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
        if self.transaction()?.has_begun {
            Ok(())
        } else {
            self.end()
        }
    }

    /// MySQL commits DDL by itself, so a database sink needs a position just before it and one just after.
    async fn begin_batch_for_ddl(&mut self) -> Result<()> {
        let open = self.transaction()?;
        if open.is_repeat || open.changes > 0 {
            return Ok(());
        }
        self.flush_changes().await?;
        self.transaction()?.start = self.batch.mark();
        self.ends_batch = true;
        Ok(())
    }

    fn ddl(&mut self, effects: &[Effect], text: &str, database: &str, event: &Event) {
        self.catch_up(&BinlogPosition {
            file: self.events.log_position.file.clone(),
            offset: event.offset,
        });
        let dialect = event.query_context().0;
        let creates = effects.iter().any(|effect| matches!(effect, Effect::Created(_)));
        let model = if creates {
            Statement::model(text, database, dialect, self.fold_names)
        } else {
            None
        };
        let ddl = Ddl {
            effects,
            text,
            dialect,
            model,
        };
        // The statement may itself bring a table into the filter, or take one out.
        let mut table_filter = self.maps.table_filter.clone();
        self.track(|tracker| tracker.follow(&ddl));
        table_filter
            .lookalikes
            .extend(self.maps.table_filter.lookalikes.iter().cloned());
        self.follow_ddl(effects, text);
        if self.sender.task.requirements.statements {
            let tables = effects.iter().flat_map(Effect::tables).chain(&ddl.model);
            // A tablespace that is discarded or imported is a file of this server's.
            let is_portable = { tables }.all(|table| table_filter.contains(table)) && !moves_tablespace(text);
            let replay = is_portable.then(|| event.replay(self.charsets.flavor.into(), database));
            self.add_statement(&ddl, &table_filter, replay, event.offset);
        }
        for effect in effects {
            if let Effect::Truncated(table) = effect
                && table_filter.contains(table)
            {
                self.truncate(table, event.offset);
            }
        }
    }

    /// This method passes a statement on to the format, if it concerns a captured table or database.
    fn add_statement(&mut self, ddl: &Ddl, table_filter: &TableFilter, replay: Option<Replay>, offset: u64) {
        let Some(open) = &mut self.open else { return };
        let effects = statement_effects(ddl, table_filter);
        if effects.is_empty() {
            return;
        }
        // The origin takes the number of the first step, so the steps are counted after it is made.
        let origin = open.add_origin(&self.events.log_position.file, offset, &mut self.batch);
        if self.sender.task.requirements.numbers_statements {
            open.changes += effects.iter().map(|(_, effect)| effect.steps()).sum::<u32>();
        }
        let statement = tailrace_change::Statement {
            origin,
            text: ddl.text.to_owned(),
            without_values: without_values(ddl.text, ddl.dialect),
            effects,
            replay,
        };
        let mark = ddl.text.strip_prefix("/* ").and_then(|rest| rest.split_once(" */"));
        if let Some(server) = mark.and_then(|(comment, _)| replicated_from(comment.as_bytes()))
            && self.sender.task.requirements.replicates
        {
            self.batch.add_event(ControlEvent::ReplicatedFrom(server));
        }
        self.batch.add_event(ControlEvent::Statement(Box::new(statement)));
    }

    fn truncate(&mut self, name: &TableName, offset: u64) {
        let table = self
            .batch
            .add_table(&TableSchema::new(name.clone(), Vec::new(), Vec::new()));
        if let Some(open) = &mut self.open {
            let change = open.first_change(
                Op::Truncate,
                table,
                &self.events.log_position.file,
                offset,
                &mut self.batch,
            );
            self.batch.changes.push(change);
        }
    }
}

fn moves_tablespace(text: &str) -> bool {
    let text = text.to_ascii_uppercase();
    text.contains("TABLESPACE") && (text.contains("DISCARD") || text.contains("IMPORT"))
}
