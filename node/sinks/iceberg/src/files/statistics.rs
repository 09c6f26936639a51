//! A file's entry in a manifest is made from its footer.

use std::collections::{HashMap, HashSet};

use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat, Datum, PrimitiveType, Schema};
use parquet::file::metadata::ParquetMetaData;
use parquet::file::statistics::Statistics;

/// The caller adds the partition.
pub fn describe(location: &str, bytes: u64, footer: &ParquetMetaData, schema: &Schema) -> DataFileBuilder {
    let [mut sizes, mut values, mut nulls] = [(); 3].map(|()| HashMap::<i32, u64>::new());
    let mut lower = HashMap::<i32, Datum>::new();
    let mut upper = HashMap::<i32, Datum>::new();
    let mut unbounded = HashSet::new();
    for chunk in footer.row_groups().iter().flat_map(|group| group.columns()) {
        let column = chunk.column_descr();
        let info = column.self_type().get_basic_info();
        if !info.has_id() || column.max_rep_level() != 0 {
            continue;
        }
        let id = info.id();
        let Some(kind) = schema
            .field_by_id(id)
            .and_then(|field| field.field_type.as_primitive_type())
        else {
            continue;
        };
        let null_count = chunk
            .statistics()
            .and_then(Statistics::null_count_opt)
            .unwrap_or_default();
        *sizes.entry(id).or_default() += chunk.compressed_size() as u64;
        *values.entry(id).or_default() += chunk.num_values() as u64;
        *nulls.entry(id).or_default() += null_count;
        match chunk.statistics().and_then(|statistics| bounds(statistics, kind)) {
            Some((least, most)) => {
                if lower.get(&id).is_none_or(|known| least < *known) {
                    lower.insert(id, least);
                }
                if upper.get(&id).is_none_or(|known| most > *known) {
                    upper.insert(id, most);
                }
            }
            None if null_count == chunk.num_values() as u64 => {}
            None => _ = unbounded.insert(id),
        }
    }
    for bounds in [&mut lower, &mut upper] {
        bounds.retain(|id, _| !unbounded.contains(id));
    }
    let starts = footer
        .row_groups()
        .iter()
        .filter_map(|group| Some(group.columns().first()?.byte_range().0 as i64));
    let mut builder = DataFileBuilder::default();
    builder
        .content(DataContentType::Data)
        .file_path(location.to_owned())
        .file_format(DataFileFormat::Parquet)
        .record_count(footer.file_metadata().num_rows() as u64)
        .file_size_in_bytes(bytes)
        .column_sizes(sizes)
        .value_counts(values)
        .null_value_counts(nulls)
        .lower_bounds(lower)
        .upper_bounds(upper)
        .split_offsets(Some(starts.collect()));
    builder
}

/// The file may hold a narrower type than the field now has.
fn bounds(statistics: &Statistics, kind: &PrimitiveType) -> Option<(Datum, Datum)> {
    let whole = |number: i64| match kind {
        PrimitiveType::Int | PrimitiveType::Date => (number as i32).to_le_bytes().to_vec(),
        PrimitiveType::Decimal { .. } => number.to_be_bytes().to_vec(),
        _ => number.to_le_bytes().to_vec(),
    };
    let ends = match statistics {
        Statistics::Int32(it) => [it.min_opt()?, it.max_opt()?].map(|end| whole((*end).into())),
        Statistics::Int64(it) => [it.min_opt()?, it.max_opt()?].map(|end| whole(*end)),
        Statistics::Float(it) if *kind == PrimitiveType::Double => {
            [it.min_opt()?, it.max_opt()?].map(|end| f64::from(*end).to_le_bytes().to_vec())
        }
        other => [other.min_bytes_opt()?, other.max_bytes_opt()?].map(<[u8]>::to_vec),
    };
    let [least, most] = ends.map(|bytes| Datum::try_from_bytes(&bytes, kind.clone()).ok());
    least.zip(most)
}
