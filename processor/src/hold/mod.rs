//! `debounce` and `timer`: steps that hold documents in the state database, and release events later.
//!
//! Such a step is its route's first. It runs in the queue's owner, before the window, and what it releases passes the other
//! steps like any event. See `opgate_bus::HoldLink`.
//!
//! - `debounce` and `timer` decide what an event does to its document's record. They do no I/O.
//! - `holder` applies them to batches, and writes in an order that a crash cannot break.
//! - `store` is where it writes: MongoDB, or `offline`, for `opgate test`.
//! - `task` is the loop around it, `deferred` finishes matches for it, and `catch_up` says when timers may fire.

mod catch_up;
mod debounce;
mod deferred;
mod held;
mod holder;
mod offline;
mod store;
mod task;
#[cfg(test)]
mod tests;
mod timer;

use std::sync::Arc;

pub use offline::{Documents, OfflineHold};
use opgate_bus::{Bus, Fault, HoldTask, Name, Queue, Role, Stage};
use opgate_config::{Plan, Step};

use self::{
    catch_up::CatchUp,
    deferred::Deferred,
    holder::{Holder, Rule},
    store::MongoStore,
    task::Task,
};

/// A stage that also runs the holding steps.
pub struct Holding<S>(pub S);

impl<S: Stage> Stage for Holding<S> {
    const ROLE: Role = S::ROLE;
    type Worker = S::Worker;

    async fn open(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<S::Worker, Fault> {
        self.0.open(bus, plan, queue).await
    }

    async fn open_hold(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue, step: &str) -> Result<HoldTask, Fault> {
        let route = queue.route_in(plan).ok_or_else(|| Fault::new("the config has no route for this queue"))?;
        let source = plan.source(&route.source).ok_or_else(|| Fault::new("the route's source is not in the config"))?;
        let rule = match route.holding_step().map(Step::name) == Some(step) {
            true => Rule::of(plan, route),
            false => Rule::removed(plan, route, step),
        };
        let rule = rule.ok_or_else(|| {
            Fault::new(format!("the route has events in a step `{step}`, which this build lacks")).fix("upgrade Opgate")
        })?;
        let catch_up = matches!(rule, Rule::Timer(_)).then(|| CatchUp::new(Name::source_of(route), source.uri.clone()));
        let holder = Holder::open(MongoStore::open(plan, source, &format!("{step}.{}", route.id)).await?, rule).await?;
        let task = Task::new(holder, Deferred::open(bus, plan, queue).await?);
        Ok(Box::new(move |link, inputs| Box::pin(task.run(link, inputs, catch_up))))
    }
}
