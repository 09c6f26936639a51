//! The state lists the sessions that may have a writer for each pipeline. The lists are kept by name and apart from the
//! pipelines, since a pipeline that is deleted and made again writes to the same place.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::SessionId;

/// A list grows only while no node can reach the sink to fence. By the time that it is full, the sink has long
/// since timed out the oldest session's transaction.
pub(super) const MAX_UNFENCED: usize = 1024;
pub(super) const MAX_DELETED_PIPELINES: usize = 1024;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Fences {
    pipelines: BTreeMap<String, Writers>,
    /// The oldest comes first.
    deleted: VecDeque<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Writers {
    /// These sessions have owned a task. A release does not take one off, since its writer may stay open.
    live: BTreeSet<SessionId>,
    /// The oldest comes first.
    ended: Vec<SessionId>,
}

impl Writers {
    fn end(&mut self, has_ended: impl FnMut(&SessionId) -> bool) {
        self.ended.extend(self.live.extract_if(.., has_ended));
        self.ended.drain(..self.ended.len().saturating_sub(MAX_UNFENCED));
    }
}

impl Fences {
    pub fn unfenced(&self, pipeline: &str) -> &[SessionId] {
        self.pipelines.get(pipeline).map_or(&[], |writers| &writers.ended)
    }

    pub fn add_writer(&mut self, pipeline: &str, session: &SessionId) {
        if !self
            .pipelines
            .get(pipeline)
            .is_some_and(|writers| writers.live.contains(session))
        {
            self.pipelines
                .entry(pipeline.to_owned())
                .or_default()
                .live
                .insert(session.clone());
        }
    }

    /// The writer of a purge is named after its session, and ends with it.
    pub fn end_session(&mut self, session: &SessionId) {
        let prefix = format!("{session}-");
        for writers in self.pipelines.values_mut() {
            writers.end(|writer| writer == session || writer.0.starts_with(&prefix));
        }
    }

    pub fn end_writer(&mut self, pipeline: &str, ended: &SessionId) {
        if let Some(writers) = self.pipelines.get_mut(pipeline) {
            writers.end(|writer| writer == ended);
        }
    }

    pub fn mark_fenced(&mut self, pipeline: &str, sessions: &[SessionId]) -> bool {
        let Some(writers) = self.pipelines.get_mut(pipeline) else {
            return false;
        };
        let before = writers.ended.len();
        writers.ended.retain(|session| !sessions.contains(session));
        writers.ended.len() < before
    }

    pub fn pipeline_created(&mut self, pipeline: &str) {
        self.deleted.retain(|name| name != pipeline);
    }

    pub fn pipeline_deleted(&mut self, pipeline: &str) {
        if self.pipelines.contains_key(pipeline) {
            self.deleted.push_back(pipeline.to_owned());
        }
        if self.deleted.len() > MAX_DELETED_PIPELINES
            && let Some(oldest) = self.deleted.pop_front()
        {
            self.pipelines.remove(&oldest);
        }
    }
}
