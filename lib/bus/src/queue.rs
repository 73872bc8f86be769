//! The names of queues and units. Their parts are checked identifiers from the config, never users' text.

use std::{
    fmt,
    hash::{Hash, Hasher},
};

use opgate_config::{Plan, Route, Sink, Source};

use crate::Prefix;

/// A source, route or sink. It is stored under its `id`, which a rename keeps, and shown under its current name.
#[derive(Clone, Debug, Eq)]
pub struct Name {
    pub id: String,
    pub shown: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    /// From a source's tailer to its router.
    Changes(Name),
    /// From the router to the processor, for one route.
    Steps(Name),
    /// To one sink of one route.
    Sink(Name, Name),
}

/// A unit of ownership: a source or a queue. Each has one owner, a lease, a saved position and an inbox of requests.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum UnitId {
    Source(Name),
    Queue(Queue),
}

impl Name {
    fn new(id: &str, shown: &str) -> Self {
        Self { id: id.to_owned(), shown: shown.to_owned() }
    }

    /// A name for which only the stored id is known. It is shown as that id.
    pub fn stored(id: &str) -> Self {
        Self::new(id, id)
    }

    pub fn source_of(route: &Route) -> Self {
        Self::new(&route.source_id, &route.source)
    }
}

impl From<&Source> for Name {
    fn from(source: &Source) -> Self {
        Self::new(&source.id, &source.name)
    }
}

impl From<&Route> for Name {
    fn from(route: &Route) -> Self {
        Self::new(&route.id, &route.name)
    }
}

impl From<&Sink> for Name {
    fn from(sink: &Sink) -> Self {
        Self::new(&sink.id, &sink.name)
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Queue {
    pub fn sink(route: &Route, sink: &Sink) -> Self {
        Self::Sink(route.into(), sink.into())
    }

    /// The queue's name built from ids, as used in storage.
    pub fn id(&self) -> String {
        self.join(|name| &name.id)
    }

    /// The inverse of [`Self::id`].
    pub fn parse(id: &str) -> Option<Self> {
        match id.split('.').collect::<Vec<_>>()[..] {
            ["changes", source] => Some(Self::Changes(Name::stored(source))),
            ["steps", route] => Some(Self::Steps(Name::stored(route))),
            ["sink", route, sink] => Some(Self::Sink(Name::stored(route), Name::stored(sink))),
            _ => None,
        }
    }

    /// The source, if this is a queue of changes and the plan has it.
    pub fn source_in<'p>(&self, plan: &'p Plan) -> Option<&'p Source> {
        let Self::Changes(source) = self else { return None };
        plan.source_by_id(&source.id)
    }

    /// The route, if this is the queue of its steps or of one of its sinks, and the plan has it.
    pub fn route_in<'p>(&self, plan: &'p Plan) -> Option<&'p Route> {
        match self {
            Self::Changes(_) => None,
            Self::Steps(route) | Self::Sink(route, _) => plan.route_by_id(&route.id),
        }
    }

    pub fn sink_in<'p>(&self, plan: &'p Plan) -> Option<(&'p Route, &'p Sink)> {
        let (Self::Sink(_, sink), Some(route)) = (self, self.route_in(plan)) else { return None };
        Some((route, route.sink_by_id(&sink.id)?))
    }

    /// Whether the plans agree on the queue's route, the sources and the state database.
    pub(crate) fn has_same_options(&self, old: &Plan, new: &Plan) -> bool {
        std::ptr::eq(old, new)
            || (old.sources == new.sources && old.state == new.state && self.route_in(old) == self.route_in(new))
    }

    /// The id as one token of a subject.
    pub(crate) fn token(&self) -> String {
        self.id().replace('.', "~")
    }

    pub(crate) fn stream(&self, prefix: &Prefix) -> String {
        prefix.stream(&self.token())
    }

    pub(crate) fn of_stream(stream: &str, prefix: &Prefix) -> Option<Self> {
        Self::parse(&prefix.strip_stream(stream)?.replace('~', "."))
    }

    pub(crate) fn subject(&self, prefix: &Prefix) -> String {
        prefix.subject(&self.id())
    }

    fn join(&self, part: fn(&Name) -> &String) -> String {
        match self {
            Self::Changes(source) => format!("changes.{}", part(source)),
            Self::Steps(route) => format!("steps.{}", part(route)),
            Self::Sink(route, sink) => format!("sink.{}.{}", part(route), part(sink)),
        }
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.join(|name| &name.shown))
    }
}

impl UnitId {
    pub(crate) fn token(&self) -> String {
        match self {
            Self::Source(source) => format!("source~{}", source.id),
            Self::Queue(queue) => queue.token(),
        }
    }
}

impl From<Queue> for UnitId {
    fn from(queue: Queue) -> Self {
        Self::Queue(queue)
    }
}

impl fmt::Display for UnitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(source) => write!(f, "source.{}", source.shown),
            Self::Queue(queue) => queue.fmt(f),
        }
    }
}
