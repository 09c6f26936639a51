//! This module reads the sections of a pipeline file, with errors that name the line and the nearest known key.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

/// A document holds the text of a pipeline file. Each section is read in a pass of its own, which keeps the lines in
/// its errors.
#[derive(Clone, Copy)]
pub struct Document<'a>(pub &'a str);

#[derive(Deserialize)]
struct SourceSection<T> {
    source: T,
}

#[derive(Deserialize)]
struct SinkSection<T> {
    sink: T,
}

#[derive(Deserialize)]
struct FormatSection<T> {
    format: Option<T>,
}

#[derive(Deserialize)]
struct Typed {
    #[serde(rename = "type")]
    name: Option<Spanned<String>>,
}

impl Document<'_> {
    pub fn whole<T: DeserializeOwned>(&self) -> Result<T, String> {
        toml::from_str(self.0).map_err(|error| self.explain(&error))
    }

    pub fn source<T: DeserializeOwned>(&self) -> Result<T, String> {
        self.whole().map(|SourceSection { source }| source)
    }

    pub fn sink<T: DeserializeOwned>(&self) -> Result<T, String> {
        self.whole().map(|SinkSection { sink }| sink)
    }

    pub fn format<T: DeserializeOwned>(&self) -> Result<Option<T>, String> {
        self.whole().map(|FormatSection { format }| format)
    }

    /// This method returns the index among `known` of the name in `source.type`, if the file has that key.
    pub fn source_type(&self, known: &[&str]) -> Result<Option<usize>, String> {
        self.find_type(Some(self.source()?), known)
    }

    /// This method does the same for `sink.type`.
    pub fn sink_type(&self, known: &[&str]) -> Result<Option<usize>, String> {
        self.find_type(Some(self.sink()?), known)
    }

    /// This method does the same for `format.type`.
    pub fn format_type(&self, known: &[&str]) -> Result<Option<usize>, String> {
        self.find_type(self.format()?, known)
    }

    fn find_type(&self, section: Option<Typed>, known: &[&str]) -> Result<Option<usize>, String> {
        let Some(name) = section.and_then(|section| section.name) else {
            return Ok(None);
        };
        match known.iter().position(|known| known == name.get_ref()) {
            Some(index) => Ok(Some(index)),
            None => Err(self.at(name.span().start, suggest("value", name.get_ref(), known))),
        }
    }

    /// The parser's own text quotes the line, which may hold a password.
    fn explain(&self, error: &toml::de::Error) -> String {
        let message = reword(error.message().trim());
        match error.span() {
            Some(span) => self.at(span.start, message),
            None => message,
        }
    }

    fn at(&self, offset: usize, message: String) -> String {
        match self.0.get(..offset) {
            Some(before) => format!("line {}: {message}", before.matches('\n').count() + 1),
            None => message,
        }
    }
}

/// serde gives its errors only as text, in Rust's words for keys and values.
fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    for (opening, what) in [("unknown field", "key"), ("unknown variant", "value")] {
        if message.starts_with(opening)
            && let Some(wrong) = quoted.next()
        {
            return suggest(what, wrong, &Vec::from_iter(quoted));
        }
    }
    message.replace("missing field", "missing key")
}

fn suggest(what: &str, wrong: &str, known: &[&str]) -> String {
    let likeness = |name: &str| strsim::jaro_winkler(&wrong.to_lowercase(), name);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.8 => format!("unknown {what} `{wrong}`; did you mean `{nearest}`?"),
        Some(nearest) => format!(
            "unknown {what} `{wrong}`; the nearest is `{nearest}`, of: {}",
            known.join(", ")
        ),
        None => format!("unknown {what} `{wrong}`"),
    }
}
