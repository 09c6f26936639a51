//! This module gives the producer the TLS setup that librdkafka makes from the same settings. Both use OpenSSL, so a
//! file or a certificate that one accepts, the other does too.

use std::path::Path;

use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::ssl::{SslContext, SslContextBuilder, SslFiletype, SslMethod, SslMode, SslVerifyMode};
use openssl::x509::X509;
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::X509VerifyFlags;
use tailrace_change::Result;
use tailrace_producer::Tls;

use crate::revealed::RevealedSettings;

type Step = fn(&mut SslContextBuilder, &str, &RevealedSettings) -> anyhow::Result<()>;

/// A certificate stands before its key, which OpenSSL then checks against it.
const STEPS: [(&str, Step); 11] = [
    ("ssl.cipher.suites", |context, list, _| {
        Ok(context.set_cipher_list(list)?)
    }),
    ("ssl.curves.list", |context, list, _| Ok(context.set_groups_list(list)?)),
    ("ssl.sigalgs.list", |context, list, _| {
        Ok(context.set_sigalgs_list(list)?)
    }),
    ("ssl.ca.location", |context, path, _| trust_location(context, path)),
    ("ssl.ca.pem", |context, pem, _| trust(context, pem.as_bytes())),
    ("ssl.crl.location", |context, path, _| check_revocations(context, path)),
    ("ssl.certificate.location", |context, path, _| {
        present(context, &std::fs::read(path)?)
    }),
    ("ssl.certificate.pem", |context, pem, _| {
        present(context, pem.as_bytes())
    }),
    ("ssl.key.location", |context, path, settings| {
        use_key(context, &std::fs::read(path)?, settings)
    }),
    ("ssl.key.pem", |context, pem, settings| {
        use_key(context, pem.as_bytes(), settings)
    }),
    ("ssl.keystore.location", use_keystore),
];

/// This function reads files, and so blocks.
pub fn tls_of(settings: &RevealedSettings) -> Result<Tls> {
    let unusable = |key, error: anyhow::Error| settings.invalid(key, format!("cannot be used: {error}"));
    let mut context = new_context(settings).map_err(|error| unusable("security.protocol", error))?;
    for (key, step) in STEPS {
        if let Some(value) = settings.get(key) {
            step(&mut context, value, settings).map_err(|error| unusable(key, error))?;
        }
    }
    Ok(Tls {
        context: context.build(),
        verifies_host: settings.word("ssl.endpoint.identification.algorithm").as_deref() != Some("none"),
    })
}

fn new_context(settings: &RevealedSettings) -> anyhow::Result<SslContextBuilder> {
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    // A write that the socket cannot take at once is repeated from another address.
    context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE | SslMode::RELEASE_BUFFERS);
    context.set_verify(match settings.flag("enable.ssl.certificate.verification") {
        Some(false) => SslVerifyMode::NONE,
        _ => SslVerifyMode::PEER,
    });
    if settings.get("ssl.ca.location").or(settings.get("ssl.ca.pem")).is_none() {
        context.set_default_verify_paths()?;
    }
    Ok(context)
}

fn trust_location(context: &mut SslContextBuilder, location: &str) -> anyhow::Result<()> {
    let path = Path::new(location);
    if location == "probe" {
        Ok(context.set_default_verify_paths()?)
    } else if path.is_dir() {
        Ok(context.load_verify_locations(None, Some(path))?)
    } else {
        trust(context, &std::fs::read(path)?)
    }
}

fn trust(context: &mut SslContextBuilder, pem: &[u8]) -> anyhow::Result<()> {
    for certificate in certificates(pem)? {
        context.cert_store_mut().add_cert(certificate)?;
    }
    Ok(())
}

fn check_revocations(context: &mut SslContextBuilder, path: &str) -> anyhow::Result<()> {
    let store = context.cert_store_mut();
    store
        .add_lookup(X509Lookup::file())?
        .load_crl_file(path, SslFiletype::PEM)?;
    Ok(store.set_flags(X509VerifyFlags::CRL_CHECK)?)
}

fn present(context: &mut SslContextBuilder, pem: &[u8]) -> anyhow::Result<()> {
    let mut chain = certificates(pem)?;
    context.set_certificate(&chain.remove(0))?;
    Ok(chain
        .into_iter()
        .try_for_each(|issuer| context.add_extra_chain_cert(issuer))?)
}

fn certificates(pem: &[u8]) -> anyhow::Result<Vec<X509>> {
    let certificates = X509::stack_from_pem(pem)?;
    anyhow::ensure!(!certificates.is_empty(), "it holds no certificate in PEM format");
    Ok(certificates)
}

/// The password is always given, since OpenSSL would otherwise ask for one at the terminal.
fn use_key(context: &mut SslContextBuilder, pem: &[u8], settings: &RevealedSettings) -> anyhow::Result<()> {
    let password = settings.get("ssl.key.password").unwrap_or_default();
    let key = PKey::private_key_from_pem_passphrase(pem, password.as_bytes())?;
    Ok(context.set_private_key(&key)?)
}

fn use_keystore(context: &mut SslContextBuilder, path: &str, settings: &RevealedSettings) -> anyhow::Result<()> {
    let password = settings.get("ssl.keystore.password").unwrap_or_default();
    let store = Pkcs12::from_der(&std::fs::read(path)?)?.parse2(password)?;
    let (Some(certificate), Some(key)) = (store.cert, store.pkey) else {
        anyhow::bail!("it lacks a certificate or its key");
    };
    context.set_certificate(&certificate)?;
    context.set_private_key(&key)?;
    let mut issuers = store.ca.into_iter().flatten();
    Ok(issuers.try_for_each(|issuer| context.add_extra_chain_cert(issuer))?)
}
