//! This module reads connectors, with their states and offsets, from a running Kafka Connect. It changes nothing there.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Client, Url};
use serde_json::Value;

use crate::input::{Inputs, Job, Kind, MAX_MEBIBYTES, flatten};

const TIMEOUT: Duration = Duration::from_secs(60);

struct Connect {
    client: Client,
    base: Url,
}

impl Inputs {
    /// `address` is Connect's, or that of one connector. No error repeats it, since it may hold a password.
    pub async fn add_connect(&mut self, address: &str, with_offsets: bool) -> Result<()> {
        let mut base = Url::parse(address).context("cannot read Connect's URL; give http://HOST:PORT")?;
        let path = base.path().to_owned();
        let (root, rest) = path.split_once("/connectors").unwrap_or((&path, ""));
        let chosen = rest.split('/').find(|name| !name.is_empty());
        base.set_path(root);
        base.set_query(None);
        let host = base.host_str().unwrap_or_default().to_owned();
        let connect = Connect {
            client: Client::builder().timeout(TIMEOUT).build()?,
            base,
        };
        let jobs = connect.jobs(chosen, with_offsets).await;
        self.connectors
            .extend(jobs.with_context(|| format!("cannot read from Kafka Connect at {host}"))?);
        Ok(())
    }
}

impl Connect {
    /// `chosen` is a name as it stands in a URL.
    async fn jobs(&self, chosen: Option<&str>, with_offsets: bool) -> Result<Vec<Job>> {
        let mut listing = self.url(&[]);
        listing.set_query(Some("expand=info&expand=status"));
        let Value::Object(listed) = self.get(listing).await? else {
            bail!("its answer is no list of connectors")
        };
        let mut jobs = Vec::new();
        for (name, expanded) in listed {
            if chosen.is_some_and(|chosen| !self.url(&[&name]).path().ends_with(&format!("/{chosen}"))) {
                continue;
            }
            let is_running = crate::input::is_running(&expanded["status"]);
            let mut job = Job {
                name,
                settings: flatten(&expanded["info"]["config"])?,
                is_running,
                ..Job::default()
            };
            if with_offsets && !is_running && job.kind() != Kind::Other {
                let answer = self.get(self.url(&[&job.name, "offsets"])).await;
                let answer = answer.with_context(|| format!("the offsets of {}", job.name))?;
                job.offsets = Some(
                    answer["offsets"]
                        .as_array()
                        .context("its answer lists no offsets")?
                        .clone(),
                );
            }
            jobs.push(job);
        }
        if let Some(chosen) = chosen
            && jobs.is_empty()
        {
            bail!("it has no connector {chosen}");
        }
        Ok(jobs)
    }

    fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("connectors").extend(segments);
        }
        url
    }

    async fn get(&self, url: Url) -> Result<Value> {
        let mut response = self.client.get(url).send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        let mut body = Vec::new();
        ensure!(status != 401, "it wants a login; give http://USER:PASSWORD@HOST:PORT");
        ensure!(status.is_success(), "it answers {status}");
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend_from_slice(&chunk);
            ensure!(
                body.len() <= MAX_MEBIBYTES << 20,
                "its answer is larger than {MAX_MEBIBYTES} MiB; give the connectors as files"
            );
        }
        serde_json::from_slice(&body).context("its answer is not JSON")
    }
}
