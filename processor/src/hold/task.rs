//! The loop of a holding step: take what has arrived, release what is due, and forget what is finished.

use std::time::Duration;

use opgate_bus::{Fault, HoldInput, HoldLink, HoldOutput, now_ms};
use opgate_event::{Event, Op};
use tokio::{
    sync::{mpsc::UnboundedReceiver, watch},
    time::{Instant, sleep},
};

use super::{
    catch_up::{CatchUp, SLACK, may_fire_until},
    deferred::Deferred,
    holder::Holder,
    store::MongoStore,
};

/// Milliseconds from the start of one release to the next, so that what is due meanwhile shares its writes.
const RELEASE_PAUSE: i64 = 50;
/// How often finished batches are deleted, and the longest sleep, in case the clock is set.
const TICK: Duration = Duration::from_secs(1);

pub struct Task {
    holder: Holder<MongoStore>,
    deferred: Deferred,
    /// The batches up to this one are deleted.
    forgotten: u64,
}

impl Task {
    pub fn new(holder: Holder<MongoStore>, deferred: Deferred) -> Self {
        Self { holder, deferred, forgotten: 0 }
    }

    pub async fn run(
        mut self,
        link: HoldLink,
        inputs: UnboundedReceiver<HoldInput>,
        catch_up: Option<CatchUp>,
    ) -> Result<(), Fault> {
        let (next_due, watched_due) = watch::channel(None);
        // `debounce` needs nothing from the source.
        let reached = watch::Sender::new(if catch_up.is_some() { i64::MIN } else { i64::MAX });
        // Under an earlier config, the queue still has a backlog.
        let may_fire = catch_up.is_none() || link.is_newest();
        let watch_source = async {
            match catch_up.filter(|_| may_fire) {
                Some(catch_up) => catch_up.run(&link, watched_due, &reached).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            ended = self.work(&link, inputs, &next_due, &reached, may_fire) => ended,
            () = watch_source => unreachable!("it never returns"),
        }
    }

    async fn work(
        &mut self,
        link: &HoldLink,
        mut inputs: UnboundedReceiver<HoldInput>,
        next_due: &watch::Sender<Option<i64>>,
        reached: &watch::Sender<i64>,
        may_fire: bool,
    ) -> Result<(), Fault> {
        self.holder.last_batch = link.finished_batch().await?;
        while let Some(output) = self.holder.recover().await? {
            link.send(output).await?;
        }
        let (mut next, mut news) = (None, reached.subscribe());
        let (mut released_at, mut tidied) = (0, Instant::now());
        loop {
            match next.take().or_else(|| inputs.try_recv().ok()) {
                Some(HoldInput::Close) => return self.close(link).await,
                Some(HoldInput::Replay(events)) => self.take(link, events, 1).await?,
                Some(HoldInput::Message(mut events)) => {
                    let mut count = 1;
                    // An event that concerns no document has a message of its own, and stays alone.
                    let joins = |events: &[Event]| events.first().is_none_or(|event| event.op.is_document());
                    while joins(&events) && next.is_none() {
                        match inputs.try_recv() {
                            Ok(HoldInput::Message(more)) if joins(&more) => {
                                events.extend(more);
                                count += 1;
                            }
                            Ok(other) => next = Some(other),
                            Err(_) => break,
                        }
                    }
                    let live = live_time(&events);
                    self.take(link, events, count).await?;
                    reached.send_modify(|reached| *reached = live.map_or(*reached, |time| time.max(*reached)));
                }
                None => {}
            }
            let now = now_ms();
            let known = if may_fire { may_fire_until(*news.borrow_and_update(), now) } else { i64::MIN };
            // What was due at the last release did not fit in its batch, and needs no pause.
            let wake = |holder: &Holder<MongoStore>, released_at: i64| {
                let due = holder.next_due().filter(|due| *due <= known)?;
                Some(if due <= released_at || released_at > now { due } else { due.max(released_at + RELEASE_PAUSE) })
            };
            if wake(&self.holder, released_at).is_some_and(|at| at <= now) {
                released_at = now;
                link.send(self.holder.release(now.min(known), now).await?).await?;
            }
            link.report(self.holder.waiting, self.holder.next_due());
            next_due.send_replace(self.holder.next_due());
            if tidied.elapsed() >= TICK {
                self.forget(link).await?;
                tidied = Instant::now();
            }
            let wait = |at: i64| Duration::from_millis(at.saturating_sub(now_ms()).max(0) as u64).min(TICK);
            let pause = wake(&self.holder, released_at).map_or(TICK, wait);
            if next.is_none() {
                tokio::select! {
                    Some(input) = inputs.recv() => next = Some(input),
                    _ = news.changed(), if may_fire => {}
                    () = sleep(pause) => {}
                }
            }
        }
    }

    /// `inputs` is how many messages the events came in.
    async fn take(&mut self, link: &HoldLink, events: Vec<Event>, inputs: usize) -> Result<(), Fault> {
        let (events, mut rejected) = self.deferred.finish(events).await?;
        let mut rest = &events[..];
        loop {
            let (taken, mut output) =
                if rest.is_empty() { (0, HoldOutput::default()) } else { self.holder.take(rest, now_ms()).await? };
            rest = &rest[taken..];
            output.rejected.append(&mut rejected);
            if rest.is_empty() {
                return link.send(HoldOutput { inputs, ..output }).await;
            }
            link.send(output).await?;
        }
    }

    /// Leaves no batch behind, since the queue may be deleted with the number that says which are finished.
    async fn close(&mut self, link: &HoldLink) -> Result<(), Fault> {
        while let Some(output) = self.holder.close(now_ms()).await? {
            link.send(output).await?;
            link.report(self.holder.waiting, self.holder.next_due());
        }
        while !self.forget(link).await? {
            sleep(TICK / 10).await;
        }
        Ok(())
    }

    /// Deletes the batches that are finished. True if none is left.
    async fn forget(&mut self, link: &HoldLink) -> Result<bool, Fault> {
        if self.forgotten < self.holder.last_batch {
            let finished = link.finished_batch().await?;
            if finished > self.forgotten {
                self.holder.store.forget_released(finished).await?;
                self.forgotten = finished;
            }
        }
        Ok(self.forgotten >= self.holder.last_batch)
    }
}

/// The time of the last change, if that was made just now. All earlier changes have then arrived.
fn live_time(events: &[Event]) -> Option<i64> {
    let change = events.iter().rfind(|event| event.ordinal > 0 && event.op != Op::Read && !event.replayed)?;
    let now = now_ms();
    (change.time > now - SLACK).then(|| change.time.min(now))
}
