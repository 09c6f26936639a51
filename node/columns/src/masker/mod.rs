//! The masker stands first in a task's stream, so that nothing after it meets a table that the rules have not been
//! fitted to.

mod batches;
mod versions;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;
use sha2::{Digest, Sha256};
use tailrace_change::{Error, ErrorKind, Result, TableColumns, TableName, TableSchema};
use versions::{Columns, Version};

use crate::history::ColumnHistory;
use crate::{Coverage, Output, Rules, SharedAliases};

/// All maskers of a pipeline share its policy.
pub struct Policy {
    pub rules: Arc<Rules>,
    pub output: Output,
    /// No other shard can have the columns that this one lacks.
    pub is_only_shard: bool,
    pub aliases: Arc<SharedAliases>,
}

/// Each attempt of a task has its own masker.
#[derive(Clone)]
pub struct ColumnMasker {
    pub(crate) policy: Arc<Policy>,
    history: ColumnHistory,
    /// The history differs from what the checkpoint holds.
    is_changed: bool,
    /// The rules differ from those under which the history was stored.
    has_new_rules: bool,
    /// Each table that has hidden columns had these columns in the last version that was let through.
    latest: HashMap<TableName, Columns>,
    /// The source had these columns when the attempt began. The log may not have reached them yet.
    surveyed: HashMap<TableName, Columns>,
    versions: HashMap<u64, Arc<Version>>,
    /// The last version of these tables was refused.
    refused: HashSet<TableName>,
    warnings: Vec<Error>,
}

impl ColumnMasker {
    pub fn new(policy: Arc<Policy>) -> Self {
        Self {
            policy,
            history: ColumnHistory::default(),
            is_changed: false,
            has_new_rules: false,
            latest: HashMap::new(),
            surveyed: HashMap::new(),
            versions: HashMap::new(),
            refused: HashSet::new(),
            warnings: Vec::new(),
        }
    }

    /// `stored` is what the task's checkpoint holds for it.
    pub fn resume(policy: Arc<Policy>, stored: Option<&Value>) -> Result<Self> {
        let history = stored
            .cloned()
            .map(serde_json::from_value)
            .transpose()
            .map_err(|error| {
                let cause = format!("the checkpoint's record of hidden columns cannot be read: {error}");
                Error::of(ErrorKind::NewerFormat, cause)
            })?;
        Ok(Self {
            history: history.unwrap_or_default(),
            ..Self::new(policy)
        })
    }

    /// This function begins an attempt. `tables` are the source's, if it can list them. The start fails if new rules do
    /// not match them.
    pub fn start(policy: Arc<Policy>, stored: Option<&Value>, tables: Option<&[TableColumns]>) -> Result<Self> {
        let mut masker = Self::resume(policy, stored)?;
        if let Some(tables) = tables {
            if stored.is_none() {
                masker.inherit(tables);
            }
            masker.require_coverage(tables)?;
            masker.survey(tables);
        }
        masker.policy.aliases.add(&masker.history);
        Ok(masker)
    }

    /// This method takes over what the pipeline's other shards have learnt.
    pub(crate) fn inherit(&mut self, tables: &[TableColumns]) {
        for table in tables {
            let aliases = self.policy.aliases.inherited_by(table);
            self.is_changed |= self.history.edit(&table.name, |known| known.aliases.extend(aliases));
        }
    }

    pub fn coverage(&self, tables: &[TableColumns]) -> Coverage {
        Coverage::of(&self.policy.rules, &self.history, tables, self.policy.is_only_shard)
    }

    /// Rules that have matched once are not held against a later start, since a column or a table may be dropped.
    pub(crate) fn require_coverage(&mut self, tables: &[TableColumns]) -> Result<()> {
        let digest = Sha256::digest(self.policy.rules.fingerprint_text());
        let checksum: String = digest[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        if self.history.checked == checksum {
            return Ok(());
        }
        if let Some(fault) = self.coverage(tables).faults.into_iter().next() {
            return Err(fault);
        }
        self.history.stop_expecting_optional(&self.policy.rules);
        self.history.checked = checksum;
        self.is_changed = true;
        self.has_new_rules = true;
        Ok(())
    }

    /// This method takes on the tables as the source has them now, which may be ahead of its log.
    pub fn survey(&mut self, tables: &[TableColumns]) {
        let rules = self.policy.rules.clone();
        for table in tables.iter().filter(|table| !table.is_partial) {
            // A column may be computed from one that is computed itself, in any order.
            for _ in 0..table.computed.len() {
                let mut has_grown = false;
                for (column, inputs) in &table.computed {
                    has_grown |= self.history.compute(&rules, &table.name, column, inputs);
                }
                self.is_changed |= has_grown;
                if !has_grown {
                    break;
                }
            }
            self.survey_columns(&table.name, &table.columns);
        }
    }

    /// This method returns the table as the sink gets it. A table that has to stop has a refusal, and no columns.
    pub fn table(&mut self, table: &Arc<TableSchema>) -> Arc<TableSchema> {
        self.version(table).table.clone()
    }

    /// This function makes a masker that knows what a new shard with these tables would, and no more.
    pub fn surveying(policy: Arc<Policy>, tables: &[TableColumns]) -> Self {
        let mut masker = Self::new(policy);
        masker.inherit(tables);
        masker.survey(tables);
        masker
    }

    /// This method says whether a rule hides the column, under its present name or for what it was made from.
    pub fn hides(&self, table: &TableName, column: &str) -> bool {
        self.policy.rules.hides(table, &self.history.of(table).aliases, column)
    }

    /// This method says whether a rule hides a column of the table's key, or hashes one that a custom key may hold.
    pub fn may_hide_keys(&self, table: &TableSchema) -> bool {
        let table = TableSchema {
            aliases: self.history.of(&table.name).aliases,
            ..table.new_version()
        };
        let is_hashed = |column| matches!(self.policy.rules.in_key(&table, column, ""), Ok(Some(_)));
        self.policy.rules.hides_key(&table) || (0..table.columns.len()).any(is_hashed)
    }

    /// This method returns what the checkpoint is to hold from now on, if that has changed since the last call.
    pub fn take_memory(&mut self) -> Option<Value> {
        if !std::mem::take(&mut self.is_changed) {
            return None;
        }
        self.policy.aliases.add(&self.history);
        Some(serde_json::json!(self.history.stored(&self.policy.rules)))
    }

    pub fn take_warnings(&mut self) -> Vec<Error> {
        std::mem::take(&mut self.warnings)
    }
}
