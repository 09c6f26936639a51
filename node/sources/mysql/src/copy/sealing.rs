//! Keeps hidden keys out of positions. A copy's cursor holds a key's values, and a position is stored in the sink or the
//! cluster and shown to operators.
//!
//! The cursor is encrypted with the pipeline's secret. Without one, or once that has changed, a restart copies the table
//! from its start.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::digest::{SHA256, digest};
use base64_simd::STANDARD;
use serde::Serializer;
use tailrace_change::{Result, TableSchema};
use tailrace_connector::HiddenKeys;

use super::state::TableCopy;

/// The cipher's key, if there is a secret.
#[derive(Clone, PartialEq)]
pub struct Seal(Option<Vec<u8>>);

impl std::fmt::Debug for Seal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Seal")
    }
}

impl Seal {
    fn new(hidden: &HiddenKeys) -> Result<Self> {
        let secret = hidden.secret.as_ref().map(|secret| secret.reveal("format.hash.salt")).transpose()?;
        // No published digest is this one, since those all start with the salt.
        let derive = |secret: String| digest(&SHA256, format!("\0cursor\0{secret}").as_bytes()).as_ref().to_vec();
        Ok(Self(secret.map(derive)))
    }

    fn cipher(&self) -> Option<RandomizedNonceKey> {
        RandomizedNonceKey::new(&AES_256_GCM, self.0.as_ref()?).ok()
    }

    fn close(&self, table: &TableCopy) -> Option<String> {
        let mut bytes = serde_json::to_vec(&(&table.key, &table.ranges)).ok()?;
        let nonce = self.cipher()?.seal_in_place_append_tag(Aad::empty(), &mut bytes).ok()?;
        Some(STANDARD.encode_to_string([&nonce.as_ref()[..], &bytes].concat()))
    }

    fn open(&self, sealed: &str, table: &mut TableCopy) -> Option<()> {
        let mut bytes = STANDARD.decode_to_vec(sealed).ok()?;
        let (nonce, encrypted) = bytes.split_at_mut_checked(NONCE_LEN)?;
        let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
        let opened = self.cipher()?.open_in_place(nonce, Aad::empty(), encrypted).ok()?;
        (table.key, table.ranges) = serde_json::from_slice(opened).ok()?;
        Some(())
    }
}

impl TableCopy {
    /// Takes up a sealed cursor, and has the cursor sealed from now on if the table's key is hidden, or may be so
    /// since it `is_renamed`.
    pub(super) fn guard_cursor(
        &mut self,
        hidden: Option<&HiddenKeys>,
        table: &TableSchema,
        is_renamed: bool,
    ) -> Result<()> {
        let Some(hidden) = hidden.filter(|_| self.seal.is_none()) else { return Ok(()) };
        let is_hidden = is_renamed || (hidden.covers)(table);
        if is_hidden || self.sealed.is_some() {
            let seal = Seal::new(hidden)?;
            if let Some(sealed) = self.sealed.take() {
                seal.open(&sealed, self);
            }
            self.seal = is_hidden.then_some(seal);
        }
        Ok(())
    }
}

/// A release that knows no seal takes such a table for one that has not been looked at.
pub fn serialize<S: Serializer>(tables: &[TableCopy], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(tables.iter().map(|table| match &table.seal {
        Some(seal) => TableCopy { key: None, ranges: Vec::new(), sealed: seal.close(table), ..table.clone() },
        None => table.clone(),
    }))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tailrace_settings::Secret;

    use tailrace_change::TableName;

    use super::*;
    use crate::copy::CopyState;
    use crate::copy::key::KeyPart;
    use crate::copy::state::KeyRange;

    #[test]
    fn a_hidden_cursor_is_stored_unreadable_and_opens_only_with_its_secret() {
        let hidden = |secret: Option<&str>| HiddenKeys {
            covers: Arc::new(|table| table.name.table == "t"),
            secret: secret.map(Secret::new),
        };
        let table = TableSchema::new(TableName::new("d", "t"), Vec::new(), Vec::new());
        let ranges = vec![KeyRange { after: Vec::new(), upto: vec![KeyPart::Plain("private-key".into())] }];
        for (first, second, goes_on) in
            [(Some("a"), Some("a"), true), (Some("a"), Some("b"), false), (None, None, false)]
        {
            let mut state = CopyState::default();
            state.begin(&table.name, false);
            state.tables[0].guard_cursor(Some(&hidden(first)), &table, false).unwrap();
            (state.tables[0].key, state.tables[0].ranges) = (Some("id".into()), ranges.clone());
            let stored = serde_json::json!(state).to_string();
            assert!(!stored.contains("private-key"), "{stored}");
            let mut resumed = serde_json::from_str::<CopyState>(&stored).unwrap().tables.remove(0);
            resumed.guard_cursor(Some(&hidden(second)), &table, false).unwrap();
            assert_eq!((resumed.key.is_some(), resumed.ranges == ranges), (goes_on, goes_on));
        }

        let other = TableSchema::new(TableName::new("d", "u"), Vec::new(), Vec::new());
        for is_renamed in [false, true] {
            let mut state = CopyState::default();
            state.begin(&other.name, false);
            state.tables[0].guard_cursor(Some(&hidden(None)), &other, is_renamed).unwrap();
            state.tables[0].ranges = ranges.clone();
            assert_eq!(serde_json::json!(state).to_string().contains("private-key"), !is_renamed);
        }
    }
}
