//! Applies the requests in the source's inbox to the checkpoint.

use opgate_bus::{Fault, SourceWriter};
use opgate_event::{Recipients, date_text};
use opgate_mongo::{Position, Result, Watch, oldest_if_lost};
use opgate_proto::bus::{MatchJob, Missed, Refusal, ReplayHistory, Request, Reread, Scan, Seek, request::Action};

use crate::{checkpoint::Checkpoint, context::Context};

/// The requests to act on. A seek or a replay from before the oplog's start is refused and taken out of the inbox here,
/// so it changes nothing. `admitted` are the requests that the checkpoint already holds.
pub(crate) async fn pending(
    writer: &mut SourceWriter,
    context: &Context,
    watch: &Watch,
    admitted: &[String],
) -> Result<Vec<Request>, Fault> {
    let mut accepted = Vec::new();
    for request in writer.requests() {
        let start = match &request.action {
            Some(Action::Seek(Seek { time })) => Some((*time, "seek to")),
            Some(Action::ReplayHistory(ReplayHistory { job: Some(job), .. })) => Some((job.since, "replay from")),
            _ => None,
        };
        if let Some((time, verb)) = start
            && !admitted.contains(&request.id)
            && !watch.namespaces.is_empty()
            && let Some(oldest) = oldest_if_lost(&context.mongo, watch, &Position::at_millis(time)).await?
        {
            let (time, oldest) = (date_text(time), date_text(oldest.millis()));
            let reason = format!(
                "MongoDB's oplog does not reach back to {time}, so nothing was changed; the oldest time to {verb} is {oldest}"
            );
            refuse(writer, &context.source.name, Refusal { request: request.id, reason }).await?;
        } else {
            accepted.push(request);
        }
    }
    Ok(accepted)
}

async fn refuse(writer: &mut SourceWriter, source: &str, refusal: Refusal) -> Result<(), Fault> {
    tracing::warn!(source, "refused a request: {}", refusal.reason);
    let request = refusal.request.clone();
    writer.bus().refuse(source, refusal).await?;
    writer.finish(&request).await
}

/// Acts on a request, unless the checkpoint shows that this was done before a crash. True if the position moved.
pub(crate) async fn admit(context: &Context, checkpoint: &mut Checkpoint, request: Request) -> Result<bool> {
    let Request { id, action } = request;
    let is_repeat = checkpoint.requests.contains(&id);
    let known = |recipients: Option<Recipients>| {
        let mut recipients = recipients?;
        recipients.sinks.retain(|sink| context.has_sink(sink));
        Some(recipients).filter(|recipients| !recipients.sinks.is_empty())
    };
    let mut moved = false;
    match action {
        // Reading again is harmless, and a later request may reuse the id for other keys.
        Some(Action::Reread(Reread { recipients, db, collection, keys })) => {
            if let Some(recipients) = known(recipients) {
                let job = MatchJob { db, collection, field: "_id".to_owned(), values: keys, ..MatchJob::default() };
                checkpoint.jobs.add_matching(id.clone(), Some(recipients), checkpoint.position.time(), job);
            }
        }
        _ if is_repeat => {}
        Some(Action::Scan(Scan { recipients })) => {
            match known(recipients) {
                // Nobody follows a scan that has no job, so another one can stand in for it.
                Some(recipients) if recipients.job.is_empty() => {
                    checkpoint.jobs.add_rescan(id.clone(), recipients.sinks)
                }
                Some(recipients) => checkpoint.jobs.add_scan(recipients),
                None => {}
            }
        }
        Some(Action::ReplayHistory(ReplayHistory { recipients, job })) => {
            if let Some((recipients, job)) = known(recipients).zip(job) {
                checkpoint.jobs.add_replay(recipients, job, &checkpoint.position);
            }
        }
        Some(Action::Cancel(cancel)) => checkpoint.jobs.cancel(&cancel.job),
        Some(Action::Seek(Seek { time })) => {
            seek(context, checkpoint, time).await?;
            moved = true;
        }
        Some(Action::Replay(_) | Action::Skip(_)) | None => {
            tracing::warn!(
                source = context.source.name,
                request = id,
                "a request that a source cannot act on is dropped"
            );
        }
    }
    if !is_repeat {
        checkpoint.requests.push(id);
    }
    Ok(moved)
}

async fn seek(context: &Context, checkpoint: &mut Checkpoint, millis: i64) -> Result<()> {
    let deployment = context.mongo.deployment().await?;
    let (from, target) = (checkpoint.position.clone(), Position::at_millis(millis).no_later_than(&deployment));
    tracing::info!(source = context.source.name, time = date_text(target.millis()), "seeking");
    let may_skip = target.may_skip(&from, checkpoint.history.last_change_millis());
    checkpoint.move_to(target, deployment.identity);
    if may_skip {
        checkpoint.jobs.restart_checks();
        crate::members::find_again(context, checkpoint, |_| true);
        let missed = Missed {
            from: from.millis(),
            to: millis.min(opgate_bus::now_ms()),
            routes: context.routes().map(|route| route.name.clone()).collect(),
            cause: "`opgate seek` passed over them".to_owned(),
            fix: "`opgate backfill ROUTE` sends the current documents".to_owned(),
            ..Missed::default()
        };
        checkpoint.gaps.record(&context.source.name, missed);
    }
    Ok(())
}
