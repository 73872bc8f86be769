//! Counts, for each route, the updates that its query could not decide.
//!
//! Without a post-image that happens in two ways. Either the update has no document, and its changed fields are not
//! enough to decide. Or its document was looked up after a later change to a queried field, which is detected when that
//! change arrives. Only the tailer sees all changes in order, so it counts, and saves the counts with its position.

mod counts;
mod recent;

use opgate_config::{Documents, Plan, Route};
use opgate_event::{Event, Op, Query, Selection, Undecided, Verdict, touches};
use opgate_mongo::Change;
use opgate_service::metrics::{self, Counter};

pub(crate) use self::counts::Counts;
use self::recent::{LookedUp, Recent};
use crate::context::Context;

pub(crate) struct Auditor {
    routes: Vec<AuditedRoute>,
    /// The dotted paths that the routes' queries read.
    paths: Vec<String>,
    /// For each path, whether any update has changed it since the source was opened.
    is_changing: Vec<bool>,
    recent: Recent,
    has_documents: bool,
}

struct AuditedRoute {
    route: Route,
    selection: Selection,
    /// Indexes into [`Auditor::paths`].
    paths: Vec<usize>,
    metric: Counter,
    is_logged: bool,
}

impl Auditor {
    pub(crate) fn new(context: &Context) -> Self {
        let mut paths = Vec::new();
        let routes = context.routes().filter(|route| route.queries_updates());
        let routes = routes.map(|route| AuditedRoute::new(route, &context.plan, &mut paths)).collect();
        let has_documents = context.source.documents != Documents::None;
        Self { routes, is_changing: vec![false; paths.len()], paths, recent: Recent::default(), has_documents }
    }

    /// Takes every batch of the stream, in order.
    pub(crate) fn observe(&mut self, changes: &[Change], counts: &mut Counts) {
        if self.routes.is_empty() {
            return;
        }
        for Change { event, looked_up_at, .. } in changes.iter().filter(|change| change.event.op.is_document()) {
            self.recent.forget_looked_up_before(event.version);
            self.check_earlier_updates(event, counts);
            if event.op != Op::Update {
                continue;
            }
            if event.document.is_none() || !self.has_documents {
                let bare = Event { document: None, ..event.clone() };
                self.routes
                    .iter_mut()
                    .filter(|route| route.needs_document(&bare))
                    .for_each(|route| route.count(counts));
            } else if let Some(time) = *looked_up_at {
                for (path, is_changing) in self.paths.iter().zip(&mut self.is_changing) {
                    *is_changing = *is_changing || writes(event, path);
                }
                self.recent.push(event, time);
                self.count_overflow(counts);
            }
        }
    }

    /// Finds the earlier updates of this document whose look-up already saw the `later` change.
    fn check_earlier_updates(&mut self, later: &Event, counts: &mut Counts) {
        let Self { routes, paths, recent, .. } = self;
        let Some(newest) = recent.newest_of(later) else { return };
        let mut written: Vec<usize> = (0..paths.len()).filter(|&path| writes(later, &paths[path])).collect();
        let mut next = Some(newest);
        while let Some(update) = next.and_then(|number| recent.get(number)) {
            // What was already overwritten for this update was overwritten for those before it too.
            written.retain(|path| !update.overwritten.contains(path));
            if written.is_empty() {
                break;
            }
            update.overwritten.extend(&written);
            let bare = Event { key: later.key.clone(), ..update.event() };
            let unchanged = |path: &[String]| {
                let is_overwritten = update.overwritten.iter().any(|&at| paths[at].split('.').eq(path));
                later.document.as_deref().filter(|_| !is_overwritten)
            };
            for (number, route) in routes.iter_mut().enumerate() {
                let is_open = !update.counted.contains(&number) && route.reads(|path| written.contains(&path));
                let answer = |query: &Query| query.matches_update(&update.changes, later.key.as_deref(), unchanged);
                if is_open
                    && route.needs_document(&bare)
                    && (!route.selection.reads_changes()
                        || route.route.matcher.query.as_ref().map(answer) == Some(Err(Undecided::UnknownField)))
                {
                    update.counted.push(number);
                    route.count(counts);
                }
            }
            next = update.previous;
        }
    }

    /// Evicts updates when the backlog is too long to remember. They cannot be checked against later changes, so each
    /// is counted if the query reads a field that this update did not write and that other updates have changed.
    fn count_overflow(&mut self, counts: &mut Counts) {
        while let Some(update) = self.recent.pop_if_full() {
            let (bare, LookedUp { counted, .. }) = (update.event(), &update);
            let is_doubtful = |path: usize| self.is_changing[path] && !writes(&bare, &self.paths[path]);
            for (number, route) in self.routes.iter_mut().enumerate() {
                if !counted.contains(&number) && route.reads(is_doubtful) && route.needs_document(&bare) {
                    route.count(counts);
                }
            }
        }
    }
}

/// Whether the event may have written the path. Anything other than an update may have written any path.
fn writes(event: &Event, path: &str) -> bool {
    event.changes.as_ref().is_none_or(|changes| touches(changes, path))
}

impl AuditedRoute {
    /// Adds its query's paths to `all_paths`.
    fn new(route: &Route, plan: &Plan, all_paths: &mut Vec<String>) -> Self {
        // The stream must not wait for a search. An update that only a search would have decided is counted too.
        let mut route = route.clone();
        route.matcher.query = route.matcher.query.as_ref().map(Query::without_slow_searches);
        let matcher = &route.matcher;
        let index = |path: String| {
            all_paths.iter().position(|known| *known == path).unwrap_or_else(|| {
                all_paths.push(path);
                all_paths.len() - 1
            })
        };
        let (help, labels) = ("Updates that a route's query could not decide", vec![("route", route.name.clone())]);
        Self {
            paths: matcher.query.iter().flat_map(|query| query.paths()).map(|path| path.join(".")).map(index).collect(),
            selection: plan.selection(&route),
            metric: metrics::counter("undecided_updates", help, &labels),
            route,
            is_logged: false,
        }
    }

    fn reads(&self, is_chosen: impl Fn(usize) -> bool) -> bool {
        self.paths.iter().copied().any(is_chosen)
    }

    /// Whether the route would take this update, which has no document, and cannot decide it.
    fn needs_document(&self, update: &Event) -> bool {
        let matcher = &self.route.matcher;
        matcher.covers(&update.namespace.db, &update.namespace.collection)
            && if matcher.has_transitions() {
                matcher.script.is_some() || !self.selection.is_unaffected_by(update)
            } else {
                matcher.wants(update)
            }
            && self.selection.judge(update) == Verdict::Undecided(Undecided::UnknownField)
    }

    fn count(&mut self, counts: &mut Counts) {
        counts.add(&self.route.id);
        self.metric.inc();
        if !std::mem::replace(&mut self.is_logged, true) {
            tracing::warn!(
                route = self.route.name,
                fix = "keep post-images; `opgate validate --connect` prints the command",
                "an update may have been missed, because the fields that its query reads were gone or had changed \
                 again; `opgate status` counts such updates"
            );
        }
    }
}
