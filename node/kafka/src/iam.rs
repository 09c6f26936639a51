//! This module makes the tokens that sign in to Amazon MSK with IAM.

use std::time::{Duration, Instant};

use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::{StaticConfiguration, WebIdentityTokenCredentialsProvider};
use aws_types::region::Region;
use aws_types::sdk_config::SharedCredentialsProvider;
use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_producer::BearerToken;

use crate::REQUEST_TIMEOUT;
use crate::tokens::Token;

/// MSK refuses a re-authentication under another principal, and the session's name is part of that.
const SESSION_NAME: &str = "tailrace";

/// This struct reads `[sink.msk_iam]` or `[source.msk_iam]`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IamConfig {
    /// The Kafka cluster is in this AWS region.
    region: String,
    /// Tailrace assumes this AWS role.
    role_arn: Option<String>,
    /// A new token is signed this often, up to `"10m"`.
    #[serde(default = "default_refresh", with = "humantime_serde")]
    #[schemars(with = "String")]
    token_refresh: Duration,
}

/// A token expires with its credentials, and temporary ones may have as little as five minutes left.
fn default_refresh() -> Duration {
    Duration::from_secs(120)
}

impl IamConfig {
    pub fn validate(&self) -> Result<(), String> {
        if self.region.is_empty()
            || !self
                .region
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || letter == '-')
        {
            return Err(format!(
                "msk_iam.region {:?} is not a region such as \"eu-west-1\"",
                self.region
            ));
        }
        if !(1..=600).contains(&self.token_refresh.as_secs()) {
            return Err("msk_iam.token_refresh must be from \"1s\" to \"10m\", since a token lasts 15 minutes".into());
        }
        Ok(())
    }

    pub(crate) async fn token(&self) -> Result<Token> {
        let region = Region::new(self.region.clone());
        let signing = async {
            match (
                self.role_arn.clone(),
                unnamed_web_identity(|name| std::env::var(name).ok()),
            ) {
                (Some(role), _) => {
                    aws_msk_iam_sasl_signer::generate_auth_token_from_role(region, role, SESSION_NAME.into()).await
                }
                (None, Some(identity)) => {
                    let provider = usual_chain_with(identity, region.clone());
                    aws_msk_iam_sasl_signer::generate_auth_token_from_credentials_provider(region, provider).await
                }
                (None, None) => aws_msk_iam_sasl_signer::generate_auth_token(region).await,
            }
        };
        let signed = tokio::time::timeout(REQUEST_TIMEOUT, signing).await.map_err(no_token)?;
        let (text, expires_unix_millis) = signed.map_err(no_token)?;
        Ok(Token {
            bearer: BearerToken {
                text,
                extensions: Vec::new(),
            },
            expires_unix_millis,
            stale_at: Instant::now() + self.token_refresh,
        })
    }
}

/// This function returns the environment's web identity, as on EKS, unless that names its session. The SDK would put
/// the time into the name.
fn unnamed_web_identity(variable: impl Fn(&str) -> Option<String>) -> Option<StaticConfiguration> {
    if variable("AWS_ROLE_SESSION_NAME").is_some() {
        return None;
    }
    Some(StaticConfiguration {
        web_identity_token_file: variable("AWS_WEB_IDENTITY_TOKEN_FILE")?.into(),
        role_arn: variable("AWS_ROLE_ARN")?,
        session_name: SESSION_NAME.into(),
    })
}

/// This function builds the SDK's chain of providers in its own order. The SDK never looks past a web identity that is
/// set.
fn usual_chain_with(identity: StaticConfiguration, region: Region) -> SharedCredentialsProvider {
    let config = ProviderConfig::without_region().with_region(Some(region));
    let profile = ProfileFileCredentialsProvider::builder().configure(&config).build();
    let web = WebIdentityTokenCredentialsProvider::builder()
        .configure(&config)
        .static_configuration(identity)
        .build();
    let chain = CredentialsProviderChain::first_try("Environment", EnvironmentVariableCredentialsProvider::new());
    SharedCredentialsProvider::new(chain.or_else("Profile", profile).or_else("WebIdentityToken", web))
}

fn no_token(cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Blocked,
        format!("msk_iam: cannot make a token: {cause}"),
        "Give the node AWS credentials in the environment, a profile or a role, with the right to assume role_arn if set.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_web_identity_gets_a_steady_session_name_unless_it_has_one() {
        let session_name = |set: &[&str]| {
            unnamed_web_identity(|name| set.contains(&name).then(|| "x".to_owned())).map(|it| it.session_name)
        };
        let all = ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME"];
        assert_eq!(session_name(&all[..2]).as_deref(), Some(SESSION_NAME));
        assert_eq!([session_name(&all), session_name(&[])], [None, None]);
    }
}
