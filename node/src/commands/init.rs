use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgGroup, ArgMatches, Command, FromArgMatches};
use tailrace_runtime::{DEFAULT_SINK, DraftOptions, url_usages};

use crate::wiring::REGISTRY;

#[derive(clap::Args)]
pub struct InitArgs {
    #[arg(help = format!("Look at {}. Leave out MySQL's database to take all of them. MYSQL_PASSWORD or PGPASSWORD may hold the password", url_usages(&REGISTRY)))]
    url: String,
    /// Give the pipeline this name [default: made from the database's]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    sink: SinkChoice,
    /// Write records in this format [default: the sink's usual one]
    #[arg(long, value_name = "TYPE", value_parser = PossibleValuesParser::new(REGISTRY.formats.iter().map(|it| it.name)))]
    format: Option<String>,
}

/// The user names a sink by `--sink`, or by the sink's own flag.
struct SinkChoice {
    name: String,
    place: String,
}

impl clap::Args for SinkChoice {
    fn augment_args(command: Command) -> Command {
        let types: Vec<_> = REGISTRY.sinks.iter().map(|sink| sink.name).collect();
        let help = format!(
            "Write to this sink, such as kinesis://orders. TYPE is one of {} [default: {DEFAULT_SINK}]",
            types.join(", ")
        );
        let mut flags = vec![Arg::new("sink").long("sink").value_name("TYPE://PLACE").help(help)];
        for flag in REGISTRY.sinks.iter().filter_map(|sink| sink.init_flag) {
            flags.push(
                Arg::new(flag.name)
                    .long(flag.name)
                    .value_name(flag.value_name)
                    .help(flag.help),
            );
        }
        let at_most_one = ArgGroup::new("destination").args(flags.iter().map(Arg::get_id));
        command.args(flags).group(at_most_one)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SinkChoice {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        for sink in REGISTRY.sinks {
            if let Some(place) = sink.init_flag.and_then(|flag| matches.get_one::<String>(flag.name)) {
                return Ok(Self {
                    name: sink.name.to_owned(),
                    place: place.clone(),
                });
            }
        }
        let given = matches.get_one::<String>("sink").map_or(DEFAULT_SINK, String::as_str);
        let (name, place) = given.split_once("://").unwrap_or((given, ""));
        Ok(Self {
            name: name.to_owned(),
            place: place.to_owned(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

pub async fn run(args: InitArgs) -> Result<ExitCode> {
    let options = DraftOptions {
        url: &args.url,
        name: args.name.as_deref(),
        sink: &args.sink.name,
        place: &args.sink.place,
        format: args.format.as_deref(),
    };
    let draft = tailrace_runtime::draft(&REGISTRY, options)
        .await
        .map_err(anyhow::Error::msg)?;
    write!(std::io::stdout(), "{}", draft.text)?;
    if let Some(obstacle) = draft.obstacle {
        bail!("the pipeline was printed, but {obstacle}");
    }
    Ok(ExitCode::SUCCESS)
}
