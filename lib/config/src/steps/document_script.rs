//! The options that `map` and `filter` share.

use crate::{NamespacePattern, component::*};

/// A script that gets an event's document.
#[derive(Clone, Debug, PartialEq)]
pub struct DocumentScript {
    pub script: Script,
    /// Empty if the step applies to all namespaces.
    namespaces: Vec<NamespacePattern>,
}

impl DocumentScript {
    pub(super) fn read(fields: &Fields) -> Option<Self> {
        let namespaces = fields.several("namespace", Field::namespace);
        Some(Self { script: fields.script()?, namespaces: namespaces? })
    }

    pub(super) fn rescan_key(&self) -> Vec<String> {
        self.namespaces.iter().map(ToString::to_string).chain([self.script.source().to_owned()]).collect()
    }

    pub fn applies_to(&self, event: &Event) -> bool {
        let matches = |pattern: &NamespacePattern| pattern.matches(&event.namespace.db, &event.namespace.collection);
        event.document.is_some() && (self.namespaces.is_empty() || self.namespaces.iter().any(matches))
    }
}
