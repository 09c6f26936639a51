//! This module turns the database's log into batches. The copy calls [`ChangeLog::advance`] between its rounds and
//! within them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_change::{
    Batch, BeforeImage, Cause, Change, ColumnEdit, ControlEvent, Lineage, Op, Result, SchemaChange, SourceInfo,
    TableName, TableSchema, Value,
};
use tailrace_connector::{BatchSender, Definitions};
use tailrace_copy::{ChangeLog, CopyState, LogOffset, RowIndex, TablePatterns, Window};

use super::database::{Entry, Logged, values};
use super::{Database, MemorySourceConfig, OldRows, Position};
use crate::{Edit, Row};

/// A quiet log returns this often, so that the copy learns of an operator's requests.
const QUIET_TICK: Duration = Duration::from_secs(1);

pub struct MemoryLog<'a> {
    config: Arc<MemorySourceConfig>,
    database: Arc<Database>,
    sender: &'a BatchSender,
    offset: u64,
    copy: CopyState,
    window: Window,
    /// The log ended here when it was opened. The goal goes once the sink has been told that it is reached.
    goal: Option<u64>,
    last_heartbeat: Instant,
}

impl<'a> MemoryLog<'a> {
    pub fn open(
        config: Arc<MemorySourceConfig>,
        database: Arc<Database>,
        position: Position,
        sender: &'a BatchSender,
    ) -> Result<Self> {
        let end = database.log_end();
        let offset = position.offset.unwrap_or(end);
        // A gap must stop the task before a copy sends anything.
        database.entry_after(offset)?;
        Ok(Self {
            config,
            database,
            sender,
            offset,
            copy: position.copy,
            window: Window::default(),
            goal: Some(end),
            last_heartbeat: Instant::now(),
        })
    }

    fn reaches_goal(&self) -> bool {
        !self.copy.has_work() && self.goal.is_some_and(|goal| self.offset >= goal)
    }

    /// This method reads on until the log ends or the batch is as large as the task's memory and limits allow.
    fn fill_batch(&mut self) -> Result<Batch> {
        let task = &self.sender.task;
        let (most_rows, most_bytes) = (task.batch_rows(), task.batch_bytes());
        let mut batch = Batch::default();
        while batch.changes.len() < most_rows
            && batch.size() < most_bytes
            && let Some(entry) = self.database.entry_after(self.offset)?
        {
            self.offset += 1;
            self.sender.task.progress.read_up_to(Some(entry.commit_micros));
            if self.copy.captures(&entry.schema.name) {
                self.add_entry(&mut batch, &entry);
            }
        }
        Ok(batch)
    }

    /// Each entry is a transaction of its own.
    fn add_entry(&mut self, batch: &mut Batch, entry: &Entry) {
        let table = &entry.schema.name;
        let edit = match &entry.logged {
            Logged::Edit(Edit::AddNote) => return self.add_new_column(batch, table, "note"),
            Logged::Edit(edit) => edit,
            Logged::Bypass => {
                self.window.record_ddl(table);
                let columns = Vec::new();
                return batch.add_event(ControlEvent::Unlogged {
                    table: table.clone(),
                    cause: Cause::Replaced,
                    columns,
                });
            }
        };
        let commit_micros = Some(entry.commit_micros);
        let origin = SourceInfo {
            commit_micros,
            rank: self.offset,
            first_number: 1,
            ..SourceInfo::default()
        };
        let origin = batch.add_origin(origin);
        let has_bounds = self.sender.task.requirements.transactions;
        if has_bounds {
            batch.add_event(ControlEvent::Begin {
                origin,
                is_repeat: false,
            });
        }
        self.add_change(batch, &entry.schema, origin, edit);
        if has_bounds {
            batch.add_event(ControlEvent::Commit { origin });
        }
    }

    fn add_new_column(&mut self, batch: &mut Batch, table: &TableName, column: &str) {
        let requirements = &self.sender.task.requirements;
        let edits = vec![ColumnEdit::Added(column.to_owned())];
        self.window.record_ddl(table);
        if requirements.hides_columns {
            batch.add_event(ControlEvent::Lineage(Lineage::Columns {
                table: table.clone(),
                edits: edits.clone(),
            }));
        }
        batch.add_event(SchemaChange::Columns {
            table: table.clone(),
            edits,
        });
        if requirements.definitions == Definitions::AfterEveryChange {
            self.copy.undefined.insert(table.clone());
        }
    }

    fn add_change(&self, batch: &mut Batch, schema: &Arc<TableSchema>, origin: u32, edit: &Edit) {
        let (op, before, after) = match edit {
            Edit::Insert(row) => (Op::Insert, None, Some(row)),
            Edit::Update { before, after } => (Op::Update, Some(before), Some(after)),
            Edit::Delete(row) => (Op::Delete, Some(row), None),
            Edit::Truncate => (Op::Truncate, None, None),
            Edit::AddNote => return,
        };
        let table = match op {
            // A truncate comes with its table's name alone.
            Op::Truncate => batch.add_table(&TableSchema::new(schema.name.clone(), Vec::new(), Vec::new())),
            _ => batch.add_table(schema),
        };
        let mut change = Change::new(op, table, origin, batch.cells.len() as u32);
        if let Some(before) = before {
            change.before = self.add_before_image(batch, schema, before, after);
        }
        if let Some(after) = after {
            change.is_partial = self.add_after_image(batch, schema, before, after);
        }
        batch.changes.push(change);
    }

    fn add_before_image(
        &self,
        batch: &mut Batch,
        schema: &TableSchema,
        before: &Row,
        after: Option<&Row>,
    ) -> BeforeImage {
        let keeps_key = after.is_some_and(|after| after.id == before.id);
        let image = match self.config.before_image {
            OldRows::Full => BeforeImage::Full,
            OldRows::None if keeps_key => return BeforeImage::Absent,
            OldRows::Key | OldRows::None => BeforeImage::KeyOnly,
        };
        for (column, value) in values(before, schema).enumerate() {
            let is_given = image == BeforeImage::Full || schema.key.contains(&column);
            batch.add_value(if is_given { value } else { Value::Unchanged });
        }
        image
    }

    /// This method returns true if it has left a value out.
    fn add_after_image(&self, batch: &mut Batch, schema: &TableSchema, before: Option<&Row>, after: &Row) -> bool {
        let mut old_values = before.into_iter().flat_map(|before| values(before, schema));
        let mut is_partial = false;
        for (column, value) in values(after, schema).enumerate() {
            let is_unchanged = old_values.next() == Some(value);
            let is_left_out = self.config.partial_rows && is_unchanged && !schema.key.contains(&column);
            batch.add_value(if is_left_out { Value::Unchanged } else { value });
            is_partial |= is_left_out;
        }
        is_partial
    }

    async fn wait_for_news(&mut self, wake_at: Option<Instant>) -> Result<()> {
        self.sender.task.progress.read_up_to(None);
        let wake_at = wake_at.unwrap_or_else(|| Instant::now() + QUIET_TICK);
        tokio::select! {
            () = self.database.log_grows_past(self.offset) => {}
            () = self.sender.scans.asked() => {}
            () = tokio::time::sleep_until(wake_at.into()) => {}
        }
        self.take_requests();
        let heartbeat = self.sender.task.requirements.heartbeat;
        if heartbeat.is_some_and(|interval| self.last_heartbeat.elapsed() >= interval) {
            self.last_heartbeat = Instant::now();
            self.send(Batch::of_event(ControlEvent::Heartbeat)).await?;
        }
        Ok(())
    }
}

impl RowIndex for MemoryLog<'_> {}

impl ChangeLog for MemoryLog<'_> {
    type Filter = TablePatterns;

    fn sender(&self) -> &BatchSender {
        self.sender
    }

    fn state(&self) -> &CopyState {
        &self.copy
    }

    fn state_mut(&mut self) -> &mut CopyState {
        &mut self.copy
    }

    fn window(&mut self) -> &mut Window {
        &mut self.window
    }

    fn offset(&self) -> LogOffset {
        self.offset.into()
    }

    fn rank(&self) -> u64 {
        self.offset
    }

    async fn advance(&mut self, wake_at: Option<Instant>) -> Result<()> {
        if self.offset == self.database.log_end() && !self.reaches_goal() {
            return self.wait_for_news(wake_at).await;
        }
        self.take_requests();
        let batch = self.fill_batch()?;
        self.window.record_changes(&mut self.copy, &batch, 0);
        self.send(batch).await
    }

    async fn send(&mut self, batch: Batch) -> Result<()> {
        let catches_up = self.reaches_goal();
        if catches_up {
            self.goal = None;
        }
        let position = Position {
            offset: Some(self.offset),
            copy: self.copy.clone(),
        };
        self.sender.send(batch, position.to_json(), catches_up).await
    }
}
