use iceberg::spec::{Schema, Transform, UnboundPartitionSpec};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::TableError;

/// A term is written as for the Connect sink: `region`, `day(created)`, `bucket(id, 16)`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct PartitionTerm {
    column: String,
    transform: Transform,
    suffix: String,
}

impl TryFrom<String> for PartitionTerm {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Some((function, arguments)) = text.trim().strip_suffix(')').and_then(|rest| rest.split_once('(')) else {
            return Ok(Self {
                column: text.trim().into(),
                transform: Transform::Identity,
                suffix: String::new(),
            });
        };
        let (column, width) = arguments
            .split_once(',')
            .map_or((arguments, None), |(it, width)| (it, Some(width)));
        let width = width.map(|width| width.trim().parse::<i32>().ok().and_then(|it| u32::try_from(it).ok()));
        let (transform, suffix) = match (function.trim().to_lowercase().trim_end_matches('s'), width) {
            ("year", None) => (Transform::Year, "_year"),
            ("month", None) => (Transform::Month, "_month"),
            ("day", None) => (Transform::Day, "_day"),
            ("hour", None) => (Transform::Hour, "_hour"),
            ("bucket", Some(Some(count @ 1..))) => (Transform::Bucket(count), "_bucket"),
            ("truncate", Some(Some(width @ 1..))) => (Transform::Truncate(width), "_trunc"),
            _ => {
                return Err(format!(
                    "{text:?} is no partition term; give COLUMN, year(COLUMN), month, day, hour, bucket(COLUMN, N) or \
                     truncate(COLUMN, WIDTH)"
                ));
            }
        };
        Ok(Self {
            column: column.trim().into(),
            transform,
            suffix: suffix.into(),
        })
    }
}

pub fn spec(terms: &[PartitionTerm], schema: &Schema) -> Result<UnboundPartitionSpec, TableError> {
    const FIX: &str = "Correct partition_by, or give this table its own in [[sink.tables]]";
    let invalid = |error: iceberg::Error| TableError::unfit(format!("partition_by: {}", error.message()), FIX);
    let mut builder = UnboundPartitionSpec::builder();
    for PartitionTerm {
        column,
        transform,
        suffix,
    } in terms
    {
        let field = schema.field_by_name_case_insensitive(column);
        let field = field.ok_or_else(|| TableError::unfit(format!("partition_by: it has no column {column}"), FIX))?;
        let name = schema.name_by_field_id(field.id).unwrap_or(column).replace('.', "_") + suffix;
        builder = builder
            .add_partition_field(field.id, name, *transform)
            .map_err(invalid)?;
    }
    let spec = builder.build();
    spec.clone().bind(schema.clone()).map_err(invalid)?;
    Ok(spec)
}
