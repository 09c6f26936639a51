//! The reader gives a task's writer a deletion for each stale row. Its bytes never leave the process.

use std::sync::Arc;

use arrow_row::{RowConverter, SortField};
use arrow_schema::SchemaRef;
use iceberg::spec::{NestedFieldRef, Type};
use tailrace_change::{Error, ErrorKind, Result, TableName};
use uuid::Uuid;

use crate::catalog::LoadedTable;
use crate::error::cannot;
use crate::schema::{CDC, SEQUENCE, SHARD};

/// A deletion holds a UUID, a schema id, a sequence and the lengths of two names.
const FIXED_BYTES: usize = 16 + 4 + 8 + 2 * 4;

#[derive(Clone, Copy, PartialEq)]
pub struct TableVersion<'a> {
    database: &'a str,
    table: &'a str,
    pub uuid: Uuid,
    pub schema_id: i32,
}

impl<'a> TableVersion<'a> {
    pub fn of(table: &'a LoadedTable) -> Self {
        let uuid = table.metadata.uuid();
        let schema_id = table.metadata.current_schema_id();
        Self {
            database: &table.name.database,
            table: &table.name.table,
            uuid,
            schema_id,
        }
    }

    pub fn name(&self) -> TableName {
        TableName::new(self.database, self.table)
    }
}

pub struct Deletion<'a> {
    pub place: TableVersion<'a>,
    pub sequence: i64,
    /// For a log, these are the row's [`LogColumns`] in Arrow's row format.
    pub row: &'a [u8],
}

impl<'a> Deletion<'a> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let TableVersion {
            database,
            table,
            uuid,
            schema_id,
        } = self.place;
        let mut bytes = Vec::with_capacity(FIXED_BYTES + database.len() + table.len() + self.row.len());
        bytes.extend(uuid.as_bytes());
        bytes.extend(schema_id.to_le_bytes());
        bytes.extend(self.sequence.to_le_bytes());
        for name in [database, table] {
            bytes.extend((name.len() as u32).to_le_bytes());
            bytes.extend(name.as_bytes());
        }
        bytes.extend(self.row);
        bytes
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let text = |bytes: &'a [u8]| {
            let (length, rest) = bytes.split_first_chunk()?;
            let (text, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            Some((str::from_utf8(text).ok()?, rest))
        };
        let parse = || {
            let (uuid, rest) = bytes.split_first_chunk()?;
            let (schema_id, rest) = rest.split_first_chunk()?;
            let (sequence, rest) = rest.split_first_chunk()?;
            let (database, rest) = text(rest)?;
            let (table, row) = text(rest)?;
            let place = TableVersion {
                database,
                table,
                uuid: Uuid::from_bytes(*uuid),
                schema_id: i32::from_le_bytes(*schema_id),
            };
            Some(Self {
                place,
                sequence: i64::from_le_bytes(*sequence),
                row,
            })
        };
        parse().ok_or_else(|| Error::of(ErrorKind::Internal, "a repair's deletion is damaged"))
    }
}

/// A log's `D` row repeats these fields of one of the log's schemas.
pub struct LogColumns {
    pub ids: Vec<i32>,
    pub arrow: SchemaRef,
    pub converter: RowConverter,
}

impl LogColumns {
    pub fn of(table: &LoadedTable, schema_id: i32) -> Result<Self> {
        const DOING: &str = "delete rows from a log";
        let gone = || {
            Error::new(
                ErrorKind::Interrupted,
                format!("table {} has lost schema {schema_id}", table.name),
                "It is tried again.",
            )
        };
        let schema = table.metadata.schema_by_id(schema_id).ok_or_else(gone)?;
        let may_be_column = |field: &&NestedFieldRef| match &*field.field_type {
            _ if [CDC, SHARD, SEQUENCE].contains(&&*field.name) => false,
            Type::Struct(inner) => inner.fields().iter().all(|part| part.field_type.is_primitive()),
            other => other.is_primitive(),
        };
        let fields: Vec<_> = schema
            .as_struct()
            .fields()
            .iter()
            .filter(may_be_column)
            .map(Arc::as_ref)
            .collect();
        let arrow = crate::files::optional_fields(&fields)?;
        let sorted = arrow
            .fields()
            .iter()
            .map(|field| SortField::new(field.data_type().clone()))
            .collect();
        let converter = RowConverter::new(sorted).map_err(cannot(DOING))?;
        Ok(Self {
            ids: fields.iter().map(|field| field.id).collect(),
            arrow,
            converter,
        })
    }
}
