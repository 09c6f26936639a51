//! A replication slot keeps a task's WAL on the server. It is the only thing that Tailrace makes there.

use std::convert::Infallible;
use std::time::Duration;

use serde::Deserialize;
use tailrace_change::{Error, ErrorKind, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::config::{LONGEST_NAME, PostgresConfig};
use crate::inspector::Inspector;
use crate::lsn::Lsn;
use crate::wire::{APPLICATION, Connection, literal, quote};

const RETAINED_WAL: &str = "tailrace_retained_wal_bytes";
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Slot {
    pub name: String,
}

#[derive(Deserialize)]
pub struct SlotState {
    /// A slot that is still being made has none.
    pub confirmed: Option<Lsn>,
    pub is_lost: bool,
    pub is_active: bool,
    /// It is a pgoutput slot of the pipeline's database.
    pub fits: bool,
    pub survives_failover: bool,
    pub retained_bytes: Option<f64>,
}

pub fn is_legal(letter: char) -> bool {
    letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '_'
}

/// This function lets the server show which cluster reads a slot.
pub async fn name_reader(replication: &mut Connection, cluster: &str) -> Result<()> {
    let sql = format!("SET application_name = {}", reader_name(cluster));
    replication.query("name its connection", &sql).await?;
    Ok(())
}

fn reader_name(cluster: &str) -> String {
    literal(&format!("{APPLICATION} {cluster}"))
}

impl Slot {
    /// Slots' names have few letters and are shared by all databases, so a hash keeps them apart.
    pub fn of(config: &PostgresConfig, shard: &str) -> Self {
        let PostgresConfig { pipeline, database, .. } = config;
        let hash = xxh3_64(format!("{pipeline}\0{shard}\0{database}").as_bytes()) as u32;
        let readable = format!("tailrace_{pipeline}_{shard}")
            .to_lowercase()
            .replace(|letter| !is_legal(letter), "_");
        let usual = || format!("{readable:.0$}_{hash:08x}", LONGEST_NAME - 9);
        Self {
            name: config.slot.clone().unwrap_or_else(usual),
        }
    }

    /// This function names a slot that goes with this connection.
    pub async fn temporary(connection: &mut Connection) -> Result<Self> {
        let [process] = connection.row("name a slot", "SELECT pg_backend_pid()").await?;
        Ok(Self {
            name: format!("tailrace_temporary_{process}"),
        })
    }

    pub async fn state(&self, connection: &mut Connection) -> Result<Option<SlotState>> {
        let sql = format!(
            "SELECT coalesce((SELECT json_build_object('confirmed', confirmed_flush_lsn, 'is_active', active,
               'is_lost', wal_status IS NOT DISTINCT FROM 'lost' OR to_json(s) ->> 'invalidation_reason' IS NOT NULL,
               'fits', coalesce(plugin = 'pgoutput' AND database = current_database(), false),
               'survives_failover', to_json(s) ->> 'failover' IS NOT DISTINCT FROM 'true',
               'retained_bytes', pg_current_wal_lsn() - restart_lsn)
             FROM pg_replication_slots s WHERE slot_name = {}), 'null')",
            literal(&self.name)
        );
        connection.json("look at its replication slots", &sql).await
    }

    /// This method returns the LSN from which the slot streams. The server first waits for the transactions that are
    /// writing, so every commit before that LSN is visible.
    pub async fn create(&self, replication: &mut Connection, is_temporary: bool) -> Result<Lsn> {
        let doing = &format!("create replication slot {}", self.name);
        tracing::info!(
            "creating replication slot {}, which waits for the transactions that are writing",
            self.name
        );
        let options = match (is_temporary, replication.version) {
            (true, _) => "TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT",
            (false, ..17) => "LOGICAL pgoutput NOEXPORT_SNAPSHOT",
            (false, _) => "LOGICAL pgoutput (SNAPSHOT 'nothing', FAILOVER)",
        };
        let usual = std::mem::replace(&mut replication.patience, Duration::from_secs(3600));
        let created = replication
            .row(
                doing,
                &format!("CREATE_REPLICATION_SLOT {} {options}", quote(&self.name)),
            )
            .await;
        replication.patience = usual;
        let [_, start, _, _] = created?;
        start.parse().map_err(|_| replication.host.unexpected(doing))
    }

    pub fn drop_statement(&self) -> String {
        format!("SELECT pg_drop_replication_slot({});", literal(&self.name))
    }

    pub async fn drop_if_present(&self, connection: &mut Connection) -> Result<()> {
        if self.state(connection).await?.is_some_and(|state| state.fits) {
            connection
                .query(&format!("drop replication slot {}", self.name), &self.drop_statement())
                .await?;
            tracing::info!("dropped replication slot {}", self.name);
        }
        Ok(())
    }

    /// This method says whether the pipeline has moved to another cluster, whose task needs the slot.
    pub async fn is_read_by_other_cluster(&self, connection: &mut Connection, cluster: &str) -> Result<bool> {
        let sql = format!(
            "SELECT count(*) > 0 FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
             WHERE slot_name = {} AND starts_with(application_name, '{APPLICATION} ') AND application_name <> {}",
            literal(&self.name),
            reader_name(cluster)
        );
        let [is_read] = connection.row("look at the slot's reader", &sql).await?;
        Ok(is_read == "t")
    }

    /// A frozen or cut-off node holds the slot until the server's timeout. Another program's reader is left alone.
    pub async fn take_from_former_owner(&self, connection: &mut Connection) -> Result<()> {
        let sql = format!(
            "SELECT pg_terminate_backend(pid, 2000) FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
             WHERE slot_name = {} AND split_part(application_name, ' ', 1) = '{APPLICATION}' AND usename = current_user",
            literal(&self.name)
        );
        connection.query("end the slot's former reader", &sql).await?;
        Ok(())
    }

    fn holder_prefix(&self) -> String {
        format!("tailrace_held_{:016x}_", xxh3_64(self.name.as_bytes()))
    }

    /// This method keeps the slot's present WAL for as long as the connection lasts.
    pub async fn hold(&self, connection: &mut Connection) -> Result<()> {
        let (name, prefix) = (literal(&self.name), literal(&self.holder_prefix()));
        let sql = format!("SELECT pg_copy_logical_replication_slot({name}, {prefix} || pg_backend_pid(), true)");
        connection
            .query(&format!("copy replication slot {}", self.name), &sql)
            .await?;
        Ok(())
    }

    /// A slot has one reader, so `verify` reads a temporary copy of this one or of one that [holds](Self::hold) it.
    pub async fn copy_reaching(&self, replication: &mut Connection, lsn: Lsn) -> Result<Self> {
        let copy = Self::temporary(replication).await?;
        let sql = format!(
            "SELECT pg_copy_logical_replication_slot(slot_name, {}, true) FROM (SELECT slot_name FROM pg_replication_slots
               WHERE (slot_name = {} OR starts_with(slot_name, {})) AND confirmed_flush_lsn <= '{lsn}'
               ORDER BY temporary DESC, confirmed_flush_lsn DESC LIMIT 1) AS oldest",
            literal(&copy.name),
            literal(&self.name),
            literal(&self.holder_prefix())
        );
        if replication
            .query(&format!("copy replication slot {}", self.name), &sql)
            .await?
            .is_empty()
        {
            let cause = format!("replication slot {} no longer reaches back to {lsn}", self.name);
            return Err(Error::new(
                ErrorKind::Interrupted,
                cause,
                "Try again while the task is running.",
            ));
        }
        Ok(copy)
    }

    pub async fn meter(&self, connection: &mut Connection, pipeline: &str, shard: &str) -> Result<()> {
        if let Some(bytes) = self.state(connection).await?.and_then(|state| state.retained_bytes) {
            metrics::describe_gauge!(
                RETAINED_WAL,
                "The WAL that the task's replication slot keeps on its server"
            );
            metrics::gauge!(RETAINED_WAL, "pipeline" => pipeline.to_owned(), "shard" => shard.to_owned()).set(bytes);
        }
        Ok(())
    }

    /// The report goes on while the sink holds the stream back, which is when it matters.
    pub async fn report_retained_wal(&self, inspector: &Inspector, pipeline: &str, shard: &str) -> Result<Infallible> {
        loop {
            self.meter(&mut *inspector.connection().await, pipeline, shard).await?;
            tokio::time::sleep(REPORT_INTERVAL).await;
        }
    }
}
