use regex::Regex;
use serde::{Deserialize, Serialize};

const MAX_BYTES: usize = 1000;

/// Such a name may hold DMS's wildcards: `%` for any run, `_` for one character, and `[ab]` or `[a-d]` for one of a
/// set.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Like {
    text: String,
    regex: Regex,
    outline: String,
}

impl Like {
    /// This function returns a pattern that matches only this name.
    pub fn exactly(name: &str) -> Result<Self, String> {
        name.replace('[', "[[]")
            .replace('%', "[%]")
            .replace('_', "[_]")
            .try_into()
    }

    pub fn matches(&self, name: &str) -> bool {
        self.regex.is_match(name)
    }

    /// This method returns the pattern's plain text, with `*` for each `%` or set. A `_` stays, since it is mostly
    /// meant as itself.
    pub fn outline(&self) -> &str {
        &self.outline
    }

    pub fn has_wildcard(&self) -> bool {
        self.outline.contains('*') || self.text.replace("[_]", "").contains('_')
    }
}

impl TryFrom<String> for Like {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.is_empty() || text.len() > MAX_BYTES {
            return Err(format!(
                "a name must have 1 to {MAX_BYTES} bytes; for any name write \"%\""
            ));
        }
        let mut source = String::new();
        let mut outline = String::new();
        let mut rest = text.chars();
        while let Some(letter) = rest.next() {
            let (pattern, shown) = match letter {
                '%' => (".*".to_owned(), '*'),
                '_' => (".".to_owned(), '_'),
                '[' => {
                    let closed = rest.as_str().split_once(']').filter(|(set, _)| !set.is_empty());
                    let (set, after) = closed
                        .ok_or_else(|| format!("in {text:?}, a `[` opens no set; for the character write `[[]`"))?;
                    rest = after.chars();
                    translate_set(set)
                }
                _ => (escaped(letter), letter),
            };
            source += &pattern;
            outline.push(shown);
        }
        let regex = Regex::new(&format!("(?s)^{source}$")).map_err(|_| format!("in {text:?}, a set is not valid"))?;
        Ok(Self { text, regex, outline })
    }
}

fn escaped(letter: char) -> String {
    format!("\\x{{{:x}}}", u32::from(letter))
}

/// This function returns the regular expression for the text between a set's brackets, and what stands for the set in
/// an outline.
fn translate_set(set: &str) -> (String, char) {
    let members: Vec<char> = set.chars().collect();
    let translate = |(index, &member): (usize, &char)| match member {
        '-' if index > 0 && index + 1 < members.len() => "-".to_owned(),
        '^' if index == 0 && members.len() > 1 => "^".to_owned(),
        _ => escaped(member),
    };
    let class: String = members.iter().enumerate().map(translate).collect();
    let shown = if let [only] = members[..] { only } else { '*' };
    (format!("[{class}]"), shown)
}

impl From<Like> for String {
    fn from(like: Like) -> Self {
        like.text
    }
}

impl PartialEq for Like {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl std::fmt::Display for Like {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

/// One of DMS's selection rules names these tables.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LikeTables {
    pub database: Like,
    pub table: Like,
    /// Tables with a higher load order are copied first.
    #[serde(default)]
    pub load_order: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_as_in_dms() {
        for (pattern, matching, others) in [
            ("order_s", &["order_s", "orderés"][..], &["orders", "Order_s"][..]),
            ("order[_]s", &["order_s"], &["orderxs"]),
            ("%.a*", &[".a*", "x\n.a*"], &["xa*", ".aa"]),
            ("t[a-cx]", &["tb", "tx"], &["td", "t-"]),
            ("t[^a]", &["tb"], &["ta"]),
        ] {
            let like = Like::try_from(pattern.to_owned()).unwrap();
            assert!(matching.iter().all(|name| like.matches(name)), "{pattern}");
            assert!(!others.iter().any(|name| like.matches(name)), "{pattern}");
        }
        let exact = Like::exactly("a_[%]").unwrap();
        assert!(exact.matches("a_[%]") && !exact.matches("ab[%]") && !exact.has_wildcard());
        assert!(
            ["", "a[", "a[]", "[z-a]"]
                .iter()
                .all(|text| Like::try_from(text.to_string()).is_err())
        );
    }
}
