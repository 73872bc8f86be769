//! Removes queues without losing what they hold.

use std::time::Duration;

use opgate_bus::{Deployed, Fault, Health, Inbox, Queue};
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::{Control, operate::POLL, unavailable};

/// Under load a queue is never empty, so it is given this long to pass what it held when it was looked at.
const CATCH_UP: Duration = Duration::from_secs(10);

impl Control {
    /// Fails unless every change read so far has left the queues that `new` lacks.
    pub(super) async fn drain_removed(&self, old: &Deployed, new: &Deployed) -> Result<(), Status> {
        let (all, kept, deadline) = (old.queues(), new.queues(), Instant::now() + CATCH_UP);
        let removed: Vec<_> = all.iter().filter(|queue| !kept.contains(queue)).collect();
        for queue in &all {
            let Some(lost) = removed.iter().find(|removed| **removed == queue || feeds(old, queue, removed)) else {
                continue;
            };
            if !self.catches_up(queue, deadline).await.map_err(unavailable)? {
                let whose = if *lost == queue { String::new() } else { format!(" that may be for {lost}") };
                return Err(Status::failed_precondition(format!(
                    "the queue {queue} still holds events{whose}, which this config would drop; \
                     let them be delivered under the old config, or drop them with --force"
                )));
            }
        }
        Ok(())
    }

    async fn catches_up(&self, queue: &Queue, deadline: Instant) -> Result<bool, Fault> {
        let held = self.bus.depth(queue).await?.written;
        while self.bus.depth(queue).await?.settled < held {
            let report = self.bus.report(&Inbox::Queue(queue.clone())).await?;
            if Instant::now() > deadline || report.is_none_or(|report| report.state == Health::Paused.name()) {
                return Ok(false);
            }
            sleep(POLL).await;
        }
        Ok(true)
    }

    /// Only under the lock of an apply, since the next config's queues are made before it is stored.
    pub(super) async fn delete_unused(&self) -> Result<(), Status> {
        let used = self.deployed().await?.queues();
        for queue in self.bus.queues().await.map_err(unavailable)?.iter().filter(|queue| !used.contains(queue)) {
            self.bus.delete_queue(queue).await.map_err(unavailable)?;
        }
        Ok(())
    }

    /// Deletes the steps queues that routers no longer write and processors have emptied.
    pub(crate) async fn finish_draining(&self) -> Result<(), Status> {
        let _turn = self.turn.lock().await;
        if self.deployed().await?.record.draining.is_empty() {
            return Ok(());
        }
        let finish = async {
            let deployed = self.deployed().await?;
            for route in deployed.plan.routes.iter().filter(|route| deployed.record.draining.contains(&route.name)) {
                self.forget_if_drained(&deployed, route).await.map_err(unavailable)?;
            }
            self.delete_unused().await
        };
        self.bus.exclusively("apply", finish).await.map_err(unavailable)?
    }

    async fn forget_if_drained(&self, deployed: &Deployed, route: &opgate_config::Route) -> Result<(), Fault> {
        let router = self.bus.report(&Inbox::Queue(Queue::Changes(route.source.clone()))).await?;
        if router.is_some_and(|router| router.revision >= deployed.revision())
            && self.bus.depth(&Queue::Steps(route.name.clone())).await?.batches() == 0
        {
            let forget = self.bus.amend(|_, record| {
                record.draining.retain(|name| *name != route.name);
                Ok(())
            });
            forget.await?;
        }
        Ok(())
    }
}

fn feeds(deployed: &Deployed, upstream: &Queue, queue: &Queue) -> bool {
    queue.route().and_then(|route| deployed.plan.route(route)).is_some_and(|route| match upstream {
        Queue::Changes(source) => *source == route.source,
        Queue::Steps(name) => *name == route.name,
        Queue::Sink(..) => false,
    })
}
