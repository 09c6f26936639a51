//! This module chooses Iceberg's type for each kind of column. No value is rounded on the way.

use iceberg::spec::PrimitiveType as Iceberg;
use tailrace_change::DataType;

const MOST_DIGITS: u32 = 38;
const UNSIGNED_LONG: Iceberg = Iceberg::Decimal {
    precision: 20,
    scale: 0,
};

/// This function returns the type of a new field.
pub fn natural(kind: &DataType) -> Iceberg {
    match *kind {
        DataType::Int { bytes: ..4, .. }
        | DataType::Int {
            bytes: 4,
            unsigned: false,
        }
        | DataType::Year => Iceberg::Int,
        DataType::Int {
            bytes: 8,
            unsigned: true,
        }
        | DataType::Bit { bits: 64 } => UNSIGNED_LONG,
        DataType::Boolean | DataType::Bit { bits: 1 } => Iceberg::Boolean,
        // A TIME is a signed duration of up to 838 hours, and a time of day may be 24:00. Iceberg's holds neither.
        DataType::Int { .. } | DataType::Bit { .. } | DataType::Time { .. } | DataType::TimeOfDay { .. } => {
            Iceberg::Long
        }
        DataType::Float => Iceberg::Float,
        DataType::Double => Iceberg::Double,
        DataType::Decimal { precision, scale } if u32::from(precision) <= MOST_DIGITS => Iceberg::Decimal {
            precision: precision.into(),
            scale: scale.into(),
        },
        DataType::Money => Iceberg::Decimal {
            precision: 19,
            scale: 2,
        },
        DataType::Date => Iceberg::Date,
        DataType::DateTime { .. } => Iceberg::Timestamp,
        DataType::Timestamp { .. } => Iceberg::Timestamptz,
        DataType::Decimal { .. }
        | DataType::Numeric
        | DataType::BitString { .. }
        | DataType::ZonedTime
        | DataType::Interval
        | DataType::Notation(_)
        | DataType::Array(_)
        | DataType::Text
        | DataType::Enum { .. }
        | DataType::Set { .. }
        | DataType::Json => Iceberg::String,
        DataType::Bytes | DataType::Vector | DataType::Geometry { .. } => Iceberg::Binary,
    }
}

/// This function returns the type that an existing field must have to hold a column: its own, or a wider one that
/// Iceberg allows.
pub fn fit(kind: &DataType, existing: &Iceberg) -> Option<Iceberg> {
    use Iceberg::{Decimal, Double, Float, Int, Long};
    let needed = natural(kind);
    let whole_digits = match (kind, &needed) {
        (DataType::Time { .. } | DataType::TimeOfDay { .. }, _) => None,
        // An integer is not shown with a fraction.
        (DataType::Int { .. }, _) if !matches!(existing, Decimal { scale: 0, .. }) => None,
        (_, Int) => Some((10, 0)),
        (_, Long) => Some((19, 0)),
        (_, Decimal { precision, scale }) => Some((precision.saturating_sub(*scale), *scale)),
        _ => None,
    };
    match (kind, &needed, existing) {
        _ if needed == *existing => Some(needed),
        (DataType::Time { .. } | DataType::TimeOfDay { .. }, ..) => None,
        (_, Int, Long) | (_, Float, Double) => Some(existing.clone()),
        (_, Long, Int) | (_, Double, Float) => Some(needed),
        (_, _, &Decimal { precision, scale }) => {
            let (whole, _) = whole_digits.filter(|(_, fraction)| *fraction <= scale)?;
            let digits = whole + scale;
            (digits <= MOST_DIGITS).then_some(Decimal {
                precision: precision.max(digits),
                scale,
            })
        }
        // The Connect sink stores Debezium's own temporal types like this.
        (DataType::Date, _, Int) | (DataType::DateTime { .. } | DataType::Timestamp { .. }, _, Long) => {
            Some(existing.clone())
        }
        (
            DataType::Date | DataType::DateTime { .. } | DataType::Timestamp { .. } | DataType::Decimal { .. },
            _,
            Iceberg::String,
        ) => Some(Iceberg::String),
        _ => None,
    }
}

/// This function says whether the types are equal, or Iceberg can promote one to the other.
pub fn is_same_family(left: &Iceberg, right: &Iceberg) -> bool {
    use Iceberg::{Decimal, Double, Float, Int, Long};
    match (left, right) {
        (Int | Long, Int | Long) | (Float | Double, Float | Double) => true,
        (Decimal { scale: left, .. }, Decimal { scale: right, .. }) => left == right,
        _ => left == right,
    }
}

/// This function returns the kind of column that a field suggests.
pub fn suggested(field: &Iceberg) -> Option<DataType> {
    Some(match *field {
        Iceberg::Boolean => DataType::Bit { bits: 1 },
        Iceberg::Int => DataType::Int {
            bytes: 4,
            unsigned: false,
        },
        Iceberg::Long => DataType::Int {
            bytes: 8,
            unsigned: false,
        },
        Iceberg::Float => DataType::Float,
        Iceberg::Double => DataType::Double,
        Iceberg::Decimal { precision, scale } => DataType::Decimal {
            precision: precision as u8,
            scale: scale as u8,
        },
        Iceberg::Date => DataType::Date,
        Iceberg::Timestamp => DataType::DateTime { precision: 6 },
        Iceberg::Timestamptz => DataType::Timestamp { precision: 6 },
        Iceberg::String => DataType::Text,
        Iceberg::Binary => DataType::Bytes,
        _ => return None,
    })
}

/// This function says whether a value that is not NULL may have to be written as one: a date such as `0000-00-00`.
pub fn may_be_no_date(kind: &DataType) -> bool {
    matches!(
        kind,
        DataType::Date | DataType::DateTime { .. } | DataType::Timestamp { .. }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_widens_only_as_iceberg_allows_and_never_narrows() {
        let column = |precision, scale| DataType::Decimal { precision, scale };
        let field = |precision, scale| Iceberg::Decimal { precision, scale };
        let long = DataType::Int {
            bytes: 8,
            unsigned: false,
        };
        for (kind, existing, expected) in [
            (long.clone(), Iceberg::Int, Some(Iceberg::Long)),
            (
                DataType::Int {
                    bytes: 2,
                    unsigned: true,
                },
                Iceberg::Long,
                Some(Iceberg::Long),
            ),
            (
                DataType::Int {
                    bytes: 8,
                    unsigned: true,
                },
                Iceberg::Long,
                None,
            ),
            (long, Iceberg::Double, None),
            (column(14, 2), field(9, 2), Some(field(14, 2))),
            (column(9, 1), field(9, 2), Some(field(10, 2))),
            (column(38, 1), field(9, 2), None),
            (column(14, 5), field(14, 2), None),
            (column(50, 5), field(14, 5), None),
            (DataType::Text, Iceberg::Int, None),
        ] {
            assert_eq!(fit(&kind, &existing), expected, "{kind:?} into {existing}");
        }
    }
}
