//! These checks find out which captured tables the account can see. The server hides those it may not read, so a
//! missing grant would otherwise look like an empty database.

use mysql_async::Row;
use mysql_async::prelude::Queryable;
use tailrace_change::{Error, ErrorKind, Result, TableName, TableSchema};
use tailrace_settings::Pattern;

use super::{Host, Session};
use crate::sql::{Clause, Creation, Dialect, quote, quote_table};
use crate::table_filter::TableFilter;

const COMMAND_DENIED: [u16; 3] = [1044, 1142, 1143];
/// This text stands for a wildcard in a name that nothing has.
const UNUSED_NAME: &str = "zq7";

pub async fn list_databases(session: &mut Session) -> Result<Vec<String>> {
    session
        .query_slow("list databases", "SELECT SCHEMA_NAME FROM information_schema.SCHEMATA")
        .await
}

/// This function returns the selected tables in order of name, each with the server's guess at its count of rows.
pub async fn list_tables(session: &mut Session, table_filter: &TableFilter) -> Result<Vec<(TableName, u64)>> {
    let databases: Vec<String> = list_databases(session).await?;
    let mut tables = Vec::new();
    for database in databases.iter().filter(|database| table_filter.touches(database)) {
        let sql = format!(
            "SELECT TABLE_NAME, TABLE_ROWS FROM information_schema.TABLES \
             WHERE TABLE_SCHEMA = {} AND TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED')",
            crate::sql::text_literal(database)
        );
        let found: Vec<(String, Option<u64>)> = session.query_slow("list tables", &sql).await?;
        tables.extend(
            found
                .into_iter()
                .map(|(table, rows)| (TableName::new(database, table), rows.unwrap_or(0))),
        );
    }
    tables.retain(|(name, _)| table_filter.contains(name));
    tables.sort();
    Ok(tables)
}

/// This function returns the patterns that may match a table of which the account cannot read all.
pub async fn hidden_patterns<'a>(session: &mut Session, table_filter: &'a TableFilter) -> Result<Vec<&'a Pattern>> {
    let mut hidden = Vec::new();
    for pattern in &table_filter.patterns.include {
        for database in databases_to_try(session, table_filter, pattern).await? {
            // The server checks the grant before it looks for the table, so a table that does not exist will do.
            let lacks_database = is_denied(session, &TableName::new(database, UNUSED_NAME)).await?;
            if lacks_database && (has_wildcard(pattern) || is_denied(session, &pattern.parts).await?) {
                hidden.push(pattern);
                break;
            }
        }
    }
    Ok(hidden)
}

/// This function returns databases that stand for all that a pattern can match.
async fn databases_to_try(session: &mut Session, table_filter: &TableFilter, pattern: &Pattern) -> Result<Vec<String>> {
    let mut databases = vec![pattern.parts.database.replace('*', UNUSED_NAME)];
    if pattern.ignores_case() && !pattern.parts.database.contains('*') {
        // A grant is on the name as the server spells it.
        let spelled = Vec::from_iter(
            list_databases(session)
                .await?
                .into_iter()
                .filter(|it| pattern.touches(it)),
        );
        databases = if spelled.is_empty() { databases } else { spelled };
    } else if pattern.parts.database.contains('*') {
        // A partial revoke takes single databases out of a global grant.
        let all: Vec<String> = list_databases(session).await?;
        databases.extend(
            all.into_iter()
                .filter(|it| table_filter.touches(it) && pattern.touches(it)),
        );
    }
    Ok(databases)
}

/// This function says whether the server lists every table that a pattern matches, even one that the account may not
/// read.
async fn lists_all(session: &mut Session, table_filter: &TableFilter, pattern: &Pattern) -> Result<bool> {
    for database in databases_to_try(session, table_filter, pattern).await? {
        if is_undescribed(session, &TableName::new(database, UNUSED_NAME)).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn has_wildcard(pattern: &Pattern) -> bool {
    pattern.parts.database.contains('*') || pattern.parts.table.contains('*')
}

/// This function fails if a copy could leave tables out. An account that is given single columns cannot be given their
/// whole database. It need only see every table's name, and a table that it may not read is then parked.
pub async fn require_select(
    session: &mut Session,
    table_filter: &TableFilter,
    visible: &[(TableName, u64)],
) -> Result<()> {
    for pattern in hidden_patterns(session, table_filter).await? {
        let scope = match (pattern.parts.database.contains('*'), has_wildcard(pattern)) {
            (true, _) => "*.*".to_owned(),
            (false, false) => quote_table(&pattern.parts),
            (false, true) => format!("{}.*", quote(&pattern.parts.database)),
        };
        let address = session.host.address.clone();
        let grant = format!("GRANT SELECT ON {scope} TO {};", session.host.login.account());
        if !visible.iter().any(|(name, _)| pattern.matches(name)) {
            return Err(Error::new(
                ErrorKind::PermissionDenied,
                format!("{address}: the account may not read {pattern}"),
                grant,
            ));
        } else if !has_wildcard(pattern) {
            continue;
        }
        let cause =
            format!("the account may read only some of {pattern}, and the server hides any others from the copy");
        let has_column_grants = tables_with_column_grants(session)
            .await?
            .iter()
            .any(|name| pattern.matches(name));
        let grant = match has_column_grants {
            true if lists_all(session, table_filter, pattern).await? => continue,
            true => format!("GRANT REFERENCES ON {scope} TO {};", session.host.login.account()),
            false => grant,
        };
        return Err(Error::new(
            ErrorKind::PermissionDenied,
            format!("{address}: {cause}"),
            format!("{grant} or name each table in source.tables."),
        ));
    }
    Ok(())
}

pub async fn tables_with_column_grants(session: &mut Session) -> Result<Vec<TableName>> {
    let sql = "SELECT DISTINCT TABLE_SCHEMA, TABLE_NAME FROM information_schema.COLUMN_PRIVILEGES \
               WHERE PRIVILEGE_TYPE = 'SELECT'";
    let rows: Vec<(String, String)> = session.query_slow("check its grants", sql).await?;
    Ok(rows
        .into_iter()
        .map(|(database, table)| TableName { database, table })
        .collect())
}

/// This function fails if a copy could not have read these columns of a table, as far as the sink has a use for them.
pub async fn require_columns(host: &Host, table: &TableSchema) -> Result<()> {
    let needed = table
        .columns
        .iter()
        .filter(|column| !host.login.config.omits(&table.name, &column.name));
    let needed: Vec<_> = needed.map(|column| quote(&column.name)).collect();
    let mut session = host.connect().await?;
    session.prepare_to_inspect().await?;
    if needed.is_empty() || !denies(&mut session, &needed.join(", "), &table.name).await? {
        return Ok(());
    }
    let columns = if needed.len() < table.columns.len() {
        format!(" ({})", needed.join(", "))
    } else {
        String::new()
    };
    let fix = format!(
        "GRANT SELECT{columns} ON {} TO {};",
        quote_table(&table.name),
        host.login.account()
    );
    Err(Error::new(
        ErrorKind::PermissionDenied,
        "the account may not read all that the pipeline takes of it, so it cannot be copied",
        fix,
    ))
}

/// This function says whether these are all of a table's columns. Only an account with some grant on the whole table
/// can tell, since the server hides a column on which it has none.
pub async fn sees_all_columns(session: &mut Session, table: &TableName, seen: &[String]) -> Result<bool> {
    let timeout = session.slow_query_timeout();
    let asking = async {
        match session
            .conn
            .query_first::<Row, _>(format!("SHOW CREATE TABLE {}", quote_table(table)))
            .await
        {
            Err(mysql_async::Error::Server(error)) if COMMAND_DENIED.contains(&error.code) => Ok(None),
            other => other,
        }
    };
    let shown = session.host.within(timeout, "check its grants", asking).await?;
    let Some(Ok(statement)) = shown.and_then(|row| row.get_opt::<Vec<u8>, _>(1)) else {
        return Ok(false);
    };
    // The server quotes names as the session's mode asks, and never puts text in double quotes.
    let dialect = Dialect {
        ansi_quotes: true,
        ..Dialect::default()
    };
    let clauses = Creation::read(&String::from_utf8_lossy(&statement), dialect).clauses;
    let is_seen = |clause: &Clause| !matches!(clause, Clause::Add { column, .. } if !seen.contains(&column.name));
    Ok(clauses.is_some_and(|clauses| clauses.iter().all(is_seen)))
}

pub async fn is_denied(session: &mut Session, table: &TableName) -> Result<bool> {
    denies(session, "*", table).await
}

/// This function says whether the account has no grant at all on a whole table, so that the server hides its
/// definition.
pub async fn is_undescribed(session: &mut Session, table: &TableName) -> Result<bool> {
    refuses(session, &format!("SHOW CREATE TABLE {}", quote_table(table))).await
}

async fn denies(session: &mut Session, columns: &str, table: &TableName) -> Result<bool> {
    refuses(session, &access_query(columns, table)).await
}

pub fn access_query(columns: &str, table: &TableName) -> String {
    format!("SELECT {columns} FROM {} LIMIT 0", quote_table(table))
}

async fn refuses(session: &mut Session, sql: &str) -> Result<bool> {
    if session.take_prefetched(sql).is_some() {
        return Ok(false);
    }
    let timeout = session.slow_query_timeout();
    let asking = async {
        match session.conn.query_drop(sql).await {
            Err(mysql_async::Error::Server(error)) => Ok(COMMAND_DENIED.contains(&error.code)),
            other => other.map(|()| false),
        }
    };
    session.host.within(timeout, "check its grants", asking).await
}
