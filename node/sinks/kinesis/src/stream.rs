//! The calls that are made to Kinesis, and what their errors mean.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::config::retry::RetryConfig;
use aws_sdk_kinesis::config::timeout::TimeoutConfig;
use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_kinesis::primitives::Blob;
use aws_sdk_kinesis::types::{PutRecordsRequestEntry, RecordDistributionStrategy, ShardFilter, ShardFilterType};
use tailrace_aws::Aws;
use tailrace_change::{Error, ErrorKind, Result, causes};
use tokio::sync::{Mutex, OnceCell};

use crate::KinesisConfig;
use crate::queues::Item;

const PATIENCE: Duration = Duration::from_secs(10);
/// Tasks that start together share one look at the stream, of which an account gets only 20 a second.
const FRESH: Duration = Duration::from_secs(2);
const USUAL_LARGEST_KIB: usize = 1024;

pub struct Stream {
    pub config: KinesisConfig,
    client: OnceCell<Client>,
    last_look: Mutex<Option<(Instant, Result<Arc<Layout>>)>>,
}

pub struct Layout {
    /// The ARN and the time of creation, so a stream that is made again has another.
    pub identity: String,
    /// The open ones, each with its first hash key, in order of that. The first starts at 0.
    pub shards: Vec<(u128, String)>,
    /// With its partition key.
    pub largest_record: usize,
    pub seen_at: Instant,
}

pub enum Answer {
    /// By this shard.
    Taken(String),
    Throttled,
    Failed,
}

#[derive(Clone)]
pub enum CallError {
    /// Too much was asked of the stream or of the link to it.
    Overload(Error),
    /// The stream does not exist, so the same call would be refused again.
    NoSuchStream(Error),
    /// The same call would be refused again.
    Refused(Error),
    Other(Error),
}

impl Stream {
    pub fn new(config: KinesisConfig) -> Self {
        Self { config, client: OnceCell::new(), last_look: Mutex::default() }
    }

    async fn client(&self) -> Result<&Client> {
        let connect = async || {
            let region =
                self.config.region.clone().or(self.config.arn().map(|[_, _, _, region, ..]| region.to_owned()));
            let aws = Aws::new("sink", region, self.config.role_arn.clone());
            aws.region().await?;
            // The SDK's own retries would send again what was taken, and hide the throttling that sets the pace.
            let mut config = aws_sdk_kinesis::config::Builder::from(aws.config().await)
                .retry_config(RetryConfig::disabled())
                .timeout_config(TimeoutConfig::builder().operation_timeout(PATIENCE).build());
            if let Some(endpoint) = &self.config.endpoint {
                config = config.endpoint_url(endpoint);
            }
            Ok(Client::from_conf(config.build()))
        };
        self.client.get_or_try_init(connect).await
    }

    /// One of the two is given.
    fn name_and_arn(&self) -> (Option<String>, Option<String>) {
        let stream = Some(self.config.stream.clone());
        if self.config.arn().is_some() { (None, stream) } else { (stream, None) }
    }

    pub async fn layout(&self) -> Result<Arc<Layout>> {
        let mut last_look = self.last_look.lock().await;
        if let Some((_, layout)) = last_look.as_ref().filter(|(at, _)| at.elapsed() < FRESH) {
            return layout.clone();
        }
        let layout = Box::pin(self.look()).await.map(Arc::new).map_err(CallError::into_error);
        last_look.insert((Instant::now(), layout)).1.clone()
    }

    pub async fn look(&self) -> Result<Layout, CallError> {
        let ((identity, largest_record), seen_at) = (self.describe().await?, Instant::now());
        let (client, (name, arn)) = (self.client().await?, self.name_and_arn());
        let open = ShardFilter::builder().r#type(ShardFilterType::AtLatest).build().ok();
        let mut request = client.list_shards().set_stream_name(name).set_stream_arn(arn.clone()).set_shard_filter(open);
        let mut shards = Vec::new();
        loop {
            let page = request.send().await.map_err(|error| self.explain("ListShards", &error))?;
            let is_closed =
                |range: &aws_sdk_kinesis::types::SequenceNumberRange| range.ending_sequence_number.is_some();
            for shard in page.shards().iter().filter(|shard| !shard.sequence_number_range().is_some_and(is_closed)) {
                let start = shard.hash_key_range().and_then(|range| range.starting_hash_key.parse().ok());
                shards.extend(start.map(|start: u128| (start, shard.shard_id.clone())));
            }
            let Some(token) = page.next_token else { break };
            request = client.list_shards().next_token(token).set_stream_arn(arn.clone());
        }
        shards.sort();
        if shards.first().is_none_or(|(start, _)| *start != 0) {
            return Err(self
                .context(Error::new(
                    ErrorKind::Unavailable,
                    "its shards are not all open",
                    "Wait until the stream is active.",
                ))
                .into());
        }
        Ok(Layout { identity, shards, largest_record, seen_at })
    }

    /// Returns its identity, and the size of the largest record that it takes.
    pub async fn describe(&self) -> Result<(String, usize), CallError> {
        let (name, arn) = self.name_and_arn();
        let request = self.client().await?.describe_stream_summary().set_stream_name(name).set_stream_arn(arn);
        let described = request.send().await.map_err(|error| self.explain("DescribeStreamSummary", &error))?;
        // The SDK makes up empty values for what an answer lacks, which would pass for another stream.
        let summary = described.stream_description_summary.filter(|summary| !summary.stream_arn.is_empty());
        let unnamed = || {
            self.context(Error::new(
                ErrorKind::Unavailable,
                "DescribeStreamSummary gave no ARN",
                "Check sink.endpoint.",
            ))
        };
        let summary = summary.ok_or_else(unnamed)?;
        if summary.record_distribution_strategy == Some(RecordDistributionStrategy::Auto) {
            let fix = "Set its record distribution strategy to USER_PARTITION_KEY.";
            return Err(self
                .context(Error::new(ErrorKind::Config, "it ignores partition keys, so no order could be kept", fix))
                .into());
        }
        let largest = summary.max_record_size_in_kib.and_then(|size| usize::try_from(size).ok());
        let identity = format!("{}@{}", summary.stream_arn, summary.stream_creation_timestamp.secs());
        Ok((identity, largest.unwrap_or(USUAL_LARGEST_KIB) << 10))
    }

    pub async fn tag(&self, key: &str) -> Result<Option<String>, CallError> {
        let client = self.client().await?;
        let mut after = None;
        loop {
            let (name, arn) = self.name_and_arn();
            let request = client.list_tags_for_stream().set_stream_name(name).set_stream_arn(arn);
            let page = request.set_exclusive_start_tag_key(after.clone()).send().await;
            let page = page.map_err(|error| self.explain("ListTagsForStream", &error))?;
            if let Some(tag) = page.tags.iter().find(|tag| tag.key == key) {
                return Ok(tag.value.clone());
            }
            let last = page.tags.last().map(|tag| tag.key.clone());
            if !page.has_more_tags || last <= after {
                return Ok(None);
            }
            after = last;
        }
    }

    pub async fn set_tag(&self, key: &str, value: &str) -> Result<(), CallError> {
        let (client, (name, arn)) = (self.client().await?, self.name_and_arn());
        let request = client.add_tags_to_stream().set_stream_name(name).set_stream_arn(arn).tags(key, value);
        Box::pin(request.send()).await.map(drop).map_err(|error| self.explain("AddTagsToStream", &error))
    }

    /// One answer for each item.
    pub async fn put(&self, items: &[Item]) -> Result<Vec<Answer>, CallError> {
        let entry = |item: &Item| {
            let data = Blob::from_maybe_shared(item.data.clone());
            PutRecordsRequestEntry::builder().partition_key(&item.key).data(data).build()
        };
        let odd = |cause: String| {
            CallError::Other(self.context(Error::new(ErrorKind::Unavailable, cause, "Check sink.endpoint.")))
        };
        let entries = items.iter().map(entry).collect::<Result<Vec<_>, _>>().map_err(|error| odd(error.to_string()))?;
        let (client, (name, arn)) = (self.client().await.map_err(CallError::Refused)?, self.name_and_arn());
        let request = client.put_records().set_stream_name(name).set_stream_arn(arn).set_records(Some(entries));
        let answers = request.send().await.map_err(|error| self.explain("PutRecords", &error))?.records;
        if answers.len() != items.len() {
            return Err(odd(format!("PutRecords gave {} answers for {} records", answers.len(), items.len())));
        }
        let read = |answer: aws_sdk_kinesis::types::PutRecordsResultEntry| match (answer.error_code, answer.shard_id) {
            (None, Some(shard)) => Answer::Taken(shard),
            (Some(code), _) if is_throttling(&code) => Answer::Throttled,
            _ => Answer::Failed,
        };
        Ok(answers.into_iter().map(read).collect())
    }

    fn explain<E: ProvideErrorMetadata + std::error::Error + 'static>(
        &self,
        call: &str,
        error: &SdkError<E>,
    ) -> CallError {
        let code = error.code().unwrap_or_default();
        let cause = match error.code() {
            Some(code) => format!("{code}: {}", error.message().unwrap_or("no reason is given")),
            None => causes(error),
        };
        let with = |kind, fix: &str| self.context(Error::new(kind, format!("{call} failed: {cause}"), fix));
        let unavailable = |fix: &str| with(ErrorKind::Unavailable, fix);
        let blocked = |fix: &str| with(ErrorKind::Blocked, fix);

        if is_throttling(code) {
            return CallError::Overload(unavailable("If it lasts, raise the quota that it names."));
        }
        if matches!(error, SdkError::TimeoutError(_)) {
            return CallError::Overload(unavailable("Check the link to Kinesis."));
        }
        let is_refusal = !code.is_empty() && error.raw_response().is_some_and(|it| it.status().is_client_error());
        if !is_refusal {
            return CallError::Other(unavailable("Check the link to Kinesis, and the node's AWS credentials."));
        }
        match code {
            "ResourceNotFoundException" => {
                CallError::NoSuchStream(blocked("Create the stream, or correct sink.stream or sink.region."))
            }
            "AccessDeniedException" => CallError::Refused(blocked(&format!("Allow kinesis:{call} on the stream."))),
            _ if code.starts_with("KMS") => {
                CallError::Refused(blocked("Enable the stream's key, and allow kms:GenerateDataKey on it."))
            }
            _ => CallError::Refused(blocked("Check the node's AWS credentials and clock, and sink.role_arn.")),
        }
    }

    /// Puts the name of the stream before the cause.
    pub fn context(&self, error: Error) -> Error {
        error.context(format_args!("stream {}", self.config.stream))
    }
}

fn is_throttling(code: &str) -> bool {
    [
        "ProvisionedThroughputExceededException",
        "KMSThrottlingException",
        "ThrottlingException",
        "LimitExceededException",
    ]
    .contains(&code)
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl CallError {
    pub fn into_error(self) -> Error {
        let (Self::Overload(error) | Self::NoSuchStream(error) | Self::Other(error) | Self::Refused(error)) = self;
        error
    }
}
