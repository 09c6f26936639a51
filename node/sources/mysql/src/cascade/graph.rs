//! The graph holds the foreign keys whose actions can reach a captured table, as the server describes them now.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tailrace_change::{Error, ErrorKind, Result, TableName};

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

/// An id stands for a column's name, in any case.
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

/// This table is on either side of such a key.
#[derive(Debug, Default)]
pub struct GraphTable {
    pub is_captured: bool,
    /// The table is a child by the first keys, and a parent by the second. Both index [`ForeignKeyGraph::keys`].
    pub keys_to_parents: Vec<usize>,
    pub keys_from_children: Vec<usize>,
    /// All those keys use these columns. Text that does not compare by its bytes has its collation.
    pub columns: BTreeMap<ColumnId, Option<Collation>>,
}

/// The server hides this parent's own foreign keys from the account, so it may be any table's child.
#[derive(Debug)]
pub struct HiddenParent {
    pub name: TableName,
    /// A cascade through the parent may change these tables.
    pub descendants: BTreeSet<TableName>,
    /// An update may change these of them. It can never lead to a delete.
    pub reached_by_updates: BTreeSet<TableName>,
    /// The error names the missing grant.
    pub why: Error,
}

#[derive(Debug, Default)]
pub struct ForeignKeyGraph {
    pub keys: Vec<ForeignKey>,
    pub members: HashMap<TableName, GraphTable>,
    pub hidden_parents: Vec<HiddenParent>,
}

/// The fields are the child table, the constraint, the column, and the parent's database, table and column.
type KeyColumn = (String, String, String, String, String, String);

impl ForeignKeyGraph {
    pub async fn read(session: &mut Session, table_filter: &TableFilter) -> Result<Self> {
        let mut unread = databases(session, table_filter).await?;
        let mut read = BTreeSet::new();
        let mut all = Vec::new();
        let mut keys = Vec::<ForeignKey>::new();
        while !unread.is_empty() {
            for database in std::mem::take(&mut unread) {
                all.extend(keys_of(session, &database).await?);
                read.insert(database);
            }
            loop {
                let parents: BTreeSet<_> = keys.iter().map(|key| key.parent.clone()).collect();
                let count = keys.len();
                keys.extend(all.extract_if(.., |key| {
                    table_filter.contains(&key.child) || parents.contains(&key.child)
                }));
                if keys.len() == count {
                    break;
                }
            }
            unread.extend(
                keys.iter()
                    .map(|key| key.parent.database.clone())
                    .filter(|name| !read.contains(name)),
            );
        }
        if keys.is_empty() || logs_cascades(session).await? {
            return Ok(Default::default());
        }
        let mut graph = Self::of(keys, table_filter);
        graph.read_collations(session).await?;
        graph.find_hidden_parents(session).await?;
        Ok(graph)
    }

    async fn find_hidden_parents(&mut self, session: &mut Session) -> Result<()> {
        for (name, _) in self
            .members
            .iter()
            .filter(|(_, member)| !member.is_captured || member.keys_to_parents.is_empty())
        {
            if !is_denied(session, name).await? || !is_undescribed(session, name).await? {
                continue;
            }
            let descendants = self.descendants(name);
            let reached_by_updates = self.reached_from(name, &[false]);
            let cause = format!("the account may not read {name}, so it cannot tell which changes cascade through it");
            let fix = format!(
                "GRANT SELECT ON {} TO {};",
                quote_table(name),
                session.host.login.account()
            );
            let why = Error::new(ErrorKind::Blocked, cause, fix);
            self.hidden_parents.push(HiddenParent {
                name: name.clone(),
                descendants,
                reached_by_updates,
                why,
            });
        }
        self.hidden_parents.retain(|parent| !parent.descendants.is_empty());
        self.hidden_parents.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(())
    }

    pub fn keys_to_parents(&self, table: &TableName) -> &[usize] {
        self.members.get(table).map_or(&[], |member| &member.keys_to_parents)
    }

    pub fn keys_from_children(&self, table: &TableName) -> &[usize] {
        self.members.get(table).map_or(&[], |member| &member.keys_from_children)
    }

    /// This method returns the tables that a delete or a new key in this one may change.
    pub fn descendants(&self, table: &TableName) -> BTreeSet<TableName> {
        self.reached_from(table, &[true, false])
    }

    /// `changes` says of each kind of change whether it is a delete.
    fn reached_from(&self, table: &TableName, changes: &[bool]) -> BTreeSet<TableName> {
        let mut descendants = BTreeSet::new();
        for &key in self.keys_from_children(table) {
            let acting = changes
                .iter()
                .filter(|is_delete| self.keys[key].action(**is_delete) != Action::None);
            let reached = acting.flat_map(|is_delete| self.reach(key, *is_delete));
            descendants.extend(reached.map(|(index, _)| self.keys[index].child.clone()));
        }
        descendants
    }

    fn of(keys: Vec<ForeignKey>, table_filter: &TableFilter) -> Self {
        let mut members = HashMap::<TableName, GraphTable>::new();
        for (index, key) in keys.iter().enumerate() {
            let child = members.entry(key.child.clone()).or_default();
            child.keys_to_parents.push(index);
            child.columns.extend(key.columns.iter().map(|column| (*column, None)));
            let parent = members.entry(key.parent.clone()).or_default();
            parent.keys_from_children.push(index);
            parent
                .columns
                .extend(key.referenced.iter().map(|column| (*column, None)));
        }
        for (name, member) in &mut members {
            member.is_captured = table_filter.contains(name);
        }
        Self {
            keys,
            members,
            hidden_parents: Vec::new(),
        }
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
            let columns: Vec<(String, String, String, String)> = session.query_slow(DOING, &sql).await?;
            for (table, column, charset, name) in columns {
                found.insert(
                    (TableName::new(database, table), ColumnId::of(&column)),
                    Collation { charset, name },
                );
            }
        }
        for key in &self.keys {
            for (column, referenced) in key.columns.iter().zip(&key.referenced) {
                let Some(collation) = found.get(&(key.child.clone(), *column)) else {
                    continue;
                };
                for (table, column) in [(&key.child, column), (&key.parent, referenced)] {
                    let member = self.members.entry(table.clone()).or_default();
                    member.columns.insert(*column, Some(collation.clone()));
                }
            }
        }
        Ok(())
    }

    /// This method returns the table and all of its ancestors.
    pub fn ancestry<'a>(&'a self, table: &'a TableName) -> Vec<&'a TableName> {
        let mut ancestry = vec![table];
        let mut next = 0;
        while let Some(&child) = ancestry.get(next) {
            next += 1;
            for &index in self.keys_to_parents(child) {
                let parent = &self.keys[index].parent;
                if !ancestry.contains(&parent) {
                    ancestry.push(parent);
                }
            }
        }
        ancestry
    }

    /// This method returns every key that may act when this one does, itself first, each with whether its parent row is
    /// deleted.
    pub fn reach(&self, key: usize, is_delete: bool) -> Vec<(usize, bool)> {
        let mut reached = vec![(key, is_delete)];
        let mut next = 0;
        while let Some(&(index, is_delete)) = reached.get(next) {
            next += 1;
            let key = &self.keys[index];
            let deletes_child = is_delete && key.on_delete == Action::Cascade;
            for &below in self.keys_from_children(&key.child) {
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
    if let Some(named) = table_filter
        .patterns
        .include
        .iter()
        .map(|pattern| pattern.exact_database().map(str::to_owned))
        .collect()
    {
        return Ok(named);
    }
    Ok(list_databases(session)
        .await?
        .into_iter()
        .filter(|database| table_filter.touches(database))
        .collect())
}

/// From 9.6 on, MySQL carries out foreign keys above the engine and logs their rows.
async fn logs_cascades(session: &mut Session) -> Result<bool> {
    let sql = "SHOW VARIABLES LIKE 'innodb\\_native\\_foreign\\_keys'";
    let found: Vec<(String, String)> = session.query(DOING, sql).await?;
    Ok(found.iter().any(|(_, value)| value == "OFF"))
}

/// This function returns the keys of a database's tables that have an action.
async fn keys_of(session: &mut Session, database: &str) -> Result<Vec<ForeignKey>> {
    let literal = text_literal(database);
    let sql = format!(
        "SELECT TABLE_NAME, CONSTRAINT_NAME, COLUMN_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, \
         REFERENCED_COLUMN_NAME FROM information_schema.KEY_COLUMN_USAGE \
         WHERE TABLE_SCHEMA = {literal} AND REFERENCED_TABLE_NAME IS NOT NULL ORDER BY ORDINAL_POSITION"
    );
    let mut constraints = BTreeMap::<_, Vec<KeyColumn>>::new();
    for column in session.query_slow::<KeyColumn>(DOING, &sql).await? {
        constraints
            .entry((column.0.clone(), column.1.clone()))
            .or_default()
            .push(column);
    }
    if constraints.is_empty() {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT TABLE_NAME, CONSTRAINT_NAME, DELETE_RULE, UPDATE_RULE FROM information_schema.REFERENTIAL_CONSTRAINTS \
         WHERE CONSTRAINT_SCHEMA = {literal}"
    );
    let rules: Vec<(String, String, String, String)> = session.query_slow(DOING, &sql).await?;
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
    let sql = format!(
        "SET STATEMENT sql_mode = '', sql_quote_show_create = 1 FOR SHOW CREATE TABLE {}",
        quote_table(table)
    );
    // Children are read again before anything is sent, so a cascade that is wrongly assumed does no harm.
    let definition = match session.query::<(String, String)>(DOING, &sql).await {
        Ok(mut rows) => rows.pop().map(|(_, definition)| definition).unwrap_or_default(),
        Err(_) => return Ok([Action::Cascade; 2]),
    };
    let opening = format!("CONSTRAINT {} FOREIGN KEY", quote(constraint));
    let line = definition.lines().find(|line| line.trim_start().starts_with(&opening));
    let Some((_, rules)) = line.and_then(|line| line.rsplit_once(')')) else {
        return Ok([Action::Cascade; 2]);
    };
    Ok(["ON DELETE ", "ON UPDATE "].map(|event| {
        let rule = rules.split_once(event).map_or("", |(_, rest)| rest);
        ["CASCADE", "SET NULL"]
            .into_iter()
            .find(|name| rule.starts_with(name))
            .map_or(Action::None, Action::of_rule)
    }))
}
