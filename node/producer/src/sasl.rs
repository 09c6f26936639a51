//! This module signs a connection in. The same steps renew its session (KIP-368).

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest};

use crate::connection::Connection;
use crate::scram::Scram;
use crate::{BearerToken, Error, Result, Sasl};

/// This function returns how long the session lasts, unless it is unlimited.
pub async fn sign_in(connection: &mut Connection, sasl: &Sasl) -> Result<Option<Duration>> {
    let last = match sasl {
        Sasl::Plain { user, password } => {
            choose(connection, "PLAIN").await?;
            step(connection, format!("\0{user}\0{password}")).await?
        }
        Sasl::Scram { digest, user, password } => {
            choose(connection, digest.mechanism()).await?;
            let scram = Scram::new(*digest, user);
            let challenge = step(connection, scram.first_message()).await?;
            let proof = scram.prove(password, &challenge.auth_bytes);
            let proof = proof.map_err(|cause| failed(connection, cause))?;
            let last = step(connection, proof.message).await?;
            if last.auth_bytes != proof.expected_answer {
                return Err(failed(connection, "the broker does not know the password".into()));
            }
            last
        }
        Sasl::OAuthBearer(provider) => {
            let token = provider.token().await.map_err(|error| Error::Token(error.into()))?;
            choose(connection, "OAUTHBEARER").await?;
            let last = step(connection, bearer_message(&token)).await?;
            // A broker that accepts the token says nothing. Any challenge is its reason to refuse.
            if !last.auth_bytes.is_empty() {
                return Err(failed(connection, String::from_utf8_lossy(&last.auth_bytes).into()));
            }
            last
        }
    };
    Ok((last.session_lifetime_ms > 0).then(|| Duration::from_millis(last.session_lifetime_ms as u64)))
}

async fn choose(connection: &mut Connection, mechanism: &'static str) -> Result<()> {
    let request = SaslHandshakeRequest::default().with_mechanism(mechanism.into());
    let answer = connection.ask(request).await?;
    let cause = match ResponseError::try_from_code(answer.error_code) {
        None => return Ok(()),
        Some(ResponseError::UnsupportedSaslMechanism) => {
            let offered = Vec::from_iter(answer.mechanisms.iter().map(|name| name.as_str()));
            format!("it takes {}, and not {mechanism}", offered.join(" or "))
        }
        Some(ResponseError::IllegalSaslState) => "this listener does not use SASL".to_owned(),
        Some(code) => code.to_string(),
    };
    Err(failed(connection, cause))
}

async fn step(connection: &mut Connection, message: String) -> Result<SaslAuthenticateResponse> {
    let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
    let answer = connection.ask(request).await?;
    let Some(code) = ResponseError::try_from_code(answer.error_code) else {
        return Ok(answer);
    };
    let cause = answer.error_message.map_or(code.to_string(), |words| words.to_string());
    Err(failed(connection, cause))
}

/// RFC 7628 lays this message out.
fn bearer_message(BearerToken { text, extensions }: &BearerToken) -> String {
    let extensions = extensions.iter().map(|(key, value)| format!("{key}={value}\x01"));
    format!("n,,\x01auth=Bearer {text}\x01{}\x01", String::from_iter(extensions))
}

fn failed(connection: &Connection, cause: String) -> Error {
    let broker = connection.broker.clone();
    Error::Authentication { broker, cause }
}
