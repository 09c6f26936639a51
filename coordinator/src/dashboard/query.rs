//! The query in a page's address selects its tasks.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use tailrace_proto::Task;

/// An empty field selects all.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Query {
    pub pipeline: String,
    pub shard: String,
    pub node: String,
    pub state: String,
    /// A task matches if this text is part of its `pipeline/shard`, or of its host.
    pub find: String,
    /// `off` keeps the page still.
    pub refresh: String,
}

impl Query {
    pub fn of_pipeline(name: &str) -> Self {
        Self {
            pipeline: name.to_owned(),
            ..Self::default()
        }
    }

    pub fn of_task(pipeline: &str, shard: &str) -> Self {
        Self {
            shard: shard.to_owned(),
            ..Self::of_pipeline(pipeline)
        }
    }

    pub fn of_node(id: &str) -> Self {
        Self {
            node: id.to_owned(),
            ..Self::default()
        }
    }

    /// This method returns the fields that select, with their names.
    pub fn filters(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let Self {
            pipeline,
            shard,
            node,
            state,
            find,
            refresh: _,
        } = self;
        let all = [
            ("pipeline", pipeline),
            ("shard", shard),
            ("node", node),
            ("state", state),
            ("find", find),
        ];
        all.into_iter()
            .map(|(name, value)| (name, value.trim()))
            .filter(|(_, value)| !value.is_empty())
    }

    pub fn is_still(&self) -> bool {
        self.refresh == "off"
    }

    pub fn selects(&self, task: &Task) -> bool {
        let is = |wanted: &str, actual: &str| wanted.trim().is_empty() || wanted.trim() == actual;
        let find = self.find.trim();
        is(&self.pipeline, &task.pipeline)
            && is(&self.shard, &task.shard)
            && is(&self.node, task.node.as_deref().unwrap_or_default())
            && is(&self.state, &task.state)
            && (find.is_empty()
                || format!("{}/{}", task.pipeline, task.shard).contains(find)
                || task.host.as_ref().is_some_and(|host| host.contains(find)))
    }

    /// The link is relative, so that it works under a proxy's prefix.
    pub fn link(&self) -> String {
        let fields = self.filters().chain(self.is_still().then_some(("refresh", "off")));
        let pairs = fields.map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)));
        format!("?{}", pairs.collect::<Vec<_>>().join("&"))
    }
}
