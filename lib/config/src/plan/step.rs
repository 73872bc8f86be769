//! What happens to an event between its route and the sinks.

use opgate_script::Script;

use super::{Documents, NamespacePattern, Route, Source};
use crate::{EnvString, Tls};

/// A step's `namespaces` are empty when it applies to all.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Transform { script: Script, ignore_null: bool },
    Map { script: Script, namespaces: Vec<NamespacePattern> },
    Filter { script: Script, namespaces: Vec<NamespacePattern> },
    FullDocument,
    Lookup(Lookup),
    CallOnce(CallOnce),
    Plugin(Plugin),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    /// `from` up to its first dot. None, if it has no dot, means the event's database.
    pub db: Option<String>,
    pub collection: String,
    pub local_field: String,
    pub foreign_field: String,
    /// `as`
    pub into: String,
    pub many: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CallOnce {
    pub url: EnvString,
    /// Upper case.
    pub method: String,
    pub content_type: Option<String>,
    /// A mapping or a list in the config has become JSON, and then `content_type` defaults to `application/json`.
    pub body: Option<EnvString>,
    pub headers: Vec<(String, EnvString)>,
    pub tls: Tls,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plugin {
    pub url: EnvString,
    /// For one batch.
    pub timeout: std::time::Duration,
    pub tls: Tls,
}

impl Route {
    /// Whether its sinks get updates without documents, and documents as they are stored. An update's changes then
    /// describe the very document that a sink saw before.
    pub fn has_only_changes(&self, source: &Source) -> bool {
        source.documents == Documents::None
            && !self.steps.iter().any(|step| *step == Step::FullDocument || step.shapes_documents())
    }
}

impl Step {
    /// Whether it can choose where an index keeps a document.
    pub fn may_relocate(&self) -> bool {
        match self {
            Self::Plugin(_) => true,
            Self::Map { script, .. } => script.source().contains("_meta_monstache"),
            _ => false,
        }
    }

    /// Whether it can alter a document or turn it away, judging by the document.
    pub fn shapes_documents(&self) -> bool {
        match self {
            Self::Map { .. } | Self::Filter { .. } | Self::Lookup(_) | Self::Plugin(_) => true,
            Self::Transform { .. } | Self::FullDocument | Self::CallOnce(_) => false,
        }
    }

    /// Its key in the config.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Transform { .. } => "transform",
            Self::Map { .. } => "map",
            Self::Filter { .. } => "filter",
            Self::FullDocument => "full_document",
            Self::Lookup(_) => "lookup",
            Self::CallOnce(_) => "call_once",
            Self::Plugin(_) => "plugin",
        }
    }
}
