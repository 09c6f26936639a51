//! Routes decide which Iceberg tables a row goes to.

use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_change::{Row, TableName, TableSchema, Value};

use crate::IcebergConfig;
use crate::config::CatalogType;

const VALUE: &str = "{value}";

/// This is one entry of `[[sink.routes]]`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// The source's whole `database.table` must match this regular expression.
    source: Option<String>,
    /// This column's value chooses the route.
    field: Option<String>,
    /// That whole value must match this regular expression.
    matches: Option<String>,
    /// Rows go to this table. It may use `{database}`, `{table}`, `{value}` and groups such as `${1}`.
    table: String,
    /// The table's name is put in lower case.
    #[serde(default)]
    lower_case: bool,
}

impl Route {
    pub fn is_by_value(&self) -> bool {
        self.field.is_some()
    }
}

struct Rule {
    source: Regex,
    field: Option<String>,
    matches: Regex,
    table: String,
    lower_case: bool,
}

pub struct Router {
    /// The list is empty if each table keeps its name.
    rules: Vec<Rule>,
    lowers_names: bool,
}

/// This is a rule as it applies to one source table.
pub enum TableRoute {
    Always(TableName),
    ByValue {
        field: String,
        matches: Regex,
        database: String,
        table: String,
    },
}

impl Router {
    pub fn new(config: &IcebergConfig) -> Result<Self, String> {
        if config.table.is_some() && !config.routes.is_empty() {
            return Err("give either sink.table or [[sink.routes]]; a route with only `table` takes every row".into());
        }
        let only = config.table.clone().map(|table| Route {
            source: None,
            field: None,
            matches: None,
            table,
            lower_case: false,
        });
        let rules = only
            .iter()
            .chain(&config.routes)
            .map(Rule::new)
            .collect::<Result<_, _>>()?;
        Ok(Self {
            rules,
            lowers_names: config.catalog_type() == CatalogType::Glue,
        })
    }

    /// This method says whether one table may be fed by several of a shard's tables, so that rows must name theirs.
    pub fn merges(&self) -> bool {
        self.has_rules() || self.lowers_names
    }

    pub fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    pub fn routes(&self, source: &TableName) -> Vec<TableRoute> {
        let cased = |name: String| if self.lowers_names { name.to_lowercase() } else { name };
        if self.rules.is_empty() {
            return vec![TableRoute::Always(TableName::new(
                cased(source.database.clone()),
                cased(source.table.clone()),
            ))];
        }
        let name = source.to_string();
        let table_route = |rule: &Rule| {
            let groups = rule.source.captures(&name)?;
            let fill = |template: &str| {
                let literal = |name: &str| name.replace('$', "$$");
                let template = template.replace("{database}", &literal(&source.database));
                let mut filled = String::new();
                groups.expand(&template.replace("{table}", &literal(&source.table)), &mut filled);
                if rule.lower_case {
                    filled.to_lowercase()
                } else {
                    cased(filled)
                }
            };
            let (database, table) = rule.table.split_once('.').unwrap_or(("", &rule.table));
            let database = fill(database);
            let table = fill(table);
            Some(match rule.field.clone() {
                Some(field) => TableRoute::ByValue {
                    field,
                    matches: rule.matches.clone(),
                    database,
                    table,
                },
                None => TableRoute::Always(TableName { database, table }),
            })
        };
        self.rules.iter().filter_map(table_route).collect()
    }
}

impl Rule {
    fn new(route: &Route) -> Result<Self, String> {
        let Route {
            source,
            field,
            matches,
            table,
            lower_case,
        } = route.clone();
        let whole = |setting: &str, pattern: Option<String>| {
            Regex::new(&format!("^(?s:{})$", pattern.as_deref().unwrap_or(".*")))
                .map_err(|error| format!("the route to {table}: `{setting}` is no regular expression: {error}"))
        };
        if field.is_none() && (matches.is_some() || table.contains(VALUE)) {
            return Err(format!("the route to {table} needs a `field` whose value to look at"));
        }
        if table != VALUE
            && !table
                .split_once('.')
                .is_some_and(|(left, right)| !left.is_empty() && !right.is_empty())
        {
            return Err(format!("the sink's table {table:?} must be NAMESPACE.TABLE"));
        }
        let known = ["{database}", "{table}", VALUE]
            .iter()
            .fold(table.replace("${", ""), |it, name| it.replace(name, ""));
        if known.contains('{') {
            return Err(format!(
                "the sink's table {table:?} may use only {{database}}, {{table}}, {VALUE} and ${{1}}"
            ));
        }
        let source = whole("source", source)?;
        if let Some(group) = unknown_group(&source, &table) {
            return Err(format!(
                "the route to {table}: `source` has no group {group:?}; write ${{1}}, or $$ for a `$`"
            ));
        }
        Ok(Self {
            source,
            matches: whole("matches", matches)?,
            field,
            table,
            lower_case,
        })
    }
}

fn unknown_group<'a>(source: &Regex, template: &'a str) -> Option<&'a str> {
    let references = template.split("$$").flat_map(|part| part.split('$').skip(1));
    let mut names = references.filter_map(|rest| {
        rest.trim_start_matches('{')
            .split(|it: char| !it.is_alphanumeric() && it != '_')
            .next()
    });
    names.find(|name| match name.parse::<usize>() {
        Ok(index) => index >= source.captures_len(),
        Err(_) => source.capture_names().all(|known| known != Some(*name)),
    })
}

impl TableRoute {
    /// This method returns the table, if its name does not depend on a row's value. A row may still fail to match the
    /// route.
    pub fn fixed(&self) -> Option<TableName> {
        match self {
            Self::Always(name) => Some(name.clone()),
            Self::ByValue { database, table, .. } if database.contains(VALUE) || table.contains(VALUE) => None,
            Self::ByValue { database, table, .. } => Some(TableName::new(database, table)),
        }
    }

    pub fn target(&self, source: &TableSchema, row: Row) -> Option<TableName> {
        let Self::ByValue {
            field,
            matches,
            database,
            table,
        } = self
        else {
            return self.fixed();
        };
        let value = match row.get(source.column_named(field)?) {
            Value::Text(text) | Value::Decimal(text) => text.to_owned(),
            Value::Int(number) => number.to_string(),
            Value::UInt(number) => number.to_string(),
            _ => return None,
        };
        if !matches.is_match(&value) {
            return None;
        }
        // The Connect sink also puts the value in lower case.
        let value = value.to_lowercase();
        let name = match database.as_str() {
            "" => value
                .split_once('.')
                .map(|(database, table)| TableName::new(database, table))?,
            _ => TableName::new(database.replace(VALUE, &value), table.replace(VALUE, &value)),
        };
        let is_valid = [&name.database, &name.table]
            .iter()
            .all(|part| (1..=200).contains(&part.len()));
        is_valid.then_some(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn router(routes: serde_json::Value) -> Result<Router, String> {
        Router::new(&serde_json::from_value(serde_json::json!({"type": "iceberg", "routes": routes})).unwrap())
    }

    fn targets(router: &Router, database: &str, table: &str) -> Vec<TableName> {
        router
            .routes(&TableName::new(database, table))
            .iter()
            .filter_map(TableRoute::fixed)
            .collect()
    }

    #[test]
    fn a_pattern_must_match_the_whole_name_and_names_stay_text() {
        let router = router(serde_json::json!([{"source": r"(\w+)_\d+\..*", "table": "${1}.{table}"}])).unwrap();
        assert_eq!(targets(&router, "shop_07", "a.$1"), [TableName::new("shop", "a.$1")]);
        assert_eq!(targets(&router, "shop_07x", "a"), []);
    }

    #[test]
    fn mistakes_are_named() {
        for (route, expected) in [
            (serde_json::json!({"table": "orders"}), "NAMESPACE.TABLE"),
            (serde_json::json!({"table": "a.{tabel}"}), "may use only"),
            (serde_json::json!({"table": "a.{value}"}), "needs a `field`"),
            (
                serde_json::json!({"table": "a.$1_log", "source": "(.*)"}),
                "no group \"1_log\"",
            ),
            (
                serde_json::json!({"table": "a.t${2}", "source": "(.*)"}),
                "no group \"2\"",
            ),
            (
                serde_json::json!({"table": "a.b", "source": "("}),
                "no regular expression",
            ),
        ] {
            let error = router(serde_json::json!([route])).err().unwrap();
            assert!(error.contains(expected), "{error}");
        }
    }
}
