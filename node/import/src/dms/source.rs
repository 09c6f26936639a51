//! This module translates a task's source endpoint, and where it stopped.

use super::postgres;
use crate::input::Job;
use crate::translation::{Shard, Translation, address, choice, number};
use crate::{Handover, Options, merge};

const START_AT: &str = "source.start_at";

const POSITIONS: &str = "RecoveryCheckpoint CdcStartPosition CdcStartTime";
const ENGINES: &[(&str, &str)] = &[
    ("mysql", "mysql"),
    ("aurora", "mysql"),
    ("mariadb", "mysql"),
    ("postgres", "postgres"),
    ("aurora-postgresql", "postgres"),
];

/// DMS takes a setting on the endpoint, among those of its engine, and as a connection attribute.
fn spellings(translation: &Translation, name: &str) -> [String; 3] {
    let engine = if translation.is_postgres() {
        "PostgreSQL"
    } else {
        "MySQL"
    };
    [
        format!("Source.{name}"),
        format!("Source.{engine}Settings.{name}"),
        format!("Source.ExtraConnectionAttributes.{}", name.to_lowercase()),
    ]
}

pub fn key(translation: &Translation, name: &str) -> String {
    translation.first_present(&spellings(translation, name).each_ref().map(String::as_str))
}

/// Each entry is names of the endpoint's settings, with spaces between them, and the reason.
pub fn not_needed(translation: &mut Translation, entries: &[(&str, &str)]) {
    for (names, why) in entries {
        let keys = Vec::from_iter(names.split(' ').flat_map(|name| spellings(translation, name)));
        translation.not_needed(&[(&keys.join(" "), why)]);
    }
}

pub fn translate(translation: &mut Translation, job: &Job, options: &Options) {
    translation.require("Source.EngineName", "source.type");
    translation.map_setting("Source.EngineName", "source.type", choice(ENGINES));
    let [user_variable, password_variable] = translation.login_variables();

    let (user, password) = (key(translation, "Username"), key(translation, "Password"));
    match translation.get(&user).map(String::from) {
        Some(name) => translation.user(&user, &name, "source.user", user_variable),
        None => translation.secret(&user, "", "source.user", user_variable),
    }
    // DMS never gives a password back.
    let written = translation.get(&password).unwrap_or_default().to_owned();
    translation.secret(&password, &written, "source.password", password_variable);

    translation.require("MigrationType", "source.start");
    translation.map_setting(
        "MigrationType",
        "source.start",
        choice(&[("full-load-and-cdc", "copy"), ("cdc", "latest")]),
    );
    if let Handover::Beside(_) = options.handover {
        translation.set("source.start", "latest");
    }
    let modes = [
        ("none", "preferred"),
        ("require", "required"),
        ("verify-ca", "verify_ca"),
        ("verify-full", "verify_identity"),
    ];
    translation.map_setting("Source.SslMode", "source.tls.mode", choice(&modes));
    if translation
        .take("Source.CertificateArn", "source.tls.ca_file")
        .is_some()
    {
        translation
            .notes
            .push("Put the source's certificate on every node, and name it as source.tls.ca_file.".into());
    }

    let port = translation
        .parsed(&key(translation, "Port"), "source.shards", number)
        .unwrap_or(translation.default_port());
    let mut start_at = start_at(translation, options);
    if translation.is_postgres() {
        start_at = postgres::translate(translation, start_at.is_some());
    }
    let host = translation.require(&key(translation, "ServerName"), "source.shards");
    translation.shard = host.map(|host| Shard {
        name: merge::legal_name(&job.name),
        host: address(&host, port),
        start_at: start_at.map(toml::Value::from),
    });

    translation.fixed(&key(translation, "AuthenticationMethod"), "password");
    not_needed(
        translation,
        &[
            ("Username Password ServerName Port", "the endpoint gives it too"),
            ("DatabaseName", "the table mappings choose the databases"),
            (
                "SecretsManager*",
                "a node reads secrets from its environment or from files",
            ),
            (
                "EventsPollInterval ExecuteTimeout",
                "the server sends changes as they come",
            ),
            ("ServerTimezone", "a TIMESTAMP is always read as UTC"),
            (
                "CleanSourceMetadataOnMismatch",
                "rows are described by the binlog itself",
            ),
            (
                "TargetDbType MaxFileSize ParallelLoadThreads",
                "it applies only to a target",
            ),
        ],
    );
}

fn start_at(translation: &mut Translation, options: &Options) -> Option<String> {
    if options.handover != Handover::TakeOver {
        translation.not_needed(&[(POSITIONS, "the pipeline does not go on from the task")]);
        return None;
    }
    if !matches!(translation.get("Status"), None | Some("stopped" | "failed" | "ready")) {
        translation.refuse(
            "Status",
            "the task is not stopped. Stop it and describe it again, or give --beside or --no-offsets",
        );
    }
    let key = translation.first_present(&POSITIONS.split(' ').collect::<Vec<_>>());
    let position = translation.take(&key, START_AT);
    translation.not_needed(&[(POSITIONS, "the task has come further")]);
    let Some(position) = position else {
        // A task that is `ready` has never run.
        if translation.get("Status") != Some("ready") {
            let why = "there is none, so the pipeline would skip or repeat changes. Describe the stopped task again, or \
                       give --no-offsets to start as a new task would";
            translation.refuse("RecoveryCheckpoint", why);
        }
        return None;
    };
    for count in ["TablesLoading", "TablesQueued", "TablesErrored"].map(|it| format!("ReplicationTaskStats.{it}")) {
        if translation.get(&count).is_some_and(|tables| tables != "0") {
            translation.refuse(
                &count,
                "not every table was loaded; let the task finish, or give --no-offsets",
            );
        }
    }
    // DMS's times are in UTC, and do not say so.
    let is_bare_time = position.len() == "2026-01-31T09:30:00".len() && position.as_bytes()[10] == b'T';
    Some(if is_bare_time { position + "Z" } else { position })
}
