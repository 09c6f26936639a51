//! The sink keeps four small tables in the target's database or schema `_tailrace`. Their rows are a stored format.
//!
//! `writers` names each shard's one writer. `checkpoints` has what that writer has committed. `tables` has a
//! [record](crate::schema::Record) of each table. `servers` has an id for the target, and those of its servers.

use std::collections::{BTreeSet, HashSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result, TableName, rfc3339};
use tailrace_connector::{FencingToken, Moment, Ownership, ParkedTable, PipelineOwner};

use crate::dialect::{Dialect, Lock};
use crate::server::{Failure, RefusalKind, Server};

/// The writer stores this beside each checkpoint.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WriterState {
    /// The last transaction was committed at this time, in microseconds since 1970.
    pub source_micros: Option<i64>,
    pub is_consistent: bool,
    /// The first copy has ended.
    pub has_caught_up: bool,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub copying: BTreeSet<TableName>,
    /// A Kafka source sends the changes of these tables again.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parked: Vec<ParkedTable>,
}

impl WriterState {
    pub fn moment(&self) -> Moment {
        Moment {
            micros: self.source_micros,
            is_consistent: self.is_consistent,
        }
    }
}

/// The writer records this before DDL that commits by itself. Both numbers are hashes: of the DDL, and of the
/// definitions that its tables had.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    pub change: u64,
    pub before: u64,
}

/// A new writer finds this in the target.
pub struct Claim {
    pub checkpoint: Option<String>,
    pub state: WriterState,
    pub intents: Vec<Intent>,
    pub identity: String,
    /// The target has been served by these servers.
    pub server_ids: HashSet<String>,
}

/// This type writes the statements for one shard's rows.
pub struct Ledger {
    dialect: Dialect,
    pub pipeline: String,
    pub shard: String,
    /// The id belongs to one attempt of a task.
    attempt: String,
}

impl Ledger {
    pub fn new(dialect: Dialect, pipeline: &str, shard: &str) -> Self {
        Self {
            dialect,
            pipeline: pipeline.into(),
            shard: shard.into(),
            attempt: uuid::Uuid::new_v4().to_string(),
        }
    }

    pub fn own_row(&self) -> String {
        format!(
            "pipeline = {} AND shard = {}",
            self.dialect.text(&self.pipeline),
            self.dialect.text(&self.shard)
        )
    }

    pub fn own_key(&self) -> String {
        format!(
            "{}, {}",
            self.dialect.text(&self.pipeline),
            self.dialect.text(&self.shard)
        )
    }

    fn is_held(&self) -> String {
        // MySQL lets an account with many rights go on writing to a primary that has been demoted.
        let writable = if self.dialect.is_postgres() {
            ""
        } else {
            " AND CONCAT(@@read_only) IN ('0', 'OFF')"
        };
        format!("{} AND attempt = '{}'{writable}", self.own_row(), self.attempt)
    }

    /// The statement locks the shard's row, and matches none if another writer has claimed it.
    pub fn fence(&self, origin_mark: &str) -> String {
        format!(
            "UPDATE _tailrace.writers SET transactions = transactions + 1, origin = '{origin_mark}' WHERE {}",
            self.is_held()
        )
    }

    /// The statement fails if the fence has matched no row, since its subquery then has two.
    pub fn require_fence(&self) -> String {
        format!(
            "SELECT (SELECT 1 UNION ALL SELECT count(*) FROM _tailrace.writers WHERE {} HAVING count(*) = 0)",
            self.is_held()
        )
    }

    pub fn store_intents(&self, intents: &[Intent]) -> String {
        format!(
            "UPDATE _tailrace.writers SET intents = '{}' WHERE {}",
            to_json(&intents),
            self.own_row()
        )
    }

    pub fn store_checkpoint(&self, checkpoint: &str, state: &WriterState) -> String {
        let time = state
            .source_micros
            .map_or("NULL".into(), |micros| format!("'{}'", rfc3339(micros)));
        let columns = ["source_time", "is_consistent", "checkpoint", "state"];
        format!(
            "INSERT INTO _tailrace.checkpoints VALUES ({}, {time}, {}, {}, {}){}",
            self.own_key(),
            state.is_consistent,
            self.dialect.text(checkpoint),
            self.dialect.text(&to_json(state)),
            self.dialect.on_conflict(&["pipeline", "shard"], &columns)
        )
    }

    pub async fn read_checkpoint(&self, server: &Server) -> Result<Option<(String, WriterState)>> {
        let query = format!(
            "SELECT checkpoint, state FROM _tailrace.checkpoints WHERE {}",
            self.own_row()
        );
        match Failure::split(server.rows(&query).await)?.as_deref() {
            Ok([row]) => Ok(Some((row[0].clone(), from_json(&row[1])?))),
            Err(refusal) if refusal.kind != RefusalKind::Missing => Err(Failure::from(refusal.clone()).into()),
            _ => Ok(None),
        }
    }

    /// This method makes the connection the shard's one writer, and then reads what the former one has committed.
    pub async fn claim(
        &self,
        server: &Server,
        server_ids: &[String],
        token: &FencingToken,
        ownership: &Ownership,
    ) -> Result<Claim> {
        self.register(server, server_ids).await?;
        // A former owner must not end the connection of the present one.
        self.successor(server, token, ownership).await?;
        self.take_lock(server).await?;
        let owner = self.successor(server, token, ownership).await?;
        let script = format!(
            "UPDATE _tailrace.writers SET attempt = '{}', owner = {}, epoch = {} WHERE {own_row};
             SELECT intents FROM _tailrace.writers WHERE {own_row}; SELECT id, identity FROM _tailrace.servers",
            self.attempt,
            self.dialect.text(&to_json(&owner)),
            token.epoch,
            own_row = self.own_row()
        );
        let answers = server.run(&script).await?;
        ownership.note(token, true);
        let servers = answers.get(2).map_or(&[][..], |answer| &answer.rows);
        let (checkpoint, state) = self.read_checkpoint(server).await?.unzip();
        Ok(Claim {
            checkpoint,
            state: state.unwrap_or_default(),
            intents: from_json(answers.get(1).map_or("", |answer| answer.value()))?,
            identity: servers
                .iter()
                .filter(|row| row[0].is_empty())
                .map(|row| row[1].as_str())
                .collect(),
            server_ids: servers
                .iter()
                .map(|row| row[0].clone())
                .filter(|id| !id.is_empty())
                .collect(),
        })
    }

    /// A purge claims the shard with this, if its row still names `owner`. The fence tells whether it has.
    pub async fn seize(&self, server: &Server, owner: &str) -> Result<()> {
        self.take_lock(server).await?;
        // The lock is given back at once, since a purge may go through more shards than a server has locks.
        let lock = self.lock();
        let release = match self.dialect.is_postgres() {
            true => format!("pg_advisory_unlock({})", lock.postgres_keys()),
            false => format!("RELEASE_LOCK({})", lock.mysql_name()),
        };
        let script = format!(
            "UPDATE _tailrace.writers SET attempt = '{}' WHERE {} AND owner = {}; SELECT {release}",
            self.attempt,
            self.own_row(),
            self.dialect.text(owner)
        );
        Ok(server.run(&script).await.map(drop)?)
    }

    fn lock(&self) -> Lock {
        Lock::named(&["writer", &self.pipeline, &self.shard])
    }

    async fn register(&self, server: &Server, server_ids: &[String]) -> Result<()> {
        let dialect = self.dialect;
        let servers = server_ids.iter().map(|id| format!(", ({}, '')", dialect.text(id)));
        let script = format!(
            "INSERT INTO _tailrace.servers VALUES ('', '{}'){}{};
             SELECT 1 FROM _tailrace.checkpoints, _tailrace.tables WHERE false;
             SELECT 1 FROM _tailrace.writers WHERE {}",
            uuid::Uuid::new_v4(),
            servers.collect::<String>(),
            dialect.on_conflict(&["id"], &[]),
            self.own_row()
        );
        let answers = match Failure::split(server.run(&script).await)? {
            Ok(answers) => answers,
            Err(_) => {
                server.run(&creation(dialect)).await?;
                server.run(&script).await?
            }
        };
        // Even an insert that does nothing would wait for a frozen writer, which holds the row's lock.
        if answers.last().is_none_or(|answer| answer.rows.is_empty()) {
            let insert = format!(
                "INSERT INTO _tailrace.writers VALUES ({}, '', 'null', 0, '', 0, '[]'){}",
                self.own_key(),
                dialect.on_conflict(&["pipeline", "shard"], &[])
            );
            server.run(&insert).await?;
        }
        Ok(())
    }

    async fn successor(&self, server: &Server, token: &FencingToken, ownership: &Ownership) -> Result<PipelineOwner> {
        let rows = server
            .rows(&format!(
                "SELECT owner, epoch FROM _tailrace.writers WHERE {}",
                self.own_row()
            ))
            .await?;
        let (owner, epoch): (Option<PipelineOwner>, u64) = match &rows[..] {
            [row] => (from_json(&row[0])?, from_json(&row[1])?),
            _ => return Err(fenced()),
        };
        if owner.as_ref().is_some_and(|owner| !ownership.is_foreign(owner)) && epoch > token.epoch {
            return Err(Error::of(
                ErrorKind::LeaseLost,
                "a later owner of the task has claimed its target",
            ));
        }
        ownership
            .succeed(token, owner.as_ref())
            .inspect_err(|_| ownership.note(token, false))
    }

    /// A writer that is frozen keeps its locks and may be running DDL, so its connection is ended and waited for.
    async fn take_lock(&self, server: &Server) -> Result<()> {
        let lock = self.lock();
        if self.dialect.is_postgres() {
            let script = format!(
                "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2
                   AND (classid::int8, objid::int8) = ({keys}) AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
                 SELECT pg_advisory_lock({keys})",
                keys = lock.postgres_keys()
            );
            return Ok(server.run(&script).await.map(drop)?);
        }
        let name = lock.mysql_name();
        if let Ok(holder) = server
            .value(&format!("SELECT IS_USED_LOCK({name})"))
            .await?
            .parse::<u64>()
        {
            // The connection may have ended meanwhile.
            drop(Failure::split(server.run(&format!("KILL {holder}")).await)?);
        }
        if server.value(&format!("SELECT GET_LOCK({name}, 5)")).await? == "1" {
            return Ok(());
        }
        let cause = format!(
            "target {} is still undoing the work of the shard's former writer",
            server.address
        );
        Err(Error::of(ErrorKind::Unavailable, cause))
    }
}

pub fn fenced() -> Error {
    Error::of(
        ErrorKind::Interrupted,
        "another writer has claimed the shard in its target, or the target has become read-only",
    )
}

fn creation(dialect: Dialect) -> String {
    let (opening, long, options) = match dialect.is_postgres() {
        // Two sessions that make the same table at once would fail, even with IF NOT EXISTS.
        true => (
            format!(
                "SELECT pg_advisory_xact_lock({}); CREATE SCHEMA IF NOT EXISTS _tailrace",
                Lock::named(&["setup"]).postgres_keys()
            ),
            "text",
            "",
        ),
        false => (
            "CREATE DATABASE IF NOT EXISTS _tailrace".into(),
            "longtext",
            " ENGINE = InnoDB COLLATE utf8mb4_bin",
        ),
    };
    let task = "pipeline varchar(100), shard varchar(190)";
    let tables = [
        "servers (id varchar(100) PRIMARY KEY, identity varchar(36) NOT NULL)".into(),
        format!(
            "writers ({task}, attempt varchar(36) NOT NULL, owner text NOT NULL, epoch bigint NOT NULL, origin varchar(200) NOT NULL,
               transactions bigint NOT NULL, intents text NOT NULL, PRIMARY KEY (pipeline, shard))"
        ),
        format!(
            "checkpoints ({task}, source_time varchar(32), is_consistent boolean NOT NULL, checkpoint {long} NOT NULL,
               state {long} NOT NULL, PRIMARY KEY (pipeline, shard))"
        ),
        format!(
            "tables ({task}, row_shard varchar(190), schema_name varchar(64), table_name varchar(64), digest bigint NOT NULL,
               record {long} NOT NULL, PRIMARY KEY (pipeline, schema_name, table_name, shard, row_shard),
               UNIQUE (pipeline, shard, row_shard, schema_name, table_name))"
        ),
    ];
    let creations = tables.map(|table| format!("; CREATE TABLE IF NOT EXISTS _tailrace.{table}{options}"));
    opening + &creations.concat()
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::json!(value).to_string()
}

pub fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        let fix =
            "Upgrade Tailrace, or restore the row. Without it the shard needs `tailrace copy PIPELINE --shard SHARD`.";
        Error::new(
            ErrorKind::Corrupt,
            format!("a row of the target's `_tailrace` tables cannot be read: {error}"),
            fix,
        )
    })
}
