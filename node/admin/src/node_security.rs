//! This module reads the security flags of `tailrace node`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use tailrace_coordinator::{Security, TlsFiles, Token};

#[derive(Clone, Debug, Default, Args)]
pub struct NodeSecurityArgs {
    /// Use this folder from `tailrace certs`: its ca.pem, node.pem, node.key and any admin.token and reader.token
    #[arg(long, env = "TAILRACE_TLS_DIR", value_name = "DIR", help_heading = "Security")]
    tls_dir: Option<PathBuf>,
    /// Trust the certificates that this authority signed
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    tls_ca: Option<PathBuf>,
    /// Present this certificate
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    tls_cert: Option<PathBuf>,
    /// Read the certificate's key from this file
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    tls_key: Option<PathBuf>,
    /// Allow every command to callers with this token
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    admin_token_file: Option<PathBuf>,
    /// Allow the commands that change nothing to callers with this token
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    reader_token_file: Option<PathBuf>,
    /// Trust every caller, without TLS. Anyone who reaches the port controls the cluster
    #[arg(long, help_heading = "Security")]
    insecure: bool,
}

impl TryFrom<NodeSecurityArgs> for Security {
    type Error = anyhow::Error;

    fn try_from(args: NodeSecurityArgs) -> Result<Self> {
        let in_folder = |name: &str| Some(args.tls_dir.as_ref()?.join(name));
        let ca = args.tls_ca.or_else(|| in_folder("ca.pem"));
        let cert = args.tls_cert.or_else(|| in_folder("node.pem"));
        let key = args.tls_key.or_else(|| in_folder("node.key"));
        let tls = match (ca, cert, key) {
            (Some(ca), Some(cert), Some(key)) => Some(TlsFiles { ca, cert, key }),
            (None, None, None) => None,
            _ => bail!("TLS needs all of --tls-ca, --tls-cert and --tls-key, or else --tls-dir"),
        };
        let token = |given: Option<PathBuf>, name| {
            given
                .or_else(|| in_folder(name).filter(|path| path.exists()))
                .map(|path| Token::read(&path))
                .transpose()
        };
        Ok(Self {
            tls,
            admin_token: token(args.admin_token_file, "admin.token")?,
            read_token: token(args.reader_token_file, "reader.token")?,
            insecure: args.insecure,
        })
    }
}
