//! Removing a sink. It first delivers the events already read for it, unless `--force` drops them and records a gap.

use std::time::Duration;

use opgate_bus::{Deployed, Fault, Health, Queue, UnitId, now_ms};
use opgate_proto::bus::{Deployment, Dropped};
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::{Control, operate::POLL, unavailable};

/// How long a failing sink is given to recover before its removal is refused.
const PATIENCE: Duration = Duration::from_secs(10);
pub(super) const KEPT_GAPS: usize = 16;

impl Control {
    /// Fails if `new` removes a sink that holds events and cannot deliver them.
    pub(super) async fn check_removals(&self, old: &Deployed, new: &Deployed) -> Result<(), Status> {
        let deadline = Instant::now() + PATIENCE;
        for sink in removed_sinks(new).filter(|sink| !old.is_removed(sink)) {
            let is_paused = sink.route_in(&old.plan).is_some_and(|route| old.is_paused(route));
            while let Some(stuck) = self.stuck_on_path(new, sink, is_paused).await.map_err(unavailable)? {
                if is_paused || Instant::now() > deadline {
                    let whose = if stuck == *sink { String::new() } else { format!(" that may be for {sink}") };
                    let why = if is_paused { "its route is paused" } else { "it is failing" };
                    return Err(Status::failed_precondition(format!(
                        "the queue {stuck} still holds events{whose}, and {why}; \
                         let them be delivered under the old config, or drop them with --force. To send them elsewhere, \
                         keep the route's and the sink's names, and change only the settings"
                    )));
                }
                sleep(POLL).await;
            }
        }
        Ok(())
    }

    async fn stuck_on_path(&self, new: &Deployed, sink: &Queue, is_paused: bool) -> Result<Option<Queue>, Fault> {
        // The events that wait for a paused route's steps are for the sink too, even if the steps stay.
        let matters = |queue: &Queue| new.is_removed(queue) || (is_paused && matches!(queue, Queue::Steps(_)));
        for queue in path(new, sink).into_iter().filter(matters) {
            let report = self.bus.report(&UnitId::Queue(queue.clone())).await?.unwrap_or_default();
            let fails = [Health::Failing, Health::Stalled].map(Health::name).contains(&report.state.as_str())
                || report.failing_documents > 0;
            let is_held = is_paused && !matches!(queue, Queue::Changes(_));
            if (fails || is_held) && self.bus.depth(&queue).await?.batches() > 0 {
                return Ok(Some(queue));
            }
        }
        Ok(None)
    }

    /// The record without the removed sinks that have events waiting, and with a gap for each. Other removed sinks
    /// drain as usual, so that an event on its way to one is not dropped without a gap.
    pub(super) async fn drop_removed(&self, new: &Deployed) -> Result<Deployment, Fault> {
        let mut record = new.record.clone();
        for sink in removed_sinks(new) {
            let (mut oldest, mut source) = (Vec::new(), String::new());
            for queue in path(new, sink) {
                oldest.extend(self.bus.oldest_change(&queue).await?);
                if let Queue::Changes(name) = queue {
                    source = name.id;
                }
            }
            let (Some(from), Queue::Sink(route, name)) = (oldest.into_iter().min(), sink) else { continue };
            let (to, open_revision) = (now_ms(), new.earlier().last().map_or(0, |last| last.number));
            let shown = format!("{}/{}", route.shown, name.shown);
            record.gaps.push(Dropped { source, sink: shown, from, to, open_revision });
            record.earlier.iter_mut().for_each(|earlier| earlier.dropped.push(sink.id()));
        }
        record.gaps.drain(..record.gaps.len().saturating_sub(KEPT_GAPS));
        Ok(record)
    }

    /// Deletes queues that the config lacks. Needs the apply lock, as new queues exist before their config is stored.
    pub(super) async fn delete_unused(&self) -> Result<(), Status> {
        let deployed = self.deployed().await?;
        let delete = async {
            for queue in self.bus.queues().await?.iter().filter(|queue| deployed.queues().all(|used| used != *queue)) {
                // A source's checkpoint goes with its queue, and the routes that have left it may still need that.
                for moved in &deployed.record.moved {
                    if matches!(queue, Queue::Changes(source) if source.id == moved.from) {
                        self.bus.keep_handover(moved).await?;
                    }
                }
                self.bus.delete_queue(queue).await?;
            }
            self.bus.dead_letters().delete_unused(&deployed).await
        };
        delete.await.map_err(unavailable)
    }
}

fn removed_sinks(deployed: &Deployed) -> impl Iterator<Item = &Queue> {
    deployed.queues().filter(|queue| matches!(queue, Queue::Sink(..)) && deployed.is_removed(queue))
}

/// The queues that lead to a removed sink in any earlier revision, and its own. They are in the order that events pass
/// them, so that looking at each in turn misses no event that moves meanwhile.
fn path(deployed: &Deployed, sink: &Queue) -> Vec<Queue> {
    let mut queues = vec![sink.clone()];
    for revision in deployed.earlier() {
        let mut queue = sink.clone();
        while let Some(UnitId::Queue(writer)) = revision.writer(&queue) {
            queues.extend((!queues.contains(&writer)).then(|| writer.clone()));
            queue = writer;
        }
    }
    queues.sort_by_key(|queue| match queue {
        Queue::Changes(_) => 0,
        Queue::Steps(_) => 1,
        Queue::Sink(..) => 2,
    });
    queues
}
