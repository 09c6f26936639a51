//! This module runs a table's queries, and takes their rows a batch at a time.

use async_trait::async_trait;
use bytes::BytesMut;
use tailrace_change::{Batch, Cell, Change, Error, ErrorKind, Op, Result, SourceInfo, now_micros};
use tailrace_copy::{ChunkSize, Key, RowStream, Table};

use super::Definition;
use crate::connector::{RowSource, add_source_values};
use crate::lsn::Lsn;
use crate::wire::{Connection, fields};

const DOING: &str = "read it";

pub struct RowQuery<'a> {
    connection: &'a mut Connection,
    table: &'a Table<Definition>,
    /// The stream is held here, so the rows are said to stand here.
    lsn: Lsn,
    has_ended: bool,
}

pub fn empty_batch(table: &Table<Definition>, lsn: Lsn) -> Batch {
    let mut batch = Batch::default();
    let values = add_source_values(
        &mut batch,
        RowSource {
            lsn,
            ..RowSource::default()
        },
    );
    batch.add_origin(SourceInfo {
        commit_micros: Some(now_micros()),
        values,
        ..SourceInfo::default()
    });
    batch.add_table(&table.schema);
    batch
}

pub async fn find_key(connection: &mut Connection, table: &Table<Definition>, clauses: &str) -> Result<Option<Key>> {
    let mut query = RowQuery::start(connection, table, &table.details.select_key(clauses), Lsn(0)).await?;
    let row = query.next_row().await?;
    query.finish().await?;
    Ok(row.map(|row| table.details.key_in(&row)))
}

impl<'a> RowQuery<'a> {
    pub async fn start(
        connection: &'a mut Connection,
        table: &'a Table<Definition>,
        sql: &str,
        lsn: Lsn,
    ) -> Result<Self> {
        connection.start(DOING, sql).await?;
        let mut query = Self {
            connection,
            table,
            lsn,
            has_ended: false,
        };
        let first = query.next_row().await?.unwrap_or_default();
        if fields(&first).next().flatten() != Some(table.details.signature.as_bytes()) {
            return Err(Error::new(
                ErrorKind::Interrupted,
                "DDL has changed it ahead of the stream",
                "It is read once the stream has come as far.",
            ));
        }
        Ok(query)
    }

    #[inline]
    async fn next_row(&mut self) -> Result<Option<BytesMut>> {
        let row = self.connection.next_row(DOING).await?;
        self.has_ended = row.is_none();
        Ok(row)
    }

    /// This method returns the next rows and, unless the query has ended, the last of them.
    pub async fn next(&mut self, size: ChunkSize) -> Result<(Batch, Option<BytesMut>)> {
        let mut batch = empty_batch(self.table, self.lsn);
        while let Some(row) = self.next_row().await? {
            batch
                .changes
                .push(Change::new(Op::Read, 0, 0, batch.cells.len() as u32));
            let mut fields = fields(&row);
            for (kind, column) in self.table.details.types.iter().zip(&self.table.schema.columns) {
                let is_unused = || {
                    self.connection
                        .host
                        .config()
                        .unused_columns
                        .covers(&self.table.schema.name, &column.name)
                };
                let cell = match fields.next().ok_or_else(|| self.connection.host.unexpected(DOING))? {
                    Some(text) => kind
                        .cell(text, &mut batch)
                        .or_else(|| is_unused().then_some(Cell::Null)),
                    None => Some(Cell::Null),
                };
                batch
                    .cells
                    .push(cell.ok_or_else(|| crate::decode::refusal(&column.name))?);
            }
            if batch.changes.len() >= size.rows || batch.size() >= size.bytes {
                drop(fields);
                return Ok((batch, Some(row)));
            }
        }
        Ok((batch, None))
    }

    pub async fn finish(mut self) -> Result<()> {
        while !self.has_ended {
            self.next_row().await?;
        }
        Ok(())
    }
}

#[async_trait]
impl RowStream for RowQuery<'_> {
    async fn next_batch(&mut self, size: ChunkSize) -> Result<(Batch, bool)> {
        let (batch, last) = self.next(size).await?;
        Ok((batch, last.is_some()))
    }
}
