//! This module fits the rules that hide columns to a pipeline's source and sink.

use std::sync::Arc;

use tailrace_change::{Aliases, TableSchema};
use tailrace_columns::{Output, Rules, SharedAliases};
use tailrace_connector::{Format, HiddenKeys, Requirements, SinkConnector, UnusedColumns};

/// This function says how much of the rules is left to the format or the sink.
pub fn output(format: Option<&dyn Format>, sink: &dyn SinkConnector) -> Result<Output, String> {
    Ok(match format {
        None => Output::Stored(sink.keys()?),
        Some(format) if format.applies_masks() => Output::Encoded,
        Some(_) => Output::Filtered,
    })
}

/// This function returns what the rules ask of the source.
pub fn requirements(
    rules: &Arc<Rules>,
    format: Option<&Arc<dyn Format>>,
    aliases: &Arc<SharedAliases>,
) -> Requirements {
    let shows_keys = format.is_some_and(|format| format.unmasks_keys());
    Requirements {
        hides_columns: !rules.is_empty(),
        unused_columns: unused_columns(rules.clone(), format.cloned()),
        hidden_keys: Some(hidden_keys(rules.clone(), shows_keys, aliases.clone())),
        ..Requirements::default()
    }
}

fn unused_columns(rules: Arc<Rules>, format: Option<Arc<dyn Format>>) -> UnusedColumns {
    UnusedColumns::new(move |table, column| match &format {
        Some(format) => format.omits(table, column),
        None if column.is_empty() => rules.may_leave_out_columns(table),
        None => rules.excludes(table, &Aliases::default(), column),
    })
}

fn hidden_keys(rules: Arc<Rules>, shows_keys: bool, aliases: Arc<SharedAliases>) -> HiddenKeys {
    let secret = rules.salts().next().cloned();
    let hashes = secret.is_some();
    let covers = move |table: &TableSchema| {
        // A column may be on its way to a hash that the masker has yet to hear of, and only text can be hashed.
        let may_be_hashed = hashes && table.key.iter().any(|column| table.columns[*column].kind.is_text());
        let aliased = TableSchema {
            aliases: aliases.of(&table.name),
            ..table.new_version()
        };
        may_be_hashed || !shows_keys && rules.hides_key(&aliased)
    };
    HiddenKeys {
        covers: Arc::new(covers),
        secret,
    }
}
