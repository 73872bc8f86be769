//! From a stored checkpoint, or none, to an open stream. Nothing here skips a change without recording it.

use opgate_bus::{Fault, Feed};
use opgate_config::{Documents, OnHistoryLost, Sink};
use opgate_event::date_text;
use opgate_mongo::{Changes, ErrorKind, Position, Watch, connect_source, first_position, survey};
use opgate_proto::bus::{Missed, request::Action};

use crate::{
    checkpoint::{Checkpoint, Unreadable},
    context::Context,
    fault, mirrors, requests,
};

pub(crate) struct Opened {
    pub(crate) context: Context,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) watch: Watch,
    /// None if no route reads the source.
    pub(crate) changes: Option<Changes>,
}

pub(crate) async fn open(feed: &mut Feed) -> Result<Opened, Fault> {
    let (plan, source) = (feed.plan().clone(), feed.source().clone());
    let mongo = connect_source(&source).await.map_err(fault)?;
    let deployment = mongo.deployment().await.map_err(fault)?;
    let survey = survey(&mongo, &plan, &source).await.map_err(fault)?;
    if let Some(error) = survey.findings.iter().find(|finding| finding.is_error) {
        return Err(Fault::new(&error.cause).fix(&error.fix));
    }
    let mut watch = Watch::of_source(&plan, &source);
    watch.prepare(&source, &survey).await.map_err(fault)?;
    if watch.documents == Documents::None && source.relate.iter().any(|relation| relation.from_field != "_id") {
        watch.documents = Documents::Lookup;
    }
    let context = Context { plan, source, mongo, deployment, views: survey.views };
    let mut checkpoint = restore(feed, &context).await?;
    let changes = open_stream(&context, &watch, &mut checkpoint).await?;
    for warning in survey.findings {
        tracing::warn!(source = context.source.name, fix = warning.fix, "{}", warning.cause);
    }
    mirrors::queue_backfills(&context, &mut checkpoint);
    Ok(Opened { context, checkpoint, watch, changes })
}

/// A waiting seek is the operator's answer to a checkpoint that cannot be used, so it is applied first.
async fn restore(feed: &mut Feed, context: &Context) -> Result<Checkpoint, Fault> {
    let (name, identity) = (&context.source.name, &context.deployment.identity);
    let seeks: Vec<_> =
        feed.requests().into_iter().filter(|request| matches!(request.action, Some(Action::Seek(_)))).collect();
    let mut checkpoint = match feed.checkpoint().map(Checkpoint::decode) {
        Some(Ok(checkpoint)) => checkpoint,
        Some(Err(Unreadable::Damaged)) if !seeks.is_empty() => {
            Checkpoint::new(Position::after(context.deployment.time), identity.clone())
        }
        Some(Err(unreadable)) => return Err(unreadable.fault(name)),
        None => {
            Checkpoint::new(first_position(&context.mongo, &context.source).await.map_err(fault)?, identity.clone())
        }
    };
    let is_sought = seeks.iter().any(|seek| !checkpoint.requests.contains(&seek.id));
    if !is_sought && !checkpoint.deployment.is_same(identity) {
        let time = date_text(checkpoint.position.millis());
        return Err(Fault::new("the source's `uri` leads to another deployment than the one its checkpoint is from")
            .fix(format!(
                "restore the `uri`; or, to go on here, run `opgate seek {name} {time}` or name another time"
            )));
    }
    checkpoint.deployment = identity.clone();
    checkpoint.jobs.prune(context);
    for seek in seeks {
        requests::admit(context, &mut checkpoint, seek).await.map_err(fault)?;
    }
    Ok(checkpoint)
}

pub(crate) async fn open_stream(
    context: &Context,
    watch: &Watch,
    checkpoint: &mut Checkpoint,
) -> Result<Option<Changes>, Fault> {
    if watch.namespaces.is_empty() {
        return Ok(None);
    }
    let open = |from: &Position| Changes::open(&context.mongo, watch.clone(), Some(from.clone()));
    match open(&checkpoint.position).await {
        Err(error) if error.kind == ErrorKind::HistoryLost => {
            recover(context, checkpoint).await?;
            open(&checkpoint.position).await.map(Some).map_err(fault)
        }
        opened => opened.map(Some).map_err(fault),
    }
}

/// With `on_history_lost: backfill`, goes on from now: mirrors are scanned again, and other sinks have a gap.
async fn recover(context: &Context, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let (name, from) = (&context.source.name, checkpoint.position.millis());
    if context.source.on_history_lost == OnHistoryLost::Stop {
        let cause = format!("history lost: MongoDB's oplog no longer reaches back to {}", date_text(from));
        let fix = format!(
            "set `on_history_lost: backfill`, or accept the gap with `opgate seek {name} now` and run `opgate backfill` \
             for the routes that need it; a larger oplog prevents this"
        );
        return Err(Fault::new(cause).fix(fix).history_lost());
    }
    tracing::warn!(source = name, since = date_text(from), "history lost: going on from now, and scanning for mirrors");
    checkpoint.position = Position::after(context.mongo.deployment().await.map_err(fault)?.time);
    checkpoint.jobs.restart_checks();
    context.routes().for_each(|route| mirrors::rescan(route, checkpoint));
    let unmirrored = context.routes().filter(|route| !route.sinks.iter().all(Sink::mirrors));
    let missed = Missed {
        from,
        to: checkpoint.position.millis() + 1000,
        routes: unmirrored.map(|route| route.name.clone()).collect(),
        cause: "history lost, as MongoDB's oplog no longer reached back that far".to_owned(),
        fix: "`opgate backfill ROUTE` sends the current documents; a larger oplog prevents this".to_owned(),
        ..Missed::default()
    };
    checkpoint.gaps.record(name, missed);
    Ok(())
}
