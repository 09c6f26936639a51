//! The lexer splits a statement as the server would. Unlike a parser, it has nothing to reject.

use std::borrow::Cow;

/// These settings of a session change how a statement splits, or what it does to values.
#[derive(Debug, Clone, Copy, Default)]
pub struct Dialect {
    pub ansi_quotes: bool,
    pub no_backslash_escapes: bool,
    pub is_strict: bool,
    /// A `CHAR` is read with its padding.
    pub pads_chars: bool,
    /// Without `explicit_defaults_for_timestamp`, a `TIMESTAMP` is `NOT NULL` and gets a default unasked.
    pub has_plain_timestamps: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Token<'a> {
    /// A word is a keyword, a bare name or a number.
    Word(&'a str),
    QuotedName(Cow<'a, str>),
    /// The token holds what lies between the quotes, as it was written.
    Text(&'a str),
    Symbol(char),
}

pub struct Lexer<'a> {
    rest: &'a str,
    dialect: Dialect,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str, dialect: Dialect) -> Self {
        Self { rest: text, dialect }
    }

    /// The server logs the versioned comments that it ran and blanks the mark of those it did not, so what is in a
    /// marked one counts.
    fn skip_blanks(&mut self) {
        loop {
            let rest = self
                .rest
                .trim_start_matches(|letter: char| letter.is_ascii_whitespace() || letter == '\u{b}');
            let dashes = rest
                .strip_prefix("--")
                .is_some_and(|after| after.chars().next().is_none_or(|next| next <= ' '));
            self.rest = if let Some(code) = rest.strip_prefix("/*!").or(rest.strip_prefix("/*M!")) {
                code.trim_start_matches(|letter: char| letter.is_ascii_digit())
            } else if let Some(comment) = rest.strip_prefix("/*") {
                comment.split_once("*/").map_or("", |(_, after)| after)
            } else if let Some(after) = rest.strip_prefix("*/") {
                after
            } else if dashes || rest.starts_with('#') {
                rest.split_once('\n').map_or("", |(_, after)| after)
            } else {
                self.rest = rest;
                return;
            };
        }
    }

    /// This method takes what lies between quotes, with doubled quotes still doubled.
    fn quoted(&mut self, quote: u8, backslash_escapes: bool) -> &'a str {
        let (text, bytes) = (&self.rest[1..], &self.rest.as_bytes()[1..]);
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            if byte == quote && bytes.get(at + 1) != Some(&quote) {
                self.rest = &text[at + 1..];
                return &text[..at];
            }
            at += if byte == quote || byte == b'\\' && backslash_escapes {
                2
            } else {
                1
            };
        }
        self.rest = "";
        text
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.skip_blanks();
        let first = self.rest.chars().next()?;
        let in_word =
            |letter: char| letter.is_ascii_alphanumeric() || letter == '_' || letter == '$' || !letter.is_ascii();
        Some(if first == '`' || first == '"' && self.dialect.ansi_quotes {
            let name = self.quoted(first as u8, false);
            let (doubled, single) = if first == '`' { ("``", "`") } else { ("\"\"", "\"") };
            Token::QuotedName(if name.contains(first) {
                name.replace(doubled, single).into()
            } else {
                name.into()
            })
        } else if first == '\'' || first == '"' {
            Token::Text(self.quoted(first as u8, !self.dialect.no_backslash_escapes))
        } else if in_word(first) {
            let (word, rest) = self
                .rest
                .split_at(self.rest.find(|letter| !in_word(letter)).unwrap_or(self.rest.len()));
            self.rest = rest;
            Token::Word(word)
        } else {
            self.rest = &self.rest[1..];
            Token::Symbol(first)
        })
    }
}
