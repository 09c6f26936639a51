//! The foreign keys whose actions can reach a captured table, as the server describes them now.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tailrace_change::{Error, Result, TableName};

use crate::server::{Session, is_denied, is_undescribed, list_databases};
use crate::sql::{quote, quote_table, text_literal};
use crate::table_filter::TableFilter;

const DOING: &str = "read its foreign keys";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    None,
    Cascade,
    SetNull,
}

impl Action {
    fn of_rule(rule: &str) -> Self {
        match rule {
            "CASCADE" => Self::Cascade,
            "SET NULL" => Self::SetNull,
            _ => Self::None,
        }
    }
}

/// A column's name, in any case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ColumnId(pub u32);

impl ColumnId {
    pub fn of(name: &str) -> Self {
        Self(crc32fast::hash(name.to_lowercase().as_bytes()))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ForeignKey {
    pub child: TableName,
    pub columns: Vec<ColumnId>,
    pub parent: TableName,
    pub referenced: Vec<ColumnId>,
    pub on_delete: Action,
    pub on_update: Action,
}

impl ForeignKey {
    pub fn action(&self, is_delete: bool) -> Action {
        if is_delete { self.on_delete } else { self.on_update }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Collation {
    pub charset: String,
    pub name: String,
}

/// A table on either side of such a key.
#[derive(Debug, Default)]
pub struct Member {
    pub is_captured: bool,
    /// The keys by which it is a child, and those by which it is a parent, as indexes into [`Family::keys`].
    pub upward: Vec<usize>,
    pub downward: Vec<usize>,
    /// The columns of all those keys. Text that does not compare by its bytes has its collation.
    pub columns: BTreeMap<ColumnId, Option<Collation>>,
}

/// A parent whose own foreign keys the server hides from the account, so that it may be any table's child.
#[derive(Debug)]
pub struct HiddenParent {
    pub name: TableName,
    /// The tables that a cascade through it may change.
    pub descendants: BTreeSet<TableName>,
    /// Those of them that an update may change, which can never lead to a delete.
    pub reached_by_updates: BTreeSet<TableName>,
    /// It names the missing grant.
    pub why: Error,
}

#[derive(Debug, Default)]
pub struct Family {
    pub keys: Vec<ForeignKey>,
    pub members: HashMap<TableName, Member>,
    pub hidden_parents: Vec<HiddenParent>,
}

/// Child table, constraint, column, parent's database, parent table, parent's column.
type KeyColumn = (String, String, String, String, String, String);

impl Family {
    pub async fn read(session: &mut Session, table_filter: &TableFilter) -> Result<Self> {
        let mut unread = databases(session, table_filter).await?;
        let (mut read, mut all, mut keys) = (BTreeSet::new(), Vec::new(), Vec::<ForeignKey>::new());
        while !unread.is_empty() {
            for database in std::mem::take(&mut unread) {
                all.extend(keys_of(session, &database).await?);
                read.insert(database);
            }
            loop {
                let parents: BTreeSet<_> = keys.iter().map(|key| key.parent.clone()).collect();
                let count = keys.len();
                keys.extend(
                    all.extract_if(.., |key| table_filter.contains(&key.child) || parents.contains(&key.child)),
                );
                if keys.len() == count {
                    break;
                }
            }
            unread.extend(keys.iter().map(|key| key.parent.database.clone()).filter(|name| !read.contains(name)));
        }
        if keys.is_empty() || logs_cascades(session).await? {
            return Ok(Default::default());
        }
        let mut family = Self::of(keys, table_filter);
        family.read_collations(session).await?;
        family.find_hidden_parents(session).await?;
        Ok(family)
    }

    async fn find_hidden_parents(&mut self, session: &mut Session) -> Result<()> {
        for (name, _) in self.members.iter().filter(|(_, member)| !member.is_captured || member.upward.is_empty()) {
            if !is_denied(session, name).await? || !is_undescribed(session, name).await? {
                continue;
            }
            let (descendants, reached_by_updates) = (self.descendants(name), self.reached_from(name, &[false]));
            let cause = format!("the account may not read {name}, so it cannot tell which changes cascade through it");
            let fix = format!("GRANT SELECT ON {} TO {};", quote_table(name), session.host.login.account());
            let why = Error::passing(cause, fix);
            self.hidden_parents.push(HiddenParent { name: name.clone(), descendants, reached_by_updates, why });
        }
        self.hidden_parents.retain(|parent| !parent.descendants.is_empty());
        self.hidden_parents.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(())
    }

    /// Returns the tables that a delete or a new key in this one may change.
    pub fn descendants(&self, table: &TableName) -> BTreeSet<TableName> {
        self.reached_from(table, &[true, false])
    }

    /// `changes` says of each kind of change whether it is a delete.
    fn reached_from(&self, table: &TableName, changes: &[bool]) -> BTreeSet<TableName> {
        let mut descendants = BTreeSet::new();
        for &key in self.members.get(table).map_or(&[][..], |member| &member.downward) {
            let acting = changes.iter().filter(|is_delete| self.keys[key].action(**is_delete) != Action::None);
            let reached = acting.flat_map(|is_delete| self.reach(key, *is_delete));
            descendants.extend(reached.map(|(index, _)| self.keys[index].child.clone()));
        }
        descendants
    }

    fn of(keys: Vec<ForeignKey>, table_filter: &TableFilter) -> Self {
        let mut members = HashMap::<TableName, Member>::new();
        for (index, key) in keys.iter().enumerate() {
            let child = members.entry(key.child.clone()).or_default();
            child.upward.push(index);
            child.columns.extend(key.columns.iter().map(|column| (*column, None)));
            let parent = members.entry(key.parent.clone()).or_default();
            parent.downward.push(index);
            parent.columns.extend(key.referenced.iter().map(|column| (*column, None)));
        }
        members.iter_mut().for_each(|(name, member)| member.is_captured = table_filter.contains(name));
        Self { keys, members, hidden_parents: Vec::new() }
    }

    /// Both sides of a key have one collation, so the child's serves for a parent that may not be read.
    async fn read_collations(&mut self, session: &mut Session) -> Result<()> {
        let mut found = HashMap::new();
        for database in BTreeSet::from_iter(self.keys.iter().map(|key| &key.child.database)) {
            let sql = format!(
                "SELECT TABLE_NAME, COLUMN_NAME, CHARACTER_SET_NAME, COLLATION_NAME FROM information_schema.COLUMNS \
                 WHERE TABLE_SCHEMA = {} AND COLLATION_NAME NOT LIKE '%\\_bin'",
                text_literal(database)
            );
            let columns: Vec<(String, String, String, String)> = session.query_patiently(DOING, &sql).await?;
            for (table, column, charset, name) in columns {
                found.insert((TableName::new(database, table), ColumnId::of(&column)), Collation { charset, name });
            }
        }
        for key in &self.keys {
            for (column, referenced) in key.columns.iter().zip(&key.referenced) {
                let Some(collation) = found.get(&(key.child.clone(), *column)) else { continue };
                for (table, column) in [(&key.child, column), (&key.parent, referenced)] {
                    let member = self.members.entry(table.clone()).or_default();
                    member.columns.insert(*column, Some(collation.clone()));
                }
            }
        }
        Ok(())
    }

    /// Returns the table and all of its ancestors.
    pub fn lineage<'a>(&'a self, table: &'a TableName) -> Vec<&'a TableName> {
        let (mut lineage, mut next) = (vec![table], 0);
        while let Some(&child) = lineage.get(next) {
            next += 1;
            for &index in self.members.get(child).map_or(&[][..], |member| &member.upward) {
                let parent = &self.keys[index].parent;
                lineage.extend((!lineage.contains(&parent)).then_some(parent));
            }
        }
        lineage
    }

    /// Returns every key that may act when this one does, itself first, each with whether its parent row is deleted.
    pub fn reach(&self, key: usize, is_delete: bool) -> Vec<(usize, bool)> {
        let (mut reached, mut next) = (vec![(key, is_delete)], 0);
        while let Some(&(index, is_delete)) = reached.get(next) {
            next += 1;
            let key = &self.keys[index];
            let deletes_child = is_delete && key.on_delete == Action::Cascade;
            for &below in self.members.get(&key.child).map_or(&[][..], |child| &child.downward) {
                let lower = &self.keys[below];
                let is_hit = deletes_child || lower.referenced.iter().any(|column| key.columns.contains(column));
                if is_hit && lower.action(deletes_child) != Action::None && !reached.contains(&(below, deletes_child)) {
                    reached.push((below, deletes_child));
                }
            }
        }
        reached
    }
}

async fn databases(session: &mut Session, table_filter: &TableFilter) -> Result<BTreeSet<String>> {
    // A server with thousands of databases takes long to list them, and this runs whenever a task starts.
    if let Some(named) =
        table_filter.include.iter().map(|pattern| pattern.exact_database().map(str::to_owned)).collect()
    {
        return Ok(named);
    }
    Ok(list_databases(session).await?.into_iter().filter(|database| table_filter.touches(database)).collect())
}

/// From 9.6 on, MySQL carries out foreign keys above the engine and logs their rows.
async fn logs_cascades(session: &mut Session) -> Result<bool> {
    let sql = "SHOW VARIABLES LIKE 'innodb\\_native\\_foreign\\_keys'";
    let found: Vec<(String, String)> = session.query(DOING, sql).await?;
    Ok(found.iter().any(|(_, value)| value == "OFF"))
}

/// Returns the keys of a database's tables that have an action.
async fn keys_of(session: &mut Session, database: &str) -> Result<Vec<ForeignKey>> {
    let literal = text_literal(database);
    let sql = format!(
        "SELECT TABLE_NAME, CONSTRAINT_NAME, COLUMN_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, \
         REFERENCED_COLUMN_NAME FROM information_schema.KEY_COLUMN_USAGE \
         WHERE TABLE_SCHEMA = {literal} AND REFERENCED_TABLE_NAME IS NOT NULL ORDER BY ORDINAL_POSITION"
    );
    let mut constraints = BTreeMap::<_, Vec<KeyColumn>>::new();
    for column in session.query_patiently::<KeyColumn>(DOING, &sql).await? {
        constraints.entry((column.0.clone(), column.1.clone())).or_default().push(column);
    }
    if constraints.is_empty() {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT TABLE_NAME, CONSTRAINT_NAME, DELETE_RULE, UPDATE_RULE FROM information_schema.REFERENTIAL_CONSTRAINTS \
         WHERE CONSTRAINT_SCHEMA = {literal}"
    );
    let rules: Vec<(String, String, String, String)> = session.query_patiently(DOING, &sql).await?;
    let rules: HashMap<_, _> = (rules.into_iter())
        .map(|(table, name, delete, update)| ((table, name), [Action::of_rule(&delete), Action::of_rule(&update)]))
        .collect();
    let mut keys = Vec::new();
    for (name, columns) in constraints {
        let child = TableName::new(database, &name.0);
        let [on_delete, on_update] = match rules.get(&name) {
            Some(actions) => *actions,
            None => actions_in_definition(session, &child, &name.1).await?,
        };
        if on_delete != Action::None || on_update != Action::None {
            keys.push(ForeignKey {
                child,
                columns: columns.iter().map(|column| ColumnId::of(&column.2)).collect(),
                parent: TableName::new(&columns[0].3, &columns[0].4),
                referenced: columns.iter().map(|column| ColumnId::of(&column.5)).collect(),
                on_delete,
                on_update,
            });
        }
    }
    Ok(keys)
}

/// MariaDB lists a key's rules only to an account that may do more than read.
async fn actions_in_definition(session: &mut Session, table: &TableName, constraint: &str) -> Result<[Action; 2]> {
    let sql =
        format!("SET STATEMENT sql_mode = '', sql_quote_show_create = 1 FOR SHOW CREATE TABLE {}", quote_table(table));
    // Children are read again before anything is sent, so a cascade that is wrongly assumed does no harm.
    let definition = match session.query::<(String, String)>(DOING, &sql).await {
        Ok(mut rows) => rows.pop().map(|(_, definition)| definition).unwrap_or_default(),
        Err(_) => return Ok([Action::Cascade; 2]),
    };
    let opening = format!("CONSTRAINT {} FOREIGN KEY", quote(constraint));
    let line = definition.lines().find(|line| line.trim_start().starts_with(&opening));
    let Some((_, rules)) = line.and_then(|line| line.rsplit_once(')')) else { return Ok([Action::Cascade; 2]) };
    Ok(["ON DELETE ", "ON UPDATE "].map(|event| {
        let rule = rules.split_once(event).map_or("", |(_, rest)| rest);
        ["CASCADE", "SET NULL"].into_iter().find(|name| rule.starts_with(name)).map_or(Action::None, Action::of_rule)
    }))
}
