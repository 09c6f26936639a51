//! A URL may stand for a pipeline that prints one source's changes. No error repeats a URL, since it holds a password.

use tailrace_connector::{Registry, UrlForm};
use url::Url;

/// A URL's pipeline has this type of sink, and so has that of `tailrace init` unless the user names another.
pub const DEFAULT_SINK: &str = "stdout";

fn forms(registry: &Registry) -> impl Iterator<Item = UrlForm> {
    registry.sources.iter().filter_map(|source| source.url)
}

/// This function lists the forms of URL that the sources take, for help and errors.
pub fn url_usages(registry: &Registry) -> String {
    let usages: Vec<_> = forms(registry).map(|form| form.usage).collect();
    usages.join(" or ")
}

/// This function returns `None` if no source takes the text's scheme.
pub fn form_of(registry: &Registry, text: &str) -> Option<UrlForm> {
    let (scheme, _) = text.split_once("://")?;
    forms(registry).find(|form| form.schemes.contains(&scheme))
}

pub fn parse_url(form: UrlForm, text: &str) -> Result<Url, String> {
    Url::parse(text).map_err(|error| {
        format!(
            "cannot read the URL; give {}, with any of # / ? in the password percent-encoded: {error}",
            form.usage
        )
    })
}

/// This function returns the text of the pipeline file that a URL stands for.
pub fn from_url(registry: &Registry, text: &str) -> Result<String, String> {
    let Some(form) = form_of(registry, text) else {
        let openings: Vec<_> = forms(registry)
            .flat_map(|form| form.schemes)
            .map(|it| format!("{it}://"))
            .collect();
        return Err(format!("a URL must start with {}", openings.join(" or ")));
    };
    let source = (form.settings)(&parse_url(form, text)?)?;
    let document = toml::toml! {
        name = "tailrace"
        source = source
        [sink]
        type = DEFAULT_SINK
    };
    Ok(document.to_string())
}
