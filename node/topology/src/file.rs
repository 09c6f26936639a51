//! A topology in a file.

use std::{fs, io::Read, path::Path};

use anyhow::{Result, anyhow, ensure};
use tailrace_coordinator::Shards;

use crate::InlineShards;

const MAX_BYTES: u64 = 16 << 20;

pub(crate) fn read(path: &Path) -> Result<Shards> {
    // Opening a pipe would block for ever.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    let mut text = String::new();
    fs::File::open(path)?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than 16 MiB");

    // Errors give a place and not the parsers' words, which quote the file: a wrong path may lead to secrets.
    let malformed =
        |line: usize| anyhow!("line {line} is malformed; each shard needs a list of hosts, or `hosts` and `zone`");
    let shards: InlineShards = if path.extension().is_some_and(|extension| extension == "json") {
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
        assert_eq!(read_text("a.json", r#"{"s1": ["a"], "s2": {"hosts": ["b"], "zone": "z"}}"#).unwrap(), toml);
    }

    #[test]
    fn a_malformed_file_is_refused_by_line_and_not_quoted() {
        assert!(read_text("a.toml", "s1 = ['a']\ns2 = ['b").unwrap_err().to_string().contains("line 2"));
        assert!(read_text("a.json", r#"{"s1": ["a"]"#).is_err());
        assert!(!format!("{:#}", read_text("a.toml", "password = 'hunter2'").unwrap_err()).contains("hunter2"));
    }
}
