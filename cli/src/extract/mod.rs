//! Commands that read a database for another tool.

mod airbyte;
mod discover;
mod field_type;
mod schema;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the fields of each collection in a database, with their types.
    Discover(discover::Discover),
    /// Act as an Airbyte source, speaking its protocol on stdout.
    #[command(subcommand)]
    Airbyte(airbyte::Airbyte),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Discover(discover) => discover.run().await,
            Self::Airbyte(airbyte) => airbyte.run().await,
        }
    }
}
