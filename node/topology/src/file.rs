//! This module reads a topology from a file.

use std::{fs, path::Path};

use anyhow::{Result, anyhow, ensure};
use tailrace_cluster_model::Shards;

use crate::InlineShards;

const MOST_MEBIBYTES: usize = 16;

pub(crate) fn read(path: &Path) -> Result<Shards> {
    // Opening a pipe would block for ever.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    let text = tailrace_settings::read_text(path, MOST_MEBIBYTES)?;

    // Errors give a place and not the parsers' words, which quote the file: a wrong path may lead to secrets.
    let malformed = |line: usize| {
        anyhow!("line {line} is malformed; name each shard once, with a list of hosts, or `hosts` and `zone`")
    };
    // No TOML starts with a brace.
    let shards: InlineShards = if text.trim_start().starts_with('{') {
        serde_json::from_str(&text).map_err(|error| malformed(error.line()))?
    } else {
        toml::from_str(&text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            malformed(1 + before.filter(|byte| *byte == b'\n').count())
        })?
    };
    shards.resolve()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_text(name: &str, text: &str) -> Result<Shards> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(name), text).unwrap();
        read(&folder.path().join(name))
    }

    #[test]
    fn toml_and_json_say_the_same() {
        let toml = read_text("a.toml", "s1 = ['a']\ns2 = { hosts = ['b'], zone = 'z' }").unwrap();
        assert_eq!(toml.len(), 2);
        assert_eq!(
            read_text("a.json", r#"{"s1": ["a"], "s2": {"hosts": ["b"], "zone": "z"}}"#).unwrap(),
            toml
        );
    }

    #[test]
    fn neither_a_file_s_name_nor_its_byte_order_mark_counts() {
        let expected = read_text("a.toml", "s1 = ['a']").unwrap();
        for name in ["a.json", "a.JSON", "shards"] {
            for text in [
                "\u{feff}{\"s1\": [\"a\"]}\r\n",
                "\r\n {\"s1\": [\"a\"]}",
                "\u{feff}s1 = ['a']\r\n",
            ] {
                assert_eq!(read_text(name, text).unwrap(), expected, "{name}: {text:?}");
            }
        }
    }

    #[test]
    fn a_shard_that_is_named_twice_is_refused() {
        let error = read_text("a.json", "{\"s1\": [\"a\"],\n\"s1\": [\"b\"]}")
            .unwrap_err()
            .to_string();
        assert!(error.contains("line 2") && error.contains("each shard once"), "{error}");
    }

    #[test]
    fn a_malformed_file_is_refused_by_line_and_not_quoted() {
        assert!(
            read_text("a.toml", "s1 = ['a']\ns2 = ['b")
                .unwrap_err()
                .to_string()
                .contains("line 2")
        );
        assert!(read_text("a.json", r#"{"s1": ["a"]"#).is_err());
        assert!(!format!("{:#}", read_text("a.toml", "password = 'hunter2'").unwrap_err()).contains("hunter2"));
    }
}
