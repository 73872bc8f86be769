//! Shows a job's progress on stderr: a bar on a terminal, and otherwise a line every few seconds.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use opgate_proto::v1::JobProgress;
use tonic::{Code, Streaming};

use crate::operate::{client::refused, table::plain};

const LINE_EVERY: Duration = Duration::from_secs(5);

/// Shows progress, and returns the first reply without any, which is the result. `if_lost` is the advice to print if
/// the connection breaks.
pub async fn follow<R>(
    mut replies: Streaming<R>,
    if_lost: &str,
    progress_of: impl Fn(&R) -> (&'static str, Option<&JobProgress>),
) -> anyhow::Result<R> {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {human_pos}/{human_len}, {eta} left")?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    let (mut printed, mut said) = (Instant::now(), String::new());
    loop {
        let reply = match replies.message().await {
            Ok(Some(reply)) => reply,
            Err(status) if !matches!(status.code(), Code::Unknown | Code::Internal) => return Err(refused(status)),
            Ok(None) | Err(_) => return Err(anyhow!("lost the connection to Opgate; {if_lost}")),
        };
        let (doing, Some(JobProgress { done, total, waiting })) = progress_of(&reply) else { return Ok(reply) };
        bar.set_prefix(doing);
        bar.set_length(*total);
        bar.set_position(*done);
        if !waiting.is_empty() && *waiting != said {
            bar.suspend(|| eprintln!("waiting: {}", plain(waiting)));
        }
        said.clone_from(waiting);
        if bar.is_hidden() && printed.elapsed() >= LINE_EVERY {
            eprintln!("{doing}: {done} of about {total} documents");
            printed = Instant::now();
        }
    }
}
