//! The `map` step.

use super::document_script::DocumentScript;
use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "map",
    about: "Runs for events that have a document. An object replaces it, `true` keeps it, `false` or null drops it.",
    keys: &[optional("script", Text, "`(doc, ns, updateDesc) => doc`"), FILE, ONLY_FOR, SCRIPT_TIMEOUT, MAX_MEMORY],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Map(pub DocumentScript);

impl StepType for Map {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        DocumentScript::read(fields).map(Self)
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        Some(self.0.rescan_key())
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_relocate(&self) -> bool {
        self.0.script.source().contains("_meta_monstache")
    }
}
