//! `opgate replay`.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use opgate_event::date_text;
use opgate_proto::v1::{ReplayProgress, ReplayRequest, ReplayResponse};
use tonic::{Code, Streaming};

use super::{
    client::{ClientFlags, refused},
    table::plain,
};

const LINE_EVERY: Duration = Duration::from_secs(5);
const FAILURE_SHOWN_FOR_MILLIS: i64 = 7 * 24 * 3600 * 1000;
/// The exit code that shells give to a command that Ctrl-C has ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
pub struct Replay {
    /// A route, or one of its sinks as ROUTE/SINK
    route: String,
    /// RFC 3339, such as 2026-03-01T10:15:00Z, or a duration ago, such as 2h
    #[arg(long, value_name = "TIME", required_unless_present = "cancel")]
    since: Option<String>,
    /// Where to end. By default now
    #[arg(long, value_name = "TIME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    until: Option<String>,
    /// Only the document with this _id, or the event with this id. May be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Give the events new ids, for a receiver that skips repeats
    #[arg(long)]
    new_ids: bool,
    /// Only count the changes that the route's match selects
    #[arg(long)]
    dry_run: bool,
    /// Stop the running replay
    #[arg(long, conflicts_with_all = ["since", "until", "ids", "new_ids", "dry_run"])]
    cancel: bool,
    #[command(flatten)]
    client: ClientFlags,
}

impl Replay {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let Self { route, since, until, ids, new_ids, dry_run, cancel, client } = self;
        let [since, until] = [since, until].map(Option::unwrap_or_default);
        let (has_ids, how_to_stop) = (!ids.is_empty(), format!("`opgate replay {route} --cancel` stops it"));
        let request = ReplayRequest { route, since, until, ids, new_ids, dry_run, cancel };
        let mut connection = client.connect().await?;
        let following = async { follow(connection.replay(request).await.map_err(refused)?.into_inner()).await };
        let replay = tokio::select! {
            replay = following => replay?,
            Ok(()) = tokio::signal::ctrl_c(), if !cancel => {
                eprintln!("the replay goes on; {how_to_stop}");
                return Ok(ExitCode::from(INTERRUPTED));
            }
        };
        let ReplayProgress { events, result, cause, .. } = &replay;
        let (sinks, since, reached) = (replay.sinks.join(", "), date_text(replay.since), date_text(replay.reached));
        let stretch = format!("{events} changes from {since} to {reached}");
        let text = match result.as_str() {
            "finished" if *events == 0 && has_ids => {
                format!("{stretch} match; --id takes one document's _id or one event's id, and may be repeated")
            }
            "finished" if *events == 0 && !dry_run => format!("{stretch} match"),
            "finished" if dry_run => {
                format!("{stretch} match, before any steps; this was a dry run, and nothing was sent")
            }
            "finished" => format!("replayed {stretch} to {sinks}; the last of them may still be queued"),
            "cancelled" => format!("cancelled after {stretch} to {sinks}; those that are queued are still delivered"),
            _ => format!("the replay failed after {stretch}: {}", plain(cause)),
        };
        client.print(&replay, &text)?;
        Ok(if result == "finished" || cancel { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Shows progress on stderr, as a bar on a terminal and otherwise as a line every few seconds. Returns the result.
async fn follow(mut replies: Streaming<ReplayResponse>) -> anyhow::Result<ReplayProgress> {
    let style = ProgressStyle::with_template("{wide_bar} {msg}")?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    let (mut printed, mut said) = (Instant::now(), String::new());
    loop {
        let ReplayResponse { replay, waiting } = match replies.message().await {
            Ok(Some(reply)) => reply,
            Err(status) if !matches!(status.code(), Code::Unknown | Code::Internal) => return Err(refused(status)),
            Ok(None) | Err(_) => bail!("lost the connection to Opgate; the replay goes on, see `opgate status`"),
        };
        let replay = replay.ok_or_else(|| anyhow!("Opgate's reply names no replay"))?;
        if !replay.result.is_empty() {
            return Ok(replay);
        }
        bar.set_length((replay.until - replay.since) as u64);
        bar.set_position((replay.reached - replay.since) as u64);
        bar.set_message(describe(&replay));
        if !waiting.is_empty() && waiting != said {
            bar.suspend(|| eprintln!("waiting: {}", plain(&waiting)));
        }
        said = waiting;
        if bar.is_hidden() && printed.elapsed() >= LINE_EVERY {
            eprintln!("{}", describe(&replay));
            printed = Instant::now();
        }
    }
}

/// What `opgate status` says of a source's replays: those that run, and a failed one until its sinks get another.
pub fn status_lines(replays: &[ReplayProgress]) -> impl Iterator<Item = String> {
    replays.iter().enumerate().filter_map(|(at, replay)| {
        let is_replaced = replays[at + 1..].iter().any(|later| !later.dry_run && later.sinks == replay.sinks);
        let is_recent = opgate_bus::now_ms() - replay.until < FAILURE_SHOWN_FOR_MILLIS;
        match replay.result.as_str() {
            "" => Some(describe(replay)),
            "failed" if !replay.dry_run && !is_replaced && is_recent => Some(format!(
                "the replay to {} failed at {}: {}",
                replay.sinks.join(", "),
                date_text(replay.reached),
                plain(&replay.cause)
            )),
            _ => None,
        }
    })
}

/// A replay that is running.
fn describe(replay: &ReplayProgress) -> String {
    let (doing, sinks) = (if replay.dry_run { "counting for" } else { "replaying to" }, replay.sinks.join(", "));
    format!(
        "{doing} {sinks}: {} changes, at {} of {}",
        replay.events,
        date_text(replay.reached),
        date_text(replay.until)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_shows_a_failed_replay_until_its_sinks_get_another() {
        let replay = |sink: &str, result: &str| {
            let (sinks, result, cause) = (vec![sink.to_owned()], result.to_owned(), "the cause".to_owned());
            ReplayProgress { sinks, result, cause, until: opgate_bus::now_ms(), ..ReplayProgress::default() }
        };
        let replays = [replay("a/x", "failed"), replay("b/x", "failed"), replay("a/x", "finished")];
        let lines = Vec::from_iter(status_lines(&replays));
        assert!(
            matches!(&lines[..], [line] if line.contains("b/x failed") && line.ends_with("the cause")),
            "{lines:?}"
        );
    }
}
