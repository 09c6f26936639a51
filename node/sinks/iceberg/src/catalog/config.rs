//! These settings choose a catalog, and say how to sign in to it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_settings::{Secret, Template};

use crate::store::config::is_url;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CatalogType {
    Folder,
    Rest,
    Glue,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CatalogConfig {
    /// The catalog is of this kind.
    #[serde(rename = "type")]
    pub kind: CatalogType,
    /// This is a REST catalog's address without `/v1`, or another endpoint for Glue.
    pub uri: Option<String>,
    /// This is the path prefix for a REST catalog that does not tell its own.
    pub prefix: Option<String>,
    /// Requests carry this bearer token.
    pub token: Option<Secret>,
    /// Tailrace signs in as this OAuth2 client.
    pub client_id: Option<Template>,
    /// The OAuth2 client has this secret.
    pub client_secret: Option<Secret>,
    /// Tokens come from this address, by default the catalog's own.
    pub oauth2_uri: Option<String>,
    /// Tokens are requested for this scope.
    #[schemars(extend("default" = "catalog"))]
    pub scope: Option<String>,
    /// Requests are signed for this AWS service, such as `"glue"` or `"s3tables"`.
    pub sigv4: Option<String>,
    /// This names a Glue catalog other than the account's own.
    pub catalog_id: Option<String>,
    /// New tables go into this folder if a REST catalog chooses none.
    pub location: Option<String>,
    /// This existing namespace of a REST catalog holds all of the pipeline's.
    pub parent_namespace: Option<String>,
    /// A REST catalog is asked for this access to its store. By default it is asked unless the pipeline has its own
    /// credentials.
    pub access_delegation: Option<AccessDelegation>,
    /// Each REST request carries these headers, whose values are secrets.
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AccessDelegation {
    VendedCredentials,
    RemoteSigning,
    None,
}

impl CatalogConfig {
    pub fn validate(&self) -> Result<(), String> {
        let auth_methods = [self.token.is_some(), self.client_secret.is_some(), self.sigv4.is_some()];
        let problem = match self.kind {
            _ if !self.uri.iter().chain(&self.oauth2_uri).all(|uri| is_url(uri)) => {
                "sink.catalog: a URI must start with http:// or https://, and hold no password"
            }
            CatalogType::Rest if self.uri.is_none() => "sink.catalog.uri is missing; give the REST catalog's address",
            CatalogType::Rest if auth_methods.iter().filter(|given| **given).count() > 1 => {
                "give only one of token, client_secret and sigv4 in [sink.catalog]"
            }
            CatalogType::Folder | CatalogType::Glue if auth_methods.contains(&true) => {
                "token, client_secret and sigv4 in [sink.catalog] need type = \"rest\""
            }
            CatalogType::Folder | CatalogType::Glue if self.location.is_some() => {
                "sink.catalog.location needs type = \"rest\"; other catalogs put new tables in sink.warehouse"
            }
            CatalogType::Folder | CatalogType::Glue if self.parent_namespace.is_some() => {
                "sink.catalog.parent_namespace needs type = \"rest\""
            }
            CatalogType::Folder | CatalogType::Glue if self.access_delegation.is_some() || !self.headers.is_empty() => {
                "access_delegation and headers in [sink.catalog] need type = \"rest\""
            }
            _ => return Ok(()),
        };
        Err(problem.into())
    }
}
