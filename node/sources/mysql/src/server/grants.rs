//! Which captured tables the account can see. The server hides those it may not read, so a missing grant would
//! otherwise look like an empty database.

use mysql_async::prelude::Queryable;
use tailrace_change::{Error, Result, TableName};

use super::Session;
use crate::selection::Selection;
use crate::sql::{quote, quote_table};

const COMMAND_DENIED: [u16; 3] = [1044, 1142, 1143];

/// The selected tables in order of name, each with the server's guess at its count of rows.
pub async fn list_tables(session: &mut Session, selection: &Selection) -> Result<Vec<(TableName, u64)>> {
    let databases: Vec<String> = session.query("list databases", "SHOW DATABASES").await?;
    let mut tables = Vec::new();
    for database in databases.iter().filter(|database| selection.touches(database)) {
        let sql = format!(
            "SELECT TABLE_NAME, TABLE_ROWS FROM information_schema.TABLES \
             WHERE TABLE_SCHEMA = {} AND TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED')",
            crate::sql::text_literal(database)
        );
        let found: Vec<(String, Option<u64>)> = session.query_patiently("list tables", &sql).await?;
        tables.extend(found.into_iter().map(|(table, rows)| (TableName::new(database, table), rows.unwrap_or(0))));
    }
    tables.retain(|(name, _)| selection.contains(name));
    tables.sort();
    Ok(tables)
}

/// Fails if a pattern's tables cannot be read at all. Returns a warning for each that is granted only table by table.
pub async fn require_select(
    session: &mut Session,
    selection: &Selection,
    visible: &[(TableName, u64)],
) -> Result<Vec<Error>> {
    let mut warnings = Vec::new();
    for pattern in &selection.include {
        // The server checks the grant before it looks for the table, so any matching name will do.
        let TableName { database, table } = &pattern.parts;
        let sample = TableName::new(database.replace('*', "x"), table.replace('*', "x"));
        if !is_denied(session, &sample).await? {
            continue;
        }
        let scope = match (database.contains('*'), pattern.is_exact()) {
            (true, _) => "*.*".to_owned(),
            (false, true) => quote_table(&pattern.parts),
            (false, false) => format!("{}.*", quote(database)),
        };
        let fix = format!("GRANT SELECT ON {scope} TO {};", session.host.login.account());
        if pattern.is_exact() || !visible.iter().any(|(name, _)| pattern.matches(name)) {
            return Err(Error::lasting(format!("{}: the account may not read {pattern}", session.host.address), fix));
        }
        warnings.push(Error::passing(
            format!("only some of {pattern} may be readable, and others would not be copied"),
            fix,
        ));
    }
    Ok(warnings)
}

pub async fn is_denied(session: &mut Session, table: &TableName) -> Result<bool> {
    let patience = session.patience();
    let asking = async {
        match session.conn.query_drop(format!("SELECT * FROM {} LIMIT 0", quote_table(table))).await {
            Err(mysql_async::Error::Server(error)) => Ok(COMMAND_DENIED.contains(&error.code)),
            other => other.map(|()| false),
        }
    };
    session.host.within(patience, "check its grants", asking).await
}
