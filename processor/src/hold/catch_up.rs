//! Finds out up to what time every change of the source has reached a timer step.
//!
//! It notes the clock and MongoDB's last write, and waits until that write has come through every stage. It does so only while
//! a timer is about to be due.

use std::time::Duration;

use opgate_bus::{Fault, HoldLink, Name, now_ms};
use opgate_config::EnvString;
use opgate_mongo::Position;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

/// How far, in milliseconds, timers may run ahead of what is known to have arrived. An idle stream tells its position only
/// once a second, so without this every timer would be late. A timer's document is read again, which covers this time.
pub const SLACK: i64 = 3000;
const LOOK_AHEAD: i64 = 2000;
const PAUSE: Duration = Duration::from_millis(250);
/// A longer wait shows in status. An idle shard tells its position every 10 s.
const PATIENCE: Duration = Duration::from_secs(15);

/// The latest due time that may fire, if every change up to `reached` has arrived. A source that is further behind than
/// [`SLACK`] gets none of it, since the changes that it holds back may be the ones that restart or cancel those timers.
pub fn may_fire_until(reached: i64, now: i64) -> i64 {
    let ahead = reached.saturating_add(SLACK);
    if ahead >= now { ahead } else { reached }
}

pub struct CatchUp {
    source: Name,
    uri: EnvString,
}

impl CatchUp {
    pub fn new(source: Name, uri: EnvString) -> Self {
        Self { source, uri }
    }

    /// Never returns.
    pub async fn run(&self, link: &HoldLink, next_due: watch::Receiver<Option<i64>>, reached: &watch::Sender<i64>) {
        let mut waiting = None;
        loop {
            let began = now_ms();
            let is_near = next_due.borrow().is_some_and(|due| due < began + LOOK_AHEAD);
            let result = if is_near { self.wait(link).await } else { Ok(()) };
            match result {
                Ok(()) if is_near => reached.send_modify(|reached| *reached = began.max(*reached)),
                Ok(()) => {}
                Err(fault) => {
                    let reason =
                        Fault::new(format!("timers wait for the source: {}", fault.cause())).fix(fault.remedy());
                    waiting.get_or_insert_with(|| link.wait(&reason));
                    sleep(PAUSE * 4).await;
                    continue;
                }
            }
            waiting = None;
            sleep(PAUSE).await;
        }
    }

    async fn wait(&self, link: &HoldLink) -> Result<(), Fault> {
        let mongo = opgate_mongo::connect(&self.uri.resolve().map_err(Fault::new)?).await?;
        let written = mongo.deployment().await?.time;
        let is_read = |position: &str| position.parse::<Position>().is_ok_and(|position| position.time() >= written);
        let mut arrival = std::pin::pin!(link.caught_up(self.source.clone(), is_read));
        if let Ok(result) = timeout(PATIENCE, &mut arrival).await {
            return result;
        }
        let reason = Fault::new("timers are due, and wait until the source's earlier changes have arrived")
            .fix("see the state of the source and its router");
        let _shown = link.wait(&reason);
        arrival.await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_an_outage_only_timers_from_before_it_fire() {
        assert_eq!([1000, 60_000].map(|now| may_fire_until(0, now)), [SLACK, 0]);
    }
}
