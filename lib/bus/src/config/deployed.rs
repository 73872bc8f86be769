//! The config in force, with the earlier revisions that queued events are still handled under. No I/O.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use opgate_config::{ConfigSource, Plan, Route};
use opgate_event::date_text;
use opgate_proto::bus::{Deployment, Dropped, Gap};

use super::Revision;
use crate::{Fault, Queue, Role, UnitId, now_ms};

const GAPS_SHOWN_FOR_MILLIS: i64 = 7 * 24 * 3600 * 1000;

#[derive(Debug)]
pub struct Deployed {
    pub record: Deployment,
    /// The plan of the newest revision.
    pub plan: Arc<Plan>,
    revisions: Vec<Revision>,
    units: Vec<(UnitId, Role)>,
    /// Where each is in `units`.
    positions: HashMap<UnitId, usize>,
    /// The KV revision of the config's key. Unlike the config's revision, it also changes on a pause.
    pub(super) stored_at: u64,
}

impl Deployed {
    pub(super) fn new(record: Deployment, mut revisions: Vec<Revision>, newest: Revision) -> Self {
        let plan = newest.plan.clone();
        revisions.push(newest);
        let tailers = plan.sources.iter().map(|source| (UnitId::Source(source.into()), Role::Tailer));
        let routers = plan.sources.iter().map(|source| (Queue::Changes(source.into()), Role::Router));
        // Newest first, so that each is shown under its latest name.
        let queues = routers.chain(revisions.iter().rev().flat_map(Revision::queues));
        let mut seen = HashSet::new();
        let queues = queues.filter(|(queue, _)| seen.insert(queue.clone())).map(|(queue, role)| (queue.into(), role));
        let units: Vec<(UnitId, Role)> = tailers.chain(queues).collect();
        let positions = units.iter().map(|(unit, _)| unit.clone()).zip(0..).collect();
        Self { units, positions, record, plan, revisions, stored_at: 0 }
    }

    pub fn revision(&self) -> u64 {
        self.record.revision
    }

    /// The source of the newest revision, with the values of its variables.
    pub fn source(&self) -> &ConfigSource {
        &self.revisions[self.revisions.len() - 1].source
    }

    /// Oldest first.
    pub fn revisions(&self) -> &[Revision] {
        &self.revisions
    }

    /// All but the newest.
    pub fn earlier(&self) -> &[Revision] {
        &self.revisions[..self.revisions.len() - 1]
    }

    pub fn is_paused(&self, route: &Route) -> bool {
        self.record.paused.contains(&route.id)
    }

    /// Whether the unit is paused under every revision.
    pub(crate) fn pauses(&self, unit: &UnitId) -> bool {
        let UnitId::Queue(queue) = unit else { return false };
        let oldest = self.revisions.iter().find(|revision| revision.has(queue));
        self.pauses_under(unit, oldest.map_or(0, |oldest| oldest.number))
    }

    /// Whether the unit is paused under this revision. Steps that a later one has removed go on into the paused sinks'
    /// queues, since the router must wait for them before it writes there itself.
    pub(crate) fn pauses_under(&self, unit: &UnitId, revision: u64) -> bool {
        let UnitId::Queue(queue @ (Queue::Steps(route) | Queue::Sink(route, _))) = unit else { return false };
        let mut since = self.revisions.iter().filter(|later| later.number >= revision);
        self.record.paused.contains(&route.id)
            && (matches!(queue, Queue::Sink(..)) || since.all(|later| later.has(queue)))
    }

    /// Whether the queue's reader has the newest revision's settings while it works under this one.
    pub(crate) fn has_newest_settings(&self, queue: &Queue, revision: u64) -> bool {
        self.earlier().iter().all(|earlier| earlier.number < revision || earlier.is_superseded(queue))
    }

    /// Every source and queue, with the stage that owns it. Removed queues that still drain are among them.
    pub fn units(&self) -> &[(UnitId, Role)] {
        &self.units
    }

    /// The entry of [`Self::units`] with this unit's id, under its current name.
    pub fn unit(&self, unit: &UnitId) -> Option<&(UnitId, Role)> {
        self.positions.get(unit).map(|at| &self.units[*at])
    }

    pub(crate) fn units_of(&self, role: Role) -> Vec<UnitId> {
        self.units.iter().filter(|(_, owner)| *owner == role).map(|(unit, _)| unit.clone()).collect()
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.units.iter().filter_map(|(unit, _)| if let UnitId::Queue(queue) = unit { Some(queue) } else { None })
    }

    /// The queue with this [`Queue::id`], under its current name.
    pub fn queue(&self, id: &str) -> Option<&Queue> {
        let (UnitId::Queue(queue), _) = self.unit(&Queue::parse(id)?.into())? else { return None };
        Some(queue)
    }

    /// Whether only an earlier revision has the queue.
    pub fn is_removed(&self, queue: &Queue) -> bool {
        !self.revisions[self.revisions.len() - 1].has(queue)
    }

    /// The revision under which a queue's reader handles a batch that was written under `written`.
    ///
    /// A sink uses a later revision if that sends the same output to the same destination, so that a new `concurrency`
    /// or password applies to its backlog too. If the backlog may hold deferred events, the match must be the same too.
    pub(crate) fn revision_for(&self, queue: &Queue, written: u64) -> &Revision {
        let mut having = self.revisions.iter().filter(|revision| revision.has(queue));
        let mut chosen = having.next().unwrap_or(&self.revisions[self.revisions.len() - 1]);
        for later in having {
            let sinks = queue.sink_in(&chosen.plan).zip(queue.sink_in(&later.plan));
            let is_alike = sinks.is_some_and(|((old_route, old), (new_route, new))| {
                let (before, after) = (&old_route.matcher, &new_route.matcher);
                old.has_same_output(new) && (!before.may_be_slow() || before.has_same_conditions(after))
            });
            // A sink that was removed and put back must let its replacement deliver in between.
            let gives_way = self.first_of_run(queue, later).number <= chosen.number
                && (is_alike || (sinks.is_some() && chosen.is_superseded(queue)))
                && !self.matches_again(queue, chosen)
                && !self.gained_steps(queue, chosen);
            if chosen.number >= written && !gives_way {
                break;
            }
            chosen = later;
        }
        chosen
    }

    /// Whether this is the revision after `former`'s newest, and changes nothing about the sink of `queue` or its route.
    pub(crate) fn leaves_unchanged(&self, queue: &Queue, former: &Self) -> bool {
        matches!(queue, Queue::Sink(..))
            && self.revision() == former.revision() + 1
            && !former.is_removed(queue)
            && self.plan.bus == former.plan.bus
            && queue.has_same_options(&former.plan, &self.plan)
            && self.revision_for(queue, former.revision()).number == self.revision()
    }

    /// Whether the queue's batches of this revision must be matched again, because the match was changed during a pause.
    pub(crate) fn matches_again(&self, queue: &Queue, revision: &Revision) -> bool {
        if !revision.held(queue) {
            return false;
        }
        let routes = queue.route_in(&revision.plan).zip(queue.route_in(self.working_plan(queue, revision)));
        routes.is_some_and(|(old, new)| old.matcher != new.matcher)
    }

    /// Whether a sink's batches of this revision must first pass steps that were added during a pause.
    pub(crate) fn gained_steps(&self, queue: &Queue, revision: &Revision) -> bool {
        let has_steps = |plan: &Plan| queue.sink_in(plan).is_some_and(|(route, _)| !route.steps.is_empty());
        revision.held(queue) && has_steps(self.working_plan(queue, revision)) && has_steps(&self.plan)
    }

    /// The plan whose settings replace those of a revision in which the queue is superseded.
    fn working_plan(&self, queue: &Queue, revision: &Revision) -> &Plan {
        let later = self.revisions.iter().find(|later| later.number > revision.number && !later.is_superseded(queue));
        later.map_or(&self.plan, |later| &later.plan)
    }

    /// The oldest revision from which every one up to `revision` has the queue.
    pub(super) fn first_of_run<'d>(&'d self, queue: &Queue, revision: &'d Revision) -> &'d Revision {
        let before = self.revisions.iter().rev().skip_while(|later| later.number >= revision.number);
        before.take_while(|earlier| earlier.has(queue)).last().unwrap_or(revision)
    }

    /// The plan for a queue's reader under that revision. Its MongoDB connections come from the newest revision, so
    /// that a corrected `uri` helps at once.
    pub(crate) fn plan_for(&self, queue: &Queue, revision: &Revision) -> Arc<Plan> {
        if revision.number == self.revision() {
            return self.plan.clone();
        }
        if matches!(queue, Queue::Sink(..)) && revision.is_superseded(queue) {
            let is_put_back = |later: &&Revision| later.number > revision.number && later.has(queue);
            if let Some(later) = self.revisions.iter().find(is_put_back) {
                return self.plan_for(queue, later);
            }
        }
        let mut plan = Plan { state: self.plan.state.clone(), ..Plan::clone(&revision.plan) };
        for source in &mut plan.sources {
            if let Some(newest) = self.plan.source_by_id(&source.id) {
                source.uri = newest.uri.clone();
            }
        }
        if revision.is_superseded(queue) {
            self.take_working_settings(&mut plan, queue, revision);
        }
        Arc::new(plan)
    }

    /// Replaces the settings that can make a router or a processor fail with those of a later revision.
    fn take_working_settings(&self, plan: &mut Plan, queue: &Queue, revision: &Revision) {
        let (later, was_held) = (self.working_plan(queue, revision), revision.held(queue));
        // If the steps were removed and then put back during a pause, each sink's queue runs them at the resume.
        let mut between = self.earlier().iter().filter(|it| it.number > revision.number && it.is_superseded(queue));
        let runs_later = between.any(|it| !it.has(queue) && it.was_paused(queue));
        for route in &mut plan.routes {
            let same = later.route_by_id(&route.id);
            if let (Queue::Steps(_), Some(same)) = (queue, same) {
                route.steps = if runs_later { Vec::new() } else { same.steps.clone() };
                if was_held {
                    route.matcher = same.matcher.clone();
                }
            }
            if let (Queue::Changes(_) | Queue::Steps(_), Some(same)) = (queue, same) {
                route.matcher.follow &= same.matcher.follow;
                route.matcher.when.retain(|_| same.matcher.has_transitions());
                route.matcher.script = route.matcher.script.take().and(same.matcher.script.clone());
            }
            // A removed source takes the URI of the source that its routes have moved to.
            let heir = same.or_else(|| later.routes.iter().find(|other| other.may_overlap(route)));
            let removed = plan.sources.iter_mut().find(|source| source.id == route.source_id);
            if let Some(removed) = removed.filter(|source| self.plan.source_by_id(&source.id).is_none())
                && let Some(source) = heir.and_then(|heir| self.plan.source_by_id(&heir.source_id))
            {
                removed.uri = source.uri.clone();
            }
        }
    }

    /// The source's changes that `--force` has dropped. A removed source's gaps are shown on every other source.
    pub(crate) fn gaps_of(&self, unit: &UnitId) -> Vec<Gap> {
        let UnitId::Source(source) = unit else { return Vec::new() };
        let concerns = |id: &str| id == source.id || self.plan.source_by_id(id).is_none();
        let recent = self.record.gaps.iter().filter(|dropped| now_ms() - dropped.to < GAPS_SHOWN_FOR_MILLIS);
        let describe = |Dropped { sink, from, to, .. }: &Dropped| Gap {
            cause: format!(
                "changes from {} to {} may be missing for {sink}: `--force` dropped them",
                date_text(*from),
                date_text(*to)
            ),
            fix: "if another sink takes its place, `opgate backfill ROUTE` sends the current documents".to_owned(),
            time: *to,
        };
        recent.filter(|dropped| concerns(&dropped.source)).map(describe).collect()
    }

    pub(crate) fn missing() -> Fault {
        Fault::new("no config is stored yet").fix("start control with `-c FILE`, or run `opgate apply`")
    }
}
