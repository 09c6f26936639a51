//! This is MySQL's part of [`tailrace_copy`], which runs the rounds and explains why they are correct.
//!
//! [`reader`] gives it the queries and [`log`] the binlog. The other modules hold the SQL and decode its rows.

mod cell;
mod chunk;
mod column;
mod definition;
mod key;
mod log;
mod reader;
mod visible;

use std::sync::Arc;

pub use definition::Definition;
pub use log::CopyLog;
pub use reader::MysqlTableReader;
use tailrace_change::{Result, TableSchema};
pub use visible::require_process;

use crate::decode::CharsetRegistry;
use crate::schema::current_table_filter;
use crate::server::{Server, list_tables};

/// This function returns the captured tables as the server describes them now. One that cannot be copied has a refusal
/// and no columns.
pub async fn describe(mut server: Server) -> Result<Vec<Arc<TableSchema>>> {
    let charsets = CharsetRegistry::of(&mut server).await?;
    let table_filter = current_table_filter(&mut server.session, &server.info.settings).await?;
    let mut tables = Vec::new();
    for (name, _) in list_tables(&mut server.session, &table_filter).await? {
        match Definition::read(&mut server.session, &charsets, &name).await {
            Ok(Some(definition)) => tables.push(definition.table),
            Ok(None) => {}
            Err(error) if error.is_fatal() => {
                let without_columns = TableSchema::unshared(name, Vec::new(), Vec::new());
                tables.push(Arc::new(TableSchema {
                    refusal: Some(error),
                    ..without_columns
                }));
            }
            Err(error) => return Err(error.context(format_args!("table {name}"))),
        }
    }
    Ok(tables)
}
