//! This module translates the settings that only a PostgreSQL source endpoint has.

use super::source::{key, not_needed};
use crate::translation::{Translation, flag};

const NOT_NEEDED: &[(&str, &str)] = &[
    ("DatabaseName", "the endpoint gives it too"),
    ("PluginName SlotName", "the pipeline reads a slot of pgoutput"),
    (
        "CaptureDdls DdlArtifactsSchema",
        "DDL is found in the catalog, with no trigger or table",
    ),
    (
        "HeartbeatEnable HeartbeatSchema HeartbeatFrequency",
        "the slot follows the checkpoint, also while the tables are idle",
    ),
    (
        "FailTasksOnLobTruncation MapJsonbAsClob MapLongVarcharAs",
        "large values are always sent whole",
    ),
];

/// This function returns the shard's entry in `[source.start_at]`, if the pipeline goes on from a task that has run.
///
/// DMS's slot is of another plugin, so the user makes one before the task stops. What lies between is sent twice.
pub fn translate(translation: &mut Translation, goes_on: bool) -> Option<String> {
    if let Some(database) = translation.require(&key(translation, "DatabaseName"), "source.database") {
        translation.set("source.database", database);
    }
    translation.map_setting(
        &key(translation, "MapBooleanAsBoolean"),
        "format.map_boolean_as_boolean",
        flag,
    );
    not_needed(translation, NOT_NEEDED);
    let note =
        "DMS's slot keeps WAL until you drop it, and Tailrace needs a publication, which `tailrace check` describes.";
    translation.notes.push(note.into());
    if !goes_on {
        return None;
    }
    if translation.get("slot").is_none() {
        let why = "Tailrace cannot read DMS's slot. While the task runs, make the publication and then a slot with \
                   pg_create_logical_replication_slot('NAME', 'pgoutput'). Stop the task once it has passed that slot's LSN, \
                   and give --set slot=NAME; or give --no-offsets to start as a new task would";
        translation.refuse("slot", why);
    }
    let slot = translation.take("slot", "source.slot")?;
    translation.set("source.slot", slot);
    // This LSN stands for wherever the slot is.
    Some("0/0".into())
}
