//! The `tailrace` binary holds the command line and the [registry](wiring). An edit of any source or sink rebuilds it,
//! so the rest is in `tailrace-runtime`.

mod commands;
mod display;
#[cfg(test)]
mod manual;
mod pipes;
#[cfg(test)]
mod reference;
mod wiring;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tailrace_admin::AdminCommand;

/// mimalloc also takes the place of librdkafka's `malloc`, which allocates for every record that it reads.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Streams every row change of a sharded MySQL or PostgreSQL fleet
#[derive(Parser)]
#[command(name = "tailrace", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one pipeline in the foreground, as a cluster of one
    Run(commands::run::RunArgs),
    /// Try a pipeline's file, source and sink, and say how to fix what fails
    Check(commands::check::CheckArgs),
    /// Look at a source's server, and print a commented pipeline file for it
    Init(commands::init::InitArgs),
    /// Print the pipeline file that takes the place of Debezium connectors, an Iceberg sink connector or DMS tasks
    Import(commands::import::ImportArgs),
    /// Compare the topics of a trial from `import --beside` with those of its connector, record by record
    Compare(commands::compare::CompareArgs),
    /// Print a paused pipeline's position as Kafka Connect's offsets API takes it
    Export(commands::export::ExportArgs),
    /// Run a node of a cluster
    Node(commands::node::NodeArgs),
    #[command(flatten)]
    Admin(AdminCommand),
    /// Print a shell's script for completing commands and flags
    Completions {
        /// Write the script for this shell
        shell: clap_complete::Shell,
    },
    /// Print the JSON Schema of pipeline files, for an editor
    Schema,
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tailrace", &mut script);
    print(&script)
}

fn print(text: &[u8]) -> anyhow::Result<ExitCode> {
    std::io::stdout().write_all(text)?;
    Ok(ExitCode::SUCCESS)
}

/// Batches are freed on other threads than made them, and by default a second's worth of those pages is kept.
#[allow(unsafe_code)]
fn return_memory_sooner() {
    const MILLISECONDS: std::ffi::c_long = 50;
    // SAFETY: it sets an integer, and no other thread exists yet.
    unsafe { mimalloc::sys::mi_option_set_default(mimalloc::sys::mi_option_purge_delay, MILLISECONDS) }
}

async fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(args) => commands::run::run(args).await,
        Command::Check(args) => commands::check::run(args).await,
        Command::Init(args) => commands::init::run(args).await,
        Command::Import(args) => commands::import::run(args).await,
        Command::Compare(args) => commands::compare::run(args).await,
        Command::Export(args) => commands::export::run(args).await,
        Command::Node(args) => commands::node::run(args).await,
        Command::Admin(command) => tailrace_admin::run(command).await,
        Command::Completions { shell } => completions(shell),
        Command::Schema => print(format!("{:#}\n", tailrace_runtime::json_schema(&wiring::REGISTRY)).as_bytes()),
    }
}

fn main() -> ExitCode {
    return_memory_sooner();
    let arguments = commands::examples::add_to(Cli::command()).get_matches();
    let command = Cli::from_arg_matches(&arguments)
        .unwrap_or_else(|error| error.exit())
        .command;
    // MySQL's driver takes the process's provider. Installing fails only if there is one already.
    let _ = tailrace_source_mysql::crypto_provider().install_default();
    let outcome = tokio::runtime::Runtime::new()
        .map_err(anyhow::Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(dispatch(command));
            // A call to a dead broker, or a write to a full pipe, must not keep the process alive.
            runtime.shutdown_background();
            outcome
        });
    outcome.unwrap_or_else(|error| {
        let is_broken_pipe = error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe);
        if is_broken_pipe && pipes::is_stdout_closed() {
            return pipes::exit_code();
        }
        commands::log::log_exit_cause(&error);
        ExitCode::FAILURE
    })
}
