//! This module makes the OAUTHBEARER tokens that librdkafka's settings describe. Its build here has no HTTP client.

use std::time::{Duration, Instant};

use base64_simd::URL_SAFE_NO_PAD as BASE64;
use serde::Deserialize;
use serde_json::json;
use tailrace_change::{Error, ErrorKind, Result, causes, now_micros};
use tailrace_producer::BearerToken;

use crate::revealed::RevealedSettings;
use crate::tokens::Token;
use crate::{ClientSettings, REQUEST_TIMEOUT};

const PREFIX: &str = "sasl.oauthbearer.";
const ENDPOINT: &str = "sasl.oauthbearer.token.endpoint.url";
const UNSECURED: &str = "enable.sasl.oauthbearer.unsecure.jwt";
/// An endpoint need not say how long its token lasts.
const ASSUMED_LIFETIME: u32 = 300;
const UNSECURED_LIFETIME: u32 = 3600;

/// These settings are read here, and librdkafka never sees them.
pub fn is_own_setting(key: &str) -> bool {
    key.starts_with(PREFIX) || key == UNSECURED
}

pub fn is_configured(settings: &ClientSettings) -> bool {
    [ENDPOINT, "sasl.oauthbearer.config"]
        .iter()
        .any(|key| settings.get(key).is_some())
}

pub async fn token(settings: &RevealedSettings) -> Result<Token> {
    match settings.get(ENDPOINT) {
        Some(endpoint) => fetch(endpoint, settings).await,
        None if settings.flag(UNSECURED) == Some(true) => unsecured(settings),
        None => Err(settings.invalid(ENDPOINT, "is missing")),
    }
}

#[derive(Deserialize)]
struct Grant {
    access_token: String,
    expires_in: Option<u32>,
}

/// This function uses the client credentials grant of RFC 6749.
async fn fetch(endpoint: &str, settings: &RevealedSettings) -> Result<Token> {
    let id = settings.required("sasl.oauthbearer.client.id")?;
    let secret = settings.required("sasl.oauthbearer.client.secret")?;
    let mut form = vec![("grant_type", "client_credentials")];
    form.extend(settings.get("sasl.oauthbearer.scope").map(|scope| ("scope", scope)));
    let asking = async {
        let request = reqwest::Client::builder()
            .timeout(REQUEST_TIMEOUT)
            .build()?
            .post(endpoint);
        let answer = request.basic_auth(id, Some(secret)).form(&form).send().await?;
        answer.error_for_status()?.json::<Grant>().await
    };
    let grant = asking.await.map_err(|error| {
        let section = settings.section;
        let error = causes(&error.without_url());
        Error::new(
            ErrorKind::Blocked,
            format!("{section}.client: {ENDPOINT} gives no token: {error}"),
            format!("Check that URL, and the client's id, secret and scope in [{section}.client]."),
        )
    })?;
    let extensions = settings.get("sasl.oauthbearer.extensions").unwrap_or_default();
    let extensions = pairs(extensions.split(',')).map(|(key, value)| (key.to_owned(), value.to_owned()));
    let lifetime = grant.expires_in.unwrap_or(ASSUMED_LIFETIME);
    Ok(lasting(lifetime, grant.access_token, extensions.collect()))
}

/// Brokers that are set up for development take a JWT without a signature.
fn unsecured(settings: &RevealedSettings) -> Result<Token> {
    let key = "sasl.oauthbearer.config";
    let options = Vec::from_iter(pairs(settings.required(key)?.split(' ')));
    let option = |name| options.iter().find(|(key, _)| *key == name).map(|(_, value)| *value);
    let principal = option("principal").ok_or_else(|| settings.invalid(key, "lacks principal=NAME"))?;
    let lifetime = option("lifeSeconds").map_or(Ok(UNSECURED_LIFETIME), str::parse);
    let lifetime = lifetime.map_err(|_| settings.invalid(key, "has a lifeSeconds that is no number"))?;
    let now = now_micros() / 1_000_000;
    let mut claims = json!({"iat": now, "exp": now + i64::from(lifetime)});
    claims[option("principalClaimName").unwrap_or("sub")] = principal.into();
    if let Some(scope) = option("scope") {
        claims[option("scopeClaimName").unwrap_or("scope")] = scope.split(',').collect();
    }
    let [header, claims] = [json!({"alg": "none"}), claims].map(|part| BASE64.encode_to_string(part.to_string()));
    let extension = |(key, value): &(&str, &str)| Some((key.strip_prefix("extension_")?.into(), (*value).into()));
    let extensions = options.iter().filter_map(extension).collect();
    Ok(lasting(lifetime, format!("{header}.{claims}."), extensions))
}

fn pairs<'a>(items: impl Iterator<Item = &'a str>) -> impl Iterator<Item = (&'a str, &'a str)> {
    items.filter_map(|item| item.trim().split_once('='))
}

fn lasting(seconds: u32, text: String, extensions: Vec<(String, String)>) -> Token {
    let lifetime = Duration::from_secs(seconds.into());
    Token {
        bearer: BearerToken { text, extensions },
        expires_unix_millis: now_micros() / 1000 + i64::from(seconds) * 1000,
        stale_at: Instant::now() + lifetime / 2,
    }
}
