//! What an `ALTER TABLE` does to columns. Rows show the new names and types by themselves; only the statement can say
//! that one name became another, or that rows which already exist now read differently.

use tailrace_change::ColumnEdit;

use super::lexer::{Dialect, Lexer, Token};

/// What may follow ADD or DROP in place of a column's name.
const NO_COLUMN: &[&str] =
    &["CHECK", "CONSTRAINT", "FOREIGN", "FULLTEXT", "INDEX", "KEY", "PARTITION", "PRIMARY", "SPATIAL", "UNIQUE"];
/// In strict mode a change to one of these fails unless every value stays as it is.
const EXACT_TYPES: &[&str] =
    &["BIGINT", "INT", "INTEGER", "MEDIUMINT", "SMALLINT", "TINYINT", "VARCHAR", "TEXT", "MEDIUMTEXT", "LONGTEXT"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Alteration {
    pub edits: Vec<ColumnEdit>,
    /// Columns that keep their name and are declared anew.
    pub redeclared: Vec<String>,
    /// In doubt, it is true.
    pub may_change_values: bool,
}

type Tokens<'a> = &'a [Token<'a>];

fn is(token: &Token, words: &[&str]) -> bool {
    matches!(token, Token::Word(word) if words.iter().any(|known| word.eq_ignore_ascii_case(known)))
}

fn eat(tokens: &mut Tokens, words: &[&str]) -> bool {
    let matches = tokens.len() >= words.len() && tokens.iter().zip(words).all(|(token, word)| is(token, &[word]));
    *tokens = &tokens[if matches { words.len() } else { 0 }..];
    matches
}

fn name(tokens: &mut Tokens) -> Option<String> {
    let _ = eat(tokens, &["IF", "EXISTS"]) || eat(tokens, &["IF", "NOT", "EXISTS"]);
    let mut name = None;
    // Only the last part of a qualified name counts.
    while name.is_none() || tokens.first() == Some(&Token::Symbol('.')) {
        name = match tokens.split_off_first()? {
            Token::Word(word) => Some(word.to_string()),
            Token::QuotedName(quoted) => Some(quoted.to_string()),
            Token::Symbol('.') => None,
            _ => return None,
        };
    }
    name
}

fn split<'a>(tokens: Tokens<'a>) -> impl Iterator<Item = Tokens<'a>> {
    let mut depth = 0;
    tokens.split(move |token| {
        depth += i32::from(*token == Token::Symbol('(')) - i32::from(*token == Token::Symbol(')'));
        depth == 0 && *token == Token::Symbol(',')
    })
}

impl Alteration {
    pub fn read(text: &str, dialect: Dialect) -> Self {
        let tokens: Vec<_> = Lexer::new(text, dialect).skip_while(|token| !is(token, &["ALTER"])).collect();
        let mut alteration = Self::default();
        let mut rest = tokens.splitn(2, |token| is(token, &["TABLE"])).nth(1).unwrap_or_default();
        if name(&mut rest).is_some() {
            for clause in split(rest) {
                alteration.clause(clause, dialect.is_strict);
            }
        }
        alteration
    }

    fn clause(&mut self, mut tokens: Tokens, is_strict: bool) -> Option<()> {
        let tokens = &mut tokens;
        let is_column = |tokens: &mut Tokens| {
            let is_other = [["PERIOD", "FOR"], ["SYSTEM", "VERSIONING"]].iter().any(|words| eat(&mut &**tokens, words));
            eat(tokens, &["COLUMN"]) || !is_other && !tokens.first().is_some_and(|first| is(first, NO_COLUMN))
        };
        if eat(tokens, &["ADD"]) {
            let definitions = match is_column(tokens).then_some(*tokens)? {
                [Token::Symbol('('), several @ .., Token::Symbol(')')] => several,
                one => one,
            };
            for mut definition in split(definitions).filter(|it| !it.first().is_some_and(|first| is(first, NO_COLUMN)))
            {
                self.edits.push(ColumnEdit::Added(name(&mut definition)?));
                self.may_change_values |= fills_old_rows(definition);
            }
        } else if eat(tokens, &["DROP"]) {
            self.may_change_values |= eat(&mut &**tokens, &["PRIMARY"]);
            self.edits.push(ColumnEdit::Dropped(is_column(tokens).then(|| name(tokens))??));
        } else if eat(tokens, &["RENAME", "COLUMN"]) {
            let from = name(tokens)?;
            self.rename(from, eat(tokens, &["TO"]).then(|| name(tokens))??);
        } else if tokens.first().is_some_and(|first| is(first, &["CHANGE", "MODIFY"])) {
            let renames = is(tokens.split_off_first()?, &["CHANGE"]);
            eat(tokens, &["COLUMN"]);
            let from = name(tokens)?;
            let to = if renames { name(tokens)? } else { from.clone() };
            self.redeclared.extend((from == to).then(|| to.clone()));
            self.rename(from, to);
            let is_exact = is_strict && tokens.first().is_some_and(|kind| is(kind, EXACT_TYPES));
            self.may_change_values |=
                !is_exact || tokens.iter().any(|it| is(it, &["AS", "AUTO_INCREMENT", "CHARSET", "CHARACTER"]));
        } else {
            self.may_change_values |= tokens.windows(2).any(|mut pair| eat(&mut pair, &["CONVERT", "TO"]));
        }
        Some(())
    }

    fn rename(&mut self, from: String, to: String) {
        self.edits.extend((from != to).then_some(ColumnEdit::Renamed { from, to }));
    }
}

/// Whether rows that exist get anything but NULL in a new column. An old server gives a TIMESTAMP a default unasked.
fn fills_old_rows(definition: Tokens) -> bool {
    definition.iter().enumerate().any(|(index, token)| {
        let is_before_null = definition.get(index + 1).is_some_and(|next| is(next, &["NULL"]));
        is(token, &["AS", "AUTO_INCREMENT", "KEY", "SERIAL", "TIMESTAMP"])
            || is(token, &["NOT"]) && is_before_null
            || is(token, &["DEFAULT"]) && !is_before_null
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_followed_and_a_change_of_old_rows_is_seen() {
        for (clauses, expected, changes_values) in [
            ("RENAME COLUMN a TO b, ADD a INT DEFAULT NULL", "a>b +a", false),
            ("ADD COLUMN (x DECIMAL(4,2), `key` INT, INDEX (x)), ADD INDEX i (x, y)", "+x +key", false),
            ("ADD tier INT NOT NULL DEFAULT 3", "+tier", true),
            ("ADD g INT AS (a + 1)", "+g", true),
            ("ADD n INT COMMENT 'NOT NULL, DROP x'", "+n", false),
            ("DROP COLUMN IF EXISTS a, DROP b, DROP KEY k, DROP FOREIGN KEY f, DROP `index`", "-a -b -index", false),
            ("CHANGE a b BIGINT NOT NULL, MODIFY c VARCHAR(9), CHANGE d d INT", "a>b", false),
            ("MODIFY d DECIMAL(9,1)", "", true),
            ("ENGINE=InnoDB CONVERT TO CHARACTER SET latin1", "", true),
            ("ALTER COLUMN a SET DEFAULT 1, RENAME INDEX i TO j, RENAME TO u", "", false),
        ] {
            let read = Alteration::read(
                &format!("ALTER TABLE d.`t` {clauses}"),
                Dialect { is_strict: true, ..Dialect::default() },
            );
            let brief = |edit: &ColumnEdit| match edit {
                ColumnEdit::Added(name) => format!("+{name}"),
                ColumnEdit::Dropped(name) => format!("-{name}"),
                ColumnEdit::Renamed { from, to } => format!("{from}>{to}"),
                ColumnEdit::Replaced => "!".into(),
            };
            let edits = read.edits.iter().map(brief).collect::<Vec<_>>().join(" ");
            assert_eq!((&*edits, read.may_change_values), (expected, changes_values), "{clauses}");
        }
        assert!(Alteration::read("ALTER TABLE t MODIFY c VARCHAR(1)", Dialect::default()).may_change_values);
    }
}
