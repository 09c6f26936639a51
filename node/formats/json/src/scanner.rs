//! This module finds the fields of JSON objects without decoding or copying them. It checks only what it needs to find
//! their ends.

use std::ops::Range;

const ONES: u64 = u64::from_ne_bytes([1; 8]);

/// Each call returns `None` if the text is not what it expects.
pub struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0 }
    }

    /// This method returns how many bytes the scanner has passed.
    pub fn offset(&self) -> usize {
        self.at
    }

    /// This method returns where in the text a name or a value from this scanner stands.
    #[inline]
    pub fn range_of(&self, part: &[u8]) -> Range<usize> {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        start..start + part.len()
    }

    /// This method returns the next byte that is not white space.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        while *self.text.get(self.at)? <= b' ' {
            self.at += 1;
        }
        Some(self.text[self.at])
    }

    /// This method passes these bytes if they come next.
    #[inline]
    pub fn skip(&mut self, expected: &[u8]) -> bool {
        let is_next = self.text[self.at..].starts_with(expected);
        self.at += if is_next { expected.len() } else { 0 };
        is_next
    }

    #[inline]
    fn take(&mut self, expected: u8) -> Option<()> {
        (self.peek()? == expected).then(|| self.at += 1)
    }

    /// This method passes an object. `field` gets each name with its quotes, and must pass the value.
    #[inline]
    pub fn object(&mut self, mut field: impl FnMut(&'a [u8], &mut Self) -> Option<()>) -> Option<()> {
        self.take(b'{')?;
        if self.take(b'}').is_some() {
            return Some(());
        }
        loop {
            self.peek()?;
            let start = self.at;
            self.pass_string()?;
            let name = &self.text[start..self.at];
            self.take(b':')?;
            field(name, self)?;
            if self.take(b',').is_none() {
                return self.take(b'}');
            }
        }
    }

    /// This method passes any value, and returns its text.
    #[inline]
    pub fn value(&mut self) -> Option<&'a [u8]> {
        let first = self.peek()?;
        let start = self.at;
        match first {
            b'"' => self.pass_string()?,
            b'{' | b'[' => self.pass_nested()?,
            _ => {
                let is_end = |byte: &u8| matches!(byte, b',' | b'}' | b']' | ..=b' ');
                let rest = &self.text[start..];
                self.at += rest.iter().position(is_end).unwrap_or(rest.len());
            }
        }
        (self.at > start).then(|| &self.text[start..self.at])
    }

    /// The scanner counts brackets and does not recurse, so no depth of nesting can overflow the stack.
    fn pass_nested(&mut self) -> Option<()> {
        let mut depth = 0usize;
        loop {
            match *self.text.get(self.at)? {
                b'"' => {
                    self.pass_string()?;
                    continue;
                }
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                _ => {}
            }
            self.at += 1;
            if depth == 0 {
                return Some(());
            }
        }
    }

    #[inline]
    fn pass_string(&mut self) -> Option<()> {
        self.take(b'"')?;
        let mut at = self.at;
        loop {
            at += plain_bytes(self.text.get(at..)?)?;
            if self.text[at] == b'"' {
                self.at = at + 1;
                return Some(());
            }
            at += 2;
        }
    }
}

/// This function returns how many bytes come before the first quote or backslash. It looks at eight at a time.
#[inline]
fn plain_bytes(text: &[u8]) -> Option<usize> {
    // Only the lowest mark is exact, and only that one is used.
    let mark_zeros = |word: u64| word.wrapping_sub(ONES) & !word & (ONES << 7);
    let (words, rest) = text.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let marks = mark_zeros(word ^ (ONES * u64::from(b'"'))) | mark_zeros(word ^ (ONES * u64::from(b'\\')));
        if marks != 0 {
            return Some(index * 8 + marks.trailing_zeros() as usize / 8);
        }
    }
    rest.iter()
        .position(|byte| matches!(byte, b'"' | b'\\'))
        .map(|index| words.len() * 8 + index)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn fields(text: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
        let mut found = Vec::new();
        Scanner::new(text).object(|name, scanner| scanner.value().map(|value| found.push((name, value))))?;
        Some(found)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_finds_the_fields_that_another_reader_does(word in r#"[a-zé"\\{}\[\],: ]{0,30}"#, number: i64) {
            let object = json!({ &word: word, "nested.": [{ &word: [word] }, null], "number.": number });
            for text in [format!("{object}"), format!("{object:#}")] {
                let parse = |part: &[u8]| serde_json::from_slice::<Value>(part).unwrap();
                let found = fields(text.as_bytes()).unwrap().into_iter();
                let found = found.map(|(name, value)| (parse(name).as_str().unwrap().to_owned(), parse(value)));
                prop_assert_eq!(&Value::from_iter(found), &object);
                prop_assert!((0..text.len()).all(|end| fields(&text.as_bytes()[..end]).is_none()));
            }
        }
    }
}
