//! A shard's `where` says which rows it owns. The other rows of its key space belong to other shards, so unlike a
//! pipeline's filter, it must never delete a row that it does not own.

mod changes;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use changes::{OtherShards, ShardChanges};
use tailrace_change::{DataType, Error, ErrorKind, Result, Row, TableName, TableSchema, Value};
use tailrace_columns::TablePattern;

use crate::condition::Condition;
use crate::{Evaluator, Expression, values};

pub struct ShardFilter {
    /// The longest pattern is first.
    rules: Vec<(TablePattern, Expression)>,
}

impl ShardFilter {
    /// Each pattern of tables maps to a condition. A shard with none has no filter.
    pub fn new(conditions: &BTreeMap<String, String>) -> Result<Option<Self>, String> {
        let mut conditions = Vec::from_iter(conditions);
        conditions.sort_by_key(|(tables, _)| Reverse(tables.len()));
        let rule =
            |(tables, condition): (&String, &String)| Ok((tables.clone().try_into()?, condition.clone().try_into()?));
        let rules = conditions.into_iter().map(rule).collect::<Result<Vec<_>, String>>()?;
        Ok((!rules.is_empty()).then_some(Self { rules }))
    }

    pub fn condition(&self, table: &TableName) -> Option<&Expression> {
        let rule = self.rules.iter().find(|(tables, _)| tables.matches(table));
        rule.map(|(_, condition)| condition)
    }

    /// This method fails unless a condition fits the table. Without one, two shards would send each of its changes.
    pub fn owned_rows(&self, table: &TableSchema) -> Result<OwnedRows> {
        let Some(expression) = self.condition(&table.name) else {
            return Err(unfit(&table.name, "has no condition"));
        };
        let condition = Condition::new(expression, table)
            .map_err(|cause| unfit(&table.name, &format!("has {:?}, which {cause}", expression.text)))?;
        let column = |variable: String| {
            let index = table.column_named(&variable)?;
            Some(FilterColumn {
                variable,
                index,
                name: table.columns[index].name.to_string(),
                kind: table.columns[index].kind.clone(),
            })
        };
        let columns = Vec::from_iter(expression.variables().into_iter().filter_map(column));
        Ok(OwnedRows {
            table: table.name.clone(),
            reads_only_key: columns.iter().all(|column| table.key.contains(&column.index)),
            condition,
            columns,
            has_doubts: AtomicBool::new(false),
        })
    }
}

fn unfit(table: &TableName, cause: &str) -> Error {
    let fix = format!(
        "Give the table a condition of its own, as in where = {{ \"*.*\" = \"...\", \"{table}\" = \"...\" }}. For a \
         table that all shards have whole, use \"true\" on one shard and \"false\" on the others."
    );
    Error::new(
        ErrorKind::Config,
        format!("for table {table}, the shard's `where` {cause}"),
        fix,
    )
}

/// This is a shard's condition, fitted to one version of a table.
pub struct OwnedRows {
    table: TableName,
    condition: Condition,
    columns: Vec<FilterColumn>,
    reads_only_key: bool,
    /// A stored row could not be judged.
    has_doubts: AtomicBool,
}

struct FilterColumn {
    variable: String,
    index: usize,
    name: String,
    kind: DataType,
}

impl fmt::Debug for OwnedRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.condition.text)
    }
}

impl OwnedRows {
    /// This method returns the names of the columns that the condition reads.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| &*column.name)
    }

    /// The answer is `None` if a value is NULL or unknown.
    fn owns(&self, evaluator: &mut Evaluator, row: Row) -> Result<Option<bool>> {
        for column in &self.columns {
            match row.get(column.index) {
                Value::Unchanged => return Ok(None),
                value => evaluator.set(&column.variable, values::of_cell(value, &column.kind)),
            }
        }
        let answer = self
            .condition
            .answer(evaluator, &|column| row.get(column) == Value::Null);
        answer.map_err(|cause| unfit(&self.table, &cause))
    }

    /// This method judges a row in a sink. `text_of` gives a column's stored value by its index and name. Only integers
    /// and text are stored alike in every sink, so any other row is taken for another shard's, and raises a doubt.
    pub fn owns_stored<'a>(&self, text_of: impl Fn(usize, &str) -> Option<Cow<'a, str>>) -> bool {
        let judge = || {
            let mut evaluator = Evaluator::default();
            for column in &self.columns {
                let text = text_of(column.index, &column.name)?;
                let value = match column.kind {
                    DataType::Int { unsigned: true, .. } => Value::UInt(text.parse().ok()?),
                    DataType::Int { .. } => Value::Int(text.parse().ok()?),
                    DataType::Text | DataType::Enum { .. } => Value::Text(&text),
                    _ => return None,
                };
                evaluator.set(&column.variable, values::of_cell(value, &column.kind));
            }
            self.condition.answer(&evaluator, &|_| false).ok()?
        };
        let answer = judge();
        self.has_doubts.fetch_or(answer.is_none(), Relaxed);
        answer == Some(true)
    }

    /// This method does the same for a record, whose fields `json_of` gives by name.
    pub fn owns_json<'a>(&self, json_of: impl Fn(&str) -> Option<&'a [u8]>) -> bool {
        self.owns_stored(|_, name| match serde_json::from_slice(json_of(name)?).ok()? {
            serde_json::Value::String(text) => Some(text.into()),
            serde_json::Value::Number(number) => Some(number.to_string().into()),
            _ => None,
        })
    }

    /// This method fails if a stored row could not be judged, since a repair would then not know its own rows.
    pub fn require_no_doubts(&self) -> Result<()> {
        if self.has_doubts.load(Relaxed) {
            Err(self.doubt())
        } else {
            Ok(())
        }
    }

    pub fn doubt(&self) -> Error {
        Error::new(
            ErrorKind::Unsupported,
            format!(
                "the sink's rows do not show whether they meet {:?}",
                self.condition.text
            ),
            "A repair needs the columns of the shard's `where` to be integers or text, stored unchanged and not NULL.",
        )
    }
}
