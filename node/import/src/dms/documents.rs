//! This module reads the JSON of `aws dms describe-replication-tasks` and `describe-endpoints`, and the files that a
//! task is made from.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::input::{Job, flatten};

#[derive(Default)]
pub struct Documents {
    tasks: Vec<Value>,
    endpoints: Vec<Value>,
    /// The mappings and the settings come from files of their own, and take the place of the tasks'.
    mappings: Option<Value>,
    settings: Option<Value>,
}

impl Documents {
    /// This method returns false if the document is not one of DMS's.
    pub fn add(&mut self, json: &Value) -> Result<bool> {
        let wrapped = ["ReplicationTasks", "ReplicationTask", "Endpoints", "Endpoint"]
            .iter()
            .find_map(|key| json.get(key));
        let has = |key: &str| json.get(key).is_some();
        if let Some(wrapped) = wrapped {
            for item in wrapped.as_array().map_or(std::slice::from_ref(wrapped), Vec::as_slice) {
                ensure!(
                    self.add(item)?,
                    "it lists something that is neither a task nor an endpoint of DMS"
                );
            }
        } else if has("MigrationType") {
            self.tasks.push(json.clone());
        } else if has("EndpointType") {
            self.endpoints.push(json.clone());
        } else if has("rules") {
            ensure!(
                self.mappings.replace(json.clone()).is_none(),
                "it is a second table mapping; give one"
            );
        } else if ["TargetMetadata", "FullLoadSettings", "BeforeImageSettings", "Logging"]
            .into_iter()
            .any(has)
        {
            ensure!(
                self.settings.replace(json.clone()).is_none(),
                "it is a second file of task settings; give one"
            );
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    pub fn task_count(&self) -> usize {
        self.tasks.len()
    }

    pub fn jobs(self) -> Result<Vec<Job>> {
        let has_parts = !self.endpoints.is_empty() || self.mappings.is_some() || self.settings.is_some();
        ensure!(
            !self.tasks.is_empty() || !has_parts,
            "the task is missing; add `aws dms describe-replication-tasks`"
        );
        let job = |task: &Value| {
            let name = task["ReplicationTaskIdentifier"]
                .as_str()
                .unwrap_or("dms")
                .trim()
                .to_owned();
            let whole = self.assemble(task).with_context(|| format!("task {name}"))?;
            Ok(Job {
                name,
                settings: flatten(&whole.into())?,
                is_dms: true,
                ..Job::default()
            })
        };
        self.tasks.iter().map(job).collect()
    }

    /// This method returns the task with its settings unpacked, and its endpoints as `Source` and `Target`.
    fn assemble(&self, task: &Value) -> Result<Map<String, Value>> {
        let mut whole = task.as_object().cloned().unwrap_or_default();
        if let Some(mappings) = self.mappings.as_ref().or(task.get("TableMappings"))
            && mappings.is_object()
        {
            whole.insert("TableMappings".into(), format!("{mappings:#}").into());
        }
        let settings = match self.settings.clone().or(whole.remove("ReplicationTaskSettings")) {
            Some(Value::String(text)) => {
                serde_json::from_str(&text).context("its ReplicationTaskSettings are not JSON")?
            }
            other => other.unwrap_or_default(),
        };
        whole.remove("ReplicationTaskSettings");
        whole.extend(settings.as_object().cloned().unwrap_or_default());
        for role in ["Source", "Target"] {
            let endpoint = self.endpoint(role, &task[format!("{role}EndpointArn")]);
            let mut endpoint = endpoint.with_context(|| {
                format!("its {role}EndpointArn is none of the endpoints given; add `aws dms describe-endpoints`")
            })?;
            if let Some(Value::String(attributes)) = endpoint.get("ExtraConnectionAttributes") {
                let pairs = attributes.split(';').filter(|pair| !pair.trim().is_empty());
                let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "true")));
                let attributes: Map<_, _> = pairs
                    .map(|(key, value)| (key.trim().to_lowercase(), value.into()))
                    .collect();
                endpoint["ExtraConnectionAttributes"] = attributes.into();
            }
            whole.insert(role.into(), endpoint);
        }
        Ok(whole)
    }

    /// An endpoint that was written for `create-endpoint` has no ARN yet, and will do if it is the only one in its
    /// role.
    fn endpoint(&self, role: &str, arn: &Value) -> Option<Value> {
        let has_role = |endpoint: &&Value| {
            endpoint["EndpointType"]
                .as_str()
                .is_some_and(|it| it.eq_ignore_ascii_case(role))
        };
        let fits = |endpoint: &&Value| {
            endpoint
                .get("EndpointArn")
                .is_none_or(|own| own == arn || arn.is_null())
        };
        let mut found = self.endpoints.iter().filter(has_role).filter(fits);
        match (found.next(), found.next()) {
            (Some(only), None) => Some(only.clone()),
            _ => None,
        }
    }
}
