//! Works out a table's next schema. It has no I/O, and applied to its own result it changes nothing.

use std::collections::HashSet;
use std::sync::Arc;

use iceberg::spec::{NestedField, PrimitiveType, Schema, StructType, Type};
use tailrace_change::{Column, Kind};

use super::memory::Memory;
use super::wanted::{Wanted, key, own_fields};
use super::{Binding, Bound, CDC, Feed, SEQUENCE, SHARD, SOURCE, types};
use crate::catalog::Loaded;
use crate::config::Mode;
use crate::error::Refusal;

pub struct Evolution {
    pub schema: Schema,
    pub memory: Memory,
    pub bound: Vec<Bound>,
    pub key: Vec<usize>,
    pub ids: Vec<i32>,
    pub lost: Vec<String>,
}

/// The schema while it changes.
struct Draft<'a> {
    binding: &'a Binding<'a>,
    table: Option<&'a Loaded>,
    fields: Vec<NestedField>,
    last_id: i32,
}

fn is_named(field: &NestedField, name: &str) -> bool {
    field.name == name || field.name.to_lowercase() == name.to_lowercase()
}

fn named<'a>(fields: &'a [NestedField], name: &str) -> Option<&'a NestedField> {
    fields.iter().find(|field| field.name == name).or_else(|| fields.iter().find(|field| is_named(field, name)))
}

impl Evolution {
    /// Without a table, the schema is that of a new one.
    pub fn of(binding: &Binding, table: Option<&Loaded>) -> Result<Self, Refusal> {
        let Binding { source, lineage, lake, .. } = *binding;
        let key = key(binding)?;
        let own = own_fields(binding, &key);
        if let Some(column) =
            source.columns.iter().find(|it| own.iter().any(|own| own.name.eq_ignore_ascii_case(&it.name)))
        {
            return Err(Refusal::unfit(
                format!("Tailrace needs the name of column {}", column.name),
                "Rename the column",
            ));
        }
        let current = table.map(|table| table.metadata.current_schema());
        let fields = current.iter().flat_map(|it| it.as_struct().fields()).map(|field| (**field).clone()).collect();
        let mut draft = Draft { binding, table, fields, last_id: table.map_or(0, |it| it.metadata.last_column_id()) };
        let mut memory = table.map(Memory::of).transpose()?.unwrap_or_default();

        let is_applied = memory.has_applied(source, lineage);
        // A routed table may be fed by unrelated ones, which still have the column.
        let may_drop = (!is_applied || binding.is_alone) && !lake.router.has_rules();
        let remembered = memory.fields(source).filter(|ids| lineage.is_empty() || is_applied && draft.has_all(ids));
        let chosen =
            remembered.map_or_else(|| draft.choose_fields(may_drop), |ids| ids.iter().copied().map(Some).collect());
        if may_drop {
            draft.drop_fields(&chosen, &memory);
        }
        draft.rename_fields(&chosen);

        let (mut bound, mut ids, mut lost) = (Vec::new(), Vec::new(), Vec::new());
        for ((index, column), id) in source.columns.iter().enumerate().zip(chosen) {
            match id.filter(|id| !draft.has_all(&[*id]) && !key.contains(&index)) {
                Some(gone) => (ids.push(gone), lost.push(column.name.clone())),
                None => {
                    let placed = draft.place(&Wanted::column(index, column, key.contains(&index)), id)?;
                    (ids.push(placed.field.id), bound.push(placed))
                }
            };
        }
        for wanted in &own {
            bound.push(draft.place(wanted, named(&draft.fields, &wanted.name).map(|field| field.id))?);
        }
        memory.note(source, lineage, &ids);
        relax_unbound(&mut draft.fields, &bound);

        let identifiers = match current {
            Some(current) => draft.identifiers_that_hold(current, &bound, &key),
            None if lake.config.mode == Mode::Upsert => draft.require_identity(&bound, &key),
            None => Vec::new(),
        };
        let schema = Schema::builder().with_fields(draft.fields.into_iter().map(Arc::new));
        let schema = schema.with_identifier_field_ids(identifiers).build();
        let schema = schema.map_err(|error| Refusal::unfit(error.message(), "Rename the column"))?;
        Ok(Self { schema, memory, bound, key, ids, lost })
    }
}

fn relax_unbound(fields: &mut [NestedField], bound: &[Bound]) {
    fields.iter_mut().for_each(|field| field.required &= bound.iter().any(|it| it.field.id == field.id));
}

impl Draft<'_> {
    fn has_all(&self, ids: &[i32]) -> bool {
        ids.iter().all(|id| self.fields.iter().any(|field| field.id == *id))
    }

    fn was_named(&self, field: &NestedField, name: &str) -> bool {
        let mut schemas = self.table.iter().flat_map(|table| table.metadata.schemas_iter());
        schemas.any(|schema| schema.field_by_id(field.id).is_some_and(|former| is_named(former, name)))
    }

    /// Each column's field, where it has one. Renamed columns choose first, since others may now have their names.
    fn choose_fields(&self, may_drop: bool) -> Vec<Option<i32>> {
        let Binding { source, lineage, is_alone, .. } = *self.binding;
        let (mut chosen, mut taken) = (vec![None; source.columns.len()], HashSet::new());
        let mut choose = |find: &dyn Fn(&Column) -> Option<i32>| {
            for (slot, column) in chosen.iter_mut().zip(&source.columns).filter(|(slot, _)| slot.is_none()) {
                *slot = find(column).filter(|id| taken.insert(*id));
            }
        };
        choose(&|column| {
            let from = lineage.renamed_from(&column.name)?;
            // A field that keeps the new name takes the values, since readers will look for them there.
            let stays = |field: &NestedField| {
                let is_dropped = may_drop && lineage.dropped.contains(&field.name.to_lowercase());
                !is_dropped && !lineage.renames(&field.name)
            };
            let done =
                named(&self.fields, &column.name).filter(|it| stays(it) || !is_alone && self.was_named(it, from));
            done.or_else(|| named(&self.fields, from)).map(|field| field.id)
        });
        choose(&|column| {
            let is_spent = |field: &NestedField| {
                let holds = |it: &PrimitiveType| types::fit(&column.kind, it).is_some();
                lineage.dropped.contains(&field.name.to_lowercase())
                    && !field.field_type.as_primitive_type().is_some_and(holds)
            };
            named(&self.fields, &column.name).filter(|field| !is_spent(field)).map(|field| field.id)
        });
        choose(&|column| {
            let renamed_since = self.fields.iter().find(|field| self.was_named(field, &column.name));
            renamed_since.filter(|_| !lineage.is_new(&column.name)).map(|field| field.id)
        });
        chosen
    }

    fn drop_fields(&mut self, chosen: &[Option<i32>], memory: &Memory) {
        let (Binding { lineage, is_alone, .. }, Some(table)) = (*self.binding, self.table) else { return };
        let mut pinned: HashSet<_> = chosen.iter().flatten().copied().collect();
        pinned.extend(table.metadata.partition_specs_iter().flat_map(|it| it.fields()).map(|field| field.source_id));
        pinned.extend(table.metadata.sort_orders_iter().flat_map(|it| &it.fields).map(|field| field.source_id));
        // Where many feed a table, one that lacks a column says nothing of the others.
        let is_gone = |field: &NestedField| {
            lineage.dropped.contains(&field.name.to_lowercase()) || lineage.is_replaced && is_alone
        };
        self.fields.retain(|field| pinned.contains(&field.id) || !memory.knows_field(field.id) || !is_gone(field));
    }

    fn rename_fields(&mut self, chosen: &[Option<i32>]) {
        let Binding { source, lineage, .. } = *self.binding;
        let mut renames: Vec<(usize, &String)> = Vec::new();
        for (column, id) in source.columns.iter().zip(chosen) {
            let is_due = |it: &NestedField| lineage.renamed_from(&column.name).is_some_and(|from| is_named(it, from));
            renames.extend(self.fields.iter().position(|it| Some(it.id) == *id && is_due(it)).zip(Some(&column.name)));
        }
        let is_blocked = |renames: &[(usize, &String)], name: &String| {
            let stays = |index: usize| renames.iter().all(|(moving, _)| *moving != index);
            self.fields.iter().enumerate().any(|(index, field)| stays(index) && is_named(field, name))
        };
        while let Some(blocked) = renames.iter().position(|(_, name)| is_blocked(&renames, name)) {
            renames.remove(blocked);
        }
        for (index, name) in renames {
            self.fields[index].name = name.clone();
        }
    }

    fn place(&mut self, wanted: &Wanted, id: Option<i32>) -> Result<Bound, Refusal> {
        let mut fields = std::mem::take(&mut self.fields);
        let placed = self.place_among(&mut fields, wanted, id);
        self.fields = fields;
        placed
    }

    /// Widens and relaxes the field with this id until it holds what is wanted, or adds one.
    fn place_among(
        &mut self,
        fields: &mut Vec<NestedField>,
        wanted: &Wanted,
        id: Option<i32>,
    ) -> Result<Bound, Refusal> {
        let index = fields.iter().position(|field| Some(field.id) == id).unwrap_or_else(|| {
            self.last_id += 1;
            let kind = match wanted.children.is_empty() {
                true => Type::Primitive(types::natural(&wanted.kind)),
                false => Type::Struct(StructType::new(Vec::new())),
            };
            let is_own = |field: &NestedField| [CDC, SHARD, SOURCE, SEQUENCE].contains(&&*field.name);
            let is_column = matches!(wanted.feed, Feed::Column(_) | Feed::PartsOf(_));
            let index = fields.iter().position(|field| is_column && is_own(field)).unwrap_or(fields.len());
            fields.insert(index, NestedField::optional(self.last_id, &wanted.name, kind));
            index
        });
        let field = &mut fields[index];
        field.required &= wanted.is_never_null;
        let (target, existing) = (self.binding.target, field.field_type.to_string());
        let way_out = match self.binding.source.shard {
            // A topic is replayed only from here on.
            Some(_) => format!("Rename that column of {target}, where its earlier values will stay"),
            None => format!("Rename or drop that column of {target}, or drop the table"),
        };
        let unfit = || {
            let needed =
                if wanted.children.is_empty() { types::natural(&wanted.kind).to_string() } else { "struct".into() };
            Refusal::unfit(
                format!("column {} needs {needed}, and Iceberg cannot make that of {existing}", wanted.name),
                way_out.clone(),
            )
        };
        let mut children = Vec::new();
        let mut projected = field.clone();
        match &mut *field.field_type {
            Type::Primitive(existing) if wanted.children.is_empty() => {
                *existing = types::fit(&wanted.kind, existing).ok_or_else(unfit)?;
                *projected.field_type = Type::Primitive(existing.clone());
            }
            Type::Struct(existing) if !wanted.children.is_empty() => {
                let mut inner: Vec<_> = existing.fields().iter().map(|field| (**field).clone()).collect();
                for child in &wanted.children {
                    children.push(self.place_child(&mut inner, child, wanted.feed == Feed::Group)?);
                }
                relax_unbound(&mut inner, &children);
                *existing = StructType::new(inner.into_iter().map(Arc::new).collect());
                *projected.field_type =
                    Type::Struct(StructType::new(children.iter().map(|it| it.field.clone()).collect()));
            }
            _ => return Err(unfit()),
        }
        Ok(Bound { field: projected.into(), feed: wanted.feed, kind: wanted.kind.clone(), children })
    }

    fn place_child(&mut self, inner: &mut Vec<NestedField>, child: &Wanted, is_copy: bool) -> Result<Bound, Refusal> {
        let id = named(inner, &child.name).map(|field| field.id);
        match self.place_among(inner, child, id) {
            // `_cdc.key` only repeats a column, which has been found to fit its own field.
            Err(Refusal::Unfit(_)) if is_copy && matches!(child.feed, Feed::Column(_)) => {
                inner.retain(|field| Some(field.id) != id);
                self.place_among(inner, child, None)
            }
            placed => placed,
        }
    }

    fn identity(bound: &[Bound], key: &[usize]) -> Vec<i32> {
        let is_part = |it: &&Bound| match it.feed {
            Feed::Column(index) | Feed::PartsOf(index) => key.contains(&index),
            feed => matches!(feed, Feed::Shard | Feed::Source),
        };
        bound.iter().filter(is_part).map(|it| it.field.id).collect()
    }

    /// For a new mirror. Iceberg takes no float and nothing optional as an identifier.
    fn require_identity(&mut self, bound: &[Bound], key: &[usize]) -> Vec<i32> {
        let is_fit = |column: &Column| {
            !column.nullable && !matches!(column.kind, Kind::Float | Kind::Double | Kind::Geometry { .. })
        };
        let identity = Self::identity(bound, key);
        if !key.iter().all(|index| is_fit(&self.binding.source.columns[*index])) {
            return Vec::new();
        }
        self.fields.iter_mut().for_each(|field| field.required |= identity.contains(&field.id));
        identity
    }

    /// The table's identifiers, unless they no longer identify a row.
    fn identifiers_that_hold(&self, current: &Schema, bound: &[Bound], key: &[usize]) -> Vec<i32> {
        let ids: Vec<_> = current.identifier_field_ids().collect();
        let are_required = ids.iter().all(|id| self.fields.iter().any(|field| field.id == *id && field.required));
        let is_ours = current.field_id_by_name(SHARD).is_some_and(|shard| ids.contains(&shard));
        let covers_key = Self::identity(bound, key).iter().all(|id| ids.contains(id));
        if are_required && (covers_key || !is_ours) { ids } else { Vec::new() }
    }
}
