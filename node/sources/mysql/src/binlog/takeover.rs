//! A task can go on where Debezium stopped, which is nearly always inside a transaction: a record's offset counts the
//! events since its BEGIN, and the rows done of the next. Those are read here and counted as a [`Partial`] counts them.

use std::path::Path;

use tailrace_change::{Error, ErrorKind, Result};

use super::event::{Event, EventKind};
use super::locate::LogScan;
use super::maps::TableMapCache;
use super::rows::Rows;
use crate::decode::CharsetRegistry;
use crate::executed_set::{BinlogPosition, ExecutedSet, TransactionId};
use crate::position::{Partial, Position, Skip};
use crate::server::Server;
use crate::start::ConnectOffset;

/// `executed_set` holds the transactions before the one that the offset may be inside.
pub async fn take_over(
    mut server: Server,
    executed_set: ExecutedSet,
    offset: &ConnectOffset,
    spill_dir: &Path,
) -> Result<Position> {
    let log_position = offset.log_position();
    let address = server.host.address.clone();
    let misfit = || {
        let cause = format!("{address} does not have the transaction at {log_position} in which Debezium stopped");
        Error::new(
            ErrorKind::Config,
            cause,
            "Name the host that the connector read, or remove `event` and `row` to send it whole.",
        )
    };
    let mut scan = LogScan::open(&server.host, &executed_set, spill_dir).await?;
    let mut position = Position::new(executed_set);
    let gtid = loop {
        match scan.next().await? {
            Some(event) if event.kind() == EventKind::Gtid => break event,
            Some(_) => {}
            None if offset.skip.row > 0 => return Err(misfit()),
            None => return Ok(position),
        }
    };
    let header = scan.gtid_header(&gtid)?;
    let start = BinlogPosition {
        file: scan.events.log_position.file.clone(),
        offset: gtid.offset,
    };
    let first = if header.begins {
        gtid
    } else {
        first_statement(&mut scan).await?
    };
    let begins = header.begins || says(&first, "BEGIN");
    // `tailrace export` gives no file, or the transaction's very start.
    let is_inside = log_position.file.is_empty()
        || log_position.file == start.file && (start.offset..=first.offset).contains(&log_position.offset);

    if header.is_xa || says(&first, "XA ") {
        // Debezium counts nothing in these, and sends their rows before their outcome is known.
        tracing::warn!(
            "{address}: rows that Debezium has sent of XA transaction {} are sent again",
            header.id
        );
    } else if begins && is_inside {
        let table_filter = server.table_filter();
        let maps = TableMapCache::new(
            server.host.clone(),
            CharsetRegistry::of(&mut server).await?,
            table_filter,
        );
        if !skip_into(&mut scan, maps, &header.id, offset.skip, &mut position).await? {
            return Err(misfit());
        }
    } else if !begins && scan.events.log_position == log_position {
        // After DDL, `gtids` lags until the next transaction.
        position.executed_set.add(&header.id, &log_position);
    } else if offset.skip.row > 0 {
        return Err(misfit());
    }
    Ok(position)
}

async fn first_statement(scan: &mut LogScan) -> Result<Event> {
    loop {
        let event = scan.events.wait().await?;
        if !matches!(event.kind(), EventKind::Harmless | EventKind::Heartbeat) {
            return Ok(event);
        }
    }
}

fn says(event: &Event, start: &str) -> bool {
    event.kind() == EventKind::Query
        && event
            .query()
            .is_ok_and(|query| query.text.starts_with(start.as_bytes()))
}

/// This function records in `position` what `skip` covers of the transaction whose BEGIN was just read. It returns
/// false if the transaction is shorter.
async fn skip_into(
    scan: &mut LogScan,
    mut maps: TableMapCache,
    id: &TransactionId,
    skip: Skip,
    position: &mut Position,
) -> Result<bool> {
    let mut bytes = 0;
    let mut crc = crc32fast::Hasher::new();
    for index in 1..=skip.event {
        let event = scan.events.wait().await?;
        let is_last = index == skip.event;
        match event.kind() {
            EventKind::TableMap => maps.load(event.data()).await?,
            EventKind::Rows => {
                let rows = Rows::parse(event.code(), event.data()).map_err(|why| scan.unreadable(why))?;
                let sent = rows
                    .first(is_last.then_some(skip.row), &maps)
                    .map_err(|why| scan.unreadable(why))?;
                crc.update(sent);
                bytes += sent.len() as u64;
            }
            _ if is_last && skip.row > 0 => return Ok(false),
            kind if kind == EventKind::Commit || says(&event, "COMMIT") => {
                position.executed_set.add(id, &scan.events.log_position);
                return Ok(is_last);
            }
            EventKind::Gtid => return Ok(false),
            _ => {}
        }
    }
    if bytes > 0 {
        position.partial.insert(
            id.to_string(),
            Partial {
                bytes,
                crc32: crc.finalize(),
                skip: Some(skip),
            },
        );
    }
    Ok(true)
}
