//! This module translates a task's source endpoint, and where it stopped.

use crate::input::Job;
use crate::translation::{Shard, Translation, address, choice, number};
use crate::{Handover, Options, merge};

const START_AT: &str = "source.start_at";

/// DMS gives some settings twice.
fn key(translation: &Translation, name: &str) -> String {
    translation.first_present(&[&format!("Source.{name}"), &format!("Source.MySQLSettings.{name}")])
}

pub fn translate(translation: &mut Translation, job: &Job, options: &Options) {
    let engines = ["mysql", "aurora", "mariadb"].map(|engine| (engine, "mysql"));
    translation.require("Source.EngineName", "source.type");
    translation.map_setting("Source.EngineName", "source.type", choice(&engines));

    let (user, password) = (key(translation, "Username"), key(translation, "Password"));
    match translation.get(&user).map(String::from) {
        Some(name) => translation.user(&user, &name, "source.user", "MYSQL_USER"),
        None => translation.secret(&user, "", "source.user", "MYSQL_USER"),
    }
    // DMS never gives a password back.
    let written = translation.get(&password).unwrap_or_default().to_owned();
    translation.secret(&password, &written, "source.password", "MYSQL_PASSWORD");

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
        .unwrap_or(3306);
    let start_at = start_at(translation, options).map(toml::Value::from);
    let host = translation.require(&key(translation, "ServerName"), "source.shards");
    translation.shard = host.map(|host| Shard {
        name: merge::legal_name(&job.name),
        host: address(&host, port),
        start_at,
    });

    translation.fixed("Source.MySQLSettings.AuthenticationMethod", "password");
    for (names, why) in [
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
            "it applies only to a MySQL target",
        ),
    ] {
        let spellings = |name: &str| {
            format!(
                "Source.{name} Source.MySQLSettings.{name} Source.ExtraConnectionAttributes.{} ",
                name.to_lowercase()
            )
        };
        translation.not_needed(&[(&names.split(' ').map(spellings).collect::<String>(), why)]);
    }
}

fn start_at(translation: &mut Translation, options: &Options) -> Option<String> {
    let positions = "RecoveryCheckpoint CdcStartPosition CdcStartTime";
    if options.handover != Handover::TakeOver {
        translation.not_needed(&[(positions, "the pipeline does not go on from the task")]);
        return None;
    }
    if !matches!(translation.get("Status"), None | Some("stopped" | "failed" | "ready")) {
        translation.refuse(
            "Status",
            "the task is not stopped. Stop it and describe it again, or give --beside or --no-offsets",
        );
    }
    let key = translation.first_present(&positions.split(' ').collect::<Vec<_>>());
    let position = translation.take(&key, START_AT);
    translation.not_needed(&[(positions, "the task has come further")]);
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
