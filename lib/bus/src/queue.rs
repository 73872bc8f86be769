//! The names of queues and inboxes. Their parts are checked identifiers from the config, never users' text.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Queue {
    /// From a source's tailer to its router.
    Changes(String),
    /// From the router to the processor, for one route.
    Steps(String),
    /// To one sink of one route.
    Sink(String, String),
}

impl Queue {
    /// The inverse of `to_string`.
    pub fn parse(name: &str) -> Option<Self> {
        match name.split('.').collect::<Vec<_>>()[..] {
            ["changes", source] => Some(Self::Changes(source.into())),
            ["steps", route] => Some(Self::Steps(route.into())),
            ["sink", route, sink] => Some(Self::Sink(route.into(), sink.into())),
            _ => None,
        }
    }

    pub fn route(&self) -> Option<&str> {
        match self {
            Self::Changes(_) => None,
            Self::Steps(route) | Self::Sink(route, _) => Some(route),
        }
    }

    /// The name as one token of a subject.
    pub(crate) fn token(&self) -> String {
        self.to_string().replace('.', "~")
    }

    pub(crate) fn stream(&self) -> String {
        format!("opgate~{}", self.token())
    }

    pub(crate) fn of_stream(stream: &str) -> Option<Self> {
        Self::parse(&stream.strip_prefix("opgate~")?.replace('~', "."))
    }

    pub(crate) fn subject(&self) -> String {
        format!("opgate.{self}")
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changes(source) => write!(f, "changes.{source}"),
            Self::Steps(route) => write!(f, "steps.{route}"),
            Self::Sink(route, sink) => write!(f, "sink.{route}.{sink}"),
        }
    }
}

/// Whatever has one owner, and with it a lease, a saved position and an inbox of requests.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Inbox {
    Source(String),
    Queue(Queue),
}

impl Inbox {
    pub(crate) fn token(&self) -> String {
        self.to_string().replace('.', "~")
    }
}

impl fmt::Display for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(source) => write!(f, "source.{source}"),
            Self::Queue(queue) => queue.fmt(f),
        }
    }
}
