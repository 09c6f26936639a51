//! A shard may replace others, after a split or a merge. It then goes on from their checkpoints, and stores its rows
//! under their name.

use async_trait::async_trait;
use tailrace_change::Result;

/// Keys, records and `_shard` hold the name of a key space. It is the shard's own, unless the shard has inherited one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeySpace {
    pub name: String,
    /// A shard that owns only some of the rows has a number below [`Self::MOST_SHARDS`], which no other shard of the
    /// key space has. Its writer must never remove the key space's rows as a whole.
    pub index: Option<u32>,
}

impl KeySpace {
    pub const MOST_SHARDS: u32 = 1024;

    pub fn whole(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            index: None,
        }
    }

    pub fn is_shared(&self) -> bool {
        self.index.is_some()
    }
}

/// A predecessor has stopped at this checkpoint.
#[derive(Debug, Clone)]
pub struct Inherited {
    pub shard: String,
    pub checkpoint: String,
    /// The predecessor goes on with fewer rows.
    pub stays: bool,
}

/// A source has this if one server's log can go on from a position in another's. Transactions are named by text of the
/// source's own making, of which a [change's transaction](tailrace_change::SourceInfo::transaction) is one form.
#[async_trait]
pub trait SuccessionSource: Send + Sync {
    /// This method fails while no other shard could go on from the position, as during a copy.
    fn require_transferable(&self, position: &str) -> Result<()>;

    /// This method returns the position after all that these have sent, or fails if that could pass over a change.
    fn join(&self, positions: &[&str]) -> Result<String>;

    /// This method returns the transactions that were written on a former host, if `hosts` continue its history.
    async fn written_on(&self, former: &str, hosts: &[String]) -> Result<Option<String>>;

    /// This method returns those of the transactions that a shard lacks, provided that it takes writes of its own.
    async fn lacking(&self, hosts: &[String], transactions: &str) -> Result<Option<String>>;
}
