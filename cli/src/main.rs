//! The `opgate` command.

mod configure;
mod discover;
mod explain;
mod history;
mod operate;
mod output;
mod repair;
mod run;
mod service;
mod test;

use std::{ffi::OsString, process::ExitCode};

use clap::{
    CommandFactory, Parser,
    error::{ContextKind, ContextValue, ErrorKind},
};
use output::print;

/// A trigger engine for MongoDB that never loses a change.
#[derive(Parser)]
#[command(name = "opgate", version)]
enum Command {
    /// Run every stage in one process
    Run(run::Flags),
    #[command(flatten)]
    Configure(configure::Command),
    #[command(flatten)]
    Try(test::Command),
    #[command(flatten)]
    Operate(operate::Command),
    #[command(flatten)]
    History(history::Command),
    #[command(flatten)]
    Explain(explain::Command),
    #[command(flatten)]
    Repair(repair::Command),
    /// List the fields of each collection in a database, with their types
    Discover(discover::Discover),
    /// Act as an Airbyte source, speaking its protocol on stdout
    #[command(subcommand)]
    Airbyte(opgate_airbyte::Airbyte),
    /// Install or remove `opgate run` as a Windows service
    #[command(subcommand)]
    Service(service::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    opgate_script::host_workers();
    let command = parse(&std::env::args_os().collect::<Vec<_>>()).unwrap_or_else(|error| error.exit());
    #[cfg(windows)]
    if let Command::Service(service::Command::Host(flags)) = command {
        return service::host::run(flags);
    }
    execute(command)
}

/// Adds a tip to the error for a config that is named without its flag, as in `opgate run opgate.yaml`.
fn parse(arguments: &[OsString]) -> Result<Command, clap::Error> {
    Command::try_parse_from(arguments).map_err(|mut error| {
        let is_extra_value = error.kind() == ErrorKind::UnknownArgument
            && matches!(error.get(ContextKind::InvalidArg), Some(ContextValue::String(given)) if !given.starts_with('-'));
        let commands = Command::command();
        let command = arguments.get(1).and_then(|name| commands.find_subcommand(name));
        let takes_config = command.is_some_and(|command| command.get_arguments().any(|flag| flag.get_id() == "config"));
        if is_extra_value && takes_config {
            let tip = "name the config with '-c FILE'";
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error
    })
}

fn execute(command: Command) -> ExitCode {
    let threads = if let Command::Run(flags) = &command { flags.service.threads } else { None };
    if matches!(command, Command::Run(_)) {
        // One stage frees what another has allocated, often on another thread. Letting that thread reuse the page
        // lowers the peak memory of a backlog.
        mimalloc::option_set(mimalloc::sys::mi_option_page_reclaim_on_free, 1);
    } else {
        opgate_mongo::allow_long_queries();
    }
    opgate_service::start(threads, async {
        match command {
            Command::Run(flags) => run::run(flags).await,
            Command::Configure(command) => command.run().await,
            Command::Try(command) => command.run().await,
            Command::Operate(command) => command.run().await,
            Command::Explain(command) => command.run().await,
            Command::History(command) => command.run().await,
            Command::Repair(command) => command.run().await,
            Command::Discover(command) => command.run().await,
            Command::Airbyte(command) => command.run().await,
            Command::Service(command) => command.run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Command::command(), "opgate", &mut script);
                print(&String::from_utf8(script)?).map(|()| ExitCode::SUCCESS)
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(line: &str) -> String {
        parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>()).err().expect("an error").to_string()
    }

    #[test]
    fn a_config_without_its_flag_gets_a_tip() {
        let tip = "tip: name the config with '-c FILE'";
        for line in ["opgate run a.yaml", "opgate validate --connect a.yaml", "opgate apply a.yaml"] {
            assert!(error(line).contains(tip), "{}", error(line));
        }
        for line in ["opgate status a.yaml", "opgate run --no-such-flag"] {
            assert!(!error(line).contains(tip), "{}", error(line));
        }
    }

    /// As in `--uri "$MONGO_URI"`, in a terminal where the variable is not set.
    #[test]
    fn an_empty_uri_is_reported_as_missing() {
        for line in ["opgate tail shop --uri ", "opgate discover shop --uri "] {
            assert!(error(line).contains("a value is required for '--uri"), "{}", error(line));
        }
    }
}
