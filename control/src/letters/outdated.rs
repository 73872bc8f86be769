//! Finds the replayed letters whose document has changed since, in a way that their route delivers.
//!
//! No stage remembers what it has delivered for a document, so this compares each letter with MongoDB.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use opgate_bus::{Fault, UnitId};
use opgate_config::{Plan, Route};
use opgate_event::{
    Doc, Event, Op, Selection, Verdict, date_text,
    json::{self, Format},
    shows,
};
use opgate_mongo::{connect_source, document_key, read_stages};
use opgate_proto::bus::{Letter, request::Action};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(10);
/// With more documents than this, the advice is to replay them all.
const NAMED: usize = 20;

pub(super) struct Outdated<'p> {
    plan: &'p Plan,
    unchecked: Vec<Unchecked<'p>>,
    /// By target and document, the time of the letter's change and the document's `_id` as JSON. A later letter of the
    /// document that is up to date removes it.
    found: BTreeMap<String, HashMap<u64, (i64, String)>>,
    /// Why some letters could not be checked. After a failure of MongoDB, no more are.
    lacks_original: bool,
    failure: Option<Fault>,
}

struct Unchecked<'p> {
    route: &'p Route,
    /// `ROUTE` or `ROUTE/SINK`.
    target: String,
    key: Doc,
    event: Event,
}

impl<'p> Outdated<'p> {
    pub fn new(plan: &'p Plan) -> Self {
        Self { plan, unchecked: Vec::new(), found: BTreeMap::new(), lacks_original: false, failure: None }
    }

    /// Notes the letter if its event goes to a sink where an old state could replace a newer one.
    pub fn add(&mut self, letter: &Letter, event: &Event, actions: &[(UnitId, Action)]) {
        let may_overwrite = |address: &str| self.plan.sink_at(address).is_some_and(|(_, sink)| !sink.counts_events());
        let recipients = actions.iter().filter_map(|(_, action)| match action {
            Action::Replay(replay) => replay.recipients.as_ref(),
            _ => None,
        });
        let at_risk: Vec<_> = recipients.flat_map(|to| &to.sinks).filter(|address| may_overwrite(address)).collect();
        let (Some(route), Some(key)) = (self.plan.route_by_id(&letter.route), event.key.clone()) else { return };
        let target = match at_risk[..] {
            [] => return,
            [address] => self.plan.name_of(address),
            _ => route.name.clone(),
        };
        match event.before_steps() {
            Some(event) => self.unchecked.push(Unchecked { route, target, key, event }),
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
            for (Unchecked { target, key, event, .. }, documents) in letters.iter().zip(&found) {
                let current = document_key::select(documents, key, None).or(documents.first());
                let outdated = self.found.entry(target.clone()).or_default();
                if is_outdated(route, &selection, event, current) {
                    let id = event.document_id().map(|id| json::to_string(id, Format::Plain)).unwrap_or_default();
                    outdated.insert(event.document_hash(), (event.time, id));
                } else {
                    outdated.remove(&event.document_hash());
                }
            }
            letters = &letters[found.len()..];
        }
        Ok(())
    }

    pub fn warnings(&self) -> Vec<String> {
        let found = self.found.iter().filter(|(_, documents)| !documents.is_empty()).map(|(target, documents)| {
            let mut changes = Vec::from_iter(documents.values());
            changes.sort();
            let ids = changes.iter().map(|(_, id)| format!(" --id '{}'", id.replace('\'', r"'\''")));
            let (count, since) = (changes.len(), date_text(changes[0].0));
            let ids = if count <= NAMED { String::from_iter(ids) } else { String::new() };
            format!(
                "{count} of these documents had a later change, so {target} may now hold an older state. To send the later \
                 changes again, run `opgate replay {target} --since {since}{ids} --new-ids`. Next time, --current avoids this"
            )
        });
        let unknown = self.lacks_original.then_some("some of them do not hold the original change");
        let unknown = self.failure.as_ref().map(Fault::cause).or(unknown);
        let unknown = unknown.map(|cause| format!("cannot tell whether their documents have changed since: {cause}"));
        found.chain(unknown).collect()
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
    has_changed && (matcher.has_state() || selection.judge(&later) != Verdict::Excluded)
}
