//! A selection chooses the rows of a partial copy.

use tailrace_change::{Batch, TableSchema};

use crate::condition::Condition;
use crate::{Dialect, Evaluator, Expression, sql, values};

/// A selection is an operator's condition, fitted to one table.
pub struct Selection<'a> {
    table: &'a TableSchema,
    condition: Condition,
    /// The condition reads these names, each of which stands for the column with this index.
    variables: Vec<(String, usize)>,
}

impl<'a> Selection<'a> {
    /// The error says why the text is no condition on this table.
    pub fn new(text: &str, table: &'a TableSchema) -> Result<Self, String> {
        if table.key.is_empty() {
            return Err("it has no key, so the sink would get its rows twice".into());
        }
        let expression = Expression::try_from(text.to_owned())?;
        let condition = Condition::new(&expression, table).map_err(unfit)?;
        let names = expression.variables().into_iter();
        let variables = names.filter_map(|name| table.column_named(&name).map(|column| (name, column)));
        Ok(Self {
            table,
            condition,
            variables: variables.collect(),
        })
    }

    /// This method returns the columns that the condition reads, as the table spells them.
    pub fn columns(&self) -> Vec<String> {
        let name = |(_, column): &(String, usize)| self.table.columns[*column].name.clone();
        self.variables.iter().map(name).collect()
    }

    /// This method returns a condition in SQL that is true at least for the chosen rows. It is built from the parsed
    /// tree, and holds none of the operator's text but quoted literals.
    pub fn pushed(&self, dialect: Dialect) -> Option<String> {
        sql::superset(&self.condition.tree, self.table, dialect)
    }

    /// This method leaves only the chosen rows in a batch of the table's copied rows.
    pub fn apply(&self, batch: &mut Batch) -> Result<(), String> {
        let mut evaluator = Evaluator::default();
        let mut is_chosen = Vec::with_capacity(batch.changes.len());
        for row in batch.changes.iter().filter_map(|change| batch.after(change)) {
            for (name, column) in &self.variables {
                let kind = &self.table.columns[*column].kind;
                evaluator.set(name, values::of_cell(row.get(*column), kind));
            }
            is_chosen.push(self.condition.holds(&evaluator, row).map_err(unfit)?);
        }
        let mut is_chosen = is_chosen.into_iter();
        batch.retain_changes(|_| is_chosen.next() == Some(true));
        Ok(())
    }
}

fn unfit(cause: String) -> String {
    format!("the condition {cause}")
}
