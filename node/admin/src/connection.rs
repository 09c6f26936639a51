//! This module reaches a cluster, and tells apart the ways in which that fails.

use std::{fmt, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use tailrace_coordinator::{
    ClientTls, DEFAULT_ADDRESS, Token, channel_to_trusted_user, describe_status, endpoint, is_loopback,
};
use tailrace_proto::admin_client::AdminClient;
use tokio::time::{Instant, sleep, timeout};
use tonic::{
    Code, Request, Response, Status,
    metadata::{Ascii, MetadataValue},
    transport::Channel,
};

use crate::{WaitArgs, exit};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Args)]
pub struct ClusterArgs {
    /// Print JSON, for scripts
    #[arg(long)]
    pub(crate) json: bool,
    /// Ask this node of the cluster, or try several in turn
    #[arg(long, env = "TAILRACE_CLUSTER", default_value = DEFAULT_ADDRESS, value_delimiter = ',')]
    #[arg(value_name = "HOST:PORT", help_heading = "Connection")]
    cluster: Vec<String>,
    /// Use this folder from `tailrace certs`: its ca.pem and, without a token, its admin or else its reader certificate
    #[arg(long, env = "TAILRACE_TLS_DIR", value_name = "DIR", help_heading = "Connection")]
    tls_dir: Option<PathBuf>,
    /// Turn TLS on, and trust this certificate authority
    #[arg(long, env = "TAILRACE_TLS_CA", value_name = "FILE", help_heading = "Connection")]
    tls_ca: Option<PathBuf>,
    /// Present this client certificate
    #[arg(long, requires = "tls_key", value_name = "FILE", help_heading = "Connection")]
    tls_cert: Option<PathBuf>,
    /// Read the client certificate's key from this file
    #[arg(long, requires = "tls_cert", value_name = "FILE", help_heading = "Connection")]
    tls_key: Option<PathBuf>,
    /// Read the admin or read-only token from this file. TAILRACE_TOKEN may hold the token instead
    #[arg(long, env = "TAILRACE_TOKEN_FILE", value_name = "FILE", help_heading = "Connection")]
    token_file: Option<PathBuf>,
}

/// A failure is an error with an exit code of its own.
#[derive(Debug)]
pub(crate) struct Failure {
    pub code: u8,
    pub message: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

pub(crate) struct Cluster {
    nodes: Vec<(String, Channel)>,
    authorization: Option<MetadataValue<Ascii>>,
    tls: Option<ClientTls>,
    /// This user owns the token's file, and so knows the token already.
    token_owner: Option<u32>,
}

impl ClusterArgs {
    pub(crate) fn connect(&self) -> Result<Cluster> {
        let token = match (&self.token_file, std::env::var("TAILRACE_TOKEN")) {
            (Some(path), _) => Some(Token::read(path)?),
            (None, Ok(text)) if !text.is_empty() => Some(Token::new(&text).context("cannot use TAILRACE_TOKEN")?),
            (None, _) => None,
        };
        let tls = self.tls(token.is_some())?;
        ensure!(
            token.is_none() || tls.is_some() || self.cluster.iter().all(|address| is_loopback(address)),
            "beyond loopback, a token is sent only over TLS; add --tls-ca or --tls-dir"
        );
        let mut authorization = token.map(|token| MetadataValue::try_from(token.bearer())).transpose()?;
        if let Some(value) = &mut authorization {
            value.set_sensitive(true);
        }

        let token_owner = self
            .token_file
            .as_ref()
            .and_then(|path| Some(path.metadata().ok()?.uid()));
        let mut cluster = Cluster {
            nodes: Vec::new(),
            authorization,
            tls,
            token_owner,
        };
        for address in &self.cluster {
            cluster.add_node(address.clone()).context("cannot use --cluster")?;
        }
        Ok(cluster)
    }

    fn tls(&self, has_token: bool) -> Result<Option<ClientTls>> {
        let Some(ca) = self
            .tls_ca
            .clone()
            .or_else(|| Some(self.tls_dir.as_ref()?.join("ca.pem")))
        else {
            ensure!(
                self.tls_cert.is_none(),
                "--tls-cert needs --tls-ca, to verify the cluster"
            );
            return Ok(None);
        };
        let from_folder = || {
            if has_token {
                return None;
            }
            let folder = self.tls_dir.as_ref()?;
            let pairs = ["admin", "reader"]
                .map(|role| (folder.join(format!("{role}.pem")), folder.join(format!("{role}.key"))));
            pairs.into_iter().find(|(_, key)| key.exists())
        };
        let identity = self.tls_cert.clone().zip(self.tls_key.clone()).or_else(from_folder);
        ClientTls::load(
            &ca,
            identity.as_ref().map(|(cert, key)| (cert.as_path(), key.as_path())),
        )
        .map(Some)
    }
}

impl Cluster {
    /// This method tries each node until one has an answer. `send` is a method of the client.
    pub async fn call<Q: Clone, A>(
        &self,
        send: impl AsyncFn(&mut AdminClient<Channel>, Request<Q>) -> Result<Response<A>, Status>,
        message: Q,
    ) -> Result<A> {
        let mut causes = Vec::new();
        for (address, channel) in &self.nodes {
            let mut client = AdminClient::new(channel.clone()).max_decoding_message_size(usize::MAX);
            let mut request = Request::new(message.clone());
            if let Some(authorization) = &self.authorization {
                request.metadata_mut().insert("authorization", authorization.clone());
            }
            let answer = timeout(CALL_TIMEOUT, send(&mut client, request)).await;
            let status = match answer.unwrap_or_else(|_| Err(Status::unavailable("it does not answer"))) {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => status,
            };
            match status.code() {
                Code::Unauthenticated | Code::PermissionDenied => {
                    bail!(Failure {
                        code: exit::DENIED,
                        message: format!("{address}: {}", status.message())
                    })
                }
                Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal | Code::Unimplemented => {
                    causes.push(format!(
                        "{address}: {}{}",
                        describe_status(&status),
                        self.advice(&status)
                    ));
                }
                _ => return Err(anyhow!("{}", status.message())),
            }
        }
        bail!(Failure {
            code: exit::UNREACHABLE,
            message: format!("cannot reach the cluster at {}", causes.join("; nor at "))
        })
    }

    pub fn also_try(&mut self, addresses: impl Iterator<Item = String>) {
        let may_call_any = self.authorization.is_none() || self.tls.is_some();
        for address in addresses.filter(|address| may_call_any || is_loopback(address)) {
            // A malformed address only leaves one fewer to try.
            let _ = self.add_node(address);
        }
    }

    fn add_node(&mut self, address: String) -> Result<()> {
        let endpoint = endpoint(&address, self.tls.as_ref())?;
        let sends_bare_token = self.authorization.is_some() && self.tls.is_none();
        let channel = if sends_bare_token {
            channel_to_trusted_user(&endpoint, self.token_owner)
        } else {
            endpoint.connect_lazy()
        };
        self.nodes.push((address, channel));
        Ok(())
    }

    fn advice(&self, status: &Status) -> &'static str {
        let is_from_node = std::error::Error::source(status).is_none() && status.code() == Code::Unavailable;
        match (is_from_node, self.tls.is_some()) {
            (true, _) => "",
            (false, true) => " (check --cluster, and that the node uses TLS from the same authority)",
            (false, false) => {
                " (check --cluster or TAILRACE_CLUSTER; a node that uses TLS needs --tls-dir or --tls-ca)"
            }
        }
    }
}

impl WaitArgs {
    /// This method returns whether the goal was reached. The change is recorded by now, so losing the cluster for a
    /// while is no failure.
    pub async fn until(&self, goal: &str, is_reached: impl AsyncFn() -> Result<bool>) -> Result<bool> {
        if self.no_wait {
            return Ok(false);
        }
        let started = Instant::now();
        loop {
            match is_reached().await {
                Ok(true) => return Ok(true),
                Err(error)
                    if error
                        .downcast_ref()
                        .is_none_or(|it: &Failure| it.code != exit::UNREACHABLE) =>
                {
                    return Err(error);
                }
                _ if started.elapsed() >= self.timeout => {
                    let waited = humantime::format_duration(self.timeout);
                    let message =
                        format!("still waiting for {goal} after {waited}; the change stands, see `tailrace status`");
                    bail!(Failure {
                        code: exit::STILL_WAITING,
                        message
                    });
                }
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }
}
