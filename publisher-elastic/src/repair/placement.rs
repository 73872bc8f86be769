//! Follows the values of a sink's variables, which only the publisher knows.

use opgate_bus::Failure;

use crate::sink::Sink;

/// Asks for a backfill if a new value places documents elsewhere, and says so if an index is left behind.
pub async fn follow(sink: &Sink) -> Result<(), Failure> {
    let ((written, resolved), jobs) = (sink.placement(), sink.jobs().await?);
    let index = sink.options().index.text().resolve().unwrap_or_default();
    if !jobs.index.is_empty() && jobs.index != index {
        let old = &jobs.index;
        tracing::warn!(sink = %sink.label, "`index` is now `{index}`; the old index `{old}` is left as it is");
    }
    // The tailer follows a change of the options as they are written.
    let has_moved = jobs.placement_written == written && jobs.placement_resolved != resolved;
    if has_moved {
        sink.sweeps().cancel(&sink.sweeps().current().await?).await?;
        let what = "a variable in `url`, `index`, `id` or `routing` has a new value";
        if sink.route.backfill {
            tracing::warn!(sink = %sink.label, "{what}, so the route is scanned again");
            sink.rescan().await?;
        } else {
            tracing::warn!(sink = %sink.label, "{what}; run `opgate backfill {}`", sink.route.name);
        }
    }
    sink.update_jobs(|jobs| {
        (jobs.placement_written, jobs.placement_resolved) = (written, resolved);
        jobs.index.clone_from(&index);
        if has_moved {
            // Any value that is not the scan key has status ask for a scan.
            jobs.scanned_key = !sink.scan_key();
        } else if jobs.scanned_key == 0 {
            jobs.scanned_key = sink.scan_key();
        }
    })
    .await
}
