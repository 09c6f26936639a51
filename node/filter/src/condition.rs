//! A condition is an expression that is fitted to one table. As in SQL, a comparison with NULL is neither true nor false.

use cel::IdedExpr;
use cel::common::ast::operators::{LOGICAL_AND, LOGICAL_NOT, LOGICAL_OR};
use cel::common::ast::{Expr, LiteralValue};
use tailrace_change::{Column, Row, TableSchema, Value};

use crate::values::{self, Class};
use crate::{Evaluator, Expression};

pub struct Condition {
    pub text: String,
    /// In this tree, times are spelled as the values of their columns are.
    pub tree: IdedExpr,
    logic: Logic,
}

enum Logic {
    /// The first part that has this answer decides: false for `&&`, and true for `||`.
    Junction(bool, Vec<Logic>),
    Not(Box<Logic>),
    Test {
        tree: IdedExpr,
        columns: Vec<usize>,
        names_null: bool,
    },
}

impl Condition {
    /// The error says how the expression does not fit the table.
    pub fn new(expression: &Expression, table: &TableSchema) -> Result<Self, String> {
        let mut samples = Evaluator::default();
        for name in expression.variables() {
            let column = table
                .column_named(&name)
                .ok_or_else(|| format!("reads {name}, and there is no such column"))?;
            samples.set(&name, values::sample(&table.columns[column].kind));
        }
        let mut tree = expression.tree().clone();
        fit_literals(&mut tree, table)?;
        let logic = Logic::of(&tree, table, &samples)?;
        Ok(Self {
            text: expression.text.clone(),
            tree,
            logic,
        })
    }

    /// The evaluator holds the row's values.
    pub fn holds(&self, evaluator: &Evaluator, row: Row) -> Result<bool, String> {
        Ok(self.answer(evaluator, &|column| row.get(column) == Value::Null)? == Some(true))
    }

    /// The answer is `None` if a NULL leaves it open.
    pub fn answer(&self, evaluator: &Evaluator, is_null: &dyn Fn(usize) -> bool) -> Result<Option<bool>, String> {
        self.logic.answer(evaluator, is_null)
    }
}

impl Logic {
    fn of(tree: &IdedExpr, table: &TableSchema, samples: &Evaluator) -> Result<Self, String> {
        let part = |part| Self::of(part, table, samples);
        Ok(match &tree.expr {
            Expr::Call(call) if [LOGICAL_AND, LOGICAL_OR].contains(&&*call.func_name) => Self::Junction(
                call.func_name == LOGICAL_OR,
                call.args.iter().map(part).collect::<Result<_, _>>()?,
            ),
            Expr::Call(call) if let (LOGICAL_NOT, [only]) = (&*call.func_name, &call.args[..]) => {
                Self::Not(part(only)?.into())
            }
            _ => {
                samples.require_types(tree)?;
                let references = tree.references();
                Self::Test {
                    columns: references
                        .variables()
                        .into_iter()
                        .filter_map(|name| table.column_named(name))
                        .collect(),
                    names_null: names_null(tree),
                    tree: tree.clone(),
                }
            }
        })
    }

    fn answer(&self, evaluator: &Evaluator, is_null: &dyn Fn(usize) -> bool) -> Result<Option<bool>, String> {
        match self {
            Self::Not(inner) => Ok(inner.answer(evaluator, is_null)?.map(|answer| !answer)),
            Self::Junction(decisive, parts) => {
                let mut outcome = Some(!decisive);
                for part in parts {
                    match part.answer(evaluator, is_null)? {
                        Some(answer) if answer == *decisive => return Ok(Some(answer)),
                        answer => outcome = answer.and(outcome),
                    }
                }
                Ok(outcome)
            }
            Self::Test {
                tree,
                columns,
                names_null,
            } => match columns.iter().any(|column| is_null(*column)) {
                false => evaluator.test(tree).map(Some),
                true if *names_null => Ok(evaluator.test(tree).ok()),
                true => Ok(None),
            },
        }
    }
}

fn names_null(tree: &IdedExpr) -> bool {
    match &tree.expr {
        Expr::Literal(literal) => matches!(literal, LiteralValue::Null),
        Expr::Call(call) => call.args.iter().any(names_null),
        Expr::List(list) => list.elements.iter().any(names_null),
        _ => false,
    }
}

/// Values of different types are simply unequal, and so are two spellings of one time. Either slip would leave out every
/// row without a word.
fn fit_literals(tree: &mut IdedExpr, table: &TableSchema) -> Result<(), String> {
    let compared = crate::sql::compared_column(tree, table);
    let Expr::Call(call) = &mut tree.expr else {
        return Ok(());
    };
    for argument in &mut call.args {
        match (compared, &mut argument.expr) {
            (Some(column), Expr::List(list)) => list.elements.iter_mut().try_for_each(|it| fit_literal(it, column))?,
            (Some(column), _) => fit_literal(argument, column)?,
            (None, _) => fit_literals(argument, table)?,
        }
    }
    Ok(())
}

fn fit_literal(tree: &mut IdedExpr, column: &Column) -> Result<(), String> {
    let Expr::Literal(literal) = &mut tree.expr else {
        return Ok(());
    };
    let wanted = Class::of(&column.kind);
    let fitted = match &*literal {
        LiteralValue::String(text) => wanted.literal(text.inner()),
        LiteralValue::Null => Some(LiteralValue::Null),
        LiteralValue::Boolean(_) => (wanted == Class::Boolean).then(|| literal.clone()),
        LiteralValue::Bytes(_) => (wanted == Class::Bytes).then(|| literal.clone()),
        _ => (wanted == Class::Number).then(|| literal.clone()),
    };
    *literal = fitted.ok_or_else(|| format!("must compare {} with {}", column.name, wanted.example()))?;
    Ok(())
}
