//! This module stands in for a server with transactions. A test can stall it, fail it, damage its rows and read its
//! journal.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Map, Value};
use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_connector::FencingToken;
use tokio::sync::watch;

use crate::memory::directory::Directory;
use crate::{Action, Record};

static STORES: Directory<Store> = Directory::new();

pub enum Operation {
    /// The row takes the place of the one under `old_key`, and keeps the values of that one which `cells` lack.
    Put {
        old_key: Option<String>,
        key: String,
        cells: Map<String, Value>,
        is_copied: bool,
    },
    Delete {
        key: String,
    },
    Truncate,
    MarkAll,
    /// The rows that have not been put since the mark are deleted.
    DeleteMarked,
}

#[derive(Clone)]
pub struct KeptRow {
    pub cells: Map<String, Value>,
    /// It rises with each row that is put into the table.
    pub serial: u64,
    is_marked: bool,
}

/// A task's attempts share its token, and never run at the same time.
#[derive(Clone, PartialEq, Eq)]
pub struct ShardOwner {
    pub cluster: String,
    pub token: FencingToken,
}

pub struct Store {
    password: String,
    state: Mutex<State>,
    /// A commit that holds rows waits while the store has taken this many operations.
    stalls_at: watch::Sender<usize>,
}

#[derive(Default)]
struct State {
    shards: HashMap<String, Shard>,
    operations: usize,
    is_holding_commit: bool,
    next_failure: Option<Error>,
    damaged: Vec<TableName>,
}

#[derive(Default)]
struct Shard {
    owner: Option<ShardOwner>,
    checkpoint: Option<String>,
    tables: BTreeMap<TableName, Table>,
}

#[derive(Default)]
struct Table {
    rows: BTreeMap<String, KeptRow>,
    journal: Vec<Record>,
}

/// A sink's client has these methods.
impl Store {
    pub(super) fn connect(address: &str, password: &str) -> Result<Arc<Self>> {
        let store = STORES.connect(address)?;
        if store.password != password {
            return Err(Error::of(
                ErrorKind::PermissionDenied,
                format!("store {address} refuses the password"),
            ));
        }
        Ok(store)
    }

    /// From here on, the store refuses every other owner of the shard. Each cluster counts its own epochs, so a task of
    /// another cluster takes over whatever its epoch is.
    pub(super) fn fence(&self, owner: &ShardOwner) -> Result<()> {
        let mut state = self.state.lock();
        let shard = state.shards.entry(owner.token.shard.clone()).or_default();
        if let Some(last) = &shard.owner
            && last.cluster == owner.cluster
            && last.token.epoch > owner.token.epoch
        {
            return Err(owner.refusal());
        }
        shard.owner = Some(owner.clone());
        Ok(())
    }

    pub(super) fn checkpoint(&self, shard: &str) -> Option<String> {
        self.state.lock().shards.get(shard)?.checkpoint.clone()
    }

    pub(super) fn rows(&self, shard: &str, table: &TableName) -> BTreeMap<String, KeptRow> {
        let state = self.state.lock();
        let table = state.shards.get(shard).and_then(|shard| shard.tables.get(table));
        table.map(|table| table.rows.clone()).unwrap_or_default()
    }

    /// This method returns the tables that have been damaged since the last commit.
    pub(super) fn damaged_tables(&self) -> Vec<TableName> {
        self.state.lock().damaged.clone()
    }

    /// This method stores all of the operations and the checkpoint, or none of them.
    pub(super) async fn commit(
        &self,
        owner: &ShardOwner,
        operations: Vec<(TableName, Operation)>,
        checkpoint: String,
    ) -> Result<()> {
        if !operations.is_empty() {
            self.wait_while_stalled().await;
        }
        let mut state = self.state.lock();
        if let Some(failure) = state.next_failure.take() {
            return Err(failure);
        }
        let count = operations.len();
        let shard = state.admit(owner)?;
        for (table, operation) in operations {
            shard.tables.entry(table).or_default().apply(operation);
        }
        shard.checkpoint = Some(checkpoint);
        state.operations += count;
        state.damaged.clear();
        Ok(())
    }

    async fn wait_while_stalled(&self) {
        let may_commit = |stalls_at: &usize| {
            let mut state = self.state.lock();
            state.is_holding_commit = state.operations >= *stalls_at;
            !state.is_holding_commit
        };
        // The wait fails only without a sender, and this store holds that.
        let _ = self.stalls_at.subscribe().wait_for(may_commit).await;
    }
}

/// A test has these methods.
impl Store {
    pub fn start(address: &str, password: &str) -> Arc<Self> {
        let stalls_at = watch::Sender::new(usize::MAX);
        STORES.listen(
            address,
            Self {
                password: password.to_owned(),
                state: Mutex::default(),
                stalls_at,
            },
        )
    }

    /// This method takes commits until they have brought at least this many more operations, and then holds the next.
    pub fn stall_after(&self, operations: usize) {
        let stalls_at = {
            let mut state = self.state.lock();
            state.is_holding_commit = false;
            state.operations + operations
        };
        self.stalls_at.send_replace(stalls_at);
    }

    pub fn resume(&self) {
        self.stalls_at.send_replace(usize::MAX);
    }

    pub fn is_holding_commit(&self) -> bool {
        self.state.lock().is_holding_commit
    }

    pub fn fail_next_commit(&self, failure: Error) {
        self.state.lock().next_failure = Some(failure);
    }

    /// This method changes a table behind its task's back: of every ten rows one goes, one is emptied, and one gets a
    /// twin.
    pub fn damage(&self, name: &TableName) {
        let mut state = self.state.lock();
        for table in state.shards.values_mut().filter_map(|shard| shard.tables.get_mut(name)) {
            for (index, (key, row)) in table.rows.clone().into_iter().enumerate() {
                table.damage_row(index, key, row.cells);
            }
        }
        state.damaged.push(name.clone());
    }

    /// This method returns all that has happened to the table's rows, in order.
    pub fn journal(&self, name: &TableName) -> Vec<Record> {
        let state = self.state.lock();
        let tables = state.shards.values().filter_map(|shard| shard.tables.get(name));
        tables.flat_map(|table| table.journal.clone()).collect()
    }
}

impl State {
    fn admit(&mut self, owner: &ShardOwner) -> Result<&mut Shard> {
        let shard = self.shards.get_mut(&owner.token.shard);
        shard
            .filter(|shard| shard.owner.as_ref() == Some(owner))
            .ok_or_else(|| owner.refusal())
    }
}

impl ShardOwner {
    fn refusal(&self) -> Error {
        Error::of(
            ErrorKind::LeaseLost,
            format!("shard {} has a later owner", self.token.shard),
        )
    }
}

impl Table {
    fn apply(&mut self, operation: Operation) {
        match operation {
            Operation::Put {
                old_key,
                key,
                cells,
                is_copied,
            } => {
                let old = old_key.as_ref().and_then(|old_key| self.rows.get(old_key));
                let mut merged = old.map(|row| row.cells.clone()).unwrap_or_default();
                merged.extend(cells);
                if let Some(old_key) = old_key.filter(|old_key| *old_key != key) {
                    self.delete(&old_key);
                }
                self.put(key, merged, if is_copied { Action::Read } else { Action::Write });
            }
            Operation::Delete { key } => self.delete(&key),
            Operation::Truncate => self.delete_where(|_| true),
            Operation::MarkAll => {
                for row in self.rows.values_mut() {
                    row.is_marked = true;
                }
            }
            Operation::DeleteMarked => self.delete_where(|row| row.is_marked),
        }
    }

    fn put(&mut self, key: String, cells: Map<String, Value>, action: Action) {
        self.journal.push(Record {
            action,
            ..Record::of_row(cells.clone())
        });
        self.rows.insert(
            key,
            KeptRow {
                cells,
                serial: self.journal.len() as u64,
                is_marked: false,
            },
        );
    }

    fn delete(&mut self, key: &str) {
        if let Some(row) = self.rows.remove(key) {
            self.journal.push(Record {
                action: Action::Delete,
                ..Record::of_row(row.cells)
            });
        }
    }

    fn delete_where(&mut self, is_deleted: impl Fn(&KeptRow) -> bool) {
        let keys: Vec<String> = self
            .rows
            .iter()
            .filter(|(_, row)| is_deleted(row))
            .map(|(key, _)| key.clone())
            .collect();
        for key in keys {
            self.delete(&key);
        }
    }

    fn damage_row(&mut self, index: usize, key: String, mut cells: Map<String, Value>) {
        match index % 10 {
            0 => self.delete(&key),
            1 => {
                cells.insert("body".into(), Value::Null);
                self.put(key, cells, Action::Write);
            }
            2 => {
                let id = -(index as i64);
                cells.insert("id".into(), id.into());
                self.put(serde_json::json!({ "id": id }).to_string(), cells, Action::Write);
            }
            _ => {}
        }
    }
}
