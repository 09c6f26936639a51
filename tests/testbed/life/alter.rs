//! The clauses of `ALTER TABLE`.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::column::{Class, Column, Type};
use super::table::{Table, partitions};

/// This type changes the model and gives the clause that does the same, unless the table does not suit it.
pub type Alteration = fn(&mut Table, &mut StdRng) -> Option<String>;

/// Names are few, so that they come back.
const NAMES: [&str; 8] = ["price", "note", "due", "state", "tier", "score", "label", "weight"];

fn free_name(table: &Table, random: &mut StdRng) -> Option<&'static str> {
    let free: Vec<_> = NAMES
        .into_iter()
        .filter(|name| table.columns.iter().all(|it| it.name != *name))
        .collect();
    free.choose(random).copied()
}

/// This function returns the index of a column that is not generated.
fn pick(table: &Table, random: &mut StdRng, suits: impl Fn(&Column) -> bool) -> Option<usize> {
    let is_suitable = |index: &usize| table.columns[*index].generated.is_none() && suits(&table.columns[*index]);
    let suitable: Vec<_> = (0..table.columns.len()).filter(is_suitable).collect();
    suitable.choose(random).copied()
}

fn add(table: &mut Table, column: Column, rest: &str) -> String {
    let clause = format!("ADD COLUMN {}{rest}", column.definition());
    table.columns.push(column);
    clause
}

pub fn add_nullable(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let column = Column::new(free_name(table, random)?, Type::any(random));
    Some(add(table, column, ""))
}

pub fn add_with_default(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let column = Column {
        is_required: random.random(),
        ..Column::new(free_name(table, random)?, Type::any(random))
    };
    let default = column.kind.default_value(random);
    let place = ["", " FIRST", " AFTER region"].choose(random)?;
    Some(add(table, column, &format!(" DEFAULT {default}{place}")))
}

/// The server gives the old rows a zero or an empty text.
pub fn add_required(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let kind = Type::random(&[Class::Number, Class::Text], random);
    let column = Column {
        is_required: true,
        ..Column::new(free_name(table, random)?, kind)
    };
    Some(add(table, column, ""))
}

pub fn drop_column(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let index = pick(table, random, |_| table.plain_columns().count() > 2)?;
    let dropped = table.last_dropped.insert(table.columns.remove(index));
    Some(format!("DROP COLUMN {}", dropped.name))
}

/// It must follow [`drop_column`].
pub fn add_dropped_name(table: &mut Table, _: &mut StdRng) -> Option<String> {
    let column = Column {
        is_required: false,
        ..table.last_dropped.take()?
    };
    Some(add(table, column, ""))
}

pub fn drop_and_add(table: &mut Table, random: &mut StdRng) -> Option<String> {
    Some(format!(
        "{}, {}",
        drop_column(table, random)?,
        add_dropped_name(table, random)?
    ))
}

pub fn rename_column(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let (index, name) = (pick(table, random, |_| true)?, free_name(table, random)?);
    let column = &mut table.columns[index];
    let old = std::mem::replace(&mut column.name, name);
    Some(match random.random() {
        true => format!("RENAME COLUMN {old} TO {name}"),
        false => format!("CHANGE {old} {}", column.definition()),
    })
}

pub fn swap_names(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let first = pick(table, random, |_| true)?;
    let second = pick(table, random, |column| column.name != table.columns[first].name)?;
    let [one, other] = [first, second].map(|index| table.columns[index].name);
    table.columns[first].name = other;
    table.columns[second].name = one;
    Some(format!(
        "RENAME COLUMN {one} TO {other}, RENAME COLUMN {other} TO {one}"
    ))
}

pub fn reorder(table: &mut Table, random: &mut StdRng) -> Option<String> {
    Some(format!(
        "MODIFY {} FIRST",
        table.columns[pick(table, random, |_| true)?].definition()
    ))
}

pub fn widen(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let index = pick(table, random, |column| column.kind.wider().is_some())?;
    let column = &mut table.columns[index];
    column.kind = column.kind.wider()?;
    Some(format!("MODIFY {}", column.definition()))
}

pub fn retype_within_class(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let index = pick(table, random, |_| true)?;
    let class = table.columns[index].kind.class;
    retype(&mut table.columns[index], &[class], random)
}

pub fn retype_number(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let index = pick(table, random, |column| column.kind.class == Class::Number)?;
    retype(&mut table.columns[index], &[Class::Number], random)
}

pub fn retype_to_text(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let index = pick(table, random, |column| column.kind.class != Class::Text)?;
    retype(&mut table.columns[index], &[Class::Text], random)
}

pub fn retype_text(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let index = pick(table, random, |column| column.kind.class == Class::Text)?;
    retype(&mut table.columns[index], &[Class::Number, Class::Bytes], random)
}

fn retype(column: &mut Column, classes: &[Class], random: &mut StdRng) -> Option<String> {
    column.kind = column.kind.converted(classes, random)?;
    Some(format!("MODIFY {}", column.definition()))
}

/// The server turns each NULL into a zero or an empty text.
pub fn require(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let suits = |column: &Column| !column.is_required && matches!(column.kind.class, Class::Number | Class::Text);
    let index = pick(table, random, suits)?;
    table.columns[index].is_required = true;
    Some(format!("MODIFY {}", table.columns[index].definition()))
}

pub fn convert_charset(table: &mut Table, _: &mut StdRng) -> Option<String> {
    table.is_latin1 = !table.is_latin1;
    Some(format!(
        "CONVERT TO CHARACTER SET {}",
        if table.is_latin1 { "latin1" } else { "utf8mb4" }
    ))
}

pub fn add_generated(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let storage = *["STORED", "VIRTUAL"].choose(random)?;
    let column = Column {
        generated: Some(storage),
        ..Column::new(free_name(table, random)?, Type::INT)
    };
    Some(add(table, column, &format!(" AS (hits + region) {storage}")))
}

pub fn change_generated(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let column = table.columns.iter().rfind(|column| column.generated.is_some())?;
    Some(format!(
        "MODIFY {} AS (hits + {}) {}",
        column.definition(),
        random.random_range(5..99),
        column.generated?
    ))
}

/// None of these changes a row.
pub fn maintain(_: &mut Table, random: &mut StdRng) -> Option<String> {
    let clauses = [
        "ENGINE = InnoDB",
        "ADD INDEX (hits)",
        "COMMENT 'DROP COLUMN hits'",
        "ALTER hits SET DEFAULT 1",
    ];
    clauses.choose(random).map(|clause| clause.to_string())
}

pub fn change_key(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let others: Vec<_> = ["{}", "{}, region", "region, {}"]
        .into_iter()
        .filter(|key| *key != table.key)
        .collect();
    table.key = others.choose(random)?;
    let dropped = if table.has_primary_key {
        "PRIMARY KEY"
    } else {
        "KEY stand_in"
    };
    table.has_primary_key = random.random_bool(0.7);
    let added = if table.has_primary_key {
        "PRIMARY KEY"
    } else {
        "UNIQUE KEY stand_in"
    };
    Some(format!(
        "DROP {dropped}, ADD {added} ({})",
        table.key.replace("{}", table.id)
    ))
}

pub fn retype_key(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let others: Vec<_> = ["INT", "BIGINT", "VARCHAR(12)"]
        .into_iter()
        .filter(|it| *it != table.id_type)
        .collect();
    table.id_type = others.choose(random).filter(|_| table.bounds.is_none())?;
    Some(format!("MODIFY {} {} NOT NULL", table.id, table.id_type))
}

pub fn rename_key(table: &mut Table, _: &mut StdRng) -> Option<String> {
    let old = table.id;
    table.id = if old == "id" { "ident" } else { "id" };
    table
        .bounds
        .is_none()
        .then(|| format!("RENAME COLUMN {old} TO {}", table.id))
}

/// The second time, the table goes back to a name under which the sink has its older rows.
pub fn rename_table(table: &mut Table, _: &mut StdRng) -> Option<String> {
    table.name = if table.name == table.stem {
        format!("{}_v2", table.stem)
    } else {
        table.stem.clone()
    };
    Some(format!("RENAME TO {}", table.name))
}

pub fn partition(table: &mut Table, _: &mut StdRng) -> Option<String> {
    table.bounds = Some(vec![15, 30, 45]);
    table.id_type.ends_with("INT").then(|| table.partitioning())
}

pub fn remove_partitioning(table: &mut Table, _: &mut StdRng) -> Option<String> {
    table.bounds.take().map(|_| "REMOVE PARTITIONING".into())
}

pub fn drop_partition(table: &mut Table, random: &mut StdRng) -> Option<String> {
    let bounds = table.bounds.as_mut().filter(|bounds| !bounds.is_empty())?;
    let bound = bounds.remove(random.random_range(0..bounds.len()));
    Some(format!("DROP PARTITION p{bound}"))
}

pub fn split_partition(table: &mut Table, _: &mut StdRng) -> Option<String> {
    let bounds = table.bounds.as_mut()?;
    let bound = bounds.last().unwrap_or(&0) + 7;
    bounds.push(bound);
    Some(format!("REORGANIZE PARTITION rest INTO ({})", partitions(&[bound])))
}
