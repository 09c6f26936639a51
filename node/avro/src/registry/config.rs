//! These are the settings of a schema registry.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_settings::{Secret, Template};

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RegistryConfig {
    /// The registry has this API. Apicurio's is version 2.
    #[serde(rename = "type")]
    pub api: Api,
    /// The registry is at this address, or at several with commas between them. Glue needs none.
    pub url: Option<String>,
    /// Tailrace signs in as this user.
    pub user: Option<Template>,
    /// The user has this password.
    pub password: Secret,
    /// This bearer token replaces `user` and `password`.
    pub token: Option<Secret>,
    /// This PEM file replaces the public certificate authorities.
    pub ca_file: Option<PathBuf>,
    /// This PEM file holds a client certificate.
    pub cert_file: Option<PathBuf>,
    /// This PEM file holds that certificate's key.
    pub key_file: Option<PathBuf>,
    /// Subjects are named after the topic, the record's schema, or both.
    pub subjects: Subjects,
    /// Tailrace registers the schemas that a subject lacks.
    #[schemars(extend("default" = true))]
    pub auto_register: Option<bool>,
    /// This names the registry in Glue, or the group in Apicurio.
    pub name: Option<String>,
    /// Keys' schemas use this in place of `name`. Set it for Glue, which names schemas by topic alone.
    pub key_name: Option<String>,
    /// New schemas in Glue get this compatibility rule.
    #[schemars(extend("default" = "BACKWARD"))]
    pub compatibility: Option<String>,
    /// With Apicurio, a record carries its schema's id in this form. `verify` cannot read ids in headers.
    #[schemars(extend("default" = "headers"))]
    pub framing: Option<Framing>,
    /// Glue is in this AWS region.
    pub region: Option<String>,
    /// Tailrace assumes this role for Glue.
    pub role_arn: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    #[default]
    Confluent,
    Apicurio,
    Glue,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Subjects {
    #[default]
    Topic,
    Record,
    TopicRecord,
}

/// A record names its schema before its data, by a zero and an id of four or of eight bytes, or else in a header.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Framing {
    Int,
    Long,
    Headers,
    #[serde(skip)]
    Glue,
}

impl RegistryConfig {
    pub(super) fn framing(&self) -> Framing {
        match self.api {
            Api::Confluent => Framing::Int,
            Api::Apicurio => self.framing.unwrap_or(Framing::Headers),
            Api::Glue => Framing::Glue,
        }
    }

    pub(super) fn urls(&self) -> impl Iterator<Item = &str> {
        self.url.iter().flat_map(|urls| urls.split(',')).map(str::trim)
    }

    pub(super) fn validate(&self, section: &str) -> Result<(), String> {
        let is_glue = self.api == Api::Glue;
        let is_url = |text: &str| url::Url::parse(text).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        let problem = if !is_glue && self.url.is_none() {
            "url is missing; give one such as \"http://registry:8081\""
        } else if self.urls().any(|url| url.contains('@')) {
            "url holds a sign-in; give that as `user` and `password`"
        } else if !self.urls().all(is_url) {
            "url must start with http:// or https://"
        } else if self.user.is_some() && self.token.is_some() {
            "token and `user` are two ways to sign in; give one"
        } else if self.cert_file.is_some() != self.key_file.is_some() {
            "cert_file and `key_file` go together; give both"
        } else if self.framing.is_some() && self.api != Api::Apicurio {
            "framing is only for the type \"apicurio\""
        } else if self.api == Api::Confluent && (self.name.is_some() || self.key_name.is_some()) {
            "name and `key_name` are only for the types \"apicurio\" and \"glue\""
        } else if !is_glue && (self.compatibility.is_some() || self.region.is_some() || self.role_arn.is_some()) {
            "compatibility, `region` and `role_arn` are only for the type \"glue\""
        } else {
            return Ok(());
        };
        Err(format!("{section}.{problem}"))
    }
}
