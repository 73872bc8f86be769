//! Where a route's events go.

use std::{num::NonZeroU32, time::Duration};

pub use opgate_event::json::Format;
use opgate_script::Script;

use crate::{EnvString, EnvTemplate, Tls};

#[derive(Clone, Debug, PartialEq)]
pub struct Sink {
    pub name: String,
    /// What it is stored under. See [`Plan::assign_ids`](super::Plan::assign_ids).
    pub id: String,
    pub kind: SinkKind,
}

#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a plan holds a handful")]
pub enum SinkKind {
    Rest(Rest),
    Elastic(Elastic),
    Stats(Stats),
    Log(Log),
}

impl Sink {
    /// Whether it keeps documents' states, as every mirror does and an index that ignores deletes.
    pub fn keeps_documents(&self) -> bool {
        self.mirrors() || matches!(self.kind, SinkKind::Elastic(_))
    }

    /// Whether it holds exactly what its route selects, and so must hear of deletes and of documents that leave.
    pub fn mirrors(&self) -> bool {
        match &self.kind {
            SinkKind::Elastic(elastic) => elastic.deletes != Deletes::Ignore,
            SinkKind::Stats(stats) => stats.count == Count::Documents,
            SinkKind::Rest(_) | SinkKind::Log(_) => false,
        }
    }

    /// Whether both write to one place outside Opgate.
    pub fn has_same_destination(&self, other: &Self) -> bool {
        match (&self.kind, &other.kind) {
            (SinkKind::Rest(one), SinkKind::Rest(other)) => one.destination == other.destination,
            (SinkKind::Elastic(one), SinkKind::Elastic(other)) => one.urls == other.urls && one.index == other.index,
            _ => false,
        }
    }

    /// Whether both also write an event there in the same form. They may differ in credentials and in speed.
    pub fn has_same_output(&self, other: &Self) -> bool {
        let same_form = match (&self.kind, &other.kind) {
            (SinkKind::Rest(one), SinkKind::Rest(other)) => {
                one.method == other.method && one.format == other.format && one.batch.is_some() == other.batch.is_some()
            }
            (SinkKind::Elastic(one), SinkKind::Elastic(other)) => {
                (&one.id, &one.routing, &one.join) == (&other.id, &other.routing, &other.join)
                    && (&one.pipeline, &one.patches) == (&other.pipeline, &other.patches)
            }
            (SinkKind::Log(_), SinkKind::Log(_)) => return true,
            (one, other) => return one == other,
        };
        same_form && self.has_same_destination(other)
    }
}

impl SinkKind {
    /// Its key in the config.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Rest(_) => "rest",
            Self::Elastic(_) => "elastic",
            Self::Stats(_) => "stats",
            Self::Log(_) => "log",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rest {
    pub destination: Destination,
    /// Upper case. With a target script, the method of requests that name no `verb`.
    pub method: String,
    pub headers: Vec<(String, EnvString)>,
    pub format: Format,
    /// `batch.max_events`
    pub batch: Option<usize>,
    pub concurrency: usize,
    pub timeout: Duration,
    pub rate_limit: Option<Rate>,
    /// Each signs every request; there are two during a rotation.
    pub secrets: Vec<EnvString>,
    pub tls: Tls,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Url(EnvTemplate),
    Target { script: Script, allow_hosts: Vec<EnvString> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub requests: NonZeroU32,
    pub per: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Elastic {
    /// At least one.
    pub urls: Vec<EnvString>,
    /// `{db}.{collection}` unless given. The sink lower-cases what it renders.
    pub index: EnvTemplate,
    /// The body of the request that creates a missing index: a JSON object.
    pub create: Option<serde_json::Value>,
    pub id: Option<EnvTemplate>,
    pub routing: Option<EnvTemplate>,
    pub join: Option<Join>,
    pub pipeline: Option<String>,
    /// With the default already worked out from the templates and the route's steps.
    pub deletes: Deletes,
    pub delete_index_pattern: Option<String>,
    pub delete_protection: bool,
    pub on_drop: OnDrop,
    pub patches: Option<Patches>,
    pub user: Option<EnvString>,
    pub password: Option<EnvString>,
    pub api_key: Option<EnvString>,
    /// For one request.
    pub timeout: Duration,
    pub tls: Tls,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    pub field: String,
    pub name: String,
    /// None for the parents themselves.
    pub parent: Option<EnvTemplate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletes {
    Stateless,
    Stateful,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDrop {
    Keep,
    Delete,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Patches {
    pub attribute: String,
    /// At least 1.
    pub keep: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stats {
    pub count: Count,
    /// A dotted path in the document. None means the event's time.
    pub time: Option<String>,
    /// Name and dotted path, in the config's order. At most six.
    pub dimensions: Vec<(String, String)>,
    /// Whole seconds, ascending, distinct; at least one.
    pub sizes: Vec<Duration>,
    /// Dotted paths.
    pub keep: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Events,
    Documents,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Log {
    /// As written; variables in it are not resolved, since it is shown.
    pub note: Option<String>,
}
