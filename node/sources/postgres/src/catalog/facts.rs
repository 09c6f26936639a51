//! Facts are what a task remembers of a table, to find out later what DDL has done to it.

use serde::{Deserialize, Serialize, Serializer};
use tailrace_change::{ColumnEdit, DataType, TableName};
use xxhash_rust::xxh3::xxh3_64;

use super::types::{self, NUMERIC, TEXT, VARCHAR};
use super::{Table, Types};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Membership {
    /// The stream has named the table, and the catalog has not been read since.
    Unknown,
    Never,
    Left,
    By(u32),
}

/// Facts are stored as arrays, since every checkpoint holds them. So the order of the fields is part of the format.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct TableFacts {
    pub name: TableName,
    pub oid: u32,
    pub membership: Membership,
    pub signature: u32,
    /// Each relation that holds rows comes with its file.
    pub files: Vec<(u32, u32)>,
    pub key: Vec<i16>,
    pub columns: Vec<ColumnFacts>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct ColumnFacts {
    /// The stream gives no number, so a column that only it has shown has 0.
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    /// It is 0 until the catalog has shown the column.
    pub version: u32,
    /// These are the count and the checksum of its type's [members](Types::members).
    pub members: (usize, u32),
}

impl Serialize for TableFacts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            name,
            oid,
            membership,
            signature,
            files,
            key,
            columns,
        } = self;
        (
            (&name.database, &name.table),
            oid,
            membership,
            signature,
            files,
            key,
            columns,
        )
            .serialize(serializer)
    }
}

impl Serialize for ColumnFacts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            number,
            name,
            type_oid,
            modifier,
            version,
            members,
        } = self;
        (number, name, type_oid, modifier, version, members).serialize(serializer)
    }
}

pub fn checksum(value: &(impl Serialize + ?Sized)) -> u32 {
    xxh3_64(serde_json::json!(value).to_string().as_bytes()) as u32
}

impl TableFacts {
    pub fn of(table: &Table, types: &Types) -> Self {
        let column = |column: &super::Column| ColumnFacts {
            number: column.number,
            name: column.name.clone(),
            type_oid: column.type_oid,
            modifier: column.modifier,
            version: column.version,
            members: match types.members(column.type_oid) {
                [] => (0, 0),
                members => (members.len(), checksum(members)),
            },
        };
        Self {
            name: table.name(),
            oid: table.relation.oid,
            membership: table
                .membership
                .as_ref()
                .map_or(Membership::Never, |text| Membership::By(checksum(text))),
            signature: checksum(&table.signature),
            files: table.leaves.iter().map(|leaf| (leaf.oid, leaf.file)).collect(),
            key: table.key.iter().map(|index| table.columns[*index].number).collect(),
            columns: table.columns.iter().map(column).collect(),
        }
    }
}

impl ColumnFacts {
    pub fn streamed(name: &str, type_oid: u32, modifier: i32) -> Self {
        Self {
            number: 0,
            name: name.into(),
            type_oid,
            modifier,
            version: 0,
            members: (0, 0),
        }
    }

    pub fn looks_like(&self, other: &Self) -> bool {
        self.name == other.name && self.type_oid == other.type_oid && self.modifier == other.modifier
    }

    /// This method says whether values that the server has not rewritten are written otherwise in the new type.
    pub fn changes_form(&self, new: &Self) -> bool {
        let are_all = |oids: &[u32]| oids.contains(&self.type_oid) && oids.contains(&new.type_oid);
        let scale = |column: &Self| match types::numeric(column.modifier) {
            DataType::Decimal { scale, .. } => Some(scale),
            _ => None,
        };
        let is_wider = are_all(&[TEXT, VARCHAR]) || are_all(&[NUMERIC]) && scale(self) == scale(new);
        (self.type_oid, self.modifier) != (new.type_oid, new.modifier) && !is_wider
    }

    pub fn has_other_members(&self, types: &Types) -> bool {
        let (count, known) = self.members;
        count > 0
            && types
                .members(self.type_oid)
                .get(..count)
                .is_none_or(|members| checksum(members) != known)
    }
}

/// This is what has become of a table's columns.
pub struct ColumnChanges<'a> {
    pub edits: Vec<ColumnEdit>,
    /// Each new column comes with the old one that it continues.
    pub origins: Vec<Option<&'a ColumnFacts>>,
    /// Without numbers a rename looks like a drop and an add. Each of the second names may hold the values of any of
    /// the first.
    pub doubt: Option<(Vec<String>, Vec<String>)>,
}

pub fn compare<'a>(old: &'a [ColumnFacts], new: &[ColumnFacts]) -> ColumnChanges<'a> {
    let are_numbered = |was: &ColumnFacts, now: &ColumnFacts| was.number != 0 && now.number != 0;
    let continues = |was: &ColumnFacts, now: &ColumnFacts| {
        if are_numbered(was, now) {
            was.number == now.number
        } else {
            was.name == now.name
        }
    };
    let mut origins = Vec::<Option<&ColumnFacts>>::new();
    for now in new {
        let is_taken = |was: &&ColumnFacts| origins.iter().flatten().any(|taken| taken.name == was.name);
        origins.push(old.iter().find(|was| continues(was, now) && !is_taken(was)));
    }
    let is_kept = |was: &&ColumnFacts| origins.iter().flatten().any(|kept| kept.name == was.name);
    let mut edits = Vec::from_iter(
        old.iter()
            .filter(|was| !is_kept(was))
            .map(|was| ColumnEdit::Dropped(was.name.clone())),
    );
    for (now, origin) in new.iter().zip(&origins) {
        match origin {
            None => edits.push(ColumnEdit::Added(now.name.clone())),
            Some(was) if was.name != now.name => edits.push(ColumnEdit::Renamed {
                from: was.name.clone(),
                to: now.name.clone(),
            }),
            Some(_) => {}
        }
    }
    // Columns never change their order, and new ones come last. So those before the first difference are certain.
    let certain = old
        .iter()
        .zip(new)
        .take_while(|(was, now)| was.name == now.name)
        .count();
    let (old_rest, new_rest) = (&old[certain..], &new[certain..]);
    let is_numbered = old_rest.iter().chain(new_rest).all(|column| column.number != 0);
    let names = |columns: &[ColumnFacts]| Vec::from_iter(columns.iter().map(|column| column.name.clone()));
    let doubt =
        (!is_numbered && !old_rest.is_empty() && !new_rest.is_empty()).then(|| (names(old_rest), names(new_rest)));
    ColumnChanges { edits, origins, doubt }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn columns(list: &[(i16, &str)]) -> Vec<ColumnFacts> {
        let column = |&(number, name): &(i16, &str)| ColumnFacts {
            number,
            ..ColumnFacts::streamed(name, TEXT, -1)
        };
        list.iter().map(column).collect()
    }

    #[test]
    fn numbers_tell_a_rename_from_a_drop_and_an_add() {
        let old = columns(&[(1, "id"), (2, "a")]);
        let renamed = compare(&old, &columns(&[(1, "id"), (2, "b")]));
        assert_eq!(
            renamed.edits,
            [ColumnEdit::Renamed {
                from: "a".into(),
                to: "b".into()
            }]
        );
        let replaced = compare(&old, &columns(&[(1, "id"), (3, "a")]));
        assert_eq!(
            replaced.edits,
            [ColumnEdit::Dropped("a".into()), ColumnEdit::Added("a".into())]
        );
        assert!(renamed.doubt.is_none() && replaced.doubt.is_none());
    }

    #[test]
    fn without_numbers_only_an_added_or_a_dropped_last_column_is_certain() {
        let old = columns(&[(1, "id"), (2, "a"), (3, "b")]);
        let doubt =
            |names: &[&str]| compare(&old, &columns(&Vec::from_iter(names.iter().map(|name| (0, *name))))).doubt;
        assert_eq!(doubt(&["id", "a", "b", "c"]), None);
        assert_eq!(doubt(&["id", "a"]), None);
        assert_eq!(
            doubt(&["id", "b", "a"]),
            Some((vec!["a".into(), "b".into()], vec!["b".into(), "a".into()]))
        );
    }
}
