//! The routes that an event could concern, found without trying each, so that idle routes cost next to nothing.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use opgate_event::{Doc, Event, Namespace, Op, Sieve, shows};

use crate::rule::Rule;

/// The cache starts afresh past this many collections.
const REMEMBERED: usize = 20_000;

#[derive(Default)]
pub(crate) struct Shortlists(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    by_namespace: HashMap<Arc<Namespace>, Arc<Sieve>>,
    /// Collections that the same rules cover share a sieve.
    by_rules: HashMap<Vec<usize>, Arc<Sieve>>,
}

impl Shortlists {
    /// Pairs of a rule's place and an event's, sorted. The rule covers the event's namespace.
    pub fn pairs(&self, rules: &[Rule], events: &[Event]) -> Vec<(usize, usize)> {
        let mut pairs = Vec::with_capacity(events.len());
        let mut last: Option<(&Arc<Namespace>, Arc<Sieve>)> = None;
        for (at, event) in events.iter().enumerate() {
            if !event.op.is_document() {
                pairs.extend(places(rules, |rule| rule.concerns(event)).map(|rule| (rule, at)));
                continue;
            }
            last.take_if(|(namespace, _)| *namespace != &event.namespace);
            let (_, sieve) = last.get_or_insert_with(|| (&event.namespace, self.sieve(rules, &event.namespace)));
            let document = sieve.is_selective().then(|| deciding_document(event)).flatten();
            sieve.candidates(document.map(Doc::value), |rule| pairs.push((rule, at)));
        }
        pairs.sort_unstable();
        pairs
    }

    fn sieve(&self, rules: &[Rule], namespace: &Arc<Namespace>) -> Arc<Sieve> {
        let mut cache = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(sieve) = cache.by_namespace.get(namespace) {
            return sieve.clone();
        }
        if cache.by_namespace.len() == REMEMBERED {
            *cache = Cache::default();
        }
        let covering = places(rules, |rule| rule.covers(namespace)).collect();
        let build = |places: &Vec<usize>| Sieve::new(places.iter().map(|&at| (at, rules[at].required_query()))).into();
        let sieve = cache.by_rules.entry(covering).or_insert_with_key(build).clone();
        cache.by_namespace.insert(namespace.clone(), sieve.clone());
        sieve
    }
}

/// The event's document, if queries are judged on that alone. An update that it does not show is judged on its changes too.
fn deciding_document(event: &Event) -> Option<&Doc> {
    let document = event.document.as_ref().filter(|_| event.op != Op::Delete)?;
    event.changes.as_ref().is_none_or(|changes| shows(document, changes)).then_some(document)
}

fn places(rules: &[Rule], holds: impl Fn(&Rule) -> bool) -> impl Iterator<Item = usize> {
    (0..rules.len()).filter(move |&at| holds(&rules[at]))
}
