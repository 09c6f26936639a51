//! Redaction takes the values out of DDL. A default, a label, a check or a partition's bound may be a hidden column's
//! value.

use super::lexer::{Dialect, Lexer, Token};
use super::quote;

/// The numbers in the brackets after these words are sizes.
const SIZED: &[&str] = &[
    "BIGINT",
    "BINARY",
    "BIT",
    "CHAR",
    "DATETIME",
    "DECIMAL",
    "DOUBLE",
    "FLOAT",
    "INT",
    "MEDIUMINT",
    "NUMERIC",
    "SMALLINT",
    "TIME",
    "TIMESTAMP",
    "TINYINT",
    "VARBINARY",
    "VARCHAR",
    "VECTOR",
];

/// Each string and number becomes a `?`, and comments are left out.
pub fn without_values(statement: &str, dialect: Dialect) -> String {
    let mut text = String::new();
    let mut previous = Token::Symbol('(');
    let mut is_in_size = false;
    for token in Lexer::new(statement, dialect) {
        let follows_word = matches!(previous, Token::Word(_));
        match (&token, &previous) {
            (Token::Symbol('('), Token::Word(word)) => is_in_size = is_sized(word, &text),
            (Token::Symbol('(' | ')'), _) => is_in_size = false,
            _ => {}
        }
        let is_attached = matches!(token, Token::Symbol(',' | '.' | ')'))
            || matches!(previous, Token::Symbol('(' | '.'))
            || token == Token::Symbol('(') && follows_word && is_in_size;
        if !is_attached {
            text.push(' ');
        }
        match &token {
            Token::Word(word) if is_number(word) && !is_in_size => text.push('?'),
            Token::Word(word) => text.push_str(word),
            Token::QuotedName(name) => text.push_str(&quote(name)),
            Token::Text(_) => text.push_str("'?'"),
            Token::Symbol(symbol) => text.push(*symbol),
        }
        previous = token;
    }
    text
}

/// `text` ends with the word. A type follows its column's name, and a function such as `CHAR(65)` does not.
fn is_sized(word: &str, text: &str) -> bool {
    let before = text.strip_suffix(word).unwrap_or_default().trim_end();
    let follows_name = before.ends_with(|letter: char| letter.is_alphanumeric() || "`_$".contains(letter));
    let is_default = before
        .rsplit(' ')
        .next()
        .is_some_and(|last| last.eq_ignore_ascii_case("DEFAULT"));
    follows_name && !is_default && SIZED.iter().any(|it| it.eq_ignore_ascii_case(word))
}

/// A bare name may start with a digit too, and is then lost with the numbers.
fn is_number(word: &str) -> bool {
    word.starts_with(|letter: char| letter.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_statement_keeps_its_names_and_sizes_and_loses_its_values() {
        let statement = "ALTER TABLE d.t /* was 'x' */ ADD `a b` DECIMAL(12,2) DEFAULT 7.5 CHECK (c <> CHAR(77)), \
                         MODIFY e ENUM('flu', \"pox\") DEFAULT 0x41";
        let expected = "ALTER TABLE d.t ADD `a b` DECIMAL(12, 2) DEFAULT ?.? CHECK (c < > CHAR (?)), \
                        MODIFY e ENUM ('?', '?') DEFAULT ?";
        assert_eq!(without_values(statement, Dialect::default()), expected);
        let numbered = without_values("CREATE TABLE 20240101_orders_backup (id INT)", Dialect::default());
        assert_eq!(numbered, "CREATE TABLE ? (id INT)");
    }
}
