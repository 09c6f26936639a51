//! The rules that hide columns need the names of the captured tables' columns. Listing them takes one query for each
//! database.

use std::collections::BTreeMap;

use tailrace_change::{Result, TableColumns, TableName};

use super::current_table_filter;
use crate::server::{Server, list_tables, sees_all_columns, tables_with_column_grants};
use crate::sql::{quote, text_literal};

pub async fn list_columns(server: &mut Server) -> Result<Vec<TableColumns>> {
    let session = &mut server.session;
    let table_filter = current_table_filter(session, &server.info.settings).await?;
    // Each table has its columns here, with the expressions that give their values.
    let mut tables: BTreeMap<TableName, Vec<(String, String)>> = list_tables(session, &table_filter)
        .await?
        .into_iter()
        .map(|(name, _)| (name, Vec::new()))
        .collect();
    let mut databases = Vec::from_iter(tables.keys().map(|name| name.database.clone()));
    databases.dedup();
    for database in databases {
        let sql = format!(
            "SELECT TABLE_NAME, COLUMN_NAME, GENERATION_EXPRESSION, COLUMN_DEFAULT FROM information_schema.COLUMNS \
             WHERE TABLE_SCHEMA = {}",
            text_literal(&database)
        );
        // A default of a binary column is no text.
        type Described = (String, String, Option<Vec<u8>>, Option<Vec<u8>>);
        for (table, column, generation, default) in session.query_slow::<Described>("list its columns", &sql).await? {
            let expressions = [generation.unwrap_or_default(), default.unwrap_or_default()].concat();
            if let Some(columns) = tables.get_mut(&TableName::new(&database, table)) {
                columns.push((column, String::from_utf8_lossy(&expressions).to_lowercase()));
            }
        }
    }
    let narrowly_granted = tables_with_column_grants(session).await?;
    let mut listed = Vec::new();
    for (name, described) in tables {
        let columns = Vec::from_iter(described.iter().map(|(column, _)| column.clone()));
        let may_be_partial = narrowly_granted.contains(&name);
        let is_partial = columns.is_empty() || may_be_partial && !sees_all_columns(session, &name, &columns).await?;
        listed.push(TableColumns {
            computed: computed(&described),
            name,
            columns,
            is_partial,
        });
    }
    Ok(listed)
}

/// The server prints each column of an expression in backticks. Its way of printing strings there is no valid SQL, so
/// the text is searched and not read.
fn computed(described: &[(String, String)]) -> Vec<(String, Vec<String>)> {
    let inputs = |expression: &str| {
        let names = described.iter().map(|(name, _)| name);
        Vec::from_iter(
            names
                .filter(|name| expression.contains(&quote(&name.to_lowercase())))
                .cloned(),
        )
    };
    let with_inputs = described.iter().filter(|(_, expression)| expression.contains('`'));
    with_inputs
        .map(|(column, expression)| (column.clone(), inputs(expression)))
        .collect()
}
