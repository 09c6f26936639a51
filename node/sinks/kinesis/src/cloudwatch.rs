//! This module sends each task's metrics to CloudWatch, under the names and dimensions that DMS gives its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_aws::Service;
use tailrace_change::{Error, ErrorKind, Result, causes};
use tailrace_connector::Progress;

use crate::stream::Stream;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// CloudWatch takes 1,000 values and 1 MB in a call.
const TASKS_IN_CALL: usize = 40;
const LONGEST_NAME: usize = 255;
const FAILING: &str = "its metrics cannot be sent to CloudWatch";

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct CloudWatchConfig {
    /// The metrics go into this namespace.
    namespace: String,
    /// This is the dimension `ReplicationInstanceIdentifier`, by default the pipeline's name.
    instance: Option<String>,
    /// This gives each shard's `ReplicationTaskIdentifier`, by default the shard's name.
    tasks: BTreeMap<String, String>,
    /// Metrics are sent this often.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    interval: Duration,
    /// This URL replaces CloudWatch's own.
    endpoint: Option<String>,
}

impl Default for CloudWatchConfig {
    fn default() -> Self {
        Self {
            namespace: "Tailrace/DMS".into(),
            instance: None,
            tasks: BTreeMap::new(),
            interval: Duration::from_secs(60),
            endpoint: None,
        }
    }
}

impl CloudWatchConfig {
    pub(crate) fn validate(&self) -> Result<(), String> {
        if self.namespace.starts_with("AWS/") {
            return Err(
                "sink.cloudwatch.namespace may not start with \"AWS/\", which only AWS itself may write".into(),
            );
        }
        let is_legal = |name: &String| {
            let is_printable = name.chars().all(|letter| letter.is_ascii_graphic() || letter == ' ');
            is_printable && !name.trim().is_empty() && name.len() <= LONGEST_NAME && !name.starts_with(':')
        };
        let mut names = self.instance.iter().chain(self.tasks.values()).chain([&self.namespace]);
        if let Some(name) = names.find(|name| !is_legal(name)) {
            return Err(format!(
                "sink.cloudwatch: {name:?} must be 1 to {LONGEST_NAME} printable ASCII characters, the first no `:`"
            ));
        }
        if self.interval < Duration::from_secs(1) {
            return Err("sink.cloudwatch.interval must be at least 1s".into());
        }
        crate::config::require_web_address("sink.cloudwatch.endpoint", self.endpoint.as_deref())
    }
}

/// The variants are in the order of [`RATES`].
#[derive(Clone, Copy)]
pub enum Flow {
    CopyIn,
    CopyOut,
    ChangesIn,
    ChangesOut,
}

/// Each flow has a metric for its rows and one for its bytes.
const RATES: [[&str; 2]; 4] = [
    ["FullLoadThroughputRowsSource", "FullLoadThroughputBandwidthSource"],
    ["FullLoadThroughputRowsTarget", "FullLoadThroughputBandwidthTarget"],
    ["CDCThroughputRowsSource", "CDCThroughputBandwidthSource"],
    ["CDCThroughputRowsTarget", "CDCThroughputBandwidthTarget"],
];

/// A task counts here the rows and bytes of each flow since its last report.
#[derive(Default)]
pub struct Throughput(Mutex<[[usize; 2]; 4]>);

impl Throughput {
    pub fn add(&self, flow: Flow, rows: usize, bytes: usize) {
        let counts = &mut self.0.lock()[flow as usize];
        *counts = [counts[0] + rows, counts[1] + bytes];
    }
}

/// A datum is a metric's name, its unit and its value.
type Datum = (&'static str, &'static str, f64);

struct WatchedTask {
    /// A task that has left the node is gone from here.
    progress: Weak<Progress>,
    throughput: Arc<Throughput>,
    reported_at: Instant,
}

impl WatchedTask {
    fn measure(&mut self, progress: &Progress) -> Vec<Datum> {
        let stats = progress.read();
        let seconds = std::mem::replace(&mut self.reported_at, Instant::now())
            .elapsed()
            .as_secs_f64();
        let waiting = stats.pending_rows as f64;
        let mut data = vec![
            ("CDCIncomingChanges", "Count", waiting),
            ("CDCChangesMemoryTarget", "Count", waiting),
        ];
        // In DMS the target's latency is never below the source's.
        let lags = [
            ("CDCLatencySource", stats.source_lag),
            ("CDCLatencyTarget", stats.lag.max(stats.source_lag)),
        ];
        data.extend(
            lags.into_iter()
                .filter_map(|(name, lag)| Some((name, "Seconds", lag?.as_secs_f64()))),
        );
        let counts = std::mem::take(&mut *self.throughput.0.lock());
        for ([of_rows, of_bytes], [rows, bytes]) in RATES.into_iter().zip(counts) {
            data.push((of_rows, "Count/Second", rows as f64 / seconds));
            data.push((of_bytes, "Kilobytes/Second", bytes as f64 / 1024.0 / seconds));
        }
        data
    }
}

struct Report {
    task: String,
    progress: Arc<Progress>,
    data: Vec<Datum>,
}

/// A publisher serves one pipeline's tasks on one node.
pub struct Publisher {
    config: CloudWatchConfig,
    instance: String,
    /// The stream has the region and the credentials.
    stream: Arc<Stream>,
    client: reqwest::Client,
    tasks: Mutex<BTreeMap<String, WatchedTask>>,
}

impl Publisher {
    pub fn spawn(pipeline: &str, config: CloudWatchConfig, stream: Arc<Stream>) -> Result<Arc<Self>> {
        // A redirect would turn the call into a read, whose success would count as the call's.
        let client = reqwest::Client::builder()
            .timeout(CALL_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        let interval = config.interval;
        let publisher = Arc::new(Self {
            instance: config.instance.clone().unwrap_or_else(|| pipeline.to_owned()),
            config,
            stream,
            client: client.build().map_err(unreachable)?,
            tasks: Mutex::default(),
        });
        let weak = Arc::downgrade(&publisher);
        tokio::spawn(async move {
            let mut ticks = tokio::time::interval(interval);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let Some(publisher) = weak.upgrade() else { return };
                publisher.publish().await;
            }
        });
        Ok(publisher)
    }

    /// A task keeps its counts through its restarts.
    pub fn watch(&self, shard: &str, progress: &Arc<Progress>) -> Arc<Throughput> {
        let mut tasks = self.tasks.lock();
        let task = tasks.entry(shard.to_owned()).or_insert_with(|| WatchedTask {
            progress: Weak::new(),
            throughput: Arc::default(),
            reported_at: Instant::now(),
        });
        task.progress = Arc::downgrade(progress);
        task.throughput.clone()
    }

    async fn publish(&self) {
        let mut reports = Vec::new();
        self.tasks.lock().retain(|shard, task| {
            let Some(progress) = task.progress.upgrade() else {
                return false;
            };
            reports.push(Report {
                task: self.config.tasks.get(shard).unwrap_or(shard).clone(),
                data: task.measure(&progress),
                progress,
            });
            true
        });
        for reports in reports.chunks(TASKS_IN_CALL) {
            let outcome = Box::pin(self.put_metric_data(reports)).await;
            for Report { progress, .. } in reports {
                match &outcome {
                    Ok(()) => progress.end_warning(FAILING),
                    Err(error) => progress.warn(Error::new(error.kind, FAILING, error.explain())),
                }
            }
        }
    }

    fn form(&self, reports: &[Report]) -> Vec<(String, String)> {
        let opening = [
            ("Action", "PutMetricData"),
            ("Version", "2010-08-01"),
            ("Namespace", &self.config.namespace),
        ];
        let mut form = Vec::from(opening.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let data = reports
            .iter()
            .flat_map(|report| report.data.iter().map(|datum| (&report.task, datum)));
        for ((task, (name, unit, value)), number) in data.zip(1..) {
            let fields = [
                ("MetricName", *name),
                ("Unit", unit),
                ("Value", &format!("{value:.3}")),
                ("Dimensions.member.1.Name", "ReplicationInstanceIdentifier"),
                ("Dimensions.member.1.Value", &self.instance),
                ("Dimensions.member.2.Name", "ReplicationTaskIdentifier"),
                ("Dimensions.member.2.Value", task),
            ];
            form.extend(fields.map(|(name, value)| (format!("MetricData.member.{number}.{name}"), value.to_owned())));
        }
        form
    }

    async fn put_metric_data(&self, reports: &[Report]) -> Result<()> {
        let aws = &self.stream.aws;
        let endpoint = match &self.config.endpoint {
            Some(endpoint) => endpoint.clone(),
            None => aws.endpoint(Service::CloudWatch, &aws.region().await?).await,
        };
        let mut request = self
            .client
            .post(endpoint)
            .form(&self.form(reports))
            .build()
            .map_err(unreachable)?;
        aws.sign(&mut request, "monitoring").await?;
        let response = self.client.execute(request).await.map_err(unreachable)?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let body = response.text().await.unwrap_or_default();
        let code = body
            .split_once("<Code>")
            .and_then(|(_, rest)| rest.split_once("</Code>"));
        let cause = format!(
            "PutMetricData failed with {}",
            code.map_or(status.as_str(), |(code, _)| code)
        );
        let fix = "Allow cloudwatch:PutMetricData, and check [sink.cloudwatch].";
        Err(Error::new(ErrorKind::Blocked, cause, fix))
    }
}

fn unreachable(error: reqwest::Error) -> Error {
    let cause = format!("PutMetricData failed: {}", causes(&error));
    Error::new(ErrorKind::Unavailable, cause, "Check the link to CloudWatch.")
}
