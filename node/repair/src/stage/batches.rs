//! The stage passes the source's batches on to the writer, and learns from them on the way.

use std::sync::Arc;

use tailrace_change::{
    Batch, Cause, Change, ControlEvent, Error, Op, Result, ScanEnd, SourceInfo, TableName, TableSchema, now_micros,
};
use tailrace_connector::PendingBatch;

use super::Stage;
use crate::digest::key_hash;
use crate::job::ScanConsumer;
use crate::shared_read::PartView;

impl Stage {
    pub(super) async fn pass_on(&mut self, PendingBatch { mut batch, mut ack }: PendingBatch) -> Result<()> {
        // A checkpoint of earlier batches must not hold what the states and the masker learn from these events.
        if batch.events.iter().any(|(_, event)| reshapes_tables(event)) {
            self.flush().await?;
        }
        self.is_catching_up |= ack.take_caught_up();
        self.position = Some(ack.position().into());
        self.rank = batch.origins.last().map_or(self.rank, |origin| origin.rank);
        let count = batch.changes.len();
        if let Some(own_changes) = &mut self.own_changes
            && let Some(transaction) = own_changes.apply(&mut batch)?
        {
            *self.setup.foreign_write.lock() = Some(transaction);
        }
        if let Some(filter) = &mut self.filter {
            filter.apply(&mut batch);
        }
        if let Some(masker) = &mut self.masker {
            super::hiding::apply(masker, &mut batch, &mut self.checkpointer, &self.setup.task.progress);
        }
        match batch.events.first() {
            Some((_, ControlEvent::Scanned { scan, range })) => {
                let (scan, range) = (*scan, range.clone());
                self.take_scanned(scan, &range, &mut batch).await;
            }
            Some((_, ControlEvent::ScanEnded { scan, end })) => self.end_scan(*scan, end.clone()),
            Some((_, ControlEvent::Cascaded)) => self.check_cascaded(&mut batch),
            _ => {}
        }
        let is_scan = matches!(batch.events.first(), Some((_, ControlEvent::Scanned { .. })));
        let truncates = self.triggers.follow(&batch, &mut self.checkpointer);
        self.skip_changes(&mut batch, is_scan).await?;
        self.leave_out_parked(&mut batch);
        if batch.changes.len() != count {
            ack.withhold(count - batch.changes.len());
            ack.count_tables(&batch);
        }
        if !is_scan && !self.jobs.is_empty() {
            self.reconcile();
            self.track(&batch).await;
        }
        for (event, table) in truncates.into_iter().rev() {
            insert_truncate(&mut batch, event, table, self.rank);
        }
        self.write(PendingBatch { batch, ack }).await
    }

    fn leave_out_parked(&self, batch: &mut Batch) {
        let states = &self.checkpointer.tables;
        if states.is_empty() || !batch.tables.iter().any(|table| states.is_parked(&table.name)) {
            return;
        }
        let is_parked: Vec<_> = batch.tables.iter().map(|table| states.is_parked(&table.name)).collect();
        let count = batch.changes.len();
        batch.retain_changes(|change| !is_parked[change.table as usize]);
        self.setup.task.progress.left_out(count - batch.changes.len());
    }

    /// A cascade's delete holds only the source's key. A sink that needs more finds the row by a repair.
    fn check_cascaded(&mut self, batch: &mut Batch) {
        let Some(shared_reads) = &self.setup.shared_reads else {
            return;
        };
        let is_unfit: Vec<_> = batch
            .tables
            .iter()
            .map(|table| !shared_reads.reader.deletes_by_source_key(table))
            .collect();
        for (table, _) in batch.tables.iter().zip(&is_unfit).filter(|(_, is_unfit)| **is_unfit) {
            self.triggers
                .trigger(&mut self.checkpointer, &table.name, Cause::Cascaded, &[]);
        }
        batch.retain_changes(|change| !is_unfit[change.table as usize]);
    }

    /// This method records the keys that the batch touches in tables under repair.
    async fn track(&mut self, batch: &Batch) {
        for (index, table) in batch.tables.iter().enumerate() {
            let Some(job) = self.jobs.get_mut(&table.name) else {
                continue;
            };
            let Some((known, PartView { view, number, touched })) = &job.tracking else {
                continue;
            };
            let changes: Vec<_> = batch
                .changes
                .iter()
                .filter(|it| it.table as usize == index)
                .copied()
                .collect();
            if changes.is_empty() {
                continue;
            }
            match touched.record(&**view, *number, known, batch, &changes).await {
                Ok(true) => {}
                Ok(false) => job.interrupt(ScanEnd::Void),
                Err(error) => job.interrupt(ScanEnd::Failed(error)),
            }
        }
    }

    /// This method leaves in the batch only the rows that go to the sink.
    async fn take_scanned(&mut self, scan: u64, range: &str, batch: &mut Batch) {
        let Some(job) = self.jobs.values_mut().find(|job| job.awaits(scan)) else {
            return batch.retain_changes(|_| false);
        };
        let Some(awaited) = &mut job.scan else { return };
        let is_same =
            |(known, _): &(Arc<TableSchema>, PartView)| batch.tables.iter().all(|table| table.has_columns_of(known));
        let outcome = match job.tracking.as_ref().is_none_or(is_same) {
            true => {
                use_rows(
                    &mut awaited.rows,
                    job.tracking.as_ref().map(|(_, part)| part),
                    range,
                    batch,
                )
                .await
            }
            false => Err(ScanEnd::Void),
        };
        if let Err(end) = outcome {
            batch.retain_changes(|_| false);
            job.interrupt(end);
        }
    }
}

fn reshapes_tables(event: &ControlEvent) -> bool {
    use ControlEvent::{CopyStarted, Lineage, SchemaChange, Skipped, Statement};
    matches!(
        event,
        SchemaChange(_) | Statement(_) | Lineage(_) | CopyStarted(_) | Skipped(_)
    )
}

async fn use_rows(
    rows: &mut ScanConsumer,
    part: Option<&PartView>,
    range: &str,
    batch: &mut Batch,
) -> Result<(), ScanEnd> {
    match (rows, part) {
        (ScanConsumer::Send { keys: None, sent }, _) => *sent += batch.changes.len() as u64,
        (ScanConsumer::Send { keys: Some(keys), sent }, Some(PartView { view, number, touched })) => {
            let mut is_sent = vec![false; batch.changes.len()];
            let mut failure = None::<Error>;
            let projected = view
                .project(*number, batch, &batch.changes, &mut |index, image| {
                    let hash = key_hash(*number, &image);
                    if let Some(wanted) = keys.get_mut(&hash).filter(|wanted| **wanted > 0) {
                        *wanted -= 1;
                        match touched.excuses(*number, hash) {
                            Ok(is_touched) => is_sent[index] |= !is_touched,
                            Err(error) => failure = Some(error),
                        }
                    }
                })
                .await;
            failure.map_or(projected, Err).map_err(ScanEnd::Failed)?;
            let mut is_sent = is_sent.into_iter();
            batch.retain_changes(|_| is_sent.next() == Some(true));
            *sent += batch.changes.len() as u64;
        }
        (ScanConsumer::Digest(digests), Some(PartView { view, number, .. })) => {
            let chunk = digests.chunks;
            digests.chunks += 1;
            digests
                .ranges
                .push(&chunk.to_be_bytes(), range.as_bytes())
                .map_err(ScanEnd::Failed)?;
            digests
                .rows
                .add(&**view, *number, chunk, batch, &batch.changes)
                .await
                .map_err(ScanEnd::Failed)?;
            *batch = Batch::of_event(batch.events.remove(0).1);
        }
        _ => return Err(ScanEnd::Void),
    }
    Ok(())
}

/// This function puts a truncate just before the event with this index, or at the end.
pub(super) fn insert_truncate(batch: &mut Batch, event: usize, table: TableName, rank: u64) {
    let at = batch.events.get(event).map_or(batch.changes.len(), |(at, _)| *at);
    let table = batch.add_table(&TableSchema::new(table, Vec::new(), Vec::new()));
    let origin = batch.add_origin(SourceInfo {
        commit_micros: Some(now_micros()),
        rank,
        ..SourceInfo::default()
    });
    let first_cell = batch.cells.len() as u32;
    batch
        .changes
        .insert(at, Change::new(Op::Truncate, table, origin, first_cell));
    for (later, _) in batch.events.iter_mut().skip(event) {
        *later += 1;
    }
}
