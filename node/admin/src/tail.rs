//! This module runs `tail`.

use std::{
    io::{self, ErrorKind, Write},
    num::NonZeroU64,
    time::Duration,
};

use anyhow::Result;
use clap::Args;
use serde_json::{json, value::RawValue};
use tailrace_coordinator::{describe_status, notices::to_the_second};
use tailrace_proto::{
    ListNodesRequest, ListTablesRequest, TailRecord, TailRequest, TailResponse, admin_client::AdminClient,
};
use tokio::time::sleep;

use crate::{
    connection::{Cluster, ClusterArgs},
    output::{count, print_to_stderr, printable},
    table_list::unknown_table,
};

const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, Args)]
pub struct TailArgs {
    /// Name the pipeline
    pipeline: String,
    /// Show only the tables that match this database.table, where * is any text
    table: Option<String>,
    /// Keep to this shard
    #[arg(long)]
    shard: Option<String>,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<NonZeroU64>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn tail(args: TailArgs) -> Result<()> {
    let mut cluster = args.cluster.connect()?;
    // The node that is asked may be the next to fail.
    let nodes = cluster.call(AdminClient::list_nodes, ListNodesRequest {}).await?.nodes;
    cluster.also_try(nodes.into_iter().map(|node| node.address));
    let request = TailRequest {
        pipeline: args.pipeline.clone(),
        shard: args.shard,
        tables: args.table,
    };
    let mut printer = Printer {
        is_json: args.cluster.json,
        records_left: args.limit.map_or(u64::MAX, NonZeroU64::get),
    };
    // The table may be about to be made, so the command waits all the same.
    printer.print(TailResponse {
        notice: warning_of_table(&cluster, &request).await,
        ..TailResponse::default()
    })?;
    loop {
        let mut responses = cluster.call(AdminClient::tail, request.clone()).await?;
        print_to_stderr(&format!("Waiting for records of {}.", args.pipeline));
        let mut has_ended = false;
        while !has_ended {
            let answer = responses.message().await;
            has_ended = !matches!(answer, Ok(Some(_)));
            let response = match answer {
                Ok(Some(response)) => response,
                Ok(None) => lost("it has stopped"),
                Err(status) => lost(&describe_status(&status)),
            };
            match printer.print(response) {
                // The reader may go early, as in `tailrace tail orders | head`.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                printed => printed?,
            }
            if printer.records_left == 0 {
                return Ok(());
            }
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

/// A wrong request gets no warning, since the call for the records refuses it.
async fn warning_of_table(cluster: &Cluster, request: &TailRequest) -> Option<String> {
    let request = ListTablesRequest {
        pipeline: request.pipeline.clone(),
        shard: request.shard.clone(),
        tables: Some(request.tables.clone()?),
    };
    let response = cluster.call(AdminClient::list_tables, request.clone()).await.ok()?;
    unknown_table(cluster, request, &response).await
}

fn lost(cause: &str) -> TailResponse {
    TailResponse {
        notice: Some(format!(
            "records are missing until another node answers, since this one is lost: {cause}"
        )),
        ..TailResponse::default()
    }
}

struct Printer {
    is_json: bool,
    records_left: u64,
}

/// The value is passed on as its text, so that no number loses digits.
#[derive(serde::Serialize)]
struct Line<'a> {
    shard: &'a str,
    table: &'a str,
    operation: &'a str,
    time: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Box<RawValue>>,
    value: Box<RawValue>,
}

impl Printer {
    fn print(&mut self, response: TailResponse) -> io::Result<()> {
        let mut out = io::stdout().lock();
        match &response.notice {
            Some(notice) if self.is_json => writeln!(out, "{}", json!({"notice": notice}))?,
            Some(notice) => print_to_stderr(&format!("warning: {notice}")),
            None => {}
        }
        match response.left_out {
            0 => {}
            left_out if self.is_json => writeln!(out, "{}", json!({"left_out": left_out}))?,
            left_out => print_to_stderr(&format!("warning: {} left out", count(left_out, "record"))),
        }
        for record in &response.records {
            if self.records_left == 0 {
                break;
            }
            self.records_left -= 1;
            let line = if self.is_json {
                as_json(record)?
            } else {
                as_text(record)
            };
            writeln!(out, "{line}")?;
        }
        Ok(())
    }
}

fn as_json(record: &TailRecord) -> serde_json::Result<String> {
    // JSON has a line break only between its tokens.
    let raw = |text: &str| RawValue::from_string(text.replace(['\n', '\r'], " "));
    serde_json::to_string(&Line {
        shard: &record.shard,
        table: &record.table,
        operation: &record.operation,
        time: record.time.as_deref(),
        key: record.key.as_deref().map(raw).transpose()?,
        value: raw(&record.value)?,
    })
}

fn as_text(record: &TailRecord) -> String {
    let time = record.time.as_deref().map_or("-".to_owned(), to_the_second);
    let rows = match &record.key {
        Some(key) => format!("key {}", rows_of(key)),
        None => rows_of(&record.value),
    };
    let TailRecord {
        shard,
        table,
        operation,
        ..
    } = record;
    printable(&format!("{time}  {shard}  {table}  {operation}  {rows}")).replace('\n', " ")
}

/// This function takes the rows out of the envelopes that the formats put around them.
fn rows_of(text: &str) -> String {
    type Fields<'a> = std::collections::HashMap<String, &'a RawValue>;
    let fields: Fields = serde_json::from_str(text).unwrap_or_default();
    let both = |first: &str, second: &str| Some((fields.get(first)?.get(), fields.get(second)?.get()));
    if let Some((_, payload)) = both("schema", "payload").filter(|_| fields.len() == 2) {
        return rows_of(payload);
    }
    let is_row = |text: &str| text.starts_with('{');
    match (both("before", "after"), both("data", "metadata")) {
        (Some(("null", "null")), _) => String::new(),
        (Some(("null", row) | (row, "null")), _) if is_row(row) => row.to_owned(),
        (Some((before, after)), _) if is_row(before) && is_row(after) => format!("{before} -> {after}"),
        (_, Some((row, _))) if is_row(row) && fields.len() == 2 => row.to_owned(),
        _ => text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_shows_the_rows_without_their_envelope() {
        let cases = [
            (r#"{"before":null,"after":{"id":1.10},"op":"c"}"#, r#"{"id":1.10}"#),
            (
                r#"{"schema":{},"payload":{"before":{"v":1},"after":{"v":2}}}"#,
                r#"{"v":1} -> {"v":2}"#,
            ),
            (r#"{"data":{"id":1},"metadata":{}}"#, r#"{"id":1}"#),
            (r#"{"before":1,"after":2}"#, r#"{"before":1,"after":2}"#),
            (r#""plain""#, r#""plain""#),
        ];
        for (value, shown) in cases {
            assert_eq!(rows_of(value), shown);
        }
    }
}
