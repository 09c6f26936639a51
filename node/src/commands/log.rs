//! The log is either for people, in which case [`Display`] writes it, or for machines.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing_subscriber::EnvFilter;

use crate::display::Display;

const DEFAULT_FILTER: &str = "info,openraft=off,ractor=off,rdkafka=off,zookeeper_client=off,h2=off,tonic=off,aws=off";

static IS_JSON: AtomicBool = AtomicBool::new(false);
static ENDS_WITH_STDOUT: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    /// Write lines for people to read
    Text,
    /// Write one object a line, with timestamp, level and message
    Json,
}

#[derive(clap::Args)]
pub struct LogArgs {
    /// Write the log to stderr in this form. TAILRACE_LOG sets its level, such as debug
    #[arg(long, env = "TAILRACE_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
}

impl LogArgs {
    /// A JSON log has no line of progress.
    pub fn start(&self, with_progress: bool) -> Option<Display> {
        let filter = EnvFilter::new(format!(
            "{DEFAULT_FILTER},{}",
            std::env::var("TAILRACE_LOG").unwrap_or_default()
        ));
        if let LogFormat::Text = self.log_format {
            return Some(Display::start(filter, with_progress));
        }
        let log = tracing_subscriber::fmt()
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .with_target(false);
        log.with_env_filter(filter).with_writer(|| Stderr).init();
        IS_JSON.store(true, Relaxed);
        None
    }
}

/// This function says why the process ends, in the log's form.
pub fn log_exit_cause(error: &anyhow::Error) {
    if IS_JSON.load(Relaxed) {
        tracing::error!("{error:#}");
    } else {
        let _ = writeln!(Stderr, "error: {error:#}");
    }
}

/// This function makes the log end when the reader of stdout goes, since the failures that follow are no news to
/// anyone.
pub fn end_with_stdout() {
    ENDS_WITH_STDOUT.store(true, Relaxed);
}

/// The log reaches stderr through this. It drops what it cannot write, since the subscriber would panic in reporting
/// that.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let has_ended = ENDS_WITH_STDOUT.load(Relaxed) && crate::pipes::is_stdout_closed();
        if !has_ended {
            let _ = std::io::stderr().write_all(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
