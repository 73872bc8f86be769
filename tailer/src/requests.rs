//! What the source's inbox asks for, as changes to the checkpoint.

use bytes::Bytes;
use opgate_event::Audience;
use opgate_mongo::{Position, Result};
use opgate_proto::bus::{MatchJob, Missed, Request, Reread, Scan, Seek, request::Action};

use crate::{checkpoint::Checkpoint, context::Context};

/// Acts on a request, unless the checkpoint shows that this was done before a crash. True if the position moved.
pub(crate) async fn admit(context: &Context, checkpoint: &mut Checkpoint, request: Request) -> Result<bool> {
    let Request { id, action } = request;
    let is_repeat = checkpoint.requests.contains(&id);
    let known = |audience: Option<Audience>| {
        let mut audience = audience?;
        audience.sinks.retain(|sink| context.has_sink(sink));
        Some(audience).filter(|audience| !audience.sinks.is_empty())
    };
    let mut moved = false;
    match action {
        // Reading again is harmless, and a later request may reuse the id for other keys.
        Some(Action::Reread(Reread { audience, db, collection, keys })) => {
            if let Some(audience) = known(audience) {
                let job = MatchJob { db, collection, field: "_id".to_owned(), values: keys, after: Bytes::new() };
                checkpoint.jobs.add_matching(id.clone(), Some(audience), checkpoint.position.time(), job);
            }
        }
        _ if is_repeat => {}
        Some(Action::Scan(Scan { audience })) => {
            if let Some(mut audience) = known(audience) {
                if audience.job.is_empty() {
                    audience.job.clone_from(&id);
                }
                checkpoint.jobs.add_scan(audience);
            }
        }
        Some(Action::Cancel(cancel)) => checkpoint.jobs.cancel(&cancel.job),
        Some(Action::Seek(Seek { time })) => {
            seek(context, checkpoint, time).await?;
            moved = true;
        }
        Some(Action::Replay(_)) | None => {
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
    let target = Position::at_millis(millis).no_later_than(&context.mongo.deployment().await?);
    tracing::info!(source = context.source.name, time = opgate_event::date_text(target.millis()), "seeking");
    let from = std::mem::replace(&mut checkpoint.position, target);
    if checkpoint.position.time() > from.time() {
        checkpoint.jobs.restart_checks();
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
