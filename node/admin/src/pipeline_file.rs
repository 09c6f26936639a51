//! This module reads a pipeline file and puts in the file that it names, since the nodes cannot read that.

use std::{collections::BTreeMap, io::ErrorKind, path::Path};

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use tailrace_coordinator::MAX_DEFINITION_BYTES;
use toml::Spanned;

#[derive(Deserialize)]
struct References {
    table_mappings: BTreeMap<Spanned<String>, Spanned<String>>,
}

pub fn read_pipeline_file(path: &Path) -> Result<String> {
    let mut text = read_text(path, "; list its shards in a topology")?;
    // Whatever is wrong with the file is left to its real reader.
    let mappings = toml::from_str(&text).map_or(BTreeMap::new(), |it: References| it.table_mappings);
    if let Some((key, name)) = mappings.first_key_value()
        && key.as_ref() == "file"
        && mappings.len() == 1
    {
        let json = read_text(&path.with_file_name(name.as_ref()), "").context("table_mappings.file")?;
        // The JSON goes on one line, so that the lines which errors name stay those of the file.
        text.replace_range(
            key.span().start..name.span().end,
            &format!("json = {}", serde_json::json!(json)),
        );
    }
    Ok(text)
}

fn read_text(path: &Path, if_too_large: &str) -> Result<String> {
    tailrace_settings::read_text(path, MAX_DEFINITION_BYTES >> 20).map_err(|error| {
        let advice = if error.kind() == ErrorKind::FileTooLarge {
            if_too_large
        } else {
            ""
        };
        anyhow!("cannot read {}: {error}{advice}", path.display())
    })
}
