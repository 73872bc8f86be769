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
    fn read(fields: &Fields, earlier: &[Step]) -> Option<Self> {
        if earlier.iter().any(|step| step.hides_fields()) {
            let help = "put `full_document` before `fields`";
            fields.whole.report("`full_document` would bring back what an earlier `fields` step hides", help);
        }
        Some(Self)
    }

    fn fetches_documents(&self) -> bool {
        true
    }
}
