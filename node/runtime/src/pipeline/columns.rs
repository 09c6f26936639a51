//! Fits the rules that hide columns to a pipeline's source and sink.

use std::sync::Arc;

use tailrace_connector::HiddenKeys;

use tailrace_change::TableSchema;
use tailrace_columns::{Output, Policy, SharedAliases};
use tailrace_connector::Format;
use tailrace_sink_iceberg::KeyColumns;

use super::{ShardList, SinkConfig};

pub fn policy(
    format: &dyn Format,
    sink: &SinkConfig,
    shards: &ShardList,
    aliases: Arc<SharedAliases>,
) -> Result<Policy, String> {
    let output = match sink {
        SinkConfig::Iceberg(config) => {
            let keys = KeyColumns::new(config)?;
            let other_way =
                "take it out of the Iceberg table's key and routes with [[sink.tables]] and [[sink.routes]]";
            Output::Stored { key_columns: Box::new(move |table| keys.of(table)), other_way }
        }
        _ if format.applies_masks() => Output::Encoded,
        _ => Output::Filtered,
    };
    Ok(Policy { rules: format.rules().clone(), output, is_only_shard: shards.only_one().is_some(), aliases })
}

pub fn hidden_keys(format: &dyn Format, aliases: Arc<SharedAliases>) -> HiddenKeys {
    let (rules, is_shown) = (format.rules().clone(), format.unmasks_keys());
    let secret = rules.salts().next().cloned();
    let hashes = secret.is_some();
    let covers = move |table: &TableSchema| {
        // A column may be on its way to a hash that the screen has yet to hear of, and only text can be hashed.
        let may_be_hashed = hashes && table.key.iter().any(|column| table.columns[*column].kind.is_text());
        let aliased = TableSchema { aliases: aliases.of(&table.name), ..table.new_version() };
        may_be_hashed || !is_shown && rules.hides_key(&aliased)
    };
    HiddenKeys { covers: Arc::new(covers), secret }
}
