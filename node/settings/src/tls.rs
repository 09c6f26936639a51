//! These settings say how a connection to a database uses TLS.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Tls {
    /// This says whether TLS is required and what is verified, as MySQL's `--ssl-mode` does.
    pub mode: TlsMode,
    /// This PEM file replaces the public certificate authorities in the `verify` modes. The server's certificate needs
    /// a subjectAltName.
    pub ca_file: Option<PathBuf>,
    /// This PEM file holds a client certificate.
    pub cert_file: Option<PathBuf>,
    /// This PEM file holds that certificate's key.
    pub key_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TlsMode {
    Disabled,
    #[default]
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

impl Tls {
    /// `section` is the one that holds these settings.
    pub fn validate(&self, section: &str) -> Result<(), String> {
        if self.cert_file.is_some() != self.key_file.is_some() {
            Err(format!(
                "{section}.tls.cert_file and {section}.tls.key_file go together; give both"
            ))
        } else if self.ca_file.is_some() && self.mode < TlsMode::VerifyCa {
            Err(format!(
                "{section}.tls.ca_file would not be used; set {section}.tls.mode to \"verify_ca\" or \"verify_identity\""
            ))
        } else {
            Ok(())
        }
    }
}

impl TlsMode {
    /// This function returns our name for a mode as MySQL's, MariaDB's or PostgreSQL's drivers name it.
    pub fn name_for(theirs: &str) -> Option<&'static str> {
        Some(match &*theirs.to_lowercase().replace('-', "_") {
            "disable" | "disabled" => "disabled",
            "allow" | "prefer" | "preferred" => "preferred",
            "require" | "required" | "trust" => "required",
            "verify_ca" => "verify_ca",
            "verify_full" | "verify_identity" => "verify_identity",
            _ => return None,
        })
    }
}
