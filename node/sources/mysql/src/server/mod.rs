//! This module connects to a shard's hosts, finds out what each holds, and chooses the one to read.

mod check;
mod choice;
mod dump;
mod filters;
mod grants;
mod health;
mod host;
mod info;
pub mod packets;
mod replica;
mod session;
mod survey;
mod tls;

pub use check::check;
pub use choice::HostFinder;
pub use dump::dump;
pub use grants::{
    access_query, hidden_patterns, is_denied, is_undescribed, list_databases, list_tables, require_columns,
    require_select, sees_all_columns, tables_with_column_grants,
};
pub use health::{Health, probe_unless};
pub use host::{Host, Login, split_address};
pub use info::{FIRST_EVENT, Flavor, Server, Settings, binlog_end};
pub use replica::watch_host;
pub use session::Session;
pub use survey::{SurveyedTable, survey};
pub use tls::crypto_provider;
