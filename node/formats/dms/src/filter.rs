//! This module decides which rows a table's filters let through. Numbers and times compare by value, and text byte by
//! byte.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use chrono::{NaiveDate, NaiveDateTime, NaiveTime, Timelike};
use tailrace_change::{DataType, Error, ErrorKind, Result, Row, TableName, TableSchema, Value};

use crate::value::ColumnWriter;
use tailrace_mappings::{Condition, Filter, TableMappings};

/// A row passes if it meets any rule. It must pass all of that rule's filters, each by any of the filter's tests.
pub struct RowFilter(Vec<Vec<(ColumnWriter, Vec<Test>)>>);

enum Test {
    IsNull(bool),
    /// Both bounds are included. NULL is neither inside nor outside.
    Range {
        from: Option<Bound>,
        to: Option<Bound>,
        inside: bool,
    },
}

#[derive(Clone)]
enum Bound {
    Exact(BigDecimal),
    Float(f64),
    Micros(i64),
    Text(String),
}

impl RowFilter {
    pub fn new(mappings: &TableMappings, table: &TableSchema) -> Result<Self> {
        let name: &TableName = &table.name;
        let rule = |(label, filters): (&str, &[Filter])| {
            let compiled = filters
                .iter()
                .map(|filter| compile(filter, table))
                .collect::<Result<Vec<_>, String>>();
            compiled.map_err(|cause| {
                Error::new(
                    ErrorKind::Config,
                    format!("{label}: {cause}"),
                    "Correct the rule's filters.",
                )
            })
        };
        mappings.filters(name).map(rule).collect::<Result<_>>().map(Self)
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flatten().map(|(writer, _)| writer.column)
    }

    #[inline]
    pub fn passes(&self, row: Row) -> bool {
        let holds = |(writer, tests): &(ColumnWriter, Vec<Test>)| tests.iter().any(|test| test.holds(writer.get(row)));
        self.0.is_empty() || self.0.iter().any(|filters| filters.iter().all(holds))
    }

    /// This method says whether a row of which only the key is known may have passed.
    pub fn may_pass(&self, row: Row, key: &[usize]) -> bool {
        let may_hold = |(writer, tests): &(ColumnWriter, Vec<Test>)| {
            !key.contains(&writer.column) || tests.iter().any(|test| test.holds(writer.get(row)))
        };
        self.0.is_empty() || self.0.iter().any(|filters| filters.iter().all(may_hold))
    }
}

fn compile(filter: &Filter, table: &TableSchema) -> Result<(ColumnWriter, Vec<Test>), String> {
    let name = &filter.column_name;
    let column = table
        .column_named(name)
        .ok_or_else(|| format!("it filters on {name}, and there is no such column"))?;
    if table.masked.contains(&column) {
        return Err(format!(
            "it filters on {name}, whose values [format] masks, hashes or truncates"
        ));
    }
    let bound = |text: &str| {
        let bound = Bound::new(&table.columns[column].kind, text);
        bound
            .map(Some)
            .map_err(|wanted| format!("it compares {name} with {text:?}, and {wanted}"))
    };
    let test = |condition: &Condition| {
        let inside = !matches!(condition, Condition::NotEq { .. } | Condition::NotBetween { .. });
        let (from, to) = match condition {
            Condition::Null {} => return Ok(Test::IsNull(true)),
            Condition::NotNull {} => return Ok(Test::IsNull(false)),
            Condition::Eq { value } | Condition::NotEq { value } => (bound(&value.0)?, bound(&value.0)?),
            Condition::Lte { value } => (None, bound(&value.0)?),
            Condition::Gte { value } => (bound(&value.0)?, None),
            Condition::Between { start_value, end_value } | Condition::NotBetween { start_value, end_value } => {
                (bound(&start_value.0)?, bound(&end_value.0)?)
            }
        };
        Ok(Test::Range { from, to, inside })
    };
    Ok((
        ColumnWriter::new(table, column, false),
        filter
            .filter_conditions
            .iter()
            .map(test)
            .collect::<Result<_, String>>()?,
    ))
}

impl Test {
    fn holds(&self, value: Value) -> bool {
        match self {
            Self::IsNull(wanted) => (value == Value::Null) == *wanted,
            Self::Range { from, to, inside } => {
                let is_beyond =
                    |bound: &Option<Bound>, side| bound.as_ref().and_then(|it| it.compare(value)) == Some(side);
                value != Value::Null && (is_beyond(from, Ordering::Less) || is_beyond(to, Ordering::Greater)) != *inside
            }
        }
    }
}

impl Bound {
    fn new(kind: &DataType, text: &str) -> Result<Self, &'static str> {
        const NUMBER: &str = "that column holds numbers, such as -12.5";
        let plain = text.trim();
        match kind {
            // An exponent could ask for any amount of memory.
            DataType::Int { .. }
            | DataType::Decimal { .. }
            | DataType::Money
            | DataType::Numeric
            | DataType::Bit { .. }
            | DataType::Year
                if plain.contains(['e', 'E']) =>
            {
                Err(NUMBER)
            }
            DataType::Int { .. }
            | DataType::Decimal { .. }
            | DataType::Money
            | DataType::Numeric
            | DataType::Bit { .. }
            | DataType::Year => plain.parse().map(Self::Exact).or(Err(NUMBER)),
            DataType::Boolean => match plain {
                "true" | "1" => Ok(Self::Exact(1.into())),
                "false" | "0" => Ok(Self::Exact(0.into())),
                _ => Err("a boolean is written true or false"),
            },
            DataType::Float => plain
                .parse::<f32>()
                .ok()
                .filter(|it| it.is_finite())
                .map(|it| Self::Float(it.into()))
                .ok_or(NUMBER),
            DataType::Double => plain
                .parse::<f64>()
                .ok()
                .filter(|it| it.is_finite())
                .map(Self::Float)
                .ok_or(NUMBER),
            DataType::Date | DataType::DateTime { .. } | DataType::Timestamp { .. } => {
                let whole_day = || plain.parse().map(|date: NaiveDate| date.and_time(NaiveTime::MIN));
                let moment = plain
                    .replacen(' ', "T", 1)
                    .parse::<NaiveDateTime>()
                    .or_else(|_| whole_day());
                let moment = moment.or(Err("a date is written YYYY-MM-DD, or YYYY-MM-DD HH:MM:SS"))?;
                Ok(Self::Micros(moment.and_utc().timestamp_micros()))
            }
            DataType::Time { .. } | DataType::TimeOfDay { .. } => {
                let time: NaiveTime = plain.parse().or(Err("a time is written HH:MM:SS"))?;
                Ok(Self::Micros(
                    i64::from(time.num_seconds_from_midnight()) * 1_000_000 + i64::from(time.nanosecond() / 1000),
                ))
            }
            DataType::Text
            | DataType::Notation(_)
            | DataType::BitString { .. }
            | DataType::Enum { .. }
            | DataType::Set { .. }
            | DataType::Bytes => Ok(Self::Text(text.to_owned())),
            DataType::Json
            | DataType::Geometry { .. }
            | DataType::Vector
            | DataType::Array(_)
            | DataType::Interval
            | DataType::ZonedTime => Err("that column can only be tested for NULL"),
        }
    }

    /// This method compares a value with this bound.
    fn compare(&self, value: Value) -> Option<Ordering> {
        match (value, self) {
            (Value::Int(int), Self::Exact(bound)) => BigDecimal::from(int).partial_cmp(bound),
            (Value::UInt(int), Self::Exact(bound)) => BigDecimal::from(int).partial_cmp(bound),
            (Value::Decimal(digits), Self::Exact(bound)) => digits.parse::<BigDecimal>().ok()?.partial_cmp(bound),
            // A source that has NaN sorts it after all numbers.
            (Value::Float(float), Self::Float(bound)) => {
                f64::from(float).partial_cmp(bound).or(Some(Ordering::Greater))
            }
            (Value::Double(float), Self::Float(bound)) => float.partial_cmp(bound).or(Some(Ordering::Greater)),
            (Value::Double(special), Self::Exact(_)) => special.partial_cmp(&0.0).or(Some(Ordering::Greater)),
            (Value::Int(days), Self::Micros(bound)) => Some(days.saturating_mul(86_400_000_000).cmp(bound)),
            (Value::LocalDateTime(date_time), Self::Micros(bound)) => Some(date_time.epoch_micros()?.cmp(bound)),
            (Value::Micros(micros), Self::Micros(bound)) => Some(micros.cmp(bound)),
            (Value::Text(text), Self::Text(bound)) => Some(text.cmp(bound)),
            (Value::Bytes(bytes), Self::Text(bound)) => Some(bytes.cmp(bound.as_bytes())),
            _ => None,
        }
    }
}
