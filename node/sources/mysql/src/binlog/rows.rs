//! Rows events become changes here.

use std::borrow::Cow;
use std::cell::RefCell;

use tailrace_change::{Batch, Change, ControlEvent, Op, Result, SourceInfo};
use tailrace_sql::replicated_from;

use super::BinlogReader;
use super::maps::TableMapCache;
use super::transaction::Transaction;
use crate::connector::add_source_values;
use crate::decode::{Image, Malformed, Parsed, Reader, RowPlan, inflate};
use crate::executed_set::TransactionId;

const PARTIAL_UPDATE: u8 = 39;
const NO_FOREIGN_KEY_CHECKS: u64 = 2;

pub struct Rows<'a> {
    table_id: u64,
    op: Op,
    after: Image,
    columns: usize,
    /// Every image has every column.
    is_full: bool,
    /// Its session had foreign keys turned on.
    cascades: bool,
    data: Cow<'a, [u8]>,
}

impl<'a> Rows<'a> {
    pub fn parse(code: u8, event: &'a [u8]) -> Parsed<Self> {
        let (op, has_extra, compressed) = match code {
            23..=25 => (code - 23, false, false),
            30..=32 => (code - 30, true, false),
            166..=168 => (code - 166, false, true),
            169..=171 => (code - 169, true, true),
            _ => (1, true, false),
        };
        let op = [Op::Insert, Op::Update, Op::Delete][usize::from(op)];
        let mut input = Reader(event);
        let table_id = input.little(6)?;
        let flags = input.little(2)?;
        if has_extra {
            let length_with_itself = input.little(2)? as usize;
            input.take(length_with_itself.saturating_sub(2))?;
        }
        let columns = input.packed()?;
        let mut is_full = true;
        let images = if op == Op::Update { 2 } else { 1 };
        for _ in 0..images {
            let present = input.take(columns.div_ceil(8))?;
            let needed = |index: usize| 0xFF >> (8 - (columns - index * 8).min(8));
            is_full &= present
                .iter()
                .enumerate()
                .all(|(index, bits)| bits & needed(index) == needed(index));
        }
        let data = if compressed {
            inflate(input.0)?.into()
        } else {
            input.0.into()
        };
        Ok(Self {
            table_id,
            op,
            after: if code == PARTIAL_UPDATE {
                Image::Edited
            } else {
                Image::Whole
            },
            columns,
            is_full,
            cascades: flags & NO_FOREIGN_KEY_CHECKS == 0,
            data,
        })
    }

    /// This method returns the data of the first `count` rows, or of all. Where the table is not captured, it makes no
    /// difference.
    pub(super) fn first(&self, count: Option<u32>, maps: &TableMapCache) -> Parsed<&[u8]> {
        let (Some(count), Some(plan)) = (count, maps.plan(self.table_id)?) else {
            return Ok(&self.data);
        };
        let mut input = Reader(&self.data);
        let mut scratch = Batch::default();
        for _ in 0..count {
            if input.is_empty() {
                break;
            }
            self.read_row(plan, &mut input, &mut scratch)?;
        }
        Ok(&self.data[..self.data.len() - input.0.len()])
    }

    fn read_row(&self, plan: &RowPlan, input: &mut Reader, batch: &mut Batch) -> Parsed<()> {
        thread_local!(static WIDTHS: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) });
        match self.op {
            Op::Update => WIDTHS.with_borrow_mut(|widths| plan.read_update(input, self.after, widths, batch)),
            _ => plan.read(input, batch),
        }
    }

    /// This method adds the rows; those that start before byte `sent` are repeats. `next` is the first row's change,
    /// and is left as the next one's.
    pub fn decode(&self, plan: &RowPlan, sent: usize, next: &mut Change, batch: &mut Batch) -> Parsed<()> {
        if self.columns != plan.stored_columns() {
            return Err(Malformed("its count of columns is not its table map's"));
        }
        let mut input = Reader(&self.data);
        while !input.is_empty() {
            next.is_repeat = self.data.len() - input.0.len() < sent;
            next.first_cell = batch.cells.len() as u32;
            self.read_row(plan, &mut input, batch)?;
            batch.changes.push(*next);
            next.row = next.row.wrapping_add(1);
        }
        Ok(())
    }
}

impl Transaction {
    /// This method counts an event's row data, and returns how much of it was sent before. It returns `None` if other
    /// data was sent.
    fn count(&mut self, data: &[u8]) -> Option<usize> {
        let sent = self.resume.map_or(0, |resume| {
            resume.bytes.saturating_sub(self.bytes).min(data.len() as u64) as usize
        });
        self.crc.update(&data[..sent]);
        if let Some(resume) = self.resume.take_if(|resume| resume.bytes <= self.bytes + sent as u64)
            && self.crc.clone().finalize() != resume.crc32
        {
            return None;
        }
        self.crc.update(&data[sent..]);
        self.bytes += data.len() as u64;
        Some(sent)
    }

    pub fn add_origin(&mut self, file: &str, offset: u64, batch: &mut Batch) -> u32 {
        let labels = || (batch.write_text(|out| self.id.write(out)).0, batch.add_text(file));
        let (id, file) = *self.labels.get_or_insert_with(labels);
        let transaction = (!matches!(self.id, TransactionId::Anonymous(_))).then_some(id);
        let values = add_source_values(batch, self.server_id, file, offset, self.thread);
        batch.add_origin(SourceInfo {
            commit_micros: Some(self.micros),
            transaction,
            rank: self.rank,
            first_number: self.changes.wrapping_add(1).wrapping_sub(self.next_row(offset)),
            values,
            upstream: None,
        })
    }

    fn next_row(&self, offset: u64) -> u32 {
        if self.numbering.0 == offset {
            self.numbering.1
        } else {
            0
        }
    }

    /// This method makes the first of the changes that stand at `offset`, and puts its origin in the batch.
    pub fn first_change(&mut self, op: Op, table: u32, file: &str, offset: u64, batch: &mut Batch) -> Change {
        let origin = self.add_origin(file, offset, batch);
        let row = self.next_row(offset);
        Change {
            row,
            ..Change::new(op, table, origin, batch.cells.len() as u32)
        }
    }
}

impl BinlogReader<'_> {
    pub(super) fn rows(&mut self, code: u8, offset: u64, event: &[u8]) -> Result<()> {
        let rows = match Rows::parse(code, event) {
            Ok(rows) => rows,
            Err(why) => return self.skip_or_stop(Vec::new(), self.unreadable("a rows event", why)),
        };
        let Some(sent) = self.transaction()?.count(&rows.data) else {
            return Err(self.differs_from_sent());
        };
        if rows.data.is_empty() {
            return Ok(());
        }
        let plan = self
            .maps
            .any_plan(rows.table_id)
            .map_err(|why| self.unreadable("a rows event", why))?;
        if rows.cascades {
            self.cascades
                .record_write(plan.map(|(plan, _)| &plan.table.name), rows.op);
        }
        if let (None, Some(open)) = (plan, &mut self.open)
            && self.sender.task.requirements.replicates
            && !open.is_announced
            && self.maps.is_bookkeeping(rows.table_id)
        {
            open.replicated_from = open.replicated_from.take().or_else(|| replicated_from(&rows.data));
        }
        let (Some((plan, is_captured)), Some(open)) = (plan, &mut self.open) else {
            return Ok(());
        };
        let name = &plan.table.name;
        if !is_captured && !rows.is_full {
            self.cascades.record_unreadable(name);
            return Ok(());
        } else if !is_captured {
            let mut batch = Batch::default();
            let table = batch.add_table(&plan.table);
            let mut next = Change::new(rows.op, table, 0, 0);
            let decoded = rows.decode(plan, sent, &mut next, &mut batch);
            self.cascades.record_rows(&batch, &batch.changes, rows.cascades);
            return decoded.map_err(|why| self.unreadable(&format!("a row of table {name}"), why));
        }
        if !rows.is_full {
            let cause = format!("table {name}: a session logged only some columns of its rows");
            let why = self.stop(&cause, "Keep binlog_row_image at FULL in every session, and");
            return self.skip_or_stop(vec![name.clone()], why);
        }
        if plan.table.key.is_empty() {
            self.position.copy.record_keyless_write(name, &self.events.log_position);
        }
        let batch = &mut self.batch;
        let mut next = open.first_change(
            rows.op,
            batch.add_table(&plan.table),
            &self.events.log_position.file,
            offset,
            batch,
        );
        let wants_transactions = self.sender.task.requirements.transactions;
        if wants_transactions && !open.is_announced {
            open.is_announced = true;
            batch.add_event(ControlEvent::Begin {
                origin: next.origin,
                is_repeat: sent > 0,
            });
            if let Some(server) = open.replicated_from.take() {
                batch.add_event(ControlEvent::ReplicatedFrom(server));
            }
        }
        let first = batch.changes.len();
        let is_watched = self.cascades.watches(name);
        next.may_cascade = is_watched && rows.cascades;
        let decoded = rows.decode(plan, sent, &mut next, batch);
        if is_watched {
            self.cascades.record_rows(batch, &batch.changes[first..], rows.cascades);
        }
        if sent > 0 && !wants_transactions {
            // The repeats were read only to number the others.
            batch.changes.retain(|change| !change.is_repeat);
        }
        let rows_read = next.row.wrapping_sub(open.next_row(offset));
        open.changes = open.changes.wrapping_add(rows_read);
        open.numbering = (offset, next.row);
        let Err(why) = decoded else { return Ok(()) };
        // Nothing shows where the event's next row starts.
        let why = self.unreadable(&format!("a row of table {name}"), why);
        self.skip_or_stop(vec![name.clone()], why)
    }
}
