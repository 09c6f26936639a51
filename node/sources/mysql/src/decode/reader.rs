/// The text says what is wrong with some bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

pub type Parsed<T> = Result<T, Malformed>;

const SHORT: Malformed = Malformed("it ends too soon");

#[derive(Clone)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn take(&mut self, count: usize) -> Parsed<&'a [u8]> {
        self.0.split_off(..count).ok_or(SHORT)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or(SHORT)?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    pub fn byte(&mut self) -> Parsed<u8> {
        self.0.split_off_first().copied().ok_or(SHORT)
    }

    /// This method reads a little-endian integer of up to eight bytes.
    #[inline]
    pub fn little(&mut self, bytes: usize) -> Parsed<u64> {
        Ok(match (self.word(bytes), self.take(bytes)?) {
            (Some(word), _) => u64::from_le_bytes(word) & u64::MAX >> (64 - 8 * bytes),
            (None, taken) => taken.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte)),
        })
    }

    #[inline]
    pub fn big(&mut self, bytes: usize) -> Parsed<u64> {
        Ok(match (self.word(bytes), self.take(bytes)?) {
            (Some(word), _) => u64::from_be_bytes(word) >> (64 - 8 * bytes),
            (None, taken) => taken.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)),
        })
    }

    /// This method returns the next eight bytes, where they hold an integer of this width. One load is cheaper than a
    /// loop.
    #[inline]
    fn word(&self, bytes: usize) -> Option<[u8; 8]> {
        self.0.first_chunk().copied().filter(|_| (1..=8).contains(&bytes))
    }

    /// This method reads the protocol's length-encoded integer.
    #[inline]
    pub fn packed(&mut self) -> Parsed<usize> {
        let value = match self.byte()? {
            252 => self.little(2)?,
            253 => self.little(3)?,
            254 => self.little(8)?,
            small => small.into(),
        };
        Ok(value as usize)
    }

    pub fn packed_bytes(&mut self) -> Parsed<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }

    /// This method reads the bytes after a little-endian length of this width.
    #[inline]
    pub fn prefixed(&mut self, width: usize) -> Parsed<&'a [u8]> {
        let length = self.little(width)?;
        self.take(length as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
