//! This module lets the cluster look into the tasks that run on this node, for `tailrace tables` and `tailrace tail`.
//!
//! It reads what the tasks share with it and sends no supervisor a message, so it answers while a task is stuck.

mod records;
mod rows;
mod tables;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Instant;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use tailrace_coordinator::TaskKey;
use tailrace_coordinator::inspection::{Inspector, Selection};
use tailrace_proto::{ReadTablesResponse, TailResponse};
use tailrace_repair::{MOST_LISTENERS, StageSetup, Tap};

#[derive(Default)]
pub struct LocalTasks {
    tasks: Mutex<BTreeMap<TaskKey, Arc<LocalTask>>>,
    /// The key is the pipeline. A tap lasts while a task or a listener has it, so a listener can wait for a task to come.
    taps: Mutex<HashMap<String, Weak<Tap>>>,
}

struct LocalTask {
    setup: Arc<StageSetup>,
    /// The source was last asked for its tables at this time, and has answered or not.
    listed: Mutex<Option<(Instant, bool)>>,
}

/// The task can be looked into until this is dropped.
pub(crate) struct Registration {
    tasks: Arc<LocalTasks>,
    key: TaskKey,
    task: Arc<LocalTask>,
}

impl LocalTasks {
    pub(crate) fn register(self: &Arc<Self>, key: &TaskKey, setup: Arc<StageSetup>) -> Registration {
        let listed = Mutex::default();
        let task = Arc::new(LocalTask { setup, listed });
        self.tasks.lock().insert(key.clone(), task.clone());
        Registration {
            tasks: self.clone(),
            key: key.clone(),
            task,
        }
    }

    pub(crate) fn tap(&self, pipeline: &str) -> Arc<Tap> {
        let mut taps = self.taps.lock();
        if let Some(tap) = taps.get(pipeline).and_then(Weak::upgrade) {
            return tap;
        }
        taps.retain(|_, tap| tap.strong_count() > 0);
        let tap = Arc::<Tap>::default();
        taps.insert(pipeline.to_owned(), Arc::downgrade(&tap));
        tap
    }

    fn select(&self, selection: &Selection) -> Vec<Arc<LocalTask>> {
        let tasks = self.tasks.lock();
        let of_pipeline = tasks
            .range(TaskKey::new(&selection.pipeline, "")..)
            .take_while(|(key, _)| key.pipeline == selection.pipeline);
        of_pipeline
            .filter(|(key, _)| selection.shard.as_ref().is_none_or(|shard| *shard == key.shard))
            .map(|(_, task)| task.clone())
            .collect()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut tasks = self.tasks.tasks.lock();
        if tasks.get(&self.key).is_some_and(|task| Arc::ptr_eq(task, &self.task)) {
            tasks.remove(&self.key);
        }
    }
}

#[async_trait]
impl Inspector for LocalTasks {
    async fn tables(&self, selection: Selection) -> ReadTablesResponse {
        tables::read(self.select(&selection), &selection).await
    }

    fn records(&self, selection: Selection) -> Result<BoxStream<'static, TailResponse>, String> {
        let Selection {
            pipeline,
            shard,
            tables,
        } = selection;
        let listener = self.tap(&pipeline).listen(
            shard,
            Box::new(move |table| tables.as_ref().is_none_or(|pattern| pattern.matches(table))),
        );
        let is_full = || format!("{MOST_LISTENERS} others are tailing pipeline {pipeline}; end one of them");
        listener.map(records::stream).ok_or_else(is_full)
    }
}
