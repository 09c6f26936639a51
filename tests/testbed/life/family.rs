//! Tables that foreign keys join, and the writes that cascade through them.
//!
//! New rows always get new ids, so that none hides a cascade which the sink has missed.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::console::Console;

pub const SUBJECT: &str = "the tables with foreign keys";
pub const UNCAPTURED: &str = "shipments";

const CASCADE: &str = "ON DELETE CASCADE ON UPDATE CASCADE";
const TABLES: [(&str, &str); 8] = [
    ("customers", "id INT PRIMARY KEY, name VARCHAR(20)"),
    (
        "coupons",
        "code VARCHAR(20) COLLATE utf8mb4_0900_ai_ci PRIMARY KEY, percent INT",
    ),
    (
        "orders",
        "id INT PRIMARY KEY, customer INT NOT NULL, coupon VARCHAR(20) COLLATE utf8mb4_0900_ai_ci, total INT,
         FOREIGN KEY (customer) REFERENCES customers (id) {},
         CONSTRAINT redeemed FOREIGN KEY (coupon) REFERENCES coupons (code) ON DELETE SET NULL ON UPDATE CASCADE",
    ),
    (
        "items",
        "order_id INT, line INT, quantity INT, PRIMARY KEY (order_id, line),
         FOREIGN KEY (order_id) REFERENCES orders (id) {}",
    ),
    (
        "remarks",
        "id INT PRIMARY KEY, order_id INT, line INT, FOREIGN KEY (order_id, line) REFERENCES items (order_id, line) {}",
    ),
    (
        UNCAPTURED,
        "id INT PRIMARY KEY, order_id INT, FOREIGN KEY (order_id) REFERENCES orders (id) {}",
    ),
    (
        "parcels",
        "id INT PRIMARY KEY, shipment INT, FOREIGN KEY (shipment) REFERENCES shipments (id) {}",
    ),
    (
        "staff",
        "id INT PRIMARY KEY, boss INT, mentor INT, FOREIGN KEY (boss) REFERENCES staff (id) ON DELETE CASCADE,
         FOREIGN KEY (mentor) REFERENCES staff (id) ON DELETE SET NULL",
    ),
];

/// Each is run on one row, which the columns before it choose. An update may meet a taken key or an orphan.
const CASCADING: [(&str, &str); 11] = [
    ("id", "DELETE FROM customers"),
    ("id", "UPDATE IGNORE customers SET id = id + 100000"),
    ("id", "DELETE FROM orders"),
    ("id", "UPDATE IGNORE orders SET id = id + 100000"),
    (
        "id",
        "UPDATE IGNORE orders SET customer = (SELECT MAX(id) FROM customers)",
    ),
    ("line, order_id", "UPDATE IGNORE items SET line = line + 100"),
    ("code", "DELETE FROM coupons"),
    ("code", "UPDATE IGNORE coupons SET code = CONCAT(code, 'x')"),
    ("code", "UPDATE IGNORE coupons SET code = UPPER(code)"),
    ("id", "DELETE FROM shipments"),
    ("id", "DELETE FROM staff"),
];

pub type Change = fn(&mut Family, &mut Console, &mut StdRng);

pub fn captured() -> impl Iterator<Item = &'static str> {
    TABLES
        .into_iter()
        .map(|(name, _)| name)
        .filter(|name| *name != UNCAPTURED)
}

/// These are the tables of one shard.
#[derive(Default)]
pub struct Family {
    /// This field says how many sets of related rows have been added.
    batches: u32,
}

impl Family {
    /// This method makes the tables as a dump does: in the order of their names, and so some before their parents.
    pub fn create(&mut self, console: &mut Console, random: &mut StdRng) {
        let mut tables = TABLES;
        tables.sort();
        console.run("SET foreign_key_checks = 0");
        for (name, columns) in tables {
            console.run(&format!("DROP TABLE IF EXISTS {name}"));
            console.run(&format!("CREATE TABLE {name} ({})", columns.replace("{}", CASCADE)));
        }
        console.run("SET foreign_key_checks = 1");
        self.batches = 0;
        (0..3).for_each(|_| self.grow(console, random));
    }

    pub fn write(&mut self, console: &mut Console, random: &mut StdRng) {
        match random.random_range(0..10) {
            0 | 1 => self.grow(console, random),
            2 => console.run(&format!(
                "REPLACE INTO customers VALUES ({}, 'again')",
                self.batches * 20 + 1
            )),
            3 => console.run(&format!("BEGIN; {}; {}; COMMIT", cascading(random), cascading(random))),
            _ => {}
        }
        console.run(&cascading(random));
    }

    pub fn redefine_foreign_key(&mut self, console: &mut Console, random: &mut StdRng) {
        let [on_delete, on_update] = [(); 2].map(|()| if random.random() { "CASCADE" } else { "SET NULL" });
        console.run("ALTER TABLE orders DROP FOREIGN KEY redeemed");
        console.run("SET foreign_key_checks = 0");
        console.run(&format!(
            "ALTER TABLE orders ADD CONSTRAINT redeemed FOREIGN KEY (coupon) REFERENCES coupons (code)
             ON DELETE {on_delete} ON UPDATE {on_update}"
        ));
        console.run("SET foreign_key_checks = 1");
        console.run(&on_one_row("code", "DELETE FROM coupons", random));
    }

    /// The children stay, in the source and so in the sink.
    pub fn delete_without_checks(&mut self, console: &mut Console, random: &mut StdRng) {
        console.run("SET foreign_key_checks = 0");
        console.run(&on_one_row("id", "DELETE FROM shipments", random));
        console.run(&on_one_row("id", "DELETE FROM customers", random));
        console.run("SET foreign_key_checks = 1");
    }

    fn grow(&mut self, console: &mut Console, random: &mut StdRng) {
        self.batches += 1;
        let (base, salt) = (self.batches * 20, random.random_range(0..1000));
        // An order spells its coupon in another case, or with an accent, which the collation ignores.
        let coupon = format!("CONCAT(ELT(1 + n % 4, 'SAVE', 'save', 'Save', 'sáve'), {base} + 1 + n % 3)");
        let rows = [
            ("customers", 4, format!("{base} + n, CONCAT('name ', {salt} + n)")),
            ("coupons", 3, format!("CONCAT('Save', {base} + n), {salt}")),
            (
                "orders",
                8,
                format!("{base} + n, {base} + 1 + n % 4, {coupon}, {salt} + n"),
            ),
            ("items", 16, format!("{base} + 1 + n % 8, n, {salt}")),
            ("remarks", 12, format!("{base} + n, {base} + 1 + n % 8, n")),
            (UNCAPTURED, 6, format!("{base} + n, {base} + n")),
            ("parcels", 12, format!("{base} + n, {base} + 1 + n % 6")),
            (
                "staff",
                12,
                format!("{base} + n, IF(n > 1, {base} + n DIV 2, NULL), IF(n > 9, {base} + n - 7, NULL)"),
            ),
        ];
        for (table, count, values) in rows {
            console.run(&format!(
                "INSERT INTO {table} SELECT {values} FROM numbers WHERE n <= {count} ORDER BY n"
            ));
        }
    }
}

fn cascading(random: &mut StdRng) -> String {
    let (key, statement) = CASCADING.choose(random).expect("a statement");
    on_one_row(key, statement, random)
}

fn on_one_row(key: &str, statement: &str, random: &mut StdRng) -> String {
    format!(
        "{statement} ORDER BY SHA2(CONCAT({key}, {}), 224) LIMIT 1",
        random.random_range(0..1000)
    )
}
