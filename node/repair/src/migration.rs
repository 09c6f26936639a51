//! Format 1 kept the names of dropped tables and columns inside the source's position. They move into the table states.

use serde::Deserialize;
use tailrace_change::TableName;
use tailrace_connector::Checkpointer;

#[derive(Deserialize)]
struct Position {
    copy: Names,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    gone: Vec<TableName>,
    gone_columns: Vec<u32>,
}

pub fn adopt_dropped_names(position: &str, checkpointer: &mut Checkpointer) {
    let Ok(Position { copy: names }) = serde_json::from_str(position) else {
        return;
    };
    for table in &names.gone {
        crate::triggers::dropped(checkpointer, table);
    }
    if !names.gone_columns.is_empty() {
        checkpointer.memory_mut().former_columns.extend(names.gone_columns);
    }
}

#[cfg(test)]
mod tests {
    use tailrace_change::{ColumnEdit, State};

    use super::*;
    use crate::triggers;

    #[test]
    fn the_names_that_format_1_remembered_still_trigger_a_repair() {
        let position = format!(
            r#"{{"gtids":"","copy":{{"gone":[{{"database":"d","table":"t"}}],"gone_columns":[{}]}}}}"#,
            crc32fast::hash(b"d.u.card")
        );
        let (mut checkpointer, [t, u]) = (
            Checkpointer::default(),
            ["t", "u"].map(|name| TableName::new("d", name)),
        );
        adopt_dropped_names(&position, &mut checkpointer);
        assert_eq!(checkpointer.tables.get(&t).unwrap().state, State::Dropped);
        assert_eq!(
            triggers::reused_columns(&mut checkpointer, &u, &[ColumnEdit::Added("Card".into())]),
            ["Card"]
        );
    }
}
