//! The pipeline that `tailrace run mysql://...` stands for.

use anyhow::{Context, Result, bail};
use percent_encoding::percent_decode_str;
use tailrace_settings::Secret;

const FORM: &str = "give mysql://USER:PASSWORD@HOST:PORT/DATABASE, with any of # / ? in the password percent-encoded";

/// No error repeats the URL, since it holds a password.
pub fn from_url(text: &str) -> Result<String> {
    let url = url::Url::parse(text).with_context(|| format!("cannot read the URL; {FORM}"))?;
    let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let (user, database) = (decode(url.username()), decode(url.path().trim_matches('/')));
    let Some(host) = url.host_str().filter(|_| !user.is_empty() && !database.is_empty() && url.fragment().is_none())
    else {
        bail!("the URL lacks a user, a host or a database; {FORM}");
    };
    let (mut start, mut tls) = ("copy".to_owned(), "preferred".to_owned());
    for (key, value) in url.query_pairs() {
        match &*key {
            "start" => start = value.into_owned(),
            "ssl-mode" => tls = value.to_lowercase(),
            _ => bail!("the URL takes only the options `start` and `ssl-mode`; for more, write a pipeline file"),
        }
    }
    let (user, password) = (Template::escape(&user), Template::escape(&decode(url.password().unwrap_or_default())));
    let (tables, host) = (format!("`{database}`.*"), format!("{host}:{}", url.port().unwrap_or(3306)));
    let document = toml::toml! {
        name = "tailrace"
        [source]
        type = "mysql"
        user = user
        password = password
        tables = [tables]
        start = start
        tls = { mode = tls }
        shards = { main = [host] }
        [sink]
        type = "stdout"
    };
    Ok(document.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_urls_parts_stay_text() {
        let document: toml::Table =
            from_url("mysql://cdc:p%22%2F${x}@[::1]/my%20db?start=latest").unwrap().parse().unwrap();
        let source = &document["source"];
        assert_eq!(Secret::new(source["password"].as_str().unwrap()).reveal("").unwrap(), "p\"/${x}");
        assert_eq!(source["tables"][0].as_str(), Some("`my db`.*"));
        assert_eq!(source["shards"]["main"][0].as_str(), Some("[::1]:3306"));
        assert_eq!(source["start"].as_str(), Some("latest"));
    }

    #[test]
    fn a_bad_url_is_not_repeated() {
        for url in ["mysql://u:hunter2@db", "mysql://u:hunter2/x@db/d", "mysql://u:1?hunter2@db/d"] {
            assert!(!format!("{:#}", from_url(url).unwrap_err()).contains("hunter2"));
        }
    }
}
