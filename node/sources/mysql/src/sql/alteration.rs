//! This module reads the clauses of `ALTER TABLE`, and the same parts of `CREATE TABLE`. Only what is known to be
//! harmless is passed over.

use super::column::{Declaration, inputs_of};
use super::cursor::Cursor;
use super::lexer::{Dialect, Lexer, Token};

/// The primary key has this name as an index. Like all names of indexes here, it is in lower case.
pub const PRIMARY: &str = "primary";
/// These engines keep the rows that they are given, and have no others.
const PLAIN_ENGINES: &[&str] = &["aria", "innodb", "myisam", "rocksdb", "tokudb"];
/// These engines show rows that were never written to the table.
const FOREIGN_ENGINES: &[&str] = &["connect", "federated", "merge", "mrg_myisam", "sphinx", "spider"];
/// Each of these takes one value.
const HARMLESS_OPTIONS: &[&str] = &[
    "ALGORITHM",
    "AUTOEXTEND_SIZE",
    "AUTO_INCREMENT",
    "AVG_ROW_LENGTH",
    "CHECKSUM",
    "COMMENT",
    "COMPRESSION",
    "DATA DIRECTORY",
    "DELAY_KEY_WRITE",
    "ENCRYPTED",
    "ENCRYPTION",
    "ENCRYPTION_KEY_ID",
    "ENGINE_ATTRIBUTE",
    "INDEX DIRECTORY",
    "KEY_BLOCK_SIZE",
    "LOCK",
    "MAX_ROWS",
    "MIN_ROWS",
    "PACK_KEYS",
    "PAGE_CHECKSUM",
    "PAGE_COMPRESSED",
    "PAGE_COMPRESSION_LEVEL",
    "ROW_FORMAT",
    "SECONDARY_ENGINE",
    "SECONDARY_ENGINE_ATTRIBUTE",
    "STATS_AUTO_RECALC",
    "STATS_PERSISTENT",
    "STATS_SAMPLE_PAGES",
    "STORAGE",
    "TABLESPACE",
    "TRANSACTIONAL",
];
const HARMLESS_CLAUSES: &[&str] = &[
    "ALTER",
    "DISABLE KEYS",
    "DROP CHECK",
    "DROP FOREIGN KEY",
    "DROP PERIOD FOR",
    "ENABLE KEYS",
    "FORCE",
    "SECONDARY_LOAD",
    "SECONDARY_UNLOAD",
    "WITH VALIDATION",
    "WITHOUT VALIDATION",
];
/// These run to the statement's end, commas and all.
const HARMLESS_ENDINGS: &[&str] = &[
    "ADD PARTITION",
    "ANALYZE PARTITION",
    "CHECK PARTITION",
    "COALESCE PARTITION",
    "OPTIMIZE PARTITION",
    "ORDER BY",
    "REBUILD PARTITION",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Index {
    /// The server chooses one if there is none.
    pub name: Option<String>,
    /// An expression stands here as an empty name.
    pub columns: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Clause {
    Add {
        column: Declaration,
        if_missing: bool,
    },
    Redeclare {
        from: String,
        column: Declaration,
    },
    Rename {
        from: String,
        to: String,
    },
    Drop(String),
    /// A column's default is now computed from these others.
    ComputeDefault {
        column: String,
        inputs: Vec<String>,
    },
    AddUnique(Index),
    DropIndex(String),
    RenameIndex {
        from: String,
        to: String,
    },
    /// The clause adds a check, a foreign key or a set of partitions that every row must fit.
    Constrain,
    DefaultCollation(String),
    Convert(String),
    RemovePartition,
    /// The clause may replace any row, or is not understood.
    Replace,
}

/// This function reads `ALTER TABLE`, `CREATE INDEX` or `DROP INDEX`.
pub fn read_alteration(text: &str, dialect: Dialect) -> Vec<Clause> {
    let tokens: Vec<_> = Lexer::new(text, dialect).collect();
    let mut reader = Reader {
        clauses: Vec::new(),
        dialect,
    };
    if reader.statement(Cursor(&tokens)).is_none() {
        reader.clauses.push(Clause::Replace);
    }
    reader.clauses
}

/// This holds what `CREATE TABLE` says beside the table's name.
pub struct Creation {
    pub if_missing: bool,
    /// The clauses make the table out of one with no columns. There are none if it is made like another, or not
    /// understood.
    pub clauses: Option<Vec<Clause>>,
    pub has_foreign_rows: bool,
}

impl Creation {
    pub fn read(text: &str, dialect: Dialect) -> Self {
        let tokens: Vec<_> = Lexer::new(text, dialect).collect();
        let mut rest = Cursor(&tokens);
        rest.until(|rest| rest.is_at(&["TABLE"]));
        rest.skip();
        let if_missing = rest.eat("IF NOT EXISTS");
        let elements = rest
            .name()
            .and_then(|_| rest.group())
            .filter(|elements| !elements.is_at(&["LIKE"]));
        let mut reader = Reader {
            clauses: Vec::new(),
            dialect,
        };
        let is_read = elements.and_then(|elements| elements.list().try_for_each(|element| reader.element(element)));
        let mut has_foreign_rows = false;
        while !rest.is_empty() {
            if let Some(collation) = collation(&mut rest) {
                reader.clauses.push(Clause::DefaultCollation(collation));
            } else if rest.eat("ENGINE") {
                has_foreign_rows |= rest.value().is_some_and(|engine| FOREIGN_ENGINES.contains(&&*engine));
            } else {
                rest.skip();
            }
        }
        Self {
            if_missing,
            clauses: is_read.map(|()| reader.clauses),
            has_foreign_rows,
        }
    }
}

struct Reader {
    clauses: Vec<Clause>,
    dialect: Dialect,
}

impl Reader {
    fn statement(&mut self, mut tokens: Cursor) -> Option<()> {
        tokens.until(|rest| rest.is_at(&["ALTER", "CREATE", "DROP"]));
        if tokens.eat("DROP INDEX") {
            tokens.eat("IF EXISTS");
            self.clauses.push(Clause::DropIndex(tokens.name()?.to_lowercase()));
            return Some(());
        } else if tokens.eat("CREATE") {
            return self.created_index(tokens);
        }
        if tokens.until(|rest| rest.is_at(&["TABLE"])).has("IGNORE") {
            self.clauses.push(Clause::Replace);
        }
        tokens.skip();
        tokens.eat("IF EXISTS");
        tokens.name()?;
        if tokens.eat("WAIT") {
            tokens.skip();
        }
        tokens.eat("NOWAIT");
        let mut clauses = tokens.until(|rest| {
            rest.starts_with("PARTITION BY")
                || rest.starts_with("REMOVE PARTITIONING")
                || rest.0 == [Token::Symbol(';')]
        });
        if tokens.eat("PARTITION BY") && !tokens.is_at(&["HASH", "KEY", "LINEAR"]) {
            self.clauses.push(Clause::Constrain);
        }
        while !clauses.is_empty() && !self.ending(clauses) {
            let clause = clauses.until(|mut rest| rest.eat_symbol(','));
            clauses.skip();
            if self.clause(clause).is_none() {
                self.clauses.push(Clause::Replace);
            }
        }
        Some(())
    }

    fn created_index(&mut self, mut tokens: Cursor) -> Option<()> {
        let replaces = tokens.eat("OR REPLACE");
        let is_unique = tokens.until(|rest| rest.is_at(&["INDEX"])).has("UNIQUE");
        tokens.skip();
        tokens.eat("IF NOT EXISTS");
        let name = tokens.name()?.to_lowercase();
        if replaces {
            self.clauses.push(Clause::DropIndex(name.clone()));
        }
        if is_unique {
            self.unique(Some(name), tokens)
        } else {
            Some(())
        }
    }

    /// This method returns whether the rest of the statement is one clause, which has then been read.
    fn ending(&mut self, mut tokens: Cursor) -> bool {
        if tokens.eat_any(&["DROP PARTITION", "TRUNCATE PARTITION", "CONVERT PARTITION"]) {
            self.clauses.push(Clause::RemovePartition);
        } else if tokens.eat("REORGANIZE PARTITION") {
            // New ranges must cover the old ones, but a list may leave a value out, and its rows then go in silence.
            if tokens.has("VALUES IN") {
                self.clauses.push(Clause::RemovePartition);
            }
        } else {
            return tokens.eat_any(HARMLESS_ENDINGS);
        }
        true
    }

    fn clause(&mut self, mut tokens: Cursor) -> Option<()> {
        let clause = if tokens.starts_with("ADD SYSTEM VERSIONING") || tokens.starts_with("DROP SYSTEM VERSIONING") {
            Clause::Replace
        } else if let Some(clause) = computed_default(tokens) {
            clause
        } else if tokens.eat_any(HARMLESS_CLAUSES) {
            return Some(());
        } else if tokens.eat("ADD") {
            return self.added(tokens);
        } else if tokens.eat("DROP PRIMARY KEY") {
            Clause::DropIndex(PRIMARY.into())
        } else if tokens.eat_any(&["DROP INDEX", "DROP KEY", "DROP CONSTRAINT"]) {
            Clause::DropIndex(existing_name(&mut tokens)?.to_lowercase())
        } else if tokens.eat_any(&["DROP COLUMN", "DROP"]) {
            let name = existing_name(&mut tokens)?;
            tokens.eat_any(&["RESTRICT", "CASCADE"]);
            tokens.is_empty().then_some(Clause::Drop(name))?
        } else if tokens.eat("RENAME COLUMN") {
            let from = existing_name(&mut tokens)?;
            tokens.require("TO")?;
            Clause::Rename {
                from,
                to: tokens.name()?,
            }
        } else if tokens.eat_any(&["RENAME INDEX", "RENAME KEY"]) {
            let from = existing_name(&mut tokens)?.to_lowercase();
            tokens.require("TO")?;
            Clause::RenameIndex {
                from,
                to: tokens.name()?.to_lowercase(),
            }
        } else if tokens.eat("RENAME") {
            // The table's new name is among the statement's effects.
            return Some(());
        } else if tokens.eat_any(&["MODIFY COLUMN", "MODIFY"]) {
            let from = existing_name(&mut tokens)?;
            Clause::Redeclare {
                column: Declaration::read(from.clone(), tokens, self.dialect),
                from,
            }
        } else if tokens.eat_any(&["CHANGE COLUMN", "CHANGE"]) {
            let (from, to) = (existing_name(&mut tokens)?, tokens.name()?);
            Clause::Redeclare {
                from,
                column: Declaration::read(to, tokens, self.dialect),
            }
        } else {
            return self.options(tokens);
        };
        self.clauses.push(clause);
        Some(())
    }

    fn options(&mut self, mut tokens: Cursor) -> Option<()> {
        while !tokens.is_empty() {
            if tokens.eat("CONVERT TO") {
                self.clauses.push(Clause::Convert(collation(&mut tokens)?));
            } else if let Some(collation) = collation(&mut tokens) {
                self.clauses.push(Clause::DefaultCollation(collation));
            } else if tokens.eat("ENGINE") {
                tokens
                    .value()
                    .filter(|engine| PLAIN_ENGINES.contains(&engine.as_str()))?;
            } else if tokens.eat_any(HARMLESS_OPTIONS) {
                tokens.value()?;
            } else {
                return None;
            }
        }
        Some(())
    }

    fn added(&mut self, mut tokens: Cursor) -> Option<()> {
        tokens.eat("COLUMN");
        let first = self.clauses.len();
        let may_exist = tokens.eat("IF NOT EXISTS");
        tokens
            .group()
            .unwrap_or(tokens)
            .list()
            .try_for_each(|element| self.element(element))?;
        for clause in &mut self.clauses[first..] {
            if let Clause::Add { if_missing, .. } = clause {
                *if_missing = may_exist;
            }
        }
        Some(())
    }

    /// This method reads a column, an index or a constraint.
    fn element(&mut self, mut tokens: Cursor) -> Option<()> {
        let mut constraint = None;
        if tokens.eat("CONSTRAINT") {
            tokens.eat("IF NOT EXISTS");
            constraint = tokens
                .until(|rest| rest.is_at(&["CHECK", "FOREIGN", "PRIMARY", "UNIQUE"]))
                .name();
        }
        if tokens.eat("PRIMARY KEY") {
            return self.unique(Some(PRIMARY.into()), tokens);
        } else if tokens.eat_any(&["UNIQUE INDEX", "UNIQUE KEY", "UNIQUE"]) {
            tokens.eat("IF NOT EXISTS");
            let name = if tokens.is_at(&["USING"]) { None } else { tokens.name() };
            return self.unique(name.or(constraint).map(|name| name.to_lowercase()), tokens);
        } else if tokens.eat_any(&["CHECK", "FOREIGN KEY"]) {
            self.clauses.push(Clause::Constrain);
        } else if !tokens.eat_any(&["INDEX", "KEY", "FULLTEXT", "SPATIAL", "VECTOR INDEX", "PERIOD FOR"]) {
            let column = Declaration::read(tokens.name()?, tokens, self.dialect);
            self.clauses.push(Clause::Add {
                column,
                if_missing: false,
            });
        }
        Some(())
    }

    fn unique(&mut self, name: Option<String>, mut tokens: Cursor) -> Option<()> {
        tokens.until(|mut rest| rest.eat_symbol('('));
        let columns = tokens
            .group()?
            .list()
            .map(|mut part| part.name().unwrap_or_default())
            .collect();
        self.clauses.push(Clause::AddUnique(Index { name, columns }));
        Some(())
    }
}

fn computed_default(mut tokens: Cursor) -> Option<Clause> {
    tokens.require("ALTER")?;
    tokens.eat("COLUMN");
    let column = existing_name(&mut tokens)?;
    tokens.require("SET DEFAULT")?;
    let inputs = inputs_of(tokens);
    if inputs.is_empty() {
        None
    } else {
        Some(Clause::ComputeDefault { column, inputs })
    }
}

fn existing_name(tokens: &mut Cursor) -> Option<String> {
    tokens.eat("IF EXISTS");
    tokens.name()
}

/// This function takes a character set, a collation or both, and gives the more exact.
fn collation(tokens: &mut Cursor) -> Option<String> {
    const CHARSET: &[&str] = &[
        "DEFAULT CHARACTER SET",
        "DEFAULT CHARSET",
        "CHARACTER SET",
        "CHAR SET",
        "CHARSET",
    ];
    let charset = if tokens.eat_any(CHARSET) { tokens.value() } else { None };
    let collation = if tokens.eat_any(&["DEFAULT COLLATE", "COLLATE"]) {
        tokens.value()
    } else {
        None
    };
    collation.or(charset)
}
