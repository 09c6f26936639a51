//! This module translates the transforms that `[format]` has a counterpart of: routers, and flattening.

use toml::Table;

use super::routes::ROUTES;
use crate::connect;
use crate::report::Verdict;
use crate::translation::{Translation, choice, flag, list, text};

const DELETES: &str = "format.flatten.deletes";

pub fn translate(translation: &mut Translation) {
    for (class, prefix) in connect::transforms(translation) {
        match class.as_str() {
            "ByLogicalTableRouter" => logical_router(translation, &prefix, None),
            "ToLogicalTopicRouter" => logical_router(translation, &prefix, Some("__dbz__sourceIdentifier")),
            "RegexRouter" => regex_router(translation, &prefix),
            "ExtractNewRecordState" => flatten(translation, &prefix),
            _ => connect::refuse_transform(translation, &class, &prefix),
        }
    }
}

fn route(translation: &mut Translation, prefix: &str, [regex, topic]: [&str; 2]) -> Table {
    let mut field = |ours: &str, theirs| {
        Some((
            ours.into(),
            translation.require(&format!("{prefix}{theirs}"), ROUTES)?.into(),
        ))
    };
    [field("regex", regex), field("topic", topic)]
        .into_iter()
        .flatten()
        .collect()
}

/// `key_field` is the router's default, where it is not Tailrace's.
fn logical_router(translation: &mut Translation, prefix: &str, key_field: Option<&str>) {
    let mut route = route(translation, prefix, ["topic.regex", "topic.replacement"]);
    if translation.parsed(&format!("{prefix}key.enforce.uniqueness"), ROUTES, flag) == Some(false) {
        route.insert("unique_keys".into(), false.into());
        translation.not_needed(&[(&format!("{prefix}key.field.*"), "keys get no field")]);
    } else {
        if let Some(name) = key_field {
            route.insert("key_field".into(), name.into());
        }
        let mut settings = vec![
            ("key_field", "name"),
            ("key_regex", "regex"),
            ("key_value", "replacement"),
        ];
        if translation.get(&format!("{prefix}key.field.regex")).is_none() {
            settings.pop();
            translation.not_needed(&[(
                &format!("{prefix}key.field.replacement"),
                "Debezium ignores it without a regex",
            )]);
        }
        for (ours, theirs) in settings {
            if let Some(value) = translation.take(&format!("{prefix}key.field.{theirs}"), ROUTES) {
                route.insert(ours.into(), value.into());
            }
        }
    }
    translation.fixed(&format!("{prefix}schema.name.adjustment.mode"), "none");
    translation.not_needed(&[(
        &format!("{prefix}logical.*.cache.size"),
        "Tailrace sizes its own caches",
    )]);
    translation.push(ROUTES, route);
}

fn regex_router(translation: &mut Translation, prefix: &str) {
    let mut route = route(translation, prefix, ["regex", "replacement"]);
    route.insert("unique_keys".into(), false.into());
    translation.push(ROUTES, route);
    if translation.value("format.key_schemas") == Some(&true.into()) {
        let why = "a route renames a key's schema, as RegexRouter does not, so keys would move to other partitions";
        translation.refuse(&format!("{prefix}type"), why);
    }
    translation
        .notes
        .push("Unlike RegexRouter, a route renames schemas, and moves only the topics of tables.".into());
}

fn flatten(translation: &mut Translation, prefix: &str) {
    let key = |name: &str| format!("{prefix}{name}");
    let modes = [
        ("tombstone", "tombstone"),
        ("delete-to-tombstone", "tombstone"),
        ("drop", "drop"),
        ("rewrite", "rewrite"),
        ("rewrite-with-tombstone", "rewrite_with_tombstone"),
    ];
    let deletes = translation.parsed(&key("delete.tombstone.handling.mode"), DELETES, choice(&modes));
    let deletes = deletes
        .or_else(|| older_deletes(translation, prefix))
        .unwrap_or_else(|| {
            let note =
                "Deletes are tombstones, as in Debezium 3. For 2's default, set format.flatten.deletes to \"drop\".";
            translation.notes.push(note.into());
            "tombstone".into()
        });
    translation.set(DELETES, deletes);
    for (theirs, ours) in [("fields", "field"), ("headers", "header")] {
        translation.map_setting(
            &key(&format!("add.{theirs}")),
            &format!("format.flatten.{theirs}"),
            |all| Ok(list(all)),
        );
        let (setting, path) = (
            key(&format!("add.{theirs}.prefix")),
            format!("format.flatten.{ours}_prefix"),
        );
        if translation.settings.get(&setting).is_some_and(String::is_empty) {
            translation.record(&setting, Verdict::Translated, &path);
            translation.set(&path, "");
        }
        translation.map_setting(&setting, &path, text);
    }
    translation.not_needed(&[
        (&key("replace.null.with.default"), "a NULL always stays null"),
        (
            &[key("drop.tombstones"), key("delete.handling.mode")].join(" "),
            "delete.tombstone.handling.mode overrides it",
        ),
    ]);
    let skipped = translation.value("format.skip").and_then(|skip| skip.as_array());
    if skipped.is_some_and(|skipped| !skipped.contains(&"truncate".into())) {
        translation.push("format.skip", "truncate");
        translation
            .notes
            .push("Truncates are skipped, since a flattened record cannot tell of one.".into());
    }
}

/// This function translates the two settings that came before `delete.tombstone.handling.mode`.
fn older_deletes(translation: &mut Translation, prefix: &str) -> Option<String> {
    let modes = ["drop", "rewrite", "none"].map(|mode| (mode, mode));
    let mode = translation.parsed(&format!("{prefix}delete.handling.mode"), DELETES, choice(&modes));
    let drops_tombstones = translation.parsed(&format!("{prefix}drop.tombstones"), DELETES, flag);
    let deletes = match (mode.as_deref(), drops_tombstones) {
        (None, None) => return None,
        (Some("rewrite"), Some(false)) => "rewrite_with_tombstone",
        (Some("rewrite"), _) => "rewrite",
        (Some("none"), _) | (_, Some(false)) => "tombstone",
        _ => "drop",
    };
    Some(deletes.into())
}
