//! The queries that read a table.

use mysql_async::prelude::Queryable;
use mysql_async::{BinaryProtocol, QueryResult, Row};
use tailrace_change::{Batch, Change, Error, Op, Result, SourceInfo, now_micros};

use super::definition::Definition;
use super::key::{Key, Order, in_order, midpoint, order_by};
use super::state::KeyRange;
use crate::executed_set::BinlogPosition;
use crate::server::{Flavor, Host, Session};

/// How many chunks a range must hold to be worth a second connection.
const CHUNKS_IN_A_SPLIT: u64 = 8;

/// Text comes as it is stored, to be converted by the same code as the binlog's. Where a key is a column's prefix the
/// server sorts, by default on only 1024 bytes; keys that differ later would come out of order, and be skipped. The log
/// is held while a query runs, so a query waits only briefly for a locked table.
const SETUP: &str = "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', \
    character_set_results = NULL, autocommit = 1, sql_select_limit = 18446744073709551615, sql_big_selects = 1, \
    net_write_timeout = 3600, max_sort_length = 4096, lock_wait_timeout = 1";

pub async fn connect(host: &Host, flavor: Flavor) -> Result<Session> {
    let mut session = host.connect().await?;
    let doing = "prepare a session for the copy";
    session.run(doing, SETUP).await?;
    session.run(doing, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY").await?;
    // A table without a key is read in one query, which a server-wide time limit would end again and again.
    let time_limit = if flavor == Flavor::Mariadb { "max_statement_time" } else { "max_execution_time" };
    session.run(doing, &format!("SET {time_limit} = 0")).await?;
    // The binlog has a generated invisible key even where the server is told to hide it.
    if flavor == Flavor::Mysql && session.conn.server_version() >= (8, 0, 30) {
        session.run(doing, "SET show_gipk_in_create_table_and_information_schema = ON").await?;
    }
    Ok(session)
}

#[derive(Clone, Copy)]
pub struct Size {
    pub rows: usize,
    pub bytes: usize,
}

pub struct Chunk {
    pub batch: Batch,
    /// The last row's key, if the range may hold more.
    pub next: Option<Key>,
}

/// A query's rows, taken a batch at a time.
pub struct Scan<'a> {
    rows: QueryResult<'a, 'static, BinaryProtocol>,
    definition: &'a Definition,
    log_position: &'a BinlogPosition,
    host: Host,
    patience: std::time::Duration,
}

impl<'a> Scan<'a> {
    pub async fn start(
        session: &'a mut Session,
        definition: &'a Definition,
        clauses: &str,
        log_position: &'a BinlogPosition,
    ) -> Result<Self> {
        let (host, patience) = (session.host.clone(), session.patience());
        // Prepared, since only the binary protocol gives every digit of a FLOAT.
        let query = session.conn.exec_iter(format!("{} {clauses}", definition.select), ());
        Ok(Self { rows: host.within(patience, "read it", query).await?, definition, log_position, host, patience })
    }

    /// The next rows and, unless the query has ended, the last of them.
    pub async fn next(&mut self, size: Size) -> Result<(Batch, Option<Row>)> {
        let mut batch = Batch::default();
        let file = batch.add_text(&self.log_position.file);
        let origin = batch.add_origin(SourceInfo {
            micros: now_micros(),
            file,
            offset: self.log_position.offset,
            ..SourceInfo::default()
        });
        let table = batch.add_table(&self.definition.table);
        let reading = async {
            while let Some(row) = self.rows.next().await? {
                batch.changes.push(Change {
                    op: Op::Read,
                    is_repeat: false,
                    table,
                    origin,
                    row: 0,
                    first_cell: batch.cells.len() as u32,
                });
                if self.definition.add_cells(&row, &mut batch).is_none() {
                    return Ok(Err(Error::passing(
                        "a value is not of its column's type",
                        "The copy reads the definition again.",
                    )));
                }
                if batch.changes.len() >= size.rows || batch.size() >= size.bytes {
                    return Ok(Ok(Some(row)));
                }
            }
            Ok(Ok(None))
        };
        let last = self.host.within(self.patience, "read it", reading).await??;
        Ok((batch, last))
    }

    pub async fn finish(self) -> Result<()> {
        self.host.within(self.patience, "read it", self.rows.drop_result()).await
    }
}

pub async fn read(
    session: &mut Session,
    definition: &Definition,
    range: &KeyRange,
    size: Size,
    log_position: &BinlogPosition,
) -> Result<Chunk> {
    let key = &definition.key;
    let clauses = format!("{} LIMIT {}", in_order(key, range), size.rows);
    let mut scan = Scan::start(session, definition, &clauses, log_position).await?;
    let (batch, last) = scan.next(size).await?;
    scan.finish().await?;
    let next = last.map(|row| {
        key.iter().zip(&definition.key_places).map(|(column, log_position)| column.part(&row[*log_position])).collect()
    });
    Ok(Chunk { batch, next })
}

/// The table's last key. Rows after it can only come later, and so through the log.
pub async fn last_key(session: &mut Session, definition: &Definition) -> Result<Option<Key>> {
    find_key(session, definition, &format!("ORDER BY {} LIMIT 1", order_by(&definition.key, true))).await
}

/// A bound inside a range that is long enough for two connections.
pub async fn split(
    session: &mut Session,
    definition: &Definition,
    range: &KeyRange,
    chunk_rows: usize,
) -> Result<Option<Key>> {
    let (key, least) = (&definition.key, chunk_rows as u64 * CHUNKS_IN_A_SPLIT);
    if key[0].order == Order::Integer && (key.len() == 1 || midpoint(range, least).is_some()) {
        return Ok(midpoint(range, least));
    }
    let clauses = format!("{} LIMIT 1 OFFSET {least}", in_order(key, range));
    Ok(find_key(session, definition, &clauses).await?.filter(|bound| *bound != range.upto))
}

async fn find_key(session: &mut Session, definition: &Definition, clauses: &str) -> Result<Option<Key>> {
    let expressions: Vec<_> = definition.key.iter().map(|column| column.expression()).collect();
    let sql = format!("SELECT {} FROM {} {clauses}", expressions.join(", "), definition.from);
    let row: Option<Row> = session.host.within(session.patience(), "read it", session.conn.exec_first(sql, ())).await?;
    Ok(row.map(|row| definition.key.iter().zip(row.unwrap()).map(|(column, value)| column.part(&value)).collect()))
}
