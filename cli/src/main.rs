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

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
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
    /// List the fields of each collection in a database, with their types.
    Discover(discover::Discover),
    /// Act as an Airbyte source, speaking its protocol on stdout.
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
    let command = Command::parse();
    #[cfg(windows)]
    if let Command::Service(service::Command::Host(flags)) = command {
        return service::host::run(flags);
    }
    execute(command)
}

fn execute(command: Command) -> ExitCode {
    let threads = if let Command::Run(flags) = &command { flags.service.threads } else { None };
    if !matches!(command, Command::Run(_)) {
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
