//! This module compiles and runs expressions. No error of one holds a value.

use std::sync::{Arc, LazyLock};

use cel::parser::Parser;
use cel::{Context, Env, ExecutionError, IdedExpr, Value};
use schemars::JsonSchema;
use serde::Deserialize;

const LONGEST: usize = 4000;
/// Parsing and evaluating both recurse, so the depth of brackets and operators is bounded.
const DEEPEST: u16 = 16;
/// Without optimisation the parser takes about 200 KB for each level, which is more than a usual thread has for them all.
const PARSER_STACK: usize = 16 << 20;

const NO_ANSWER: &str = "gives neither true nor false";

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(cel::extensions::strings)
        .expect("the library is added once");
    Arc::new(env)
});

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Expression {
    pub text: String,
    tree: Arc<IdedExpr>,
}

impl TryFrom<String> for Expression {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() > LONGEST {
            return Err(format!("an expression may have at most {LONGEST} bytes"));
        }
        let tree = parse(&text).map_err(|errors| {
            if looks_like_sql(&text) {
                return format!(
                    "{text:?} is no CEL expression: a condition is not SQL, so write `==`, `!=`, `&&`, `||`, `in [..]` and \
                     `== null`"
                );
            }
            let first = errors.lines().next().unwrap_or_default();
            format!("{text:?} is no CEL expression, such as \"status == 'open' && total > 5\": {first}")
        })?;
        Ok(Self {
            text,
            tree: tree.into(),
        })
    }
}

/// This function looks outside the quotes for an operator that only SQL has.
fn looks_like_sql(text: &str) -> bool {
    let (mut code, mut quote, mut characters) = (String::new(), None, text.chars());
    while let Some(character) = characters.next() {
        match (quote, character) {
            (Some(_), '\\') => _ = characters.next(),
            (Some(open), _) if open == character => quote = None,
            (Some(_), _) => {}
            (None, '\'' | '"') => {
                quote = Some(character);
                code.push(' ');
            }
            (None, _) => code.push(character),
        }
    }
    let rest = ["==", "!=", "<=", ">="]
        .iter()
        .fold(code, |code, it| code.replace(it, " "));
    let is_keyword = |word: &str| {
        word == "IN" || ["and", "or", "not", "like", "ilike", "is", "between"].contains(&word.to_lowercase().as_str())
    };
    let mut words = rest.split(|it: char| !it.is_alphanumeric() && it != '_' && it != '.');
    words.any(is_keyword) || ["=", "<>", " in (", " in("].iter().any(|it| rest.contains(it))
}

fn parse(text: &str) -> Result<IdedExpr, String> {
    let work = || {
        let parsed = Parser::new().max_recursion_depth(DEEPEST).parse(text);
        parsed.map_err(|errors| match errors.to_string() {
            said if said.contains("Recursion limit") => format!("it is nested more than {DEEPEST} levels deep"),
            said => said,
        })
    };
    std::thread::scope(|scope| {
        let parser = std::thread::Builder::new()
            .stack_size(PARSER_STACK)
            .spawn_scoped(scope, work);
        let parser = parser.map_err(|error| format!("its parser cannot be started: {error}"))?;
        parser.join().unwrap_or_else(|_| Err("its parser has failed".into()))
    })
}

impl Expression {
    /// This method returns the names that the expression reads, sorted.
    pub fn variables(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.tree.references().variables().into_iter().map(String::from));
        names.sort();
        names
    }

    /// This method returns the functions that it calls, without the operators.
    pub fn functions(&self) -> Vec<String> {
        let references = self.tree.references();
        let named = references
            .functions()
            .into_iter()
            .filter(|name| name.starts_with(char::is_alphabetic));
        named.map(String::from).collect()
    }

    pub(crate) fn tree(&self) -> &IdedExpr {
        &self.tree
    }
}

/// An evaluator holds the variables of its next evaluations.
pub struct Evaluator(Context<'static, 'static>);

impl Default for Evaluator {
    fn default() -> Self {
        Self(Context::with_env(ENV.clone()))
    }
}

impl Evaluator {
    pub(crate) fn set(&mut self, name: &str, value: Value) {
        self.0.add_variable_from_value(name, value);
    }

    pub fn set_json(&mut self, name: &str, value: &serde_json::Value) {
        self.set(name, crate::values::of_json(value));
    }

    pub fn holds(&self, expression: &Expression) -> Result<bool, String> {
        self.test(expression.tree())
            .map_err(|cause| format!("{:?} {cause}", expression.text))
    }

    pub(crate) fn test(&self, tree: &IdedExpr) -> Result<bool, String> {
        match self.0.resolve(tree).map_err(explain)? {
            Value::Bool(holds) => Ok(holds),
            _ => Err(NO_ANSWER.into()),
        }
    }

    /// This method fails if the test would do so for any values of these types.
    pub(crate) fn require_types(&self, tree: &IdedExpr) -> Result<(), String> {
        use ExecutionError::{NoSuchOverload, UndeclaredReference, UnsupportedBinaryOperator};
        match self.0.resolve(tree) {
            Err(error @ (NoSuchOverload(_) | UndeclaredReference(_) | UnsupportedBinaryOperator(..))) => {
                Err(explain(error))
            }
            Ok(Value::Bool(_)) | Err(_) => Ok(()),
            Ok(_) => Err(NO_ANSWER.into()),
        }
    }

    pub fn text(&self, expression: &Expression) -> Result<Option<String>, String> {
        let cause = match self.0.resolve(expression.tree()) {
            Ok(Value::String(text)) => return Ok(Some(Arc::unwrap_or_clone(text))),
            Ok(Value::Null) => return Ok(None),
            Ok(_) => "gives neither a string nor null".into(),
            Err(error) => explain(error),
        };
        Err(format!("{:?} {cause}", expression.text))
    }
}

fn explain(error: ExecutionError) -> String {
    let cause = match error {
        ExecutionError::UndeclaredReference(name) => format!("{name} is unknown"),
        ExecutionError::NoSuchKey(_) => "it reads a field that is not there".into(),
        ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => "it divides by zero".into(),
        _ => {
            "an operator or a function does not take the values that it is given; in arithmetic, a fraction needs 2.0 \
              and not 2"
                .into()
        }
    };
    format!("cannot be evaluated: {cause}")
}
