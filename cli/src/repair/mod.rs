//! Commands that check and rebuild an index.

mod progress;
pub mod reindex;
mod sweep;
mod verify;

use std::process::ExitCode;

use opgate_proto::v1::{ReindexRequest, SweepRequest, VerifyRequest};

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
    /// Fill a new index for a route and switch to it, or show the progress of a running reindex
    Reindex {
        route: String,
        /// Stop the reindex, and remove its unfinished index
        #[arg(long)]
        cancel: bool,
        /// Keep a hidden copy of the old index, as a way back
        #[arg(long, conflicts_with = "cancel")]
        keep_old: bool,
        #[command(flatten)]
        client: ClientFlags,
    },
    /// Show, confirm or cancel the deletions that are held back after a backfill
    Sweep {
        route: String,
        /// Remove the documents
        #[arg(long)]
        confirm: bool,
        /// Keep the documents
        #[arg(long, conflicts_with = "confirm")]
        cancel: bool,
        #[command(flatten)]
        client: ClientFlags,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let succeeded = match self {
            Self::Verify { route, repair, client } => verify::run(VerifyRequest { route, repair }, &client).await?,
            Self::Reindex { route, cancel, keep_old, client } => {
                reindex::run(ReindexRequest { route, cancel, keep_old, job: String::new() }, &client).await?
            }
            Self::Sweep { route, confirm, cancel, client } => {
                sweep::run(SweepRequest { route, confirm, cancel, id: String::new() }, &client).await?;
                true
            }
        };
        Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
