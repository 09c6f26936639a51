//! This module finds out what a logged statement means for the stream. Rows are decoded from table maps, so only a
//! statement's first words and the names in it matter, and one that is not understood can garble nothing.

use std::iter::Peekable;

use tailrace_change::TableName;

use super::lexer::{Dialect, Lexer, Token};

/// This limit bounds the memory for a statement's names. It is far more than a server accepts in a join.
const MAX_NAMES: usize = 100_000;
/// Statements that start with one of these change no table's rows or keys.
const HARMLESS_VERBS: &[&str] = &[
    "ANALYZE",
    "FLUSH",
    "GRANT",
    "INSTALL",
    "OPTIMIZE",
    "RELEASE",
    "REVOKE",
    "SET",
    "UNINSTALL",
    "XA",
];
/// Neither do those that create, alter, rename or drop one of these.
const HARMLESS_OBJECTS: &[&str] = &[
    "DATABASE",
    "EVENT",
    "FUNCTION",
    "INSTANCE",
    "LIBRARY",
    "LOGFILE",
    "PACKAGE",
    "PROCEDURE",
    "REFERENCE",
    "RESOURCE",
    "ROLE",
    "SCHEMA",
    "SEQUENCE",
    "SERVER",
    "TABLESPACE",
    "TEMPORARY",
    "TRIGGER",
    "USER",
    "VIEW",
];

#[derive(Debug, PartialEq, Eq)]
pub enum Statement {
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    XaStart,
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    /// A statement changed rows and was logged without row events. These names may be its tables.
    Writes(Vec<TableName>),
    /// A stored function in this database changed rows, and was logged the same way.
    Call(String),
    Ddl(Vec<Effect>),
    Trigger(Trigger),
    CreatedView(TableName),
    /// The statement is not understood, and may have done anything to the tables that have these names.
    Unknown(Vec<TableName>),
    Other,
}

/// A trigger is named like a table of its database.
#[derive(Debug, PartialEq, Eq)]
pub enum Trigger {
    Created {
        name: TableName,
        table: TableName,
        body_names: Vec<TableName>,
    },
    Dropped(TableName),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    Created(TableName),
    Altered(TableName),
    Truncated(TableName),
    Dropped(TableName),
    DroppedDatabase(String),
    Renamed {
        from: TableName,
        to: TableName,
    },
    /// Rows came or went without row events, as when a partition is exchanged with the table.
    RowsSwapped(TableName),
}

impl Effect {
    /// This method returns the tables that it names.
    pub fn tables(&self) -> Vec<&TableName> {
        match self {
            Self::Renamed { from, to } => vec![from, to],
            Self::Created(name)
            | Self::Altered(name)
            | Self::Truncated(name)
            | Self::Dropped(name)
            | Self::RowsSwapped(name) => vec![name],
            Self::DroppedDatabase(_) => Vec::new(),
        }
    }
}

impl Statement {
    /// `database` is the session's. `fold_names` says that the server stores table names in lower case.
    pub fn read(text: &str, database: &str, dialect: Dialect, fold_names: bool) -> Self {
        // The server writes these itself, always in one form.
        let xid = |prefix| {
            text.strip_prefix(prefix)
                .map(|xid: &str| xid.trim().to_ascii_lowercase())
        };
        let xa = xid("XA END ")
            .map(Self::XaEnd)
            .or_else(|| xid("XA COMMIT ").map(Self::XaCommit));
        xa.or_else(|| xid("XA ROLLBACK ").map(Self::XaRollback))
            .unwrap_or_else(|| {
                let reader = || Reader {
                    tokens: Lexer::new(text, dialect).peekable(),
                    database,
                    fold_names,
                };
                reader()
                    .statement()
                    .unwrap_or_else(|| Self::Unknown(reader().names_until(&[])))
            })
    }

    /// This function returns the table after `LIKE` in a `CREATE TABLE`.
    pub fn model(text: &str, database: &str, dialect: Dialect, fold_names: bool) -> Option<TableName> {
        let mut reader = Reader {
            tokens: Lexer::new(text, dialect).peekable(),
            database,
            fold_names,
        };
        while reader.next_keyword()? != "TABLE" {}
        reader.skip(&["IF", "NOT", "EXISTS"]);
        reader.table()?;
        reader.tokens.next_if_eq(&Token::Symbol('('));
        if reader.eat("LIKE") { reader.table() } else { None }
    }
}

struct Reader<'a> {
    tokens: Peekable<Lexer<'a>>,
    database: &'a str,
    fold_names: bool,
}

impl Reader<'_> {
    fn statement(&mut self) -> Option<Statement> {
        if self.tokens.peek().is_none() {
            return Some(Statement::Other);
        }
        let mut first = self.keyword()?;
        if first == "SET" && self.eat("STATEMENT") {
            while !self.eat("FOR") {
                self.tokens.next()?;
            }
            first = self.keyword()?;
        }
        Some(match first.as_str() {
            "BEGIN" => Statement::Begin,
            "COMMIT" => Statement::Commit,
            "ROLLBACK" if self.eat("TO") => Statement::RollbackTo(self.name()?.to_lowercase()),
            "ROLLBACK" => Statement::Rollback,
            "SAVEPOINT" => Statement::Savepoint(self.name()?.to_lowercase()),
            "XA" if self.eat("START") => Statement::XaStart,
            "INSERT" | "REPLACE" => {
                self.skip(&["LOW_PRIORITY", "DELAYED", "HIGH_PRIORITY", "IGNORE", "INTO"]);
                Statement::Writes(vec![self.table()?])
            }
            "UPDATE" | "DELETE" => Statement::Writes(self.names_until(&["SET", "WHERE", "ORDER", "LIMIT"])),
            "WITH" => Statement::Writes(self.names_until(&[])),
            "LOAD" => {
                while self.next_keyword()? != "TABLE" {}
                Statement::Writes(vec![self.table()?])
            }
            "SELECT" | "DO" => Statement::Call(self.table()?.database),
            "TRUNCATE" => {
                self.eat("TABLE");
                Statement::Ddl(vec![Effect::Truncated(self.table()?)])
            }
            "CREATE" => self.create()?,
            "ALTER" => self.alter()?,
            "DROP" => self.drop_objects()?,
            "RENAME" => self.rename()?,
            "REPAIR" => {
                self.skip(&["NO_WRITE_TO_BINLOG", "LOCAL"]);
                if !self.eat_table() {
                    return self.other_object();
                }
                Statement::Ddl(self.list(|reader| reader.table().map(Effect::RowsSwapped))?)
            }
            verb if HARMLESS_VERBS.contains(&verb) => Statement::Other,
            _ => return None,
        })
    }

    fn create(&mut self) -> Option<Statement> {
        let replaces = self.eat("OR") && self.eat("REPLACE");
        self.skip(&["UNIQUE", "FULLTEXT", "SPATIAL", "VECTOR"]);
        if self.eat("INDEX") {
            return self.index_table();
        } else if replaces && (self.eat("DATABASE") || self.eat("SCHEMA")) {
            return Some(Statement::Ddl(vec![self.dropped_database()?]));
        } else if !self.eat("TABLE") {
            return self.created_object();
        }
        self.skip(&["IF", "NOT", "EXISTS"]);
        let table = self.table()?;
        while let Some(word) = self.next_keyword() {
            if word == "SELECT" || word == "TABLE" || word == "VALUES" && self.eat("ROW") {
                return Some(Statement::Writes(vec![table]));
            }
        }
        let mut effects = Vec::new();
        if replaces {
            effects.push(Effect::Dropped(table.clone()));
        }
        effects.push(Effect::Created(table));
        Some(Statement::Ddl(effects))
    }

    /// This method reads past what may come before a harmless object's kind, such as its definer, and returns the kind.
    fn object_kind(&mut self) -> Option<String> {
        loop {
            let word = self
                .next_keyword()
                .filter(|word| !["TABLE", "TABLES", "INDEX"].contains(&word.as_str()))?;
            if HARMLESS_OBJECTS.contains(&word.as_str()) {
                return Some(word);
            }
        }
    }

    fn other_object(&mut self) -> Option<Statement> {
        self.object_kind().map(|_| Statement::Other)
    }

    fn created_object(&mut self) -> Option<Statement> {
        let kind = self.object_kind()?;
        self.skip(&["IF", "NOT", "EXISTS"]);
        let created = match kind.as_str() {
            "TRIGGER" => self.created_trigger().map(Statement::Trigger),
            "VIEW" | "SEQUENCE" => self.table().map(Statement::CreatedView),
            _ => None,
        };
        created.or(Some(Statement::Other))
    }

    fn created_trigger(&mut self) -> Option<Trigger> {
        let name = self.table()?.table;
        while self.next_keyword()? != "ON" {}
        let table = self.table()?;
        Some(Trigger::Created {
            name: TableName::new(&table.database, name),
            table,
            body_names: self.names_until(&[]),
        })
    }

    fn alter(&mut self) -> Option<Statement> {
        self.skip(&["ONLINE", "IGNORE"]);
        if !self.eat("TABLE") {
            return self.other_object();
        }
        self.skip(&["IF", "EXISTS"]);
        let table = self.table()?;
        let mut effects = vec![Effect::Altered(table.clone())];
        let mut renamed = None;
        while let Some(word) = self.next_keyword() {
            match word.as_str() {
                "RENAME" if !(self.eat("COLUMN") || self.eat("INDEX") || self.eat("KEY")) => {
                    self.skip(&["TO", "AS"]);
                    self.tokens.next_if_eq(&Token::Symbol('='));
                    renamed = Some(self.table()?);
                }
                "WITH" if self.eat("TABLE") => effects.push(Effect::RowsSwapped(self.table()?)),
                "CONVERT" if self.eat("TABLE") => effects.push(Effect::Dropped(self.table()?)),
                "TO" if self.eat("TABLE") => effects.push(Effect::RowsSwapped(self.table()?)),
                _ => {}
            }
        }
        if let Some(to) = renamed
            && to != table
        {
            effects.push(Effect::Renamed { from: table, to });
        }
        Some(Statement::Ddl(effects))
    }

    fn drop_objects(&mut self) -> Option<Statement> {
        if self.eat_table() {
            return self
                .list(|reader| reader.table().map(Effect::Dropped))
                .map(Statement::Ddl);
        } else if self.eat("INDEX") {
            return self.index_table();
        }
        let is_trigger = self.eat("TRIGGER");
        if !(is_trigger || self.eat("DATABASE") || self.eat("SCHEMA")) {
            return self.other_object();
        }
        self.skip(&["IF", "EXISTS"]);
        Some(match is_trigger {
            true => Statement::Trigger(Trigger::Dropped(self.table()?)),
            false => Statement::Ddl(vec![self.dropped_database()?]),
        })
    }

    fn eat_table(&mut self) -> bool {
        let is_table = self.eat("TABLE") || self.eat("TABLES");
        if is_table {
            self.skip(&["IF", "EXISTS"]);
        }
        is_table
    }

    fn dropped_database(&mut self) -> Option<Effect> {
        self.name().map(|name| Effect::DroppedDatabase(self.fold(name)))
    }

    /// A unique index may become the table's key.
    fn index_table(&mut self) -> Option<Statement> {
        while self.next_keyword()? != "ON" {}
        Some(Statement::Ddl(vec![Effect::Altered(self.table()?)]))
    }

    fn rename(&mut self) -> Option<Statement> {
        if !self.eat_table() {
            return self.other_object();
        }
        let effects = self.list(|reader| {
            let from = reader.table()?;
            while reader.next_keyword()? != "TO" {}
            Some(Effect::Renamed {
                from,
                to: reader.table()?,
            })
        });
        effects.map(Statement::Ddl)
    }

    fn list(&mut self, item: impl Fn(&mut Self) -> Option<Effect>) -> Option<Vec<Effect>> {
        let mut effects = vec![item(self)?];
        while effects.len() < MAX_NAMES && self.tokens.next_if_eq(&Token::Symbol(',')).is_some() {
            effects.push(item(self)?);
        }
        Some(effects)
    }

    fn names_until(&mut self, ends: &[&str]) -> Vec<TableName> {
        const NOT_TABLES: &[&str] = &[
            "LOW_PRIORITY",
            "QUICK",
            "IGNORE",
            "FROM",
            "USING",
            "INNER",
            "LEFT",
            "JOIN",
            "ON",
            "AS",
        ];
        let (mut names, mut depth) = (Vec::new(), 0i64);
        loop {
            self.skip(NOT_TABLES);
            if names.len() >= MAX_NAMES || depth == 0 && ends.iter().any(|end| self.eat(end)) {
                return names;
            }
            match self.table() {
                Some(name) => names.push(name),
                None => match self.tokens.next() {
                    Some(Token::Symbol('(')) => depth += 1,
                    Some(Token::Symbol(')')) => depth -= 1,
                    Some(_) => {}
                    None => return names,
                },
            }
        }
    }

    fn table(&mut self) -> Option<TableName> {
        let first = self.name()?;
        let second = self.tokens.next_if_eq(&Token::Symbol('.')).and_then(|_| self.name());
        Some(match second {
            Some(table) => TableName::new(self.fold(first), self.fold(table)),
            None => TableName::new(self.fold(self.database.into()), self.fold(first)),
        })
    }

    fn fold(&self, name: String) -> String {
        if self.fold_names { name.to_lowercase() } else { name }
    }

    fn name(&mut self) -> Option<String> {
        match self
            .tokens
            .next_if(|token| matches!(token, Token::Word(_) | Token::QuotedName(_)))?
        {
            Token::Word(word) => Some(word.to_owned()),
            Token::QuotedName(name) => Some(name.into_owned()),
            _ => None,
        }
    }

    fn keyword(&mut self) -> Option<String> {
        if let Token::Word(word) = self.tokens.next()? {
            Some(word.to_ascii_uppercase())
        } else {
            None
        }
    }

    fn next_keyword(&mut self) -> Option<String> {
        self.tokens.find_map(|token| {
            if let Token::Word(word) = token {
                Some(word.to_ascii_uppercase())
            } else {
                None
            }
        })
    }

    fn eat(&mut self, keyword: &str) -> bool {
        self.tokens
            .next_if(|token| matches!(token, Token::Word(word) if word.eq_ignore_ascii_case(keyword)))
            .is_some()
    }

    fn skip(&mut self, keywords: &[&str]) {
        while keywords.iter().any(|keyword| self.eat(keyword)) {}
    }
}

#[cfg(test)]
mod tests {
    use super::Effect::*;
    use super::*;

    fn read(text: &str) -> Statement {
        Statement::read(text, "d", Dialect::default(), false)
    }

    fn t(table: &str) -> TableName {
        TableName::new("d", table)
    }

    #[test]
    fn ddl_yields_its_effects() {
        let renamed = |from, to| Renamed {
            from: t(from),
            to: t(to),
        };
        let cases = [
            ("/* app */ truncate `a``b`", vec![Truncated(t("a`b"))]),
            (
                "DROP TABLE IF EXISTS `a`,`e`.`b` /* generated by server */",
                vec![Dropped(t("a")), Dropped(TableName::new("e", "b"))],
            ),
            (
                "rename /* gh-ost */ table d.t to _t_del, _t_gho TO t",
                vec![renamed("t", "_t_del"), renamed("_t_gho", "t")],
            ),
            (
                "SET STATEMENT lock_wait_timeout=3 FOR ALTER TABLE t ADD z INT",
                vec![Altered(t("t"))],
            ),
            (
                "ALTER TABLE t RENAME COLUMN a TO b, COMMENT 'it\\'s DROP PARTITION' -- RENAME x",
                vec![Altered(t("t"))],
            ),
            (
                "ALTER TABLE t /*!50100 RENAME AS u */",
                vec![Altered(t("t")), renamed("t", "u")],
            ),
            (
                "ALTER TABLE t EXCHANGE PARTITION p WITH TABLE u",
                vec![Altered(t("t")), RowsSwapped(t("u"))],
            ),
            (
                "CREATE OR REPLACE TABLE c (p INT)",
                vec![Dropped(t("c")), Created(t("c"))],
            ),
            ("CREATE UNIQUE INDEX `on` ON t (a)", vec![Altered(t("t"))]),
            (
                "ALTER TABLE t CONVERT TABLE u TO PARTITION p VALUES IN (1)",
                vec![Altered(t("t")), Dropped(t("u"))],
            ),
            (
                "ALTER TABLE t CONVERT PARTITION p TO TABLE u",
                vec![Altered(t("t")), RowsSwapped(t("u"))],
            ),
            (
                "REPAIR TABLE t, u QUICK",
                vec![RowsSwapped(t("t")), RowsSwapped(t("u"))],
            ),
            ("DROP SCHEMA IF EXISTS e", vec![DroppedDatabase("e".into())]),
        ];
        for (text, effects) in cases {
            assert_eq!(read(text), Statement::Ddl(effects), "{text}");
        }
    }

    #[test]
    fn statements_that_write_rows_name_their_tables() {
        assert_eq!(
            read("INSERT IGNORE INTO t SELECT * FROM u"),
            Statement::Writes(vec![t("t")])
        );
        assert_eq!(
            read("UPDATE t JOIN u SET v = 1"),
            Statement::Writes(vec![t("t"), t("u")])
        );
        assert_eq!(read("CREATE TABLE t AS SELECT 1"), Statement::Writes(vec![t("t")]));
        assert_eq!(read("CREATE TABLE t TABLE u"), Statement::Writes(vec![t("t")]));
        assert_eq!(read("CREATE TABLE t AS VALUES ROW(1)"), Statement::Writes(vec![t("t")]));
        assert_eq!(
            read("LOAD DATA INFILE 'TABLE x' IGNORE INTO TABLE `t` (a)"),
            Statement::Writes(vec![t("t")])
        );
        let housekeeping = read("DELETE FROM mysql.rds_sysinfo where name = 'innodb_txn_key'");
        assert_eq!(
            housekeeping,
            Statement::Writes(vec![TableName::new("mysql", "rds_sysinfo")])
        );
    }

    #[test]
    fn others_mean_nothing() {
        for text in [
            "",
            "/*",
            "GRANT ALL ON t TO x",
            "DROP TEMPORARY TABLE t",
            "OPTIMIZE TABLE t",
            "RENAME USER t TO u",
            "ALTER DATABASE d CHARSET latin1",
            "ALTER ALGORITHM=UNDEFINED DEFINER=`root`@`%` SQL SECURITY DEFINER VIEW `v` AS SELECT * FROM t",
            "CREATE DEFINER=`root`@`%` PROCEDURE p() TRUNCATE TABLE t",
        ] {
            assert_eq!(read(text), Statement::Other, "{text}");
        }
    }

    #[test]
    fn a_statement_that_is_not_understood_gives_every_name_in_it() {
        for text in [
            "FLASHBACK TABLE t TO BEFORE DROP",
            "ALTER NEWFANGLED TABLE d.t",
            "RENAME TABLE t",
        ] {
            assert!(
                matches!(read(text), Statement::Unknown(names) if names.contains(&t("t"))),
                "{text}"
            );
        }
    }

    #[test]
    fn the_session_decides_what_quotes_mean() {
        let dialect = Dialect {
            ansi_quotes: true,
            no_backslash_escapes: true,
            ..Dialect::default()
        };
        let read = Statement::read(r#"ALTER TABLE "T" COMMENT '\', RENAME U"#, "d", dialect, true);
        assert_eq!(
            read,
            Statement::Ddl(vec![
                Altered(t("t")),
                Renamed {
                    from: t("t"),
                    to: t("u")
                }
            ])
        );
    }
}
