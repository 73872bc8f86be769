//! Finds the routes that could match an event without trying each one, so that idle routes cost almost nothing.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use opgate_event::{Doc, Event, Namespace, Op, QueryIndex, shows};
use opgate_match::Rule;

/// The cache starts afresh past this many collections.
const REMEMBERED: usize = 20_000;

#[derive(Default)]
pub(crate) struct RouteIndexCache(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    by_namespace: HashMap<Arc<Namespace>, Arc<QueryIndex>>,
    /// Collections that the same rules cover share an index.
    by_rules: HashMap<Vec<usize>, Arc<QueryIndex>>,
}

impl RouteIndexCache {
    /// Pairs of a rule's index and an event's, sorted. The rule covers the event's namespace.
    pub fn pairs(&self, rules: &[Rule], events: &[Event]) -> Vec<(usize, usize)> {
        let mut pairs = Vec::with_capacity(events.len());
        let mut last: Option<(&Arc<Namespace>, Arc<QueryIndex>)> = None;
        for (at, event) in events.iter().enumerate() {
            if !event.op.is_document() {
                pairs.extend(indexes_where(rules, |rule| rule.concerns(event)).map(|rule| (rule, at)));
                continue;
            }
            last.take_if(|(namespace, _)| *namespace != &event.namespace);
            let (_, query_index) =
                last.get_or_insert_with(|| (&event.namespace, self.query_index(rules, &event.namespace)));
            let document = query_index.is_selective().then(|| deciding_document(event)).flatten();
            query_index.candidates(document.map(Doc::value), |rule| pairs.push((rule, at)));
        }
        pairs.sort_unstable();
        pairs
    }

    fn query_index(&self, rules: &[Rule], namespace: &Arc<Namespace>) -> Arc<QueryIndex> {
        let mut cache = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(query_index) = cache.by_namespace.get(namespace) {
            return query_index.clone();
        }
        if cache.by_namespace.len() == REMEMBERED {
            *cache = Cache::default();
        }
        let covering = indexes_where(rules, |rule| rule.covers(namespace)).collect();
        let build = |indexes_where: &Vec<usize>| {
            QueryIndex::new(indexes_where.iter().map(|&at| (at, rules[at].required_query()))).into()
        };
        let query_index = cache.by_rules.entry(covering).or_insert_with_key(build).clone();
        cache.by_namespace.insert(namespace.clone(), query_index.clone());
        query_index
    }
}

/// The event's document, if queries depend on that alone. None if it does not reflect the update, because the update's
/// changes are then evaluated too.
fn deciding_document(event: &Event) -> Option<&Doc> {
    let document = event.document.as_ref().filter(|_| event.op != Op::Delete)?;
    event.changes.as_ref().is_none_or(|changes| shows(document, changes)).then_some(document)
}

fn indexes_where(rules: &[Rule], holds: impl Fn(&Rule) -> bool) -> impl Iterator<Item = usize> {
    (0..rules.len()).filter(move |&at| holds(&rules[at]))
}
