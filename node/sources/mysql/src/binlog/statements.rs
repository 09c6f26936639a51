//! Query events: the bounds of transactions, and DDL.

use tailrace_change::{Error, Op, Result, Table, TableName};

use super::events::Event;
use super::{Follower, Held};
use crate::config::Start;
use crate::decode::Charset;
use crate::sql::{Effect, Statement};

pub const LOG_ROWS: &str = "Keep binlog_format at ROW in every session, and";

pub fn cascade_warning(tables: &dyn std::fmt::Display) -> Error {
    Error::passing(
        format!("{tables}: a foreign key cascades, and the server does not log the rows that this changes"),
        "Change child rows explicitly, or use ON DELETE RESTRICT and ON UPDATE RESTRICT.",
    )
}

impl Follower<'_> {
    pub(super) async fn read_statement(&self, event: &Event) -> Result<(Statement, u32)> {
        let query = event.query().map_err(|why| self.unreadable("a statement", why))?;
        if *query.text == *b"BEGIN" {
            return Ok((Statement::Begin, query.thread));
        }
        let (dialect, collation) = event.query_context();
        let charset = match collation.filter(|_| !query.text.is_ascii()) {
            Some(id) => Box::pin(self.dictionary.by_collation(&self.host, id)).await?,
            None => Charset::Utf8,
        };
        let (text, database) = (charset.to_string(&query.text), Charset::Utf8.to_string(query.database));
        Ok((Statement::read(&text, &database, dialect, self.fold_names), query.thread))
    }

    pub(super) async fn statement(&mut self, event: &Event) -> Result<()> {
        let (statement, thread) = self.read_statement(event).await?;
        let outlet = self.outlet;
        let open = self.transaction()?;
        open.thread = Some(thread);
        match statement {
            Statement::Begin => open.has_begun = true,
            Statement::XaStart => (open.has_begun, open.held) = (true, Some(Held::new(outlet))),
            Statement::Commit => return self.commit().await,
            Statement::Rollback => return self.roll_back(),
            _ if open.is_repeat => {}
            Statement::Savepoint(name) => open.held.get_or_insert_with(|| Held::new(outlet)).set_savepoint(&name),
            Statement::RollbackTo(name) => {
                if !open.held.as_mut().is_some_and(|held| held.roll_back_to(&name)) {
                    return Err(self.stop("ROLLBACK TO names a savepoint that was not logged", "To go on,"));
                }
            }
            Statement::XaEnd(xid) => open.xid = Some(xid),
            Statement::XaCommit(xid) => Box::pin(self.xa_commit(&xid, event.offset)).await?,
            Statement::XaRollback(xid) => self.xa_forget(&xid),
            Statement::Writes(tables) => {
                if let Some(table) = tables.iter().find(|table| self.maps.selection.contains(table)) {
                    return Err(
                        self.stop(&format!("table {table}: a change was logged as a statement, not as rows"), LOG_ROWS)
                    );
                }
            }
            Statement::Call(database) if self.maps.selection.touches(&database) => {
                return Err(self.stop(
                    &format!("a stored function of {database} was logged as a statement, not as rows"),
                    LOG_ROWS,
                ));
            }
            Statement::Ddl(effects) => self.ddl(&effects, event.offset),
            Statement::Call(_) | Statement::Other => {}
        }
        if self.transaction()?.has_begun { Ok(()) } else { self.end() }
    }

    fn ddl(&mut self, effects: &[Effect], offset: u64) {
        let copies = self.host.login.config.start == Start::Copy;
        self.window.note_ddl(effects);
        for uncopied in self.position.copy.follow_ddl(effects, copies) {
            self.warn(Error::passing(
                format!("table {uncopied} gained or lost rows that are not in the binlog"),
                format!("To send its rows: tailrace copy PIPELINE {uncopied}"),
            ));
        }
        for effect in effects {
            match effect {
                Effect::Truncated(table) if self.maps.selection.contains(table) => self.truncate(table, offset),
                Effect::Cascades(table) if self.maps.selection.contains(table) => self.warn(cascade_warning(table)),
                _ => {}
            }
        }
    }

    fn truncate(&mut self, name: &TableName, offset: u64) {
        let table = self.batch.add_table(&Table::new(name.clone(), Vec::new(), Vec::new()));
        if let Some(open) = &mut self.open {
            let change = open.first_change(Op::Truncate, table, &self.events.place.file, offset, &mut self.batch);
            self.batch.changes.push(change);
        }
    }

    pub fn warn(&self, warning: Error) {
        tracing::warn!("{warning}. {}", warning.fix);
        self.outlet.task.progress.warn(warning);
    }
}
