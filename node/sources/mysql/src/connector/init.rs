//! `tailrace init` gets its `[source]` from here, written from what the server holds.

use std::collections::BTreeMap;

use indicatif::HumanCount;
use tailrace_connector::{Requirements, SourceDraft};
use tailrace_settings::Document;
use toml::{Table, Value};
use url::Url;

use super::from_url;
use crate::config::MysqlConfig;
use crate::server::{SurveyedTable, survey};

const PASSWORD_VARIABLE: &str = "MYSQL_PASSWORD";

#[derive(Default)]
struct DatabaseSize {
    tables: u64,
    rows: u64,
}

pub async fn draft(url: Url, requirements: Requirements) -> Result<SourceDraft, String> {
    let source = settings(url)?;
    let host = source["shards"]["main"][0].as_str().unwrap_or_default().to_owned();
    let trial = Table::from_iter([("source".to_owned(), Value::Table(source.clone()))]);
    let config: MysqlConfig = Document(&trial.to_string()).source()?;

    let tables = survey(config.into(), &host)
        .await
        .map_err(|error| format!("{error}\nfix: {}", error.fix))?;
    if tables.is_empty() {
        return Err(format!(
            "{host}: the account sees no table there; check the database's name, and grant SELECT"
        ));
    }
    Ok(SourceDraft {
        name: pipeline_name(&tables),
        host,
        text: section(&source, &tables, requirements.needs_keys),
        secrets: Table::from_iter([("password".to_owned(), source["password"].clone())]),
    })
}

/// Here a URL may leave out the database, to mean all, and the password, which then comes from the environment.
fn settings(mut url: Url) -> Result<Table, String> {
    if url.path().trim_matches('/').is_empty() {
        url.set_path("/*");
    }
    let mut source = from_url::settings(&url)?;
    if source["password"].as_str() == Some("") && std::env::var_os(PASSWORD_VARIABLE).is_some() {
        source["password"] = format!("${{{PASSWORD_VARIABLE}}}").into();
    }
    Ok(source)
}

fn databases(tables: &[SurveyedTable]) -> BTreeMap<&str, DatabaseSize> {
    let mut databases = BTreeMap::<&str, DatabaseSize>::new();
    for table in tables {
        let size = databases.entry(&table.name.database).or_default();
        size.tables += 1;
        size.rows = size.rows.saturating_add(table.rows);
    }
    databases
}

fn pipeline_name(tables: &[SurveyedTable]) -> String {
    match Vec::from_iter(databases(tables).into_keys())[..] {
        [only] => only.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"),
        _ => "mysql".into(),
    }
}

fn pattern(database: &str, table: &str) -> Value {
    let part = |name: &str| {
        if name.contains(['.', ',', '%', '\\', ' ']) {
            format!("`{name}`")
        } else {
            name.into()
        }
    };
    format!("{}.{}", part(database), part(table)).into()
}

fn exclusions(tables: &[SurveyedTable], needs_keys: bool) -> String {
    let keyless = tables.iter().filter(|table| !table.has_key);
    let keyless: Vec<_> = keyless
        .map(|table| pattern(&table.name.database, &table.name.table))
        .collect();
    if needs_keys && !keyless.is_empty() {
        format!(
            "# These have no key, which a mirror needs.\nexclude_tables = {}",
            Value::from(keyless)
        )
    } else {
        "# exclude_tables = [\"*.tmp_*\"]".to_owned()
    }
}

fn section(source: &Table, tables: &[SurveyedTable], needs_keys: bool) -> String {
    let password = match source["password"].as_str() {
        Some("") => String::new(),
        _ => format!("password = \"${{{PASSWORD_VARIABLE}}}\"  # from the environment; or \"${{file:/path}}\"\n"),
    };
    let mut listed = String::new();
    for (database, size) in databases(tables) {
        let all_tables = pattern(database, "*");
        listed += &format!(
            "    {all_tables},  # tables: {}; rows: about {}\n",
            size.tables,
            HumanCount(size.rows)
        );
    }
    let excluded = exclusions(tables, needs_keys);
    let user = &source["user"];
    let start = &source["start"];
    let tls = &source["tls"]["mode"];
    let hosts = &source["shards"]["main"];
    format!(
        r#"[source]
type = "mysql"
user = {user}
{password}# DATABASE.TABLE, where * is any run of characters.
tables = [
{listed}]
{excluded}
# "copy" sends the tables' rows and then their changes; "latest" only the changes from now on.
start = {start}

[source.tls]
# "verify_identity", with a ca_file, also checks who the server is.
mode = {tls}

[source.shards]
# A line for each replica set. List its replicas too, and the task follows a failover.
main = {hosts}
"#
    )
}

#[cfg(test)]
mod tests {
    use tailrace_change::TableName;

    use super::*;

    fn table(database: &str, name: &str, has_key: bool) -> SurveyedTable {
        SurveyedTable {
            name: TableName::new(database, name),
            rows: 600,
            has_key,
        }
    }

    #[test]
    fn a_draft_hides_the_password_and_leaves_keyless_tables_out_only_where_keys_are_needed() {
        let source = settings("mysql://cdc:hunter2@127.0.0.1".parse().unwrap()).unwrap();
        let tables = [table("shop", "log", false), table("shop", "orders", true)];
        for (needs_keys, excluded) in [(false, 0), (true, 1)] {
            let text = section(&source, &tables, needs_keys);
            assert!(!text.contains("hunter2"));
            assert!(text.contains("\"shop.*\",  # tables: 2; rows: about 1,200\n"), "{text}");
            let config: MysqlConfig = Document(&text).source().unwrap();
            assert_eq!(config.exclude_tables.len(), excluded);
        }
    }

    #[test]
    fn a_pipeline_is_named_after_its_only_database() {
        assert_eq!(
            pipeline_name(&[table("my shop", "a", true), table("my shop", "b", true)]),
            "my_shop"
        );
        assert_eq!(
            pipeline_name(&[table("shop", "a", true), table("blog", "a", true)]),
            "mysql"
        );
    }
}
