use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tailrace_admin::NodeSecurityArgs;
use tailrace_coordinator::{MemberConfig, Timing};
use tailrace_runtime::NodeExit;

use super::log::LogArgs;
use super::{Resources, Signals};

#[derive(clap::Args)]
pub struct NodeArgs {
    /// Keep the node's identity and its copy of the cluster's state in this folder. Never copy it to make another node
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Serve gRPC, the dashboard, /metrics, /healthz and /readyz here [default: as at the last start, or
    /// 127.0.0.1:7400]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Tell other nodes to reach this one at this address. It is needed when --listen is 0.0.0.0
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Put the node in this failure zone [default: as at the last start, or "default"]
    #[arg(long, value_name = "NAME")]
    zone: Option<String>,
    /// Join the cluster of these nodes. Without this, a new data folder founds a cluster
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    join: Vec<String>,
    /// Let the first node in --join found the cluster, once all the others there answer that they have none
    #[arg(long, requires = "join")]
    bootstrap: bool,
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[arg(help = format!(
        "Let a silent node keep its tasks this long, from 1s to 10m [default: {}]",
        humantime::format_duration(Timing::default().lease)
    ))]
    lease: Option<Duration>,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    security: NodeSecurityArgs,
}

pub async fn run(args: NodeArgs) -> Result<ExitCode> {
    args.log.start(false);
    let mut signals = Signals::listen()?;
    let NodeArgs {
        data_dir,
        listen,
        advertise,
        zone,
        join,
        bootstrap,
        lease,
        resources,
        security,
        log: _,
    } = args;
    let listen = listen.unwrap_or_default();
    let zone = zone.unwrap_or_default();
    let timing = lease.map_or(Timing::default(), |lease| Timing {
        lease,
        ..Timing::default()
    });
    let security = security.try_into()?;
    let config = MemberConfig {
        data_dir,
        listen,
        advertise,
        zone,
        join,
        bootstrap,
        security,
        timing,
        raises_priority: true,
    };
    let (member, runner) = tokio::select! {
        started = super::start(config, &resources, None, false) => started?,
        () = signals.next() => return Ok(ExitCode::SUCCESS),
    };
    let (outcome, exit) = runner
        .run(async {
            tokio::select! {
                error = member.failed() => return Err(error),
                () = signals.next() => tracing::info!("handing tasks over; signal again to stop at once"),
            }
            tokio::select! {
                () = member.hand_over() => {}
                () = signals.next() => {}
            }
            Ok(())
        })
        .await?;
    // A task that has not drained must not be given away before its lease has run out.
    if exit == NodeExit::Drained {
        member.shutdown().await;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}
