//! This module makes a cluster's authority, a certificate for each role, and two tokens.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::{
    model::unique_id,
    security::{NODE_SERVER_NAME, Role, read},
};

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 20 * 365;

/// This function makes everything, in a folder that holds no authority yet. Returns the files written.
///
/// `hosts` are further names and IP addresses for the nodes' certificate, for clients that check them.
pub fn create(folder: &Path, hosts: &[String], days: u32) -> Result<Vec<PathBuf>> {
    ensure!(
        !folder.join("ca.pem").exists() && !folder.join("ca.key").exists(),
        "{} holds an authority already; pass --renew to issue new certificates from it, or name another folder",
        folder.display()
    );
    let mut params = params(
        &format!("Tailrace authority {}", unique_id()),
        Vec::new(),
        AUTHORITY_DAYS,
    )?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = KeyPair::generate()?;

    let mut files = vec![
        ("ca.pem".to_owned(), params.self_signed(&key)?.pem()),
        ("ca.key".into(), key.serialize_pem()),
    ];
    files.extend(issue(&Issuer::new(params, key), hosts, days)?);
    for name in ["admin.token", "reader.token"] {
        files.push((name.to_owned(), format!("{:032x}\n", rand::random::<u128>())));
    }
    write_all(folder, files)
}

/// This function replaces the roles' certificates by new ones from the folder's authority. The old ones stay valid.
pub fn renew(folder: &Path, hosts: &[String], days: u32) -> Result<Vec<PathBuf>> {
    let text = |name| anyhow::Ok(String::from_utf8(read(&folder.join(name))?)?);
    let key = KeyPair::from_pem(&text("ca.key")?).context("ca.key holds no usable key")?;
    let issuer = Issuer::from_ca_cert_pem(&text("ca.pem")?, key).context("ca.pem holds no usable certificate")?;
    write_all(folder, issue(&issuer, hosts, days)?)
}

fn issue(issuer: &Issuer<KeyPair>, hosts: &[String], days: u32) -> Result<Vec<(String, String)>> {
    ensure!(
        (1..=AUTHORITY_DAYS).contains(&days),
        "--days must be from 1 to {AUTHORITY_DAYS}"
    );
    let mut files = Vec::new();
    for (name, role) in [("node", Role::Node), ("admin", Role::Admin), ("reader", Role::Reader)] {
        let (mut names, mut usages) = (Vec::new(), vec![ExtendedKeyUsagePurpose::ClientAuth]);
        if role == Role::Node {
            names.extend([NODE_SERVER_NAME, "localhost", "127.0.0.1"].map(String::from));
            names.extend_from_slice(hosts);
            usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let mut params = params(name, names, days)?;
        params
            .distinguished_name
            .push(DnType::OrganizationalUnitName, role.unit());
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = usages;
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        files.push((format!("{name}.pem"), params.signed_by(&key, issuer)?.pem()));
        files.push((format!("{name}.key"), key.serialize_pem()));
    }
    Ok(files)
}

fn params(common_name: &str, names: Vec<String>, days: u32) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names).context("a --host is not a DNS name or an IP address")?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // A certificate is valid a day early, for machines whose clocks are behind.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    Ok(params)
}

fn write_all(folder: &Path, files: Vec<(String, String)>) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mut written = Vec::new();
    for (name, text) in files {
        let (path, mode) = (folder.join(&name), if name.ends_with(".pem") { 0o644 } else { 0o600 });
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(mode)
            .open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?;
        written.push(path);
    }
    Ok(written)
}
