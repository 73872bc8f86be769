//! The `opgate` command.

mod configure;
mod extract;
mod repair;
mod trial;

use std::process::ExitCode;

use clap::Parser;

/// A trigger engine for MongoDB that never loses a change.
#[derive(Parser)]
#[command(name = "opgate", version)]
enum Command {
    #[command(flatten)]
    Configure(configure::Command),
    #[command(flatten)]
    Trial(trial::Command),
    #[command(flatten)]
    Repair(repair::Command),
    #[command(flatten)]
    Extract(extract::Command),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Configure(command) => command.run().await,
        Command::Trial(command) => command.run().await,
        Command::Repair(command) => command.run().await,
        Command::Extract(command) => command.run().await,
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
