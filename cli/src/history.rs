//! `opgate config` and `opgate rollback`.

use std::process::ExitCode;

use opgate_proto::v1::{ConfigHistoryRequest, ConfigRevision, RollbackRequest, ShowConfigRequest};

use crate::operate::{
    client::{ClientFlags, refused},
    print_applied,
    table::plain_lines,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the current config, or earlier ones
    Config {
        #[command(subcommand)]
        command: ConfigCommand,
        #[command(flatten)]
        client: ClientFlags,
    },
    /// Apply an earlier config again
    Rollback {
        /// From `opgate config history` [default: the previous config]
        #[arg(value_parser = revision_number)]
        revision: Option<u64>,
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
}

#[derive(clap::Subcommand)]
pub enum ConfigCommand {
    /// Print a config and its scripts, with variables unresolved and literal secrets hidden
    Show {
        /// From `opgate config history` [default: the current config]
        #[arg(value_parser = revision_number)]
        revision: Option<u64>,
        /// Only this route's part
        #[arg(long)]
        route: Option<String>,
    },
    /// List the last 50 configs, newest first, with their time, origin and difference
    History {
        /// At most this many
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Config { command, client } => command.run(&client).await.map(|()| ExitCode::SUCCESS),
            Self::Rollback { revision, dry_run, force, reindex, keep_old, client } => {
                let request = RollbackRequest { revision: revision.unwrap_or(0), dry_run, force, reindex, keep_old };
                let reply = client.connect().await?.rollback(request).await.map_err(refused)?.into_inner();
                opgate_service::print_warnings(reply.warnings.clone());
                let code = print_applied(&reply, dry_run, &client)?;
                let are_switched = crate::repair::reindex::follow_all(reply.reindexes, &client).await?;
                Ok(if are_switched { code } else { ExitCode::FAILURE })
            }
        }
    }
}

impl ConfigCommand {
    async fn run(self, flags: &ClientFlags) -> anyhow::Result<()> {
        let mut client = flags.connect().await?;
        match self {
            Self::Show { revision, route } => {
                let request = ShowConfigRequest { revision: revision.unwrap_or(0), route: route.unwrap_or_default() };
                let reply = client.show_config(request).await.map_err(refused)?.into_inner();
                let mut files = Vec::from_iter(&reply.files);
                files.sort();
                // Scripts follow as comments, so that the output is still YAML.
                let mut text = format!("{}\n", reply.config.trim_end());
                for (name, source) in files {
                    text += &format!("\n# The file {name}\n");
                    text.extend(source.lines().map(|line| format!("#   {line}\n")));
                }
                flags.print(&reply, &plain_lines(&text))
            }
            Self::History { limit } => {
                let request = ConfigHistoryRequest { limit: limit.unwrap_or(0) };
                let mut revisions = client.config_history(request).await.map_err(refused)?.into_inner();
                while let Some(revision) = revisions.message().await.map_err(refused)? {
                    flags.print(&revision, &describe(&revision))?;
                }
                Ok(())
            }
        }
    }
}

fn revision_number(text: &str) -> Result<u64, &'static str> {
    text.parse().ok().filter(|number| *number > 0).ok_or("revisions count from 1; see `opgate config history`")
}

fn describe(ConfigRevision { revision, time, origin, in_force, diff }: &ConfigRevision) -> String {
    let state = if *in_force { "  (in force)" } else { "" };
    let diff = String::from_iter(diff.lines().map(|line| format!("    {line}\n")));
    plain_lines(&format!("revision {revision}  {time}  {origin}{state}\n{diff}"))
}
