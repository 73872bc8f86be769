//! Reads a route's changes between two positions. It has a stream and a task of its own, so that a long search of the
//! oplog never delays live changes.

use bson::{Bson, Document};
use opgate_config::{Documents, Route, Source};
use opgate_event::{Event, EventId, Op, Selection, Verdict};
use opgate_match::{Batch, Case, Decision, Rule, State};
use opgate_mongo::{Change, Changes, Error, ErrorKind, Mongo, Position, Result, Watch, source_finder};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::History;
use crate::{context::Context, own_writes::OwnWrites};

/// A live change may wait in the sink's queue behind a few parts of this size.
const PART_EVENTS: usize = 250;

pub(super) struct Reader {
    parts: mpsc::Receiver<Result<Option<Part>>>,
    _task: AbortOnDropHandle<()>,
}

pub(super) struct Part {
    /// The changes in the route's namespaces that it does not ignore. The router matches them as it does live ones.
    pub events: Vec<Event>,
    /// How many of them the route's match selects, leaving `follow` and other routes' `stop` aside.
    pub matched: u64,
    pub position: Position,
}

struct Stretch {
    mongo: Mongo,
    source: Source,
    watch: Watch,
    has_views: bool,
    rule: Rule,
    own_writes: OwnWrites,
    /// Each `--id` means a document, and an event too if it has that form.
    ids: Selection,
    event_ids: Vec<EventId>,
    start: Position,
    end: Position,
    /// Epoch milliseconds.
    until: i64,
}

impl Reader {
    pub fn start(context: &Context, route: &Route, History { cursor, position, end, .. }: &History) -> Self {
        let Context { plan, source, .. } = context;
        let index = plan.routes.iter().position(|known| known.id == route.id).expect("the route is from this plan");
        let ids = Document::from_reader(&cursor.ids[..]).unwrap_or_default();
        let stretch = Stretch {
            mongo: context.mongo.clone(),
            source: source.clone(),
            watch: Watch::of_source(plan, source),
            has_views: !context.views.is_empty(),
            rule: Rule::new(plan, index),
            own_writes: context.own_writes.clone(),
            ids: Selection::new(None, &ids.values().cloned().collect::<Vec<Bson>>(), false),
            event_ids: ids.values().filter_map(event_id).collect(),
            start: position.clone(),
            end: end.clone(),
            until: if cursor.until > 0 { cursor.until } else { i64::MAX },
        };
        let (sender, parts) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            let ended = stretch.read(&sender).await;
            drop(sender.send(ended.map(|()| None)).await);
        });
        Self { parts, _task: AbortOnDropHandle::new(task) }
    }

    /// None at the end. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Part>> {
        self.parts.recv().await.expect("the reader of a replay panicked")
    }
}

impl Stretch {
    async fn read(mut self, parts: &mpsc::Sender<Result<Option<Part>>>) -> Result<()> {
        if self.start.time() > self.end.time() {
            return Ok(());
        }
        self.watch.prepare(&self.source, self.has_views).await?;
        // A pipeline's stages are made for the source's whole scope.
        if self.watch.stages.is_empty() && !self.has_views {
            self.watch.namespaces = self.rule.route.matcher.bounds().into_iter().collect();
        }
        let mut changes = Changes::open(&self.mongo, self.watch.clone(), Some(self.start.clone())).await?;
        loop {
            let mut batch = changes.next().await?;
            batch.changes.retain(|change| self.wants(change));
            let removed = self.own_writes.remove(&self.rule.route.id, &mut batch.changes).await;
            removed.map_err(|fault| Error::new(ErrorKind::Unavailable, fault.cause(), fault.remedy()))?;
            while batch.changes.len() > PART_EVENTS {
                let position = batch.changes[PART_EVENTS - 1].position.clone();
                let first = batch.changes.drain(..PART_EVENTS).collect();
                drop(parts.send(Ok(Some(self.part(first, position).await?))).await);
            }
            let is_last = batch.position.includes(&self.end) || batch.complete >= self.end.time();
            drop(parts.send(Ok(Some(self.part(batch.changes, batch.position).await?))).await);
            if is_last {
                return Ok(());
            }
        }
    }

    fn wants(&self, Change { event, position, .. }: &Change) -> bool {
        self.end.includes(position)
            && event.time <= self.until
            && self.rule.concerns(event)
            && (self.ids.judge(event) == Verdict::Selected || self.event_ids.contains(&event.id))
    }

    async fn part(&self, changes: Vec<Change>, position: Position) -> Result<Part> {
        let mut events: Vec<_> = changes.into_iter().map(|change| change.event).collect();
        if self.source.documents == Documents::None {
            // These documents were looked up only for a relation.
            events.iter_mut().filter(|event| event.op == Op::Update).for_each(|event| event.document = None);
        }
        let case = |(at, event)| Case { at, state: self.rule.begin(event, false) };
        let mut cases: Vec<_> = events.iter().enumerate().map(case).collect();
        if cases.iter().any(|case| case.state.is_open()) {
            let finished = self.rule.finish(&Batch::new(&events), &mut cases, &source_finder(&self.source.uri)).await;
            finished.map_err(|fault| Error::new(ErrorKind::Unavailable, fault.cause(), fault.remedy()))?;
        }
        let is_matched = |case: &&Case| !matches!(case.state, State::Decided(Decision::Excluded | Decision::Ignored));
        let matched = cases.iter().filter(is_matched).count() as u64;
        // The read that stands for a change passes any `ops`, so an ignored change must cause none.
        let is_used =
            |(event, case): &(Event, Case)| case.state != State::Decided(Decision::Ignored) || event.op.is_removal();
        let events = events.into_iter().zip(cases).filter(is_used).map(|(event, _)| event).collect();
        Ok(Part { events, matched, position })
    }
}

fn event_id(id: &Bson) -> Option<EventId> {
    u128::from_str_radix(id.as_str().filter(|text| text.len() == 32)?, 16).ok().map(EventId)
}
