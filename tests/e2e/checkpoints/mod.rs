//! Edits, resets, restores and lost checkpoints leave each table equal to its source, or saying that it is not.

mod edits;
mod gaps;
mod requests;
mod restores;

use serde_json::Value;
use testbed::tailrace::{Outcome, data_dir};
use testbed::{Cluster, Pipeline, Tailrace, machine, wait};

/// This is a data folder for one `run` after another.
struct Runs(String);

impl Runs {
    fn new() -> Self {
        Self(data_dir())
    }

    #[track_caller]
    fn catch_up(&self, pipeline: &Pipeline, options: &[&str]) -> Outcome {
        Tailrace::command(
            &[
                &["run", &pipeline.file(), "--data-dir", &self.0, "--until-caught-up"],
                options,
            ]
            .concat(),
        )
    }
}

/// This function waits until the pipeline's one task is as wanted, and gives it.
#[track_caller]
fn task_where(cluster: &mut Cluster, pipeline: &Pipeline, wanted: impl Fn(&Value) -> bool) -> Value {
    wait::eventually("the task is as wanted", || {
        let task = cluster
            .list("tasks")?
            .into_iter()
            .find(|task| task["pipeline"] == pipeline.name());
        let task = task.ok_or("there is none")?;
        if wanted(&task) { Ok(task) } else { Err(task.to_string()) }
    })
}

/// This function waits until the pipeline's one task has checkpointed this GTID set.
#[track_caller]
fn wait_for_position(cluster: &mut Cluster, pipeline: &Pipeline, gtids: &str) {
    wait::eventually("the task has reached the position", || {
        let positions = cluster
            .admin(&["position", pipeline.name(), "--json"])
            .succeeded()
            .json();
        if positions[0]["position"]["gtids"] == gtids {
            Ok(())
        } else {
            Err(positions.to_string())
        }
    });
}

#[track_caller]
fn reset(cluster: &mut Cluster, pipeline: &Pipeline, position: &[&str]) -> Outcome {
    cluster.admin(&[&["position", pipeline.name(), "--shard", "s1", "--reset"], position].concat())
}

/// This function returns the file.
fn back_up(cluster: &mut Cluster) -> String {
    let file = machine::scratch("backup").join("backup.json").display().to_string();
    cluster.admin(&["backup", &file]).succeeded();
    file
}

fn restore(backup: &str) -> Cluster {
    let (data_dir, mut cluster) = (data_dir(), Cluster::default());
    Tailrace::command(&["restore", backup, "--data-dir", &data_dir]).succeeded();
    cluster.add_on("a", data_dir);
    cluster
}
