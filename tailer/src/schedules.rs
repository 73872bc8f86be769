//! Starts the runs of routes with a `schedule`.
//!
//! A run is a scan. It enters the checkpoint together with the time up to which runs have been started, and only the
//! source's owner saves that. So a run starts once, and a new owner goes on with it.

use std::time::Duration;

use opgate_bus::{Bus, now_ms};
use opgate_config::Schedule;
use opgate_proto::bus::ScheduleState;
use tokio::time::Instant;

use crate::{checkpoint::Checkpoint, context::Context};

/// The longest wait between two looks at the clock, which may jump.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A clock that is set back by less than this many milliseconds repeats no run. One that was further ahead was wrong, and
/// waiting for that time to come again would stop the schedule.
const LONGEST_SETBACK: i64 = 24 * 3600 * 1000;

/// A schedule that is new or changed begins now.
pub(crate) fn update(context: &Context, checkpoint: &mut Checkpoint) {
    let known = std::mem::take(&mut checkpoint.schedules);
    for route in context.routes() {
        let Some(schedule) = route.schedule.as_ref().map(Schedule::to_string) else { continue };
        let same = known.iter().find(|state| state.route == route.id && state.schedule == schedule);
        let started_until = same.map_or_else(now_ms, |state| state.started_until);
        checkpoint.schedules.push(ScheduleState { route: route.id.clone(), schedule, started_until });
    }
}

/// When [`Clock::start_runs`] next has work. None if no route has a schedule.
pub(crate) struct Clock(pub(crate) Option<Instant>);

impl Clock {
    pub(crate) fn new(checkpoint: &Checkpoint) -> Self {
        Self((!checkpoint.schedules.is_empty()).then(Instant::now))
    }

    /// True if it added a run, which must be saved before it sends anything: its time is part of its event ids. All that
    /// came due during an outage, a pause or the route's previous run make one run.
    pub(crate) fn start_runs(&mut self, bus: &Bus, context: &Context, checkpoint: &mut Checkpoint) -> bool {
        if self.0.is_none_or(|next| Instant::now() < next) {
            return false;
        }
        let (now, mut wait, mut has_started) = (now_ms(), LOOK_EVERY, false);
        for state in &mut checkpoint.schedules {
            let Some(route) = context.routes().find(|route| route.id == state.route) else { continue };
            let Some(schedule) = &route.schedule else { continue };
            let is_running = checkpoint
                .jobs
                .scans()
                .any(|(_, to, _)| to.due > 0 && context.routes_of(to).any(|its| its.id == route.id));
            if state.started_until > now + LONGEST_SETBACK {
                tracing::warn!(
                    route = route.name,
                    "the clock went back by over a day, so the schedule begins again now"
                );
                state.started_until = now;
            }
            let is_paused = bus.deployed().is_ok_and(|deployed| deployed.is_paused(route));
            if !is_running
                && !is_paused
                && let Some(due) = schedule.last_between(state.started_until, now)
            {
                checkpoint.jobs.add_scan(route.scheduled_run(due));
                (state.started_until, has_started) = (due, true);
            }
            if let Some(next) = schedule.next_after(now) {
                wait = wait.min(Duration::from_millis((next - now).max(1) as u64));
            }
        }
        self.0 = Some(Instant::now() + wait);
        has_started
    }
}
