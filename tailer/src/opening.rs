//! From a stored checkpoint, or none, to an open stream. Nothing here skips a change without recording it.

use opgate_bus::{Fault, SourceWriter};
use opgate_config::{Documents, OnHistoryLost, Sink};
use opgate_event::{Op, date_text};
use opgate_mongo::{Changes, Error, ErrorKind, Position, Watch, connect_source, first_position, survey};
use opgate_proto::bus::{Missed, request::Action};

use crate::{
    checkpoint::{Checkpoint, Unreadable},
    context::Context,
    joins, links, members, mirrors, moves, reloads, requests, schedules,
};

pub(crate) struct Opened {
    pub(crate) context: Context,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) watch: Watch,
    /// None if no route reads the source.
    pub(crate) changes: Option<Changes>,
}

/// `kept` is the stream that the last run left open.
pub(crate) async fn open(writer: &mut SourceWriter, kept: Option<Changes>) -> Result<Opened, Fault> {
    let (plan, source) = (writer.plan().clone(), writer.source().clone());
    let mongo = connect_source(&source).await?;
    let deployment = mongo.deployment().await?;
    let survey = survey(&mongo, &plan, &source).await?;
    if let Some(error) = survey.findings.iter().find(|finding| finding.is_error) {
        return Err(Fault::new(&error.cause).fix(&error.fix));
    }
    let mut watch = Watch::of_source(&plan, &source);
    watch.prepare(&source, !survey.views.is_empty()).await?;
    let joins = joins::watched(&plan, &source);
    let needs_documents = source.relate.iter().any(|relation| relation.from_field != "_id")
        || joins.iter().any(joins::WatchedJoin::needs_documents);
    if watch.documents == Documents::None && needs_documents {
        watch.documents = Documents::Lookup;
    }
    let resyncs = plan.routes_of(&source.name).any(reloads::is_wanted);
    if (resyncs || source.on_history_lost == OnHistoryLost::Backfill) && !watch.ops.contains(&Op::Create) {
        // After a rebuild or a drop, a mirror is scanned when its collection comes back.
        watch.ops.push(Op::Create);
    }
    let own_writes = crate::own_writes::OwnWrites::new(writer.bus(), &plan, &source);
    let context = Context { own_writes, plan, source, mongo, deployment, views: survey.views, joins };
    let mut checkpoint = restore(writer, &context, &watch).await?;
    let is_new = writer.checkpoint().is_none();
    moves::take_over(&context, &watch, &mut checkpoint, writer.handovers(), is_new).await?;
    let changes = open_stream(&context, &watch, &mut checkpoint, kept).await?;
    for warning in survey.findings {
        tracing::warn!(source = context.source.name, fix = warning.fix, "{}", warning.cause);
    }
    mirrors::queue_backfills(writer.bus(), &context, &mut checkpoint).await?;
    members::queue(&context, &mut checkpoint);
    links::queue(&context, &mut checkpoint);
    schedules::update(&context, &mut checkpoint);
    Ok(Opened { context, checkpoint, watch, changes })
}

/// Loads or creates the checkpoint. Pending seeks are applied first, since a seek is how an unusable one is repaired.
async fn restore(writer: &mut SourceWriter, context: &Context, watch: &Watch) -> Result<Checkpoint, Fault> {
    let (name, identity) = (&context.source.name, &context.deployment.identity);
    let stored = writer.checkpoint().map(Checkpoint::decode);
    let admitted = stored.iter().flatten().next().map_or(&[][..], |checkpoint| &checkpoint.requests);
    let mut seeks = requests::pending(writer, context, watch, admitted).await?;
    seeks.retain(|request| matches!(request.action, Some(Action::Seek(_))));
    let mut checkpoint = match stored {
        Some(Ok(checkpoint)) => checkpoint,
        Some(Err(Unreadable::Damaged)) if !seeks.is_empty() => {
            Checkpoint::new(Position::after(context.deployment.time), identity.clone())
        }
        Some(Err(unreadable)) => return Err(unreadable.fault(name)),
        None => Checkpoint::new(first_position(&context.mongo, &context.source).await?, identity.clone()),
    };
    let is_sought = seeks.iter().any(|seek| !checkpoint.requests.contains(&seek.id));
    if checkpoint.deployment.is_same(identity) {
        checkpoint.deployment = identity.clone();
    } else if !is_sought && !checkpoint.deployment.is_rebuilt_as(identity) {
        let time = date_text(checkpoint.position.millis());
        return Err(Fault::new("the source's `uri` leads to another deployment than the one its checkpoint is from")
            .fix(format!(
                "restore the `uri`; or, to go on here, run `opgate seek {name} {time}` or name another time"
            )));
    }
    checkpoint.jobs.prune(context);
    for seek in seeks {
        requests::admit(context, &mut checkpoint, seek).await?;
    }
    Ok(checkpoint)
}

pub(crate) async fn open_stream(
    context: &Context,
    watch: &Watch,
    checkpoint: &mut Checkpoint,
    kept: Option<Changes>,
) -> Result<Option<Changes>, Fault> {
    let deployment = context.mongo.deployment().await?;
    if watch.namespaces.is_empty() {
        checkpoint.move_to(Position::after(deployment.time), deployment.identity);
        return Ok(None);
    }
    let open =
        |from: &Checkpoint| Changes::resume(&context.mongo, watch.clone(), from.position.clone(), from.history.clone());
    let opened = if checkpoint.deployment.is_rebuilt_as(&deployment.identity) {
        Err(Error::history_replaced())
    } else if let Some(kept) = kept.filter(|kept| kept.continues(&context.mongo, watch, &checkpoint.position)) {
        Ok(kept)
    } else {
        open(checkpoint).await
    };
    match opened {
        Err(error) if error.kind == ErrorKind::HistoryLost => {
            recover(context, checkpoint, error.is_history_replaced()).await?;
            open(checkpoint).await.map(Some).map_err(Fault::from)
        }
        opened => opened.map(Some).map_err(Fault::from),
    }
}

/// With `on_history_lost: backfill`, resumes from now: mirrors are scanned again, and a gap is recorded. `is_replaced`
/// is true if MongoDB was restored or rebuilt, and false if its oplog has dropped the checkpoint.
async fn recover(context: &Context, checkpoint: &mut Checkpoint, is_replaced: bool) -> Result<(), Fault> {
    let (name, from) = (&context.source.name, checkpoint.position.millis());
    let (cause, prevention) = if is_replaced {
        ("MongoDB was restored or rebuilt, and no longer has what was read up to", "")
    } else {
        ("MongoDB's oplog no longer reaches back to", "; a larger oplog prevents this")
    };
    let cause = format!("history lost: {cause} {}", date_text(from));
    if context.source.on_history_lost == OnHistoryLost::Stop {
        let time = if is_replaced { "when MongoDB took writes again" } else { "the oplog's start, which `seek` names" };
        let fix = format!(
            "set `on_history_lost: backfill`, or accept the gap with `opgate seek {name} TIME` and run \
             `opgate backfill` for the routes that need it. TIME is {time}{prevention}"
        );
        return Err(Fault::new(cause).fix(fix).history_lost());
    }
    let deployment = context.mongo.deployment().await?;
    // A scan removes only the copies that have a lower version than its own.
    if deployment.time <= checkpoint.position.time() {
        let fix = "the scans begin once MongoDB has written something later; if this lasts, check its clock";
        return Err(Fault::new(cause).fix(fix).history_lost());
    }
    tracing::warn!(source = name, "{cause}; going on from now, and scanning for mirrors");
    checkpoint.move_to(Position::after(deployment.time), deployment.identity);
    checkpoint.jobs.restart_checks();
    if is_replaced {
        checkpoint.restored_at = opgate_bus::now_ms();
    }
    context.routes().for_each(|route| mirrors::rescan(route, checkpoint));
    members::find_again(context, checkpoint, |_| true);
    // A scan makes up for missed changes. But a restore also undoes changes that were delivered, so all routes are named.
    let affected = context.routes().filter(|route| is_replaced || !route.sinks.iter().all(Sink::mirrors));
    let missed = Missed {
        from,
        to: checkpoint.position.millis() + 1000,
        routes: affected.map(|route| route.name.clone()).collect(),
        cause,
        fix: format!(
            "mirrors are scanned again; `opgate backfill ROUTE` sends other sinks the current documents{prevention}"
        ),
        ..Missed::default()
    };
    checkpoint.gaps.record(name, missed);
    Ok(())
}
