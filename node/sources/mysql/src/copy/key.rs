//! This module turns key values into cursors, and cursors into SQL. Only the server ever compares keys, so its
//! collations decide the order.

use mysql_async::Value;
use tailrace_copy::{Key, KeyPart, KeyRange};

use crate::sql::{hex, quote};

/// A condition spells out at most this many ENUM labels.
const MOST_LISTED: usize = 1000;
/// No index holds more of a column than this.
const LONGEST_KEY: u32 = 3072;
const NO_ROW: &str = "FALSE";

/// This says how a key column is selected and compared.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Order {
    Integer,
    /// SET, BIT and YEAR sort by number.
    Ordinal,
    /// ENUM sorts by number too, from 1.
    Enum {
        labels: usize,
    },
    Number,
    /// The column is FLOAT(M,D) or DOUBLE(M,D). To seek a bound the server fits it to the column, and so misses the
    /// largest value.
    Rounded,
    Plain,
    Binary,
    /// The index holds only this much of the column, so the server must sort. It sorts some collations otherwise than it
    /// compares them, which would skip rows; so the order is that of the prefix's bytes.
    Prefix {
        length: u32,
    },
    Collated {
        charset: String,
        collation: String,
    },
}

impl Order {
    /// This method says whether the cursor is something other than the column's value.
    pub fn is_derived(&self) -> bool {
        matches!(self, Self::Ordinal | Self::Enum { .. } | Self::Prefix { .. })
    }
}

pub struct KeyColumn {
    pub name: String,
    pub order: Order,
    pub descending: bool,
}

impl KeyColumn {
    /// This method returns what a query selects to get the column's [`KeyPart`].
    pub fn expression(&self) -> String {
        let name = quote(&self.name);
        match self.order {
            Order::Ordinal | Order::Enum { .. } => format!("CAST({name} AS UNSIGNED)"),
            Order::Prefix { length } => format!("CAST(LEFT({name}, {length}) AS BINARY)"),
            _ => name,
        }
    }

    pub fn part(&self, value: &Value) -> KeyPart {
        match (value, &self.order) {
            (Value::Int(int), _) => KeyPart::Number(int.to_string()),
            (Value::UInt(int), _) => KeyPart::Number(int.to_string()),
            (Value::Float(float), _) => KeyPart::Number(format!("{:e}", f64::from(*float))),
            (Value::Double(float), _) => KeyPart::Number(format!("{float:e}")),
            (Value::Bytes(text), Order::Integer | Order::Ordinal | Order::Enum { .. } | Order::Number) => {
                KeyPart::Number(String::from_utf8_lossy(text).into())
            }
            (Value::Bytes(text), Order::Plain) => KeyPart::Plain(String::from_utf8_lossy(text).into()),
            (Value::Bytes(bytes), _) => KeyPart::Hex(hex(bytes)),
            (temporal, _) => KeyPart::Plain(temporal.as_sql(true).trim_matches('\'').to_owned()),
        }
    }

    /// A stored position is input like any other, so only what such a value can be made of gets into a query.
    fn literal(&self, part: &KeyPart) -> String {
        let only = |text: &str, symbols: &str| {
            text.chars()
                .filter(|c| c.is_ascii_hexdigit() || symbols.contains(*c))
                .collect::<String>()
        };
        match (part, &self.order) {
            (KeyPart::Number(digits), _) => only(digits, "-."),
            (KeyPart::Plain(text), _) => format!("'{}'", only(text, "-.: ")),
            (KeyPart::Hex(digits), Order::Collated { charset, collation }) => {
                format!(
                    "CONVERT(x'{}' USING {}) COLLATE {}",
                    only(digits, ""),
                    quote(charset),
                    quote(collation)
                )
            }
            (KeyPart::Hex(digits), _) => format!("x'{}'", only(digits, "")),
        }
    }

    fn compare(&self, operator: &str, part: &KeyPart) -> String {
        let value = self.literal(part);
        // The server seeks an ENUM only by equality; otherwise each chunk would scan the table from its start. It
        // cannot be trusted to seek 0, the invalid value.
        match (&self.order, value.parse::<usize>(), operator) {
            (Order::Enum { .. }, Ok(1..), "=") => format!("{} = {value}", quote(&self.name)),
            (
                Order::Enum {
                    labels: labels @ ..=MOST_LISTED,
                },
                Ok(index),
                ">",
            ) => {
                let later: Vec<_> = (index..*labels).map(|before| (before + 1).to_string()).collect();
                if later.is_empty() {
                    NO_ROW.into()
                } else {
                    format!("{} IN ({})", quote(&self.name), later.join(", "))
                }
            }
            (Order::Rounded, ..) => format!("{} + 0e0 {operator} {value}", quote(&self.name)),
            // Without its cast, a SET with its 64th member would compare as negative.
            _ => format!("{} {operator} {value}", self.expression()),
        }
    }
}

/// With one prefix in a key, the server cannot follow the index and sorts by all the key's columns.
fn needs_sorting(key: &[KeyColumn]) -> bool {
    key.iter().any(|column| matches!(column.order, Order::Prefix { .. }))
}

/// Where the server sorts, no column may go by a collation.
pub fn sort_text_by_bytes(key: &mut [KeyColumn]) {
    if needs_sorting(key) {
        for column in key
            .iter_mut()
            .filter(|column| matches!(column.order, Order::Collated { .. }))
        {
            column.order = Order::Prefix { length: LONGEST_KEY };
        }
    }
}

/// This function returns the index's own order, or its reverse, so that the server need not sort. If it must sort, it
/// sorts by just what is compared, since it would put a SET with its 64th member first.
pub fn order_by(key: &[KeyColumn], reversed: bool) -> String {
    let terms = key.iter().map(|column| {
        let term = if needs_sorting(key) {
            column.expression()
        } else {
            quote(&column.name)
        };
        format!("{term}{}", if column.descending != reversed { " DESC" } else { "" })
    });
    terms.collect::<Vec<_>>().join(", ")
}

/// This function returns the clauses that select a range's rows in the key's order.
pub fn in_order(key: &[KeyColumn], range: &KeyRange) -> String {
    // A range that lies within a leading ENUM's last label fixes that column. Asked to order by it all the same, the
    // server would sort instead of following the index.
    let fixed = key
        .iter()
        .take(key.len().saturating_sub(1))
        .enumerate()
        .map_while(|(nth, column)| {
            let part = (if column.descending { &range.upto } else { &range.after }).get(nth)?;
            (column.compare(">", part) == NO_ROW).then(|| format!("{} AND ", column.compare("=", part)))
        });
    let fixed: Vec<_> = fixed.collect();
    format!(
        "WHERE {}{} ORDER BY {}",
        fixed.concat(),
        condition(key, range),
        order_by(&key[fixed.len()..], false)
    )
}

fn condition(key: &[KeyColumn], range: &KeyRange) -> String {
    let upto = beyond(key, &range.upto, true);
    if range.after.is_empty() {
        upto
    } else {
        format!("{} AND {upto}", beyond(key, &range.after, false))
    }
}

/// This function returns the condition for rows after `bound`, or with `backwards` for those at or before it. It is
/// spelt out, since the server scans the whole index for a comparison of tuples.
fn beyond(key: &[KeyColumn], bound: &Key, backwards: bool) -> String {
    let nested = key.iter().zip(bound).rev().fold(None, |rest, (column, part)| {
        let operator = if column.descending == backwards { ">" } else { "<" };
        Some(match rest {
            None => column.compare(&format!("{operator}{}", if backwards { "=" } else { "" }), part),
            Some(rest) => format!(
                "({} OR {} AND {rest})",
                column.compare(operator, part),
                column.compare("=", part)
            ),
        })
    });
    nested.unwrap_or("TRUE".into())
}

/// This function returns a bound halfway through a range whose first column is an integer, if it spans at least `least`
/// values.
pub fn midpoint(range: &KeyRange, least: u64) -> Option<Key> {
    let first_integer = |key: &Key| match key.first() {
        Some(KeyPart::Number(digits)) => digits.parse::<i128>().ok(),
        _ => None,
    };
    let after = first_integer(&range.after)?;
    let upto = first_integer(&range.upto)?;
    let is_long = after.abs_diff(upto) >= least.max(2).into();
    is_long.then(|| vec![KeyPart::Number(after.midpoint(upto).to_string())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_follows_the_index_and_its_bounds_stay_values() {
        let column = |name: &str, order, descending| KeyColumn {
            name: name.into(),
            order,
            descending,
        };
        let key = [column("a`", Order::Integer, false), column("b", Order::Plain, true)];
        let after = vec![KeyPart::Number("1".into()), KeyPart::Plain("2020-01-01' OR '1".into())];
        let range = KeyRange {
            after,
            upto: vec![KeyPart::Number("9".into())],
        };
        assert_eq!(
            condition(&key, &range),
            "(`a``` > 1 OR `a``` = 1 AND `b` < '2020-01-01  1') AND `a``` <= 9"
        );
        assert_eq!(midpoint(&range, 8), Some(vec![KeyPart::Number("5".into())]));
        assert_eq!(midpoint(&range, 9), None);
    }
}
