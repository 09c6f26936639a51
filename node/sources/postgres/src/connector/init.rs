//! `tailrace init` gets its `[source]` from here, written from what the server holds.

use std::collections::BTreeMap;

use indicatif::HumanCount;
use tailrace_change::TableName;
use tailrace_connector::{Requirements, SourceDraft, SourceSetup, SourceType};
use tailrace_settings::Document;
use toml::{Table, Value};
use url::Url;

use super::from_url;
use crate::catalog::Catalog;
use crate::{PostgresConfig, PostgresSource};

const PASSWORD_VARIABLE: &str = "PGPASSWORD";

pub async fn draft(url: Url, requirements: Requirements) -> Result<SourceDraft, String> {
    let mut source = from_url::settings(&url)?;
    if source["password"].as_str() == Some("") && std::env::var_os(PASSWORD_VARIABLE).is_some() {
        source["password"] = format!("${{{PASSWORD_VARIABLE}}}").into();
    }
    let host = source["shards"]["main"][0].as_str().unwrap_or_default().to_owned();
    let trial = Table::from_iter([("source".to_owned(), Value::Table(source.clone()))]);
    let config: PostgresConfig = Document(&trial.to_string()).source()?;
    let name = config
        .database
        .replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let config = config.prepare(SourceSetup {
        pipeline: &name,
        requirements: &Requirements::default(),
    })?;

    let catalog = PostgresSource::new(config.into(), "main")
        .catalog(std::slice::from_ref(&host))
        .await;
    let catalog = catalog.map_err(|error| format!("{error}\nfix: {}", error.fix))?;
    if catalog.tables.is_empty() {
        return Err(format!("{host}: that database has no table; check its name"));
    }
    Ok(SourceDraft {
        name,
        host,
        text: section(&source, &catalog, requirements.needs_keys),
        secrets: Table::from_iter([("password".to_owned(), source["password"].clone())]),
    })
}

fn pattern(name: &TableName) -> Value {
    let part = |name: &str| {
        if name.contains(['.', ',', '%', '\\', ' ']) {
            format!("`{name}`")
        } else {
            name.into()
        }
    };
    format!("{}.{}", part(&name.database), part(&name.table)).into()
}

fn section(source: &Table, catalog: &Catalog, needs_keys: bool) -> String {
    let password = match source["password"].as_str() {
        Some("") => String::new(),
        _ => format!("password = \"${{{PASSWORD_VARIABLE}}}\"  # from the environment; or \"${{file:/path}}\"\n"),
    };
    let (mut schemas, mut unfit) = (BTreeMap::<&str, (u64, u64)>::new(), Vec::new());
    for (name, table) in &catalog.tables {
        let (tables, rows) = schemas.entry(&name.database).or_default();
        (*tables, *rows) = (*tables + 1, rows.saturating_add(table.estimated_rows()));
        if needs_keys && table.key.is_empty() || table.leaves.iter().any(|leaf| !leaf.is_logged) {
            unfit.push(pattern(name));
        }
    }
    let line = |(schema, (tables, rows))| {
        format!(
            "    {},  # tables: {tables}; rows: about {}\n",
            pattern(&TableName::new(schema, "*")),
            HumanCount(rows)
        )
    };
    let listed: String = schemas.into_iter().map(line).collect();
    let excluded = match unfit.is_empty() {
        true => "# exclude_tables = [\"*.tmp_*\"]".to_owned(),
        false => format!(
            "# These are unlogged, or lack the key that a mirror needs.\nexclude_tables = {}",
            Value::from(unfit)
        ),
    };
    let [user, database, publication, start] = ["user", "database", "publication", "start"].map(|key| &source[key]);
    let (tls, hosts) = (&source["tls"]["mode"], &source["shards"]["main"]);
    format!(
        r#"[source]
type = "postgres"
user = {user}
{password}database = {database}
# You make the publication; `tailrace check` prints the statement.
publication = {publication}
# SCHEMA.TABLE, where * is any run of characters.
tables = [
{listed}]
{excluded}
# "copy" sends the tables' rows and then their changes; "latest" only the changes from now on.
start = {start}

[source.tls]
# "verify_identity", with a ca_file, also checks who the server is.
mode = {tls}

[source.shards]
# A line for each replica set. List its standbys too, and the task follows a failover.
main = {hosts}
"#
    )
}
