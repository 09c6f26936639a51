//! Grafana's provisioning and dashboard, against a Prometheus that scrapes a real cluster.

use std::path::{Path, PathBuf};

use serde_json::Value;
use testbed::wait;

use super::container::Container;
use super::tools::{curl, items, read, text, yaml};

/// Follows Grafana's provisioning to its data source and dashboards, and requires data from each of their queries.
pub fn assert_dashboards_have_data(grafana: &Container, pipeline: &str) {
    let provisioned = |kind: &str| {
        let folder = format!("/etc/grafana/provisioning/{kind}/");
        let mount = grafana.mounts.iter().find(|(target, _)| target.starts_with(&folder) && target.ends_with(".yaml"));
        yaml(mount.unwrap_or_else(|| panic!("nothing is mounted in {folder}")).1).remove(0)
    };
    let prometheus = grafana.translate(text(&provisioned("datasources")["datasources"][0]["url"]));
    let folder = PathBuf::from(grafana.translate(text(&provisioned("dashboards")["providers"][0]["options"]["path"])));
    let home = grafana.translate(&grafana.environment["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]);
    assert!(Path::new(&home).is_file() && Path::new(&home).starts_with(&folder), "{home} is not provisioned");

    wait_for_data(&prometheus, "sum(up) == 3");
    for file in folder.read_dir().unwrap() {
        let dashboard: Value = serde_json::from_str(&read(file.unwrap().path())).unwrap();
        assert!(!items(&dashboard["panels"]).is_empty());
        for panel in items(&dashboard["panels"]) {
            assert!(!items(&panel["targets"]).is_empty(), "{} has no query", panel["title"]);
            for target in items(&panel["targets"]) {
                let query = text(&target["expr"]).replace("$pipeline", pipeline);
                let query = query.replace("$__rate_interval", "1m").replace("$__range", "15m");
                let series = wait_for_data(&prometheus, &query);
                for part in target["legendFormat"].as_str().unwrap_or_default().split("{{").skip(1) {
                    let label = part.split_once("}}").unwrap().0;
                    assert!(series["metric"][label].is_string(), "{query} gives no {label} for its legend: {series}");
                }
            }
        }
        for variable in items(&dashboard["templating"]["list"]).iter().filter(|it| it["type"] == "query") {
            let arguments = text(&variable["query"]).strip_prefix("label_values(").and_then(|it| it.strip_suffix(')'));
            let (metric, label) = arguments.and_then(|it| it.split_once(", ")).expect("label_values(METRIC, LABEL)");
            wait_for_data(&prometheus, &format!("{metric}{{{label}!=''}}"));
        }
    }
}

/// Gives the query's first series.
fn wait_for_data(prometheus: &str, query: &str) -> Value {
    wait::eventually(&format!("Prometheus has data for {query}"), || {
        let answer = curl(&[&format!("{prometheus}/api/v1/query"), "--data-urlencode", &format!("query={query}")])?;
        let series = serde_json::from_str::<Value>(&answer).unwrap()["data"]["result"][0].clone();
        if series.is_object() && series["value"][1] != "NaN" { Ok(series) } else { Err(answer) }
    })
}
