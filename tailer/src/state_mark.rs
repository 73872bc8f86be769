//! Notices that the state database was dropped or restored, whichever stage kept something there.
//!
//! A task raises a mark in that database, and the checkpoint follows it. The checkpoint is never ahead of what MongoDB has
//! confirmed, so a lower mark means that confirmed writes are gone.

use std::{sync::Arc, time::Duration};

use bson::oid::ObjectId;
use opgate_bus::{Fault, now_ms};
use opgate_config::{EnvString, Plan, Route};
use opgate_mongo::state::raise_mark;
use opgate_proto::bus::{Missed, StateMark};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{checkpoint::Checkpoint, context::Context, links, members, mirrors};

const EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Found {
    Number(i64),
    /// The task has ended. It leaves the low mark, so that a crash cannot hide the loss.
    Loss,
}

pub(crate) struct MarkWatch {
    found: watch::Receiver<Found>,
    /// None if no route keeps state, since the user may then have no right to write.
    _task: Option<AbortOnDropHandle<()>>,
}

impl MarkWatch {
    pub(crate) fn start(context: &Context, mark: &mut StateMark) -> Self {
        let (plan, place) = (&context.plan, members::state_place(&context.plan));
        let is_used = context.routes().any(|route| keeps_state(plan, route));
        if !is_used || mark.place != place {
            (mark.place, mark.number) = (place, 0);
        }
        if is_used && mark.id.is_empty() {
            mark.id = ObjectId::new().to_hex();
        }
        let (sender, found) = watch::channel(Found::Number(mark.number));
        let task = is_used.then(|| {
            let uri = plan.state_uri(&context.source).clone();
            AbortOnDropHandle::new(tokio::spawn(keep_raising(plan.clone(), uri, mark.clone(), sender)))
        });
        Self { found, _task: task }
    }

    /// Brings the checkpoint up to date, with no I/O. True after a loss: save the checkpoint, and only then start again.
    pub(crate) fn update(&self, context: &Context, checkpoint: &mut Checkpoint) -> bool {
        let found = *self.found.borrow();
        let Found::Number(number) = found else {
            record_loss(context, checkpoint);
            return true;
        };
        let mark = &mut checkpoint.state_mark;
        if mark.number == 0 {
            mark.since = number;
        }
        mark.number = number;
        false
    }
}

fn keeps_state(plan: &Plan, route: &Route) -> bool {
    route.matcher.has_state()
        || route.holding_step().is_some()
        || route.unwinds()
        || plan.links_key(route).is_some()
        || route.sinks.iter().any(|sink| sink.needs.state)
}

async fn keep_raising(plan: Arc<Plan>, uri: EnvString, mut mark: StateMark, found: watch::Sender<Found>) {
    loop {
        let next = now_ms().max(mark.number + 1);
        match raise(&uri, &plan.state.database, &mark, next).await {
            Ok(true) => {
                mark.number = next;
                found.send_replace(Found::Number(next));
            }
            Ok(false) if mark.number == 0 => {}
            Ok(false) => {
                found.send_replace(Found::Loss);
                return;
            }
            // The stages that need the state database report its outages.
            Err(fault) => tracing::debug!(cause = %fault, "cannot check the state database yet"),
        }
        tokio::time::sleep(EVERY).await;
    }
}

async fn raise(uri: &EnvString, database: &str, mark: &StateMark, next: i64) -> Result<bool, Fault> {
    let uri = uri.resolve().map_err(Fault::new)?;
    let mongo = opgate_mongo::connect(&uri).await?;
    raise_mark(&mongo, database, &mark.id, mark.number, next).await.map_err(Fault::new)
}

/// Records the gap, and queues the scans that rebuild what can be rebuilt.
fn record_loss(context: &Context, checkpoint: &mut Checkpoint) {
    let routes: Vec<&Route> = context.routes().filter(|route| keeps_state(&context.plan, route)).collect();
    routes.iter().for_each(|route| mirrors::rescan(route, checkpoint));
    members::find_again(context, checkpoint, |_| true);
    routes.iter().for_each(|route| links::find_again(context, checkpoint, route));
    let database = &context.plan.state.database;
    let missed = Missed {
        from: checkpoint.state_mark.since,
        to: now_ms(),
        routes: routes.iter().map(|route| route.name.clone()).collect(),
        cause: format!("the state database `{database}` was dropped or restored, and has lost what Opgate kept there"),
        fix:
            "mirrors, members and joins are scanned again; `opgate backfill ROUTE` sets timers, and sends other sinks \
              the current documents"
                .to_owned(),
        ..Missed::default()
    };
    checkpoint.gaps.record(&context.source.name, missed);
    checkpoint.state_mark.number = 0;
}
