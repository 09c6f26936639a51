//! This module reads `[sink]`.

use std::num::NonZeroU8;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_settings::TypeKey;

use crate::cloudwatch::CloudWatchConfig;

/// In DMS's settings 0 stands for "not set".
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[schemars(extend("patternProperties" = {"^(MaxFullLoad|Parallel)": {}}))]
#[serde(deny_unknown_fields)]
pub struct KinesisConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
    /// This is the name or ARN of an existing stream.
    pub(crate) stream: String,
    /// The stream is in this region. By default the ARN or AWS's usual chain gives it.
    pub(crate) region: Option<String>,
    /// This URL replaces Kinesis's own.
    pub(crate) endpoint: Option<String>,
    /// Tailrace assumes this role, with credentials from AWS's usual chain.
    pub(crate) role_arn: Option<String>,
    /// A record that is too large parks its table, stops the task, or is replaced by a pointer.
    #[serde(default)]
    pub(crate) oversized: Oversized,
    /// Repair and `verify` may read the stream.
    #[serde(default = "yes")]
    pub(crate) read_back: bool,
    /// With this table, DMS's metrics go to CloudWatch.
    pub(crate) cloudwatch: Option<CloudWatchConfig>,
    /// This caps `source.copy.connections`. In this and DMS's other caps, 0 means no cap.
    #[serde(default, alias = "MaxFullLoadSubTasks")]
    max_full_load_sub_tasks: u8,
    /// This caps a node's concurrent calls during a copy.
    #[serde(default, alias = "ParallelLoadThreads")]
    parallel_load_threads: u16,
    /// This caps a call's records during a copy.
    #[serde(default, alias = "ParallelLoadQueuesPerThread")]
    parallel_load_queues_per_thread: u16,
    /// This caps each queue's waiting records during a copy.
    #[serde(default, alias = "ParallelLoadBufferSize")]
    parallel_load_buffer_size: u16,
    /// This caps a node's concurrent calls while streaming.
    #[serde(default, alias = "ParallelApplyThreads")]
    parallel_apply_threads: u16,
    /// This caps a call's records while streaming.
    #[serde(default, alias = "ParallelApplyQueuesPerThread")]
    parallel_apply_queues_per_thread: u16,
    /// This caps each queue's waiting records while streaming.
    #[serde(default, alias = "ParallelApplyBufferSize")]
    parallel_apply_buffer_size: u16,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Oversized {
    #[default]
    Park,
    Stop,
    Pointer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CallLimits {
    /// This many calls may be under way at once.
    pub calls: usize,
    pub records_in_call: usize,
    /// This many of one task's records may be unacknowledged.
    pub records_waiting: u64,
}

impl CallLimits {
    pub const NONE: Self = Self {
        calls: 64,
        records_in_call: 500,
        records_waiting: u64::MAX,
    };

    /// Each of DMS's threads makes one call at a time, with a record from each of its queues.
    fn of_dms(threads: u16, queues: u16, buffer: u16) -> Self {
        let capped = |cap: u16, most: usize| if cap == 0 { most } else { most.min(cap.into()) };
        let calls = capped(threads, Self::NONE.calls);
        let records_in_call = capped(queues, Self::NONE.records_in_call);
        let records_waiting = if buffer == 0 {
            u64::MAX
        } else {
            (calls * records_in_call) as u64 * u64::from(buffer)
        };
        Self {
            calls,
            records_in_call,
            records_waiting,
        }
    }
}

fn yes() -> bool {
    true
}

pub(crate) fn require_web_address(setting: &str, address: Option<&str>) -> Result<(), String> {
    let is_web = |text: &str| url::Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    if !address.is_none_or(is_web) {
        return Err(format!("{setting} must be a URL that starts with https:// or http://"));
    }
    Ok(())
}

impl KinesisConfig {
    pub(crate) fn validate_settings(&self) -> Result<(), String> {
        let is_legal = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
        let name = self
            .arn()
            .map_or(Some(&*self.stream), |[.., resource]| resource.strip_prefix("stream/"));
        if !name.is_some_and(|name| (1..=128).contains(&name.len()) && name.chars().all(is_legal)) {
            return Err(format!(
                "sink.stream {:?} must be a stream's ARN, or 1 to 128 letters, digits, `_`, `.` or `-`",
                self.stream
            ));
        }
        if let (Some([_, _, _, named, ..]), Some(region)) = (self.arn(), &self.region)
            && named != region
        {
            return Err(format!(
                "sink.region is {region:?}, and the ARN in sink.stream says {named:?}; remove sink.region"
            ));
        }
        require_web_address("sink.endpoint", self.endpoint.as_deref())?;
        self.cloudwatch.iter().try_for_each(CloudWatchConfig::validate)
    }

    pub(crate) fn tables_at_once(&self) -> Option<NonZeroU8> {
        NonZeroU8::new(self.max_full_load_sub_tasks)
    }

    pub(crate) fn arn(&self) -> Option<[&str; 6]> {
        let parts: [&str; 6] = self.stream.split(':').collect::<Vec<_>>().try_into().ok()?;
        (parts[0] == "arn" && parts[2] == "kinesis").then_some(parts)
    }

    pub(crate) fn limits(&self, is_copy: bool) -> CallLimits {
        if is_copy {
            CallLimits::of_dms(
                self.parallel_load_threads,
                self.parallel_load_queues_per_thread,
                self.parallel_load_buffer_size,
            )
        } else {
            CallLimits::of_dms(
                self.parallel_apply_threads,
                self.parallel_apply_queues_per_thread,
                self.parallel_apply_buffer_size,
            )
        }
    }
}
