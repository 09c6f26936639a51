//! This module reads the files that users give. Each has a limit, so that a wrong path is refused before it fills the
//! memory.

use std::fs::File;
use std::io::{Error, ErrorKind, Read, Result};
use std::path::Path;

pub fn read_bytes(path: &Path, max_mebibytes: usize) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let limit = (max_mebibytes as u64) << 20;
    let mut bytes = Vec::new();
    // A pipe or a device does not tell its size.
    let is_too_large = file.metadata()?.len() > limit || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit;
    if is_too_large {
        return Err(Error::new(
            ErrorKind::FileTooLarge,
            format!("it is larger than {max_mebibytes} MiB"),
        ));
    }
    Ok(bytes)
}

/// A byte order mark says the encoding, as in what PowerShell's `>` writes. Without one the file must be UTF-8.
pub fn read_text(path: &Path, max_mebibytes: usize) -> Result<String> {
    let bytes = read_bytes(path, max_mebibytes)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(Error::new(
            ErrorKind::InvalidData,
            "it is not UTF-8 text; save it as UTF-8",
        ));
    }
    Ok(text.into_owned())
}
