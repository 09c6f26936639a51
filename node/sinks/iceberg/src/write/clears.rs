//! A truncate, or the end of a copy, removes a source table's older rows from each table that it feeds.

use tailrace_change::{TableSchema, now_micros};

use super::arrays::{Entry, Labels};
use super::round::Piece;
use super::{TaskWriter, sorting};
use crate::config::Mode;
use crate::error::Refusal;
use crate::plan::Clear;
use crate::schema::Lineage;

impl TaskWriter {
    pub(super) async fn truncate(&mut self, source: &TableSchema, sequence: i64, pieces: &mut Vec<Piece>) -> Result<(), Refusal> {
        if source.is_scattered {
            let cause = "it was truncated, and its topic's partitions keep no common order to say which rows that hit";
            return Err(Refusal::unfit(cause, "Delete those rows yourself"));
        }
        self.clear(source, sequence, pieces).await
    }

    /// A mirror loses the source's rows from before this point; a log gets a marker there.
    pub(super) async fn clear(&mut self, source: &TableSchema, before: i64, pieces: &mut Vec<Piece>) -> Result<(), Refusal> {
        if self.state.table(&source.name).parked.is_some() {
            return Ok(());
        }
        let station = self.station.clone();
let name = source.name.to_string();
        for target in self.targets(&source.name, &station.lake.router.ways(&source.name)) {
            let Some(table) = self.load(&target).await? else {
                self.put_off_clearing(&source.name, &target).await?;
                continue;
            };
            let shard = self.shard_of(source).to_owned();
let uuid = table.metadata.uuid();
            if station.lake.config.mode == Mode::Upsert {
                let clear = Clear { shard, source: name.clone(), before };
                pieces.push(Piece::Clear { name: target, uuid, clear });
                continue;
            }
            let marker = Entry { row: None, op: "T", sequence: before, micros: now_micros(), offset: None };
            let labels = Labels { shard: &shard, source: &name, target: &target.to_string() };
            let layout = self.bind(source, &target, &Lineage::default(), false).await?;
            pieces.extend(sorting::pieces(&layout, &[vec![marker], Vec::new()], labels, Mode::Append)?);
        }
        Ok(())
    }
}
