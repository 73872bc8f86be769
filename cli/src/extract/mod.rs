//! Commands that read a database for another tool.

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {}
    }
}
