//! These tests cover Grafana's provisioning and dashboard, and the alert rules, against a Prometheus that scrapes a
//! real cluster.

use std::path::{Path, PathBuf};

use serde_json::Value;
use testbed::wait;

use super::container::Container;
use super::tools::{curl, installed, items, output, read, repository, text, yaml};

/// This function follows Grafana's provisioning to its data source and dashboards, and requires data from each of their
/// queries.
pub fn assert_dashboards_have_data(grafana: &Container, pipeline: &str) {
    let provisioned = |kind: &str| {
        let folder = format!("/etc/grafana/provisioning/{kind}/");
        let mount = grafana
            .mounts
            .iter()
            .find(|(target, _)| target.starts_with(&folder) && target.ends_with(".yaml"));
        yaml(mount.unwrap_or_else(|| panic!("nothing is mounted in {folder}")).1).remove(0)
    };
    let prometheus = grafana.translate(text(&provisioned("datasources")["datasources"][0]["url"]));
    let folder = PathBuf::from(grafana.translate(text(&provisioned("dashboards")["providers"][0]["options"]["path"])));
    let home = grafana.translate(&grafana.environment["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]);
    assert!(
        Path::new(&home).is_file() && Path::new(&home).starts_with(&folder),
        "{home} is not provisioned"
    );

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
                    assert!(
                        series["metric"][label].is_string(),
                        "{query} gives no {label} for its legend: {series}"
                    );
                }
            }
        }
        for variable in items(&dashboard["templating"]["list"])
            .iter()
            .filter(|it| it["type"] == "query")
        {
            let arguments = text(&variable["query"])
                .strip_prefix("label_values(")
                .and_then(|it| it.strip_suffix(')'));
            let (metric, label) = arguments
                .and_then(|it| it.split_once(", "))
                .expect("label_values(METRIC, LABEL)");
            wait_for_data(&prometheus, &format!("{metric}{{{label}!=''}}"));
        }
    }
}

/// This function requires that each rule has run without an error, and that its metrics give data to hold against its
/// threshold.
pub fn assert_rules_have_data(prometheus: &str) {
    let rules = wait::eventually("each rule has run", || {
        let answer = curl(&[&format!("{prometheus}/api/v1/rules")])?;
        let rules = serde_json::from_str::<Value>(&answer).unwrap()["data"]["groups"][0]["rules"].take();
        if items(&rules).iter().all(|rule| rule["health"] == "ok") {
            Ok(rules)
        } else {
            Err(answer)
        }
    });
    assert_eq!(items(&rules).len(), self::rules().len());
    for rule in items(&rules) {
        let threshold = text(&rule["query"])
            .rsplit_once(" > ")
            .filter(|(_, limit)| limit.parse::<f64>().is_ok());
        match threshold {
            _ if rule["type"] == "recording" => drop(wait_for_data(prometheus, text(&rule["name"]))),
            // The caller's cluster reads MySQL. The tests of slots see this metric.
            Some((measure, _)) if measure.ends_with("(tailrace_retained_wal_bytes)") => {}
            Some((measure, _)) => drop(wait_for_data(prometheus, measure)),
            // The caller brings these about.
            None => assert!(
                rule["name"] == "TailraceNodeDown" || rule["name"] == "TailraceNoQuorum",
                "{rule}"
            ),
        }
    }
}

/// This function waits until the alert's condition holds. It fires only minutes later.
pub fn wait_for_alert(prometheus: &str, name: &str) {
    wait_for_data(prometheus, &format!("ALERTS{{alertname='{name}'}}"));
}

fn rules() -> Vec<Value> {
    items(&yaml(&repository("docker/prometheus/alerts.yml"))[0]["groups"][0]["rules"]).to_vec()
}

#[test]
fn each_alert_fires_when_it_should_and_links_to_its_entry_in_the_runbook() {
    let cases = repository("tests/e2e/deployment/alerts_test.yml");
    output(
        installed("prometheus", "usr/bin/promtool")
            .args(["test", "rules"])
            .arg(&cases),
    )
    .unwrap();

    let (runbook, cases, rules) = (read(repository("docs/runbook.md")), read(cases), rules());
    let alerts: Vec<_> = rules.iter().filter(|rule| rule["alert"].is_string()).collect();
    let entries: Vec<_> = runbook.lines().filter_map(|line| line.strip_prefix("## ")).collect();
    assert_eq!(
        alerts.iter().map(|rule| text(&rule["alert"])).collect::<Vec<_>>(),
        entries
    );
    for (rule, entry) in alerts.into_iter().zip(entries) {
        let link = format!("docs/runbook.md#{}", entry.to_lowercase());
        assert_eq!(rule["annotations"]["runbook_url"], link);
        assert!(cases.contains(&link), "no case makes {entry} fire");
    }
}

/// This function gives the query's first series.
fn wait_for_data(prometheus: &str, query: &str) -> Value {
    wait::eventually(&format!("Prometheus has data for {query}"), || {
        let answer = curl(&[
            &format!("{prometheus}/api/v1/query"),
            "--data-urlencode",
            &format!("query={query}"),
        ])?;
        let series = serde_json::from_str::<Value>(&answer).unwrap()["data"]["result"][0].clone();
        if series.is_object() && series["value"][1] != "NaN" {
            Ok(series)
        } else {
            Err(answer)
        }
    })
}
