//! A client reaches its brokers with these settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use openssl::ssl::SslContext;

use crate::ScramDigest;

#[derive(Clone)]
pub struct Config {
    pub bootstrap: Vec<Address>,
    pub client_id: String,
    pub tls: Option<Tls>,
    pub sasl: Option<Sasl>,
    /// A connection or an answer may take this long. A failing request is tried again for as long.
    pub request_timeout: Duration,
    /// Two attempts to connect to one broker lie at least this far apart.
    pub reconnect_backoff: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(formatter, "[{host}]:{port}")
        } else {
            write!(formatter, "{host}:{port}")
        }
    }
}

#[derive(Clone)]
pub struct Tls {
    pub context: SslContext,
    pub verifies_host: bool,
}

#[derive(Clone)]
pub enum Sasl {
    Plain {
        user: String,
        password: String,
    },
    Scram {
        digest: ScramDigest,
        user: String,
        password: String,
    },
    OAuthBearer(Arc<dyn TokenProvider>),
}

#[derive(Clone)]
pub struct BearerToken {
    pub text: String,
    pub extensions: Vec<(String, String)>,
}

/// The provider is asked each time that a connection signs in, so it should keep a token while that is fresh.
#[async_trait]
pub trait TokenProvider: Send + Sync {
    async fn token(&self) -> Result<BearerToken, Box<dyn std::error::Error + Send + Sync>>;
}
