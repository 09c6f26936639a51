//! The page of commands has a heading for each command, and states what several share only once.

use clap::{Arg, ArgAction, Command};

use super::markdown::{NOTICE, link, list, table};

const COLUMNS: [&str; 4] = ["argument", "default", "variable", "meaning"];
const SHARED: &str = "Shared arguments";

type Row = [String; 4];

pub fn page(cli: &Command) -> String {
    let shared = shared_rows(cli);
    let mut page = format!(
        "# Commands\n\n{NOTICE}\n\n`tailrace COMMAND --help` prints the same, with examples. A flag overrides its \
         environment variable.\nWhat a command's own table lacks is under {}.\n",
        link("shared arguments", SHARED)
    );
    let takes_cluster = |command: &&Command| arguments(command).any(|it| it.get_id() == "cluster");
    let (remote, local): (Vec<_>, Vec<_>) = cli.get_subcommands().partition(takes_cluster);
    for (heading, commands) in [
        ("Commands that run on this machine", local),
        ("Commands for a cluster", remote),
    ] {
        let each = commands.iter().map(|command| shared_flags(command, &shared));
        let common = each.reduce(|common, flags| common.into_iter().filter(|it| flags.contains(it)).collect());
        let common = common.unwrap_or_default();
        page += &format!("\n## {heading}\n");
        if !common.is_empty() {
            page += &format!("\nEach takes {}.\n", list(&common, "and"));
        }
        for command in commands {
            page += &section(command, &shared, &common);
        }
    }
    page += &format!("\n## {SHARED}\n{}", table(COLUMNS, &shared));
    for (group, rows) in groups(cli) {
        page += &format!("\n## {group} flags\n{}", table(COLUMNS, &rows));
    }
    page
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    let all = command.get_arguments();
    all.filter(|it| !it.is_hide_set() && !matches!(it.get_action(), ArgAction::Help))
}

/// This function returns the flags that `--help` lists under a heading of their own.
fn groups(cli: &Command) -> Vec<(&str, Vec<Row>)> {
    let mut groups: Vec<(&str, Vec<Row>)> = Vec::new();
    for argument in cli.get_subcommands().flat_map(arguments) {
        let (Some(group), row) = (argument.get_help_heading(), row(argument)) else {
            continue;
        };
        match groups.iter_mut().find(|(name, _)| *name == group) {
            Some((_, rows)) if rows.contains(&row) => {}
            Some((_, rows)) => rows.push(row),
            None => groups.push((group, vec![row])),
        }
    }
    groups
}

/// Where an argument has several meanings, only the first that two commands have is shared.
fn shared_rows(cli: &Command) -> Vec<Row> {
    let all = cli.get_subcommands().flat_map(arguments);
    let rows: Vec<_> = all.filter(|it| it.get_help_heading().is_none()).map(row).collect();
    let mut shared: Vec<Row> = Vec::new();
    for row in &rows {
        if rows.iter().filter(|it| *it == row).count() > 1 && shared.iter().all(|it| it[0] != row[0]) {
            shared.push(row.clone());
        }
    }
    shared
}

fn is_in_usage(argument: &Arg) -> bool {
    argument.is_positional() || argument.is_required_set()
}

/// This function names a command's flags that are stated elsewhere.
fn shared_flags(command: &Command, shared: &[Row]) -> Vec<String> {
    let mut names = Vec::new();
    for argument in arguments(command).filter(|it| !is_in_usage(it)) {
        if let Some(group) = argument.get_help_heading() {
            let heading = format!("{group} flags");
            names.push(format!("the {}", link(&heading.to_lowercase(), &heading)));
        } else if shared.contains(&row(argument)) {
            names.extend(argument.get_long().map(|name| format!("`--{name}`")));
        }
    }
    names.dedup();
    names
}

/// The `common` flags have been named above the command.
fn section(command: &Command, shared: &[Row], common: &[String]) -> String {
    let mut section = format!("\n### tailrace {command}\n\n");
    let usage: Vec<_> = arguments(command)
        .filter(|it| is_in_usage(it))
        .map(Arg::to_string)
        .collect();
    if !usage.is_empty() {
        section += &format!("`tailrace {command} {}`\n\n", usage.join(" "));
    }
    let about = command.get_long_about().or(command.get_about());
    section += &sentence(&about.map(ToString::to_string).unwrap_or_default());
    let mut flags = shared_flags(command, shared);
    flags.retain(|it| !common.contains(it));
    if !flags.is_empty() {
        section += &format!(" It takes {}.", list(&flags, "and"));
    }
    let ungrouped = arguments(command).filter(|it| it.get_help_heading().is_none());
    let rows: Vec<_> = ungrouped.map(row).filter(|row| !shared.contains(row)).collect();
    format!("{section}\n{}", table(COLUMNS, &rows))
}

fn row(argument: &Arg) -> Row {
    let help = argument.get_long_help().or(argument.get_help());
    let help = help.map(ToString::to_string).unwrap_or_default();
    // A default that is no plain value is told at the end of the help.
    let (help, told) = help.split_once(" [default: ").unwrap_or((&help, ""));
    let (mut meaning, mut default) = (sentence(help), told.trim_end_matches(']').to_owned());
    if argument.get_action().takes_values() {
        if let ([value], "") = (argument.get_default_values(), told) {
            default = format!("`{}`", value.display());
        }
        let values = argument.get_possible_values();
        let values: Vec<_> = values.iter().map(|it| format!("`{}`", it.get_name())).collect();
        if !values.is_empty() {
            meaning += &format!(" Give {}.", list(&values, "or"));
        }
    }
    let variable = argument.get_env().map(|name| format!("`{}`", name.display()));
    [format!("`{argument}`"), default, variable.unwrap_or_default(), meaning]
}

/// Help is plain text without a last full stop, so this adds one and escapes what Markdown would take for its own.
fn sentence(help: &str) -> String {
    let mut parts: Vec<_> = help.trim_end_matches('.').split('`').map(str::to_owned).collect();
    for prose in parts.iter_mut().step_by(2) {
        *prose = prose.replace('*', r"\*").replace('<', r"\<").replace("\n\n", " ");
    }
    parts.join("`") + "."
}
