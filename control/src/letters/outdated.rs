//! Finds the replayed letters whose document has changed since, in a way that their route delivers.
//!
//! No stage remembers what it has delivered for a document, so this compares each letter with MongoDB.

use std::{collections::HashMap, time::Duration};

use opgate_bus::{Fault, UnitId};
use opgate_config::{Plan, Route};
use opgate_event::{Doc, Event, Op, Selection, Verdict, shows};
use opgate_mongo::{connect_source, document_key, read_stages};
use opgate_proto::bus::{Letter, request::Action};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Outdated<'p> {
    plan: &'p Plan,
    unchecked: Vec<Unchecked<'p>>,
    /// By queue and document, the id of its letter. A later letter of the document that is up to date removes it.
    found: HashMap<(String, u64), String>,
    /// Why some letters could not be checked. After a failure of MongoDB, no more are.
    lacks_original: bool,
    failure: Option<Fault>,
}

struct Unchecked<'p> {
    route: &'p Route,
    queue: String,
    letter: String,
    key: Doc,
    event: Event,
}

impl<'p> Outdated<'p> {
    pub fn new(plan: &'p Plan) -> Self {
        Self { plan, unchecked: Vec::new(), found: HashMap::new(), lacks_original: false, failure: None }
    }

    /// Notes the letter if its event goes to a sink where an old state could replace a newer one.
    pub fn add(&mut self, letter: &Letter, event: &Event, actions: &[(UnitId, Action)]) {
        let may_overwrite =
            |address: &String| self.plan.sink_at(address).is_some_and(|(_, sink)| !sink.counts_events());
        let is_at_risk = actions.iter().any(|(_, action)| match action {
            Action::Replay(replay) => replay.recipients.iter().flat_map(|to| &to.sinks).any(may_overwrite),
            _ => false,
        });
        let (Some(route), Some(key), true) = (self.plan.route_by_id(&letter.route), event.key.clone(), is_at_risk)
        else {
            return;
        };
        let (queue, letter) = (letter.queue.clone(), letter.id.clone());
        match event.before_steps() {
            Some(event) => self.unchecked.push(Unchecked { route, queue, letter, key, event }),
            None => self.lacks_original = true,
        }
    }

    /// Checks the letters that were added since the last call.
    pub async fn check(&mut self) {
        let mut letters = std::mem::take(&mut self.unchecked);
        letters.sort_by_cached_key(|it| (it.route.id.clone(), it.event.namespace.to_string()));
        for run in letters.chunk_by(|a, b| a.route.id == b.route.id && a.event.namespace == b.event.namespace) {
            if self.failure.is_none() {
                let checked = timeout(PATIENCE, self.check_run(run)).await;
                self.failure = checked.unwrap_or_else(|_| Err(Fault::new("MongoDB does not answer"))).err();
            }
        }
    }

    /// The letters are of one route and one collection.
    async fn check_run(&mut self, mut letters: &[Unchecked<'_>]) -> Result<(), Fault> {
        let (route, namespace) = (letters[0].route, letters[0].event.namespace.clone());
        let source = self.plan.source_by_id(&route.source_id).expect("a route's source is in its plan");
        let stages = read_stages(source, &namespace.db, &namespace.collection).await?;
        let collection = connect_source(source).await?.collection(&namespace.db, &namespace.collection).through(stages);
        let selection = self.plan.selection(route);
        while !letters.is_empty() {
            let keys: Vec<_> = letters.iter().map(|it| it.key.clone()).collect();
            let found = collection.by_ids(&keys).await?;
            for (Unchecked { queue, letter, key, event, .. }, documents) in letters.iter().zip(&found) {
                let current = document_key::select(documents, key, None).or(documents.first());
                let document = (format!("{} {queue}", route.id), event.document_hash());
                if is_outdated(route, &selection, event, current) {
                    self.found.insert(document, letter.clone());
                } else {
                    self.found.remove(&document);
                }
            }
            letters = &letters[found.len()..];
        }
        Ok(())
    }

    pub fn warnings(&self) -> Vec<String> {
        let found = self.found.values().min().map(|letter| {
            format!(
                "{} of these documents, such as that of {letter}, had a later change, so a receiver that has got it may now \
                 hold an older state. `opgate replay ROUTE --since TIME --id ID` sends the later changes again, and \
                 `dead-letters replay --current` avoids this",
                self.found.len()
            )
        });
        let unknown = self.lacks_original.then_some("an earlier build stored some of them");
        let unknown = self.failure.as_ref().map(Fault::cause).or(unknown);
        let unknown = unknown.map(|cause| format!("cannot tell whether their documents have changed since: {cause}"));
        found.into_iter().chain(unknown).collect()
    }
}

/// Whether the route takes a change that leads from the event's state to the `current` document.
fn is_outdated(route: &Route, selection: &Selection, event: &Event, current: Option<&Doc>) -> bool {
    let matcher = &route.matcher;
    let Some(current) = current else { return event.op != Op::Delete && matcher.has_op(Op::Delete) };
    let takes_edits = matcher.has_op(Op::Update) || matcher.has_op(Op::Replace);
    let has_changed = match (&event.document, &event.changes) {
        _ if event.op == Op::Delete => takes_edits || matcher.has_op(Op::Insert),
        (Some(sent), _) => takes_edits && sent != current,
        (None, changes) => takes_edits && changes.as_ref().is_some_and(|changes| !shows(current, changes)),
    };
    let later = Event { op: Op::Replace, document: Some(current.clone()), ..event.clone() };
    has_changed && (matcher.follow || selection.judge(&later) != Verdict::Excluded)
}
