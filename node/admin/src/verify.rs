//! This module runs `verify`.

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use tailrace_proto::{Difference, TableVerdict, VerifyRequest, VerifyResponse, admin_client::AdminClient};

use crate::{
    connection::{ClusterArgs, Failure},
    exit,
    output::{count, print, printable, some_of, table},
};

const KEYS_SHOWN: usize = 20;

#[derive(Debug, Args)]
pub struct VerifyArgs {
    /// Name the pipeline
    pipeline: String,
    /// Compare only the tables that match this database.table, where * is any text
    tables: Option<String>,
    /// Keep to this shard
    #[arg(long)]
    shard: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn verify(
    VerifyArgs {
        pipeline,
        tables,
        shard,
        cluster,
    }: VerifyArgs,
) -> Result<()> {
    let request = VerifyRequest {
        pipeline: pipeline.clone(),
        shard,
        tables,
        prepares_switch: false,
    };
    let verdicts = compare(&cluster, request).await?.tables;
    print(cluster.json, &verdicts, |verdicts| render(&pipeline, verdicts))?;
    ensure!(
        passes(&verdicts),
        Failure {
            code: exit::UNHEALTHY,
            message: String::new()
        }
    );
    Ok(())
}

/// This function shows the progress of a verification, and returns its last response.
pub(crate) async fn compare(cluster: &ClusterArgs, request: VerifyRequest) -> Result<VerifyResponse> {
    let mut responses = cluster.connect()?.call(AdminClient::verify, request).await?;
    loop {
        let response = responses
            .message()
            .await
            .map_err(|status| anyhow!("{}", printable(status.message())))?;
        let Some(response) = response else {
            bail!("the node stopped before it had a result")
        };
        match &response.progress {
            Some(progress) if !cluster.json => crate::output::print_to_stderr(progress),
            Some(_) => {}
            None => return Ok(response),
        }
    }
}

pub(crate) fn differences(verdict: &TableVerdict) -> u64 {
    verdict.missing + verdict.extra + verdict.different
}

fn is_equal(verdict: &TableVerdict) -> bool {
    differences(verdict) == 0 && verdict.skipped.is_empty()
}

fn passes(verdicts: &[TableVerdict]) -> bool {
    !verdicts.is_empty() && verdicts.iter().all(is_equal)
}

pub(crate) fn render(pipeline: &str, verdicts: &[TableVerdict]) -> String {
    if verdicts.is_empty() {
        return "No table was compared.".to_owned();
    }
    let rows = verdicts.iter().map(|it| {
        let [equal, in_flight, missing, extra, different] =
            [it.equal, it.in_flight, it.missing, it.extra, it.different].map(|count| count.to_string());
        [it.table.clone(), equal, in_flight, missing, extra, different]
    });
    let mut text = table(["TABLE", "EQUAL", "IN FLIGHT", "MISSING", "EXTRA", "DIFFERENT"], rows) + "\n";
    for TableVerdict {
        table,
        skipped,
        differences,
        ..
    } in verdicts
    {
        text.extend(
            skipped
                .iter()
                .take(KEYS_SHOWN)
                .map(|why| format!("{table} was not compared on {why}\n")),
        );
        for difference in differences.iter().take(KEYS_SHOWN) {
            text += &format!(
                "{table} on {}: key {} {}\n",
                difference.shard,
                difference.key,
                describe(difference)
            );
        }
    }
    text + &summary(pipeline, verdicts)
}

fn describe(Difference { kind, columns, .. }: &Difference) -> String {
    match kind.as_str() {
        "overwritten" => "is missing, since another shard's row has the same key in the sink".to_owned(),
        "duplicate" => "is a duplicate: the source has it more than once, or the sink has it too often".to_owned(),
        "departed" => "is extra, and belongs to a shard that has left the pipeline".to_owned(),
        _ if columns.is_empty() => format!("is {kind}"),
        _ => format!("is {kind} in {}", some_of(columns)),
    }
}

fn summary(pipeline: &str, verdicts: &[TableVerdict]) -> String {
    let names = |is_chosen: fn(&TableVerdict) -> bool| -> Vec<String> {
        verdicts
            .iter()
            .filter(|verdict| is_chosen(verdict))
            .map(|verdict| verdict.table.clone())
            .collect()
    };
    let equal = names(is_equal);
    let differing = names(|verdict| differences(verdict) > 0);
    let skipped = names(|verdict| !verdict.skipped.is_empty());
    let mut lines = Vec::new();
    if !equal.is_empty() {
        lines.push(format!("No differences in {}.", count(equal.len(), "table")));
    }
    let in_flight: u64 = verdicts.iter().map(|verdict| verdict.in_flight).sum();
    if in_flight > 0 {
        lines.push(format!("Left out, as changed meanwhile: {}.", count(in_flight, "key")));
    }
    if !skipped.is_empty() {
        lines.push(format!("Not compared, on some or all shards: {}.", some_of(&skipped)));
    }
    if !differing.is_empty() {
        let keys = count(verdicts.iter().map(differences).sum::<u64>(), "key");
        lines.push(format!("Differences in {keys}, of {}.", some_of(&differing)));
    }
    let kinds = || {
        verdicts
            .iter()
            .flat_map(|verdict| &verdict.differences)
            .map(|difference| difference.kind.as_str())
    };
    if kinds().any(|kind| !matches!(kind, "overwritten" | "departed")) {
        lines.push(format!("`tailrace copy {pipeline} TABLE` mends a table."));
    }
    if kinds().any(|kind| kind == "overwritten") {
        lines.push("Shards reuse keys. Set format.shard_key_field, so that each shard keeps its rows.".to_owned());
    }
    let all = verdicts.iter().flat_map(|verdict| &verdict.differences);
    let retired = all.filter(|it| it.kind == "departed").map(|it| &it.shard);
    for shard in std::collections::BTreeSet::from_iter(retired) {
        lines.push(format!(
            "Shard {shard} has left the pipeline. `tailrace purge {pipeline} --shard {shard}` removes its rows."
        ));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tables_that_were_compared_and_are_equal_pass() {
        let equal = TableVerdict {
            table: "d.a".into(),
            equal: 3,
            ..TableVerdict::default()
        };
        let skipped = TableVerdict {
            table: "d.b".into(),
            skipped: vec!["shard s2: it is locked".into()],
            ..equal.clone()
        };
        assert!(passes(std::slice::from_ref(&equal)) && !passes(&[]));
        let verdicts = [equal, skipped];
        assert!(!passes(&verdicts));
        assert_eq!(
            summary("p", &verdicts),
            "No differences in 1 table.\nNot compared, on some or all shards: d.b."
        );
    }

    #[test]
    fn a_copy_is_not_advised_for_keys_that_shards_overwrite() {
        let differences = vec![Difference {
            kind: "overwritten".into(),
            ..Difference::default()
        }];
        let text = render(
            "p",
            &[TableVerdict {
                missing: 1,
                differences,
                ..TableVerdict::default()
            }],
        );
        assert!(
            text.contains("shard_key_field") && !text.contains("tailrace copy"),
            "{text}"
        );
    }
}
