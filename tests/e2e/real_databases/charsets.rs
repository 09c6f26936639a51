//! Every character of every character set comes out as the server converts it.

use std::ops::RangeInclusive;

use testbed::MySql;

use super::amount;
use super::stream::{Stream, assert_same_rows, counting, database, replayed_column};

/// Each is the ranges of a character's bytes.
fn shapes(charset: &str, longest: &str) -> Vec<Vec<RangeInclusive<u32>>> {
    let (any, high, digit) = (|| 0..=0xFF, || 0x80..=0xFF, || 0x30..=0x39);
    // Leaves out the surrogates, which UTF-8 cannot hold.
    let plane = |rest: Vec<RangeInclusive<u32>>| {
        amount([0..=4, 0xFD..=0xFF], [0..=0xD7, 0xE0..=0xFF]).map(|first| [rest.clone(), vec![first, any()]].concat())
    };
    match (charset, longest) {
        ("ucs2", _) => plane(vec![]).into(),
        ("utf16", _) => [
            &plane(vec![])[..],
            &[vec![0xD8..=0xDB, 0x3D..=0x3D, 0xDC..=0xDF, any()]],
        ]
        .concat(),
        ("utf16le", _) => vec![
            vec![any(), 0..=amount(4, 0xD7)],
            vec![0x3D..=0x3D, 0xD8..=0xDB, any(), 0xDC..=0xDF],
        ],
        ("utf32", _) => plane(vec![0..=0, 1..=1]).into(),
        ("utf8mb3" | "utf8mb4", _) => {
            vec![
                vec![0..=0x7F],
                vec![high(), high()],
                vec![0xE2..=0xE2, 0x80..=0xBF, 0x80..=0xBF],
            ]
        }
        ("gb18030", _) => {
            let four = amount(vec![0x81..=0x84, 0x90..=0x90, 0xE3..=0xE3], vec![0x81..=0xFE]).into_iter();
            four.map(|first| vec![first, digit(), high(), digit()])
                .chain([vec![any()], vec![high(), any()]])
                .collect()
        }
        (_, "1") => vec![vec![any()]],
        (_, "2") => vec![vec![any()], vec![high(), any()]],
        _ => vec![vec![any()], vec![high(), any()], vec![0x8F..=0x8F, high(), high()]],
    }
}

fn every_character_is_as_the_server_converts_it(server: &MySql) {
    let (mut session, pipeline) = database(
        server,
        "SET sql_mode = '', group_concat_max_len = 1000000, NAMES utf8mb4",
    );
    let streamed = Stream::new(pipeline.clone().start("latest"));
    streamed.catch_up();
    let charsets = session.rows(
        "SELECT CHARACTER_SET_NAME, MAXLEN FROM information_schema.CHARACTER_SETS WHERE CHARACTER_SET_NAME != 'binary'",
    );
    assert!(charsets.len() >= 39);
    for row in &charsets {
        let charset = &row[0];
        session.run(&format!(
            "CREATE TABLE `{charset}` (id INT AUTO_INCREMENT PRIMARY KEY, c MEDIUMTEXT CHARSET {charset})"
        ));
        for shape in shapes(charset, &row[1]) {
            let places = || shape.iter().enumerate();
            let tables: Vec<_> = places()
                .map(|(at, range)| format!("{} b{at}", counting(range.clone().count() as u32)))
                .collect();
            let bytes: Vec<_> = places()
                .map(|(at, range)| format!("b{at}.n + {}", range.start()))
                .collect();
            let bytes = format!("CHAR({})", bytes.join(", "));
            let text = format!("CONVERT({bytes} USING {charset})");
            // Characters stand side by side in a value, so that where each ends is tested too.
            session.run(&format!(
                "INSERT INTO `{charset}` (c) SELECT GROUP_CONCAT({bytes} SEPARATOR '') FROM {}
                 WHERE CHAR_LENGTH({text}) = 1 AND HEX({text}) = HEX({bytes}) GROUP BY {}",
                tables.join(", "),
                if shape.len() == 1 { "b0.n DIV 16" } else { "b0.n" }
            ));
        }
    }

    let paths = [
        ("copied", Stream::new(pipeline).catch_up()),
        ("streamed", streamed.catch_up()),
    ];
    let mut characters = 0;
    for charset in charsets.iter().map(|row| &row[0]) {
        let expected = session.rows(&format!(
            "SELECT id, CONVERT(c USING utf8mb4) FROM `{charset}` ORDER BY id"
        ));
        let count: usize = expected.iter().map(|row| row[1].chars().count()).sum();
        assert!(count >= 127, "{charset} has only {count} characters");
        characters += count;
        for (path, records) in &paths {
            assert_same_rows(
                &replayed_column(records, charset, "c"),
                &expected,
                &format!("{charset}, {path}"),
            );
        }
    }
    eprintln!("{characters} characters of {} character sets agree", charsets.len());
}

#[test]
fn every_character_is_as_mysql_converts_it() {
    every_character_is_as_the_server_converts_it(MySql::shared());
}

#[test]
fn every_character_is_as_mariadb_converts_it() {
    every_character_is_as_the_server_converts_it(MySql::shared_mariadb());
}
