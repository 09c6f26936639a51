//! A `mysql://` URL stands for a `[source]` with one shard. No error repeats the URL, since it holds a password.

use percent_encoding::percent_decode_str;
use tailrace_settings::Template;
use url::Url;

pub const USAGE: &str = "mysql://USER:PASSWORD@HOST:PORT/DATABASE";

/// This function returns the keys of `[source]`.
pub fn settings(url: &Url) -> Result<toml::Table, String> {
    let user = decode(url.username());
    let database = decode(url.path().trim_matches('/'));
    // A fragment means that a `#` in the password has cut the URL short.
    let is_whole = !user.is_empty() && !database.is_empty() && url.fragment().is_none();
    let (Some(host), true) = (url.host_str(), is_whole) else {
        return Err(format!(
            "the URL lacks a user, a host or a database; give {USAGE}, with any of # / ? in the password percent-encoded"
        ));
    };

    let mut start = "copy".to_owned();
    let mut tls = "preferred".to_owned();
    for (key, value) in url.query_pairs() {
        match &*key {
            "start" => start = value.into_owned(),
            "ssl-mode" => tls = value.to_lowercase(),
            _ => {
                let cause = "the URL takes only the options `start` and `ssl-mode`; for more, write a pipeline file";
                return Err(cause.into());
            }
        }
    }

    let user = Template::escape(&user);
    let password = Template::escape(&decode(url.password().unwrap_or_default()));
    let tables = format!("`{database}`.*");
    let host = format!("{host}:{}", url.port().unwrap_or(3306));
    Ok(toml::toml! {
        type = "mysql"
        user = user
        password = password
        tables = [tables]
        start = start
        tls = { mode = tls }
        shards = { main = [host] }
    })
}

fn decode(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use tailrace_settings::Secret;

    use super::*;

    fn read(text: &str) -> Result<toml::Table, String> {
        settings(&Url::parse(text).map_err(|error| error.to_string())?)
    }

    #[test]
    fn a_urls_parts_stay_text() {
        let source = read("mysql://cdc:p%22%2F${x}@[::1]/my%20db?start=latest").unwrap();
        assert_eq!(
            Secret::new(source["password"].as_str().unwrap()).reveal("").unwrap(),
            "p\"/${x}"
        );
        assert_eq!(source["tables"][0].as_str(), Some("`my db`.*"));
        assert_eq!(source["shards"]["main"][0].as_str(), Some("[::1]:3306"));
        assert_eq!(source["start"].as_str(), Some("latest"));
    }

    #[test]
    fn a_bad_url_is_not_repeated() {
        for url in [
            "mysql://u:hunter2@db",
            "mysql://u:hunter2/x@db/d",
            "mysql://u:1?hunter2@db/d",
        ] {
            assert!(!read(url).unwrap_err().contains("hunter2"));
        }
    }
}
