//! This module generates the manual's reference of settings from the JSON Schema, and that of commands from clap's
//! definitions. Its tests fail when a page is stale, and `./dev reference` has them write the pages first.

mod commands;
mod keys;
mod markdown;
mod settings;

use std::path::Path;

use clap::CommandFactory;
use serde_json::{Value, json};
use tailrace_runtime::{Pipeline, json_schema};
use tailrace_settings::Document;

use crate::Cli;
use crate::wiring::REGISTRY;
use keys::{Key, Nesting};

fn assert_current(name: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../docs/reference")
        .join(name);
    if std::env::var_os("TAILRACE_WRITE_REFERENCE").is_some() {
        std::fs::write(&path, generated).unwrap();
    }
    let is_current = std::fs::read_to_string(&path).is_ok_and(|page| page == generated);
    assert!(is_current, "docs/reference/{name} is stale. Run: ./dev reference");
}

fn cli() -> clap::Command {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    cli
}

/// This function returns the paths of the settings, at any depth, that have the fault.
fn settings_with(fault: fn(&Key) -> bool) -> Vec<String> {
    let schema = json_schema(&REGISTRY);
    let mut pending = vec![(String::new(), &schema)];
    let (mut count, mut faulty) = (0, Vec::new());
    while let Some((path, table)) = pending.pop() {
        for key in keys::forms(table).into_iter().flat_map(keys::keys_of) {
            let path = keys::join(&path, key.name);
            count += 1;
            if fault(&key) {
                faulty.push(path.clone());
            }
            pending.extend(key.table().map(|(_, inner)| (path, inner)));
        }
    }
    assert!(count > 300, "only {count} settings were found");
    faulty
}

#[test]
fn the_page_of_settings_is_current() {
    assert_current("settings.md", &settings::page(&json_schema(&REGISTRY)));
}

#[test]
fn the_page_of_commands_is_current() {
    assert_current("commands.md", &commands::page(&cli()));
}

#[test]
fn every_setting_has_a_description_that_ends_as_a_sentence() {
    let faulty = settings_with(|key| {
        let is_described = |schema: &Value| keys::description(schema).ends_with('.');
        // A source, a sink or a format has its page in the manual, but a type of transform has only this.
        let has_bare_type = !settings::SECTIONS.contains(&key.name)
            && key
                .table()
                .is_some_and(|(_, table)| keys::types_of(table).iter().any(|(_, form)| !is_described(form)));
        !is_described(key.schema) || has_bare_type
    });
    assert!(faulty.is_empty(), "Give these fields a doc comment: {faulty:?}");
}

#[test]
fn every_switch_and_choice_that_may_be_left_out_has_a_default() {
    let faulty = settings_with(|key| {
        let is_option = key.types().contains(&"null");
        let is_choice = key.types() == ["boolean"] || !key.values().is_empty();
        is_choice && !is_option && !key.is_required && key.default().is_none()
    });
    assert!(faulty.is_empty(), "Derive Serialize for the types of: {faulty:?}");
}

#[test]
fn every_default_is_a_value_that_its_setting_takes() {
    let faulty = settings_with(|key| {
        key.default().is_some_and(|default| {
            let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
            compiler.add_resource("urn:setting", key.schema.clone()).unwrap();
            let schema = compiler.compile("urn:setting", &mut schemas).unwrap();
            schemas.validate(default, schema).is_err()
        })
    });
    assert!(faulty.is_empty(), "{faulty:?}");
}

/// This function writes out the defaults of a table, and of its inner tables that need no other key.
fn write_defaults(table: &mut Value, form: &Value) {
    for key in keys::keys_of(form) {
        if let Some(default) = key.default() {
            // An empty list must not replace the tables that the pipeline has chosen.
            if table.get(key.name).is_none() {
                table[key.name] = default.clone();
            }
        } else if let Some((Nesting::One, inner)) = key.table()
            && inner["properties"].is_object()
            && inner.get("required").is_none()
            && key.name != "registry"
        {
            table[key.name] = json!({});
            write_defaults(&mut table[key.name], inner);
        }
    }
}

#[test]
fn the_product_accepts_the_defaults_as_the_schema_writes_them() {
    let (tables, shards) = (json!(["shop.*"]), json!({"s1": ["db"]}));
    let mysql = json!({"type": "mysql", "user": "cdc", "tables": tables, "shards": shards});
    let postgres = json!({"type": "postgres", "user": "cdc", "database": "shop", "tables": tables, "shards": shards});
    let topics = json!({"type": "kafka", "brokers": "kafka:9092", "topics": tables});
    let pipelines = [
        json!({"source": mysql, "sink": {"type": "kafka", "brokers": "kafka:9092"}, "format": {"type": "debezium"}}),
        json!({"source": mysql, "sink": {"type": "kinesis", "stream": "shop"}, "format": {"type": "dms"}}),
        json!({"source": postgres, "sink": {"type": "mysql", "user": "loader", "hosts": ["target"]}}),
        json!({"source": topics, "sink": {"type": "iceberg", "warehouse": "lake"}}),
    ];
    let schema = json_schema(&REGISTRY);
    for mut pipeline in pipelines {
        for (name, section) in pipeline.as_object_mut().unwrap() {
            let types = keys::types_of(&schema["properties"][name]);
            let (_, form) = types.into_iter().find(|(name, _)| section["type"] == *name).unwrap();
            write_defaults(section, form);
        }
        pipeline["name"] = "shop".into();
        let text = toml::to_string(&pipeline).unwrap();
        assert!(text.lines().count() > 25, "{text}");
        assert_eq!(Pipeline::parse(&REGISTRY, &Document(&text)).err(), None, "{text}");
    }
}

#[test]
fn every_command_and_argument_has_a_description() {
    let mut faulty = Vec::new();
    for command in cli().get_subcommands() {
        if command.get_about().is_none() {
            faulty.push(command.to_string());
        }
        let bare = command.get_arguments().filter(|it| it.get_help().is_none());
        faulty.extend(bare.map(|argument| format!("{command} {argument}")));
    }
    assert!(faulty.is_empty(), "Give these a doc comment: {faulty:?}");
}
