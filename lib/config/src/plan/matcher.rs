//! Which events a route takes.

use std::ops::Deref;

use bson::Bson;
use opgate_event::{Event, Op, Query, Transition, touches};
use opgate_script::Script;
use regex::Regex;

use super::NamespacePattern;

pub const DEFAULT_OPS: [Op; 5] = [Op::Insert, Op::Update, Op::Replace, Op::Delete, Op::Read];

/// An event must satisfy every condition that is given. Only a scheduled route with no `match` has neither a namespace
/// nor a namespace regex.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matcher {
    pub namespaces: Vec<NamespacePattern>,
    pub namespace_regex: Option<Pattern>,
    pub exclude_regex: Option<Pattern>,
    /// Namespaces added by [`Plan::watch`](super::Plan::watch). The three fields above do not apply to them.
    pub added: Vec<NamespacePattern>,
    /// Sorted, with `all` spelt out.
    pub ops: Vec<Op>,
    pub query: Option<Query>,
    /// As written: 24 hex digits are still a string. Empty if none were given.
    pub ids: Vec<Bson>,
    pub follow: bool,
    /// Sorted. Empty if none were given.
    pub when: Vec<Transition>,
    /// Dotted paths. Empty if none were given.
    pub changed: Vec<String>,
    pub script: Option<Script>,
}

impl Matcher {
    /// Whether a collection is among the route's namespaces. An empty `collection` stands for the database itself,
    /// which is covered if any collection of it may be.
    pub fn covers(&self, db: &str, collection: &str) -> bool {
        if self.is_empty() {
            // The one event of a scheduled run has no database.
            return db.is_empty();
        }
        let among = |patterns: &[NamespacePattern]| patterns.iter().any(|pattern| pattern.matches(db, collection));
        among(&self.added) || ((self.namespaces.is_empty() || among(&self.namespaces)) && self.admits(db, collection))
    }

    /// Whether it names no collection.
    pub fn is_empty(&self) -> bool {
        self.namespaces.is_empty() && self.namespace_regex.is_none()
    }

    pub fn has_transitions(&self) -> bool {
        !self.when.is_empty()
    }

    /// Whether it remembers documents in the state database, and so needs all their changes.
    pub fn has_state(&self) -> bool {
        self.follow || self.has_transitions()
    }

    fn admits(&self, db: &str, collection: &str) -> bool {
        if self.namespace_regex.is_none() && self.exclude_regex.is_none() {
            return true;
        }
        let name = format!("{db}.{collection}");
        if collection.is_empty() {
            // Try the exclusion on a name that no collection has, so it matches only if it excludes them all.
            return self.namespace_regex.as_ref().is_none_or(|pattern| pattern.may_match_from(&name))
                && self.exclude_regex.as_ref().is_none_or(|pattern| !pattern.is_match(&format!("{name}\0")));
        }
        self.namespace_regex.as_ref().is_none_or(|pattern| pattern.is_match(&name))
            && self.exclude_regex.as_ref().is_none_or(|pattern| !pattern.is_match(&name))
    }

    /// The namespaces that the config lists, and those added since.
    pub fn listed(&self) -> impl Iterator<Item = &NamespacePattern> {
        self.namespaces.iter().chain(&self.added)
    }

    /// Patterns that together include every namespace that the route covers. A regex such as `^shop\.` narrows them to
    /// its database; any other gives `*.*`.
    pub fn bounds(&self) -> Vec<NamespacePattern> {
        let by_regex = self.namespace_regex.as_ref().filter(|_| self.namespaces.is_empty()).map(Pattern::bounds);
        self.listed().cloned().chain(by_regex.into_iter().flatten()).collect()
    }

    pub fn has_op(&self, op: Op) -> bool {
        self.ops.contains(&op)
    }

    /// Whether a script or a regular expression could make the match slow, so that the router may defer events.
    pub fn may_be_slow(&self) -> bool {
        self.script.is_some() || self.query.as_ref().is_some_and(Query::may_be_slow)
    }

    /// Whether both decide alike on any event that is in the namespaces of both.
    pub fn has_same_conditions(&self, other: &Self) -> bool {
        (&self.ops, &self.query, &self.ids, self.follow, &self.when, &self.changed, &self.script)
            == (&other.ops, &other.query, &other.ids, other.follow, &other.when, &other.changed, &other.script)
    }

    /// Whether the event satisfies `ops` and `changed`.
    pub fn wants(&self, event: &Event) -> bool {
        // With no list of changes, any path may have been touched.
        let changes = event.changes.as_ref().filter(|_| event.op == Op::Update && !self.changed.is_empty());
        self.has_op(event.op) && changes.is_none_or(|changes| self.changed.iter().any(|path| touches(changes, path)))
    }
}

/// An unanchored regular expression over `db.collection`.
#[derive(Clone, Debug)]
pub struct Pattern {
    regex: Regex,
    /// Every name that matches begins with one of these.
    prefixes: Vec<String>,
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, regex::Error> {
        let regex = Regex::new(text)?;
        Ok(Self { regex, prefixes: prefixes(text).unwrap_or_else(|| vec![String::new()]) })
    }

    fn may_match_from(&self, start: &str) -> bool {
        self.prefixes.iter().any(|prefix| prefix.starts_with(start) || start.starts_with(prefix))
    }

    fn bounds(&self) -> Vec<NamespacePattern> {
        let database = |prefix: &String| prefix.split_once('.')?.0.parse().ok();
        let mut bounds = self.prefixes.iter().map(database).collect::<Option<Vec<_>>>().unwrap_or_default();
        bounds.dedup();
        if bounds.is_empty() { "*".parse().into_iter().collect() } else { bounds }
    }
}

fn prefixes(regex: &str) -> Option<Vec<String>> {
    use regex_syntax::hir::{Look, literal::Extractor};
    let hir = regex_syntax::parse(regex).ok().filter(|hir| hir.properties().look_set_prefix().contains(Look::Start))?;
    let found = Extractor::new().extract(&hir);
    found.literals()?.iter().map(|literal| String::from_utf8(literal.as_bytes().to_vec()).ok()).collect()
}

impl Deref for Pattern {
    type Target = Regex;

    fn deref(&self) -> &Regex {
        &self.regex
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}
