//! A host's own filters, and a replica's, can keep changes out of its binlog.

use mysql_async::Row;
use tailrace_change::{Error, ErrorKind, Result, TableName};

use super::replica::replication_status;
use super::{Flavor, Server, list_tables};
use crate::config::Role;

const RULES: [&str; 6] = [
    "Do_DB",
    "Ignore_DB",
    "Do_Table",
    "Ignore_Table",
    "Wild_Do_Table",
    "Wild_Ignore_Table",
];
// These are indexes into `RULES`.
const DO_DB: usize = 0;
const IGNORE_DB: usize = 1;
const DO_TABLE: usize = 2;
const IGNORE_TABLE: usize = 3;
const WILD_DO_TABLE: usize = 4;
const WILD_IGNORE_TABLE: usize = 5;

pub struct ReplicationFilter {
    /// The prefix is `binlog` or `replicate`, as in the options' names.
    prefix: &'static str,
    /// Each of [`RULES`] has a list with commas.
    lists: [String; 6],
}

impl ReplicationFilter {
    pub fn of_binlog(status: &Row) -> Self {
        Self {
            prefix: "binlog",
            lists: RULES.map(|rule| text(status, &format!("Binlog_{rule}"))),
        }
    }

    /// This method returns its first option, as an option file gives it. There is none if it lets everything through.
    pub fn setting(&self) -> Option<String> {
        self.lists
            .iter()
            .position(|list| !list.is_empty())
            .map(|rule| self.option(rule))
    }

    fn option(&self, rule: usize) -> String {
        format!(
            "{}-{}={}",
            self.prefix,
            RULES[rule].to_lowercase().replace('_', "-"),
            self.lists[rule]
        )
    }

    /// This method returns the option that leaves a table out, by the server's order of rules. The name may stand for a
    /// whole database.
    fn excluder(&self, name: &TableName, folds_names: bool) -> Option<String> {
        let is_set = |rule: usize| !self.lists[rule].is_empty();
        let has = |rule: usize, wanted: &str| {
            let is_same = |entry: &str| entry == wanted || folds_names && entry.eq_ignore_ascii_case(wanted);
            self.lists[rule].split(',').any(is_same)
        };
        let table = name.to_string();
        let letters = |text: &str| text.to_lowercase().chars().collect::<Vec<_>>();
        let is_matched = |rule: usize| {
            self.lists[rule]
                .split(',')
                .any(|it| is_like(&letters(it), &letters(&table)))
        };
        let rule = if is_set(DO_DB) && !has(DO_DB, &name.database) {
            DO_DB
        } else if !is_set(DO_DB) && has(IGNORE_DB, &name.database) {
            IGNORE_DB
        } else if name.is_whole_database() || has(DO_TABLE, &table) {
            return None;
        } else if has(IGNORE_TABLE, &table) {
            IGNORE_TABLE
        } else if is_matched(WILD_DO_TABLE) {
            return None;
        } else if is_matched(WILD_IGNORE_TABLE) {
            WILD_IGNORE_TABLE
        } else {
            [DO_TABLE, WILD_DO_TABLE].into_iter().find(|rule| is_set(*rule))?
        };
        Some(self.option(rule))
    }
}

fn text(row: &Row, column: &str) -> String {
    row.get_opt(column).and_then(|value| value.ok()).unwrap_or_default()
}

/// This function matches as SQL's `LIKE` does.
fn is_like(pattern: &[char], text: &[char]) -> bool {
    match (pattern, text) {
        ([], _) => text.is_empty(),
        (['%', rest @ ..], _) => (0..=text.len()).any(|taken| is_like(rest, &text[taken..])),
        (_, []) => false,
        (['_', rest @ ..], [_, more @ ..]) => is_like(rest, more),
        (['\\', wanted, rest @ ..] | [wanted, rest @ ..], [letter, more @ ..]) => {
            wanted == letter && is_like(rest, more)
        }
    }
}

impl Server {
    pub(super) async fn logs_all(&mut self) -> bool {
        let channels = self.replica_filters().await;
        self.lacks_filters(&channels)
    }

    fn lacks_filters(&self, channels: &[ReplicationFilter]) -> bool {
        let mut filters = channels.iter().chain([&self.info.binlog_filter]);
        filters.all(|filter| filter.setting().is_none())
    }

    /// This method fails if a filter keeps a captured table's changes from this host's binlog.
    pub async fn require_unfiltered(&mut self) -> Result<()> {
        let channels = self.replica_filters().await;
        if self.lacks_filters(&channels) {
            return Ok(());
        }
        let table_filter = self.table_filter();
        self.session.prepare_to_inspect().await?;
        let listed = list_tables(&mut self.session, &table_filter).await?;
        // What a filter leaves out may not even exist on a replica, so the patterns' plain names count too.
        let plain = table_filter
            .patterns
            .include
            .iter()
            .map(|pattern| &pattern.parts)
            .filter(|it| !it.database.contains('*'));
        let named = plain.map(|it| {
            if it.table.contains('*') {
                TableName::whole_database(&it.database)
            } else {
                it.clone()
            }
        });
        let named = named.filter(|name| name.is_whole_database() || table_filter.contains(name));
        let folds_names = self.info.settings.get("lower_case_table_names") != "0";
        for name in listed.into_iter().map(|(name, _)| name).chain(named) {
            let by_channel: Option<Vec<_>> = channels.iter().map(|it| it.excluder(&name, folds_names)).collect();
            let option = self
                .info
                .binlog_filter
                .excluder(&name, folds_names)
                .or_else(|| by_channel?.pop());
            if let Some(option) = option {
                let name = if name.is_whole_database() {
                    TableName::new(name.database, "*")
                } else {
                    name
                };
                return Err(Error::new(
                    ErrorKind::Config,
                    format!(
                        "{}: {option} keeps the changes of {name} out of its binlog",
                        self.host.address
                    ),
                    "Change that option, read a host that lacks it, or leave those tables out of the pipeline.",
                ));
            }
        }
        Ok(())
    }

    /// This method returns one filter for each source of a replica.
    async fn replica_filters(&mut self) -> Vec<ReplicationFilter> {
        let settings = &self.info.settings;
        let filter = |lists| ReplicationFilter {
            prefix: "replicate",
            lists,
        };
        match (settings.role(), settings.flavor()) {
            (Role::Primary, _) => Vec::new(),
            // MariaDB's replication status needs a further grant.
            (_, Flavor::Mariadb) => {
                vec![filter(RULES.map(|rule| {
                    settings.get(&format!("replicate_{}", rule.to_lowercase())).into()
                }))]
            }
            (_, Flavor::Mysql) => {
                let channels = replication_status(&mut self.session, Flavor::Mysql)
                    .await
                    .ok()
                    .flatten()
                    .unwrap_or_default();
                channels
                    .iter()
                    .map(|row| filter(RULES.map(|rule| text(row, &format!("Replicate_{rule}")))))
                    .collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_apply_in_the_servers_order() {
        for (lists, table, expected) in [
            (["e,d", "d", "", "", "", ""], "t", None),
            (["e", "", "d.t", "", "", ""], "t", Some("replicate-do-db=e")),
            (["", "d", "", "", "", ""], "", Some("replicate-ignore-db=d")),
            (["", "", "d.u", "", "", ""], "t", Some("replicate-do-table=d.u")),
            (["", "", "d.u", "", "", ""], "", None),
            (["", "", "", "d.t", "d.%", ""], "t", Some("replicate-ignore-table=d.t")),
            (["", "", "", "", "d.t%", "d.%"], "t1", None),
            (
                ["", "", "", "", "", r"%.a\_%"],
                "a_b",
                Some(r"replicate-wild-ignore-table=%.a\_%"),
            ),
            (["", "", "", "", "", r"%.a\_%"], "ab", None),
        ] {
            let filter = ReplicationFilter {
                prefix: "replicate",
                lists: lists.map(String::from),
            };
            assert_eq!(
                filter.excluder(&TableName::new("d", table), false).as_deref(),
                expected,
                "{lists:?}"
            );
        }
    }
}
