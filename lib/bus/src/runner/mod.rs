//! Runs a stage over the queues that its replica owns.
//!
//! - `window` decides which events may run and which are finished, `destination` what each host is sent next, and
//!   `retry` what a failure means. None of them does I/O.
//! - `parking` moves what holds the window up to side storage, with a `backlog` for each document or host.
//! - `intake` holds the messages that are read and not yet in the window.
//! - `rematch` and `added_steps` pass a backlog through the match and the steps that its route got during a pause.
//! - `holding` passes messages through a `debounce` or `timer` step, and takes what that releases.
//! - `dispatcher` runs batches, here or on another replica, where `helper` takes them.
//! - `outputs` writes the results: forwarded events, dead letters and the cursor.
//! - `letters` stores the dead letters within their limit, and `replays` brings them back as events.
//! - `skips` gives up on the events that an operator names.
//! - `extension` keeps a busy sink at work through a config change that does not concern it.
//! - `queue_runner` is the loop around them.

mod added_steps;
mod answer;
mod backlog;
mod destination;
mod dispatcher;
mod extension;
mod helper;
mod holding;
mod intake;
mod letters;
mod outputs;
mod parking;
mod queue_runner;
mod rematch;
mod replays;
mod retry;
mod skips;
#[cfg(test)]
mod tests;
mod window;

use std::sync::Arc;

use opgate_config::Plan;

use crate::{
    Bus, Fault, Queue, Stage, Worker,
    owner::{Member, Session, UnitTask, supervise},
};

impl Bus {
    /// Runs the stage on this replica's share of its queues, and helps with the others, until shutdown.
    pub async fn serve<S: Stage>(&self, stage: S) {
        supervise(self, S::ROLE, Arc::new(Running(stage))).await;
    }
}

struct Running<S>(S);

impl<S: Stage> UnitTask for Running<S> {
    async fn run(&self, session: Session) -> Result<(), Fault> {
        queue_runner::run(&self.0, session).await
    }

    async fn check(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<bool, Fault> {
        Ok(self.0.open(bus, plan, queue).await?.limits().shareable)
    }

    async fn help(&self, bus: &Bus, member: &Member) {
        helper::run(&self.0, bus, member).await;
    }
}
