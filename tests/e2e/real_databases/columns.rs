//! Random column types, each with random values and the SQL by which the server says what a record should hold.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use serde_json::Value;
use testbed::{MySql, mysql};

const LETTERS: &str = "aAbBzZ019  \t\0'\"\\%_,éÉßøÅıİžЖяΩאب中文日本ｱ한€😀";
const BASE64: &str = "REPLACE(TO_BASE64(@), '\\n', '')";

type Values = Box<dyn Fn(&mut StdRng) -> String>;

pub struct Type {
    pub definition: String,
    /// Each value is a literal or an expression.
    pub value: Values,
    /// In this expression `@` stands for the column.
    pub expected: String,
    pub shape: Shape,
    /// This text follows the column's name in a key, if it can be in one.
    pub in_key: Option<&'static str>,
}

/// A shape says how a record's value is compared with the server's text.
#[derive(Clone, Copy)]
pub enum Shape {
    Exact,
    Float,
    Double,
    Json,
    Geometry,
    Vector,
}

impl Shape {
    pub fn agrees(self, actual: &Value, expected: &str) -> bool {
        let unspaced = |text: &str| text.replace(' ', "").replace('\n', "\\n");
        let bits = |float: &Value| format!("{:08X}", (float.as_f64().unwrap() as f32).to_bits().swap_bytes());
        match (self, actual) {
            (Self::Exact, Value::String(text)) => text == expected,
            (Self::Exact, other) => expected.parse::<Value>().is_ok_and(|expected| expected == *other),
            (Self::Float, _) => actual.as_f64().map(|x| x as f32) == expected.parse::<f64>().ok().map(|x| x as f32),
            (Self::Double, _) => actual.as_f64() == expected.parse().ok(),
            (Self::Json, _) => actual.as_str().map(unspaced) == Some(unspaced(expected)),
            (Self::Geometry, _) => actual["wkb"] == expected,
            (Self::Vector, _) => actual
                .as_array()
                .is_some_and(|all| all.iter().map(bits).collect::<String>() == expected),
        }
    }
}

pub struct Types {
    is_mariadb: bool,
    /// Each character set's collations.
    collations: Vec<Vec<String>>,
}

fn of(definition: impl Into<String>, expected: &str, value: impl Fn(&mut StdRng) -> String + 'static) -> Type {
    let (definition, value) = (definition.into(), Box::new(value));
    Type {
        definition,
        value,
        expected: expected.into(),
        shape: Shape::Exact,
        in_key: Some(""),
    }
}

pub fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn text(rng: &mut StdRng, longest: usize) -> String {
    let letters: Vec<char> = LETTERS.chars().collect();
    let text: String = (0..rng.random_range(0..=longest))
        .map(|_| pick(rng, &letters))
        .collect();
    format!("_utf8mb4 x'{}'", hex(text.as_bytes()))
}

fn bytes(rng: &mut StdRng, length: usize) -> String {
    hex(&(0..length)
        .map(|_| pick(rng, &[0, 0, 0, 1, 0x20, 0x27, 0x41, 0x61, 0x80, 0xFF]))
        .collect::<Vec<_>>())
}

fn digits(rng: &mut StdRng, most: u32) -> String {
    let count = if rng.random() { most } else { rng.random_range(0..=most) };
    (0..count)
        .map(|_| pick(rng, &['0', '0', '1', '4', '7', '9', '9']))
        .collect()
}

/// The integer has any size. The server's clipping makes the ends of each range likely.
fn integer(rng: &mut StdRng) -> String {
    format!(
        "{}{}",
        pick(rng, &["", "", "-"]),
        rng.random::<u64>() >> pick(rng, &[0, 1, 32, 40, 48, 56, 61, 63])
    )
}

pub fn double(rng: &mut StdRng) -> String {
    let exponent = if rng.random_bool(0.8) {
        rng.random_range(-20..24)
    } else {
        rng.random_range(-324..307)
    };
    format!(
        "{}{}.{}e{exponent}",
        pick(rng, &["", "-"]),
        rng.random_range(0..10),
        digits(rng, 17)
    )
}

fn clock(rng: &mut StdRng, hours: u32) -> String {
    let (hour, minute) = (
        rng.random_range(0..hours) * rng.random_range(0..2),
        pick(rng, &[0, 0, 30, 59]),
    );
    format!(
        "{hour:02}:{minute:02}:{:02}.{:0<6}",
        pick(rng, &[0, 0, 1, 58]),
        digits(rng, 6)
    )
}

fn moment(rng: &mut StdRng, years: std::ops::Range<u32>) -> String {
    format!(
        "'{:04}-{}-{} {}'",
        rng.random_range(years),
        rng.random_range(1..=12),
        rng.random_range(1..=28),
        clock(rng, 24)
    )
}

/// This function returns an expression for a MySQL document, which may hold values of SQL's types.
pub fn document(rng: &mut StdRng, depth: u32) -> String {
    let count = rng.random_range(0..5);
    match rng.random_range(if depth == 0 { 3 } else { 0 }..13) {
        0 => format!(
            "JSON_ARRAY({})",
            (0..count)
                .map(|_| document(rng, depth - 1))
                .collect::<Vec<_>>()
                .join(", ")
        ),
        1 | 2 => {
            let members = (0..count).map(|_| format!("{}, {}", text(rng, 3), document(rng, depth - 1)));
            format!("JSON_OBJECT({})", members.collect::<Vec<_>>().join(", "))
        }
        3 | 4 => integer(rng),
        5 => double(rng),
        6 => format!("{}0{}.{}0", pick(rng, &["", "-"]), digits(rng, 30), digits(rng, 20)),
        7 => format!(
            "CAST({} AS {})",
            moment(rng, 1..9999),
            pick(rng, &["DATE", "DATETIME", "DATETIME(6)"])
        ),
        8 => format!("CAST('{}{}' AS TIME(6))", pick(rng, &["", "-"]), clock(rng, 838)),
        9 => format!("x'{}'", bytes(rng, count * count * 9)),
        10 => format!("CAST('{}' AS JSON)", pick(rng, &["true", "false", "null"])),
        _ => text(rng, 12),
    }
}

impl Types {
    pub fn of(server: &MySql) -> Self {
        let name = if server.is_mariadb() {
            "FULL_COLLATION_NAME"
        } else {
            "COLLATION_NAME"
        };
        let rows = server.session().rows(&format!(
            "SELECT CHARACTER_SET_NAME, {name} FROM information_schema.COLLATION_CHARACTER_SET_APPLICABILITY
             WHERE CHARACTER_SET_NAME != 'binary' ORDER BY 1, 2"
        ));
        let sets = rows.chunk_by(|a, b| a[0] == b[0]);
        let collations = sets.map(|set| set.iter().map(|row| row[1].clone()).collect()).collect();
        Self {
            is_mariadb: server.is_mariadb(),
            collations,
        }
    }

    pub fn any(&self, rng: &mut StdRng) -> Type {
        match rng.random_range(0..22) {
            0..=4 => number(rng),
            5..=8 => temporal(rng),
            9..=13 => self.text(rng),
            14 | 15 => self.binary(rng),
            16..=18 => self.labelled(rng),
            19 => geometry(rng),
            _ if self.is_mariadb => address(rng),
            20 if mysql::version() == "9" => {
                let value = |rng: &mut StdRng| format!("STRING_TO_VECTOR('[{}, -2.5]')", rng.random::<f32>());
                Type {
                    shape: Shape::Vector,
                    in_key: None,
                    ..of("VECTOR(3)", "HEX(@)", value)
                }
            }
            _ => {
                let value = |rng: &mut StdRng| format!("JSON_EXTRACT(JSON_ARRAY({}), '$[0]')", document(rng, 3));
                Type {
                    shape: Shape::Json,
                    in_key: None,
                    ..of("JSON", "CAST(@ AS CHAR)", value)
                }
            }
        }
    }

    /// In a key it makes the server sort, and leaves the order to the other columns.
    pub fn constant_prefix() -> Type {
        Type {
            in_key: Some("(1)"),
            ..of("TINYTEXT", "@", |_| "'p'".into())
        }
    }

    fn collation(&self, rng: &mut StdRng) -> String {
        let usual = self
            .collations
            .iter()
            .find(|set| set[0].starts_with("utf8mb4"))
            .filter(|_| rng.random_bool(0.2));
        format!(
            "COLLATE {}",
            usual.or(self.collations.choose(rng)).unwrap().choose(rng).unwrap()
        )
    }

    fn text(&self, rng: &mut StdRng) -> Type {
        let (kind, longest, in_key) = pick(
            rng,
            &[
                ("CHAR(3)", 3, Some("")),
                ("CHAR(200)", 200, Some("(5)")),
                ("VARCHAR(6)", 6, Some("")),
                ("VARCHAR(100)", 100, Some("")),
                ("VARCHAR(300)", 300, Some("(3)")),
                ("TINYTEXT", 50, Some("(4)")),
                ("TEXT", 400, Some("(9)")),
                ("MEDIUMTEXT", 9, None),
                ("LONGTEXT", 9, None),
            ],
        );
        let compressed = self.is_mariadb && !kind.starts_with("CHAR") && rng.random_bool(0.2);
        let definition = format!(
            "{kind} {} {}",
            if compressed { "COMPRESSED" } else { "" },
            self.collation(rng)
        );
        let in_key = in_key.filter(|_| !compressed);
        Type {
            in_key,
            ..of(definition, "CONVERT(@ USING utf8mb4)", move |rng| text(rng, longest))
        }
    }

    fn binary(&self, rng: &mut StdRng) -> Type {
        let kinds = [
            ("BINARY(4)", 4, Some("")),
            ("BINARY(16)", 16, Some("")),
            ("VARBINARY(5)", 5, Some("")),
            ("VARBINARY(300)", 300, Some("(6)")),
            ("TINYBLOB", 255, Some("(3)")),
            ("BLOB", 600, None),
            ("MEDIUMBLOB", 9, None),
            ("LONGBLOB", 9, None),
            ("BLOB COMPRESSED", 600, None),
            ("VARBINARY(255) COMPRESSED", 255, None),
        ];
        let (kind, longest, in_key) = pick(rng, &kinds[..if self.is_mariadb { 10 } else { 8 }]);
        let value = move |rng: &mut StdRng| {
            let length = rng.random_range(0..=longest);
            format!("x'{}'", bytes(rng, length))
        };
        Type {
            in_key,
            ..of(kind, BASE64, value)
        }
    }

    fn labelled(&self, rng: &mut StdRng) -> Type {
        let is_set = rng.random();
        let count: u32 = pick(
            rng,
            if is_set {
                &[2, 8, 9, 17, 33, 64]
            } else {
                &[2, 4, 9, 9, 255, 300]
            },
        );
        let odd = ["'o''k'", "' x'", "'a\\\\b'", "''"].map(String::from);
        let mut labels: Vec<String> = odd.into_iter().chain((1..count).map(|n| format!("'{n}'"))).collect();
        labels.shuffle(rng);
        let labels = labels[..count as usize].join(", ");
        let definition = format!(
            "{}({labels}) {}",
            if is_set { "SET" } else { "ENUM" },
            self.collation(rng)
        );
        of(definition, "CONVERT(@ USING utf8mb4)", move |rng| match is_set {
            true => (rng.random::<u64>() >> (64 - count)).to_string(),
            false => rng.random_range(0..=count).to_string(),
        })
    }
}

fn number(rng: &mut StdRng) -> Type {
    let sign = pick(rng, &["", "", "UNSIGNED", "ZEROFILL"]);
    match rng.random_range(0..7) {
        0..=2 => {
            let kind = pick(
                rng,
                &["TINYINT", "TINYINT(1)", "SMALLINT", "MEDIUMINT", "INT", "BIGINT"],
            );
            of(format!("{kind} {sign}"), "CAST(@ AS DECIMAL(20))", integer)
        }
        3 => {
            let (kind, shape) = pick(
                rng,
                &[
                    ("FLOAT", Shape::Float),
                    ("FLOAT(9,3)", Shape::Float),
                    ("DOUBLE", Shape::Double),
                    ("DOUBLE(20,5)", Shape::Double),
                ],
            );
            // As plain text, MySQL cuts a double to 22 characters.
            let every_digit = "JSON_EXTRACT(JSON_ARRAY(CAST(@ AS DOUBLE)), '$[0]')";
            Type {
                shape,
                ..of(format!("{kind} {sign}"), every_digit, double)
            }
        }
        4 => {
            let bits: u32 = pick(rng, &[1, 2, 7, 8, 9, 24, 33, 63, 64, 64]);
            let little_endian = format!("TO_BASE64(REVERSE(UNHEX(LPAD(HEX(@), {}, '0'))))", bits.div_ceil(8) * 2);
            let expected = if bits == 1 {
                "IF(@, 'true', 'false')"
            } else {
                &little_endian
            };
            of(format!("BIT({bits})"), expected, move |rng| {
                format!("b'{:b}'", rng.random::<u64>() >> (64 - bits))
            })
        }
        _ => {
            let precision = rng.random_range(1..=65);
            let scale = rng.random_range(0..=precision.min(30));
            let kind = format!("DECIMAL({precision},{scale})");
            of(format!("{kind} {sign}"), &format!("CAST(@ AS {kind})"), move |rng| {
                format!(
                    "'{}0{}.{}'",
                    pick(rng, &["", "-"]),
                    digits(rng, precision - scale),
                    digits(rng, scale)
                )
            })
        }
    }
}

fn temporal(rng: &mut StdRng) -> Type {
    let precision = rng.random_range(0..=6);
    match rng.random_range(0..8) {
        0 => of("YEAR", "@ + 0", |rng| {
            (rng.random_range(1901..=2155) * pick(rng, &[0, 1, 1, 1])).to_string()
        }),
        1 => of("DATE", "DATEDIFF(@, '1970-01-01')", |rng| moment(rng, 1..9999)),
        2 | 3 => {
            let unit = if precision <= 3 { 1000 } else { 1 };
            let expected = format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', @) DIV {unit}");
            of(format!("DATETIME({precision})"), &expected, |rng| moment(rng, 1..9999))
        }
        4 | 5 => of(
            format!("TIMESTAMP({precision})"),
            "CONCAT(REPLACE(@, ' ', 'T'), 'Z')",
            |rng| moment(rng, 1971..2038),
        ),
        _ => of(
            format!("TIME({precision})"),
            "IF(CONCAT(@) LIKE '-%', -1, 1) * ((HOUR(@) * 3600 + MINUTE(@) * 60 + SECOND(@)) * 1000000 + MICROSECOND(@))",
            |rng| format!("'{}{}'", pick(rng, &["", "-"]), clock(rng, 838)),
        ),
    }
}

fn geometry(rng: &mut StdRng) -> Type {
    let (kind, form) = pick(
        rng,
        &[
            ("POINT", "POINT(# 2)"),
            ("GEOMETRY", "POINT(# 2)"),
            ("LINESTRING", "LINESTRING(0 0, # 1)"),
            ("POLYGON", "POLYGON((0 0, # 1, 9 9, 0 0))"),
            ("MULTIPOINT", "MULTIPOINT(# 1, 2 2)"),
            ("MULTILINESTRING", "MULTILINESTRING((0 0, # 1))"),
            ("MULTIPOLYGON", "MULTIPOLYGON(((0 0, # 1, 9 9, 0 0)))"),
            ("GEOMETRYCOLLECTION", "GEOMETRYCOLLECTION(POINT(# 1))"),
        ],
    );
    let value = move |rng: &mut StdRng| {
        format!(
            "ST_GeomFromText('{}')",
            form.replace('#', &rng.random::<f64>().to_string())
        )
    };
    Type {
        shape: Shape::Geometry,
        in_key: None,
        ..of(kind, &BASE64.replace('@', "ST_AsWKB(@)"), value)
    }
}

fn address(rng: &mut StdRng) -> Type {
    let (kind, length) = pick(rng, &[("UUID", 16), ("INET4", 4), ("INET6", 16)]);
    of(kind, "CAST(@ AS CHAR)", move |rng| {
        match (kind, rng.random_range(0..3)) {
            ("UUID", _) => {
                let (version, variant) = (rng.random_range(0..8), pick(rng, &['8', 'a', 'c']));
                format!(
                    "'{}{version}{:03x}{variant}001{}'",
                    bytes(rng, 6),
                    rng.random_range(0..4096),
                    bytes(rng, 6)
                )
            }
            ("INET6", 0) => format!("x'{:0>32}'", pick(rng, &["", "ffff", "1"]).to_owned() + &bytes(rng, 4)),
            _ => format!("x'{}'", bytes(rng, length)),
        }
    })
}
