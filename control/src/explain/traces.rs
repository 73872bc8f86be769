//! What did happen to some changes: the attempts, the dead letters, and the queues that have yet to get past them.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use opgate_bus::{Bus, Fault, Name, Queue, Unfinished};
use opgate_config::{Route, Sink, Source};
use opgate_event::{Doc, Event, date_text};
use opgate_mongo::{Change, Position};
use opgate_proto::{
    bus::{Attempt, AttemptsQuery, Letter},
    v1::SinkVerdict,
};

use super::Question;
use crate::deliveries::unanswered;

const QUEUES_AT_ONCE: usize = 32;
/// For each sink.
const MAX_ATTEMPTS: u32 = 200;
/// A route with more letters is not scanned.
const MAX_SCANNED: u64 = 2000;

#[derive(Default)]
pub(super) struct Traces {
    /// How far the source has been read.
    position: Option<Position>,
    unfinished: HashMap<Queue, Unfinished>,
    /// By the ids of the route, the queue and the event.
    letters: HashMap<(String, String, String), Letter>,
    /// The one that decides the state, by the ids of the queue and the event.
    attempts: HashMap<(String, String), Attempt>,
    paused: Vec<String>,
    /// What may be missing, and why.
    pub doubts: Vec<String>,
}

impl Traces {
    /// It reads in the order that an event moves, so one that moves meanwhile is found at its later place.
    pub async fn collect(bus: &Bus, question: &Question, source: &Source, changes: &[Change]) -> Result<Self, Fault> {
        let mut traces = Self { paused: question.deployed.record.paused.clone(), ..Self::default() };
        if changes.is_empty() {
            return Ok(traces);
        }
        traces.position = bus.source_position(source.into()).await?.parse().ok();
        let routes = || question.routes(source).map(|(_, route)| route);
        let steps = routes().filter(|route| !route.steps.is_empty()).map(|route| Queue::Steps(route.into()));
        let sinks = routes().flat_map(|route| route.sinks.iter().map(move |sink| Queue::sink(route, sink)));
        let (steps, sinks) = (Vec::from_iter(steps), Vec::from_iter(sinks));
        for queues in [vec![Queue::Changes(source.into())], steps, sinks.clone()] {
            let read = stream::iter(queues).map(async |queue| bus.unfinished(&queue).await.map(|found| (queue, found)));
            traces.unfinished.extend(read.buffered(QUEUES_AT_ONCE).try_collect::<Vec<_>>().await?);
        }

        let keys = question.keys.iter().cloned().map(Doc::into_bytes).collect();
        let events = changes.iter().map(|change| change.event.id.to_string()).collect();
        let query = AttemptsQuery { queues: sinks.iter().map(Queue::id).collect(), keys, events, limit: MAX_ATTEMPTS };
        let (attempts, silent) = bus.attempts(&query).await?;
        traces.attempts = deciding(attempts);
        traces.doubts = silent.iter().map(|process| unanswered(process)).collect();

        let (store, events) = (bus.dead_letters(), HashSet::<&String>::from_iter(&query.events));
        let usage = store.usage(None).await?;
        for route in routes() {
            let Some(usage) = usage.get(&route.id).filter(|usage| usage.letters() > 0) else { continue };
            // A letter's id may depend on the replay that made it, so only a scan finds them all.
            if usage.letters() <= MAX_SCANNED {
                let mut letters = store.list(Some(&route.id)).await?;
                while let Some(letter) = letters.try_next().await? {
                    if events.contains(&letter.event_id) {
                        traces.add(route, letter);
                    }
                }
                continue;
            }
            let events = Vec::from_iter(changes.iter().map(|change| change.event.clone()));
            for queue in usage.by_queue.keys() {
                for letter in store.of_events(&route.id, queue, &events).await? {
                    traces.add(route, letter);
                }
            }
            traces.doubts.push(format!(
                "`{0}` has too many dead letters to search for those that a rerun or `opgate replay` made; \
                 `opgate dead-letters list --route {0} --id ID` finds them",
                route.name
            ));
        }
        Ok(traces)
    }

    fn add(&mut self, route: &Route, letter: Letter) {
        let key = (route.id.clone(), letter.queue.clone(), letter.event_id.clone());
        self.letters.insert(key, Letter { event: None, ..letter });
    }

    /// None if nothing is on record, and the sink is not `expected` to get the change.
    pub fn at_sink(&self, route: &Route, sink: &Sink, change: &Change, expected: bool) -> Option<SinkVerdict> {
        self.of_event(route, sink, change, &change.event, expected)
    }

    /// The same for a change that `unwind` has made into these events: the state of the one that has got least far.
    pub async fn of_items(
        &mut self,
        bus: &Bus,
        route: &Route,
        sink: &Sink,
        change: &Change,
        items: &[&Event],
    ) -> Result<Option<SinkVerdict>, Fault> {
        let (queue, items) = (Queue::sink(route, sink), Vec::from_iter(items.iter().copied().cloned()));
        let events = items.iter().map(|item| item.id.to_string()).collect();
        let query = AttemptsQuery { queues: vec![queue.id()], keys: Vec::new(), events, limit: MAX_ATTEMPTS };
        self.attempts.extend(deciding(bus.attempts(&query).await?.0));
        for letter in bus.dead_letters().of_events(&route.id, &queue, &items).await? {
            self.add(route, letter);
        }
        let parent = self.at_sink(route, sink, change, false);
        let verdicts = items.iter().filter_map(|item| self.of_event(route, sink, change, item, true));
        let rank = |it: &SinkVerdict| {
            ["dead_letter", "waiting", "no_record", "delivered"].iter().position(|state| *state == it.state)
        };
        Ok(parent.into_iter().chain(verdicts).min_by_key(rank))
    }

    /// `sent` is the change's event, or one that was made of it.
    fn of_event(
        &self,
        route: &Route,
        sink: &Sink,
        change: &Change,
        sent: &Event,
        expected: bool,
    ) -> Option<SinkVerdict> {
        let (event, own) = (sent.id.to_string(), Queue::sink(route, sink));
        let path = [Queue::Changes(Name::source_of(route)), Queue::Steps(route.into()), own.clone()];
        let verdict = |state: &str, detail| SinkVerdict { state: state.to_owned(), detail, ..SinkVerdict::default() };
        let letter = |queue: &Queue| self.letters.get(&(route.id.clone(), queue.id(), event.clone()));
        if let Some(Letter { id, time, cause, .. }) = path.iter().find_map(letter) {
            let detail = format!("{id}, since {}: {cause}", date_text(*time));
            return Some(SinkVerdict { dead_letter: id.clone(), ..verdict("dead_letter", detail) });
        }
        let is_unread = self.position.as_ref().is_none_or(|position| !position.includes(&change.position));
        let holds = |queue: &&Queue| {
            self.unfinished.get(*queue).is_some_and(|it| it.includes(&change.event) || it.includes(sent))
        };
        let holder = path.iter().rev().find(holds);
        let paused = if self.paused.contains(&route.id) { "; the route is paused" } else { "" };
        Some(match self.attempts.get(&(own.id(), event.clone())) {
            Some(Attempt { time, number, cause, .. }) if cause.is_empty() => {
                verdict("delivered", format!("at {}, on try {number}", date_text(time / 1000)))
            }
            Some(Attempt { time, number, cause, .. }) => {
                let failure = format!("try {number} failed at {}: {cause}", date_text(time / 1000));
                match is_unread || holder.is_some() {
                    true => verdict("waiting", format!("{failure}{paused}")),
                    false => verdict(
                        "no_record",
                        format!("{failure}; if it became a dead letter, that was replayed or discarded"),
                    ),
                }
            }
            None if !expected => return None,
            None if is_unread => verdict("waiting", format!("the source has not got past it yet{paused}")),
            None => match holder {
                Some(queue) => verdict("waiting", format!("the queue {queue} has not got past it yet{paused}")),
                None => verdict("no_record", NO_RECORD.to_owned()),
            },
        })
    }
}

/// An event may have several requests, and is delivered only if the last attempt of each has succeeded.
fn deciding(oldest_first: Vec<Attempt>) -> HashMap<(String, String), Attempt> {
    let by_request = oldest_first.into_iter().map(|it| ((it.queue.clone(), it.event_id.clone(), it.request), it));
    let mut last = Vec::from_iter(HashMap::<_, _>::from_iter(by_request).into_values());
    last.sort_by_key(|attempt| (!attempt.cause.is_empty(), attempt.time));
    last.into_iter().map(|it| ((it.queue.clone(), it.event_id.clone()), it)).collect()
}

const NO_RECORD: &str = "it is not waiting, not a dead letter, and not among the recent attempts. It was delivered \
                         earlier, or met another config, or lies before the route's start or in a gap that status shows";
