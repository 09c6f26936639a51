//! This module does what removes or replaces the rows of one shard's table with no row event, and leaves its columns as
//! they are.

use rand::RngExt;
use rand::rngs::StdRng;

use super::console::Console;
use super::table::Table;

pub type Replacement = fn(&mut Console, &Table, &mut StdRng);

pub fn truncate(console: &mut Console, table: &Table, random: &mut StdRng) {
    console.run(&format!("TRUNCATE TABLE {}", table.name));
    console.run(&format!("INSERT {}", table.rows_into(&table.name, "n % 3 = 0", random)));
}

pub fn truncate_partition(console: &mut Console, table: &Table, random: &mut StdRng) {
    let (_, bound) = any_partition(table, random);
    console.run(&format!("ALTER TABLE {} TRUNCATE PARTITION p{bound}", table.name));
}

pub fn exchange_partition(console: &mut Console, table: &Table, random: &mut StdRng) {
    let (Table { name, .. }, (first, bound)) = (table, any_partition(table, random));
    let side = format!("{name}_side");
    // The server refuses an exchange while a column that was added or dropped instantly is not yet in the rows.
    console.run(&format!("ALTER TABLE {name} FORCE"));
    console.run(&format!("CREATE TABLE {side} LIKE {name}"));
    console.run(&format!("ALTER TABLE {side} REMOVE PARTITIONING"));
    let ids = format!("n >= {first} AND n < {bound} AND n % 2 = 0");
    console.run(&format!("INSERT {}", table.rows_into(&side, &ids, random)));
    console.run(&format!(
        "ALTER TABLE {name} EXCHANGE PARTITION p{bound} WITH TABLE {side}"
    ));
    console.run(&format!("DROP TABLE {side}"));
}

pub fn swap(console: &mut Console, table: &Table, random: &mut StdRng) {
    swap_in(
        console,
        table,
        &format!("{}_next", table.name),
        &format!("{}_previous", table.name),
        random,
    );
}

/// The names are those of gh-ost or pt-online-schema-change, but the rows are others.
pub fn swap_under_a_tool_s_names(console: &mut Console, table: &Table, random: &mut StdRng) {
    let suffixes = if random.random() {
        ["new", "old"]
    } else {
        ["gho", "del"]
    };
    let [new, old] = suffixes.map(|suffix| format!("_{}_{suffix}", table.name));
    swap_in(console, table, &new, &old, random);
}

fn swap_in(console: &mut Console, table: &Table, new: &str, old: &str, random: &mut StdRng) {
    let name = &table.name;
    console.run(&format!("CREATE TABLE {new} LIKE {name}"));
    console.run(&table.fill(new, random));
    if random.random() {
        console.run(&format!("RENAME TABLE {name} TO {old}, {new} TO {name}"));
        console.run(&format!("DROP TABLE {old}"));
    } else {
        console.run(&format!("DROP TABLE {name}"));
        console.run(&format!("ALTER TABLE {new} RENAME TO {name}"));
    }
}

pub fn reload(console: &mut Console, table: &Table, random: &mut StdRng) {
    let definition = console.definition(&table.name, &table.name);
    load_dump(
        console,
        &table.name,
        &definition,
        Some(&table.fill(&table.name, random)),
    );
}

/// This function runs what mysqldump writes for a table.
pub fn load_dump(console: &mut Console, name: &str, definition: &str, rows: Option<&str>) {
    console.run(&format!("DROP TABLE IF EXISTS `{name}`"));
    console.run(definition);
    console.run(&format!("LOCK TABLES `{name}` WRITE, numbers READ"));
    console.run(&format!("/*!40000 ALTER TABLE `{name}` DISABLE KEYS */"));
    if let Some(rows) = rows {
        console.run(rows);
    }
    console.run(&format!("/*!40000 ALTER TABLE `{name}` ENABLE KEYS */"));
    console.run("UNLOCK TABLES");
}

/// This function gives a partition's first id and its bound.
fn any_partition(table: &Table, random: &mut StdRng) -> (u32, u32) {
    let bounds = table.bounds.as_ref().expect("the table is partitioned");
    let index = random.random_range(0..bounds.len());
    (index.checked_sub(1).map_or(0, |before| bounds[before]), bounds[index])
}
