//! This module runs queries on one connection.

use std::collections::HashMap;
use std::time::Duration;

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, Row};
use tailrace_change::{Error, ErrorKind, Result};

use super::Host;

/// A session is a connection whose every query has a deadline.
pub struct Session {
    pub conn: Conn,
    pub host: Host,
    /// These queries have been answered ahead, each by its text.
    prefetched: HashMap<String, Vec<Row>>,
}

impl Session {
    pub(super) fn new(conn: Conn, host: Host) -> Self {
        Self {
            conn,
            host,
            prefetched: HashMap::new(),
        }
    }

    /// This method sends queries in one round trip, and keeps each answer for when its query is run. The server stops at
    /// the first that fails, so that one and the later ones are then run as usual, and meet their own errors.
    pub async fn prefetch(&mut self, doing: &str, queries: Vec<String>) -> Result<()> {
        let limit = self.slow_query_timeout();
        let asking = async {
            let mut answers = self.conn.query_iter(queries.join("; ")).await?;
            for query in queries {
                if answers.columns_ref().is_empty() {
                    break;
                }
                self.prefetched.insert(query, answers.collect().await?);
            }
            answers.drop_result().await
        };
        let asking = async {
            match asking.await {
                Err(mysql_async::Error::Server(_)) => Ok(()),
                outcome => outcome,
            }
        };
        self.host.within(limit, doing, asking).await
    }

    pub fn take_prefetched(&mut self, sql: &str) -> Option<Vec<Row>> {
        self.prefetched.remove(sql)
    }

    /// An answer that was not used would be out of date later.
    pub fn forget_prefetched(&mut self) {
        self.prefetched.clear();
    }

    pub async fn query<T: FromRow>(&mut self, doing: &str, sql: &str) -> Result<Vec<T>> {
        self.query_within(self.host.login.config.read_timeout, doing, sql).await
    }

    /// This method runs a query that a healthy server may take long over.
    pub async fn query_slow<T: FromRow>(&mut self, doing: &str, sql: &str) -> Result<Vec<T>> {
        self.query_within(self.slow_query_timeout(), doing, sql).await
    }

    /// A server's `init_connect` may have chosen another character set, and a locked table must not hold a task up.
    pub async fn prepare_to_inspect(&mut self) -> Result<()> {
        self.run(
            "prepare a session",
            "SET NAMES utf8mb4, lock_wait_timeout = 1, sql_select_limit = 18446744073709551615",
        )
        .await
    }

    pub fn slow_query_timeout(&self) -> Duration {
        self.host.login.read_timeout() * 12
    }

    pub async fn run(&mut self, doing: &str, sql: &str) -> Result<()> {
        self.query::<Row>(doing, sql).await.map(drop)
    }

    pub async fn first<T: FromRow>(&mut self, doing: &str, sql: &str) -> Result<T> {
        self.query(doing, sql)
            .await?
            .into_iter()
            .next()
            .ok_or_else(|| self.unexpected(doing))
    }

    async fn query_within<T: FromRow>(&mut self, limit: Duration, doing: &str, sql: &str) -> Result<Vec<T>> {
        let rows = match self.take_prefetched(sql) {
            Some(rows) => rows,
            None => self.host.within(limit, doing, self.conn.query(sql)).await?,
        };
        rows.into_iter()
            .map(|row| T::from_row_opt(row).map_err(|_| self.unexpected(doing)))
            .collect()
    }

    pub fn unexpected(&self, doing: &str) -> Error {
        let cause = format!("{}: cannot {doing}: the answer has an unknown form", self.host.address);
        Error::new(
            ErrorKind::Unavailable,
            cause,
            "Connect straight to MySQL 8.0 or later, or MariaDB 10.11, not through a query proxy.",
        )
    }
}
