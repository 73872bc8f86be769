//! The `filter` step.

use super::document_script::DocumentScript;
use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "filter",
    about: "Runs for events that have a document.",
    keys: &[
        optional("script", Text, "`(doc, ns, updateDesc) => boolean`"),
        FILE,
        choice("on_reject", &["remove", "skip"], "With `skip`, an index keeps its copy of a rejected document."),
        ONLY_FOR,
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Filter(pub DocumentScript, pub OnReject);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnReject {
    Remove,
    Skip,
}

impl StepType for Filter {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let on_reject = fields.choice("on_reject", &[OnReject::Remove, OnReject::Skip]);
        Some(Self(DocumentScript::read(fields)?, on_reject?))
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        let mut key = self.0.rescan_key();
        key.extend((self.1 == OnReject::Skip).then(|| "skip".to_owned()));
        Some(key)
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_set(&self, _: &str) -> bool {
        false
    }

    /// A copy that is skipped keeps an old version, so a sweep must not go by versions.
    fn may_relocate(&self) -> bool {
        self.1 == OnReject::Skip
    }
}
