//! The `map` step.

use crate::{NamespacePattern, component::*};

pub(super) static KEYS: Section = Section {
    name: "map",
    about: "Runs for events that have a document. An object replaces it, `true` keeps it, `false` or null drops it.",
    keys: &[optional("script", Text, "`(doc, ns, updateDesc) => doc`"), FILE, ONLY_FOR, SCRIPT_TIMEOUT, MAX_MEMORY],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    pub script: Script,
    /// Empty if the step applies to all namespaces.
    pub namespaces: Vec<NamespacePattern>,
}

impl StepType for Map {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let namespaces = fields.several("namespace", Field::namespace);
        Some(Self { script: fields.script()?, namespaces: namespaces? })
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        Some(self.namespaces.iter().map(ToString::to_string).chain([self.script.source().to_owned()]).collect())
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_relocate(&self) -> bool {
        self.script.source().contains("_meta_monstache")
    }
}
