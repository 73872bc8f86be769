//! Commands that try a trigger without running it.

mod command;
mod compare;
mod dry_run;
mod tail;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a namespace's changes as they happen
    Tail(tail::Tail),
    /// Run a config's `tests`, with no server
    Test(command::Test),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Tail(tail) => tail.run().await,
            Self::Test(test) => test.run().await,
        }
    }
}
