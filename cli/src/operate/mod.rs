//! Commands that operate a running Opgate.

pub mod client;
mod letters;
mod replay;
mod status;
pub mod table;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use client::{ClientFlags, refused};
use opgate_proto::v1::{ApplyRequest, ApplyResponse, Change, RouteRequest, SeekRequest, SkipRequest};

/// A pause that takes longer than this says what it waits for.
const QUIET_WAIT: Duration = Duration::from_secs(3);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each source and sink, with the fix for anything unhealthy
    Status {
        /// Exit with 1 unless everything is healthy
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        client: ClientFlags,
    },
    /// Apply a config to the running Opgate, without a restart
    Apply {
        /// The config
        #[arg(short, long, value_name = "FILE", env = "OPGATE_CONFIG", default_value = "opgate.yaml")]
        config: PathBuf,
        /// Only show what would change
        #[arg(long)]
        dry_run: bool,
        /// Drop the events that removed sinks still hold, and record a gap. Also accept the loss of timers or counts
        #[arg(long)]
        force: bool,
        /// Rebuild each index whose mappings or documents change, and then switch to the new one
        #[arg(long)]
        reindex: bool,
        /// Keep a hidden copy of each old index, as a way back
        #[arg(long, requires = "reindex")]
        keep_old: bool,
        #[command(flatten)]
        client: ClientFlags,
    },
    /// Stop a route's steps and sinks. Its events wait until you resume it
    Pause(OnRoute),
    /// Deliver a paused route's events again
    Resume(OnRoute),
    /// Send a route's existing documents to its sinks
    Backfill(OnRoute),
    /// Move a source to a time: back repeats changes, and forward skips them
    Seek {
        source: String,
        /// RFC 3339, such as 2026-03-01T10:15:00Z; a duration ago, such as 2h; or `now`
        time: String,
        #[command(flatten)]
        client: ClientFlags,
    },
    /// Send past changes again, through the route's current match and steps
    Replay(replay::Replay),
    /// Stop retrying an event, and store it as a dead letter
    Skip {
        /// A route, or one of its sinks as ROUTE/SINK
        route: String,
        /// The event's id
        event: String,
        #[command(flatten)]
        client: ClientFlags,
    },
    /// List, show, replay or discard the events that failed
    DeadLetters {
        #[command(subcommand)]
        command: letters::Command,
        #[command(flatten)]
        client: ClientFlags,
    },
}

#[derive(clap::Args)]
pub struct OnRoute {
    route: String,
    #[command(flatten)]
    client: ClientFlags,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Status { check, client } => return status::run(check, &client).await,
            Self::Apply { config, dry_run, force, reindex, keep_old, client } => {
                let flags = ApplyRequest { dry_run, force, reindex, keep_old, ..ApplyRequest::default() };
                return apply(&config, flags, &client).await;
            }
            Self::DeadLetters { command, client } => return command.run(&client).await,
            Self::Replay(replay) => return replay.run().await,
            Self::Skip { route, event, client } => {
                let text = format!("skipped {event}; `opgate dead-letters list --id {event}` shows its dead letter");
                let reply = client.connect().await?.skip(SkipRequest { route, event }).await.map_err(refused)?;
                client.print(reply.get_ref(), &text)?;
            }
            Self::Pause(OnRoute { route, client }) => {
                let request = RouteRequest { route: route.clone() };
                let mut connection = client.connect().await?;
                let mut pausing = std::pin::pin!(connection.pause_route(request));
                let reply = match tokio::time::timeout(QUIET_WAIT, &mut pausing).await {
                    Ok(reply) => reply,
                    Err(_) => {
                        eprintln!("waiting for the route's steps and sinks to stop");
                        pausing.await
                    }
                };
                let reply = reply.map_err(refused)?.into_inner();
                reply.pending.iter().for_each(|reason| eprintln!("warning: {}", table::plain(reason)));
                let (about, passed) = (if reply.is_lower_bound { "at least " } else { "" }, reply.passed);
                client
                    .print(&reply, &format!("paused {route}; {about}{passed} events had already passed the steps"))?;
            }
            Self::Resume(OnRoute { route, client }) => {
                let text = format!("resumed {route}");
                let reply = client.connect().await?.resume(RouteRequest { route }).await.map_err(refused)?;
                client.print(reply.get_ref(), &text)?;
            }
            Self::Backfill(OnRoute { route, client }) => {
                let text = format!("backfilling {route}; `opgate status` shows the progress");
                let reply = client.connect().await?.backfill(RouteRequest { route }).await.map_err(refused)?;
                client.print(reply.get_ref(), &text)?;
            }
            Self::Seek { source, time, client } => {
                let text = format!("moved {source} to {time}");
                let reply = client.connect().await?.seek(SeekRequest { source, time }).await.map_err(refused)?;
                client.print(reply.get_ref(), &text)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn apply(config: &Path, flags: ApplyRequest, client: &ClientFlags) -> anyhow::Result<ExitCode> {
    // Check on the client too, because a long list of problems does not fit in a gRPC status.
    let (source, _) = opgate_control::read_config(config)?;
    let files = source.files.into_iter().collect();
    let (dry_run, request) = (flags.dry_run, ApplyRequest { config: source.text, files, name: source.name, ..flags });
    let reply = client.connect().await?.apply(request).await.map_err(refused)?.into_inner();
    let code = print_applied(&reply, dry_run, client)?;
    let are_switched = crate::repair::reindex::follow_all(reply.reindexes, client).await?;
    Ok(if are_switched { code } else { ExitCode::FAILURE })
}

pub fn print_applied(reply: &ApplyResponse, dry_run: bool, client: &ClientFlags) -> anyhow::Result<ExitCode> {
    let mut lines: Vec<_> = reply.changes.iter().map(describe).collect();
    if lines.is_empty() {
        lines.push("no changes".to_owned());
    }
    if reply.rolled_back_to > 0 {
        lines.insert(0, format!("going back to the config of revision {}", reply.rolled_back_to));
    }
    lines.extend(reply.effects.iter().map(|effect| format!("then: {}", table::plain(effect))));
    lines.push(match (dry_run, reply.pending.is_empty()) {
        (true, _) => "this was a dry run; nothing was applied".to_owned(),
        (false, true) => format!("revision {} is in force", reply.revision),
        (false, false) => format!("revision {} is stored, and not yet in force:", reply.revision),
    });
    lines.extend(reply.pending.iter().map(|reason| format!("  {reason}")));
    let still = |queue| format!("the removed queue {queue} still delivers what was read before; see `opgate status`");
    lines.extend(reply.draining.iter().map(still));
    client.print(reply, &lines.join("\n"))?;
    Ok(if reply.pending.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(Change { action, kind, name, former_name }: &Change) -> String {
    if former_name.is_empty() {
        format!("{action} {kind} {name}")
    } else {
        format!("{action} {kind} {former_name} to {name}")
    }
}
