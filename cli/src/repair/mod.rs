//! Commands that check and rebuild an index.

mod progress;
mod reindex;
mod verify;

use std::process::ExitCode;

use opgate_proto::v1::{ReindexRequest, VerifyRequest};

use crate::operate::client::ClientFlags;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Compare a route's indexes with what it would write now; exits with 1 if they differ
    Verify {
        route: String,
        /// Fix what differs, and check again
        #[arg(long)]
        repair: bool,
        #[command(flatten)]
        client: ClientFlags,
    },
    /// Fill a new index for a route and switch to it, or follow the reindex that is running
    Reindex {
        route: String,
        /// Stop the reindex, and remove its unfinished index
        #[arg(long)]
        cancel: bool,
        #[command(flatten)]
        client: ClientFlags,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let succeeded = match self {
            Self::Verify { route, repair, client } => verify::run(VerifyRequest { route, repair }, &client).await?,
            Self::Reindex { route, cancel, client } => reindex::run(ReindexRequest { route, cancel }, &client).await?,
        };
        Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
