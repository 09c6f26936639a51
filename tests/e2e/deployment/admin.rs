//! These tests cover what an operator sees of a deployed cluster.

use serde_json::Value;
use testbed::tailrace::Outcome;
use testbed::wait;

use super::tools::{find, items, text};

pub trait Admin {
    fn admin(&self, arguments: &[&str]) -> Outcome;

    fn json(&self, command: &str) -> Result<Value, String> {
        let outcome = self.admin(&[command, "--json"]);
        if outcome.status.success() {
            Ok(outcome.json())
        } else {
            Err(outcome.to_string())
        }
    }

    /// This method waits until three voters in these zones share `tasks` running tasks, and gives the cluster's id.
    #[track_caller]
    fn settled(&self, zones: [&str; 3], tasks: usize) -> String {
        wait::eventually(&format!("three voters in {zones:?} share {tasks} tasks"), || {
            let (nodes, status) = (self.json("nodes")?, self.json("status")?);
            let is_in_place = |zone: &str| {
                let has_share = |node: &Value| node["tasks"] == tasks / 3 || node["tasks"] == tasks.div_ceil(3);
                items(&nodes)
                    .iter()
                    .any(|it| it["zone"] == zone && it["state"] == "up" && it["voter"] == true && has_share(it))
            };
            if items(&nodes).len() == 3 && zones.into_iter().all(is_in_place) && status["tasks"]["running"] == tasks {
                Ok(text(&status["cluster"]).to_owned())
            } else {
                Err(format!("{nodes}\n{status}"))
            }
        })
    }

    /// This method requires that the node of a zone, which has just exited, gave its tasks away and left no lease to
    /// run out.
    #[track_caller]
    fn assert_handed_over(&self, zone: &str) {
        let nodes = wait::eventually("the cluster answers", || self.json("nodes"));
        let node = find(items(&nodes), "zone", &zone.into());
        assert!(node["state"] == "stopped" && node["tasks"] == 0, "{node}");
    }
}
