//! A cursor reads a statement's tokens, part by part.

use super::lexer::Token;

#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [Token<'a>]);

impl<'a> Cursor<'a> {
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// This method says whether the next token is one of these words.
    pub fn is_at(self, words: &[&str]) -> bool {
        matches!(self.0.first(), Some(Token::Word(word)) if words.iter().any(|known| word.eq_ignore_ascii_case(known)))
    }

    pub fn starts_with(mut self, phrase: &str) -> bool {
        self.eat(phrase)
    }

    /// This method takes all words of a phrase, or none.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut rest = *self;
        let matches = phrase
            .split(' ')
            .all(|word| rest.is_at(&[word]) && rest.0.split_off_first().is_some());
        if matches {
            *self = rest;
        }
        matches
    }

    /// This method takes a phrase that must stand here, so that a caller can give up with `?`.
    pub fn require(&mut self, phrase: &str) -> Option<()> {
        self.eat(phrase).then_some(())
    }

    pub fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    pub fn eat_symbol(&mut self, symbol: char) -> bool {
        self.0.first() == Some(&Token::Symbol(symbol)) && self.0.split_off_first().is_some()
    }

    /// This method takes a name. Only the last part of a qualified one counts.
    pub fn name(&mut self) -> Option<String> {
        loop {
            let name = match self.0.first()? {
                Token::Word(word) => word.to_string(),
                Token::QuotedName(name) => name.to_string(),
                _ => return None,
            };
            self.skip();
            if !self.eat_symbol('.') {
                return Some(name);
            }
        }
    }

    /// This method takes an option's value, which may be quoted as text, and gives it in lower case.
    pub fn value(&mut self) -> Option<String> {
        self.eat_symbol('=');
        let Some(Token::Text(text)) = self.0.first() else {
            return self.name().map(|name| name.to_lowercase());
        };
        self.skip();
        Some(text.to_lowercase())
    }

    /// This method takes what stands in the brackets that open here.
    pub fn group(&mut self) -> Option<Self> {
        if self.0.first() != Some(&Token::Symbol('(')) {
            return None;
        }
        let mut depth = 0;
        let end = self.0.iter().position(|token| {
            depth += i64::from(*token == Token::Symbol('(')) - i64::from(*token == Token::Symbol(')'));
            depth == 0
        })?;
        let inside = Self(&self.0[1..end]);
        self.0 = &self.0[end + 1..];
        Some(inside)
    }

    /// This method passes one token, or a whole group.
    pub fn skip(&mut self) {
        if self.group().is_none() {
            self.0.split_off_first();
        }
    }

    /// This method takes all before the first place outside brackets at which `is_end` holds.
    pub fn until(&mut self, is_end: impl Fn(Self) -> bool) -> Self {
        let start = self.0;
        while !self.is_empty() && !is_end(*self) {
            self.skip();
        }
        Self(&start[..start.len() - self.0.len()])
    }

    /// This method returns the parts between the commas that stand outside brackets.
    pub fn list(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let is_done = self.is_empty();
            let part = self.until(|mut rest| rest.eat_symbol(','));
            self.skip();
            (!is_done).then_some(part)
        })
    }

    /// This method says whether a phrase stands anywhere in it, inside brackets too.
    pub fn has(self, phrase: &str) -> bool {
        (0..self.0.len()).any(|start| Self(&self.0[start..]).starts_with(phrase))
    }
}
