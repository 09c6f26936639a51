//! librdkafka sends a partition one batch at a time, and its thread spins for as long as a second is ready and waiting.
//! So a topic is given about one batch for each partition, and more only once those are acknowledged.

use std::collections::HashMap;

use crate::topics::Topic;

/// A record takes at most this many bytes in a batch beyond its key and value.
const RECORD_OVERHEAD: usize = 24;

pub struct FlowControl {
    batch_bytes: usize,
    /// Each topic has been given this many bytes since the last flush.
    queued: HashMap<String, usize>,
}

impl FlowControl {
    pub fn new(batch_bytes: usize) -> Self {
        Self {
            batch_bytes,
            queued: HashMap::new(),
        }
    }

    /// This method takes as many records of these sizes as fit, and says how many. After a flush that is at least one.
    pub fn admit(&mut self, topic: &Topic, sizes: impl Iterator<Item = usize>) -> usize {
        let room = self.batch_bytes.saturating_mul(topic.partitions);
        let queued = self.queued.entry(topic.name.clone()).or_default();
        let mut admitted = 0;
        for size in sizes {
            let queued_with_it = *queued + size + RECORD_OVERHEAD;
            if *queued > 0 && queued_with_it > room {
                break;
            }
            *queued = queued_with_it;
            admitted += 1;
        }
        admitted
    }

    pub fn flushed(&mut self) {
        self.queued.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_takes_a_batch_for_each_partition_and_a_larger_record_alone() {
        let topic = |name: &str, partitions| Topic {
            name: name.into(),
            partitions,
            ..Topic::default()
        };
        let mut flow_control = FlowControl::new(1000);
        let hundreds = || std::iter::repeat(100 - RECORD_OVERHEAD);
        assert_eq!([1, 1].map(|_| flow_control.admit(&topic("a", 1), hundreds())), [10, 0]);
        assert_eq!(flow_control.admit(&topic("b", 3), hundreds()), 30);
        flow_control.flushed();
        assert_eq!(flow_control.admit(&topic("a", 1), [5000, 1].into_iter()), 1);
    }
}
