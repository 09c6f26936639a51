//! This module lists the topics that a task has written to, with their ids, so that its next start can tell which have
//! been lost.
//!
//! The list may be far larger than a checkpoint. So it lies beside the checkpoints in pages, and a page is written in
//! the transaction that changes it. All are written again now and then, to keep them near the topic's end.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tailrace_change::{Result, TableName};

use crate::topic::Topic;
use crate::topic_monitor::{is_replaced, lost_topic};

/// On a checkpoint, this header counts the shard's pages.
pub const PAGES_HEADER: &str = "__tailrace.topic-pages";
const PAGE: usize = 200;
/// The list is written again after one checkpoint, or this much time, for each entry. So its cost does not grow with
/// it.
const TIME_FOR_EACH: Duration = Duration::from_secs(10);
const SHORTEST_COUNTED: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsedTopic {
    #[serde(flatten)]
    pub table: TableName,
    pub topic: String,
    pub id: Option<String>,
}

/// A shard's checkpoint has this much of the list.
pub enum TopicList {
    Whole(Vec<UsedTopic>),
    /// The checkpoint is one of release 0.2.0.
    NeverKept,
    /// Its pages went with an earlier checkpoint topic, so any of the topics may have been lost unnoticed.
    Lost,
}

/// The key stands where a shard's name would, and no shard's name has a slash.
pub fn page_key(shard: &str, page: usize) -> String {
    format!("{shard}/topics/{page}")
}

pub struct UsedTopics {
    list: Vec<UsedTopic>,
    index: HashMap<TableName, usize>,
    /// The entries from this one on are not yet stored.
    unstored: usize,
    rewritten_at: Instant,
    checkpoints_since: usize,
}

impl UsedTopics {
    pub fn new(list: Vec<UsedTopic>) -> Self {
        let index = list
            .iter()
            .enumerate()
            .map(|(index, used)| (used.table.clone(), index))
            .collect();
        Self {
            list,
            index,
            unstored: 0,
            rewritten_at: Instant::now(),
            checkpoints_since: 0,
        }
    }

    /// This method returns whether the entry is new. It fails if the table's earlier records went to another topic of
    /// that name.
    pub fn record(&mut self, table: &TableName, topic: &Topic) -> Result<bool> {
        let index = self.index.get(table).copied().unwrap_or(self.list.len());
        if let Some(used) = self.list.get(index).filter(|used| used.topic == topic.name) {
            return if is_replaced(&used.id, &topic.id) {
                Err(lost_topic(&topic.name))
            } else {
                Ok(false)
            };
        }
        let used = UsedTopic {
            table: table.clone(),
            topic: topic.name.clone(),
            id: topic.id.clone(),
        };
        match self.list.get_mut(index) {
            Some(earlier) => *earlier = used,
            None => self.list.push(used),
        }
        self.index.insert(table.clone(), index);
        self.unstored = self.unstored.min(index);
        Ok(true)
    }

    pub fn has(&self, table: &TableName) -> bool {
        self.index.contains_key(table)
    }

    pub fn topics(&self) -> Vec<String> {
        self.list.iter().map(|used| used.topic.clone()).collect()
    }

    pub fn tables(&self) -> Vec<TableName> {
        self.list.iter().map(|used| used.table.clone()).collect()
    }

    /// This method changes the list at will. All of its pages are then written again.
    pub fn edit(&mut self, edit: impl FnOnce(&mut Vec<UsedTopic>)) {
        let mut list = self.list.clone();
        edit(&mut list);
        if list != self.list {
            *self = Self::new(list);
        }
    }

    pub fn page_count(&self) -> usize {
        self.list.len().div_ceil(PAGE)
    }

    /// This method returns the pages that go with the next checkpoint, by number.
    pub fn take_due(&mut self) -> Vec<(usize, String)> {
        self.checkpoints_since += 1;
        let entries = self.list.len().max(SHORTEST_COUNTED);
        if self.checkpoints_since > entries || self.rewritten_at.elapsed() > TIME_FOR_EACH * entries as u32 {
            self.unstored = 0;
            self.rewritten_at = Instant::now();
            self.checkpoints_since = 0;
        }
        let first = std::mem::replace(&mut self.unstored, self.list.len());
        if first == self.list.len() {
            return Vec::new();
        }
        let pages = self.list.chunks(PAGE).enumerate().skip(first / PAGE);
        pages
            .map(|(number, page)| (number, serde_json::json!(page).to_string()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_table_costs_one_page_and_all_pages_come_again_before_long() {
        let mut used = UsedTopics::new(Vec::new());
        let record = |used: &mut UsedTopics, number: usize, id: &str| {
            let topic = Topic {
                name: format!("p.d.t{number}"),
                id: Some(id.into()),
                ..Topic::default()
            };
            used.record(&TableName::new("d", format!("t{number}")), &topic)
        };
        let due = |used: &mut UsedTopics| Vec::from_iter(used.take_due().into_iter().map(|(number, _)| number));
        (0..450).for_each(|number| assert_eq!(record(&mut used, number, "a"), Ok(true)));
        assert_eq!((due(&mut used), used.page_count()), (vec![0, 1, 2], 3));
        assert_eq!(record(&mut used, 7, "a"), Ok(false));
        assert!(due(&mut used).is_empty());
        assert_eq!(record(&mut used, 450, "a"), Ok(true));
        assert_eq!(due(&mut used), [2]);
        assert_eq!(Vec::from_iter((0..451).flat_map(|_| due(&mut used))), [0, 1, 2]);
        assert!(record(&mut used, 7, "b").is_err());
    }
}
