//! A round passes if each table equals its source, or its state says that it does not.

use std::time::Duration;

use serde_json::Value;
use testbed::wait;

use super::site::{SHARDS, Site, TABLES};

/// This is a table of one task.
#[derive(PartialEq)]
struct Part {
    pipeline: String,
    shard: String,
    table: String,
}

/// This function stops the load, and panics if the tables do not settle. Then it copies each diverged table, as its
/// state advises, and requires that to end equal too. It returns their names.
pub fn require_equal_or_diverged(site: &mut Site, patience: Duration) -> Vec<String> {
    site.load.stop();
    let diverged = wait::eventually_within(patience, "every table is equal or diverged", || {
        let diverged = diverged_once_at_rest(site)?;
        require_equal_except(site, &diverged).map(|()| diverged)
    });
    let mut copied = Vec::new();
    if !diverged.is_empty() {
        wait::eventually_within(patience, "the copies of the diverged tables are equal", || {
            let still_diverged = diverged_once_at_rest(site)?;
            let names: Vec<_> = still_diverged.iter().map(Part::name).collect();
            for part in still_diverged {
                if !copied.contains(&part) {
                    site.insist(&["copy", &part.pipeline, &part.table, "--shard", &part.shard]);
                    copied.push(part);
                }
            }
            if names.is_empty() {
                require_equal_except(site, &[])
            } else {
                Err(format!("{names:?} stay diverged"))
            }
        });
    }
    site.has_lost_checkpoints = false;
    copied.iter().map(Part::name).collect()
}

/// It is an error while a task does not run, or copies or repairs a table.
fn diverged_once_at_rest(site: &mut Site) -> Result<Vec<Part>, String> {
    let tasks = site.cluster.list("tasks")?;
    if tasks.len() != site.pipelines.len() * SHARDS.len() {
        return Err(format!("there are {} tasks", tasks.len()));
    }
    let (text, mut diverged) = (
        |value: &Value| value.as_str().unwrap_or_default().to_owned(),
        Vec::new(),
    );
    for task in &tasks {
        let (pipeline, shard) = (text(&task["pipeline"]), text(&task["shard"]));
        // This is the one stop that is allowed, and its message must name the topic and the way on.
        let names_lost_topic = text(&task["problem"]).contains(&site.pipelines[0].0.checkpoint_topic());
        let advises_copy = text(&task["fix"]).contains("tailrace copy");
        if site.has_lost_checkpoints && task["state"] == "failed" && names_lost_topic && advises_copy {
            site.insist(&["copy", &pipeline, "--shard", &shard]);
        }
        if task["state"] != "running" {
            return Err(format!("a task does not run: {task}"));
        }
        for table in task["tables"].as_array().into_iter().flatten() {
            if table["state"] != "diverged" {
                return Err(format!("task {pipeline}/{shard} has {table}"));
            }
            diverged.push(Part {
                pipeline: pipeline.clone(),
                shard: shard.clone(),
                table: text(&table["table"]),
            });
        }
    }
    Ok(diverged)
}

fn require_equal_except(site: &Site, diverged: &[Part]) -> Result<(), String> {
    for (pipeline, sink) in &site.pipelines {
        for table in TABLES {
            for difference in sink.differences(pipeline, &site.shards, table) {
                let part = Part {
                    pipeline: pipeline.name().into(),
                    shard: difference.shard,
                    table: site.qualified(table),
                };
                if !diverged.contains(&part) {
                    return Err(format!(
                        "{} differs and is not diverged: {}",
                        part.name(),
                        difference.detail
                    ));
                }
            }
        }
    }
    Ok(())
}

impl Part {
    fn name(&self) -> String {
        format!("table {} of task {}/{}", self.table, self.pipeline, self.shard)
    }
}
