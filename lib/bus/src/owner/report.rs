//! An owner's state and counts, reported in one call to status, the metrics and the log.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering},
    time::{Duration, Instant},
};

use opgate_proto::{
    bus::{Gap, Recent},
    v1::Problem,
};
use opgate_service::metrics::{self, Counter, Labels};
use tokio::sync::Notify;

use super::{Role, recent};
use crate::{Fault, Report, UnitId, now_ms};

/// An owner is stalled if it has events in memory and has finished none for this long.
const STALL: Duration = Duration::from_secs(60);
const RATE_SPAN: Duration = Duration::from_secs(3);
const LOG_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Running,
    Paused,
    Starting,
    Unowned,
    /// Waiting for room in a queue or in the dead-letter store.
    Waiting,
    /// Running, but most of its recent events have failed or become dead letters.
    Degraded,
    Failing,
    Stalled,
    HistoryLost,
}

impl Health {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Starting => "starting",
            Self::Unowned => "unowned",
            Self::Waiting => "waiting",
            Self::Degraded => "degraded",
            Self::Failing => "failing",
            Self::Stalled => "stalled",
            Self::HistoryLost => "history_lost",
        }
    }

    pub fn is_good(state: &str) -> bool {
        state == Self::Running.name() || state == Self::Paused.name()
    }

    /// A source must be reading. A queue may fail for a while and still be ready, since its events are stored.
    pub fn is_ready(unit: &UnitId, state: &str) -> bool {
        match unit {
            UnitId::Source(_) => state == Self::Running.name() || state == Self::Waiting.name(),
            UnitId::Queue(_) => state != Self::Stalled.name(),
        }
    }
}

/// Counts of events by outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct EventCounts {
    pub done: u64,
    pub skipped: u64,
    pub dead: u64,
    pub retried: u64,
}

/// What became of a batch.
#[derive(Default)]
pub(crate) struct Handled {
    pub counts: EventCounts,
    /// A cause for each event that has become a dead letter at once, or has failed alone for the first time.
    pub failures: Vec<Fault>,
    /// Why some are to be retried.
    pub retried: Option<Fault>,
}

impl Handled {
    /// Adds what became of a later batch.
    pub fn and(mut self, Self { counts, mut failures, retried }: Self) -> Self {
        self.counts.done += counts.done;
        self.counts.skipped += counts.skipped;
        self.counts.dead += counts.dead;
        self.counts.retried += counts.retried;
        self.failures.append(&mut failures);
        Self { retried: retried.or(self.retried), ..self }
    }
}

/// The events that an owner has read and not finished.
pub(crate) struct InHand {
    /// The time of the oldest change.
    pub oldest: Option<i64>,
    /// False if there are none, or only parked ones that wait for their own retry.
    pub should_move: bool,
    pub failing_documents: u64,
}

#[derive(Clone)]
pub(crate) struct Reporter(Arc<Shared>);

struct Shared {
    unit: UnitId,
    labels: Labels,
    /// In the order of [`EventCounts`]'s fields.
    events: [Counter; 4],
    news: Arc<Notify>,
    state: Mutex<State>,
}

struct State {
    report: Report,
    health: Health,
    failing: Option<(Health, Problem)>,
    waiting: Vec<Problem>,
    gaps: Vec<Problem>,
    /// When an event last finished. None if there is no work in memory.
    busy_since: Option<Instant>,
    /// The time of the oldest change in memory.
    oldest: Option<i64>,
    recent: Option<Recent>,
    samples: VecDeque<(Instant, u64)>,
    logged: Option<Instant>,
}

impl Reporter {
    pub fn new(role: Role, unit: &UnitId) -> Self {
        let labels = vec![("stage", role.name().to_owned()), ("unit", unit.to_string())];
        let events = ["done", "skipped", "dead_letter", "retried"].map(|outcome| {
            let labels = [&labels[..], &[("outcome", outcome.to_owned())]].concat();
            metrics::counter("events", "Events that a stage handled, by outcome", &labels)
        });
        let state = Mutex::new(State {
            report: Report::default(),
            health: Health::Starting,
            failing: None,
            waiting: Vec::new(),
            gaps: Vec::new(),
            busy_since: None,
            oldest: None,
            recent: None,
            samples: VecDeque::from([(Instant::now(), 0)]),
            logged: None,
        });
        Self(Arc::new(Shared { unit: unit.clone(), labels, events, news: Arc::default(), state }))
    }

    /// Starts a session. The previous session's failure stays until this one works, unless the config has changed.
    pub fn begin(&self, revision: u64) {
        let mut state = self.state();
        if std::mem::replace(&mut state.report.revision, revision) != revision {
            (state.failing, state.logged) = (None, None);
        }
        state.health = Health::Starting;
    }

    /// Shows that the session goes on under a later revision.
    pub(super) fn extend_to(&self, revision: u64) {
        self.state().report.revision = revision;
        self.0.news.notify_one();
    }

    /// Shows a queue that has nothing to do as running, with no moment of `starting`.
    pub(super) fn run_under(&self, revision: u64) {
        let mut state = self.state();
        (state.report.revision, state.health, state.failing) = (revision, Health::Running, None);
        (state.busy_since, state.oldest, state.report.failing_documents) = (None, None, 0);
    }

    pub(super) fn revision(&self) -> u64 {
        self.state().report.revision
    }

    /// How many events it has finished. None unless it is running, with nothing in hand.
    pub(super) fn events_at_rest(&self) -> Option<u64> {
        let state = self.state();
        (state.condition().0 == Health::Running && state.oldest.is_none()).then_some(state.report.events)
    }

    pub fn working(&self, health: Health) {
        let mut state = self.state();
        let recovered = state.failing.take().is_some();
        if recovered && state.logged.is_some_and(|logged| logged.elapsed() > Duration::from_secs(1)) {
            tracing::info!(unit = %self.0.unit, "working again");
            state.logged = None;
        }
        if health == Health::Paused {
            (state.busy_since, state.oldest) = (None, None);
        }
        if std::mem::replace(&mut state.health, health) != health || recovered {
            self.0.news.notify_one();
        }
    }

    pub fn fail(&self, fault: &Fault) {
        let (mut state, mut problem) = (self.state(), problem_of(fault));
        let same = state.failing.as_ref().filter(|(_, known)| known.cause == problem.cause);
        match same {
            Some((_, known)) => problem.time = known.time,
            None => self.0.news.notify_one(),
        }
        let pause = if same.is_some() { STALL } else { LOG_PAUSE };
        let urgent = same.is_none() && (health_of(fault) != Health::Failing || state.health == Health::Starting);
        if urgent || state.logged.is_none_or(|logged| logged.elapsed() > pause) {
            tracing::warn!(unit = %self.0.unit, state = health_of(fault).name(), "{fault}");
            state.logged = Some(Instant::now());
        }
        state.report.last_error = Some(problem.clone());
        state.failing = Some((health_of(fault), problem));
    }

    /// Shows as waiting until the guard is dropped.
    pub fn wait(&self, reason: &Fault) -> Waiting {
        let (mut state, problem) = (self.state(), problem_of(reason));
        if state.logged.is_none_or(|logged| logged.elapsed() > STALL) {
            tracing::warn!(unit = %self.0.unit, state = Health::Waiting.name(), "{reason}");
            state.logged = Some(Instant::now());
        }
        state.waiting.push(problem.clone());
        Waiting(self.clone(), problem)
    }

    /// Adds the counts. For a source any call counts as progress, even with no events, since its stream never ends.
    pub fn progress(&self, counts: EventCounts) {
        for (counter, count) in self.0.events.iter().zip([counts.done, counts.skipped, counts.dead, counts.retried]) {
            counter.inc_by(count);
        }
        let (mut state, settled) = (self.state(), counts.done + counts.skipped + counts.dead);
        state.report.events += settled;
        if settled > 0 || matches!(self.0.unit, UnitId::Source(_)) {
            state.busy_since = Some(Instant::now());
        }
    }

    /// Adds to what decides whether most of its recent events fail.
    pub fn outcomes(&self, successes: u64, failures: &[Fault]) {
        recent::add(self.state().recent.get_or_insert_default(), successes, failures, now_ms());
    }

    /// To be saved with the position, so that a restart does not make a queue look healthy.
    pub fn recent(&self) -> Option<Recent> {
        self.state().recent.clone()
    }

    pub fn restore_recent(&self, saved: Option<&Recent>) {
        let mut state = self.state();
        state.recent = state.recent.take().or_else(|| saved.cloned());
    }

    pub fn set_in_hand(&self, in_hand: InHand) {
        let mut state = self.state();
        (state.oldest, state.report.failing_documents) = (in_hand.oldest, in_hand.failing_documents);
        state.busy_since = in_hand.should_move.then(|| state.busy_since.unwrap_or_else(Instant::now));
    }

    pub fn gaps(&self, gaps: &[Gap]) {
        self.state().gaps = gaps.iter().cloned().map(|Gap { cause, fix, time }| Problem { cause, fix, time }).collect();
    }

    /// Records a fault that stopped nothing, such as the cause of a dead letter.
    pub fn note_error(&self, fault: &Fault) {
        self.state().report.last_error = Some(problem_of(fault));
    }

    pub fn edit(&self, change: impl FnOnce(&mut Report)) {
        change(&mut self.state().report);
    }

    pub fn ready(&self) -> Result<(), String> {
        let health = self.state().condition().0.name();
        if Health::is_ready(&self.0.unit, health) { Ok(()) } else { Err(format!("{}: {health}", self.0.unit)) }
    }

    /// The report as of now. Taking it also brings the gauges up to date.
    pub(super) fn snapshot(&self) -> Report {
        let mut state = self.state();
        let (health, problem) = state.condition();
        let mut report = Report { state: health.name().into(), problem, rate: state.rate(), ..state.report.clone() };
        report.gaps.extend_from_slice(&state.gaps);
        let age = |time: i64| (now_ms() - time).max(0) as u64;
        // Changes that wait for room in the next queue grow older, though nothing new is read.
        let waited = state.waiting.first().map_or(0, |problem| age(problem.time));
        report.lag_ms = state.oldest.map_or(report.lag_ms + waited, |time| age(time).max(waited));
        report.oldest_waiting = state.oldest.unwrap_or_default();
        report.last_success = state.recent.as_ref().map_or(0, |recent| recent.last_success);
        // The `healthy` gauge ignores this, since only control knows whether the dead letters have been discarded.
        if let Some(problem) = state.recent.as_ref().and_then(recent::problem).filter(|_| health == Health::Running) {
            (report.state, report.problem) = (Health::Degraded.name().into(), Some(problem));
        }
        let gauge = |name, help, value| metrics::gauge(name, help, &self.0.labels).set(value);
        gauge("lag_seconds", "The age of the oldest change in hand", report.lag_ms as f64 / 1000.0);
        gauge("healthy", "1 if running or paused", f64::from(Health::is_good(health.name())));
        gauge("gaps", "Recorded stretches of missed changes", report.gaps.len() as f64);
        if let Some(seconds) = report.oplog_seconds_left {
            gauge("oplog_seconds_left", "How long a tailer could stand still without losing history", seconds as f64);
        }
        if let Some(count) = report.waiting_documents {
            gauge("waiting_documents", "Documents that wait in a `debounce` or `timer` step", count as f64);
        }
        let lossy =
            metrics::counter("lossy_values", "Values that lost something on their way to plain JSON", &Vec::new());
        lossy.inner().fetch_max(opgate_event::json::lossy_values(), Ordering::Relaxed);
        report
    }

    pub(super) fn news(&self) -> Arc<Notify> {
        self.0.news.clone()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn retire(&self) {
        metrics::forget_gauges(&self.0.labels);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn condition(&self) -> (Health, Option<Problem>) {
        let waiting = self.waiting.first().map(|problem| (Health::Waiting, problem.clone()));
        let mut trouble = self.failing.clone().or(waiting);
        if let Some(((_, problem), also)) =
            trouble.as_mut().filter(|_| self.failing.is_some()).zip(self.waiting.first())
        {
            problem.cause = format!("{}; and {}", problem.cause, also.cause);
        }
        let stalled = self.busy_since.is_some_and(|since| since.elapsed() > STALL);
        match trouble {
            Some((Health::Failing | Health::Waiting, problem)) if stalled => (Health::Stalled, Some(problem)),
            Some((health, problem)) => (health, Some(problem)),
            None if stalled => {
                let fault = Fault::new("nothing has finished for over a minute");
                (Health::Stalled, Some(problem_of(&fault.fix("look for a server or endpoint that does not answer"))))
            }
            None => (self.health, None),
        }
    }

    fn rate(&mut self) -> f64 {
        let now = Instant::now();
        self.samples.push_back((now, self.report.events));
        while now - self.samples[1].0 > RATE_SPAN {
            self.samples.pop_front();
        }
        let (then, events) = self.samples[0];
        (self.report.events - events) as f64 / (now - then).as_secs_f64().max(1.0)
    }
}

fn problem_of(fault: &Fault) -> Problem {
    Problem { cause: fault.cause().to_owned(), fix: fault.remedy().to_owned(), time: now_ms() }
}

fn health_of(fault: &Fault) -> Health {
    if fault.is_history_lost() { Health::HistoryLost } else { Health::Failing }
}

pub(crate) struct Waiting(Reporter, Problem);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.state().waiting.retain(|problem| *problem != self.1);
    }
}
