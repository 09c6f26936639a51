//! These settings say how to reach each cloud's store.

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_settings::Secret;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AwsConfig {
    /// Requests go to this AWS region.
    pub region: Option<String>,
    /// Tailrace assumes this AWS role.
    pub role_arn: Option<String>,
    /// This URL replaces S3's own.
    pub s3_endpoint: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GcsConfig {
    /// This is the text of a service account's JSON key. Without it, Google's default credentials are used.
    pub service_account_key: Option<Secret>,
    /// This URL replaces Google's own.
    pub endpoint: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AzureConfig {
    /// Tailrace signs in with this account key.
    pub account_key: Option<Secret>,
    /// Tailrace signs in with this shared access signature.
    pub sas_token: Option<Secret>,
    /// This URL replaces the account's Blob endpoint.
    pub endpoint: Option<String>,
}

pub fn is_url(text: &str) -> bool {
    let url = reqwest::Url::parse(text);
    url.is_ok_and(|url| url.scheme().starts_with("http") && url.password().is_none())
}

/// The store's client panics at an address that only one of its two parsers takes.
pub fn usable_uri(text: &str) -> Option<http::Uri> {
    let uri: http::Uri = text.parse().ok()?;
    (uri.scheme().is_some() && is_url(text)).then_some(uri)
}

fn validate_endpoint(section: &str, endpoint: Option<&str>) -> Result<(), String> {
    match endpoint {
        Some(endpoint) if !is_url(endpoint) || endpoint.contains(['?', ' ']) => Err(format!(
            "{section}.endpoint must start with http:// or https://, and hold no password or token"
        )),
        _ => Ok(()),
    }
}

impl GcsConfig {
    pub fn validate(&self) -> Result<(), String> {
        validate_endpoint("sink.gcs", self.endpoint.as_deref())
    }
}

impl AzureConfig {
    pub fn validate(&self) -> Result<(), String> {
        if self.account_key.is_some() && self.sas_token.is_some() {
            return Err("give only one of account_key and sas_token in [sink.azure]".into());
        }
        validate_endpoint("sink.azure", self.endpoint.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_from_a_catalog_must_be_a_whole_url() {
        assert!(usable_uri("https://s3.example.com:9000/b/k?uploads").is_some());
        for text in ["/b/k", "s3", "http://s3:99999/b", "http://s3/a b"] {
            assert_eq!(usable_uri(text), None, "{text}");
        }
    }
}
