//! This module finds out whether a reset passes over records that the task has not read.

use tailrace_change::Result;

use crate::KafkaSourceConfig;
use crate::position::Position;
use crate::topics::TopicClient;

/// Even a reset to the earliest records skips those that retention or a topic's deletion has taken.
pub fn skips_records(config: &KafkaSourceConfig, partition: i32, from: &Position, to: &Position) -> Result<bool> {
    let topics = TopicClient::connect(config)?;
    let mut listed = topics.list(config)?;
    listed.retain(|_, partitions| *partitions > partition as usize);
    let described = topics.describe(listed.keys().map(String::as_str))?;
    for topic in listed.keys() {
        let [old_id, id] = [&from.topics, &described].map(|known| known.get(topic).and_then(|it| it.id.as_ref()));
        let is_replaced = old_id.is_some() && id.is_some() && old_id != id;
        let (first, end) = topics.ends(topic, partition)?;
        let next = to
            .offsets
            .get(topic)
            .copied()
            .unwrap_or(if to.is_latest { end } else { first });
        if is_replaced || next > from.offsets.get(topic).copied().unwrap_or(0) {
            return Ok(true);
        }
    }
    Ok(false)
}
