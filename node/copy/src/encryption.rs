//! This module keeps hidden keys out of positions. A copy's cursor holds a key's values, and a position is stored in
//! the sink or the cluster and shown to operators.
//!
//! The cursor is encrypted with the pipeline's secret. Without one, or once that has changed, a restart copies the table
//! from its start.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::digest::{SHA256, digest};
use base64_simd::STANDARD;
use serde::Serializer;
use tailrace_change::{Result, TableSchema};
use tailrace_connector::HiddenKeys;

use crate::state::TableCopy;

/// A cipher has no key if the pipeline has no secret.
#[derive(Clone, PartialEq)]
pub struct CursorCipher(Option<Vec<u8>>);

impl std::fmt::Debug for CursorCipher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("CursorCipher")
    }
}

impl CursorCipher {
    fn new(hidden: &HiddenKeys) -> Result<Self> {
        let secret = hidden
            .secret
            .as_ref()
            .map(|secret| secret.reveal("format.hash.salt"))
            .transpose()?;
        // No published digest is this one, since those all start with the salt.
        let derive = |secret: String| {
            digest(&SHA256, format!("\0cursor\0{secret}").as_bytes())
                .as_ref()
                .to_vec()
        };
        Ok(Self(secret.map(derive)))
    }

    fn key(&self) -> Option<RandomizedNonceKey> {
        RandomizedNonceKey::new(&AES_256_GCM, self.0.as_ref()?).ok()
    }

    fn encrypt(&self, table: &TableCopy) -> Option<String> {
        let mut bytes = serde_json::to_vec(&(&table.key, &table.ranges)).ok()?;
        let nonce = self.key()?.seal_in_place_append_tag(Aad::empty(), &mut bytes).ok()?;
        Some(STANDARD.encode_to_string([&nonce.as_ref()[..], &bytes].concat()))
    }

    fn decrypt(&self, encrypted: &str, table: &mut TableCopy) -> Option<()> {
        let mut bytes = STANDARD.decode_to_vec(encrypted).ok()?;
        let (nonce, ciphertext) = bytes.split_at_mut_checked(NONCE_LEN)?;
        let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
        let plain = self.key()?.open_in_place(nonce, Aad::empty(), ciphertext).ok()?;
        (table.key, table.ranges) = serde_json::from_slice(plain).ok()?;
        Some(())
    }
}

impl TableCopy {
    /// This method decrypts a stored cursor. The cursor is stored encrypted from here on if the table's key is hidden,
    /// or may be so since it `is_renamed`.
    pub(crate) fn protect_cursor(
        &mut self,
        hidden: Option<&HiddenKeys>,
        table: &TableSchema,
        is_renamed: bool,
    ) -> Result<()> {
        let Some(hidden) = hidden else { return Ok(()) };
        if self.cipher.is_some() {
            return Ok(());
        }
        let is_hidden = is_renamed || (hidden.covers)(table);
        if is_hidden || self.encrypted.is_some() {
            let cipher = CursorCipher::new(hidden)?;
            if let Some(encrypted) = self.encrypted.take() {
                cipher.decrypt(&encrypted, self);
            }
            self.cipher = is_hidden.then_some(cipher);
        }
        Ok(())
    }
}

/// A release that does not encrypt cursors takes such a table for one that has not been looked at.
pub fn serialize<S: Serializer>(tables: &[TableCopy], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(tables.iter().map(|table| match &table.cipher {
        Some(cipher) => TableCopy {
            key: None,
            ranges: Vec::new(),
            encrypted: cipher.encrypt(table),
            ..table.clone()
        },
        None => table.clone(),
    }))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tailrace_change::TableName;
    use tailrace_settings::Secret;

    use super::*;
    use crate::{CopyState, KeyPart, KeyRange};

    #[test]
    fn a_hidden_cursor_is_stored_unreadable_and_opens_only_with_its_secret() {
        let hidden = |secret: Option<&str>| HiddenKeys {
            covers: Arc::new(|table| table.name.table == "t"),
            secret: secret.map(Secret::new),
        };
        let table = TableSchema::new(TableName::new("d", "t"), Vec::new(), Vec::new());
        let ranges = vec![KeyRange {
            after: Vec::new(),
            upto: vec![KeyPart::Plain("private-key".into())],
        }];
        for (first, second, goes_on) in [
            (Some("a"), Some("a"), true),
            (Some("a"), Some("b"), false),
            (None, None, false),
        ] {
            let mut state: CopyState = CopyState::default();
            state.begin(&table.name, false);
            state.tables[0]
                .protect_cursor(Some(&hidden(first)), &table, false)
                .unwrap();
            (state.tables[0].key, state.tables[0].ranges) = (Some("id".into()), ranges.clone());
            let stored = serde_json::json!(state).to_string();
            assert!(!stored.contains("private-key"), "{stored}");
            let mut resumed = serde_json::from_str::<CopyState>(&stored).unwrap().tables.remove(0);
            resumed.protect_cursor(Some(&hidden(second)), &table, false).unwrap();
            assert_eq!((resumed.key.is_some(), resumed.ranges == ranges), (goes_on, goes_on));
        }

        let other = TableSchema::new(TableName::new("d", "u"), Vec::new(), Vec::new());
        for is_renamed in [false, true] {
            let mut state: CopyState = CopyState::default();
            state.begin(&other.name, false);
            state.tables[0]
                .protect_cursor(Some(&hidden(None)), &other, is_renamed)
                .unwrap();
            state.tables[0].ranges = ranges.clone();
            assert_eq!(
                serde_json::json!(state).to_string().contains("private-key"),
                !is_renamed
            );
        }
    }
}
