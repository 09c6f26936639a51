//! This module checks the condition of `copy --where` against the source's table, before any task is asked.

use std::collections::BTreeSet;

use tailrace_change::Error;
use tailrace_columns::ColumnMasker;
use tailrace_coordinator::{PartialCopy, Shard};
use tailrace_filter::Selection;

use crate::pipeline::Pipeline;

/// This function returns false if the shard captures no such table.
pub async fn check(
    pipeline: &Pipeline,
    (name, shard): (&str, &Shard),
    former_names: &BTreeSet<String>,
    copy: &PartialCopy,
) -> Result<bool, String> {
    let source = pipeline.source.build(name);
    let unanswered = |error: Error| error.context(format_args!("shard {name}")).explain();
    let table_source = source.table_source().ok_or("this source has no tables to read")?;
    let tables = table_source.tables(&shard.hosts).await.map_err(unanswered)?;
    let Some(table) = tables.iter().find(|table| table.name.to_string() == copy.table) else {
        return Ok(false);
    };
    let selection = Selection::new(&copy.condition, table)?;
    if pipeline.columns.rules.is_empty() {
        return Ok(true);
    }
    // A column is also hidden if it was renamed or is computed from a hidden one.
    pipeline.columns.aliases.mark_recorded(former_names);
    let columns = source.columns(&shard.hosts).await.map_err(unanswered)?;
    let masker = ColumnMasker::surveying(pipeline.columns.clone(), &columns.unwrap_or_default());
    match selection.columns().iter().find(|it| masker.hides(&table.name, it)) {
        Some(column) => Err(format!(
            "a rule hides column {column}, and the rows that are sent would give its values away; choose them by other \
             columns"
        )),
        None => Ok(true),
    }
}
