//! This module applies commands on pipelines and their shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{ClusterState, CommandError, Outcome, Pipeline, Plans, Spec};
use crate::{Shard, Shards, TaskKey};

impl ClusterState {
    pub fn shards_of(&self, pipeline: &str) -> Shards {
        let current = self.tasks_of(pipeline).filter(|(_, task)| !task.retired);
        current
            .filter(|(_, task)| !task.assignment.succession.leaves)
            .map(|(key, task)| (key.shard.clone(), task.assignment.shard.clone()))
            .collect()
    }

    pub(super) fn put_pipeline(&mut self, name: &str, spec: Arc<Spec>, shards: Option<Shards>) -> Outcome {
        if let Some(shards) = &shards {
            self.check_successions(name, shards).map_err(CommandError::Conflict)?;
        }
        let version = self.last_epoch + 1;
        if self.pipelines.contains_key(name) {
            let pipeline = self.pipeline_mut(name)?;
            let is_rebuilt = pipeline.spec.fingerprint != spec.fingerprint;
            let is_paused = pipeline.paused;
            pipeline.spec = spec;
            pipeline.version = version;
            if is_rebuilt {
                self.drop_unrecorded_resets(name, is_paused);
            }
        } else {
            self.require_no_purge(name)?;
            let pipeline = Pipeline {
                spec,
                version,
                shard_count: 0,
                paused: false,
                stopped: false,
                deleting: false,
                checkpoints: BTreeMap::new(),
                created: version,
                plans: Plans::default(),
                committer: String::new(),
                former_names: BTreeSet::new(),
                past_shards: Default::default(),
            };
            self.pipelines.insert(name.to_owned(), pipeline);
            self.fences.pipeline_created(name);
        }
        self.last_epoch = version;

        // The sink may have become one that needs fencing.
        let owners: Vec<_> = self.tasks_of(name).filter_map(|(_, task)| task.owner).collect();
        for owner in owners {
            self.record_writer(name, owner);
        }
        self.notify_all_nodes();
        if let Some(shards) = shards {
            let gone = self
                .shards_of(name)
                .into_keys()
                .filter(|shard| !shards.contains_key(shard))
                .collect();
            self.edit_shards(name, version, shards.into_iter().collect(), gone)?;
        }
        // The tasks that this edit removes have been asked to stop, so they keep their earlier definition.
        self.record_definition(name);
        Ok(true)
    }

    pub(super) fn edit_shards(
        &mut self,
        name: &str,
        version: u64,
        put: Vec<(String, Shard)>,
        remove: Vec<String>,
    ) -> Outcome {
        if self.pipeline_mut(name)?.version != version {
            return Err(CommandError::Conflict(format!(
                "pipeline {name} changed while its shards were being read"
            )));
        }
        let listed = self.shards_after(name, &put, &remove);
        self.check_successions(name, &listed).map_err(CommandError::Conflict)?;
        let plan = self.plan_successions(name, &listed);
        for (shard_name, shard) in put {
            let key = TaskKey::new(name, shard_name);
            self.add_task(&key);
            self.edit_task(&key, |task| {
                task.retired = false;
                if task.assignment.shard != shard {
                    Arc::make_mut(&mut task.assignment).shard = shard;
                }
            });
        }
        for shard in remove.into_iter().filter(|shard| !plan.contains_key(shard)) {
            self.retire(&TaskKey::new(name, shard));
        }
        self.follow_plan(name, plan);
        self.count_shards(name);
        Ok(true)
    }

    /// This method returns the shards that the pipeline lists after such an edit.
    pub fn shards_after(&self, pipeline: &str, put: &[(String, Shard)], remove: &[String]) -> Shards {
        let mut shards = self.shards_of(pipeline);
        shards.extend(put.iter().cloned());
        for shard in remove {
            shards.remove(shard);
        }
        shards
    }

    pub(super) fn count_shards(&mut self, name: &str) {
        let count = self.tasks_of(name).filter(|(_, task)| !task.retired).count();
        if let Some(pipeline) = self.pipelines.get_mut(name) {
            pipeline.shard_count = count;
        }
        self.choose_committer(name);
        self.notify_all_nodes();
    }

    pub(super) fn set_paused(&mut self, name: &str, paused: bool) -> Outcome {
        let pipeline = self.pipeline_mut(name)?;
        pipeline.stopped = false;
        let changed = std::mem::replace(&mut pipeline.paused, paused) != paused;
        if paused {
            for key in self.keys_of(name) {
                self.ask_to_stop(&key);
            }
        }
        Ok(changed)
    }

    pub(super) fn stop_pipeline(&mut self, name: &str, put: Option<(Arc<Spec>, Option<Shards>)>) -> Outcome {
        let is_put = put
            .map(|(spec, shards)| self.put_pipeline(name, spec, shards))
            .transpose()?;
        let changed = self.set_paused(name, true)?;
        self.pipeline_mut(name)?.stopped = true;
        Ok(changed || is_put.is_some())
    }

    pub(super) fn delete_pipeline(&mut self, name: &str) -> Outcome {
        let changed = self.remove_pipeline(name)?;
        self.make_tombstones_due(name);
        Ok(changed)
    }

    pub(super) fn remove_pipeline(&mut self, name: &str) -> Outcome {
        let pipeline = self
            .pipelines
            .get_mut(name)
            .ok_or_else(|| CommandError::no_pipeline(name))?;
        let changed = !std::mem::replace(&mut pipeline.deleting, true);
        for key in self.keys_of(name) {
            self.retire(&key);
        }
        self.finish_deleting(name);
        Ok(changed)
    }

    pub(super) fn finish_deleting(&mut self, name: &str) {
        if self.pipelines.get(name).is_some_and(|pipeline| pipeline.deleting) && self.tasks_of(name).next().is_none() {
            if let Some(pipeline) = self.pipelines.remove(name) {
                self.remember_deleted(name, pipeline);
            }
            self.forget_checkpoints(name);
            self.drop_unused_definitions(name);
            self.fences.pipeline_deleted(name);
        }
    }

    pub(super) fn store_checkpoint(&mut self, key: TaskKey, epoch: u64, position: String) -> Outcome {
        match (self.owner_at(&key, epoch), self.pipelines.get_mut(&key.pipeline)) {
            (Some(_), Some(pipeline)) => {
                pipeline.checkpoints.insert(key.shard, position);
                Ok(true)
            }
            _ => Err(CommandError::Conflict(format!(
                "task {key} is no longer owned at epoch {epoch}"
            ))),
        }
    }

    pub(super) fn retire(&mut self, key: &TaskKey) {
        self.edit_task(key, |task| task.retired = true);
        self.ask_to_stop(key);
        if self.tasks.get(key).is_some_and(|task| task.owner.is_none()) {
            self.remove_task(key);
        }
    }

    fn pipeline_mut(&mut self, name: &str) -> Result<&mut Pipeline, CommandError> {
        match self.pipelines.get_mut(name) {
            None => Err(CommandError::no_pipeline(name)),
            Some(pipeline) if pipeline.deleting => Err(CommandError::being_deleted(name)),
            Some(pipeline) => Ok(pipeline),
        }
    }

    pub(super) fn keys_of(&self, pipeline: &str) -> Vec<TaskKey> {
        self.tasks_of(pipeline).map(|(key, _)| key.clone()).collect()
    }
}
