//! A plan holds all of a table's records that does not change from row to row, for one version of the table.

use std::collections::HashSet;
use std::sync::Arc;

use tailrace_change::{Aliases, Error, ErrorKind, Result, Row, TableName, TableSchema};
use tailrace_columns::{Rule as ColumnRule, Treatment};
use tailrace_connector::format::{Route, old_value_refusal};
use tailrace_format_json::{self as json, put};
use tailrace_mappings::{KeyType, ObjectMapping};

use crate::Settings;
use crate::config::is_in_before_image;
use crate::filter::RowFilter;
use crate::partition::{Partition, Rule};
use crate::template::{Document, Template};
use crate::value::{Source, is_null_or_empty};

const DOCUMENT: &str = "_doc";

pub struct Plan {
    pub route: Arc<Route>,
    /// This text holds the fields `schema-name` and `table-name`.
    pub names: Vec<u8>,
    pub filter: RowFilter,
    pub partition: Partition,
    /// The table is refused with this error once the filter meets an old row of which only the key is known.
    pub filter_refusal: Option<Error>,
    /// The table is refused with this error once such a row needs a partition key.
    pub partition_refusal: Option<Error>,
    pub columns: Vec<Field>,
    is_document: bool,
    attributes: Vec<(String, Document)>,
    /// These fields hold old values beside the new ones.
    before_columns: Vec<Field>,
    /// These fields hold old values in an object of this name.
    before_image: Option<(String, Vec<Field>)>,
    keeps_empty: bool,
}

pub struct Field {
    pub name: String,
    /// The label is the text `"name":`.
    lead: Vec<u8>,
    pub source: Source,
}

impl Field {
    fn new(name: String, source: Source) -> Self {
        Self { lead: [json::quoted(&name), vec![b':']].concat(), name, source }
    }
}

pub fn names(TableName { database, table }: &TableName) -> Vec<u8> {
    [&b",\"schema-name\":"[..], &json::quoted(database), b",\"table-name\":", &json::quoted(table)].concat()
}

/// A template may use a column that the table mappings themselves leave out by this name, as DMS's own examples do.
fn require_usable(settings: &Settings, table: &TableSchema, column: usize, label: &str) -> Result<()> {
    let name = &table.columns[column].name;
    let by_name = settings.rules.applying(&table.name, &Aliases::default(), name);
    let is_overruled = |rule: &ColumnRule| !rule.is_of_format() && by_name.iter().any(|own| std::ptr::eq(*own, rule));
    let applying = settings.rules.applying(&table.name, &table.aliases, name);
    match applying
        .into_iter()
        .find(|rule| !is_overruled(rule) && (rule.leaves_out() || !table.masked.contains(&column)))
    {
        Some(rule) if settings.rules.in_row(table, column)?.is_some() => Err(Error::new(
            ErrorKind::Config,
            format!("{label} uses a hidden value: {}", rule.about(name)),
            format!("Take the column out of {label}, or change {} to show it.", rule.setting),
        )),
        _ => Ok(()),
    }
}

/// The batch's values are already masked, so a hashed one is fit.
fn require_fit_for_key(settings: &Settings, table: &TableSchema, column: usize) -> Result<()> {
    const OTHER_WAY: &str = "choose another partition-key-type; format.unmasked_keys = true shows a removed column in \
                             partition keys as DMS does";
    let name = &table.columns[column].name;
    let is_published =
        settings.mappings.is_in_template(&table.name, name) && require_usable(settings, table, column, "").is_ok();
    if (settings.config.unmasked_keys || is_published) && !table.masked.contains(&column) {
        return Ok(());
    }
    let is_hashed = settings.rules.in_key(table, column, OTHER_WAY)?.is_some();
    if is_hashed && matches!(settings.rules.in_row(table, column)?, Some(Treatment::Mask(_))) {
        let cause = format!("format.mask lists column {name}, which is part of the key");
        return Err(Error::new(
            ErrorKind::Config,
            cause,
            "Leave it to format.hash alone, or choose another partition-key-type.",
        ));
    }
    Ok(())
}

impl Plan {
    pub fn new(settings: &Settings, table: &TableSchema) -> Result<Self> {
        let Settings { config, mappings, rules, .. } = settings;
        let (label, mapping) = mappings.named_object_mapping(&table.name).map(|it| (&*it.label, &it.rule)).unzip();
        let parameters = mapping.map(|mapping| mapping.parameters.clone()).unwrap_or_default();
        let source = |column| Source::new(table, column, config.no_hex_prefix);
        let renamed: Vec<_> = table.columns.iter().map(|it| mappings.target_column(&table.name, &it.name)).collect();
        let index_of = |name: &str| {
            table.column_named(name).or_else(|| renamed.iter().position(|target| target.eq_ignore_ascii_case(name)))
        };
        let find = |name: &str| {
            let cause = || format!("{} uses {name}, and there is no such column", label.unwrap_or_default());
            let index = index_of(name)
                .ok_or_else(|| Error::new(ErrorKind::Config, cause(), "Correct the rule, or its object-locator."))?;
            require_usable(settings, table, index, label.unwrap_or_default()).map(|()| source(index))
        };

        let treatments =
            (0..table.columns.len()).map(|index| rules.in_row(table, index)).collect::<Result<Vec<_>>>()?;
        let is_shown = |index: &usize| !matches!(treatments[*index], Some(Treatment::Exclude));
        let shown = || (0..table.columns.len()).filter(is_shown).map(|index| (index, renamed[index].clone()));
        let before_column = |(index, name): (usize, String)| {
            let rule = mappings.before_image_columns(&table.name, &table.columns[index].name)?;
            let name = format!("{}{name}{}", rule.column_prefix, rule.column_suffix);
            is_in_before_image(rule.column_filter, table, index).then(|| Field::new(name, source(index)))
        };
        let field = |(index, name)| Field::new(name, source(index));
        let attributes = parameters.attributes.iter().map(|it| Ok((it.name.clone(), Document::new(&it.value, &find)?)));
        let attributes: Vec<_> = attributes.collect::<Result<_>>()?;

        let target = mappings.target_name(&table.name);
        let rule = match parameters.key {
            KeyType::PrimaryKey => Rule::PrimaryKey,
            KeyType::SchemaTable => Rule::SchemaTable,
            KeyType::TransactionId => Rule::TransactionId,
            KeyType::Constant(text) => Rule::Constant(text),
            KeyType::Attribute(name) => Rule::Attribute(match attributes.iter().find(|(known, _)| *known == name) {
                Some((_, Document::Text(template))) => template.clone(),
                Some(_) => {
                    let cause = format!("{}: the partition key {name} is no string", label.unwrap_or_default());
                    return Err(Error::new(
                        ErrorKind::Config,
                        cause,
                        "Name a column, or an attribute whose value is a string.",
                    ));
                }
                None => Template(vec![(String::new(), Some(find(&name)?))]),
            }),
        };
        if matches!(rule, Rule::PrimaryKey | Rule::TransactionId) {
            table.key.iter().try_for_each(|column| require_fit_for_key(settings, table, *column))?;
        }
        let prefix = if config.partition_include_schema_table { format!("{target}.") } else { String::new() };
        let key_part = |(nth, column): (usize, &usize)| {
            (if nth == 0 { prefix.clone() } else { ".".into() }, Some(source(*column)))
        };
        let primary_key =
            (!table.key.is_empty()).then(|| Template(table.key.iter().enumerate().map(key_part).collect()));

        let is_document = mapping.is_some_and(ObjectMapping::is_document);
        let is_replaced = |name: &String| !is_document && attributes.iter().any(|(attribute, _)| attribute == name);
        let filter = RowFilter::new(mappings, table)?;
        let partition = Partition { rule, table: target.to_string(), primary_key };
        let plan = Self {
            route: Arc::new(settings.route(&table.name)),
            names: names(&target),
            filter_refusal: old_value_refusal(table, filter.columns(), "its row filter"),
            partition_refusal: old_value_refusal(table, partition.attribute_columns(), "its partition key"),
            filter,
            partition,
            columns: shown().filter(|(_, name)| !is_replaced(name)).map(field).collect(),
            before_columns: shown().filter_map(before_column).collect(),
            before_image: config.before_image.as_ref().map(|image| {
                let taken = shown().filter(|(index, _)| is_in_before_image(image.column_filter, table, *index));
                (image.field_name.clone(), taken.map(field).collect())
            }),
            keeps_empty: config.include_null_and_empty,
            is_document,
            attributes,
        };
        plan.require_distinct_names().map(|()| plan)
    }

    fn require_distinct_names(&self) -> Result<()> {
        let columns = self.columns.iter().chain(&self.before_columns).map(|field| (self.is_document, &*field.name));
        let attributes = self.attributes.iter().map(|(name, _)| (false, &**name));
        let mut seen = HashSet::new();
        match columns
            .chain(attributes)
            .chain(self.is_document.then_some((false, DOCUMENT)))
            .find(|it| !seen.insert(*it))
        {
            Some((_, name)) => Err(Error::new(
                ErrorKind::Config,
                format!("two fields get the name {name}"),
                "Correct [table_mappings].",
            )),
            None => Ok(()),
        }
    }

    /// Says whether an update's record holds the old values of these columns.
    pub fn shows_old(&self, columns: &[usize]) -> bool {
        let fields = || self.before_columns.iter().chain(self.before_image.iter().flat_map(|(_, fields)| fields));
        columns.iter().all(|column| fields().any(|field| field.source.column == *column))
    }

    /// Writes the `data` field, and the before image if the row has an `old` one.
    #[inline]
    pub fn write_data(&self, out: &mut Vec<u8>, row: Row, old: Option<Row>, scratch: &mut Vec<u8>) {
        put(out, "\"data\":{");
        if self.is_document {
            json::name(out, DOCUMENT);
            out.push(b'{');
        }
        self.write_fields(out, &self.columns, row);
        old.into_iter().for_each(|old| self.write_fields(out, &self.before_columns, old));
        out.extend(self.is_document.then_some(b'}'));
        for (name, document) in &self.attributes {
            json::name(out, name);
            document.write(out, row, scratch);
        }
        out.push(b'}');
        if let (Some((name, fields)), Some(old)) = (&self.before_image, old) {
            json::name(out, name);
            out.push(b'{');
            self.write_fields(out, fields, old);
            out.push(b'}');
        }
    }

    #[inline]
    fn write_fields(&self, out: &mut Vec<u8>, fields: &[Field], row: Row) {
        for Field { lead, source, .. } in fields {
            let value = source.get(row);
            if self.keeps_empty || !is_null_or_empty(value) {
                json::separate(out);
                out.extend_from_slice(lead);
                source.write_json(out, value);
            }
        }
    }
}
