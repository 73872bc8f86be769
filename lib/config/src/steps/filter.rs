//! The `filter` step.

use super::document_script::DocumentScript;
use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "filter",
    about: "Runs for events that have a document.",
    keys: &[optional("script", Text, "`(doc, ns, updateDesc) => boolean`"), FILE, ONLY_FOR, SCRIPT_TIMEOUT, MAX_MEMORY],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Filter(pub DocumentScript);

impl StepType for Filter {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        DocumentScript::read(fields).map(Self)
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        Some(self.0.rescan_key())
    }

    fn shapes_documents(&self) -> bool {
        true
    }
}
