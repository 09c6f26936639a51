use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::HumanCount;
use tailrace_change::TableName;
use tailrace_connector::{Finding, Verdict};
use tailrace_source_mysql::{MysqlConfig, SurveyedTable};
use toml::{Table, Value};

use crate::pipeline::{self, Document, Pipeline};

const PASSWORD: &str = "MYSQL_PASSWORD";

#[derive(clap::Args)]
pub struct InitArgs {
    /// mysql://USER:PASSWORD@HOST:PORT, with /DATABASE for only that one. The password may be in MYSQL_PASSWORD instead
    url: String,
    /// The pipeline's name [default: the database's, if there is one; with `-lake` for a warehouse]
    #[arg(long)]
    name: Option<String>,
    /// Write to Kafka at these brokers, in place of stdout
    #[arg(long, value_name = "HOST:PORT,...")]
    brokers: Option<String>,
    /// Keep a mirror in Iceberg tables in this folder or at this s3:// address, in place of stdout
    #[arg(long, value_name = "PLACE", conflicts_with = "brokers")]
    warehouse: Option<String>,
}

pub async fn run(args: InitArgs) -> Result<ExitCode> {
    let source = source(&args.url)?;
    let host = source["shards"]["main"][0].as_str().unwrap_or_default();
    let trial = toml::toml! { source = (source.clone()) };
    let config: MysqlConfig = Document(&trial.to_string()).source().map_err(anyhow::Error::msg)?;
    let tables =
        tailrace_source_mysql::survey(config.into(), host).await.map_err(|it| anyhow!("{it}\nfix: {}", it.fix))?;
    ensure!(!tables.is_empty(), "{host}: the account sees no table there; check the database's name, and grant SELECT");

    let file = file(&args, &source, &tables);
    let mut tried: Table = file.parse()?;
    tried["source"].as_table_mut().context("a source")?.insert("password".into(), source["password"].clone());
    let mut findings = super::check::check_source(&parse(&tried.to_string())?, super::check::Scope::Whole).await;
    findings.retain(|finding| finding.verdict != Verdict::Ok);

    let mut remarks = String::new();
    for Finding { verdict, message, fix, .. } in &findings {
        let label = if *verdict == Verdict::Fail { "To do first" } else { "Mind" };
        remarks += &comment(&format!("{label}: {message}. Fix: {}", fix.as_deref().unwrap_or_default()));
    }
    write!(std::io::stdout(), "{remarks}{}{file}", if remarks.is_empty() { "" } else { "\n" })?;
    if findings.iter().any(|finding| finding.verdict == Verdict::Fail) {
        bail!("the pipeline was printed, but {host} is not ready for it:\n{}", remarks.trim_end());
    }
    Ok(ExitCode::SUCCESS)
}

fn parse(text: &str) -> Result<Pipeline> {
    Pipeline::parse(&Document(text)).map_err(anyhow::Error::msg)
}

/// The `[source]` that the URL stands for, with its password.
fn source(url: &str) -> Result<Value> {
    ensure!(url.starts_with("mysql://"), "give mysql://USER:PASSWORD@HOST:PORT/DATABASE");
    let every_database =
        url::Url::parse(url).ok().filter(|url| url.path().trim_matches('/').is_empty()).map(|mut url| {
            url.set_path("/*");
            String::from(url)
        });
    let mut source = pipeline::from_url(every_database.as_deref().unwrap_or(url))?.parse::<Table>()?["source"].clone();
    if source["password"].as_str() == Some("") && std::env::var_os(PASSWORD).is_some() {
        source["password"] = format!("${{{PASSWORD}}}").into();
    }
    Ok(source)
}

/// A name must not end a comment.
fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}

fn pattern(database: &str, table: &str) -> Value {
    let part = |name: &str| if name.contains(['.', ',', '%', '\\', ' ']) { format!("`{name}`") } else { name.into() };
    format!("{}.{}", part(database), part(table)).into()
}

fn file(args: &InitArgs, source: &Value, tables: &[SurveyedTable]) -> String {
    let mut databases = BTreeMap::<&str, (u64, u64)>::new();
    for table in tables {
        let (count, rows) = databases.entry(&table.name.database).or_default();
        (*count, *rows) = (*count + 1, rows.saturating_add(table.rows));
    }
    let only = databases.keys().next().filter(|_| databases.len() == 1);
    let usual = only.map_or("mysql".into(), |name| name.replace(|it: char| !it.is_ascii_alphanumeric(), "_"));
    // Or applying it would replace the same database's pipeline to Kafka.
    let usual = if args.warehouse.is_some() { usual + "-lake" } else { usual };
    let name = Value::from(args.name.clone().unwrap_or(usual));
    let password = match source["password"].as_str() {
        Some("") => String::new(),
        _ => format!("password = \"${{{PASSWORD}}}\"  # from the environment; or \"${{file:/path}}\"\n"),
    };
    let listed: String = databases
        .iter()
        .map(|(database, (count, rows))| {
            format!("    {},  # tables: {count}; rows: about {}\n", pattern(database, "*"), HumanCount(*rows))
        })
        .collect();
    let keyless = tables.iter().filter(|table| !table.has_key && args.warehouse.is_some());
    let keyless: Vec<_> =
        keyless.map(|it| &it.name).map(|TableName { database, table }| pattern(database, table)).collect();
    let excluded = if keyless.is_empty() {
        "# exclude_tables = [\"*.tmp_*\"]".to_owned()
    } else {
        format!("# These have no key, which a mirror needs.\nexclude_tables = {}", Value::from(keyless))
    };
    let (user, start, tls, hosts) =
        (&source["user"], &source["start"], &source["tls"]["mode"], &source["shards"]["main"]);
    format!(
        r#"# Try it with `tailrace check FILE`. Start it with `tailrace run FILE`, or in a cluster with `tailrace apply FILE`.

# It names the topics and the checkpoints, so a pipeline that is renamed starts afresh.
name = {name}

[source]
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

# To spare the server:
# [limits]
# rows_per_second = 50000

[sink]
{}
"#,
        sink(args)
    )
}

fn sink(args: &InitArgs) -> String {
    match (args.brokers.as_deref().map(Value::from), args.warehouse.as_deref().map(Value::from)) {
        (Some(brokers), _) => format!("# Topics are named NAME.DATABASE.TABLE.\ntype = \"kafka\"\nbrokers = {brokers}"),
        (_, Some(warehouse)) => format!(
            "type = \"iceberg\"\nwarehouse = {warehouse}\n\
             # \"upsert\" keeps a mirror of each table; \"append\" a log of its changes.\nmode = \"upsert\""
        ),
        _ => {
            "# One Debezium record a line. For Kafka: type = \"kafka\" and brokers = \"HOST:PORT\".\ntype = \"stdout\""
                .into()
        }
    }
}
