//! A column that is declared anew needs no repair if it provably keeps every value, and each value keeps the form that
//! it has in a record.

use super::impact::AlterContext;
use super::structure::Field;
use crate::sql::ColumnType::{self, *};

/// A character takes at most this many bytes in any character set.
const WIDEST_CHARACTER: u64 = 4;

pub fn keeps_values(old: &Field, new: &Field, context: &AlterContext) -> bool {
    // Even a strict session gives a TIMESTAMP the present time in place of NULL.
    let refuses_nulls = context.is_strict() && !matches!(new.kind, Timestamp { .. });
    let fills_nulls = old.is_nullable && !new.is_nullable && !refuses_nulls;
    let numbers_rows = new.auto_increments && !old.auto_increments;
    let keeps_text = !new.kind.has_charset() || keeps_characters(old, new, context);
    !new.is_generated && !fills_nulls && !numbers_rows && keeps_text && keeps_type(old, new, context)
}

pub fn charset(collation: &str) -> &str {
    match collation.split('_').next() {
        Some("utf8") => "utf8mb3",
        charset => charset.unwrap_or_default(),
    }
}

fn has_same_charset(old: &Field, new: &Field) -> bool {
    old.collation.as_deref().map(charset) == new.collation.as_deref().map(charset)
}

fn keeps_characters(old: &Field, new: &Field, context: &AlterContext) -> bool {
    match new.collation.as_deref().map(charset) {
        _ if has_same_charset(old, new) => true,
        Some("utf8mb4") => true,
        // A strict session fails on a character that does not fit, and these give back the others unchanged.
        None | Some("utf8mb3" | "utf16" | "utf32" | "ucs2" | "latin1" | "ascii") => context.is_strict(),
        Some(_) => false,
    }
}

fn keeps_type(old: &Field, new: &Field, context: &AlterContext) -> bool {
    // A strict session fails on a number that does not fit. It still rounds, and cuts spaces off the end of text.
    let is_strict = context.is_strict();
    let is_u64 = |kind: &ColumnType| {
        *kind
            == Int {
                bytes: 8,
                unsigned: true,
            }
    };
    match (&old.kind, &new.kind) {
        (Unknown, _) => false,
        (from, to) if context.exact_unsigned_bigints && is_u64(from) != is_u64(to) => false,
        (
            Int { bytes, unsigned },
            Int {
                bytes: room,
                unsigned: is_unsigned,
            },
        ) => is_strict || unsigned == is_unsigned && room >= bytes || *unsigned && room > bytes,
        (
            Decimal {
                precision,
                scale,
                unsigned,
            },
            Decimal {
                precision: room,
                scale: kept,
                unsigned: is_unsigned,
            },
        ) => scale == kept && (is_strict || room >= precision && (*unsigned || !is_unsigned)),
        (Char { characters }, Char { characters: room }) => is_strict || room >= characters,
        (Char { .. }, _) if context.dialect.pads_chars => false,
        (Char { characters } | VarChar { characters }, VarChar { characters: room }) => room >= characters,
        (Char { characters } | VarChar { characters }, Text { bytes: room }) => {
            characters.saturating_mul(WIDEST_CHARACTER) <= *room || is_strict && characters <= room
        }
        (Text { bytes }, Text { bytes: room }) => {
            bytes * WIDEST_CHARACTER <= *room || bytes <= room && (is_strict || has_same_charset(old, new))
        }
        (Binary { bytes } | Bytes { bytes }, Bytes { bytes: room }) => room >= bytes,
        (Enum(labels), Enum(allowed)) => labels.iter().all(|label| allowed.contains(label)),
        // A value lists its members in the order of the declaration.
        (Set(labels), Set(allowed)) => allowed.starts_with(labels),
        (from, to) => from == to,
    }
}
