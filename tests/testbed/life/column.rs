//! The types of columns, their values, and what each type can be changed to.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Number,
    Text,
    Time,
    Choice,
    Bytes,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    pub sql: &'static str,
    pub class: Class,
}

const TYPES: [(Class, &[&str]); 5] = [
    (
        Class::Number,
        &[
            "TINYINT",
            "INT",
            "INT UNSIGNED",
            "BIGINT",
            "DECIMAL(12,2)",
            "DECIMAL(12,1)",
            "DOUBLE",
        ],
    ),
    (Class::Text, &["VARCHAR(20)", "VARCHAR(3)", "CHAR(20)", "TEXT"]),
    (Class::Time, &["DATE", "DATETIME", "DATETIME(6)"]),
    (
        Class::Choice,
        &[
            "ENUM('new','paid','sent')",
            "ENUM('sent','void','new','paid')",
            "ENUM('new','paid')",
        ],
    ),
    (Class::Bytes, &["VARBINARY(40)"]),
];

/// Each of these changes keeps every value.
const WIDENINGS: [(&str, &str); 6] = [
    ("TINYINT", "INT"),
    ("INT", "BIGINT"),
    ("INT UNSIGNED", "BIGINT UNSIGNED"),
    ("DECIMAL(12,2)", "DECIMAL(16,2)"),
    ("VARCHAR(20)", "VARCHAR(300)"),
    ("DATETIME", "DATETIME(6)"),
];

impl Type {
    pub const INT: Self = Self {
        sql: "INT",
        class: Class::Number,
    };

    pub fn random(classes: &[Class], random: &mut StdRng) -> Self {
        let class = *classes.choose(random).expect("a class");
        let (_, types) = TYPES.iter().find(|(of, _)| *of == class).expect("each class has types");
        Self {
            sql: types.choose(random).expect("a type"),
            class,
        }
    }

    pub fn any(random: &mut StdRng) -> Self {
        Self::random(
            &[Class::Number, Class::Number, Class::Text, Class::Time, Class::Choice],
            random,
        )
    }

    pub fn wider(self) -> Option<Self> {
        WIDENINGS
            .iter()
            .find(|(narrow, _)| *narrow == self.sql)
            .map(|&(_, sql)| Self { sql, ..self })
    }

    /// This function returns another type of one of `classes`, if the server can convert this one to it.
    pub fn converted(self, classes: &[Class], random: &mut StdRng) -> Option<Self> {
        let other = Self::random(classes, random);
        let is_possible = match (self.class, other.class) {
            (Class::Bytes, _) => false,
            (_, Class::Text) | (Class::Text, Class::Number | Class::Bytes) => true,
            (from, to) => from == to,
        };
        (is_possible && other != self).then_some(other)
    }

    pub fn default_value(self, random: &mut StdRng) -> String {
        let digit = random.random_range(1..10);
        match self.class {
            Class::Number => digit.to_string(),
            // The server takes only an expression as the default of this type.
            Class::Text if self.sql == "TEXT" => format!("('d{digit}')"),
            Class::Text | Class::Bytes => format!("'d{digit}'"),
            Class::Time => format!("'2020-01-0{digit}'"),
            Class::Choice => "'paid'".into(),
        }
    }
}

#[derive(Clone)]
pub struct Column {
    pub name: &'static str,
    pub kind: Type,
    pub is_required: bool,
    /// A generated column is `STORED` or `VIRTUAL`.
    pub generated: Option<&'static str>,
}

impl Column {
    pub fn new(name: &'static str, kind: Type) -> Self {
        Self {
            name,
            kind,
            is_required: false,
            generated: None,
        }
    }

    pub fn definition(&self) -> String {
        format!(
            "{} {}{}",
            self.name,
            self.kind.sql,
            if self.is_required { " NOT NULL" } else { "" }
        )
    }

    /// This function returns an expression that gives each `id` a value.
    pub fn value(&self, id: &str, random: &mut StdRng) -> String {
        let mixed = format!(
            "({id} * {} + {})",
            random.random_range(1..100),
            random.random_range(0..100)
        );
        let value = match self.kind.class {
            Class::Number => format!("{mixed} % 4000 / 8"),
            Class::Text | Class::Bytes => format!("ELT(1 + {mixed} % 5, 'plain', 'Café', '日本語', '12.5', 'end ')"),
            Class::Time => format!("'2024-01-01' + INTERVAL {mixed} * 977 SECOND"),
            Class::Choice => format!("ELT(1 + {mixed} % 3, 'new', 'paid', 'sent')"),
        };
        if self.is_required {
            return value;
        }
        format!("IF({id} % 7 = {}, NULL, {value})", random.random_range(0..7))
    }
}
