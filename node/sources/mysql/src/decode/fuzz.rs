//! These tests mutate valid inputs from a seed. No mutation may cause a panic or output out of proportion.
//! `TAILRACE_LONG` makes it long, and `TAILRACE_SEED` takes it down other paths.

use std::collections::HashMap;
use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tailrace_change::{Batch, Change, Op};

use super::charset::Mapping;
use super::{Charset, Parsed, RowPlan, TableMap, inflate, json_diff, jsonb};
use crate::binlog::Rows;
use crate::server::Flavor;
use crate::sql::{Creation, Dialect, Statement, read_alteration};

/// Deflate expands its input by at most this factor.
const DEFLATE_RATIO: usize = 1032;

/// `read` gives the size of its output, or `None` if it refused the input.
fn fuzz(seeds: &[Vec<u8>], ratio: usize, read: impl Fn(&[u8]) -> Option<usize>) {
    let seed = std::env::var("TAILRACE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let rounds = if std::env::var_os("TAILRACE_LONG").is_some() {
        200_000
    } else {
        10_000
    };
    let (mut rng, mut corpus, mut accepted) = (StdRng::seed_from_u64(seed), seeds.to_vec(), 0);
    seeds
        .iter()
        .for_each(|seed| assert!(read(seed).is_some(), "a seed is refused: {seed:?}"));
    for _ in 0..rounds {
        let mut input = corpus[rng.random_range(0..corpus.len())].clone();
        for _ in 0..rng.random_range(1..4) {
            mutate(&mut input, seeds, &mut rng);
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| read(&input)));
        let Some(size) = outcome.unwrap_or_else(|_| panic!("with TAILRACE_SEED={seed}, on {input:?}")) else {
            continue;
        };
        assert!(size <= 1024 + ratio * input.len(), "{size} bytes came of {input:?}");
        accepted += 1;
        // What is accepted is mutated further, which reaches deeper than the seeds alone.
        if input.len() < 1024 {
            corpus.push(input);
            if corpus.len() > 64 {
                corpus.swap_remove(rng.random_range(seeds.len()..64));
            }
        }
    }
    eprintln!("{accepted} of {rounds} inputs were accepted");
    assert!(accepted > 0 && accepted < rounds);
}

fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], rng: &mut StdRng) {
    const EDGES: [u8; 10] = [0, 1, 2, 8, 0x7F, 0x80, 0xFC, 0xFD, 0xFE, 0xFF];
    let at = rng.random_range(0..=input.len());
    let end = input.len().min(at + rng.random_range(1..10));
    let edge = EDGES[rng.random_range(0..EDGES.len())];
    match (rng.random_range(0..12), input.get_mut(at)) {
        (0..=2, Some(byte)) => *byte ^= 1 << rng.random_range(0..8),
        (3..=4, Some(byte)) => *byte = rng.random(),
        (5..=6, Some(byte)) => *byte = edge,
        (7, _) => input[at..end].fill(edge),
        (8, _) => drop(input.drain(at..end)),
        (9, _) => input.truncate(at),
        _ => {
            let other = &seeds[rng.random_range(0..seeds.len())];
            let piece = other[rng.random_range(0..other.len())..]
                .iter()
                .take(rng.random_range(1..24));
            input.splice(at..at, piece.copied());
        }
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&[u8::try_from(bytes.len()).unwrap()], bytes].concat()
}

fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

fn deflated(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(
        [&[0x82], &(bytes.len() as u16).to_be_bytes()[..]].concat(),
        Compression::fast(),
    );
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// This function returns a JSON array, or with `keys` an object, whose offsets are `width` bytes wide.
fn container(width: usize, keys: &[u8], values: &[Vec<u8>]) -> Vec<u8> {
    let number = |number: usize| number.to_le_bytes()[..width].to_vec();
    let start = 2 * width + keys.len() * (width + 2) + values.len() * (width + 1);
    let (mut entries, mut heap) = (Vec::new(), keys.to_vec());
    (0..keys.len()).for_each(|index| entries.extend([number(start + index), vec![1, 0]].concat()));
    for value in values {
        let is_inline = matches!(value[0], 4..=6);
        entries.push(value[0]);
        entries.extend(number(if is_inline { value[1].into() } else { start + heap.len() }));
        heap.extend(value[1..].iter().filter(|_| !is_inline));
    }
    let kind = u8::from(keys.is_empty()) * 2 + u8::from(width == 4);
    [
        vec![kind],
        number(values.len()),
        number(start + heap.len()),
        entries,
        heap,
    ]
    .concat()
}

/// This function returns `{"a": [every kind of scalar], "b": {"c": 7}}`
fn document(width: usize) -> Vec<u8> {
    let eight = 1.5f64.to_le_bytes();
    let mut scalars = vec![
        vec![4, 1],
        vec![5, 7, 0],
        b"\x0c\x03a\"\n".to_vec(),
        vec![15, 246, 4, 4, 2, 0x82, 50],
    ];
    scalars.extend([9, 10, 11].map(|kind| [&[kind], &eight[..]].concat()));
    scalars.extend([10, 11, 12, 252].map(|column_type| [&[15, column_type, 8], &eight[..]].concat()));
    container(
        width,
        b"ab",
        &[container(2, b"", &scalars), container(width, b"c", &[vec![5, 7, 0]])],
    )
}

fn edits() -> Vec<u8> {
    let edit = |operation: u8, path: &str| [vec![operation], sized(path.as_bytes()), sized(&[5, 9, 0])].concat();
    [
        edit(0, "$.a[last-1]"),
        edit(1, "$.b.\"d e\""),
        edit(1, "$.a[3]"),
        edit(0, "$.b[0].c"),
        b"\x02\x06$.a[0]".to_vec(),
    ]
    .concat()
}

/// This function returns each column's type, its metadata in a table map, and a value.
fn columns() -> Vec<(u8, &'static [u8], Vec<u8>)> {
    vec![
        (1, &[], vec![1]),
        (2, &[], vec![1; 2]),
        (9, &[], vec![0xFF; 3]),
        (3, &[], vec![1; 4]),
        (8, &[], vec![1; 8]),
        (4, &[4], vec![1; 4]),
        (5, &[8], vec![1; 8]),
        (246, &[14, 4], vec![0x81, 0x0D, 0xFB, 0x38, 0xD2, 0x04, 0xD2]),
        (13, &[], vec![100]),
        (16, &[4, 1], vec![1, 2]),
        (10, &[], vec![0x21, 0xC8, 0x0F]),
        (17, &[6], vec![1; 7]),
        (18, &[3], vec![0x99; 7]),
        (19, &[1], vec![0x7F; 4]),
        (254, &[254, 16], sized(b"uuid")),
        (254, &[254, 9], sized(b"b")),
        (15, &[20, 0], sized(b"\xD6\xD0\x90\x30\x81\x30")),
        (252, &[1], sized(b"\0a\xD8\x3D\xDE\0")),
        (140, &[1], sized(&deflated(b"text"))),
        (141, &[99, 0], sized(b"\0\0\0\0a")),
        (242, &[4], long(&[0; 8])),
        (255, &[4], long(&[0; 25])),
        (254, &[247, 1], vec![2]),
        (254, &[248, 1], vec![3]),
        (245, &[4], long(&document(2))),
    ]
}

fn table_map(flavor: Flavor) -> Vec<u8> {
    let columns = columns();
    let codes: Vec<u8> = columns.iter().map(|column| column.0).collect();
    let metadata: Vec<u8> = columns.iter().flat_map(|column| column.1.to_vec()).collect();
    let names: Vec<u8> = (b'a'..).take(columns.len()).flat_map(|name| [1, name]).collect();
    let collations: &[u8] = if flavor == Flavor::Mariadb {
        &[63, 63, 28, 54, 45, 60, 63, 63]
    } else {
        &[63, 63, 28, 54, 45, 60, 63]
    };
    let labels = b"\x02\x01x\x01y";
    let fields: [(u8, &[u8]); 8] = [
        (1, &[0xA0, 0]),
        (3, collations),
        (4, &names),
        (5, labels),
        (6, labels),
        (7, &[1]),
        (9, &[3, 0]),
        (10, &[45, 1, 28]),
    ];
    let fields = fields
        .map(|(field, bytes)| [vec![field], sized(bytes)].concat())
        .concat();
    [
        b"\x01d\0\x01t\0".to_vec(),
        sized(&codes),
        sized(&metadata),
        vec![0xFF; 4],
        fields,
    ]
    .concat()
}

fn compile(map: &[u8], flavor: Flavor) -> Option<RowPlan> {
    let mapped = Charset::Mapped(Mapping::new([(vec![0xD6, 0xD0], '中'), (vec![0x81, 0x30, 0x81, 0x30], 'x')]).into());
    let unicode = [(63, "binary"), (45, "utf8mb4"), (54, "utf16"), (60, "utf32")];
    let charsets = unicode
        .map(|(id, name)| (id, Charset::unicode(name).unwrap()))
        .into_iter()
        .chain([(28, mapped)]);
    let data_types = HashMap::from([("o".to_owned(), "inet6".to_owned())]);
    TableMap::parse(map, flavor)
        .ok()?
        .compile(&charsets.collect(), &data_types)
        .ok()
}

/// This function returns an insert, an update, a partial update and a compressed insert, each after its event's type.
fn rows_events() -> Vec<Vec<u8>> {
    let values: Vec<Vec<u8>> = columns().into_iter().map(|column| column.2).collect();
    let row = [vec![0; 4], values.concat()].concat();
    let edited = [
        vec![1, 1, 0, 0, 0, 0],
        values[..values.len() - 1].concat(),
        long(&edits()),
    ]
    .concat();
    let head = |code: u8, extra: &[u8], images: usize| {
        [&[code; 9][..], extra, &[values.len() as u8], &vec![0xFF; 4 * images]].concat()
    };
    vec![
        [head(23, &[], 1), row.clone()].concat(),
        [head(31, &[2, 0], 2), row.clone(), row.clone()].concat(),
        [head(39, &[2, 0], 2), row.clone(), edited].concat(),
        [head(166, &[], 1), deflated(&row)].concat(),
    ]
}

fn read_rows(plan: &RowPlan, event: &[u8], batch: &mut Batch) -> Parsed<()> {
    let (code, event) = event.split_first().unwrap_or((&30, &[]));
    let mut next = Change::new(Op::Insert, 0, 0, 0);
    Rows::parse(*code, event)?.decode(plan, 0, &mut next, batch)
}

#[test]
fn table_maps_and_the_rows_read_by_them_survive_mutation() {
    let events = rows_events();
    for flavor in [Flavor::Mysql, Flavor::Mariadb] {
        fuzz(&[table_map(flavor)], 64, |map| {
            let (plan, mut batch) = (compile(map, flavor)?, Batch::default());
            let _ = read_rows(&plan, &events[2], &mut batch);
            Some(batch.size())
        });
    }
}

#[test]
fn rows_events_survive_mutation() {
    let plan = compile(&table_map(Flavor::Mariadb), Flavor::Mariadb).unwrap();
    // A NULL takes one bit in an event and one cell in a batch.
    fuzz(&rows_events(), 8 * size_of::<tailrace_change::Cell>(), |event| {
        let mut batch = Batch::default();
        read_rows(&plan, event, &mut batch).ok().map(|()| batch.size())
    });
}

fn json_text(binary: &[u8]) -> Option<String> {
    let mut text = String::new();
    jsonb::write(binary, &mut text).ok().map(|()| text)
}

#[test]
fn binary_json_survives_mutation_and_what_is_accepted_is_json() {
    fuzz(&[document(2), document(4)], 24, |binary| {
        let text = json_text(binary)?;
        assert!(serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(), "{text}");
        Some(text.len())
    });
}

#[test]
fn json_edits_survive_mutation() {
    let before = json_text(&document(2)).unwrap();
    fuzz(&[edits()], 24, |edits| {
        json_diff::apply(before.clone(), edits).ok().map(|after| after.len())
    });
}

#[test]
fn compressed_data_survives_mutation() {
    let seeds = [deflated(&[0; 5000]), deflated(&document(4)), b"\0plain".to_vec()];
    fuzz(&seeds, DEFLATE_RATIO, |compressed| {
        inflate(compressed).ok().map(|plain| plain.len())
    });
}

#[test]
fn statements_survive_mutation() {
    let seeds = [
        "SET STATEMENT a=3 FOR ALTER IGNORE TABLE IF EXISTS `d``é`.t ADD z INT COMMENT 'it\\'s', RENAME TO \"u\" -- x\n",
        "ALTER TABLE t /*!50100 EXCHANGE PARTITION p WITH TABLE u */ # y",
        "CREATE OR REPLACE TABLE c (p INT REFERENCES t (id) ON DELETE CASCADE) /*M!100000 SELECT 1 */",
        "rename /* gh-ost */ table d.t to _t_del, _t_gho TO t",
        "DROP TABLE IF EXISTS a, `e`.`b`",
        "CREATE UNIQUE INDEX i ON t (a)",
        "UPDATE t JOIN (SELECT 1) u SET v = 'é'",
        "ROLLBACK TO `İ`",
        "XA COMMIT X'61',X'',1",
    ];
    fuzz(&seeds.map(Vec::from), 64, |text| {
        let [ansi_quotes, no_backslash_escapes, fold_names] = [1, 2, 4].map(|bit| text.len() & bit != 0);
        let dialect = Dialect {
            ansi_quotes,
            no_backslash_escapes,
            ..Dialect::default()
        };
        let text = String::from_utf8_lossy(text);
        let statement = Statement::read(&text, "d", dialect, fold_names);
        let clauses =
            read_alteration(&text, dialect).len() + Creation::read(&text, dialect).clauses.iter().flatten().count();
        let is_understood = !matches!(statement, Statement::Other | Statement::Unknown(_));
        is_understood.then(|| format!("{statement:?}").len() + clauses)
    });
}
