//! Commands that try a trigger without running it.

mod tail;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a namespace's changes as they happen
    Tail(tail::Tail),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Tail(tail) => tail.run().await,
        }
    }
}
