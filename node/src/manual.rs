//! This module holds the examples of the README and `docs/` to the product.

use std::path::{Path, PathBuf};

use clap::Parser;
use tailrace_runtime::{Pipeline, json_schema};
use tailrace_settings::Document;
use toml::{Table, Value, toml};

use crate::wiring::REGISTRY;

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            pages.extend(pages_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

/// This function returns the code blocks of one language, each with the name of its page.
fn blocks(language: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = pages_under(&root.join("docs")).into_iter();
    let mut blocks = Vec::new();
    for page in pages.chain([root.join("README.md")]) {
        let (name, text) = (
            page.file_stem().unwrap().to_str().unwrap(),
            std::fs::read_to_string(&page).unwrap(),
        );
        let fenced = text
            .split("```")
            .skip(1)
            .step_by(2)
            .filter_map(|block| block.strip_prefix(language));
        blocks.extend(fenced.map(|block| (name.to_owned(), block.to_owned())));
    }
    blocks
}

/// This function completes a fragment with the rest of a pipeline that suits its page.
fn completed(page: &str, fragment: &str) -> Table {
    let mut fragment: Table = fragment.parse().unwrap();
    if fragment.contains_key("s1") {
        fragment = toml! { [source] shards = fragment };
    }
    let mut source =
        toml! { type = "mysql" user = "cdc" tables = ["shop.*"] shards = { s1 = ["db1a"], s2 = ["db2a"] } };
    let mut sink = toml! { type = "kafka" brokers = "kafka:9092" };
    match page {
        "iceberg" | "catalogs" | "kafka-source" => sink = toml! { type = "iceberg" warehouse = "lake" },
        "databases" => sink = toml! { type = "mysql" user = "loader" },
        "kinesis" | "dms" => sink = toml! { type = "kinesis" stream = "shop" },
        _ => {}
    }
    if page == "kafka-source" {
        source = toml! { type = "kafka" brokers = "kafka:9092" topics = ["shop.*"] };
    }
    if fragment
        .get("source")
        .is_some_and(|source| source.get("topology").is_some())
    {
        source.remove("shards");
    }
    if let Some(mappings) = fragment.get_mut("table_mappings") {
        source.remove("tables");
        // The commands put the file's text there.
        *mappings = Value::Table(toml! { json = MAPPINGS });
    }
    for (key, mut section) in [("source", source), ("sink", sink)] {
        section.extend(fragment.get(key).and_then(Value::as_table).cloned().unwrap_or_default());
        fragment.insert(key.into(), section.into());
    }
    fragment.entry("name").or_insert("shop".into());
    fragment
}

const MAPPINGS: &str = r#"{"rules": [{"rule-type": "selection", "rule-id": "1", "rule-name": "1",
    "rule-action": "include", "object-locator": {"schema-name": "shop", "table-name": "%"}}]}"#;

fn meets_schema(pipeline: &Table) -> Result<(), String> {
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.add_resource("urn:pipeline", json_schema(&REGISTRY)).unwrap();
    let schema = compiler.compile("urn:pipeline", &mut schemas).unwrap();
    schemas
        .validate(&serde_json::to_value(pipeline).unwrap(), schema)
        .map_err(|error| format!("{error:#}"))
}

/// The line is what follows `tailrace` in a shell.
pub fn parse(line: &str) {
    let words = shell_words::split(line).unwrap_or_else(|error| panic!("{line}: {error}"));
    let words = words.iter().map(String::as_str);
    let words = words.take_while(|word| ![">", "2>", "|", "&"].contains(word));
    let parsed = crate::Cli::try_parse_from(["tailrace"].into_iter().chain(words));
    assert!(parsed.is_ok(), "{line}: {}", parsed.err().unwrap());
}

#[test]
fn every_pipeline_example_is_accepted_by_the_product_and_by_the_schema() {
    let examples = blocks("toml\n");
    assert!(examples.len() > 15);
    for (page, fragment) in examples {
        let pipeline = completed(&page, &fragment);
        assert_eq!(
            Pipeline::parse(&REGISTRY, &Document(&pipeline.to_string())).err(),
            None,
            "{page}: {fragment}"
        );
        assert_eq!(meets_schema(&pipeline), Ok(()), "{page}: {fragment}");
    }
}

#[test]
fn the_schema_and_the_product_agree_on_mistakes_and_other_spellings() {
    for (page, fragment, is_right) in [
        ("", "source.pasword = 'x'", false),
        ("", "source.start = 'now'", false),
        ("", "source.shards.s1 = 'db'", false),
        ("", "source.read_timeout = 5", false),
        ("", "source.password = 1234", true),
        (
            "",
            "source.topology = { type = 'zookeeper', servers = ['zk:2181'], path = '/a' }",
            true,
        ),
        ("", "sink.stream = 'shop'", false),
        ("", "sink.topics.partitions = 0", false),
        ("", "limits.bytes_per_second = 1000", true),
        ("", "format.flatten.deletes = 'keep'", false),
        ("iceberg", "sink.upkeep.compact = 'no'", false),
        ("kinesis", "sink.ParallelApplyThreads = 8", true),
        (
            "kinesis",
            "format = { IncludeControlDetails = true, before_image.FieldName = 'old' }",
            true,
        ),
    ] {
        let pipeline = completed(page, fragment);
        assert_eq!(
            Pipeline::parse(&REGISTRY, &Document(&pipeline.to_string())).is_ok(),
            is_right,
            "{fragment}"
        );
        assert_eq!(meets_schema(&pipeline).is_ok(), is_right, "{fragment}");
    }
}

#[test]
fn every_command_example_parses() {
    let scripts: String = blocks("sh\n")
        .into_iter()
        .map(|(_, script)| script.replace("\\\n", " "))
        .collect();
    let lines: Vec<_> = scripts
        .lines()
        .filter_map(|line| line.trim().strip_prefix("tailrace "))
        .collect();
    assert!(lines.len() > 20);
    lines.into_iter().for_each(parse);
}
