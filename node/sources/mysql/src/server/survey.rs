//! A survey shows what a server holds to someone who is about to write a pipeline.

use std::collections::BTreeSet;
use std::sync::Arc;

use tailrace_change::{Result, TableName};

use super::check::KEYLESS;
use super::info::Settings;
use super::{Host, Login, list_tables};
use crate::config::MysqlConfig;
use crate::schema::current_table_filter;

pub struct SurveyedTable {
    pub name: TableName,
    /// The count is the server's estimate.
    pub rows: u64,
    pub has_key: bool,
}

/// This function returns the tables that `config` chooses and the account can see, in order of name.
pub async fn survey(config: Arc<MysqlConfig>, address: &str) -> Result<Vec<SurveyedTable>> {
    let mut session = Host {
        login: Login::new(config),
        address: address.into(),
    }
    .connect()
    .await?;
    let settings = Settings::read(&mut session).await?;
    let table_filter = current_table_filter(&mut session, &settings).await?;
    let keyless: Vec<(String, String)> = session.query_slow("inspect its tables", KEYLESS).await?;
    let keyless: BTreeSet<_> = keyless
        .into_iter()
        .map(|(database, table)| TableName { database, table })
        .collect();
    let tables = list_tables(&mut session, &table_filter).await?.into_iter();
    Ok(tables
        .map(|(name, rows)| SurveyedTable {
            has_key: !keyless.contains(&name),
            name,
            rows,
        })
        .collect())
}
