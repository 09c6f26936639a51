//! This module sets up TLS for the node's port. tonic's own TLS offers only HTTP/2, which probes and scrapers may not
//! speak.

use std::{io, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures_util::{Stream, StreamExt};
use rustls::{
    RootCertStore, ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{PrivateKeyDer, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::transport::server::TcpIncoming;
use tracing::debug;

use crate::{
    TlsFiles,
    security::{certificates, read},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const CONCURRENT_HANDSHAKES: usize = 1024;

pub(super) fn acceptor(files: &TlsFiles) -> Result<TlsAcceptor> {
    let (ca_path, cert_path, key_path) = (files.ca.display(), files.cert.display(), files.key.display());
    let provider = Arc::new(aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    for authority in certificates(&files.ca)? {
        roots.add(authority).with_context(|| format!("cannot use {ca_path}"))?;
    }
    // A caller without a certificate may yet have a token, or want only /healthz.
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .allow_unauthenticated()
        .build()?;

    let chain = certificates(&files.cert)?;
    verifier
        .verify_client_cert(&chain[0], &chain[1..], UnixTime::now())
        .with_context(|| format!("other nodes would refuse {cert_path}: it must be signed by {ca_path}"))?;
    // The parser's own error may quote the file.
    let key = PrivateKeyDer::from_pem_slice(&read(&files.key)?).map_err(|_| anyhow!("{key_path} holds no PEM key"))?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)
        .with_context(|| format!("{key_path} is not the key of {cert_path}"))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}

pub(super) fn handshakes(
    incoming: TcpIncoming,
    acceptor: TlsAcceptor,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
    let handshake = move |connection: io::Result<TcpStream>| {
        let acceptor = acceptor.clone();
        async move { timeout(HANDSHAKE_TIMEOUT, acceptor.accept(connection?)).await? }
    };
    incoming
        .map(handshake)
        .buffer_unordered(CONCURRENT_HANDSHAKES)
        .filter(|connection| {
            std::future::ready(
                connection
                    .as_ref()
                    .inspect_err(|error| debug!("a TLS handshake failed: {error}"))
                    .is_ok(),
            )
        })
}
