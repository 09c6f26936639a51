//! This module decides who may call what. One authority signs every certificate of a cluster, and a certificate's
//! organizational unit gives its role. Nodes change address, so they are verified by one fixed name that only their
//! certificates bear. Without TLS, a node on loopback authenticates by the user that a connection belongs to.

use std::{
    fmt,
    io::ErrorKind,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use subtle::ConstantTimeEq;
use tonic::{
    Request, Status,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};

use crate::local_user;

const LARGEST_FILE_MEBIBYTES: usize = 4;

pub(crate) const NODE_SERVER_NAME: &str = "tailrace-node";
const MIN_TOKEN_LENGTH: usize = 16;

/// The default is allowed on loopback only, and trusts the node's own user and root.
#[derive(Clone, Debug, Default)]
pub struct Security {
    pub tls: Option<TlsFiles>,
    pub admin_token: Option<Token>,
    pub read_token: Option<Token>,
    /// Without TLS, the node trusts every caller, and may listen on any address.
    pub insecure: bool,
}

/// A node knows this much of a caller on loopback.
#[derive(Clone, Copy)]
pub(crate) struct LocalCaller {
    /// The caller runs as the node's own user, or as root.
    pub is_trusted: bool,
    pub user: Option<u32>,
}

/// The audit list names a caller so.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Principal {
    pub who: String,
    pub address: Option<String>,
    pub api: String,
}

/// All three files are in PEM form.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone)]
pub struct Token(String);

impl Token {
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            text.len() >= MIN_TOKEN_LENGTH && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "a token must be {MIN_TOKEN_LENGTH} or more printable ASCII characters without spaces"
        );
        Ok(Self(text.to_owned()))
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::new(&String::from_utf8_lossy(&read(path)?)).with_context(|| format!("cannot use {}", path.display()))
    }

    /// This method returns the value of the `authorization` header.
    pub fn bearer(&self) -> String {
        format!("Bearer {}", self.0)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

/// Each role may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Reader,
    Admin,
    Node,
}

impl Role {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Reader => "tailrace-reader",
            Self::Admin => "tailrace-admin",
            Self::Node => "tailrace-node",
        }
    }

    fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let units: Vec<_> = certificate
            .subject()
            .iter_organizational_unit()
            .flat_map(|unit| unit.as_str())
            .collect();
        [Self::Node, Self::Admin, Self::Reader]
            .into_iter()
            .find(|role| units.contains(&role.unit()))
    }

    pub fn require(self, needed: Self) -> Result<(), Status> {
        match needed {
            _ if self >= needed => Ok(()),
            Self::Node => Err(Status::permission_denied("only a node's certificate may call this")),
            _ => Err(Status::permission_denied(
                "this role is read-only; use the admin token or certificate",
            )),
        }
    }
}

impl Security {
    /// This method returns whether nodes and operators are known by their users on this machine.
    pub(crate) fn authenticates_by_user(&self) -> bool {
        self.tls.is_none() && !self.insecure
    }

    pub(crate) fn check(&self, listen: SocketAddr) -> Result<()> {
        let Some(tls) = &self.tls else {
            ensure!(
                !self.insecure || (self.admin_token.is_none() && self.read_token.is_none()),
                "with --insecure, tokens protect nothing without TLS; make certificates with `tailrace certs` and pass --tls-dir"
            );
            ensure!(
                self.insecure || listen.ip().to_canonical().is_loopback(),
                "refusing to listen on {listen} without TLS, since anyone who reaches it would control the cluster; \
                 make certificates with `tailrace certs` and pass --tls-dir, or pass --insecure"
            );
            return if self.insecure {
                Ok(())
            } else {
                local_user::ensure_users_are_known()
            };
        };
        let (path, chain) = (tls.cert.display(), certificates(&tls.cert)?);
        ensure!(
            Role::of(&chain[0]) == Some(Role::Node),
            "{path} is not a node's certificate, which has OU={}; use node.pem from `tailrace certs`",
            Role::Node.unit()
        );
        let is_current = x509_parser::parse_x509_certificate(&chain[0]).is_ok_and(|(_, it)| it.validity().is_valid());
        ensure!(
            is_current,
            "{path} has expired or is not valid yet; renew it with `tailrace certs --renew`"
        );
        Ok(())
    }

    /// This method returns the greatest of the roles of the caller's user, of its certificate, which TLS has verified,
    /// and of its token.
    pub(crate) fn authenticate<T>(&self, request: &Request<T>) -> Result<Role, Status> {
        let is_trusted = (self.tls.is_none() && self.insecure)
            || request
                .extensions()
                .get::<LocalCaller>()
                .is_some_and(|caller| caller.is_trusted);
        // Any web page can make a browser post to loopback, as the browser's user.
        let is_from_web_page = request.metadata().contains_key("origin");
        if is_trusted && !is_from_web_page {
            return Ok(Role::Node);
        }
        let by_certificate = request.peer_certs().and_then(|chain| Role::of(chain.first()?));
        let header = request.metadata().get("authorization");
        let by_token = self.role_by_token(request);
        by_certificate.max(by_token).ok_or_else(|| match header {
            Some(_) => Status::unauthenticated("this node does not accept that token"),
            None if is_from_web_page => Status::unauthenticated("a request from a web page needs a token"),
            None if self.authenticates_by_user() => Status::unauthenticated(
                "this node takes commands only from its own user and root; use sudo, or give a token (--token-file) \
                 that the node was started with",
            ),
            None => Status::unauthenticated("give a token (--token-file) or a certificate (--tls-cert and --tls-key)"),
        })
    }

    fn role_by_token<T>(&self, request: &Request<T>) -> Option<Role> {
        let header = request.metadata().get("authorization")?;
        let is_offered = |token: &Token| bool::from(header.as_bytes().ct_eq(token.bearer().as_bytes()));
        [(&self.admin_token, Role::Admin), (&self.read_token, Role::Reader)]
            .into_iter()
            .find_map(|(token, role)| token.as_ref().is_some_and(is_offered).then_some(role))
    }

    /// This method names an authenticated caller by all that it has proven.
    pub(crate) fn principal<T>(&self, request: &Request<T>, api: &str) -> Principal {
        let user = request.extensions().get::<LocalCaller>().and_then(|caller| caller.user);
        let certificate = request.peer_certs().and_then(|chain| {
            let (_, certificate) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
            Some(format!("certificate {}", certificate.subject()))
        });
        let token = self.role_by_token(request).map(|role| match role {
            Role::Reader => "reader token".to_owned(),
            _ => "admin token".to_owned(),
        });
        let proofs = [user.map(|user| format!("local user {user}")), certificate, token];
        let who = Vec::from_iter(proofs.into_iter().flatten()).join(" with ");
        Principal {
            who: if who.is_empty() { "anonymous".into() } else { who },
            address: request.remote_addr().map(|it| it.ip().to_canonical().to_string()),
            api: api.to_owned(),
        }
    }
}

/// A client reaches a node over TLS with these settings.
#[derive(Clone)]
pub struct ClientTls(ClientTlsConfig);

impl ClientTls {
    /// `identity` is a certificate and its key.
    pub fn load(ca: &Path, identity: Option<(&Path, &Path)>) -> Result<Self> {
        certificates(ca)?;
        let mut config = ClientTlsConfig::new()
            .domain_name(NODE_SERVER_NAME)
            .timeout(Duration::from_secs(3))
            .ca_certificate(Certificate::from_pem(read(ca)?));
        if let Some((cert, key)) = identity {
            config = config.identity(Identity::from_pem(read(cert)?, read(key)?));
        }
        Ok(Self(config))
    }
}

/// This function returns a node's `HOST:PORT` as a gRPC endpoint that notices a dead or frozen peer.
pub fn endpoint(address: &str, tls: Option<&ClientTls>) -> Result<Endpoint> {
    let malformed = || format!("{address:?} is not an address of the form HOST:PORT");
    let scheme = if tls.is_some() { "https" } else { "http" };
    let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).with_context(malformed)?;
    ensure!(
        endpoint.uri().port().is_some() && !address.contains(['/', '@']),
        malformed()
    );
    let endpoint = endpoint
        .connect_timeout(Duration::from_secs(3))
        .http2_keep_alive_interval(Duration::from_secs(2))
        .keep_alive_timeout(Duration::from_secs(5));
    match tls {
        Some(tls) => endpoint
            .tls_config(tls.0.clone())
            .context("cannot use the TLS certificate and key"),
        None => Ok(endpoint),
    }
}

/// The result is never empty.
pub(crate) fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&read(path)?)
        .map_while(Result::ok)
        .collect();
    ensure!(!chain.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(chain)
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    match tailrace_settings::read_bytes(path, LARGEST_FILE_MEBIBYTES) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => {
            bail!(
                "{} is larger than 4 MiB, so it is no token, key or certificate",
                path.display()
            )
        }
        read => read.with_context(|| format!("cannot read {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_served_without_tls_unless_told() {
        let check = |insecure, listen: &str| {
            Security {
                insecure,
                ..Security::default()
            }
            .check(listen.parse().unwrap())
        };
        assert!(check(false, "127.0.0.2:1").is_ok() && check(false, "[::1]:1").is_ok());
        assert!(
            check(false, "0.0.0.0:1")
                .unwrap_err()
                .to_string()
                .contains("--insecure")
        );
        assert!(check(true, "0.0.0.0:1").is_ok());
    }
}
