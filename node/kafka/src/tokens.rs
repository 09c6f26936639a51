//! This module keeps the OAUTHBEARER token that a pipeline's clients share.
//!
//! librdkafka asks for tokens through an event that some of its clients never get to serve. So each client is handed
//! the current token whenever it is used, and presents that at its next connect or re-authentication.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::time::Instant;

use async_trait::async_trait;
use rdkafka::bindings as sys;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Code;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_producer::{BearerToken, TokenProvider};
use tokio::runtime::Handle;

use crate::{ConnectionConfig, KafkaContext, oauth};

#[derive(Clone)]
pub struct Token {
    pub bearer: BearerToken,
    pub expires_unix_millis: i64,
    /// A new token is made from this time on.
    pub stale_at: Instant,
}

pub struct Tokens {
    config: ConnectionConfig,
    current: tokio::sync::Mutex<Option<Token>>,
}

impl Tokens {
    /// This function returns `None` unless the clients sign in with tokens.
    pub fn of(config: &ConnectionConfig) -> Option<Self> {
        (config.msk_iam.is_some() || oauth::is_configured(&config.client)).then(|| Self {
            config: config.clone(),
            current: Default::default(),
        })
    }

    /// This method gives the client a fresh token. The call is cheap unless the client's token is stale.
    pub fn authorize(&self, client: &Client<KafkaContext>, runtime: &Handle) -> Result<()> {
        let stale_at = *client.context().token_stale_at.lock();
        if stale_at.is_some_and(|time| time > Instant::now()) {
            return Ok(());
        }
        let token = tokio::task::block_in_place(|| runtime.block_on(self.fresh()))?;
        set_token(client, &token).map_err(|cause| {
            let section = self.config.section;
            let fix = match self.config.msk_iam {
                Some(_) => format!("Leave security.protocol and sasl.mechanism out of [{section}.client]."),
                None => format!(
                    "Set security.protocol to SASL_SSL and sasl.mechanism to OAUTHBEARER in [{section}.client]."
                ),
            };
            Error::new(
                ErrorKind::Config,
                format!("{section}: the client takes no token: {cause}"),
                fix,
            )
        })?;
        *client.context().token_stale_at.lock() = Some(token.stale_at);
        Ok(())
    }

    async fn fresh(&self) -> Result<Token> {
        let mut current = self.current.lock().await;
        if let Some(token) = current.as_ref().filter(|token| token.stale_at > Instant::now()) {
            return Ok(token.clone());
        }
        let token = match &self.config.msk_iam {
            Some(iam) => iam.token().await.map_err(|error| error.context(self.config.section))?,
            None => oauth::token(&self.config.reveal()?).await?,
        };
        Ok(current.insert(token).clone())
    }
}

#[async_trait]
impl TokenProvider for Tokens {
    async fn token(&self) -> Result<BearerToken, Box<dyn std::error::Error + Send + Sync>> {
        Ok(self.fresh().await?.bearer)
    }
}

fn set_token(client: &Client<KafkaContext>, token: &Token) -> Result<(), String> {
    let c_string = |text: &String| CString::new(text.as_str()).map_err(|error| error.to_string());
    let text = c_string(&token.bearer.text)?;
    let extensions = token.bearer.extensions.iter().flat_map(|(key, value)| [key, value]);
    let extensions = extensions.map(c_string).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<*const c_char> = extensions.iter().map(|text| text.as_ptr()).collect();
    let mut message = [0; 256];
    // SAFETY: the client is alive, all strings end in NUL and are copied, and both arrays have the lengths given.
    let code = Code::from(unsafe {
        sys::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            text.as_ptr(),
            token.expires_unix_millis,
            c"tailrace".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            message.as_mut_ptr(),
            message.len(),
        )
    });
    if code == Code::NoError {
        Ok(())
    } else {
        Err(code.to_string())
    }
}
