//! The `full_document` step.

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "full_document",
    about: "Looks up an update's document, for sources with `documents: none`. It has no options.",
    keys: &[],
};

#[derive(Clone, Debug, PartialEq)]
pub struct FullDocument;

impl StepType for FullDocument {
    fn read(_: &Fields, _: &[Step]) -> Option<Self> {
        Some(Self)
    }

    fn fetches_documents(&self) -> bool {
        true
    }
}
